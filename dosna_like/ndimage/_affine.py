"""The source behind `affine_transform`, `zoom`, `shift` and `rotate`."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dosna_like._geometry import Dimension
from dosna_like._grid import Array, Halo, Region, Shape, cells, clip, extent
from dosna_like._sources import blocks as planning
from dosna_like._sources.halo import fill_outside, read_block, regions_with_halo
from dosna_like._sources.losses import Losses
from dosna_like._sources.piecewise import Piecewise
from dosna_like._spans import c_strides
from dosna_like.ndimage import _splines
from dosna_like.ndimage._boundaries import CELL_MODES, runs_around
from dosna_like.ndimage._transforms import Transform
from dosna_like.storage import Layout, Source

_FARTHEST = 1e15  # Beyond it, coordinates are too coarse to tell cells apart.
_SHORT_ROW = 16
_ROW_COST = 64  # Starting a row takes about as long as this many cells.


class Affine(Piecewise):
    """The input at `matrix @ index + offset`, for each index of the result.

    Those are the coordinates of the source that is given. `inputs` may hold a padded spline in its place.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        transform: Transform,
        order: int,
        mode: str,
        cval: complex,
        prefilter: bool,
    ) -> None:
        self.matrix: Array = transform.matrix
        self.offset: Array = transform.matrix @ transform.lead + transform.origin
        self._transform, self._order, self._mode, self._cval = transform, order, mode, cval
        shape, filtered = layout.shape, order == 3 and prefilter and all(source.layout.shape)
        if not (abs(self.matrix) @ np.array(shape, float) + abs(self.offset) < _FARTHEST).all():
            raise ValueError(
                f"the transform gives coordinates beyond {_FARTHEST:g}, where cells blur together"
            )
        if filtered:
            source = _splines.coefficients(source, transform.axes, mode, cval)
        interpolated = [axis in transform.axes for axis in range(len(self.matrix))]
        self._orders = [order * each for each in interpolated]
        self._paddings = [_splines.padding_for(mode) * (each and filtered) for each in interpolated]
        self._lengths, self._cell = source.layout.shape, _cell_type(source.layout.dtype, mode, cval)
        self._row_axis = len(shape) - 1 - (len(shape) > 1 and shape[-1] < min(_SHORT_ROW, shape[-2]))
        halos = [2 * _splines.RADIUS * (each and filtered) for each in interpolated]
        super().__init__(source, layout, self._compact_piece(shape, halos))

    def _compact_piece(self, shape: Shape, halos: Sequence[int]) -> Shape:
        """Double one cell along the axes that add least input, until it or its input is large enough."""

        def box(piece: Shape) -> Array:
            spans = abs(self.matrix) @ (np.array(piece, float) - 1) + 1 + self._orders
            return np.minimum(spans, self._lengths)  # type: ignore[no-any-return]

        def cost(piece: Shape) -> float:
            read = np.minimum(box(piece) + halos, self._lengths)
            rows = read[:-1].prod() * (read[-1] + _ROW_COST) / math.prod(piece)
            return float(rows + 4 * _ROW_COST / piece[self._row_axis])

        piece, most = (1,) * len(shape), planning.SMALLEST // (2 if any(halos) else 8)
        while math.prod(piece) < most and box(piece).prod() < 4 * most:
            doubled = {clip((*piece[:a], 2 * piece[a], *piece[a + 1 :]), shape) for a in range(len(shape))}
            if doubled <= {piece}:
                break
            piece = min(sorted(doubled - {piece}), key=cost)
        return piece

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """A cell lies where it was sampled. An axis that is turned has a spacing, but no offset."""
        old, found = inputs[0], []
        for axis, column in enumerate(self.matrix.T):
            rows = np.flatnonzero(column).tolist()
            if len(rows) == 1 and np.count_nonzero(self.matrix[rows[0]]) == 1:
                found.append(
                    old[rows[0]].resampled(self.offset[rows[0]] + self._paddings[rows[0]], column[rows[0]])
                )
                continue
            name, units = (
                old[axis].name if len(old) == len(self.matrix.T) else None,
                {old[row].unit for row in rows},
            )
            steps = [(old[row].scale or 0) * column[row] for row in rows]
            found.append(
                Dimension(name, math.hypot(*steps), None, *units)
                if all(steps) and len(units) == 1
                else Dimension(name)
            )
        return found

    def reads(self, piece: Region) -> Iterator[Region]:
        modes = [CELL_MODES[self._mode]] * len(self._lengths)
        for runs in itertools.product(*self._runs(piece)):
            yield from regions_with_halo(self._lengths, *_region_and_halo(runs, self._lengths), modes)

    def fill(self, piece: Region, source: Source, losses: Losses, out: Array) -> None:
        runs, values = self._runs(piece), np.empty(extent(piece), np.result_type(self._cell, float))
        if not all(runs):
            values[...] = self._cval
        elif self._cell.kind == "c":
            block = self._block(source, runs)
            for part in (np.real, np.imag):
                part(values)[...] = self._interpolated(part(block), runs, piece, part(self._cval))
        else:
            values = self._interpolated(self._block(source, runs), runs, piece, self._cval)
        _convert(values, out, losses)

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

    def _runs(self, piece: Region) -> list[list[range]]:
        """For each axis of the input, the cells that a piece needs. The extremes lie at its corners."""
        ends = [np.sort(term) for term in self._terms([np.array([p.start, p.stop - 1]) for p in piece])]
        bounds = functools.reduce(np.add, ends, self._transform.origin[:, None]) + np.c_[self._paddings]
        sides = zip(bounds.tolist(), self._lengths, self._orders, strict=True)
        return [runs_around(low, high, length, order, self._mode) for (low, high), length, order in sides]

    def _block(self, source: Source, runs: Sequence[Sequence[range]]) -> Array:
        """The runs of each axis, end to end."""
        mode, parts = CELL_MODES[self._mode], []
        for each in itertools.product(*runs):
            region, halo = _region_and_halo(each, self._lengths)
            with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
                parts.append(
                    read_block(source, region, halo, [mode] * len(halo)).astype(self._cell, copy=False)
                )
            if mode == "constant":
                fill_outside(parts[-1], halo, planning.no_halo(self._lengths), self._cval)
        for axis in (axis for axis in reversed(range(len(runs))) if len(runs[axis]) == 2):
            parts = [np.concatenate(pair, axis) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _interpolated(self, block: Array, runs: Sequence[Sequence[range]], piece: Region, cval: Any) -> Array:
        from dosna_like.ndimage._interpolation import AXIS, MODES, interpolation

        strides, axes = c_strides(block.shape, 1), np.empty(block.ndim, AXIS)
        for axis, ((first, *more), order) in enumerate(zip(runs, self._orders, strict=True)):
            second = (more[0].start, more[0].start - first.stop) if more else (math.inf, 0)
            own = self._lengths[axis], self._paddings[axis], order
            axes[axis] = (*own, strides[axis], block.shape[axis] - 1 - order, first.start, *second)
        terms, row = self._terms([np.arange(part.start, part.stop) for part in piece]), self._row_axis
        outer = self._transform.origin[:, None].copy()
        for term in terms[:row]:
            outer = (outer[:, :, None] + term[:, None, :]).reshape(block.ndim, -1)
        inner = terms[-1] if row < len(terms) - 1 else np.zeros((block.ndim, 1))
        values = np.empty((outer.shape[1], terms[row].shape[1], inner.shape[1]))
        lines, step = _lines(self._transform.axes, strides, self._order)
        settings = self._order, MODES.index(self._mode), cval
        interpolation(block.dtype)(
            block.ravel(), values, outer, terms[row], inner, axes, lines, step, *settings
        )
        return values.reshape(extent(piece))


def _cell_type(dtype: np.dtype[Any], mode: str, cval: complex) -> np.dtype[Any]:
    """Of a block: single precision if that holds the input's values and its border, and otherwise double."""
    with np.errstate(over="ignore"):
        fits = mode != "grid-constant" or complex(np.complex64(cval)) == cval
    return np.result_type(dtype, np.float32 if fits else np.float64)


def _region_and_halo(runs: Sequence[range], shape: Shape) -> tuple[Region, Halo]:
    """A box that may reach beyond the array, as its part within and the rest."""
    sides = list(zip(runs, shape, strict=True))
    region = tuple(slice(max(run.start, 0), min(run.stop, length)) for run, length in sides)
    return region, tuple((max(-run.start, 0), max(run.stop - length, 0)) for run, length in sides)


def _lines(axes: Sequence[int], strides: Shape, order: int) -> tuple[Array, int]:
    """The kernel's table of the lines of taps along the last of `axes`, and the step within a line."""
    *others, last = axes
    lines = [
        [
            sum(tap * strides[axis] for axis, tap in zip(others, taps, strict=True)),
            *[0] * (3 - len(axes)),
            *(1 + 4 * axis + tap for axis, tap in zip(axes, (*taps, 0), strict=True)),
        ]
        for taps in itertools.product(range(order + 1), repeat=len(others))
    ]
    return np.array(lines, np.uint64), strides[last]


def _convert(values: Array, out: Array, losses: Losses) -> None:
    """As in SciPy, integers are rounded half away from zero and clipped, but booleans are truncated."""
    dtype = out.dtype
    if dtype.kind in "iu":
        values += 0.5 if dtype.kind == "u" else np.copysign(0.5, values)
        limits = np.iinfo(dtype)
        np.clip(values, limits.min, np.nextafter(limits.max + 1.0, 0), out=values)
    out[...] = abs(values) >= 1 if dtype.kind == "b" else losses.converted(values, dtype)
