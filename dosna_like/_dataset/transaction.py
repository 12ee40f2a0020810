"""`ds.writer()`: writes from all ranks, in any order, that show all at once."""

import itertools
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._comm.routing import all_to_all, running_total
from dosna_like._execute.job import Job
from dosna_like._execute.lookup import Lookup
from dosna_like._graph.conversions import converted_with_warning
from dosna_like._graph.patched import Patched, Write
from dosna_like._indexing.write import arranged
from dosna_like._plan.blocks import multiple_of
from dosna_like.base.grid import MIB, Array, Shape, Tiling, portion
from dosna_like.storage import Layout, Source

_HELD = 32 * MIB  # Of writes, before they are sorted by block and leave memory.
_OVERHEAD = 1024  # Bytes for each write that is held.
_PIECE = MIB  # The chunks of the log that all ranks read.


class DatasetWriter:
    """Takes writes inside `with ds.writer() as w:`, from any thread. There, `ds` has its old values."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blocks = Tiling(layout.shape, multiple_of(layout.chunks, layout, 2))
        self._held: list[list[Write]] = []
        self._nbytes, self._lock, self._pid = 0, threading.Lock(), os.getpid()
        self._runs = [np.empty((0, 3), np.int64)]
        self._spool = tempfile.SpooledTemporaryFile(_HELD, dir=os.environ.get("DOSNA_LIKE_SCRATCH"))  # noqa: SIM115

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

    def _hold(self, adds: bool, index: Any, values: Any) -> None:
        converted = converted_with_warning(values, self._layout.dtype, "a writer")
        selection, data = arranged(self._layout, index, converted if hasattr(values, "shape") else values)
        points = {axis: np.array(found) for axis, found in selection.points.items()}
        patch = Write(adds, selection._replace(points=points), np.array(data))
        with self._lock:
            if self._spool.closed or os.getpid() != self._pid:
                raise ValueError("a writer takes writes only within its with block, and in its own process")
            if not data.size:
                return
            if not (self._held and patch.continues(self._held[-1][0])):
                self._held.append([])
            self._held[-1].append(patch)
            self._nbytes += data.nbytes + sum(found.nbytes for found in points.values()) + _OVERHEAD
            if self._nbytes > _HELD:
                self._spill()

    def _spill(self) -> None:
        by_block: dict[int, list[bytes]] = defaultdict(list)
        for patches in self._held:
            for number, record in Write.joined(patches).records(self._blocks):
                by_block[number].append(record)
        runs = []
        for number, records in by_block.items():
            start = self._spool.tell()
            self._spool.writelines(records)
            runs.append((number, start, self._spool.tell()))
        self._runs.append(np.array(runs, np.int64).reshape(-1, 3))
        self._held, self._nbytes = [], 0

    def _applied_to(self, job: Job, source: Source) -> Source:
        """Collective. The ranks' writes go to scratch, in rank order, where every rank can read them."""
        old, new = self._layout, source.layout
        if new.dtype != old.dtype or new.shape[1:] != old.shape[1:] or new.shape[:1] < old.shape[:1]:
            raise ValueError("the dataset's shape or type has changed inside its writer's with block")
        with self._lock:
            self._spill()
            first, total = running_total(job.group, size := -(-self._spool.tell() // _PIECE) * _PIECE)
            log = Layout((total or _PIECE,), np.dtype(np.uint8), (_PIECE,), np.uint8(0))
            draft = job.scratch.draft(job.group, log)
            self._spool.seek(0)
            for start in range(first, first + size, _PIECE):
                piece = self._spool.read(_PIECE).ljust(_PIECE, b"\0")
                draft.write((slice(start, start + _PIECE),), np.frombuffer(piece, np.uint8))
            self._spool.close()
        runs = _by_block(job, np.add(np.concatenate(self._runs), (0, first, first)), self._blocks, new.shape)
        return Patched(source, job.scratch.finished(draft), runs.table, self._blocks.tile)


def _by_block(job: Job, runs: Array, blocks: Tiling, shape: Shape) -> Lookup:
    """Collective. For each block of the present shape, the start and the stop of its runs, in rank order."""
    group, count = job.group, len(Tiling(shape, blocks.tile))

    def split(rows: Array, firsts: Sequence[int]) -> list[Array]:
        rows = rows[rows[:, 0].argsort(kind="stable")]
        return [rows[a:b] for a, b in itertools.pairwise([*rows[:, 0].searchsorted(firsts), len(rows)])]

    parts = split(runs, [portion(count, rank, group.size).start for rank in range(group.size)])
    arrived = all_to_all(group, {rank: part for rank, part in enumerate(parts) if len(part)})
    own = split(np.concatenate([runs[:0], *arrived.values()]), portion(count, group.rank, group.size))
    return Lookup(job, count, [rows[:, 1:] for rows in own], 2)
