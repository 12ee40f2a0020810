"""The arithmetic of the cut language. Integers take 64 bits, and are signed unless an operand is uint64."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dosna_like._table.text import text_kind

_Function = Callable[..., Any]
_BITWISE = operator.and_, operator.or_, operator.xor
_SUMS = operator.add, operator.sub
_GIVE_FLOATS = operator.truediv, np.hypot, np.arctan2
_KEEP_BOOLEANS = *_BITWISE, operator.mul, np.invert, np.abs, np.minimum, np.maximum


def in_64_bits(function: _Function) -> _Function:
    """Operands that are all integers or Booleans are widened first. Beside others, NumPy's rules hold."""

    def widening(*operands: Any) -> Any:
        kinds = {"i" if type(each) is int else np.asarray(each).dtype.kind for each in operands}
        if not kinds <= set("biu") or (kinds == {"b"} and function in _KEEP_BOOLEANS):
            return function(*operands)
        if any(map(_is_unsigned, operands)):
            return function(*operands) if function in _GIVE_FLOATS else _unsigned(function, operands)
        return function(*(x if isinstance(x, int) else x.astype(np.int64, copy=False) for x in operands))

    return widening


def _is_unsigned(operand: Any) -> bool:
    """A constant counts by its value, whatever type a variable gave it."""
    if isinstance(operand, int) or operand.dtype.kind != "u" or operand.dtype.itemsize < 8:
        return False
    return bool(operand.ndim or operand >= 1 << 63)


def _unsigned(function: _Function, operands: tuple[Any, ...]) -> Any:
    """NumPy would mix uint64 and signed integers in floats, which lose the last digits of a timestamp."""
    if function not in _BITWISE and any(np.any(each < 0) for each in operands):
        estimate = function(*(np.asarray(each, float) for each in operands)) if function in _SUMS else -1
        if np.any(estimate < 0):
            raise ValueError(
                "it is unsigned, since a column is uint64, but meets a negative number; "
                "write 1.0 * column to compute in floats"
            )
    return function(*(_wrapped(each) for each in operands))


def _wrapped(operand: Any) -> Any:
    return (
        np.uint64(operand + (1 << 64) * (operand < 0))
        if isinstance(operand, int)
        else operand.astype(np.uint64)
    )


def binary(function: _Function) -> _Function:
    """An operator between two numbers."""
    widening = in_64_bits(function)

    def checked(a: Any, b: Any) -> Any:
        if text_kind(a) or text_kind(b):
            raise ValueError("it does arithmetic on text")
        if function in _BITWISE and (np.asarray(a).dtype == bool) != (np.asarray(b).dtype == bool):
            raise ValueError("& and | bind more tightly than comparisons; write (a > 1) & ok, or use 'and'")
        return widening(a, b)

    return checked


def power(base: Any, exponent: Any) -> Any:
    """Python's integers have no bound, so a large power of constants is taken in floats."""
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > 128:
        base = float(base)
    return base**exponent


def shift_left(value: Any, count: Any) -> Any:
    if isinstance(value, int) and isinstance(count, int) and value.bit_length() + count > 128:
        raise ValueError("it shifts a constant beyond 128 bits")
    return value << count
