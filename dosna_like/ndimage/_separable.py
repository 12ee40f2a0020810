"""Separable filters: each block is read once, without padding, and goes through all its passes at once."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import Parts, placed
from dosna_like._graph.halo import Stencil
from dosna_like.base import host
from dosna_like.base.grid import KIB, MIB, Array, Halo, Region, Shape, Tiling, cut, extent, grid_shape, whole
from dosna_like.ndimage._cells import Reach, Tiles, copy_block, in_place, reach, row_starts
from dosna_like.storage import Layout, Source

_SLAB, _BATCH, _LARGE_CHUNK = 64 * KIB, 512 * KIB, 512 * KIB
_PLANES = 8  # A pass along axis 0 fetches its planes from memory once per batch, so batches cannot be thin.
_VECTOR = 16  # Cells.
_PLAIN, _GENERAL = np.empty(0, np.int64), (0, 1, 0)


class AxisPass(NamedTuple):
    """result[i] is the sum of weights[k] * data[i + k - before], along an axis."""

    axis: int
    weights: Array
    before: int
    is_mean: bool = False
    """True if SciPy adds the cells and then divides, which matters to an integer result."""

    @property
    def after(self) -> int:
        return len(self.weights) - 1 - self.before

    @property
    def origin(self) -> int:
        """As SciPy's correlations take it."""
        return self.before - len(self.weights) // 2


def halo_of(passes: Sequence[AxisPass], ndim: int) -> Halo:
    depths = {each.axis: (each.before, each.after) for each in passes}
    return tuple(depths.get(axis, (0, 0)) for axis in range(ndim))


class Passes(NamedTuple):
    """All that the kernels must know of a filter."""

    passes: Sequence[AxisPass]
    cell: np.dtype[Any]
    """The type between the passes."""
    cval: float
    weights: Array
    """Those of all passes, end to end, in the type of the sums, or of the estimates of integer sums."""
    exact: Array
    """The same in double precision."""
    forms: Sequence[Sequence[int]]
    """For each pass, if the cells are integers: as in `TruncatedSums`."""


class Separable(Stencil):
    """For a result of a float type from real weights, with at least one pass and at most one per axis."""

    smallest_block = 8 * MIB

    def __init__(
        self, source: Source, layout: Layout, passes: Sequence[AxisPass], modes: Sequence[str], cval: float
    ) -> None:
        super().__init__([source], layout, halo_of(passes, len(layout.shape)), modes)
        self.passes, self.cval = passes, cval
        self.cell = np.result_type(source.layout.dtype, layout.dtype, np.float32)
        self.itemsize = self.cell_bytes = self.cell.itemsize
        weights = exact = np.concatenate([each.weights for each in passes])
        # Sums of single precision lose digits where terms cancel, and where there are many.
        gentle = ((weights == 0) | ((weights > 1e-30) & (weights < 1e3))).all() and len(weights) < 1000
        single = gentle and self.cell == np.float32
        weights = np.concatenate([_in_single(each.weights) for each in passes]) if single else weights
        self._passes = Passes(passes, self.cell, cval, weights, exact, [_GENERAL] * len(passes))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        return placed(as_type(Work(self, self._passes, inputs[0], region).result(), self.layout.dtype), out)

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        """Making chunks saves a trip through memory, if they are large enough to write singly."""
        if not (
            chunks
            and self.cell == self.layout.dtype
            and self.passes[-1].axis == len(chunks) - 1
            and Tiling(self.layout.shape, chunks).aligned(region)
            and chunks[1:] != extent(region)[1:]
            and chunks[-1] * self.itemsize >= 256
            and math.prod(chunks) * self.itemsize >= _LARGE_CHUNK
        ):
            return super().parts(region, inputs, chunks)
        tiles = Work(self, self._passes, inputs[0], region, chunks).result().reshape(-1, *chunks)
        return [(part, x[whole(extent(part))]) for part, x in zip(cut(region, chunks), tiles, strict=True)]

    def settings(self) -> object:
        return self.cval, self.modes, [(x.axis, x.weights.tolist(), x.before) for x in self.passes]


