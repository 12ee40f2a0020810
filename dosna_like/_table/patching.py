"""Tables whose rows are aligned windows of images or volumes, cut when they are read."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.slots import Slot
from dosna_like._graph.chunked import ChunkCache
from dosna_like._graph.halo import BOUNDARIES, read_broadcast
from dosna_like._table.contents import Contents, ReadCost, together
from dosna_like._table.ragged import Columns, Rows, as_array, offsets_of
from dosna_like._table.row_cache import kept_whole
from dosna_like._table.stored import column_slot, units_of
from dosna_like._table.table import Table, as_mapping, context_of
from dosna_like.base.errors import listing, suggestion
from dosna_like.base.grid import MIB, Array, Shape, at, extent, grid_shape, whole
from dosna_like.base.threads import for_each
from dosna_like.storage import Source


def patches(
    columns: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    shape: ShapeLike | Mapping[str, ShapeLike],
    stride: ShapeLike | None = None,
    *,
    boundary: str | None = None,
    origins: ArrayLike | None = None,
    axes: ShapeLike | Mapping[str, ShapeLike] | None = None,
) -> Table:
    """Return a table whose rows are aligned windows of images, cut when they are read. Independent.

    Args:
        columns: A pool, or a mapping of names to datasets or arrays that agree along the windowed axes. A
            list of those holds several images, which may differ in size.
        shape: The window, or a mapping of every column to its own. The windows are centred on each other.
        stride: The step of the grid of windows. The default is the smallest window.
        boundary: One of SciPy's modes. Windows are then padded beyond the edges, and the grid is extended
            until the smallest windows cover the whole image. Without it, every window lies inside.
        origins: The corners of the largest window, one per row, in place of a grid. With a list of images,
            each corner follows the number of its image.
        axes: The windowed axes, or a mapping of some columns to theirs. The default is the leading axes.

    Returns:
        A table with the given columns, `origin`, which is the corner of the largest window, and for a list
        of images `source`, which is the image's number. A grid is in C order, one image after another.

    The axes that are not windowed are taken whole, and all keep their order. Windows of different shapes must
    differ by even numbers. With a `boundary`, the larger ones reach past all edges of the image. The images
    of a list must have the same columns, types and other axes. A window from `origins` must lie inside its
    image or, with a `boundary`, overlap it.

    Example:
        >>> columns = {"image": np.zeros((160, 240)), "label": np.zeros((160, 240))}
        >>> tiles = dn.patches(columns, {"image": (270, 270), "label": (80, 80)}, boundary="reflect")
        >>> len(tiles), tiles[0]["origin"].tolist()
        (6, [-95, -95])
    """
    numbered = isinstance(columns, list | tuple)
    given = [as_mapping(image) for image in (columns if numbered else [columns])]
    images = [{name: column_slot(data) for name, data in image.items()} for image in given]
    _check_names(images, numbered)
    boundary = arguments.one_of(boundary, (None, *BOUNDARIES[:-1]), "boundary")
    windows, largest, smallest = _windows(images[0], shape, axes)
    lengths = np.array([_lengths(number, images, windows) for number in range(len(images))], np.int64)
    corners: _Grid | _Origins
    if origins is None:
        steps = smallest if stride is None else arguments.per_axis(stride, len(largest), "stride")
        corners = _Grid(lengths, largest, smallest, arguments.as_shape(steps, "stride", 1), bool(boundary))
    elif stride is None:
        corners = _Origins(origins, lengths, largest, numbered, bool(boundary))
    else:
        raise ValueError("stride and origins each place the windows; give only one of them")
    return Table._of(_Patches(images, windows, corners, boundary, numbered), context_of(given[0], None))


def _check_names(images: list[dict[str, Slot]], numbered: bool) -> None:
    taken = ["origin", *["source"] * numbered]
    if not images or not images[0] or images[0].keys() & taken:
        raise ValueError(f"patches need at least one column, and none named {' or '.join(map(repr, taken))}")
    for number, image in enumerate(images):
        if image.keys() != images[0].keys():
            raise ValueError(
                f"image {number} has the columns {listing(image)}, but image 0 has {listing(images[0])}"
            )


def _by_column(value: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """One value stands for all columns. Those that a mapping omits get None."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    for name in value.keys() - names:
        raise ValueError(f"{what} names {name!r}, which is no column{suggestion(name, names)}")
    return {name: value.get(name) for name in names}


