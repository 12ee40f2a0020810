"""The results that one pass of an operation leaves for the next."""

from dosna_like._execute import runner
from dosna_like._execute.job import Job
from dosna_like._graph.derived import graph
from dosna_like._graph.views import Cast
from dosna_like._plan.resources import Resources, Temporary
from dosna_like._plan.stages import Stage, scratch_layout, stages_for
from dosna_like.base.grid import Shape
from dosna_like.storage import Layout, Source


def computed_once(job: Job, source: Source, blocks: Shape, layout: Layout | None = None) -> Source:
    """Collective. The values of a source, which the plan keeps for the rest of the call.

    `layout` is that of the `parts` that it gives for its blocks, if those are not its own cells.
    """
    layout = layout or scratch_layout(source.layout, blocks)

    def plan(resources: Resources) -> list[Stage]:
        # A rank reads only parts of it, so even a small result does not go to every rank.
        makes = Temporary(layout, "memory" if layout.nbytes <= resources.pooled else "scratch")
        return stages_for(source, blocks, resources.less(makes), None, makes)

    values = runner.keep(job, last := runner.up_to_last(job, runner.planned(job, [source], plan)))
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
