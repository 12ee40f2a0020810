"""All that the loader needs of a table."""

import numpy as np

from dosna_like._execute.identity import values_crc
from dosna_like._execute.job import Job
from dosna_like._graph.chunked import ChunkCache
from dosna_like._table.contents import ReadCost
from dosna_like._table.ragged import Columns, Ragged, Rows, Values, as_array, compose
from dosna_like._table.table import Table
from dosna_like.base.grid import Array


class RowReader:
    """Reads a table's rows by their entry numbers, from any thread."""

    def __init__(self, table: Table) -> None:
        self.table, self._contents = table, table._contents
        self.names, self.context = table.columns, table._context
        self.entries: Rows = table._rows
        """The entry number of each row of the table."""
        self.entry_count = self._contents.length
        """The rows that the table was selected from."""

    def __len__(self) -> int:
        return len(self.entries)

    def read(self, entries: Rows, cache: ChunkCache) -> Columns:
        """Every column at these entries, as the caller's own arrays. It starts no thread."""
        return self._contents.read(self.names, entries, 1, cache)

    def index(self, entries: Rows) -> Array:
        """What `Table.index` gives for these. It differs once a selection has been given new arrays."""
        return np.array(as_array(compose(self.table._numbers, entries)))

    def cost(self) -> ReadCost:
        """What it costs to read a row."""
        return self._contents.cost(self.names)

    def chunk_numbers(self) -> Array:
        """A number for each row, which is equal for rows that share the chunks that cost most to read."""
        return self._contents.chunk_numbers(self.names, self.entries)

    def checksums(self, count: int) -> dict[str, int]:
        """Of each column's values in so many rows, which are spread evenly from the first to the last."""
        rows = range(count) if count == len(self) else np.linspace(0, len(self) - 1, count).astype(np.int64)
        columns = self.read(compose(self.entries, rows), ChunkCache(0))
        return {name: _checksum(values) for name, values in columns.items()}

    def check_same(self, job: Job) -> None:
        """Raise unless all ranks have the same data. Collective."""
        self.table._check_same(job, 'pass comm="self"')


def _checksum(values: Values) -> int:
    if isinstance(values, Ragged):
        return values_crc(values.lengths.astype("<i8"), _checksum(values.values))
    return values_crc(values)
