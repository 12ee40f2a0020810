"""The base of filters: sources whose cells each depend on a neighbourhood of one input."""

import math
from collections.abc import Iterator, Sequence

from dosna_like._graph.derived import Derived, Need
from dosna_like._graph.halo import regions_with_halo
from dosna_like.base.grid import Halo, Region, extent, padded
from dosna_like.storage import Layout, Source


class Stencil(Derived):
    """`modes` has SciPy's boundary mode for each axis."""

    local, overlaps, tolerated = True, True, 2.5

    def __init__(self, source: Source, layout: Layout, halo: Halo, modes: Sequence[str]) -> None:
        super().__init__([source], layout)
        self.halo, self.modes, self.decodes = halo, modes, True
        self.itemsize = source.layout.dtype.itemsize
        """Of the block with its halo, as it is worked on."""

    def needs(self, region: Region) -> Iterator[Need]:
        return ((0, part) for part in regions_with_halo(self.layout.shape, region, self.halo, self.modes))

    def work_bytes(self, region: Region) -> int:
        return (self.itemsize + self.cell_bytes) * math.prod(padded(extent(region), self.halo))
