"""Writing a table in the LH5 layout, which the LEGEND packages read."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from dosna_like._table.formats.draft_file import DraftFile
from dosna_like._table.formats.hdf5 import ENDS, VALUES
from dosna_like._table.ragged import Columns, Ragged, Values, as_nested
from dosna_like._table.text import encoded, padding_wastes, string_lengths, text_kind
from dosna_like.base.errors import require
from dosna_like.base.grid import KIB, Array
from dosna_like.formats.hdf5.codecs import CODECS
from dosna_like.formats.hdf5.create import LIBVER
from dosna_like.formats.hdf5.overlay import deferred_interrupt

_CHUNK = 256 * KIB
_ANY_LENGTH: np.dtype[Any] = h5py.string_dtype("ascii")


def write(
    path: str, group: str, blocks: Iterable[Columns], units: Mapping[str, str], compression: str | None
) -> None:
    """`units` names every column. There must be at least one block, which may have no rows."""
    check_names(units)
    with table_file(path, group, compression) as file:
        for block in blocks:
            file.append(block)
        with deferred_interrupt():
            _label(table := file.table, units)
            while table != table.parent:
                table, member = table.parent, table.name.rpartition("/")[2]
                table.attrs["datatype"] = f"struct{{{member}}}"


@contextlib.contextmanager
def table_file(path: str, group: str, compression: str | None) -> Iterator["TableFile"]:
    """A new file with one table. It is complete when the block ends without an error."""
    if compression not in (None, "gzip"):
        require("hdf5plugin", f"writing a table with {compression}")
    with DraftFile(path) as draft:
        root = h5py.File(draft, "w", libver=LIBVER)
        try:
            yield TableFile(draft, root.require_group(group) if group.strip("/") else root, compression)
        finally:
            with deferred_interrupt():
                root.close()


class TableFile:
    """The table in an open file."""

    def __init__(self, draft: DraftFile, table: Any, compression: str | None) -> None:
        self._draft, self.table, self._compression = draft, table, compression
        self._text_bytes: dict[str, int] = {}

    def append(self, block: Mapping[str, Values]) -> None:
        """After an error, the columns may differ in length."""
        with deferred_interrupt():
            for name, column in block.items():
                key = name.replace(".", "/")
                self._append(key, as_nested(column) if isinstance(column, Ragged) else column)
                self._draft.check()

    def _append(self, key: str, values: Values) -> int:
        """Returns the number of rows that were there before."""
        datatype = _datatype(values)
        if isinstance(values, Ragged):
            self.table.require_group(key).attrs["datatype"] = datatype
            held = self._append(f"{key}/{VALUES}", values.values)
            return self._append(f"{key}/{ENDS}", values.offsets[1:] + held)
        data, dataset = _stored(values), self.table.get(key)
        held = start = 0 if dataset is None else len(dataset)
        if data.dtype.kind in "SO":
            dtype = self._text_type(key, data, dataset)
            data = data.astype(dtype)
            if dataset is not None and dataset.dtype != dtype:  # This block has longer strings.
                data = np.concatenate([dataset[...].astype(dtype), data], dtype=dtype)
                dataset, start = None, 0
                del self.table[key]
        if dataset is None:
            dataset = _create(self.table, key, data, self._compression)
            dataset.attrs["datatype"] = datatype
        dataset.resize(start + len(data), axis=0)
        dataset[start:] = data
        return held

    def _text_type(self, key: str, data: Array, dataset: Any) -> np.dtype[Any]:
        """Strings have a fixed width, unless a few long ones would make the column far larger."""
        before = np.dtype("S1") if dataset is None else dataset.dtype
        lengths = string_lengths(data)
        total = self._text_bytes[key] = self._text_bytes.get(key, 0) + int(lengths.sum())
        width = max(before.itemsize, data.itemsize if data.dtype.kind == "S" else int(lengths.max(initial=0)))
        count = data.size + (0 if dataset is None else dataset.size)
        # A string of variable length ends at its first zero byte.
        if before.hasobject or (padding_wastes(count, total, width) and b"\0" not in b"".join(data.flat)):
            return _ANY_LENGTH
        return np.dtype(f"S{width}")


def stored_form(values: Values) -> Values:
    """With text as bytes. Raises if LH5 cannot hold the column."""
    _datatype(values)
    if isinstance(values, Ragged):
        return Ragged(stored_form(values.values), values.offsets)
    return values if values.dtype == bool else _stored(values)


def check_names(names: Collection[str]) -> None:
    for name in names:
        nested = any(other.startswith(f"{name}.") for other in names)
        if nested or set(name) & set("/,{}\0") or "" in name.split("."):
            raise ValueError(
                f"LH5 cannot hold a column named {name!r}: a dot nests it, and / , {{ }} are reserved"
            )


def _label(table: Any, units: Mapping[str, str]) -> None:
    """Give the columns their units, and the table and those within it the list of their members."""
    nested: dict[str, dict[str, str]] = {}
    for name, unit in units.items():
        first, dot, rest = name.partition(".")
        if dot:
            nested.setdefault(first, {})[rest] = unit
        elif unit:
            table[name].attrs["units"] = unit
    members = dict.fromkeys(name.partition(".")[0] for name in units)
    table.attrs["datatype"] = f"table{{{','.join(members)}}}"
    for name, inner in nested.items():
        _label(table[name], inner)


def _datatype(values: Values) -> str:
    if isinstance(values, Ragged):
        return f"array<1>{{{_datatype(values.values)}}}"
    kinds = dict.fromkeys("iuf", "real") | dict.fromkeys("SUTO", "string") | {"b": "bool", "c": "complex"}
    if values.dtype.kind not in kinds:
        raise TypeError(
            f"LH5 cannot hold a column of {values.dtype}; give its fields as columns of their own"
        )
    shape = "array_of_equalsized_arrays<1,1>" if values.ndim == 2 else f"array<{values.ndim}>"
    return f"{shape}{{{kinds[values.dtype.kind]}}}"


def _stored(values: Array) -> Array:
    if text_kind(values):
        return np.asarray(encoded(values))
    if values.dtype.kind == "O":
        raise TypeError("LH5 cannot hold a column of Python objects other than strings")
    return values.view(np.uint8) if values.dtype == bool else values


def _create(parent: Any, key: str, data: Array, compression: str | None) -> Any:
    row = tuple(max(1, length) for length in data.shape[1:])
    rows = max(1, min(_CHUNK // (int(np.prod(row)) * data.itemsize), max(len(data), 1024)))
    options: dict[str, Any] = {"chunks": (rows, *row), "maxshape": (None,) * data.ndim}
    if compression and not data.dtype.hasobject:
        codec = "gzip" if compression == "gzip" else CODECS[compression].filter
        options |= {"compression": codec, "shuffle": True, "fletcher32": True}
    return parent.create_dataset(key, (0, *data.shape[1:]), data.dtype, **options)
