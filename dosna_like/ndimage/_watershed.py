"""The watershed, found a tile at a time. Importing it loads Numba.

Cells are ordered by their height, then by their distance from the nearest marker, and then by their place.
So none tie, and the result is that of one priority flood: each cell has the label of the neighbour that
floods first. It takes two passes over tiles with a halo of one cell, and needs no queue:

1. Each cell runs down to its lowest neighbour, which cuts the tile into basins. The passes between those on
   its faces make a small graph, from which the ranks find the level at which each of them floods.
2. That gives the level of every cell of the tile. Each now leads to its neighbour of the lowest level, or
   from a lake to its outlet. The cells whose ways end alike are a piece, and the pieces are stitched.

The levels come from the spanning forest of that graph, which is merged up the tree of ranks. A queue in each
block would be slower, and would split a flat differently for each size of block.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._execute.job import Job
from dosna_like._execute.lookup import Lookup
from dosna_like._execute.resolving import computed_once
from dosna_like._graph.derived import Derived
from dosna_like._graph.elementwise import applied
from dosna_like._kernels import flooding
from dosna_like._plan.blocks import own_blocks
from dosna_like.base.grid import Array, Region, Shape, default_chunks, portion, region_text, relative
from dosna_like.base.spans import c_strides
from dosna_like.ndimage import _spilling as spilling
from dosna_like.ndimage._boxes import BoxReader, Tiles, tiles_with_halo
from dosna_like.ndimage._distance import distances
from dosna_like.ndimage._spilling import EDGE, SEA
from dosna_like.ndimage._stitching import Flat, Overlaps, Pieces, Seam, numbered, to_owners
from dosna_like.ndimage._uniting import JOINING, NONE
from dosna_like.storage import Layout, Source

_CELL_BYTES = 96  # For noise, in which every few cells are a basin.
_COLUMNS = EDGE.itemsize // 8  # Of an edge in a `Lookup`.


def flooded(job: Job, sources: Sequence[Source], offsets: Array, layout: Layout) -> Source:
    """Collective. `sources` are the heights, the markers and perhaps a mask. Each is read several times."""
    shape, (heights, *marked) = layout.shape, sources
    tiles = tiles_with_halo(job, shape, offsets, _CELL_BYTES)
    pieces, count = Pieces(job, tiles), len(tiles.boxes)
    overlaps, inner = Overlaps(job, tiles, lambda *given: _across(shape, *given)), dict[int, Array]()

    def survey(number: int, *arrays: Array) -> None:
        terrain = _Terrain(tiles, number, offsets, *arrays)
        _check_labels(terrain.labels(), layout.dtype)
        overlaps.add(number, *map(terrain.flat.box, (terrain.basins, terrain.heights, terrain.distances)))
        inner[number] = spilling.reduced(terrain.edges, terrain.shared_basins())
        overlaps.room.take(JOINING * inner[number].nbytes)

    def flood(number: int, *arrays: Array) -> None:
        known = np.ascontiguousarray(levels.table(number)).view(EDGE)[:, 0]
        pieces.add_labelled(number, *_Terrain(tiles, number, offsets, *arrays).pieces(known))

    with job.with_scratch(job.scratch.nested()) as meanwhile:
        sources = [heights, _distances_from(meanwhile, marked), *marked]
        reader = BoxReader(sources, tiles.boxes)
        reader.run(meanwhile, survey, tiles.boxes.largest, _CELL_BYTES)
        levels = _levels(meanwhile, count, inner, overlaps)
        reader.run(meanwhile, flood, tiles.boxes.largest, _CELL_BYTES)
    return pieces.spread()(layout)


def _check_labels(labels: Array, dtype: np.dtype[Any]) -> None:
    for label in (int(labels.min(initial=0)), int(labels.max(initial=0))):
        if not np.iinfo(dtype).min <= label <= np.iinfo(dtype).max:
            raise ValueError(
                f"a marker has the label {label}, which does not fit {dtype}; pass a wider dtype="
            )


def _distances_from(job: Job, marked: Sequence[Source]) -> Source:
    """Collective. They only order the cells of equal height."""
    unmarked = applied(_is_unmarked, *marked)
    shape = unmarked.layout.shape
    layout = Layout(shape, np.dtype(np.float32), default_chunks(shape, 4), np.float32(0))
    found = distances(job, unmarked, layout, [1] * len(shape), job.resources().memory // 16)
    return computed_once(job, found, own_blocks(found))


def _is_unmarked(markers: Array, mask: Array | None = None) -> Array:
    return np.asarray(markers == 0 if mask is None else (markers == 0) | (mask == 0))


def _levels(job: Job, count: int, inner: dict[int, Array], overlaps: Overlaps) -> Lookup:
    """Collective. For each tile, those of the basins that it shares with others."""
    mine = portion(count, job.group.rank, job.group.size)
    edges = [x for own in to_owners(job, count, inner.items()).values() for x in own]
    inner.clear()
    for number, found in overlaps.finish(job).items():
        edges += [x for other, x in found if number < other or other not in mine]
    graph, edges = spilling.Graph(mine, spilling.joined(edges)), []
    levels = spilling.levels_over_ranks(job, graph)
    bounds = levels["one"].searchsorted(np.arange(mine.start, mine.stop + 1) << 32)
    tables = np.split(levels.view(np.int64).reshape(-1, _COLUMNS), bounds)[1:-1]
    return Lookup(job, count, tables, _COLUMNS, job.resources().pooled)


def _names(number: int | Array, basins: Array) -> Array:
    return np.where(basins == flooding.SEA, SEA, number << 32 | basins.astype(np.int64))


def _spanning(basins: Array, heights: Array, distances: Array, steps: Array) -> tuple[Array, Array]:
    """The edges of the basins' minimum spanning forest, with numbers for names; and the cell of each."""
    count, marks = int(basins.max()) + 1, np.zeros(len(basins), bool)
    table = np.zeros((1 << min(16, count.bit_length() + 4), 2), np.int64)
    for step in steps[steps > 0].tolist():
        flooding.mark_passes(basins, heights, distances, step, table, marks)
    marks[table[table[:, 0] != 0, 1]] = True
    passes, rows = np.flatnonzero(marks), np.empty((count, 3), np.int64)
    passes = passes[spilling.in_order(heights[passes], distances[passes], passes)]
    found = flooding.span(basins, heights, distances, steps, passes, np.arange(count, dtype=np.int32), rows)
    ones, others, cells = rows[:found].T
    edges = np.empty(len(cells), EDGE)
    edges["one"], edges["other"] = ones, others
    edges["height"], edges["distance"] = heights[cells], distances[cells]
    return edges, cells


