"""The one way a dataset is built: compute its blocks on all ranks into a draft, then publish that."""

import contextlib
import dataclasses
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dosna_like._compute import blocks as planning
from dosna_like._compute.identity import state_of
from dosna_like._compute.job import Job
from dosna_like._compute.output import Output
from dosna_like._grid import MIB, Array, Halo, Region, Shape, Tiling, divides, extent, padded
from dosna_like._system.threads import for_each
from dosna_like.storage import Draft, Source, Store, Volume

Block: TypeAlias = Array | list[tuple[Region, Array]]
"""The values of a block; or, for an output of known type, each of its chunks with its region."""
_ALWAYS_CACHED = 32 * MIB  # An input this small is decoded once per rank, however it is read.


@dataclass(frozen=True)
class Recipe:
    """How to compute a dataset's blocks."""

    blocks: Shape
    compute: Callable[[Region, Sequence[Source]], Block] | None
    """Gets a block's region and the inputs, or stand-ins for them. None gives the fill value."""
    inputs: Sequence[Source] = ()
    halo: Halo = ()
    settings: str = ""
    """Whatever else a resumed run must agree on."""
    cell_bytes: int = 0
    """Working memory per cell, beyond the inputs and the result."""


@dataclass(frozen=True)
class Destination:
    store: Store
    pool: str
    name: str
    overwrite: bool = False
    resume: bool = False
    attrs: Mapping[str, Any] = field(default_factory=dict)
    check: Callable[[], None] | None = None
    """For a result that is derived from the version that it replaces: it raises if that has changed."""


def copying(source: Source, chunks: Shape) -> Recipe:
    return Recipe(
        planning.copy_blocks(source, chunks), lambda region, inputs: inputs[0].peek(region), [source]
    )


def filling(output: Output) -> Recipe:
    assert output.dtype is not None
    return Recipe(planning.plan_blocks(output.shape, output.chunks, output.dtype.itemsize), None)


def build(job: Job, destination: Destination, output: Output, recipe: Recipe) -> Volume:
    """Collective. All or nothing: on any failure the name keeps what it had."""
    builder = _Builder(job, destination)
    with builder.cleaning_up(), job.group.together():
        plan = _plan(job, output, recipe) if destination.resume else None
        aligned = divides(output.chunks, recipe.blocks, output.shape)
        if aligned or not (destination.store.whole_chunks or destination.resume):
            draft = builder.fill(output, recipe, plan, destination.attrs)
        else:  # Regrouping the blocks afterwards is far cheaper than rewriting a chunk for each.
            scratch = builder.fill(output.scratch(recipe.blocks), recipe, plan).finish()
            output = dataclasses.replace(output, dtype=scratch.layout.dtype)
            draft = builder.fill(output, copying(scratch, output.chunks), None, destination.attrs)
        output.losses.report(job)
        draft.finish()
        job.group.first(destination.check or (lambda: None))
        volume = (
            draft.publish_if(destination.check) if destination.check else draft.publish(destination.overwrite)
        )
        builder.drafts.remove(draft)
    return volume


