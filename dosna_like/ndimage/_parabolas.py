"""The kernels of the distance transform. Importing it loads Numba.

Each takes a block as (outer, length, inner), and works along its middle axis.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dosna_like._base.grid import Array
from dosna_like.ndimage._on_demand import helper, kernel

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


@intrinsic  # type: ignore[untyped-decorator]
def _try_neighbours(
    context: Any, strip: Any, place: Any, count: Any, stride: Any, costs: Any, out: Any
) -> Any:
    """For `count` cells of `strip` from `place` on, put the least of `costs[k] + neighbour k` in `out`.

    It ends once no cell can gain, and returns False if it has come to the last cost before that.
    LLVM would not keep the cells in registers by itself, so this is written as its own instructions.
    """

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        cells, table, result = (context.make_array(strip)(context, builder, given[n]) for n in (0, 4, 5))
        start, number = given[1], ir.IntType(64)
        vector = ir.VectorType(context.get_value_type(strip.dtype), _LANES)

        def pointer(array: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        def spread(value: Any) -> Any:
            lone = builder.insert_element(ir.VectorType(value.type, _LANES)(None), value, number(0))
            return builder.shuffle_vector(lone, lone, ir.VectorType(ir.IntType(32), _LANES)(None))

        def least(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", a, b), a, b)

        lanes = ir.VectorType(ir.IntType(32), _LANES)(list(range(_LANES)))
        used = builder.icmp_signed("<", lanes, spread(builder.trunc(given[2], ir.IntType(32))))
        own = builder.select(used, builder.load(pointer(cells, start), align=1), vector(None))
        entry, (test, body, end) = builder.block, [builder.append_basic_block() for _ in range(3)]
        builder.branch(test)

        builder.position_at_end(test)
        k, best = builder.phi(number), builder.phi(vector)
        cost = spread(builder.load(builder.gep(table.data, [k])))
        gains = builder.bitcast(builder.fcmp_ordered(">", best, cost), ir.IntType(_LANES))
        settled = builder.icmp_unsigned("==", gains, gains.type(0))
        following = builder.add(k, number(1))
        builder.cbranch(builder.or_(settled, builder.icmp_signed("==", following, table.nitems)), end, body)

        builder.position_at_end(body)
        away = builder.mul(k, given[3])
        sides = (
            builder.load(pointer(cells, move(start, away)), align=1) for move in (builder.sub, builder.add)
        )
        better = least(builder.fadd(least(*sides), cost), best)
        builder.branch(test)
        for phi, first, then in ((k, number(1), following), (best, own, better)):
            phi.add_incoming(first, entry)
            phi.add_incoming(then, body)

        builder.position_at_end(end)
        builder.store(best, pointer(result, start), align=1)
        return settled

    return numba.boolean(strip, numba.int64, numba.int64, numba.int64, costs, out), generate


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


@kernel
def add_axis(block: Array, step: float) -> None:
    """Turn squared distances within each plane across the axis into those that may also run along it.

    Which of two methods gives a cell depends on its own line alone, so rounding does not depend on blocks.
    """
    length, inner = block.shape[1:]
    reach, columns = min(_REACH, length - 1), min(_LANES, inner)
    costs = np.empty(reach + 2, block.dtype)
    for k in range(reach + 2):
        costs[k] = (k * step) * (k * step) if k < length else np.inf
    strip = np.empty((length + 2 * reach) * columns + _LANES, block.dtype)
    found, apexes, bounds = np.empty_like(strip), np.empty(length, np.int64), np.empty(length, np.float64)
    width = 0
    for outer in range(len(block)):
        cells = block[outer].reshape(-1)
        for left in range(0, inner, columns):
            if width != min(columns, inner - left):
                width = min(columns, inner - left)
                for place in range(len(strip)):
                    strip[place] = np.inf
            start, stop, settled = reach * width, (reach + length) * width, True
            rows, run = (1, length * width) if width == inner else (length, width)
            for row in range(rows):
                _move(strip[start + row * width :], cells[left + row * inner :], run)
            for place in range(start, stop, _LANES):
                settled &= _try_neighbours(strip, place, min(_LANES, stop - place), width, costs, found)
            for first in range(start, start if settled else start + width):
                _envelope(strip[first:stop:width], step, costs[-1], found[first:stop:width], apexes, bounds)
            for row in range(rows):
                _move(cells[left + row * inner :], found[start + row * width :], run)
