"""Boxes of a step's values in a rank's memory: the rings of a sweep, and what a read by index holds.

They only spare work: what a buffer lacks is computed when it is read.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._execute.read_ahead import ReadAhead
from dosna_like._graph.arrays import Windowed
from dosna_like._graph.derived import Derived, computes, demands, evaluate, with_replacements
from dosna_like._indexing import simple_box
from dosna_like._indexing.read import read_region
from dosna_like._plan.blocks import for_reading
from dosna_like._plan.ordering import needed_whole, read_first
from dosna_like._plan.sweeps import Ring, Sweep
from dosna_like.base import host
from dosna_like.base.grid import (
    Array,
    Region,
    bounding,
    cells,
    contains,
    cut,
    enclosing,
    extent,
    grid_shape,
    rounded_up,
    size_text,
    whole,
    with_axis,
)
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
    """The latest planes of a source."""

    def __init__(self, source: Source, ring: Ring, level: int) -> None:
        self.layout, self.level, self._source, self._ring = source.layout, level, source, ring
        self.box, self.axis = tuple(slice(0, 0) for _ in self.layout.shape), ring.axis
        self.buffer = np.empty(extent(self.box), self.layout.dtype)
        self._ahead = ReadAhead(source)

    def beyond(self, region: Region) -> Array:
        return evaluate(self._source, region)

    def hold(self, box: Region, threads: int) -> None:
        """Only one thread calls this, and nothing reads meanwhile."""
        ring, axis = self._ring, self.axis
        first, wanted = box[axis].start, enclosing(box, ring.grain, self.layout.shape)
        room = max(ring.depth, wanted[axis].stop - first)
        if not contains(self.box, _planes(wanted, axis, first, first)) or room > self.buffer.shape[axis]:
            self._begin(wanted, room)
        while (start := self.box[axis].stop) < wanted[axis].stop:
            stop = min(start + ring.step, wanted[axis].stop)
            kept = min(start, max(self.box[axis].start, stop - self.buffer.shape[axis]))
            self.box, fresh = _planes(self.box, axis, kept, start), _planes(self.box, axis, start, stop)
            prepare(self._source, fresh, threads)
            self._fill(fresh, threads)
            self.box = _planes(self.box, axis, kept, stop)

    def _begin(self, box: Region, room: int) -> None:
        """Be empty, before the first plane of a box. Room is in whole grains, so that none is cut in two."""
        axis, self.corner = self.axis, tuple(part.start for part in box)
        self.box = _planes(box, axis, box[axis].start, box[axis].start)
        shape = with_axis(extent(box), axis, rounded_up(room, self._ring.grain[axis]))
        if any(need > have for need, have in zip(shape, self.buffer.shape, strict=True)):
            del self.buffer  # It goes before the new one comes.
            self.buffer = np.empty(shape, self.layout.dtype)

    def _fill(self, fresh: Region, threads: int) -> None:
        """Reading ahead goes on into the next step, which keeps the disk busy while this one is used."""
        ring, stop = self._ring, fresh[self.axis].stop
        following = _planes(fresh, self.axis, stop, min(stop + ring.step, self.layout.shape[self.axis]))
        split = _pieces if computes(self._source) else cut
        own = list(split(fresh, ring.piece))
        pieces = [*own, *split(following, ring.piece)]

        def fill(place: int) -> None:
            self._ahead.reach(place)
            for part, where in self.places(pieces[place]):
                evaluate(self._source, part, self.buffer[where])

        self._ahead.follow(pieces.__getitem__, [len(pieces)])
        overlapped(fill, range(len(own)), threads)


def _planes(box: Region, axis: int, start: int, stop: int) -> Region:
    return with_axis(box, axis, slice(start, stop))


def _pieces(box: Region, piece: Sequence[int]) -> list[Region]:
    """Counted from the corner of the box, which lies on the grain."""
    sides = [range(part.start, part.stop, step) for part, step in zip(box, piece, strict=True)]
    axes = [[slice(start, min(start + side.step, side.stop)) for start in side] for side in sides]
    return list(itertools.product(*axes))


def ready_for_index(source: Derived, index: Any, threads: int, allowed: int | None) -> Source:
    """A source of the same values, which holds what this read would compute again and again."""
    box = simple_box(index, source.layout.shape)
    is_large = box is not None and math.prod(grid_shape(box[1], source.layout.chunks)) > 1
    if not is_large and not (source.shuffles and needed_whole(source, outermost=box is None)):
        return source
    ready = _with_whole_steps(source, threads, memory := host.planning_memory(allowed))
    ready = _ready_to_read(ready, box[0], threads, memory) if box else ready
    return _with_whole_steps(ready, threads, memory, outermost=is_large or not box)


def _with_whole_steps(source: Source, threads: int, memory: int, outermost: bool = False) -> Source:
    """A source of the same values, over those of the steps that are `needed_whole`."""
    while found := needed_whole(source, outermost):
        if (memory := memory - (node := found[-1]).layout.nbytes) < 0:
            raise MemoryError(
                f"a read by index would hold all {size_text(node.layout.nbytes)} of a step that it shuffles, "
                "which this rank has no room for; store the expression with .copy(name), and read that"
            )
        source = _over_held(source, node, whole(node.layout.shape), threads, memory)
    return source


def _ready_to_read(source: Source, region: Region, threads: int, memory: int) -> Source:
    """A source of the same values, whose chunks in this region repeat little work."""
    while found := read_first(source, region, memory // 4):
        node, box = found
        source = _over_held(source, node, box, threads, memory)
        memory -= cells(box) * node.layout.dtype.itemsize
    return source


def _over_held(source: Source, node: Source, box: Region, threads: int, memory: int) -> Source:
    held = _Held(_ready_to_read(for_reading(node), box, threads, memory), box, threads)
    return for_reading(with_replacements([source], {node: held})[0])


class _Held(Windowed):
    def __init__(self, source: Source, box: Region, threads: int) -> None:
        self._source, self.layout, self.box = source, source.layout, box
        self.corner = tuple(part.start for part in box)
        self.buffer = np.empty(extent(box), source.layout.dtype)
        read_region(source, box, self.buffer, threads)

    def beyond(self, region: Region) -> Array:
        return self._source.peek(region)
