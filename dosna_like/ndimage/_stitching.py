"""Labels of overlapping tiles, made into those of the whole array. Importing it loads Numba.

A tile numbers the pieces in its box from 1. The numbers of its core go to scratch, and those of an overlap
wait in memory for the neighbour's. Pieces that match there are united, and the result looks each one up.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import imagecodecs
import numpy as np

from dosna_like._comm.routing import all_to_all
from dosna_like._execute.job import Job
from dosna_like._execute.lookup import Lookup
from dosna_like._execute.stealing import owner_of
from dosna_like._graph.halo import core
from dosna_like._kernels import bits
from dosna_like._kernels import pieces as kernels
from dosna_like.base.grid import Array, Region, Shape, extent, padded, portion, relative, whole
from dosna_like.base.spans import c_strides
from dosna_like.ndimage._boxes import Grid, Tiles
from dosna_like.ndimage._uniting import JOINING, NONE, Groups, Room, United
from dosna_like.storage import Layout, Source

Compare: TypeAlias = Callable[..., Array]
"""It gets a `Seam`, the pieces of both tiles in their overlap, and whatever else was added there."""
Painter: TypeAlias = Callable[[Layout], Source]
"""It gives the values of the whole array, in that layout."""
Seam: TypeAlias = tuple[int, int, int, Region]
"""The lower and the higher of two tiles, the axis along which they follow each other, and their overlap."""


class Flat:
    """A box as one line of cells, with a border. A cell's neighbours then lie at fixed `steps` from it."""

    def __init__(self, shape: Shape, offsets: Array) -> None:
        offsets = offsets[(abs(offsets) < shape).all(1)]
        halo = tuple((depth, depth) for depth in abs(offsets).max(0, initial=0).tolist())
        self.shape, self.inner = padded(shape, halo), core(whole(shape), halo)
        self.steps = np.unique(np.append(offsets @ c_strides(self.shape, 1), 0))
        """They ascend, and include 0."""

    def line(self, values: Any, border: Any, dtype: Any) -> Array:
        self.box(line := np.full(math.prod(self.shape), border, dtype))[...] = values
        return line

    def box(self, line: Array) -> Array:
        return line.reshape(self.shape)[self.inner]


def run_starts(line: Array) -> Array:
    """Of the runs of equal values."""
    return np.flatnonzero(np.append(len(line) > 0, line[1:] != line[:-1]))


def numbered(labels: Array) -> tuple[Array, Array]:
    """The distinct labels, with 0 in front; and for each cell, the place of its own among them."""
    starts = run_starts(line := labels.ravel())
    heads = line[starts]
    distinct = np.unique(heads[heads != 0])
    places = np.where(heads != 0, distinct.searchsorted(heads) + 1, 0).astype(np.int32)
    return np.insert(distinct, 0, 0), places.repeat(np.diff(starts, append=len(line))).reshape(labels.shape)


def connected(values: Array, offsets: Array) -> tuple[Array, int]:
    """The pieces of equal values other than zero, and their count."""
    flat = Flat(values.shape, offsets)
    if values.dtype.kind == "f":  # Zeros are equal whatever their sign, and all NaN count as one value.
        values = np.where(np.isnan(values), np.nan, values + 0)
        values = values.view(f"u{values.itemsize}")
    pieces = np.zeros(math.prod(flat.shape), np.int32)
    count = kernels.connect_equal(flat.line(values, 0, np.int64), flat.steps[flat.steps > 0], pieces)
    return flat.box(pieces), count


def common(ones: Array, others: Array) -> tuple[Array, Array]:
    """A row for each two pieces that share cells, and the number of those."""
    keys = (ones.astype(np.int64) << 32 | others)[(ones > 0) & (others > 0)]
    starts = run_starts(keys)
    pairs, places = np.unique(keys[starts], return_inverse=True)
    counts = np.bincount(places, np.diff(starts, append=len(keys)), len(pairs))
    return np.stack([pairs >> 32, pairs & 0xFFFFFFFF], 1), counts


def sharing_a_cell(seam: Seam, ones: Array, others: Array) -> Array:
    return common(ones, others)[0]


