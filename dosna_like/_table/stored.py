"""Contents whose columns are made of arrays, each of which is a `Source`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np

from dosna_like._dataset import Expression
from dosna_like._dataset.readable import slot_of
from dosna_like._dataset.slots import Slot
from dosna_like._graph.chunked import ChunkCache, through
from dosna_like._graph.derived import Demand, demands, graph
from dosna_like._graph.lines import Lines
from dosna_like._graph.reduced import AlongAxes
from dosna_like._indexing.read import read_region, take_rows
from dosna_like._plan.ordering import needed_whole
from dosna_like._table import contents, ragged
from dosna_like._table.contents import Attrs, Contents, ReadCost, common_length, distinctly, together
from dosna_like._table.ragged import Columns, Ragged, Rows, Values, masked, offsets_of, spanned, unchecked
from dosna_like._table.row_cache import kept_whole
from dosna_like._table.text import text_kind, without_padding
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError
from dosna_like.base.grid import KIB, MIB, Array, Region, enclosing, whole
from dosna_like.base.spans import CHEAP_GAP, read_box
from dosna_like.formats.hdf5.metadata import as_text
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source

_T = TypeVar("_T")

_SMALL_CHUNK = 8 * KIB  # A smaller one is decoded sooner than the interpreter passes to another thread.
_RECORDS_AT_ONCE = 64 * MIB


class Column(NamedTuple):
    """It only names its arrays, so all tables of one layout share it."""

    key: str
    """The array that has an entry for each row."""
    field: tuple[str, ...] = ()
    """The member that is meant, perhaps a nested one, if that array has a compound type."""
    values: "Column | None" = None
    """What the rows of a ragged column consist of. The array `key` then holds where each row ends."""
    extents: bool = False
    """True if it holds the `first` value of each row and their number `N` instead, as in larcv3."""
    mask: str = ""
    """The array that tells which values are missing, if any may be."""
    encoded: str = ""
    """The group that tells how to decode the bytes of each row, if they are encoded."""
    refusal: str = ""
    """Why the column, though it is listed, cannot be read."""

    @property
    def values_key(self) -> str | None:
        """The array that holds this column's values and no others."""
        if self.values:
            return self.values.values_key
        return None if self.field or self.refusal else self.key


class StoredColumns(Contents):
    """A column is first looked at when it is used."""

    columns: Mapping[str, Column]

    @abstractmethod
    def source(self, key: str) -> Source:
        """One of the arrays."""

    def holds_flags(self, column: Column) -> bool:
        """Whether its integers stand for Booleans."""
        return False

    def decoded(self, column: Column, encoded: Ragged, read: Callable[[str], Array]) -> Values:
        """What the bytes of some rows stand for. `read` gives the same rows of another array."""
        raise NotImplementedError

    def length_of(self, column: Column) -> int:
        if column.refusal:
            raise ValueError(f"cannot read {column.key!r} of {self.name}: {column.refusal}")
        shape = self.source(column.key).layout.shape
        return shape[0] if shape else -1

    def _column(self, name: str) -> Column:
        column = self.columns[name]
        try:
            length = self.length_of(column)
        except DatasetNotFoundError as error:  # The layout may be that of an earlier file.
            raise DatasetNotFoundError(
                f"column {name!r} of {self.name} is missing, or unlike in other files: {error}"
            ) from None
        if length != self.length:
            raise ValueError(
                f"column {name!r} of {self.name} has {length} rows, but the others have {self.length}"
            )
        return column

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        reading = _Reading(self, self.useful_threads(names, threads), cache)
        return {name: reading.take(self._column(name), rows) for name in names}

    def read_into(self, name: str, rows: Rows, out: Array, threads: int, cache: ChunkCache) -> bool:
        column = self._column(name)
        if column.values or column.field or column.mask or self.holds_flags(column):
            return False
        layout = self.source(column.key).layout
        if layout.dtype != out.dtype or layout.shape[1:] != out.shape[1:]:
            return False
        _Reading(self, threads, cache).rows_of(column.key, rows, out)
        return True

    def cost(self, names: Sequence[str]) -> ReadCost:
        return together([self.column_cost(self._column(name)) for name in names])

    def column_cost(self, column: Column) -> ReadCost:
        source = self.source(column.key)
        layout, decodes = source.layout, source.decodes
        row_bytes: float = math.prod(layout.shape[1:]) * layout.dtype.itemsize
        rows = layout.chunks[0]
        if column.values:
            mean = self.length_of(column.values) / max(1, self.length_of(column))
            inner = self.column_cost(column.values)
            decodes, row_bytes = decodes or inner.decodes, row_bytes + mean * inner.row_bytes
            # Rows straddle the chunks of their values. Over four chunks, that wastes at most a quarter.
            rows = math.ceil(4 * inner.rows / mean) if mean else rows
        return ReadCost(decodes, row_bytes, rows, not decodes or rows * row_bytes >= _SMALL_CHUNK)


