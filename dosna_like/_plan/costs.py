"""What a graph costs in blocks of some shape. It is found from a few blocks, alike on every rank."""

import math
from collections.abc import Mapping
from statistics import fmean

from dosna_like._graph.derived import Demand, Derived, computes, demands, graph, working_memory
from dosna_like._graph.elementwise import Elementwise
from dosna_like._graph.piecewise import Piecewise
from dosna_like._plan.resources import Resources
from dosna_like.base.grid import Region, Shape, Tiling, cells, enclosing
from dosna_like.base.spans import CHEAP_GAP
from dosna_like.storage import Layout, Source

COPYING, READING, DECODING, SHUFFLING, SPILLING = 0.25, 0.75, 2.0, 0.5, 2.0
"""The time for a cell, over that of filtering it."""
_SAMPLES = 16


def _samples(tiling: Tiling, count: int) -> list[Region]:
    """Spread by the golden ratio, which no grid is in step with."""
    total = len(tiling)
    spread = (int((0.5 + n * 0.6180339887) % 1 * total) for n in range(count))
    return [tiling[number] for number in (range(total) if total <= count else spread)]


def block_memory(source: Source, blocks: Shape) -> int:
    tiling = Tiling(source.layout.shape, blocks)
    regions = [tiling[0], *_samples(tiling, 4 if computes(source) else 1)]  # None is larger than the first.
    return max(working_memory(demands(source, region, into_views=False)) for region in regions)


def efforts(source: Source, blocks: Shape) -> dict[Source, float]:
    """The cells that all blocks together compute, decode or read of each source, down to the operands."""
    tiling = Tiling(source.layout.shape, blocks)
    found: dict[Source, list[Demand]] = {}
    for region in _samples(tiling, _SAMPLES):
        for each in demands(source, region, into_views=False):
            if each.boxes:
                found.setdefault(each.node, []).append(each)
    reads = {source: float(len(tiling))}
    for step in (node for node in graph(source) if isinstance(node, Derived)):
        computed = reads[step]
        if isinstance(step, Piecewise) and step in found:
            computed *= fmean(step.piece_count(each.boxes[0]) for each in found[step])
        for position, inner in enumerate(step.inputs):
            reads[inner] = max(reads.get(inner, 1), computed * step.share_of(position))
    return {x: fmean(map(Demand.effort, found[x])) * reads[x] for x in graph(source) if x in found}


def time_for(work: Mapping[Source, float]) -> float:
    """Of some `efforts`, counted in cells of a filter."""
    return sum(_weight(node) * count for node, count in work.items())


def disk_time(source: Source, blocks: Shape, resources: Resources) -> float:
    """What comes on top for uncompressed inputs that are too large for the page cache."""
    inputs = [x for x in graph(source) if not isinstance(x, Derived) and not x.decodes]
    if not (large := {x: _pages(x.layout) for x in inputs if x.layout.nbytes > resources.cached}):
        return 0.0
    tiling = Tiling(source.layout.shape, blocks)
    found = [list(demands(source, region)) for region in _samples(tiling, _SAMPLES)]
    boxes = ((x.node, box) for own in found for x in own if x.node in large for box in x.boxes)
    total = sum(cells(enclosing(box, large[node], node.layout.shape)) for node, box in boxes)
    return READING * total * len(tiling) / len(found)


def _pages(layout: Layout) -> Shape:
    """The parts of a chunk that are read whole, because the gaps within them are too short to skip."""
    sides = enumerate(layout.chunks)
    return tuple(
        n if math.prod(layout.chunks[a:]) * layout.dtype.itemsize <= CHEAP_GAP else 1 for a, n in sides
    )


def _weight(node: Source) -> float:
    if isinstance(node, Elementwise):
        return COPYING + node.slow_steps()
    if computes(node):
        return COPYING if node.selects else 1.0
    return DECODING if node.decodes else COPYING


def idling(tasks: int, ranks: int) -> float:
    """How much longer equal tasks take because they do not go evenly into the ranks."""
    return math.ceil(tasks / ranks) * ranks / tasks if tasks else 1.0
