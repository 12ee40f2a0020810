"""The stages that compute a graph: each is dealt out in blocks, and all but the last keep their result.

Where the blocks of two steps cross, the first becomes a stage of its own. Its result is shuffled through the
ranks' memory if it fits there, and else spilled to scratch.

To find such steps, the planner follows 16 blocks down the graph. A step whose cells would be computed more
often than its `tolerated`, usually 1.5 to 3 times, is computed first. So is an input whose chunks would be
decoded more than three times, or hardly more than once if many ranks can hold it. A result of up to 32 MiB,
or an eighth of the memory, is kept on every rank. A reduction that later steps need whole is computed in a
pass before them.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dosna_like._graph.blockwise import Blockwise
from dosna_like._graph.derived import Together, computes, demands, graph, with_replacements
from dosna_like._graph.lines import Kept
from dosna_like._plan import costs
from dosna_like._plan.blocks import TOLERATED_DECODES, aligned_blocks, blocks_for, multiple_of, own_blocks
from dosna_like._plan.resources import Place, Resources, Temporary
from dosna_like._plan.sweeps import Sweep, can_sweep, grain_of, sweeps_for
from dosna_like.base.grid import KIB, MIB, Shape, Tiling, bounding, clip, divides, extent, grow, with_axis
from dosna_like.storage import Layout, Source

_SHORTEST_RUN, _LONG_RUN, _LARGEST_COPY = 64 * KIB, MIB, 256 * MIB
_KEEPING = {"memory": costs.SHUFFLING, "scratch": costs.SPILLING}
_FOR_RESUMING = Resources(1, 1, 4096 * MIB, 0)


@dataclass(frozen=True, eq=False)
class Stage:
    source: Source
    blocks: Shape
    sweep: Sweep | None = None
    makes: Temporary | None = None
    """None for the last, whose blocks go to the caller's sink."""
    regroups: bool = False
    """True if it only cuts the result of the stage before into whole chunks."""

    @functools.cached_property
    def efforts(self) -> dict[Source, float]:
        return costs.efforts(self.source, self.sweep.run if self.sweep else self.blocks)

    def time(self, resources: Resources) -> float:
        layout = self.source.layout
        keeping = _KEEPING.get(self.makes.place, 0) if self.makes else 0
        idling = costs.idling(len(Tiling(layout.shape, self.blocks)), resources.ranks * resources.threads)
        own = self.sweep.time if self.sweep else self.work(resources) * idling
        return own + keeping * math.prod(layout.shape)

    def work(self, resources: Resources) -> float:
        """The time for its blocks, one by one."""
        return costs.time_for(self.efforts) + costs.disk_time(self.source, self.blocks, resources)

    def memory(self) -> tuple[int, int]:
        """What each thread needs, and what the threads share."""
        if not (sweep := self.sweep):
            return costs.block_memory(self.source, self.blocks), 0
        shapes = [(sweep.top, self.blocks), *((ring.source, ring.piece) for ring in sweep.rings)]
        return max(costs.block_memory(source, shape) for source, shape in shapes), sweep.nbytes

    def over(self, made: Mapping[Source, Source]) -> "Stage":
        """The same stage, over the results that its temporaries stand for."""
        if not (sweep := self.sweep):
            return replace(self, source=with_replacements([self.source], made)[0])
        graphs = [self.source, sweep.top, *(ring.source for ring in sweep.rings)]
        source, top, *sources = with_replacements(graphs, made)
        rings = [ring._replace(source=own) for ring, own in zip(sweep.rings, sources, strict=True)]
        return replace(self, source=source, sweep=sweep._replace(top=top, rings=rings))


def is_small(source: Source, resources: Resources) -> bool:
    return not source.layout.nbytes or all(node.layout.nbytes <= resources.small for node in graph(source))


def stages_for(
    source: Source,
    blocks: Shape,
    resources: Resources,
    unit: Shape | None = None,
    makes: Temporary | None = None,
) -> list[Stage]:
    """The last stage has these blocks. If `unit` is given, it may have other multiples of that."""
    if not math.prod(source.layout.shape):
        return [Stage(source, blocks, None, makes)]
    stages = _stages_in_blocks(source, blocks, resources, unit, makes)
    blocks, workers = stages[-1].blocks, resources.ranks * resources.threads
    too_few = not stages[-1].sweep and len(Tiling(source.layout.shape, blocks)) < workers
    if not (too_few and unit and computes(source) and _may_shrink(source, resources)):
        return stages
    if (halves := _halved(blocks, unit)) == blocks:
        return stages
    shared = stages_for(source, halves, resources, unit, makes)
    return shared if _time(shared, resources) < 0.9 * _time(stages, resources) else stages


