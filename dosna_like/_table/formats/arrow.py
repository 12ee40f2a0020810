"""Columns to and from Arrow's arrays, and the attributes that their fields carry."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dosna_like._table.contents import Attrs
from dosna_like._table.ragged import Columns, Ragged, Values, innermost, masked, offsets_of, unchecked
from dosna_like._table.text import text_kind
from dosna_like.base import host
from dosna_like.base.errors import require
from dosna_like.base.grid import Array
from dosna_like.formats.json_attrs import as_json

_ZONE = "timezone"
_OF_LIBRARIES = "ARROW:", "PARQUET:", "pandas", "PANDAS_ATTRS", "org.apache.", "parquet.", "writer."
"""Metadata that describes a file's layout, and would be wrong for another."""
_GEOPARQUET = "geo"  # Likewise.
_EXACT_DIGITS = 18  # An int64 holds so many.


def pyarrow(purpose: str = "Arrow's arrays") -> Any:
    return require("pyarrow", purpose, extra=None)


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Under `memory=`, Arrow uses the system's allocator meanwhile. Its own keeps tens of MiB once freed."""
    with contextlib.ExitStack() as stack:
        if host.memory_setting() and (pa := sys.modules.get("pyarrow")):
            stack.callback(pa.set_memory_pool, pa.default_memory_pool())
            pa.set_memory_pool(pa.system_memory_pool())
            for name in pa.supported_memory_backends():  # Parquet's pages still come from its own.
                stack.callback(getattr(pa, f"{name}_memory_pool")().release_unused)
        yield


class Leaf(NamedTuple):
    """A column within a field."""

    path: tuple[str, ...]
    """The field's name, and the way through its structs."""
    attrs: Attrs


def leaves(fields: Iterable[Any], path: tuple[str, ...] = ()) -> Iterator[Leaf]:
    pa = pyarrow()
    for field in fields:
        kind = field.type
        while (inner := _within(pa, kind)) is not None:
            kind = inner
        if isinstance(kind, pa.StructType):
            yield from leaves(kind, (*path, field.name))
        else:
            zone = {_ZONE: kind.tz} if getattr(kind, "tz", None) else {}
            yield Leaf((*path, field.name), attrs_in(field.metadata) | zone)


def _within(pa: Any, kind: Any) -> Any:
    """The type that a list, a map, a dictionary or an extension is made of."""
    if pa.types.is_map(kind):
        return pa.struct([kind.key_field, kind.item_field])
    return getattr(kind, "storage_type", getattr(kind, "value_type", None))


def attrs_in(metadata: Mapping[bytes, bytes] | None) -> Attrs:
    found = {key.decode(errors="replace"): x.decode(errors="replace") for key, x in (metadata or {}).items()}
    return {key: x for key, x in found.items() if key != _GEOPARQUET and not key.startswith(_OF_LIBRARIES)}


def _metadata(attrs: Mapping[str, Any]) -> dict[str, str] | None:
    """It holds only text."""
    plain = {key: as_json(value) for key, value in attrs.items()}
    return {key: x if isinstance(x, str) else json.dumps(x) for key, x in plain.items()} or None


def from_arrow(what: str, array: Any, path: tuple[str, ...] = ()) -> Values:
    """The column at `path` in the structs of an array. It may share the array's memory."""
    pa = pyarrow()
    array = contiguous(array)
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(np.asanyarray(from_arrow(what, array.storage)), kind)
    if isinstance(kind, pa.StructType) and path:
        return from_arrow(what, array.flatten()[kind.get_field_index(path[0])], path[1:])
    if (plainer := _plainer(pa, array)) is not None:
        return from_arrow(what, plainer, path)
    if isinstance(kind, pa.FixedSizeListType):
        return _regular(what, array, path)
    if hasattr(kind, "value_type"):  # A list that is missing has no values.
        lengths = array.value_lengths().fill_null(0).to_numpy()
        return unchecked(from_arrow(what, array.flatten(), path), offsets_of(lengths))
    if pa.types.is_nested(kind) or pa.types.is_interval(kind):
        raise TypeError(f"{what} has the type {kind}, which NumPy lacks")
    if not array.null_count or pa.types.is_floating(kind) or pa.types.is_temporal(kind):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    filled = array.fill_null(pa.scalar("" if is_text(kind) else 0).cast(kind))
    return masked(filled.to_numpy(zero_copy_only=False), array.is_null().to_numpy(zero_copy_only=False))


def contiguous(array: Any) -> Any:
    if not hasattr(array, "chunks"):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def taken(table: Any, rows: Array) -> Any:
    """Rows that are known to exist."""
    return require("pyarrow.compute", "sorting", extra=None).take(table, rows, boundscheck=False)


