"""Connected components, found a tile at a time. Importing it loads Numba.

The input is read once, into a mask of bits. The rest works from that:

1. Each rank finds the pieces of its tiles, and which of them touch.
2. The ranks unite them.
3. `Painted` finds each tile's pieces again, and gives each its value.

A rank holds a few numbers for each group of its own pieces, and for each contact on its subtree's border.
"""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.lookup import Lookup
from dosna_like._graph.blocks import LARGEST
from dosna_like._graph.derived import Need, Parts, derived_layout
from dosna_like._graph.piecewise import TileByTile
from dosna_like._plan.blocks import label_blocks, multiple_of
from dosna_like._plan.resources import Resources
from dosna_like.base.grid import (
    Array,
    Region,
    Shape,
    Tiling,
    at,
    cut,
    divides,
    enclosing,
    extent,
    portion,
    with_axis,
)
from dosna_like.ndimage._contacts import OUTSIDE, find_groups
from dosna_like.ndimage._pieces import CELL_BYTES, Connectivity, Runs, in_bytes, packed_mask
from dosna_like.ndimage._uniting import United
from dosna_like.storage import Layout, Source

_THICK = 32  # Cells. Tiles of this depth cut few components.
_PAINT_BYTES = 3  # For each cell of a tile that is ready to be painted, if every other cell is a run.


class _Cuts(NamedTuple):
    tile: Shape
    blocks: Shape
    """In which the result is painted. They are whole chunks, and the same with any resources."""
    kept: int = 0
    """How many tiles serve several blocks in a row."""