def _stages_in_blocks(
    source: Source, blocks: Shape, resources: Resources, unit: Shape | None, makes: Temporary | None
) -> list[Stage]:
    earlier: list[Stage] = []
    while True:
        stage = _swept(Stage(source, _fitting(source, blocks, unit, resources), None, makes), resources)
        if not (node := _wasteful(stage, resources)):
            return [*earlier, stage]
        place = resources.place_for(node.layout.nbytes)
        assert place
        if node is source and unit and not computes(node):
            written, blocks = _long_runs(node.layout, own_blocks(node), blocks, place, resources)
            stages, temporary = kept(node, place, resources, written, blocks)
        else:
            stages, temporary = kept(node, place, resources, asked=_asked_of(node, stage))
        earlier += stages
        # What was kept on the way serves this stage too.
        made = {x.makes.step: x.makes for x in stages if x.makes and x.makes.step}
        made |= dict.fromkeys(_alike(node, source), temporary)
        (source,) = with_replacements([source], made)
        for each in set(made.values()).intersection(graph(source)):
            resources = resources.less(each)


def _alike(node: Source, source: Source) -> list[Source]:
    """The steps of a graph that have the values of one of them."""
    values = node.inputs[0] if isinstance(node, Kept) else node
    return [values, *(x for x in graph(source) if isinstance(x, Kept) and x.inputs[0] is values)]


def kept(
    source: Source, place: Place, resources: Resources, blocks: Shape = (), asked: Shape = ()
) -> tuple[list[Stage], Temporary]:
    """Stages whose last keeps all of a source, for reads of about the shape `asked`; and what it keeps."""
    layout = source.layout
    resources = resources.less(Temporary(layout, place))
    blocks = _fitting(source, blocks or own_blocks(source), grain_of(source), resources)
    chunks = layout.chunks if place == "every rank" else _tiles(layout, blocks, asked or blocks)
    makes = Temporary(scratch_layout(layout, chunks), place, source)
    return stages_for(source, blocks, resources, None, makes), makes


def stages_together(source: Together, unit: Shape, resources: Resources) -> list[Stage]:
    """For several results in multiples of `unit`. There are none if such blocks do not fit in memory."""
    stages = stages_for(source, aligned_blocks(source, unit), resources, unit)
    last = stages[-1]
    fits = last.sweep or not all(source.layout.shape) or _fits(last.source, last.blocks, resources)
    return stages if fits else []


