"""Convolution with a large kernel, by Fourier transforms of overlapping tiles."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._graph import blocks as planning
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import Need, computes, graph
from dosna_like._graph.elementwise import Elementwise
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.shaping import read_converted
from dosna_like.base import host
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import (
    Array,
    Halo,
    Region,
    Shape,
    cells,
    clip,
    cut,
    extent,
    grow,
    padded,
    relative,
    whole,
    with_axis,
    within_broadcast,
)
from dosna_like.storage import Layout, Source

_BAND = 2.0**-20  # Values that are smaller than the largest by more than this are transformed on their own.
_MOST_BANDS = 4
_IN_CACHE = 1 << 18  # Cells.


def _tile(layout: Layout, halo: Halo, itemsize: int) -> Shape:
    """The array is halved for as long as that wastes little on halos, or a block is too large."""
    tile = clip(layout.shape, layout.shape)
    while (nbytes := math.prod(padded(tile, halo)) * itemsize) > planning.SMALLEST and max(tile) > 1:
        depths = [n / max(sum(depth), 1e-3) * (n > 1) for n, depth in zip(tile, halo, strict=True)]
        free = [axis for axis, depth in enumerate(halo) if not any(depth) and tile[axis] > 1]
        axis = free[0] if free else depths.index(max(depths))
        if depths[axis] < (2 if nbytes > 4 * planning.LARGEST // 3 else 16):
            break
        unit = layout.chunks[axis] if tile[axis] >= 2 * layout.chunks[axis] else 1
        tile = with_axis(tile, axis, -(-tile[axis] // (2 * unit)) * unit)
    return tile


def _parts(shape: Shape, axes: Collection[int], most: int) -> Iterator[Region]:
    """They hold these axes whole."""
    return cut(whole(shape), grow(tuple(n if a in axes else 1 for a, n in enumerate(shape)), shape, most))


def _overlap(a: Region, b: Region) -> Region:
    starts = (max(x.start, y.start) for x, y in zip(a, b, strict=True))
    return tuple(slice(at, max(at, min(x.stop, y.stop))) for at, x, y in zip(starts, a, b, strict=True))


def _padded(source: Source, box: Region, dtype: np.dtype[Any], part: Region) -> Array:
    """A part of a box, counted from its corner. It is zero beyond the box, and beyond the source."""
    own = tuple(slice(x.start + at.start, x.stop + at.start) for x, at in zip(part, box, strict=True))
    values = np.zeros(extent(part), dtype)
    if cells(found := _overlap(_overlap(own, box), whole(source.layout.shape))):
        read_converted(source, found, values[relative(found, own)])
    return values


class OverlapSave(TileByTile):
    """The convolution with finite `weights`, which reach as far as `halo`, and have the type to work in.

    Its first cell lies at the index `first` of the input, which is zero beyond its edges. A transform spreads
    its rounding errors over all of its tile. If it is `banded`, values of very different sizes are taken
    apart, so that a cell's error follows those in its own window, and zeros give zero.
    """

    local, overlaps, tolerated = True, True, 1.5

    def __init__(
        self, source: Source, layout: Layout, weights: Array, halo: Halo, first: Sequence[int], banded: bool
    ) -> None:
        from scipy.fft import next_fast_len

        tile = _tile(layout, halo, weights.itemsize)
        super().__init__([source], layout, tile, describe([weights, halo, first, banded, layout.shape]))
        self._weights, self._halo, self._first, self._banded, self.decodes = (
            weights,
            halo,
            first,
            banded,
            True,
        )
        sides = enumerate(zip(padded(tile, halo), halo, strict=True))
        self._sizes = {axis: next_fast_len(n, True) for axis, (n, depth) in sides if any(depth)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_spectrum"}

    @property
    def rereads(self) -> bool:  # type: ignore[override]
        """It reads a few planes at a time, which only steps that take each cell on its own can bear."""
        return any(computes(x) and not isinstance(x, Elementwise) for x in graph(self.inputs[0]))

    def _box(self, tiles: Region) -> Region:
        """All cells of their windows, also those beyond the input."""
        sides = zip(tiles, self._first, self._halo, strict=True)
        return tuple(slice(x.start + at - before, x.stop + at + after) for x, at, (before, after) in sides)

    def reads(self, tiles: Region) -> list[Need]:
        return [(0, _overlap(self._box(tiles), whole(self.inputs[0].layout.shape)))]

    def work_bytes(self, region: Region) -> int:
        return (1 + 4 * self._banded) * self._weights.itemsize * math.prod(padded(self.tile, self._halo))

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [axis.resampled(first, 1) for axis, first in zip(inputs[0], self._first, strict=True)]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        box = self._box(tile)
        read = functools.partial(_padded, inputs[0], box, self._weights.dtype)
        if not self._banded and np.isfinite(self._convolved(read, self._spectrum, out)).all():
            return
        if (finite := np.isfinite(block := read(whole(extent(box))))).all():
            values = self._in_bands(block)
        else:
            values = self._spoilt(self._in_bands(np.where(finite, block, 0)), block)
        out[...] = as_type(values, out.dtype)

    @functools.cached_property
    def _spectrum(self) -> Array:
        return self._spectrum_of(self._weights)

    def _spectrum_of(self, weights: Array) -> Array:
        """All but along the first of several axes, where it would take as much memory as a tile."""
        return self._forward(weights, list(self._sizes)[1:] or self._sizes)

    def _forward(self, block: Array, axes: Collection[int]) -> Array:
        """One axis at a time, so that lines of mere padding are not transformed."""
        import scipy.fft

        for axis in sorted(axes, reverse=True):
            transform = scipy.fft.fft if block.dtype.kind == "c" else scipy.fft.rfft
            block = transform(block, self._sizes[axis], axis, overwrite_x=axis < max(axes))
        return block

    def _back(self, values: Array, axes: Iterable[int], out: Array) -> None:
        """Only the cells whose windows lie within the block."""
        import scipy.fft

        for axis in axes:
            inverse = scipy.fft.ifft if out.dtype.kind == "c" or axis < max(self._sizes) else scipy.fft.irfft
            values, first = inverse(values, self._sizes[axis], axis, overwrite_x=True), sum(self._halo[axis])
            values = values[(*[slice(None)] * axis, slice(first, first + out.shape[axis]))]
        out[...] = values

    @np.errstate(all="ignore")
    def _convolved(self, read: Callable[[Region], Array], spectrum: Array, out: Array) -> Array:
        """Planes, then lines across them, then planes again, each in parts that stay in cache.

        `read` gives a part of the block as a new array, with zeros beyond it.
        """
        (first, *others), sizes = self._sizes, tuple(self._sizes.get(a, n) for a, n in enumerate(out.shape))
        if not others:
            self._back(self._forward(read(whole(sizes)), [first]) * spectrum, [first], out)
            return out
        shape = tuple(spectrum.shape[axis] if axis in others else n for axis, n in enumerate(sizes))
        work = host.spare_array(math.prod(shape), spectrum.dtype).reshape(shape)

        def planes(part: Region) -> Region:
            return tuple(slice(None) if axis in others else side for axis, side in enumerate(part))

        for part in _parts(sizes, others, _IN_CACHE):
            work[planes(part)] = self._forward(read(part), others)
        kept = work[(*[slice(None)] * first, slice(out.shape[first]))]
        for part in _parts(shape, [first], _IN_CACHE // 8):
            lines = self._forward(work[part].copy(), [first])
            lines *= self._forward(spectrum[within_broadcast(part, spectrum.shape)], [first])
            self._back(lines, [first], kept[part])
        for part in _parts(out.shape, others, _IN_CACHE):
            self._back(kept[planes(part)], others, out[part])
        return out

    def _applied(self, block: Array, spectrum: Array) -> Array:
        """For a block that is in memory."""
        read = functools.partial(_padded, ArraySource(block), whole(block.shape), block.dtype)
        shape = [n - sum(depth) for n, depth in zip(block.shape, self._halo, strict=True)]
        return self._convolved(read, spectrum, np.empty(shape, block.dtype))

    def _reached(self, cells: Array, taps: Array) -> Array:
        """Which windows have one of these cells under one of these taps."""
        return np.asarray(self._applied(cells.astype(float), self._spectrum_of(taps.astype(float))) > 0.5)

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
            cells = np.moveaxis(np.asarray(rows.reshape(count, step, *rows.shape[1:]).any(1)), 0, axis)
        return bool(cells.all())

    def _spoilt(self, values: Array, block: Array) -> Array:
        """With what a plain sum gives for the windows that hold a NaN or an infinity."""
        weights = self._weights
        if weights.dtype.kind == "c":
            return np.where(self._reached(~np.isfinite(block), weights != 0), complex(np.nan, np.nan), values)
        for sign, taps in ((1, weights > 0), (-1, weights < 0)):
            for value, held in (
                (np.inf, block == np.inf),
                (-np.inf, block == -np.inf),
                (np.nan, np.isnan(block)),
            ):
                if taps.any() and held.any():
                    with np.errstate(invalid="ignore"):
                        values[self._reached(held, taps)] += sign * value
        return values
