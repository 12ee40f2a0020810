"""The LH5 layout of a table, which the LEGEND packages read: its arrays, and their attributes."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like._table.contents import Attrs
from dosna_like._table.ragged import Columns, Ragged, Values, as_nested, innermost
from dosna_like._table.text import text_kind
from dosna_like.base.grid import Array
from dosna_like.formats.hdf5.create import set_attrs
from dosna_like.formats.hdf5.metadata import as_text

ENDS, VALUES = "cumulative_length", "flattened_data"
_ELEMENTS = dict.fromkeys("iuf", "real") | dict.fromkeys("SUTO", "string") | {"b": "bool", "c": "complex"}


def check_names(names: Collection[str]) -> None:
    tables = {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}
    for name in names:
        if name in tables or set(name) & set("/,{}\0") or "" in name.split("."):
            raise ValueError(
                f"LH5 cannot hold a column named {name!r}: a dot nests it, and / , {{ }} are reserved"
            )


def check_values(name: str, values: Values) -> None:
    flat = innermost(values)
    if flat.dtype.kind not in _ELEMENTS:
        remedy = "give its fields as columns of their own" if flat.dtype.names else "use Parquet, or integers"
        raise TypeError(f"LH5 cannot hold a column of {flat.dtype}, such as {name!r}; {remedy}")
    if flat.dtype == object and not text_kind(flat):
        raise TypeError(f"LH5 cannot hold a column of Python objects other than strings, such as {name!r}")
    if np.ma.is_masked(flat):
        raise ValueError(
            f"column {name!r} has missing values, for which LH5 has no form; use Parquet, or replace them "
            f"with with_columns and fill_null({name}, value)"
        )


def arrays_of(columns: Columns) -> dict[str, Array]:
    """By their paths. The ends of ragged rows count from the first of these rows."""

    def arrays(key: str, values: Values) -> Iterator[tuple[str, Array]]:
        if isinstance(values, Ragged):
            yield f"{key}/{ENDS}", values.offsets[1:]
            yield from arrays(f"{key}/{VALUES}", values.values)
        else:
            yield key, np.asarray(values)

    return dict(x for name, own in columns.items() for x in arrays(name.replace(".", "/"), _levels(own)))


def counted_by(columns: Columns) -> dict[str, str]:
    """For each array that holds the ends of ragged rows, the one whose rows it counts."""
    return dict(x for name, own in columns.items() for x in itertools.pairwise(arrays_of({name: own})))


def values_key(name: str, values: Values) -> str:
    """The path of the array with a column's values."""
    return list(arrays_of({name: values}))[-1]


def _levels(values: Values) -> Values:
    """Within ragged rows, LH5 has no further axes."""
    return as_nested(values) if isinstance(values, Ragged) else values


def label(table: Any, columns: Columns, described: Mapping[str, Attrs]) -> None:
    """Give the attributes to an h5py group that has these columns, to all within it, and to those above."""
    members: dict[str, dict[str, None]] = {"": {}}
    for name, values in columns.items():
        parts = name.split(".")
        for depth, part in enumerate(parts):
            members.setdefault(".".join(parts[:depth]), {})[part] = None
        set_attrs(node := table["/".join(parts)], attrs := described.get(name, {}))
        _label_column(node, _levels(values), element_of(attrs))
    for path, own in members.items():
        datatype = f"table{{{','.join(own)}}}"
        set_attrs(table[path.replace(".", "/") or "."], {**described.get(path, {}), "datatype": datatype})
    while table != table.parent:
        table, member = table.parent, table.name.rpartition("/")[2]
        table.attrs["datatype"] = f"struct{{{member}}}"


def element_of(attrs: Attrs) -> str | None:
    """What a column's integers stand for, if its datatype says so."""
    found = re.search(r"\{(detectorid|enum\{[^{}]*\})\}", as_text(attrs.get("datatype", "")))
    return found[1] if found else None


def _label_column(node: Any, values: Values, element: str | None) -> str:
    if isinstance(values, Ragged):
        node[ENDS].attrs["datatype"] = "array<1>{real}"
        datatype = f"array<1>{{{_label_column(node[VALUES], values.values, element)}}}"
    else:
        shape = "array_of_equalsized_arrays<1,1>" if values.ndim == 2 else f"array<{values.ndim}>"
        kind = values.dtype.kind
        datatype = f"{shape}{{{element if element and kind in 'iu' else _ELEMENTS[kind]}}}"
    node.attrs["datatype"] = datatype
    return datatype
