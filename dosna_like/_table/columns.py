"""How a column is stored, and how its rows are read. A column names its arrays; a `Part` holds them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np

from dosna_like._base.errors import CorruptDataError
from dosna_like._base.grid import MIB, Array, whole
from dosna_like._base.spans import CHEAP_GAP
from dosna_like._graph.chunked import ChunkCache, shared_cache, through
from dosna_like._indexing import read_region, take_rows
from dosna_like._table.ragged import Rows, Values, as_array, concatenate, offsets_of, spanned, unchecked
from dosna_like._table.row_cache import kept_whole
from dosna_like.storage import Source

_T = TypeVar("_T")

_RECORDS_AT_ONCE = 64 * MIB


class Part(ABC):
    """The arrays behind some rows of a table: those of one group in a file, or those in memory or a pool."""

    name: str

    @abstractmethod
    def source(self, key: str) -> Source:
        """One of the arrays."""

    def holds_flags(self, key: str) -> bool:
        """Whether an array's integers stand for Booleans."""
        return False


class Reading:
    """One read of a part. Columns that share an array, such as the fields of a record, read it once."""

    def __init__(self, part: Part, threads: int, cache: ChunkCache = shared_cache) -> None:
        self.part, self.threads, self._cache = part, threads, cache
        self._done: dict[tuple[object, int], tuple[Rows, Any]] = {}

    def once(self, what: object, rows: Rows, read: Callable[[], _T]) -> _T:
        if (what, id(rows)) not in self._done:
            self._done[what, id(rows)] = rows, read()  # Holding the rows keeps their id unique.
        result: _T = self._done[what, id(rows)][1]
        return result

    def rows_of(self, key: str, rows: Rows, out: Array | None = None) -> Array:
        source, cache = self.part.source(key), self._cache
        shape = source.layout.shape
        if out is None:
            out = np.empty((len(rows), *shape[1:]), source.layout.dtype)
        if not out.size:
            return out
        if isinstance(rows, range):
            region = slice(rows.start, rows.stop), *whole(shape[1:])
            read_region(through(source, cache), region, out, self.threads)
        else:
            is_short = cache.private and not source.decodes and out.nbytes < len(rows) * CHEAP_GAP
            view = kept_whole if is_short and np.ptp(rows) > 2 * len(rows) else through
            take_rows(view(source, cache), rows, out, self.threads)
        return out


class Grain(NamedTuple):
    """What it costs to read a column."""

    decodes: bool
    row_bytes: float
    rows: int
    """How many rows are best read together."""


@dataclass(frozen=True)
class Column(ABC):
    key: str
    """The array that has an entry for each row."""

    @property
    def values_key(self) -> str | None:
        """The array that holds this column's values and no others."""
        return None

    def length(self, part: Part) -> int:
        shape = part.source(self.key).layout.shape
        return shape[0] if shape else -1

    def grain(self, part: Part) -> Grain:
        source = part.source(self.key)
        layout = source.layout
        return Grain(source.decodes, math.prod(layout.shape[1:]) * layout.dtype.itemsize, layout.chunks[0])

    @abstractmethod
    def take(self, reading: Reading, rows: Rows) -> Values:
        """The caller's own copy of these rows."""


@dataclass(frozen=True)
class Plain(Column):
    @property
    def values_key(self) -> str:
        return self.key

    def take(self, reading: Reading, rows: Rows) -> Values:
        values = reading.rows_of(self.key, rows)
        return values.astype(bool) if reading.part.holds_flags(self.key) else _unpacked(values)


def _unpacked(values: Array) -> Values:
    """h5py gives an array for each row of a variable-length type. Those become one Ragged."""
    base = h5py.check_vlen_dtype(values.dtype)
    if not isinstance(base, np.dtype) or values.ndim != 1:
        return values
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return unchecked(np.concatenate([np.empty(0, base), *values[lengths > 0]]), offsets_of(lengths))


