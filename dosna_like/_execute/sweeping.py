"""The rings of a sweep, at work. They only spare work: what a ring lacks is computed when it is read."""

from collections.abc import Sequence

import numpy as np

from dosna_like._graph.arrays import Windowed
from dosna_like._graph.derived import demands, evaluate, with_replacements
from dosna_like._plan.stages import Stage
from dosna_like._plan.sweeps import Ring
from dosna_like.base.grid import (
    Array,
    Region,
    bounding,
    cells,
    contains,
    cut,
    enclosing,
    extent,
    relative,
    with_axis,
)
from dosna_like.base.threads import overlapped
from dosna_like.storage import Source


def with_rings(stage: Stage) -> Stage:
    """The stage, with buffers in the top of its sweep. Call `prepare` before each read of that."""
    if not (sweep := stage.sweep):
        return stage
    made: dict[Source, Source] = {}
    for level, ring in enumerate(reversed(sweep.rings)):
        (source,) = with_replacements([ring.source], made)
        made[ring.name] = RingBuffer(ring._replace(source=source), level)
    return stage._replace(sweep=sweep._replace(top=with_replacements([sweep.top], made)[0]))


def prepare(source: Source, region: Region, threads: int) -> None:
    """Move the rings that a region reads. One may move those under it, so the upper ones come first."""
    found = [(x.node, x.boxes) for x in demands(source, region) if isinstance(x.node, RingBuffer) and x.boxes]
    for ring, boxes in sorted(found, key=lambda each: -each[0].level):
        ring.hold(bounding(boxes), threads)


class RingBuffer(Windowed):
    """The latest planes of a source. They lie in order, and slide to the front when the end is reached."""

    def __init__(self, ring: Ring, level: int) -> None:
        self.layout, self.level, self._ring = ring.name.layout, level, ring
        self.box = tuple(slice(0, 0) for _ in self.layout.shape)
        self.buffer = np.empty(extent(self.box), self.layout.dtype)

    def beyond(self, region: Region) -> Array:
        return evaluate(self._ring.source, region)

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
            prepare(ring.source, fresh := _planes(self.box, axis, start, stop), threads)
            overlapped(self._fill, _pieces(fresh, ring.piece), threads)
            self.box = _planes(self.box, axis, self.box[axis].start, stop)

    def _fill(self, piece: Region) -> None:
        evaluate(self._ring.source, piece, self.buffer[relative(piece, self.box)])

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
            part = relative(self.box, self.box)
            old = self.buffer[part] if cells(part) else None
            self.buffer = np.empty(shape, self.layout.dtype)
            if old is not None:
                self.buffer[part] = old


def _planes(box: Region, axis: int, start: int, stop: int) -> Region:
    return with_axis(box, axis, slice(start, stop))


def _pieces(box: Region, piece: Sequence[int]) -> list[Region]:
    """Counted from the corner of the box, which lies on the grain."""
    parts = cut(relative(box, box), tuple(piece))
    return [
        tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, x, strict=True)) for x in parts
    ]
