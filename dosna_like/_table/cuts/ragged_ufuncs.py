"""Applying an operation to constants, flat columns and ragged columns alike, and reducing or indexing rows.

A value that a row lacks, such as the first of none, is NaN. Among integers it is masked instead, so that the
others stay exact, and it becomes NaN where a float is made of it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._table.ragged import Ragged, Regular, as_index, innermost, offsets_of, spanned, unchecked
from dosna_like._table.text import text_kind
from dosna_like.base.grid import Array

REDUCTIONS = ("any", "all", "sum", "count", "min", "max")


def apply(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A value per row is repeated for each element of a ragged row."""
    ragged = [each for each in operands if isinstance(each, Ragged)]
    if not ragged:
        return _apply_flat(function, operands)
    first = ragged[0]
    for other in ragged[1:]:
        _check_same_rows(first, other)
    flat = [each.values if isinstance(each, Ragged) else _repeated(each, first) for each in operands]
    return _with_values(first, apply(function, flat))


def _with_values(level: Ragged, values: Any) -> Ragged:
    """Rows of the same lengths."""
    if isinstance(level, Regular):
        return Regular(values, len(level), level.size)
    return unchecked(values, level.offsets)


def _check_same_rows(a: Ragged, b: Ragged) -> None:
    if a.offsets is not b.offsets and not np.array_equal(a.offsets, b.offsets):
        raise ValueError("it combines ragged columns whose rows differ in length")


def _repeated(values: Any, rows: Ragged) -> Any:
    return values.repeat(rows.lengths) if np.ndim(values) else values


def _apply_flat(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    masks = [np.ma.getmaskarray(each) for each in operands if np.ma.isMaskedArray(each)]
    if not masks:
        return function(*operands)
    lacking = functools.reduce(np.logical_or, masks)
    found = function(*(np.asarray(each)[~lacking] if np.ndim(each) else each for each in operands))
    result = _scattered(found, ~lacking)
    if result.dtype.kind in "bf" and lacking.any():
        result[lacking] = function(*(_with_nan(x[lacking]) if np.ndim(x) else x for x in operands))
    return result


def _with_nan(values: Any) -> Any:
    return np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values


def unmasked(values: Any) -> Any:
    """Integers that a row may lack become floats, with NaN."""
    if isinstance(values, Ragged):
        return _with_values(values, unmasked(values.values))
    if np.ma.isMaskedArray(values) and np.abs(values.filled(0).astype(float)).max(initial=0) >= 1 << 53:
        raise ValueError("its integers are too large for floats, which it needs to give NaN for an empty row")
    return _with_nan(values)


def as_regular(values: Any) -> Any:
    """Undo `as_nested`."""
    if not isinstance(values, Ragged):
        return values
    inner = as_regular(values.values)
    if isinstance(values, Regular) and not isinstance(inner, Ragged):
        return inner.reshape(len(values), values.size, *inner.shape[1:])
    return unchecked(inner, values.offsets)


def _need_rows(values: Any, what: str) -> Ragged:
    if not isinstance(values, Ragged):
        raise ValueError(f"{what} need a ragged column, or one with several values per row")
    return values


def reduce(name: str, values: Any, *, wholly: bool) -> Any:
    """Over the innermost level, or `wholly`, to one value per row. `count` counts trues, or else all."""
    inner, offsets = _need_rows(values, f"{name}(...) and 'in'").values, values.offsets
    if isinstance(inner, Ragged):
        if not wholly:
            return _with_values(values, reduce(name, inner, wholly=False))
        if isinstance(values, Regular) and isinstance(inner, Regular):
            return reduce(name, Regular(inner.values, len(values), values.size * inner.size), wholly=True)
        return reduce(name, unchecked(inner.values, inner.offsets[offsets]), wholly=True)
    if name == "count" and inner.dtype != bool:
        return values.lengths
    if name in ("min", "max") or (name == "sum" and inner.dtype != bool):
        return _total(name, values, unmasked(inner))
    trues = np.diff(offsets_of(_with_nan(inner).astype(bool, copy=False))[offsets])
    return trues > 0 if name == "any" else trues == values.lengths if name == "all" else trues


def _total(name: str, rows: Ragged, inner: Array) -> Any:
    if inner.dtype.kind not in "biufc":
        raise ValueError(f"it takes the {name} of {inner.dtype}")
    filled = rows.lengths > 0
    starts = rows.offsets[:-1][filled]
    if name != "sum":
        found = (np.minimum if name == "min" else np.maximum).reduceat(inner, starts)
        return found if isinstance(rows, Regular) and rows.size else _scattered(found, filled)
    wide = np.result_type(inner, np.int64 if inner.dtype.kind in "iu" else np.float64)
    wide = np.dtype(np.uint64) if inner.dtype.kind == "u" and inner.itemsize == 8 else wide
    sums = np.zeros(len(rows), wide)
    sums[filled] = np.add.reduceat(inner, starts, dtype=sums.dtype)
    return sums


def _scattered(found: Any, present: Array) -> Any:
    """The rows that are not present get NaN, False, or an empty string or list."""
    if isinstance(found, Ragged):
        lengths = np.zeros(len(present), np.int64)
        lengths[present] = found.lengths
        return unchecked(found.values, offsets_of(lengths))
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


def subscript(values: Any, index: Any) -> Any:
    """`row[index]` of each row, for a mask, an integer, or a column of integers."""
    rows = _need_rows(values, "brackets")
    kind = np.asarray(innermost(index)).dtype.kind
    if kind == "b" and isinstance(index, Ragged):
        return _filtered(rows, index)
    if kind not in "iu" or isinstance(index, Ragged):
        raise ValueError(
            "brackets take an integer, a slice, or a mask with an answer for each value of a row"
        )
    lengths, places = rows.lengths, np.ma.filled(index, 0).astype(np.int64)
    places = np.where(places < 0, places + lengths, places)
    present = (places >= 0) & (places < lengths) & ~np.ma.getmaskarray(index)
    if isinstance(rows, Regular) and not np.ndim(index):
        if not -rows.size <= index < rows.size:
            raise ValueError(f"index {index} is out of bounds for rows of {rows.size} values")
        return rows.values[rows.offsets[:-1] + places]
    return _scattered(rows.values[(rows.offsets[:-1] + places)[present]], present)


def sliced(values: Any, lower: Any, upper: Any) -> Ragged:
    rows = _need_rows(values, "brackets")
    lengths = rows.lengths
    start, stop = (
        default if edge is None else np.clip(operator.index(edge) + lengths * (edge < 0), 0, lengths)
        for edge, default in ((lower, 0), (upper, lengths))
    )
    inner, offsets = spanned(rows.offsets[:-1] + start, rows.offsets[:-1] + np.maximum(start, stop))
    values = rows.values[as_index(inner)]
    if isinstance(rows, Regular):
        return Regular(values, len(rows), len(range(rows.size)[lower:upper]))
    return unchecked(values, offsets)


def _filtered(rows: Ragged, mask: Ragged) -> Ragged:
    """The mask's innermost level loses values."""
    _check_same_rows(rows, mask)
    if isinstance(mask.values, Ragged):
        return _with_values(rows, _filtered(_need_rows(rows.values, "masks of this depth"), mask.values))
    return unchecked(rows.values[mask.values], offsets_of(mask.values)[rows.offsets])
