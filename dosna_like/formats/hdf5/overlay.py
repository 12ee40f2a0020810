"""A file object for h5py whose writes stay in memory.

Through it HDF5 takes no locks, shares no cache with the user's own handles, and cannot tear a file.
"""

import contextlib
import io
import signal
import threading
from collections.abc import Iterator
from typing import Any

from dosna_like.formats.hdf5.structure import Read

_REPEATS = 20  # A chunk that is being filled may differ each time.


class Overlay(io.RawIOBase):
    """Reads as the bytes underneath, with the writes so far on top and zeros past the end."""

    def __init__(self, read: Read = lambda offset, count: b"", size: int = 0) -> None:
        self._read, self.size = read, size
        self.short_reads = 0
        """How many reads the bytes underneath ended too early for."""
        self._position = 0
        self._writes: list[tuple[int, bytes]] = []

    def get(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes, as `os.pread` gives them."""
        count = max(0, min(count, self.size - offset))
        data = self._read(offset, count) if count else b""
        self.short_reads += len(data) < count
        data = data.ljust(count, b"\0")
        for start, written in self._writes:
            low, high = max(start, offset), min(start + len(written), offset + count)
            if low < high:
                data = data[: low - offset] + written[low - start : high - start] + data[high - offset :]
        return data

    def steady(self) -> None:
        """Read everything until it comes twice alike, since a read that meets a write can get half of it."""
        read = self._read

        def repeated(offset: int, count: int) -> bytes:
            data = read(offset, count)
            for _ in range(_REPEATS):
                before, data = data, read(offset, count)
                if data == before:
                    break
            return data

        self._read = repeated

    def put(self, offset: int, data: bytes) -> None:
        self._writes.append((offset, data))
        self.size = max(self.size, offset + len(data))

    def changes(self) -> list[tuple[int, bytes]]:
        """The outcome of all writes, as disjoint (offset, bytes), ascending."""
        spans: list[list[int]] = []
        for start, data in sorted(self._writes):
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], start + len(data))
            else:
                spans.append([start, start + len(data)])
        return [(start, self.get(start, stop - start)) for start, stop in spans]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self.get(self._position, len(view)).ljust(len(view), b"\0")
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        self.put(self._position, data)
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        """Only ever grows: what lies past HDF5's idea of the end may be another rank's chunks."""
        self.size = max(self.size, size or 0)
        return self.size


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """HDF5 takes an exception in a callback for a failed read, and reports damage that is not there."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, None)
