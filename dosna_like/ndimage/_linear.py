"""Smoothing, convolution and correlation."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._dataset.arguments import integer, is_sequence, per_axis
from dosna_like._graph.elementwise import astype
from dosna_like._graph.halo import no_halo
from dosna_like._graph.shaping import extended
from dosna_like._graph.views import Cast
from dosna_like.base.grid import Array, with_axis
from dosna_like.ndimage._block_filter import BlockFilter, Kernel, natural_type
from dosna_like.ndimage._calls import Input, Integers, Modes, image_filter, image_filter_like
from dosna_like.ndimage._overlap_save import OverlapSave
from dosna_like.ndimage._separable import AxisPass, Separable, halo_of
from dosna_like.ndimage._truncating import LONGEST, is_compiled, scipys_gaussian, truncating
from dosna_like.ndimage._whole_lines import by_scipys_lines
from dosna_like.ndimage._windows import Correlation, Window, border_of, window_length, window_of
from dosna_like.storage import Layout, Source

_LONGEST_RADIUS = 1 << 21
_HIGHEST_ORDER = 1000  # From about 300 on, the weights are no longer finite.
_FEWEST_FOR_FFT = 700  # Weights. With fewer, the plain sums are quicker.
_LEAST_WEIGHT = np.finfo(np.float64).eps  # SciPy skips the weights that are no larger.


@image_filter
def gaussian_filter(
    input: Input,
    sigma: float | Sequence[float],
    order: Integers = 0,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Integers | None = None,
) -> Source:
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
    settings = zip(input.each("sigma"), input.each("order"), input.each("radius"), input.axes, strict=True)
    return separable(
        input, [found for setting in settings if (found := _gaussian(input, *setting, truncate))]
    )


@image_filter
def gaussian_filter1d(
    input: Input,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Source:
    """Apply `gaussian_filter`, whose arguments it takes, along one `axis`.

    Integer input gives float32.
    """
    if only := _gaussian(input, sigma, order, radius, input.only_axis(), truncate):
        return separable(input, [only])
    raise ValueError(f"sigma must be positive, not {sigma}")


@image_filter
def uniform_filter(
    input: Input,
    size: Integers = 3,
    output: DTypeLike | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
) -> Source:
    """The mean over a box of `size`, which `origin` shifts. A NaN affects only the boxes that hold it.

    Integer input gives float32. If you ask for integers, the rounding of SciPy's running sums may decide the
    last unit: with floats, 64-bit integers or a fractional `cval`. Those sums then run over whole lines, so
    a line must fit in memory, and a NaN spoils the rest of it, with a warning.
    """
    sizes = [window_length(length, 0) for length in input.each("size")]
    settings = zip(sizes, input.axes, input.each("origin"), strict=True)
    passes = [correlation(np.full(n, 1 / n), *rest) for n, *rest in settings if n > 1]
    is_complex = input.source.layout.dtype.kind == "c"
    if passes and not is_complex and _rounding_decides(input, passes):
        return _running_means(input, passes)
    kernel = functools.partial(_correlated, passes, input.modes) if passes and is_complex else None
    return separable(input, [each._replace(is_mean=True) for each in passes], kernel)


def _rounding_decides(input: Input, passes: Sequence[AxisPass]) -> bool:
    """Whether the result is truncated from running sums that a double may not hold exactly."""
    given, dtype = input.source.layout.dtype, input.result_type(np.dtype(np.float32))
    cval = border_of(input, Window(halo_of(passes, input.ndim)))
    if dtype.kind not in "biu" or np.iscomplexobj(cval):
        return False
    largest = max(256**given.itemsize, 256**dtype.itemsize, abs(float(cval)))
    longest = max(len(each.weights) for each in passes)
    return given.kind == "f" or not float(cval).is_integer() or largest * longest > 2**53


def _running_means(input: Input, passes: Sequence[AxisPass]) -> Source:
    """SciPy's first pass over whole lines, and then the others, whose sums may be exact."""
    first, layout = passes[0], linear_layout(input)
    axis, cval = first.axis, input.arguments["cval"]
    own = dict(size=len(first.weights), axis=axis, mode=input.modes[axis], cval=cval, origin=first.origin)
    lines = by_scipys_lines("uniform_filter1d", input.source, axis, {"dtype": layout.dtype}, own)
    means = Cast(lines, layout)
    if len(passes) == 1:
        return means
    sizes = [1 if each == axis else n for each, n in zip(input.axes, input.each("size"), strict=True)]
    rest = input._replace(source=means)
    return rest.through(uniform_filter, layout.dtype, **{**input.arguments, "size": sizes})


