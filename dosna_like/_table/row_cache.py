"""The rows that a loader's pass keeps in memory, in one array for each column."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import ChunkCache, through
from dosna_like._indexing.read import Gathering
from dosna_like._table.ragged import Columns, Ragged, Values, as_array, masked, spanned, unchecked
from dosna_like.base.grid import Array, whole
from dosna_like.formats.watched import FileSource
from dosna_like.storage import Source


def kept_whole(source: Source, cache: ChunkCache) -> Source:
    """A user's uncompressed file as an array, if a pass has room: each short run would cost a system call."""
    if not cache.private or not isinstance(source, FileSource) or source.decodes:
        return through(source, cache)
    file, reader = source.file, source.reader()
    suits = file.kind == "foreign" and not file.remote and isinstance(reader, Gathering)
    kept = cache.reserve(reader, _Whole(reader)) if suits else None
    return kept.source() if kept else through(source, cache)


class _Whole:
    def __init__(self, reader: Source) -> None:
        self._reader, self.nbytes, self._lock = reader, reader.layout.nbytes, threading.Lock()

    def source(self) -> Source:
        with self._lock:
            if not isinstance(reader := self._reader, ArraySource):
                self._reader = ArraySource(reader.peek(whole(reader.layout.shape)))
        return self._reader


class RowCache:
    """Any thread may add rows and take them. Memory is used only as rows are added."""

    def __init__(self, length: int, row_bytes: float) -> None:
        self._length, self._count = length, 0
        self._places: Array | None = None
        """For each entry, one more than its place in the buffers, or 0."""
        self._buffers: dict[str, _Buffer] = {}
        self._lock = threading.Lock()
        self.nbytes = int(length * (row_bytes + np.min_scalar_type(length).itemsize))

    def missing(self, entries: Array) -> Array:
        return entries if self._places is None else entries[self._places.take(entries) == 0]

    def add(self, entries: Array, columns: Mapping[str, Values]) -> None:
        """`entries` are distinct. Another thread may have added some of them meanwhile."""
        with self._lock:
            if self._places is None:
                self._places = np.zeros(self._length, np.min_scalar_type(self._length))
            fresh = self._places.take(entries) == 0
            for name, values in columns.items():
                buffer = self._buffers.setdefault(name, _Buffer(self._length))
                buffer.append(values if fresh.all() else values[fresh])
            first, self._count = self._count, self._count + int(np.count_nonzero(fresh))
            self._places[entries[fresh]] = np.arange(first + 1, self._count + 1)

    def take(self, entries: Array) -> Columns:
        assert self._places is not None
        places = self._places.take(entries).astype(np.int64) - 1
        return {name: buffer.take(places) for name, buffer in self._buffers.items()}


class _Buffer:
    """The rows of one column, in the order of their arrival. For ragged rows, it holds their bounds."""

    def __init__(self, expected: int) -> None:
        self._expected, self._count = expected, 0
        self._array: Any = None
        self._inner: _Buffer | None = None
        self._missing: _Buffer | None = None

    def append(self, values: Values) -> None:
        if isinstance(values, Ragged):
            inner = self._inner = self._inner or _Buffer(0)
            offsets = values.offsets + inner._count
            inner.append(values.values)
            values = np.stack([offsets[:-1], offsets[1:]], axis=1)
        elif self._missing or np.ma.is_masked(values):
            missing = self._missing or _Buffer(self._expected)
            missing.append(np.zeros((self._count - missing._count, *values.shape[1:]), bool))
            missing.append(np.ma.getmaskarray(values))
            self._missing = missing
        old, stop = self._array, self._count + len(values)
        dtype = values.dtype if old is None or old.dtype == values.dtype else np.result_type(old, values)
        if old is None or stop > len(old) or dtype != old.dtype:  # A later part may have longer strings.
            larger = np.empty((self._expected or 2 * stop, *values.shape[1:]), dtype)
            if old is not None:
                larger[: self._count] = old[: self._count]
            self._array = larger
        self._array[self._count : stop], self._count = values, stop

    def take(self, places: Array) -> Values:
        found: Array = self._array.take(places, 0)
        if self._inner is None:
            return masked(found, np.asarray(self._missing.take(places))) if self._missing else found
        inner, offsets = spanned(found[:, 0], found[:, 1])
        return unchecked(self._inner.take(as_array(inner)), offsets)
