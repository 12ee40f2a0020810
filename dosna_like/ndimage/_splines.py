"""The spline through an array's cells: its coefficients, what it reads under each mode, and its values."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._dataset.arguments import integer, one_of
from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.elementwise import applied
from dosna_like._graph.halo import fill_outside, no_halo, read_block, source_index
from dosna_like._graph.shaping import extended
from dosna_like.base.grid import Array, Halo, Region, Shape
from dosna_like.base.spans import c_strides
from dosna_like.ndimage._calls import Input, is_exact
from dosna_like.ndimage._separable import AxisPass, Separable
from dosna_like.storage import Source

Runs: TypeAlias = list[list[range]]
"""The cells of a block, along each axis of the input."""

CELL_MODES = {
    "constant": "mirror",
    "grid-constant": "constant",
    "nearest": "nearest",
    "mirror": "mirror",
    "reflect": "reflect",
    "wrap": "mirror",
    "grid-wrap": "wrap",
}
"""A mode first brings a coordinate back to its axis. A cell next to it that still lies beyond the axis is
then found as a filter finds it in this second mode."""
_PADDING = {"nearest": 12, "grid-constant": 12}
"""In the modes that do not repeat the data, SciPy first adds so many cells at each end."""
_FILTER_MODES = {"nearest": "reflect", "reflect": "reflect", "grid-wrap": "wrap"}
_POLES = {
    2: [math.sqrt(8) - 3],
    3: [math.sqrt(3) - 2],
    4: [-0.36134122590022018, -0.013725429297339121],
    5: [-0.43057534709997379, -0.043096288203264654],
}
"""The roots, within the unit circle, of the polynomial whose factors are a B-spline's values at the cells."""


def order_and_mode(input: Input) -> tuple[int, str]:
    if not 0 <= (order := integer(input.arguments["order"], "order")) <= 5:
        raise ValueError(f"{input.verb} needs an order from 0 to 5, not {order}")
    mode = one_of(input.arguments["mode"], [*CELL_MODES, "grid-mirror"], "mode")
    return order, mode.replace("grid-mirror", "reflect")


