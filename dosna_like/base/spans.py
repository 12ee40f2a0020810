"""Boxes of a C-order array that can only be reached as runs of bytes: in a file, or on another host."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from dosna_like.base.grid import KIB, MIB, Array, Region, Shape, extent

Transfer: TypeAlias = Callable[[int, Array], None]
"""Moves a buffer of bytes from or to a byte offset."""

CHEAP_GAP = 16 * KIB  # Moving this much in vain costs about as much as one more call.
_LONGEST = 16 * MIB
_MANY_ROWS = 128  # Fewer do not repay two views.


def as_bytes(array: Array) -> Array:
    """The memory of a C-contiguous array, as flat bytes."""
    return array.reshape(-1).view(np.uint8)


def copy_rows(target: Array, source: Array) -> None:
    """`target[...] = source`, for one shape and plain type. Short rows move faster as single elements."""
    row = target.shape[-1] * target.itemsize if target.size > _MANY_ROWS else 0
    many = 0 < row <= KIB and target.nbytes >= _MANY_ROWS * row
    if many and target.strides[-1] == source.strides[-1] == target.itemsize and target.dtype == source.dtype:
        target, source = target.view(f"V{row}"), source.view(f"V{row}")
    target[...] = source


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


@functools.lru_cache(4096)
def span(sizes: Shape, strides: Shape, itemsize: int, gap: int, longest: float = math.inf) -> tuple[int, int]:
    """The first of a box's axes that one call covers, and the bytes of that call.

    It bridges gaps of up to `gap` bytes, unless that makes it longer than `longest`.
    """
    axis, length, dense = len(sizes), itemsize, True
    while axis:
        count, stride = sizes[axis - 1], strides[axis - 1]
        if count > 1:
            dense = dense and stride == length
            if stride - length > gap or (count * stride > longest and not dense):
                break
            length += (count - 1) * stride
        axis -= 1
    return axis, length


def corner_offset(region: Region, strides: Shape) -> int:
    return sum(map(operator.mul, [part.start for part in region], strides))


def _spans(shape: Shape, region: Region, data: Array, gap: int) -> Iterator[tuple[int, int, Shape, Array]]:
    """Each span's offset and length, the strides of the box in it, and the matching part of `data`."""
    sizes, strides = extent(region), c_strides(shape, data.itemsize)
    axis, length = span(sizes, strides, data.itemsize, gap, _LONGEST)
    corner = corner_offset(region, strides)
    for index in itertools.product(*map(range, sizes[:axis])):
        key: Any = (*index, ...)
        yield corner + sum(map(operator.mul, index, strides)), length, strides[axis:], data[key]


def read_box(get: Transfer, base: int, shape: Shape, region: Region, out: Array) -> None:
    """Read a region of the array that starts at byte `base`."""
    for offset, length, strides, part in _spans(shape, region, out, CHEAP_GAP):
        if length == part.nbytes and part.flags.c_contiguous:
            get(base + offset, as_bytes(part))
        else:
            buffer = np.empty(length, np.uint8)
            get(base + offset, buffer)
            part[...] = np.ndarray(part.shape, part.dtype, buffer, strides=strides)


def write_box(
    put: Transfer,
    base: int,
    shape: Shape,
    region: Region,
    data: Array,
    get: Transfer | None = None,
    gap: int = CHEAP_GAP,
) -> None:
    """Write a region. With `get`, short gaps are read and written back, so the caller must hold a lock."""
    for offset, length, strides, part in _spans(shape, region, data, gap if get else 0):
        if get is None or length == part.nbytes:
            buffer = as_bytes(np.ascontiguousarray(part))
        else:
            buffer = np.empty(length, np.uint8)
            get(base + offset, buffer)
            np.ndarray(part.shape, part.dtype, buffer, strides=strides)[...] = part
        put(base + offset, buffer)
