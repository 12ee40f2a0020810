"""Sources whose cells are picked by arrays of indices, or found by searching."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dosna_like._graph.derived import Derived, Need, computes, derived_layout, placed
from dosna_like._graph.elementwise import UNCHANGED, Elementwise, astype
from dosna_like._graph.lines import Kept, Lines, block_of, longest_line, ready_for
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.shaping import counting, reshaped
from dosna_like._graph.sorting import is_long, sorted_with
from dosna_like._graph.views import indexed, moved_axis, read_tile, sliced
from dosna_like._indexing.read import gather
from dosna_like._indexing.selection import Selection, pieces, select
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import (
    Array,
    Region,
    clip,
    extent,
    places_of_groups,
    whole,
    within_broadcast,
)
from dosna_like.storage import Source

_PLACE = np.dtype(np.intp)


def selected(source: Source, index: tuple[Any, ...]) -> Source:
    """For any of NumPy's indices."""
    arrays = [np.asarray(entry) for entry in index if np.ndim(entry) or np.asarray(entry).dtype == bool]
    if len(arrays) < 2 and all(array.ndim == 1 for array in arrays):
        return indexed(source, index)
    if _is_outer(index, arrays) and len(index) <= len(source.layout.shape):
        for axis, entry in reversed(list(enumerate(index))):
            places = np.ravel(entry) if np.ndim(entry) else entry
            is_as_long = np.shape(places) == source.layout.shape[axis : axis + 1]
            if not is_as_long or (places != np.arange(len(places))).any():
                source = indexed(source, (*[slice(None)] * axis, places))
        return source
    selection = select(index, source.layout.shape)
    points = _Points(source, selection)
    return reshaped(moved_axis(points, 0, selection.position), selection.shape)


def _is_outer(index: tuple[Any, ...], arrays: Sequence[Array]) -> bool:
    """Whether the arrays are those of `np.ix_`, among integers. Their product need then not be listed."""
    if any(entry is None or entry is ... or isinstance(entry, slice) for entry in index):
        return False
    shapes = (tuple(x.size if axis == n else 1 for axis in range(len(arrays))) for n, x in enumerate(arrays))
    return all(
        x.dtype.kind in "iu" and x.size and x.shape == own for x, own in zip(arrays, shapes, strict=True)
    )


class _Points(Derived):
    """The points of a selection along a first axis, and then its ranges."""

    selects = True

    def __init__(self, source: Source, selection: Selection) -> None:
        self._ranges, like = selection.ranges, source.layout
        self._points = {axis: places.copy() for axis, places in selection.points.items()}
        count = len(next(iter(self._points.values()))) if self._points else int(all(selection.shape))
        shape = (count, *map(len, self._ranges.values()))
        chunks = [math.prod(like.chunks[a] for a in self._points), *(like.chunks[a] for a in self._ranges)]
        super().__init__([source], derived_layout(like, shape, like.dtype, clip(chunks, shape)))
        self.decodes, self.fetches = source.decodes, source.fetches

    def _selection(self, region: Region) -> Selection:
        ranges = {
            axis: span[part] for (axis, span), part in zip(self._ranges.items(), region[1:], strict=True)
        }
        return Selection(extent(region), ranges, {axis: x[region[0]] for axis, x in self._points.items()})

    def needs(self, region: Region) -> list[Need]:
        return [(0, piece.region) for piece in pieces(self._selection(region), read_tile(self.inputs[0]))]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        values, selection = self._room(region, None), self._selection(region)
        gather(inputs[0], selection, selection.arrange(values), 1, lambda: read_tile(self.inputs[0]))
        return placed(values, out)

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [Dimension(), *(inputs[0][axis].picked(span) for axis, span in self._ranges.items())]

    def settings(self) -> object:
        return self._ranges, {axis: zlib.crc32(places.tobytes()) for axis, places in self._points.items()}


def taken_along(source: Source, indices: Source, axis: int) -> Source:
    """As `np.take_along_axis`."""
    if not is_long(source, axis) and not is_long(indices, axis):
        kernel = functools.partial(np.take_along_axis, axis=axis)
        return Lines(
            [source, indices], {axis: indices.layout.shape[axis]}, source.layout.dtype, kernel, "take"
        )
    table, places = (moved_axis(each, axis, -1) for each in (source, astype(indices, _PLACE)))
    shape = (*np.broadcast_shapes(table.layout.shape[:-1], places.layout.shape[:-1]), places.layout.shape[-1])
    places = Elementwise(UNCHANGED, [places], shape)
    return moved_axis(_by_ascending(places, table, _Taken), -1, axis)


