"""Reading and writing the chunks of a Zarr array, with many requests under way where each takes long."""

import functools
import math
import struct
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

import google_crc32c
import imagecodecs
import numpy as np

from dosna_like._graph.chunked import ChunkedSource, Prefetching
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import MIB, Array, Overlap, Region, Shape, at, extent
from dosna_like.base.spans import as_bytes, copy_rows
from dosna_like.base.threads import in_worker, overlapped
from dosna_like.io.blobs import Blobs
from dosna_like.io.coherence import Moment
from dosna_like.storage import Layout

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_REMEMBERED = 4096
_UNDER_WAY = 128 * MIB
_ABSENT = (1 << 64) - 1  # In a shard's index.


class Sharding(NamedTuple):
    grid: Shape
    """The chunks of a shard, along each axis."""
    at_end: bool
    checked: bool


@dataclass(frozen=True)
class Encoding:
    """How chunks are named and encoded, for the list of Zarr's codecs that we run ourselves."""

    tile: Shape
    dtype: np.dtype[Any]
    """In the stored byte order."""
    order: Shape | None
    """Of the stored axes, if they are transposed."""
    compressor: str | None
    settings: Mapping[str, Any]
    checked: bool
    """Whether a CRC-32C follows."""
    lead: tuple[str, ...]
    separator: str
    sharding: Sharding | None = None

    @property
    def writable(self) -> bool:
        plain = not self.order and not self.sharding and (self.lead, self.separator) == (("c",), "/")
        return plain and self.compressor in (None, "blosc", "gzip")

    def key(self, position: Shape) -> str:
        return self.separator.join([*self.lead, *map(str, position)]) or "0"

    def encode(self, tile: Array) -> bytes:
        if tile.dtype != self.dtype or not tile.flags.c_contiguous:
            tile, scattered = np.empty(tile.shape, self.dtype), tile.astype(self.dtype, copy=False)
            copy_rows(tile, scattered)
        data: Any = as_bytes(tile)
        settings = self.settings
        if self.compressor == "blosc":
            data = imagecodecs.blosc_encode(  # It shuffles by the size of the array's own items.
                data.view(f"V{self.dtype.itemsize}") if self.dtype.itemsize < 256 else data,
                settings["clevel"],
                compressor=settings["cname"],
                shuffle=_SHUFFLES.index(settings["shuffle"]),
                blocksize=settings.get("blocksize", 0),
                numthreads=1,
            )
        elif self.compressor == "gzip":
            data = imagecodecs.gzip_encode(data, settings["level"])
        return b"".join([data, struct.pack("<I", google_crc32c.value(data)) if self.checked else b""])

    def decode(self, stored: bytes) -> Array:
        """Raises ValueError or RuntimeError on damage."""
        data = _without_checksum(stored) if self.checked else np.frombuffer(stored, np.uint8)
        nbytes = math.prod(self.tile) * self.dtype.itemsize
        if self.compressor:
            data = np.frombuffer(DECOMPRESS[self.compressor](data, np.empty(nbytes, np.uint8)), np.uint8)
        if len(data) != nbytes:
            raise ValueError(f"it decodes to {len(data)} bytes instead of {nbytes}")
        if not self.order:
            return data.view(self.dtype).reshape(self.tile)
        cells = data.view(self.dtype).reshape([self.tile[axis] for axis in self.order])
        return cells.transpose(np.argsort(self.order))


def _without_checksum(stored: bytes) -> Array:
    data = np.frombuffer(stored, np.uint8)[:-4]
    if struct.pack("<I", google_crc32c.value(data)) != stored[-4:]:
        raise ValueError("its checksum is wrong")
    return data


def _blosc(data: Array, out: Array) -> Any:
    if len(data) < 16 or struct.unpack_from("<4xI4xI", data.data) != (len(out), len(data)):
        raise ValueError("its header gives the wrong size")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


