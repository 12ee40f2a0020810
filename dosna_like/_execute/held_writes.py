"""A writer's writes, split by chunk, while they wait for its commit in memory or in a temporary file."""

import itertools
import math
import os
import pickle
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from dosna_like._indexing.selection import Selection, pieces
from dosna_like.base.grid import MIB, Array, Region, Tiling, at, extent, whole
from dosna_like.base.spans import copy_rows
from dosna_like.storage import Layout

_OVERHEAD = 1024  # Bytes for each write or patch that is held.
_LONGEST_RUN = 2 * MIB


class Write(NamedTuple):
    """One write, or several that differ only in their points."""

    adds: bool
    resizes: int
    """How many resizes came before it."""
    selection: Selection
    values: Array
    """As `selection.arrange` gives them."""

    @classmethod
    def of_rows(cls, first: int, rows: Array, resizes: int) -> "Write":
        ranges = dict(enumerate([range(first, first + len(rows)), *map(range, rows.shape[1:])]))
        return cls(False, resizes, Selection(rows.shape, ranges, {}), rows[None])

    def continues(self, other: "Write") -> bool:
        own, theirs = self.selection, other.selection
        alike = self[:2] == other[:2] and own.ranges == theirs.ranges
        return alike and bool(own.points) and list(own.points) == list(theirs.points)

    @staticmethod
    def joined(writes: Sequence["Write"]) -> "Write":
        if len(writes) == 1:
            return writes[0]
        first = writes[0].selection
        points = {axis: np.concatenate([w.selection.points[axis] for w in writes]) for axis in first.points}
        values = np.concatenate([w.values for w in writes], dtype=writes[0].values.dtype)
        return writes[0]._replace(selection=first._replace(points=points), values=values)

    def patches(self, chunks: Tiling) -> Iterator[tuple[int, "Patch"]]:
        """A copy of the part in each chunk that it touches, with the chunk's number."""
        ranges, points = self.selection.ranges, self.selection.points
        steps = [abs(ranges[axis].step) if axis in ranges else 1 for axis in range(len(chunks.tile))]
        for region, key, target in pieces(self.selection, chunks.tile):
            found = chunks.locate(region)
            assert found
            box = tuple(
                slice(side.start, side.stop, step) for side, step in zip(found[1], steps, strict=True)
            )
            values = copied(self.values[target] if points else self.values[target][0, ...])
            yield found[0], Patch(self.adds, self.resizes, box, dict(zip(points, key, strict=False)), values)


def copied(values: Array) -> Array:
    """In one piece, but a value that was broadcast is kept once."""
    distinct = values[(*(slice(None) if step else slice(1) for step in values.strides), ...)]
    copy_rows(kept := np.empty(distinct.shape, values.dtype), distinct)
    return kept if kept.shape == values.shape else np.broadcast_to(kept, values.shape)


class Patch(NamedTuple):
    """The part of a write that lies in one chunk."""

    adds: bool
    resizes: int
    box: Region
    """Within the chunk, and perhaps with steps."""
    points: dict[int, Array]
    """By axis, within the box."""
    values: Array

    @classmethod
    def of_all(cls, values: Array, resizes: int) -> "Patch":
        return cls(False, resizes, whole(values.shape), {}, values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(each.nbytes for each in self.points.values()) + _OVERHEAD

    def apply(self, chunk: Array) -> None:
        box, values = at(chunk, self.box), self.values
        if not self.points:
            np.add(box, values, out=box) if self.adds else copy_rows(box, values)
            return
        box, points = np.moveaxis(box, list(self.points), range(len(self.points))), (*self.points.values(),)
        if not self.adds:
            box[points] = values
        elif len(np.unique(np.ravel_multi_index(points, box.shape[: len(points)]))) < len(values):
            np.add.at(box, points, values)
        else:
            box[points] += values


def covers(patches: Sequence[Patch], region: Region) -> bool:
    """Whether boxes are assigned to all of a chunk, so that its old values do not matter."""
    boxes = [patch for patch in patches if not patch.adds and not patch.points]
    if sum(patch.values.size for patch in boxes) < math.prod(extent(region)):
        return False
    if len(boxes) <= 4 and not any(_meet(a.box, b.box) for a, b in itertools.combinations(boxes, 2)):
        return True
    is_set = np.zeros(extent(region), bool)
    for patch in boxes:
        at(is_set, patch.box)[...] = True
    return bool(is_set.all())


def _meet(one: Region, other: Region) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True))


class Spilled(NamedTuple):
    start: int
    size: int