def stages_to_store(
    source: Source,
    chunks: Shape,
    whole_chunks: bool,
    resumes: bool,
    resources: Resources,
    strips: bool = False,
) -> list[Stage]:
    """What a run that `resumes` has finished stays valid with any resources.

    With `strips`, large chunks may be written in parts. That can spare a spill, or deepen a sweep.
    """
    stages = _stages_in_chunks(source, chunks, whole_chunks, resumes, resources)
    strip = grow((1,) * len(chunks), chunks, max(1, _LONG_RUN // source.layout.dtype.itemsize))
    if not strips or resumes or strip == chunks or (len(stages) == 1 and not stages[0].sweep):
        return stages
    in_strips = _stages_in_chunks(source, strip, whole_chunks, resumes, resources)
    return in_strips if _time(in_strips, resources) < 0.9 * _time(stages, resources) else stages


def _stages_in_chunks(
    source: Source, chunks: Shape, whole_chunks: bool, resumes: bool, resources: Resources
) -> list[Stage]:
    layout, blocks = source.layout, blocks_for(source, chunks)
    aligned, in_chunks = divides(chunks, blocks, layout.shape), multiple_of(chunks, layout)

    def in_own_blocks(resources: Resources) -> list[Stage]:
        if aligned or not (whole_chunks or resumes):
            return stages_for(source, blocks, resources, chunks if aligned else None)
        # Regrouping the blocks afterwards is far cheaper than rewriting a chunk for each.
        if resumes:  # The next run must find the same chunks.
            makes = Temporary(scratch_layout(layout, blocks), "scratch")
            stages = stages_for(source, blocks, resources, None, makes)
        else:
            place: Place = "memory" if layout.nbytes <= resources.pooled else "scratch"
            stages, makes = kept(source, place, resources, blocks, in_chunks)
        return [*stages, Stage(makes, in_chunks, regroups=True)]

    if isinstance(source, Blockwise) or not can_sweep(source) or is_small(source, resources):
        return in_own_blocks(resources)
    basis = _FOR_RESUMING if resumes else resources
    own = in_own_blocks(basis)
    if len(own) > 1 or _repeats_work(Stage(source, blocks), basis):
        swept = stages_for(source, in_chunks, basis)
        if swept[-1].sweep and _time(swept, basis) < _time(own, basis):
            return stages_for(source, in_chunks, resources) if resumes else swept
    return in_own_blocks(resources) if resumes else own


def _time(stages: list[Stage], resources: Resources) -> float:
    return sum(stage.time(resources) for stage in stages)


def scratch_layout(layout: Layout, chunks: Shape) -> Layout:
    return Layout(layout.shape, layout.dtype, chunks, np.zeros((), layout.dtype)[()])


def _fits(source: Source, blocks: Shape, resources: Resources) -> bool:
    """A sink may take as much again."""
    return 2 * costs.block_memory(source, blocks) <= resources.for_blocks


def _fitting(source: Source, blocks: Shape, unit: Shape | None, resources: Resources) -> Shape:
    """The blocks, halved for as long as one would not fit in memory."""
    if unit is not None and _may_shrink(source, resources):
        while not _fits(source, blocks, resources) and (halves := _halved(blocks, unit)) != blocks:
            blocks = halves
    return blocks


def _may_shrink(source: Source, resources: Resources) -> bool:
    steps = filter(computes, graph(source))
    fixed = isinstance(source, Blockwise) or not all(step.local or step.selects for step in steps)
    return not fixed and not is_small(source, resources)


def _halved(blocks: Shape, unit: Shape) -> Shape:
    """Along the axis on which they hold the most units. A single unit stays as it is."""
    counts = [-(-block // step) for block, step in zip(blocks, unit, strict=True)]
    if max(counts, default=1) == 1:
        return blocks
    axis = counts.index(max(counts))
    return with_axis(blocks, axis, counts[axis] // 2 * unit[axis])


def _repeats_work(stage: Stage, resources: Resources) -> bool:
    return stage.work(resources) > 1.2 * Stage(stage.source, stage.source.layout.shape).work(resources)


def _swept(stage: Stage, resources: Resources) -> Stage:
    """With a sweep, if one fits in memory and is quicker than taking the blocks one by one."""
    source = stage.source
    if (
        resources.sweeps
        and not is_small(source, resources)
        and can_sweep(source)
        and _repeats_work(stage, resources)
    ):
        unswept = stage.time(resources)
        for sweep in sweeps_for(source, stage.blocks, resources):
            if (swept := replace(stage, sweep=sweep)).time(resources) >= unswept:
                break
            if sum(swept.memory()) <= resources.for_blocks:
                return swept
    return stage


def _wasteful(stage: Stage, resources: Resources) -> Source | None:
    """The step nearest to the result that would be computed, or decoded, more often than keeping it costs."""
    source, shape = stage.source, stage.source.layout.shape
    limits = {node: limit for node in graph(source) if (limit := _tolerance(node, resources)) < math.inf}
    if stage.makes or (computes(source) and divides(blocks_for(source, stage.blocks), stage.blocks, shape)):
        limits.pop(source, None)
    return next((x for x in limits if stage.efforts.get(x, 0) > limits[x] * math.prod(x.layout.shape)), None)


def _tolerance(node: Source, resources: Resources) -> float:
    place = resources.place_for(node.layout.nbytes)
    if computes(node):
        return node.tolerated if place and node.layout.dtype.kind in "biufcSV" else math.inf
    if not node.decodes or place in (None, "every rank"):
        return math.inf
    # The ranks share the bandwidth of one file system, while that of their memory adds up.
    return 1.1 + 1 / resources.ranks if place == "memory" else TOLERATED_DECODES


def _asked_of(node: Source, stage: Stage) -> Shape:
    """The extent of what the first block reads of a source, or () if it reads none of it."""
    region = Tiling(stage.source.layout.shape, stage.sweep.slab if stage.sweep else stage.blocks)[0]
    boxes = next(each.boxes for each in demands(stage.source, region) if each.node is node)
    return extent(bounding(boxes))


def _shared_part(shape: Shape, written: Shape, read: Shape) -> Shape:
    """A tile of which the written blocks consist, and of which a read uses all that it can."""
    return clip([b if a >= n else a for n, a, b in zip(shape, written, read, strict=True)], shape)


def _tiles(layout: Layout, written: Shape, read: Shape) -> Shape:
    """Chunks in which a kept result is both written and read in long runs."""
    tile = _shared_part(layout.shape, written, read)
    whole = [axis for axis in reversed(range(len(tile))) if written[axis] >= layout.shape[axis]]
    return grow(tile, layout.shape, _SHORTEST_RUN // layout.dtype.itemsize, whole)


def _long_runs(
    layout: Layout, written: Shape, read: Shape, place: Place, resources: Resources
) -> tuple[Shape, Shape]:
    """The blocks of both halves of a spill, doubled in turn until the tiles that they share are large."""
    shape, itemsize, both = layout.shape, layout.dtype.itemsize, [written, read]
    workers = resources.ranks * resources.threads
    most = min(_LARGEST_COPY, resources.for_blocks // (4 * resources.threads), layout.nbytes // (8 * workers))
    while place == "scratch" and math.prod(_shared_part(shape, *both)) * itemsize < _LONG_RUN:
        side = int(math.prod(both[1]) < math.prod(both[0]))
        own, other = both[side], both[1 - side]
        axes = [axis for axis in range(len(shape)) if own[axis] < other[axis]]
        if not axes or 2 * math.prod(own) * itemsize > most:
            break
        both[side] = clip(with_axis(own, axes[-1], 2 * own[axes[-1]]), shape)
    return both[0], both[1]