class Spline:
    """That through a call's input along `axes`, for results of this type. It holds no source."""

    def __init__(self, input: Input, dtype: np.dtype[Any], axes: Sequence[int]) -> None:
        (self.order, self.mode), self.axes, self.dtype = order_and_mode(input), axes, dtype
        self.cval = cval = np.asarray(input.arguments["cval"]).item()
        self._filtered = self.order > 1 and bool(input.arguments["prefilter"]) and all(input.shape)
        filtered = [self._filtered and axis in axes for axis in range(input.ndim)]
        self.orders = [self.order * (axis in axes) for axis in range(input.ndim)]
        self.paddings = [_PADDING.get(self.mode, 0) * each for each in filtered]
        self.halos = [len(_prefilter(self.order)) - 1 if each else 0 for each in filtered]
        """What finding the coefficients reads beyond them, at both ends together."""
        like = self.coefficients(input.source).layout
        self.lengths, self.given = like.shape, like.dtype
        # A block and its results are in single precision where that loses nothing. Sums are always in double.
        narrowest = np.float32 if is_exact(cval, np.dtype(np.complex64)) else np.float64
        self.cell = np.result_type(like.dtype, dtype, narrowest)
        # The kernel clips integers, so they can lose only a NaN.
        whole_numbers = like.dtype.kind in "biu" and dtype.kind in "biu" and np.isfinite(cval)
        self._lossless = whole_numbers or self.cell == dtype

    def coefficients(self, source: Source) -> Source:
        """Those for the call's input, with their padding."""
        if not self._filtered:
            return source
        return coefficients(source, self.axes, self.order, self.mode, self.cval)

    def settings(self) -> object:
        return self.order, self.mode, self.cval, self.paddings

    def outside(self) -> Array:
        """`cval`, as a result."""
        runs, zeros = [[range(order + 1)] for order in self.orders], np.zeros((len(self.orders), 1))
        block = np.zeros([order + 1 for order in self.orders], self.cell)
        return self.values(block, runs, (zeros, zeros - 99, zeros), "constant", zeros[:, 0]).reshape(())

    def block(self, source: Source, runs: Runs, dtype: np.dtype[Any]) -> Array:
        """The runs of each axis, end to end."""
        mode, parts = CELL_MODES[self.mode], []
        for each in itertools.product(*runs):
            region, halo = region_and_halo(each, self.lengths)
            part = read_block(source, region, halo, [mode] * len(halo))
            with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
                parts.append(part.astype(dtype, copy=False))
            if mode == "constant":
                fill_outside(parts[-1], halo, no_halo(self.lengths), self.cval)
        for axis in (axis for axis in reversed(range(len(runs))) if len(runs[axis]) == 2):
            parts = [np.concatenate(pair, axis) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def table(self, runs: Runs, strides: Shape, slacks: Array) -> Array:
        """The kernels' description of a block."""
        from dosna_like._kernels.interpolation import AXIS

        axes = np.empty(len(runs), AXIS)
        for axis, ((first, *more), order) in enumerate(zip(runs, self.orders, strict=True)):
            own = self.lengths[axis], self.paddings[axis], slacks[axis], order
            last_place = sum(map(len, runs[axis])) - 1 - order
            second = (more[0].start, more[0].start - first.stop) if more else (math.inf, 0)
            axes[axis] = (*own, strides[axis], last_place, first.start, *second)
        return axes

    def values(
        self,
        block: Array,
        runs: Runs,
        terms: Sequence[Array],
        mode: str,
        slacks: Array,
        by_rows: bool = False,
    ) -> Array:
        """The result of the kernel `interpolate`, or `by_rows` of `blend_rows`, for its three terms."""
        from dosna_like._kernels.interpolation import MODES, blend_rows, interpolate

        (outer, along, inner), strides = terms, c_strides(block.shape, 1)
        axes, (lines, step) = self.table(runs, strides, slacks), _lines(self.axes, strides, self.order)

        def of_part(part: Any) -> Array:
            data = part(block).ravel()
            found = np.empty((inner.shape[1], outer.shape[1], along.shape[1]), data.dtype)
            settings = MODES.index(mode), float(part(self.cval)), _rounding(self.dtype)
            if by_rows:
                blend_rows(data, found[0], outer + along[:, :1], axes, lines, step, *settings)
            else:
                interpolate(data, found, outer, along, inner, axes, lines, step, self.order, *settings)
            return found

        values = of_part(np.real)
        if self.cell.kind == "c":
            values = values.astype(self.cell)
            values.imag = of_part(np.imag)
        return values if self._lossless else as_type(values, self.dtype)


def region_and_halo(runs: Sequence[range], shape: Shape) -> tuple[Region, Halo]:
    """A box that may reach beyond the array, as its part within and the rest."""
    sides = list(zip(runs, shape, strict=True))
    region = tuple(slice(max(run.start, 0), min(run.stop, length)) for run, length in sides)
    return region, tuple((max(-run.start, 0), max(run.stop - length, 0)) for run, length in sides)


def _lines(axes: Sequence[int], strides: Shape, order: int) -> tuple[Array, int]:
    """The kernel's table of the lines of taps along the last of `axes`, and the step within a line."""
    from dosna_like._kernels.interpolation import TAPS

    *others, last = axes
    lines, ones = [], [TAPS * len(strides)] * (3 - len(axes))
    for taps in itertools.product(range(order + 1), repeat=len(others)):
        offset = sum(tap * strides[axis] for axis, tap in zip(others, taps, strict=True))
        weights = [TAPS * axis + tap for axis, tap in zip(axes, (*taps, 0), strict=True)]
        lines.append([offset, *ones, *weights])
    return np.array(lines, np.int64), strides[last]


def _rounding(dtype: np.dtype[Any]) -> Array:
    """As in SciPy, integers are rounded half away from zero and clipped, but booleans are truncated."""
    if dtype.kind in "iu":
        return np.array([0.5, np.iinfo(dtype).min, np.floor(np.nextafter(np.iinfo(dtype).max + 1.0, 0))])
    return np.array([0.0, -1, 1] if dtype.kind == "b" else [])


def runs_around(low: float, high: float, length: int, order: int, mode: str) -> list[range]:
    """The cells for interpolating between two coordinates: in one run, or in two if they wrap around.

    A run may reach a few cells beyond the axis. There is none if all results are `cval`.
    """
    first, last = math.floor(low), math.floor(high)
    if mode == "constant" and (high < 0 or low > length - 1):
        return []
    if mode == "constant":
        spans = [(max(first, 0), min(last, length - 1))]
    elif mode in ("grid-constant", "nearest"):  # Further out, nothing changes.
        spans = [(min(max(first, -4), length - 1), max(min(last, length + 2), 0))]
    elif low >= 0 and high <= length - 1:
        spans = [(first, last)]
    else:  # A coordinate may come back up to a cell beyond the axis.
        spans = [(a - 1, b + 1) for a, b in _folded(first - 1, last + 2, length, mode)]
    return [range(a - order // 2, b + order // 2 + 2) for a, b in spans]


def _folded(first: int, last: int, length: int, mode: str) -> list[tuple[int, int]]:
    """The least and greatest cell of each run that the mode brings these cells back to."""
    step = length - 1 if mode in ("mirror", "wrap") else length  # From one turn or jump to the next.
    if last - first >= step:
        return [(0, length - 1)]
    crosses = first // step != last // step
    if mode.endswith("wrap"):
        return [(0, last % step), (first % step, length - 1)] if crosses else [(first % step, last % step)]
    ends = [source_index(first, length, mode), source_index(last, length, mode)]
    ends += [last // step % 2 * (length - 1)] * crosses
    return [(min(ends), max(ends))]


def coefficients(source: Source, axes: Sequence[int], order: int, mode: str, cval: complex | None) -> Source:
    """Those of the spline through a source's cells along these axes. With a `cval`, each axis is padded."""
    like = source.layout
    if like.dtype.kind == "c":
        parts = (
            coefficients(applied(x, source), axes, order, mode, cval and x(cval)) for x in (np.real, np.imag)
        )
        return applied(_joined, *parts)
    if cval is not None and (padding := _PADDING.get(mode)):
        value = np.pad(
            np.zeros(0, like.dtype), 1, constant_values=np.real(cval) if mode == "grid-constant" else 0
        )
        widths = tuple((padding * (axis in axes),) * 2 for axis in range(len(like.shape)))
        source = extended(source, widths, CELL_MODES[mode], [value] * len(widths))
    shape, boundary, weights = source.layout.shape, _FILTER_MODES.get(mode, "mirror"), _prefilter(order)
    passes = [AxisPass(axis, weights, len(weights) // 2) for axis in axes if shape[axis] > 1]
    layout = derived_layout(like, shape, np.dtype(float), like.chunks)
    return Separable(source, layout, passes, [boundary] * len(shape), 0.0) if passes else source


@functools.cache
def _prefilter(order: int) -> Array:
    """The coefficients for a single cell, as far as they show in double precision.

    SciPy finds coefficients by a recursion over whole lines. A filter with these weights gives the same, and
    gives it for any blocks.
    """
    radius = int(math.log(5e-17) / math.log(-_POLES[order][0]))
    away = abs(np.arange(-2 * radius, 2 * radius + 1))
    responses = ((1 - pole) / (1 + pole) * pole**away for pole in _POLES[order])
    return functools.reduce(functools.partial(np.convolve, mode="same"), responses)[radius:-radius]


def _joined(real: Array, imaginary: Array) -> Array:
    values = np.array(real, complex)
    values.imag = imaginary
    return values
