"""Correlations along one axis after another.

Data is addressed by offsets into flat arrays. Blocks and results lie in one, `work`. If that holds integers,
each pass rounds and truncates as SciPy does, and the kernels return whether any value did not fit. The
`weights` then only estimate the sums, and the `exact` ones decide.

Two kernels serve every separable filter, and are built to spare trips through memory. The first runs along
axis 0, a few planes at a time. It reads mapped chunks and C-order arrays in place, converting integers as it
goes; other input is first copied. The second runs the other passes on a slab while that is in cache, and
makes large chunks in their stored order. Sums stay in vector registers, where four results share each load.
Edges come from a table of row offsets, so blocks are never padded. The kernels do not specialise on the
radius, which would cost a compilation for each sigma.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from dosna_like._kernels.compiling import inlined, instructions, kernel
from dosna_like._kernels.truncated import MOST_LANES, TruncatedSums
from dosna_like._kernels.vectors import FEATURES, Value, Vectors, int64
from dosna_like.base.grid import Array

SHORT_ROW = 64
"""Rows of fewer cells are first copied end to end, so that vectors can run across them."""
TOGETHER = 4
"""Results that share the loads of their rows."""

_STRIP = 2048  # Bytes of a row. Neighbouring results share most of their rows, which then stay in cache.
_SHARED = 256 if "+avx512f" in FEATURES else 64  # Bytes. `TOGETHER` of these fill half of the registers.
_NARROW, _AHEAD = 32, 1024  # Bytes.


@kernel
def sum_planes(
    data: Array,
    planes: Array,
    runs: Array,
    weights: Array,
    exact: Array,
    form: Array,
    work: Array,
    target: int,
    plane: int,
) -> bool:
    """Correlate along axis 0, giving planes of `plane` cells from `target` on.

    `planes` has the offset in `data` of each plane that this takes. Each row of `runs` has a run's offset
    from there, its offset in a plane of the result, and its length. `form` is that of `TruncatedSums`.
    """
    results, strip, lost = len(planes) - len(weights) + 1, _STRIP // work.itemsize, False
    for run in range(len(runs)):
        origin, place, length = runs[run, 0], runs[run, 1], runs[run, 2]
        for left in range(0, length, strip):
            to, count = target + place + left, min(strip, length - left)
            lost |= _sum_rows(
                work, data, planes, weights, exact, form, to, plane, results, origin + left, count
            )
    return lost


@kernel
def run_passes(
    work: Array,
    line: Array,
    places: Array,
    lengths: Array,
    passes: Array,
    weights: Array,
    exact: Array,
    edges: Array,
    starts: Array,
) -> bool:
    """Correlate a block along several axes, a slab of axis 0 at a time so that the data stays in cache.

    `line` is room for short rows. `places` has the offsets of the block, the result, two slabs and a row of
    `cval`; the thickness of a slab; and the width and the number of rows of a tile.
    Each row of `passes` has: the axis; the result's length; where the result starts in the block; the taps
    before the centre; all taps; where its part of `weights` and `edges` starts; and its `form`.
    `edges` has the block's index of each cell before and after the result, or -1 for `cval`.
    Only the first pass may be along axis 0.

    `starts` is empty, or asks a last pass along the last axis to lay the result out as tiles. It then has
    where each row of the result starts.
    """
    block, result, slab_a, slab_b, constant, thickness, tile_width, tile_rows = places
    height = passes[0, 1] if passes[0, 0] == 0 else lengths[0]
    shape, longest = np.empty(len(lengths), np.int64), thickness
    for axis in range(1, len(lengths)):
        longest = max(longest, lengths[axis])
    rows, lost = np.empty(longest + len(weights), np.int64), False
    for top in range(0, height, thickness):
        plane = 1
        for axis in range(1, len(lengths)):
            shape[axis] = lengths[axis]
            plane *= lengths[axis]
        shape[0] = min(thickness, height - top)
        origin = block if passes[0, 0] == 0 else block + top * plane
        for number in range(len(passes)):
            axis, length, core, before, taps, at_weights, at_edges = passes[number, :7]
            start, count = (top, shape[0]) if axis == 0 else (0, length)
            stored, shape[axis] = shape[axis], count
            outer = inner = 1
            for other in range(len(shape)):
                outer *= shape[other] if other < axis else 1
                inner *= shape[other] if other > axis else 1
            target = result if number == len(passes) - 1 else slab_b if number % 2 else slab_a
            own = slice(at_weights, at_weights + taps)
            factors, doubles, form = weights[own], exact[own], passes[number, 7:]
            low = max(0, before - start)  # The steps from low to high need no table.
            high = max(low, min(count + taps - 1, before + length - start))
            for _ in range(outer):
                if inner < SHORT_ROW:
                    first = origin + (core + start + low - before) * inner
                    for cell in range((high - low) * inner):
                        line[np.uint64(low * inner + cell)] = work[np.uint64(first + cell)]
                step = 0
                while step < count + taps - 1:
                    if low <= step < high and inner < SHORT_ROW:
                        step = high
                        continue
                    index = core + start + step - before
                    if not low <= step < high:
                        index = edges[at_edges + start + step - (0 if step < low else length)]
                    row = constant if index < 0 else origin + index * inner
                    if inner >= SHORT_ROW:
                        rows[step] = row
                    else:
                        for cell in range(inner):
                            line[np.uint64(step * inner + cell)] = work[np.uint64(row + cell)]
                    step += 1
                runs, run = (count, inner) if inner >= SHORT_ROW else (1, count * inner)
                if inner < SHORT_ROW:
                    for tap in range(taps):
                        rows[tap] = tap * inner
                strip, start_at, spread = run if runs == 1 else _STRIP // work.itemsize, target, 1
                if len(starts) and number == len(passes) - 1:
                    strip, spread = tile_width, tile_rows
                    start_at = places[1] + starts[(target - places[1]) // count]
                for left in range(0, run, strip):
                    to, width = start_at + left * spread, min(strip, run - left)
                    if inner < SHORT_ROW:
                        lost |= _sum_single(work, line, rows, factors, doubles, form, to, 0, 0, left, width)
                    else:
                        lost |= _sum_rows(
                            work, work, rows, factors, doubles, form, to, run, runs, left, width
                        )
                origin += stored * inner
                target += count * inner
            if number == len(passes) - 1:
                result = target
            origin = target - outer * count * inner
    return lost


@inlined
def _sum_rows(
    work: Array,
    data: Array,
    rows: Array,
    weights: Array,
    exact: Array,
    form: Array,
    target: int,
    spacing: int,
    results: int,
    shift: int,
    count: int,
) -> bool:
    """Set `work[target + n * spacing + i]` to the sum of `weights[k] * data[rows[n + k] + shift + i]`,
    for each n below `results` and i below `count`."""
    done, lost = 0, False
    while done + TOGETHER <= results and len(weights) >= TOGETHER - 1:
        to = target + done * spacing
        lost |= _sum_together(work, data, rows, weights, exact, form, to, spacing, done, shift, count)
        done += TOGETHER
    while done < results:
        to = target + done * spacing
        lost |= _sum_single(work, data, rows, weights, exact, form, to, spacing, done, shift, count)
        done += 1
    return lost


def _sum_along(results: int, nbytes: int, builder: Any, *arguments: Any) -> Value:
    """Several results, from number `first` on, in vectors of `nbytes`. See `_sum_rows` for the arguments.

    The terms are added in the order of k. LLVM will not keep sums in registers across a loop of unknown
    length by itself, and unrolling that loop would take a compilation for each kernel length.
    """
    work, data, rows, weights, exact, form, target, spacing, first, shift, count = arguments
    dtype = weights.dtype

    def sums(code: Vectors, cell: Value) -> list[Value]:
        totals = [cgutils.alloca_once_value(builder, code.constant(-0.0, dtype)) for _ in range(results)]

        def add(step: Value, which: range) -> None:
            place = builder.add(code.item(rows, builder.add(first, step)), builder.add(shift, cell))
            values = code.converted(code.load(data, place), data.dtype, dtype)
            if not data.writeable:  # It is the source's own memory, and not yet in cache.
                code.prefetch(data, place, _AHEAD)
            for result in which:
                factors = code.spread(code.item(weights, builder.sub(step, int64(result))))
                total = code.multiply_add(values, factors, builder.load(totals[result]))
                builder.store(total, totals[result])

        for result in range(results - 1):  # The first rows, and the last, belong to only some results.
            add(int64(result), range(result + 1))
        with cgutils.for_range(builder, weights.length, start=int64(results - 1)) as loop:
            add(loop.index, range(results))
        for result in range(results - 1):
            add(builder.add(weights.length, int64(result)), range(result + 1, results))
        return list(map(builder.load, totals))

    def store(code: Vectors, cell: Value) -> None:
        place = builder.add(target, cell)
        for total in sums(code, cell):
            code.store(work, place, code.converted(total, dtype, work.dtype))
            place = builder.add(place, spacing)

    if work.dtype.kind == "f":
        _in_vectors(builder, store, count, nbytes // dtype.itemsize, _NARROW // dtype.itemsize)
        return cgutils.false_bit
    truncated = TruncatedSums(builder, data, rows, exact, form, work, results, spacing)

    def truncate(code: Vectors, cell: Value) -> None:
        truncated.write(
            code, first, builder.add(shift, cell), builder.add(target, cell), lambda: sums(code, cell)
        )

    _in_vectors(builder, truncate, count, MOST_LANES // results, _NARROW // dtype.itemsize)
    return truncated.lost()


def _in_vectors(builder: Any, write: Callable[[Vectors, Value], None], count: Value, *lanes: int) -> None:
    """Cover so many cells: with wide vectors, and what those leave with narrow ones."""
    wide, narrow = (Vectors(builder, each) for each in lanes)
    rest, last = builder.and_(count, int64(-wide.lanes)), builder.sub(count, int64(narrow.lanes))
    with cgutils.for_range_slice(builder, int64(0), rest, int64(wide.lanes)) as (cell, _):
        write(wide, cell)
    with builder.if_else(cgutils.is_neg_int(builder, last)) as (short_row, long_row):
        with short_row, cgutils.for_range(builder, count) as loop:
            write(Vectors(builder, 1), loop.index)
        with long_row, cgutils.for_range_slice(builder, rest, count, int64(narrow.lanes)) as (cell, _):
            # The last vector overlaps its neighbour.
            write(narrow, builder.select(builder.icmp_signed("<", cell, last), cell, last))


_sum_single = instructions(functools.partial(_sum_along, 1, 256), numba.boolean)
_sum_together = instructions(functools.partial(_sum_along, TOGETHER, _SHARED), numba.boolean)
