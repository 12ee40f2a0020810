"""Users' arguments in their checked, canonical forms."""

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dosna_like.base.errors import listing
from dosna_like.base.grid import Halo, Shape, clip
from dosna_like.storage import LEVELS

ShapeLike: TypeAlias = int | Sequence[int]
HaloLike: TypeAlias = int | Sequence[int | Sequence[int]]

_LONGEST_NAME = 252  # Bytes. With ".h5" it is the 255 that file systems allow.
_MOST_AXES = 31  # HDF5 allows 32, and NumPy 64; a chunked read splits each axis in two.
DEEPEST_HALO = 1 << 24
"""Cells, for a boundary that repeats the data. Finding each cell's original takes time and memory."""


def is_name(name: object) -> bool:
    try:
        check_name(name, "name")
    except (TypeError, ValueError):
        return False
    return True


def check_name(name: object, kind: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {kind}'s name must be text, not {type(name).__name__}")
    if not name or name.startswith(".") or any(character in name for character in "/\\\0"):
        raise ValueError(
            f"{name!r} cannot name a {kind}: a name is not empty, has no / or \\, "
            "and does not start with a dot"
        )
    if len(os.fsencode(name)) > _LONGEST_NAME:
        raise ValueError(f"the name {name[:20]!r}... is too long: the limit is {_LONGEST_NAME} bytes")
    return name


def integer(value: Any, what: str, least: int | None = None) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def one_of(value: Any, choices: Iterable[Any], what: str) -> Any:
    choices = list(choices)
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{what} must be one of {listing(choices)}, not {value!r}")
    return value


def function(value: Callable[..., Any], what: str) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{what} must be a function, not {type(value).__name__}")
    return value


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(value: Any, ndim: int, what: str) -> list[Any]:
    """One entry for each axis; a single value stands for all."""
    if not is_sequence(value):
        return [value] * ndim
    if len(value) != ndim:
        raise ValueError(f"{what}={value!r} has {len(value)} entries, but there are {ndim} axes")
    return list(value)


def as_shape(shape: Any, what: str = "shape", least: int = 0) -> Shape:
    lengths = shape if is_sequence(shape) else [shape]
    if len(lengths) > _MOST_AXES:
        raise ValueError(f"{what} has {len(lengths)} axes; the limit is {_MOST_AXES}")
    return tuple(integer(length, f"each length in {what}={shape!r}", least) for length in lengths)


def as_tile(tile: Any, shape: Shape, what: str) -> Shape:
    """Chunks or blocks. -1, or a length past the shape, is the whole axis."""
    if tile is True:
        raise TypeError(f"{what}=True is not needed: leave it out, and a shape is chosen for you")
    steps = [integer(step, f"each length in {what}={tile!r}") for step in per_axis(tile, len(shape), what)]
    if any(step < -1 or (step == 0 and length) for step, length in zip(steps, shape, strict=True)):
        raise ValueError(f"{what}={tile!r} must have positive lengths, or -1 for a whole axis")
    return clip([length if step == -1 else step for step, length in zip(steps, shape, strict=True)], shape)


def axis_numbers(axes: Any) -> list[int]:
    return [integer(axis, f"each of axes={axes!r}") for axis in (axes if is_sequence(axes) else [axes])]


def as_axes(axes: Any, ndim: int) -> Shape:
    """Distinct and ascending."""
    return tuple(sorted(normalize_axis_tuple(axis_numbers(axes), ndim, "axes")))


def axes_or_all(axes: Any, ndim: int, what: str | None = None, repeats: bool = False) -> Shape:
    """As NumPy's functions take them, and in their order."""
    return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, ndim, what, repeats)


def as_halo(halo: Any, ndim: int, boundary: str) -> Halo:
    depths = []
    for entry in per_axis(halo, ndim, "halo"):
        pair = entry if is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"each entry of halo={halo!r} must be an integer or (before, after)")
        before, after = (integer(depth, f"each depth in halo={halo!r}", 0) for depth in pair)
        if max(before, after) > DEEPEST_HALO and boundary not in ("constant", "none"):
            raise ValueError(
                f"halo={halo!r} is too deep for boundary={boundary!r}: the limit is {DEEPEST_HALO:,} cells; "
                "to see a whole axis, pass -1 for it in blocks="
            )
        depths.append((before, after))
    return tuple(depths)


def asks_to_grow(maxshape: Any, shape: Shape) -> bool:
    if maxshape is None or (lengths := tuple(maxshape) if np.iterable(maxshape) else (maxshape,)) == shape:
        return False
    if not shape or lengths != (None, *shape[1:]) or not all(shape[1:]):
        raise ValueError(
            f"maxshape={maxshape!r} does not suit the shape {shape}: only the first axis can grow, and its "
            "rows cannot be empty; pass None for it, and the shape's own lengths for the others"
        )
    return True


def compression_level(compression: Any, level: Any) -> int | None:
    one_of(compression, [None, *LEVELS], "compression")
    if compression is None:
        if level is not None:
            raise ValueError(f"compression_opts={level!r} needs a compression")
        return None
    default, allowed = LEVELS[compression]
    if level is not None and integer(level, "compression_opts") not in allowed:
        raise ValueError(f"the level of {compression} runs from {allowed[0]} to {allowed[-1]}, not {level}")
    return default if level is None else int(level)