def _with_leaders(pairs: Array) -> Array:
    """The pairs as two rows, and a third with the place of the first pair that each is connected to."""
    ones, others = pairs.T.copy()
    others += (last := ones.max(initial=0))
    bits.unite(forest := np.arange(others.max(initial=0) + 1), ones, others)
    bits.number_trees(forest)
    _, firsts, places = np.unique(forest[ones], return_index=True, return_inverse=True)
    return np.array([ones, others - last, firsts[places]], np.int32)


def to_owners(job: Job, count: int, items: Iterable[tuple[int, Any]]) -> defaultdict[int, list[Any]]:
    """Collective. Each item goes to the rank whose `portion` has its tile. Returns this rank's, by tile."""
    outgoing, arrived = defaultdict(list), defaultdict(list)
    for number, item in items:
        outgoing[owner_of(number, count, job.group.size)].append((number, item))
    for number, item in (each for sent in all_to_all(job.group, outgoing).values() for each in sent):
        arrived[number].append(item)
    return arrived


class Overlaps:
    """Compares what neighbouring tiles have found in their overlap, whichever ranks had them."""

    def __init__(self, job: Job, tiles: Tiles, compare: Compare) -> None:
        self._tiles, self._compare, self._lock, self.room = tiles, compare, threading.Lock(), Room(job)
        self._waiting: dict[tuple[int, int], tuple[Seam, int, bytes, list[Array]]] = {}
        self._found: dict[tuple[int, int], Array] = {}

    def add(self, number: int, pieces: Array, *more: Array) -> None:
        """The arrays cover the tile's box. `more` must be the same in every tile that has a cell."""
        for other, axis, shared in self._tiles.neighbours(number):
            part = relative(shared, self._tiles.boxes[number])
            packed = bytes(imagecodecs.zstd_encode(np.ascontiguousarray(pieces[part], np.int32), 1))
            seam = min(number, other), max(number, other), axis, shared
            self._meet(seam, number, packed, [each[part].copy() for each in more])

    def _meet(self, seam: Seam, number: int, packed: bytes, more: list[Array]) -> None:
        waiting = sum(each.nbytes for each in more)
        with self._lock:
            if (earlier := self._waiting.pop(seam[:2], None)) is None:
                self._waiting[seam[:2]] = seam, number, packed, more
                return self.room.take(waiting + len(packed))
        halves = (packed, earlier[2]) if number == seam[0] else (earlier[2], packed)
        both = (np.frombuffer(imagecodecs.zstd_decode(x), np.int32).reshape(extent(seam[3])) for x in halves)
        found = self._found[seam[:2]] = self._compare(seam, *both, *more)
        self.room.take(JOINING * found.nbytes - waiting - len(earlier[2]))

    def finish(self, job: Job) -> defaultdict[int, list[tuple[int, Array]]]:
        """Collective. For each tile of this rank's `portion`: its neighbours, with the result for each."""
        count, waiting, self._waiting = len(self._tiles.boxes), self._waiting, {}
        for halves in to_owners(job, count, ((low, half) for (low, _), half in waiting.items())).values():
            for half in halves:
                self._meet(*half)
        found, self._found = self._found, {}
        return to_owners(job, count, ((a, (b, x)) for key, x in found.items() for a, b in (key, key[::-1])))


