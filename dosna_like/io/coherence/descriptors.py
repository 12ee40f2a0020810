"""Descriptors of remote files: those that read what the server has, and those that also keep a cache."""

import contextlib
import errno
import functools
import hashlib
import itertools
import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dosna_like.base.grid import Array
from dosna_like.io.coherence.moments import PATIENCE, Moment
from dosna_like.io.coherence.mounts import PAGE, Client, client_of, is_remote
from dosna_like.io.coherence.names import GONE, exists, forget_absence, is_among, names_beside, renew_names
from dosna_like.io.descriptor import Descriptor, Signature, statx

_TRIES = 30
_QUIET = 2 * PATIENCE  # By then, every reader on this host has noticed a change and left the cache.


class Remote(Descriptor):
    """Reads pass by the page cache. Dropping it is not enough: the kernel keeps pages that are in use."""

    remote = True
    beside: list[str] | None = None
    """The names in its folder at the last `is_at`."""

    @classmethod
    def current(cls, path: str, flags: int) -> Self:
        """Open the file that has this name now. The folder is listed only if the first try looks wrong."""
        with contextlib.suppress(OSError):
            file = cls(path, flags & ~os.O_CREAT)
            # This also makes a client that opens lazily hold on to the file.
            if (file.glance() if cls.watched else file.status()).st_nlink:
                return file
        for attempt in itertools.count():
            present = exists(path)
            if not present and not flags & os.O_CREAT:
                break
            try:
                file = cls(path, flags & ~os.O_CREAT if present else flags | os.O_EXCL)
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

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        vars(self).pop("_direct", None)
        try:
            super().close(_close)
        except OSError as error:  # A file that another host has removed has nothing left to lose.
            if error.errno not in GONE:
                raise

    @functools.cached_property
    def client(self) -> Client:
        return client_of(os.path.dirname(self.path))

    def status(self) -> os.stat_result:
        """As the server has it. `fsync` renews a process's cache of it, and `statx` the kernel's."""
        if self.client is not Client.KERNEL:
            with contextlib.suppress(OSError):  # Read-only mounts may refuse. Writers find errors in `flush`.
                os.fsync(self.fd)
        statx(self.fd, ask_server=True)
        return os.fstat(self.fd)

    def glance(self) -> os.stat_result:
        """The same for a reader, with no sync where there is another way."""
        if self.client is Client.GLUSTER and os.fstat(self.fd).st_size > PAGE and self._direct:
            with contextlib.suppress(OSError):
                Remote._read_uncached(self, 0, 1)
                statx(self.fd, ask_server=True)
                return os.fstat(self.fd)
        return self.status()

    def length(self) -> int:
        """That of a file which never shrinks, as the server has it."""
        if self.client is Client.GLUSTER:
            with contextlib.suppress(OSError):
                if self.hole_from(cached := os.fstat(self.fd).st_size) is None:
                    return cached
        return self.status().st_size

    def hole_from(self, offset: int) -> int | None:
        """Where the next hole starts, or else the file ends. None if there is no byte at `offset`."""
        try:
            return os.lseek(self.fd, offset, os.SEEK_HOLE)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return None

    def renew(self, *neighbours: Descriptor) -> None:
        self._drop_kept_content()
        for file in (self, *neighbours):
            file.status()
            file.drop_cache()

    def _drop_kept_content(self) -> None:
        """A client that is a process may keep a small file's content with its name."""
        if self.client is not Client.KERNEL:
            renew_names(os.path.dirname(self.path))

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
            self.beside = names_beside(path)
            named = is_among(path, self.beside)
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
            return Descriptor(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_DIRECT)
        return None

    def _is_cached(self, end: int) -> bool:
        """Whether the cache can be trusted up to this byte."""
        return False

    def read(self, offset: int, count: int) -> bytes:
        try:
            if self._is_cached(offset + count):
                return Descriptor.read(self, offset, count)
            return self._read_uncached(offset, count).tobytes()
        except OSError as error:
            raise self.named(error) from None

    def read_into(self, offset: int, buffer: Array) -> None:
        try:
            if self._is_cached(offset + len(buffer)):
                return Descriptor.read_into(self, offset, buffer)
            found = self._read_uncached(offset, len(buffer))
        except OSError as error:
            raise self.named(error) if error.errno else error from None
        if len(found) < len(buffer):
            raise self.truncated(offset + len(buffer))
        buffer[:] = found

    def _read_uncached(self, offset: int, count: int) -> Array:
        if direct := self._direct:
            try:
                return _read_pages(direct, offset, count)
            except OSError as error:  # Some file systems take the flag, and then refuse the reads.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
                vars(self)["_direct"] = None
        return np.frombuffer(Descriptor.read(self, offset, count), np.uint8)


