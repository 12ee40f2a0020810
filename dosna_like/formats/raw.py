"""Uncompressed arrays in a file: contiguous, or as full-size tiles that follow each other in C order."""

import functools
import math
from typing import Any

import numpy as np

from dosna_like._graph.chunked import Cached, ChunkCache, shared_cache
from dosna_like.base import host
from dosna_like.base.grid import KIB, MIB, Array, Overlap, Region, Shape, Tiling, at, cells, extent, whole
from dosna_like.base.spans import as_bytes, c_strides, copy_rows
from dosna_like.base.threads import for_each
from dosna_like.formats.unmapped import RawTiles
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source

_STRETCH = 4 * MIB
_IN_FLIGHT = 4  # Tiles that are fetched from a server at once.
_PER_THREAD = 8  # Fewer tiles do not repay the start of a thread.
_Views = tuple[Array, Array | None]
"""The mapped tiles woven as (grid 0, tile 0, grid 1, ...), and as a plain array if they are one."""


class RawSource(RawTiles, Source, Cached):
    """Read as NumPy copies out of one mapping where that is safe, and by positioned reads elsewhere."""

    def __init__(self, file: File, offset: int, layout: Layout, tile: Shape | None = None) -> None:
        self.file, self.offset, self.layout = file, offset, layout
        # In a user's file, tiles that form a plain array count as one.
        self._is_plain = (tile is None or tile[1:] == layout.shape[1:]) and not file.remote
        self._is_one_tile = self._is_plain and file.kind == "foreign"
        if tile is None or self._is_one_tile:
            tile = tuple(max(1, length) for length in layout.shape)
        self.tiling, self.tile_nbytes = Tiling(layout.shape, tile), math.prod(tile) * layout.dtype.itemsize
        self.end = offset + len(self.tiling) * self.tile_nbytes
        self.fetches, self._token = file.remote, object()

    def address(self, number: int) -> int:
        return self.offset + number * self.tile_nbytes

    def addresses(self, numbers: Array) -> Array:
        return np.asarray(self.offset + numbers * self.tile_nbytes)

    def _mapped(self) -> _Views | None:
        mapping, kept = self.file.mapping(self.end), self.file.views
        if mapping is None:
            return None
        if not kept or kept[0] is not mapping or kept[1] is not self._token:
            kept = self.file.views = mapping, self._token, self._view(mapping) if self.layout.nbytes else None
        views: _Views | None = kept[2]
        return views

    def _view(self, mapping: Array) -> _Views:
        shape, dtype = self.layout.shape, self.layout.dtype
        grid, tile = self.tiling.grid, self.tiling.tile
        order = [axis for pair in enumerate(range(len(shape), 2 * len(shape))) for axis in pair]
        woven = np.ndarray(grid + tile, dtype, mapping.data, self.offset).transpose(order)
        # The tiles form a plain array if each axis is whole, one cell thick, or evenly spaced throughout.
        strides = []
        between, within = c_strides(grid, self.tile_nbytes), c_strides(tile, dtype.itemsize)
        for count, step, outer, inner in zip(grid, tile, between, within, strict=True):
            if count > 1 and step > 1 and outer != step * inner:
                return woven, None
            strides.append(outer if step == 1 else inner)
        return woven, np.ndarray(shape, dtype, mapping.data, self.offset, strides)

    def as_array(self) -> Array | None:
        views = self._mapped()
        return views and views[1]

    def as_tiles(self) -> tuple[Array | None, Shape]:
        mapping = self.file.mapping(self.end)
        cells = None if mapping is None else mapping[self.offset : self.end].view(self.layout.dtype)
        return cells, self.tiling.tile

    def peek(self, region: Region) -> Array:
        if views := self._mapped():
            if views[1] is not None:
                return at(views[1], region)
            key: list[int | slice] = []
            for part, step in zip(region, self.tiling.tile):  # noqa: B905 (a hot path)
                position, cell = divmod(part.start, step)
                end = part.stop - position * step
                if end > step:
                    break
                key += position, slice(cell, end)
            else:
                return views[0][tuple(key)]
        out = np.empty(extent(region), self.layout.dtype)
        self.read_into(region, out)
        return out

    def take_cell(self, index: Shape) -> Any:
        """A positioned read costs less than the first touch of a mapped page."""
        if self.file.remote:
            return None
        number, cell, dtype = 0, 0, self.layout.dtype
        for place, step, count in zip(index, self.tiling.tile, self.tiling.grid):  # noqa: B905 (a hot path)
            number, cell = number * count + place // step, cell * step + place % step
        size = dtype.itemsize
        data = self.file.open().read(self.offset + number * self.tile_nbytes + cell * size, size)
        return np.frombuffer(data, dtype)[0] if 0 < size == len(data) else None

    def read_into(self, region: Region, out: Array) -> None:
        if self._is_one_tile or (views := self._mapped()) is None:
            self._read_unmapped(region, out)
        elif views[1] is not None:
            out[...] = views[1][region]
        else:
            woven = views[0]
            for places, key, whole_tiles in _parts(region, self.tiling.tile):
                part = woven[key]  # Splitting the result's axes to match never copies.
                copy_rows(out[places].reshape(part.shape) if whole_tiles else out[places], part)

    def pieces(self, region: Region) -> list[Overlap]:
        """Tiles that form a plain array are read as if the first went on, unless some are missing."""
        is_plain = (
            self._is_plain and cells(region) and (self._is_one_tile or self.file.open().size() >= self.end)
        )
        return [(0, region, whole(extent(region)))] if is_plain else super().pieces(region)

    def through(self, cache: ChunkCache) -> Source:
        return super().through(cache) if self.file.remote else self

    def take_rows(self, rows: Array, out: Array) -> bool:
        """Long rows that lie far apart, with a positioned read for each."""
        size, has_whole_rows = out[0].nbytes, self.tiling.tile[1:] == self.layout.shape[1:]
        if self.reads_directly or not has_whole_rows or size < KIB or np.ptp(rows) < 2 * len(rows):
            return False
        descriptor, offsets = self.file.open(), self.offset + rows.astype(np.int64) * size
        if self.cache.reads_all and descriptor.watched:
            self._fetch_around(descriptor, offsets)
        elif self.file.is_large:
            descriptor.read_ahead((offset, size) for offset in offsets.tolist())
        descriptor.read_each(offsets.tolist(), as_bytes(out).reshape(len(out), size))
        return True

    def _fetch_around(self, descriptor: Descriptor, offsets: Array) -> None:
        """Bring the stretches that hold some rows into the client's cache, in one request each."""
        if (missing := self.cache.notes.get(self._token)) is None:
            fits = self.layout.nbytes < host.rank_memory() // 2
            missing = self.cache.notes.setdefault(self._token, np.full(self.end // _STRETCH + 1, fits))
        stretches = offsets // _STRETCH
        for start in np.unique(stretches[missing[stretches]]).tolist():
            if missing[start]:
                missing[start] = False
                descriptor.fetch(start * _STRETCH, _STRETCH)

    def _read_unmapped(self, region: Region, out: Array) -> None:
        descriptor, scattered = self.file.open(), []
        keeps_tiles = descriptor.watched and self.tile_nbytes <= 4 * MIB
        self.announce(pieces := self.pieces(region))
        for piece in pieces:
            number, inner, outer = piece
            if keeps_tiles and _is_scattered(extent(inner), self.tiling.tile):
                scattered.append(piece)
            else:
                self.read_part(descriptor, number, inner, at(out, outer))
        if scattered:
            self._read_through_cache(descriptor, scattered, out)

    def _read_through_cache(self, descriptor: Descriptor, pieces: list[Overlap], out: Array) -> None:
        """Whole tiles are kept for the reads that take their other parts, until the file changes."""
        state, shape, missing = descriptor.signature(), self.tiling.tile, []

        def fetch(number: int) -> Array:
            self.read_part(descriptor, number, whole(shape), tile := np.empty(shape, self.layout.dtype))
            return tile

        def load(piece: Overlap) -> None:
            number, inner, outer = piece
            tile = shared_cache.load((self._token, number, state), lambda: fetch(number))
            copy_rows(out[outer], tile[inner])

        for number, inner, outer in pieces:
            if (found := shared_cache.find((self._token, number, state))) is None:
                missing.append((number, inner, outer))
            else:
                copy_rows(out[outer], found[inner])
        if missing:
            for_each(load, missing, min(_IN_FLIGHT, len(missing) // _PER_THREAD))


@functools.lru_cache(4096)
def _is_scattered(sizes: Shape, tile: Shape) -> bool:
    """Whether a part of a tile lies in short runs, which span much of it."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, c_strides(tile, 1), strict=True))
    return span > max(2 * math.prod(sizes), math.prod(tile) // 8)


def _parts(region: Region, tile: Shape) -> list[tuple[Region, tuple[int | slice, ...], bool]]:
    """Cut each axis into a partial tile, a run of whole ones, and another partial one.

    Gives each part's place in the result, its index into the woven view, and whether it has such a run.
    """
    parts: list[tuple[Region, tuple[int | slice, ...], bool]] = [((), (), False)]
    for part, step in zip(region, tile):  # noqa: B905 (a hot path)
        first = start = part.start
        stop, before, parts = part.stop, parts, []
        while start < stop:
            position, cell = divmod(start, step)
            run = not cell and stop - start >= step
            if run:
                end = stop - stop % step
                pair: tuple[int | slice, slice] = slice(position, end // step), slice(None)
            else:
                end = start - cell + step if stop - start > step - cell else stop
                pair = position, slice(cell, cell + end - start)
            place, start = (slice(start - first, end - first),), end
            for places, key, runs in before:
                parts.append((places + place, key + pair, runs or run))
    return parts
