"""`pool.writer()` and `ds.writer()`: writes from all ranks, in any order, that show all at once."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments, attributes, history, slots
from dosna_like._dataset.session import PoolBase
from dosna_like._dataset.slots import Slot
from dosna_like._dataset.writing import unchanged
from dosna_like._execute import revising
from dosna_like._execute.held_writes import HeldWrites, Room, Write
from dosna_like._execute.job import Job
from dosna_like._execute.target import check_size
from dosna_like._graph.conversions import converted_with_warning
from dosna_like._graph.locating import SHRINKS_ATTR, visible
from dosna_like._graph.origins import digest
from dosna_like._indexing.write import arranged
from dosna_like.base import host
from dosna_like.base.errors import CollectiveError, ReadOnlyError
from dosna_like.base.grid import MIB, Array, Shape
from dosna_like.io.coherence import new_call
from dosna_like.storage import Layout, Volume

_MOST_HELD = 1024 * MIB


class DatasetWriter:
    """Takes writes inside a `with` block, from any thread. There, the dataset has its old values."""

    def __init__(self, slot: Slot, room: Room) -> None:
        self._slot, self._room = slot, room
        self._layout = slot.get().layout
        """With the length that the last `resize` gave."""
        self._seen, self._resizes = self._layout.shape[:1], list[int]()
        self._writes = HeldWrites(self._layout, room)
        self._attrs = attributes.Changes(lambda: slot.get().attrs(), room.check_open)

    @property
    def shape(self) -> Shape:
        """The shape that indices refer to: the dataset's, with the length of the last `resize`."""
        return self._layout.shape

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The dataset's attributes, as the commit will leave them. All ranks make the same changes."""
        return self._attrs.mapping()

    def __setitem__(self, index: Any, values: Any) -> None:
        """Write as NumPy would. Independent."""
        self._hold(False, index, values)

    def add(self, index: Any, values: Any) -> None:
        """Add to the cells. Repeated indices add up, as in `np.add.at`. Independent."""
        values = values if np.isscalar(values) else np.asarray(values)
        cell = np.empty(0, self._layout.dtype)
        sample = values if np.isscalar(values) else np.empty(0, values.dtype)
        np.add(cell, sample, out=cell)  # NumPy checks the types.
        self._hold(True, index, values)

    def append(self, rows: ArrayLike) -> None:
        """Add rows, or one row, after the last. It needs `maxshape`. Independent.

        The rows come in the order of the ranks and then of their calls, so the datasets to which each rank
        appends equally many stay aligned.
        """
        data = np.array(as_rows(self._slot.name, self._layout, rows))
        with self._room.lock:
            self._room.check_open()
            if len(data):
                self._writes.append(data, len(self._resizes))

    def resize(self, length: int) -> None:
        """Change the number of rows. New ones hold the fill value. It needs `maxshape`.

        All ranks make the same calls, but none waits for another.
        """
        check_grows(self._slot.name, self._layout)
        shape = arguments.integer(length, "length", 0), *self.shape[1:]
        with self._room.lock:
            self._room.check_open()
            self._layout = check_size(dataclasses.replace(self._layout, shape=shape))
            self._resizes.append(shape[0])

    def _hold(self, adds: bool, index: Any, values: Any) -> None:
        converted = converted_with_warning(values, self._layout.dtype, "a writer")
        selection, data = arranged(self._layout, index, converted if hasattr(values, "shape") else values)
        with self._room.lock:
            self._room.check_open()
            if data.size:
                self._writes.add(Write(adds, len(self._resizes), selection, data))

    def _volume(self) -> Volume:
        """A collective call inside the block may have replaced it."""
        volume, old = self._slot.get(), self._layout
        assert isinstance(volume, Volume)
        forms = [(x.dtype, x.chunks, x.growing, x.shape[x.growing :]) for x in (volume.layout, old)]
        if forms[0] != forms[1]:
            raise ValueError(
                f"the shape, type or chunks of {self._slot.name!r} have changed inside its writer's block"
            )
        return volume

    def _is_used(self) -> bool:
        return bool(self._writes or self._resizes or self._attrs.changes)

    def _summary(self) -> "_Summary":
        return _Summary(self._volume().version, self._seen, dict(self._writes.appended))

    def _shared_calls(self) -> str:
        """Text that is the same on ranks whose calls of `resize` and changes of `attrs` are."""
        resizes = ", ".join(f"resize({length})" for length in self._resizes)
        return " and ".join(filter(None, [resizes, _changes_text(self._attrs)]))


