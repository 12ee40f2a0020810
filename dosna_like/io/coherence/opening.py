"""Descriptors of remote files, which read what the server has."""

import contextlib
import errno
import functools
import itertools
import mmap
import os
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from dosna_like._base.grid import Array
from dosna_like.io.coherence.mounts import is_remote
from dosna_like.io.coherence.names import GONE, exists, forget_absence, renew_names
from dosna_like.io.descriptor import Descriptor, statx

_TRIES = 30


class Remote(Descriptor):
    """Reads pass by the page cache. Dropping it is not enough: the kernel keeps pages that are in use."""

    remote = True

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        vars(self).pop("_direct", None)
        try:
            super().close(_close)
        except OSError as error:  # A file that another host has removed has nothing left to lose.
            if error.errno not in GONE:
                raise

    def status(self) -> os.stat_result:
        """As the server has it. `fsync` renews the client's idea of it, and `statx` the kernel's."""
        with contextlib.suppress(OSError):  # Read-only mounts may refuse it. Writers find errors in `flush`.
            os.fsync(self.fd)
        statx(self.fd, ask_server=True)
        return os.fstat(self.fd)

    def renew(self, *neighbours: Descriptor) -> None:
        renew_names(os.path.dirname(self.path))  # A client may keep a small file's content with its name.
        for file in (self, *neighbours):
            assert isinstance(file, Remote)
            file.status()
            file.drop_cache()

    def flush(self) -> None:
        self.sync()

    def follow_name(self) -> None:
        """NFS turns a name that is removed while it is open into a hidden one, which keeps its folder."""
        with contextlib.suppress(OSError), open_current(self.path) as named:
            if os.path.samestat(os.fstat(self.fd), os.fstat(named.fd)):
                os.dup2(named.fd, self.fd, inheritable=False)
                vars(self).pop("_direct", None)

    def is_at(self, path: str) -> bool:
        """Also renews this file, so that whoever holds a lock needs only this one call."""
        try:
            named = exists(path)
            status = self.status()
            self.drop_cache()
            return named and status.st_nlink > 0 and os.path.samestat(status, os.stat(path))
        except OSError as error:
            if error.errno not in GONE:
                raise
            return False

    @functools.cached_property
    def _direct(self) -> Descriptor | None:
        """None where the file system has no direct reads, or the file has lost its name."""
        with contextlib.suppress(OSError, AttributeError):
            direct = Descriptor(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_DIRECT)
            os.preadv(direct.fd, [mmap.mmap(-1, mmap.PAGESIZE)], 0)
            return direct
        return None

    def read(self, offset: int, count: int) -> bytes:
        return self.read_uncached(offset, count).tobytes()

    def read_into(self, offset: int, buffer: Array) -> None:
        found = self.read_uncached(offset, len(buffer))
        if len(found) < len(buffer):
            raise self.truncated(offset + len(buffer))
        buffer[:] = found

    def read_uncached(self, offset: int, count: int) -> Array:
        direct, page = self._direct, mmap.PAGESIZE
        if direct is None:
            return np.frombuffer(Descriptor.read(self, offset, count), np.uint8)
        lead = offset % page
        room = np.empty(-(-(lead + count) // page) * page + page, np.uint8)
        pages, done = room[-room.ctypes.data % page :][: len(room) - page], 0
        while done < lead + count and not done % page:
            if not (more := os.preadv(direct.fd, [pages[done:].data], offset - lead + done)):
                break
            done += more
        return pages[lead : min(done, lead + count)]


_R = TypeVar("_R", bound=Remote)


def open_remote(make: Callable[[str, int], _R], path: str, flags: int) -> _R:
    """Open the file that has this name now. The folder is listed only if the first try looks wrong."""
    with contextlib.suppress(OSError):
        file = make(path, flags & ~os.O_CREAT)
        if file.status().st_nlink:  # This also makes a client that opens lazily hold on to the file.
            return file
    for attempt in itertools.count():
        present = exists(path)
        if not present and not flags & os.O_CREAT:
            break
        try:
            file = make(path, flags & ~os.O_CREAT if present else flags | os.O_EXCL)
            file.status()
            return file
        except OSError as error:  # Another host has made or removed the name since the listing.
            nowhere = os.path.islink(path) if present else attempt >= 3  # A broken link, or no folder.
            if error.errno not in (*GONE, errno.EEXIST) or (error.errno == errno.ENOENT and nowhere):
                raise
            if attempt == _TRIES:
                raise OSError(errno.EIO, f"this host lists {path} but cannot open it: {error}") from None
            if present and attempt >= 2:
                forget_absence(path)
        time.sleep(0.01 * attempt)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def open_current(path: str, flags: int = os.O_RDONLY, *, through: bool = False) -> Descriptor:
    """Open a file that other hosts may have changed. After taking a lock, call `renew` or `is_at` on it.

    With `through`, each write reaches the server before it returns. A client would otherwise send the last
    writes of a killed process after its locks had been freed.
    """
    if not is_remote(os.path.dirname(path)):
        return Descriptor(path, flags)
    file = open_remote(Remote, path, flags | os.O_DSYNC * through)
    if flags & os.O_RDWR:  # A client may write back all of a cached page, and not just the new bytes.
        file.drop_cache()
    return file


def flush_path(path: str) -> None:
    """Hand other hosts a file, or the files of a folder, that another library has written."""
    if is_remote(os.path.dirname(path)):
        inside = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        for each in inside if os.path.isdir(path) else [path]:
            with Remote(each) as file:
                file.flush()
