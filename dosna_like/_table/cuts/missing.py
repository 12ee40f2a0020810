"""Operations on flat values of which some are absent, for one of two reasons.

A value that a row lacks, such as the first of none, is NaN. Among integers it is masked instead, so that the
others stay exact, and it becomes NaN where a float is made of it.

A null is a value that a column is missing. As in SQL, whatever is computed from it is null too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._table.cuts import operations
from dosna_like._table.ragged import Ragged, is_missing, masked, offsets_of, unchecked
from dosna_like._table.text import text_kind
from dosna_like.base.grid import Array

_Function = Callable[..., Any]


class Nullable:
    """Flat values, which mean nothing where `nulls` is true."""

    __slots__ = ("nulls", "values")
    ndim = 1

    def __init__(self, values: Any, nulls: Array) -> None:
        self.values, self.nulls = values, nulls

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.nulls)

    def __getitem__(self, index: Any) -> "Nullable":
        return Nullable(self.values[index], self.nulls[index])

    def repeat(self, counts: Array) -> "Nullable":
        return Nullable(self.values.repeat(counts), self.nulls.repeat(counts))


def from_column(values: Any) -> Any:
    return Nullable(values.data, np.ma.getmaskarray(values)) if np.ma.isMaskedArray(values) else values


def to_column(values: Any) -> Any:
    """Integers that a row may lack become floats, with NaN. Nulls are masked, or NaN."""
    if isinstance(values, Nullable):
        return masked(to_column(values.values), values.nulls)
    if np.ma.isMaskedArray(values) and np.abs(values.filled(0).astype(float)).max(initial=0) >= 1 << 53:
        raise ValueError("its integers are too large for floats, which it needs to give NaN for an empty row")
    return _with_nan(values)


def values_of(values: Any) -> Any:
    return values.values if isinstance(values, Nullable) else values


def nulls_of(values: Any) -> Any:
    return values.nulls if isinstance(values, Nullable) else np.False_


def _with_nan(values: Any) -> Any:
    return np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values


def is_true(values: Any) -> Any:
    """A null is not."""
    truth = np.asarray(_with_nan(values_of(values)), bool)
    return truth & ~values.nulls if isinstance(values, Nullable) else truth


def strict(function: _Function) -> _Function:
    """A function that is not called on nulls, and gives null for them."""

    def skipping(*operands: Any) -> Any:
        masks = [each.nulls for each in operands if isinstance(each, Nullable)]
        if not masks:
            return _on_lacking(function, operands)
        present = ~functools.reduce(np.logical_or, masks)
        found = _on_lacking(function, [values_of(x)[present] if np.ndim(x) else x for x in operands])
        values = np.zeros_like(found, shape=len(present), subok=False)
        if np.ma.isMaskedArray(found):
            values = np.ma.MaskedArray(values, np.zeros(len(present), bool))
        values[present] = found
        return Nullable(values, ~present)

    return skipping


def _on_lacking(function: _Function, operands: Sequence[Any]) -> Any:
    masks = [np.ma.getmaskarray(each) for each in operands if np.ma.isMaskedArray(each)]
    if not masks:
        return function(*operands)
    lacking = functools.reduce(np.logical_or, masks)
    found = function(*(np.asarray(each)[~lacking] if np.ndim(each) else each for each in operands))
    result = scattered(found, ~lacking)
    if result.dtype.kind in "bf" and lacking.any():
        result[lacking] = function(*(_with_nan(x[lacking]) if np.ndim(x) else x for x in operands))
    return result


def scattered(found: Any, present: Array) -> Any:
    """The rows that are not present get NaN, False, or an empty string or list."""
    if isinstance(found, Ragged):
        lengths = np.zeros(len(present), np.int64)
        lengths[present] = found.lengths
        return unchecked(found.values, offsets_of(lengths))
    if isinstance(found, Nullable):
        return Nullable(scattered(found.values, present), scattered(found.nulls, present))
    kind = found.dtype.kind
    if kind in "iu":
        values: Any = np.ma.MaskedArray(np.zeros(len(present), found.dtype), ~present)
    elif kind in "fcmM":
        values = np.full(len(present), np.nan if kind in "fc" else "NaT", found.dtype)
    else:
        empty = b"" if text_kind(found) == "bytes" else ""
        values = np.full(len(present), False if kind == "b" else empty, found.dtype)
    values[present] = found
    return values


def three_valued(function: _Function, decisive: bool) -> _Function:
    """`and` or `or`, whose result is known in spite of a null if the other operand is `decisive`."""
    both = strict(function)

    def combined(a: Any, b: Any) -> Any:
        result = both(a, b)
        if not isinstance(result, Nullable) or result.dtype != bool:
            return result
        one, other = ((is_true(x) == decisive) & ~nulls_of(x) for x in (a, b))
        return Nullable(np.where(one | other, decisive, result.values), result.nulls & ~(one | other))

    return combined


both, either = three_valued(np.logical_and, False), three_valued(np.logical_or, True)


def is_null(values: Any) -> Any:
    """Also true for NaN, NaT and what a row lacks."""
    return is_missing(np.asanyarray(values_of(values))) | nulls_of(values)


def fill_null(values: Any, other: Any) -> Any:
    own = values_of(values)
    return where(is_null(values), other, own.data if np.ma.isMaskedArray(own) else own)


def where(condition: Any, a: Any, b: Any) -> Any:
    """As SQL's CASE, it gives `b` where the condition is null."""
    if np.asarray(values_of(condition)).dtype != bool:
        raise ValueError("where(...) needs true or false as its first argument; compare that with something")
    chosen, sides = is_true(condition), (values_of(a), values_of(b))
    values = operations.picked(chosen, *(x.data if np.ma.isMaskedArray(x) else x for x in sides))
    if any(map(np.ma.isMaskedArray, sides)):
        lacking = np.where(chosen, *map(np.ma.getmaskarray, sides))
        values = (np.ma.MaskedArray if values.dtype.kind in "iu" else masked)(values, lacking)
    if isinstance(a, Nullable) or isinstance(b, Nullable):
        return Nullable(values, np.where(chosen, nulls_of(a), nulls_of(b)))
    return values
