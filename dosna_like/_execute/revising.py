"""Committing writes: each chunk that they touch is put together on one rank, and encoded there once."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._comm.routing import all_to_all
from dosna_like._execute.held_writes import Patch, Room, Run, covers
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import settle
from dosna_like._plan.owners import Share, shares
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, Region, Tiling, extent, rounded_up, whole
from dosna_like.base.threads import overlapped
from dosna_like.storage import Draft, Layout, Replacement, Revision, Transaction, Volume, writable

_ROUND = 16 * MIB  # For each thread.
_NEARLY_ALL = 7 / 8


class Change(NamedTuple):
    """What a writer does to one dataset."""

    name: str
    volume: Volume
    """It shows the present length."""
    lengths: Sequence[int]
    """If it grows: after each number of resizes, the rows that outlast the others; at last, its length."""
    runs: list[Run]
    """This rank's."""
    attrs: Mapping[str, Any]
    anew: Callable[[], tuple[Mapping[str, Any], Callable[[], None]]]
    """Collective. For writing the dataset anew: all of its attributes, and the check that it is unchanged."""

    @property
    def layout(self) -> Layout:
        old = self.volume.layout
        return dataclasses.replace(old, shape=(self.lengths[-1], *old.shape[1:])) if self.lengths else old

    @property
    def kept(self) -> int | None:
        """How many of the old rows outlast the resizes."""
        return min(self.lengths[0], self.volume.layout.shape[0]) if self.lengths else None


def commit(
    job: Job,
    transaction: Transaction,
    stale_rows: Mapping[str, int],
    changes: Sequence[Change],
    room: Room,
    attrs: Mapping[str, Any],
) -> dict[str, Volume]:
    """Collective. `stale_rows` is what `hold` gave. It gives the volumes of the datasets written anew."""
    drafts: dict[str, Replacement] = {}

    def discard() -> None:
        for each in drafts.values():
            if each.draft not in transaction.published:
                each.draft.discard()

    with contextlib.ExitStack() as stack, job.group.together():
        stack.callback(discard)
        for turn, change in enumerate(changes):
            is_anew, share = _planned(job, change, stale_rows.get(change.name), turn)
            if not is_anew:
                rows = change.lengths[-1] if change.lengths else None
                _shuffle(
                    job,
                    change,
                    share,
                    room,
                    transaction.revise(change.name, change.volume, rows, change.attrs),
                )
                continue
            (all_attrs, check), layout = change.anew(), change.layout
            compression, level = writable(layout.compression, layout.compression_opts)
            layout = dataclasses.replace(layout, compression=compression, compression_opts=level)
            draft = transaction.store.stage(transaction.pool, change.name, layout, all_attrs, None)
            drafts[change.name] = Replacement(draft, True, check)
            settle(job.group, draft)
            _shuffle(job, change, share, room, _IntoDraft(change.volume, draft))
            job.group.barrier()
            draft.finish()
            settle(job.group, draft)
        return transaction.commit(drafts, attrs)


class _IntoDraft(Revision):
    def __init__(self, volume: Volume, draft: Draft) -> None:
        self._volume, self._draft = volume, draft

    def read_into(self, region: Region, out: Array) -> None:
        self._volume.read_into(region, out)

    def write(self, region: Region, data: Array) -> None:
        self._draft.write(region, data)


