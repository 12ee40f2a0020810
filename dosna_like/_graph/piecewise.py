"""The bases of sources that compute a region one part after another."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Derived, Need
from dosna_like.base import grid
from dosna_like.base.grid import Array, Region, Shape, Tiling, at, cells, clip, cut, enclosing, extent
from dosna_like.storage import Layout, Source


class TileByTile(Derived):
    """It computes only whole tiles."""

    def __init__(self, inputs: Sequence[Source], layout: Layout, tile: Shape, settings: object) -> None:
        super().__init__(inputs, layout)
        self.tile: Shape = tile
        self.tiles, self._settings = Tiling(layout.shape, tile), settings

    def reads(self, tiles: Region) -> Iterable[Need]:
        """What a box of whole tiles needs."""
        return [(0, tiles)]

    @abstractmethod
    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        """Compute one tile into `out`, which is contiguous."""

    def tile_values(self, tile: Region, inputs: Sequence[Source]) -> Array:
        self.fill(tile, inputs, values := np.empty(extent(tile), self.layout.dtype))
        return values

    def needs(self, region: Region) -> Iterable[Need]:
        return self.reads(enclosing(region, self.tile, self.layout.shape))

    def effort(self, region: Region) -> int:
        return cells(enclosing(region, self.tile, self.layout.shape))

    def work_bytes(self, region: Region) -> int:
        return self.cell_bytes * min(self.effort(region), math.prod(self.tile))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        out = self._room(region, out)
        for number, inner, outer in self.tiles.pieces(region):
            if (tile := self.tiles[number]) == region and out.flags.c_contiguous:
                self.fill(tile, inputs, out)
            else:
                at(out, outer)[...] = at(self.tile_values(tile, inputs), inner)
        return out

    def settings(self) -> object:
        return self._settings


class Piecewise(Derived):
    """It computes any region in pieces, one after another, and holds the input of only one at a time.

    So a block may need far more input than fits in memory, as in shrinking. The pieces have the shape
    `smallest`, or a multiple of it if that reads much less twice.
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
            self.fill(piece, inputs[0], at(out, grid.relative(piece, region)))
        return out

    def needs(self, region: Region) -> list[Need]:
        return [(0, part) for part in self.reads(self.typical_piece(region))]

    def typical_piece(self, region: Region) -> Region:
        """The piece in the middle of a region, which stands for all in planning."""
        return grid.middle_part(region, self.piece, self.layout.shape)

    def piece_count(self, region: Region) -> int:
        """In how many pieces a region is computed. `needs` names the reads of only one of them."""
        return cells(tuple(map(grid.tiles_along, region, self.piece)))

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
        shape, itemsize = self.layout.shape, self.layout.dtype.itemsize
        return planning.spanning(shape, self.layout.chunks, itemsize, self.piece)
