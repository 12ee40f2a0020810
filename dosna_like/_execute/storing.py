"""Storing a source as a dataset: run it into a draft, and then publish that."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from dosna_like._execute import runner
from dosna_like._execute.fingerprint import fingerprint, functions_of
from dosna_like._execute.identity import state_of
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved
from dosna_like._execute.runner import Collector, DraftSink, Sink
from dosna_like._execute.scratch import settle
from dosna_like._execute.target import Target
from dosna_like._graph.blockwise import Blockwise, check_one_type
from dosna_like._graph.derived import Together, operands, outline
from dosna_like._graph.locating import HISTORY_ATTR
from dosna_like._graph.shaping import Filled
from dosna_like._plan.blocks import blocks_for
from dosna_like._plan.stages import Stage, scratch_layout, stages_to_store, stages_together
from dosna_like.base.grid import Array, Region, Shape, Tiling, clip
from dosna_like.storage import Draft, Layout, Replacement, Source, Volume

_LARGEST_UNIT = 1 << 20  # Cells.


def store(job: Job, source: Source, target: Target) -> Volume:
    """Collective. All or nothing: on any failure the name keeps what it had."""
    like = source.layout
    if not _is_open(source):
        layout = target.layout(like, like.dtype)  # It raises now what would otherwise come after some work.
        source = Filled(layout) if isinstance(source, Filled) else source
    with contextlib.closing(_Drafts(job, target)) as drafts, job.group.together(wait=False):
        plan = _plan(job, source, blocks_for(source, target.chunks), target) if target.resume else None
        draft = drafts.resumed(plan) if plan else None
        (source,) = resolved(job, [source])
        stages = runner.planned(job, [source], functools.partial(target.stages, source))
        if stages[-1].regroups:  # It is the stage before that computes, and so that one resumes.
            *stages, last = stages
            kept = stages[-1].makes
            assert kept

            def stage_scratch(dtype: np.dtype[Any]) -> Draft:
                layout = scratch_layout(target.layout(like, dtype), kept.layout.chunks)
                if plan:
                    return drafts.stage(layout, plan)
                return job.scratch.draft(job.group, layout, in_memory=kept.place == "memory")

            draft = _filled(job, stages, draft, stage_scratch)
            stages = [last.over({kept: draft.finish()})]
            settle(job.group, draft)
            draft, plan = None, None
        draft = _filled(job, stages, draft, lambda dtype: drafts.stage(target.layout(like, dtype), plan))
        with job.reporting_losses():
            draft.finish()
        return drafts.publish()


def store_together(job: Job, results: Sequence[tuple[Source, Target]]) -> dict[str, Volume]:
    """Collective. They are of one pool. Results of one shape take one pass, if their chunks allow."""
    if not results:
        return {}
    layouts = [target.layout(source.layout, source.layout.dtype) for source, target in results]
    passes = _passes(layouts)
    keys = {number: key for key, numbers in passes.items() for number in numbers}
    sources = resolved(job, [source for source, _ in results], [keys[n] for n in range(len(results))])
    with contextlib.ExitStack() as stack, job.group.together():
        owners = [stack.enter_context(contextlib.closing(_Drafts(job, target))) for _, target in results]
        drafts = [owner.stage(layout, None) for owner, layout in zip(owners, layouts, strict=True)]
        for (_, unit), numbers in passes.items():
            _write_all(job, [(sources[n], DraftSink(drafts[n])) for n in numbers], unit)
        job.report_losses()
        for draft in drafts:
            draft.finish()
        first = results[0][1]
        transaction = stack.enter_context(contextlib.closing(first.store.transaction(first.pool)))
        for owner in owners:
            stack.callback(owner.forget, transaction.published)
        pairs = zip(drafts, (target for _, target in results), strict=True)
        job.group.barrier()
        return transaction.commit(
            {x.name: Replacement(draft, x.overwrite, x.check) for draft, x in pairs}, {}
        )


def _passes(layouts: Sequence[Layout]) -> dict[tuple[Shape, Shape], list[int]]:
    """For each shape, and each small multiple of chunks, the numbers of the results that have them."""
    passes: dict[tuple[Shape, Shape], list[int]] = {}
    for number, layout in enumerate(layouts):
        for shape, unit in (key for key in list(passes) if key[0] == layout.shape):
            common = clip(list(map(math.lcm, unit, layout.chunks)), shape)
            if math.prod(common) <= max(math.prod(unit), math.prod(layout.chunks), _LARGEST_UNIT):
                passes[shape, common] = [*passes.pop((shape, unit)), *passes.get((shape, common), ()), number]
                break
        else:
            passes.setdefault((layout.shape, layout.chunks), []).append(number)
    return passes


def _write_all(job: Job, outputs: Sequence[tuple[Source, Sink]], unit: Shape) -> None:
    """Collective. In one pass if that fits in memory, and else one by one."""
    together, sinks = runner.joined(outputs)
    if isinstance(together, Together) and (
        stages := runner.planned(job, [together], functools.partial(stages_together, together, unit))
    ):
        return runner.run(job, runner.up_to_last(job, stages), sinks)
    for source, sink in outputs:
        with job.with_scratch(job.scratch.nested()) as inner:
            how = functools.partial(stages_to_store, source, unit, True, False)
            runner.run(inner, runner.up_to_last(inner, runner.planned(inner, [source], how)), sink)


class _Drafts:
    """The drafts of one call. Closing discards them, but for one that a later call may resume."""

    def __init__(self, job: Job, target: Target) -> None:
        self._job, self.target = job, target
        self._drafts: list[Draft] = []
        self._resumable: Draft | None = None

    def stage(self, layout: Layout, plan: str | None) -> Draft:
        target = self.target
        self._drafts.append(target.store.stage(target.pool, target.name, layout, target.attrs, plan))
        self._resumable = self._drafts[-1] if plan else self._resumable
        settle(self._job.group, self._drafts[-1])
        return self._drafts[-1]

    def resumed(self, plan: str) -> Draft | None:
        if (found := self.target.store.resume(self.target.pool, self.target.name)) is None:
            return None
        self._resumable = found[0]
        self._drafts.append(found[0])
        settle(self._job.group, found[0])
        call, then, now = self._job.call, json.loads(found[1]), json.loads(plan)
        changed = [key for key in now if then.get(key) != now[key]]
        if others := [key for key in changed if key != "function"]:
            raise ValueError(
                f"cannot resume {call}: the {' and '.join(others)} changed since the unfinished "
                "run; start afresh without resuming, or after a cleanup of the pool"
            )
        if changed and self.target.resume != "trust":
            raise ValueError(
                f"cannot resume {call}: the function changed since the unfinished run, in its code or in "
                "values that it uses; start afresh without resuming, or keep the finished blocks even so "
                "with resume='trust'"
            )
        return found[0]

    def publish(self) -> Volume:
        """The latest draft."""
        draft, check, group = self._drafts[-1], self.target.check, self._job.group
        if check or draft.needs_barriers:
            group.first(check or (lambda: None))
        volume = draft.publish_if(check) if check else draft.publish(self.target.overwrite)
        self._drafts.remove(draft)
        if self._drafts or draft.needs_barriers:  # The others go only once every rank has succeeded.
            group.barrier()
        self._resumable = None
        return volume

    def forget(self, published: Set[Draft]) -> None:
        self._drafts = [draft for draft in self._drafts if draft not in published]

    def close(self) -> None:
        for draft in self._drafts:
            (draft.suspend if draft is self._resumable else draft.discard)()


def _is_open(source: Source) -> bool:
    return isinstance(source, Blockwise) and source.casting == "open"


def _filled(
    job: Job, stages: Sequence[Stage], draft: Draft | None, create: Callable[[np.dtype[Any]], Draft]
) -> Draft:
    """A draft with every block of the last stage written: the one that is given, or else a new one."""
    source = stages[-1].source
    tiling = Tiling(source.layout.shape, stages[-1].blocks)
    numbers = _unfinished(draft, tiling) if draft else range(len(tiling))
    if not numbers:
        return draft or create(source.layout.dtype)
    stage = runner.up_to_last(job, stages)
    if draft is None and _is_open(source):
        draft, numbers = _begun(job, stage, create)
    draft = draft or create(source.layout.dtype)
    if not (isinstance(source, Filled) and draft.prefilled):
        runner.run(job, stage, _OneType(job.call, draft) if _is_open(source) else DraftSink(draft), numbers)
    return draft


def _begun(job: Job, stage: Stage, create: Callable[[np.dtype[Any]], Draft]) -> tuple[Draft, Sequence[int]]:
    """A draft of the type of the first results, which it holds; and the numbers of the other blocks.

    Each thread gives one result. They are written even if another has failed, for a resumed run to use.
    """
    group, first, failure = job.group, Collector(), None
    numbers = range(len(Tiling(stage.source.layout.shape, stage.blocks)))
    own = runner.threads_for(job, stage, first)
    try:
        alone = dataclasses.replace(job, independent=True)
        runner.run(alone, stage, first, numbers[group.rank :: group.size][:own])
    except Exception as error:
        failure = error
    first.parts.sort(key=lambda part: [side.start for side in part[0]])
    found = first.parts[0][1].dtype if first.parts else None
    threads, types, failed = zip(*group.share((own, found, failure is not None)), strict=True)
    rest: Sequence[int] = numbers[min(threads) * group.size :]
    if len(set(threads)) > 1:
        rest = [number for number in rest if number // group.size >= threads[number % group.size]]
    with group.together(wait=any(failed) or not rest):
        if known := [dtype for dtype in types if dtype is not None]:
            sink = _OneType(job.call, draft := create(known[0]))
            while first.parts:
                sink.write(*first.parts.pop(0))
        if failure:
            raise failure
    return draft, rest


class _OneType(DraftSink):
    """For results whose type was left to the first of them."""

    def __init__(self, call: str, draft: Draft) -> None:
        super().__init__(draft)
        self._call, self._dtype = call, draft.layout.dtype

    def write(self, region: Region, values: Array) -> None:
        check_one_type(self._call, values.dtype, self._dtype, region)
        super().write(region, values.astype(self._dtype, copy=False))


def _unfinished(draft: Draft, blocks: Tiling) -> Sequence[int]:
    chunks = Tiling(draft.layout.shape, draft.layout.chunks)
    missing = np.setdiff1d(np.arange(len(chunks)), draft.written())
    if not blocks.shape or not len(missing):
        return range(len(missing))
    sides = zip(np.unravel_index(missing, chunks.grid), chunks.tile, blocks.tile, strict=True)
    owners = [position * chunk // block for position, chunk, block in sides]
    numbers: list[int] = np.unique(np.ravel_multi_index(owners, blocks.grid)).tolist()
    return numbers


def _plan(job: Job, source: Source, blocks: Shape, target: Target) -> str:
    """Collective. What must stay the same for finished blocks to remain valid, on any number of ranks."""
    layout, functions = source.layout, functions_of(source)
    attrs = {name: value for name, value in target.attrs.items() if name != HISTORY_ATTR}
    facts = {
        "operation": job.call,
        "input": [state_of(job, each) for each in operands(source)],
        "shape": layout.shape,
        "blocks": blocks,
        "chunks": target.chunks,
        "type": None if _is_open(source) else str(layout.dtype),
        "fill value": repr(layout.fillvalue if target.fillvalue is None else target.fillvalue),
        "compression": (target.compression, target.compression_opts),
        "arguments": outline(source),
        "function": job.group.first(lambda: fingerprint(functions)) if functions else None,
        "attributes": job.group.first(lambda: fingerprint(attrs)) if attrs else None,
        "maxshape": target.growing or None,
    }
    return json.dumps(facts)
