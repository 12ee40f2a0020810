"""What is computed first: reductions that later steps need whole, and what passes or chunks share."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import Any, NamedTuple

from dosna_like._graph.derived import Derived, Together, computes, demands, graph, with_replacements
from dosna_like._graph.elementwise import Elementwise
from dosna_like._graph.reduced import AlongAxes, Percentiles, Reduced
from dosna_like._graph.views import Cast
from dosna_like._plan.blocks import scan_blocks
from dosna_like._plan.resources import Resources, Temporary
from dosna_like._plan.stages import Stage, kept, stages_for
from dosna_like.base.grid import Region, cells, enclosing, extent, grid_shape, middle_part
from dosna_like.storage import Source


class Reductions(NamedTuple):
    """Those that one pass computes. Every rank gets their values."""

    nodes: Sequence[AlongAxes]
    makes: Sequence[Temporary]

    def stages(self, resources: Resources) -> list[Stage]:
        """For a percentile that is searched for, they are those of one round."""
        first = self.nodes[0]
        if isinstance(first, Percentiles) and first.sorts:
            return stages_for(first, first.read_chunks, resources)
        blocks = first.leaves if isinstance(first, Reduced) else scan_blocks(first.inputs[0], first.axes)
        sources = [node.inputs[0] for node in self.nodes]
        return stages_for(Together(sources) if len(sources) > 1 else sources[0], blocks, resources)


class Prelude(NamedTuple):
    steps: list[Reductions | list[Stage]]
    sources: list[Source]
    """The graphs, over what the steps keep."""
    resources: Resources
    """What is left for them."""


def grouped(sources: Iterable[Source], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    """Distinct sources, in the groups that one pass each can compute."""
    groups = defaultdict(list)
    for source in dict.fromkeys(sources):
        groups[key(source)].append(source)
    return list(groups.values())


def prelude(
    sources: Sequence[Source],
    resources: Resources,
    last_passes: Sequence[Hashable] = (),
    in_memory: bool = False,
) -> Prelude:
    """The small reductions of the graphs, innermost first.

    Sources with the same entry in `last_passes`, by default their shape, will be computed together. With
    `in_memory`, the results will be held whole, so a reduction that is one of them may be of any size.
    """
    sources, steps = list(sources), list[Reductions | list[Stage]]()
    keys = last_passes or [source.layout.shape for source in sources]
    while True:
        results = {_under_views(each) for each in sources if in_memory}
        nodes = list(dict.fromkeys(node for source in sources for node in graph(source)))
        early = {node for node in nodes if _comes_first(node, node in results)}
        ready = grouped((x for x in nodes if x in early and early.isdisjoint(graph(x)[1:])), _pass_of)
        later = [[node] for node in early.difference(*ready)]
        passes = [[node.inputs[0] for node in group] for group in (*ready, *later)]
        passes += [[x for x, own in zip(sources, keys, strict=True) if own == key] for key in set(keys)]
        new: dict[Source, Temporary] = {}
        shared = _shared(nodes, passes, early, resources)
        if shared and (place := resources.place_for(shared.layout.nbytes)):
            stages, new[shared] = kept(shared, place, resources)
            steps.append(stages)
            resources = resources.less(new[shared])
        elif ready:
            new = {node: Temporary(node.layout, "every rank") for group in ready for node in group}
            steps += [Reductions(group, [new[node] for node in group]) for group in ready]
        else:
            return Prelude(steps, sources, resources)
        sources = with_replacements(sources, new)


def _under_views(source: Source) -> Source:
    while isinstance(source, Derived) and source.selects and len(source.inputs) == 1:
        source = source.inputs[0]
    return source


def _comes_first(node: Source, is_result: bool) -> bool:
    if isinstance(node, Percentiles) and not node.sorts:
        return True
    return isinstance(node, AlongAxes) and (is_result or not node.is_large)


def _pass_of(node: AlongAxes) -> Hashable:
    """A statistic's bits depend on its blocks, so only those with the same ones share a pass."""
    return (node.inputs[0].layout.shape, node.axes, node.leaves) if isinstance(node, Reduced) else node


def _shared(
    nodes: Iterable[Source], passes: Sequence[Sequence[Source]], early: Set[Source], resources: Resources
) -> Source | None:
    """The last costly step that several passes need, that waits for no reduction, and that can be kept."""
    users: Counter[Source] = Counter()
    for sources in passes:
        found, pending = set[Source](), list(sources)
        for node in pending:
            if node not in found and node not in early and isinstance(node, Derived):
                found.add(node)
                pending += node.inputs
        users.update(found)
    costly = [
        node
        for node in nodes
        if users[node] > 1 and early.isdisjoint(graph(node)) and resources.place_for(node.layout.nbytes)
        if isinstance(node, Derived) and not node.selects and not isinstance(node, Elementwise | Cast)
    ]
    return max(costly, key=lambda node: node.depth, default=None)


def read_first(source: Source, region: Region, memory: int) -> tuple[Source, Region] | None:
    """The step nearest to the result that is worth holding for a read by chunks, and the part to hold."""
    shape, chunks = source.layout.shape, source.layout.chunks
    count = math.prod(grid_shape(extent(enclosing(region, chunks, shape)), chunks))
    if count < 3 or not isinstance(source, Derived) or source.depth < 2:
        return None
    block = middle_part(region, chunks, shape)
    result = next(x for x in graph(source) if not (isinstance(x, Cast) and x.selects))  # It is never held.
    unknown: set[Source] = set()
    for one, whole in zip(*(demands(source, x, into_views=False) for x in (block, region)), strict=True):
        if not computes(node := one.node) or node in unknown:
            continue
        if not node.local and not node.selects:  # Its `needs` may name only some of what it reads.
            unknown.update(node.below)
        if len(whole.boxes) != 1:
            continue
        fits = cells(whole.boxes[0]) * node.layout.dtype.itemsize <= memory
        if fits and result not in graph(node) and count * one.effort() > node.tolerated * whole.effort():
            return node, whole.boxes[0]
    return None
