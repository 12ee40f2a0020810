"""Separable filters: each block is read once, without padding, and goes through all its passes at once."""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._compute.blocks import halo_blocks
from dosna_like._compute.engine import Block, Recipe
from dosna_like._grid import KIB, MIB, Array, Halo, Region, Shape, cut, divides, extent, grid_shape, whole
from dosna_like.ndimage._cells import Reach, Tiles, copy_block, in_place, reach, row_starts
from dosna_like.storage import Source

_SLAB, _BATCH, _LARGE_CHUNK = 64 * KIB, 512 * KIB, 512 * KIB
_PLANES = 8  # A pass along axis 0 fetches its planes from memory once per batch, so batches cannot be thin.
_VECTOR = 16  # Cells.
_PLAIN = np.empty(0, np.int64)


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


class _Filtering:
    """Computes blocks. A result is valid until the same thread computes its next."""

    def __init__(self, passes: Sequence[Pass], cval: float, cell: np.dtype[Any], tile: Shape | None) -> None:
        self.passes, self.cval, self.cell, self.tile = passes, cval, cell, tile
        weights = np.concatenate([each.weights for each in passes])
        # Sums of single precision lose digits where terms cancel, and where there are many.
        gentle = ((weights == 0) | ((weights > 1e-30) & (weights < 1e3))).all() and len(weights) < 1000
        single = gentle and cell == np.float32
        self.weights = np.concatenate([_in_single(each.weights) for each in passes]) if single else weights
        self._local = threading.local()

    def __call__(self, region: Region, inputs: Sequence[Source]) -> Block:
        values = _Work(self, inputs[0], region).result()
        if self.tile is None:
            return values
        parts = zip(cut(region, self.tile), values.reshape(-1, *self.tile), strict=True)
        return [(part, chunk[whole(extent(part))]) for part, chunk in parts]

    def workspace(self, **sizes: int) -> tuple[Array, dict[str, int]]:
        """This thread's buffer, and the offsets of parts of these sizes. Each starts a cache line."""
        *places, total = itertools.accumulate((size + -size % 16 for size in sizes.values()), initial=0)
        if len(getattr(self._local, "work", ())) < total:
            self._local.work = None
            raw = np.empty(total + total // 8 + 16, self.cell)
            self._local.work = raw[-raw.ctypes.data % 64 // raw.itemsize :]
        return self._local.work, dict(zip(sizes, places, strict=True))


def _in_single(weights: Array) -> Array:
    """Each weight is rounded up or down so that their sum stays, and with it the data's mean."""
    rounded, owed = weights.astype(np.float32), 0.0
    for place in np.argsort(-weights)[: np.count_nonzero(weights)]:
        step = float(np.spacing(rounded[place]))
        rounded[place] = weights[place] + min(max(owed, -step), step)
        owed += weights[place] - float(rounded[place])
    return rounded


def _reaches(passes: Sequence[Pass], region: Region, shape: Shape, grain: int) -> list[Reach]:
    """Along the last axis the halo is read in multiples of `grain`, so that it can fill whole vectors."""
    by_axis = {each.axis: (each.before, each.after, each.mode) for each in passes}
    return [
        reach(part.start, part.stop, before, after, length, mode, grain if axis == len(shape) - 1 else 1)
        for axis, (part, length) in enumerate(zip(region, shape, strict=True))
        for before, after, mode in [by_axis.get(axis, (0, 0, "constant"))]
    ]


class _Work:
    """One block on its way through the passes.

    The pass along axis 0 makes a batch of planes at a time, from the source's own memory if it can.
    The later passes take each batch in slabs that stay in cache. Earlier ones need a copy of the block.
    """

    def __init__(self, filtering: _Filtering, source: Source, region: Region) -> None:
        from dosna_like.ndimage import _kernel

        self._kernel, self._filtering, self._source = _kernel, filtering, source
        passes, tile = filtering.passes, filtering.tile
        self._sizes = sizes = extent(region)
        self._shape = (*grid_shape(sizes, tile), *tile) if tile else sizes
        self._early = next((number for number, each in enumerate(passes) if each.axis == 0), 0)
        self._wide = math.prod(sizes[1:]) >= _kernel.SHORT_ROW
        stored = in_place(source) if self._wide and not self._early else None
        self._reaches = _reaches(passes, region, source.layout.shape, _VECTOR if stored else 1)
        self._stored = None if -1 in self._reaches[0].edges else stored  # It has no plane of `cval`.
        self._lengths = [each.length for each in self._reaches]
        self._edges = np.array([at for each in passes for at in self._reaches[each.axis].edges], np.int64)
        self._allocate()

    def _allocate(self) -> None:
        from dosna_like.ndimage._vectors import TOGETHER

        passes, itemsize = self._filtering.passes, self._filtering.cell.itemsize
        plane, taps = math.prod(self._lengths[1:]), max(len(each.weights) for each in passes)
        planes = max(_PLANES, len(passes[self._early].weights) // 2, _BATCH // itemsize // plane)
        self._batch = min(planes - planes % TOGETHER, self._sizes[0])
        self._thickness = thickness = max(1, _SLAB // itemsize // plane)
        longest, short = max([thickness, *self._lengths[1:]]) + taps, self._kernel.SHORT_ROW
        self._rows = np.empty(longest, np.int64)
        self._work, self._at = self._filtering.workspace(
            result=math.prod(self._shape),
            block=0 if self._stored else math.prod(self._lengths),
            turned=math.prod(self._lengths) if self._early else 0,
            batch=self._batch * plane if self._wide else 0,
            slab_a=thickness * plane,
            slab_b=thickness * plane,
            line=min(longest * short, (thickness + taps) * plane + taps * short),
            constant=plane,
        )
        self._part("constant", [plane])[...] = self._filtering.cval

    def result(self) -> Array:
        """In the block's shape, or as tiles."""
        table, origin, lengths = self._table(), self._at["block"], self._lengths
        if not self._stored:
            copy_block(self._source, self._reaches, self._part("block", lengths))
        if self._early:
            early, table = np.split(table, [self._early])
            self._run(early, origin, lengths, self._at["turned"])
            lengths = [self._sizes[axis] if axis in early[:, 0] else n for axis, n in enumerate(lengths)]
            origin = self._at["turned"]
        if self._wide and (self._stored or table[0, 0] == 0):
            self._run_batches(table, origin, lengths)
        else:
            self._run_to_result(table, origin, lengths, 0, self._sizes[0])
        return self._part("result", self._shape)

    def _run_batches(self, table: Array, origin: int, lengths: list[int]) -> None:
        work, weights, plane = self._work, self._filtering.weights, math.prod(lengths[1:])
        along, before, height = self._reaches[0], 0, self._sizes[0]
        if table[0, 0] == 0:
            (_, _, _, before, taps, first, _), table = table[0], table[1:]
            weights = weights[first : first + taps]
        else:  # The batch is a plain copy.
            weights = np.ones(1, weights.dtype)
        places = np.insert(np.array(along.edges, np.int64), before, np.arange(height) + along.core)
        if self._stored:
            data, tiles = self._stored
            planes, runs = tiles.offsets(0, along.indices()[places]), tiles.runs(self._reaches)
        else:
            data, runs = work, np.array([[0, 0, plane]])
            planes = np.where(places < 0, self._at["constant"], origin + places * plane)
        sum_planes = self._kernel.planes(data.dtype, work.dtype, weights.dtype)
        if not len(table):
            sum_planes(data, planes, runs, weights, work, self._at["result"], plane)
            return
        for top in range(0, height, self._batch):
            count, batch = min(self._batch, height - top), self._at["batch"]
            sum_planes(data, planes[top : top + count + len(weights) - 1], runs, weights, work, batch, plane)
            self._run_to_result(table, batch, [count, *lengths[1:]], top, count)

    def _run_to_result(self, table: Array, origin: int, lengths: list[int], top: int, count: int) -> None:
        tile, result = self._filtering.tile, self._at["result"]
        if tile:
            starts = row_starts(Tiles(self._sizes, tile))[top : top + count]
            self._run(table, origin, lengths, result, starts.ravel())
        else:
            self._run(table, origin, lengths, result + top * math.prod(self._sizes[1:]))

    def _run(
        self, table: Array, origin: int, lengths: list[int], target: int, starts: Array = _PLAIN
    ) -> None:
        work, weights, tile = self._work, self._filtering.weights, self._filtering.tile or (1,)
        spare = [self._at[name] for name in ("slab_a", "slab_b", "line", "constant")]
        places = np.array([origin, target, *spare, self._thickness, tile[-1], math.prod(tile[:-1])])
        run = self._kernel.passes(work.dtype, weights.dtype)
        run(work, places, np.array(lengths), table, weights, self._edges, self._rows, starts)

    def _table(self) -> Array:
        rows, taken = [], 0
        for number, (axis, weights, before, _) in enumerate(self._filtering.passes):
            core = self._reaches[axis].core
            rows.append([axis, self._sizes[axis], core, before, len(weights), taken, taken - number])
            taken += len(weights)
        return np.array(rows, np.int64)

    def _part(self, name: str, shape: Sequence[int]) -> Array:
        return self._work[self._at[name] :][: math.prod(shape)].reshape(shape)
