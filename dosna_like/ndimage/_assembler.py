"""Vector loops over a `FlatBlock`, compiled for this processor. Importing it loads LLVM.

A sorting network is fast only if it is unrolled, which takes a compilation for each size of window. LLVM
alone does that in hundredths of a second, where Numba takes seconds, so nothing is cached on disk.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import binding, ir

from dosna_like._base.grid import Array
from dosna_like.ndimage._flat_blocks import SLACK

Value: TypeAlias = Any
"""A number or a vector in the code that is being written."""

with contextlib.suppress(RuntimeError):  # Newer releases of llvmlite initialise themselves, and say so.
    binding.initialize()
binding.initialize_native_target()
binding.initialize_native_asmprinter()

_FEATURES: str = binding.get_host_cpu_features().flatten()
_REGISTER = 64 if "+avx512bw" in _FEATURES else 32 if "+avx2" in _FEATURES else 16  # Bytes.
_INDEX, _BIT = ir.IntType(64), ir.IntType(1)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
_compiling = threading.Lock()


def _scalar(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "f":
        return {4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    return ir.IntType(8 * dtype.itemsize)


def _index(number: Value) -> Value:
    return _INDEX(number) if isinstance(number, int) else number


class VectorCode:
    """Writes the instructions that make one vector of results from the cells of their windows."""

    def __init__(self, cell: np.dtype[Any], result: np.dtype[Any], lanes: int) -> None:
        self.cell, self.result, self._lanes = cell, result, lanes
        pointers = [each.as_pointer() for each in (_scalar(cell), _scalar(result), _INDEX, ir.DoubleType())]
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(_INDEX, [*pointers, *[_INDEX] * 3]), "kernel")
        self._cells, self._results, self._offsets, self._weights, self._taps, self._count, self._spacing = (
            function.args
        )
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._alarm = _BIT(0)

    def write(self, body: Callable[["VectorCode"], Value]) -> None:
        """The whole function. `body` makes a vector of results, or a list of two that lie `spacing` apart."""
        builder = self.builder

        def vector(start: Value, alarm: Value) -> Value:
            self._corner = builder.gep(self._cells, [start])
            found = body(self)
            for values in found if isinstance(found, list) else [found]:
                builder.store(values, self._pointer(self._results, start, self.result), align=1)
                start = builder.add(start, self._spacing)
            return builder.or_(alarm, self._alarm)

        def run(start: Value, alarm: Value) -> Value:
            last = builder.sub(self._count, self._spacing)  # The last run overlaps its neighbour.
            start = builder.select(builder.icmp_signed("<", start, last), start, last)
            return self.repeat(builder.add(start, self._spacing), alarm, vector, start, self._lanes)

        stop, step = builder.add(self._count, self._spacing), builder.add(self._spacing, self._spacing)
        builder.ret(builder.zext(self.repeat(stop, _BIT(0), run, 0, step), _INDEX))

    def repeat(
        self,
        stop: Value,
        first: Value,
        update: Callable[[Value, Value], Value],
        start: Value = 0,
        step: Value = 1,
    ) -> Value:
        """`value = update(number, value)` for each number of a range that is not empty. Returns the last."""
        builder, before = self.builder, self.builder.block
        loop, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        number, value = builder.phi(_INDEX), builder.phi(first.type)
        last, following = update(number, value), builder.add(number, _index(step))
        for variable, initial, then in ((number, _index(start), following), (value, first, last)):
            variable.add_incoming(initial, before)
            variable.add_incoming(then, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, _index(stop)), loop, after)
        builder.position_at_end(after)
        return last

    def over_window(self, first: Value, step: Callable[[Value, Value], Value]) -> Value:
        """`repeat` for each tap, which is a cell of the window."""
        return self.repeat(self._taps, first, step)

    def load(self, tap: Value) -> Value:
        """One cell of each result's window."""
        place = self.builder.gep(self._offsets, [_index(tap)])
        return self.builder.load(self._pointer(self._corner, self.builder.load(place), self.cell), align=1)

    def weight(self, tap: Value) -> Value:
        return self.spread(self.builder.load(self.builder.gep(self._weights, [tap])), np.dtype(np.float64))

    def spread(self, number: Value, dtype: np.dtype[Any]) -> Value:
        """A vector with a float64, or a loop's number, in every lane."""
        builder, lane = self.builder, ir.IntType(32)
        single = builder.insert_element(
            self.vector(dtype)(None), builder.trunc(number, _scalar(dtype)), lane(0)
        )
        return builder.shuffle_vector(single, single, ir.VectorType(lane, self._lanes)(None))

    def vector(self, dtype: np.dtype[Any]) -> Any:
        return ir.VectorType(_scalar(dtype), self._lanes)

    def constant(self, number: float, dtype: np.dtype[Any]) -> Value:
        return self.vector(dtype)([number] * self._lanes)

    def less(self, a: Value, b: Value) -> Value:
        """Compares cells, or signed integers that stand for float cells."""
        if not isinstance(a.type.element, ir.IntType):
            return self.builder.fcmp_ordered("<", a, b)
        return (self.builder.icmp_unsigned if self.cell.kind in "ub" else self.builder.icmp_signed)("<", a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.less(a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.less(b, a), a, b)

    def unless_nan(self, value: Value, a: Value, b: Value) -> Value:
        """`value`, but NaN where `a` or `b` is."""
        if self.cell.kind != "f":
            return value
        missing = self.builder.fcmp_unordered("uno", a, b)
        return self.builder.select(missing, self.constant(np.nan, self.cell), value)

    def report(self, condition: Value) -> None:
        """Make the kernel return True if this ever holds in any lane."""
        bits = ir.IntType(self._lanes)
        self._alarm = self.builder.icmp_unsigned("!=", self.builder.bitcast(condition, bits), bits(0))

    def _pointer(self, array: Value, offset: Value, dtype: np.dtype[Any]) -> Value:
        return self.builder.bitcast(self.builder.gep(array, [offset]), self.vector(dtype).as_pointer())


class WindowKernel:
    """The machine code for a `VectorCode`."""

    def __init__(self, module: Any) -> None:
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            binding.get_host_cpu_name(), _FEATURES, jit=True
        )
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        self._engine = binding.create_mcjit_compiler(parsed, machine)  # It owns the code's memory.
        self._engine.finalize_object()
        self._function = _SIGNATURE(self._engine.get_function_address("kernel"))

    def __call__(
        self, cells: Array, results: Array, offsets: Array, weights: Array | None = None, spacing: int = 0
    ) -> bool:
        """Set each `results[i]` from `cells[i + offsets]`, without the GIL. Returns what the code reports.

        Both are the `cells` of a `FlatBlock`. They may be the same, since no offset is negative, unless the
        code makes two results that lie `spacing` apart.
        """
        count = len(cells) - SLACK - int(offsets.max())
        assert max(1, spacing) <= count <= len(results) - SLACK - spacing
        assert offsets.min() >= 0 and offsets.dtype == np.int64
        arrays = (None if each is None else each.ctypes.data for each in (cells, results, offsets, weights))
        return bool(self._function(*arrays, len(offsets), count, spacing or count))


def kernel(
    body: Callable[..., Value],
    *settings: Hashable,
    cell: np.dtype[Any],
    result: np.dtype[Any] | None = None,
    registers: float = 1,
) -> WindowKernel:
    """Compiles `body(code, *settings)`, once. A vector of cells fills so many `registers`."""
    with _compiling:
        lanes = int(registers * _REGISTER) // cell.itemsize
        return _compiled(body, settings, cell, cell if result is None else result, lanes)


@functools.lru_cache(256)
def _compiled(
    body: Callable[..., Value],
    settings: tuple[Hashable, ...],
    cell: np.dtype[Any],
    result: np.dtype[Any],
    lanes: int,
) -> WindowKernel:
    assert lanes <= SLACK
    code = VectorCode(cell, result, lanes)
    code.write(lambda code: body(code, *settings))
    return WindowKernel(code.module)
