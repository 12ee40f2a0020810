"""One rank's pass over an epoch: reading, transforming and placing the batch of any step."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dosna_like._formats.chunked import ChunkCache, current_cache
from dosna_like._grid import MIB
from dosna_like._loader.batch import Batch, new_batch, places_of, transformed
from dosna_like._loader.dealing import deal
from dosna_like._loader.devices import Placement
from dosna_like._table import Table
from dosna_like._table.ragged import Rows, as_array, compose, nbytes_of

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
        self._seconds = [0.0, 0.0, 0.0]
        self._lock = threading.Lock()

    def make(self, step: int) -> tuple[Batch, int]:
        """A step's batch, and the bytes read for it."""
        settings, table, started = self._settings, self._settings.table, time.perf_counter()
        hand = deal(len(self._order), settings.batch_size, settings.last, step, settings.rank, settings.ranks)
        rows = compose(table._rows, compose(self._order, places_of(hand) if hand.fillers else hand.places))
        token = current_cache.set(self.cache)
        try:
            columns = table._contents.read(table._names, rows, 1)
        finally:
            current_cache.reset(token)
        batch = new_batch(columns, np.array(as_array(rows)), hand, settings.seed, self._epoch)
        nbytes, read = sum(map(nbytes_of, columns.values())), time.perf_counter()
        changed = placed = read
        if settings.transform:
            batch = transformed(batch, settings.transform(batch))
            changed = placed = time.perf_counter()
        if settings.placement:
            settings.placement.move(batch)
            placed = time.perf_counter()
        with self._lock:
            self._seconds[0] += read - started
            self._seconds[1] += changed - read
            self._seconds[2] += placed - changed
        return batch, nbytes

    def stats(self) -> dict[str, float]:
        counts = {
            "rows": self.rows,
            "bytes": self.bytes,
            "chunks_decoded": self.cache.decoded,
            "wait": self.wait,
        }
        return counts | dict(zip(("read", "transform", "transfer"), self._seconds, strict=True))
