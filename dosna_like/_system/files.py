"""Positioned reads and writes, memory maps, and open files within the process's limit."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import re
import resource
import sys
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dosna_like._errors import AlreadyExistsError, CorruptDataError
from dosna_like._grid import Array

_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_MOST_BUFFERS = 1024  # In one call, on Linux and macOS.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_POPULATE_WRITE = 23  # Since Linux 5.14.


class _Mapping:
    """Mapped bytes that last while an array refers to them. Unlike `mmap.mmap`, it holds no descriptor."""

    def __init__(self, fd: int, size: int, writable: bool) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, fd, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"data": (address, not writable), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_bytes(fd: int, size: int, *, writable: bool = False) -> Array:
    return np.asarray(_Mapping(fd, size, writable))


def populate(mapped: Array) -> bool:
    """Allocate a mapping's pages now, where a lack of room is no SIGBUS. False if that did not work."""
    if sys.platform != "linux":
        return False
    return not len(mapped) or not _libc.madvise(mapped.ctypes.data, len(mapped), _POPULATE_WRITE)


def is_remote(path: str) -> bool:
    """Whether a file may be on a network file system."""
    return file_system(os.path.realpath(os.path.dirname(path))) not in _LOCAL


@functools.lru_cache(1024)
def file_system(real_path: str) -> str:
    """The type of file system that holds a path without links, or "unknown"."""
    with contextlib.suppress(OSError):
        mounts = [line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
        kinds = {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), mount[1]): mount[2] for mount in mounts}
        for folder in (Path(real_path), *Path(real_path).parents):
            if str(folder) in kinds:
                return kinds[str(folder)]
    return "unknown"


class Descriptor:
    """An open file, closed when the last reference to it goes."""

    fd = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.fd = os.open(path, flags, 0o666)

    def close(self, _close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _close(fd)

    __del__ = close

    def __enter__(self) -> "Descriptor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def size(self) -> int:
        return os.lseek(self.fd, 0, os.SEEK_END)

    def is_at(self, path: str) -> bool:
        """Whether `path` still names this file."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except FileNotFoundError:
            return False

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
                raise CorruptDataError(
                    f"{self.path} is truncated: it ends before byte {offset + len(buffer)}"
                )
            done += count

    def write(self, offset: int, *buffers: Any) -> None:
        """Write bytes, end to end. A full disk gives a short count first, and the error on the next try."""
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]
        try:
            while views:
                count = os.pwritev(self.fd, views[:_MOST_BUFFERS], offset)
                offset += count
                while views and count >= len(views[0]):
                    count -= len(views.pop(0))
                if count:
                    views[0] = views[0][count:]
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def resize(self, size: int) -> None:
        try:
            os.ftruncate(self.fd, size)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None


class File:
    """A file that is read for a long time. It gives up its descriptor when too many others are open."""

    _recent: deque[weakref.ref["File"]] = deque()  # noqa: RUF012 (shared on purpose)

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._descriptor: Descriptor | None = None
        self._mapped: tuple[Descriptor, Array | None] | None = None
        self.real_path = os.path.realpath(path)
        self.file_system = file_system(os.path.dirname(self.real_path))
        self.on_nfs = self.file_system.startswith("nfs")
        self.open()

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.path,)

    def open(self) -> Descriptor:
        """The descriptor. Keep it while using its number: that is what holds it open."""
        descriptor = self._descriptor
        if descriptor is None:
            descriptor = self._descriptor = Descriptor(self.path)
            self._recent.append(weakref.ref(self, self._forget))
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            while len(self._recent) > (min(limit // 4, 4096) if limit > 0 else 4096):
                if oldest := self._recent.popleft()():
                    oldest._descriptor = oldest._mapped = None
        return descriptor

    @classmethod
    def _forget(cls, reference: weakref.ref["File"]) -> None:
        with contextlib.suppress(ValueError, IndexError, RuntimeError):  # Another thread got there first.
            cls._recent.remove(reference)

    def moved_to(self, path: str) -> None:
        self.path, self.real_path = path, os.path.realpath(path)
        self.open().path = path

    def signature(self) -> tuple[int, int, int]:
        """What changes when the file does."""
        descriptor = self._descriptor or self.open()
        status = os.fstat(descriptor.fd)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def mapping(self, end: int) -> Array | None:
        """The file's bytes, if the first `end` of them exist and can be touched without risk of SIGBUS."""
        descriptor, mapped = self._descriptor or self.open(), self._mapped
        if os.lseek(descriptor.fd, 0, os.SEEK_END) < end:
            return None
        if mapped is None or mapped[0] is not descriptor or (mapped[1] is not None and len(mapped[1]) < end):
            mapped = self._mapped = descriptor, self._map(descriptor)
        return mapped[1]

    def _map(self, descriptor: Descriptor) -> Array | None:
        status = os.fstat(descriptor.fd)
        # Reading a hole of a tmpfs file allocates a page, and there may be none left.
        sparse_in_memory = self.file_system == "tmpfs" and status.st_blocks * 512 < status.st_size
        if self.file_system not in _LOCAL or sparse_in_memory:
            return None
        try:
            return map_bytes(descriptor.fd, status.st_size)
        except OSError:  # The address space is limited; positioned reads still work.
            return None


def sync_path(path: str) -> None:
    with Descriptor(path) as descriptor:
        os.fsync(descriptor.fd)


def swap_into_place(draft: str, path: str) -> None:
    """Let two folders trade names: in one step where the system can, and else in three."""
    exchange, here = getattr(_libc, "renameat2", None), -100  # AT_FDCWD; the flag 2 is RENAME_EXCHANGE.
    if exchange is None or exchange(here, os.fsencode(draft), here, os.fsencode(path), 2):
        aside = f"{path}.replaced-{os.getpid()}"  # In plain sight, should a kill come between the steps.
        os.rename(path, aside)
        os.rename(draft, path)
        os.rename(aside, draft)


def move_into_place(draft: str, path: str, overwrite: bool) -> None:
    """Give a finished file its name in one step. Without `overwrite`, of two contenders only one wins."""
    taken = AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace it")
    if not overwrite:
        try:
            os.link(draft, path)
        except FileExistsError:
            raise taken from None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if os.path.lexists(path):  # There are no hard links here, so this is the best check.
                raise taken from None
        else:
            os.unlink(draft)
            return
    os.replace(draft, path)
