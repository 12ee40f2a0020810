"""Rows of different lengths, held as flat values and offsets."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._dataset import Expression
from dosna_like._table.text import text_kind
from dosna_like.base import host
from dosna_like.base.errors import require
from dosna_like.base.grid import MIB, Array, size_text

_LARGE_PADDING = 64 * MIB

Rows: TypeAlias = range | Array
"""Valid, non-negative row numbers: a range without a step, or int64 in any order."""


class Ragged:
    """Rows of different lengths: row i is `values[offsets[i]:offsets[i + 1]]`. Every call is independent.

    `values` is an array, which may be masked, a dataset or another Ragged. `offsets` has an integer for each
    row and one more, and rises from 0 to `len(values)`. Both are kept as attributes, without a copy.

        times = dn.Ragged([3.0, 9.0, 7.0], offsets=[0, 2, 2, 3])  # Rows [3, 9], [] and [7].
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: ArrayLike) -> None:
        self.values: Any = values if isinstance(values, Ragged | Expression) else as_values(values)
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

    def _over(self, values: Any) -> "Ragged":
        """Rows of the same lengths."""
        return unchecked(values, self.offsets)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        raise TypeError("a Ragged is no regular array; use .pad(), .values or .tolist()")

    def tolist(self) -> list[Any]:
        """The rows as nested lists of Python's own values."""
        values = (self.values[...] if isinstance(self.values, Expression) else self.values).tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def pad(self, length: int | Sequence[int | None] | None = None, fill: Any = 0) -> Array:
        """A regular array of the values' type, in which `fill` makes all rows equally long.

        `length` is that of the rows, or a tuple with a length for each level, outermost first. Levels
        without a length get that of their longest row. Nothing is truncated or converted: a longer row
        raises ValueError, and so does a `fill` that the type cannot hold. Text is filled with "" by default.
        Missing values stay masked.

            voxels.pad((3, 1000), fill=-1)  # Of shape (len(voxels), 3, 1000).

        For a nested column, a single length is that of the outermost level. It is refused if it is over 100
        times that level's longest row and the result would exceed 64 MiB.
        """
        offsets, values = [np.asarray(self.offsets)], self.values
        while isinstance(values, Ragged):
            offsets, values = [*offsets, np.asarray(values.offsets)], values.values
        padded = _padded(offsets, np.asarray(values), length, fill)
        if np.ma.is_masked(values):
            return masked(padded, _padded(offsets, values.mask, length, False))
        return padded

    def to_awkward(self) -> Any:
        """An Awkward Array, which shares the memory of numbers. It needs the package awkward."""
        awkward = require("awkward", "Ragged.to_awkward", extra=None)
        return awkward.Array(awkward_layout(awkward, self))

    def __repr__(self) -> str:
        return f"<Ragged: {len(self)} rows of {kind_of(self)}, {len(innermost(self))} values>"


class Regular(Ragged):
    """An axis of an array as a ragged level, so that one kind of operation serves both."""

    __slots__ = ("size",)

    def __init__(self, values: Any, count: int, size: int) -> None:
        self.values, self.offsets, self.size = values, np.arange(count + 1) * size, size

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found if is_integer(index) else Regular(found.values, len(found), self.size)

    def _over(self, values: Any) -> Ragged:
        return Regular(values, len(self), self.size)


Values: TypeAlias = Array | Ragged
Columns: TypeAlias = dict[str, Values]


def _padded(offsets: Sequence[Array], values: Array, length: Any, fill: Any) -> Array:
    """`offsets` has those of each level, outermost first."""
    lengths = [np.diff(each) for each in offsets]
    longest = [int(each.max(initial=0)) for each in lengths]
    sizes = _padded_sizes(longest, length)
    shape = (len(lengths[0]), *sizes, *values.shape[1:])
    if (nbytes := math.prod(shape) * values.itemsize) > _LARGE_PADDING:
        if len(sizes) > 1 and np.ndim(length) == 0 and sizes[0] > 100 * longest[0]:
            raise ValueError(
                f"pad({length}) would give the shape {shape} and take {size_text(nbytes)}, since one "
                f"length is that of the outermost level, whose longest row has {longest[0]} entries; give a "
                f"length for each level, as in pad({(*longest[:-1], length)})"
            )
        if nbytes > (free := host.host_memory()):
            raise MemoryError(f"padding to {shape} needs {size_text(nbytes)}, but {size_text(free)} are free")
    result = np.full(shape, _fill_value(fill, values), values.dtype)
    places = np.arange(shape[0])
    for starts, counts, size in zip(offsets, lengths, sizes, strict=True):
        places = (places * size - starts[:-1]).repeat(counts) + np.arange(starts[-1])
    result.reshape(shape[0] * math.prod(sizes), *values.shape[1:])[places] = values
    return result


def _padded_sizes(longest: list[int], length: Any) -> list[int]:
    given = list(length) if np.ndim(length) else [length, *[None] * (len(longest) - 1)]
    if len(given) != len(longest):
        raise ValueError(f"length={length!r} must have an entry for each of the {len(longest)} ragged levels")
    sizes = [longest[level] if size is None else operator.index(size) for level, size in enumerate(given)]
    for level, (size, most) in enumerate(zip(sizes, longest, strict=True)):
        if size < most:
            which = f" level {level}" if len(sizes) > 1 else ""
            raise ValueError(f"cannot pad{which} to length {size}, as the longest row has {most} values")
    return sizes


