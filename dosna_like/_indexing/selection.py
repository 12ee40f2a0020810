"""Turning a NumPy index into a plain record of what it selects."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dosna_like.base.grid import Array, Region, Shape, grouped


class Selection(NamedTuple):
    """A list of points over some axes, times a range on each of the others."""

    shape: Shape
    """The shape of NumPy's result."""
    ranges: dict[int, range]
    """By axis. An integer is a range of one, and a negative step stays negative."""
    points: dict[int, Array]
    """By axis: flat, non-negative coordinates, all of one length."""
    position: int = 0
    """How many of the ranges come before the points in the result."""
    scalar: bool = False
    axes: tuple[int | None, ...] = ()
    """The axes that show in the result, in its order. None is a new one."""

    def arrange(self, array: Array) -> Array:
        """An array of the result's shape as (points, *ranges), with every range ascending.

        It is a view if the array is contiguous, or has the points along one axis.
        """
        sizes = [len(span) for span in self.ranges.values()]
        sizes.insert(self.position, len(next(iter(self.points.values()))) if self.points else 1)
        array = array.reshape(sizes)
        array = np.moveaxis(array, self.position, 0) if self.position else array
        flips = (slice(None, None, -1 if span.step < 0 else 1) for span in self.ranges.values())
        return array[(slice(None), *flips)]

    def points_first(self, box: Array) -> Array:
        """The view of a piece's bounding box to which its key applies."""
        return box.transpose((*self.points, *self.ranges))

    def box(self) -> Region | None:
        """The region, if a non-empty selection is one."""
        spans = self.ranges.values()
        if self.points or any(abs(span.step) > 1 and len(span) > 1 for span in spans):
            return None
        return tuple(slice(min(span[0], span[-1]), max(span[0], span[-1]) + 1) for span in spans)


def simple_box(index: Any, shape: Shape) -> tuple[Region, Shape, Shape] | None:
    """The region, its extent and the result's shape, for an index of valid integers and unstepped slices."""
    if type(index) is not tuple:
        index = () if index is Ellipsis else (index,)
    if len(index) > len(shape):
        return None
    region, sizes, kept = [], [], []
    for entry, length in zip(index, shape):  # noqa: B905 (the index may be shorter)
        kind = type(entry)
        if kind is slice:
            start, stop, step = entry.indices(length)
            if step != 1 or stop <= start:
                return None
            kept.append(stop - start)
        elif (kind is int or kind is np.int64) and -length <= entry < length:
            start = (entry if kind is int else int(entry)) % length
            stop = start + 1
        else:
            return None
        region.append(slice(start, stop))
        sizes.append(stop - start)
    for length in shape[len(index) :]:
        if not length:
            return None
        region.append(slice(0, length))
        sizes.append(length)
        kept.append(length)
    return (tuple(region), tuple(sizes), tuple(kept)) if region else None


def select(index: Any, shape: Shape) -> Selection:
    """Resolve any index as NumPy would, raising what it would raise."""
    entries = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    scalar = len(entries) == len(shape) and all(type(entry) is int for entry in entries)
    dots = sum(entry is Ellipsis for entry in entries)
    used = sum(map(_axes_used, entries))
    if dots > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(f"too many indices: the dataset has {len(shape)} axes, but {used} were indexed")

    ranges: dict[int, range] = {}
    arrays: dict[int, Array] = {}
    array_shapes: list[Shape] = []
    axes: list[int | None] = []
    advanced: list[tuple[int, int, int]] = []  # Each one's place among entries, axes and ranges.
    axis = 0
    for place, entry in enumerate(entries if dots else [*entries, Ellipsis]):
        if isinstance(entry, int | np.ndarray):
            advanced.append((place, len(axes), len(ranges)))
        if entry is None:
            axes.append(None)
        elif isinstance(entry, int):
            start = int(_within(np.array(entry), axis, shape[axis]))
            ranges[axis] = range(start, start + 1)
            axis += 1
        elif isinstance(entry, np.ndarray):
            found = _coordinates(entry, shape, axis)
            array_shapes.append(found[0].shape if found else (int(entry),))
            arrays.update(enumerate(found, axis))
            axis += len(found)
        else:
            for part in [slice(None)] * (len(shape) - used) if entry is Ellipsis else [entry]:
                ranges[axis] = range(*part.indices(shape[axis]))
                axes.append(axis)
                axis += 1
    sizes = [1 if kept is None else len(ranges[kept]) for kept in axes]
    if not array_shapes:
        return Selection(tuple(sizes), ranges, {}, scalar=scalar, axes=tuple(axes))

    try:
        common = np.broadcast_shapes(*array_shapes)
    except ValueError:
        shapes = " ".join(map(str, array_shapes))
        raise IndexError(f"index arrays of shapes {shapes} could not be broadcast together") from None
    if math.prod(common):
        arrays = {axis: _within(array, axis, shape[axis]) for axis, array in arrays.items()}
    points = {axis: np.broadcast_to(array, common).ravel() for axis, array in arrays.items()}
    # The points' axes take the place of the advanced indices if those stand together, and else go first.
    adjacent = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    _, before, position = advanced[0] if adjacent else (0, 0, 0)
    sizes[before:before], axes[before:before] = common, points
    return Selection(tuple(sizes), ranges, points, position, axes=tuple(axes))


