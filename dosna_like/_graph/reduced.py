"""Reductions along axes as sources, for results that need not fit in memory."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Derived, Need, graph, placed
from dosna_like._graph.lines import block_of
from dosna_like._graph.statistics import MergeTree, Partial, Quantiles, Statistic, statistic, working_bytes
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import (
    MIB,
    Array,
    Region,
    Shape,
    Tiling,
    at,
    clip,
    collapsed,
    cut,
    default_chunks,
    extent,
    grow,
    relative,
    whole,
)
from dosna_like.storage import Layout, Source

LARGE_RESULT = 1 << 20
"""Cells. A result that has more is in memory whole only if it is asked for."""
_LONGEST_SORTED = 128 * MIB  # Bytes of the values behind one cell of the result.
_FEWEST_SELECTED = 1 << 18  # Cells of a block. Fewer are sorted before a kernel is compiled.


def check_numeric(source: Source, call: str, kinds: str = "biufc") -> np.dtype[Any]:
    dtype = source.layout.dtype
    if dtype.kind not in kinds:
        raise TypeError(f"{call} is not defined for the type {dtype}")
    return dtype.newbyteorder("=")


class AlongAxes(Derived):
    """Its last axes are the input's, with length 1 for those that it reduces."""

    tolerated = 1.5

    def __init__(self, source: Source, axes: Shape, dtype: np.dtype[Any], lead: Shape = ()) -> None:
        like = source.layout
        self.axes, shape = axes, lead + collapsed(like.shape, axes)
        chunks, zero = default_chunks(shape, dtype.itemsize), np.zeros((), dtype)[()]
        self.is_large = math.prod(shape) > LARGE_RESULT
        compression = (like.compression, like.compression_opts) if self.is_large else ()
        super().__init__([source], Layout(shape, dtype, chunks, zero, *compression))

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        own = [Dimension(each.name) if axis in self.axes else each for axis, each in enumerate(inputs[0])]
        return [Dimension()] * (len(self.layout.shape) - len(own)) + own

    def _across(self, region: Region, along: Region) -> Region:
        """The input's region that is `along` in the reduced axes, and this result's region in the others."""
        kept = region[len(region) - len(along) :]
        return tuple(along[axis] if axis in self.axes else part for axis, part in enumerate(kept))


