"""Uncompressed bytes in a file that is not ours, which its owner may truncate at any moment.

Touching a mapped page that the file has lost ends the process with SIGBUS, where `pread` gives an error.
"""

import functools
import operator
from abc import abstractmethod

import numpy as np

from dosna_like._base.grid import Array, Region, Shape, Tiling, at
from dosna_like._base.spans import c_strides
from dosna_like._indexing.read import Gathering
from dosna_like._indexing.selection import Selection, pieces
from dosna_like.formats.raw import RawSource
from dosna_like.formats.strided import read_scattered, read_strided
from dosna_like.io.files import File
from dosna_like.storage import Layout


class ForeignTiles(Gathering):
    """Full-size tiles at known addresses, read by position if the file is a user's and is local."""

    file: File
    layout: Layout
    tiling: Tiling
    decodes: bool

    @abstractmethod
    def address(self, number: int) -> int | None:
        """None for a tile that holds only the fill value."""

    def addresses(self, numbers: Array) -> Array | None:
        """None if any of these tiles has none, and perhaps if one between them has none."""
        low, high = numbers.min(), numbers.max()
        is_dense = high - low < len(numbers)
        looked_up = np.arange(low, high + 1) if is_dense else numbers
        if None in (found := list(map(self.address, looked_up.tolist()))):
            return None
        return np.array(found, np.int64)[numbers - low if is_dense else ...]

    @functools.cached_property
    def by_position(self) -> bool:
        return self.file.kind == "foreign" and not self.file.remote and not self.decodes

    @functools.cached_property
    def _strides(self) -> Shape:
        return c_strides(self.tiling.tile, self.layout.dtype.itemsize)

    def read_tiles(self, region: Region, out: Array) -> None:
        file, strides = self.file.open(), self._strides
        for number, inner, outer in self.tiling.pieces(region):
            if (address := self.address(number)) is None:
                at(out, outer)[...] = self.layout.fillvalue
            else:
                read_strided(file, address + _corner(inner, strides), strides, at(out, outer))

    def gather(self, selection: Selection, out: Array) -> bool:
        if not self.by_position:
            return False
        file, tile, strides, ranges = self.file.open(), self.tiling.tile, self._strides, selection.ranges
        between = c_strides(self.tiling.grid, 1)

        def located(axis: int, index: Array | int) -> tuple[Array | int, Array | int]:
            """What an index adds to the number of a tile, and to the offset in it."""
            position = index // tile[axis] if self.tiling.grid[axis] > 1 else 0
            return position * between[axis], (index - position * tile[axis]) * strides[axis]

        points = [located(axis, own.astype(np.int64, copy=False)) for axis, own in selection.points.items()]
        steps = tuple(strides[axis] * (abs(span.step) if span[1:] else 1) for axis, span in ranges.items())
        for region, _, target in pieces(selection._replace(points={}), tile):
            corner = [located(axis, part.start) for axis, part in zip(sorted(ranges), region, strict=True)]
            numbers, offsets = (np.atleast_1d(sum(each)) for each in zip(*corner, *points, strict=True))
            if (addresses := self.addresses(numbers)) is None:
                return False
            read_scattered(file, addresses + offsets, steps, out[target])
        return True


def _corner(region: Region, strides: Shape) -> int:
    return sum(map(operator.mul, [part.start for part in region], strides))


class ForeignRawSource(RawSource, ForeignTiles):
    """Tiles that follow each other. Those that form a plain array count as one."""

    def __init__(self, file: File, offset: int, layout: Layout, tile: Shape | None = None) -> None:
        is_plain = tile is None or (tile[1:] == layout.shape[1:] and not file.remote)
        super().__init__(file, offset, layout, None if is_plain else tile)
        self._is_plain = is_plain

    def address(self, number: int) -> int:
        return self.offset + number * self.tile_nbytes

    def addresses(self, numbers: Array) -> Array:
        return np.asarray(self.offset + numbers * self.tile_nbytes)

    def read_into(self, region: Region, out: Array) -> None:
        if not self.by_position:
            super().read_into(region, out)
        elif self._is_plain and out.size:
            read_strided(self.file.open(), self.offset + _corner(region, self._strides), self._strides, out)
        else:
            self.read_tiles(region, out)

    def take_rows(self, rows: Array, out: Array) -> bool:
        return not self.by_position and super().take_rows(rows, out)