class Pieces:
    """Collects those of each tile. `match` gives a row for each two that belong together."""

    def __init__(self, job: Job, tiles: Tiles, match: Compare = sharing_a_cell) -> None:
        """Collective."""
        self._job, self._tiles = job, tiles
        self._overlaps = Overlaps(job, tiles, lambda *given: _with_leaders(match(*given)))
        self._values: dict[int, Array] = {}
        self._groups: list[Array] = []
        """For each tile of this rank's portion, the group of each piece."""
        layout = Layout(tiles.cores.side_by_side, np.dtype(np.int32), tiles.cores.largest, np.int32(0))
        in_memory = 2 * layout.nbytes <= job.resources().pooled and job.scratch.has_memory(job.group)
        self._draft = job.scratch.draft(job.group, layout, in_memory)

    def _add(self, number: int, pieces: Array, values: Array) -> None:
        """`values` has one for each number in `pieces`. That of 0, which is no piece, is `NONE`."""
        cores = self._tiles.cores
        own, kept = self._core(number, pieces), np.zeros(cores.largest, np.int32)
        kept[whole(own.shape)] = own
        self._draft.write(cores.room(number), kept)
        self._overlaps.add(number, pieces)
        self._values[number] = values
        self._overlaps.room.take(JOINING * values.nbytes)

    def add_objects(self, number: int, pieces: Array, count: int) -> None:
        """For `labels`. The value of a piece is its first cell in the core."""
        line, region = self._core(number, pieces).ravel(), self._tiles.cores[number]
        starts, firsts = run_starts(line), np.full(count + 1, NONE)
        np.minimum.at(firsts, line[starts], starts)
        firsts[0] = NONE
        cells = np.unravel_index(firsts[found := firsts != NONE], extent(region))
        moved = tuple(index + part.start for index, part in zip(cells, region, strict=True))
        firsts[found] = np.ravel_multi_index(moved, self._tiles.shape)
        self._add(number, pieces, firsts)

    def add_labelled(self, number: int, pieces: Array, labels: Array) -> None:
        """For `spread`. `labels` has one for each number in `pieces`, or 0."""
        self._add(number, pieces, labels.astype(np.int64) + NONE)  # It wraps, so only 0 gives `NONE`.

    def _core(self, number: int, pieces: Array) -> Array:
        return pieces[relative(self._tiles.cores[number], self._tiles.boxes[number])]

    def _united(self) -> United:
        job, count = self._job, len(self._tiles.boxes)
        self._kept, matches = job.scratch.finished(self._draft), self._overlaps.finish(job)
        values, self._values, found = to_owners(job, count, self._values.items()), {}, []
        for number in portion(count, job.group.rank, job.group.size):
            groups, of_piece = _grouped(number, values.pop(number)[0], matches.pop(number, []))
            found.append(groups)
            self._groups.append(of_piece)
        return United(job, found)

    def spread(self) -> Painter:
        """Collective. United pieces get the label that any of them has."""
        united = self._united()
        return self._painter(united, united.lowest(united.firsts) - NONE)

    def labels(self) -> tuple[Painter, int]:
        """Collective. The united pieces count from 1, in the order of their first cells; and their count."""
        united, size, ranks = self._united(), math.prod(self._tiles.shape), self._job.group.size
        numbers, count = united.labels([portion(size, rank, ranks).start for rank in range(ranks)])
        return self._painter(united, np.where(numbers == NONE, 0, numbers)), count

    def _painter(self, united: United, values: Array) -> Painter:
        job, own = self._job, united.of_each_tile(values)
        own = [by_group.take(groups) for by_group, groups in zip(own, self._groups, strict=True)]
        tables = Lookup(job, len(self._tiles.boxes), [x[:, None] for x in own], 1, job.resources().pooled)
        return lambda layout: Stitched(layout, self._tiles.cores, self._kept, tables)


def _grouped(number: int, values: Array, matches: list[tuple[int, Array]]) -> tuple[Groups, Array]:
    """A tile's pieces, united as far as its overlaps show, which leaves few contacts; and their groups."""
    forest, contacts = np.arange(len(values)), [np.empty((0, 3), np.int64)]
    for other, rows in matches:
        ours, theirs, leaders = rows.astype(np.int64)[[0, 1, 2] if number < other else [1, 0, 2]]
        bits.unite(forest, ours, ours[leaders])
        ours, theirs = (each[leaders == np.arange(len(leaders))] for each in (ours, theirs))
        contacts.append(np.stack([ours, number << 32 | ours, other << 32 | theirs], 1))
    lowest, touching = values[bits.number_trees(forest)], np.concatenate(contacts)
    np.minimum.at(lowest, forest, values)
    touching[:, 0] = forest[touching[:, 0]]
    return Groups(np.ones_like(lowest), lowest, touching), forest.astype(np.int32)


class Stitched(Source):
    """The value of each cell's piece. It hides its tiles, so a resumed call compares only those values."""

    def __init__(self, layout: Layout, cores: Grid, pieces: Source, tables: Lookup) -> None:
        self.layout, self._cores, self._pieces, self._tables = layout, cores, pieces, tables

    def read_into(self, region: Region, out: Array) -> None:
        for number, part, kept in self._cores.pieces(region):
            values = self._tables.table(number)[:, 0].astype(out.dtype)
            out[relative(part, region)] = values.take(self._pieces.peek(kept))

    def read_ahead(self, region: Region) -> None:
        for _, _, kept in self._cores.pieces(region):
            self._pieces.read_ahead(kept)
