"""Tables to and from pandas, Arrow and Awkward. None of them is imported before it is used."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like._table.ragged import Ragged, Values, awkward_layout, offsets_of, unchecked
from dosna_like._table.stored import GivenColumn
from dosna_like._table.text import text_kind
from dosna_like.base.errors import require


def pyarrow(purpose: str) -> Any:
    return require("pyarrow", purpose, extra=None)


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return bool(loaded) and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def foreign_table(given: Any, prefix: tuple[str, ...] = ()) -> list[GivenColumn] | None:
    """The columns of a DataFrame, an Arrow table or an Awkward record array. None for anything else."""
    if _is_instance(given, "pandas", "DataFrame"):
        return list(_from_frame(given, prefix))
    if _is_instance(given, "pyarrow", "Table", "RecordBatch"):
        fields = zip(given.schema, given.columns, strict=True)
        return [each for field, column in fields for each in _from_field(field, column, prefix)]
    if _is_instance(given, "awkward", "Array") and given.fields:
        return list(_from_awkward(given, prefix))
    return None


def converted(name: str, given: Any) -> Iterable[GivenColumn]:
    """What stands under one name. A table or records of another library give nested columns."""
    if _is_instance(given, "pandas", "Series", "Index"):
        return _from_series(given, (name,))
    if _is_instance(given, "pyarrow", "Array", "ChunkedArray"):
        return _from_field(sys.modules["pyarrow"].field(name, given.type), given, ())
    if _is_instance(given, "awkward", "Array"):
        return _from_awkward(given, (name,))
    nested = foreign_table(given, (name,))
    return [GivenColumn(name, given)] if nested is None else nested


def _from_frame(frame: Any, prefix: tuple[str, ...]) -> Iterator[GivenColumn]:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    units = frame.attrs.get("units")
    for name, series in [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]:
        if not isinstance(name, str):
            raise TypeError(f"a column's name must be text, not {name!r}")
        for column in _from_series(series, (*prefix, name)):
            yield column._replace(units=str(units.get(name, ""))) if isinstance(units, Mapping) else column


def _from_series(series: Any, path: tuple[str, ...]) -> Iterable[GivenColumn]:
    name, is_numpy = ".".join(path), isinstance(series.dtype, np.dtype)
    if is_numpy or series.dtype.name in ("str", "string"):
        values = series.to_numpy()
        if values.dtype != object or text_kind(values):
            return [GivenColumn(name, values)]
    pa = pyarrow(f"column {name!r}, of {series.dtype},")
    try:
        array = pa.array(series, from_pandas=False if is_numpy and not series.isna().any() else None)
    except pa.ArrowException as error:
        raise TypeError(f"column {name!r} holds Python objects of no one type: {error}") from None
    return _from_field(pa.field(path[-1], array.type), array, path[:-1])


def _from_field(field: Any, array: Any, prefix: tuple[str, ...]) -> Iterator[GivenColumn]:
    pa = sys.modules["pyarrow"]
    for path, units in arrow_leaves(pa, [field]):
        name = ".".join((*prefix, *path))
        yield GivenColumn(name, from_arrow(pa, f"column {name!r}", array, path[1:]), units)


def _is_list(pa: Any, kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType)


def arrow_leaves(pa: Any, fields: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """The path through structs, and the units, of each column among some fields."""
    for field in fields:
        kind = field.type
        while _is_list(pa, kind):
            kind = kind.value_type
        if isinstance(kind, pa.StructType) and not isinstance(field.type, pa.MapType):
            yield from arrow_leaves(pa, kind, (*path, field.name))
        else:
            yield (*path, field.name), (field.metadata or {}).get(b"units", b"").decode(errors="replace")


def from_arrow(pa: Any, what: str, array: Any, path: tuple[str, ...] = ()) -> Values:
    """The column at `path` in the structs of an array. It may share the array's memory."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if isinstance(kind, pa.DictionaryType):
        return from_arrow(pa, what, array.dictionary_decode(), path)
    if isinstance(kind, pa.BaseExtensionType):
        return from_arrow(pa, what, array.storage, path)
    if isinstance(kind, pa.StructType) and path:
        return from_arrow(pa, what, array.flatten()[kind.get_field_index(path[0])], path[1:])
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
    inner = from_arrow(pa, what, array.flatten(), path)
    if not isinstance(kind, pa.FixedSizeListType):
        return unchecked(inner, offsets_of(array.value_lengths().to_numpy()))
    if isinstance(inner, Ragged):
        return unchecked(inner, np.arange(len(array) + 1) * kind.list_size)
    return inner.reshape(len(array), kind.list_size, *inner.shape[1:])


