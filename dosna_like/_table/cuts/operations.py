"""The arithmetic, comparisons and lookups of the cut language, on constants and flat arrays.

Integers take 64 bits, and are signed unless an operand is uint64.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from dosna_like._table.text import comparable, text_kind
from dosna_like.base.grid import Array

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
    wrapped = (np.uint64(x + (1 << 64) * (x < 0)) if isinstance(x, int) else x.astype("u8") for x in operands)
    return function(*wrapped)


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


def comparison(function: _Function) -> _Function:
    return lambda a, b: function(*comparable(a, b))


def picked(condition: Any, a: Any, b: Any) -> Any:
    """As `np.where`, for two numbers or two texts."""
    a, b = comparable(a, b)
    if np.asarray(a).dtype == np.asarray(b).dtype == bool:
        return np.where(condition, a, b)
    return in_64_bits(functools.partial(np.where, condition))(a, b)


class Collection:
    """A sequence, a set or a mapping, for `x in name` and `name[x]`."""

    def __init__(self, name: str, given: Any) -> None:
        self._name = name
        if isinstance(given, Mapping):
            keys, self._values = self._array(list(given)), self._array(list(given.values()))
            order = keys.argsort()
            self._keys = self._members = keys[order]
            self._values = self._values[order]
        else:
            self._values = self._array(list(given) if isinstance(given, Set | range) else given)
            self._members = np.sort(self._values)
            self._keys = np.arange(0 if isinstance(given, Set) else len(self._values))
        if self._values.dtype == np.uint64 and self._values.max(initial=0) < 1 << 63:
            self._values = self._values.astype(np.int64)  # Only a column makes arithmetic unsigned.

    def _array(self, values: Any) -> Array:
        if np.ma.is_masked(values):
            raise ValueError(f"the variable {self._name!r} has missing values; pass its .compressed() ones")
        array = np.asarray(values)
        if array.dtype.kind in "OT" and all(isinstance(each, str) for each in array.flat):
            array = array.astype(object).astype(str)
        is_mixed = array.dtype.kind in "SU" and not all(isinstance(each, str | bytes) for each in values)
        if array.ndim != 1 or array.dtype.kind not in "biufSUmM" or is_mixed:
            raise TypeError(
                f"the variable {self._name!r} must be a number, text, or a flat collection of either, "
                f"not {values!r:.60}"
            )
        return array

    def contains(self, wanted: Any) -> Array:
        return _search(self._members, wanted)[1]

    def look_up(self, wanted: Any) -> Any:
        places, found = _search(self._keys, wanted)
        if found.all():
            return self._values[places]
        absent = np.asarray(wanted)[~found]
        if self._values.dtype.kind == absent.dtype.kind == "f" and np.isnan(absent).all():
            return np.where(found, self._values[places], np.nan)  # A row lacks the key itself.
        raise ValueError(f"{self._name} has no entry for {absent.tolist()[0]!r}")


def _search(keys: Array, wanted: Any) -> tuple[Array, Array]:
    """For each wanted value: its place among the ascending keys, and whether it is there."""
    if not len(keys):
        return np.zeros(np.shape(wanted), np.intp), np.zeros(np.shape(wanted), bool)
    keys, wanted = map(np.asarray, comparable(keys, wanted))
    if keys.dtype.kind + wanted.dtype.kind in ("iu", "ui"):  # NumPy may search these as floats, inexactly.
        limits = np.iinfo(wanted.dtype)
        usable = np.flatnonzero((keys >= limits.min) & (keys <= limits.max))
        places, found = _search(keys[usable].astype(wanted.dtype), wanted)
        return places + (usable[0] if len(usable) else 0), found
    places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return places, np.asarray(keys[places] == wanted)
