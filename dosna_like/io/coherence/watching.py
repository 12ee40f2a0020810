"""Reading a remote file from the client's cache for as long as it does not change.

Times of change are too coarse to tell that, so writers count their changes in the length of the file's
sidecar. A length can be asked of the server, and passes through no page cache.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from dosna_like._base.grid import Array
from dosna_like.io.coherence import turns
from dosna_like.io.coherence.mounts import is_remote
from dosna_like.io.coherence.opening import Remote, open_remote
from dosna_like.io.descriptor import Descriptor, Signature

_QUIET = 2 * turns.PATIENCE  # By then, every reader on this host has noticed a change and left the cache.


@functools.lru_cache(1024)
def sidecar_path(path: str) -> str:
    """The hidden file beside a dataset's, which has its locks, its redo record and its count of changes."""
    folder, name = os.path.split(path)
    if len(os.fsencode(name)) > 240:
        name = hashlib.sha256(os.fsencode(name)).hexdigest() + ".h5"
    return os.path.join(folder, f".{name}.lock")


def count_change(sidecar: Descriptor) -> None:
    """Tell readers on other hosts of a change. The caller holds the lock on the sidecar's content."""
    if isinstance(sidecar, Remote):
        sidecar.resize(sidecar.status().st_size + 1)
        sidecar.flush()


def continue_count(old: Descriptor, new: Descriptor) -> None:
    """Carry the count of changes over to the sidecar of a file's new name. The caller holds both locks."""
    assert isinstance(old, Remote) and isinstance(new, Remote)
    new.resize(max(old.status().st_size, new.status().st_size) + 1)
    new.flush()


class _Known(NamedTuple):
    """What the server last said of a file, and when."""

    state: Signature
    distrusted_until: float
    """0 while the cache is good."""
    call: int = -1
    read: int = -1
    due: float = 0.0


_remembered: dict[tuple[int, int], _Known] = {}
"""By device and inode, so that opening a file again keeps its cache."""


class Watched(Remote):
    """After a change it reads past the cache, until the file has been quiet for a while.

    It asks the server once in each collective call and once a second; if `eager`, also once in each read.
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
            assert isinstance(file, Remote)
            file.status()

    def read(self, offset: int, count: int) -> bytes:
        try:
            if self._is_cached(offset + count):
                return Descriptor.read(self, offset, count)
            return self.read_uncached(offset, count).tobytes()
        except OSError as error:
            raise self.named(error) from None

    def read_into(self, offset: int, buffer: Array) -> None:
        try:
            (Descriptor if self._is_cached(offset + len(buffer)) else Remote).read_into(self, offset, buffer)
        except OSError as error:
            raise self.named(error) if error.errno else error from None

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

    def read_uncached(self, offset: int, count: int) -> Array:
        found = super().read_uncached(offset, count)
        if len(found) < count and (before := self._known):  # The file may have grown since we last asked.
            self.renew()
            if self._ask_if_due().state != before.state:
                return super().read_uncached(offset, count)
        return found

    def named(self, error: OSError) -> OSError:
        if error.errno not in (errno.ESTALE, errno.ENOENT):
            return super().named(error)
        return OSError(errno.ESTALE, f"another host has replaced or deleted {self.path}; open it again")

    def _is_cached(self, end: int) -> bool:
        known = self._ask_if_due()
        return not known.distrusted_until and end <= known.state[0]

    def _ask_if_due(self) -> _Known:
        """Threads may ask at the same time. Each acts on its own answer, and an older one is soon due."""
        known = self._known
        if known is None or known.call != turns.call or time.monotonic() > known.due:
            known = self._known = self._ask(known, thorough=True)
        elif self.eager and known.read != turns.read:
            known = self._known = self._ask(known, thorough=False)
        return known

    def _ask(self, known: _Known | None, thorough: bool) -> _Known:
        """Other programs do not count their changes, so a thorough question is also about the file itself."""
        call, read, now = turns.call, turns.read, time.monotonic()
        try:
            count = self._count(thorough)
            if known and self._counter and count == known.state[2] and not thorough:
                return known._replace(read=read)
            status = self.status()
            state, key = (status.st_size, status.st_mtime_ns, count), (status.st_dev, status.st_ino)
            # A file that was never changed in place cannot have left old pages in the cache.
            before = known or _remembered.get(key) or _Known((*state[:2], 0), 0.0)
            until = before.distrusted_until
            if state != before.state:
                super().renew()
                until = now + _QUIET
            elif 0 < until < now:
                self.drop_cache()
                until = 0.0
        except OSError as error:
            raise self.named(error) from None
        if len(_remembered) > 1 << 16:
            _remembered.clear()
        known = _remembered[key] = _Known(state, until, call, read, now + turns.PATIENCE)
        return known

    def _count(self, thorough: bool) -> int:
        with contextlib.suppress(OSError):  # Users' own files have no sidecar.
            if self._counter is None and thorough:
                path = sidecar_path(os.path.realpath(self.path))
                if self.eager or os.path.exists(path):
                    self._counter = open_remote(Remote, path, os.O_RDONLY)
            if self._counter:
                return self._counter.status().st_size
        return 0


def open_watched(path: str, real_path: str, eager: bool) -> Descriptor:
    """Open a file that will be read for a long time. With `eager`, ranks may write to it between reads."""
    if not is_remote(os.path.dirname(real_path)):
        return Descriptor(path)
    file = open_remote(Watched, path, os.O_RDONLY)
    file.eager = eager
    return file
