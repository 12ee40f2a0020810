"""Means, and sums of squared deviations from them, along an axis that is not the last."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._kernels.vectors import Memory, Value, Vectors, int64, standalone
from dosna_like.base.grid import Array, with_axis

_LANES, _DOUBLE = 32, np.dtype(np.float64)


def suited_axis(block: Array, axes: Sequence[int]) -> int | None:
    """The longest of those that have enough cells after them to fill a vector."""
    if block.dtype.char not in "bBhHiIlLqQfd" or not block.dtype.isnative:
        return None
    suited = [a for a in axes if block.shape[a] > 1 and math.prod(block.shape[a + 1 :]) >= _LANES]
    return max(suited, key=block.shape.__getitem__, default=None)


def along(block: Array, axis: int) -> tuple[Array, Array]:
    """Both have length 1 in the axis."""
    length, width = block.shape[axis], math.prod(block.shape[axis + 1 :])
    means, squares = (np.empty(with_axis(block.shape, axis, 1)) for _ in range(2))
    _compiled(block.dtype)([block.ravel(), means.ravel(), squares.ravel()], length, width)
    return means, squares


@functools.cache
def _compiled(dtype: np.dtype[Any]) -> Any:
    return standalone(_write, [dtype, _DOUBLE, _DOUBLE], 2)


def _write(builder: Any, arrays: list[Memory], length: Value, width: Value) -> Value:
    """Two passes down each vector of columns. The second finds them in cache."""
    (cells, means, squares), code = arrays, Vectors(builder, _LANES)
    zeros, last = code.constant(0, _DOUBLE), builder.sub(width, int64(_LANES))

    def vector(start: Value, column: Value, unused: Value) -> Value:
        column = builder.select(builder.icmp_signed("<", column, last), column, last)  # The last overlaps.
        top = builder.add(builder.mul(start, length), column)

        def values(row: Value) -> Value:
            return code.converted(
                code.load(cells, builder.add(top, builder.mul(row, width))), cells.dtype, _DOUBLE
            )

        def add_values(row: Value, total: Value) -> Value:
            code.prefetch(cells, builder.add(top, builder.mul(row, width)), 256)
            return builder.fadd(total, values(row))

        def add_squares(row: Value, total: Value) -> Value:
            deviations = builder.fsub(values(row), mean)
            return builder.fadd(total, builder.fmul(deviations, deviations))

        total = code.repeat(length, zeros, add_values)
        mean = builder.fdiv(total, code.spread(builder.sitofp(length, zeros.type.element)))
        code.store(means, builder.add(start, column), mean)
        code.store(squares, builder.add(start, column), code.repeat(length, zeros, add_squares))
        return unused

    def columns(start: Value, unused: Value) -> Value:
        return code.repeat(width, unused, functools.partial(vector, start), step=int64(_LANES))

    return code.repeat(means.length, int64(0), columns, step=width)
