"""Geometry of regions and chunk grids. Nothing here reads data or talks to other ranks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[slice, ...]
"""One slice per axis, with explicit bounds and no step."""
Overlap: TypeAlias = tuple[int, Region, Region]
"""A tile's number, and what it shares with a region: within the tile, and within the region."""
Halo: TypeAlias = tuple[tuple[int, int], ...]
"""Cells before and after a block, per axis."""

Mask: TypeAlias = Array | list[str] | None
"""The part of some values that counts: the cells that are true, the fields of these names, or all."""

KIB, MIB = 1 << 10, 1 << 20
_T = TypeVar("_T")


def whole(shape: Shape) -> Region:
    return tuple([slice(0, length) for length in shape])


def extent(region: Region) -> Shape:
    return tuple([part.stop - part.start for part in region])


def cells(region: Region) -> int:
    return math.prod([part.stop - part.start for part in region])


def contains(outer: Region, region: Region) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, region, strict=True))


def enclosing(region: Region, tile: Shape, shape: Shape) -> Region:
    """The whole tiles that a region touches."""
    return tuple(
        slice(part.start - part.start % step, min(length, part.stop + -part.stop % step))
        for part, step, length in zip(region, tile, shape, strict=True)
    )


def tiles_along(part: slice, step: int) -> slice:
    """The numbers of the tiles that some cells of one axis lie in."""
    return slice(part.start // step, -(-part.stop // step))


def cells_along(tiles: slice, step: int, length: int) -> slice:
    """The cells of some tiles of one axis."""
    return slice(tiles.start * step, min(tiles.stop * step, length))


def with_axis(sides: tuple[_T, ...], axis: int, side: _T) -> tuple[_T, ...]:
    """A shape or a region, with another entry for one axis."""
    return (*sides[:axis], side, *sides[axis + 1 :])


def collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    """With length 1 in these axes."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def middle_part(region: Region, tile: Shape, shape: Shape) -> Region:
    """What a region shares with the tile in its middle."""
    corner = tuple(slice(middle := (part.start + part.stop - 1) // 2, middle + 1) for part in region)
    sides = zip(region, enclosing(corner, tile, shape), strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)


def bounding(regions: Iterable[Region]) -> Region:
    sides = zip(*regions, strict=True)
    return tuple(slice(min(x.start for x in side), max(x.stop for x in side)) for side in sides)


def joined_boxes(regions: Iterable[Region]) -> list[Region]:
    """The regions, with any two replaced by their bounding box if that is no larger than both together."""
    boxes: list[Region] = []
    for region in regions:
        place = 0
        while place < len(boxes):
            sides = zip(region, boxes[place], strict=True)
            both = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in sides)
            if cells(both) <= cells(region) + cells(boxes[place]):
                del boxes[place]
                region, place = both, 0
            else:
                place += 1
        boxes.append(region)
    return boxes


def within_broadcast(region: Region, shape: Shape) -> Region:
    """The part of an array of this shape that shows in a region of the array that it is broadcast to."""
    sides = zip(region[len(region) - len(shape) :], shape, strict=True)
    return tuple(slice(0, 1) if length == 1 else part for part, length in sides)


def at(array: Array, region: Region) -> Array:
    """A view of a region. (Plain indexing would turn a 0-d array into a scalar.)"""
    return array[region] if region else array


def copy_masked(out: Array, values: Array, mask: Mask) -> None:
    if isinstance(mask, list):
        for name in mask:
            out[name] = values[name]
    else:
        np.copyto(out, values, where=True if mask is None else mask)


def relative(region: Region, outer: Region) -> Region:
    """`region`, counted from the corner of `outer`."""
    return tuple([slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer, strict=True)])


def region_text(region: Region) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in region) + "]"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.3g} PiB"


def grid_shape(shape: Shape, tile: Shape) -> Shape:
    return tuple([-(-length // step) for length, step in zip(shape, tile, strict=True)])


def rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def portion(count: int, rank: int, size: int) -> range:
    """A rank's contiguous part of `count` items. The first ranks take the remainder."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


class Tiling:
    """An array cut into tiles, numbered in C order. Tiles on the far edges have their true size."""

    def __init__(self, shape: Shape, tile: Shape) -> None:
        self.shape, self.tile = shape, tile
        self.grid = grid_shape(shape, tile)

    def __len__(self) -> int:
        return math.prod(self.grid)

    def __iter__(self) -> Iterator[Region]:
        return cut(whole(self.shape), self.tile)

    def __getitem__(self, number: int) -> Region:
        parts = []
        for length, step, count in zip(self.shape[::-1], self.tile[::-1], self.grid[::-1], strict=True):
            number, position = divmod(number, count)
            parts.append(slice(position * step, min(position * step + step, length)))
        return tuple(parts[::-1])

    def middle(self) -> Region:
        return middle_part(whole(self.shape), self.tile, self.shape)

    def in_order(self, axes: Sequence[int]) -> Sequence[int]:
        """The numbers of all tiles, for a walk in which the last of these axes varies fastest."""
        if list(axes) == sorted(axes):
            return range(len(self))
        numbers: list[int] = np.arange(len(self)).reshape(self.grid).transpose(axes).ravel().tolist()
        return numbers

    def position(self, number: int) -> Shape:
        return tuple(int(index) for index in np.unravel_index(number, self.grid))

    def locate(self, region: Region) -> tuple[int, Region] | None:
        """The tile that holds all of `region`, and the region within it; None if it spans tiles."""
        number, inner = 0, []
        for part, step, count in zip(region, self.tile, self.grid):  # noqa: B905 (a hot path)
            position, start = divmod(part.start, step)
            stop = part.stop - position * step
            if stop > step:
                return None
            number = number * count + position
            inner.append(slice(start, stop))
        return number, tuple(inner)

    def pieces(self, region: Region) -> list[Overlap]:
        """One for each tile that `region` touches."""
        found: list[Overlap] = [(0, (), ())]
        for part, step, count in zip(region, self.tile, self.grid, strict=True):
            along = []
            for position in range(part.start // step, -(-part.stop // step)):
                edge = position * step
                start, stop = max(part.start, edge), min(part.stop, edge + step)
                in_region = slice(start - part.start, stop - part.start)
                along.append((position, slice(start - edge, stop - edge), in_region))
            found = [
                (number * count + position, (*inner, a), (*outer, b))
                for number, inner, outer in found
                for position, a, b in along
            ]
        return found

    def numbers(self, region: Region) -> Array:
        """The tiles that `region` touches, ascending."""
        if found := self.locate(region):
            return np.array(found[:1], np.int64)
        numbers = np.zeros(1, np.int64)
        for part, step, count in zip(region, self.tile, self.grid, strict=True):
            numbers = np.add.outer(numbers * count, np.arange(part.start // step, -(-part.stop // step)))
        return numbers.ravel()

    def aligned(self, region: Region) -> bool:
        """Whether `region` consists of whole tiles."""
        return all(
            part.start % step == 0 and (part.stop % step == 0 or part.stop == length)
            for part, step, length in zip(region, self.tile, self.shape, strict=True)
        )


def cut(region: Region, tile: Shape) -> Iterator[Region]:
    """The parts of `region` between the lines of a grid, in C order."""
    axes = []
    for part, step in zip(region, tile, strict=True):
        edges = range(part.start - part.start % step, part.stop, step) if part.stop > part.start else ()
        axes.append([slice(max(edge, part.start), min(edge + step, part.stop)) for edge in edges])
    return itertools.product(*axes)


def clip(tile: Sequence[int], shape: Shape) -> Shape:
    return tuple(max(1, min(step, length)) for step, length in zip(tile, shape, strict=True))


def grow(unit: Shape, shape: Shape, cells: int, axes: Iterable[int] | None = None) -> Shape:
    """The largest multiple of `unit` within `cells`, taking `axes` in turn (by default last to first)."""
    tile = list(clip(unit, shape))
    for axis in reversed(range(len(shape))) if axes is None else axes:
        room = cells // (math.prod(tile) // tile[axis])
        if room < shape[axis]:
            tile[axis] *= max(1, room // tile[axis])
            break
        tile[axis] = max(1, shape[axis])
    return tuple(tile)


def halved(tile: Shape, cells: float, axes: Sequence[int]) -> Shape:
    """Within `cells`, if halving the longest of `axes` again and again gets there. The first wins a tie."""
    while math.prod(tile) > cells and any(tile[axis] > 1 for axis in axes):
        longest = max(axes, key=tile.__getitem__)
        tile = with_axis(tile, longest, -(-tile[longest] // 2))
    return tile


def default_chunks(shape: Shape, itemsize: int) -> Shape:
    """About 1 MiB, with trailing axes whole, and evened out so that the last chunk is no sliver."""
    tile = grow((1,) * len(shape), shape, max(1, MIB // max(1, itemsize)))
    counts = grid_shape(shape, tile)
    return tuple(-(-length // count) if count else 1 for length, count in zip(shape, counts, strict=True))


def divides(unit: Shape, tile: Shape, shape: Shape) -> bool:
    """Whether every tile consists of whole units."""
    return all(b % a == 0 or b >= length for a, b, length in zip(unit, tile, shape, strict=True))


def visits(shape: Shape, chunks: Shape, blocks: Shape) -> float:
    """How many blocks touch the average chunk."""
    total = 1.0
    for length, chunk, block in zip(shape, chunks, blocks, strict=True):
        starts = np.arange(0, length, block)
        first, last = starts // chunk, (np.minimum(starts + block, length) - 1) // chunk
        total *= float((last - first + 1).sum()) / max(1, -(-length // chunk))
    return total


def padded(shape: Shape, halo: Halo) -> Shape:
    return tuple(length + before + after for length, (before, after) in zip(shape, halo, strict=True))


def runs(values: Array) -> list[tuple[int, int]]:
    """The (start, stop) positions of each run of equal neighbours."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(itertools.pairwise(edges)) if len(values) else []


def stretches(numbers: Array) -> list[tuple[int, int]]:
    """The (start, stop) positions of each run without a gap, among distinct, ascending integers."""
    if len(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1:
        return [(0, len(numbers))]
    return runs(numbers - np.arange(len(numbers)))


def grouped(keys: Array) -> tuple[Array | None, list[tuple[int, int]]]:
    """The stable order that sorts non-negative `keys` (None if they are sorted), and the runs in it."""
    if (keys[1:] >= keys[:-1]).all():
        return None, runs(keys)
    if (largest := keys.max()) < 1 << 16:  # NumPy sorts these by radix, in linear time.
        keys = keys.astype(np.min_scalar_type(largest), copy=False)
    order = np.argsort(keys, kind="stable")
    return order, runs(keys[order])


def places_of_groups(keys: Array) -> list[slice | Array]:
    """For each distinct key, in ascending order, the index of the places that have it."""
    order, spans = grouped(keys)
    return [slice(start, stop) if order is None else order[start:stop] for start, stop in spans]
