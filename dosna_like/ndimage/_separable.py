"""Separable filters: each block is read once, without padding, and goes through all its passes at once."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._compute.blocks import halo_blocks
from dosna_like._compute.engine import Block, Recipe
from dosna_like._compute.halo import source_index
from dosna_like._grid import (
    KIB,
    MIB,
    Array,
    Halo,
    Region,
    Shape,
    cut,
    divides,
    extent,
    grid_shape,
    runs,
    whole,
)
from dosna_like._spans import c_strides
from dosna_like.storage import Source

_SLAB, _LARGE_CHUNK = 64 * KIB, 512 * KIB
_PLANES = 8  # A pass along axis 0 fetches its planes from memory once per slab, so slabs cannot be thin.


class Pass(NamedTuple):
    """result[i] is the sum of weights[k] * data[i + k - before], along an axis."""

    axis: int
    weights: Array
    before: int
    mode: str

    @property
    def after(self) -> int:
        return len(self.weights) - 1 - self.before


def halo_of(passes: Sequence[Pass], ndim: int) -> Halo:
    depths = {each.axis: (each.before, each.after) for each in passes}
    return tuple(depths.get(axis, (0, 0)) for axis in range(ndim))


def recipe(
    source: Source, passes: Sequence[Pass], cval: float, dtype: np.dtype[Any], chunks: Shape
) -> Recipe:
    """For at least one pass, with real weights and at most one pass per axis; `dtype` is a float type."""
    layout = source.layout
    cell = np.result_type(layout.dtype, dtype, np.float32)
    halo = halo_of(passes, len(layout.shape))
    blocks = halo_blocks(layout.shape, chunks, cell.itemsize, halo, 8 * MIB)
    # A result that is made as chunks saves a trip through memory, if they are large enough to write singly.
    tiled = (
        passes[-1].axis == len(chunks) - 1
        and divides(chunks, blocks, layout.shape)
        and chunks[1:] != blocks[1:]
        and chunks[-1] * cell.itemsize >= 256
        and math.prod(chunks) * cell.itemsize >= _LARGE_CHUNK
    )
    filtering = _Filtering(passes, cval, cell, chunks if tiled else None)
    settings = repr([cval, *((each.axis, each.weights.tolist(), each.before, each.mode) for each in passes)])
    return Recipe(blocks, filtering, [source], halo, settings, 2 * cell.itemsize)


class _Reach(NamedTuple):
    """What a block needs along one axis."""

    reads: list[tuple[slice, slice]]
    """Runs of the source, and their places in the block."""
    length: int
    core: int
    """Where the block proper starts."""
    edges: list[int]
    """The place of each cell before and after it, or -1 for `cval`."""


@functools.lru_cache(1024)
def _reach(start: int, stop: int, before: int, after: int, length: int, mode: str) -> _Reach:
    halo = itertools.chain(range(start - before, start), range(stop, stop + after))
    cells = np.array([source_index(index, length, mode) for index in halo], np.int64)
    others = np.unique(cells[(cells >= 0) & ((cells < start) | (cells >= stop))])
    spans = [(int(others[a]), int(others[b - 1]) + 1) for a, b in runs(others - np.arange(len(others)))]
    reads: list[tuple[slice, slice]] = []
    size = 0
    for low, high in sorted([*spans, (start, stop)]):
        size += high - low
        if reads and reads[-1][0].stop == low:
            low = reads.pop()[0].start
        reads.append((slice(low, high), slice(size - (high - low), size)))
    places = others.searchsorted(cells) + np.clip(cells - start, 0, stop - start)
    return _Reach(reads, size, int(others.searchsorted(start)), np.where(cells < 0, -1, places).tolist())


@functools.lru_cache(16)
def _tiled(sizes: Shape, tile: Shape | None) -> Array:
    """The kernel's table for a result that is stored as full-size tiles, in C order."""
    if tile is None:
        return np.empty(0, np.int64)
    strides, starts = c_strides((*grid_shape(sizes, tile), *tile), 1), np.zeros((), np.int64)
    for axis, (length, step) in enumerate(zip(sizes[:-1], tile, strict=False)):
        positions, cells = np.divmod(np.arange(length), step)
        starts = np.add.outer(starts, positions * strides[axis] + cells * strides[len(tile) + axis])
    return np.concatenate([[tile[-1], math.prod(tile[:-1])], starts.ravel()])