def is_text(kind: Any) -> bool:
    pa = pyarrow()
    return kind in (pa.large_string(), pa.large_binary(), pa.string(), pa.binary())


def _plainer(pa: Any, array: Any) -> Any:
    """The same values in a type that is nearer to NumPy's, if there is one."""
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return array.storage.cast(pa.bool_()) if kind.extension_name == "arrow.bool8" else array.storage
    if types.is_dictionary(kind):
        return array.dictionary_decode()
    if types.is_run_end_encoded(kind):
        return require("pyarrow.compute", "Arrow's arrays", extra=None).run_end_decode(array)
    if types.is_map(kind):
        return array.cast(pa.list_(_within(pa, kind)))
    if types.is_null(kind):
        return array.cast(pa.float64())
    if types.is_decimal(kind):
        is_whole = kind.scale == 0 and kind.precision <= _EXACT_DIGITS
        return array.cast(pa.string()).cast(pa.int64() if is_whole else pa.float64())  # It rounds only once.
    if types.is_time(kind):
        return (
            array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
            .cast("i8")
            .view(pa.duration(kind.unit))
        )
    if types.is_fixed_size_binary(kind) or types.is_binary_view(kind):
        return array.cast(pa.large_binary())
    return array.cast(pa.large_string()) if types.is_string_view(kind) else None


def _regular(what: str, array: Any, path: tuple[str, ...]) -> Values:
    """In a list of a fixed size that is missing, every value is."""
    size, flat = array.type.list_size, array.flatten()
    if array.null_count:
        missing = array.is_null().to_numpy(zero_copy_only=False).repeat(size)
        flat = flat.take(pyarrow().array((~missing).cumsum() - 1, mask=missing))
    inner = from_arrow(what, flat, path)
    if isinstance(inner, Ragged):
        return unchecked(inner, np.arange(len(array) + 1) * size)
    return inner.reshape(len(array), size, *inner.shape[1:])


def _tensors(flat: Array, kind: Any) -> Array:
    """The type gives the shape in which they are stored, and the order in which those axes are meant."""
    order = kind.permutation or range(len(kind.shape))
    return flat.reshape(len(flat), *kind.shape).transpose(0, *(axis + 1 for axis in order))


def check_values(name: str, values: Values) -> None:
    flat = innermost(values)
    if flat.dtype.kind in "cV" or flat.dtype.char == "g" or (flat.dtype == object and not text_kind(flat)):
        raise TypeError(f"Arrow has no type for column {name!r}, which holds {flat.dtype}")


def as_arrow(name: str, values: Values) -> Any:
    """Ragged rows become large lists, further axes lists of a fixed size, and masked values nulls."""
    pa = pyarrow()
    if isinstance(values, Ragged):
        return pa.LargeListArray.from_arrays(values.offsets, as_arrow(name, values.values))
    if values.ndim > 1:
        inner = as_arrow(name, values.reshape(math.prod(values.shape[:2]), *values.shape[2:]))
        return pa.Array.from_buffers(
            pa.list_(inner.type, values.shape[1]), len(values), [None], children=[inner]
        )
    mask, values = np.ma.getmaskarray(values) if np.ma.is_masked(values) else None, np.asarray(values)
    kind, dtype = text_kind(values), values.dtype
    if not kind:
        check_values(name, values)
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] in "YMWDhm" and dtype != "M8[D]":
        dtype = np.dtype(f"{dtype.kind}8[s]")
    if not kind:
        return pa.array(
            values.astype(dtype if dtype.isnative else dtype.newbyteorder(), copy=False), mask=mask
        )
    is_str = kind == "str" or (values.dtype == object and not values.size)
    # Given strings of a fixed width, Arrow would end each at its first zero byte.
    objects = values.astype(object, copy=False)
    return pa.array(objects, pa.large_string() if is_str else pa.large_binary(), mask=mask)


def schema_of(columns: Columns, described: Mapping[str, Attrs] = {}) -> Any:
    """`described` has attributes by path, as `Contents.described` gives them."""
    pa, fields = pyarrow(), []
    for name, values in columns.items():
        kind, attrs = as_arrow(name, values[:0]).type, dict(described.get(name, {}))
        if pa.types.is_timestamp(kind) and _ZONE in attrs:
            kind = pa.timestamp(kind.unit, attrs.pop(_ZONE))
        fields.append(pa.field(name, kind, metadata=_metadata(attrs)))
    return pa.schema(fields, _metadata(described.get("", {})))


def table_of(arrays: Mapping[str, Any], schema: Any) -> Any:
    """With the schema's types, to which the values must convert without loss."""
    pa, columns = pyarrow(), []
    for field in schema:
        array = arrays[field.name]
        try:
            columns.append(array if array.type == field.type else array.cast(field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"column {field.name!r} does not fit into {field.type}: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)
