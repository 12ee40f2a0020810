"""Convolution with a large kernel, by Fourier transforms of overlapping tiles."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from dosna_like._comm.wire import describe
from dosna_like._dataset.arguments import one_of
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.writing import ResultOptions, check_unnamed
from dosna_like._graph import blocks as planning
from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import Need, derived_layout
from dosna_like._graph.elementwise import applied, astype
from dosna_like._graph.fourier import transformed
from dosna_like._graph.halo import fill_outside, inside, read_block, regions_with_halo
from dosna_like._graph.lines import longest_line
from dosna_like._graph.locating import geometry_of
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.reduced import check_numeric
from dosna_like._graph.shaping import extended, full
from dosna_like._graph.views import Relocated, converted, indexed
from dosna_like.base import host
from dosna_like.base.geometry import dimensions, from_dimensions
from dosna_like.base.grid import Array, Halo, Region, Shape, clip, cut, extent, grow, padded, whole, with_axis
from dosna_like.ndimage._calls import check_array
from dosna_like.storage import Layout, Source

_BAND = 2.0**-20  # Values that are smaller than the largest by more than this are transformed on their own.
_MOST_BANDS = 4
_IN_CACHE = 1 << 15  # Cells.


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
    own = tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim, "axes")
    if axes is not None and not own:
        raise ValueError("axes= must name at least one axis")
    result = derived("fftconvolve({}, {})", functools.partial(_convolved, mode, own), [x, kernel])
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
    if (
        weights is None
        or weights.nbytes > longest_line()
        or varies
        or not long
        or not np.isfinite(weights).all()
    ):
        axes_before = zip(dimensions(geometry_of(source), len(shape)), part, reach, strict=True)
        geometry = from_dimensions([own.resampled(x.start - (k - 1) // 2, 1) for own, x, k in axes_before])
        return Relocated(
            indexed(_at_once(astype(source, dtype), astype(kernel, dtype), long), part), geometry
        )
    halo = tuple((n // 2, (n - 1) // 2) for n in reach)
    starts = [x.start - after for x, (_, after) in zip(part, halo, strict=True)]
    widths = [
        (max(0, -a), max(0, a + n - own)) for a, n, own in zip(starts, extent(part), shape, strict=True)
    ]
    source = extended(source, widths, "constant", [np.zeros(2, source.layout.dtype)] * len(shape))
    layout = derived_layout(source.layout, source.layout.shape, dtype, source.layout.chunks)
    result = Overlapping(
        source, layout, weights.astype(dtype), halo, ["constant"] * len(shape), 0, banded=False
    )
    part = tuple(slice(max(0, a), max(0, a) + n) for a, n in zip(starts, extent(part), strict=True))
    return result if part == whole(layout.shape) else indexed(result, part)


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


def _tile(layout: Layout, halo: Halo, itemsize: int) -> Shape:
    """The array is halved for as long as that wastes little on halos, or a block is too large."""
    tile = clip(layout.shape, layout.shape)
    while (nbytes := math.prod(padded(tile, halo)) * itemsize) > planning.SMALLEST and max(tile) > 1:
        depths = [n / max(sum(depth), 1e-3) * (n > 1) for n, depth in zip(tile, halo, strict=True)]
        free = [axis for axis, depth in enumerate(halo) if not any(depth) and tile[axis] > 1]
        axis = free[0] if free else depths.index(max(depths))
        if depths[axis] < (2 if nbytes > 2 * planning.LARGEST // 3 else 16):
            break
        unit = layout.chunks[axis] if tile[axis] >= 2 * layout.chunks[axis] else 1
        tile = with_axis(tile, axis, -(-tile[axis] // (2 * unit)) * unit)
    return tile


def _parts(shape: Shape, axes: Collection[int]) -> Iterator[Region]:
    """Small ones that hold these axes whole, whatever their length."""
    lines = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
    for part in cut(whole(shape), grow(lines, shape, _IN_CACHE)):
        yield tuple(slice(None) if axis in axes else side for axis, side in enumerate(part))


class Overlapping(TileByTile):
    """The convolution with finite `weights`, which reach as far as `halo`, and have the type to work in.

    A transform spreads its rounding errors over all of its tile. If it is `banded`, values of very different
    sizes are taken apart, so that a cell's error follows those in its own window, and zeros give zero.
    """

    local, overlaps, rereads, tolerated = True, True, True, 1.5

    def __init__(
        self,
        source: Source,
        layout: Layout,
        weights: Array,
        halo: Halo,
        modes: Sequence[str],
        cval: Any,
        banded: bool,
    ) -> None:
        from scipy.fft import next_fast_len

        tile = _tile(layout, halo, weights.itemsize)
        super().__init__([source], layout, tile, describe([weights, halo, modes, cval, banded]))
        self._weights, self._halo, self._modes, self._cval, self._banded = weights, halo, modes, cval, banded
        sides = enumerate(zip(padded(tile, halo), halo, strict=True))
        self._sizes = {axis: next_fast_len(n, True) for axis, (n, depth) in sides if any(depth)}
        self.decodes = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_spectrum"}

    def reads(self, tiles: Region) -> Iterator[Need]:
        return ((0, part) for part in regions_with_halo(self.layout.shape, tiles, self._halo, self._modes))

    def work_bytes(self, region: Region) -> int:
        return 5 * self._weights.itemsize * math.prod(padded(self.tile, self._halo))

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
            block = read_block(inputs[0], tile, self._halo, self._modes).astype(
                self._weights.dtype, copy=False
            )
        sides = zip(inside(tile, self._halo, self.layout.shape), self._halo, self._modes, strict=True)
        fill_outside(
            block, self._halo, tuple(x if mode == "constant" else y for x, y, mode in sides), self._cval
        )
        if (finite := np.isfinite(block)).all():
            values = self._in_bands(block)
        else:
            values = self._spoilt(self._in_bands(np.where(finite, block, 0)), block)
        out[...] = as_type(values, out.dtype)

    @functools.cached_property
    def _spectrum(self) -> Array:
        return self._forward(self._weights, self._sizes)

    def _forward(self, block: Array, axes: Collection[int]) -> Array:
        """One axis at a time, so that lines of mere padding are not transformed."""
        import scipy.fft

        for axis in sorted(axes, reverse=True):
            transform = scipy.fft.fft if block.dtype.kind == "c" else scipy.fft.rfft
            block = transform(block, self._sizes[axis], axis, overwrite_x=axis < max(axes))
        return block

    def _back(self, values: Array, axes: Iterable[int], like: Array) -> Array:
        """Only the cells whose windows lie within the block `like`."""
        import scipy.fft

        for axis in axes:
            is_real = axis == max(self._sizes) and like.dtype.kind != "c"
            values = (scipy.fft.irfft if is_real else scipy.fft.ifft)(
                values, self._sizes[axis], axis, overwrite_x=True
            )
            values = values[(*[slice(None)] * axis, slice(sum(self._halo[axis]), like.shape[axis]))]
        return values

    def _applied(self, block: Array, spectrum: Array) -> Array:
        """Planes, then lines across them, then planes again, each in parts that stay in cache."""
        first, *others = self._sizes
        kept = tuple(n - sum(depth) for n, depth in zip(block.shape, self._halo, strict=True))
        shape = tuple(spectrum.shape[a] if a in others else n for a, n in enumerate(block.shape))
        work, result = (
            host.spare_array(math.prod(shape), spectrum.dtype).reshape(shape) if others else block,
            np.empty(kept, block.dtype),
        )
        for part in _parts(block.shape, others) if others else ():
            work[part] = self._forward(block[part], others)
        done = work[(*[slice(None)] * first, slice(kept[first]))] if others else result
        for part in _parts(shape, [first]):
            lines = self._forward(work[part], [first])
            lines *= spectrum[
                tuple(x if n > 1 else slice(None) for x, n in zip(part, spectrum.shape, strict=True))
            ]
            done[part] = self._back(lines, [first], block)
        for part in _parts(done.shape, others) if others else ():
            result[part] = self._back(done[part], others, block)
        return result

    def _reached(self, cells: Array, taps: Array) -> Array:
        """Which windows have one of these cells under one of these taps."""
        return np.asarray(
            self._applied(cells.astype(float), self._forward(taps.astype(float), self._sizes)) > 0.5
        )

    def _in_bands(self, block: Array) -> Array:
        total: Any = 0
        for _ in range(_MOST_BANDS * self._banded):
            sizes = abs(block)
            large = sizes >= _BAND * sizes.max()
            if self._fill_every_window(large):
                break
            total += self._applied(np.where(large, block, 0), self._spectrum) * self._reached(
                large, self._weights != 0
            )
            block = np.where(large, 0, block)
        values = self._applied(block, self._spectrum)
        return values + total if np.ndim(total) else values

    def _fill_every_window(self, cells: Array) -> bool:
        """Each window holds one box of a grid of half its size. So False may be a false alarm."""
        for axis, length in enumerate(self._weights.shape):
            count = cells.shape[axis] // (step := (length + 1) // 2)
            rows = np.moveaxis(cells, axis, 0)[: count * step]
            cells = np.moveaxis(rows.reshape(count, step, *rows.shape[1:]).any(1), 0, axis)
        return bool(cells.all())

    def _spoilt(self, values: Array, block: Array) -> Array:
        """With what a plain sum gives for the windows that hold a NaN or an infinity."""
        weights = self._weights
        if weights.dtype.kind == "c":
            return np.where(self._reached(~np.isfinite(block), weights != 0), complex(np.nan, np.nan), values)
        for sign, taps in ((1, weights > 0), (-1, weights < 0)):
            for value, cells in (
                (np.inf, block == np.inf),
                (-np.inf, block == -np.inf),
                (np.nan, np.isnan(block)),
            ):
                if taps.any() and cells.any():
                    with np.errstate(invalid="ignore"):
                        values[self._reached(cells, taps)] += sign * value
        return values
