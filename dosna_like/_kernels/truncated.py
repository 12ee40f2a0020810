"""Weighted sums of integers, truncated to the very integers that SciPy gets.

The last bit of a sum can decide between two integers. So the terms are added in SciPy's order and in double
precision: cells whose weights are equal or opposite are joined first, and no product is fused with a sum.

To smooth unsigned data, sums are first estimated in single precision, and only those that lie close to an
integer are redone. SciPy itself gets the blocks that overflow, and all of them on a processor for which it
was built with fused products.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from dosna_like._kernels.vectors import Memory, Value, Vectors, int64

MOST_LANES = 64
"""Of all the vectors that are made together, since each lane has a bit in one word."""
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_EXACT_LANES = 8


class TruncatedSums:
    """Writes the code for sums of `weights[k] * data[rows[n + k] + i]`, for so many `results` of n at a time.

    They go to `work`, `spacing` apart. `data` has integers, or floats that are integers from 0 to 65,535.
    `form` has the symmetry of the weights, as 1, -1 or 0; what a sum is divided by; and whether to estimate.
    That takes weights of which none is negative, and no divisor.
    """

    def __init__(
        self,
        builder: Any,
        data: Memory,
        rows: Memory,
        weights: Memory,
        form: Memory,
        work: Memory,
        results: int,
        spacing: Value,
    ) -> None:
        self._builder, self._data, self._rows, self._weights, self._work = builder, data, rows, weights, work
        self._results, self._spacing = results, spacing
        self._symmetry, self._divisor, self._estimates = (
            Vectors(builder, 1).item(form, int64(n)) for n in range(3)
        )
        self._last = last = builder.sub(weights.length, int64(1))
        self._lone = builder.select(
            cgutils.is_null(builder, self._symmetry), last, builder.ashr(last, int64(1))
        )
        """The weight that comes first, and so the number of steps after it."""
        self._pair = (
            np.dtype(np.int32) if data.dtype.itemsize < 4 else _SINGLE if data.dtype.kind == "f" else _DOUBLE
        )
        self._lost = cgutils.alloca_once_value(builder, cgutils.false_bit)

    def lost(self) -> Value:
        """Whether any sum did not fit."""
        return self._builder.load(self._lost)

    def write(
        self, code: Vectors, row: Value, cell: Value, place: Value, estimates: Callable[[], list[Value]]
    ) -> None:
        """A vector of each result, from n = `row` and i = `cell` on. `estimates` sums in single precision."""
        builder, narrow = self._builder, Vectors(self._builder, min(code.lanes, _EXACT_LANES))
        doubts, lanes = cgutils.alloca_once_value(builder, int64(-1)), int64(code.lanes)

        def place_of(result: Value) -> Value:
            return builder.add(place, builder.mul(result, self._spacing))

        if self._data.dtype.char in "BHf":
            with builder.if_then(cgutils.is_not_null(builder, self._estimates)):
                bits = int64(0)
                for result, sums in enumerate(estimates()):
                    own = self._estimated(code, sums, place_of(int64(result)))
                    bits = builder.or_(bits, builder.shl(own, int64(result * code.lanes)))
                builder.store(bits, doubts)
        with contextlib.ExitStack() as nested:
            nested.enter_context(builder.if_then(cgutils.is_not_null(builder, bits := builder.load(doubts))))
            stop, step = int64(self._results * code.lanes), int64(narrow.lanes)
            bit, _ = nested.enter_context(cgutils.for_range_slice(builder, int64(0), stop, step))
            own = builder.and_(builder.lshr(bits, bit), int64((1 << narrow.lanes) - 1))
            nested.enter_context(builder.if_then(cgutils.is_not_null(builder, own)))
            result, lane = builder.udiv(bit, lanes), builder.urem(bit, lanes)
            self._exact(
                narrow, builder.add(row, result), builder.add(cell, lane), builder.add(place_of(result), lane)
            )

    def _exact(self, code: Vectors, row: Value, cell: Value, place: Value) -> None:
        builder = self._builder
        total = cgutils.alloca_once_value(builder, self._term(code, row, cell, self._lone, 0))
        for sign in (1, -1, 0):
            applies = builder.icmp_signed("==", self._symmetry, int64(sign))
            with builder.if_then(applies), cgutils.for_range(builder, self._lone) as loop:
                product = self._term(code, row, cell, loop.index, sign)
                builder.store(builder.fadd(builder.load(total), product), total)
        with builder.if_then(builder.icmp_signed("!=", self._divisor, int64(1))):
            divisors = code.spread(builder.sitofp(self._divisor, ir.DoubleType()))
            builder.store(builder.fdiv(builder.load(total), divisors), total)
        sums, dtype = builder.load(total), self._work.dtype
        builder.store(builder.or_(self.lost(), code.any_beyond(sums, dtype)), self._lost)
        code.store(self._work, place, code.converted(sums, _DOUBLE, dtype))

    def _estimated(self, code: Vectors, sums: Value, place: Value) -> Value:
        """Stores sums of single precision, and gives a bit for each lane that may be wrong.

        No term is negative, so each step changes the sum by at most 2**-24 of it. So do the rounding of the
        weights, that of the products, and that of each bound below. Most sums are further from an integer.
        """
        builder, dtype = self._builder, self._work.dtype
        steps = builder.sitofp(builder.add(self._weights.length, int64(5)), ir.FloatType())
        error = builder.fmul(sums, code.spread(builder.fmul(steps, ir.FloatType()(2.0**-24))))
        whole, highest = code.call("floor", builder.fadd(sums, error)), min(np.iinfo(dtype).max, 1 << 20)
        code.store(self._work, place, code.converted(whole, _SINGLE, dtype))
        least = code.minimum(builder.fsub(sums, error), code.constant(highest, _SINGLE))
        doubts = builder.fcmp_unordered(">", whole, least)
        return builder.zext(builder.bitcast(doubts, ir.IntType(code.lanes)), int64)

    def _term(self, code: Vectors, row: Value, cell: Value, step: Value, sign: int) -> Value:
        """The cells of a step, joined with their mirror image if there is a `sign`, times their weight."""
        builder, pair = self._builder, self._pair

        def tap(step: Value) -> Value:
            place = builder.add(code.item(self._rows, builder.add(row, step)), cell)
            return code.converted(code.load(self._data, place), self._data.dtype, pair)

        values, weight = tap(step), code.item(self._weights, step)
        if sign:
            joins = (builder.add, builder.sub) if pair.kind == "i" else (builder.fadd, builder.fsub)
            values = joins[sign < 0](values, tap(builder.sub(self._last, step)))
        return builder.fmul(code.converted(values, pair, _DOUBLE), code.spread(weight))
