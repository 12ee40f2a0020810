"""Uncompressed arrays in a file: contiguous, or as full-size tiles that follow each other in C order."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from dosna_like._errors import CorruptDataError
from dosna_like._grid import Array, Region, Shape, Tiling, at, extent
from dosna_like._spans import c_strides, read_box
from dosna_like._system.files import File
from dosna_like._system.locks import revalidate
from dosna_like.storage import Layout, Source


class RawSource(Source):
    """Read as NumPy copies out of one mapping where that is safe, and by positioned reads elsewhere."""

    def __init__(self, file: File, offset: int, layout: Layout, tile: Shape | None = None) -> None:
        self.file, self.offset, self.layout = file, offset, layout
        self.tiling = Tiling(layout.shape, tile or tuple(max(1, length) for length in layout.shape))
        self.tile_nbytes = math.prod(self.tiling.tile) * layout.dtype.itemsize
        self.end = offset + len(self.tiling) * self.tile_nbytes
        self._mapping: Array | None = None
        self._views: tuple[Array, Array, Array | None] | None = None

    def _mapped(self) -> tuple[Array, Array, Array | None] | None:
        """The file as (tile number, *tile), as (grid 0, tile 0, grid 1, ...), and as a plain array if it is one."""
        mapping = self.file.mapping(self.end)
        if mapping is self._mapping:
            return self._views
        views = None if mapping is None or not self.layout.nbytes else self._view(mapping)
        self._views, self._mapping = views, mapping
        return views

    def _view(self, mapping: Array) -> tuple[Array, Array, Array | None]:
        shape, dtype = self.layout.shape, self.layout.dtype
        grid, tile = self.tiling.grid, self.tiling.tile
        tiles = np.ndarray((len(self.tiling), *tile), dtype, mapping.data, self.offset)
        order = [axis for pair in enumerate(range(len(shape), 2 * len(shape))) for axis in pair]
        woven = tiles.reshape(grid + tile).transpose(order)
        # The tiles form a plain array if each axis is whole, one cell thick, or evenly spaced throughout.
        strides = []
        between, within = c_strides(grid, self.tile_nbytes), c_strides(tile, dtype.itemsize)
        for count, step, outer, inner in zip(grid, tile, between, within, strict=True):
            if count > 1 and step > 1 and outer != step * inner:
                return tiles, woven, None
            strides.append(outer if step == 1 else inner)
        return tiles, woven, np.ndarray(shape, dtype, mapping.data, self.offset, strides)

    def as_array(self) -> Array | None:
        views = self._mapped()
        return views and views[2]

    def peek(self, region: Region) -> Array:
        if views := self._mapped():
            if views[2] is not None:
                return at(views[2], region)
            if found := self.tiling.locate(region):
                return views[0][found[0]][found[1]]
        out = np.empty(extent(region), self.layout.dtype)
        self.read_into(region, out)
        return out

    def read_into(self, region: Region, out: Array) -> None:
        views = self._mapped()
        if views is None:
            self._read_unmapped(region, out)
        elif views[2] is not None:
            out[...] = views[2][region]
        elif found := self.tiling.locate(region):
            out[...] = views[0][found[0]][found[1]]
        else:
            for parts in itertools.product(*map(_stretches, region, self.tiling.tile)):
                places, positions, cells = zip(*parts)  # noqa: B905 (a hot path)
                key: list[slice] = [slice(0)] * (2 * len(region))
                key[::2], key[1::2] = positions, cells
                part = views[1][tuple(key)]
                out[places].reshape(part.shape)[...] = part  # Splitting axes never copies.

    def _read_unmapped(self, region: Region, out: Array) -> None:
        descriptor = self.file.open()
        if self.file.on_nfs:
            revalidate(descriptor)
        for number, inner, outer in self.tiling.pieces(region):
            base = self.offset + number * self.tile_nbytes
            try:
                read_box(descriptor.read_into, base, self.tiling.tile, inner, at(out, outer))
            except CorruptDataError as error:
                raise CorruptDataError(f"cannot read chunk {self.tiling.position(number)}: {error}") from None


def _stretches(part: slice, step: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cut one axis into a partial tile, a run of whole ones, and another partial one.

    Yields each stretch's place in the result, its tiles, and its cells within each of them.
    """
    start, stop = part.start, part.stop
    while start < stop:
        position, cell = divmod(start, step)
        count = 0 if cell else (stop - start) // step
        end = start + count * step if count else min(stop, start - cell + step)
        cells = slice(None) if count else slice(cell, cell + end - start)
        yield slice(start - part.start, end - part.start), slice(position, position + (count or 1)), cells
        start = end
