"""Cumulative sums and products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Need, derived_layout
from dosna_like._graph.lines import Lines, longest_line
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.statistics import product, widened
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import KIB, Array, Region, Shape, clip, grow, with_axis
from dosna_like.storage import Layout, Source

_THINNEST = 16  # Of a tile along the axis. One total is kept for each of its lines.


def scanned(source: Source, ufunc: np.ufunc, axis: int) -> Source:
    """As `ufunc.accumulate`, in the source's own type.

    Lines that fit in a block are summed as NumPy sums them. Longer ones take one pass for the total of each
    tile, and a second that starts each tile from the totals before it.
    """
    layout = source.layout
    shape, itemsize = layout.shape, layout.dtype.itemsize
    run = min(math.prod(layout.chunks[axis + 1 :]) * itemsize, KIB)
    if shape[axis] * run <= longest_line() or shape[axis] <= _THINNEST or not layout.nbytes:
        kernel = functools.partial(_accumulated, ufunc, axis)
        return _WholeScan([source], {axis: shape[axis]}, layout.dtype, kernel, ufunc.__name__)
    thick = with_axis(layout.chunks, axis, min(layout.chunks[axis], shape[axis] // 2))
    while thick[axis] < _THINNEST:
        thick = with_axis(thick, axis, 2 * thick[axis])
    if math.prod(thick) * itemsize > planning.LARGEST:
        thick = grow(with_axis((1,) * len(shape), axis, _THINNEST), thick, planning.SMALLEST // itemsize)
    tile = grow(thick, shape, planning.SMALLEST // itemsize, [axis])
    return _Scan(source, scanned(_Totals(source, ufunc, axis, tile), ufunc, axis), ufunc, axis, tile)


@np.errstate(all="ignore")
def _accumulated(ufunc: np.ufunc, axis: int, block: Array, out: Array | None = None) -> Array:
    """Across wide rows, NumPy would take one column at a time."""
    if math.prod(block.shape[axis + 1 :]) < 128 or block.size < 512 * block.shape[axis] or not block.size:
        return np.asarray(ufunc.accumulate(block, axis, block.dtype, out))
    out = np.empty(block.shape, block.dtype) if out is None else out
    rows, results = np.moveaxis(block, axis, 0), np.moveaxis(out, axis, 0)
    results[0] = rows[0]
    for before, row, result in zip(results, rows[1:], results[1:], strict=False):
        ufunc(before, row, out=result)
    return out


class _WholeScan(Lines):
    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return list(inputs[0])


class _Totals(TileByTile):
    """One for each line of each tile. Those of floats are in a wider type."""

    tolerated = 0.0  # It is always a stage of its own, since it is far smaller than what it reads.

    def __init__(self, source: Source, ufunc: np.ufunc, axis: int, tile: Shape) -> None:
        like, self._ufunc, self._axis, self._thickness = source.layout, ufunc, axis, tile[axis]
        shape, own = with_axis(like.shape, axis, -(-like.shape[axis] // tile[axis])), with_axis(tile, axis, 1)
        dtype: Any = widened(like.dtype, ufunc) if like.dtype.kind in "fc" else like.dtype
        layout = Layout(shape, dtype, clip(own, shape), dtype.type(0))
        super().__init__([source], layout, own, (ufunc.__name__, axis, tile))

    def reads(self, tiles: Region) -> list[Need]:
        """The first tile along the axis stands for all, which are read one by one."""
        axis, start = self._axis, tiles[self._axis].start * self._thickness
        stop = min(start + self._thickness, self.inputs[0].layout.shape[axis])
        return [(0, with_axis(tiles, axis, slice(start, stop)))]

    @np.errstate(all="ignore")
    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        block = inputs[0].peek(self.reads(tile)[0][1])
        if self._ufunc is np.multiply:
            out[...] = product(block, (self._axis,), out.dtype)
        else:
            self._ufunc.reduce(block, self._axis, out.dtype, out, keepdims=True)


class _Scan(TileByTile):
    local, tolerated = True, 2.0

    def __init__(self, source: Source, totals: Source, ufunc: np.ufunc, axis: int, tile: Shape) -> None:
        like, self._ufunc, self._axis = source.layout, ufunc, axis
        layout = derived_layout(like, like.shape, like.dtype, clip(like.chunks, tile))
        super().__init__([source, totals], layout, tile, (ufunc.__name__, axis, tile))
        self.decodes = True

    def reads(self, tiles: Region) -> list[Need]:
        axis, step = self._axis, self.tile[self._axis]
        first = max(0, tiles[axis].start // step - 1)
        before = slice(first, max(first + 1, (tiles[axis].stop - 1) // step))
        return [(0, tiles), (1, with_axis(tiles, axis, before))]

    @np.errstate(all="ignore")
    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        inputs[0].read_into(tile, out)
        if tile[self._axis].start:
            first = out[(*[slice(None)] * self._axis, slice(0, 1))]
            self._ufunc(inputs[1].peek(self.reads(tile)[1][1]).astype(out.dtype), first, out=first)
        _accumulated(self._ufunc, self._axis, out, out)
