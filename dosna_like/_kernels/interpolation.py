"""Interpolation by splines of the orders 0 to 5.

A strip of results goes through a few simple loops, which stay in cache. Coordinates and linear sums are
rounded step by step as SciPy's are, since the last bit decides ties between cells and between integers.
"""

from typing import Any

import numpy as np

from dosna_like._kernels.compiling import helper, inlined, kernel
from dosna_like.base.grid import Array

MODES = ["constant", "grid-constant", "nearest", "mirror", "reflect", "wrap", "grid-wrap"]
_CONSTANT, _, _, _MIRROR, _REFLECT, _WRAP, _GRID_WRAP = range(len(MODES))
_STRIP = 256  # Cells.
TAPS = 6
"""The most along one axis."""

AXIS = np.dtype(
    [
        ("length", "f8"),
        ("padding", "f8"),  # It is added to each coordinate.
        ("slack", "f8"),  # A coordinate that lies no further beyond an end counts as that end.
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
            periods = np.trunc((edge - value) / period) + 1 if value < 0 else -np.trunc(value / period)
            value += period * periods
        else:
            twice = 1 if mode == _REFLECT else 0  # The cells at the ends are repeated.
            period = 2 * (length - 1 + twice)
            rest = value if -period <= value < 0 else value - period * np.trunc(value / period)
            if value > 0:
                value = period - rest - twice if rest >= length else rest
            else:  # SciPy keeps a reflected coordinate above -1.
                value = rest + period if rest < -period / 2 else max(-rest, 1e-15 * twice) - twice
        coordinates[x] = value


@inlined
def _locate(coordinates: Array, count: int, axis: Any, mode: int, places: Array, weights: Array) -> None:
    """Find the offset of each first tap, or minus infinity where the result is `cval`, and the weights."""
    first, second, gap, last_place, stride = axis.first, axis.second, axis.gap, axis.last_place, axis.stride
    half, back, end = 0.0 if axis.order % 2 else 0.5, axis.order // 2, axis.length - 1
    ends, slack = (coordinates[0], coordinates[count - 1]), axis.slack
    if min(ends) < 0 or max(ends) > end:
        for x in range(count):
            nearest = min(max(coordinates[x], 0.0), end)
            coordinates[x] = nearest if abs(coordinates[x] - nearest) <= slack else coordinates[x]
        if mode >= _MIRROR:
            _fold(coordinates, count, axis.length, mode)
    for x in range(count):
        cell = np.floor(coordinates[x] + half) - back
        place = min(max(cell - first - (gap if cell >= second else 0.0), 0.0), last_place)
        outside = (mode == _CONSTANT) & ((coordinates[x] < 0) | (coordinates[x] > end))
        places[x] = -np.inf if outside else place * stride
    if axis.order == 1:
        for x in range(count):
            weight = 1 - (coordinates[x] - np.floor(coordinates[x]))
            weights[0, x], weights[1, x] = weight, 1 - weight
    elif axis.order == 3:
        for x in range(count):
            near = coordinates[x] - np.floor(coordinates[x])
            far = 1 - near
            weights[0, x] = far * far * far * (1 / 6)
            weights[1, x] = 2 / 3 + near * near * (near / 2 - 1)
            weights[2, x] = 2 / 3 + far * far * (far / 2 - 1)
            weights[3, x] = near * near * near * (1 / 6)
    elif axis.order:
        _spline_weights(coordinates, count, axis.order, weights)


@helper
def _spline_weights(coordinates: Array, count: int, order: int, weights: Array) -> None:
    """Those of any order, by the recursion of Cox and de Boor."""
    half = 0.0 if order % 2 else 0.5
    for x in range(count):
        near, weights[0, x] = coordinates[x] + half - np.floor(coordinates[x] + half), 1.0
        for degree in range(1, order + 1):
            rising = 0.0
            for tap in range(degree):
                share = weights[tap, x] / degree
                weights[tap, x] = rising + (tap + 1 - near) * share
                rising = (near + degree - 1 - tap) * share
            weights[degree, x] = rising


@inlined
def _gather(taps: Array, count: int, data: Array, offsets: Array, start: Any, step: Any, order: int) -> None:
    """Fetch a line of taps for each result. The arithmetic has a loop of its own, which can use vectors."""
    if order == 0:
        for x in range(count):
            taps[0, x] = data[offsets[x]]
    elif order == 1:
        for x in range(count):
            at = offsets[x] + start
            taps[0, x], taps[1, x] = data[at], data[at + step]
    elif order == 3:
        for x in range(count):
            at = offsets[x] + start
            taps[0, x], taps[1, x] = data[at], data[at + step]
            taps[2, x], taps[3, x] = data[at + step + step], data[at + step + step + step]
    else:
        for tap in range(order + 1):
            for x in range(count):
                taps[tap, x] = data[offsets[x] + start + np.uint64(tap) * step]


@inlined
def _add(sums: Array, count: int, taps: Array, weights: Array, line: Array, order: int) -> None:
    """Add a line of taps, times the rows of `weights` that `line` names."""
    a, b, c, spare = line[1], line[-2], line[-1], len(weights) - 1
    for more in range(2, len(line) - 2):  # Beyond three axes, the first weights are joined.
        for x in range(count):
            weights[spare, x] = weights[a, x] * weights[line[more], x]
        a = spare
    if order == 0:
        for x in range(count):
            sums[x] = taps[0, x]
    elif order == 1:
        for x in range(count):
            u, v = weights[a, x], weights[b, x]
            sums[x] = sums[x] + taps[0, x] * u * v * weights[c, x] + taps[1, x] * u * v * weights[c + 1, x]
    elif order == 3:
        for x in range(count):
            low = taps[0, x] * weights[c, x] + taps[1, x] * weights[c + 1, x]
            high = taps[2, x] * weights[c + 2, x] + taps[3, x] * weights[c + 3, x]
            sums[x] += (low + high) * weights[a, x] * weights[b, x]
    else:
        for tap in range(order + 1):
            for x in range(count):
                sums[x] += taps[tap, x] * weights[a, x] * weights[b, x] * weights[c + tap, x]


@inlined
def _round(sums: Array, count: int, rounding: Array) -> None:
    if len(rounding):
        half, least, most = rounding[0], rounding[1], rounding[2]
        for x in range(count):
            whole = np.trunc(sums[x] + np.copysign(half, sums[x]))
            sums[x] = least if whole < least else most if whole > most else whole


@kernel
def interpolate(
    data: Array,
    result: Array,
    outer: Array,
    along: Array,
    inner: Array,
    axes: Array,
    lines: Array,
    step: int,
    order: int,
    mode: int,
    cval: float,
    rounding: Array,
) -> None:
    """result[k, i, j] is the flat block `data` at the coordinates outer[:, i] + along[:, j] + inner[:, k].

    Taps lie in lines, `step` cells apart. `lines` has a row for each: its offset from the first tap, and
    then the row of `weights` for each of at least three axes. Each axis has `TAPS` rows in turn, and a row
    of ones follows. `rounding` is empty, or has what to add before truncating, and the limits of the result.
    """
    ndim = len(axes)
    coordinates, totals, sums = np.empty(_STRIP), np.empty(_STRIP), np.empty(_STRIP)
    places, weights = np.empty((ndim, _STRIP)), np.empty((TAPS * ndim + 2, _STRIP))
    offsets, taps, located = np.empty(_STRIP, np.uint64), np.empty((TAPS, _STRIP), data.dtype), np.empty(ndim)
    for x in range(_STRIP):
        weights[TAPS * ndim, x] = 1.0
    for left in range(0, result.shape[2], _STRIP):
        count, start = min(_STRIP, result.shape[2] - left), np.uint64(left)
        for row in range(result.shape[0] * result.shape[1]):
            k, i = divmod(row, result.shape[1])
            for x in range(count):
                totals[x] = sums[x] = 0.0
            for n in range(ndim):
                before, after, padding = outer[n, i], inner[n, k], axes[n].padding
                if i == 0 or before != located[n]:  # Many axes are the same as in the row before.
                    located[n] = before
                    for x in range(count):
                        coordinates[x] = before + along[n, start + np.uint64(x)] + after + padding
                    _locate(coordinates, count, axes[n], mode, places[n], weights[TAPS * n :])
                for x in range(count):
                    totals[x] += places[n, x]
            for x in range(count):
                offsets[x] = np.int64(max(totals[x], 0.0))
            for line in range(len(lines)):
                _gather(taps, count, data, offsets, np.uint64(lines[line, 0]), np.uint64(step), order)
                _add(sums, count, taps, weights, lines[line], order)
            for x in range(count):
                sums[x] = cval if totals[x] < 0 else sums[x]
            _round(sums, count, rounding)
            for x in range(count):
                result[k, i, start + np.uint64(x)] = sums[x]


@kernel
def blend_rows(
    data: Array,
    result: Array,
    outer: Array,
    axes: Array,
    lines: Array,
    step: int,
    mode: int,
    cval: float,
    rounding: Array,
) -> None:
    """As `interpolate` with order 1, for a transform that leaves the last axis as it is.

    Row i of `result` starts at the coordinates outer[:, i]. Its taps are rows too, each with one weight.
    """
    (ndim, rows), width = outer.shape, result.shape[1]
    places, weights, sums = np.empty((ndim, 1)), np.empty((TAPS * ndim + 1, 1)), np.empty(width)
    weights[TAPS * ndim, 0], coordinate = 1.0, np.empty(1)
    for i in range(rows):
        place = 0.0
        for n in range(ndim):
            coordinate[0] = outer[n, i] + axes[n].padding
            _locate(coordinate, 1, axes[n], mode, places[n], weights[TAPS * n :])
            place += places[n, 0]
        for x in range(width):
            sums[x] = cval if place < 0 else 0.0
        for number in range(0 if place < 0 else len(lines)):
            offset, a, b, c = lines[number]
            u, v, near, far = weights[a, 0], weights[b, 0], weights[c, 0], weights[c + 1, 0]
            first, second = data[int(place) + offset :], data[int(place) + offset + step :]
            for x in range(width):
                sums[x] = sums[x] + first[x] * u * v * near + second[x] * u * v * far
        _round(sums, width, rounding)
        for x in range(width):
            result[i, x] = sums[x]


@kernel
def nearest_offsets(coordinates: Array, axes: Array, mode: int) -> Array:
    """The offset of each coordinate's cell on one axis, or minus infinity for `cval`. It changes them."""
    places = np.empty(len(coordinates))
    _locate(coordinates, len(coordinates), axes[0], mode, places, np.empty((0, 0)))
    return places


@kernel
def fold(coordinates: Array, length: int, mode: int) -> None:
    """Bring coordinates back to their axis, if the mode repeats it."""
    if mode >= _MIRROR:
        _fold(coordinates, len(coordinates), float(length), mode)