class _Builder:
    """The drafts of one call."""

    def __init__(self, job: Job, destination: Destination) -> None:
        self.job, self.destination = job, destination
        self.drafts: list[Draft] = []
        self._resumable: Draft | None = None

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        try:
            yield
            self._resumable = None
        finally:
            for draft in self.drafts:
                (draft.suspend if draft is self._resumable else draft.discard)()

    def fill(
        self, output: Output, recipe: Recipe, plan: str | None = None, attrs: Mapping[str, Any] | None = None
    ) -> Draft:
        """A draft with every block written. With a plan, it continues an earlier run's."""
        job, tiling = self.job, Tiling(output.shape, recipe.blocks)
        draft = self._resume(plan) if plan else None
        todo = _unfinished(draft, tiling) if draft else range(len(tiling))
        share = job.mine(len(todo))
        mine = todo[share.start : share.stop]

        def stage(dtype: np.dtype[Any]) -> Draft:
            where = self.destination
            self.drafts.append(
                where.store.stage(where.pool, where.name, output.layout(dtype), attrs or {}, plan)
            )
            self._resumable = self.drafts[-1] if plan else self._resumable
            return self.drafts[-1]

        if recipe.compute is None:
            assert output.dtype is not None
            return self._fill_constant(draft or stage(output.dtype), tiling, mine, len(todo))
        threads = job.threads_for(recipe.blocks, _block_bytes(output, recipe))
        inputs = [self._affordable(source, output.shape, recipe) for source in recipe.inputs] if todo else []

        def compute(number: int) -> Block:
            assert recipe.compute
            return recipe.compute(tiling[number], inputs)

        def write(number: int, block: Block) -> None:
            assert draft
            dtype, region = draft.layout.dtype, tiling[number]
            if isinstance(block, list):
                draft.write_chunks([(at, output.convert(data, dtype, at, job.call)) for at, data in block])
            else:
                draft.write(region, output.convert(block, dtype, region, job.call))

        done = 0
        if draft is None and output.dtype is not None:
            draft = stage(output.dtype)
        elif draft is None:  # The type is that of the results, so a first round has to come before the draft.
            results, failure = _first_round(compute, mine[:threads], threads)
            types = job.group.share((min(results.items())[1].dtype if results else None, len(mine[:threads])))
            dtype = next((found for found, _ in types if found is not None), None)
            if dtype is not None or not todo:
                draft = stage(output.default_dtype if dtype is None else dtype)
            with job.group.together():
                for number in sorted(results):
                    write(number, results.pop(number))
                if failure:
                    raise failure
            mine, done = mine[threads:], sum(count for _, count in types)
        job.run(lambda number: write(number, compute(number)), mine, len(todo) - done, threads)
        assert draft
        return draft

    def _fill_constant(self, draft: Draft, tiling: Tiling, mine: Sequence[int], total: int) -> Draft:
        fill = np.asarray(draft.layout.fillvalue, draft.layout.dtype)

        def write(number: int) -> None:
            draft.write(tiling[number], np.broadcast_to(fill, extent(tiling[number])))

        if not draft.prefilled:
            self.job.run(write, mine, total, self.job.threads)
        return draft

    def _affordable(self, source: Source, shape: Shape, recipe: Recipe) -> Source:
        """The source, or an uncompressed copy if the blocks would decode its chunks over and over."""
        layout = source.layout
        if not source.decodes or layout.nbytes <= _ALWAYS_CACHED:
            return source
        halo = recipe.halo or planning.no_halo(shape)
        if planning.decodes_per_chunk(source, shape, recipe.blocks, halo) <= planning.TOLERATED_DECODES:
            return source
        chunks = planning.plan_blocks(layout.shape, layout.chunks, layout.dtype.itemsize, smallest=8 * MIB)
        return self.fill(Output(layout.shape, layout.dtype, chunks), copying(source, chunks)).finish()

    def _resume(self, plan: str) -> Draft | None:
        where = self.destination
        found = where.store.resume(where.pool, where.name)
        if found is None:
            return None
        self._resumable = found[0]
        self.drafts.append(found[0])
        then, now = json.loads(found[1]), json.loads(plan)
        if changed := [key for key in now if then.get(key) != now[key]]:
            raise ValueError(
                f"cannot resume {self.job.call}: the {' and '.join(changed)} changed since the unfinished "
                "run; start afresh by leaving out resume=True, or after pool.cleanup()"
            )
        return found[0]


def _first_round(
    compute: Callable[[int], Block], numbers: Sequence[int], threads: int
) -> tuple[dict[int, Array], BaseException | None]:
    """The results so far are kept even if a block fails, since a resumed run can use them."""
    results: dict[int, Array] = {}
    lock = threading.Lock()

    def keep(number: int) -> None:
        block = np.array(compute(number))  # The function may reuse its buffer.
        with lock:
            results[number] = block

    try:
        for_each(keep, numbers, threads)
    except Exception as error:
        return results, error
    return results, None


def _block_bytes(output: Output, recipe: Recipe) -> int:
    cells = math.prod(padded(recipe.blocks, recipe.halo or planning.no_halo(output.shape)))
    read = sum(source.layout.dtype.itemsize for source in recipe.inputs)
    written = (output.default_dtype if output.dtype is None else output.dtype).itemsize
    decoded = max((source.layout.chunk_nbytes for source in recipe.inputs if source.decodes), default=0)
    return cells * (read + recipe.cell_bytes) + 2 * math.prod(recipe.blocks) * written + 2 * decoded


def _unfinished(draft: Draft, blocks: Tiling) -> Sequence[int]:
    chunks = Tiling(draft.layout.shape, draft.layout.chunks)
    missing = np.setdiff1d(np.arange(len(chunks)), draft.written())
    if not blocks.shape or not len(missing):
        return range(len(missing))
    positions = np.unravel_index(missing, chunks.grid)
    owners = [
        at * chunk // block for at, chunk, block in zip(positions, chunks.tile, blocks.tile, strict=True)
    ]
    numbers: list[int] = np.unique(np.ravel_multi_index(owners, blocks.grid)).tolist()
    return numbers


def _plan(job: Job, output: Output, recipe: Recipe) -> str:
    """Collective. What must stay the same for finished blocks to remain valid, on any number of ranks."""
    layout = output.layout(output.default_dtype if output.dtype is None else output.dtype)
    facts = {
        "operation": job.call,
        "input": [state_of(job, source) for source in recipe.inputs],
        "shape": output.shape,
        "blocks": recipe.blocks,
        "chunks": output.chunks,
        "type": str(output.dtype),
        "fill value": repr(layout.fillvalue),
        "compression": (output.compression, output.compression_opts),
        "arguments": (recipe.halo, recipe.settings),
    }
    return json.dumps(facts)
