"""The kernels of the distance transform.

Each takes a block as (outer, length, inner), and works along its middle axis.
"""

import functools
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from dosna_like._kernels.compiling import helper, instructions, kernel
from dosna_like._kernels.vectors import Memory, Value, Vectors, int64
from dosna_like.base.grid import Array

_LANES = 64
_REACH = 64  # Cells. Up to here, trying every neighbour is quicker than building the envelope.
_SWEPT = 1024  # Columns whose two sweeps stay in cache.


@kernel
def find_ends(flags: Array, start: int, firsts: Array, lasts: Array) -> None:
    """Lower `firsts` and raise `lasts` to the indices of each line's zeros, counted from `start`."""
    for outer in range(flags.shape[0]):
        first, last = firsts[outer], lasts[outer]
        for index in range(flags.shape[1]):
            row, here = flags[outer, index], first.dtype.type(start + index)
            for cell in range(len(row)):
                early, late = first[cell], last[cell]
                first[cell] = here if (row[cell] == 0) & (here < early) else early
                last[cell] = here if row[cell] == 0 else late


@kernel
def sweep(flags: Array, behind: Array, ahead: Array, step: Any, out: Array) -> None:
    """The squared distance to each line's nearest zero.

    `behind` and `ahead` have the distances, in cells, from the cells just beyond the block. They are changed.
    """
    zero, one = out.dtype.type(0), out.dtype.type(1)
    for outer in range(flags.shape[0]):
        for left in range(0, flags.shape[2], _SWEPT):
            gap = behind[outer, left : left + _SWEPT]
            for index in range(flags.shape[1]):
                row, found = flags[outer, index, left:], out[outer, index, left:]
                for cell in range(len(gap)):
                    longer = gap[cell] + one
                    gap[cell] = found[cell] = longer if row[cell] else zero
            gap = ahead[outer, left : left + _SWEPT]
            for index in range(flags.shape[1] - 1, -1, -1):
                found = out[outer, index, left:]
                for cell in range(len(gap)):
                    longer, earlier = gap[cell] + one, found[cell]
                    gap[cell] = nearest = longer if longer < earlier else earlier
                    found[cell] = (nearest * step) * (nearest * step)


@functools.partial(instructions, returns=numba.boolean)
def _try_neighbours(
    builder: Any, strip: Memory, place: Value, count: Value, stride: Value, costs: Memory, out: Memory
) -> Value:
    """For `count` cells of `strip` from `place` on, put the least of `costs[k] + neighbour k` in `out`.

    It ends once no cell can gain, and returns True if some still could at the last cost.
    LLVM would not keep the cells in registers by itself.
    """
    code, last, word = Vectors(builder, _LANES), builder.sub(costs.length, int64(1)), np.dtype(np.int32)
    lanes = code.type(word)(list(range(_LANES)))
    used = builder.icmp_signed("<", lanes, code.spread(builder.trunc(count, lanes.type.element)))
    own = builder.select(used, code.load(strip, place), code.constant(0, strip.dtype))
    best = cgutils.alloca_once_value(builder, own)
    with cgutils.for_range(builder, last, start=int64(1)) as loop:
        cost, away = code.spread(code.item(costs, loop.index)), builder.mul(loop.index, stride)
        with builder.if_then(builder.not_(code.anywhere(code.less(cost, builder.load(best))))):
            loop.do_break()
        nearer = code.minimum(*(code.load(strip, move(place, away)) for move in (builder.sub, builder.add)))
        builder.store(code.minimum(builder.fadd(nearer, cost), builder.load(best)), best)
    code.store(out, place, builder.load(best))
    return code.anywhere(code.less(code.spread(code.item(costs, last)), builder.load(best)))