DECOMPRESS: dict[str, Callable[[Array, Array], Any]] = {
    "blosc": _blosc,
    "gzip": lambda data, out: imagecodecs.gzip_decode(data, out=out),
    "zlib": lambda data, out: imagecodecs.deflate_decode(data, out=out),
    "zstd": lambda data, out: imagecodecs.zstd_decode(data, out=out),
    "lz4": lambda data, out: imagecodecs.lz4_decode(data[4:], out=out),  # Its length comes first.
}


class ZarrChunks(ChunkedSource, Prefetching):
    """Nothing cheap tells whether a chunk has changed, so the shared cache knows chunks by their content."""

    cacheable = False
    eager = False
    """True if ranks may write between any two reads."""

    def __init__(self, blobs: Blobs, layout: Layout, encoding: Encoding) -> None:
        super().__init__(layout, encoding.tile)
        self.blobs, self.encoding, self.in_flight = blobs, encoding, blobs.in_flight
        self._fetched: dict[int, tuple[Moment, object]] = {}
        """When each chunk of a server was last fetched, and its key in the cache; None if it is absent."""
        self._indexes: dict[str, tuple[Moment, str, Array]] = {}

    def check(self) -> None:
        """Raise if the array has gone, or another has taken its place."""

    def check_source(self) -> None:
        """After a chunk was found. A folder's name may have gone to another array, whose chunk that is."""
        if self.in_flight == 1:
            self.check()

    def key(self, number: int) -> str:
        return self.encoding.key(self._position(number))

    def _position(self, number: int) -> Shape:
        """Axis 0 has no bound, as it may have grown."""
        position = []
        for count in self.tiling.grid[:0:-1]:
            number, place = divmod(number, count)
            position.append(place)
        return (number, *position[::-1])[: len(self.tiling.grid)]

    def _fetch(self, number: int) -> bytes | None:
        """A chunk is absent only if its array is still there."""
        if sharding := self.encoding.sharding:
            stored = self._from_shard(number, sharding)
        else:
            blob = self.blobs.get(self.key(number))
            stored = blob.data if blob else None
        (self.check if stored is None else self.check_source)()
        return stored

    def _from_shard(self, number: int, sharding: Sharding) -> bytes | None:
        places = list(map(divmod, self._position(number), sharding.grid))
        key = self.encoding.key(tuple(outer for outer, _ in places))
        for _ in range(10):
            if not (found := self._index(number, key, sharding)):
                return None
            start, count = found[2][tuple(inner for _, inner in places)].tolist()
            if start == count == _ABSENT:
                return None
            if not 0 < count < start + count + 1 < 1 << 62:
                raise self.damaged(number, f"its shard's index claims {count} bytes at {start}")
            if (blob := self.blobs.get(key, start, count)) and blob.tag in (found[1], ""):
                return blob.data
            self._indexes.pop(key, None)
        raise OSError(f"{self.blobs.url}/{key} keeps changing while it is read")

    def _index(self, number: int, key: str, sharding: Sharding) -> tuple[Moment, str, Array] | None:
        if (known := self._indexes.get(key)) and known[0].holds(self.eager):
            return known
        now, size = Moment.now(), 16 * math.prod(sharding.grid) + 4 * sharding.checked
        if not (blob := self.blobs.get(key, -size * sharding.at_end, size)):
            return None
        try:
            data = _without_checksum(blob.data) if sharding.checked else np.frombuffer(blob.data, np.uint8)
            known = now, blob.tag, data.view("<u8").reshape(*sharding.grid, 2)
        except ValueError:
            raise self.damaged(number, "its shard's index is damaged") from None
        if self.blobs.remote:
            if len(self._indexes) > 64:
                self._indexes.clear()
            self._indexes[key] = known
        return known

    def damaged(self, number: int, reason: object) -> CorruptDataError:
        return CorruptDataError(f"cannot read chunk {self._position(number)} of {self.blobs.url}: {reason}")

    def decoded(self, number: int, stored: bytes | None) -> Array:
        try:
            tile = self._fill if stored is None else self.encoding.decode(stored)
            return tile.astype(self.layout.dtype, copy=False)
        except (ValueError, RuntimeError) as error:
            raise self.damaged(number, error) from None

    def decode(self, number: int, place: object) -> Array:
        return self.decoded(number, self._fetch(number))

    def tile(self, number: int, keep: bool = True) -> Array:
        cache, known = self.cache, None if self.cache.private else self._fetched.get(number)
        if known and known[0].holds(self.eager):
            found = self._fill if known[1] is None else cache.find(known[1])
            if found is not None:
                return found
        if cache.private or not keep:
            return super().tile(number, keep)
        now, stored = Moment.now(), self._fetch(number)
        key = None if stored is None else (self._token, number, _fingerprint(stored))
        found = cache.load(key, functools.partial(self.decoded, number, stored)) if key else self._fill
        if self.blobs.remote:
            if len(self._fetched) > _REMEMBERED:
                self._fetched.clear()
            self._fetched[number] = now, key
        return found

    def read_ahead(self, region: Region) -> None:
        for number in () if self.encoding.sharding else self.tiling.numbers(region).tolist():
            self.blobs.read_ahead(self.key(number))

    def prefetch(self, region: Region) -> None:
        overlapped(self.tile, self.tiling.numbers(region).tolist(), self.in_flight)

    def read_into(self, region: Region, out: Array) -> None:
        pieces = self.tiling.pieces(region)
        # A chunk that a long read uses up would only push useful ones out of the cache.
        streaming = len(pieces) > 1 or in_worker.get()

        def copy(piece: Overlap) -> None:
            number, inner, outer = piece
            keep = not (streaming and extent(inner) == extent(self.tiling[number]))
            copy_rows(at(out, outer), at(self.tile(number, keep), inner))

        if self.in_flight > 1:
            overlapped(copy, pieces, self.in_flight)
        else:
            for piece in pieces:
                copy(piece)


