"""Parquet files, read by row groups and written a block at a time."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._graph.chunked import ChunkCache
from dosna_like._table.contents import Contents, Piece, ReadCost, read_pieces
from dosna_like._table.formats.conversions import arrow_leaves, from_arrow, pyarrow, to_arrow
from dosna_like._table.formats.draft_file import DraftFile
from dosna_like._table.ragged import Columns, Rows, as_array, offsets_of
from dosna_like._table.stored import FileBytes
from dosna_like.base.errors import CorruptDataError, require
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.io.files import File

ENDINGS = ".parquet", ".pq"
_GROUP_ROWS = 1 << 17  # A reader decodes a whole row group, and gives each to one thread.


def is_parquet(file: File) -> bool:
    return file.open().read(0, 4) == b"PAR1"


def write(path: str, blocks: Iterable[Columns], units: Mapping[str, str], compression: str | None) -> None:
    """There must be at least one block, which may have no rows."""
    parquet = require("pyarrow.parquet", "writing Parquet", extra=None)
    with DraftFile(path) as draft, contextlib.ExitStack() as stack:
        writer = None
        for block in blocks:
            table = to_arrow(block, units)
            writer = writer or stack.enter_context(
                parquet.ParquetWriter(draft, table.schema, compression=compression or "none")
            )
            writer.write_table(table.cast(writer.schema), _GROUP_ROWS)
            draft.check()


class ParquetPart(Contents):
    """The rows of one file. Its row groups count as chunks."""

    file: File

    def __init__(self, file: File) -> None:
        self.file, self.name, self._signature = file, file.path, file.signature()
        self._metadata = None
        self._token = object()  # For the cache, which must not keep the file open.
        with self._opened() as (pa, reader):
            self._metadata, self._schema = reader.metadata, reader.schema_arrow
        found = list(arrow_leaves(pa, self._schema))
        self._columns = {".".join(path): (path, units) for path, units in found}
        if len(self._columns) < len(found):
            raise ValueError(f"{file.path} has two columns of the same name")
        self._groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        self._starts = offsets_of(np.array([group.num_rows for group in self._groups], np.int64))
        self.length, self.names = int(self._starts[-1]), list(self._columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetPart, (self.file,)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        purpose = f"reading {self.file.path}"
        pa, parquet = pyarrow(purpose), require("pyarrow.parquet", purpose, extra=None)
        if (signature := self.file.signature())[0] < self._signature[0]:
            raise self.file.open().truncated(self._signature[0])
        if signature != self._signature:
            raise OSError(f"{self.file.path} has changed since it was opened; open it again")
        view = Overlay(self.file.open().read, self._signature[0])
        try:
            yield pa, parquet.ParquetFile(view, metadata=self._metadata, pre_buffer=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise CorruptDataError(f"{self.name} is damaged, or is not a Parquet file: {error}") from None
        if view.short_reads:  # Their zeros can pass for values.
            raise self.file.open().truncated(self._signature[0])

    def _decoded(self, number: int, field: str, cache: ChunkCache) -> Any:
        def decode() -> Any:
            with self._opened() as (_, reader):
                return reader.read_row_group(number, [field], use_threads=False)[field].combine_chunks()

        return cache.load((self._token, number, field), decode)

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        pa, paths = pyarrow("reading Parquet"), {name: self._columns[name][0] for name in names}
        fields = dict.fromkeys(path[0] for path in paths.values())

        def converted(arrays: Mapping[str, Any]) -> Columns:
            return {
                name: from_arrow(pa, f"column {name!r} of {self.name}", arrays[path[0]], path[1:])
                for name, path in paths.items()
            }

        def read_group(piece: Piece) -> Columns:
            own = as_array(piece.own_rows)
            return converted({field: self._decoded(piece.number, field, cache).take(own) for field in fields})

        if not len(rows):
            return converted({field: pa.array([], self._schema.field(field).type) for field in fields})
        return read_pieces(read_group, rows, self._starts, threads)

    def cost(self, names: Sequence[str]) -> ReadCost:
        if not self._groups:
            return ReadCost()
        group, fields = self._groups[0], tuple(f"{self._columns[name][0][0]}." for name in names)
        chunks = (group.column(n) for n in range(group.num_columns))
        used = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(fields))
        nbytes = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in used)
        return ReadCost(True, nbytes / max(1, group.num_rows), max(1, group.num_rows))

    def units(self, name: str) -> str:
        return self._columns[name][1]

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield self.name, FileBytes(self.file)
