"""Applying an operation to constants, flat and ragged columns alike, and reducing or indexing rows."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._table.cuts.missing import Nullable, is_true, nulls_of, scattered, to_column, values_of
from dosna_like._table.ragged import Ragged, Regular, as_index, innermost, offsets_of, spanned, unchecked
from dosna_like.base.grid import Array

REDUCTIONS = ("any", "all", "sum", "count", "min", "max", "mean", "argmin", "argmax")


def apply(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A value per row is repeated for each element of a ragged row."""
    ragged = [each for each in operands if isinstance(each, Ragged)]
    if not ragged:
        return function(*operands)
    first = ragged[0]
    for other in ragged[1:]:
        _check_same_rows(first, other)
    flat = [each.values if isinstance(each, Ragged) else _repeated(each, first) for each in operands]
    return first._over(apply(function, flat))


def _check_same_rows(a: Ragged, b: Ragged) -> None:
    if a.offsets is not b.offsets and not np.array_equal(a.offsets, b.offsets):
        raise ValueError("it combines ragged columns whose rows differ in length")


def _repeated(values: Any, rows: Ragged) -> Any:
    return values.repeat(rows.lengths) if np.ndim(values) else values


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
            return values._over(reduce(name, inner, wholly=False))
        if isinstance(values, Regular) and isinstance(inner, Regular):
            return reduce(name, Regular(inner.values, len(values), values.size * inner.size), wholly=True)
        return reduce(name, unchecked(inner.values, inner.offsets[offsets]), wholly=True)
    if isinstance(inner, Nullable):
        return _without_nulls(name, values, inner)
    if name == "count" and inner.dtype != bool:
        return values.lengths
    if name in ("any", "all", "count") or (name == "sum" and inner.dtype == bool):
        trues = np.diff(offsets_of(is_true(inner))[offsets])
        return trues > 0 if name == "any" else trues == values.lengths if name == "all" else trues
    if inner.dtype.kind not in "biufc":
        raise ValueError(f"it takes the {name} of {inner.dtype}")
    inner = to_column(inner)
    if name == "mean":
        return _sums(values, inner, np.result_type(inner, np.float64)) / values.lengths
    return _sums(values, inner, sum_type(inner.dtype)) if name == "sum" else _extremes(name, values, inner)


def _without_nulls(name: str, rows: Ragged, inner: Nullable) -> Any:
    """The result has the type that it would have without them, so rows of one size lack nothing."""
    kept = np.flatnonzero(~inner.nulls)
    starts = kept.searchsorted(rows.offsets)
    found = reduce(name, unchecked(inner.values[kept], starts), wholly=True)
    if name.startswith("arg") and len(kept):
        found.data[:] = kept.take(starts[:-1] + found.data, mode="clip") - rows.offsets[:-1]
    if isinstance(rows, Regular) and rows.size and np.ma.isMaskedArray(found):
        return Nullable(found.data, np.ma.getmaskarray(found))
    return found


def sum_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" and dtype.itemsize == 8 else np.int64)
    return np.result_type(dtype, np.float64)


def _sums(rows: Ragged, inner: Array, dtype: np.dtype[Any]) -> Array:
    filled, sums = rows.lengths > 0, np.zeros(len(rows), dtype)
    sums[filled] = np.add.reduceat(inner, rows.offsets[:-1][filled], dtype=dtype)
    return sums


def _extremes(name: str, rows: Ragged, inner: Array) -> Any:
    """As in NumPy, NaN wins, and of equal values the first."""
    filled = rows.lengths > 0
    starts = rows.offsets[:-1][filled]
    found = (np.minimum if name.endswith("min") else np.maximum).reduceat(inner, starts)
    if name.startswith("arg"):
        places = np.flatnonzero((inner == found.repeat(rows.lengths[filled])) | (inner != inner))
        found = places[places.searchsorted(starts)] - starts
    return found if isinstance(rows, Regular) and rows.size else scattered(found, filled)


def subscript(values: Any, index: Any) -> Any:
    """`row[index]` of each row, for a mask, an integer, or a column of integers."""
    rows = _need_rows(values, "brackets")
    kind = np.asarray(values_of(innermost(index))).dtype.kind
    if kind == "b" and isinstance(index, Ragged):
        return _filtered(rows, index)
    if kind not in "iu" or isinstance(index, Ragged):
        raise ValueError(
            "brackets take an integer, a slice, or a mask with an answer for each value of a row"
        )
    lengths, places = rows.lengths, np.ma.filled(values_of(index), 0).astype(np.int64)
    places = np.where(places < 0, places + lengths, places)
    present = (places >= 0) & (places < lengths) & ~np.ma.getmaskarray(values_of(index)) & ~nulls_of(index)
    if isinstance(rows, Regular) and not np.ndim(index):
        if not -rows.size <= index < rows.size:
            raise ValueError(f"index {index} is out of bounds for rows of {rows.size} values")
        return rows.values[rows.offsets[:-1] + places]
    found = scattered(rows.values[(rows.offsets[:-1] + places)[present]], present)
    if isinstance(index, Nullable) and not isinstance(found, Ragged):
        return Nullable(values_of(found), nulls_of(found) | index.nulls)
    return found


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
        return rows._over(_filtered(_need_rows(rows.values, "masks of this depth"), mask.values))
    kept = is_true(mask.values)
    return unchecked(rows.values[kept], offsets_of(kept)[rows.offsets])
