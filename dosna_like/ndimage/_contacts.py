"""Which pieces touch across the faces of tiles. Each rank finds that for its `portion` of the tiles.

Most pieces touch none, and need no entry of their own. So a tile's pieces are described in groups. A piece
that touches another is a group by itself. The others form groups whose first cells follow each other in the
order of the whole array, with no other piece's first cell between them.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import imagecodecs
import numpy as np

from dosna_like._comm.routing import all_to_all
from dosna_like._execute.job import Job
from dosna_like._execute.stealing import owner_of
from dosna_like._kernels import bits
from dosna_like.base.grid import Array, Region, Shape, cells, extent, portion, relative, whole, with_axis
from dosna_like.base.threads import for_each
from dosna_like.ndimage._pieces import Connectivity, Runs
from dosna_like.ndimage._uniting import Groups, Room, joining_bytes
from dosna_like.storage import Source

OUTSIDE = -1
"""In place of the first cell of a piece that touches the outside."""
_Side: TypeAlias = tuple[int, bool]
"""An axis, and whether it is the high end of that."""


def find_groups(
    job: Job, connectivity: Connectivity, mask: Source, holes: bool, threads: int
) -> list[Groups]:
    """Collective. Those of this rank's tiles. With `holes`, pieces also touch the outside."""
    group, count = job.group, len(connectivity.tiles)
    mine = portion(count, group.rank, group.size)
    contacts = _Contacts(connectivity, mask, holes, mine, Room(job))
    job.deal(contacts.survey, range(count), threads, least=count)  # So none is stolen.
    outgoing: dict[int, dict[int, dict[_Side, bytes]]] = defaultdict(lambda: defaultdict(dict))
    for number, faces in contacts.faces.items():
        for other, way in contacts.neighbours(number):
            for side in () if other in mine else ((a, step > 0) for a, step in enumerate(way) if step):
                outgoing[owner_of(other, count, group.size)][number][side] = faces[side]
    for faces_by_tile in all_to_all(group, outgoing).values():
        contacts.faces |= faces_by_tile
    for_each(contacts.close, [number for number in mine if number not in contacts.groups], threads)
    return [contacts.groups[number] for number in mine]