def _entry(entry: Any) -> Any:
    """One part of an index as None, ..., a slice, an int, or an array of intp or bool."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if hasattr(entry, "__index__") and not isinstance(entry, bool) and not getattr(entry, "ndim", 0):
        try:
            return operator.index(entry)
        except TypeError:
            pass
    array = np.asarray(entry)
    if array.dtype.kind in "iu" or (array.size == 0 and not isinstance(entry, np.ndarray)):
        return array.astype(np.intp, copy=False)
    if array.dtype.kind != "b":
        found = f"an array of {array.dtype}" if array.ndim else repr(entry)
        raise IndexError(
            f"only integers, slices, '...', None and integer or boolean arrays are valid indices, not {found}"
        )
    return array


def _axes_used(entry: Any) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype.kind == "b":
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis else 1


def _coordinates(entry: Array, shape: Shape, axis: int) -> tuple[Array, ...]:
    if entry.dtype.kind != "b":
        return (entry,)
    for offset, size in enumerate(entry.shape):
        if size and size != shape[axis + offset]:
            raise IndexError(
                f"the mask has length {size} along axis {axis + offset}, "
                f"which has length {shape[axis + offset]}"
            )
    return entry.nonzero() if entry.ndim else ()


def _within(indices: Array, axis: int, length: int) -> Array:
    low, high = np.min(indices), np.max(indices)
    if low < -length or high >= length:
        bad = low if low < -length else high
        raise IndexError(f"index {bad} is out of bounds for axis {axis} with size {length}")
    return np.where(indices < 0, indices + length, indices) if low < 0 else indices


class Piece(NamedTuple):
    """The part of a selection that lies in one chunk."""

    region: Region
    """Its bounding box."""
    key: tuple[Any, ...]
    """Picks it from that box, once `Selection.points`' axes have been moved to the front."""
    target: tuple[Any, ...]
    """Its place in the arranged result."""


def pieces(selection: Selection, chunks: Shape) -> Iterator[Piece]:
    """Split a non-empty selection by chunk, visiting each chunk once."""
    splits = [list(_split_range(span, chunks[axis])) for axis, span in selection.ranges.items()]
    axes = [*selection.points, *selection.ranges]
    back = sorted(range(len(axes)), key=axes.__getitem__)
    for bounds, key, target in _split_points(selection.points, chunks):
        for parts in itertools.product(*splits):
            box = [*bounds, *(part[0] for part in parts)]
            yield Piece(
                tuple([box[place] for place in back]),
                (*key, *(part[1] for part in parts)),
                (target, *(part[2] for part in parts)),
            )


def _split_range(span: range, chunk: int) -> Iterator[tuple[slice, slice, slice]]:
    span = span if span.step > 0 else span[::-1]
    done = 0
    while done < len(span):
        first = span[done]
        part = range(first, min(span.stop, first - first % chunk + chunk), span.step)
        yield slice(first, part[-1] + 1), slice(None, None, span.step), slice(done, done + len(part))
        done += len(part)


def _split_points(points: dict[int, Array], chunks: Shape) -> Iterator[tuple[list[slice], list[Any], Any]]:
    if not points:
        yield [], [None], slice(None)
        return
    cells = [values // chunks[axis] for axis, values in points.items()]
    order, spans = grouped(np.ravel_multi_index(cells, [int(cell.max()) + 1 for cell in cells]))
    columns = [values if order is None else values[order] for values in points.values()]
    starts = [start for start, _ in spans]
    lows = [np.minimum.reduceat(column, starts).tolist() for column in columns]
    highs = [np.maximum.reduceat(column, starts).tolist() for column in columns]
    for number, (start, stop) in enumerate(spans):
        yield (
            [slice(low[number], high[number] + 1) for low, high in zip(lows, highs, strict=True)],
            [column[start:stop] - low[number] for column, low in zip(columns, lows, strict=True)],
            slice(start, stop) if order is None else order[start:stop],
        )


def field_names(index: Any, dtype: np.dtype[Any]) -> bool:
    """Whether `index` names fields of a structured type."""
    names = index if isinstance(index, list) else [index]
    return dtype.names is not None and bool(names) and all(isinstance(name, str) for name in names)
