"""What operations of several passes are made of: steps with fixed tiles, and results that the plan keeps."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from dosna_like._execute import runner
from dosna_like._execute.job import Job
from dosna_like._graph.derived import Derived, Need, graph
from dosna_like._graph.views import Cast
from dosna_like._plan.blocks import blocks_for
from dosna_like._plan.resources import Resources, Temporary
from dosna_like._plan.stages import Stage, scratch_layout, stages_for
from dosna_like.base.grid import Array, Region, Shape, Tiling, cells, enclosing, extent
from dosna_like.storage import Layout, Source


class TileByTile(Derived):
    """A step that computes only whole tiles."""

    def __init__(self, inputs: Sequence[Source], layout: Layout, tile: Shape) -> None:
        super().__init__(inputs, layout)
        self.tile, self.tiles = tile, Tiling(layout.shape, tile)

    def reads(self, tiles: Region) -> list[Need]:
        """What a box of whole tiles needs."""
        return [(0, tiles)]

    @abstractmethod
    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        """Compute one tile into `out`, which is contiguous."""

    def needs(self, region: Region) -> list[Need]:
        return self.reads(enclosing(region, self.tiles.tile, self.layout.shape))

    def effort(self, region: Region) -> int:
        return cells(enclosing(region, self.tiles.tile, self.layout.shape))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        out = self._room(region, out)
        for number, inner, outer in self.tiles.pieces(region):
            if (tile := self.tiles[number]) == region and out.flags.c_contiguous:
                self.fill(tile, inputs, out)
            else:
                self.fill(tile, inputs, values := np.empty(extent(tile), out.dtype))
                out[outer] = values[inner]
        return out


def computed_once(job: Job, source: Source, layout: Layout | None = None) -> Source:
    """Collective. The values of a source, which the plan keeps for the rest of the call.

    `layout` is that of the `parts` that it gives for its blocks, if those are not its own cells.
    """
    blocks = blocks_for(source, source.layout.chunks)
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
