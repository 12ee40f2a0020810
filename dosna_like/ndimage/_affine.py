"""The source behind `affine_transform`, `zoom`, `shift` and `rotate`, and what it reads under each mode."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.elementwise import Elementwise, Operation
from dosna_like._graph.halo import fill_outside, no_halo, read_block, regions_with_halo, source_index
from dosna_like._graph.piecewise import Piecewise
from dosna_like._graph.shaping import extended
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Halo, Region, Shape, cells, clip, extent
from dosna_like.base.spans import c_strides
from dosna_like.ndimage._calls import Input, is_exact
from dosna_like.ndimage._separable import AxisPass, Separable
from dosna_like.storage import Layout, Source

Runs: TypeAlias = list[list[range]]
"""The cells of a block, along each axis of the input."""

_FARTHEST = 1e15  # Beyond it, coordinates are too coarse to tell cells apart.
_ROUNDING = 4 * np.finfo(float).eps  # Of a coordinate, relative to its terms.
_MOST_SLACK = 1e-3  # Cells.
_SHORT_ROW = 16
_ROW_COST = 64  # Starting a row takes about as long as this many cells.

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
_RADIUS = 28
_WEIGHTS = math.sqrt(3) * (math.sqrt(3) - 2) ** abs(np.arange(-_RADIUS, _RADIUS + 1))
_PADDING = {"nearest": 12, "grid-constant": 12}
"""In the modes that do not repeat the data, SciPy first adds so many cells at each end."""
_FILTER_MODES = {"nearest": "reflect", "reflect": "reflect", "grid-wrap": "wrap"}


class Transform(NamedTuple):
    """Result cell i lies at matrix @ (i + lead) + origin. SciPy's functions split the offset differently."""

    shape: Shape
    """Of the result."""
    matrix: Array
    origin: Array
    lead: Array
    axes: Sequence[int]
    """The input's axes that are interpolated. Along the others, coordinates are whole numbers."""