class Reduced(AlongAxes):
    """A statistic. It streams through the reduced axes, a block at a time."""

    def __init__(
        self, source: Source, name: str, axes: Shape, skipna: bool, ddof: float, leaves: Shape
    ) -> None:
        self._how, layout = (name, source.layout, axes, skipna, ddof), source.layout
        one = (1,) * len(layout.shape)
        with np.errstate(all="ignore"):
            method = self.method()
            partial = method.of_block(np.zeros(one, layout.dtype), whole(one))
            dtype = np.asarray(method.result(partial)).dtype
        super().__init__(source, axes, dtype)
        others = [axis for axis in range(len(one)) if axis not in axes]
        self.leaves = leaves
        """The blocks of the input whose results are merged. The bits depend on them alone."""
        self.piece = collapsed(leaves, axes)
        self._steps = Tiling(collapsed(layout.shape, others), collapsed(leaves, others))
        # A partial result waits on each level of the tree, and only sums are merged in place.
        partials = len(self._steps).bit_length() + (1 if name in ("sum", "mean") else 4)
        each = partials * sum(x.itemsize for x in partial if np.ndim(x))
        self.leaf_bytes = working_bytes(name, layout.dtype, skipna, leaves, axes) + each * math.prod(
            self.piece
        )
        if self.is_large:  # Small chunks leave many ranks something to do.
            chunks = grow(self.piece, self.layout.shape, 1 << 16)
            self.layout = dataclasses.replace(self.layout, chunks=chunks)

    def work_bytes(self, region: Region) -> int:
        return self.leaf_bytes

    def method(self) -> Statistic:
        return statistic(*self._how)

    def needs(self, region: Region) -> list[Need]:
        """One block stands for all, which are read one by one."""
        first = next(cut(region, self.piece))
        return [(0, self._across(first, self._steps[len(self._steps) // 2]))] if len(self._steps) else []

    def share_of(self, position: int) -> float:
        return len(self._steps)

    @np.errstate(all="ignore")
    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        method, source, out = self.method(), inputs[0], self._room(region, out)
        for piece in cut(region, self.piece):
            tree: MergeTree[Partial] = MergeTree(len(self._steps), method.merge)
            for number, along in enumerate(list(self._steps) or [whole(source.layout.shape)]):
                part = self._across(piece, along)
                tree.add(0, 0, number, method.of_block(block_of(source, part), part))
            out[relative(piece, region)] = method.result(tree.nodes.popitem()[1])
        return out

    def settings(self) -> object:
        return self._how[0], self._how[2:]


class Percentiles(AlongAxes):
    """Each block holds the reduced axes whole. The axes of the fractions come first."""

    def __init__(self, source: Source, axes: Shape, wanted: Quantiles, skipna: bool) -> None:
        super().__init__(source, axes, wanted.dtype, wanted.fractions.shape)
        self.wanted, self.skipna = wanted, skipna
        like = source.layout
        self._count = math.prod(like.shape[axis] for axis in axes)
        self.sorts = len(axes) < len(like.shape) and self._count * like.dtype.itemsize <= _LONGEST_SORTED
        """False if a collective call must search for the values instead."""
        self.cell_bytes = 64 + self._count * (like.dtype.itemsize + 1) // max(1, wanted.fractions.size)
        # A tile takes whole chunks of the input if that spares decoding them again, and else long runs.
        shape, line = collapsed(like.shape, axes), max(1, self._count) * like.dtype.itemsize
        unit, lead = clip(like.chunks, shape), wanted.fractions.shape
        decodes = any(node.decodes for node in graph(source))
        if math.prod(unit) * line > (planning.LARGEST if decodes else 8 * MIB):
            unit = grow((1,) * len(unit), unit, max(1, 8 * MIB // line))
        self.tile = clip(lead, lead) + grow(unit, shape, planning.SMALLEST // line)

    def needs(self, region: Region) -> list[Need]:
        return [(0, self._across(region, whole(self.inputs[0].layout.shape)))] if self._count else []

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        wanted, lead = self.wanted, self.wanted.fractions.ndim
        if not self._count:
            return placed(np.full(extent(region), np.nan, wanted.dtype), out)
        block = inputs[0].peek(self.needs(region)[0][1])
        low, high, counts = self._selected(block) or self._sorted(block)
        values = wanted.between(low, high, counts)
        values[counts == 0] = np.nan
        everything = values.T.reshape(wanted.fractions.shape + extent(region[lead:]))
        return placed(at(everything, region[:lead]), out)

    def _sorted(self, block: Array) -> tuple[Array, Array, Array]:
        """For each cell of the result: the neighbours of each fraction, and how many values count."""
        moved = np.moveaxis(block, self.axes, range(-len(self.axes), 0))
        lines = moved.astype(block.dtype.newbyteorder("="), "C").reshape(-1, self._count)
        lines.sort()
        counts = np.full(len(lines), self._count)
        if lines.dtype.kind == "f" and (missing := np.isnan(lines[:, -1])).any():
            counts[missing] = (~np.isnan(lines[missing])).sum(1) if self.skipna else 0
        low, high = (np.take_along_axis(lines, places, 1) for places in self.wanted.places(counts))
        return low, high, counts

    def _selected(self, block: Array) -> tuple[Array, Array, Array] | None:
        """The same without a sort, where that is quicker: for few ranks among narrow values in columns."""
        places, dtype = self.wanted.places(self._count), block.dtype
        ranks, width = np.unique(places), block.size // self._count
        suits = dtype.char != "e" and dtype.isnative and 0 < len(ranks) * dtype.itemsize**2 <= 32
        if not suits or block.size < _FEWEST_SELECTED or width < 64 or block.ndim - 1 in self.axes:
            return None
        from dosna_like._kernels.windows import column_ranks

        rows = np.moveaxis(block, self.axes, range(len(self.axes))).reshape(self._count, width)
        found = column_ranks(rows, ranks.tolist())
        if (missing := np.isnan(found[0])).any() and self.skipna:
            return None
        low, high = (found[ranks.searchsorted(each)].T for each in places)
        return low, high, np.where(missing, 0, self._count)

    def settings(self) -> object:
        return self.axes, self.wanted.fractions.tolist(), self.wanted.is_median, self.skipna
