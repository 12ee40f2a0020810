"""A dataset that grows, in a file of shared memory that every rank of one host has open."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Iterator
from typing import Self

import numpy as np

from dosna_like._base.copying import altered
from dosna_like._base.grid import Array, Region
from dosna_like.io import locks
from dosna_like.io.memory_maps import map_bytes
from dosna_like.storage import Layout, Ranks
from dosna_like_memory._memory_volume import MemoryVolume, allocate, check_room, shared_file

_HEAD = 64  # Bytes before the rows. The first eight hold the length.


class SharedRows(MemoryVolume):
    """The file never shrinks, so no mapping of it loses a page."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        super().__init__(layout)
        self._ranks, self._file, self._lock = ranks, shared_file(ranks), threading.Lock()
        self._row = math.prod(layout.shape[1:]) * layout.dtype.itemsize
        self._mapped = [np.empty(0, np.uint8)]
        """Shared with this volume at other lengths."""
        self._pid = os.getpid()
        ranks.first(lambda: len(self._make_room(layout.shape[0])))
        ranks.first(lambda: self._set_length(layout.shape[0]))

    def _rows(self, count: int) -> Array:
        if len(mapped := self._mapped[0]) < _HEAD + count * self._row:
            mapped = self._mapped[0] = map_bytes(self._file.fd, self._file.size(), writable=True)
        return np.ndarray((count, *self.layout.shape[1:]), self.layout.dtype, mapped.data, _HEAD)

    def _make_room(self, count: int) -> Array:
        size, needed = self._file.size(), _HEAD + count * self._row
        if needed > size:
            wanted = max(needed, size + size // 4)
            check_room(wanted - size, shared=True)
            allocate(self._file, wanted)
        return self._rows(count)

    def _set_length(self, length: int) -> None:
        self._mapped[0][:8].view(np.int64)[0] = length

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise RuntimeError("a forked worker cannot append to a dataset of the memory backend")
        with self._lock, locks.locked(self._file, 0):
            yield

    def current_length(self) -> int:
        self._rows(0)
        return int(self._mapped[0][:8].view(np.int64)[0])

    def at_length(self, length: int) -> Self:
        layout = dataclasses.replace(self.layout, shape=(length, *self.layout.shape[1:]))
        return altered(self, layout=layout)

    def append_rows(self, rows: Array) -> int:
        with self._alone():
            first = self.current_length()
            self._make_room(first + len(rows))[first:] = rows
            self._set_length(first + len(rows))
        return first

    def resize_rows(self, length: int) -> None:
        def resize() -> None:
            with self._alone():
                self.check_resize(length)
                self._make_room(length)[self.current_length() :] = self.layout.fillvalue
                self._set_length(length)

        self._ranks.first(resize)

    def as_array(self) -> Array:
        return self._rows(self.layout.shape[0])

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = self.as_array()[region]

    def write(self, region: Region, data: Array) -> None:
        self.as_array()[region] = data

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        np.copyto(self.as_array()[region], data, where=mask)

    def stamp(self) -> None:
        """Other ranks append at any time, so a resumed call compares the values."""
