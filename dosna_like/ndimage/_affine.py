"""The source behind `affine_transform`, `zoom`, `shift` and `rotate`."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.halo import regions_with_halo
from dosna_like._graph.piecewise import Piecewise
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, Shape, cells, clip, extent
from dosna_like.ndimage._calls import Input, is_exact
from dosna_like.ndimage._splines import CELL_MODES, Runs, Spline, region_and_halo, runs_around
from dosna_like.storage import Layout, Source

_FARTHEST = 1e15  # Beyond it, coordinates are too coarse to tell cells apart.
_ROUNDING = 4 * np.finfo(float).eps  # Of a coordinate, relative to its terms.
_MOST_SLACK = 1e-3  # Cells.
_SHORT_ROW = 16
_ROW_COST = 64  # Starting a row takes about as long as this many cells.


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

    def __init__(self, input: Input, layout: Layout, transform: Transform) -> None:
        self.matrix: Array = transform.matrix
        self.offset: Array = transform.matrix @ transform.lead + transform.origin
        self._transform, self._spline = transform, (spline := Spline(input, layout.dtype, transform.axes))
        shape, given = layout.shape, spline.given
        farthest = abs(self.matrix) @ np.array(shape, float) + abs(self.offset)
        if not (farthest < _FARTHEST).all():
            raise ValueError(f"the transform gives coordinates beyond {_FARTHEST:g}, which is the limit")
        # These modes jump at the ends of an axis, so rounding must not take a coordinate across.
        self._slacks = np.minimum(_ROUNDING * farthest, _MOST_SLACK) * (spline.mode in ("constant", "wrap"))
        # Where no cell needs arithmetic, whole rows and planes are picked.
        diagonal = np.array_equal(self.matrix, np.diag(self.matrix.diagonal()))
        keeps_bits = layout.dtype == given and is_exact(spline.cval, given)
        self._picks = spline.order == 0 and diagonal and keeps_bits
        self._cell, self._lengths = given if self._picks else spline.cell, spline.lengths
        self._row_axis = len(shape) - 1 - (len(shape) > 1 and shape[-1] < min(_SHORT_ROW, shape[-2]))
        self._blends_rows = spline.order == 1 and self._keeps_rows(shape) and len(transform.axes) <= 3
        super().__init__(spline.coefficients(input.source), layout, self._compact_piece(shape, spline.halos))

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
            spans = abs(self.matrix) @ (np.array(piece, float) - 1) + 2 + self._spline.orders + halos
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
                found.append(old[row].resampled(self.offset[row] + self._spline.paddings[row], column[row]))
                continue
            name = old[axis].name if len(old) == len(self.matrix.T) else None
            units = {old[row].unit for row in rows}
            steps = [(old[row].scale or 0) * column[row] for row in rows]
            spaced = all(steps) and len(units) == 1
            turned = Dimension(name).transformed()
            found.append(turned._replace(scale=math.hypot(*steps), unit=units.pop()) if spaced else turned)
        return found

    def reads(self, piece: Region) -> Iterator[Region]:
        modes = [CELL_MODES[self._spline.mode]] * len(self._lengths)
        for runs in itertools.product(*self._runs(piece)):
            yield from regions_with_halo(self._lengths, *region_and_halo(runs, self._lengths), modes)

    def fill(self, piece: Region, source: Source, out: Array) -> None:
        if not all(runs := self._runs(piece)):
            out[...] = self._spline.cval if self._picks else self._spline.outside()
            return
        block = self._spline.block(source, runs, self._cell)
        out[...] = (self._picked if self._picks else self._interpolated)(block, runs, piece)

    def work_bytes(self, region: Region) -> int:
        piece = self.typical_piece(region)
        block = math.prod(sum(map(len, runs)) for runs in self._runs(piece))
        return 2 * block * self._cell.itemsize + 32 * cells(piece)

    def settings(self) -> object:
        transform = [np.asarray(each).tolist() for each in self._transform]
        return transform, self._spline.settings()

    def _terms(self, indices: Sequence[Array]) -> list[Array]:
        """For each axis of the result, what these indices add to the coordinate on each axis of the input."""
        columns = zip(self.matrix.T, indices, self._transform.lead, strict=True)
        return [np.multiply.outer(column, index + lead) for column, index, lead in columns]

    def _runs(self, piece: Region) -> Runs:
        """For each axis of the input, the cells that a piece needs. The extremes lie at its corners."""
        ends = [np.sort(term) for term in self._terms([np.array([p.start, p.stop - 1]) for p in piece])]
        paddings = np.array(self._spline.paddings)[:, None]
        bounds = functools.reduce(np.add, ends, self._transform.origin[:, None]) + paddings
        nearest = np.clip(bounds, 0, np.array(self._lengths)[:, None] - 1)
        bounds = np.where(abs(bounds - nearest) <= self._slacks[:, None], nearest, bounds)
        sides = zip(bounds.tolist(), self._lengths, self._spline.orders, strict=True)
        return [
            runs_around(low, high, length, order, self._spline.mode) for (low, high), length, order in sides
        ]

    def _picked(self, block: Array, runs: Runs, piece: Region) -> Array:
        from dosna_like._kernels.interpolation import MODES, nearest_offsets

        axes = self._spline.table(runs, (1,) * block.ndim, self._slacks)
        terms = self._terms([np.arange(p.start, p.stop) for p in piece])
        growing = [axis for axis, term in enumerate(terms) if term.shape[1] > block.shape[axis]]
        # Picking along the last axis is slowest, so it comes when the block is smallest.
        for axis in [axis for axis in range(block.ndim) if axis not in growing] + growing[::-1]:
            coordinates = self._transform.origin[axis] + terms[axis][axis]
            places = nearest_offsets(coordinates, axes[axis : axis + 1], MODES.index(self._spline.mode))
            block = block.take(np.maximum(places, 0).astype(np.intp), axis, mode="clip")
            if (outside := places < 0).any():
                block.swapaxes(0, axis)[outside] = self._spline.cval
        return block

    def _interpolated(self, block: Array, runs: Runs, piece: Region) -> Array:
        terms, row = self._terms([np.arange(p.start, p.stop) for p in piece]), self._row_axis
        outer = self._transform.origin[:, None].copy()
        for term in terms[:row]:
            outer = (outer[:, :, None] + term[:, None, :]).reshape(block.ndim, -1)
        inner = terms[-1] if row < len(terms) - 1 else np.zeros((block.ndim, 1))
        how = self._spline.mode, self._slacks, self._blends_rows
        values = self._spline.values(block, runs, (outer, terms[row], inner), *how)
        return np.moveaxis(values, 0, -1).reshape(extent(piece))
