"""The one way that work gets done: plan a graph of sources, compute its blocks, and hand them to a sink.

Storing, exporting and reducing differ only in their sink.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dosna_like._engine import planner
from dosna_like._engine.fetching import fetching_ahead
from dosna_like._engine.job import Job
from dosna_like._grid import MIB, Array, Region, Shape, Tiling, at
from dosna_like._sources.arrays import ArraySource
from dosna_like._sources.blocks import plan_blocks
from dosna_like._sources.derived import Derived, Parts, computes, stand_ins
from dosna_like._sources.together import Together
from dosna_like._sources.views import blocks_for
from dosna_like._system import spare_memory
from dosna_like.storage import Draft, Layout, Source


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


def run(job: Job, source: Source, blocks: Shape, sink: Sink, numbers: Sequence[int] | None = None) -> None:
    """Collective. Give the sink every block of the source, or those with these C-order numbers."""
    tiling = Tiling(source.layout.shape, blocks)
    numbers = range(len(tiling)) if numbers is None else numbers
    if not len(numbers):
        return
    source = planned(job, source, blocks)

    def task(region: Region) -> None:
        if isinstance(source, Derived):
            inputs = stand_ins(source, region, job.losses)
            sink.write_parts(source.parts(region, inputs, job.losses, sink.chunks))
        else:
            sink.write(region, source.peek(region))

    work, threads = fetching_ahead(task, source, tiling, threads_for(job, source, blocks, sink))
    with spare_memory.reused():
        job.deal(lambda number: work(tiling[number]), numbers, threads)


def run_together(
    job: Job, outputs: Sequence[tuple[Source, Sink]], blocks: Shape, numbers: Sequence[int] | None = None
) -> None:
    """Collective. As `run`, in one pass for sources of one shape. What they share is computed once."""
    if len(outputs) == 1:
        return run(job, outputs[0][0], blocks, outputs[0][1], numbers)
    together = Together([source for source, _ in outputs])
    run(job, together, blocks, _Sinks([sink for _, sink in outputs]), numbers)


def threads_for(job: Job, source: Source, blocks: Shape, sink: Sink) -> int:
    """For a planned source. Raises if not even one block fits in memory."""
    nbytes = planner.block_memory(source, blocks) + sink.cell_bytes * math.prod(blocks) + sink.block_bytes
    return job.threads_for(blocks, nbytes)


def planned(job: Job, source: Source, blocks: Shape) -> Source:
    """Collective. The graph, with copies in place of what these blocks would compute or decode too often."""
    key = id(source), blocks
    if key not in job.scratch.plans:
        graph, passed = source, list[Source]()
        while node := planner.wasteful(graph, blocks, passed):
            passed.append(copy := copied(job, node))  # A store may decode even its scratch.
            graph = planner.replaced(graph, node, copy)
        job.scratch.plans[key] = source, graph
    return job.scratch.plans[key][1]


def copied(job: Job, source: Source) -> Source:
    """Collective. An uncompressed copy, or the source itself if there is no room for one."""
    layout = source.layout
    if layout.nbytes <= planner.SMALL:
        return ArraySource(gathered(job, [source])[0], layout.chunks)
    if not job.scratch.has_room(job.group, layout.nbytes):
        return source
    if computes(source):
        blocks = blocks_for(source, layout.chunks)
    else:
        blocks = plan_blocks(layout.shape, layout.chunks, layout.dtype.itemsize, smallest=8 * MIB)
    draft = job.scratch.draft(job.group, scratch_layout(layout, blocks))
    with job.with_scratch(job.scratch.nested()) as inner:
        run(inner, source, blocks, DraftSink(draft))
    return draft.finish()


def scratch_layout(layout: Layout, blocks: Shape) -> Layout:
    return Layout(layout.shape, layout.dtype, blocks, np.zeros((), layout.dtype)[()])


def gathered(job: Job, sources: Sequence[Source]) -> list[Array]:
    """Collective. All of some sources of one shape, in memory on every rank."""
    like, collectors = sources[0].layout, [Collector() for _ in sources]
    job.threads_for(like.shape, 3 * sum(source.layout.nbytes for source in sources))
    blocks = blocks_for(sources[0] if len(sources) == 1 else Together(sources), like.chunks)
    run_together(job, list(zip(sources, collectors, strict=True)), blocks)
    arrays = [np.empty(like.shape, source.layout.dtype) for source in sources]
    for array, collector in zip(arrays, collectors, strict=True):
        for region, values in job.group.fold(collector.parts, operator.add):
            at(array, region)[...] = values
    return arrays
