"""Boxes of a step's values in a rank's memory: the rings of a sweep, and what a read by index holds.

They only spare work: what a buffer lacks is computed when it is read.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from dosna_like._graph.arrays import Windowed
from dosna_like._graph.derived import demands, evaluate, with_replacements
from dosna_like._indexing.read import read_region
from dosna_like._plan.blocks import for_reading
from dosna_like._plan.ordering import read_first
from dosna_like._plan.sweeps import Ring, Sweep
from dosna_like.base.grid import Array, Region, bounding, contains, enclosing, extent, relative, with_axis
from dosna_like.base.threads import overlapped
from dosna_like.storage import Source


def with_rings(sweep: Sweep) -> Source:
    """Its graph, over buffers. Call `prepare` before each read of that."""
    made: dict[Source, Source] = {}
    for level, ring in enumerate(reversed(sweep.rings)):
        made[ring.name] = _RingBuffer(with_replacements([ring.source], made)[0], ring, level)
    return with_replacements([sweep.top], made)[0]


def prepare(source: Source, region: Region, threads: int) -> None:
    """Move the rings that a region reads. One may move those under it, so the upper ones come first."""
    found = {x.node: x.boxes for x in demands(source, region) if isinstance(x.node, _RingBuffer) and x.boxes}
    for ring in sorted(found, key=lambda ring: -ring.level):
        ring.hold(bounding(found[ring]), threads)


class _RingBuffer(Windowed):
    """The latest planes of a source. They lie in order, and slide to the front when the end is reached."""

    def __init__(self, source: Source, ring: Ring, level: int) -> None:
        self.layout, self.level, self._source, self._ring = source.layout, level, source, ring
        self.box = tuple(slice(0, 0) for _ in self.layout.shape)
        self.buffer = np.empty(extent(self.box), self.layout.dtype)

    def beyond(self, region: Region) -> Array:
        return evaluate(self._source, region)

    def hold(self, box: Region, threads: int) -> None:
        """Only one thread calls this, and nothing reads meanwhile."""
        ring, axis = self._ring, self._ring.axis
        first, wanted = box[axis].start, enclosing(box, ring.grain, self.layout.shape)
        if not contains(self.box, _planes(wanted, axis, first, first)):
            self.box = _planes(wanted, axis, wanted[axis].start, wanted[axis].start)
            self._reserve(ring.capacity)
        while (start := self.box[axis].stop) < wanted[axis].stop:
            stop = min(start + ring.step, wanted[axis].stop)
            self._make_room(min(first, start, stop - ring.depth), stop)
            prepare(self._source, fresh := _planes(self.box, axis, start, stop), threads)
            overlapped(self._fill, _pieces(fresh, ring.piece), threads)
            self.box = _planes(self.box, axis, self.box[axis].start, stop)

    def _fill(self, piece: Region) -> None:
        evaluate(self._source, piece, self.buffer[relative(piece, self.box)])

    def _make_room(self, first: int, stop: int) -> None:
        """For the planes up to `stop`. Those before `first` may go."""
        axis, held = self._ring.axis, self.box[self._ring.axis]
        if stop - held.start <= self.buffer.shape[axis]:
            return
        if (dropped := first - held.start) > 0:
            planes, count = self.buffer.swapaxes(0, axis), held.stop - first
            for start in range(0, count, dropped):  # NumPy would copy parts that overlap twice.
                end = min(start + dropped, count)
                planes[start:end] = planes[start + dropped : end + dropped]
            self.box = _planes(self.box, axis, first, held.stop)
        self._reserve(stop - self.box[axis].start)

    def _reserve(self, capacity: int) -> None:
        shape = extent(_planes(self.box, self._ring.axis, 0, capacity))
        if any(need > have for need, have in zip(shape, self.buffer.shape, strict=True)):
            old, self.buffer = self.buffer, np.empty(shape, self.layout.dtype)
            if all(extent(part := relative(self.box, self.box))):
                self.buffer[part] = old[part]


def _planes(box: Region, axis: int, start: int, stop: int) -> Region:
    return with_axis(box, axis, slice(start, stop))


def _pieces(box: Region, piece: Sequence[int]) -> list[Region]:
    """Counted from the corner of the box, which lies on the grain."""
    sides = [range(part.start, part.stop, step) for part, step in zip(box, piece, strict=True)]
    axes = [[slice(start, min(start + side.step, side.stop)) for start in side] for side in sides]
    return list(itertools.product(*axes))


def ready_to_read(source: Source, region: Region, threads: int, memory: int) -> Source:
    """A source of the same values, whose chunks in this region repeat little work."""
    while found := read_first(source, region, memory // 4):
        node, box = found
        held = _Held(ready_to_read(for_reading(node), box, threads, memory), box, threads)
        source = for_reading(with_replacements([source], {node: held})[0])
        memory -= held.buffer.nbytes
    return source


class _Held(Windowed):
    def __init__(self, source: Source, box: Region, threads: int) -> None:
        self._source, self.layout, self.box = source, source.layout, box
        self.buffer = np.empty(extent(box), source.layout.dtype)
        read_region(source, box, self.buffer, threads)

    def beyond(self, region: Region) -> Array:
        return self._source.peek(region)
