"""The attributes of an array that is made of several others."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._base.errors import listing, warn

Named: TypeAlias = Sequence[tuple[str, Mapping[str, Any]]]
"""The name of each part, with its attributes."""


def shared_attrs(parts: Named) -> dict[str, Any]:
    """The attributes that all parts have, with one value. The others are named in a warning."""
    (first, model), differing = parts[0], {}
    for name, attrs in parts[1:]:
        for key in {**model, **attrs}:
            if key not in differing and not (key in model and key in attrs and _same(model[key], attrs[key])):
                differing[key] = name
    if differing:
        key, name = next(iter(differing.items()))
        warn(
            f"the join leaves out the attributes {listing(differing, len(differing))}, which are not the "
            f"same in all parts: {key!r} differs between {first} and {name}"
        )
    return {key: value for key, value in model.items() if key not in differing}


def check_units(parts: Named) -> None:
    """Refuse to join numbers that are stated in different units."""
    stated = [
        (name, units) for name, attrs in parts if (units := _plain(attrs.get("units"))) not in (None, "")
    ]
    for name, units in stated:
        if not _same(units, stated[0][1]):
            raise ValueError(
                f"{name} has the units {units!r}, which cannot be joined to the {stated[0][1]!r} of "
                f"{stated[0][0]}; open them apart, and convert one"
            )


def _plain(value: Any) -> Any:
    """A value in Python's own types. Writers differ in how they store the same text or number."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _same(first: Any, second: Any) -> bool:
    first, second = _plain(first), _plain(second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second or (first != first and second != second))  # NaN equals NaN.
