"""What one pass of an operation leaves in scratch for the next."""

from dosna_like._base.grid import Array, Region, Shape
from dosna_like._execute.job import Job
from dosna_like._execute.runner import run
from dosna_like._execute.sinks import DraftSink
from dosna_like._plan.stages import scratch_layout
from dosna_like.storage import Draft, Source


class Interim(Source):
    """A finished scratch dataset. It has no stamp, so a resumed call knows it again by its values."""

    def __init__(self, draft: Draft) -> None:
        """Collective."""
        self._source = source = draft.finish()
        self.layout, self.decodes, self.fetches = source.layout, source.decodes, source.fetches

    def read_into(self, region: Region, out: Array) -> None:
        self._source.read_into(region, out)

    def peek(self, region: Region) -> Array:
        return self._source.peek(region)


def staged(job: Job, source: Source, blocks: Shape) -> Interim:
    """Collective. Compute a source into scratch."""
    draft = job.scratch.draft(job.group, scratch_layout(source.layout, blocks))
    with job.with_scratch(job.scratch.nested()) as inner:
        run(inner, source, blocks, DraftSink(draft))
    return Interim(draft)
