"""Columns to and from Apache Arrow, by way of which pandas and Parquet are served too."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like._table.ragged import Ragged, Values, offsets_of, unchecked
from dosna_like._table.text import text_kind
from dosna_like.base.errors import require

_UNITS = b"units"


def pyarrow(purpose: str) -> Any:
    return require("pyarrow", purpose, extra=None)


def to_array(pa: Any, name: str, values: Values) -> Any:
    """Ragged rows become large lists, and further axes become lists of a fixed size."""
    if isinstance(values, Ragged):
        return pa.LargeListArray.from_arrays(values.offsets, to_array(pa, name, values.values))
    if values.ndim > 1:
        inner = to_array(pa, name, values.reshape(len(values) * values.shape[1], *values.shape[2:]))
        return pa.Array.from_buffers(
            pa.list_(inner.type, values.shape[1]), len(values), [None], children=[inner]
        )
    kind = text_kind(values)
    if values.dtype.kind in "cV" or values.dtype.char == "g" or (values.dtype == object and not kind):
        raise TypeError(f"Arrow has no type for column {name!r}, which holds {values.dtype}")
    if not kind:
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
    is_str = kind == "str" or (values.dtype == object and not values.size)
    # Given strings of a fixed width, Arrow would end each at its first zero byte.
    return pa.array(values.astype(object, copy=False), pa.large_string() if is_str else pa.large_binary())


def to_table(pa: Any, columns: Mapping[str, Values], units: Mapping[str, str]) -> Any:
    arrays = {name: to_array(pa, name, values) for name, values in columns.items()}
    fields = [
        pa.field(name, array.type, metadata={_UNITS: units[name]} if units.get(name) else None)
        for name, array in arrays.items()
    ]
    return pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(fields))


def _is_list(pa: Any, kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType)


def leaves(pa: Any, fields: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """The path through structs, and the units, of each column among some fields."""
    for field in fields:
        kind = field.type
        while _is_list(pa, kind):
            kind = kind.value_type
        if isinstance(kind, pa.StructType) and not isinstance(field.type, pa.MapType):
            yield from leaves(pa, kind, (*path, field.name))
        else:
            yield (*path, field.name), (field.metadata or {}).get(_UNITS, b"").decode(errors="replace")


def from_array(pa: Any, what: str, array: Any, path: tuple[str, ...] = ()) -> Values:
    """The column at `path` in the structs of an array. It may share the array's memory."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if isinstance(kind, pa.DictionaryType):
        return from_array(pa, what, array.dictionary_decode(), path)
    if isinstance(kind, pa.BaseExtensionType):
        return from_array(pa, what, array.storage, path)
    if isinstance(kind, pa.StructType) and path:
        return from_array(pa, what, array.flatten()[kind.get_field_index(path[0])], path[1:])
    has_nan = pa.types.is_floating(kind) or isinstance(kind, pa.TimestampType | pa.DurationType)
    if array.null_count and not has_nan:
        raise ValueError(
            f"{what} has {array.null_count} missing values, which a column of {kind} cannot hold; "
            "fill or drop them first"
        )
    if isinstance(kind, pa.MapType | pa.UnionType | pa.StructType) or pa.types.is_decimal(kind):
        raise TypeError(f"{what} has the type {kind}, which NumPy lacks")
    if not _is_list(pa, kind):
        values: Values = np.empty(0) if pa.types.is_null(kind) else array.to_numpy(zero_copy_only=False)
        return values
    inner = from_array(pa, what, array.flatten(), path)
    if not isinstance(kind, pa.FixedSizeListType):
        return unchecked(inner, offsets_of(array.value_lengths().to_numpy()))
    if isinstance(inner, Ragged):
        return unchecked(inner, np.arange(len(array) + 1) * kind.list_size)
    return inner.reshape(len(array), kind.list_size, *inner.shape[1:])
