"""Rows of different lengths, held as flat values and offsets."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._errors import require
from dosna_like._grid import Array
from dosna_like._handles import Dataset

Rows: TypeAlias = range | Array
"""Valid, non-negative row numbers: a range without a step, or int64 in any order."""


class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`. `values` is an array, a dataset or another Ragged."""

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: ArrayLike) -> None:
        self.values: Any = values if isinstance(values, Ragged | Dataset) else np.asarray(values)
        given = np.asarray(offsets)
        if given.ndim != 1 or not len(given) or given.dtype.kind not in "iu":
            raise ValueError(
                f"offsets must be a 1-D array of n + 1 integers, not {given.shape} {given.dtype}"
            )
        if getattr(self.values, "ndim", 1) == 0:
            raise ValueError("values must have at least one axis")
        self.offsets: Any = given.astype(np.int64, copy=False)
        if given[0] != 0 or given[-1] != len(self.values) or (given[1:] < given[:-1]).any():
            raise ValueError(
                f"offsets must rise from 0 to the number of values, {len(self.values)}; they are {given}"
            )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Any:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def __getitem__(self, index: Any) -> Any:
        """One row for an integer; a Ragged for a slice, a mask or several integers."""
        if is_integer(index):
            row = row_number(index, len(self))
            return self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]
        rows = as_index(select_rows(index, len(self)))
        inner, offsets = spanned(np.asarray(self.offsets[:-1][rows]), np.asarray(self.offsets[1:][rows]))
        return unchecked(self.values[as_index(inner)], offsets)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        raise TypeError("a Ragged is no regular array; use .pad(), .values or .tolist()")

    def tolist(self) -> list[Any]:
        values = self._held().tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def pad(self, length: int | None = None, fill: Any = 0) -> Array:
        """A regular array with rows of `length`, by default the longest. A longer row raises ValueError.

        Nested rows are padded to the longest of their level.
        """
        lengths = np.asarray(self.lengths)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else operator.index(length)
        if length < longest:
            raise ValueError(f"cannot pad to length {length}, as the longest row has {longest} values")
        values = self.values.pad(None, fill) if isinstance(self.values, Ragged) else np.asarray(self.values)
        if values.dtype.kind in "biufc":
            dtype = values.dtype if fill == 0 else np.result_type(values.dtype, fill)
            if dtype.kind in "iu" and not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max:
                dtype = np.result_type(dtype, np.min_scalar_type(fill))
        else:
            fill = (
                np.zeros((), values.dtype)
                if type(fill) is int and not fill
                else np.asarray(fill, values.dtype.kind)
            )
            dtype = np.result_type(values.dtype, fill.dtype)
        padded = np.full((len(self), length, *values.shape[1:]), fill, dtype)
        padded[np.arange(length) < lengths[:, None]] = values
        return padded

    def to_awkward(self) -> Any:
        """An Awkward Array over the same memory."""
        awkward = require("awkward", "Ragged.to_awkward", extra=None)
        values = self._held()
        inner = values.to_awkward() if isinstance(values, Ragged) else awkward.from_numpy(np.asarray(values))
        return awkward.Array(
            awkward.contents.ListOffsetArray(awkward.index.Index64(self.offsets), inner.layout)
        )

    def _held(self) -> Any:
        return self.values[...] if isinstance(self.values, Dataset) else self.values

    def __repr__(self) -> str:
        return f"<Ragged: {len(self)} rows of {kind_of(self)}, {len(innermost(self))} values>"


Values: TypeAlias = Array | Ragged


def unchecked(values: Any, offsets: Any) -> Ragged:
    """For parts that are known to fit, and for tensors."""
    ragged = object.__new__(Ragged)
    ragged.values, ragged.offsets = values, offsets
    return ragged


def innermost(values: Any) -> Any:
    return innermost(values.values) if isinstance(values, Ragged) else values


