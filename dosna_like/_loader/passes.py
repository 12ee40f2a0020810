"""One rank's pass over an epoch: reading, transforming and placing the batch of any step."""

import contextlib
import itertools
import random
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dosna_like._base.grid import MIB
from dosna_like._graph.chunked import ChunkCache
from dosna_like._loader.batch import Batch, add_extras, new_batch, transformed
from dosna_like._loader.devices import Placement
from dosna_like._loader.prefetching import prefetched
from dosna_like._loader.sharding import Position, Shard, shard_of
from dosna_like._loader.streams import StreamSync, current_device, on_device
from dosna_like._table.columns import Grain
from dosna_like._table.ragged import Rows, as_array, compose, nbytes_of
from dosna_like._table.row_reader import RowReader

_SMALLEST_CACHE = 256 * MIB
"""For decoded chunks. It fills only as far as a pass decodes."""
_MOST_STEPS, _MOST_BYTES = 8, 8 * MIB
"""Of one read."""


@dataclass(frozen=True)
class Settings:
    reader: RowReader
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


class _Ready(NamedTuple):
    batch: Batch
    nbytes: int
    """Of the columns as they were read."""
    sync: StreamSync


class Pass:
    """`order` has the epoch's rows, as positions in the table. This rank has `lanes` of a chunk shuffle."""

    def __init__(self, settings: Settings, start: Position, order: Rows, lanes: float = 0) -> None:
        self._settings, self._start, self._epoch, self._order = settings, start, start.epoch, order
        self._grain = settings.reader.grain() if len(order) else Grain(False, 0, 1)
        consecutive = isinstance(order, range) and isinstance(settings.reader.entries, range)
        self._reads_runs = consecutive and not self._grain.decodes
        """Whether each step is a run of plain rows. That is read faster alone than gathered with others."""
        # The cache has room for the chunks that the lanes are in, and for those that they come to next.
        needed = 2.5 * (lanes + 2) * self._grain.rows * self._grain.row_bytes
        self._cache = ChunkCache(max(_SMALLEST_CACHE, int(needed)))
        self._cache.reads_all = settings.ranks == 1 and 2 * len(order) > settings.reader.entry_count
        self._totals = {"rows": 0, "bytes": 0} | dict.fromkeys(("wait", "read", "transform", "transfer"), 0.0)
        self._stats_of_workers: dict[int, dict[str, float]] = {}
        self._lock = threading.Lock()
        chosen = settings.placement.cuda_index if settings.placement else None
        self._device = current_device() if chosen is None else chosen

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        """The batch of each step, ready for use on the caller's thread."""
        made = self._from_workers(steps) if self._settings.workers else self._from_threads(steps)
        try:
            asked = time.perf_counter()
            for batch, nbytes, sync in made:
                sync.complete()
                self._totals["wait"] += time.perf_counter() - asked
                self._totals["rows"] += len(batch._shard.valid)
                self._totals["bytes"] += nbytes
                yield batch
                asked = time.perf_counter()
        finally:
            made.close()
            self._cache.reset()

    def shard(self, step: int, rank: int | None = None) -> Shard:
        """This rank's part of a step, or that of another."""
        settings, count = self._settings, len(self._order)
        rank = settings.rank if rank is None else rank
        return shard_of(count, settings.batch_size, settings.last, step, rank, settings.ranks, self._start)

    def stats(self) -> dict[str, float]:
        own = {**self._totals, "chunks_decoded": self._cache.decoded}
        parts = [own, *self._stats_of_workers.values()]
        return {name: sum(part[name] for part in parts) for name in own}

    def _from_threads(self, steps: range) -> Generator[_Ready, None, None]:
        settings, threads = self._settings, self._settings.prefetch
        length = self._steps_per_read() if threads and len(steps) > 1 else 1
        more_work = settings.transform or settings.placement
        if length == 1 or (more_work and self._reads_runs):
            yield from prefetched(self._make, steps, threads)
            return
        _raise_trim_threshold()
        with contextlib.closing(prefetched(self._read_ahead, _split(steps, length), threads)) as reads:
            yield from prefetched(
                self._make, itertools.chain.from_iterable(reads), threads if more_work else 0
            )

    def _from_workers(self, steps: range) -> Generator[_Ready, None, None]:
        """Each worker has a thread here, which copies its batches out of shared memory and places them."""
        from dosna_like._loader.workers import Workers

        if not steps:
            return
        # Long runs of steps save decoding, but the workers need several runs each to finish together.
        longest = self._steps_per_read() if self._grain.decodes else 1
        spans = _split(steps, max(1, min(longest, len(steps) // (8 * self._settings.workers))))
        count = min(self._settings.workers, len(spans))

        def receive(number: int) -> list[_Ready | BaseException]:
            worker = number % count
            received: list[_Ready | BaseException] = []
            try:
                for _ in spans[number]:
                    batch, nbytes, self._stats_of_workers[worker] = workers.receive(worker)
                    with on_device(self._device):
                        received.append(_Ready(batch, nbytes, self._place(batch)))
            except BaseException as error:  # It is raised at its own step.
                received.append(error)
            return received

        _raise_trim_threshold()
        with contextlib.closing(Workers()) as workers:
            workers.start(self._work(spans[worker::count]) for worker in range(count))
            with contextlib.closing(
                prefetched(receive, range(len(spans)), count, workers.cancel)
            ) as received:
                for each in itertools.chain.from_iterable(received):
                    if isinstance(each, BaseException):
                        raise each
                    yield each

    def _work(self, spans: Sequence[range]) -> Iterator[tuple[Batch, int, dict[str, float]]]:
        """In a worker: each batch, the bytes read for it, and the worker's statistics so far."""
        settings = self._settings
        for span in spans:
            for step, work in zip(span, self._read_ahead(span), strict=True):
                if settings.transform:
                    _seed_generators(settings.seed, self._epoch, step, settings.rank)
                yield *self._prepare(work), self.stats()

    def _steps_per_read(self) -> int:
        """Neighbouring steps need the same chunks, and waking a thread costs as much as a small read."""
        settings = self._settings
        nbytes = max(1, self._grain.row_bytes * settings.batch_size / settings.ranks)
        return max(1, min(_MOST_STEPS, int(_MOST_BYTES / nbytes)))

    def _read(self, steps: Sequence[int]) -> list[Batch]:
        """Several steps in one read. Their batches are separate parts of the same arrays."""
        settings, started = self._settings, time.perf_counter()
        shards = [self.shard(step) for step in steps]
        parts = [shard.positions() for shard in shards]
        positions = parts[0] if len(parts) == 1 else np.concatenate([as_array(part) for part in parts])
        entries = compose(settings.reader.entries, compose(self._order, positions))
        try:
            columns, index = settings.reader.read(entries, self._cache), settings.reader.index(entries)
        finally:
            self._spent("read", started)
        key = settings.seed, self._epoch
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
            if self._reads_runs:
                return [self._read([step])[0] for step in steps]
            return self._read(steps)
        except Exception:
            return steps

    def _make(self, work: Batch | int) -> _Ready:
        if not (self._settings.transform or self._settings.placement):
            return _Ready(*self._prepare(work), StreamSync())
        with on_device(self._device):
            batch, nbytes = self._prepare(work)
            return _Ready(batch, nbytes, self._place(batch))

    def _prepare(self, work: Batch | int) -> tuple[Batch, int]:
        """Transform a batch that has been read, or that of a step. The bytes read for it come with it."""
        settings, batch = self._settings, work if isinstance(work, Batch) else self._read([work])[0]
        nbytes = sum(map(nbytes_of, batch.values()))
        if settings.transform:
            started = time.perf_counter()
            batch = transformed(batch, settings.transform(batch))
            self._spent("transform", started)
        if settings.extras:
            add_extras(batch)
        return batch, nbytes

    def _place(self, batch: Batch) -> StreamSync:
        sync = StreamSync()
        if placement := self._settings.placement:
            started = time.perf_counter()
            placement.move(batch, sync)
            self._spent("transfer", started)
        sync.include(batch)
        return sync

    def _spent(self, stage: str, started: float) -> None:
        seconds = time.perf_counter() - started
        with self._lock:
            self._totals[stage] += seconds


def _split(steps: range, length: int) -> list[range]:
    return [steps[start : start + length] for start in range(0, len(steps), length)]


def _raise_trim_threshold() -> None:
    """Let the allocator keep a freed batch's pages for the next one, which would else fault them in again.

    Glibc returns free memory to the system once there is twice as much as the largest block freed so far.
    This block is never touched, so it costs no memory.
    """
    np.empty(2 * _MOST_BYTES, np.uint8)


def _seed_generators(seed: int, epoch: int, step: int, rank: int) -> None:
    """Forked workers would all draw the same numbers from the global generators, and again in each epoch."""
    words = np.random.SeedSequence(seed, spawn_key=[epoch, step, rank]).generate_state(3).tolist()
    random.seed(words[0])
    np.random.seed(words[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(words[2])