def _fill_value(fill: Any, values: Array) -> Any:
    """Floats may be rounded. Anything else must keep its value."""
    dtype = values.dtype
    if type(fill) is int and not fill:
        if dtype.kind == "O":
            return type(values.flat[0])() if values.size and isinstance(values.flat[0], str | bytes) else 0
        return np.zeros((), dtype)
    given = fill.item() if isinstance(fill, np.generic | np.ndarray) and dtype.kind not in "mM" else fill
    given = given.encode() if isinstance(given, str) and dtype.kind == "S" else given
    try:
        with np.errstate(over="raise", invalid="raise"):
            stored = np.array(given, dtype)
        is_rounded = dtype.kind in "fc" and isinstance(given, int | float | complex)
        if not stored.ndim and (is_rounded or dtype.kind in "OmM" or stored.item() == given):
            return stored
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise ValueError(
        f"cannot pad values of {dtype} with fill={fill!r}; choose a fill of that type, or convert the values"
    )


def unchecked(values: Any, offsets: Any) -> Ragged:
    """For parts that are known to fit, and for tensors."""
    ragged = object.__new__(Ragged)
    ragged.values, ragged.offsets = values, offsets
    return ragged


def as_values(given: Any) -> Array:
    """As `np.asarray`, but a masked array keeps its mask."""
    return given if np.ma.isMaskedArray(given) else np.asarray(given)


def masked(values: Array, missing: Array) -> Array:
    """With NaN or NaT in these places, or else with a mask, if there are any."""
    if not missing.any():
        return values
    if values.dtype.kind in "fcmM":
        return np.where(
            missing, np.array("nan" if values.dtype.kind in "fc" else "NaT", values.dtype), values
        )
    return np.ma.MaskedArray(values, missing)


def is_missing(values: Array) -> Array:
    """Where the values are masked, NaN or NaT."""
    missing = np.ma.getmaskarray(values)
    return np.asarray(missing | np.isnan(np.asarray(values)) if values.dtype.kind in "fcmM" else missing)


def map_innermost(function: Callable[[Any], Any], values: Any) -> Any:
    """The same ragged rows, with what a function makes of their values."""
    if isinstance(values, Ragged):
        return values._over(map_innermost(function, values.values))
    return function(values)


def settled(values: Values) -> Values:
    """A column as tables give it: masked floats and times become NaN and NaT."""

    def settle(flat: Any) -> Any:
        return masked(flat.data, np.ma.getmaskarray(flat)) if np.ma.isMaskedArray(flat) else flat

    found: Values = map_innermost(settle, values)
    return found


def copied(values: Values) -> Values:
    if isinstance(values, Ragged):
        return unchecked(copied(values.values), values.offsets.copy())
    return values.copy()


def awkward_layout(awkward: Any, values: Any) -> Any:
    if isinstance(values, Ragged):
        inner = awkward_layout(awkward, values.values)
        return awkward.contents.ListOffsetArray(awkward.index.Index64(values.offsets), inner)
    array = as_values(values)
    if array.dtype.hasobject or (np.ma.isMaskedArray(array) and text_kind(array)):
        return awkward.from_iter(array.tolist(), highlevel=False)
    return awkward.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False), highlevel=False)


def innermost(values: Any) -> Any:
    return innermost(values.values) if isinstance(values, Ragged) else values


def kind_of(values: Any) -> str:
    """The type of a row, as text that is equal for columns that can be joined."""
    if isinstance(values, Ragged):
        return f"var * {kind_of(values.values)}"
    dtype = values.dtype
    if isinstance(dtype, np.dtype):
        dtype = text_kind(values) or dtype.newbyteorder("=")
    return "".join(f"{length} * " for length in values.shape[1:]) + str(dtype)


def nbytes_of(values: Values) -> int:
    if isinstance(values, Ragged):
        return int(values.offsets.nbytes + nbytes_of(values.values))
    return values.nbytes


def as_nested(values: Values) -> Values:
    """Regular trailing axes as ragged levels."""
    if isinstance(values, Ragged):
        return unchecked(as_nested(values.values), values.offsets)
    if values.ndim <= 1:
        return values
    flat = values.reshape(len(values) * values.shape[1], *values.shape[2:])
    return Regular(as_nested(flat), len(values), values.shape[1])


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
        join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, pieces)) else np.concatenate
        return as_values(join(pieces))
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
    if np.ma.is_masked(index) and index.dtype != bool:
        raise IndexError("some of the row numbers are missing; choose the others with .compressed()")
    rows = np.asarray(np.ma.filled(index, False) if np.ma.isMaskedArray(index) else index)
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


class Numbers(Protocol):
    """`Rows`, or row numbers that are read when they are indexed."""

    def __getitem__(self, index: Any, /) -> Any: ...


def compose(rows: Numbers, positions: Rows) -> Rows:
    """The `rows` at these positions."""
    if isinstance(positions, range):
        found: Rows = rows[positions.start : positions.stop]
        return found
    if isinstance(rows, range):
        return positions + rows.start if rows.start else positions
    return np.asarray(rows[positions])
