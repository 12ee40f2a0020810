"""Tables to and from pandas, Arrow and Awkward. None of them is imported before it is used."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like._table.contents import Attrs
from dosna_like._table.formats import arrow
from dosna_like._table.formats.arrow import as_arrow, from_arrow, pyarrow
from dosna_like._table.ragged import Columns, Ragged, Values, awkward_layout, unchecked
from dosna_like._table.stored import GivenColumn
from dosna_like._table.text import text_kind
from dosna_like.base.errors import require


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
            own = {"units": str(units[name])} if isinstance(units, Mapping) and name in units else {}
            yield column._replace(attrs={**column.attrs, **own})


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
    for path, attrs in arrow.leaves([field]):
        name = ".".join((*prefix, *path))
        yield GivenColumn(name, from_arrow(f"column {name!r}", array, path[1:]), attrs)


def _from_awkward(array: Any, path: tuple[str, ...]) -> Iterator[GivenColumn]:
    for field in array.fields:
        yield from _from_awkward(array[field], (*path, field))
    if not array.fields:
        name, units = ".".join(path), array.layout.purelist_parameter("units")
        values = _from_layout(sys.modules["awkward"], name, array.layout)
        yield GivenColumn(name, values, {"units": str(units or "")})


def _from_layout(ak: Any, name: str, layout: Any) -> Values:
    kind = layout.form.type
    if isinstance(kind, ak.types.NumpyType | ak.types.UnknownType):
        return np.asarray(ak.to_numpy(layout))
    if not isinstance(kind, ak.types.ListType | ak.types.RegularType) or kind.parameter("__array__"):
        pyarrow(f"column {name!r}, of {kind},")  # Text, or values that may be missing.
        return from_arrow(f"column {name!r}", ak.to_arrow(layout, extensionarray=False))
    lists = ak.to_packed(layout, highlevel=False)
    lists = (lists.to_RegularArray() if lists.is_numpy else lists).to_ListOffsetArray64(True)
    offsets = np.asarray(lists.offsets)
    inner = _from_layout(ak, name, lists.content[: offsets[-1]])
    if isinstance(kind, ak.types.RegularType) and not isinstance(inner, Ragged):
        return inner.reshape(len(offsets) - 1, kind.size, *inner.shape[1:])
    return unchecked(inner, offsets)


def to_arrow(columns: Columns, described: Mapping[str, Attrs]) -> Any:
    pa = pyarrow("to_arrow")
    arrays = {name: as_arrow(name, values) for name, values in columns.items()}
    schema = arrow.schema_of(columns, described)
    for number, (field, array) in enumerate(zip(schema, arrays.values(), strict=True)):
        if not pa.types.is_timestamp(field.type):  # Only rows show whether objects are bytes.
            schema = schema.set(number, field.with_type(array.type))
    return arrow.table_of(arrays, schema)


def to_pandas(columns: Mapping[str, Values], units: Mapping[str, str], length: int) -> Any:
    pandas = require("pandas", "to_pandas", extra=None)

    def series(name: str, values: Values) -> Any:
        if isinstance(values, Ragged) or values.ndim > 1:
            pyarrow(f"to_pandas with column {name!r}, which has several values per row,")
            return pandas.arrays.ArrowExtensionArray(as_arrow(name, values))
        dtype = object if text_kind(values) else values.dtype.newbyteorder("=")
        data, missing = np.asarray(values).astype(dtype, copy=False), np.ma.getmask(values)
        if not missing.any():
            return data
        if data.dtype.kind in "biu":
            nullable = pandas.arrays.BooleanArray if data.dtype == bool else pandas.arrays.IntegerArray
            return nullable(data, missing)
        return np.where(missing, np.array(None), data)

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