def _read_pages(direct: Descriptor, offset: int, count: int) -> Array:
    page = mmap.PAGESIZE
    lead = offset % page
    room = np.empty(-(-(lead + count) // page) * page + page, np.uint8)
    pages, done = room[-room.ctypes.data % page :][: len(room) - page], 0
    while done < lead + count and not done % page:
        if not (more := os.preadv(direct.fd, [pages[done:].data], offset - lead + done)):
            break
        done += more
    return pages[lead : min(done, lead + count)]


class _Locked(Remote):
    """A writer's. Its locks keep what it has read true, so it keeps the pages until it writes or renews."""

    _kept: tuple[tuple[range, Array], ...] = ()

    def _read_uncached(self, offset: int, count: int) -> Array:
        if count > PAGE:
            return super()._read_uncached(offset, count)
        end, page = offset + count, mmap.PAGESIZE
        found = next((kept for kept in self._kept if kept[0].start <= offset and end <= kept[0].stop), None)
        if not found:
            span = range(offset - offset % page, end + -end % page)
            found = span, super()._read_uncached(span.start, len(span))
            self._kept = (found, *self._kept[:7])
        return found[1][offset - found[0].start :][:count]

    def drop_cache(self) -> None:
        self._kept = ()
        super().drop_cache()

    def write(self, offset: int, *buffers: Any) -> None:
        self._kept = ()
        super().write(offset, *buffers)

    def resize(self, size: int) -> None:
        self._kept = ()
        super().resize(size)


class _Known(NamedTuple):
    """What the server last said of a file, and when."""

    state: Signature
    distrusted_until: float
    """0 while the cache is good."""
    asked: Moment


_remembered: dict[tuple[int, int], _Known] = {}
"""By device and inode, so that opening a file again keeps its cache."""


class Watched(Remote):
    """After a change it reads past the cache, until the file has been quiet for a while.

    Times of change are too coarse, so writers count their changes in the length of the file's sidecar. A
    length can be asked of the server, and passes through no page cache. It asks once in each collective call
    and once a second; if `eager`, also once in each read.
    """

    watched, eager = True, False
    _counter: Remote | None = None
    _known: _Known | None = None

    def size(self) -> int:
        self._ask_if_due()
        return super().size()

    def signature(self) -> Signature:
        count = self._ask_if_due().state[2]
        size, modified, _ = super().signature()
        return size, modified, count

    def renew(self, *neighbours: Descriptor) -> None:
        self._known = self._ask(self._known, thorough=not self._known)
        for file in neighbours:
            file.status()

    def read_each(self, offsets: Sequence[int], rows: Array) -> None:
        """The checks of a read cost more than its call, so they are made once."""
        with contextlib.suppress(OSError):  # The other way names the cause.
            if self._is_cached(max(offsets) + rows.shape[1]):
                calls = map(os.preadv, itertools.repeat(self.fd), zip(rows), offsets)
                if sum(calls) == rows.size:
                    return
        super().read_each(offsets, rows)

    def fetch(self, offset: int, count: int) -> None:
        """Advice to read ahead covers only 128 KiB a call, so the bytes are sent to nowhere."""
        with contextlib.suppress(OSError), Descriptor(os.devnull, os.O_WRONLY) as nowhere:
            if self._is_cached(offset):
                os.sendfile(nowhere.fd, self.fd, offset, count)

    def _read_uncached(self, offset: int, count: int) -> Array:
        found = super()._read_uncached(offset, count)
        if len(found) < count and (before := self._known):  # The file may have grown since we last asked.
            self.renew()
            if self._ask_if_due().state != before.state:
                return super()._read_uncached(offset, count)
        return found

    def named(self, error: OSError) -> OSError:
        if error.errno not in GONE:
            return super().named(error)
        return OSError(errno.ESTALE, f"another host has replaced or deleted {self.path}; open it again")

    def _is_cached(self, end: int) -> bool:
        known = self._ask_if_due()
        return not known.distrusted_until and end <= known.state[0]

    def _ask_if_due(self) -> _Known:
        """Threads may ask at the same time. Each acts on its own answer, and an older one is soon due."""
        known = self._known
        if known is None or not known.asked.holds(self.eager):
            known = self._known = self._ask(known, thorough=not (known and known.asked.holds(eager=False)))
        return known

    def _ask(self, known: _Known | None, thorough: bool) -> _Known:
        """Other programs do not count their changes, so a thorough question is also about the file itself."""
        asked, now = Moment.now(), time.monotonic()
        try:
            count = self._count(thorough)
            if known and self._counter and count == known.state[2] and not thorough:
                return known._replace(asked=known.asked._replace(read=asked.read))
            status = self.status() if known and count != known.state[2] else self.glance()
            state, key = (status.st_size, status.st_mtime_ns, count), (status.st_dev, status.st_ino)
            # A file that was never changed in place cannot have left old pages in the cache.
            before = known or _remembered.get(key) or _Known((*state[:2], 0), 0.0, asked)
            until = before.distrusted_until
            if state != before.state:
                self._drop_kept_content()
                self.drop_cache()
                until = now + _QUIET
            elif 0 < until < now:
                self.drop_cache()
                until = 0.0
        except OSError as error:
            raise self.named(error) from None
        if len(_remembered) > 1 << 16:
            _remembered.clear()
        known = _remembered[key] = _Known(state, until, asked)
        return known

    def _count(self, thorough: bool) -> int:
        with contextlib.suppress(OSError):  # Users' own files have no sidecar.
            if self._counter is None and thorough:
                path = sidecar_path(os.path.realpath(self.path))
                if self.eager or os.path.exists(path):
                    self._counter = Remote.current(path, os.O_RDONLY)
            if self._counter:
                return self._counter.length()
        return 0


def open_current(path: str, flags: int = os.O_RDONLY, *, through: bool = False) -> Descriptor:
    """Open a file that other hosts may have changed. After taking a lock, call `renew` or `is_at` on it.

    `through` is for a writer that holds locks. Each write then reaches the server before it returns. A client
    would otherwise send the last writes of a killed process after its locks had been freed.
    """
    if not is_remote(os.path.dirname(path)):
        return Descriptor(path, flags)
    file = _Locked.current(path, flags | os.O_DSYNC) if through else Remote.current(path, flags)
    if flags & os.O_RDWR:  # A client may write back all of a cached page, and not just the new bytes.
        file.drop_cache()
    return file


def was_beside(file: Descriptor, name: str) -> bool:
    """Whether a file's folder had this name at the file's last `is_at`, which spares a second listing."""
    if isinstance(file, Remote) and file.beside is not None:
        return name in file.beside
    return os.access(f"{file.path.rpartition('/')[0]}/{name}", os.F_OK)


def flush_path(path: str) -> None:
    """Hand other hosts a file, or the files of a folder, that another library has written."""
    if is_remote(os.path.dirname(path)):
        inside = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        for each in inside if os.path.isdir(path) else [path]:
            with Remote(each) as file:
                file.flush()


def open_watched(path: str, real_path: str, eager: bool) -> Descriptor:
    """Open a file that will be read for a long time. With `eager`, ranks may write to it between reads."""
    if not is_remote(os.path.dirname(real_path)):
        return Descriptor(path)
    file = Watched.current(path, os.O_RDONLY)
    file.eager = eager
    return file


@functools.lru_cache(1024)
def sidecar_path(path: str) -> str:
    """The hidden file beside a dataset's, which has its locks, its redo record and its count of changes."""
    folder, name = os.path.split(path)
    if len(os.fsencode(name)) > 240:
        name = hashlib.sha256(os.fsencode(name)).hexdigest() + ".h5"
    return os.path.join(folder, f".{name}.lock")


def count_change(sidecar: Descriptor) -> None:
    """Tell readers on other hosts of a change. The caller has locked and renewed the sidecar."""
    if sidecar.remote:
        sidecar.resize(sidecar.size() + 1)
        sidecar.flush()


def continue_count(old: Descriptor, new: Descriptor) -> None:
    """Carry the count of changes over to the sidecar of a file's new name. The caller holds both locks."""
    new.resize(max(old.status().st_size, new.status().st_size) + 1)
    new.flush()
