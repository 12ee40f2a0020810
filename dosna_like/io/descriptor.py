"""An open file, read and written by position.

A mapping goes with its descriptor, and all mappings take at most a quarter of `ulimit -v`. A file that is
larger than half of the free memory is read by position and with advice, which takes only its own bytes into
the page cache. A result of that size leaves the cache as soon as it is on the disk. Direct reads would lose
the cache's help with halos, and with files that do fit.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import KIB, MIB, Array

Signature: TypeAlias = tuple[int, int, int]
"""A file's length, its time of change, and its count of changes where it has one."""

_MOST_BUFFERS = 1024  # In one call, on Linux and macOS.
_EMPTY_PATH, _FORCE_SYNC, _BASIC, _BIRTH = 0x1000, 0x2000, 0x7FF, 0x800  # Of statx.
_START_WRITING = 2  # Of sync_file_range.
_ADVICE = 2 * MIB, 128 * KIB
"""Linux cuts the long one to a size that depends on the device, but not the short."""
libc = ctypes.CDLL(None, use_errno=True)


class Descriptor:
    """An open file, closed when the last reference to it goes."""

    fd = -1
    remote = False
    """Whether it lies on a network file system."""
    watched = False
    """Whether it does, and its `signature` follows the changes of other hosts."""
    write_behind = False
    """Whether the disk starts on what is written, so that a later `sync` has little to wait for."""
    drop_behind = False
    """Whether what has reached the disk then leaves the page cache, where it would push out the input."""
    _unstarted = _undropped = 0

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags, 0o666)

    def close(self, _close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _close(fd)

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def size(self) -> int:
        return os.lseek(self.fd, 0, os.SEEK_END)

    def status(self) -> os.stat_result:
        return os.fstat(self.fd)

    def signature(self) -> Signature:
        """What changes when the file does."""
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns, 0

    def is_at(self, path: str) -> bool:
        """Whether `path` still names this file."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except FileNotFoundError:
            return False

    def renew(self, *neighbours: "Descriptor") -> None:
        """Show what other hosts have flushed to this file, and to others in its folder."""

    def drop_cache(self) -> None:
        if sys.platform == "linux":
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        """Hand what was written here to the other hosts."""

    def sync(self) -> None:
        """Wait until what was written to this file is on the disk. A full disk may show only here."""
        try:
            os.fsync(self.fd)
        except OSError as error:
            raise self.named(error) from None

    def start_sync(self) -> None:
        self._unstarted, self._undropped = 0, self._undropped + self._unstarted
        if self.drop_behind and self._undropped >= 16 * MIB:
            self._undropped = 0
            self.drop_cache()
        if sys.platform == "linux":
            libc.sync_file_range(self.fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)

    def follow_name(self) -> None:
        """Hold the file by its present name, so that the one by which it was opened can go."""

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes: fewer only at the end of the file."""
        data = os.pread(self.fd, count, offset)
        while len(data) < count and (more := os.pread(self.fd, count - len(data), offset + len(data))):
            data += more
        return data

    def read_into(self, offset: int, buffer: Array) -> None:
        done = 0
        while done < len(buffer):
            count = os.preadv(self.fd, [buffer[done:].data], offset + done)
            if not count:
                raise self.truncated(offset + len(buffer))
            done += count

    def read_each(self, offsets: Sequence[int], rows: Array) -> None:
        """Fill each row of bytes from its own offset."""
        for offset, row in zip(offsets, rows, strict=True):
            self.read_into(offset, row)

    def read_ahead(self, runs: Iterable[tuple[int, int]]) -> None:
        """Start to bring exactly these runs into the page cache. Each is an offset and a length.

        Left to itself, the kernel reads around a miss, and has only one request under way.
        """
        for offset, length in runs if sys.platform == "linux" and self._is_cached(0) else ():
            for size in _ADVICE[length <= _ADVICE[1] :]:
                for done in range(0, length, size):
                    os.posix_fadvise(self.fd, offset + done, min(size, length - done), os.POSIX_FADV_WILLNEED)

    def _is_cached(self, end: int) -> bool:
        """Whether reads up to this byte go through the page cache."""
        return True

    def fetch(self, offset: int, count: int) -> None:
        """Bring bytes from the server into this host's cache."""

    def truncated(self, end: int) -> CorruptDataError:
        return CorruptDataError(f"{self.path} is truncated: it ends before byte {end}")

    def write(self, offset: int, *buffers: Any) -> None:
        """Write bytes, end to end. A full disk gives a short count first, and the error on the next try."""
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]
        try:
            while views:
                count = os.pwritev(self.fd, views[:_MOST_BUFFERS], offset)
                offset += count
                self._unstarted += count
                while views and count >= len(views[0]):
                    count -= len(views.pop(0))
                if count:
                    views[0] = views[0][count:]
        except OSError as error:
            raise self.named(error) from None
        if self.write_behind and self._unstarted >= MIB:
            self.start_sync()

    def resize(self, size: int) -> None:
        try:
            os.ftruncate(self.fd, size)
        except OSError as error:
            raise self.named(error) from None

    def named(self, error: OSError) -> OSError:
        return OSError(error.errno, error.strerror, self.path)


def statx(file: int | str, *, ask_server: bool = False) -> int:
    """The time at which a file was made, in nanoseconds, or 0 where that is not kept.

    With `ask_server`, the kernel first replaces the length and times that it has cached.
    """
    if sys.platform != "linux":
        return 0
    if not hasattr(libc, "statx"):
        if ask_server:
            raise OSError("a network file system needs statx, which this C library lacks; glibc 2.28 has it")
        return 0
    result = ctypes.create_string_buffer(256)
    fd, path = (file, b"") if isinstance(file, int) else (-100, os.fsencode(file))  # AT_FDCWD.
    if libc.statx(fd, path, _EMPTY_PATH | _FORCE_SYNC * ask_server, _BASIC | _BIRTH, result):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    given, seconds, nanoseconds = struct.unpack_from("=I76xqI", result)
    return int(seconds * 10**9 + nanoseconds) if given & _BIRTH else 0
