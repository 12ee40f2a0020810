"""Filters that pick one value of each window: by a compiled kernel where one serves, and else by SciPy."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._dataset.arguments import integer
from dosna_like._graph.conversions import note_loss, note_losses
from dosna_like.base.grid import Array, Region, at
from dosna_like.ndimage._block_filter import BlockFilter
from dosna_like.ndimage._calls import Input, Integers, image_filter_like, is_exact
from dosna_like.ndimage._linear import convolve
from dosna_like.ndimage._windows import LARGE_WINDOW, RankFilter, Window, as_footprint, border_of, window_of
from dosna_like.storage import Source


@image_filter_like(convolve)
def median_filter(
    input: Input, size: Integers | None = None, footprint: ArrayLike | None = None, **_: Any
) -> Source:
    """The median over a window, which is a box of `size` or the true cells of `footprint`.

    The result has the input's type, and is NaN where the window holds one.
    """
    window = window_of(input, *_size_and_footprint(input))
    return _ranks(input, window, window.size // 2)


@image_filter_like(median_filter)
def rank_filter(input: Input, rank: int, **_: Any) -> Source:
    """The value at position `rank` of each sorted window. A negative rank counts from the largest.

    The window is a box of `size`, or the true cells of `footprint`. The result has the input's type, and is
    NaN where the window holds one.
    """
    window = window_of(input, *_size_and_footprint(input))
    if not -(cells := window.size) <= (number := integer(rank, "rank")) < cells:
        raise ValueError(f"rank={rank} lies outside a window of {cells} cells; pass {-cells} to {cells - 1}")
    return _ranks(input, window, number % cells)


@image_filter_like(median_filter)
def percentile_filter(input: Input, percentile: float, **_: Any) -> Source:
    """The value at a `percentile` of each window, without interpolation. A negative one counts from 100.

    The window is a box of `size`, or the true cells of `footprint`. The result has the input's type, and is
    NaN where the window holds one.
    """
    window = window_of(input, *_size_and_footprint(input))
    if np.ndim(percentile) or np.asarray(percentile).dtype.kind not in "iuf":
        raise TypeError(f"percentile must be a number, not {percentile!r}")
    if not -100 <= percentile <= 100:
        raise ValueError(f"percentile must be from -100 to 100, not {percentile}")
    rank = int(float(window.size) * (percentile + 100.0 if percentile < 0 else percentile) / 100.0)
    return _ranks(input, window, min(rank, window.size - 1))


def _size_and_footprint(input: Input) -> tuple[Any, Array | None]:
    size, footprint, structure = map(input.arguments.get, ("size", "footprint", "structure"))
    if structure is not None:
        if size is not None:
            raise ValueError(f"{input.verb} takes its window from structure, so it takes no size beside it")
        if not np.isfinite(structure := np.asarray(structure, float)).all():
            raise ValueError("structure must be finite; leave cells out of the window with footprint=")
        footprint = np.ones(structure.shape, bool) if footprint is None else footprint
        if (shape := np.shape(footprint)) != structure.shape:
            raise ValueError(f"footprint has shape {shape}, but structure has shape {structure.shape}")
    if (size is None) == (footprint is None):
        raise ValueError(f"{input.verb} needs either size or footprint")
    return (size, None) if footprint is None else (np.shape(footprint), as_footprint(footprint, "footprint"))


def _ranks(input: Input, window: Window, rank: int) -> Source:
    input.check_single_mode()
    line = input.ndim == 1 and window.footprint is None
    kernel = functools.partial(_with_nan, _scipys_rank, window)
    own = dict(window=window, rank=rank, mode=input.arguments["mode"], cval=input.arguments["cval"])
    table = 0 if line else window.table_bytes(input)
    by_scipy = BlockFilter(input._replace(arguments=own), window.halo, kernel, table_bytes=table)
    # Along a single axis, SciPy's time grows only with the logarithm of the window.
    slower = (line and window.size > LARGE_WINDOW) or window.dwarfs(input.shape)
    return by_scipy if slower and 0 < rank < window.size - 1 else _compiled(input, by_scipy, window, rank)


def extremes(input: Input, name: str) -> Source:
    """SciPy's `minimum_filter`, `maximum_filter`, `grey_erosion` or `grey_dilation`."""
    from scipy import ndimage

    (size, footprint), flat = _size_and_footprint(input), input.arguments.get("structure") is None
    separable = flat and (footprint is None or bool(footprint.all()))
    window = window_of(input, size, footprint, separable, mirrored=name == "grey_dilation")
    kernel = functools.partial(_with_nan, getattr(ndimage, name), window)
    kind, table = BlockFilter if flat else _NonFlat, 0 if separable else window.table_bytes(input)
    by_scipy = kind(input._replace(verb=name), window.halo, kernel, table_bytes=table)
    if not flat or (not separable and window.dwarfs(input.shape)):
        return by_scipy
    rank = window.size - 1 if name in ("maximum_filter", "grey_dilation") else 0
    return _compiled(input, by_scipy, window, rank)


