"""Noticing the values that a conversion to another type loses, and telling the user once."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dosna_like.base.errors import warn
from dosna_like.base.grid import Array

_lost = contextvars.ContextVar[dict[str, str]]("lost")
"""An example for each kind of loss in the present call. Its threads inherit it."""


@contextlib.contextmanager
def noting_losses() -> Iterator[None]:
    """Around one call, which then gives `warn_of_losses`."""
    token = _lost.set({})
    try:
        yield
    finally:
        _lost.reset(token)


def note_loss(kind: str, example: object = None) -> None:
    """The kind is a sentence, with {} for the example."""
    _lost.get().setdefault(kind, "" if example is None else f"{example!r:.40}")


def note_losses(values: Array, dtype: np.dtype[Any]) -> bool:
    """Those of a conversion. Returns whether there are any."""
    for kind, example in (found := list(losses_of(values, dtype))):
        note_loss(kind, example)
    return bool(found)


def warn_of_losses(call: str, share: Callable[[Any], list[Any]] = lambda own: [own]) -> None:
    """With `share`, it is collective: every rank gives the same warning, if any has lost a value."""
    found = {kind: example for own in reversed(share(_lost.get())) for kind, example in own.items()}
    _lost.get().clear()
    if found:
        told = (kind.replace("{}", example) for kind, example in sorted(found.items()))
        warn(f"{call} changed values in converting them. {' '.join(told)}")


def as_type(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype, copy=False)`. It notes what it loses, where NumPy would warn for each block."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == dtype.kind == "f":  # The processor notices an overflow, at no cost.
        with contextlib.suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return values.astype(dtype)
    note_losses(values, dtype)
    with np.errstate(all="ignore"):
        return (values.real if dtype.kind in "iuf" else values).astype(dtype)


def losses_of(values: Array, dtype: np.dtype[Any]) -> Iterator[tuple[str, object]]:
    """The kinds of loss in a conversion, each with an example. Rounding and truncation are no loss."""
    own = values.dtype
    if not values.size or own == dtype:
        return
    if own.names or dtype.names:  # NumPy pairs the fields by position, and repeats a plain value.
        targets = [dtype[name].base for name in dtype.names] if dtype.names else [dtype]
        fields = [values[name] for name in own.names] if own.names else [values] * len(targets)
        for field, target in zip(fields, targets, strict=False):
            yield from losses_of(field, target)
    elif dtype.kind in "SV":
        yield from _cut(values, dtype)
    elif own.kind in "iufc" and not np.can_cast(own, dtype):
        if own.kind == "c" and dtype.kind in "iuf" and values.imag.any():
            example = values[values.imag != 0][0].item()
            yield "Values such as {} lost their imaginary part; pass a complex dtype=.", example
        for part in (values.real, values.imag) if own.kind == dtype.kind == "c" else (values.real,):
            yield from _overflow(part, dtype) if dtype.kind in "fc" else _wrapped(part, dtype)


def _cut(values: Array, dtype: np.dtype[Any]) -> Iterator[tuple[str, object]]:
    whole = values.view(f"S{values.itemsize}") if values.dtype.kind == "V" else values.astype("S", copy=False)
    if whole.itemsize > dtype.itemsize and (long := np.strings.str_len(whole) > dtype.itemsize).any():
        kind = f"Values such as {{}} were cut to the length of {dtype}; pass a longer dtype=."
        yield kind, whole[long][0].item()


def _overflow(values: Array, dtype: np.dtype[Any]) -> Iterator[tuple[str, object]]:
    largest = np.finfo(dtype).max
    if values.dtype.kind != "f" and np.iinfo(values.dtype).max <= float(largest):
        return
    if -largest <= np.fmin.reduce(values, None) and np.fmax.reduce(values, None) <= largest:
        return
    with np.errstate(all="ignore"):
        lost = np.isinf(values.astype(largest.dtype)) & np.isfinite(values)
    if lost.any():
        kind = f"Values such as {{}} are too large for {dtype} and became infinite; pass a wider dtype=."
        yield kind, values[lost][0].item()


def _wrapped(values: Array, dtype: np.dtype[Any]) -> Iterator[tuple[str, object]]:
    low, high = values.min(), values.max()
    if np.isnan(low):
        yield f"NaN has no value in {dtype}; replace it first, or pass a float dtype=.", None
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    for extreme in (high, low) if dtype.kind != "b" and not np.isnan(low) else ():
        if not holds(dtype, extreme):
            kind = f"Values such as {{}} do not fit {dtype} and wrapped; clip them, or pass a wider dtype=."
            yield kind, extreme.item()


def holds(dtype: np.dtype[Any], value: Any) -> bool:
    """Whether an integer type holds a number, once that is truncated."""
    return bool(np.isfinite(value)) and np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max


def from_python(data: Any, dtype: DTypeLike | None) -> Array:
    """Lists and numbers in `dtype`. If that loses any, they keep their own type, so that the write warns."""
    with np.errstate(all="ignore"):
        converted = np.asarray(data, dtype)
    if dtype is None:
        return converted
    given = np.asarray(data, _widened(converted.dtype) if converted.dtype.names else None)
    if not any(losses_of(given, converted.dtype)):
        return converted
    # NumPy makes floats of a mix of large and small integers, and those floats may not fit.
    with noting_losses():
        return given if as_type(given, converted.dtype).tobytes() == converted.tobytes() else converted


def converted_with_warning(data: Any, dtype: np.dtype[Any], call: str) -> Array:
    """For an independent call. The warning comes before anything is written."""
    if type(data) is np.ndarray and data.dtype == dtype:
        return data
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled(value) instead")
    with noting_losses():
        values = as_type(np.asarray(data) if hasattr(data, "shape") else from_python(data, dtype), dtype)
        warn_of_losses(call)
    return values


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A structured type whose fields hold Python's floats and bytes as they are."""
    if dtype.names:
        return np.dtype([(name, _widened(dtype[name].base), dtype[name].shape) for name in dtype.names])
    if dtype.kind in "fc":
        return np.promote_types(dtype, np.float64)
    return np.dtype(object) if dtype.kind == "S" else dtype


def exact_scalar(value: Any, dtype: np.dtype[Any], what: str) -> Any:
    """`value` as a scalar of `dtype`. Floats may be rounded; any other change raises ValueError."""
    cell = np.zeros(1, dtype)
    if type(value) is int and value == 0:  # Zero is the zero of every type, not the text "0".
        return cell[0]
    try:
        with warnings.catch_warnings(action="error"):
            cell[0] = value
            if dtype.kind in "fc":
                exact = not isinstance(value, str | bytes) and np.ndim(value) == 0
            elif dtype.kind == "S":
                exact = cell[0] == (value.encode() if isinstance(value, str) else value.rstrip(b"\0"))
            else:
                exact = dtype.kind == "V" or (not np.ndim(value) and cell.item() == np.asarray(value).item())
    except (ValueError, TypeError, OverflowError, AttributeError, Warning):
        exact = False
    if not exact:
        raise ValueError(f"{what}={value!r} is not a value of type {dtype}")
    return cell[0]


def fill_in(value: Any, dtype: np.dtype[Any]) -> Any:
    """An inherited fill value in another type, or zero if that type cannot hold it."""
    try:
        return exact_scalar(value, dtype, "fillvalue")
    except ValueError:
        return np.zeros((), dtype)[()]
