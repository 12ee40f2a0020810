"""Tables of integers that one rank makes, and that whichever rank gets a block may need."""

from collections.abc import Sequence

import numpy as np

from dosna_like._comm.routing import running_total
from dosna_like._execute.job import Job
from dosna_like._execute.stealing import owner_of
from dosna_like._graph.halo import read_block
from dosna_like.base.grid import KIB, Array, portion, rounded_up
from dosna_like.storage import Layout

_LARGEST_CHUNK = 128 * KIB  # Numbers.


class Lookup:
    """`count` numbered tables of int64, in the job's scratch. No rank holds or receives the others' tables.

    The scratch begins with a list for each rank, of where its tables start. The ranks' tables follow.
    """

    def __init__(self, job: Job, count: int, tables: Sequence[Array], columns: int, pooled: int = 0) -> None:
        """Collective. Each rank gives the tables of its `portion`. Up to `pooled` bytes stay in memory."""
        group = job.group
        self._count, self._size, self._columns = count, group.size, columns
        self._alone = tables if group.size == 1 else None
        if group.size == 1:
            return
        starts = np.cumsum([0, *(table.size for table in tables)])
        chunk = min(_LARGEST_CHUNK, max(1, group.fold(int(starts[-1]), max) // 8))
        self._stride = rounded_up(-(-count // group.size) + 1, chunk)
        before, total = running_total(group, own := rounded_up(int(starts[-1]), chunk))
        first = self._stride * group.size
        layout = Layout((first + total,), np.dtype(np.int64), (chunk,), np.int64(0))
        draft = job.scratch.draft(group, layout, layout.nbytes <= pooled and job.scratch.has_memory(group))
        with group.together():
            for start, length, parts in (
                (self._stride * group.rank, self._stride, [first + before + starts]),
                (first + before, own, [table.ravel() for table in tables]),
            ):
                if length:
                    padding = np.zeros(length - sum(map(len, parts)), np.int64)
                    draft.write((slice(start, start + length),), np.concatenate([*parts, padding]))
        self._numbers = job.scratch.finished(draft)

    def table(self, number: int) -> Array:
        if self._alone is not None:
            return self._alone[number]
        owner = owner_of(number, self._count, self._size)
        place = self._stride * owner + number - portion(self._count, owner, self._size).start
        start, stop = read_block(self._numbers, (slice(place, place + 2),)).tolist()
        found = read_block(self._numbers, (slice(start, stop),)) if start < stop else np.empty(0, np.int64)
        return found.reshape(-1, self._columns)