def _compiled(input: Input, by_scipy: Source, window: Window, rank: int) -> Source:
    """The compiled filter in place of SciPy's, unless a type might lose a value."""
    own, dtype = input.source.layout.dtype.newbyteorder("="), by_scipy.layout.dtype
    cval = border_of(input, window)
    if own == dtype and own.kind == "f" and abs(cval) <= float(np.finfo(own).max):
        cval = own.type(cval)  # Rounding keeps the order, so it may come first.
    exact = np.can_cast(own, dtype) and dtype.kind != "c" and is_exact(cval, own)
    return RankFilter(input, by_scipy.layout, window, cval, rank) if exact else by_scipy


class _NonFlat(BlockFilter):
    """SciPy adds a `structure` in the input's own type, where the sums may wrap whatever the result's is."""

    cell_bytes = 40

    def _checked(self, block: Array, part: Region, dtype: np.dtype[Any]) -> Array:
        values, given = at(self._run(block, dtype), part), block.dtype
        if given.kind == "f" and np.can_cast(given, dtype):
            return values
        exact = at(self._run(block.astype(np.float64), None), part)
        note_losses(exact, dtype)
        if given.kind in "iu" and not np.allclose(values, exact, rtol=1e-6, atol=2):
            note_loss(f"Sums with the structure do not fit {given}; convert the input with astype first.")
        return values


def _with_nan(function: Any, window: Window, block: Array, /, cval: float, **arguments: Any) -> Array:
    """A function of SciPy's, with NaN for each window that holds one."""
    from scipy import ndimage

    missing, border = np.isnan(block) if block.dtype.kind == "f" else np.False_, bool(cval != cval)
    # A NaN would upset the order that SciPy keeps along a line, and so spoil other windows too.
    clean = np.where(missing, 0, block) if missing.any() else block
    result = np.asarray(function(clean, cval=0 if border else cval, **arguments))
    if result.dtype.kind in "fc" and (border or clean is not block):
        # The block has its halo wherever the border is not the constant.
        size = window.shape if window.footprint is None else None
        marks = np.broadcast_to(missing, block.shape)
        near = ndimage.maximum_filter(marks, size, window.footprint, None, "constant", border, window.origin)
        result[near] = np.nan
    return result


def _scipys_rank(block: Array, window: Window, rank: int, output: Any, mode: str, cval: float) -> Any:
    """SciPy's fast filter for one axis is right only for a solid window on a longer line, in a signed type
    that holds `cval` and is the result's too. Any other line goes to its general one, as a single row."""
    from scipy.ndimage import rank_filter

    footprint = np.ones(window.shape, bool) if window.footprint is None else window.footprint
    dtype, origin = block.dtype if output is None else output, window.origin
    if block.ndim != 1:
        return rank_filter(block, rank, None, footprint, dtype, mode, cval, origin)
    if window.footprint is not None:
        row = block.astype(np.float64)[None]
        return rank_filter(row, rank, None, footprint[None], dtype, mode, cval, [0, *origin])[0]
    whole = block.dtype.kind != "f" and abs(cval) < 2**63 and cval == int(cval) and int(block.max()) < 2**63
    # The line has its halo already, unless its border is the constant.
    reach = max(window.halo[0])
    line = np.pad(block.astype(np.int64 if whole else np.float64), reach, constant_values=cval)
    found = rank_filter(line, rank, footprint=footprint, mode=mode, origin=origin)
    return found[reach : reach + len(block)].astype(dtype)
