"""Attributes as JSON, which is how Zarr, TIFF and the command line hold them.

The `zarr` backend keeps an exact form beside each, with what it takes to give NumPy's value back.
"""

import base64
import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # This is how h5py shows the bytes of text that is not UTF-8.


def as_json(value: Any, non_finite: Callable[[float], Any] = json.dumps) -> Any:
    """A value in the types that JSON has, and as text where it has none.

    JSON has no NaN or infinity. By default they become "NaN", "Infinity" and "-Infinity", as in Zarr's own
    fill values.
    """
    value = _plain(value)
    if isinstance(value, Mapping):
        return {str(name): as_json(item, non_finite) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, non_finite) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return non_finite(value)
    if isinstance(value, str):
        return _NOT_UTF8.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", value)
    return value if isinstance(value, int | float | None) else str(value)


def survives(value: Any, written: Any) -> bool:
    """Whether `written`, which `as_json` made of a value, still means that value."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.names:
        return False  # The fields have lost their names.
    value = _plain(value)
    if isinstance(value, Mapping):
        return list(value) == list(written) and all(map(survives, value.values(), written.values()))
    if isinstance(value, list | tuple):
        return all(map(survives, value, written))
    return isinstance(written, float) or (isinstance(value, str | int | None) and value == written)


def _plain(value: Any) -> Any:
    """NumPy's values as Python's, and bytes as text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(float).tolist() if value.dtype.char == "g" else value.tolist()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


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
    elif isinstance(given, list):
        given = type_from_json(given[0]), tuple(given[1])
    dtype: np.dtype[Any] = np.dtype(given)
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


def changed(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`fields` has the plain "attributes" and their exact "forms", unless it is empty. None removes one."""
    attrs = {name: plain for name, plain in fields.get("attributes", {}).items() if name not in changes}
    attrs |= {name: as_json(value) for name, value in changes.items() if value is not None}
    forms = {name: form for name, form in fields.get("forms", {}).items() if name not in changes}
    forms |= {name: exact_form(x) for name, x in changes.items() if not isinstance(x, str | None)}
    return {"attributes": attrs, "forms": forms}


def exact_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes in what `changed` gives."""
    plain = fields.get("attributes", {})
    return {name: exact_value(value, fields["forms"].get(name)) for name, value in plain.items()}