class Room:
    """The memory that the datasets of one writer share. Its lock guards them all."""

    def __init__(self, nbytes: int) -> None:
        self.lock, self._pid = threading.RLock(), os.getpid()
        self._limit, self._used = nbytes, 0
        self.users: list[HeldWrites] = []
        self.is_open = True
        self._file: IO[bytes] | None = None

    def check_open(self) -> None:
        if not self.is_open or os.getpid() != self._pid:
            raise ValueError("a writer takes writes only within its with block, and in its own process")

    def take(self, nbytes: int) -> None:
        self._used += nbytes
        if self._used > self._limit:
            for user in self.users:
                user.spill()
            self._used = 0

    def put(self, value: object) -> Spilled:
        """The file has no name, so nothing is ever read from it but what this process wrote."""
        self._file = self._file or tempfile.TemporaryFile(dir=os.environ.get("DOSNA_LIKE_SCRATCH"))  # noqa: SIM115
        start = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
        return Spilled(start, self._file.tell() - start)

    def get(self, held: Any) -> Any:
        if not isinstance(held, Spilled):
            return held
        assert self._file
        self._file.seek(held.start)
        return pickle.loads(self._file.read(held.size))

    def close(self) -> None:
        self.is_open = False
        for user in self.users:
            user.clear()
        if self._file:
            self._file.close()


class Run(NamedTuple):
    """Patches of one chunk, in the order of their calls."""

    number: int
    nbytes: int
    patches: list[Patch] | Spilled


class HeldWrites:
    """This rank's writes to one dataset. The caller holds the room's lock."""

    def __init__(self, layout: Layout, room: Room) -> None:
        self._chunks, self._room = (
            Tiling(layout.shape, layout.chunks),
            room,
        )  # Numbers do not depend on axis 0.
        self.appended: dict[int, int] = defaultdict(int)
        """The number of rows, by that of the resizes before them."""
        self.clear()
        room.users.append(self)

    def clear(self) -> None:
        self._points: list[Write] = []
        """The latest writes, if they can be joined. Splitting many small ones by chunk would take long."""
        self._open: dict[int, list[Run]] = defaultdict(list)
        """By chunk, the runs that are in memory."""
        self._spilled: list[Run] = []
        self._rows: list[tuple[int, list[Array] | Spilled]] = []

    def __bool__(self) -> bool:
        return bool(self._points or self._open or self._spilled or self._rows)

    def add(self, write: Write) -> None:
        """It keeps nothing of the caller's arrays."""
        if not (self._points and write.continues(self._points[0])):
            self._split_points()
        if not write.selection.points:
            for number, patch in write.patches(self._chunks):
                self._keep(number, patch)
                self._room.take(patch.nbytes)
            return
        points = {axis: np.array(each) for axis, each in write.selection.points.items()}
        self._points.append(
            write._replace(selection=write.selection._replace(points=points), values=copied(write.values))
        )
        self._room.take(write.values.nbytes + sum(each.nbytes for each in points.values()) + _OVERHEAD)

    def _split_points(self) -> None:
        writes, self._points = self._points, []
        for number, patch in Write.joined(writes).patches(self._chunks) if writes else ():
            self._keep(number, patch)

    def _keep(self, number: int, patch: Patch) -> None:
        runs = self._open[number]
        last = runs.pop() if runs and runs[-1].nbytes < _LONGEST_RUN else Run(number, 0, [])
        assert isinstance(last.patches, list)
        last.patches.append(patch)
        runs.append(Run(number, last.nbytes + patch.nbytes, last.patches))

    def append(self, rows: Array, resizes: int) -> None:
        """Their place is not yet known."""
        before, last = self._rows[-1] if self._rows else (None, None)
        if before == resizes and isinstance(last, list):
            last.append(rows)
        else:
            self._rows.append((resizes, [rows]))
        self.appended[resizes] += len(rows)
        self._room.take(rows.nbytes + _OVERHEAD)

    def spill(self) -> None:
        self._split_points()
        put = self._room.put
        self._spilled += [
            run._replace(patches=put(run.patches)) for runs in self._open.values() for run in runs
        ]
        self._open.clear()
        self._rows = [(n, rows if isinstance(rows, Spilled) else put(rows)) for n, rows in self._rows]

    def runs(self, firsts: dict[int, int]) -> list[Run]:
        """All of them. `firsts` has the first row of this rank's appends, for each key of `appended`.

        The appends come first, since a write can reach their rows only after them and a resize.
        """
        appends, self._rows = self._rows[::-1], []
        writes = self._taken()
        while appends:
            resizes, held = appends.pop()
            parts = self._room.get(held)
            rows = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=parts[0].dtype)
            self._room.take(0 if isinstance(held, Spilled) else -rows.nbytes)
            self.add(Write.of_rows(firsts[resizes], rows, resizes))
            firsts[resizes] += len(rows)
        return self._taken() + writes

    def _taken(self) -> list[Run]:
        self._split_points()
        runs = [*self._spilled, *(run for runs in self._open.values() for run in runs)]
        self.clear()
        return runs
