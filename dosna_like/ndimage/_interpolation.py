"""The compiled part of the affine transforms. Importing it loads Numba.

A strip of results goes through a few simple loops, which stay in cache. Coordinates and linear sums are
rounded step by step as SciPy's are, since the last bit decides ties between cells and between integers.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from dosna_like._grid import Array
from dosna_like.ndimage._boundaries import CELL_MODES
from dosna_like.ndimage._kernel import _compile, _compiling
from dosna_like.ndimage._vectors import inlined

MODES = list(CELL_MODES)
_CONSTANT, _MIRROR, _REFLECT, _WRAP, _GRID_WRAP = map(
    MODES.index, ["constant", "mirror", "reflect", "wrap", "grid-wrap"]
)
_STRIP = 256  # Cells.

AXIS = np.dtype(
    [
        ("length", "f8"),
        ("padding", "f8"),  # It is added to each coordinate.
        ("order", "i8"),
        ("stride", "f8"),  # Of the block, in cells.
        ("last_place", "f8"),  # The last in the block that has room for all taps.
        ("first", "f8"),  # The cell of the axis that is first in the block.
        ("second", "f8"),  # The cell at which a second run starts, or infinity.
        ("gap", "f8"),  # The cells between the two runs.
    ]
)
"""An axis of the input."""


@inlined
def _fold(coordinates: Array, count: int, length: float, mode: int) -> None:
    """Bring coordinates back to their axis, in a mode that repeats it."""
    for x in range(count):
        value = coordinates[x]
        if 0 <= value <= length - 1:
            continue
        if length == 1:
            value = 0.0
        elif mode in (_WRAP, _GRID_WRAP):
            period, edge = (length - 1, 0) if mode == _WRAP else (length, -1)
            value += period * (
                np.trunc((edge - value) / period) + 1 if value < 0 else -np.trunc(value / period)
            )
        else:
            shared = 1 if mode == _MIRROR else 0  # The cells at the ends are not repeated.
            period = 2 * (length - shared)
            rest = value - period * np.trunc(value / period)
            if value < 0:
                value = rest + period if rest < shared - length else -rest - (1 - shared)
            else:
                value = period - rest - (1 - shared) if rest >= length else rest
        coordinates[x] = value


@inlined
def _locate(coordinates: Array, count: int, axis: Any, places: Array, weights: Array, row: int) -> None:
    """Add one axis to the offsets of the first taps, and put its weights in the rows from `row` on."""
    half, back = 0.5 if axis.order == 0 else 0.0, axis.order // 2
    first, second, gap, last_place, stride = axis.first, axis.second, axis.gap, axis.last_place, axis.stride
    for x in range(count):
        cell = np.floor(coordinates[x] + half) - back
        place = cell - first - (gap if cell >= second else 0.0)
        places[x] += min(max(place, 0.0), last_place) * stride
    if axis.order == 1:
        for x in range(count):
            weight = 1 - (coordinates[x] - np.floor(coordinates[x]))
            weights[row, x], weights[row + 1, x] = weight, 1 - weight
    elif axis.order == 3:
        for x in range(count):
            near = coordinates[x] - np.floor(coordinates[x])
            far = 1 - near
            weights[row, x] = far * far * far * (1 / 6)
            weights[row + 1, x] = 2 / 3 + near * near * (near / 2 - 1)
            weights[row + 2, x] = 2 / 3 + far * far * (far / 2 - 1)
            weights[row + 3, x] = near * near * near * (1 / 6)


@inlined
def _add_line(
    sums: Array, count: int, data: Array, offsets: Array, weights: Array, line: Array, step: Any, order: int
) -> None:
    """Add the taps of one line along the last interpolated axis, which lie `step` apart."""
    start, a, b, c = line[0], line[-3], line[-2], line[-1]
    for more in range(1, len(line) - 3):  # Beyond three axes, the first weights are joined in a spare row.
        for x in range(count):
            weights[-1, x] = weights[a, x] * weights[line[more], x]
        a = np.uint64(len(weights) - 1)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    if order == 0:
        for x in range(count):
            sums[x] = data[offsets[x]]
    elif order == 1:
        for x in range(count):
            at, u, v = offsets[x] + start, weights[a, x], weights[b, x]
            total = sums[x] + data[at] * u * v * weights[c, x]
            sums[x] = total + data[at + step] * u * v * weights[c + one, x]
    else:
        for x in range(count):
            at = offsets[x] + start
            low = data[at] * weights[c, x] + data[at + step] * weights[c + one, x]
            high = (
                data[at + two * step] * weights[c + two, x] + data[at + three * step] * weights[c + three, x]
            )
            sums[x] += (low + high) * weights[a, x] * weights[b, x]


def _interpolate(
    data: Array,
    result: Array,
    outer: Array,
    along: Array,
    inner: Array,
    axes: Array,
    lines: Array,
    step: Any,
    order: int,
    mode: int,
    cval: float,
) -> None:
    """result[i, j, k] is the flat block `data` at outer[:, i] + along[:, j] + inner[:, k].

    `lines` has a row for each line of taps: its offset from the first tap, and then the row of `weights` for
    each of at least three axes. Row 0 holds ones, and axis n has the rows from 1 + 4 * n on.
    """
    coordinates, places, sums = np.empty(_STRIP), np.empty(_STRIP), np.empty(_STRIP)
    offsets, outside = np.empty(_STRIP, np.uint64), np.empty(_STRIP, np.int64)
    weights = np.empty((4 * len(axes) + 2, _STRIP))
    for x in range(_STRIP):
        weights[0, x] = 1.0
    for i in range(result.shape[0]):
        for left in range(0, result.shape[1], _STRIP):
            count, start = min(_STRIP, result.shape[1] - left), np.uint64(left)
            for k in range(result.shape[2]):
                for x in range(count):
                    places[x] = sums[x] = outside[x] = 0
                for n in range(len(axes)):
                    before, after, padding, length = outer[n, i], inner[n, k], axes[n].padding, axes[n].length
                    for x in range(count):
                        coordinates[x] = before + along[n, start + np.uint64(x)] + after + padding
                    first, last = coordinates[0], coordinates[count - 1]
                    if min(first, last) < 0 or max(first, last) > length - 1:
                        if mode == _CONSTANT:
                            for x in range(count):
                                outside[x] |= (coordinates[x] < 0) | (coordinates[x] > length - 1)
                        elif mode >= _MIRROR:
                            _fold(coordinates, count, length, mode)
                    _locate(coordinates, count, axes[n], places, weights, 1 + 4 * n)
                for x in range(count):
                    offsets[x] = np.int64(places[x])
                for line in range(len(lines)):
                    _add_line(sums, count, data, offsets, weights, lines[line], step, order)
                for x in range(count):
                    result[i, start + np.uint64(x), k] = cval if outside[x] else sums[x]


def interpolation(cell: np.dtype[Any]) -> Callable[..., None]:
    """`_interpolate` for a block of one type."""
    with _compiling:
        return _compiled_interpolation(cell)


@functools.cache
def _compiled_interpolation(cell: np.dtype[Any]) -> Callable[..., None]:
    real, integer = numba.float64, numba.int64
    arrays = [numba.from_dtype(cell)[::1], real[:, :, ::1], *[real[:, ::1]] * 3, numba.from_dtype(AXIS)[::1]]
    return _compile(_interpolate, *arrays, numba.uint64[:, ::1], numba.uint64, integer, integer, real)
