"""Sweeps: a rank walks along one axis, and keeps the last planes of each step that a filter reads.

So chained halos are not computed again, and chunks that blocks would cut are decoded once. A sweep does the
work of blocks as long as a rank's whole run, in the memory of a few planes.

The model in `costs` decides whether to sweep, and charges more for an input that the page cache cannot hold.
The threads of a rank share the rings of planes, so memory does not grow with their number. Rings only spare
work: what one lacks is computed when it is read.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dosna_like._graph import blocks as planning
from dosna_like._graph.blockwise import Blockwise
from dosna_like._graph.derived import Derived, Together, computes, demands, graph, with_replacements
from dosna_like._plan.costs import COPYING, disk_time, efforts, idling, time_for
from dosna_like._plan.resources import Resources, Temporary
from dosna_like.base.grid import (
    Region,
    Shape,
    Tiling,
    bounding,
    enclosing,
    extent,
    grow,
    rounded_up,
    whole,
    with_axis,
)
from dosna_like.storage import Source

_STEPS, _THIN = (256, 64, 16, 8, 4, 2, 1), 8  # Planes.


class Ring(NamedTuple):
    """The planes that are kept of one source."""

    name: Temporary
    """What the later steps read in its place."""
    source: Source
    axis: int
    grain: Shape
    """It is computed or decoded in multiples of this."""
    step: int
    depth: int
    """In planes: how many are made at a time, and how many there is room for."""
    piece: Shape
    """What a thread makes at a time."""


class Sweep(NamedTuple):
    axis: int
    slab: Shape
    """A task: whole blocks. Where planes do not fit in memory, it is a strip of them."""
    run: Shape
    """The slabs that a rank takes in a row."""
    top: Source
    """The graph, over the rings."""
    rings: Sequence[Ring]
    """Each before those that it reads."""
    nbytes: int
    """Of the rings."""
    time: float
    warm_up: int = 0
    """The slabs that a run must have to be worth starting."""


def can_sweep(source: Source) -> bool:
    return computes(source) and all(node.local for node in filter(computes, graph(source)))


def sweeps_for(source: Source, blocks: Shape, resources: Resources) -> Iterable[Sweep]:
    """Those whose rings fit in memory, along the first axis that the blocks cut. The quickest comes first."""
    shape = source.layout.shape
    axis = next((axis for axis, length in enumerate(shape) if blocks[axis] < length), None)
    if axis is None or not (axes := _moving_axes(source, axis)):
        return ()
    itemsize = max(node.layout.dtype.itemsize for node in axes)
    room, found = resources.for_blocks * 3 // 4, []
    for step in _STEPS:
        thickness, before = rounded_up(step, blocks[axis]), math.inf
        for slab in _ever_narrower(shape, blocks, axis, thickness) if thickness < shape[axis] else ():
            rings = list(_rings(source, Tiling(shape, slab).middle(), axes, step))
            if (nbytes := sum(map(_nbytes, rings))) > room:
                continue
            tasks = len(Tiling(shape, slab))
            run = with_axis(slab, axis, min(shape[axis], thickness * math.ceil(tasks / resources.ranks)))
            work = efforts(source, run)
            moved = sum(
                work.get(x.source, 0) * x.name.layout.dtype.itemsize * x.depth / x.step for x in rings
            )
            time = time_for(work) + COPYING * (moved + 2 * resources.ranks * nbytes) / itemsize
            time += disk_time(source, run, resources)
            overhead = resources.threads * planning.SMALLEST / 8 / (math.prod(slab) * itemsize)
            time *= idling(tasks, resources.ranks) * (1 + overhead * thickness / step)
            found.append(Sweep(axis, slab, run, source, rings, nbytes, time))
            if time >= before:
                break
            before = time
    return (_over_rings(sweep, resources) for sweep in sorted(found, key=lambda sweep: sweep.time))


def grain_of(node: Source) -> Shape:
    """A source is computed or decoded in multiples of this."""
    if isinstance(node, Derived) and node.tile is not None:
        return node.tile
    return node.layout.chunks if node.decodes and not computes(node) else (1,) * len(node.layout.shape)


def _moving_axes(source: Source, axis: int) -> dict[Source, int] | None:
    """The sources that get a ring, each with its axis. None unless each just moves forward along one."""
    results = source.inputs if isinstance(source, Together) else [source]
    steps = filter(computes, graph(source))
    kept = {x for step in steps for x in step.inputs if step.overlaps or math.prod(grain_of(x)) > 1}
    kept = {x for x in kept.union(() if isinstance(source, Blockwise) else results) if x.layout.shape}
    shape = source.layout.shape
    first, last = (
        {x.node: x.boxes for x in demands(source, plane, into_views=False) if x.node in kept}
        for plane in (with_axis(whole(shape), axis, slice(at, at + 1)) for at in (0, shape[axis] - 1))
    )
    axes = {}
    for node in first:
        if len(first[node]) != 1 or len(last[node]) != 1:
            return None
        sides = list(zip(first[node][0], last[node][0], strict=True))
        moving = [own for own, (a, b) in enumerate(sides) if a != b]
        if len(moving) > 1 or any(b.start < a.start for a, b in sides):
            return None
        axes[node] = moving[0] if moving else 0
    return axes


def _ever_narrower(shape: Shape, blocks: Shape, axis: int, thickness: int) -> Iterator[Shape]:
    """Slabs of whole planes, and then strips of about half the size each."""
    slab = with_axis(shape, axis, thickness)
    while True:
        yield slab
        if not (others := [a for a in range(len(shape)) if a != axis and slab[a] > blocks[a]]):
            return
        longest = max(others, key=slab.__getitem__)
        slab = with_axis(slab, longest, rounded_up(slab[longest] // 2, blocks[longest]))


def _rings(source: Source, slab: Region, axes: dict[Source, int], step: int) -> Iterator[Ring]:
    """As they are once the sweep is under way: each then asks its inputs only for its own last step."""
    asked = {source: [slab]}
    for node in (node for node in graph(source) if node in asked):
        box = bounding(asked[node])
        if node in axes:
            axis, grain, shape = axes[node], grain_of(node), node.layout.shape
            depth = rounded_up(min(shape[axis], extent(box)[axis] + grain[axis] - 1), grain[axis])
            box = enclosing(box, grain, shape)
            start = max(box[axis].start, box[axis].stop - rounded_up(step, grain[axis]))
            box = with_axis(box, axis, slice(start, box[axis].stop))
            fresh = extent(box)
            yield Ring(Temporary(node.layout, "ring"), node, axis, grain, fresh[axis], depth, fresh)
        for position, part in node.needs(box) if computes(node) else ():
            asked.setdefault(node.inputs[position], []).append(part)  # type: ignore[attr-defined]


def _nbytes(ring: Ring) -> int:
    return math.prod(with_axis(ring.piece, ring.axis, ring.depth)) * ring.name.layout.dtype.itemsize


def _over_rings(sweep: Sweep, resources: Resources) -> Sweep:
    """Each step reads the rings of those under it, and is cut into pieces for the threads."""
    source, names, rings = sweep.top, {ring.source: ring.name for ring in sweep.rings}, []
    for ring in sweep.rings:
        (own,) = with_replacements([ring.source], {x: names[x] for x in names if x is not ring.source})
        rings.append(ring._replace(source=own, piece=_piece(own, ring, resources)))
    slab = Tiling(source.layout.shape, sweep.slab).middle()
    boxes = {each.node: each.boxes for each in demands(source, slab, into_views=False)}
    reach = max(extent(boxes[ring.source][0])[ring.axis] for ring in sweep.rings)
    (top,) = with_replacements([source], names)
    return sweep._replace(top=top, rings=rings, warm_up=2 * reach // sweep.slab[sweep.axis])


def _piece(source: Source, ring: Ring, resources: Resources) -> Shape:
    """In whole rows, if each thread still gets one. Reads take whole chunks.

    It starts thin: a separable filter repeats its first pass in a plane's halo, but in no further plane.
    """
    shape, grain, last = ring.piece, ring.grain, len(ring.piece) - 1
    most, itemsize = math.prod(shape) // resources.threads, source.layout.dtype.itemsize
    if not computes(source):
        layout = source.layout
        unit = layout.chunks if layout.chunk_nbytes <= planning.SMALLEST else grain
        return grow(unit, layout.shape, min(most, planning.SMALLEST // itemsize))
    largest = min(planning.LARGEST, resources.for_blocks // (32 * resources.threads))
    order = dict.fromkeys([last, ring.axis, *range(last, -1, -1)])
    count = min(most, min(planning.SMALLEST, largest // 4) // itemsize)
    thin = with_axis(shape, ring.axis, min(shape[ring.axis], rounded_up(_THIN, grain[ring.axis])))
    least = grow(grow(grain, thin, count, order), shape, count, order)
    too_large = planning.Cost(math.inf, 0)
    return planning.widened(
        shape, least, lambda x: source.cost(x) if math.prod(x) <= most else too_large, largest
    )
