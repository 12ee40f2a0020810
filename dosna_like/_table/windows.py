"""Aligned windows of images or volumes, cut when they are read."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset.slots import Slot
from dosna_like._graph.chunked import ChunkCache
from dosna_like._graph.halo import read_broadcast
from dosna_like._table.columns import ReadCost, together
from dosna_like._table.contents import Contents
from dosna_like._table.ragged import Columns, Rows, as_array, offsets_of
from dosna_like._table.row_cache import kept_whole
from dosna_like._table.stored import units_of
from dosna_like.base.grid import MIB, Array, Shape, at, extent, grid_shape, whole
from dosna_like.base.threads import for_each
from dosna_like.storage import Source


class PatchWindow(NamedTuple):
    """One column's window."""

    shape: Shape
    axes: Shape
    """The axes of the column that it runs along. The others are taken whole."""
    offset: Shape
    """From the corner of the largest window."""

    def along(self, lengths: Shape) -> Shape:
        """Those of a column's lengths that belong to the windowed axes."""
        return tuple(lengths[axis] for axis in self.axes)

    def patch_shape(self, lengths: Shape) -> Shape:
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return tuple(sizes.get(axis, length) for axis, length in enumerate(lengths))

    def cut(self, source: Source, corner: Iterable[int], boundary: str | None, out: Array) -> None:
        shape, within = source.layout.shape, True
        region = list(whole(shape))
        for axis, start, size in zip(self.axes, corner, self.shape, strict=True):
            region[axis] = slice(start, start + size)
            within &= 0 <= start <= shape[axis] - size
        if extent(tuple(region)) != out.shape or not (within or boundary):
            raise ValueError(f"a column has been replaced by one of shape {shape}; make its patches again")
        if within and source.layout.dtype == out.dtype:
            source.read_into(tuple(region), out)
        else:
            out[...] = _padded(source, region, boundary or "constant")


def _padded(source: Source, region: Sequence[slice], boundary: str) -> Array:
    """A region that may reach past the edges. One that lies wholly past an edge is read up to that edge."""
    shape, inner, halo, wanted = source.layout.shape, [], [], []
    for part, length in zip(region, shape, strict=True):
        low, high = min(part.start, length - 1), max(part.stop, 1)
        inner.append(slice(max(low, 0), min(high, length)))
        halo.append((max(0, -low), max(0, high - length)))
        wanted.append(slice(part.start - low, part.stop - low))
    zero = np.zeros((), source.layout.dtype)
    return at(read_broadcast(source, shape, tuple(inner), tuple(halo), boundary, zero), tuple(wanted))


class GridCorners:
    """A grid in each image, in C order. `counts` has a row per image, and all begin at the corner `first`."""

    def __init__(self, counts: Array, first: Shape, stride: Shape) -> None:
        self._counts, self._first, self._stride = counts, first, stride
        self.count = sum(map(math.prod, counts.tolist()))
        if self.count >= 1 << 63:
            raise ValueError(f"{self.count:.3g} windows are too many to number; give a larger stride")
        self._starts = offsets_of(counts.prod(axis=1))

    def at(self, rows: Array) -> tuple[Array, Array]:
        """The image of each row, and the corner of its largest window, as the caller's own arrays."""
        images = self._starts.searchsorted(rows, "right") - 1
        rest, positions = rows - self._starts[images], self._counts[images]
        for axis in reversed(range(len(self._stride))):
            rest, positions[:, axis] = np.divmod(rest, positions[:, axis])
        return images, positions * self._stride + self._first

    def per_chunk(self, chunks: Shape) -> int:
        """About how many windows begin in a chunk of this shape."""
        return math.prod(grid_shape(chunks, self._stride))

    def identity(self) -> str:
        """Text that is equal for equal corners in equal images."""
        return f"stride {self._stride}"


