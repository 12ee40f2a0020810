"""The one way that work gets done: run the stages of a plan, and hand the blocks of the last to a sink.

Storing, exporting and reducing differ only in their sink.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from dosna_like._execute.fetching import fetching_ahead
from dosna_like._execute.job import Job
from dosna_like._execute.sinks import Collector, DraftSink, Sink, Sinks
from dosna_like._execute.sweeping import prepare, with_rings
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.derived import Derived, graph, stand_ins, with_replacements
from dosna_like._graph.together import Together
from dosna_like._plan.blocks import aligned_blocks, blocks_for
from dosna_like._plan.costs import block_memory
from dosna_like._plan.resources import Resources, Temporary
from dosna_like._plan.stages import Stage, stages_for
from dosna_like._plan.sweeps import Sweep, thread_memory
from dosna_like.base import spare_memory
from dosna_like.base.grid import Array, Region, Shape, Tiling, at, bounding
from dosna_like.base.threads import overlapped
from dosna_like.storage import Source

_T = TypeVar("_T")


def run(job: Job, source: Source, blocks: Shape, sink: Sink, numbers: Sequence[int] | None = None) -> None:
    """Collective. Give the sink every block of the source, or those with these C-order numbers."""
    if all(source.layout.shape):
        run_stage(job, with_rings(last_stage(job, source, blocks)), sink, numbers)


def run_in_multiples(job: Job, source: Source, unit: Shape, sink: Sink) -> None:
    """Collective. As `run`, for a sink that takes any multiples of `unit`."""
    blocks = aligned_blocks(source, unit)
    run_stages(
        job, planned(job, [source], lambda resources: stages_for(source, blocks, resources, unit)), sink
    )


def run_stages(job: Job, stages: Sequence[Stage], sink: Sink) -> None:
    """Collective."""
    run_stage(job, with_rings(up_to_last(job, stages)), sink)


def joined(outputs: Sequence[tuple[Source, Sink]]) -> tuple[Source, Sink]:
    """Sources of one shape and their sinks, for one pass that computes what they share once."""
    sources, sinks = zip(*outputs, strict=True)
    return outputs[0] if len(outputs) == 1 else (Together(sources), Sinks(sinks))


def last_stage(job: Job, source: Source, blocks: Shape, sweeps: bool = True) -> Stage:
    """Collective. Plan a graph, and run all stages but the last. What they keep serves the whole call."""

    def plan(resources: Resources) -> list[Stage]:
        return stages_for(source, blocks, resources if sweeps else resources._replace(sweeps=False))

    if (source, blocks) not in job.scratch.ready:
        job.scratch.ready[source, blocks] = up_to_last(job, planned(job, [source], plan))
    return job.scratch.ready[source, blocks]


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
        made[stage.makes] = keep(job, bound(stage, made))
        needed = {node for later in stages[number:] for node in graph(later.source)}
        for temporary in [each for each in made if each not in needed]:
            job.scratch.free(made.pop(temporary))
    return bound(stages[-1], made)


def bound(stage: Stage, made: Mapping[Source, Source]) -> Stage:
    """The stage over the results that its temporaries stand for."""
    if not (sweep := stage.sweep):
        return stage._replace(source=with_replacements([stage.source], made)[0])
    source, top, *sources = with_replacements(
        [stage.source, sweep.top, *(x.source for x in sweep.rings)], made
    )
    rings = [ring._replace(source=own) for ring, own in zip(sweep.rings, sources, strict=True)]
    return stage._replace(source=source, sweep=sweep._replace(top=top, rings=rings))


def keep(job: Job, stage: Stage) -> Source:
    """Collective. Run a stage into the place of its temporary."""
    assert isinstance(stage.makes, Temporary)
    layout, place, stage = stage.makes.layout, stage.makes.place, with_rings(stage)
    if place == "every rank":
        run_stage(job, stage, collector := Collector())
        return ArraySource(_assembled(job, stage.source, collector), layout.chunks)
    draft = job.scratch.draft(job.group, layout, in_memory=place == "memory")
    run_stage(job, stage, DraftSink(draft))
    return job.scratch.finished(draft)


def run_stage(job: Job, stage: Stage, sink: Sink, numbers: Sequence[int] | None = None) -> None:
    """Collective. The stage is `bound`, and has its rings."""
    source, tiling = stage.source, Tiling(stage.source.layout.shape, stage.blocks)
    numbers = range(len(tiling)) if numbers is None else numbers
    if not len(numbers):
        return
    threads = threads_for(job, stage, sink)
    source = stage.sweep.top if stage.sweep else source

    def task(region: Region) -> None:
        if isinstance(source, Derived):
            inputs = stand_ins(source, region)
            sink.write_parts(source.parts(region, inputs, sink.chunks))
        else:
            sink.write(region, source.peek(region))

    with spare_memory.reused():
        if not stage.sweep:
            work, threads = fetching_ahead(task, source, tiling, threads)
            return job.deal(lambda number: work(tiling[number]), numbers, threads)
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
    for number in np.moveaxis(np.arange(len(slabs)).reshape(slabs.grid), sweep.axis, -1).ravel().tolist():
        if wanted[found := blocks.numbers(slabs[number])].any():
            yield found[wanted[found]]


def threads_for(job: Job, stage: Stage, sink: Sink) -> int:
    """Raises if not even one block fits in memory."""
    sweep, blocks = stage.sweep, stage.blocks
    nbytes = thread_memory(sweep, blocks) if sweep else block_memory(stage.source, blocks)
    nbytes += sink.cell_bytes * math.prod(blocks) + sink.block_bytes
    return job.threads_for(blocks, nbytes, sweep.nbytes if sweep else 0)


def gathered(job: Job, sources: Sequence[Source]) -> list[Array]:
    """Collective. All of some sources of one shape, in memory on every rank."""
    like, collectors = sources[0].layout, [Collector() for _ in sources]
    job.threads_for(like.shape, 3 * sum(source.layout.nbytes for source in sources))
    source, sink = joined(list(zip(sources, collectors, strict=True)))
    blocks, ones = blocks_for(source, like.chunks), (1,) * len(like.shape)
    run_stages(
        job, planned(job, [source], lambda resources: stages_for(source, blocks, resources, ones)), sink
    )
    return [_assembled(job, *each) for each in zip(sources, collectors, strict=True)]


def _assembled(job: Job, source: Source, collector: Collector) -> Array:
    array = np.empty(source.layout.shape, source.layout.dtype)
    for region, values in job.group.fold(collector.parts, operator.add):
        at(array, region)[...] = values
    return array
