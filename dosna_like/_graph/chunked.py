"""Sources that decode a chunk at a time, and the cache that they share."""

import functools
import math
import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import numpy as np

from dosna_like.base.grid import MIB, Array, Region, Shape, Tiling, at, extent
from dosna_like.base.threads import in_worker
from dosna_like.storage import Layout, Source, altered

_BATCH = MIB  # Of small tiles that are decoded together.
_ENTRY_COST = 512  # Bookkeeping per chunk, so that tiny chunks are bounded too.


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_S = TypeVar("_S", bound=Sized)


class ChunkCache:
    """Decoded chunks, least recently used first. Threads that want the same chunk decode it once."""

    def __init__(self, capacity: int, *, private: bool = True) -> None:
        self.capacity, self.private = capacity, private
        self.decoded = 0
        self.reads_all = False
        """True if its user will read most of every source, and no other host takes a share."""
        self.reset()

    def reset(self) -> None:
        self._chunks: OrderedDict[Hashable, Array] = OrderedDict()
        self._decoding: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()
        self._nbytes = 0
        self._reserved: dict[Hashable, Any] = {}
        self.notes: dict[Hashable, Array] = {}
        """Small things that sources keep until a reset."""

    def reserve(self, key: Hashable, wanted: _S) -> _S | None:
        """What is kept under `key` until a reset: `wanted` at first, or None if it leaves chunks no room."""
        with self._lock:
            if key not in self._reserved:
                taken = sum(each.nbytes for each in self._reserved.values() if each is not None)
                fits = taken + wanted.nbytes <= self.capacity * 7 // 8
                self._reserved[key] = wanted if fits else None
                self._nbytes += wanted.nbytes * fits
            found: _S | None = self._reserved[key]
        return found

    def find(self, key: Hashable) -> Array | None:
        try:
            self._chunks.move_to_end(key)
            return self._chunks[key]
        except KeyError:
            return None

    def count(self, chunks: int = 1) -> None:
        with self._lock:
            self.decoded += chunks

    def load(self, key: Hashable, decode: Callable[[], Array]) -> Array:
        with self._decoding.setdefault(key, threading.Lock()):
            try:
                chunk = self.find(key)
                if chunk is None:
                    chunk = decode()
                    self._add(key, chunk)
            finally:
                self._decoding.pop(key, None)
        return chunk

    def _add(self, key: Hashable, chunk: Array) -> None:
        with self._lock:
            self.decoded += 1
            if key not in self._chunks and chunk.nbytes <= self.capacity:
                self._chunks[key] = chunk
                self._nbytes += chunk.nbytes + _ENTRY_COST
                self._evict()

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            self._evict()

    def _evict(self) -> None:
        while self._nbytes > self.capacity and self._chunks:
            self._nbytes -= self._chunks.popitem(last=False)[1].nbytes + _ENTRY_COST


USUAL_CAPACITY = 128 * MIB
shared_cache = ChunkCache(USUAL_CAPACITY, private=False)
os.register_at_fork(after_in_child=shared_cache.reset)  # Another thread may have held its locks.


class Cached:
    """A capability of sources that decode chunks, or read from sources that may."""

    cache = shared_cache

    def through(self, cache: ChunkCache) -> Source:
        """This source for one burst of reads, with another cache."""
        other = altered(self, cache=cache)
        assert isinstance(other, Source)
        return other


class Prefetching(ABC):
    """A capability of sources whose `in_flight` may be above 1."""

    @abstractmethod
    def prefetch(self, region: Region) -> None:
        """Bring a region into the cache, for a read that is about to come."""


def through(source: Source, cache: ChunkCache) -> Source:
    """A pass over the data may bring a cache of its own, sized for its pattern and counting its decodes."""
    return source.through(cache) if isinstance(source, Cached) and cache is not source.cache else source