def check_grows(name: str, layout: Layout) -> None:
    if not layout.growing:
        maxshape = None, *layout.shape[1:]
        raise ValueError(
            f"{name!r} has a fixed shape; make one that grows with copy(name, maxshape={maxshape})"
        )


def as_rows(name: str, layout: Layout, rows: ArrayLike) -> Array:
    """What `append` is given, as rows of the dataset's type."""
    check_grows(name, layout)
    data, rest = converted_with_warning(rows, layout.dtype, f"append({name!r})"), layout.shape[1:]
    data = data[None] if data.shape == rest else data
    if data.shape[1:] != rest or not data.ndim:
        raise ValueError(f"cannot append shape {np.shape(rows)} to {name!r}, whose rows are {rest}")
    return data


class _Summary(NamedTuple):
    """What rank 0 needs to know of one rank's writer."""

    version: str | None
    seen: Shape
    appended: dict[int, int]


class _Outcome(NamedTuple):
    """What rank 0 tells one rank about a dataset."""

    present: int | None
    lengths: list[int]
    firsts: dict[int, int]
    attrs: dict[str, Any]
    """Those that record the change."""


class PoolWriter:
    """Takes the changes to a pool inside `with pool.writer() as w:`."""

    def __init__(self, pool: PoolBase, slot_of: Callable[[str], Slot], room: Room) -> None:
        self._pool, self._slot_of, self._room = pool, slot_of, room
        self._writers: list[DatasetWriter] = []
        self._attrs = attributes.Changes(lambda: pool._session.store.attrs(pool._name), room.check_open)

    def __getitem__(self, name: str) -> DatasetWriter:
        """The writer of a dataset of the pool. Independent."""
        with self._room.lock:
            self._room.check_open()
            return self._writer(name)

    __iter__ = None

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The pool's attributes, as the commit will leave them. All ranks make the same changes."""
        return self._attrs.mapping()

    def _writer(self, name: str) -> DatasetWriter:
        found = [writer for writer in self._writers if writer._slot.name == name]
        if len(found) > 1:
            raise ValueError(f"two datasets of one writer have both been given the name {name!r}")
        self._writers += [] if found else [DatasetWriter(self._slot_of(name), self._room)]
        return found[0] if found else self._writers[-1]

    def _commit(self, job: Job, memory: int) -> None:
        """Collective."""

        def answer(everyone: list[list[_Summary]]) -> list[list[_Outcome]]:
            found = [_outcomes(each, [x[n] for x in everyone]) for n, each in enumerate(writers.values())]
            return [[outcomes[rank] for outcomes in found] for rank in range(group.size)]

        group, session, pool = job.group, self._pool._session, self._pool._name
        own = {writer._slot.name: writer._shared_calls() for writer in self._writers if writer._is_used()}
        calls = {"": _changes_text(self._attrs)} | own
        names = group.collect(calls, _names_if_agreed)
        writers = {name: self._writer(name) for name in names}
        volumes = {name: writer._volume() for name, writer in writers.items()}
        with contextlib.closing(session.writable_store().transaction(pool)) as transaction, group.together():
            stale_rows = transaction.hold(volumes) if volumes else {}
            new_call()  # Other jobs may have written until now.
            outcomes = group.scatter([writer._summary() for writer in writers.values()], answer)
            changes = [_change(job, *each) for each in zip(writers.values(), outcomes, strict=True)]
            replaced = revising.commit(
                job, transaction, stale_rows, changes, self._room, self._attrs.changes, memory
            )
        new_call()
        for change in changes:
            if change.name in replaced or change.lengths:
                volume = replaced.get(change.name) or change.volume.at_length(change.lengths[-1])
                session.track(pool, change.name, volume)


