"""One Parquet file from all ranks.

pyarrow encodes each block as a file in memory. Its pages go to their place in the real file, and its row
groups into the footer, with their offsets moved.
"""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dosna_like._table.contents import Attrs
from dosna_like._table.formats import arrow, thrift
from dosna_like._table.formats.scanning import Scan
from dosna_like.base.errors import require
from dosna_like.io.coherence import JointFile

_GROUP_ROWS = 1 << 17  # A reader decodes a whole row group, and gives each to one thread.
_MAGIC = b"PAR1"
_SAMPLE = 1024
# The numbers of fields in parquet.thrift: of FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_NUM_ROWS, _ROW_GROUPS = 3, 4
_COLUMNS, _GROUP_OFFSET, _ORDINAL = 1, 5, 7
_CHUNK_OFFSET, _META_DATA = 2, 3
_PAGE_OFFSETS = 9, 10, 11


class _Encoded(NamedTuple):
    pages: memoryview
    footer: thrift.Struct

    @property
    def nbytes(self) -> int:
        return len(self.pages)


def write(scan: Scan, file: JointFile, described: Mapping[str, Attrs], compression: str | None) -> None:
    """Collective."""
    require("pyarrow.parquet", "writing Parquet", extra=None)
    group, blocks, schema = scan.job.group, scan.blocks(), arrow.schema_of(scan.empty, described)
    end, row_groups = len(_MAGIC), dict[int, list[bytes]]()

    def encode(number: int) -> Iterator[_Encoded]:
        yield _encoded(scan.arrow(blocks[number], schema), compression)

    def place(done: list[tuple[int, _Encoded]]) -> None:
        nonlocal end
        sizes = group.fold({number: block.nbytes for number, block in done}, dict.__or__)
        starts = {}
        for number in sorted(sizes):
            starts[number], end = end, end + sizes[number]
        for number, block in done:
            file.write(starts[number], block.pages)
            own = block.footer[_ROW_GROUPS][1][1]
            row_groups[number] = [thrift.encode(_moved(x, starts[number] - len(_MAGIC))) for x in own]

    scan.in_rounds(encode, len(blocks), place)
    if everyone := group.gather(row_groups):
        ordered = sorted(block for own in everyone for block in own.items())
        footer = _encoded(schema.empty_table(), compression).footer
        footer[_NUM_ROWS] = thrift.I64, scan.contents.length if len(schema) else 0
        footer[_ROW_GROUPS] = thrift.LIST, (thrift.STRUCT, [each for _, own in ordered for each in own])
        data = thrift.encode(footer)
        file.write(0, _MAGIC)
        file.write(end, data + struct.pack("<I", len(data)) + _MAGIC)


def _encoded(table: Any, compression: str | None) -> _Encoded:
    pa, parquet = arrow.pyarrow(), require("pyarrow.parquet", "writing Parquet", extra=None)
    options = {"compression": compression or "none", "use_dictionary": list(_repetitive(table))}
    with parquet.ParquetWriter(sink := pa.BufferOutputStream(), table.schema, **options) as writer:
        if count := -(-len(table) // _GROUP_ROWS):
            writer.write_table(table, -(-len(table) // count))
    data = memoryview(sink.getvalue()).cast("B")
    start = len(data) - 8 - struct.unpack_from("<I", data, len(data) - 8)[0]
    return _Encoded(data[len(_MAGIC) : start], thrift.decode(bytes(data[start:-8])))


def _repetitive(table: Any) -> Iterator[str]:
    """The columns that gain by a dictionary. For others, it takes ten times as long to write, in vain."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        sample = arrow.contiguous(column[:_SAMPLE])
        while hasattr(sample, "flatten"):
            name, sample = f"{name}.list.element", sample.flatten()[:_SAMPLE]
        with contextlib.suppress(NotImplementedError):
            if len(sample.unique()) <= 0.8 * len(sample):
                yield name


def _moved(row_group: thrift.Struct, distance: int) -> thrift.Struct:
    def move(fields: thrift.Struct, *numbers: int) -> None:
        for number in numbers:
            if offset := fields.get(number, (0, 0))[1]:
                fields[number] = thrift.I64, offset + distance

    row_group.pop(_ORDINAL, None)
    move(row_group, _GROUP_OFFSET)
    for chunk in row_group[_COLUMNS][1][1]:
        move(chunk, _CHUNK_OFFSET)
        move(chunk[_META_DATA][1], *_PAGE_OFFSETS)
    return row_group