def _across(shape: Shape, seam: Seam, ones: Array, others: Array, heights: Array, distances: Array) -> Array:
    """The edges between the basins of two tiles. A cell that they share is its own neighbour, in each."""
    low, high, _, shared = seam
    last, size = int(ones.max(initial=flooding.SEA)), ones.size
    basins = np.append(ones, np.where(others > flooding.SEA, others + last, others))
    heights, distances = (np.tile(each.ravel(), 2) for each in (heights, distances))
    edges, cells = _spanning(basins, heights, distances, np.array([-size, 0, size]))
    for end in (edges["one"], edges["other"]):
        end[...] = _names(np.where(end > last, high, low), np.where(end > last, end - last, end))
    places = zip(np.unravel_index(cells % size, ones.shape), shared, strict=True)
    edges["cell"] = np.ravel_multi_index(tuple(index + part.start for index, part in places), shape)
    return edges


class _Terrain:
    """The box of one tile, cut into basins."""

    def __init__(
        self,
        tiles: Tiles,
        number: int,
        offsets: Array,
        heights: Array,
        distances: Array,
        markers: Array,
        mask: Array | None = None,
    ) -> None:
        self._tiles, self._number, self._box, self._markers = tiles, number, tiles.boxes[number], markers
        self.flat = flat = Flat(heights.shape, offsets)
        self._has_diagonals = abs(offsets).sum() > len(offsets)
        self.heights = flat.line(heights, np.nan, np.result_type(heights.dtype, np.float32))
        self._inside = flat.line(True if mask is None else mask, False, bool)
        if (np.isnan(self.heights) & self._inside).any():
            raise ValueError(
                f"watershed found NaN in {region_text(self._box)}; replace it, or leave it out with mask="
            )
        if mask is not None:
            np.putmask(self.heights, ~self._inside, np.nan)
        self.distances = flat.line(distances, 0, np.float32)
        self._down = np.empty(len(self._inside), np.int32)
        flooding.descend(self.heights, self.distances, flat.steps, self._down)
        self._marked = flat.line(markers, False, bool) & self._inside
        self.basins = self._marked.astype(np.int32)
        self._count = flooding.follow(self._down, self._inside, self.basins, flooding.SEA)
        self._rows = self._row_places()
        self.edges, cells = _spanning(self.basins, self.heights, self.distances, flat.steps)
        for end in (self.edges["one"], self.edges["other"]):
            end[...] = _names(number, end)
        self.edges["cell"] = self._rows[cells // flat.shape[-1]] + cells % flat.shape[-1]

    def _row_places(self) -> Array:
        """Where each row of the flat box starts in the whole array, as if that had a border too."""
        corner = [part.start - inner.start for part, inner in zip(self._box, self.flat.inner, strict=True)]
        rows, strides = np.array(corner[-1:]), c_strides(self._tiles.shape, 1)
        for start, length, stride in zip(corner[:-1], self.flat.shape, strides, strict=False):
            rows = np.add.outer(rows, np.arange(start, start + length) * stride).ravel()
        return rows

    def _overlaps(self) -> list[Region]:
        return [relative(shared, self._box) for _, _, shared in self._tiles.neighbours(self._number)]

    def labels(self) -> Array:
        """Of the marked cells, in C order."""
        return self._markers[self.flat.box(self._marked)]

    def shared_basins(self) -> Array:
        """The names of those that other tiles see too."""
        shared = np.zeros(self._count + 1, bool)
        for part in self._overlaps():
            shared[self.flat.box(self.basins)[part]] = True
        return _names(self._number, np.flatnonzero(shared[1:]) + 1)

    def pieces(self, known: Array) -> tuple[Array, Array]:
        """As `Pieces.add_labelled` takes them. `known` has the levels of the shared basins."""
        flat, spills = self.flat, np.empty(self._count + 1, EDGE)
        spills[...] = 0, SEA, np.inf, np.inf, NONE  # What no marker reaches is one lake without an outlet.
        found = spilling.levels(spilling.joined([self.edges, known]))
        spills[found["one"] & 0xFFFFFFFF] = found
        numbers, marked = np.zeros_like(self.basins), np.flatnonzero(self._marked)
        labels, numbers[marked] = numbered(self.labels())
        outlets, count = self._outlets(spills["cell"], len(labels) - 1)
        wanted, wet = self._cut_off_halo(), np.zeros_like(self._inside)
        terrain = self.basins, self.heights, self.distances, flat.steps, self._rows
        flooding.drain(*terrain, spills, outlets, self._down, wet, numbers)
        count = flooding.follow(self._down, wanted | wet, numbers, count)
        return flat.box(numbers), np.pad(labels, (0, count + 1 - len(labels)))

    def _outlets(self, cells: Array, count: int) -> tuple[Array, int]:
        """As `drain` takes them, with numbers that follow `count`; and the last of those."""
        shape, flat = self._tiles.shape, self.flat
        within, outlets = cells < math.prod(shape), np.zeros_like(cells)
        indices = np.unravel_index(np.where(within, cells, 0), shape)
        for index, part, inner, length in zip(indices, self._box, flat.inner, flat.shape, strict=True):
            within &= (part.start <= index) & (index < part.stop)
            outlets = outlets * length + index - part.start + inner.start
        lakes, numbers = np.unique(cells[~within], return_inverse=True)
        outlets[~within] = -(count + 1 + numbers)
        return outlets, count + len(lakes)

    def _cut_off_halo(self) -> Array:
        """End the ways at the halo, whose cells do not see all their neighbours. Returns which need a piece.

        Those are the core, and with diagonal steps the edges of the box, as tiles meet only by faces.
        """
        flat, core = self.flat, relative(self._tiles.cores[self._number], self._box)
        wanted, halo = np.zeros_like(self._inside), flat.line(True, False, bool)
        for two in itertools.combinations(self._overlaps() if self._has_diagonals else (), 2):
            edge = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(*two, strict=True))
            flat.box(wanted)[edge] = True
        flat.box(wanted)[core], flat.box(halo)[core] = True, False
        places = np.flatnonzero(halo)
        self._down[places] = places
        return wanted & self._inside


class Points(Derived):
    """Zeros, with the numbers from 1 at some cells. Of several points at one cell, the last counts."""

    selects = True

    def __init__(self, layout: Layout, points: Array) -> None:
        super().__init__([], layout)
        self._order = points[:, 0].argsort(kind="stable")
        self._columns = points[self._order].T.copy()

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        near = slice(*self._columns[0].searchsorted([region[0].start, region[0].stop]))
        out, places = self._room(region, out), self._columns[:, near].T - [part.start for part in region]
        within = ((places >= 0) & (places < out.shape)).all(1)
        out[...] = 0
        np.maximum.at(out, tuple(places[within].T), self._order[near][within] + 1)
        return out

    def settings(self) -> object:
        return describe([self._order, self._columns])
