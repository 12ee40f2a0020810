"""Boxes that may overlap, and the pass that reads each of them once.

A step has one block for each box, so the plan stages its input like any other. Each tile numbers its own
pieces, its core goes to scratch, and the pieces that match in an overlap are united as those of labels are.
The watershed, `label_tiles`, labels by value and propagation differ only in how they find and match pieces.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dosna_like._execute import runner
from dosna_like._execute.job import Job
from dosna_like._execute.resolving import resolved
from dosna_like._graph.derived import Need, Together
from dosna_like._plan.resources import Resources
from dosna_like.base.grid import Array, Region, Shape, cut, extent, halved, whole, with_axis
from dosna_like.storage import Layout, Source

_LARGEST_TILE = 1 << 21  # Cells.


class Grid:
    """Boxes that are numbered in C order. `sides` has their slices along each axis, which ascend.

    Their values are kept side by side, in an array that has room for the `largest` in each place.
    """

    def __init__(self, sides: Sequence[Sequence[slice]]) -> None:
        self.sides, self.counts = sides, tuple(map(len, sides))
        self.largest = tuple(max(extent(tuple(own)), default=1) for own in sides)
        self.side_by_side = tuple(a * b for a, b in zip(self.counts, self.largest, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, number: int) -> Region:
        return tuple(own[index] for own, index in zip(self.sides, self.position(number), strict=True))

    def position(self, number: int) -> list[int]:
        return list(map(int, np.unravel_index(number, self.counts)))

    def room(self, number: int) -> Region:
        """That of a box, among those that lie side by side."""
        steps = zip(self.position(number), self.largest, strict=True)
        return tuple(slice(index * step, (index + 1) * step) for index, step in steps)

    def along(self, axis: int, wanted: slice) -> list[tuple[int, slice, slice]]:
        """For each side that a slice touches: its index, what they share, and where that is kept."""
        own, found = self.sides[axis], []
        first = bisect.bisect_right(own, wanted.start, key=lambda side: side.stop)
        for index in range(first, bisect.bisect_left(own, wanted.stop, key=lambda side: side.start)):
            start, stop = max(own[index].start, wanted.start), min(own[index].stop, wanted.stop)
            shift = index * self.largest[axis] - own[index].start
            found.append((index, slice(start, stop), slice(start + shift, stop + shift)))
        return found

    def pieces(self, region: Region) -> Iterator[tuple[int, Region, Region]]:
        """As `along`, for each box that a region touches."""
        for sides in itertools.product(*map(self.along, itertools.count(), region)):
            position, shared, kept = zip(*sides, strict=True)
            yield int(np.ravel_multi_index(position, self.counts)), shared, kept


class Tiles(NamedTuple):
    """Boxes that overlap. Each cell of the array lies in the core of just one."""

    shape: Shape
    boxes: Grid
    cores: Grid

    def neighbours(self, number: int) -> Iterator[tuple[int, int, Region]]:
        """The tiles before and after one along each axis: their number, that axis, and what the two share."""
        boxes = self.boxes
        for (axis, index), step in itertools.product(enumerate(boxes.position(number)), (-1, 1)):
            if 0 <= index + step < boxes.counts[axis]:
                low, high = (boxes.sides[axis][each] for each in sorted([index, index + step]))
                shared = with_axis(boxes[number], axis, slice(high.start, low.stop))
                if high.start < low.stop:
                    yield number + step * math.prod(boxes.counts[axis + 1 :]), axis, shared


def tiles_of(shape: Shape, tile: Shape, overlap: Shape) -> Tiles:
    """All have one shape, so the last along an axis moves back. Cores meet in the middle of each overlap."""
    boxes, cores = [], []
    for length, size, shared in zip(shape, tile, overlap, strict=True):
        last = max(0, length - size)
        starts = [*range(0, last, size - shared), last] if length else []
        boxes.append([slice(start, min(start + size, length)) for start in starts])
        seams = [(a + size + b) // 2 for a, b in itertools.pairwise(starts)]
        cores.append(list(map(slice, [0, *seams][: len(starts)], [*seams, length])))
    return Tiles(shape, Grid(boxes), Grid(cores))


def tiles_with_halo(job: Job, shape: Shape, offsets: Array, cell_bytes: int) -> Tiles:
    """Collective. Boxes that hold the neighbours of their cores, at these offsets.

    They follow the resources, so they are for work whose result does not depend on them.
    """
    tile, halo = compact_tile(job.resources(), shape, cell_bytes), abs(offsets).max(0, initial=0).tolist()
    cores = [
        [side for (side,) in cut((part,), (step,))] for part, step in zip(whole(shape), tile, strict=True)
    ]
    boxes = [
        [slice(max(0, side.start - depth), min(length, side.stop + depth)) for side in own]
        for own, depth, length in zip(cores, halo, shape, strict=True)
    ]
    return Tiles(shape, Grid(boxes), Grid(cores))


def compact_tile(resources: Resources, shape: Shape, cell_bytes: int) -> Shape:
    """One with small faces, which fits in memory and leaves no thread without work."""
    share = max(_LARGEST_TILE // 16, math.prod(shape) // (resources.ranks * resources.threads))
    most = min(_LARGEST_TILE, share, max(resources.for_blocks, resources.memory // 4) // (2 * cell_bytes))
    return halved(shape, most, range(len(shape)))


def for_two_passes(job: Job, sources: Sequence[Source]) -> list[Source]:
    """Collective. The same values, with the costly steps under them computed once."""
    count = len(sources)
    return resolved(job, [*sources, *sources], [0] * count + [1] * count)[:count]


def read_box(source: Source, axes: Sequence[int], box: Region) -> Region:
    """A box along some axes of a source, with all of its other axes."""
    parts = dict(zip(axes, box, strict=True))
    return tuple(parts.get(axis, part) for axis, part in enumerate(whole(source.layout.shape)))


class BoxReader(Together):
    """It has a cell for each of `boxes`, and its block is a list of the sources' values in that box."""

    local, tile = False, (1,)

    def __init__(self, sources: Sequence[Source], boxes: Grid | list[Region], axes: Shape = ()) -> None:
        """The boxes lie along `axes`, by default all those of the first source."""
        super().__init__(sources)
        self.layout = Layout((len(boxes),), np.dtype(bool), (1,), np.False_)
        self._boxes, self._axes = boxes, axes or range(len(sources[0].layout.shape))

    def needs(self, region: Region) -> list[Need]:
        boxes = (self._boxes[number] for number in range(region[0].start, region[0].stop))
        return [(n, read_box(x, self._axes, box)) for box in boxes for n, x in enumerate(self.inputs)]

    def run(self, job: Job, visit: Callable[..., None], largest: Shape, cell_bytes: int) -> None:
        """Collective. Call `visit(number, *arrays)` for each box, on some rank and thread."""
        sink = _Visiting(visit)
        sink.block_bytes = cell_bytes * math.prod(largest)
        remedy = "allow a larger memory=, or start fewer ranks on each host"
        job.check_memory(sink.block_bytes, f"a box of {largest}", remedy)
        runner.run(job, runner.last_stage(job, self, self.tile), sink)


class _Visiting(runner.Sink):
    def __init__(self, visit: Callable[..., None]) -> None:
        self._visit = visit

    def write(self, region: Region, values: Array) -> None:
        self._visit(region[0].start, *values)
