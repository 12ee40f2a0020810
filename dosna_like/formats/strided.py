"""Strided and scattered cells of a local file, in few positioned reads."""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._base.grid import MIB, Array, Shape
from dosna_like._base.spans import CHEAP_GAP, as_bytes, copy_rows
from dosna_like.io.descriptor import Descriptor

_BUFFER = MIB // 2  # It stays in the processor's cache.
_UNSORTED_BUFFER = 32 * MIB  # Up to this size, reading all between some points is cheaper than sorting them.


@functools.lru_cache(4096)
def _span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The first of the axes that one call covers, gaps and all; and the bytes of that call."""
    axis, length = len(shape), itemsize
    while axis and (shape[axis - 1] == 1 or strides[axis - 1] - length <= CHEAP_GAP):
        axis -= 1
        length += (shape[axis] - 1) * strides[axis]
    return axis, length


def read_strided(file: Descriptor, start: int, strides: Shape, out: Array) -> None:
    """Fill `out` from the array that starts at a byte of the file, and has these positive strides."""
    shape = out.shape
    axis, length = _span(shape, strides, out.itemsize)
    offsets = [start]
    for count, stride in zip(shape[:axis], strides):  # noqa: B905 (a hot path)
        offsets = [at for first in offsets for at in range(first, first + count * stride, stride)]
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
            read_strided(file, start + low * strides[first], strides, part)


def read_scattered(file: Descriptor, starts: Array, strides: Shape, out: Array) -> None:
    """`read_strided` for each row of `out`, from its own start. Those that lie close share a call."""
    axis, length = _span(out.shape[1:], strides, out.itemsize)
    if not axis and CHEAP_GAP < length == out[0].nbytes and out.flags.c_contiguous:
        _read_rows(file, starts.tolist(), as_bytes(out).reshape(-1, length))
    elif len(starts) == 1 or length > _BUFFER or (axis and len(starts) <= out.shape[1]):
        for number, start in enumerate(starts.tolist()):
            read_strided(file, start, strides, out[number, ...])
    elif axis:
        for number in range(out.shape[1]):
            read_scattered(file, starts + number * strides[0], strides[1:], out[:, number])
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
