"""Attributes as JSON, which is how Zarr, TIFF and the command line hold them."""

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
