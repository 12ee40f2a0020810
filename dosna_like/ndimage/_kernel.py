"""The compiled part of the separable filters. Importing it loads Numba.

Data is addressed by offsets into flat arrays. All but the source's own lies in one, `work`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from dosna_like._base.grid import Array
from dosna_like.ndimage._on_demand import for_types
from dosna_like.ndimage._vectors import inlined, sum_rows

SHORT_ROW = 64
"""Rows of fewer cells are first copied end to end, so that vectors can run across them."""

_STRIP = 2048  # Bytes of a row. Neighbouring results share most of their rows, which then stay in cache.
_INTEGERS, _TABLE = numba.int64[::1], numba.int64[:, ::1]


def _sum_planes(
    data: Array, planes: Array, runs: Array, weights: Array, work: Array, target: int, plane: int
) -> None:
    """Correlate along axis 0, giving planes of `plane` cells from `target` on.

    `planes` has the offset in `data` of each plane that this takes. Each row of `runs` has a run's offset
    from there, its offset in a plane of the result, and its length.
    """
    results, strip = len(planes) - len(weights) + 1, _STRIP // work.itemsize
    for run in range(len(runs)):
        origin, place, length = runs[run, 0], runs[run, 1], runs[run, 2]
        for left in range(0, length, strip):
            count = min(strip, length - left)
            sum_rows(work, data, planes, weights, target + place + left, plane, results, origin + left, count)


@inlined
def _copy(work: Array, target: int, origin: int, count: int) -> None:
    into, out_of = work[target : target + count], work[origin : origin + count]
    for cell in range(count):
        into[cell] = out_of[cell]


def _run_passes(
    work: Array,
    places: Array,
    lengths: Array,
    passes: Array,
    weights: Array,
    edges: Array,
    rows: Array,
    starts: Array,
) -> None:
    """Correlate a block along several axes, a slab of axis 0 at a time so that the data stays in cache.

    `places` has the offsets of the block, the result, two slabs, a line and a row of `cval`; the
    thickness of a slab; and the width and the number of rows of a tile.
    Each row of `passes` has: the axis; the result's length; where the result starts in the block; the taps
    before the centre; all taps; and where its part of `weights` and `edges` starts.
    `edges` has the block's index of each cell before and after the result, or -1 for `cval`.
    Only the first pass may be along axis 0.

    `starts` is empty, or asks a last pass along the last axis to lay the result out as tiles. It then has
    where each row of the result starts.
    """
    block, result, slab_a, slab_b, line, constant, thickness, tile_width, tile_rows = places
    height = passes[0, 1] if passes[0, 0] == 0 else lengths[0]
    shape = np.empty(len(lengths), np.int64)
    for top in range(0, height, thickness):
        plane = 1
        for axis in range(1, len(lengths)):
            shape[axis] = lengths[axis]
            plane *= lengths[axis]
        shape[0] = min(thickness, height - top)
        origin = block if passes[0, 0] == 0 else block + top * plane
        for number in range(len(passes)):
            axis, length, core, before, taps, at_weights, at_edges = passes[number]
            start, count = (top, shape[0]) if axis == 0 else (0, length)
            stored, shape[axis] = shape[axis], count
            outer = inner = 1
            for other in range(len(shape)):
                outer *= shape[other] if other < axis else 1
                inner *= shape[other] if other > axis else 1
            target = result if number == len(passes) - 1 else slab_b if number % 2 else slab_a
            factors = weights[at_weights : at_weights + taps]
            low = max(0, before - start)  # The steps from low to high need no table.
            high = max(low, min(count + taps - 1, before + length - start))
            for _ in range(outer):
                if inner < SHORT_ROW:
                    _copy(
                        work,
                        line + low * inner,
                        origin + (core + start + low - before) * inner,
                        (high - low) * inner,
                    )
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
                            work[np.uint64(line + step * inner + cell)] = work[np.uint64(row + cell)]
                    step += 1
                runs, run = (count, inner) if inner >= SHORT_ROW else (1, count * inner)
                if inner < SHORT_ROW:
                    for tap in range(taps):
                        rows[tap] = line + tap * inner
                strip, start_at, spread = run if runs == 1 else _STRIP // work.itemsize, target, 1
                if len(starts) and number == len(passes) - 1:
                    strip, spread = tile_width, tile_rows
                    start_at = places[1] + starts[(target - places[1]) // count]
                for left in range(0, run, strip):
                    to = start_at + left * spread
                    sum_rows(work, work, rows, factors, to, run, runs, left, min(strip, run - left))
                origin += stored * inner
                target += count * inner
            if number == len(passes) - 1:
                result = target
            origin = target - outer * count * inner


@functools.cache
def passes(cell: np.dtype[Any], weight: np.dtype[Any]) -> Callable[..., None]:
    """`_run_passes` for data of one type, summed in another."""
    return for_types(
        _run_passes, (_flat(cell), _INTEGERS, _INTEGERS, _TABLE, _flat(weight), *[_INTEGERS] * 3)
    )


@functools.cache
def planes(given: np.dtype[Any], cell: np.dtype[Any], weight: np.dtype[Any]) -> Callable[..., None]:
    """`_sum_planes` from one type to another, summed in a third."""
    data = numba.types.Array(numba.from_dtype(given), 1, "C", readonly=True, aligned=False)
    return for_types(_sum_planes, (data, _INTEGERS, _TABLE, _flat(weight), _flat(cell), *[numba.int64] * 2))


def _flat(dtype: np.dtype[Any]) -> Any:
    return numba.from_dtype(dtype)[::1]
