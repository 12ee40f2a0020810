"""The connected components within one tile, which are called its pieces. Importing it loads Numba."""

import math
from collections.abc import Sequence

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.resolving import computed_once
from dosna_like._graph.derived import Parts, Together
from dosna_like._kernels import bits
from dosna_like._plan.costs import block_memory
from dosna_like._plan.stages import scratch_layout, stages_to_store
from dosna_like.base.grid import Array, Region, Shape, Tiling, extent, tiles_along, whole
from dosna_like.base.spans import c_strides
from dosna_like.storage import Layout, Source

CELL_BYTES = 20
"""For finding the pieces of a tile in which every other cell is one."""


def packed_mask(job: Job, source: Source, zeros: bool) -> Source:
    """Collective. A bit for each cell that is not zero, or for each zero, in bytes along the last axis."""
    packing, resources = _Packing(source, zeros), job.resources([source])
    as_copy = stages_to_store(source, source.layout.chunks, False, False, resources)
    (*rows, width), (*block_rows, step) = source.layout.shape, as_copy[-1].blocks
    aligned = min(math.lcm(step, 8), width)  # A block fills whole bytes. If memory is short, it cuts chunks.
    fits = aligned == step or 2 * block_memory(packing, (*block_rows, aligned)) <= resources.for_blocks
    step = aligned if fits else min(max(8, step - step % 8), width)
    layout = Layout((*rows, -(-width // 8)), np.dtype(np.uint8), (), np.uint8(0))
    layout = scratch_layout(layout, (*block_rows, -(-step // 8)))
    return computed_once(job, packing, (*block_rows, step), layout)


def in_bytes(region: Region) -> Region:
    """The part of a packed mask that holds these cells."""
    return (*region[:-1], tiles_along(region[-1], 8))


class _Packing(Together):
    """It is planned as its input would be, but gives the blocks of the packed mask."""

    cell_bytes = 2

    def __init__(self, source: Source, zeros: bool) -> None:
        super().__init__([source])
        self._zeros = zeros

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        values = inputs[0].peek(region)
        if values.dtype != bool:
            values = values != 0
        return [(in_bytes(region), np.packbits(~values if self._zeros else values, -1, "little"))]


class Connectivity:
    """How the cells of a tile connect. `offsets` has a row for each neighbour of a cell.

    A tile is one string of bits. A spare cell at the end of each axis keeps its lines apart, and each
    line fills whole bytes.
    """

    def __init__(self, tiles: Tiling, offsets: Array) -> None:
        self.tiles, self.offsets, tile = tiles, offsets, tiles.tile
        inner = offsets[(abs(offsets) < tile).all(1)]
        lengths: list[int] = [tile[0], *np.add(tile, inner.any(0))[1:].tolist()]
        *rows, width = lengths
        self.padded = (*rows, width + -width % 8)
        self.strides = c_strides(self.padded, 1)
        steps = inner @ self.strides
        self.joined, self.steps = bool((steps == 1).any()), steps[steps > 1]
        self.detours = _detours(inner, steps)

    def string(self, mask: Source, tile: Region) -> Array:
        words = np.zeros((count := math.prod(self.padded)) // 64 + 2, np.uint64)
        lines = words.view(np.uint8)[: count // 8].reshape(*self.padded[:-1], -1)
        (*rows, width), found = extent(tile), mask.peek(in_bytes(tile))
        own = lines[whole((*rows, -(-width // 8)))]
        own[...] = found[..., : own.shape[-1]]
        if shift := tile[-1].start % 8:
            own >>= shift
            own[..., : found.shape[-1] - 1] |= found[..., 1:] << 8 - shift
        own[..., -1] &= 0xFF >> -width % 8
        return words


def _detours(offsets: Array, steps: Array) -> Array:
    """Ways around a step, as `bits.connect` takes them. Each uses only simpler or earlier links."""
    lengths, rows = abs(offsets).sum(1), []
    for offset, step, length in zip(offsets[steps > 1], steps[steps > 1], lengths[steps > 1], strict=True):
        # Three sides of a square.
        rows += [(step, side, side + step) for side in steps[(lengths == 1) & (steps > 0) & (steps < step)]]
        # Two sides of a triangle.
        parts = steps[((offsets == 0) | (offsets == offset)).all(1) & (lengths < length)]
        rows += [(step, part, part) for part in parts[np.isin(step - parts, parts)]]
    return np.array(rows, np.int64).reshape(-1, 3)


class Runs:
    """Those of the set cells in one tile, in C order."""

    def __init__(self, connectivity: Connectivity, mask: Source, number: int) -> None:
        self._connectivity, self._words = connectivity, connectivity.string(mask, connectivity.tiles[number])
        self._starts, self._before = np.empty_like(self._words), np.empty(len(self._words), np.int64)
        self._count = bits.find_runs(self._words, connectivity.joined, self._starts, self._before)

    def pieces(self) -> tuple[Array, Array]:
        """The piece of each run, and the first run of each piece. Pieces count in the order of those."""
        forest, connectivity = np.arange(self._count), self._connectivity
        bits.connect(
            self._words, self._starts, self._before, connectivity.steps, connectivity.detours, forest
        )
        return forest, bits.number_trees(forest)

    def places(self, runs: Array) -> Array:
        """Where in the string these runs begin. They ascend."""
        bits.mark_runs(self._starts, self._before, runs, marks := np.zeros_like(self._words))
        return bits.places(marks)

    def paint(self, region: Region, colours: Array, out: Array) -> None:
        """Give each run its colour in `out`, which is a region of the tile, and leave the other cells."""
        rows, raw = np.array([region[-1].start]), f"u{colours.itemsize}"
        for part, stride in zip(region[:-1], self._connectivity.strides, strict=False):
            rows = np.add.outer(rows, np.arange(part.start, part.stop) * stride).ravel()
        canvas, string = np.ascontiguousarray(out), (self._words, self._connectivity.joined)
        lines = canvas.view(raw).reshape(len(rows), -1)
        bits.paint(*string, self._starts, self._before, colours.view(raw), rows, lines)
        if canvas is not out:
            out[...] = canvas
