"""The exact distance transform, as a step along each axis. Importing it loads Numba.

Along the first axis a tile needs only its own cells and, for each line, the nearest zero on either side.
So that axis may be of any length. Each further axis needs whole lines of squared distances. If a tile
can hold all of those axes whole, one step takes them; otherwise the plan shuffles between their steps.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.resolving import computed_once
from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Need, computes, derived_layout
from dosna_like._graph.elementwise import applied
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.views import converted
from dosna_like._kernels import distance as kernels
from dosna_like._plan.blocks import blocks_for, line_blocks
from dosna_like.base.grid import MIB, Array, Region, Shape, cells_along, halved, tiles_along, with_axis
from dosna_like.storage import Layout, Source

THINNEST = 32
"""Of a tile along the first axis. Each line of a tile costs four numbers that must be kept."""
LONGEST = 1 << 15
"""Beyond this length, the longest axis is taken first."""


def distances(
    job: Job, source: Source, layout: Layout, spacing: Sequence[float], most: float = math.inf
) -> Source:
    """Collective. Squares are summed in float32 only where that is exact. A tile takes up to `most` bytes."""
    shape, chunks, wanted = layout.shape, layout.chunks, layout.dtype
    exact = set(spacing) == {1} and sum(length**2 for length in shape) <= 1 << 24
    dtype = np.dtype(np.float32 if exact and wanted == np.float32 else np.float64)
    layout = derived_layout(layout, shape, dtype, chunks)
    first = int(np.argmax(shape)) if max(shape) > LONGEST else 0
    others = {axis: step for axis, step in enumerate(spacing) if axis != first}
    thick = with_axis(chunks, first, -(-THINNEST // chunks[first]) * chunks[first])
    slab = with_axis(shape, first, min(thick[first], shape[first]))
    together = math.prod(slab) * dtype.itemsize <= min(most, planning.LARGEST)
    groups = [others] if together or not others else [{axis: step} for axis, step in others.items()]
    if computes(source):  # It is read twice.
        nonzero = applied(np.not_equal, source, False)
        source = computed_once(job, nonzero, blocks_for(source, source.layout.chunks))
    tile = _tile(layout, thick, groups[0], most)
    squares: Source = _AlongFirst(source, layout, tile, first, spacing[first])
    for steps in groups:
        own = tile if steps is groups[0] else _tile(layout, chunks, steps, most)
        squares = _AlongOthers(squares, own, steps, root=steps is groups[-1])
    return converted(squares, wanted)


def _tile(layout: Layout, unit: Shape, axes: Collection[int], most: float) -> Shape:
    free = [axis for axis in reversed(range(len(unit))) if axis not in axes]
    return halved(line_blocks(layout, unit, axes), most / layout.dtype.itemsize, free)


def _lines(block: Array, axis: int) -> Array:
    """A contiguous block as the kernels take it."""
    return block.reshape(math.prod(block.shape[:axis]), block.shape[axis], -1)


def _flags(source: Source, region: Region, axis: int) -> Array:
    values = source.peek(region)
    flags = np.ascontiguousarray(values if values.itemsize == 1 else values != 0).view(np.uint8)
    flags.flags.writeable = False  # One kernel then serves mapped files too.
    return _lines(flags, axis)


class _Ends(TileByTile):
    """The index of the first and of the last zero, in each stretch of `thickness` cells along an axis.

    Those two make a new axis in front. Where there is no zero, they are infinite.
    """

    tolerated = 0.0  # It is always a stage of its own, since it is far smaller than what it reads.

    def __init__(self, source: Source, dtype: np.dtype[Any], axis: int, thickness: int) -> None:
        like, self._axis, self._thickness = source.layout, axis, thickness
        shape = with_axis(like.shape, axis, -(-like.shape[axis] // thickness))
        stretch = dataclasses.replace(like, shape=with_axis(like.shape, axis, thickness))
        tile = 2, *with_axis(line_blocks(stretch, like.chunks, [axis]), axis, 1)
        super().__init__([source], Layout((2, *shape), dtype, tile, dtype.type(0)), tile, (axis, thickness))

    def reads(self, tiles: Region) -> list[Need]:
        part = cells_along(tiles[1 + self._axis], self._thickness, self.inputs[0].layout.shape[self._axis])
        return [(0, with_axis(tiles[1:], self._axis, part))]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        [(_, stretch)] = self.reads(tile)
        flags, out[0], out[1] = _flags(inputs[0], stretch, self._axis), np.inf, -np.inf
        kernels.find_ends(flags, stretch[self._axis].start, *out.reshape(2, *flags.shape[::2]))


class _Nearest(TileByTile):
    """From `_Ends`, the index of the nearest zero after and before each stretch."""

    tolerated = 0.0

    def __init__(self, ends: Source, axis: int) -> None:
        self._axis, unit = 1 + axis, (1,) * len(ends.layout.shape)
        super().__init__([ends], ends.layout, line_blocks(ends.layout, unit, [0, self._axis]), axis)

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        firsts, lasts = np.moveaxis(inputs[0].peek(tile), self._axis, 1)
        after, before = np.moveaxis(out, self._axis, 1)
        after[-1], before[0] = np.inf, -np.inf
        for stretch in range(1, len(before)):
            before[stretch] = np.maximum(before[stretch - 1], lasts[stretch - 1])
            after[-1 - stretch] = np.minimum(after[-stretch], firsts[-stretch])


class _AlongFirst(TileByTile):
    """Squared distances along one axis, from the cells and, if the tiles cut that axis, `_Nearest`."""

    cell_bytes = 1

    def __init__(self, source: Source, layout: Layout, tile: Shape, axis: int, step: float) -> None:
        self._axis, self._step, inputs = axis, step, [source]
        if tile[axis] < layout.shape[axis]:
            inputs.append(_Nearest(_Ends(source, layout.dtype, axis, tile[axis]), axis))
        super().__init__(inputs, layout, tile, (axis, step))

    def reads(self, tiles: Region) -> list[Need]:
        stretches = with_axis(tiles, self._axis, tiles_along(tiles[self._axis], self.tile[self._axis]))
        return [(0, tiles), (1, (slice(0, 2), *stretches))][: len(self.inputs)]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        axis, flags = self._axis, _flags(inputs[0], tile, self._axis)
        behind, ahead = gaps = np.full((2, *flags.shape[::2]), np.inf, out.dtype)
        for position, stretch in self.reads(tile)[1:]:
            after, before = inputs[position].peek(stretch).reshape(gaps.shape)
            gaps[0], gaps[1] = tile[axis].start - 1 - before, after - tile[axis].stop
        kernels.sweep(flags, behind, ahead, out.dtype.type(self._step), _lines(out, axis))


class _AlongOthers(TileByTile):
    """Squared distances that also run along the axes in `steps`, which its tiles hold; or their `root`."""

    tolerated = 1.5

    def __init__(self, squares: Source, tile: Shape, steps: dict[int, float], root: bool) -> None:
        super().__init__([squares], squares.layout, tile, (steps, root))
        self._steps, self._root, self.cell_bytes = steps, root, self.layout.dtype.itemsize

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        inputs[0].read_into(tile, out)
        # Slabs that stay in cache go through all the axes.
        thickness = len(out) if 0 in self._steps else max(1, MIB // 2 // out[0].nbytes)
        for start in range(0, len(out), thickness):
            slab = out[start : start + thickness]
            for axis, step in self._steps.items():
                kernels.add_axis(_lines(slab, axis), step)
            if self._root:
                np.sqrt(slab, out=slab)


def nearest_zeros(source: Source, layout: Layout, spacing: Sequence[float]) -> Source:
    """The indices of each cell's nearest zero, along a leading axis. Each step takes whole lines."""
    dtype = np.dtype(np.int32 if max(layout.shape) <= np.iinfo(np.int32).max else np.int64)
    own = derived_layout(layout, layout.shape, dtype, layout.chunks)
    for axis in range(len(spacing)):
        source = _NearestAlong(source, own, axis, spacing)
    return converted(source, layout.dtype)


class _NearestAlong(TileByTile):
    """The step along the first axis reads the cells themselves."""

    tolerated = 1.5

    def __init__(self, source: Source, layout: Layout, axis: int, spacing: Sequence[float]) -> None:
        tile = line_blocks(layout, layout.chunks, [0, 1 + axis])
        super().__init__([source], layout, tile, (axis, spacing))
        self._axis, self._spacing, self.cell_bytes = axis, np.array(spacing), layout.dtype.itemsize

    def reads(self, tiles: Region) -> list[Need]:
        return [(0, tiles if self._axis else tiles[1:])]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        axis, cells = self._axis, tile[1:]
        if axis:
            inputs[0].read_into(tile, out)
        else:
            is_zero = inputs[0].peek(cells) == 0
            out[...] = -1
            for own, indices in zip(out, np.ogrid[cells], strict=True):
                np.copyto(own, indices, where=is_zero)
        lines = out.reshape(len(out), *_lines(out[0], axis).shape)
        places = np.mgrid[with_axis(cells, axis, slice(0, 1))].reshape(with_axis(lines.shape, 2, 1))
        kernels.nearest_along(lines, places, axis, self._spacing)
