"""Running what comes before the last stages of a call, and the values of whole graphs."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import Folding, fold_along, percentiles
from dosna_like._execute.runner import gathered, keep, planned, up_to_last
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.derived import Derived, computes, graph, with_replacements
from dosna_like._graph.reduced import AlongAxes, Percentiles
from dosna_like._graph.views import Cast
from dosna_like._indexing import read
from dosna_like._plan.ordering import Prelude, Reductions, grouped, prelude
from dosna_like._plan.resources import Resources, Temporary
from dosna_like._plan.stages import Stage, scratch_layout, stages_for
from dosna_like.base.grid import MIB, Array, Shape, at
from dosna_like.storage import Layout, Source


def values_of(job: Job, sources: Sequence[Source]) -> list[Any]:
    """Collective. The values of each on every rank, as NumPy would give them."""
    may_convert = any(map(_makes_values, sources))
    sources, found = resolved(job, sources, in_memory=True), dict[Source, Array]()
    for group in grouped((each for each in sources if not _is_in_memory(each)), lambda x: x.layout.shape):
        found |= dict(zip(group, gathered(job, group), strict=True))
    if may_convert:
        job.report_losses()
    values = [found[each][()] if each in found else read(each, (), 1) for each in sources]
    return [x.copy() if sources[n] in sources[:n] else x for n, x in enumerate(values)]


def _is_in_memory(source: Source) -> bool:
    return not computes(source) and all(isinstance(x, Derived | ArraySource) for x in graph(source))


def resolved(
    job: Job, sources: Sequence[Source], last_passes: Sequence[Hashable] = (), in_memory: bool = False
) -> list[Source]:
    """Collective. The graphs, over the results of their `prelude`."""
    if len(sources) < 2 and not any(isinstance(node, AlongAxes) for x in sources for node in graph(x)):
        return list(sources)
    costly = list(filter(_makes_values, sources))  # For others, resources do not matter.
    plan = planned(job, costly, lambda own: prelude(sources, own, last_passes, in_memory), _kept_stages)
    made: dict[Source, Source] = {}
    for step in plan.steps:
        if isinstance(step, Reductions):
            arrays = _computed(job, with_replacements(step.nodes, made))
            made |= {x: ArraySource(a, x.layout.chunks) for x, a in zip(step.makes, arrays, strict=True)}
        else:
            assert step[-1].makes
            made[step[-1].makes] = keep(job, up_to_last(job, [stage.over(made) for stage in step]))
    return with_replacements(plan.sources, made)


def _makes_values(source: Source) -> bool:
    """Whether a graph has any step but views and reductions."""
    steps = (node for node in graph(source) if isinstance(node, Derived))
    return not all(step.selects or isinstance(step, AlongAxes) for step in steps)


def _kept_stages(plan: Prelude) -> list[Stage]:
    return [stage for step in plan.steps if not isinstance(step, Reductions) for stage in step]


def _computed(job: Job, nodes: Sequence[Any]) -> list[Array]:
    """Collective. Some `Reductions`."""
    for shape in (node.layout.shape for node in nodes):
        if (nbytes := 48 * math.prod(shape)) > 4 * MIB:
            remedy = "pass name= to store a large result instead, or allow more with memory="
            job.check_memory(nbytes, f"a result of shape {shape}", remedy)
    if isinstance(first := nodes[0], Percentiles):
        return [percentiles(job, first)]
    methods = [node.method() for node in nodes]
    pairs = zip(nodes, methods, strict=True)
    foldings = [Folding(node.inputs[0], x.of_block, x.merge, node.leaf_bytes, 0) for node, x in pairs]
    arrays = [np.empty(node.layout.shape, node.layout.dtype) for node in nodes]
    partials = fold_along(job, foldings, first.axes, first.leaves)
    with np.errstate(all="ignore"):
        for array, method, parts in zip(arrays, methods, partials, strict=True):
            for region, partial in parts:
                at(array, region)[...] = method.result(partial)
    return arrays


def computed_once(job: Job, source: Source, blocks: Shape, layout: Layout | None = None) -> Source:
    """Collective. The values of a source, which the plan keeps for the rest of the call.

    `layout` is that of the `parts` that it gives for its blocks, if those are not its own cells.
    """
    layout = layout or scratch_layout(source.layout, blocks)

    def plan(resources: Resources) -> list[Stage]:
        # A rank reads only parts of it, so even a small result does not go to every rank.
        makes = Temporary(layout, "memory" if layout.nbytes <= resources.pooled else "scratch")
        return stages_for(source, blocks, resources.less(makes), None, makes)

    values = keep(job, last := up_to_last(job, planned(job, [source], plan)))
    for each in graph(last.source):
        job.scratch.free(each)
    return _Unstamped(values, layout)


class _Unstamped(Cast):
    """Scratch has a new stamp in every run, so a resumed call must know it again by its values."""

    def __init__(self, source: Source, layout: Layout) -> None:
        super().__init__(source, layout)
        self.decodes = False  # Its checksum must not depend on where it was kept.

    def stamp(self) -> None:
        return None