def taken(table: Source, places: Source) -> Source:
    """As `np.take` from one axis."""
    if not is_long(table, 0):
        return _InTable(table, places, table.layout.dtype, np.take)
    return reshaped(_by_ascending(reshaped(places, (-1,)), table, _Taken), places.layout.shape)


def searched(table: Source, values: Source, side: Any) -> Source:
    """As `np.searchsorted`."""
    if not is_long(table, 0):
        return _InTable(table, values, _PLACE, np.searchsorted, side)
    look_up = functools.partial(_Searched, side=side)
    return reshaped(_by_ascending(reshaped(values, (-1,)), table, look_up), values.layout.shape)


def _by_ascending(keys: Source, table: Source, look_up: Callable[[Source, Source], Source]) -> Source:
    """Each tile of many keys could touch all of a long table, so they are looked up in order."""
    last = len(keys.layout.shape) - 1
    if not is_long(keys, last) or not is_long(table, last):
        return look_up(table, keys)
    ascending, places = sorted_with(keys, counting(keys.layout.shape, last), last)
    return sorted_with(places, look_up(table, ascending), last)[1]


class _InTable(Derived):
    """`func(table, keys, *more)`, for keys of any shape and a table that fits in a block."""

    local = True

    def __init__(
        self, table: Source, keys: Source, dtype: np.dtype[Any], func: Callable[..., Any], *more: Any
    ) -> None:
        like, self._func, self._more = keys.layout, func, more
        super().__init__([keys, table], derived_layout(like, like.shape, dtype, like.chunks))
        self.decodes = keys.decodes

    def needs(self, region: Region) -> list[Need]:
        table = self.inputs[1].layout
        return [(0, region), (1, whole(table.shape))][: 1 + bool(table.nbytes)]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        table = block_of(inputs[1], whole(inputs[1].layout.shape))
        return placed(np.asarray(self._func(table, inputs[0].peek(region), *self._more)), out)

    def settings(self) -> object:
        return self._func.__name__, self._more


class _InSegments(TileByTile):
    """Looks up each line of keys in a long line of a table, and reads only the segments that they hit."""

    local, cell_bytes = True, 40

    def __init__(
        self, table: Source, keys: Source, dtype: np.dtype[Any], settings: object, samples: bool
    ) -> None:
        like, ones = keys.layout, (1,) * (len(keys.layout.shape) - 1)
        self._length = table.layout.shape[-1]
        self._step = max(1, longest_line() // (4 * table.layout.dtype.itemsize))
        tile = clip((*ones, longest_line() // 64), like.shape)
        table = Kept(table, read_anywhere=True) if computes(table) else ready_for(table, (*ones, self._step))
        firsts = [Kept(sliced(table, 0, 0, self._length, self._step), True)] if samples else []
        layout = derived_layout(like, like.shape, dtype, tile)
        super().__init__([ready_for(keys, tile), table, *firsts], layout, tile, settings)
        self.decodes = True

    def _segment(self, tile: Region, number: int) -> Region:
        lines = within_broadcast(tile[:-1], self.inputs[1].layout.shape[:-1])
        return *lines, slice(number * self._step, min(self._length, (number + 1) * self._step))

    def reads(self, tiles: Region) -> list[Need]:
        """The first segment stands for those that the keys hit."""
        table = [(1, self._segment(tiles, 0))] if self._length else []
        return [(0, tiles), *table, *((2, whole(each.layout.shape)) for each in self.inputs[2:])]

    def _hits(self, tile: Region, table: Source, numbers: Array) -> Iterator[tuple[Any, int, Array]]:
        """For each segment with one of these numbers: which keys have it, where it starts, and its values."""
        for own in places_of_groups(numbers):
            segment = self._segment(tile, int(numbers[own][0]))
            yield own, segment[-1].start, table.peek(segment).ravel()


class _Taken(_InSegments):
    def __init__(self, table: Source, places: Source) -> None:
        super().__init__(table, places, table.layout.dtype, None, samples=False)

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        places, length = inputs[0].peek(tile).ravel(), self._length
        for bad in places[(places < -length) | (places >= length)]:
            raise IndexError(f"index {bad} is out of bounds for an axis with size {length}")
        places = places % length
        for own, start, segment in self._hits(tile, inputs[1], places // self._step):
            out.reshape(-1)[own] = segment[places[own] - start]


class _Searched(_InSegments):
    def __init__(self, table: Source, values: Source, side: Any) -> None:
        super().__init__(table, values, _PLACE, side, samples=True)
        self._side = side

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        values, firsts = inputs[0].peek(tile), inputs[2].peek(whole(inputs[2].layout.shape))
        numbers = np.maximum(firsts.searchsorted(values, self._side) - 1, 0)
        for own, start, segment in self._hits(tile, inputs[1], numbers):
            out[own] = start + segment.searchsorted(values[own], self._side)
