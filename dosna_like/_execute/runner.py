"""The one way that work gets done: run the stages of a plan, and hand the blocks of the last to a sink.

Storing, exporting and reducing differ only in their sink.
"""

import contextlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from dosna_like._execute.buffers import prepare, with_rings
from dosna_like._execute.job import Job
from dosna_like._execute.read_ahead import ReadAhead, fetching_ahead, reading_ahead
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.derived import Derived, Parts, Together, graph, stand_ins
from dosna_like._plan.blocks import aligned_blocks, blocks_for
from dosna_like._plan.resources import Resources
from dosna_like._plan.stages import Stage, stages_for
from dosna_like._plan.sweeps import Sweep
from dosna_like.base import host
from dosna_like.base.grid import Array, Region, Shape, Tiling, at, bounding, portion
from dosna_like.base.threads import overlapped
from dosna_like.storage import Draft, Source

_T = TypeVar("_T")


class Sink(ABC):
    """Takes blocks in any order, on any rank and thread. It copies what it keeps."""

    chunks: Shape | None = None
    """If set, a block may come as these chunks instead."""
    cell_bytes = 0
    block_bytes = 0
    """Its working memory for a block: so much for each cell, and so much more."""

    @abstractmethod
    def write(self, region: Region, values: Array) -> None: ...

    def write_parts(self, parts: Parts) -> None:
        for region, values in parts:
            self.write(region, values)


class DraftSink(Sink):
    def __init__(self, draft: Draft) -> None:
        self._draft, self.chunks, self.cell_bytes = draft, draft.layout.chunks, draft.layout.dtype.itemsize

    def write(self, region: Region, values: Array) -> None:
        self._draft.write(region, values)

    def write_parts(self, parts: Parts) -> None:
        (self._draft.write_chunks if len(parts) > 1 else super().write_parts)(parts)


class Collector(Sink):
    """Keeps this rank's blocks."""

    def __init__(self) -> None:
        self.parts: Parts = []

    def write(self, region: Region, values: Array) -> None:
        self.parts.append((region, np.array(values)))