class GivenCorners:
    """Like `GridCorners`, from a list. `cells` is the size of all images together."""

    def __init__(self, images: Array, corners: Array, cells: int) -> None:
        self._images, self._corners, self._cells, self.count = images, corners, cells, len(corners)

    def at(self, rows: Array) -> tuple[Array, Array]:
        return self._images.take(rows), self._corners.take(rows, axis=0)

    def per_chunk(self, chunks: Shape) -> int:
        return max(1, self.count * math.prod(chunks) // max(1, self._cells))

    def identity(self) -> str:
        return f"origins {describe(np.column_stack([self._images, self._corners]))}"


Corners: TypeAlias = GridCorners | GivenCorners


class Windows(Contents):
    """Each image has a slot for each column. If they are `numbered`, the column `source` tells them apart."""

    def __init__(
        self,
        images: Sequence[Mapping[str, Slot]],
        windows: Mapping[str, PatchWindow],
        corners: Corners,
        boundary: str | None,
        numbered: bool,
    ) -> None:
        self._images, self._windows, self._corners, self._boundary = images, windows, corners, boundary
        self.length, self.names = corners.count, [*windows, "origin", *["source"] * numbered]

    def held(self) -> dict[str, Source]:
        how = f"{self._corners.identity()} and boundary {self._boundary}"
        return {
            f"{name!r} of image {number}, in {self._windows[name]} with {how}": image[name].get()
            for number, image in enumerate(self._images)
            for name in sorted(image)
        }

    def units(self, name: str) -> str:
        return units_of(self._images[0][name].get()) if name in self._windows else ""

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        images, corners = self._corners.at(as_array(rows))
        found: Columns = {"origin": corners, "source": images}
        found |= {
            name: self._cut(name, images, corners, threads, cache) for name in names if name in self._windows
        }
        return {name: found[name] for name in names}

    def _cut(self, name: str, images: Array, corners: Array, threads: int, cache: ChunkCache) -> Array:
        window, layout = self._windows[name], self._images[0][name].get().layout
        out = np.empty((len(images), *window.patch_shape(layout.shape)), layout.dtype)
        numbers, starts = images.tolist(), (corners + window.offset).tolist()
        sources = {number: kept_whole(self._images[number][name].get(), cache) for number in set(numbers)}

        def cut_one(row: int) -> None:
            window.cut(sources[numbers[row]], starts[row], self._boundary, out[row])

        if out.size:  # Windows of one chunk go together, so that it is still in the cache.
            order = self._chunks_at(name, images, corners).argsort(kind="stable").tolist()
            for_each(cut_one, order, threads if out.nbytes > 4 * MIB else 1)
        return out

    def _chunks_at(self, name: str, images: Array, corners: Array) -> Array:
        """The chunk in which each of a column's windows begins, numbered through the images that occur."""
        window, (used, owners) = self._windows[name], np.unique(images, return_inverse=True)
        layouts = [self._images[number][name].get().layout for number in used.tolist()]
        chunks = np.array([window.along(layout.chunks) for layout in layouts])
        grids = np.array([window.along(grid_shape(layout.shape, layout.chunks)) for layout in layouts])
        positions = np.clip((corners + window.offset) // chunks[owners], 0, grids[owners] - 1)
        numbers = np.zeros(len(images), np.int64)
        for position, count in zip(positions.T, grids[owners].T, strict=True):
            numbers = numbers * count + position
        return np.asarray(numbers + offsets_of(grids.prod(axis=1))[owners])

    def _grain(self, name: str) -> ReadCost:
        window, layout = self._windows[name], self._images[0][name].get().layout
        return ReadCost(
            any(image[name].get().decodes for image in self._images),
            math.prod(window.patch_shape(layout.shape)) * layout.dtype.itemsize,
            self._corners.per_chunk(window.along(layout.chunks)),
        )

    def cost(self, names: Sequence[str]) -> ReadCost:
        return together([self._grain(name) for name in names if name in self._windows])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        stored = [name for name in names if name in self._windows]
        if not stored or not len(rows):
            return as_array(rows)
        return self._chunks_at(max(stored, key=self._grain), *self._corners.at(as_array(rows)))