@helper
def _envelope(line: Array, step: float, beyond: Any, out: Array, apexes: Array, bounds: Array) -> None:
    """Felzenszwalb and Huttenlocher's lower envelope of parabolas, for the cells of `out` above `beyond`."""
    count, bound = 0, 0.0
    for index in range(len(line)):
        if line[index] == np.inf:
            continue
        while count:
            apex = apexes[count - 1]
            rise = (np.float64(line[index]) - line[apex]) / (step * step * (index - apex))
            bound = (rise + (index + apex)) / 2
            if bound > bounds[count - 1]:
                break
            count -= 1
        apexes[count], bounds[count] = index, bound if count else -np.inf
        count += 1
    for index in range(len(line) - 1, -1, -1):
        while count and bounds[count - 1] > index:
            count -= 1
        if count and out[index] > beyond:
            away = (index - apexes[count - 1]) * step
            out[index] = line[apexes[count - 1]] + away * away


@helper
def _move(target: Array, origin: Array, count: int) -> None:
    for cell in range(count):
        target[cell] = origin[cell]


def add_axis(block: Array, step: float) -> None:
    """Turn squared distances within each plane across the axis into those that may also run along it.

    Which of two methods gives a cell depends on its own line alone, so rounding does not depend on blocks.
    """
    length, inner = block.shape[1:]
    places = np.arange((reach := min(_REACH, length - 1)) + 2)
    costs = np.where(places < length, np.square(places * step), np.inf).astype(block.dtype)
    strip, found = np.empty((2, (length + 2 * reach) * min(_LANES, inner) + _LANES), block.dtype)
    envelope = np.empty(length, np.int64), np.empty(length)
    _add_axis(block.reshape(len(block), -1), inner, float(step), costs, strip, found, *envelope)


@kernel
def _add_axis(
    block: Array,
    inner: int,
    step: float,
    costs: Array,
    strip: Array,
    found: Array,
    apexes: Array,
    bounds: Array,
) -> None:
    length, reach, columns = len(apexes), len(costs) - 2, min(_LANES, inner)
    width = 0
    for outer in range(len(block)):
        cells = block[outer]
        for left in range(0, inner, columns):
            if width != min(columns, inner - left):
                width = min(columns, inner - left)
                for place in range(len(strip)):
                    strip[place] = np.inf
            start, stop, far = reach * width, (reach + length) * width, False
            rows, run = (1, length * width) if width == inner else (length, width)
            for row in range(rows):
                _move(strip[start + row * width :], cells[left + row * inner :], run)
            for place in range(start, stop, _LANES):
                far |= _try_neighbours(strip, place, min(_LANES, stop - place), width, costs, found)
            for first in range(start, start + width if far else start):
                _envelope(strip[first:stop:width], step, costs[-1], found[first:stop:width], apexes, bounds)
            for row in range(rows):
                _move(cells[left + row * inner :], found[start + row * width :], run)


@kernel
def nearest_along(nearest: Array, places: Array, axis: int, spacing: Array) -> None:
    """From each cell's nearest zero within the earlier axes, find that which may also lie along `axis`.

    `nearest` is (ndim, outer, length, inner), and has -1 for none. `places` has the indices of each line's
    first cell. Of zeros that are equally near, the first along the axis counts, as in SciPy.
    """
    ndim, outer, length, inner = nearest.shape
    line, costs = np.empty((ndim, length), nearest.dtype), np.empty(length)
    apexes, step = np.empty(length, np.int64), spacing[axis] ** 2
    for number in range(outer * inner):
        (before, after), count = divmod(number, inner), 0
        for index in range(length):
            if nearest[0, before, index, after] < 0:
                continue
            cost = 0.0
            for other in range(ndim):
                line[other, index] = found = nearest[other, before, index, after]
                cost += ((found - places[other, before, 0, after]) * spacing[other]) ** 2 * (other != axis)
            while count > 1:  # Is the last parabola nowhere below both of its neighbours?
                left, right = apexes[count - 1] - apexes[count - 2], index - apexes[count - 1]
                rise = (left + right) * costs[count - 1] - right * costs[count - 2] - left * cost
                if rise <= step * left * right * (left + right):
                    break
                count -= 1
            apexes[count], costs[count] = index, cost
            count += 1
        best = 0
        for index in range(length if count else 0):
            while best + 1 < count and (
                costs[best + 1] + step * (apexes[best + 1] - index) ** 2
                < costs[best] + step * (apexes[best] - index) ** 2
            ):
                best += 1
            for other in range(ndim):
                nearest[other, before, index, after] = line[other, apexes[best]]
