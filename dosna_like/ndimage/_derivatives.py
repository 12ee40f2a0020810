"""Derivatives, and their sums over axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._dataset.arguments import per_axis
from dosna_like.ndimage._block_filter import BlockFilter
from dosna_like.ndimage._calls import Input, Integers, Modes, as_axis, image_filter, image_filter_like
from dosna_like.ndimage._combined import Magnitude, Total
from dosna_like.ndimage._linear import correlate1d, correlation, gaussian_filter, linear_layout, separable
from dosna_like.ndimage._windows import Correlation, Window, border_of, generate_binary_structure
from dosna_like.storage import Layout, Source

Sigmas: TypeAlias = float | Sequence[float]
Radii: TypeAlias = int | Sequence[int | None] | None


@image_filter
def sobel(
    input: Input, axis: int = -1, output: DTypeLike | None = None, mode: Modes = "reflect", cval: float = 0.0
) -> Source:
    """The Sobel derivative along one `axis`, smoothed along the others.

    Integer input gives float32.
    """
    return _edges(input, [1, 2, 1])


@image_filter_like(sobel)
def prewitt(input: Input, **_: Any) -> Source:
    """The difference along one `axis`, summed over three cells along each of the others.

    Integer input gives float32.
    """
    return _edges(input, [1, 1, 1])


def _edges(input: Input, smoothing: Sequence[int]) -> Source:
    along = as_axis(input.arguments["axis"], input.ndim)
    across = [correlation(smoothing, other) for other in range(input.ndim) if other != along]
    return separable(input, [correlation([-1, 0, 1], along), *across])


@image_filter
def laplace(
    input: Input,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Integers | None = None,
) -> Source:
    """The sum of the second differences along `axes`, by default all.

    Integer input gives float32.
    """
    chosen, layout = input.axes, linear_layout(input)
    if layout.dtype != np.float32 or not 1 <= len(chosen) <= 4:
        difference = dict(weights=[1, -2, 1], origin=0)
        return _joined(input, layout, Total, correlate1d, lambda axis: dict(difference, axis=axis))
    # One correlation with a cross is faster, and in float32 its order of summing cannot be seen.
    box = Window(tuple((1, 1) if axis in chosen else (0, 0) for axis in range(input.ndim)))
    window = box._replace(footprint=generate_binary_structure(len(chosen), 1).reshape(box.shape))
    weights = np.insert(np.ones(2 * len(chosen)), len(chosen), -2 * len(chosen))
    return Correlation(input, layout, window, border_of(input, window), weights)


@image_filter_like(laplace)
def gaussian_laplace(
    input: Input, sigma: Sigmas, *, truncate: float = 4.0, radius: Radii = None, **_: Any
) -> Source:
    """The sum of a Gaussian's second derivatives along `axes`, by default all.

    `sigma`, `truncate` and `radius` are those of `gaussian_filter`. Integer input gives float32.
    """
    return _of_gaussians(input, Total, order=2)


@image_filter_like(gaussian_laplace)
def gaussian_gradient_magnitude(input: Input, sigma: Sigmas, **_: Any) -> Source:
    """The length of the gradient, from a Gaussian's first derivatives along `axes`, by default all.

    `sigma`, `truncate` and `radius` are those of `gaussian_filter`. As in SciPy, `sigma` covers every axis,
    whatever `axes` is. Integer input gives float32.
    """
    return _of_gaussians(input, Magnitude, order=1)


def _of_gaussians(input: Input, join: type[Total], order: int) -> Source:
    own, ndim = input.arguments, input.ndim
    # SciPy pairs `sigma` with `axes` only in a Laplacian of some.
    axes = input.axes if order == 2 and len(input.axes) < ndim else range(ndim)

    def derivative(axis: int) -> dict[str, Any]:
        widths = dict(zip(axes, per_axis(own["sigma"], len(axes), "sigma"), strict=True))
        sigmas, orders = [widths.get(n, 0) for n in range(ndim)], [order * (n == axis) for n in range(ndim)]
        return dict(sigma=sigmas, order=orders, radius=own["radius"], truncate=own["truncate"])

    return _joined(input, linear_layout(input), join, gaussian_filter, derivative)


def _joined(
    input: Input, layout: Layout, join: type[Total], term: Callable[..., Any], along: Callable[[int], Any]
) -> Source:
    """For each of the call's axes, the filter `term` with the arguments `along(axis)`."""
    modes, cval = input.modes, input.arguments["cval"]
    dtype = np.dtype(np.float32) if layout.dtype.char == "e" else layout.dtype
    terms = [input.through(term, dtype, **along(axis), mode=modes[axis], cval=cval) for axis in input.axes]
    return join(terms, layout) if terms else BlockFilter(input, 0, layout=layout)
