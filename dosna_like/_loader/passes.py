"""One rank's pass over an epoch: reading, transforming and placing the batch of any step."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dosna_like._grid import MIB
from dosna_like._loader.batch import Batch, new_batch, places_of, transformed
from dosna_like._loader.dealing import Hand, deal
from dosna_like._loader.devices import Placement
from dosna_like._loader.prefetching import prefetched
from dosna_like._loader.streams import Handover, current_device, on_device
from dosna_like._sources.chunked import ChunkCache
from dosna_like._table import Table
from dosna_like._table.ragged import Rows, Values, as_array, compose, nbytes_of

_Columns = dict[str, Values]
SMALLEST_CACHE = 256 * MIB
"""For decoded chunks. It fills only as far as a pass decodes."""


@dataclass(frozen=True)
class Settings:
    table: Table
    batch_size: int
    last: str
    seed: int
    transform: Callable[[Batch], Any] | None
    placement: Placement | None
    rank: int
    ranks: int


class Pass:
    """`order` has the epoch's rows, as positions in the table."""

    def __init__(self, settings: Settings, epoch: int, order: Rows, cache_size: int = SMALLEST_CACHE) -> None:
        self._settings, self._epoch, self._order = settings, epoch, order
        self.cache = ChunkCache(cache_size)
        self.rows = self.bytes = 0
        self.wait = 0.0
        self._seconds = dict.fromkeys(("read", "transform", "transfer"), 0.0)
        self._lock = threading.Lock()
        chosen = settings.placement.cuda_index if settings.placement else None
        self._device = current_device() if chosen is None else chosen

    def batches(self, steps: range, threads: int) -> Generator[tuple[Batch, int, Handover], None, None]:
        """Each step's batch, the bytes read for it, and the handover to complete before it is used."""
        span = self._steps_per_read() if threads and len(steps) > 1 else 1
        if span == 1:
            yield from prefetched(self._make, ((step, None) for step in steps), threads)
            return
        spans = (steps[start : start + span] for start in range(0, len(steps), span))
        with contextlib.closing(prefetched(self._read_ahead, spans, threads)) as reads:
            more_work = self._settings.transform or self._settings.placement
            yield from prefetched(
                self._make, itertools.chain.from_iterable(reads), threads if more_work else 0
            )

    def _steps_per_read(self) -> int:
        """Neighbouring steps need the same chunks, so threads with a step each would wait for each other."""
        settings = self._settings
        grain = settings.table._contents.grain(settings.table._names)
        nbytes = max(1, grain.row_bytes * settings.batch_size / settings.ranks)
        return max(1, min(8, int(8 * MIB / nbytes))) if grain.decodes else 1

    def _deal(self, step: int) -> tuple[Hand, Rows]:
        settings = self._settings
        hand = deal(len(self._order), settings.batch_size, settings.last, step, settings.rank, settings.ranks)
        places = places_of(hand) if hand.fillers else hand.places
        return hand, compose(settings.table._rows, compose(self._order, places))

    def _read(self, rows: Rows) -> _Columns:
        table, started = self._settings.table, time.perf_counter()
        try:
            return table._contents.read(table._names, rows, 1, self.cache)
        finally:
            self._spent("read", started)

    def _read_ahead(self, steps: range) -> list[tuple[int, _Columns | None]]:
        """Several steps in one read. Their batches are separate parts of the same arrays."""
        parts = [as_array(self._deal(step)[1]) for step in steps]
        try:
            columns = self._read(np.concatenate(parts))
        except Exception:  # Read a step at a time, the error comes at its own step.
            return [(step, None) for step in steps]
        edges = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
        return [
            (step, {name: values[start:stop] for name, values in columns.items()})
            for step, (start, stop) in zip(steps, edges, strict=True)
        ]

    def _make(self, work: tuple[int, _Columns | None]) -> tuple[Batch, int, Handover]:
        settings, (hand, rows) = self._settings, self._deal(work[0])
        columns = self._read(rows) if work[1] is None else work[1]
        batch = new_batch(columns, np.array(as_array(rows)), hand, settings.seed, self._epoch)
        nbytes = sum(map(nbytes_of, columns.values()))
        handover = Handover()
        if settings.transform or settings.placement:
            with on_device(self._device):
                batch = self._finished(batch, handover)
                handover.include(batch)
        return batch, nbytes, handover

    def _finished(self, batch: Batch, handover: Handover) -> Batch:
        settings = self._settings
        if settings.transform:
            started = time.perf_counter()
            batch = transformed(batch, settings.transform(batch))
            self._spent("transform", started)
        if settings.placement:
            started = time.perf_counter()
            settings.placement.move(batch, handover)
            self._spent("transfer", started)
        return batch

    def _spent(self, stage: str, started: float) -> None:
        seconds = time.perf_counter() - started
        with self._lock:
            self._seconds[stage] += seconds

    def stats(self) -> dict[str, float]:
        counts = {"rows": self.rows, "bytes": self.bytes, "chunks_decoded": self.cache.decoded}
        return {**counts, "wait": self.wait, **self._seconds}