class Affine(Piecewise):
    """The input at `matrix @ index + offset`, for each index of the result.

    Those are the coordinates of the source that is given. `inputs` may hold a padded spline in its place.
    """

    def __init__(self, input: Input, layout: Layout, transform: Transform, order: int, mode: str) -> None:
        source, cval = input.source, np.asarray(input.arguments["cval"]).item()
        self.matrix: Array = transform.matrix
        self.offset: Array = transform.matrix @ transform.lead + transform.origin
        self._transform, self._order, self._mode, self._cval = transform, order, mode, cval
        shape, filtered = layout.shape, order == 3 and bool(input.arguments["prefilter"]) and all(input.shape)
        farthest = abs(self.matrix) @ np.array(shape, float) + abs(self.offset)
        if not (farthest < _FARTHEST).all():
            raise ValueError(f"the transform gives coordinates beyond {_FARTHEST:g}, which is the limit")
        # These modes jump at the ends of an axis, so rounding must not take a coordinate across.
        self._slacks = np.minimum(_ROUNDING * farthest, _MOST_SLACK) * (mode in ("constant", "wrap"))
        if filtered:
            source = _coefficients(source, transform.axes, mode, cval)
        interpolated = [axis in transform.axes for axis in range(len(self.matrix))]
        self._orders = [order * each for each in interpolated]
        self._paddings = [_PADDING.get(mode, 0) * (each and filtered) for each in interpolated]
        self._lengths, given = source.layout.shape, source.layout.dtype
        # Where no cell needs arithmetic, whole rows and planes are picked.
        diagonal = np.array_equal(self.matrix, np.diag(self.matrix.diagonal()))
        self._picks = order == 0 and diagonal and layout.dtype == given and is_exact(cval, given)
        # A block and its results are in single precision where that loses nothing. Sums are always in double.
        narrowest = np.float32 if is_exact(cval, np.dtype(np.complex64)) else np.float64
        self._cell = given if self._picks else np.result_type(given, layout.dtype, narrowest)
        # The kernel clips integers, so they can lose only a NaN.
        whole_numbers = given.kind in "biu" and layout.dtype.kind in "biu" and np.isfinite(cval)
        self._lossless = whole_numbers or self._cell == layout.dtype
        self._row_axis = len(shape) - 1 - (len(shape) > 1 and shape[-1] < min(_SHORT_ROW, shape[-2]))
        self._blends_rows = order == 1 and self._keeps_rows(shape) and len(transform.axes) <= 3
        halos = [2 * _RADIUS * (each and filtered) for each in interpolated]
        super().__init__(source, layout, self._compact_piece(shape, halos))

    def _keeps_rows(self, shape: Shape) -> bool:
        """Whether it leaves the last axis as it is, and that is long."""
        last, matrix = len(self._lengths) - 1, self.matrix
        if last in self._transform.axes or self._lengths[-1:] != shape[-1:] or shape[-1] < _SHORT_ROW:
            return False
        is_alone = np.count_nonzero(matrix[-1]) == np.count_nonzero(matrix[:, -1]) == 1
        return bool(is_alone and matrix[-1, -1] == 1 and self.offset[-1] == 0)

    def _compact_piece(self, shape: Shape, halos: Sequence[int]) -> Shape:
        """Double one cell along the axes that add least input, for as long as it and its input stay small."""

        def box(piece: Shape) -> list[float]:
            spans = abs(self.matrix) @ (np.array(piece, float) - 1) + 2 + self._orders + halos
            return list(map(min, spans, self._lengths))

        def cost(piece: Shape) -> float:
            *rows, length = box(piece)
            reading = math.prod(rows) * (length + _ROW_COST) / math.prod(piece)
            return reading + 4 * _ROW_COST / piece[self._row_axis]

        piece = (1,) * len(shape)
        most = planning.SMALLEST // (2 if any(halos) or self._picks else 4)  # Cells.
        most_input = max(6 * most, 2 * math.prod(box(piece)))
        while 2 * math.prod(piece) <= most:
            doubled = [clip((*piece[:a], 2 * piece[a], *piece[a + 1 :]), shape) for a in range(len(shape))]
            fitting = [each for each in doubled if each != piece and math.prod(box(each)) <= most_input]
            if not fitting:
                break
            piece = min(fitting, key=cost)
        return piece

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """A cell lies where it was sampled. An axis that is turned has a spacing, but no offset."""
        old, found = inputs[0], []
        for axis, column in enumerate(self.matrix.T):
            rows = np.flatnonzero(column).tolist()
            if len(rows) == 1 and np.count_nonzero(self.matrix[row := rows[0]]) == 1:
                found.append(old[row].resampled(self.offset[row] + self._paddings[row], column[row]))
                continue
            name = old[axis].name if len(old) == len(self.matrix.T) else None
            units = {old[row].unit for row in rows}
            steps = [(old[row].scale or 0) * column[row] for row in rows]
            spaced = all(steps) and len(units) == 1
            found.append(Dimension(name, math.hypot(*steps), None, *units) if spaced else Dimension(name))
        return found

    def reads(self, piece: Region) -> Iterator[Region]:
        modes = [CELL_MODES[self._mode]] * len(self._lengths)
        for runs in itertools.product(*self._runs(piece)):
            yield from regions_with_halo(self._lengths, *_region_and_halo(runs, self._lengths), modes)

    def fill(self, piece: Region, source: Source, out: Array) -> None:
        runs = self._runs(piece)
        if not all(runs):  # Every result is `cval`, so one will do, from any block.
            runs = [[range(order + 1)] for order in self._orders]
            piece = tuple(slice(part.start, part.start + 1) for part in piece)
            block = np.zeros([order + 1 for order in self._orders], self._cell)
        else:
            block = self._block(source, runs)
        if self._picks:
            values = self._picked(block, runs, piece)
        elif self._cell.kind == "c":
            values = np.empty(extent(piece), self._cell)
            for part in (np.real, np.imag):
                part(values)[...] = self._interpolated(part(block), runs, piece, part(self._cval))
        else:
            values = self._interpolated(block, runs, piece, self._cval)
        out[...] = values if self._lossless else as_type(values, out.dtype)

    def work_bytes(self, region: Region) -> int:
        piece = self.typical_piece(region)
        block = math.prod(sum(map(len, runs)) for runs in self._runs(piece))
        return 2 * block * self._cell.itemsize + 32 * cells(piece)

    def settings(self) -> object:
        transform = [np.asarray(each).tolist() for each in self._transform]
        return transform, self._order, self._mode, self._cval, self._paddings

    def _terms(self, indices: Sequence[Array]) -> list[Array]:
        """For each axis of the result, what these indices add to the coordinate on each axis of the input."""
        columns = zip(self.matrix.T, indices, self._transform.lead, strict=True)
        return [np.multiply.outer(column, index + lead) for column, index, lead in columns]

    def _runs(self, piece: Region) -> Runs:
        """For each axis of the input, the cells that a piece needs. The extremes lie at its corners."""
        ends = [np.sort(term) for term in self._terms([np.array([p.start, p.stop - 1]) for p in piece])]
        paddings = np.array(self._paddings)[:, None]
        bounds = functools.reduce(np.add, ends, self._transform.origin[:, None]) + paddings
        nearest = np.clip(bounds, 0, np.array(self._lengths)[:, None] - 1)
        bounds = np.where(abs(bounds - nearest) <= self._slacks[:, None], nearest, bounds)
        sides = zip(bounds.tolist(), self._lengths, self._orders, strict=True)
        return [_runs_around(low, high, length, order, self._mode) for (low, high), length, order in sides]

    def _block(self, source: Source, runs: Runs) -> Array:
        """The runs of each axis, end to end."""
        mode, parts = CELL_MODES[self._mode], []
        for each in itertools.product(*runs):
            region, halo = _region_and_halo(each, self._lengths)
            part = read_block(source, region, halo, [mode] * len(halo))
            with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
                parts.append(part.astype(self._cell, copy=False))
            if mode == "constant":
                fill_outside(parts[-1], halo, no_halo(self._lengths), self._cval)
        for axis in (axis for axis in reversed(range(len(runs))) if len(runs[axis]) == 2):
            parts = [np.concatenate(pair, axis) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _axes(self, runs: Runs, strides: Shape) -> Array:
        """The kernels' description of a block."""
        from dosna_like._kernels.interpolation import AXIS

        axes = np.empty(len(runs), AXIS)
        for axis, ((first, *more), order) in enumerate(zip(runs, self._orders, strict=True)):
            own = self._lengths[axis], self._paddings[axis], self._slacks[axis], order
            last_place = sum(map(len, runs[axis])) - 1 - order
            second = (more[0].start, more[0].start - first.stop) if more else (math.inf, 0)
            axes[axis] = (*own, strides[axis], last_place, first.start, *second)
        return axes

    def _picked(self, block: Array, runs: Runs, piece: Region) -> Array:
        from dosna_like._kernels.interpolation import MODES, nearest_offsets

        axes = self._axes(runs, (1,) * block.ndim)
        terms = self._terms([np.arange(p.start, p.stop) for p in piece])
        growing = [axis for axis, term in enumerate(terms) if term.shape[1] > block.shape[axis]]
        # Picking along the last axis is slowest, so it comes when the block is smallest.
        for axis in [axis for axis in range(block.ndim) if axis not in growing] + growing[::-1]:
            coordinates = self._transform.origin[axis] + terms[axis][axis]
            places = nearest_offsets(coordinates, axes[axis : axis + 1], MODES.index(self._mode))
            block = block.take(np.maximum(places, 0).astype(np.intp), axis, mode="clip")
            if (outside := places < 0).any():
                block.swapaxes(0, axis)[outside] = self._cval
        return block

    def _interpolated(self, block: Array, runs: Runs, piece: Region, cval: Any) -> Array:
        from dosna_like._kernels.interpolation import MODES, blend_rows, interpolate

        strides, row = c_strides(block.shape, 1), self._row_axis
        axes, terms = self._axes(runs, strides), self._terms([np.arange(p.start, p.stop) for p in piece])
        outer = self._transform.origin[:, None].copy()
        for term in terms[:row]:
            outer = (outer[:, :, None] + term[:, None, :]).reshape(block.ndim, -1)
        inner = terms[-1] if row < len(terms) - 1 else np.zeros((block.ndim, 1))
        values = np.empty((inner.shape[1], outer.shape[1], terms[row].shape[1]), block.dtype)
        lines, step = _lines(self._transform.axes, strides, self._order)
        settings = self._order, MODES.index(self._mode), float(cval), _rounding(self.layout.dtype)
        if self._blends_rows:
            blend_rows(block.ravel(), values[0], outer + terms[row][:, :1], axes, lines, step, *settings[1:])
        else:
            interpolate(block.ravel(), values, outer, terms[row], inner, axes, lines, step, *settings)
        return np.moveaxis(values, 0, -1).reshape(extent(piece))


def _region_and_halo(runs: Sequence[range], shape: Shape) -> tuple[Region, Halo]:
    """A box that may reach beyond the array, as its part within and the rest."""
    sides = list(zip(runs, shape, strict=True))
    region = tuple(slice(max(run.start, 0), min(run.stop, length)) for run, length in sides)
    return region, tuple((max(-run.start, 0), max(run.stop - length, 0)) for run, length in sides)


def _lines(axes: Sequence[int], strides: Shape, order: int) -> tuple[Array, int]:
    """The kernel's table of the lines of taps along the last of `axes`, and the step within a line."""
    *others, last = axes
    lines, ones = [], [4 * len(strides)] * (3 - len(axes))
    for taps in itertools.product(range(order + 1), repeat=len(others)):
        offset = sum(tap * strides[axis] for axis, tap in zip(others, taps, strict=True))
        weights = [4 * axis + tap for axis, tap in zip(axes, (*taps, 0), strict=True)]
        lines.append([offset, *ones, *weights])
    return np.array(lines, np.int64), strides[last]


def _rounding(dtype: np.dtype[Any]) -> Array:
    """As in SciPy, integers are rounded half away from zero and clipped, but booleans are truncated."""
    if dtype.kind in "iu":
        return np.array([0.5, np.iinfo(dtype).min, np.floor(np.nextafter(np.iinfo(dtype).max + 1.0, 0))])
    return np.array([0.0, -1, 1] if dtype.kind == "b" else [])


def _runs_around(low: float, high: float, length: int, order: int, mode: str) -> list[range]:
    """The cells for interpolating between two coordinates: in one run, or in two if they wrap around.

    A run may reach a few cells beyond the axis. There is none if all results are `cval`.
    """
    first, last = math.floor(low), math.floor(high)
    if mode == "constant" and (high < 0 or low > length - 1):
        return []
    if mode == "constant":
        spans = [(max(first, 0), min(last, length - 1))]
    elif mode in ("grid-constant", "nearest"):  # Further out, nothing changes.
        spans = [(min(max(first, -3), length - 1), max(min(last, length + 1), 0))]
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


def _coefficients(source: Source, axes: Sequence[int], mode: str, cval: complex) -> Source:
    """Those of the cubic spline through a source's cells along these axes, each with its padding.

    SciPy finds them by a recursion over whole lines. Its response to one cell falls below double precision
    within `_RADIUS` cells, so an ordinary separable filter gives the same, and gives it for any blocks.
    """
    like = source.layout
    if like.dtype.kind == "c":
        parts = [
            _coefficients(Elementwise(Operation(part, part.__name__), [source]), axes, mode, part(cval))
            for part in (np.real, np.imag)
        ]
        return Elementwise(Operation(_joined, "complex"), parts)
    if padding := _PADDING.get(mode):
        value = np.pad(np.zeros(0, like.dtype), 1, constant_values=cval if mode == "grid-constant" else 0)
        widths = tuple((padding * (axis in axes),) * 2 for axis in range(len(like.shape)))
        source = extended(source, widths, CELL_MODES[mode], [value] * len(widths))
    shape, boundary = source.layout.shape, _FILTER_MODES.get(mode, "mirror")
    passes = [AxisPass(axis, _WEIGHTS, _RADIUS) for axis in axes if shape[axis] > 1]
    layout = derived_layout(like, shape, np.dtype(float), like.chunks)
    return Separable(source, layout, passes, [boundary] * len(shape), 0.0) if passes else source


def _joined(real: Array, imaginary: Array) -> Array:
    values = np.array(real, complex)
    values.imag = imaginary
    return values