class _Filtering:
    """Computes blocks. A result is valid until the same thread computes its next."""

    def __init__(self, passes: Sequence[Pass], cval: float, cell: np.dtype[Any], tile: Shape | None) -> None:
        self._passes, self._cval, self._cell, self._tile = passes, cval, cell, tile
        weights = np.concatenate([each.weights for each in passes])
        # Sums of single precision lose digits where terms cancel, and where there are many.
        gentle = ((weights == 0) | ((weights > 1e-30) & (weights < 1e3))).all() and len(weights) < 1000
        self._weights = weights.astype(cell if gentle else np.float64)
        self._local = threading.local()

    def __call__(self, region: Region, inputs: Sequence[Source]) -> Block:
        from dosna_like.ndimage import _kernel

        source, sizes = inputs[0], extent(region)
        by_axis = {each.axis: (each.before, each.after, each.mode) for each in self._passes}
        reaches = [
            _reach(part.start, part.stop, before, after, length, mode)
            for axis, (part, length) in enumerate(zip(region, source.layout.shape, strict=True))
            for before, after, mode in [by_axis.get(axis, (0, 0, "constant"))]
        ]
        lengths = [reach.length for reach in reaches]
        plane, taps = math.prod(lengths[1:]), max(len(each.weights) for each in self._passes)
        fewest = min(_PLANES, lengths[0] // 4) if 0 in by_axis else 1
        thickness = max(1, fewest, _SLAB // self._cell.itemsize // plane)
        longest = max([thickness, *lengths[1:]]) + taps
        table = self._table(reaches, sizes)
        # Only a first pass can be along axis 0, so if another is, the result goes round once more.
        turn = next((number for number, each in enumerate(self._passes) if each.axis == 0), 0)
        cells, slab = math.prod(lengths), thickness * plane
        line = min(longest * _kernel.SHORT_ROW, (thickness + taps) * plane + taps * _kernel.SHORT_ROW)
        tile = None if turn else self._tile
        result = (*grid_shape(sizes, tile), *tile) if tile else sizes
        work, places = self._workspace([cells, cells if turn else math.prod(result), slab, slab, line, plane])
        work[places[5] : places[5] + plane] = self._cval
        self._read(source, reaches, work[:cells].reshape(lengths))

        run = _kernel.compiled(self._cell, self._weights.dtype)
        edges = np.array([place for each in self._passes for place in reaches[each.axis].edges], np.int64)
        tables = self._weights, edges, np.empty(longest, np.int64), _tiled(sizes, tile)
        for part in (table[:turn], table[turn:]):
            if len(part):
                run(work, np.array([*places, thickness]), np.array(lengths), part, *tables)
                places[:2] = places[1], places[0]
                lengths = [sizes[axis] if axis in part[:, 0] else n for axis, n in enumerate(lengths)]
        values = work[places[0] : places[0] + math.prod(result)].reshape(result)
        if tile is None:
            return values
        parts = zip(cut(region, tile), values.reshape(-1, *tile), strict=True)
        return [(part, chunk[whole(extent(part))]) for part, chunk in parts]

    def _table(self, reaches: list[_Reach], sizes: Shape) -> Array:
        rows, taken = [], 0
        for number, (axis, weights, before, _) in enumerate(self._passes):
            rows.append([axis, sizes[axis], reaches[axis].core, before, len(weights), taken, taken - number])
            taken += len(weights)
        return np.array(rows, np.int64)

    def _workspace(self, sizes: list[int]) -> tuple[Array, list[int]]:
        """This thread's buffer, and the offsets of parts of these sizes. Each starts a cache line."""
        *places, total = itertools.accumulate((size + -size % 16 for size in sizes), initial=0)
        if len(getattr(self._local, "work", ())) < total:
            self._local.work = None
            raw = np.empty(total + total // 8 + 16, self._cell)
            self._local.work = raw[-raw.ctypes.data % 64 // raw.itemsize :]
        return self._local.work, places

    @staticmethod
    def _read(source: Source, reaches: list[_Reach], block: Array) -> None:
        for reads in itertools.product(*(reach.reads for reach in reaches)):
            origin, place = zip(*reads, strict=True)
            if source.layout.dtype == block.dtype:
                source.read_into(origin, block[place])
            else:
                block[place] = source.peek(origin)
