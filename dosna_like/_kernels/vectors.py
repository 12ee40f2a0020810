"""Vector code in LLVM's own instructions, for where it would not find that code by itself.

It becomes either a step of a Numba kernel, by `compiling.instructions`, or a `standalone` function.
"""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import binding, ir

from dosna_like.base.grid import Array

Value: TypeAlias = Any
"""A number or a vector in the code that is being written."""
Update: TypeAlias = Callable[[Value, Value], Value]
int64 = ir.IntType(64)
_ZERO, _ONE = int64(0), int64(1)
PROCESSOR, FEATURES = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


class Memory(NamedTuple):
    """A flat array in the code that is being written."""

    data: Value
    length: Value
    dtype: np.dtype[Any]
    writeable: bool = True


def _scalar(dtype: np.dtype[Any]) -> Any:
    return {"f": ir.FloatType(), "d": ir.DoubleType()}.get(dtype.char, ir.IntType(8 * dtype.itemsize))


class Vectors:
    """Writes the instructions for vectors of so many `lanes`."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes

    def type(self, dtype: np.dtype[Any]) -> Any:
        return ir.VectorType(_scalar(dtype), self.lanes)

    def constant(self, number: float, dtype: np.dtype[Any]) -> Value:
        return self.type(dtype)([number] * self.lanes)

    def spread(self, number: Value) -> Value:
        """A vector with the number in every lane."""
        single = self.builder.insert_element(ir.VectorType(number.type, self.lanes)(None), number, int64(0))
        return self.builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), self.lanes)(None))

    def item(self, array: Memory, place: Value) -> Value:
        return self.builder.load(self.builder.gep(array.data, [place]))

    def load(self, array: Memory, place: Value) -> Value:
        return self.builder.load(self._pointer(array, place), align=1)

    def store(self, array: Memory, place: Value, values: Value) -> None:
        self.builder.store(values, self._pointer(array, place), align=1)

    def prefetch(self, array: Memory, place: Value, ahead: int) -> None:
        """Ask for the vector so many bytes further on. The processor cannot follow many rows by itself."""
        builder, byte, word = self.builder, ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        start = builder.bitcast(builder.gep(array.data, [place]), byte)
        for line in range(ahead, ahead + self.lanes * array.dtype.itemsize, 64):
            builder.call(prefetch, [builder.gep(start, [word(line)]), word(0), word(2), word(1)])

    def _pointer(self, array: Memory, place: Value) -> Value:
        start = self.builder.gep(array.data, [place])
        return self.builder.bitcast(start, self.type(array.dtype).as_pointer())

    def converted(self, values: Value, old: np.dtype[Any], new: np.dtype[Any]) -> Value:
        """From or to a float type, or to a wider integer."""
        builder = self.builder
        if "f" not in (old.kind, new.kind):
            return (builder.sext if old.kind == "i" else builder.zext)(values, self.type(new))
        if old.kind != "f":
            return (builder.sitofp if old.kind == "i" else builder.uitofp)(values, self.type(new))
        if new.kind != "f":
            return (builder.fptosi if new.kind == "i" else builder.fptoui)(values, self.type(new))
        return (builder.fpext if old.itemsize < new.itemsize else builder.fptrunc)(values, self.type(new))

    def multiply_add(self, values: Value, factors: Value, total: Value) -> Value:
        """Left to itself, LLVM fuses either of the first two products, so bits would depend on the block."""
        return self.call("fmuladd", values, factors, total)

    def call(self, name: str, *floats: Value) -> Value:
        """One of LLVM's intrinsics."""
        vector = floats[0].type
        name, kind = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}", [vector] * len(floats)
        function = self.builder.module.declare_intrinsic(name, fnty=ir.FunctionType(vector, kind))
        return self.builder.call(function, floats)

    def less(self, a: Value, b: Value) -> Value:
        return self.builder.fcmp_ordered("<", a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.less(a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.less(b, a), a, b)

    def anywhere(self, condition: Value) -> Value:
        bits = ir.IntType(self.lanes)
        return self.builder.icmp_unsigned("!=", self.builder.bitcast(condition, bits), bits(0))

    def any_beyond(self, doubles: Value, dtype: np.dtype[Any]) -> Value:
        """Whether a type is too narrow for any of them. A NaN fits a float, but no integer."""
        builder, limits = self.builder, np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        low, high = (
            doubles.type([end] * self.lanes) for end in (float(limits.min) - 1, float(limits.max) + 1)
        )
        compare = builder.fcmp_ordered if dtype.kind == "f" else builder.fcmp_unordered
        return self.anywhere(builder.or_(compare("<=", doubles, low), compare(">=", doubles, high)))

    def repeat(
        self, stop: Value, first: Value, update: Update, start: Value = _ZERO, step: Value = _ONE
    ) -> Value:
        """`value = update(number, value)` for each number of a range that is not empty. Returns the last."""
        builder, before = self.builder, self.builder.block
        loop, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        number, value = builder.phi(int64), builder.phi(first.type)
        last, following = update(number, value), builder.add(number, step)
        for variable, initial, then in ((number, start, following), (value, first, last)):
            variable.add_incoming(initial, before)
            variable.add_incoming(then, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, stop), loop, after)
        builder.position_at_end(after)
        return last


def standalone(
    write: Callable[..., Value], dtypes: Sequence[np.dtype[Any]], count: int
) -> Callable[..., bool]:
    """A function of arrays of `dtypes` and `count` integers. Its code is `write(builder, arrays, *numbers)`.

    It is for code that is unrolled for each size of window. LLVM alone compiles that in hundredths of a
    second, so nothing is cached on disk. Numba would take seconds for each size, and one more to start.
    """
    module, total = ir.Module(), 2 * len(dtypes) + count
    function = ir.Function(module, ir.FunctionType(int64, [int64] * total), "kernel")
    builder, given = ir.IRBuilder(function.append_basic_block()), iter(function.args)
    arrays = [Memory(builder.inttoptr(next(given), _scalar(x).as_pointer()), next(given), x) for x in dtypes]
    builder.ret(builder.zext(write(builder, arrays, *given), int64))

    with contextlib.suppress(RuntimeError):  # Newer releases of llvmlite initialise themselves, and say so.
        binding.initialize()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(PROCESSOR, FEATURES, jit=True)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    code = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + total))(engine.get_function_address("kernel"))

    def call(arrays: Sequence[Array], *numbers: int, _owner: object = engine) -> bool:
        """It runs without the interpreter's lock. The engine owns the code's memory."""
        return bool(code(*(fact for each in arrays for fact in (each.ctypes.data, len(each))), *numbers))

    return call
