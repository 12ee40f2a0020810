"""Steps that need some axes whole, such as a sort or a Fourier transform, and treat each line on its own.

A line of over 8 MiB is rewritten as a graph of such steps: a transform is folded into a matrix, a sort merges
sorted runs by their samples, and a scan starts each tile from the totals before it. A product is a tile of
terms, and a reduction over those. The limit is fixed, so the bits do not depend on the memory.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Derived, Need, computes, derived_layout, evaluate, placed
from dosna_like._graph.elementwise import broadcast_shape
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import (
    KIB,
    Array,
    Region,
    Shape,
    Tiling,
    at,
    cells,
    clip,
    collapsed,
    enclosing,
    extent,
    relative,
    with_axis,
)
from dosna_like.storage import Source

_SHORTEST_RUN = KIB  # Of an input that is read where it lies.


def longest_line() -> int:
    """In bytes. An operation takes a longer line in parts, so its bits do not depend on the memory."""
    return planning.LARGEST // 6


def largest_slab(nbytes: int) -> int:
    """The most that a block may hold to spare an array of this size a shuffle. It leaves many blocks."""
    return max(longest_line(), min(nbytes // 32, 6 * planning.LARGEST))


def exchanged_block(nbytes: int) -> int:
    """The size at which the blocks on both sides of a shuffle share tiles of about 64 KiB."""
    return min(max(math.isqrt(nbytes * planning.SMALLEST // 32), planning.SMALLEST), planning.LARGEST)


class Lines(Derived):
    """`kernel(*blocks)`, for blocks that hold some axes whole. `lengths` has those of the result, by axis.

    The inputs have equally many axes, and are broadcast along the others. `text` tells the kernel from any
    other. The kernel must not change its blocks.
    """

    local, tolerated = True, 1.5
    tile: Shape

    def __init__(
        self,
        inputs: Sequence[Source],
        lengths: Mapping[int, int],
        dtype: np.dtype[Any],
        kernel: Callable[..., Array],
        text: object,
    ) -> None:
        self.axes, self._kernel, self._text = tuple(sorted(lengths)), kernel, text
        others = broadcast_shape(*(collapsed(each.layout.shape, self.axes) for each in inputs))
        shape = tuple(lengths.get(axis, n) for axis, n in enumerate(others))
        like = max((each.layout for each in inputs), key=lambda layout: layout.nbytes)
        self.tile = clip([lengths.get(axis, 1) for axis in range(len(shape))], shape)
        self.line_bytes = max(self._bytes_of(x.layout.shape, x.layout.dtype) for x in inputs)
        self.line_bytes = max(self.line_bytes, self._bytes_of(shape, dtype), 1)
        self.smallest_block: int = exchanged_block(like.nbytes)
        chunks = self._chunks(clip(like.chunks, shape), all(like.chunks[a] >= like.shape[a] for a in lengths))
        blocks = tuple(slice(0, n) for n in chunks)
        super().__init__(
            [ready_for(x, extent(self._part_of(x, blocks))) for x in inputs],
            derived_layout(like, shape, dtype, chunks),
        )
        self.decodes = True

    def _bytes_of(self, shape: Shape, dtype: np.dtype[Any]) -> int:
        return math.prod(shape[axis] for axis in self.axes) * dtype.itemsize

    def _chunks(self, chunks: Shape, suit: bool) -> Shape:
        """The input's, in whole lines. If those are large, the first axes are cut, so runs stay long."""
        chunks = self.in_lines(chunks)
        most = longest_line() if suit else min(self.smallest_block, longest_line())
        for axis in (axis for axis in range(len(chunks)) if axis not in self.axes):
            while chunks[axis] > 1 and self.bytes_for(chunks) > most:
                chunks = with_axis(chunks, axis, -(-chunks[axis] // 2))
        return chunks

    def in_lines(self, blocks: Shape) -> Shape:
        return tuple(self.tile[axis] if axis in self.axes else n for axis, n in enumerate(blocks))

    def bytes_for(self, blocks: Shape) -> int:
        """Of the largest array among the inputs and the result."""
        return self.line_bytes * math.prod(n for axis, n in enumerate(blocks) if axis not in self.axes)

    @functools.cached_property
    def read_chunks(self) -> Shape:
        return planning.widened(self.layout.shape, self.layout.chunks, self.cost)

    def _part_of(self, source: Source, region: Region) -> Region:
        sides = enumerate(zip(region, source.layout.shape, strict=True))
        return tuple(slice(0, n) if axis in self.axes or n == 1 else part for axis, (part, n) in sides)

    def needs(self, region: Region) -> list[Need]:
        return [(n, part) for n, each in enumerate(self.inputs) if cells(part := self._part_of(each, region))]

    def effort(self, region: Region) -> int:
        return cells(enclosing(region, self.tile, self.layout.shape))

    def work_bytes(self, region: Region) -> int:
        return 2 * self.bytes_for(extent(region))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        values = self._kernel(*(block_of(each, self._part_of(each, region)) for each in inputs))
        lines = enclosing(region, self.tile, self.layout.shape)
        return placed(at(values, relative(region, lines)).astype(self.layout.dtype, copy=False), out)

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """Along a line, the values no longer belong to the places that they had."""
        return [each.transformed() if axis in self.axes else each for axis, each in enumerate(inputs[0])]

    def settings(self) -> object:
        return self._text, self.axes, self.layout.shape


def block_of(source: Source, region: Region) -> Array:
    """As `peek`, for a region that may be empty."""
    return source.peek(region) if cells(region) else np.empty(extent(region), source.layout.dtype)


class Kept(Derived):
    """Its input, in a stage of its own. The plan keeps it in tiles that suit its readers."""

    local, tolerated = True, 0.0

    def __init__(self, source: Source, read_anywhere: bool = False) -> None:
        super().__init__([source], source.layout)
        self.smallest_block, self.read_anywhere = exchanged_block(source.layout.nbytes), read_anywhere

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        """Outside its own stage, a region may cross the chunks, and need far more than fits in memory."""
        source = self.inputs[0]
        if not computes(source) or Tiling(source.layout.shape, source.layout.chunks).aligned(region):
            return evaluate(inputs[0], region, out)
        return source.read_in_parts(region, self._room(region, out), always=True)

    def settings(self) -> object:
        return None


def ready_for(source: Source, blocks: Shape) -> Source:
    """The same values, which are shuffled first if such blocks would cost far more than that.

    They do if each needs most of an earlier step, or reads every page of a tall array for a few columns.
    """
    layout = source.layout
    if layout.nbytes <= longest_line() or not all(blocks) or isinstance(source, Kept):
        return source
    if (
        computes(source)
        and (cost := source.cost(blocks)).nbytes > largest_slab(layout.nbytes)
        and cost.repeats > 3
    ):
        return Kept(source)
    within = clip(blocks, layout.chunks)
    if 4 * math.prod(within) > math.prod(layout.chunks):
        return source
    last = max(axis for axis, n in enumerate(within) if n < layout.chunks[axis])
    return Kept(source) if math.prod(within[last:]) * layout.dtype.itemsize < _SHORTEST_RUN else source
