"""The operations of cuts, on constants, flat columns and ragged columns alike."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._table.ragged import Ragged, offsets_of, unchecked

REDUCTIONS = ("any", "all", "sum", "count")

Binary = Callable[[Any, Any], Any]


def apply(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A value per row is repeated for each element of a ragged row."""
    ragged = [each for each in operands if isinstance(each, Ragged)]
    if not ragged:
        return function(*operands)
    first = ragged[0]
    if any(
        each.offsets is not first.offsets and not np.array_equal(each.offsets, first.offsets)
        for each in ragged
    ):
        raise ValueError("it combines ragged columns whose rows differ in length")
    flat = [
        each.values if isinstance(each, Ragged) else np.repeat(each, first.lengths) if np.ndim(each) else each
        for each in operands
    ]
    return unchecked(apply(function, flat), first.offsets)


def reduce(name: str, values: Any, *, wholly: bool) -> Any:
    """Over the innermost level, or `wholly`, to one value per row. `count` counts trues, or else all."""
    if not isinstance(values, Ragged):
        raise ValueError(f"{name}(...) and 'in' need a ragged column, or one with several values per row")
    inner, offsets = values.values, values.offsets
    if isinstance(inner, Ragged):
        if wholly:
            return reduce(name, unchecked(inner.values, inner.offsets[offsets]), wholly=True)
        return unchecked(reduce(name, inner, wholly=False), offsets)
    if name == "count" and inner.dtype != bool:
        return values.lengths
    if name == "sum" and inner.dtype != bool:
        if inner.dtype.kind not in "iufc":
            raise ValueError(f"it takes the sum of {inner.dtype}")
        sums = np.zeros(
            len(values),
            {"i": np.int64, "u": np.uint64}.get(inner.dtype.kind, np.result_type(inner, np.float64)),
        )
        filled = values.lengths > 0
        sums[filled] = np.add.reduceat(inner, offsets[:-1][filled], dtype=sums.dtype)
        return sums
    trues = np.diff(offsets_of(inner.astype(bool, copy=False))[offsets])
    return trues > 0 if name == "any" else trues == values.lengths if name == "all" else trues


def _is_text(value: Any) -> bool:
    return (
        isinstance(value, str | bytes)
        or np.asarray(value).dtype.kind in "SUT"
        or (np.ndim(value) > 0 and value.dtype == object)
    )


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    if _is_text(a) != _is_text(b):
        raise ValueError("it compares text with a number")
    return (_as_bytes(a), _as_bytes(b)) if _is_text(a) else (a, b)


def _as_bytes(text: Any) -> Any:
    array = np.asarray(text)
    if array.dtype == object:
        return np.array([each.encode() if isinstance(each, str) else each for each in array.tolist()], bytes)
    return array if array.dtype.kind == "S" else np.strings.encode(array)


def chain(comparisons: Sequence[Binary], *operands: Any) -> Any:
    links = (
        compare(*_comparable(a, b))
        for compare, a, b in zip(comparisons, operands, operands[1:], strict=False)
    )
    return functools.reduce(np.logical_and, links)


def is_in(value: Any, *members: Any) -> Any:
    matches = (chain([operator.eq], value, member) for member in members)
    return functools.reduce(np.logical_or, matches, np.zeros(np.shape(value), bool))


def numeric(function: Binary) -> Binary:
    def checked(a: Any, b: Any) -> Any:
        if _is_text(a) or _is_text(b):
            raise ValueError("it does arithmetic on text")
        return function(a, b)

    return checked


def power(base: Any, exponent: Any) -> Any:
    """Python's integers have no bound, so a large power of constants is taken in floats."""
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > 128:
        base = float(base)
    return base**exponent


def bitwise(function: Binary) -> Binary:
    def checked(a: Any, b: Any) -> Any:
        if (np.asarray(a).dtype == bool) != (np.asarray(b).dtype == bool):
            raise ValueError("& and | bind more tightly than comparisons; write (a > 1) & ok, or use 'and'")
        return function(a, b)

    return checked
