"""Aligned windows of images or volumes, cut when they are read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._grid import MIB, Array, Shape, grid_shape, whole
from dosna_like._handles import arguments
from dosna_like._sources.chunked import ChunkCache, shared_cache, through
from dosna_like._sources.halo import BOUNDARIES, read_broadcast
from dosna_like._system.threads import for_each
from dosna_like._table.columns import Grain
from dosna_like._table.contents import Contents, column_slot, together
from dosna_like._table.ragged import Rows, Values, as_array
from dosna_like.storage import Source


class Windows(Contents):
    def __init__(self, columns: Mapping[str, Any], shape: Any, stride: Any, boundary: str | None) -> None:
        if not columns or "origin" in columns:
            raise ValueError("patches need at least one column, and none named 'origin'")
        self._slots = {name: column_slot(data) for name, data in columns.items()}
        self._window = window = arguments.as_shape(shape, least=1)
        steps = window if stride is None else arguments.per_axis(stride, len(window), "stride")
        self._stride = arguments.as_shape(steps, "stride", 1)
        self._boundary = arguments.one_of(boundary, (None, *BOUNDARIES[:-1]), "boundary")
        shapes = {name: slot.get().layout.shape for name, slot in self._slots.items()}
        lead = next(iter(shapes.values()))[: len(window)]
        if not window or any(len(own) < len(window) or own[: len(window)] != lead for own in shapes.values()):
            raise ValueError(
                f"windows of {window} need columns that agree in their first {len(window)} axes: {shapes}"
            )
        if boundary is None and any(size > length > 0 for size, length in zip(window, lead, strict=True)):
            raise ValueError(f"windows of {window} do not fit into {lead}; give a boundary to pad them")
        self._grid = tuple(map(self._count, lead, window, self._stride))
        self.length, self.names = math.prod(self._grid), [*columns, "origin"]

    def held(self) -> dict[str, Source]:
        how = f"the windows of {self._window}, stride {self._stride} and boundary {self._boundary} over"
        return {f"{how} {name!r}": self._slots[name].get() for name in sorted(self._slots)}

    def _count(self, length: int, size: int, step: int) -> int:
        if self._boundary is None:
            return max(0, (length - size) // step + 1)
        return min(-(-max(0, length - size) // step) + 1, -(-length // step))

    def _origins(self, rows: Rows) -> Array:
        if not len(rows):
            return np.empty((0, len(self._grid)), np.int64)
        return np.stack(np.unravel_index(as_array(rows), self._grid), axis=1) * self._stride

    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        origins = self._origins(rows)
        return {
            name: origins
            if name == "origin"
            else self._cut(through(self._slots[name].get(), cache), origins, threads)
            for name in names
        }

    def _cut(self, source: Source, origins: Array, threads: int) -> Array:
        shape, corners = source.layout.shape, origins.tolist()
        rest = shape[len(self._window) :]
        out = np.empty((len(origins), *self._window, *rest), source.layout.dtype)
        zero = np.zeros((), out.dtype)

        def cut_one(number: int) -> None:
            sides = list(zip(corners[number], self._window, shape, strict=False))
            region = (
                *(slice(start, min(start + size, length)) for start, size, length in sides),
                *whole(rest),
            )
            beyond = [max(0, start + size - length) for start, size, length in sides]
            if any(beyond):
                halo = tuple((0, depth) for depth in beyond + [0] * len(rest))
                out[number] = read_broadcast(source, shape, region, halo, self._boundary, zero)
            else:
                source.read_into(region, out[number])

        if out.size:  # Windows of one chunk go together, so that it is still in the cache.
            order = self._chunks_at(source, origins).argsort(kind="stable").tolist()
            for_each(cut_one, order, threads if out.nbytes > 4 * MIB else 1)
        return out

    def _chunks_at(self, source: Source, origins: Array) -> Array:
        layout, ndim = source.layout, len(self._window)
        positions = tuple((origins // layout.chunks[:ndim]).T)
        return np.asarray(np.ravel_multi_index(positions, grid_shape(layout.shape, layout.chunks)[:ndim]))

    def _grain(self, name: str) -> Grain:
        source, ndim = self._slots[name].get(), len(self._window)
        shape, chunks = source.layout.shape, source.layout.chunks
        row_bytes = math.prod(self._window + shape[ndim:]) * source.layout.dtype.itemsize
        per_chunk: Shape = grid_shape(chunks[:ndim], self._stride)
        return Grain(source.decodes, row_bytes, math.prod(per_chunk))

    def grain(self, names: Sequence[str]) -> Grain:
        return together([self._grain(name) for name in names if name != "origin"])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        stored = [name for name in names if name != "origin"]
        if not stored or not len(rows):
            return as_array(rows)
        return self._chunks_at(self._slots[max(stored, key=self._grain)].get(), self._origins(rows))
