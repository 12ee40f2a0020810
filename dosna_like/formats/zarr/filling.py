"""Filling a new Zarr array, in whole chunks."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from dosna_like._base.grid import MIB, Array, Region, at, extent
from dosna_like.formats.zarr.chunks import ZarrChunks
from dosna_like.formats.zarr.encoding import Document, encoding_of
from dosna_like.io.blobs import Blobs
from dosna_like.storage import Layout

_UNDER_WAY = 128 * MIB


class ChunkFiller:
    """One rank's part. What goes to S3 is sent by threads of its own, while the next blocks are computed."""

    def __init__(self, blobs: Blobs, layout: Layout, document: Document) -> None:
        encoding = encoding_of(document, layout.dtype)
        assert encoding
        self.chunks = ZarrChunks(blobs, layout, encoding)
        """They can be read once every rank has flushed."""
        self._senders: ThreadPoolExecutor | None = None
        self._room = threading.Semaphore(max(2, min(2 * blobs.in_flight, _UNDER_WAY // layout.chunk_nbytes)))
        self._lock, self._failures = threading.Lock(), list[BaseException]()

    def write(self, region: Region, data: Array) -> None:
        chunks, layout = self.chunks, self.chunks.layout
        for number, inner, outer in chunks.tiling.pieces(region):
            tile = at(data, outer)
            if extent(inner) != layout.chunks:
                tile, inside = np.full(layout.chunks, layout.fillvalue, layout.dtype), tile
                tile[inner] = inside
            put = chunks.blobs.put_new if chunks.in_flight == 1 else self._send
            put(chunks.key(number), chunks.encoding.encode(tile))

    def _send(self, key: str, stored: bytes) -> None:
        self._raise_failure()
        self._room.acquire()
        with self._lock:
            self._senders = self._senders or ThreadPoolExecutor(self.chunks.in_flight, "dosna_like")
            self._senders.submit(self.chunks.blobs.put_new, key, stored).add_done_callback(self._sent)

    def _sent(self, request: Future[None]) -> None:
        if not request.cancelled() and (error := request.exception()):
            self._failures.append(error)
        self._room.release()

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    def flush(self) -> None:
        """Wait until all that this rank has written is stored."""
        self.close()
        self._raise_failure()

    def close(self) -> None:
        senders, self._senders = self._senders, None
        if senders:
            senders.shutdown(cancel_futures=bool(self._failures))