class ChunkedSource(Source, Cached):
    """Subclasses say where a stored tile is, and how to decode it."""

    decodes = True
    cacheable = True
    """False if a tile can change without `find` noticing. Only a private cache then keeps it."""

    def __init__(self, layout: Layout, tile: Shape | None = None) -> None:
        self.layout = layout
        self.tiling = Tiling(layout.shape, tile or layout.chunks)
        self._token = object()

    def find(self, number: int) -> Hashable | None:
        """What identifies a tile's present content, or None if it holds only the fill value."""
        return number

    @abstractmethod
    def decode(self, number: int, place: Any) -> Array:
        """The tile that `find` gave `place` for, at its full or its true size."""

    def decode_many(self, places: dict[int, Any], out: Array) -> None:
        """Tiles that follow each other along axis 0, into a contiguous array with room for full-size ones."""
        for room, (number, place) in zip(out.reshape(-1, *self.tiling.tile), places.items(), strict=True):
            tile = self._fill if place is None else self.decode(number, place)
            room[: len(tile)] = tile

    @property
    def _fill(self) -> Array:
        return np.broadcast_to(np.asarray(self.layout.fillvalue, self.layout.dtype), self.tiling.tile)

    def tile(self, number: int, keep: bool = True) -> Array:
        """A decoded tile, which the caller must not change."""
        place = self.find(number)
        if place is None:
            return self._fill
        cache, key = self.cache, (self._token, number, place)
        if (found := cache.find(key)) is not None:
            return found
        if cache.private or (keep and self.cacheable):
            return cache.load(key, lambda: self.decode(number, place))
        cache.count()
        return self.decode(number, place)

    def peek(self, region: Region) -> Array:
        if found := self.tiling.locate(region):
            return at(self.tile(found[0]), found[1])
        return super().peek(region)

    def read_into(self, region: Region, out: Array) -> None:
        numbers = self._small_tiles_within(region)
        if len(numbers) < 2:
            self._read_tiles(region, out)
            return
        start, stop, step = region[0].start, region[0].stop, self.tiling.tile[0]
        for low, high in ((start, numbers.start * step), (numbers.stop * step, stop)):
            if low < high:
                self._read_tiles((slice(low, high), *region[1:]), out[low - start : high - start])
        for first in numbers[:: self._at_once]:
            places = {n: self.find(n) for n in range(first, min(first + self._at_once, numbers.stop))}
            part = out[first * step - start :][: len(places) * step]
            if len(part) == len(places) * step and part.flags.c_contiguous:
                self.decode_many(places, part)
            else:
                self.decode_many(places, full := np.empty((len(places) * step, *part.shape[1:]), part.dtype))
                part[...] = full[: len(part)]
            self.cache.count(sum(place is not None for place in places.values()))

    def _small_tiles_within(self, region: Region) -> range:
        """Those of a column's tiles that a read uses up, if they are so small that the calls cost most."""
        tile = self.tiling.tile
        if self._at_once < 2 or self.cache.private or extent(region)[1:] != tile[1:]:
            return range(0)
        ends = region[0].stop == self.layout.shape[0]
        return range(-(-region[0].start // tile[0]), len(self.tiling) if ends else region[0].stop // tile[0])

    @functools.cached_property
    def _at_once(self) -> int:
        tiling = self.tiling
        is_column = self.decodes and tiling.shape and tiling.tile[1:] == tiling.shape[1:]
        return _BATCH // (math.prod(tiling.tile) * self.layout.dtype.itemsize) if is_column else 0

    def _read_tiles(self, region: Region, out: Array) -> None:
        pieces = self.tiling.pieces(region)
        # A tile that a long read uses up would only push useful ones out of the cache.
        streaming = len(pieces) > 1 or in_worker.get()
        all_whole = streaming and self.tiling.aligned(region)
        for number, inner, outer in pieces:
            keep = not (all_whole or (streaming and extent(inner) == self.tiling.tile))
            at(out, outer)[...] = self.tile(number, keep)[inner]
