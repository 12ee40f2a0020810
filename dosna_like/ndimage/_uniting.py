"""Uniting the pieces that touch, over all ranks. Importing it loads Numba.

Each rank unites its own. Only those that touch another rank's go up a tree, until they meet.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dosna_like._comm.routing import Split, all_to_all, running_total, up_and_down
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import held_in_memory
from dosna_like._graph.chunked import shared_cache
from dosna_like._kernels import bits
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array

NONE = np.iinfo(np.int64).max
"""In place of a value, or of a first cell. Any other is lower."""
JOINING = 6
"""Joining the results of tiles takes so many times their bytes."""


def check_room(job: Job, nbytes: int) -> None:
    """Raises, on this rank, unless it has so much beside its results in memory and its chunk cache."""
    if nbytes > MIB:
        taken = held_in_memory[job.group] // job.group.size + shared_cache.capacity
        free = max(0, host.rank_memory() - (taken if host.memory_setting() else 0))
        remedy = "smooth the input or leave out its noise, start more ranks, or allow more with memory="
        job.check_memory(nbytes, "joining what it has found in its blocks so far", remedy, free)


class Room:
    """Counts the bytes that joining will take while a pass goes on, which then stops if they cannot fit."""

    def __init__(self, job: Job) -> None:
        self._job, self._nbytes, self._lock = job, 0, threading.Lock()

    def take(self, nbytes: int) -> None:
        with self._lock:
            self._nbytes += nbytes
        check_room(self._job, self._nbytes)


class Groups(NamedTuple):
    """The pieces of one tile, in groups. A piece is named by its tile, in the high 32 bits, and a number."""

    sizes: Array
    firsts: Array
    """The first cell of each, as a place in the flat array."""
    touching: Array
    """A row for each contact: the group, the name of its piece, and that of the other tile's."""


class _Border(NamedTuple):
    """Some sets of united pieces, each with a value; and their contacts, as in `Groups.touching`."""

    values: Array
    touching: Array


def joining_bytes(groups: Array, contacts: Array) -> int:
    return 104 * len(groups) + 72 * len(contacts)


def _renumbered(contacts: list[Array], starts: Array) -> Array:
    """Several tables of contacts as one, in which the sets of each count from its start."""
    moved = (np.add(rows, (start, 0, 0)) for rows, start in zip(contacts, starts, strict=False))
    return np.concatenate([np.empty((0, 3), np.int64), *moved])


def _united(borders: list[_Border]) -> tuple[_Border, Split[Array]]:
    """Unite the sets that touch, and give each the lowest of their values. Those with contacts left go on."""
    starts = np.cumsum([0, *(len(border.values) for border in borders)])
    touching = _renumbered([border.touching for border in borders], starts)
    sets, ours, theirs = touching[touching[:, 1].argsort(kind="stable")].T.copy()
    places = ours.searchsorted(theirs).clip(max=len(ours) - 1)
    met, forest = ours[places] == theirs, np.arange(starts[-1])  # Both sides list a contact.
    bits.unite(forest, sets[met], sets[places[met]])
    values = np.concatenate([border.values for border in borders])
    lowest = values[bits.number_trees(forest)]
    np.minimum.at(lowest, forest, values)
    left, numbers = np.unique(forest[sets[~met]], return_inverse=True)

    def split(answer: Array) -> list[Array]:
        lowest[left] = answer
        return np.split(lowest[forest], starts[1:-1])

    return _Border(lowest[left], np.stack([numbers, ours[~met], theirs[~met]], 1)), split


class United:
    """The components that the groups of all tiles form."""

    def __init__(self, job: Job, found: Sequence[Groups]) -> None:
        """Each rank gives those of its `portion` of the tiles."""
        self._job = job
        self._starts, none = np.cumsum([0, *(len(each.sizes) for each in found)]), np.empty(0, np.int64)
        self.sizes = np.concatenate([none, *(each.sizes for each in found)])
        self.firsts = np.concatenate([none, *(each.firsts for each in found)])
        self._touching = _renumbered([each.touching for each in found], self._starts)

    def lowest(self, values: Array) -> Array:
        """Collective. For each group, the lowest value of any group in its component."""

        def merge(borders: list[_Border]) -> tuple[_Border, Split[Array]]:
            check_room(self._job, sum(joining_bytes(*each) for each in borders))
            return _united(borders)

        border, split = merge([_Border(values, self._touching)])
        return split(up_and_down(self._job.group, border, merge, lambda whole: whole.values))[0]

    def labels(self, ranges: Sequence[int]) -> tuple[Array, int]:
        """Collective. Each group's first label, and the count. They follow the order of the first cells.

        A rank counts those that begin in a range of cells, and `ranges` has the start of each.
        """
        heads = np.flatnonzero((self.lowest(self.firsts) == self.firsts) & (self.firsts != NONE))
        heads = heads[self.firsts[heads].argsort(kind="stable")]
        numbers = np.full(len(self.firsts), NONE)
        numbers[heads], count = self._numbered(self.firsts[heads], self.sizes[heads], ranges)
        return self.lowest(numbers), count

    def _numbered(self, firsts: Array, sizes: Array, ranges: Sequence[int]) -> tuple[Array, int]:
        """The first label of each of these groups, which ascend."""
        group = self._job.group
        parts = np.split(np.stack([firsts, sizes], 1), firsts.searchsorted(ranges[1:]))
        arrived = all_to_all(group, {rank: part for rank, part in enumerate(parts) if len(part)})
        cells, counts = np.concatenate([parts[0][:0], *arrived.values()]).T
        before, total = running_total(group, int(counts.sum()))
        order, labels = cells.argsort(kind="stable"), np.empty_like(cells)
        labels[order] = 1 + before + counts[order].cumsum() - counts[order]
        ends = np.cumsum([len(part) for part in arrived.values()], dtype=np.int64)
        answers = all_to_all(group, dict(zip(arrived, np.split(labels, ends), strict=False)))
        return np.concatenate([firsts[:0], *answers.values()]), total

    def of_each_tile(self, rows: Array) -> list[Array]:
        """From a row for each group."""
        return [rows[start:stop] for start, stop in itertools.pairwise(self._starts)]