def kind_of(values: Any) -> str:
    """The type of a row, as text that is equal for columns that can be joined."""
    if isinstance(values, Ragged):
        return f"var * {kind_of(values.values)}"
    dtype = values.dtype
    if isinstance(dtype, np.dtype):
        dtype = "bytes" if dtype.kind == "S" else dtype.newbyteorder("=")
    return "".join(f"{length} * " for length in values.shape[1:]) + str(dtype)


def nbytes_of(values: Values) -> int:
    return (
        int(values.offsets.nbytes + nbytes_of(values.values)) if isinstance(values, Ragged) else values.nbytes
    )


def as_nested(values: Values) -> Values:
    """Regular trailing axes as ragged levels."""
    if isinstance(values, Ragged):
        return unchecked(as_nested(values.values), values.offsets)
    if values.ndim <= 1:
        return values
    flat = values.reshape(len(values) * values.shape[1], *values.shape[2:])
    return unchecked(as_nested(flat), np.arange(len(values) + 1) * values.shape[1])


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spanned(starts: Array, stops: Array) -> tuple[Rows, Array]:
    """The rows of each span in turn, and the offsets of the spans among them."""
    if len(starts) and (starts[1:] == stops[:-1]).all():
        offsets = np.zeros(len(starts) + 1, np.int64)
        np.subtract(stops, starts[0], out=offsets[1:])
        return range(int(starts[0]), int(stops[-1])) or range(0), offsets
    lengths = stops - starts
    offsets = offsets_of(lengths)
    if not offsets[-1]:
        return range(0), offsets
    rows = np.repeat(starts - offsets[:-1], lengths)
    rows += np.arange(len(rows))
    return rows, offsets


def concatenate(pieces: Sequence[Any]) -> Values:
    if not isinstance(pieces[0], Ragged):
        return np.concatenate(pieces)
    lengths = np.concatenate([piece.lengths for piece in pieces])
    return unchecked(concatenate([piece.values for piece in pieces]), offsets_of(lengths))


def is_integer(index: Any) -> bool:
    return isinstance(index, int | np.integer) and not isinstance(index, bool)


def row_number(index: Any, count: int) -> int:
    if not -count <= index < count:
        raise IndexError(f"row {index} is out of bounds for {count} rows")
    return int(index) % count


def select_rows(index: Any, count: int) -> Rows:
    """The rows that a slice, a mask or integers pick out of `count`, as the caller's own."""
    if isinstance(index, slice):
        span = range(count)[index]
        if span.step == 1:
            return range(span.start, span.start + len(span))
        return np.arange(span.start, span.stop, span.step) if len(span) > 1 else np.array(span, np.int64)
    rows = np.asarray(index)
    if rows.ndim != 1 or isinstance(index, tuple) or (rows.dtype.kind not in "biu" and rows.size):
        raise IndexError(f"rows are chosen by a slice, a 1-D mask or 1-D integers, not by {index!r:.60}")
    if rows.dtype.kind == "b":
        if len(rows) != count:
            raise IndexError(f"the mask has length {len(rows)}, but there are {count} rows")
        return np.flatnonzero(rows)
    for extreme in (rows.min(), rows.max()) if rows.size else ():
        row_number(int(extreme), count)
    rows = rows.astype(np.int64)
    rows[rows < 0] += count
    return rows


def as_index(rows: Rows) -> slice | Array:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def as_array(rows: Rows) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def ascends(rows: Rows) -> bool:
    return isinstance(rows, range) or bool((rows[1:] >= rows[:-1]).all())


def count_before(rows: Rows, edges: Array) -> Array:
    """How many of the ascending `rows` lie before each edge."""
    return np.clip(edges - rows.start, 0, len(rows)) if isinstance(rows, range) else rows.searchsorted(edges)


def compose(rows: Rows, positions: Rows) -> Rows:
    """The `rows` at these positions."""
    if isinstance(positions, range):
        return rows[positions.start : positions.stop]
    if isinstance(rows, range):
        return positions + rows.start if rows.start else positions
    return np.asarray(rows[positions])
