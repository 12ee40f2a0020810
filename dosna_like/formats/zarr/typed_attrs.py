"""Attributes as plain JSON for other readers, with what it takes to give NumPy's values back beside them."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like.formats.json_attrs import as_json


def type_as_json(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [type_as_json(dtype.base), list(dtype.shape)]
    if not dtype.fields:
        return dtype.str
    formats = [type_as_json(field[0]) for field in dtype.fields.values()]
    offsets = [field[1] for field in dtype.fields.values()]
    return {"names": list(dtype.fields), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def type_from_json(given: Any) -> np.dtype[Any]:
    if isinstance(given, dict):
        given = given | {"formats": list(map(type_from_json, given["formats"]))}
    dtype: np.dtype[Any] = np.dtype(
        (type_from_json(given[0]), tuple(given[1])) if type(given) is list else given
    )
    return dtype


def exact_form(value: Any) -> dict[str, Any]:
    """The type and shape of a NumPy value, and its bytes where its JSON would not give them back."""
    array = np.asarray(value)
    form = {"dtype": type_as_json(array.dtype), "shape": list(array.shape)}
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if array.dtype.hasobject or _rebuilt(as_json(value), form).tobytes() == array.tobytes():
            return form
    return form | {"bytes": base64.b64encode(array.tobytes()).decode()}


def _rebuilt(plain: Any, form: Mapping[str, Any]) -> Any:
    dtype = type_from_json(form["dtype"])
    if "bytes" in form:
        return np.frombuffer(base64.b64decode(form["bytes"]), dtype).reshape(form["shape"]).copy()
    return np.array(plain, dtype).reshape(form["shape"])


def exact_value(plain: Any, form: Mapping[str, Any] | None) -> Any:
    """A value that another program has changed since keeps its JSON."""
    with contextlib.suppress(ValueError, TypeError, OverflowError, KeyError):
        if form and as_json(value := _rebuilt(plain, form)[()]) == plain:
            return value
    return plain
