"""Elementwise steps. A run of them is one source, which takes a block through all in cache-sized strips.

A strip has up to 262,144 cells, and each operation writes it with `out=`, so fusing needs no compiler.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import ChunkCache
from dosna_like._graph.derived import Derived, Need, computes
from dosna_like._graph.origins import digest
from dosna_like.base.geometry import Dimension, agreed
from dosna_like.base.grid import MIB, Array, Region, Shape, Tiling, at, default_chunks, grow, within_broadcast
from dosna_like.storage import Layout, Source

_STRIP = 1 << 16  # Cells. Fewer would leave threads waiting for the interpreter between NumPy's loops.
_BUFFERS = 4 * MIB  # Strips are up to four times as long, and faster, if all their buffers fit in this.
MOST_OPERANDS = 4096
_SLOW = re.compile(r"(arc)?(sin|cos|tan)[h2]?|exp(2|m1)?|log(2|10|1p|addexp2?)?|(float_)?power|hypot|cbrt")


class Operation(NamedTuple):
    """A function of equally shaped arrays and scalars, whose result has that shape too."""

    func: Callable[..., Any]
    text: str
    """Tells it from every other."""
    takes_out: bool = False


UNCHANGED = Operation(np.asarray, "same")
"""For a step that only broadcasts."""


class _Step:
    """An operation on constants, sources and other steps."""

    def __init__(self, operation: Operation, operands: Sequence[Any], dtype: np.dtype[Any]) -> None:
        self.operation, self.operands, self.dtype = operation, operands, dtype


class _Instruction(NamedTuple):
    operation: Operation
    arguments: list[int]
    """Places in a list of the inputs, the constants and the buffers, in that order."""
    result: int


class _Program(NamedTuple):
    instructions: list[_Instruction]
    constants: list[Any]
    buffers: list[np.dtype[Any]]
    """The last one is the result."""


class Elementwise(Derived):
    """`operands` are sources and scalars. Their shapes are broadcast, with `shape` too if that is given."""

    local = True

    def __init__(self, operation: Operation, operands: Sequence[Any], shape: Shape = ()) -> None:
        sources = [each for each in operands if isinstance(each, Source)]
        shape = broadcast_shape(shape, *(each.layout.shape for each in sources))
        with np.errstate(all="ignore"):
            trial = [_sample(each, shape) if isinstance(each, Source) else each for each in operands]
            dtype = np.asarray(operation.func(*trial)).dtype
        # A smaller operand stays a source of its own, so that the planner can have it computed only once.
        steps = [_step_of(each, shape) or each for each in operands]
        inputs = {
            id(inner): inner
            for each in sources
            for inner in (each.inputs if isinstance(each, Derived) and _step_of(each, shape) else [each])
        }
        if len(inputs) > MOST_OPERANDS:
            raise ValueError(
                f"the expression combines more than {MOST_OPERANDS:,} datasets and arrays, cell by cell; "
                "store a part of it with .copy(name), or reduce np.stack(operands) along its first axis"
            )
        self.step: _Step | None = _Step(operation, steps, dtype)
        full = [each for each in sources if each.layout.shape == shape]
        super().__init__(list(inputs.values()), _layout(full, shape, dtype))
        self.decodes = any(each.decodes for each in full)
        self.fetches = all(each.fetches or not computes(each) for each in sources) and not self.decodes

    @functools.cached_property
    def _program(self) -> _Program:
        assert self.step
        return _compiled(self.step, self.inputs)

    def __getstate__(self) -> dict[str, Any]:
        """The steps may nest too deeply to pickle, and they name the inputs, which `over` replaces."""
        return super().__getstate__() | {"_program": self._program, "step": None}

    def through(self, cache: ChunkCache) -> Source:
        assert self._program  # It is compiled here, and not in every copy.
        return super().through(cache)

    def needs(self, region: Region) -> list[Need]:
        return [(n, within_broadcast(region, each.layout.shape)) for n, each in enumerate(self.inputs)]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        instructions, constants, types = self._program
        out = self._room(region, out)
        result = out if out.ndim else out[None]
        arrays = [np.broadcast_to(inputs[n].peek(part), result.shape) for n, part in self.needs(region)]
        fitting = _BUFFERS // max(1, sum(dtype.itemsize for dtype in types))
        length = min(max(fitting, _STRIP), 4 * _STRIP)
        strips = Tiling(result.shape, grow((1,) * result.ndim, result.shape, length))
        buffers = [np.empty(math.prod(strips.tile), dtype) for dtype in types[:-1]]
        for strip in strips:
            last = at(result, strip)
            shaped = [buffer[: last.size].reshape(last.shape) for buffer in buffers]
            values = [*(array[strip] for array in arrays), *constants, *shaped, last]
            for (func, _, takes_out), arguments, place in instructions:
                if takes_out:
                    func(*[values[each] for each in arguments], out=values[place])
                else:
                    values[place][...] = func(*[values[each] for each in arguments])
        return out

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        shape, found = self.layout.shape, []
        for axis in range(-len(shape), 0):
            pairs = ((own, x) for own, x in zip(inputs, self.inputs, strict=True) if -axis <= len(own))
            found.append(agreed([own[axis] for own, x in pairs if x.layout.shape[axis] == shape[axis]]))
        return found

    def slow_steps(self) -> int:
        """Transcendental functions, each of which takes about as long as a filter."""
        names = (getattr(each.operation.func, "__name__", "") for each in self._program.instructions)
        return sum(bool(_SLOW.fullmatch(name)) for name in names)

    def functions(self) -> Sequence[Callable[..., Any]]:
        """Numba makes ufuncs of users' functions."""
        found = (each.operation.func for each in self._program.instructions)
        return [func for func in found if hasattr(func, "__wrapped__") and hasattr(func, "nin")]

    def settings(self) -> object:
        instructions, constants, _ = self._program
        return digest(([(op.text, *places) for op, *places in instructions], constants, self.layout.shape))


