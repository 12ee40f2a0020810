"""Weighted sums of rows in vector registers, for Numba functions to call. Importing it loads Numba.

LLVM will not keep sums in registers across a loop of unknown length by itself, and unrolling that loop
would take a compilation for each kernel length. So the loop is written here as LLVM's own instructions.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from dosna_like._base.grid import Array

FEATURES: str = binding.get_host_cpu_features().flatten()
TOGETHER = 4  # Results that share the loads of their rows.
_NARROW, _AHEAD = 32, 1024  # Bytes.


def inlined(function: Callable[..., None]) -> Callable[..., None]:
    compiled: Callable[..., None] = numba.njit(inline="always")(function)
    return compiled


def _summing(results: int, nbytes: int) -> Any:
    """An operation that sums one vector for each of several results. See `sum_rows` for its arguments."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        work, data, rows, weights = (
            context.make_array(signature.args[n])(context, builder, arguments[n]).data for n in range(4)
        )
        target, spacing, first, shift, taps = arguments[4:]
        cell, given, _, weight = (array.dtype for array in signature.args[:4])
        lanes, number = max(1, 8 * nbytes // weight.bitwidth), ir.IntType(64)

        def vector(kind: Any) -> Any:
            return ir.VectorType(context.get_value_type(kind), lanes)

        def pointer(array: Any, offset: Any, kind: Any) -> Any:
            return builder.bitcast(builder.gep(array, [offset]), vector(kind).as_pointer())

        def add(step: Any, which: range) -> None:
            row = builder.load(builder.gep(rows, [builder.add(first, step)]))
            values = builder.load(pointer(data, builder.add(row, shift), given), align=1)
            if not signature.args[1].mutable:  # It is the source's own memory, and not yet in cache.
                _prefetch(builder, builder.gep(data, [builder.add(row, shift)]), lanes * given.bitwidth // 8)
            values = _converted(builder, values, given, weight, vector(weight))
            for result in which:
                factor = builder.load(builder.gep(weights, [builder.sub(step, number(result))]))
                total = _multiply_add(
                    builder, values, _repeated(builder, factor, lanes), builder.load(totals[result])
                )
                builder.store(total, totals[result])

        zero = ir.Constant(vector(weight), [-0.0] * lanes)
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(results)]
        for result in range(results - 1):  # The first rows, and the last, belong to only some results.
            add(number(result), range(result + 1))
        with cgutils.for_range(builder, taps, start=number(results - 1)) as loop:
            add(loop.index, range(results))
        for result in range(results - 1):
            add(builder.add(taps, number(result)), range(result + 1, results))
        for total in totals:
            values = _converted(builder, builder.load(total), weight, cell, vector(cell))
            builder.store(values, pointer(work, target, cell), align=1)
            target = builder.add(target, spacing)

    def typed(
        context: Any, work: Any, data: Any, rows: Any, weights: Any, a: Any, b: Any, c: Any, d: Any, e: Any
    ) -> Any:
        return numba.void(work, data, rows, weights, *[numba.int64] * 5), generate

    return intrinsic(typed)


def _multiply_add(builder: Any, values: Any, factors: Any, total: Any) -> Any:
    """Left to itself, LLVM fuses either product of the first two, and the bits would depend on the block."""
    vector = values.type
    name = f"llvm.fmuladd.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), name)
    return builder.call(function, [values, factors, total])


def _prefetch(builder: Any, place: Any, nbytes: int) -> None:
    """Ask for what a later vector of this row needs. The processor cannot follow so many rows by itself."""
    byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for line in range(_AHEAD, _AHEAD + nbytes, 64):
        builder.call(
            prefetch, [builder.gep(builder.bitcast(place, byte), [word(line)]), word(0), word(2), word(1)]
        )


def _converted(builder: Any, values: Any, old: Any, new: Any, vector: Any) -> Any:
    if old == new:
        return values
    if isinstance(old, numba.types.Integer):
        return (builder.sitofp if old.signed else builder.uitofp)(values, vector)
    return (builder.fpext if old.bitwidth < new.bitwidth else builder.fptrunc)(values, vector)


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    lane = ir.IntType(32)
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, lane(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(lane, lanes), None))


def _along_rows(results: int, nbytes: int) -> Callable[..., None]:
    sum_wide, sum_narrow, sum_one = (_summing(results, width) for width in (nbytes, _NARROW, 0))

    @inlined
    def sum_along(
        work: Array,
        data: Array,
        rows: Array,
        weights: Array,
        target: int,
        spacing: int,
        first: int,
        shift: int,
        count: int,
    ) -> None:
        wide = nbytes // 4 if weights.itemsize == 4 else nbytes // 8  # Constants, not a division per call.
        narrow = _NARROW // 4 if weights.itemsize == 4 else _NARROW // 8
        done, taps = 0, len(weights)
        while done + wide <= count:
            sum_wide(work, data, rows, weights, target + done, spacing, first, shift + done, taps)
            done += wide
        while done < count:
            if count < narrow:
                sum_one(work, data, rows, weights, target + done, spacing, first, shift + done, taps)
                done += 1
            else:
                done = min(done, count - narrow)  # The last vector overlaps its neighbour.
                sum_narrow(work, data, rows, weights, target + done, spacing, first, shift + done, taps)
                done += narrow

    return sum_along


_sum_single = _along_rows(1, 256)
_sum_together = _along_rows(TOGETHER, 256 if "+avx512f" in FEATURES else 64)  # Half of the registers.


@inlined
def sum_rows(
    work: Array,
    data: Array,
    rows: Array,
    weights: Array,
    target: int,
    spacing: int,
    results: int,
    shift: int,
    count: int,
) -> None:
    """Set `work[target + n * spacing + i]` to the sum of `weights[k] * data[rows[n + k] + shift + i]`,
    for each n below `results` and i below `count`. The terms are always added in the order of k."""
    done = 0
    while done + TOGETHER <= results and len(weights) >= TOGETHER - 1:
        _sum_together(work, data, rows, weights, target + done * spacing, spacing, done, shift, count)
        done += TOGETHER
    while done < results:
        _sum_single(work, data, rows, weights, target + done * spacing, spacing, done, shift, count)
        done += 1
