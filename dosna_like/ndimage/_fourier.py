"""SciPy's `fftconvolve`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._dataset.arguments import axes_or_all, one_of
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.writing import ResultOptions, check_unnamed
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.elementwise import applied, astype
from dosna_like._graph.fourier import transformed
from dosna_like._graph.lines import longest_line
from dosna_like._graph.locating import geometry_of
from dosna_like._graph.reduced import check_numeric
from dosna_like._graph.shaping import full
from dosna_like._graph.views import Relocated, converted, indexed
from dosna_like.base.geometry import dimensions, fitted, from_dimensions
from dosna_like.base.grid import Region, Shape, clip, extent
from dosna_like.ndimage._calls import check_array
from dosna_like.ndimage._overlap_save import OverlapSave
from dosna_like.storage import Source


def fftconvolve(
    x: Expression, kernel: ArrayLike, mode: str = "full", axes: Any = None, **options: Unpack[ResultOptions]
) -> Expression:
    """Convolve by Fourier transforms, as `scipy.signal.fftconvolve` does. Single precision stays single.

    A NaN spoils only the windows that hold it. That does not hold for a kernel that is an expression, takes
    over 8 MiB, or varies along an axis that is not convolved: all of the array is then transformed at once.

    Args:
        x: A dataset or an expression.
        kernel: An array, with as many axes.
        mode: "full" for all cells that the kernel reaches, "same" for the shape of `x`, or "valid" for the
            cells that need no padding.
        axes: Those to convolve, by default all. Along the others, the two are broadcast.
        options: `name=`, which stores the result, and the options that `Expression` describes.

    Example:
        blurred = ndimage.fftconvolve(volume, psf, "same")
    """
    check_array("fftconvolve", x)
    one_of(mode, ["full", "same", "valid"], "mode")
    if np.ndim(kernel) != x.ndim:
        raise ValueError(f"the kernel must have {x.ndim} axes, but its shape is {np.shape(kernel)}")
    own = axes_or_all(axes, x.ndim, "axes")
    if axes is not None and not own:
        raise ValueError("axes= must name at least one axis")
    result = derived(
        "fftconvolve({}, {})",
        functools.partial(_convolved, mode, own),
        [x, kernel],
        named=dict(mode=mode, axes=own),
    )
    rest: Any = dict(options)
    if (name := rest.pop("name", None)) is not None:
        return result.copy(name, **rest)
    check_unnamed("fftconvolve", rest, ["dtype"])
    return result._view(
        "", lambda source: converted(source, np.dtype(rest.get("dtype") or source.layout.dtype))
    )


def _convolved(mode: str, axes: Shape, source: Source, kernel: Source) -> Source:
    shape, reach = source.layout.shape, kernel.layout.shape
    types = [check_numeric(each, "fftconvolve") for each in (source, kernel)]
    dtype = np.result_type(np.float32, *(each if each.kind in "fc" else np.float64 for each in types))
    if not math.prod(shape) or not math.prod(reach):
        return full(source.layout, (0,), np.zeros((), dtype))
    long = [axis for axis in axes if 1 not in (shape[axis], reach[axis])]
    part = _wanted(mode, shape, reach, axes, long)
    weights, varies = kernel.as_array(), any(n > 1 for axis, n in enumerate(reach) if axis not in long)
    is_small = weights is not None and weights.nbytes <= longest_line() and np.isfinite(weights).all()
    if weights is None or not is_small or varies or not long:
        starts = (own.start - (reach[axis] - 1) // 2 * (axis in axes) for axis, own in enumerate(part))
        before = dimensions(geometry_of(source), len(shape))
        geometry = from_dimensions(
            fitted([own.resampled(start, 1) for own, start in zip(before, starts, strict=True)], extent(part))
        )
        return Relocated(
            indexed(_at_once(astype(source, dtype), astype(kernel, dtype), long), part), geometry
        )
    layout = derived_layout(source.layout, extent(part), dtype, clip(source.layout.chunks, extent(part)))
    halo = tuple((n // 2, (n - 1) // 2) for n in reach)
    first = [own.start - after for own, (_, after) in zip(part, halo, strict=True)]
    return OverlapSave(source, layout, weights.astype(dtype), halo, first, banded=False)


def _wanted(mode: str, shape: Shape, reach: Shape, axes: Shape, long: Sequence[int]) -> Region:
    """The mode's part of the full convolution."""
    sides = list(enumerate(zip(shape, reach, strict=True)))
    if any(len({n, k} - {1}) > 1 for axis, (n, k) in sides if axis not in axes):
        raise ValueError(f"the shapes {shape} and {reach} must agree along the axes that are not convolved")
    if mode == "valid" and len({shape[a] > reach[a] for a in long if shape[a] != reach[a]}) > 1:
        raise ValueError(
            f"for the mode 'valid', one of {shape} and {reach} must be the larger along every axis"
        )
    part = []
    for axis, (n, k) in sides:
        length = n + k - 1 if axis in long else max(n, k)
        kept = n if mode == "same" else abs(n - k) + 1 if mode == "valid" and axis in long else length
        part.append(slice((length - kept) // 2, (length + kept) // 2))
    return tuple(part)


def _at_once(source: Source, kernel: Source, axes: Sequence[int]) -> Source:
    """The full convolution, with some padding after it."""
    from scipy.fft import next_fast_len

    if not axes:
        return applied(np.multiply, source, kernel)
    is_real = source.layout.dtype.kind != "c"
    sizes = [next_fast_len(source.layout.shape[a] + kernel.layout.shape[a] - 1, is_real) for a in axes]
    spectra = (
        transformed(x, "rfft" if is_real else "fft", axes, sizes, "backward") for x in (source, kernel)
    )
    return transformed(
        applied(np.multiply, *spectra), "irfft" if is_real else "ifft", axes, sizes, "backward"
    )
