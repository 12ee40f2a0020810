"""Reductions along axes as sources, for results that need not fit in memory."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._grid import (
    MIB,
    Array,
    Region,
    Shape,
    Tiling,
    at,
    cells,
    clip,
    cut,
    default_chunks,
    extent,
    grow,
    relative,
    whole,
)
from dosna_like._sources import blocks as planning
from dosna_like._sources.derived import Derived, Need, computes, placed
from dosna_like._sources.losses import Losses
from dosna_like._sources.statistics import MergeTree, Partial, Quantiles, Statistic, statistic
from dosna_like._sources.views import blocks_for
from dosna_like.storage import Layout, Source

_DEPTH, _MOST_CELLS = 32, 1 << 22


def scan_blocks(source: Source, axes: Sequence[int] = ()) -> Shape:
    """Blocks for a reduction, which are long in `axes` first."""
    layout = source.layout
    order = sorted(range(len(layout.shape)), key=lambda axis: (axis not in axes, -axis))
    blocks = grow(layout.chunks, layout.shape, planning.SMALLEST // 2, order)
    # Merging partial results costs as much as many cells do, so each should stand for many.
    deep = min(_DEPTH * math.prod(collapsed(blocks, axes)), _MOST_CELLS)
    if deep > math.prod(blocks):
        blocks = grow(blocks, layout.shape, deep, sorted(axes, reverse=True))
    return blocks_for(source, blocks) if computes(source) else blocks


def collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


class _AlongAxes(Derived):
    """Its last axes are the input's, with length 1 for those that it reduces."""

    tolerated = 1.5

    def __init__(self, source: Source, axes: Shape, dtype: np.dtype[Any], lead: Shape = ()) -> None:
        like = source.layout
        self._axes, shape = axes, lead + collapsed(like.shape, axes)
        chunks, zero = default_chunks(shape, dtype.itemsize), np.zeros((), dtype)[()]
        super().__init__(
            [source], Layout(shape, dtype, chunks, zero, like.compression, like.compression_opts)
        )

    def _across(self, region: Region, along: Region) -> Region:
        """The input's region that is `along` in the reduced axes, and this result's region in the others."""
        kept = region[len(region) - len(along) :]
        return tuple(along[axis] if axis in self._axes else part for axis, part in enumerate(kept))


class Reduced(_AlongAxes):
    """A statistic. It streams through the reduced axes, a block at a time."""

    def __init__(self, source: Source, name: str, axes: Shape, skipna: bool, ddof: float) -> None:
        self._how, layout = (name, source.layout, axes, skipna, ddof), source.layout
        one = (1,) * len(layout.shape)
        with np.errstate(all="ignore"):
            method = self._method()
            dtype = np.asarray(method.result(method.of_block(np.zeros(one, layout.dtype), whole(one)))).dtype
        super().__init__(source, axes, dtype)
        scan, others = scan_blocks(source, axes), [axis for axis in range(len(one)) if axis not in axes]
        self._tile = collapsed(scan, axes)
        self._steps = Tiling(collapsed(layout.shape, others), collapsed(scan, others))
        # Small chunks leave many ranks something to do.
        self.layout = dataclasses.replace(self.layout, chunks=grow(self._tile, self.layout.shape, 1 << 16))
        in_work = math.prod(scan) + len(self._steps).bit_length() * math.prod(self._tile)
        self.cell_bytes = 24 * in_work // math.prod(self.layout.chunks)

    def _method(self) -> Statistic:
        return statistic(*self._how)

    def blocks(self, chunks: Shape) -> Shape:
        return planning.plan_blocks(self.layout.shape, chunks, 1, self._tile, smallest=0)

    def needs(self, region: Region) -> list[Need]:
        """One block stands for all, which are read one by one."""
        first = next(cut(region, self._tile))
        return [(0, self._across(first, self._steps[len(self._steps) // 2]))] if len(self._steps) else []

    def share_of(self, position: int) -> float:
        return len(self._steps)

    @np.errstate(all="ignore")
    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        method, source, out = self._method(), inputs[0], self._room(region, out)
        for piece in cut(region, self._tile):
            tree: MergeTree[Partial] = MergeTree(len(self._steps), method.merge)
            for number, along in enumerate(list(self._steps) or [whole(source.layout.shape)]):
                part = self._across(piece, along)
                block = source.peek(part) if cells(part) else np.empty(extent(part), source.layout.dtype)
                tree.add(0, 0, number, method.of_block(block, part))
            out[relative(piece, region)] = method.result(tree.nodes.popitem()[1])
        return out

    def settings(self) -> object:
        return self._how[0], self._how[2:]


class Percentiles(_AlongAxes):
    """Sorts the reduced axes, which each block holds whole. The axes of the fractions come first."""

    def __init__(self, source: Source, axes: Shape, wanted: Quantiles, skipna: bool) -> None:
        super().__init__(source, axes, wanted.dtype, wanted.fractions.shape)
        self._wanted, self._skipna = wanted, skipna
        self._count = math.prod(source.layout.shape[axis] for axis in axes)
        self.cell_bytes = 64 + self._count * (source.layout.dtype.itemsize + 1) // max(
            1, wanted.fractions.size
        )

    def blocks(self, chunks: Shape) -> Shape:
        return self.read_chunks

    @functools.cached_property
    def read_chunks(self) -> Shape:
        """Whole chunks of the input, if those fit in a block. Otherwise, long runs of its last axes."""
        like, lead = self.inputs[0].layout, self._wanted.fractions.shape
        shape, line = collapsed(like.shape, self._axes), max(1, self._count) * like.dtype.itemsize
        unit = clip(like.chunks, shape)
        if math.prod(unit) * line > planning.LARGEST:
            unit = grow((1,) * len(unit), unit, max(1, 8 * MIB // line))
        return clip(lead, lead) + grow(unit, shape, planning.SMALLEST // line)

    def needs(self, region: Region) -> list[Need]:
        return [(0, self._across(region, whole(self.inputs[0].layout.shape)))] if self._count else []

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        wanted, lead = self._wanted, self._wanted.fractions.ndim
        if not self._count:
            return placed(np.full(extent(region), np.nan, wanted.dtype), out)
        block = inputs[0].peek(self.needs(region)[0][1])
        moved = np.moveaxis(block, self._axes, range(-len(self._axes), 0))
        lines = moved.astype(block.dtype.newbyteorder("="), "C").reshape(-1, self._count)
        lines.sort()
        counts = np.full(len(lines), self._count)
        if lines.dtype.kind == "f" and (missing := np.isnan(lines[:, -1])).any():
            counts[missing] = (~np.isnan(lines[missing])).sum(1) if self._skipna else 0
        low, high = (np.take_along_axis(lines, places, 1) for places in wanted.places(counts))
        values = wanted.between(low, high, counts)
        values[counts == 0] = np.nan
        everything = values.T.reshape(wanted.fractions.shape + extent(region[lead:]))
        return placed(at(everything, region[:lead]), out)

    def settings(self) -> object:
        return self._axes, self._wanted.fractions.tolist(), self._wanted.is_median, self._skipna
