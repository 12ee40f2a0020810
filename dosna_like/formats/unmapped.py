"""Uncompressed tiles of a file that is not mapped, in few positioned reads.

A large file is not, and a user's file never is, since its owner may truncate it at any moment. Touching a
mapped page that the file has lost ends the process with SIGBUS, where `pread` gives an error.
"""

import functools
import itertools
import mmap
import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dosna_like._indexing.read import Gathering
from dosna_like._indexing.selection import Selection, pieces
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import MIB, Array, Overlap, Region, Shape, Tiling, extent
from dosna_like.base.spans import CHEAP_GAP, as_bytes, c_strides, copy_rows, corner_offset, read_box, span
from dosna_like.base.threads import in_worker
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.storage import Layout

_BUFFER = MIB // 2  # It stays in the processor's cache.
_UNSORTED_BUFFER = 32 * MIB  # Up to this size, reading all between some points is cheaper than sorting them.


class RawTiles(Gathering):
    """Full-size tiles at known addresses."""

    file: File
    layout: Layout
    tiling: Tiling
    decodes: bool

    @abstractmethod
    def address(self, number: int) -> int | None:
        """None for a tile that holds only the fill value."""

    def addresses(self, numbers: Array) -> Array | None:
        """None if any of these tiles has none, and perhaps if one between them has none."""
        low, high = numbers.min(), numbers.max()
        is_dense = high - low < len(numbers)
        looked_up = np.arange(low, high + 1) if is_dense else numbers
        if None in (found := list(map(self.address, looked_up.tolist()))):
            return None
        return np.array(found, np.int64)[numbers - low if is_dense else ...]

    @property
    def reads_directly(self) -> bool:
        """Whether the file is local and not mapped, so that reads need none of a descriptor's checks."""
        return not self.file.remote and not self.decodes and self.file.mapping(0) is None

    @functools.cached_property
    def _strides(self) -> Shape:
        return c_strides(self.tiling.tile, self.layout.dtype.itemsize)

    def pieces(self, region: Region) -> list[Overlap]:
        return self.tiling.pieces(region)

    def read_ahead(self, region: Region) -> None:
        self.file.open().read_ahead(self._runs(self.pieces(region)))

    def announce(self, pieces: Sequence[Overlap]) -> None:
        """Before reading these from a large file. The disk then gets them all at once, and nothing more.

        A user's own read of one run is left to the kernel, which reads on if such reads follow each other.
        """
        if self.file.is_large and (len(runs := self._runs(pieces)) > 1 or in_worker.get()):
            self.file.open().read_ahead(runs)

    def _runs(self, pieces: Sequence[Overlap]) -> list[tuple[int, int]]:
        """The offsets and lengths of the bytes that hold them."""
        runs, strides, itemsize = [], self._strides, self.layout.dtype.itemsize
        for number, inner, _ in pieces:
            if (address := self.address(number)) is not None:
                _, length, offsets = _calls(
                    address + corner_offset(inner, strides), strides, extent(inner), itemsize
                )
                runs += [(offset, length) for offset in offsets]
        return joined_runs(runs)

    def read_part(self, file: Descriptor, number: int, inner: Region, out: Array) -> None:
        """Read a region of one tile."""
        if (address := self.address(number)) is None:
            out[...] = self.layout.fillvalue
            return
        try:
            if file.remote:
                read_box(file.read_into, address, self.tiling.tile, inner, out)
            else:
                _read_strided(file, address + corner_offset(inner, self._strides), self._strides, out)
        except CorruptDataError as error:
            chunk = f"cannot read chunk {self.tiling.position(number)}: " * (len(self.tiling) > 1)
            raise CorruptDataError(f"{chunk}{error}") from None

    def gather(self, selection: Selection, out: Array) -> bool:
        if not self.reads_directly:
            return False
        file, tile, strides, ranges = self.file.open(), self.tiling.tile, self._strides, selection.ranges
        between = c_strides(self.tiling.grid, 1)

        def located(axis: int, index: Array | int) -> tuple[Array | int, Array | int]:
            """What an index adds to the number of a tile, and to the offset in it."""
            position = index // tile[axis] if self.tiling.grid[axis] > 1 else 0
            return position * between[axis], (index - position * tile[axis]) * strides[axis]

        points = [located(axis, own.astype(np.int64, copy=False)) for axis, own in selection.points.items()]
        steps = tuple(strides[axis] * (abs(each.step) if each[1:] else 1) for axis, each in ranges.items())
        for region, _, target in pieces(selection._replace(points={}), tile):
            corner = [located(axis, part.start) for axis, part in zip(sorted(ranges), region, strict=True)]
            numbers, offsets = (np.atleast_1d(sum(each)) for each in zip(*corner, *points, strict=True))
            if (addresses := self.addresses(numbers)) is None:
                return False
            if self.file.is_large and len(starts := addresses + offsets) > 1:
                _, length, calls = _calls(0, steps, out[target].shape[1:], out.itemsize)
                every = np.unique(np.add.outer(starts, calls)).tolist()
                file.read_ahead(joined_runs([(start, length) for start in every]))
            _read_scattered(file, addresses + offsets, steps, out[target])
        return True