def _from_awkward(array: Any, path: tuple[str, ...]) -> Iterator[GivenColumn]:
    for field in array.fields:
        yield from _from_awkward(array[field], (*path, field))
    if not array.fields:
        name, units = ".".join(path), array.layout.purelist_parameter("units")
        yield GivenColumn(name, _from_layout(sys.modules["awkward"], name, array.layout), str(units or ""))


def _from_layout(ak: Any, name: str, layout: Any) -> Values:
    kind = layout.form.type
    if isinstance(kind, ak.types.NumpyType | ak.types.UnknownType):
        return np.asarray(ak.to_numpy(layout))
    if not isinstance(kind, ak.types.ListType | ak.types.RegularType) or kind.parameter("__array__"):
        pa = pyarrow(f"column {name!r}, of {kind},")  # Text, or values that may be missing.
        return from_arrow(pa, f"column {name!r}", ak.to_arrow(layout, extensionarray=False))
    lists = ak.to_packed(layout, highlevel=False)
    lists = (lists.to_RegularArray() if lists.is_numpy else lists).to_ListOffsetArray64(True)
    offsets = np.asarray(lists.offsets)
    inner = _from_layout(ak, name, lists.content[: offsets[-1]])
    if isinstance(kind, ak.types.RegularType) and not isinstance(inner, Ragged):
        return inner.reshape(len(offsets) - 1, kind.size, *inner.shape[1:])
    return unchecked(inner, offsets)


def _arrow_array(pa: Any, name: str, values: Values) -> Any:
    """Ragged rows become large lists, and further axes become lists of a fixed size."""
    if isinstance(values, Ragged):
        return pa.LargeListArray.from_arrays(values.offsets, _arrow_array(pa, name, values.values))
    if values.ndim > 1:
        inner = _arrow_array(pa, name, values.reshape(len(values) * values.shape[1], *values.shape[2:]))
        lists = pa.list_(inner.type, values.shape[1])
        return pa.Array.from_buffers(lists, len(values), [None], children=[inner])
    kind = text_kind(values)
    if values.dtype.kind in "cV" or values.dtype.char == "g" or (values.dtype == object and not kind):
        raise TypeError(f"Arrow has no type for column {name!r}, which holds {values.dtype}")
    if not kind:
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
    is_str = kind == "str" or (values.dtype == object and not values.size)
    # Given strings of a fixed width, Arrow would end each at its first zero byte.
    return pa.array(values.astype(object, copy=False), pa.large_string() if is_str else pa.large_binary())


def to_arrow(columns: Mapping[str, Values], units: Mapping[str, str]) -> Any:
    pa = pyarrow("to_arrow")
    arrays = {name: _arrow_array(pa, name, values) for name, values in columns.items()}
    fields = [
        pa.field(name, array.type, metadata={b"units": units[name]} if units.get(name) else None)
        for name, array in arrays.items()
    ]
    return pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(fields))


def to_pandas(columns: Mapping[str, Values], units: Mapping[str, str], length: int) -> Any:
    pandas = require("pandas", "to_pandas", extra=None)

    def series(name: str, values: Values) -> Any:
        if isinstance(values, Ragged) or values.ndim > 1:
            pa = pyarrow(f"to_pandas with column {name!r}, which has several values per row,")
            return pandas.arrays.ArrowExtensionArray(_arrow_array(pa, name, values))
        return values.astype(object if text_kind(values) else values.dtype.newbyteorder("="), copy=False)

    data = {name: series(name, values) for name, values in columns.items()}
    frame = pandas.DataFrame(data, pandas.RangeIndex(length), copy=False)
    frame.attrs = {"units": dict(units)} if units else {}
    return frame


def to_awkward(columns: Mapping[str, Values], units: Mapping[str, str], length: int) -> Any:
    ak = require("awkward", "to_awkward", extra=None)
    layouts = {name: awkward_layout(ak, values) for name, values in columns.items()}
    layouts |= {name: layouts[name].with_parameter("units", unit) for name, unit in units.items()}
    return ak.Array(_records(ak, layouts, length))


def _records(ak: Any, layouts: Mapping[str, Any], length: int) -> Any:
    """A dot nests a column, unless what stands before the dot is a column too."""
    fields: dict[str, Any] = {}
    for name, layout in layouts.items():
        first, dot, rest = name.partition(".")
        if dot and first not in layouts:
            fields.setdefault(first, {})[rest] = layout
        else:
            fields[name] = layout
    contents = [_records(ak, each, length) if isinstance(each, dict) else each for each in fields.values()]
    return ak.contents.RecordArray(contents, list(fields), length=length)
