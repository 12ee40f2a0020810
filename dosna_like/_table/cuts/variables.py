"""The values that a cut names besides its columns: constants, collections and lookup tables."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from dosna_like._table.text import comparable
from dosna_like.base.grid import Array


class Collection:
    """A sequence, a set or a mapping, for `x in name` and `name[x]`."""

    def __init__(self, name: str, given: Any) -> None:
        self._name = name
        if isinstance(given, Mapping):
            keys, self._values = self._array(list(given)), self._array(list(given.values()))
            order = keys.argsort()
            self._keys = self._members = keys[order]
            self._values = self._values[order]
        else:
            self._values = self._array(list(given) if isinstance(given, Set | range) else given)
            self._members = np.sort(self._values)
            self._keys = np.arange(0 if isinstance(given, Set) else len(self._values))
        if self._values.dtype == np.uint64 and self._values.max(initial=0) < 1 << 63:
            self._values = self._values.astype(np.int64)  # Only a column makes arithmetic unsigned.

    def _array(self, values: Any) -> Array:
        array = np.asarray(values)
        if array.dtype.kind in "OT" and all(isinstance(each, str) for each in array.flat):
            array = array.astype(object).astype(str)
        is_mixed = array.dtype.kind in "SU" and not all(isinstance(each, str | bytes) for each in values)
        if array.ndim != 1 or array.dtype.kind not in "biufSUmM" or is_mixed:
            raise TypeError(
                f"the variable {self._name!r} must be a number, text, or a flat collection of either, "
                f"not {values!r:.60}"
            )
        return array

    def contains(self, wanted: Any) -> Array:
        return _search(self._members, wanted)[1]

    def look_up(self, wanted: Any) -> Any:
        places, found = _search(self._keys, wanted)
        if found.all():
            return self._values[places]
        absent = np.asarray(wanted)[~found]
        if self._values.dtype.kind == absent.dtype.kind == "f" and np.isnan(absent).all():
            return np.where(found, self._values[places], np.nan)  # A row lacks the key itself.
        raise ValueError(f"{self._name} has no entry for {absent.tolist()[0]!r}")


def _search(keys: Array, wanted: Any) -> tuple[Array, Array]:
    """For each wanted value: its place among the ascending keys, and whether it is there."""
    if not len(keys):
        return np.zeros(np.shape(wanted), np.intp), np.zeros(np.shape(wanted), bool)
    keys, wanted = map(np.asarray, comparable(keys, wanted))
    if keys.dtype.kind + wanted.dtype.kind in ("iu", "ui"):  # NumPy may search these as floats, inexactly.
        limits = np.iinfo(wanted.dtype)
        usable = np.flatnonzero((keys >= limits.min) & (keys <= limits.max))
        places, found = _search(keys[usable].astype(wanted.dtype), wanted)
        return places + (usable[0] if len(usable) else 0), found
    places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return places, np.asarray(keys[places] == wanted)


def is_constant(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype != object
    return isinstance(value, int | float | complex | str | bytes | np.generic)


def comparable_form(variables: Any) -> Any:
    """What ranks compare. The order of a set differs between processes."""
    if not isinstance(variables, Mapping):
        return variables
    return {
        name: sorted(map(repr, value)) if isinstance(value, Set) else _plain(value)
        for name, value in variables.items()
    }


def _plain(value: Any) -> Any:
    return np.asarray(value) if hasattr(value, "__array__") else value
