"""The base of sources whose blocks may need far more input than fits in memory, as in shrinking."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Derived, Need
from dosna_like.base.grid import Array, Region, Shape, at, cells, clip, cut, enclosing, middle_part, relative
from dosna_like.storage import Layout, Source


class Piecewise(Derived):
    """It computes any region in pieces, one after another, and holds the input of only one at a time.

    The pieces have the shape `smallest`, or a multiple of it if that reads much less twice.
    """

    def __init__(self, source: Source, layout: Layout, smallest: Shape) -> None:
        super().__init__([source], layout)
        self.piece = clip(layout.shape, layout.shape)  # So that `cost` sees each candidate in one piece.
        self.piece = planning.widened(layout.shape, clip(smallest, layout.shape), self.cost)

    @abstractmethod
    def reads(self, piece: Region) -> Iterable[Region]:
        """The regions of the input that `fill` will read."""

    @abstractmethod
    def fill(self, piece: Region, source: Source, out: Array) -> None:
        """Compute one piece into `out`. `source` stands in for the input."""

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        out = self._room(region, out)
        for piece in cut(region, self.piece):
            self.fill(piece, inputs[0], at(out, relative(piece, region)))
        return out

    def needs(self, region: Region) -> list[Need]:
        return [(0, part) for part in self.reads(self.typical_piece(region))]

    def typical_piece(self, region: Region) -> Region:
        """The piece in the middle of a region, which stands for all in planning."""
        return middle_part(region, self.piece, self.layout.shape)

    def piece_count(self, region: Region) -> int:
        sides = zip(region, self.piece, strict=True)
        return math.prod(-(-part.stop // step) - part.start // step for part, step in sides)

    def effort(self, region: Region) -> int:
        """A part of a piece counts by the share of the piece's input that it reads, if that is more."""
        shape, part = self.layout.shape, self.typical_piece(region)
        if self.piece == clip(shape, shape):
            return cells(region)
        piece = enclosing(part, self.piece, shape)
        share = sum(map(cells, self.reads(part))) / max(1, sum(map(cells, self.reads(piece))))
        return max(cells(region), int(self.piece_count(region) * cells(piece) * share))

    @functools.cached_property
    def read_chunks(self) -> Shape:
        """A multiple of its chunks that cuts through few pieces."""
        layout = self.layout
        return planning.plan_blocks(
            layout.shape, layout.chunks, layout.dtype.itemsize, self.piece, smallest=0
        )