def joined_runs(runs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Offsets and lengths. Those that share a page, or lie in neighbouring ones, become one."""
    joined: list[tuple[int, int]] = []
    for offset, length in runs:
        if joined and 0 <= offset - joined[-1][0] <= joined[-1][1] + mmap.PAGESIZE:
            start, before = joined.pop()
            offset, length = start, max(before, offset + length - start)
        joined.append((offset, length))
    return joined


def _calls(start: int, strides: Shape, shape: Shape, itemsize: int) -> tuple[int, int, list[int]]:
    """For an array that starts at a byte of the file: a call's first axis and bytes, and the offsets."""
    axis, length = span(shape, strides, itemsize, CHEAP_GAP)
    offsets = [start]
    for count, stride in zip(shape[:axis], strides):  # noqa: B905 (a hot path)
        offsets = [at for first in offsets for at in range(first, first + count * stride, stride)]
    return axis, length, offsets


def _read_strided(file: Descriptor, start: int, strides: Shape, out: Array) -> None:
    """Fill `out` from the array that starts at a byte of the file, and has these positive strides."""
    axis, length, offsets = _calls(start, strides, shape := out.shape, out.itemsize)
    if len(offsets) * length == out.nbytes and out.flags.c_contiguous:
        _read_rows(file, offsets, as_bytes(out).reshape(-1, length))
    elif len(offsets) * length <= _BUFFER or out.size == 1:
        _read_rows(file, offsets, buffer := np.empty((len(offsets), length), np.uint8))
        outer = buffer.reshape(*shape[:axis], length).strides[:axis]
        copy_rows(out, np.ndarray(shape, out.dtype, buffer, 0, outer + strides[axis:]))
    else:
        first = next(number for number, count in enumerate(shape) if count > 1)
        step = max(1, shape[first] * _BUFFER // (len(offsets) * length))
        for low in range(0, shape[first], step):
            part = out[(slice(None),) * first + (slice(low, low + step),)]
            _read_strided(file, start + low * strides[first], strides, part)


def _read_scattered(file: Descriptor, starts: Array, strides: Shape, out: Array) -> None:
    """`_read_strided` for each row of `out`, from its own start. Those that lie close share a call."""
    axis, length = span(out.shape[1:], strides, out.itemsize, CHEAP_GAP)
    if not axis and CHEAP_GAP < length == out[0].nbytes and out.flags.c_contiguous:
        _read_rows(file, starts.tolist(), as_bytes(out).reshape(-1, length))
    elif len(starts) == 1 or length > _BUFFER or (axis and len(starts) <= out.shape[1]):
        for number, start in enumerate(starts.tolist()):
            _read_strided(file, start, strides, out[number, ...])
    elif axis:
        for number in range(out.shape[1]):
            _read_scattered(file, starts + number * strides[0], strides[1:], out[:, number])
    else:
        _read_spans(file, starts, length, strides, out)


def _read_spans(file: Descriptor, starts: Array, length: int, strides: Shape, out: Array) -> None:
    """Each row of `out` lies within `length` bytes."""
    order, size = None, int(starts.max() - (low := starts.min())) + length
    ascends = (starts[1:] >= starts[:-1]).all()
    if size <= min(len(starts) * CHEAP_GAP, _BUFFER if ascends else _UNSORTED_BUFFER):
        file.read_into(int(low), buffer := np.empty(size, np.uint8))
        out[...] = _picked(buffer, starts - low, length, strides, out)
        return
    if not ascends:
        starts = starts[order := starts.argsort()]
    steps = np.diff(starts, prepend=starts[0])
    steps[apart := steps > length + CHEAP_GAP] = length
    places = steps.cumsum()  # In a buffer that has the bytes of all calls, end to end.
    edges = np.unique(places.searchsorted(np.arange(0, places[-1] + _BUFFER + 1, _BUFFER)))
    for first, stop in itertools.pairwise(edges.tolist()):
        own, apart[first] = places[first:stop] - places[first], True
        heads, buffer = np.flatnonzero(apart[first:stop]), np.empty(own[-1] + length, np.uint8)
        bounds = itertools.pairwise([*own[heads].tolist(), len(buffer)])
        memory = buffer.data
        _read_each(file, starts[first:stop][heads].tolist(), [memory[a:b] for a, b in bounds], len(buffer))
        rows = slice(first, stop) if order is None else order[first:stop]
        out[rows] = _picked(buffer, own, length, strides, out)


def _picked(buffer: Array, places: Array, length: int, strides: Shape, out: Array) -> Array:
    """Rows like those of `out`, which start at these bytes of the buffer."""
    unit = out.itemsize  # Tiles may lie at any byte, but NumPy is faster if it can count in cells.
    unit = unit if not unit & (unit - 1) and not np.bitwise_or.reduce(places) % unit else 1
    shape = (len(buffer) - length) // unit + 1, *out.shape[1:]
    picked: Array = np.ndarray(shape, out.dtype, buffer, 0, (unit, *strides))[places // unit]
    return picked


def _read_rows(file: Descriptor, offsets: Sequence[int], rows: Array) -> None:
    _read_each(file, offsets, rows if len(offsets) > 1 else [rows[0]], rows.size)


def _read_each(file: Descriptor, offsets: Sequence[int], buffers: Any, total: int) -> None:
    if sum(map(os.preadv, itertools.repeat(file.fd), zip(buffers), offsets)) < total:
        for offset, buffer in zip(offsets, buffers, strict=True):  # This goes on after a short count.
            file.read_into(offset, np.asarray(buffer))