class _Window(NamedTuple):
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


def _windows(image: dict[str, Slot], shape: Any, axes: Any) -> tuple[dict[str, _Window], Shape, Shape]:
    """Each column's window, and the largest and the smallest size along each axis."""
    shapes = {}
    for name, own in _by_column(shape, list(image), "shape").items():
        if own is None:
            raise ValueError(f"shape gives no window for column {name!r}")
        shapes[name] = arguments.as_shape(own, least=1)
    if len({len(own) for own in shapes.values()}) > 1 or not all(shapes.values()):
        raise ValueError(f"all windows need the same number of axes, and at least one: {shapes}")
    largest, smallest = (tuple(map(extreme, zip(*shapes.values(), strict=True))) for extreme in (max, min))
    windows = {}
    for name, chosen in _by_column(axes, list(image), "axes").items():
        margins = [outer - size for outer, size in zip(largest, shapes[name], strict=True)]
        if any(margin % 2 for margin in margins):
            raise ValueError(
                f"the window {shapes[name]} of {name!r} cannot be centred in {largest}: "
                "their sizes must differ by even numbers"
            )
        own_axes = _axes(name, chosen, len(largest), len(image[name].get().layout.shape))
        windows[name] = _Window(shapes[name], own_axes, tuple(margin // 2 for margin in margins))
    return windows, largest, smallest


def _axes(name: str, chosen: Any, count: int, ndim: int) -> Shape:
    if chosen is None:
        return tuple(range(count))
    axes = normalize_axis_tuple(arguments.axis_numbers(chosen), ndim, f"axes[{name!r}]")
    if len(axes) != count:
        raise ValueError(f"axes gives {name!r} the axes {chosen!r}, but the windows have {count} axes")
    return axes


def _lengths(number: int, images: list[dict[str, Slot]], windows: dict[str, _Window]) -> Shape:
    """An image's size along the windowed axes. Raises unless its patches are like those of the first."""
    shapes = {name: slot.get().layout.shape for name, slot in images[number].items()}
    found = {
        window.along(shapes[name]) if max(window.axes) < len(shapes[name]) else ()
        for name, window in windows.items()
    }
    if len(found) > 1 or not all(found):
        count = len(next(iter(windows.values())).axes)
        leading = all(window.axes == tuple(range(count)) for window in windows.values())
        raise ValueError(
            f"windows need columns that agree in their {f'first {count}' if leading else 'windowed'} axes, "
            f"but image {number} has {shapes}; axes= chooses the axes of each column"
        )
    for name, window in windows.items():
        layouts = (images[each][name].get().layout for each in (number, 0))
        own, first = (f"{window.patch_shape(each.shape)} {each.dtype.newbyteorder('=')}" for each in layouts)
        if own != first:
            raise ValueError(f"the patches of {name!r} are {own} in image {number}, but {first} in image 0")
    return found.pop()


class _Grid:
    """The corners of windows on a grid in each image, in C order. `lengths` has a row for each image."""

    def __init__(self, lengths: Array, largest: Shape, smallest: Shape, stride: Shape, pads: bool) -> None:
        if pads:
            counts = np.minimum(-(-np.maximum(0, lengths - smallest) // stride) + 1, -(-lengths // stride))
        else:
            for number in np.flatnonzero(((lengths > 0) & (lengths < largest)).any(axis=1)):
                raise ValueError(
                    f"windows of {largest} do not fit into {tuple(lengths[number].tolist())}, the size of "
                    f"image {number}; give a boundary to pad them"
                )
            counts = np.maximum(0, (lengths - largest) // stride + 1)
        self.count = sum(map(math.prod, counts.tolist()))
        if self.count >= 1 << 63:
            raise ValueError(f"{self.count:.3g} windows are too many to number; give a larger stride")
        self._counts, self._starts, self._stride = counts, offsets_of(counts.prod(axis=1)), stride
        self._first = np.subtract(smallest, largest) // 2 if pads else 0
        self.identity = f"stride {stride}"
        """It is equal for equal corners in equal images."""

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


class _Origins:
    """Like `_Grid`, from a user's list."""

    def __init__(self, origins: Any, lengths: Array, largest: Shape, numbered: bool, pads: bool) -> None:
        images, corners = _split_origins(np.asarray(origins), len(largest), len(lengths), numbered)
        sizes = lengths[images]
        if pads:
            wrong = (corners <= np.negative(largest)) | (corners >= sizes) | (sizes == 0)
        else:
            wrong = (corners < 0) | (corners > sizes - largest)
        for row in np.flatnonzero(wrong.any(axis=1)):
            fault = "lies outside" if pads else "needs a boundary, as it reaches past"
            raise ValueError(
                f"the window of {largest} at {corners[row].tolist()}, in row {row} of origins, {fault} image "
                f"{images[row]}, of size {tuple(sizes[row].tolist())}"
            )
        self._images, self._corners, self._cells = images, corners, sum(map(math.prod, lengths.tolist()))
        self.count, self.identity = len(corners), f"origins {describe((images, corners))}"

    def at(self, rows: Array) -> tuple[Array, Array]:
        return self._images.take(rows), self._corners.take(rows, axis=0)

    def per_chunk(self, chunks: Shape) -> int:
        return max(1, self.count * math.prod(chunks) // max(1, self._cells))


def _split_origins(origins: Array, ndim: int, count: int, numbered: bool) -> tuple[Array, Array]:
    """The number of each row's image, and its corner. A list of one image needs no numbers."""
    widths = [ndim + 1] * numbered + [ndim] * (count == 1)
    if origins.ndim == 1:
        origins = origins.reshape(-1, 1 if origins.size else widths[0])
    if origins.ndim != 2 or origins.shape[1] not in widths:
        wanted = f"{'the number of an image and then ' * numbered}a corner of {ndim} axes"
        raise ValueError(f"each row of origins must have {wanted}, but its shape is {origins.shape}")
    if origins.size and origins.dtype.kind not in "iu":
        raise TypeError(f"origins must be integers, not {origins.dtype}")
    origins = origins.astype(np.int64)
    images = origins[:, 0] if origins.shape[1] > ndim else np.zeros(len(origins), np.int64)
    for row in np.flatnonzero((images < 0) | (images >= count)):
        raise ValueError(
            f"row {row} of origins names image {images[row]}, but they run from 0 to {count - 1}"
        )
    return images, origins[:, -ndim:]


class _Patches(Contents):
    """Each image has a slot for each column. If they are `numbered`, the column `source` tells them apart."""

    def __init__(
        self,
        images: Sequence[Mapping[str, Slot]],
        windows: Mapping[str, _Window],
        corners: _Grid | _Origins,
        boundary: str | None,
        numbered: bool,
    ) -> None:
        self._images, self._windows, self._corners, self._boundary = images, windows, corners, boundary
        self.length, self.names = corners.count, [*windows, "origin", *["source"] * numbered]

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield "the windows", (sorted(self._windows.items()), self._corners.identity, self._boundary)
        for number, image in enumerate(self._images):
            yield from ((f"{name!r} of image {number}", image[name].get()) for name in sorted(image))

    def units(self, name: str) -> str:
        return units_of(self._images[0][name].get()) if name in self._windows else ""

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        images, corners = self._corners.at(as_array(rows))
        found: Columns = {"origin": corners, "source": images}
        for name in (name for name in names if name in self._windows):
            found[name] = self._cut(name, images, corners, threads, cache)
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

    def _column_cost(self, name: str) -> ReadCost:
        window, layout = self._windows[name], self._images[0][name].get().layout
        return ReadCost(
            any(image[name].get().decodes for image in self._images),
            math.prod(window.patch_shape(layout.shape)) * layout.dtype.itemsize,
            self._corners.per_chunk(window.along(layout.chunks)),
        )

    def cost(self, names: Sequence[str]) -> ReadCost:
        return together([self._column_cost(name) for name in names if name in self._windows])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        stored = [name for name in names if name in self._windows]
        if not stored or not len(rows):
            return as_array(rows)
        return self._chunks_at(max(stored, key=self._column_cost), *self._corners.at(as_array(rows)))
