"""Columns of text, which come as bytes or as str, and with a fixed width or as objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like.base.grid import Array

_NARROW = 64  # Padding to this width is never worth avoiding.
_OVERHEAD = 40  # Bytes that a string of its own length costs, in Python and in HDF5.


def text_kind(value: Any) -> str:
    """Is "bytes" or "str" for text, "text" for an array with both, and otherwise empty."""
    if isinstance(value, str | bytes):
        return "str" if isinstance(value, str) else "bytes"
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    if kind != "O":
        return {"S": "bytes", "U": "str", "T": "str"}.get(kind, "")
    types = set(map(type, np.asarray(value).flat))
    known = {"bytes": (bytes,), "str": (str,), "text": (bytes, str)}
    return next((name for name, bases in known.items() if all(issubclass(t, bases) for t in types)), "")


def encoded(value: Any) -> Any:
    """Text as UTF-8. Strings that had no padding get none."""
    if text_kind(value) == "bytes":
        return value
    if isinstance(value, str):
        return value.encode()
    if np.ma.isMaskedArray(value):
        return np.ma.MaskedArray(encoded(value.data), value.mask)
    if value.dtype.kind == "U":
        return np.strings.encode(value)
    encode = np.frompyfunc(lambda each: each.encode() if isinstance(each, str) else each, 1, 1)
    return encode(value.astype(object))


def comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """Two operands in forms that NumPy can compare."""
    kinds = text_kind(a), text_kind(b)
    if bool(kinds[0]) != bool(kinds[1]):
        raise ValueError("it compares text with a number")
    return (a, b) if kinds[0] == kinds[1] != "text" else (encoded(a), encoded(b))


def string_lengths(values: Array) -> Array:
    if values.dtype.kind == "O":
        return np.fromiter(map(len, values.flat), np.int64, values.size)
    return np.asarray(np.strings.str_len(values)).ravel()


def padding_wastes(count: int, total: int, width: int) -> bool:
    """Whether `count` strings of `total` length take far more room if all have this width."""
    return width > _NARROW and count * width > 4 * (total + count * _OVERHEAD)


def without_padding(strings: Sequence[Any]) -> Any:
    """A list of strings as objects, if NumPy would pad all of them to a few long ones. Otherwise the list."""
    if not isinstance(strings[0], str | bytes) or not text_kind(objects := np.array(strings, object)):
        return strings
    lengths = string_lengths(objects)
    return objects if padding_wastes(len(lengths), int(lengths.sum()), int(lengths.max())) else strings