def _in_single(weights: Array) -> Array:
    """Each weight is rounded up or down so that their sum stays, and with it the data's mean."""
    rounded, owed = weights.astype(np.float32), 0.0
    for place in np.argsort(-weights)[: np.count_nonzero(weights)]:
        step = float(np.spacing(rounded[place]))
        rounded[place] = weights[place] + min(max(owed, -step), step)
        owed += weights[place] - float(rounded[place])
    return rounded


class Work:
    """One block on its way through the passes.

    The pass along axis 0 makes a batch of planes at a time, from the source's own memory if it can.
    The later passes take each batch in slabs that stay in cache. Earlier ones need a copy of the block.
    """

    def __init__(
        self, stencil: Stencil, filtering: Passes, source: Source, region: Region, tile: Shape | None = None
    ) -> None:
        from dosna_like._kernels import separable as kernels

        self._kernels, self._filtering, self._source = kernels, filtering, source
        passes, self._tile = filtering.passes, tile
        self.overflowed = False
        """Whether an integer did not fit, so that the result is of no use."""
        self._sizes = sizes = extent(region)
        self._shape = (*grid_shape(sizes, tile), *tile) if tile else sizes
        self._early = next((number for number, each in enumerate(passes) if each.axis == 0), 0)
        self._wide = math.prod(sizes[1:]) >= kernels.SHORT_ROW
        self._reaches = _reaches(stencil, region, _VECTOR)
        needed = tuple(slice(each.reads[0][0].start, each.reads[-1][0].stop) for each in self._reaches)
        if not (stored := in_place(source, needed) if self._wide and not self._early else None):
            self._reaches = _reaches(stencil, region, 1)
        self._stored = None if -1 in self._reaches[0].edges else stored  # It has no plane of `cval`.
        self._lengths = [each.length for each in self._reaches]
        self._edges = np.array([at for each in passes for at in self._reaches[each.axis].edges], np.int64)
        self._allocate()

    def _allocate(self) -> None:
        passes, itemsize = self._filtering.passes, self._filtering.cell.itemsize
        plane, taps = math.prod(self._lengths[1:]), max(len(each.weights) for each in passes)
        planes = max(_PLANES, len(passes[self._early].weights) // 2, _BATCH // itemsize // plane)
        self._batch = min(planes - planes % self._kernels.TOGETHER, self._sizes[0])
        self._thickness = thickness = max(1, _SLAB // itemsize // plane)
        sizes = dict(
            result=math.prod(self._shape),
            block=0 if self._stored else math.prod(self._lengths),
            turned=math.prod(self._lengths) if self._early else 0,
            batch=self._batch * plane if self._wide else 0,
            slab_a=thickness * plane,
            slab_b=thickness * plane,
            constant=plane,
        )
        # Cells that are summed in a wider type are converted once here, and not for each weight.
        line = self._filtering.weights.dtype if self._filtering.cell.char in "BHf" else self._filtering.cell
        slab, short = [thickness, *self._lengths[1:]], self._kernels.SHORT_ROW
        room = max((slab[x.axis] + taps) * min(short, math.prod(slab[x.axis + 1 :])) for x in passes)
        self._line = np.empty(room, line)
        # The parts lie in one buffer, and each starts a cache line.
        *places, total = itertools.accumulate((size + -size % 64 for size in sizes.values()), initial=0)
        raw = host.spare_array(total + 64, self._filtering.cell)
        self._work, self._at = raw[-raw.ctypes.data % 64 // itemsize :], dict(zip(sizes, places, strict=True))
        self._part("constant", [plane])[...] = self._filtering.cval

    def result(self) -> Array:
        """In the block's shape, or as tiles."""
        table, origin, lengths = self._table(), self._at["block"], self._lengths
        if not self._stored:
            copy_block(self._source, self._reaches, self._part("block", lengths))
        if self._early:
            early, table = np.split(table, [self._early])
            self._run(early, origin, lengths, self._at["turned"], _PLAIN)
            lengths = [self._sizes[axis] if axis in early[:, 0] else n for axis, n in enumerate(lengths)]
            origin = self._at["turned"]
        if self._wide and (self._stored or table[0, 0] == 0):
            self._run_batches(table, origin, lengths)
        else:
            self._run_to_result(table, origin, lengths, 0, self._sizes[0])
        return self._part("result", self._shape)

    def _run_batches(self, table: Array, origin: int, lengths: list[int]) -> None:
        work, plane = self._work, math.prod(lengths[1:])
        weights, exact = self._filtering.weights, self._filtering.exact
        along, before, height = self._reaches[0], 0, self._sizes[0]
        if table[0, 0] == 0:
            (before, taps, first), form, table = table[0, 3:6], table[0, 7:], table[1:]
            weights, exact = weights[first : first + taps], exact[first : first + taps]
        else:  # The batch is a plain copy.
            weights, exact, form = np.ones(1, weights.dtype), np.ones(1), np.array(_GENERAL)
        places = np.insert(np.array(along.edges, np.int64), before, np.arange(height) + along.core)
        if self._stored:
            data, tiles = self._stored
            planes, runs = tiles.offsets(0, along.indices()[places]), tiles.runs(self._reaches)
        else:
            data, runs = work, np.array([[0, 0, plane]])
            planes = np.where(places < 0, self._at["constant"], origin + places * plane)
        data = data.view()
        data.flags.writeable = False  # One variant of the kernel then serves mapped files too.

        def sum_planes(planes: Array, part: str) -> None:
            target = self._at[part]
            self.overflowed |= self._kernels.sum_planes(
                data, planes, runs, weights, exact, form, work, target, plane
            )

        if not len(table):
            return sum_planes(planes, "result")
        for top in range(0, height, self._batch):
            count = min(self._batch, height - top)
            sum_planes(planes[top : top + count + len(weights) - 1], "batch")
            self._run_to_result(table, self._at["batch"], [count, *lengths[1:]], top, count)

    def _run_to_result(self, table: Array, origin: int, lengths: list[int], top: int, count: int) -> None:
        target, starts = self._at["result"], _PLAIN
        if self._tile:
            starts = row_starts(Tiles(self._sizes, self._tile))[top : top + count].ravel()
        else:
            target += top * math.prod(self._sizes[1:])
        self._run(table, origin, lengths, target, starts)

    def _run(self, table: Array, origin: int, lengths: list[int], target: int, starts: Array) -> None:
        weights, exact, tile = self._filtering.weights, self._filtering.exact, self._tile or (1,)
        spare = [self._at[name] for name in ("slab_a", "slab_b", "constant")]
        places = np.array([origin, target, *spare, self._thickness, tile[-1], math.prod(tile[:-1])])
        self.overflowed |= self._kernels.run_passes(
            self._work, self._line, places, np.array(lengths), table, weights, exact, self._edges, starts
        )

    def _table(self) -> Array:
        rows, taken = [], 0
        for number, (axis, weights, before, _) in enumerate(self._filtering.passes):
            core, form = self._reaches[axis].core, self._filtering.forms[number]
            rows.append([axis, self._sizes[axis], core, before, len(weights), taken, taken - number, *form])
            taken += len(weights)
        return np.array(rows, np.int64)

    def _part(self, name: str, shape: Sequence[int]) -> Array:
        return self._work[self._at[name] :][: math.prod(shape)].reshape(shape)


def _reaches(stencil: Stencil, region: Region, unit: int) -> list[Reach]:
    """Along the last axis the halo is read in multiples of `unit`, so that it can fill whole vectors."""
    units = [1] * (len(region) - 1) + [unit]
    sides = zip(region, stencil.halo, stencil.layout.shape, stencil.modes, units, strict=True)
    return [reach(part.start, part.stop, *depth, *rest) for part, depth, *rest in sides]
