"""Parquet files, read by row groups, with what pandas, Spark and Hive mean by their metadata and folders."""

import contextlib
import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table.contents import Attrs, Contents, Piece, ReadCost, read_pieces, split
from dosna_like._table.formats import arrow
from dosna_like._table.formats.arrow import Leaf, from_arrow, pyarrow
from dosna_like._table.ragged import Columns, Rows, as_array, offsets_of
from dosna_like._table.stored import FileBytes
from dosna_like.base import host
from dosna_like.base.errors import CorruptDataError, require
from dosna_like.base.grid import KIB
from dosna_like.formats import paths
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.io.files import File

ENDINGS = ".parquet", ".pq"
_BATCH_BYTES = 256 * KIB
_TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_Readers: TypeAlias = list[tuple["_View", Any]]
"""Holds the reader that the columns of one read share, since opening it takes time for every column."""


def is_parquet(file: File) -> bool:
    head = file.open().read(0, 4)
    if head == b"PARE":
        raise ValueError(
            f"{file.path} is an encrypted Parquet file; read it with pyarrow, and pass that table"
        )
    return head == b"PAR1"


def is_marker(path: str) -> bool:
    """Whether it is one of the files without rows that Spark and Dask leave beside their parts."""
    name = os.path.basename(path)
    return name in ("_SUCCESS", "_metadata", "_common_metadata") or name.startswith(
        ("_started_", "_committed_")
    )


def files_under(folder: str) -> list[str]:
    """As in Spark and Arrow, names that begin with a dot or an underscore do not count."""
    found = []
    for place, folders, names in os.walk(folder, followlinks=True):
        for log in _TRANSACTION_LOGS.keys() & folders:
            raise ValueError(
                f"{place} is a table of {_TRANSACTION_LOGS[log]}, whose files also hold deleted rows; "
                "pass the list of its current files"
            )
        folders[:] = [name for name in folders if name[0] != "." and (name[0] != "_" or "=" in name)]
        found += [os.path.join(place, name) for name in names if name[0] not in "._"]
    if not found or not all(is_parquet(File(path)) for path in found[:1]):
        raise IsADirectoryError(
            f"{folder} is no folder of Parquet files; name its files, as in '{folder}/*.h5'"
        )
    return paths.in_natural_order(found)


def folder_columns(files: Sequence[str]) -> list[dict[str, Any]]:
    """For each file, Arrow's scalars for the folders like `run=1` that it lies in."""
    above = (reversed(os.path.dirname(os.path.abspath(path)).split(os.sep)) for path in files)
    named = ["/".join([*itertools.takewhile(lambda name: "=" in name[1:], own)][::-1]) for own in above]
    if not any(named):
        return [{} for _ in files]
    pa, dataset = pyarrow(), require("pyarrow.dataset", "reading partitioned Parquet", extra=None)
    as_text = pa.schema(
        {name.partition("=")[0]: pa.string() for own in named for name in own.split("/") if name}
    )
    parse = dataset.partitioning(as_text, flavor="hive").parse
    found = [dataset.get_partition_keys(parse(f"{own}/")) for own in named]
    columns = {name: pa.array([own.get(name) for own in found], pa.string()) for name in as_text.names}
    for name, column in columns.items():
        with contextlib.suppress(pa.ArrowInvalid):
            columns[name] = column.cast(pa.int64())
    return [{name: column[number] for name, column in columns.items()} for number in range(len(files))]


