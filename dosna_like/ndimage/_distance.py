"""The exact distance transform, as a pass along each axis. Importing it loads Numba.

Along the first axis a block needs only its own cells and, for each line, the nearest zero on either side.
So that axis may be of any length. Each further axis needs whole lines of squared distances. If a block
can hold all of those axes whole, they take one pass; otherwise each takes its own, through scratch.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from dosna_like._base.grid import (
    MIB,
    Array,
    Region,
    Shape,
    cells,
    clip,
    cut,
    enclosing,
    extent,
    grow,
    relative,
)
from dosna_like._execute.job import Job
from dosna_like._graph.derived import Derived, Need, computes, derived_layout, placed
from dosna_like._graph.losses import Losses
from dosna_like._graph.views import converted
from dosna_like._plan.blocks import blocks_for
from dosna_like.ndimage import _parabolas
from dosna_like.ndimage._interim import staged
from dosna_like.storage import Layout, Source

SMALLEST, LARGEST = 4 * MIB, 48 * MIB
"""Of a block."""
THINNEST = 32
"""Of a block along the first axis. Each line of a block costs four numbers in scratch."""
LONGEST = 1 << 15
"""Beyond this length, the longest axis is taken first."""


def distances(job: Job, source: Source, layout: Layout, spacing: Sequence[float]) -> Source:
    """Collective. Squares are summed in float32 only where that is exact."""
    shape, chunks, wanted = layout.shape, layout.chunks, layout.dtype
    exact = set(spacing) == {1} and sum(length**2 for length in shape) <= 1 << 24
    dtype = np.dtype(np.float32 if exact and wanted == np.float32 else np.float64)
    layout = derived_layout(layout, shape, dtype, chunks)
    first = int(np.argmax(shape)) if max(shape) > LONGEST else 0
    others = {axis: step for axis, step in enumerate(spacing) if axis != first}
    thick = _with(chunks, first, -(-THINNEST // chunks[first]) * chunks[first])
    together = math.prod(_holding(thick, shape, others)) * dtype.itemsize <= LARGEST
    passes = [others] if together or not others else [{axis: step} for axis, step in others.items()]
    blocks = _line_blocks(layout, thick, passes[0])

    if computes(source):  # It is read twice.
        source = staged(job, _Nonzero(source), blocks_for(source, source.layout.chunks))
    inputs = [source]
    if blocks[first] < shape[first]:
        ends = _Ends(source, dtype, first, blocks[first])
        carried = _Carried(staged(job, ends, ends.layout.chunks), first)
        inputs.append(staged(job, carried, carried.layout.chunks))
    squares: Source = _AlongFirst(inputs, layout, first, blocks[first], spacing[first])
    for steps, following in itertools.pairwise(passes):
        squares = staged(job, _AlongOthers(squares, layout, blocks, steps, root=False), blocks)
        blocks = _line_blocks(layout, chunks, following)
    return converted(_AlongOthers(squares, layout, blocks, passes[-1], root=True), wanted)


def _with(entries: tuple[Any, ...], axis: int, entry: Any) -> tuple[Any, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])


def _holding(unit: Shape, shape: Shape, axes: Collection[int]) -> Shape:
    return clip([length if axis in axes else unit[axis] for axis, length in enumerate(shape)], shape)


def _line_blocks(layout: Layout, unit: Shape, axes: Collection[int]) -> Shape:
    """Blocks that hold `axes` whole. They are multiples of `unit` if those are not too large."""
    itemsize, blocks = layout.dtype.itemsize, _holding(unit, layout.shape, axes)
    free = [axis for axis in range(len(blocks)) if axis not in axes]
    while math.prod(blocks) * itemsize > LARGEST and any(blocks[axis] > 1 for axis in free):
        longest = max(free, key=blocks.__getitem__)
        blocks = _with(blocks, longest, -(-blocks[longest] // 2))
    return grow(blocks, layout.shape, SMALLEST // itemsize)


def _lines(block: Array, axis: int) -> Array:
    """A contiguous block as the kernels take it."""
    return block.reshape(math.prod(block.shape[:axis]), block.shape[axis], -1)


def _flags(source: Source, region: Region, axis: int) -> Array:
    values = source.peek(region)
    flags = np.ascontiguousarray(values if values.itemsize == 1 else values != 0).view(np.uint8)
    flags.flags.writeable = False  # One kernel then serves mapped files too.
    return _lines(flags, axis)


class _Nonzero(Derived):
    def __init__(self, source: Source) -> None:
        like = source.layout
        super().__init__([source], derived_layout(like, like.shape, np.dtype(bool), like.chunks))

    def needs(self, region: Region) -> list[Need]:
        return [(0, region)]

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        return placed(inputs[0].peek(region).astype(bool, copy=False), out)

    def settings(self) -> object:
        return None


class _Ends(Derived):
    """The index of the first and of the last zero, in each stretch of `thickness` cells along an axis.

    Those two make a new axis in front. Where there is no zero, they are infinite.
    """

    def __init__(self, source: Source, dtype: np.dtype[Any], axis: int, thickness: int) -> None:
        like, self._axis, self._thickness = source.layout, axis, thickness
        shape = _with(like.shape, axis, -(-like.shape[axis] // thickness))
        stretch = dataclasses.replace(like, shape=_with(like.shape, axis, thickness))
        chunks = _with(_line_blocks(stretch, like.chunks, [axis]), axis, 1)
        super().__init__([source], Layout((2, *shape), dtype, (2, *chunks), dtype.type(0)))

    def blocks(self, chunks: Shape) -> Shape:
        return self.layout.chunks

    def needs(self, region: Region) -> list[Need]:
        axis, step, part = self._axis, self._thickness, region[1 + self._axis]
        stop = min(part.stop * step, self.inputs[0].layout.shape[axis])
        return [(0, _with(region[1:], axis, slice(part.start * step, stop)))]

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        axis, needed, found = self._axis, self.needs(region)[0][1], []
        for stretch in cut(needed, _with(inputs[0].layout.shape, axis, self._thickness)):
            flags = _flags(inputs[0], stretch, axis)
            ends = np.empty((2, *flags.shape[::2]), self.layout.dtype)
            ends[0], ends[1] = np.inf, -np.inf
            _parabolas.find_ends(flags, stretch[axis].start, *ends)
            found.append(ends.reshape(2, *_with(extent(stretch), axis, 1)))
        return placed(np.concatenate(found, 1 + axis)[region[0]], out)

    def settings(self) -> object:
        return self._axis, self._thickness


class _Carried(Derived):
    """From `_Ends`, the index of the nearest zero after and before each stretch."""

    cell_bytes = 16

    def __init__(self, ends: Source, axis: int) -> None:
        self._axis, unit = 1 + axis, (1,) * len(ends.layout.shape)
        chunks = _line_blocks(ends.layout, unit, [0, self._axis])
        super().__init__([ends], dataclasses.replace(ends.layout, chunks=chunks))

    def blocks(self, chunks: Shape) -> Shape:
        return self.layout.chunks

    def needs(self, region: Region) -> list[Need]:
        return [(0, enclosing(region, self.layout.chunks, self.layout.shape))]

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        needed = self.needs(region)[0][1]
        ends = inputs[0].peek(needed)
        nearest = np.empty(ends.shape, ends.dtype)
        (firsts, lasts), (after, before) = (np.moveaxis(each, self._axis, 1) for each in (ends, nearest))
        after[-1], before[0] = np.inf, -np.inf
        for stretch in range(1, len(before)):
            before[stretch] = np.maximum(before[stretch - 1], lasts[stretch - 1])
            after[-1 - stretch] = np.minimum(after[-stretch], firsts[-stretch])
        return placed(nearest[relative(region, needed)], out)

    def settings(self) -> object:
        return self._axis


class _AlongFirst(Derived):
    """Squared distances along one axis, from the cells and, if there are several stretches, `_Carried`."""

    cell_bytes = 1

    def __init__(
        self, inputs: Sequence[Source], layout: Layout, axis: int, thickness: int, step: float
    ) -> None:
        super().__init__(inputs, layout)
        self._axis, self._thickness, self._step = axis, thickness, step

    def _stretches(self, region: Region) -> list[Region]:
        shape, axis = self.layout.shape, self._axis
        covered = enclosing(region, _with((1,) * len(shape), axis, self._thickness), shape)
        return list(cut(covered, _with(shape, axis, self._thickness)))

    def _carries(self, stretch: Region) -> Region:
        number = stretch[self._axis].start // self._thickness
        return (slice(0, 2), *_with(stretch, self._axis, slice(number, number + 1)))

    def needs(self, region: Region) -> list[Need]:
        stretches = self._stretches(region)
        carries = [(1, self._carries(each)) for each in stretches if len(self.inputs) > 1]
        return [(0, each) for each in stretches] + carries

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        axis, dtype, stretches, found = self._axis, self.layout.dtype, self._stretches(region), []
        direct = out if stretches == [region] and out is not None and out.flags.c_contiguous else None
        for stretch in stretches:
            flags, squares = _flags(inputs[0], stretch, axis), self._room(stretch, direct)
            behind, ahead = gaps = np.full((2, *flags.shape[::2]), np.inf, dtype)
            if len(inputs) > 1:
                after, before = inputs[1].peek(self._carries(stretch)).reshape(gaps.shape)
                gaps[0], gaps[1] = stretch[axis].start - 1 - before, after - stretch[axis].stop
            _parabolas.sweep(flags, behind, ahead, dtype.type(self._step), _lines(squares, axis))
            found.append(squares)
        joined = found[0] if len(found) == 1 else np.concatenate(found, axis)
        return joined if joined is direct else placed(joined[relative(region, stretches[0])], out)

    def settings(self) -> object:
        return self._axis, self._thickness, self._step


class _AlongOthers(Derived):
    """Squared distances that also run along the axes in `steps`, which `blocks` hold; or their `root`."""

    def __init__(
        self, squares: Source, layout: Layout, blocks: Shape, steps: dict[int, float], root: bool
    ) -> None:
        super().__init__([squares], layout)
        self._blocks, self._steps, self._root = blocks, steps, root
        self._lines = _holding((1,) * len(blocks), layout.shape, steps)
        self.cell_bytes = 2 * self.layout.dtype.itemsize

    def blocks(self, chunks: Shape) -> Shape:
        return self._blocks

    def needs(self, region: Region) -> list[Need]:
        return [(0, enclosing(region, self._lines, self.layout.shape))]

    def effort(self, region: Region) -> int:
        return cells(self.needs(region)[0][1])

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        needed = self.needs(region)[0][1]
        block = np.empty(extent(needed), self.layout.dtype)
        inputs[0].read_into(needed, block)
        # Slabs that stay in cache go through all the axes.
        thickness = len(block) if 0 in self._steps else max(1, MIB // 2 // block[0].nbytes)
        for start in range(0, len(block), thickness):
            slab = block[start : start + thickness]
            for axis, step in self._steps.items():
                _parabolas.add_axis(_lines(slab, axis), step)
            if self._root:
                np.sqrt(slab, out=slab)
        return placed(block[relative(region, needed)], out)

    def settings(self) -> object:
        return self._steps, self._root
