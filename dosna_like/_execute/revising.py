"""Committing writes: each chunk that they touch is put together on one rank, and encoded there once."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._comm import ALONE
from dosna_like._comm.routing import all_to_all
from dosna_like._execute.held_writes import Patch, Room, Run, covers
from dosna_like._execute.job import Job
from dosna_like._execute.progress import Progress, display_for
from dosna_like._execute.scratch import settle
from dosna_like._plan.owners import Share, shares
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, Region, Tiling, extent, rounded_up, whole
from dosna_like.base.threads import overlapped
from dosna_like.storage import Draft, Layout, Replacement, Revision, Transaction, Volume, writable

_ROUND = 64 * MIB  # For each thread.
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
    memory: int,
) -> dict[str, Volume]:
    """Collective. `stale_rows` is what `hold` gave. It gives the volumes of the datasets written anew."""
    drafts: dict[str, Replacement] = {}

    def discard() -> None:
        for each in drafts.values():
            if each.draft not in transaction.published:
                each.draft.discard()

    def plan(everyone: list[list[Array]]) -> list[list[tuple[bool, Share]]]:
        found, turn = [], 0
        for number, change in enumerate(changes):
            runs = [each[number] for each in everyone]
            is_anew, chunks = _chunks_to_write(change, runs, stale_rows.get(change.name))
            nbytes = change.layout.chunk_nbytes
            own_room = max(round_bytes, min(4 * job.threads * nbytes, memory // 4))
            found.append([(is_anew, share) for share in shares(runs, chunks, nbytes, own_room, turn)])
            turn += len(chunks)
        return [[each[rank] for each in found] for rank in range(len(everyone))]

    def begun(change: Change, is_anew: bool) -> Revision:
        if not is_anew:
            rows = change.lengths[-1] if change.lengths else None
            return transaction.revise(change.name, change.volume, rows, change.attrs)
        (all_attrs, check), layout = change.anew(), change.layout
        compression, level = writable(layout.compression, layout.compression_opts)
        layout = dataclasses.replace(layout, compression=compression, compression_opts=level)
        draft = transaction.store.stage(transaction.pool, change.name, layout, all_attrs, None)
        drafts[change.name] = Replacement(draft, True, check)
        settle(job.group, draft)
        return _IntoDraft(change.volume, draft)

    round_bytes = max(1, min(_ROUND * job.threads, memory // 8))
    own = [np.array([run[:2] for run in change.runs], np.int64).reshape(-1, 2) for change in changes]
    with contextlib.ExitStack() as stack, job.group.together():
        stack.callback(discard)
        pairs = zip(changes, job.group.scatter(own, plan), strict=True)
        shuffles = [_Shuffle(x, share, room, begun(x, is_anew)) for x, (is_anew, share) in pairs]
        host.recycle_buffers()
        _run_all(job, list(_joint_rounds(shuffles, round_bytes)))
        for draft in (each.draft for each in drafts.values()):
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


def _chunks_to_write(change: Change, runs: Sequence[Array], stale_rows: int | None) -> tuple[bool, Array]:
    """Whether the dataset is written anew, and the numbers of the chunks.

    It is if the store cannot revise it. So is one of a fixed shape whose chunks are nearly all touched, which
    leaves no dead room, and spares what a store must write twice to keep the old values until the commit.
    """
    layout, kept = change.layout, change.kept
    count, chunks = len(Tiling(layout.shape, layout.chunks)), np.concatenate(runs)[:, 0]

    def before(row: int) -> int:
        return len(Tiling((row, *layout.shape[1:]), layout.chunks))

    if kept is not None:  # New rows hold the fill value, whatever their chunks hold now.
        step, old = layout.chunks[0], change.volume.layout.shape[0]
        stale = min(layout.shape[0], max(old, stale_rows or 0, rounded_up(kept, step)))
        chunks = np.append(chunks, np.arange(before(kept - kept % step), before(stale) * (stale > kept)))
    chunks = np.unique(chunks[chunks < count])
    is_anew = stale_rows is None or (kept is None and len(chunks) >= max(1, _NEARLY_ALL * count))
    return is_anew, np.arange(count) if is_anew else chunks


def _by_round(rounds: Array) -> dict[int, list[int]]:
    places = defaultdict(list)
    for place, number in enumerate(rounds.tolist()):
        places[number].append(place)
    return places


class _Shuffle:
    """One rank's part for one dataset."""

    def __init__(self, change: Change, share: Share, room: Room, revision: Revision) -> None:
        self.change, self.share, self.revision, self._room = change, share, revision, room
        self._tiling = Tiling(change.layout.shape, change.layout.chunks)
        self._sent, self._owned = _by_round(share.sends[:, 1]), _by_round(share.owns[:, 1])
        self.waiting: dict[int, list[Patch]] = defaultdict(list)
        """By chunk, the patches that have come."""

    def outgoing(self, turn: int) -> Iterator[tuple[int, int, list[Patch]]]:
        """The owner, the chunk and the patches of each run of a round, which this rank then forgets."""
        runs = self.change.runs
        for place in self._sent[turn]:
            run, runs[place] = runs[place], runs[place]._replace(patches=[])
            yield int(self.share.sends[place, 0]), run.number, self._room.get(run.patches)

    def complete(self, turn: int) -> list[int]:
        """The chunks whose last patch comes in a round."""
        numbers: list[int] = self.share.owns[self._owned[turn], 0].tolist()
        return numbers

    def write(self, number: int) -> None:
        self.revision.write(region := self._tiling[number], self._values(number, region))

    def _values(self, number: int, region: Region) -> Array:
        return _assembled(self.change, region, self.waiting.pop(number, []), self.revision)

    def end_round(self) -> None:
        """Collective. A chunk that waits for later rounds takes in its patches, if they are many."""
        for number in list(self.waiting):
            if sum(patch.nbytes for patch in self.waiting[number]) > 2 * self.change.layout.chunk_nbytes:
                values = self._values(number, self._tiling[number])
                self.waiting[number] = [Patch.of_all(values, len(self.change.lengths) - 1)]
        self.revision.flush()