@dataclass(frozen=True)
class Field(Column):
    """A member of a compound type, perhaps a nested one."""

    path: tuple[str, ...]

    def take(self, reading: Reading, rows: Rows) -> Values:
        step = max(1, _RECORDS_AT_ONCE // reading.part.source(self.key).layout.dtype.itemsize)
        if len(rows) <= step:
            return self._pick(reading, reading.once(self.key, rows, lambda: reading.rows_of(self.key, rows)))
        # The records may be far larger than the field, so they pass through in ascending batches.
        order = None if isinstance(rows, range) else rows.argsort()
        rows = rows if order is None else as_array(rows)[order]
        batches = (
            reading.rows_of(self.key, rows[start : start + step]) for start in range(0, len(rows), step)
        )
        values = concatenate([self._pick(reading, records) for records in batches])
        return values if order is None else values[order.argsort()]

    def _pick(self, reading: Reading, records: Array) -> Values:
        for name in self.path:
            if name not in (records.dtype.names or ()):
                raise ValueError(
                    f"{reading.part.name} has no field {'.'.join(self.path)!r} in {self.key or 'its records'}"
                )
            records = records[name]
        return _unpacked(records.copy())


@dataclass(frozen=True)
class Nested(Column):
    """Ragged rows of `values`. The array `key` holds where each row ends."""

    values: Column

    @property
    def values_key(self) -> str | None:
        return self.values.values_key

    def take(self, reading: Reading, rows: Rows) -> Values:
        inner, offsets = reading.once(
            (self.key, self.values.length(reading.part)), rows, lambda: self._spans(reading, rows)
        )
        return unchecked(self.values.take(reading, inner), offsets.copy())

    def _spans(self, reading: Reading, rows: Rows) -> tuple[Rows, Array]:
        starts, stops = self.bounds(reading, rows)
        if len(rows) and (
            starts.min() < 0 or stops.max() > self.values.length(reading.part) or (stops < starts).any()
        ):
            raise CorruptDataError(
                f"in {reading.part.name}, {self.key} points outside {self.values.key}, or runs backwards"
            )
        return spanned(starts, stops)

    def bounds(self, reading: Reading, rows: Rows) -> tuple[Array, Array]:
        """A row starts where the one before it ends. Both are read at once, so no chunk is decoded twice."""
        if isinstance(rows, range):
            ends = reading.rows_of(self.key, range(max(0, rows.start - 1), rows.stop))
            ends = np.concatenate(
                [np.zeros(0 if rows.start else 1, int), ends], dtype=np.int64, casting="unsafe"
            )
            return ends[:-1], ends[1:]
        starts, stops = (
            reading.rows_of(self.key, np.concatenate([np.maximum(rows - 1, 0), rows]))
            .astype(np.int64)
            .reshape(2, -1)
        )
        return np.where(rows > 0, starts, 0), stops

    def grain(self, part: Part) -> Grain:
        own, inner = super().grain(part), self.values.grain(part)
        mean = self.values.length(part) / max(1, self.length(part))
        # Rows straddle the chunks of their values. Over four chunks, that wastes at most a quarter.
        rows = math.ceil(4 * inner.rows / mean) if mean else own.rows
        return Grain(own.decodes or inner.decodes, own.row_bytes + mean * inner.row_bytes, rows)


@dataclass(frozen=True)
class Extents(Nested):
    """Ragged rows as larcv3 has them: the array `key` holds the `first` of each row, and its length `N`."""

    def bounds(self, reading: Reading, rows: Rows) -> tuple[Array, Array]:
        fields = (Field(self.key, (name,)).take(reading, rows) for name in ("first", "N"))
        first, count = (np.asarray(values, np.int64) for values in fields)
        return first, first + count


@dataclass(frozen=True)
class Unreadable(Column):
    """A column that is listed, but raises when it is used."""

    reason: str

    def length(self, part: Part) -> int:
        raise ValueError(f"cannot read {self.key!r} of {part.name}: {self.reason}")

    def grain(self, part: Part) -> Grain:
        return Grain(False, self.length(part), 1)

    def take(self, reading: Reading, rows: Rows) -> Values:
        return np.empty(self.length(reading.part))