def _cuts(layout: Layout, resources: Resources) -> _Cuts:
    """Chunks that are too thin for tiles, as large frames are, get painted from a layer of thicker tiles."""
    shape, most = layout.shape, min(LARGEST // 4, resources.memory // (2 * CELL_BYTES + 8))

    def thin_axes(blocks: Shape) -> list[int]:
        return [axis for axis, length in enumerate(shape) if blocks[axis] < min(length, _THICK)]

    layer = blocks = label_blocks(shape, layout.chunks)
    if thin_axes(blocks) or not divides(layout.chunks, blocks, shape) or math.prod(blocks) > LARGEST // 4:
        layer = blocks = multiple_of(layout.chunks, layout)
        for axis in thin_axes(blocks)[:1]:
            thinnest = (*blocks[: axis + 1], *shape[axis + 1 :])  # Blocks come in C order.
            depth = min(_THICK, max(4, shape[axis] // resources.ranks))
            fitting = resources.memory // (2 * _PAINT_BYTES * math.prod(thinnest))
            if (count := min(-(-depth // blocks[axis]), fitting)) > 1:
                layer = with_axis(thinnest, axis, min(count * blocks[axis], shape[axis]))
                most = min(most, max(LARGEST // 64, math.prod(layer) // resources.threads))
    tile = layer
    while math.prod(tile) > most:  # Whole rows are painted with no copy.
        axis = next((a for a, length in enumerate(tile[:-1]) if length > 2 * _THICK), tile.index(max(tile)))
        tile = with_axis(tile, axis, -(-tile[axis] // 2))
    counts = (-(-a // b) + (a < n and a % b > 0) for a, b, n in zip(layer, tile, shape, strict=True))
    return _Cuts(tile, blocks, math.prod(counts) if layer != blocks else 0)


class Components:
    """Those of the nonzero cells; or with `holes`, those of the zeros. Its methods are collective."""

    def __init__(self, job: Job, source: Source, layout: Layout, offsets: Array, holes: bool) -> None:
        """`layout` is that of the result."""
        self._job, self.holes, self.cuts = job, holes, _cuts(layout, job.resources())
        self.connectivity = Connectivity(Tiling(layout.shape, self.cuts.tile), offsets)
        self.threads = job.threads_for(self.cuts.tile, CELL_BYTES * math.prod(self.cuts.tile))
        self.mask = packed_mask(job, source, holes)
        found = find_groups(job, self.connectivity, self.mask, holes, self.threads)
        self._united = United(job, found)

    def labels(self) -> tuple[Lookup, int]:
        """SciPy's numbers, and their count."""
        united, tiles, ranks = self._united, self.connectivity.tiles, self._job.group.size
        ranges = [_cells_before(tiles, portion(len(tiles), rank, ranks).start) for rank in range(ranks)]
        numbers, count = united.labels(ranges)
        return self._by_tile(numbers), count

    def enclosed(self) -> Lookup:
        """Whether each group belongs to a hole."""
        united = self._united
        return self._by_tile(united.lowest(united.firsts) != OUTSIDE)

    def _by_tile(self, values: Array) -> Lookup:
        tables = self._united.of_each_tile(np.stack([self._united.sizes, values], 1))
        return Lookup(self._job, len(self.connectivity.tiles), tables, 2, self._job.resources().pooled)


def _cells_before(tiles: Tiling, number: int) -> int:
    """In the tiles before this one. If those are whole slabs, they hold just the cells before that place."""
    if number == len(tiles):
        return math.prod(tiles.shape)
    tile, lengths = tiles[number], extent(tiles[number])
    return sum(math.prod((*lengths[:a], part.start, *tiles.shape[a + 1 :])) for a, part in enumerate(tile))


class _Coloured:
    """The runs of a tile with their colours, once some thread has found them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.found: tuple[Runs, Array] | None = None


class Painted(TileByTile):
    """`values` has the size and the value of each group. Labels count up within a group."""

    def __init__(self, found: Components, layout: Layout, values: Lookup, dtype: np.dtype[Any]) -> None:
        layout = derived_layout(layout, layout.shape, dtype, layout.chunks)
        settings = found.connectivity.offsets.tolist(), found.holes
        super().__init__([found.mask], layout, found.cuts.blocks, settings)
        self._connectivity, self._values, self._holes = found.connectivity, values, found.holes
        self._recent, self._kept = OrderedDict[int, _Coloured](), found.cuts.kept
        self._lock, self._turns = threading.Lock(), threading.Semaphore(found.threads)
        self.cell_bytes = _PAINT_BYTES

    def reads(self, tiles: Region) -> list[Need]:
        return [(0, in_bytes(enclosing(tiles, self._connectivity.tiles.tile, self.layout.shape)))]

    def _coloured(self, numbers: Sequence[int], mask: Source) -> dict[int, tuple[Runs, Array]]:
        """Threads that need the same tiles share the work."""
        with self._lock:
            wanted = {number: self._recent.pop(number, _Coloured()) for number in numbers}
            self._recent.update(wanted)
            while len(self._recent) > self._kept:
                self._recent.popitem(last=False)
        for waits, (number, tile) in itertools.product((False, True), wanted.items()):
            if tile.lock.acquire(waits):
                try:
                    tile.found = tile.found or self._colour(number, mask)
                finally:
                    tile.lock.release()
        return {number: tile.found for number, tile in wanted.items() if tile.found}

    def _colour(self, number: int, mask: Source) -> tuple[Runs, Array]:
        with self._turns:
            runs, (sizes, values) = Runs(self._connectivity, mask, number), self._values.table(number).T
            if self._holes:
                colours = values.repeat(sizes)
            else:
                colours = (values + sizes - sizes.cumsum()).repeat(sizes) + np.arange(sizes.sum())
            return runs, colours.astype(self.layout.dtype).take(runs.pieces()[0])

    def _painted(self, block: Region, regions: Sequence[Region], mask: Source) -> Parts:
        tiles = self._connectivity.tiles
        coloured, parts = self._coloured(tiles.numbers(block).tolist(), mask), []
        for region in regions:
            parts.append((region, out := np.full(extent(region), self._holes, self.layout.dtype)))
            for number, inner, outer in tiles.pieces(region):
                runs, colours = coloured[number]
                runs.paint(inner, colours, at(out, outer))
        return parts

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        out[...] = self._painted(tile, [tile], inputs[0])[0][1]

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        """Painting large chunks one by one saves the sink a copy."""
        regions = list(cut(region, chunks)) if chunks and math.prod(chunks) >= 1 << 16 else [region]
        return self._painted(region, regions, inputs[0])
