"""One rank's pass over an epoch: reading, transforming and placing the batch of any step."""

import contextlib
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.chunked import ChunkCache
from dosna_like._loader.batch import EXTRAS, Batch, check_room_for_extras, new_batch, transformed
from dosna_like._loader.devices import Placement, StreamSync, current_device, on_device
from dosna_like._loader.orders import Position, Shard, shard_of, step_count
from dosna_like._loader.prefetching import prefetched
from dosna_like._table import Table
from dosna_like._table.contents import ReadCost
from dosna_like._table.ragged import Rows, as_array, compose
from dosna_like.base import host
from dosna_like.base.grid import MIB

_SMALLEST_CACHE = 256 * MIB
"""For decoded chunks. It fills only as far as a pass decodes."""
_MOST_STEPS, _MOST_BYTES = 8, 8 * MIB
"""Of one read."""
_Ready = tuple[Batch, StreamSync]


class Settings(NamedTuple):
    table: Table
    batch_size: int
    last: str
    seed: int
    transform: Callable[[Batch], Any] | None
    placement: Placement | None
    prefetch: int
    workers: int
    extras: bool
    rank: int
    ranks: int


class Pass:
    """`order` has the epoch's rows, as positions in the table. A chunk shuffle has `lanes` on all ranks."""

    def __init__(self, settings: Settings, start: Position, order: Rows, lanes: int = 0) -> None:
        self.settings, self.start, self._order, table = settings, start, order, settings.table
        self.steps = range(start.step, step_count(len(order), settings.batch_size, settings.last))
        self.is_withdrawn = False
        """If it is withdrawn before its first batch, its iterator begins the next pass instead."""
        cost = table._contents.cost(table.columns) if len(order) else ReadCost()
        self._decodes, row_bytes, chunk_rows, _ = cost
        consecutive = isinstance(order, range) and isinstance(table._rows, range)
        self._reads_runs = consecutive and not self._decodes
        """Whether each step is a run of plain rows. That is read faster alone than gathered with others."""
        # Neighbouring steps need the same chunks, and waking a thread costs as much as a small read.
        step_bytes = max(1, row_bytes * settings.batch_size / settings.ranks)
        self._steps_per_read = max(1, min(_MOST_STEPS, int(_MOST_BYTES / step_bytes)))
        # The cache has room for the chunks that the lanes are in, and for those that they come to next.
        needed = 2.5 * (lanes / settings.ranks + 2) * chunk_rows * row_bytes
        self._cache = ChunkCache(max(_SMALLEST_CACHE, int(needed)))
        self._cache.reads_all = settings.ranks == 1 and 2 * len(order) > table._contents.length
        self._totals = {"rows": 0, "bytes": 0} | dict.fromkeys(("wait", "read", "transform", "transfer"), 0.0)
        self._stats_of_workers: dict[int, dict[str, float]] = {}
        self._lock = threading.Lock()
        chosen = settings.placement.cuda_index if settings.placement else None
        self._device = current_device() if chosen is None else chosen

    def batches(self) -> Generator[Batch, None, None]:
        """The batch of each step, ready for use on the caller's thread."""
        made = self._from_workers() if self.settings.workers and self.steps else self._from_threads()
        try:
            asked = time.perf_counter()
            for batch, sync in made:
                sync.complete()
                self._totals["wait"] += time.perf_counter() - asked
                self._totals["rows"] += len(batch._shard.valid)
                self._totals["bytes"] += batch._bytes_read
                yield batch
                asked = time.perf_counter()
        finally:
            made.close()
            self._cache.reset()

    def shard(self, step: int, rank: int) -> Shard:
        settings, count = self.settings, len(self._order)
        return shard_of(count, settings.batch_size, settings.last, step, rank, settings.ranks, self.start)

    def stats(self) -> dict[str, float]:
        own = {**self._totals, "chunks_decoded": self._cache.decoded}
        parts = [own, *self._stats_of_workers.values()]
        return {name: sum(part[name] for part in parts) for name in own}

    def _from_threads(self) -> Generator[_Ready, None, None]:
        threads, more_work = self.settings.prefetch, self.settings.transform or self.settings.placement

        def make(work: Batch | int) -> _Ready:
            if not more_work:
                return self._prepare(work), StreamSync()
            with on_device(self._device):
                return self._place(self._prepare(work))

        length = min(self._steps_per_read, len(self.steps))
        if not threads or length <= 1 or (more_work and self._reads_runs):
            yield from prefetched(make, self.steps, threads)
            return
        host.recycle_buffers()
        with contextlib.closing(prefetched(self._read_ahead, _split(self.steps, length), threads)) as reads:
            yield from prefetched(make, itertools.chain.from_iterable(reads), threads if more_work else 0)

    def _from_workers(self) -> Generator[_Ready, None, None]:
        from dosna_like._loader.workers import in_workers

        settings = self.settings

        def work(steps: range) -> Iterator[tuple[Batch, int, dict[str, float]]]:
            for step, read in zip(steps, self._read_ahead(steps), strict=True):
                if settings.transform:
                    _seed_generators(settings.seed, self.start.epoch, step, settings.rank)
                yield self._prepare(read), os.getpid(), self.stats()

        def finish(batch: Batch, worker: int, stats: dict[str, float]) -> _Ready:
            self._stats_of_workers[worker] = stats
            with on_device(self._device):
                return self._place(batch)

        # Long runs of steps save decoding, but the workers need several runs each to finish together.
        length = min(self._steps_per_read if self._decodes else 1, len(self.steps) // (8 * settings.workers))
        host.recycle_buffers()
        return in_workers(work, finish, _split(self.steps, max(1, length)), settings.workers)

    def _read(self, steps: Sequence[int]) -> list[Batch]:
        """Several steps in one read. Their batches are separate parts of the same arrays."""
        settings, table, started = self.settings, self.settings.table, time.perf_counter()
        shards = [self.shard(step, settings.rank) for step in steps]
        parts = [shard.positions() for shard in shards]
        positions = parts[0] if len(parts) == 1 else np.concatenate([as_array(part) for part in parts])
        rows = compose(table._rows, compose(self._order, positions))
        columns = table._contents.read(table._names, rows, 1, self._cache)
        index = np.array(as_array(compose(table._numbers, rows)))
        self._spent("read", started)
        key = settings.seed, self.start.epoch
        if len(shards) == 1:
            return [new_batch(columns, index, shards[0], *key)]
        edges = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
        return [
            new_batch({name: values[own] for name, values in columns.items()}, index[own], shard, *key)
            for shard, own in zip(shards, itertools.starmap(slice, edges), strict=True)
        ]

    def _read_ahead(self, steps: range) -> Sequence[Batch | int]:
        """The batches of several steps. After an error it returns the steps, so that each raises its own."""
        try:
            return [self._read([step])[0] for step in steps] if self._reads_runs else self._read(steps)
        except Exception:
            return steps

    def _prepare(self, work: Batch | int) -> Batch:
        """Transform a batch that has been read, or that of a step."""
        batch = work if isinstance(work, Batch) else self._read([work])[0]
        if transform := self.settings.transform:
            started = time.perf_counter()
            batch = transformed(batch, transform(batch))
            self._spent("transform", started)
        if self.settings.extras:
            check_room_for_extras(batch)
            batch.update({name: getattr(batch, name) for name in EXTRAS})
        return batch

    def _place(self, batch: Batch) -> _Ready:
        sync = StreamSync()
        if placement := self.settings.placement:
            started = time.perf_counter()
            placement.move(batch, sync)
            self._spent("transfer", started)
        sync.include(batch)
        return batch, sync

    def _spent(self, stage: str, started: float) -> None:
        with self._lock:
            self._totals[stage] += time.perf_counter() - started


def _split(steps: range, length: int) -> list[range]:
    return [steps[start : start + length] for start in range(0, len(steps), length)]


def _seed_generators(seed: int, epoch: int, step: int, rank: int) -> None:
    """Forked workers would all draw the same numbers from the global generators, and again in each epoch."""
    words = np.random.SeedSequence(seed, spawn_key=[epoch, step, rank]).generate_state(3).tolist()
    random.seed(words[0])
    np.random.seed(words[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(words[2])
