"""Sweeps: a rank walks along one axis, and keeps the last planes of each step that a filter reads.

So chained halos are not computed again, and chunks that blocks would cut are decoded once. A sweep does the
work of blocks as long as a rank's whole run, in the memory of a few planes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dosna_like._graph import blocks as planning
from dosna_like._graph.blockwise import Blockwise
from dosna_like._graph.derived import Derived, computes, demands, graph, with_replacements
from dosna_like._graph.together import Together
from dosna_like._plan.costs import COPYING, block_memory, efforts, idling, time_for
from dosna_like._plan.resources import Resources, Temporary
from dosna_like.base.grid import (
    Region,
    Shape,
    Tiling,
    bounding,
    clip,
    enclosing,
    extent,
    grow,
    whole,
    with_axis,
)
from dosna_like.storage import Source

_STEPS = (256, 64, 16, 8, 4, 2, 1)  # Planes.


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
    capacity: int
    """In planes: how many are made at a time, how many are needed at once, and how many there is room for."""
    piece: Shape
    """What a thread makes at a time."""


class Sweep(NamedTuple):
    axis: int
    slab: Shape
    """A task: whole blocks. Where planes do not fit in memory, it is a strip of them."""
    run: Shape
    """The slabs that a rank takes in a row."""
    warm_up: int
    """The slabs that a run must have to be worth starting."""
    top: Source
    """The graph, over the rings."""
    rings: Sequence[Ring]
    """Each before those that it reads."""
    nbytes: int
    """Of the rings."""
    time: float


class _Size(NamedTuple):
    axis: int
    fresh: Shape
    """What is made at a time."""
    depth: int
    capacity: int


def can_sweep(source: Source) -> bool:
    return computes(source) and all(node.local for node in _steps(source))


def best_sweep(source: Source, blocks: Shape, resources: Resources) -> Sweep | None:
    """The quickest one that fits in memory, along the first axis that the blocks cut."""
    shape = source.layout.shape
    axis = next((axis for axis, length in enumerate(shape) if blocks[axis] < length), None)
    if axis is None or not can_sweep(source) or not (axes := _moving_axes(source, axis)):
        return None
    itemsize = max(node.layout.dtype.itemsize for node in axes)
    room, best = resources.for_blocks * 3 // 4, None
    for step in _STEPS:
        thickness, before = _rounded_up(step, blocks[axis]), math.inf
        for slab in _ever_narrower(shape, blocks, axis, thickness) if thickness < shape[axis] else ():
            sizes = _sizes(source, Tiling(shape, slab).middle(), axes, step)
            if (nbytes := sum(_nbytes(node, size) for node, size in sizes.items())) > room:
                continue
            tasks = len(Tiling(shape, slab))
            run = clip(with_axis(slab, axis, thickness * math.ceil(tasks / resources.ranks)), shape)
            work = efforts(source, run)
            copies = sum(
                work.get(node, 0) * size.depth / size.fresh[size.axis] for node, size in sizes.items()
            )
            time = time_for(work) + COPYING * (copies + 2 * resources.ranks * nbytes / itemsize)
            overhead = resources.threads * planning.SMALLEST / 8 / (math.prod(slab) * itemsize)
            time *= idling(tasks, resources.ranks) * (1 + overhead * thickness / step)
            if not best or time < best[0]:
                best = time, slab, run, sizes, nbytes
            if time >= before:
                break
            before = time
    if not best:
        return None
    time, slab, run, sizes, nbytes = best
    *sources, top = _over_rings(source, list(sizes), names := [Temporary(x.layout, "ring") for x in sizes])
    rings = [
        Ring(
            name,
            own,
            size.axis,
            grain_of(node),
            size.fresh[size.axis],
            size.depth,
            size.capacity,
            _piece(own, grain_of(node), size, resources),
        )
        for name, own, (node, size) in zip(names, sources, sizes.items(), strict=True)
    ]
    found = demands(source, Tiling(shape, slab).middle(), into_views=False)
    reach = max(extent(each.boxes[0])[axes[each.node]] for each in found if each.node in sizes)
    sweep = Sweep(axis, slab, run, 2 * reach // slab[axis], top, rings, nbytes, time)
    return sweep if nbytes + thread_memory(sweep, blocks) <= resources.for_blocks else None


def thread_memory(sweep: Sweep, blocks: Shape) -> int:
    """What each thread needs beside the rings."""
    shapes = [(sweep.top, blocks), *((ring.source, ring.piece) for ring in sweep.rings)]
    return max(block_memory(source, shape) for source, shape in shapes)


def _steps(source: Source) -> list[Derived]:
    return [node for node in graph(source) if isinstance(node, Derived) and node.computes]


def grain_of(node: Source) -> Shape:
    """A source is computed or decoded in multiples of this."""
    if isinstance(node, Derived) and node.tile is not None:
        return node.tile
    return node.layout.chunks if node.decodes and not computes(node) else (1,) * len(node.layout.shape)


def _moving_axes(source: Source, axis: int) -> dict[Source, int] | None:
    """The sources that get a ring, each with its axis. None unless each just moves forward along one."""
    results = (
        source.inputs if isinstance(source, Together) else [source] * (not isinstance(source, Blockwise))
    )
    kept = {x for step in _steps(source) for x in step.inputs if step.overlaps or math.prod(grain_of(x)) > 1}
    kept = {node for node in (*kept, *results) if node.layout.shape}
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
        slab = with_axis(slab, longest, _rounded_up(slab[longest] // 2, blocks[longest]))


def _sizes(source: Source, slab: Region, axes: dict[Source, int], step: int) -> dict[Source, _Size]:
    """Of each ring, once the sweep is under way: it then asks its inputs only for its own last step."""
    asked, sizes = {source: [slab]}, {}
    for node in (node for node in graph(source) if node in asked):
        box = bounding(asked[node])
        if node in axes:
            axis, grain, shape = axes[node], grain_of(node), node.layout.shape
            depth = min(shape[axis], extent(box)[axis] + grain[axis] - 1)
            slides = any(x.overlaps and node in x.inputs for x in _steps(source)) or grain[axis] > 1
            box = enclosing(box, grain, shape)
            start = max(box[axis].start, box[axis].stop - _rounded_up(step, grain[axis]))
            box = with_axis(box, axis, slice(start, box[axis].stop))
            sizes[node] = _Size(axis, extent(box), depth, min(shape[axis], depth + slides * (depth // 2)))
        for position, part in node.needs(box) if isinstance(node, Derived) and node.computes else ():
            asked.setdefault(node.inputs[position], []).append(part)  # type: ignore[attr-defined]
    return sizes


def _nbytes(node: Source, size: _Size) -> int:
    return math.prod(with_axis(size.fresh, size.axis, size.capacity)) * node.layout.dtype.itemsize


def _over_rings(source: Source, kept: Sequence[Source], names: Sequence[Temporary]) -> list[Source]:
    """Each of the kept sources over the rings of those under it, and then the whole graph over all."""
    new = dict(zip(kept, names, strict=True))
    own = (with_replacements([node], {x: name for x, name in new.items() if x is not node}) for node in kept)
    return [each for (each,) in (*own, with_replacements([source], new))]


def _piece(source: Source, grain: Shape, size: _Size, resources: Resources) -> Shape:
    """As thick as the step and in whole rows, if that leaves each thread a piece."""
    shape, last = size.fresh, len(size.fresh) - 1
    most, itemsize = math.prod(shape) // resources.threads, source.layout.dtype.itemsize
    if not isinstance(source, Derived) or not source.computes:
        return grow(grain, shape, min(most, planning.SMALLEST // itemsize))
    largest = min(planning.LARGEST, resources.for_blocks // (32 * resources.threads))
    order = dict.fromkeys([last, size.axis, *range(last, -1, -1)])
    least = grow(grain, shape, min(most, min(planning.SMALLEST, largest // 4) // itemsize), order)
    too_large = planning.Cost(math.inf, 0)
    return planning.widened(
        shape, least, lambda x: source.cost(x) if math.prod(x) <= most else too_large, largest
    )


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit
