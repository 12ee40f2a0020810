"""The filters, with SciPy's signatures."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._base.grid import Array
from dosna_like._dataset.arguments import is_sequence, per_axis
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import Options, ResultOptions
from dosna_like.ndimage._combined import Magnitude, Total
from dosna_like.ndimage._general import scipy_filter
from dosna_like.ndimage._linear import Passes, joined_over_axes, laplace_at_once, separable
from dosna_like.ndimage._neighbourhoods import extremes, ranks, weighted_sums, windowed
from dosna_like.ndimage._parameters import (
    as_axes,
    as_axis,
    as_mode,
    as_modes,
    as_rank,
    convolution,
    correlation,
    gaussian,
    percentile_rank,
    window_length,
)
from dosna_like.ndimage._running import in_scipys_order
from dosna_like.ndimage._separable import AxisPass

Integers: TypeAlias = int | Sequence[int]
Modes: TypeAlias = str | Sequence[str]


@in_scipys_order
def gaussian_filter(
    input: Expression,
    sigma: float | Sequence[float],
    order: Integers = 0,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Smooth with a Gaussian, or take its derivatives.

    Integer input gives float32.

    Args:
        input: A dataset or an expression.
        sigma: The standard deviation in cells: one value, or one for each of `axes`. 0 skips an axis.
        order: The derivative along each axis; 0 only smooths.
        mode: What lies beyond the edges: "reflect", "nearest", "mirror", "wrap", or "constant" for `cval`.
        truncate: The kernel's radius, in multiples of `sigma`.
        radius: The same in cells, in place of `truncate`.
        axes: The axes to filter. The default is all.
        output: The type of the result, which `dtype=` gives too.
        options: `name=`, which stores the result, and the options that `Expression` describes.

    Example:
        smooth = ndimage.gaussian_filter(frames, (0, 1.5, 1.5))
    """

    def plan(ndim: int) -> list[AxisPass | None]:
        chosen = as_axes(axes, ndim)
        sigmas, orders, radii = (per_axis(given[k], len(chosen), k) for k in ("sigma", "order", "radius"))
        settings = zip(sigmas, orders, radii, chosen, as_modes(mode, len(chosen)), strict=True)
        return [gaussian(*setting, truncate) for setting in settings]

    given = dict(sigma=sigma, order=order, mode=mode, cval=cval, truncate=truncate, radius=radius, axes=axes)
    return separable("gaussian_filter", input, options, given, plan)


@in_scipys_order
def gaussian_filter1d(
    input: Expression,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Apply `gaussian_filter`, whose arguments it takes, along one `axis`.

    Integer input gives float32.
    """

    def plan(ndim: int) -> list[AxisPass]:
        if only := gaussian(sigma, order, radius, as_axis(axis, ndim), as_mode(mode), truncate):
            return [only]
        raise ValueError(f"sigma must be positive, not {sigma}")

    given = dict(sigma=sigma, axis=axis, order=order, mode=mode, cval=cval, truncate=truncate, radius=radius)
    return separable("gaussian_filter1d", input, options, given, plan)


@in_scipys_order
def uniform_filter(
    input: Expression,
    size: Integers = 3,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The mean over a box of `size`, which `origin` shifts. A NaN affects only the boxes that hold it.

    Integer input gives float32.
    """

    def plan(ndim: int) -> list[AxisPass]:
        chosen = as_axes(axes, ndim)
        sizes = [window_length(length, 0) for length in per_axis(size, len(chosen), "size")]
        settings = zip(
            sizes, chosen, as_modes(mode, len(chosen)), per_axis(origin, len(chosen), "origin"), strict=True
        )
        return [correlation(np.full(n, 1 / n), axis, own, shift) for n, axis, own, shift in settings if n > 1]

    given = dict(size=size, mode=mode, cval=cval, origin=origin, axes=axes)
    return separable("uniform_filter", input, options, given, plan)


@in_scipys_order
def convolve1d(
    input: Expression,
    weights: ArrayLike,
    axis: int = -1,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Convolve along one `axis` with the 1-D `weights`, which `origin` shifts.

    Integer input gives float32.
    """

    def plan(ndim: int) -> list[AxisPass]:
        return [convolution(weights, as_axis(axis, ndim), as_mode(mode), origin)]

    given = dict(weights=weights, axis=axis, mode=mode, cval=cval, origin=origin)
    return separable("convolve1d", input, options, given, plan)


@in_scipys_order
def correlate1d(
    input: Expression,
    weights: ArrayLike,
    axis: int = -1,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Correlate along one `axis` with the 1-D `weights`, which `origin` shifts.

    Integer input gives float32.
    """

    def plan(ndim: int) -> list[AxisPass]:
        return [correlation(weights, as_axis(axis, ndim), as_mode(mode), origin)]

    given = dict(weights=weights, axis=axis, mode=mode, cval=cval, origin=origin)
    return separable("correlate1d", input, options, given, plan)


@in_scipys_order
def sobel(
    input: Expression,
    axis: int = -1,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The Sobel derivative along one `axis`, smoothed along the others.

    Integer input gives float32.
    """

    def plan(ndim: int) -> list[AxisPass]:
        along, modes = as_axis(axis, ndim), as_modes(mode, ndim)
        across = [correlation([1, 2, 1], other, modes[other]) for other in range(ndim) if other != along]
        return [correlation([-1, 0, 1], along, modes[along]), *across]

    return separable("sobel", input, options, dict(axis=axis, mode=mode, cval=cval), plan)


@in_scipys_order
def laplace(
    input: Expression,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The sum of the second differences along `axes`, by default all.

    Integer input gives float32.
    """

    def term(own: Options, ndim: int, axis: int, mode: str) -> tuple[str, Options, Passes]:
        return "correlate1d", dict(weights=[1, -2, 1], axis=axis), [correlation([1, -2, 1], axis, mode)]

    given = dict(mode=mode, cval=cval, axes=axes)
    return joined_over_axes("laplace", input, options, given, term, Total, laplace_at_once)


@in_scipys_order
def gaussian_laplace(
    input: Expression,
    sigma: float | Sequence[float],
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Integers | None = None,
    truncate: float = 4.0,
    radius: int | Sequence[int | None] | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The sum of a Gaussian's second derivatives along `axes`, by default all.

    `sigma`, `truncate` and `radius` are those of `gaussian_filter`. Integer input gives float32.
    """
    given = dict(sigma=sigma, mode=mode, cval=cval, axes=axes, truncate=truncate, radius=radius)
    term = functools.partial(_gaussian_derivative, 2)
    return joined_over_axes("gaussian_laplace", input, options, given, term, Total)


@in_scipys_order
def gaussian_gradient_magnitude(
    input: Expression,
    sigma: float | Sequence[float],
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Integers | None = None,
    truncate: float = 4.0,
    radius: int | Sequence[int | None] | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The length of the gradient, from a Gaussian's first derivatives along `axes`, by default all.

    `sigma`, `truncate` and `radius` are those of `gaussian_filter`. As in SciPy, `sigma` covers every axis,
    whatever `axes` is. Integer input gives float32.
    """
    given = dict(sigma=sigma, mode=mode, cval=cval, axes=axes, truncate=truncate, radius=radius)
    term = functools.partial(_gaussian_derivative, 1)
    return joined_over_axes("gaussian_gradient_magnitude", input, options, given, term, Magnitude)


def _gaussian_derivative(
    order: int, own: Options, ndim: int, axis: int, mode: str
) -> tuple[str, Options, Passes]:
    axes, truncate = as_axes(own["axes"], ndim), own["truncate"]
    if order == 1 or len(axes) == ndim:  # SciPy pairs `sigma` with `axes` only in a Laplacian of some axes.
        axes = tuple(range(ndim))
    widths = dict(zip(axes, per_axis(own["sigma"], len(axes), "sigma"), strict=True))
    sigmas, radii = [widths.get(n, 0) for n in range(ndim)], per_axis(own["radius"], ndim, "radius")
    orders = [order * (n == axis) for n in range(ndim)]
    passes = [gaussian(sigmas[n], orders[n], radii[n], n, mode, truncate) for n in range(ndim)]
    return "gaussian_filter", dict(sigma=sigmas, order=orders, radius=radii, truncate=truncate), passes


@in_scipys_order
def separable_filter(
    input: Expression,
    kernels: Sequence[ArrayLike | None],
    mode: Modes = "reflect",
    cval: float = 0.0,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Convolve each axis in turn with its entry of `kernels`, and leave out those that have None.

    Integer input gives float32.
    """

    def plan(ndim: int) -> list[AxisPass]:
        if not is_sequence(kernels):
            raise TypeError(f"kernels must be a list with a kernel, or None, for each axis; not {kernels!r}")
        settings = zip(per_axis(kernels, ndim, "kernels"), range(ndim), as_modes(mode, ndim), strict=True)
        return [convolution(*setting) for setting in settings if setting[0] is not None]

    given = dict(kernels=kernels, mode=mode, cval=cval)
    return separable(
        "separable_filter", input, options, given, plan, lambda own: functools.partial(_in_turn, **own)
    )


def _in_turn(
    block: Array, dtype: Any, kernels: Sequence[ArrayLike | None], mode: Modes, cval: float
) -> Array:
    for axis, (kernel, own) in enumerate(zip(kernels, as_modes(mode, block.ndim), strict=True)):
        if kernel is not None:
            block = scipy_filter("convolve1d", dict(weights=kernel, axis=axis, mode=own, cval=cval))(
                block, dtype
            )
    return block


@in_scipys_order
def median_filter(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The median over a window, which is a box of `size` or the true cells of `footprint`.

    The result has the input's type, and is NaN where the window holds one.
    """
    given = dict(size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes)
    return windowed("median_filter", input, options, given, ranks, rank_in=lambda cells: cells // 2)


@in_scipys_order
def rank_filter(
    input: Expression,
    rank: int,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The value at position `rank` of each sorted window. A negative rank counts from the largest.

    The window is a box of `size`, or the true cells of `footprint`. The result has the input's type, and is
    NaN where the window holds one.
    """
    given = dict(rank=rank, size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes)
    return windowed("rank_filter", input, options, given, ranks, rank_in=functools.partial(as_rank, rank))


@in_scipys_order
def percentile_filter(
    input: Expression,
    percentile: float,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The value at a `percentile` of each window, without interpolation. A negative one counts from 100.

    The window is a box of `size`, or the true cells of `footprint`. The result has the input's type, and is
    NaN where the window holds one.
    """
    given = dict(
        percentile=percentile, size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes
    )
    return windowed(
        "percentile_filter",
        input,
        options,
        given,
        ranks,
        rank_in=functools.partial(percentile_rank, percentile),
    )


@in_scipys_order
def minimum_filter(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The minimum over a window, which is a box of `size` or the true cells of `footprint`.

    The result has the input's type, and is NaN where the window holds one.
    """
    given = dict(size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes)
    return windowed("minimum_filter", input, options, given, extremes, largest=False)


@in_scipys_order
def maximum_filter(
    input: Expression,
    size: Integers | None = None,
    footprint: ArrayLike | None = None,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The maximum over a window, which is a box of `size` or the true cells of `footprint`.

    The result has the input's type, and is NaN where the window holds one.
    """
    given = dict(size=size, footprint=footprint, mode=mode, cval=cval, origin=origin, axes=axes)
    return windowed("maximum_filter", input, options, given, extremes, largest=True)


@in_scipys_order
def convolve(
    input: Expression,
    weights: ArrayLike,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Convolve with `weights`, which have an axis for each of `axes`, by default all.

    As in SciPy, the result has the input's type unless `dtype=` is given.
    """
    given = dict(weights=weights, mode=mode, cval=cval, origin=origin, axes=axes)
    return windowed("convolve", input, options, given, weighted_sums)


@in_scipys_order
def correlate(
    input: Expression,
    weights: ArrayLike,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Correlate with `weights`, which have an axis for each of `axes`, by default all.

    As in SciPy, the result has the input's type unless `dtype=` is given.
    """
    given = dict(weights=weights, mode=mode, cval=cval, origin=origin, axes=axes)
    return windowed("correlate", input, options, given, weighted_sums)