class _Reading:
    """One read of stored columns. Those that share an array, such as the fields of a record, read it once."""

    def __init__(self, part: StoredColumns, threads: int, cache: ChunkCache) -> None:
        self._part, self._threads, self._cache = part, threads, cache
        self._done: dict[tuple[object, int], tuple[Rows, Any]] = {}

    def take(self, column: Column, rows: Rows) -> Values:
        """The caller's own copy of these rows."""
        if values := column.values:
            count = self._part.length_of(values)
            inner, offsets = self._once((column.key, count), rows, lambda: self._spans(column, values, rows))
            own = unchecked(self.take(values, inner), offsets.copy())
            if column.encoded:
                return self._part.decoded(column, own, lambda key: self.rows_of(key, rows))
            return own
        found = self._field(column, rows) if column.field else _unpacked(self.rows_of(column.key, rows))
        if self._part.holds_flags(column):
            found = ragged.map_innermost(lambda flags: flags.astype(bool), found)
        return masked(np.asarray(found), self.rows_of(column.mask, rows)) if column.mask else found

    def rows_of(self, key: str, rows: Rows, out: Array | None = None) -> Array:
        source, cache = self._part.source(key), self._cache
        shape = source.layout.shape
        if out is None:
            out = np.empty((len(rows), *shape[1:]), source.layout.dtype)
        if not out.size:
            return out
        if isinstance(rows, range):
            region = slice(rows.start, rows.stop), *whole(shape[1:])
            read_region(through(source, cache), region, out, self._threads)
        else:
            is_short = cache.private and not source.decodes and out.nbytes < len(rows) * CHEAP_GAP
            view = kept_whole if is_short and np.ptp(rows) > 2 * len(rows) else through
            take_rows(view(source, cache), rows, out, self._threads)
        return out

    def _once(self, what: object, rows: Rows, read: Callable[[], _T]) -> _T:
        if (what, id(rows)) not in self._done:
            self._done[what, id(rows)] = rows, read()  # Holding the rows keeps their id unique.
        result: _T = self._done[what, id(rows)][1]
        return result

    def _field(self, column: Column, rows: Rows) -> Values:
        def picked(records: Array) -> Values:
            for name in column.field:
                if name not in (records.dtype.names or ()):
                    field, place = ".".join(column.field), column.key or "its records"
                    raise ValueError(f"{self._part.name} has no field {field!r} in {place}")
                records = records[name]
            return _unpacked(records.copy())

        layout = self._part.source(column.key).layout
        if len(rows) <= (step := max(1, _RECORDS_AT_ONCE // layout.dtype.itemsize)):
            return picked(self._once(column.key, rows, lambda: self.rows_of(column.key, rows)))
        # The records may be far larger than the field, so they pass through in ascending batches.
        order, (piece,) = contents.split(rows, np.array([0, layout.shape[0]]))
        batches = (piece.rows[start : start + step] for start in range(0, len(rows), step))
        values = ragged.concatenate([picked(self.rows_of(column.key, own)) for own in batches])
        return contents.unsorted(values, order)

    def _spans(self, column: Column, values: Column, rows: Rows) -> tuple[Rows, Array]:
        starts, stops = (self._extents if column.extents else self._ends)(column.key, rows)
        count = self._part.length_of(values)
        if len(rows) and (starts.min() < 0 or stops.max() > count or (stops < starts).any()):
            raise CorruptDataError(
                f"in {self._part.name}, {column.key} points outside {values.key}, or runs backwards"
            )
        return spanned(starts, stops)

    def _extents(self, key: str, rows: Rows) -> tuple[Array, Array]:
        first, count = (np.asarray(self.take(Column(key, (x,)), rows), np.int64) for x in ("first", "N"))
        return first, first + count

    def _ends(self, key: str, rows: Rows) -> tuple[Array, Array]:
        """A row starts where the one before it ends. Both are read at once, so no chunk is decoded twice."""
        if isinstance(rows, range):
            ends = self.rows_of(key, range(max(0, rows.start - 1), rows.stop))
            ends = np.concatenate([np.zeros(0 if rows.start else 1, int), ends], dtype=int, casting="unsafe")
            return ends[:-1], ends[1:]
        both = self.rows_of(key, np.concatenate([np.maximum(rows - 1, 0), rows]))
        starts, stops = both.astype(np.int64).reshape(2, -1)
        return np.where(rows > 0, starts, 0), stops


def _unpacked(values: Array) -> Values:
    """h5py gives an array for each row of a variable-length type. Those become one Ragged."""
    base = h5py.check_vlen_dtype(values.dtype)
    if not isinstance(base, np.dtype) or values.ndim != 1:
        return values
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return unchecked(np.concatenate([np.empty(0, base), *values[lengths > 0]]), offsets_of(lengths))


class GivenColumn(NamedTuple):
    """A user's column, as an array, a dataset or a Ragged."""

    name: str
    values: Any
    attrs: Mapping[str, Any] = {}
    """With its units."""


class GivenColumns(StoredColumns):
    """Datasets, arrays and Ragged."""

    def __init__(self, given: Sequence[GivenColumn]) -> None:
        self._slots: dict[str, Slot] = {}
        self._attrs = distinctly((column.name, column.attrs) for column in given)
        self.columns = {column.name: self._hold(column.name, column.values) for column in given}
        lengths = {name: self.length_of(column) for name, column in self.columns.items()}
        self.length, self.names = common_length(lengths, self.name), list(lengths)

    def _hold(self, name: str, data: Any, depth: int = 0) -> Column:
        key = repr(name) + (f", at depth {depth}" if depth else "")
        if isinstance(data, Ragged):
            self._slots[key] = slot_of(data.offsets[1:])
            return Column(key, values=self._hold(name, data.values, depth + 1))
        if np.ma.isMaskedArray(data):
            self._slots[mask := f"the mask of {key}"] = slot_of(np.ma.getmaskarray(data))
            return self._hold(name, _under_mask(data), depth)._replace(mask=mask)
        self._slots[key] = column_slot(without_padding(data) if isinstance(data, list) and data else data)
        if not self.source(key).layout.shape:
            raise ValueError(f"column {name!r} has no rows: it is a single value")
        return Column(key)

    def source(self, key: str) -> Source:
        return self._slots[key].get()

    def units(self, name: str) -> str:
        return self._attrs[name].get("units") or units_of(self.source(self.columns[name].values_key or ""))

    def attrs(self, path: str) -> Attrs:
        return {name: value for name, value in self._attrs.get(path, {}).items() if name != "units"}

    def dependencies(self) -> Iterator[tuple[str, object]]:
        return ((key, self.source(key)) for key in sorted(self._slots))


def _under_mask(values: Any) -> Array:
    """Masked objects become empty text, since a column's kind is told from all of them."""
    if values.dtype != object:
        return np.asarray(values)
    present = values.compressed()
    return np.asarray(values.filled(b"" if len(present) and text_kind(present) == "bytes" else ""))


def units_of(source: Source) -> str:
    try:
        return as_text(source.attr("units"))
    except KeyError:
        return ""


def column_slot(data: Any) -> Slot:
    """A dataset's own slot, so that the table follows it when it is replaced, unless it grows."""
    if not isinstance(data, Expression):
        return slot_of(data)
    if _reduces_over_rows(data._slot.get()):
        raise ValueError(
            f"every row of {data.name!r} needs the same lazy reduction, scan, sort or transform, "
            "which each read would repeat; "
            "compute that first, as in x - x.mean(), or persist the expression"
        )
    return Slot(data.name, data._reading.get()) if data._slot.grows else data._reading


def _reduces_over_rows(source: Source) -> bool:
    """Whether its first and last row need the same part of a reduction, the same lines, or a shuffle."""
    shape = source.layout.shape
    has_rows = bool(shape) and shape[0] > 1 and all(shape)
    if has_rows and needed_whole(source, outermost=True):
        return True
    if not has_rows or not any(isinstance(node, AlongAxes | Lines) for node in graph(source)):
        return False
    first, last = (demands(source, (slice(row, row + 1), *whole(shape[1:]))) for row in (0, shape[0] - 1))
    pairs = ((a, b) for a, b in zip(first, last, strict=True) if a.boxes and b.boxes)
    return any(
        isinstance(a.node, AlongAxes | Lines) and _computed_for(a) == _computed_for(b) for a, b in pairs
    )


def _computed_for(demand: Demand) -> list[Region]:
    node = demand.node
    return [
        enclosing(box, node.tile, node.layout.shape) if isinstance(node, Lines) else box
        for box in demand.boxes
    ]


class FileBytes(Source):
    """A whole file as it was opened, for comparing the copies that hosts have of it."""

    def __init__(self, file: File) -> None:
        self._file, size = file, file.marks.signature[0]
        self.layout = Layout((size,), np.dtype(np.uint8), (size,), np.uint8(0))

    def read_into(self, region: Region, out: Array) -> None:
        read_box(self._file.open().read_into, 0, self.layout.shape, region, out)

    def origin(self) -> str:
        return self._file.origin

    def stamp(self) -> str:
        return str(self._file.signature())