class _Contacts:
    """A tile is closed once its neighbours have been surveyed, and its faces go once they are closed too."""

    def __init__(
        self, connectivity: Connectivity, mask: Source, holes: bool, mine: range, room: Room
    ) -> None:
        self._connectivity, self._mask, self._holes, self._mine = connectivity, mask, holes, mine
        self._room, self._tiles, offsets = room, connectivity.tiles, connectivity.offsets
        axes = [a for a, count in enumerate(self._tiles.grid) if (count > 1 or holes) and offsets[:, a].any()]
        self._sides = list(itertools.product(axes, (False, True)))
        moves = (itertools.product(*({0, step} for step in offset)) for offset in offsets.tolist())
        self._ways = sorted({(0,) * offsets.shape[1], *itertools.chain.from_iterable(moves)})
        self.faces: dict[int, dict[_Side, bytes]] = {}
        """The piece of each cell, or -1, compressed."""
        self.groups: dict[int, Groups] = {}
        self._places: dict[int, Array] = {}
        self._unsurveyed: dict[int, int] = {}
        self._unclosed: dict[int, int] = {}
        self._lock = threading.Lock()

    def neighbours(self, number: int) -> Iterator[tuple[int, Shape]]:
        """The tile itself and those that it may touch, each with the way to it."""
        position, grid = self._tiles.position(number), self._tiles.grid
        for way in self._ways:
            other = 0
            for place, step, count in zip(position, way, grid, strict=True):
                if not 0 <= place + step < count:
                    break
                other = other * count + place + step
            else:
                yield other, way

    def _counted_down(self, counts: dict[int, int], number: int) -> list[int]:
        """Those of this rank's tiles for which this was the last neighbour to be counted."""
        with self._lock:
            others = [other for other, _ in self.neighbours(number) if other in self._mine]
            for other in others:
                counts[other] = (counts.get(other) or len(list(self.neighbours(other)))) - 1
            return [other for other in others if not counts[other]]

    def survey(self, number: int) -> None:
        runs, own = Runs(self._connectivity, self._mask, number), whole(extent(self._tiles[number]))
        of_run, first_runs = runs.pieces()
        colours, faces = of_run.astype(np.int32), {}
        for side in self._sides:
            runs.paint(face := _face(own, *side), colours, found := np.full(extent(face), -1, np.int32))
            faces[side] = bytes(imagecodecs.zstd_encode(found, 1))
        self.faces[number], self._places[number] = faces, runs.places(first_runs)
        for ready in self._counted_down(self._unsurveyed, number):
            self.close(ready)

    def _pieces_on(self, number: int, side: _Side) -> Array:
        found = np.frombuffer(imagecodecs.zstd_decode(self.faces[number][side]), np.int32)
        return found.reshape(extent(_face(self._tiles[number], *side)))

    def close(self, number: int) -> None:
        tiles, places, offsets = self._tiles, self._places.pop(number), self._connectivity.offsets
        tile, outside, pairs = tiles[number], np.zeros(len(places), bool), defaultdict[int, list[Array]](list)
        for axis, high in self._sides:
            face = _face(tile, axis, high)
            if face[axis] == _face(whole(tiles.shape), axis, high)[axis]:
                if self._holes:
                    own = self._pieces_on(number, (axis, high))
                    outside[own[own >= 0]] = True
                continue
            own, beyond = self._pieces_on(number, (axis, high)), dict[int, Array]()
            for offset in offsets[offsets[:, axis] == (1 if high else -1)].tolist():
                moved = tuple(slice(a.start + n, a.stop + n) for a, n in zip(face, offset, strict=True))
                sides = zip(moved, tiles.shape, strict=True)
                reached = tuple(slice(max(part.start, 0), min(part.stop, length)) for part, length in sides)
                for other, theirs, ours in tiles.pieces(reached) if cells(reached) else ():
                    if other not in beyond:
                        beyond[other] = self._pieces_on(other, (axis, not high))
                    here = own[relative(reached, moved)][ours]
                    there = beyond[other][with_axis(theirs, axis, slice(1))]
                    pairs[other].append(bits.pairs(here.flatten(), there.flatten()))
        touching = [np.empty((0, 2), np.int64)]
        for other, found in pairs.items():
            both = np.unique(np.concatenate(found))
            touching.append(np.stack([both >> 32, other << 32 | both & 0xFFFFFFFF], 1))
        groups = self.groups[number] = self._grouped(number, places, outside, *np.concatenate(touching).T)
        self._room.take(joining_bytes(groups.sizes, groups.touching))
        for needless in self._counted_down(self._unclosed, number):
            del self.faces[needless]

    def _grouped(self, number: int, places: Array, outside: Array, ours: Array, theirs: Array) -> Groups:
        tiles, connectivity = self._tiles, self._connectivity
        begins = np.append(outside, True)
        begins[ours] = True
        begins[1:] |= begins[:-1].copy()
        begins[0] = True
        if last_cut := max((axis for axis, count in enumerate(tiles.grid) if count > 1), default=0):
            lines = places // connectivity.strides[last_cut - 1]  # Other tiles lie between these.
            begins[1:-1] |= np.diff(lines) > 0
        heads = (bounds := np.flatnonzero(begins))[:-1]
        corner = [part.start for part in tiles[number]]
        cell = tuple(map(np.add, np.unravel_index(places[heads], connectivity.padded), corner))
        firsts = np.where(outside[heads], OUTSIDE, np.ravel_multi_index(cell, tiles.shape))
        return Groups(
            np.diff(bounds), firsts, np.stack([heads.searchsorted(ours), number << 32 | ours, theirs], 1)
        )


def _face(region: Region, axis: int, high: bool) -> Region:
    start = region[axis].stop - 1 if high else region[axis].start
    return with_axis(region, axis, slice(start, start + 1))
