"""The arguments that many of SciPy's filters share, in their checked forms."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dosna_like._dataset.arguments import DEEPEST_HALO, integer, one_of, per_axis
from dosna_like.base.grid import Array, Shape

Integers: TypeAlias = int | Sequence[int]
Modes: TypeAlias = str | Sequence[str]

_MODES = {mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
_LONGEST_WINDOW = 2 * DEEPEST_HALO


def as_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(integer(axis, "axis"), ndim)


def as_axes(axes: Any, ndim: int) -> Shape:
    return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, ndim, "axes")


def as_mode(mode: Any) -> str:
    return _MODES[one_of(mode, _MODES, "mode")]


def as_modes(mode: Any, count: int) -> list[str]:
    return [as_mode(each) for each in per_axis(mode, count, "mode")]


def window_length(size: Any, least: int) -> int:
    length = integer(size, "size", least)
    if length > _LONGEST_WINDOW:
        raise ValueError(
            f"a window of {length:,} cells along one axis is too long: the limit is {_LONGEST_WINDOW:,}; "
            "pass a smaller size=, or reduce the whole axis with ds.mean, ds.min or ds.max"
        )
    return length


def as_footprint(cells: Any, what: str) -> Array:
    footprint = np.array(cells, bool)
    if not footprint.any():
        raise ValueError(f"{what} has no true cell, so every window would be empty")
    return footprint


def cross(ndim: int) -> Array:
    """The footprint of a cell and the neighbours that share a face with it."""
    return np.asarray(abs(np.indices((3,) * ndim) - 1).sum(axis=0) <= 1)