def _planned(job: Job, change: Change, stale_rows: int | None, turn: int) -> tuple[bool, Share]:
    """Collective. Whether the dataset is written anew, and this rank's share.

    It is if the store cannot revise it. So is one of a fixed shape whose chunks are nearly all touched, which
    leaves no dead room, and spares what a store must write twice to keep the old values until the commit.
    """
    layout, kept = change.layout, change.kept
    count = len(Tiling(layout.shape, layout.chunks))

    def before(row: int) -> int:
        return len(Tiling((row, *layout.shape[1:]), layout.chunks))

    def plan(everyone: list[Array]) -> list[tuple[bool, Share]]:
        chunks = np.concatenate(everyone)[:, 0]
        if kept is not None:  # New rows hold the fill value, whatever their chunks hold now.
            step, old = layout.chunks[0], change.volume.layout.shape[0]
            stale = min(layout.shape[0], max(old, stale_rows or 0, rounded_up(kept, step)))
            chunks = np.append(chunks, np.arange(before(kept - kept % step), before(stale) * (stale > kept)))
        chunks = np.unique(chunks[chunks < count])
        is_anew = stale_rows is None or (kept is None and len(chunks) >= max(1, _NEARLY_ALL * count))
        room = min(_ROUND * job.threads, host.planning_memory() // 8)
        room = max(room, min(4 * job.threads * layout.chunk_nbytes, host.planning_memory() // 4), 1)
        found = shares(everyone, np.arange(count) if is_anew else chunks, layout.chunk_nbytes, room, turn)
        return [(is_anew, share) for share in found]

    return job.group.scatter(np.array([run[:2] for run in change.runs], np.int64).reshape(-1, 2), plan)


def _by_round(rounds: Array) -> dict[int, list[int]]:
    places = defaultdict(list)
    for place, number in enumerate(rounds.tolist()):
        places[number].append(place)
    return places


def _shuffle(job: Job, change: Change, share: Share, room: Room, revision: Revision) -> None:
    """Collective. Runs reach their chunk's owner in the order of the ranks, and then of the calls."""
    group, layout, runs = job.group, change.layout, change.runs
    tiling, sent, owned = (
        Tiling(layout.shape, layout.chunks),
        _by_round(share.sends[:, 1]),
        _by_round(share.owns[:, 1]),
    )
    threads = job.threads_for(layout.chunks, 4 * layout.chunk_nbytes)
    threads = max(threads, min(change.volume.in_flight, _ROUND // max(1, layout.chunk_nbytes)))
    waiting: dict[int, list[Patch]] = defaultdict(list)

    def values(number: int) -> Array:
        return _assembled(change, tiling[number], waiting.pop(number, []), revision)

    def encode(number: int) -> None:
        revision.write(tiling[number], values(number))

    host.recycle_buffers()
    for turn in range(share.rounds):
        outgoing: dict[int, list[tuple[int, list[Patch]]]] = defaultdict(list)
        for place in sent[turn]:
            outgoing[int(share.sends[place, 0])].append((runs[place].number, room.get(runs[place].patches)))
            runs[place] = runs[place]._replace(patches=[])
        arrived = all_to_all(group, outgoing) if share.moves else outgoing
        for number, patches in itertools.chain.from_iterable(arrived.values()):
            waiting[number] += patches
        del outgoing, arrived
        overlapped(encode, share.owns[owned[turn], 0].tolist(), threads)
        for number in list(waiting):  # The rest of its runs come in later rounds.
            if sum(patch.nbytes for patch in waiting[number]) > 2 * layout.chunk_nbytes:
                waiting[number] = [Patch.of_all(values(number), len(change.lengths) - 1)]
        revision.flush()


def _assembled(change: Change, region: Region, patches: Sequence[Patch], revision: Revision) -> Array:
    """A chunk's new values. A resize drops the old rows beyond it, and what was written there before it."""
    layout, kept, sizes = change.volume.layout, change.kept, extent(region)
    # Writes may go beyond the last row, if a later resize has dropped them.
    chunk = np.empty(sizes if kept is None else (layout.chunks[0], *sizes[1:]), layout.dtype)

    def rows_below(length: int) -> int:
        return min(max(0, length - region[0].start), sizes[0])

    def limit(patch: Patch) -> int | None:
        """The rows of the chunk that it may change, unless those are all."""
        rows = None if kept is None else rows_below(change.lengths[patch.resizes])
        return None if rows is None or rows == sizes[0] else rows

    is_whole = chunk.shape == sizes and all(limit(patch) is None for patch in patches)
    if not (is_whole and covers(patches, region)):
        if kept is None:
            revision.read_into(region, chunk)
        else:
            chunk[(rows := rows_below(kept)) :] = layout.fillvalue
            if rows:
                revision.read_into(
                    (slice(region[0].start, region[0].start + rows), *region[1:]), chunk[:rows]
                )
    for patch in patches:
        if (rows_left := limit(patch)) is None:
            patch.apply(chunk)
        else:
            dropped = chunk[rows_left:].copy()
            patch.apply(chunk)
            chunk[rows_left:] = dropped
    return chunk if kept is None else chunk[whole(sizes)]