def unify(parts: Sequence["ParquetPart"]) -> None:
    """Give each field a type that holds its values in all files, if Arrow knows one.

    pandas chooses a type for each file: floats for integers with a gap, and none if all are missing.
    """
    pa, kinds = pyarrow(), dict[str, dict[Any, None]]()
    for part in [part for part in parts if part.length] or parts:
        for field in part.schema:
            is_coded = pa.types.is_dictionary(field.type)
            kinds.setdefault(field.name, {})[field.type.value_type if is_coded else field.type] = None
    common, unlike = {}, set()
    for name, own in ((name, own) for name, own in kinds.items() if len(own) > 1):
        try:
            schemas = [pa.schema({name: kind}) for kind in own]
            common[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:  # Reading the column will name two files that have types.
            common[name] = next(kind for kind in own if kind != pa.null())
            unlike.add(name)
    for part in parts if common else ():
        typed = {field.name for field in part.schema if field.type != pa.null()}
        part.convert_to({name: kind for name, kind in common.items() if name not in unlike & typed})


class _View(Overlay):
    def read(self, size: int = -1) -> bytes:
        """Without the two copies that the base class would make."""
        data = self.get(self.tell(), self.size if size < 0 else size)
        self.seek(len(data), os.SEEK_CUR)
        return data


class ParquetPart(Contents):
    """The rows of one file. Its row groups count as chunks. `constants` are the same in every row."""

    file: File

    def __init__(self, file: File, constants: Mapping[str, Any] = {}, kinds: Mapping[str, Any] = {}) -> None:
        self.file, self.name, self._signature = file, file.path, file.signature()
        self._options: dict[str, Any] = {"pre_buffer": False, "page_checksum_verification": True}
        self._token = object()  # For the cache, which must not keep the file open.
        with self._opened([]) as reader:
            self._options["metadata"] = metadata = reader.metadata
        if (metadata.created_by or "").startswith("parquet-mr"):  # Spark's years overflow nanoseconds.
            self._options["coerce_int96_timestamp_unit"] = "us"
        with self._opened([]) as reader:
            self.schema = reader.schema_arrow
        self._groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        if any(group.num_columns and group.column(0).file_path for group in self._groups):
            raise ValueError(f"{file.path} only describes other Parquet files; open those, or their folder")
        self._starts = offsets_of(np.array([group.num_rows for group in self._groups], np.int64))
        self.length = int(self._starts[-1])
        self._constants = {name: x for name, x in constants.items() if name not in self.schema.names}
        self._ranges, self._unnamed, self._frame_units = _of_pandas(self.schema, self.length)
        self.convert_to(kinds)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetPart, (self.file, self._constants, self._kinds)

    def convert_to(self, kinds: Mapping[str, Any]) -> None:
        """Read some fields in other types than they are stored in."""
        self._kinds = kinds
        self._fields = {x.name: x.with_type(kinds.get(x.name, x.type)) for x in self.schema}
        stored = (field for name, field in self._fields.items() if name not in self._unnamed)
        found = [*(Leaf((x,), {}) for x in self._ranges), *arrow.leaves(stored)]
        found += [Leaf((name,), {}) for name in self._constants]
        self._columns = {".".join(leaf.path): leaf for leaf in found}
        if len(self._columns) < len(found) or len(self._fields) < len(self.schema):
            raise ValueError(f"{self.name} has two columns of the same name")
        self.names = list(self._columns)

    @contextlib.contextmanager
    def _opened(self, readers: _Readers, **options: Any) -> Iterator[Any]:
        purpose = f"reading {self.file.path}"
        pa, parquet = pyarrow(purpose), require("pyarrow.parquet", purpose, extra=None)
        if (signature := self.file.signature())[0] < self._signature[0]:
            raise self.file.open().truncated(self._signature[0])
        if signature != self._signature:
            raise OSError(f"{self.file.path} has changed since it was opened; open it again")
        view = readers[0][0] if readers else _View(self.file.open().read, self._signature[0])
        try:
            if not readers:
                readers.append((view, parquet.ParquetFile(view, **self._options, **options)))
            yield readers[0][1]
        except (pa.ArrowInvalid, OSError) as error:
            raise CorruptDataError(f"{self.name} is damaged, or is not a Parquet file: {error}") from None
        if view.short_reads:  # Their zeros can pass for values.
            raise self.file.open().truncated(self._signature[0])

    def _decoded(self, number: int, field: str, cache: ChunkCache, readers: _Readers) -> Any:
        def decode() -> Any:
            with self._opened(readers) as reader:
                found = reader.read_row_group(number, [field], use_threads=False)
            return self._converted(found, field)

        return cache.load((self._token, number, field), decode)

    def _converted(self, found: Any, field: str) -> Any:
        return arrow.contiguous(arrow.table_of(found, pyarrow().schema([self._fields[field]]))[0])

    def _streamed(self, number: int, field: str, rows: range) -> Any:
        """Some rows of a row group that is too large to hold. Those before them are decoded and dropped."""
        (length, sizes), batches, start = self._largest_group, [], 0
        step = max(1, length * _BATCH_BYTES // sizes[field])
        with self._opened([], buffer_size=_BATCH_BYTES) as reader:
            for batch in reader.iter_batches(step, [number], [field], use_threads=False):
                if start + len(batch) > rows.start:
                    batches.append(batch[max(0, rows.start - start) : rows.stop - start])
                if (start := start + len(batch)) >= rows.stop:
                    break
        return self._converted(pyarrow().Table.from_batches(batches), field)

    def _array(self, field: str, piece: Piece, cache: ChunkCache, readers: _Readers) -> Any:
        """A few rows do not keep their whole row group in memory."""
        pa, own = pyarrow(), piece.own_rows
        if field in self._constants:
            return pa.repeat(self._constants[field], len(own))
        if index := self._ranges.get(field):
            return pa.array(index[0] + index[1] * as_array(piece.rows))
        if not len(own):
            return pa.nulls(0, self._fields[field].type)
        if isinstance(own, range) and (limit := host.memory_setting()):
            is_part = len(own) < self._groups[piece.number].num_rows
            if is_part and self._largest_group[1][field] > limit // 32:
                return self._streamed(piece.number, field, own)
        whole = self._decoded(piece.number, field, cache, readers)
        if not isinstance(own, range):
            return whole.take(own)
        return whole if len(own) == len(whole) else pa.concat_arrays([whole[own.start : own.stop]])

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        def read_group(piece: Piece) -> Columns:
            found: Columns = {}
            readers: _Readers = []
            for field, run in itertools.groupby(names, lambda name: self._columns[name].path[0]):
                array = self._array(field, piece, cache, readers)
                for name in run:
                    what = f"column {name!r} of {self.name}"
                    found[name] = from_arrow(what, array, self._columns[name].path[1:])
            return found

        if not len(rows):
            return read_group(Piece(range(0), slice(0), 0))
        return read_pieces(read_group, rows, self._starts, threads)

    def arrow(self, names: Sequence[str], rows: range) -> dict[str, Any]:
        """Only numbers and text."""
        pa, found = pyarrow(), {}
        readers: _Readers = []
        pieces = split(rows, self._starts)[1] or [Piece(range(0), slice(0), 0)]
        for name in (name for name in names if name in self._fields):
            kind = self._fields[name].type
            if arrow.is_text(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
                array = pa.chunked_array([self._array(name, x, shared_cache, readers) for x in pieces])
                if arrow.is_text(kind):
                    is_str = kind in (pa.string(), pa.large_string())
                    found[name] = array.cast(pa.large_string() if is_str else pa.large_binary())
                elif not array.null_count or pa.types.is_integer(kind):
                    found[name] = array
        return found

    def cost(self, names: Sequence[str]) -> ReadCost:
        if not self.length:
            return ReadCost()
        rows, sizes = self._largest_group
        fields = {self._columns[name].path[0] for name in names}
        return ReadCost(True, sum(sizes[field] for field in fields) / rows, rows)

    @functools.cached_property
    def _largest_group(self) -> tuple[int, Counter[str]]:
        """Its rows, and the bytes under each path."""
        group, sizes = self._groups[np.diff(self._starts).argmax()], Counter[str]()
        for chunk in map(group.column, range(group.num_columns)):
            for path in itertools.accumulate(chunk.path_in_schema.split("."), "{}.{}".format):
                sizes[path] += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
        return group.num_rows, sizes

    def units(self, name: str) -> str:
        return str(self._columns[name].attrs.get("units") or self._frame_units.get(name, ""))

    def attrs(self, path: str) -> Attrs:
        found = self._columns[path].attrs if path in self._columns else {}
        found = found if path else arrow.attrs_in(self.schema.metadata)
        return {name: value for name, value in found.items() if name != "units"}

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield self.name, FileBytes(self.file)
        if self._constants:
            yield f"the folders of {self.name}", {name: x.as_py() for name, x in self._constants.items()}


def _of_pandas(schema: Any, length: int) -> tuple[dict[str, tuple[int, int]], set[str], dict[str, Any]]:
    """The start and step of a named RangeIndex, the fields of unnamed indexes, and `attrs["units"]`.

    Metadata that another tool has carried over to other rows is ignored, as pyarrow does.
    """
    ranges, unnamed, units = {}, set(), {}
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        for index in schema.pandas_metadata["index_columns"]:
            if isinstance(index, str):
                names = {column["field_name"]: column["name"] for column in schema.pandas_metadata["columns"]}
                unnamed |= {index} if names[index] is None else set()
                continue
            name, span = index["name"], range(index["start"], index["stop"], index["step"])
            if name is not None and str(name) not in schema.names and len(span) == length:
                ranges[str(name)] = span.start, span.step
    with contextlib.suppress(LookupError, TypeError, ValueError):
        units = dict(json.loads(schema.metadata[b"PANDAS_ATTRS"])["units"])
    return ranges, unnamed, units