def _fingerprint(stored: bytes) -> tuple[int, int, int]:
    """A chunk may end in either of these checksums, and that one is then the same for any content."""
    return len(stored), imagecodecs.deflate_crc32(stored), google_crc32c.value(stored)


class ChunkWriter:
    """One rank's part in filling a new array. What goes to S3 is sent while the next blocks are computed."""

    def __init__(self, array: ZarrChunks) -> None:
        self._array, self._lock = array, threading.Lock()
        self._senders = futures.ThreadPoolExecutor(array.in_flight, "dosna_like")
        self._sending: set[futures.Future[None]] = set()
        self._most = max(2, min(2 * array.in_flight, _UNDER_WAY // array.layout.chunk_nbytes))

    def write(self, region: Region, data: Array) -> None:
        """Whole chunks."""
        array, layout = self._array, self._array.layout
        put = array.blobs.put_new if array.in_flight == 1 else self._send
        for number, inner, outer in array.tiling.pieces(region):
            tile = at(data, outer)
            if extent(inner) != layout.chunks:
                tile, inside = np.full(layout.chunks, layout.fillvalue, layout.dtype), tile
                tile[inner] = inside
            put(array.key(number), array.encoding.encode(tile))

    def _send(self, key: str, stored: bytes) -> None:
        with self._lock:
            if len(self._sending) >= self._most:
                for request in futures.wait(self._sending, return_when=futures.FIRST_COMPLETED).done:
                    request.result()  # One that has failed stays, so that `finish` raises too.
                    self._sending.remove(request)
            self._sending.add(self._senders.submit(self._array.blobs.put_new, key, stored))

    def finish(self) -> None:
        """Wait until all that this rank has written is stored."""
        self.close()
        for request in sorted(self._sending, key=futures.Future.cancelled):
            request.result()

    def close(self) -> None:
        """What was written is still stored, for a job that resumes, unless a request fails."""
        live = [request for request in self._sending if not request.cancelled()]  # The others never end.
        try:
            futures.wait(live, return_when=futures.FIRST_EXCEPTION)
        finally:
            self._senders.shutdown(cancel_futures=True)