def _joint_rounds(shuffles: Sequence[_Shuffle], nbytes: int) -> Iterator[list[tuple[_Shuffle, int]]]:
    """Small rounds of several datasets are one, so that the ranks wait for each other less often."""
    rounds, load = list[tuple[_Shuffle, int]](), 0
    for shuffle, turn in ((each, turn) for each in shuffles for turn in range(each.share.rounds)):
        if rounds and (turn or load + shuffle.share.load > nbytes):
            yield rounds
            rounds, load = [], 0
        rounds.append((shuffle, turn))
        load += shuffle.share.load
    if rounds:
        yield rounds


def _run_all(job: Job, all_rounds: Sequence[Sequence[tuple[_Shuffle, int]]]) -> None:
    """Collective. The ranks keep in step, so rank 0 knows the progress of all."""
    display = (
        None if job.group.rank else display_for(job.progress, job.terminal, len(all_rounds), job.group.size)
    )
    with contextlib.closing(Progress(ALONE, job.call, len(all_rounds), display)) as progress:
        for rounds in all_rounds:
            _run(job, rounds)
            progress.advance()
            progress.report()
        progress.complete()


def _run(job: Job, rounds: Sequence[tuple[_Shuffle, int]]) -> None:
    """Collective. Runs reach their chunk's owner in the order of the ranks, and then of the calls."""
    parcels: dict[int, list[tuple[int, int, list[Patch]]]] = defaultdict(list)
    for place, (shuffle, turn) in enumerate(rounds):
        for owner, number, patches in shuffle.outgoing(turn):
            parcels[owner].append((place, number, patches))
    if any(shuffle.share.moves for shuffle, _ in rounds):
        parcels = all_to_all(job.group, parcels)
    for place, number, patches in itertools.chain.from_iterable(parcels.values()):
        rounds[place][0].waiting[number] += patches
    parcels.clear()

    volume = max((shuffle.change.volume for shuffle, _ in rounds), key=lambda x: x.layout.chunk_nbytes)
    threads = job.threads_for(volume.layout.chunks, 4 * volume.layout.chunk_nbytes)
    threads = max(threads, min(volume.in_flight, _ROUND // (4 * volume.layout.chunk_nbytes)))
    chunks = [(shuffle, number) for shuffle, turn in rounds for number in shuffle.complete(turn)]
    overlapped(lambda each: each[0].write(each[1]), chunks, threads)
    for shuffle, _ in rounds:
        shuffle.end_round()
    first = job.group.rank % len(rounds)  # Linux lets one process at a time write to a file.
    for shuffle, _ in *rounds[first:], *rounds[:first]:
        shuffle.revision.drain()


def _assembled(change: Change, region: Region, patches: Sequence[Patch], revision: Revision) -> Array:
    """A chunk's new values. A resize drops the old rows beyond it, and what was written there before it."""
    layout, kept, sizes = change.volume.layout, change.kept, extent(region)

    def rows_below(length: int) -> int:
        return min(max(0, length - region[0].start), sizes[0])

    def limit(patch: Patch) -> int | None:
        """The rows of the chunk that it may change, unless those are all."""
        rows = None if kept is None else rows_below(change.lengths[patch.resizes])
        return None if rows is None or rows == sizes[0] else rows

    # Writes may go beyond the last row, if a later resize has dropped them.
    shape = sizes if kept is None else (layout.chunks[0], *sizes[1:])
    is_whole = shape == sizes and all(limit(patch) is None for patch in patches)
    if (
        is_whole
        and patches
        and (last := patches[-1]).values.shape == sizes
        and not (last.adds or last.points)
    ):
        return last.values.astype(layout.dtype, copy=False)
    chunk = np.empty(shape, layout.dtype)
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
