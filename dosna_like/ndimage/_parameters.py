"""SciPy's arguments, checked and turned into passes and halos."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dosna_like._base.grid import Array, Halo, Shape
from dosna_like._dataset.arguments import DEEPEST_HALO, integer, one_of, per_axis
from dosna_like.ndimage._flat_blocks import Window
from dosna_like.ndimage._separable import AxisPass

_MODES = {mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
_LONGEST_RADIUS = 1 << 21
_LONGEST_WINDOW = 2 * DEEPEST_HALO
_HIGHEST_ORDER = 1000  # From about 300 on, the weights are no longer finite.


def as_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(integer(axis, "axis"), ndim)


def as_axes(axes: Any, ndim: int) -> Shape:
    return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, ndim, "axes")


def as_mode(mode: Any) -> str:
    return _MODES[one_of(mode, _MODES, "mode")]


def as_modes(mode: Any, count: int) -> list[str]:
    return [as_mode(each) for each in per_axis(mode, count, "mode")]


def _size(value: Any, what: str) -> float:
    number = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{what} must be finite and not negative, but is {value}")
    return float(number)


def window_length(size: Any, least: int) -> int:
    length = integer(size, "size", least)
    if length > _LONGEST_WINDOW:
        raise ValueError(
            f"a window of {length:,} cells along one axis is too long: the limit is {_LONGEST_WINDOW:,}; "
            "pass a smaller size=, or reduce the whole axis with ds.mean, ds.min or ds.max"
        )
    return length


def correlation(weights: Any, axis: int, mode: str, origin: Any = 0) -> AxisPass:
    taps = np.array(weights, np.complex128 if np.iscomplexobj(weights) else np.float64)
    if taps.ndim != 1 or not len(taps):
        raise ValueError(f"a kernel must be a 1-D array with at least one weight, but has shape {taps.shape}")
    before = len(taps) // 2 + integer(origin, "origin")
    if not 0 <= before < len(taps):
        raise ValueError(f"origin={origin} lies outside a kernel of length {len(taps)}")
    return AxisPass(axis, taps, before, mode)


def convolution(weights: Any, axis: int, mode: str, origin: Any = 0) -> AxisPass:
    mirrored = correlation(weights, axis, mode, origin)
    return mirrored._replace(weights=mirrored.weights[::-1], before=mirrored.after)


def gaussian(sigma: Any, order: Any, radius: Any, axis: int, mode: str, truncate: Any) -> AxisPass | None:
    """None for a sigma of zero, which leaves its axis alone."""
    sigma, order = _size(sigma, "sigma"), integer(order, "order", 0)
    reach = _size(truncate, "truncate") * sigma + 0.5 if radius is None else integer(radius, "radius", 0)
    if sigma <= 1e-15:
        return None
    if reach >= _LONGEST_RADIUS + 1:
        given = f"sigma={sigma:g} with truncate={truncate}" if radius is None else f"radius={radius}"
        raise ValueError(
            f"{given} reaches too far along axis {axis}: the limit is a radius of {_LONGEST_RADIUS:,} cells; "
            "pass a smaller radius=, or filter a thinned view such as ds.lazy[::100]"
        )
    if order > _HIGHEST_ORDER:
        raise ValueError(f"order={order} is too high for axis {axis}: the limit is {_HIGHEST_ORDER}")
    radius = int(reach)
    places = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    # The n-th derivative of a Gaussian is the Gaussian times a Hermite polynomial.
    hermite: Array = np.polynomial.hermite_e.hermeval(places, [0] * order + [1])
    return convolution(bell / bell.sum() * hermite * (-1 / sigma) ** order, axis, mode)


def window_lengths(size: Any, count: int) -> Shape:
    return tuple(window_length(length, 1) for length in per_axis(size, count, "the window's shape"))


def as_footprint(cells: Any, what: str) -> Array:
    footprint = np.array(cells, bool)
    if not footprint.any():
        raise ValueError(f"{what} has no true cell, so every window would be empty")
    return footprint


def as_window(
    lengths: Shape, footprint: Array | None, origin: Any, axes: Shape, ndim: int, separable: bool = False
) -> Window:
    """SciPy pairs unsorted `axes` with the lengths and the origins only for a `separable` box."""
    origins = [integer(each, "origin") for each in per_axis(origin, len(axes), "origin")]
    sizes = dict(zip(axes if separable else sorted(axes), lengths, strict=True))
    shifts = dict(zip(axes if separable or len(axes) < ndim else range(ndim), origins, strict=True))
    halo = []
    for axis in range(ndim):
        length = sizes.get(axis, 1)
        before = 0 if separable and length == 1 else length // 2 + shifts.get(axis, 0)
        if not 0 <= before < length:
            raise ValueError(
                f"origin={origin} lies outside the window, whose length on axis {axis} is {length}"
            )
        halo.append((before, length - 1 - before))
    box = Window(tuple(halo))
    return (
        box if footprint is None or footprint.all() else box._replace(footprint=footprint.reshape(box.shape))
    )


def mirrored_origins(lengths: Shape, origin: Any) -> list[int]:
    """The origins of a window that has been reversed along every axis."""
    origins = per_axis(origin, len(lengths), "origin")
    return [
        -integer(each, "origin") - (length + 1) % 2 for length, each in zip(lengths, origins, strict=True)
    ]


def as_rank(rank: Any, cells: int) -> int:
    if not -cells <= (number := integer(rank, "rank")) < cells:
        raise ValueError(f"rank={rank} lies outside a window of {cells} cells; pass {-cells} to {cells - 1}")
    return number % cells


def percentile_rank(percentile: Any, cells: int) -> int:
    """As in SciPy, a negative percentile counts from 100."""
    if np.ndim(percentile) or np.asarray(percentile).dtype.kind not in "iuf":
        raise TypeError(f"percentile must be a number, not {percentile!r}")
    if not -100 <= percentile <= 100:
        raise ValueError(f"percentile must be from -100 to 100, not {percentile}")
    return min(int(float(cells) * (percentile + 100.0 if percentile < 0 else percentile) / 100.0), cells - 1)


def window_halo(window: Any, origin: Any, axes: Shape, ndim: int) -> Halo:
    """Enough for a window of this shape, whether or not it is mirrored."""
    lengths, origins = (
        per_axis(window, len(axes), "the window's shape"),
        per_axis(origin, len(axes), "origin"),
    )
    reaches = [
        window_length(n, 1) // 2 + abs(integer(o, "origin")) for n, o in zip(lengths, origins, strict=True)
    ]
    if list(axes) != sorted(axes):  # SciPy's filters differ in which of these goes with which axis.
        reaches = [max(lengths) // 2 + max(map(abs, origins))] * len(axes)
    depths = dict(zip(axes, reaches, strict=True))
    return tuple((depths.get(axis, 0),) * 2 for axis in range(ndim))


def window_modes(mode: Any, axes: Shape, ndim: int) -> list[str]:
    modes = dict(zip(axes, as_modes(mode, len(axes)), strict=True))
    return [modes.get(axis, "constant") for axis in range(ndim)]