def applied(func: Callable[..., Any], *operands: Any) -> Source:
    """For a ufunc, or a function of ours that may have its settings bound as keywords."""
    name = getattr(func, "func", func).__name__
    text = f"{name} {describe(getattr(func, 'keywords', {}))}"
    return Elementwise(Operation(func, text, takes_out=isinstance(func, np.ufunc)), operands)


def conversion(dtype: np.dtype[Any]) -> Operation:
    """As `astype`, which notes no losses."""
    return Operation(functools.partial(_as_type, dtype), f"astype {dtype}", takes_out=True)


def astype(source: Source, dtype: np.dtype[Any]) -> Source:
    return source if source.layout.dtype == dtype else Elementwise(conversion(dtype), [source])


def _as_type(dtype: np.dtype[Any], values: Array, out: Array | None = None) -> Array:
    if out is None:
        return values.astype(dtype)
    np.copyto(out, values, "unsafe")
    return out


def broadcast_shape(*shapes: Shape) -> Shape:
    """As `np.broadcast_shapes`, which refuses shapes too large for memory."""
    ndim = max(map(len, shapes))
    axes = [set(lengths) - {1} for lengths in zip(*((1,) * (ndim - len(s)) + s for s in shapes), strict=True)]
    if any(len(lengths) > 1 for lengths in axes):
        listed = " ".join(str(shape) for shape in shapes if shape)
        raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(max(lengths, default=1) for lengths in axes)


def _sample(source: Source, shape: Shape) -> Array:
    """Enough for NumPy to find the result's type, and to refuse what it would refuse for any values."""
    dtype = source.layout.dtype
    return np.zeros(int(dtype.kind in "biufc" and all(shape)), dtype)


def _step_of(operand: Any, shape: Shape) -> _Step | None:
    return operand.step if isinstance(operand, Elementwise) and operand.layout.shape == shape else None


def _layout(full: Sequence[Source], shape: Shape, dtype: np.dtype[Any]) -> Layout:
    """Chunks and compression come from the first operand of the result's shape, a stored one if any."""
    zero = np.zeros((), dtype)[()]
    if not full:
        return Layout(shape, dtype, default_chunks(shape, dtype.itemsize), zero)
    like = min(full, key=lambda each: isinstance(each, ArraySource)).layout
    return Layout(shape, dtype, like.chunks, zero, like.compression, like.compression_opts)


def _in_order(last: _Step) -> list[_Step]:
    """Each step once, after its operands. There may be too many for recursion."""
    done: dict[_Step, None] = {}
    pending = [last]
    while pending:
        missing = [each for each in pending[-1].operands if isinstance(each, _Step) and each not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def _compiled(last: _Step, inputs: Sequence[Source]) -> _Program:
    """A buffer is used again as soon as its last reader has run."""
    steps = _in_order(last)
    operands = [each for step in steps for each in step.operands]
    constants = list({id(each): each for each in operands if not isinstance(each, _Step | Source)}.values())
    places = {id(each): place for place, each in enumerate([*inputs, *constants])}
    last_reader = {id(each): step for step in steps for each in step.operands}
    program, first = _Program([], constants, []), len(inputs) + len(constants)
    free: dict[np.dtype[Any], list[int]] = {}
    for step in steps:
        for each in dict.fromkeys(each for each in step.operands if isinstance(each, _Step)):
            if last_reader[id(each)] is step:
                free.setdefault(each.dtype, []).append(places[id(each)])
        if step is not last and free.get(step.dtype):
            places[id(step)] = free[step.dtype].pop()
        else:
            places[id(step)] = first + len(program.buffers)
            program.buffers.append(step.dtype)
        arguments = [places[id(each)] for each in step.operands]
        program.instructions.append(_Instruction(step.operation, arguments, places[id(step)]))
    return program