@contextlib.contextmanager
def writing(pool: PoolBase, slot_of: Callable[[str], Slot], call: str, given: object) -> Iterator[PoolWriter]:
    """Collective. A writer, which commits at the end of the block."""
    session = pool._session
    with session.collective(call, given) as job:
        session.writable_store()
        with contextlib.closing(Room(min(_MOST_HELD, (memory := host.planning_memory()) // 4))) as room:
            writer = PoolWriter(pool, slot_of, room)
            with job.group.around_users_code():
                yield writer
            with room.lock:
                room.is_open = False
            with session.collective(call) as job:
                writer._commit(job, memory)


def _changes_text(attrs: attributes.Changes) -> str:
    exact = {
        name: (str(getattr(value, "dtype", "")), describe(value)) for name, value in attrs.changes.items()
    }
    return f"changes to the attrs {sorted(exact)} with the digest {digest(sorted(exact.items()))[:8]}" * bool(
        exact
    )


def _names_if_agreed(everyone: list[dict[str, str]]) -> list[str]:
    """Of the datasets that any rank has written to. The empty name stands for the pool."""
    names = sorted(set(itertools.chain.from_iterable(everyone)))
    for name, (rank, calls) in itertools.product(names, enumerate(everyone)):
        if (theirs := calls.get(name, "")) != (ours := everyone[0].get(name, "")):
            raise CollectiveError(
                f"in a writer, all ranks must make the same resizes and changes of attrs, but for "
                f"{repr(name) if name else 'the pool'} rank 0 made {ours or 'none'}, and rank {rank} "
                f"{theirs or 'none'}"
            )
    return names[1:]


def _outcomes(writer: DatasetWriter, everyone: Sequence[_Summary]) -> list[_Outcome]:
    """On rank 0, which holds the dataset."""
    volume, name, resizes = writer._volume(), writer._slot.name, writer._resizes
    if any(each.version != volume.version for each in everyone):
        raise ReadOnlyError(f"another job has replaced {name!r} during the writer's with block; run it again")
    attrs = history.after_a_writer(name, volume)
    if not volume.layout.growing:
        return [_Outcome(None, [], {}, attrs)] * len(everyone)
    present, seen = volume.current_length(), [each.seen[0] for each in everyone]
    if present < max(seen) or (resizes and present > min(seen)):
        raise ValueError(
            f"{name!r} had {max(seen) if present < max(seen) else min(seen)} rows when its writer began, and "
            f"has {present} now, so the writer would miss rows or drop some; nothing has changed"
        )
    ends, firsts = [present, *resizes], [dict[int, int]() for _ in everyone]
    for own, each in zip(firsts, everyone, strict=True):
        for number, count in each.appended.items():
            own[number], ends[number] = ends[number], ends[number] + count
    check_size(dataclasses.replace(volume.layout, shape=(ends[-1], *volume.layout.shape[1:])))
    lengths = [min(resizes[number:], default=ends[-1]) for number in range(len(ends))]
    if lengths[0] < present:
        attrs[SHRINKS_ATTR] = slots.next_shrink(volume, lengths[0])
    return [_Outcome(present, lengths, own, attrs) for own in firsts]


def _change(job: Job, writer: DatasetWriter, outcome: _Outcome) -> revising.Change:
    volume, attrs = writer._volume(), writer._attrs.changes | outcome.attrs
    volume = volume if outcome.present is None else volume.at_length(outcome.present)

    def anew() -> tuple[Mapping[str, Any], Callable[[], None]]:
        check, old = unchanged(job, volume), job.group.first(volume.attrs)
        hidden = {name: old[name] for name in old.keys() - visible(old).keys()}
        merged = hidden | attributes.carried(job, volume) | attrs
        return {name: value for name, value in merged.items() if value is not None}, check

    runs = writer._writes.runs(outcome.firsts)
    return revising.Change(writer._slot.name, volume, outcome.lengths, runs, attrs, anew)