class _Sinks(Sink):
    """One for each of the arrays that `Together` gives."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks
        self.cell_bytes = max(sink.cell_bytes for sink in sinks)
        self.block_bytes = sum(sink.block_bytes for sink in sinks)

    def write(self, region: Region, values: Array) -> None:
        for sink, own in zip(self._sinks, values, strict=True):
            sink.write(region, own)


def run_in_multiples(job: Job, source: Source, unit: Shape, sink: Sink) -> None:
    """Collective. Give all of a source to a sink that takes any multiples of `unit`."""
    run(job, last_stage(job, source, aligned_blocks(source, unit), unit), sink)


def joined(outputs: Sequence[tuple[Source, Sink]]) -> tuple[Source, Sink]:
    """Sources of one shape and their sinks, for one pass that computes what they share once."""
    sources, sinks = zip(*outputs, strict=True)
    return outputs[0] if len(outputs) == 1 else (Together(sources), _Sinks(sinks))


def last_stage(
    job: Job, source: Source, blocks: Shape, unit: Shape | None = None, sweeps: bool = True
) -> Stage:
    """Collective. Run all `stages_for` a graph but the last. What they keep serves the whole call."""

    def plan(resources: Resources) -> list[Stage]:
        return stages_for(source, blocks, resources if sweeps else resources._replace(sweeps=False), unit)

    if (key := (source, blocks, unit)) not in job.scratch.ready:
        job.scratch.ready[key] = up_to_last(job, planned(job, [source], plan))
    return job.scratch.ready[key]


def planned(
    job: Job,
    sources: Sequence[Source],
    plan: Callable[[Resources], _T],
    stages_of: Callable[[_T], Sequence[Stage]] = list,  # type: ignore[assignment]
) -> _T:
    """Collective. The plan for the resources that there are. Only the places that it wants are tried."""
    resources = job.resources(sources)
    while True:
        stages = stages_of(found := plan(resources))
        if len(stages) > 1 or any(stage.sweep for stage in stages):
            outline = [(x.blocks, x.sweep and x.sweep.slab, x.makes and x.makes.place) for x in stages]
            if any(other != outline for other in job.group.share(outline)):
                raise ValueError(f"{job.call} got inputs with different chunks on different ranks")
        kept = [stage.makes for stage in stages if stage.makes]
        spilled = sum(each.layout.nbytes for each in kept if each.place == "scratch")
        if any(each.place == "memory" for each in kept) and not job.scratch.has_memory(job.group):
            resources = resources._replace(pooled=0)
        elif spilled and resources.spills and not job.scratch.has_room(job.group, spilled):
            resources = resources._replace(spills=False)
        else:
            return found


def up_to_last(job: Job, stages: Sequence[Stage]) -> Stage:
    """Collective. Run all but the last stage, and return that over their results."""
    made: dict[Source, Source] = {}
    for number, stage in enumerate(stages[:-1], 1):
        assert stage.makes
        made[stage.makes] = keep(job, stage.over(made))
        needed = {node for later in stages[number:] for node in graph(later.source)}
        for temporary in [each for each in made if each not in needed]:
            job.scratch.free(made.pop(temporary))
    return stages[-1].over(made)


def keep(job: Job, stage: Stage) -> Source:
    """Collective. Run a stage into the place of its temporary."""
    assert stage.makes
    layout, place = stage.makes.layout, stage.makes.place
    if place == "every rank":
        run(job, stage, collector := Collector())
        return ArraySource(_assembled(job, stage.source, collector), layout.chunks)
    draft = job.scratch.draft(job.group, layout, in_memory=place == "memory")
    run(job, stage, DraftSink(draft))
    return job.scratch.finished(draft)


def run(job: Job, stage: Stage, sink: Sink, numbers: Sequence[int] | None = None) -> None:
    """Collective. Give the sink every block of a stage, or those with these C-order numbers."""
    tiling = Tiling(stage.source.layout.shape, stage.blocks)
    numbers = range(len(tiling)) if numbers is None else numbers
    if not len(numbers):
        return
    threads = threads_for(job, stage, sink)
    source = with_rings(stage.sweep) if stage.sweep else stage.source

    def task(region: Region) -> None:
        if isinstance(source, Derived):
            sink.write_parts(source.parts(region, stand_ins(source, region), sink.chunks))
        else:
            sink.write(region, source.peek(region))

    uses_blas = any(isinstance(node, Derived) and node.uses_blas for node in graph(stage.source))
    with (
        host.reusing_memory(),
        reading_ahead(),
        threadpool_limits(1, "blas") if uses_blas else contextlib.nullcontext(),
    ):
        if not stage.sweep:
            work, threads = fetching_ahead(task, source, tiling, threads)
            ahead, ranks = ReadAhead(source), job.group.size
            ends = [portion(len(numbers), rank, ranks).stop for rank in range(ranks)]
            ahead.follow(lambda place: tiling[numbers[place]], ends)

            def block(place: int) -> None:
                ahead.reach(place)
                work(tiling[numbers[place]])

            return job.deal(block, range(len(numbers)), threads)
        slabs = list(_slabs(stage.sweep, tiling, numbers))

        def sweep(number: int) -> None:
            """The threads share the rings, so they all work on one slab."""
            prepare(source, bounding(regions := [tiling[each] for each in slabs[number].tolist()]), threads)
            overlapped(task, regions, threads)

        job.deal(sweep, range(len(slabs)), 1, stage.sweep.warm_up)


def _slabs(sweep: Sweep, blocks: Tiling, numbers: Sequence[int]) -> Iterator[Array]:
    """The wanted blocks of each slab that has any, in the order of the sweep."""
    slabs, wanted = Tiling(blocks.shape, sweep.slab), np.zeros(len(blocks), bool)
    wanted[numbers] = True
    for number in slabs.in_order(sorted(range(len(slabs.grid)), key=lambda axis: axis == sweep.axis)):
        if wanted[found := blocks.numbers(slabs[number])].any():
            yield found[wanted[found]]


def threads_for(job: Job, stage: Stage, sink: Sink) -> int:
    """Raises if not even one block fits in memory."""
    nbytes, shared = stage.memory()
    nbytes += sink.cell_bytes * math.prod(stage.blocks) + sink.block_bytes
    return job.threads_for(stage.blocks, nbytes, shared)


def gathered(job: Job, sources: Sequence[Source]) -> list[Array]:
    """Collective. All of some sources of one shape, in memory on every rank."""
    like, collectors = sources[0].layout, [Collector() for _ in sources]
    job.threads_for(like.shape, 3 * sum(source.layout.nbytes for source in sources))
    source, sink = joined(list(zip(sources, collectors, strict=True)))
    run(job, last_stage(job, source, blocks_for(source, like.chunks), (1,) * len(like.shape)), sink)
    return [_assembled(job, *each) for each in zip(sources, collectors, strict=True)]


def _assembled(job: Job, source: Source, collector: Collector) -> Array:
    array = np.empty(source.layout.shape, source.layout.dtype)
    for region, values in job.group.fold(collector.parts, operator.add):
        at(array, region)[...] = values
    return array
