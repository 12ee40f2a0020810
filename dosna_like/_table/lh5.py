"""Writing a table in the LH5 layout, which the LEGEND packages read."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import h5py
import numpy as np

from dosna_like._errors import require
from dosna_like._formats.hdf5.codecs import CODECS
from dosna_like._formats.hdf5.create import LIBVER
from dosna_like._grid import KIB, Array
from dosna_like._table.hdf5_tables import ENDS, VALUES
from dosna_like._table.ragged import Ragged, Values, as_nested, innermost

_CHUNK = 256 * KIB


def write(
    path: str,
    group: str,
    blocks: Iterable[Mapping[str, Values]],
    units: Mapping[str, str],
    compression: str | None,
) -> None:
    """`units` names every column. There must be at least one block, which may have no rows."""
    keys_of(units)
    with TableFile(path, group, compression) as file:
        for block in blocks:
            file.append({name: block[name] for name in units})
        file.set_units(units)


class TableFile:
    """A new file with one table. It is complete when its `with` block ends without an error."""

    def __init__(self, path: str, group: str, compression: str | None) -> None:
        if compression not in (None, "gzip"):
            require("hdf5plugin", f"writing a table with {compression}")
        self._root, self._compression = h5py.File(path, "w", libver=LIBVER, locking=False), compression
        self._table = self._root.require_group(group) if group.strip("/") else self._root
        self._keys: dict[str, str] = {}

    def append(self, block: Mapping[str, Values]) -> None:
        self._keys = self._keys or keys_of(block)
        for name, values in block.items():
            nested = as_nested(values) if isinstance(values, Ragged) else values
            _append(self._table, self._keys[name], nested, self._compression)

    def set_units(self, units: Mapping[str, str]) -> None:
        for name, unit in units.items():
            if unit:
                self._table[self._keys[name]].attrs["units"] = unit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._root as root:
            table = self._table
            if kind is None:
                _label(table, list(self._keys.values()))
            while kind is None and table != root:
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
    if innermost(values).dtype.kind not in kinds:
        raise TypeError(
            f"LH5 cannot hold a column of {values.dtype}; give its fields as columns of their own"
        )
    shape = "array_of_equalsized_arrays<1,1>" if values.ndim == 2 else f"array<{values.ndim}>"
    return f"{shape}{{{kinds[values.dtype.kind]}}}"


def _append(parent: Any, key: str, values: Values, compression: str | None) -> int:
    """Returns the number of rows that were there before."""
    datatype = _datatype(values)
    if isinstance(values, Ragged):
        group = parent.require_group(key)
        group.attrs["datatype"] = datatype
        held = _append(group, VALUES, values.values, compression)
        return _append(group, ENDS, values.offsets[1:] + held, compression)
    data = _stored(values)
    if key not in parent:
        _create(parent, key, data, compression).attrs["datatype"] = datatype
    dataset = parent[key]
    if data.dtype.kind == "S" and data.itemsize > dataset.dtype.itemsize:  # A later file has longer strings.
        data = np.concatenate([dataset[...], data])
        del parent[key]
        return _append(parent, key, data, compression) + len(data) - len(values)
    held = len(dataset)
    dataset.resize(held + len(data), axis=0)
    dataset[held:] = data
    return held


def _stored(values: Array) -> Array:
    if values.dtype.kind == "O":
        if not all(isinstance(each, str | bytes) for each in values.flat):
            raise TypeError("LH5 cannot hold a column of Python objects other than strings")
        encoded = [each.encode() if isinstance(each, str) else each for each in values.flat]
        return np.array(encoded, bytes).reshape(values.shape)
    if values.dtype.kind in "UT":
        return np.strings.encode(values)
    return values.view(np.uint8) if values.dtype == bool else values


def _create(parent: Any, key: str, data: Array, compression: str | None) -> Any:
    row = tuple(max(1, length) for length in data.shape[1:])
    rows = max(1, min(_CHUNK // (int(np.prod(row)) * data.itemsize), max(len(data), 1024)))
    options: dict[str, Any] = {"chunks": (rows, *row), "maxshape": (None,) * data.ndim}
    if compression:
        options |= {"compression": "gzip" if compression == "gzip" else CODECS[compression].filter}
        options |= {"shuffle": True, "fletcher32": True}
    return parent.create_dataset(key, (0, *data.shape[1:]), data.dtype, **options)
