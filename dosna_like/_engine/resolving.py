"""The passes that come before the last: reductions that later steps need whole, and what passes share."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from dosna_like._engine.folding import Folding, fold_along
from dosna_like._engine.job import Job
from dosna_like._engine.percentile import can_be_sorted, percentiles
from dosna_like._engine.planner import with_replacements
from dosna_like._engine.runner import copied, gathered
from dosna_like._grid import MIB, Array, at, size_text
from dosna_like._indexing import read
from dosna_like._sources.arrays import ArraySource
from dosna_like._sources.derived import Derived, computes, graph
from dosna_like._sources.elementwise import Elementwise
from dosna_like._sources.reduced import AlongAxes, Percentiles, Reduced, scan_blocks
from dosna_like._sources.views import Cast
from dosna_like._system import host
from dosna_like.storage import Source


def grouped(sources: Iterable[Source], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    """Distinct sources, in the groups that one pass each can compute."""
    groups = defaultdict(list)
    for source in {id(each): each for each in sources}.values():
        groups[key(source)].append(source)
    return list(groups.values())


def shape_of(source: Source) -> Hashable:
    return source.layout.shape


def values_of(job: Job, sources: Sequence[Source]) -> list[Any]:
    """Collective. The values of each on every rank, as NumPy would give them."""
    sources, found = resolved(job, sources, in_memory=True), dict[int, Array]()
    for group in grouped((each for each in sources if not _is_in_memory(each)), shape_of):
        found |= dict(zip(map(id, group), gathered(job, group), strict=True))
    return [found[id(each)][()] if id(each) in found else read(each, (), 1) for each in sources]


def _is_in_memory(source: Source) -> bool:
    return not computes(source) and all(isinstance(x, Derived | ArraySource) for x in graph(source))


def resolved(
    job: Job,
    sources: Sequence[Source],
    last_pass: Callable[[Source], Hashable] = shape_of,
    in_memory: bool = False,
) -> list[Source]:
    """Collective. The graphs, with their small reductions computed by all ranks, innermost first.

    Sources with the same `last_pass` will be computed together. With `in_memory`, the results will be held
    whole, so a reduction that is one of them may be of any size.
    """
    sources, tried = list(sources), list[Source]()
    while True:
        results = {id(_under_views(each)) for each in sources if in_memory}
        nodes = {id(node): node for source in sources for node in graph(source)}
        early = {key for key, node in nodes.items() if _comes_first(node, key in results)}
        ready = (
            nodes[key] for key in nodes if key in early and early.isdisjoint(map(id, graph(nodes[key])[1:]))
        )
        steps = grouped(ready, _pass_of)
        later = [[nodes[key]] for key in early - {id(node) for step in steps for node in step}]
        passes = [[node.inputs[0] for node in step] for step in (*steps, *later)] + grouped(
            sources, last_pass
        )
        if shared := _shared(nodes.values(), passes, early, tried):
            tried.append(copy := copied(job, shared))
            new = {id(shared): copy}
        elif steps:
            new = {
                id(node): ArraySource(values, node.layout.chunks)
                for step in steps
                for node, values in zip(step, _computed(job, step), strict=True)
            }
        else:
            return sources
        sources = with_replacements(sources, new)


def _under_views(source: Source) -> Source:
    while isinstance(source, Derived) and source.selects and len(source.inputs) == 1:
        source = source.inputs[0]
    return source


def _comes_first(node: Source, is_result: bool) -> bool:
    if isinstance(node, Percentiles) and not can_be_sorted(node):
        return True
    return isinstance(node, AlongAxes) and (is_result or not node.is_large)


def _pass_of(node: AlongAxes) -> Hashable:
    """A statistic's bits depend on its blocks, so only those with the same ones share a pass."""
    source = node.inputs[0]
    return (
        (shape_of(source), node.axes, scan_blocks(source, node.axes))
        if isinstance(node, Reduced)
        else id(node)
    )


def _shared(
    nodes: Iterable[Source], passes: Sequence[Sequence[Source]], early: set[int], tried: Sequence[Source]
) -> Source | None:
    """The last costly step that several passes need, and that waits for no reduction."""
    users: Counter[int] = Counter()
    for sources in passes:
        found, pending = set[int](), list(sources)
        for node in pending:
            if id(node) not in found and id(node) not in early and isinstance(node, Derived):
                found.add(id(node))
                pending += node.inputs
        users.update(found)
    costly = [
        node
        for node in nodes
        if users[id(node)] > 1 and id(node) not in map(id, tried) and early.isdisjoint(map(id, graph(node)))
        if isinstance(node, Derived) and not node.selects and not isinstance(node, Elementwise | Cast)
    ]
    return max(costly, key=lambda node: node.depth, default=None)


def _computed(job: Job, nodes: Sequence[AlongAxes]) -> list[Array]:
    """Collective. One pass."""
    for shape in (node.layout.shape for node in nodes):
        if (nbytes := 48 * math.prod(shape)) > 4 * MIB and nbytes > host.rank_memory():
            raise MemoryError(
                f"{job.call} needs about {size_text(nbytes)} for a result of shape {shape}, but this rank "
                f"has {size_text(host.rank_memory())} of memory; pass name= to store the result instead"
            )
    if isinstance(first := nodes[0], Percentiles):
        return [percentiles(job, first)]
    methods = [node.method() for node in nodes if isinstance(node, Reduced)]
    foldings = [Folding(node.inputs[0], x.of_block, x.merge) for node, x in zip(nodes, methods, strict=True)]
    arrays = [np.empty(node.layout.shape, node.layout.dtype) for node in nodes]
    partials = fold_along(job, foldings, first.axes, scan_blocks(first.inputs[0], first.axes))
    with np.errstate(all="ignore"):
        for array, method, parts in zip(arrays, methods, partials, strict=True):
            for region, partial in parts:
                at(array, region)[...] = method.result(partial)
    return arrays
