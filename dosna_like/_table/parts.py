"""Contents whose columns are made of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from dosna_like._base.errors import DatasetNotFoundError
from dosna_like._base.grid import KIB, Array
from dosna_like._dataset.readable import slot_of
from dosna_like._dataset.slots import Slot
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table.columns import Column, Grain, Nested, Part, Plain, Reading
from dosna_like._table.contents import Contents, column_slot, common_length, together
from dosna_like._table.ragged import Ragged, Rows, Values
from dosna_like._table.text import without_padding
from dosna_like.formats.hdf5.metadata import as_text
from dosna_like.storage import Source

_SMALL_CHUNK = 8 * KIB  # A smaller one is decoded sooner than the interpreter passes to another thread.


class StoredColumns(Contents, Part):
    """A column is first looked at when it is used."""

    columns: Mapping[str, Column]

    def _column(self, name: str) -> Column:
        column = self.columns[name]
        try:
            length = column.length(self)
        except DatasetNotFoundError as error:  # The layout may be that of an earlier file.
            raise DatasetNotFoundError(
                f"column {name!r} of {self.name} is missing, or unlike in other files: {error}"
            ) from None
        if length != self.length:
            raise ValueError(
                f"column {name!r} of {self.name} has {length} rows, but the others have {self.length}"
            )
        return column

    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        reading = Reading(self, threads if threads > 1 and self.suits_threads(names) else 1, cache)
        return {name: self._column(name).take(reading, rows) for name in names}

    def read_into(self, name: str, rows: Rows, out: Array, threads: int, cache: ChunkCache) -> bool:
        column = self._column(name)
        if not isinstance(column, Plain) or self.holds_flags(column.key):
            return False
        layout = self.source(column.key).layout
        if layout.dtype != out.dtype or layout.shape[1:] != out.shape[1:]:
            return False
        Reading(self, threads, cache).rows_of(column.key, rows, out)
        return True

    def grain(self, names: Sequence[str]) -> Grain:
        return together([self._column(name).grain(self) for name in names])

    def suits_threads(self, names: Sequence[str]) -> bool:
        grain = max((self._column(name).grain(self) for name in names), default=None)
        return not grain or not grain.decodes or grain.rows * grain.row_bytes >= _SMALL_CHUNK


class HeldPart(StoredColumns):
    """Datasets, arrays and Ragged. `units` has those of the columns that cannot tell their own."""

    def __init__(self, given: Mapping[str, Any], units: Mapping[str, str]) -> None:
        self._slots: dict[str, Slot] = {}
        self._units = units
        self.columns = {name: self._hold(name, data) for name, data in given.items()}
        lengths = {name: column.length(self) for name, column in self.columns.items()}
        self.length, self.names = common_length(lengths, self.name), list(given)

    def _hold(self, name: str, data: Any, depth: int = 0) -> Column:
        key = repr(name) + (f", at depth {depth}" if depth else "")
        if isinstance(data, Ragged):
            self._slots[key] = slot_of(data.offsets[1:])
            return Nested(key, self._hold(name, data.values, depth + 1))
        self._slots[key] = column_slot(without_padding(data) if isinstance(data, list) and data else data)
        if not self.source(key).layout.shape:
            raise ValueError(f"column {name!r} has no rows: it is a single value")
        return Plain(key)

    def source(self, key: str) -> Source:
        return self._slots[key].get()

    def units(self, name: str) -> str:
        key = self.columns[name].values_key
        try:
            return self._units.get(name) or as_text(self.source(key).attr("units") if key else "")
        except KeyError:
            return ""

    def held(self) -> dict[str, Source]:
        return {key: self._slots[key].get() for key in sorted(self._slots)}
