"""What a graph costs in blocks of some shape. It is found from a few blocks, alike on every rank."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence

from dosna_like._grid import MIB, Region, Shape, Tiling, divides
from dosna_like._sources import blocks as planning
from dosna_like._sources.derived import Derived, computes, demands, graph, working_memory
from dosna_like.storage import Source

SMALL = 32 * MIB
"""A result up to this size is kept in memory, and the chunks of such an input stay in the cache."""
_SAMPLES = 16


def _samples(tiling: Tiling, count: int) -> list[Region]:
    """Spread by the golden ratio, which no grid is in step with."""
    total = len(tiling)
    numbers = (
        range(total) if total <= count else [int((0.5 + n * 0.6180339887) % 1 * total) for n in range(count)]
    )
    return [tiling[number] for number in numbers]


def block_memory(source: Source, blocks: Shape) -> int:
    regions = _samples(Tiling(source.layout.shape, blocks), 4 if computes(source) else 1)
    first = Tiling(source.layout.shape, blocks)[0]  # No block is larger.
    return max(working_memory(demands(source, region, into_views=False)) for region in [first, *regions])


def wasteful(source: Source, blocks: Shape, passed: Collection[Source]) -> Source | None:
    """The step nearest to the result that would be computed, or decoded, more often than a copy costs.

    Those that are `passed` are not considered.
    """
    nodes, tiling = graph(source), Tiling(source.layout.shape, blocks)
    candidates = [node for node in nodes if id(node) not in map(id, passed) and _tolerance(node) < math.inf]
    if (
        isinstance(source, Derived)
        and source.computes
        and divides(source.blocks(blocks), blocks, tiling.shape)
    ):
        candidates = [node for node in candidates if node is not source]
    if not candidates:
        return None
    efforts: dict[int, list[int]] = {}
    pieces: dict[int, list[int]] = {}
    for region in _samples(tiling, _SAMPLES):
        for each in demands(source, region, into_views=False):
            if each.boxes:
                efforts.setdefault(id(each.node), []).append(each.effort())
                if isinstance(each.node, Derived):
                    pieces.setdefault(id(each.node), []).append(each.node.piece_count(each.boxes[0]))
    reads = {id(source): float(len(tiling))}
    for step in (node for node in nodes if isinstance(node, Derived)):
        computed = reads[id(step)] * statistics.fmean(pieces.get(id(step), [1]))
        for position, inner in enumerate(step.inputs):
            reads[id(inner)] = max(reads.get(id(inner), 1), computed * step.share_of(position))
    for node in candidates:
        found = efforts.get(id(node), [0])
        if sum(found) / len(found) * reads[id(node)] > _tolerance(node) * math.prod(node.layout.shape):
            return node
    return None


def _tolerance(node: Source) -> float:
    if isinstance(node, Derived) and node.computes:
        return node.tolerated if node.layout.dtype.kind in "biufcSV" else math.inf
    return planning.TOLERATED_DECODES if node.decodes and node.layout.nbytes > SMALL else math.inf


def replaced(source: Source, old: Source, new: Source) -> Source:
    """The graph with another source of the same values in place of one."""
    return with_replacements([source], {} if new is old else {id(old): new})[0]


def with_replacements(sources: Sequence[Source], new: Mapping[int, Source]) -> list[Source]:
    """Several graphs, with the sources of some ids replaced. What they shared, they still share."""
    made = dict(new)
    for node in (node for source in sources for node in reversed(graph(source))):
        if isinstance(node, Derived) and id(node) not in made and any(id(x) in made for x in node.inputs):
            made[id(node)] = node.over([made.get(id(each), each) for each in node.inputs])
    return [made.get(id(source), source) for source in sources]
