"""Shallow copies. `copy.copy` would go through an object's pickling, which opens its file again."""

from typing import Any, TypeVar

_T = TypeVar("_T")


def altered(original: _T, **changes: Any) -> _T:
    """An object that shares the original's attributes, but for these."""
    other = object.__new__(type(original))
    vars(other).update(vars(original), **changes)
    return other
