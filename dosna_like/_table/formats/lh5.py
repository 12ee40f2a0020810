"""Writing a table in the LH5 layout, which the LEGEND packages read."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from dosna_like._table.formats.draft_file import DraftFile
from dosna_like._table.formats.hdf5 import ENDS, VALUES
from dosna_like._table.ragged import Columns, Ragged, Values, as_nested
from dosna_like._table.text import encoded, padding_wastes, string_lengths, text_kind
from dosna_like.base.errors import require
from dosna_like.base.grid import KIB, Array
from dosna_like.base.interrupts import deferred_interrupt
from dosna_like.formats.hdf5.codecs import CODECS
from dosna_like.formats.hdf5.create import LIBVER

_CHUNK = 256 * KIB
_ANY_LENGTH: np.dtype[Any] = h5py.string_dtype("ascii")


def write(
    path: str, group: str, blocks: Iterable[Columns], units: Mapping[str, str], compression: str | None
) -> None:
    """`units` names every column. There must be at least one block, which may have no rows."""
    keys_of(units)
    with table_file(path, group, compression) as file:
        for block in blocks:
            file.append({name: block[name] for name in units})
        file.units = units


@contextlib.contextmanager
def table_file(path: str, group: str, compression: str | None) -> Iterator["TableFile"]:
    """A new file with one table. It is complete when the block ends without an error."""
    if compression not in (None, "gzip"):
        require("hdf5plugin", f"writing a table with {compression}")
    with DraftFile(path) as draft:
        root = h5py.File(draft, "w", libver=LIBVER)
        try:
            yield (file := TableFile(draft, root, group, compression))
            file.label()
        finally:
            with deferred_interrupt():
                root.close()


class TableFile:
    """The table in an open file."""

    def __init__(self, draft: DraftFile, root: Any, group: str, compression: str | None) -> None:
        self._draft, self._root, self._compression = draft, root, compression
        self._table = root.require_group(group) if group.strip("/") else root
        self.units: Mapping[str, str] = {}
        self._keys: dict[str, str] = {}
        self._text_bytes: dict[str, int] = {}

    def append(self, block: Mapping[str, Values]) -> None:
        """After an error, the columns may differ in length."""
        self._keys = self._keys or keys_of(block)
        with deferred_interrupt():
            for name, values in block.items():
                self._append(self._keys[name], as_nested(values) if isinstance(values, Ragged) else values)
                self._draft.check()

    def _append(self, key: str, values: Values) -> int:
        """Returns the number of rows that were there before."""
        datatype = _datatype(values)
        if isinstance(values, Ragged):
            self._table.require_group(key).attrs["datatype"] = datatype
            held = self._append(f"{key}/{VALUES}", values.values)
            return self._append(f"{key}/{ENDS}", values.offsets[1:] + held)
        data, dataset = _stored(values), self._table.get(key)
        held = start = 0 if dataset is None else len(dataset)
        if data.dtype.kind in "SO":
            dtype = self._text_type(key, data, dataset)
            data = data.astype(dtype)
            if dataset is not None and dataset.dtype != dtype:  # This block has longer strings.
                data = np.concatenate([dataset[...].astype(dtype), data], dtype=dtype)
                dataset, start = None, 0
                del self._table[key]
        if dataset is None:
            dataset = _create(self._table, key, data, self._compression)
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

    def label(self) -> None:
        """Give the columns their units, and the table and each group around it the list of its members."""
        with deferred_interrupt():
            for name, unit in self.units.items():
                if unit:
                    self._table[self._keys[name]].attrs["units"] = unit
            _label(table := self._table, list(self._keys.values()))
            while table != self._root:
                table, member = table.parent, table.name.rpartition("/")[2]
                table.attrs["datatype"] = f"struct{{{member}}}"


def stored_form(values: Values) -> Values:
    """With text as bytes. Raises if LH5 cannot hold the column."""
    _datatype(values)
    if isinstance(values, Ragged):
        return Ragged(stored_form(values.values), values.offsets)
    return values if values.dtype == bool else _stored(values)


def keys_of(names: Iterable[str]) -> dict[str, str]:
    keys = {name: name.replace(".", "/") for name in names}
    for name, key in keys.items():
        nested = any(other.startswith(f"{key}/") for other in keys.values())
        if nested or set(name) & set("/,{}\0") or "" in key.split("/"):
            raise ValueError(
                f"LH5 cannot hold a column named {name!r}: a dot nests it, and / , {{ }} are reserved"
            )
    return keys


def _label(table: Any, keys: list[str]) -> None:
    members: dict[str, list[str]] = {}
    for first, _, rest in (key.partition("/") for key in keys):
        members.setdefault(first, []).extend([rest] if rest else [])
    table.attrs["datatype"] = f"table{{{','.join(members)}}}"
    for name, inner in members.items():
        if inner:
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
        options |= {"compression": "gzip" if compression == "gzip" else CODECS[compression].filter}
        options |= {"shuffle": True, "fletcher32": True}
    return parent.create_dataset(key, (0, *data.shape[1:]), data.dtype, **options)