def _correlated(
    passes: Sequence[AxisPass], modes: Sequence[str], block: Array, output: Any, cval: Any, **_: Any
) -> Array:
    """In place of SciPy's running sums, whose rounding and NaN depend on where a block starts."""
    from scipy import ndimage

    for each in passes:
        block = ndimage.correlate1d(
            block, each.weights, each.axis, output, modes[each.axis], cval, each.origin
        )
    return block


@image_filter
def convolve1d(
    input: Input,
    weights: ArrayLike,
    axis: int = -1,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Source:
    """Convolve along one `axis` with the 1-D `weights`, which `origin` shifts.

    Integer input gives float32.
    """
    return separable(input, [_convolution(weights, input.only_axis(), origin)])


@image_filter_like(convolve1d)
def correlate1d(input: Input, weights: ArrayLike, **_: Any) -> Source:
    """Correlate along one `axis` with the 1-D `weights`, which `origin` shifts.

    Integer input gives float32.
    """
    return separable(input, [correlation(weights, input.only_axis(), input.arguments["origin"])])


@image_filter
def separable_filter(
    input: Input, kernels: Sequence[ArrayLike | None], mode: Modes = "reflect", cval: float = 0.0
) -> Source:
    """Convolve each axis in turn with its entry of `kernels`, and leave out those that have None.

    Integer input gives float32.
    """
    if not is_sequence(kernels):
        raise TypeError(f"kernels must be a list with a kernel, or None, for each axis; not {kernels!r}")
    passes = [_convolution(each, axis) for axis, each in enumerate(input.each("kernels")) if each is not None]
    return separable(input, passes, _in_turn)


def _in_turn(block: Array, output: Any, kernels: Sequence[Any], mode: Modes, cval: float) -> Array:
    from scipy import ndimage

    for axis, (kernel, own) in enumerate(zip(kernels, per_axis(mode, block.ndim, "mode"), strict=True)):
        block = block if kernel is None else ndimage.convolve1d(block, kernel, axis, output, own, cval)
    return block


@image_filter
def convolve(
    input: Input,
    weights: ArrayLike,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
) -> Source:
    """Convolve with `weights`, which have an axis for each of `axes`, by default all.

    As in SciPy, the result has the input's type unless `dtype=` is given. From 700 weights on, a floating
    result is computed by Fourier transforms in double precision, and equals SciPy's within rounding.
    """
    return _weighted_sums(input, weights, mirrored=True)


@image_filter_like(convolve)
def correlate(input: Input, weights: ArrayLike, **_: Any) -> Source:
    """Correlate with `weights`, which have an axis for each of `axes`, by default all.

    As in SciPy, the result has the input's type unless `dtype=` is given.
    """
    return _weighted_sums(input, weights, mirrored=False)


def _weighted_sums(input: Input, given: Any, mirrored: bool) -> Source:
    if given is None:
        raise ValueError(f"{input.verb} needs weights")
    weights = np.asarray(given, complex if np.iscomplexobj(given) else float)
    taken = abs(weights) > _LEAST_WEIGHT
    window, taps = window_of(input, weights.shape, taken), weights[taken]
    if mirrored:
        window, taps = window.mirrored(), taps[::-1].copy()
    layout = input.result_layout(_type_of_sums(input, weights))
    dtype, cval = layout.dtype, border_of(input, window)
    if dtype.kind in "fc" and len(taps) >= _FEWEST_FOR_FFT and np.isfinite(taps).all() and all(input.shape):
        wide = np.where(taken, weights, 0).astype(np.promote_types(dtype, float)).reshape(window.shape)
        kernel = wide if mirrored else np.flip(wide).conj()
        source = astype(input.source, wide.dtype)
        for axis, mode in enumerate(input.modes):
            widths = with_axis(no_halo(input.shape), axis, window.halo[axis])
            source = extended(source, widths, mode, np.full((input.ndim, 2), cval, wide.dtype))  # type: ignore[arg-type]
        return OverlapSave(source, layout, kernel, window.halo, [x for x, _ in window.halo], banded=True)
    if dtype.kind in "bc" or dtype.str[1:] in ("f2", "u8") or not len(taps) or window.dwarfs(input.shape):
        return BlockFilter(input, window.halo, None, [weights], layout, window.table_bytes(input))
    return Correlation(input, layout, window, cval, taps)


def _type_of_sums(input: Input, weights: Array) -> np.dtype[Any]:
    """SciPy is asked with one weight, since it would make a table for all."""
    input.check_single_mode()
    one = {"weights": weights[(slice(1),) * weights.ndim], "origin": 0}
    return natural_type(input._replace(arguments={**input.arguments, **one}), None)


def separable(input: Input, passes: Sequence[AxisPass], kernel: Kernel | None = None) -> Source:
    """At most one pass for each axis. `kernel` is that of a `BlockFilter`, for what is not compiled."""
    layout = linear_layout(input, passes, kernel)
    if passes and layout.dtype.kind == "f" and not np.iscomplexobj(cval := input.arguments["cval"]):
        return Separable(input.source, layout, passes, input.modes, cval)
    return truncating(input, layout, passes, kernel)


def linear_layout(input: Input, passes: Sequence[AxisPass] = (), kernel: Kernel | None = None) -> Layout:
    """Integers give float32."""
    dtype, factors = input.source.layout.dtype, [input.arguments["cval"], *(each.weights for each in passes)]
    if dtype.kind == "c" or any(map(np.iscomplexobj, factors)):
        return input.result_layout(natural_type(input, kernel))
    return input.result_layout(dtype.newbyteorder("=") if dtype.kind == "f" else np.dtype(np.float32))


def correlation(weights: Any, axis: int, origin: Any = 0) -> AxisPass:
    taps = np.array(weights, np.complex128 if np.iscomplexobj(weights) else np.float64)
    if taps.ndim != 1 or not len(taps):
        raise ValueError(f"a kernel must be a 1-D array with at least one weight, but has shape {taps.shape}")
    before = len(taps) // 2 + integer(origin, "origin")
    if not 0 <= before < len(taps):
        raise ValueError(f"origin={origin} lies outside a kernel of length {len(taps)}")
    return AxisPass(axis, taps, before)


def _convolution(weights: Any, axis: int, origin: Any = 0) -> AxisPass:
    mirrored = correlation(weights, axis, origin)
    return mirrored._replace(weights=mirrored.weights[::-1], before=mirrored.after)


def _gaussian(input: Input, width: Any, order: Any, radius: Any, axis: int, truncate: Any) -> AxisPass | None:
    """None for a sigma of zero, which leaves its axis alone."""
    sigma, order = _size(width, "sigma"), integer(order, "order", 0)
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
    if is_compiled(input) and radius < LONGEST:
        return _convolution(scipys_gaussian(width, order, radius), axis)
    places = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    # The n-th derivative of a Gaussian is the Gaussian times a Hermite polynomial.
    hermite: Array = np.polynomial.hermite_e.hermeval(places, [0] * order + [1])
    return _convolution(bell / bell.sum() * hermite * (-1 / sigma) ** order, axis)


def _size(value: Any, what: str) -> float:
    number = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{what} must be finite and not negative, but is {value}")
    return float(number)
