"""The compiled part of the separable filters. Importing it loads Numba.

All data lies in one flat array, `work`, and is addressed by offsets into it.
"""

import functools
import threading
import types
import zlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from dosna_like._grid import Array

SHORT_ROW = 64
"""Rows of fewer cells are first copied end to end, so that vectors can run across them."""

_WIDE, _NARROW = 256, 32  # Bytes of sums held in registers at once.
_STRIP = 2048  # Bytes of a row. Neighbouring results share most of their rows, which then stay in cache.
_compiling = threading.Lock()


def _summing(nbytes: int) -> Any:
    """An operation that sets a vector at `target` to the sum of `weights[k] * work[rows[first + k] + shift]`.

    LLVM will not keep sums in registers across a loop of unknown length by itself, and unrolling that
    loop would take a compilation for each kernel length.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        work, rows, weights = (
            context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2, 5)
        )
        target, first, shift = arguments[1], arguments[3], arguments[4]
        cell, weight = signature.args[0].dtype, signature.args[5].dtype
        lanes = max(1, 8 * nbytes // weight.bitwidth)
        stored, summed = (ir.VectorType(context.get_value_type(kind), lanes) for kind in (cell, weight))
        lane_0 = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

        def vector_at(offset: Any) -> Any:
            return builder.bitcast(builder.gep(work.data, [offset]), stored.as_pointer())

        total = cgutils.alloca_once_value(builder, ir.Constant(summed, [-0.0] * lanes))
        with cgutils.for_range(builder, weights.nitems) as loop:
            row = builder.load(builder.gep(rows.data, [builder.add(first, loop.index)]))
            values = builder.load(vector_at(builder.add(row, shift)), align=1)
            factor = builder.load(builder.gep(weights.data, [loop.index]))
            factors = builder.insert_element(ir.Constant(summed, None), factor, ir.IntType(32)(0))
            factors = builder.shuffle_vector(factors, factors, lane_0)
            values = values if cell == weight else builder.fpext(values, summed)
            # "contract" allows a fused multiply-add and nothing else, so NaN and inf keep their meaning.
            product = builder.fmul(values, factors, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        result = builder.load(total)
        builder.store(
            result if cell == weight else builder.fptrunc(result, stored), vector_at(target), align=1
        )

    def typed(context: Any, work: Any, target: Any, rows: Any, first: Any, shift: Any, weights: Any) -> Any:
        return numba.void(work, numba.int64, rows, numba.int64, numba.int64, weights), generate

    return intrinsic(typed)


_sum_wide, _sum_narrow, _sum_one = _summing(_WIDE), _summing(_NARROW), _summing(0)


def _inlined(function: Callable[..., None]) -> Callable[..., None]:
    compiled: Callable[..., None] = numba.njit(inline="always")(function)
    return compiled


@_inlined
def _sum_rows(
    work: Array, target: int, count: int, rows: Array, first: int, shift: int, weights: Array
) -> None:
    wide, narrow = _WIDE // weights.itemsize, _NARROW // weights.itemsize
    done = 0
    while done + wide <= count:
        _sum_wide(work, target + done, rows, first, shift + done, weights)
        done += wide
    while done < count:
        if count < narrow:
            _sum_one(work, target + done, rows, first, shift + done, weights)
            done += 1
        else:
            done = min(done, count - narrow)  # The last vector overlaps its neighbour.
            _sum_narrow(work, target + done, rows, first, shift + done, weights)
            done += narrow


@_inlined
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
    tiled: Array,
) -> None:
    """Correlate a block along several axes, a slab of axis 0 at a time so that the data stays in cache.

    `places` has the offsets of the block, the result, two slabs, a line and a row of `cval`, and then the
    thickness of a slab. Each row of `passes` has: the axis; the result's length; where the result starts
    in the block; the taps before the centre; all taps; and where its part of `weights` and `edges` starts.
    `edges` has the block's index of each cell before and after the result, or -1 for `cval`.
    Only the first pass may be along axis 0.

    `tiled` is empty, or asks a last pass along the last axis to lay the result out as tiles. It then has a
    tile's width, its size over its width, and where each row of the result starts.
    """
    block, result, slab_a, slab_b, line, constant, thickness = places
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
                if len(tiled) and number == len(passes) - 1:
                    strip, spread = tiled[0], tiled[1]
                    start_at = places[1] + tiled[2 + (target - places[1]) // count]
                for left in range(0, run, strip):
                    for step in range(runs):
                        to = start_at + step * run + left * spread
                        _sum_rows(work, to, min(strip, run - left), rows, step, left, factors)
                origin += stored * inner
                target += count * inner
            if number == len(passes) - 1:
                result = target
            origin = target - outer * count * inner


def compiled(cell: np.dtype[Any], weight: np.dtype[Any]) -> Callable[..., None]:
    """`_run_passes` for data of one type, summed in another."""
    with _compiling:
        return _compile(cell.name, weight.name)


@functools.cache
def _compile(cell: str, weight: str) -> Callable[..., None]:
    integers = numba.int64[::1]
    data, factors = getattr(numba, cell)[::1], getattr(numba, weight)[::1]
    signature = numba.void(data, integers, integers, numba.int64[:, ::1], factors, *[integers] * 3)
    # Numba numbers the cached variants of a function without a lock, so jobs that start together could
    # load each other's. Under a name of its own, each variant has its own files.
    variant = types.FunctionType(_run_passes.__code__, globals())
    processor = f"{binding.get_host_cpu_name()}{binding.get_host_cpu_features().flatten()}{numba.__version__}"
    variant.__qualname__ = f"passes_{cell}_{weight}_{zlib.crc32(processor.encode()):08x}"
    kernel: Callable[..., None]
    try:
        kernel = numba.njit(signature, nogil=True, error_model="numpy", cache=True)(variant)
    except Exception:  # No folder can be written, or a cached file is damaged.
        kernel = numba.njit(signature, nogil=True, error_model="numpy")(variant)
    return kernel
