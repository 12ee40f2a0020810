"""Opening many files under one remote folder, each for one read, with no sync or listing for each."""

import contextlib
import os
import time

from dosna_like.io.coherence.descriptors import Remote
from dosna_like.io.coherence.moments import PATIENCE, Moment
from dosna_like.io.coherence.mounts import PAGE, Client, client_of
from dosna_like.io.coherence.names import Listings, renew_times
from dosna_like.io.descriptor import Descriptor

_REMEMBERED = 4096
_small_reads: dict[str, Moment] = {}
"""When each small file was last read from GlusterFS."""


class _Direct(Remote):
    """It is opened past the page cache from the start."""

    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_RDONLY | os.O_DIRECT)

    @property
    def _direct(self) -> Descriptor:
        return self

    def is_present(self, eager: bool) -> bool:
        """Whether the server still has it under a name, and as this client would read it."""
        if self.client is Client.KERNEL:
            return self.status().st_nlink > 0
        cached = os.fstat(self.fd)
        if cached.st_nlink != 1:  # Another name would keep it alive after it was replaced.
            return False
        if cached.st_size > PAGE:
            return self.glance().st_nlink == 1
        # The client keeps a small file's content for a second, which only a listing drops. Another program
        # may have rewritten it to the same length, and a collective call since must show that.
        before, now = _small_reads.get(self.path), Moment.now()
        if len(_small_reads) > _REMEMBERED:
            _small_reads.clear()
        _small_reads[self.path] = now
        if not eager and before and before.call != now.call and time.monotonic() < before.due + PATIENCE:
            return self.status().st_ctime_ns == cached.st_ctime_ns
        return self.hole_from(max(0, cached.st_size - 1)) == (cached.st_size or None)


class FolderReader:
    """With `eager`, other hosts may replace files between any two reads."""

    def __init__(self, top: str, eager: bool) -> None:
        self._top, self._eager, self._listings = top, eager, Listings(eager)
        self._asked: dict[str, Moment] = {}
        self._is_known = client_of(top) is not Client.OTHER

    def open(self, path: str) -> Descriptor:
        """Only a file that seems absent or replaced needs a listing."""
        if self._is_known:
            try:
                self._ask_about(os.path.dirname(path))
                if (file := _Direct(path)).is_present(self._eager):
                    return file
                self._listings.forget(os.path.dirname(path))
            except FileNotFoundError:
                if not self._is_listed(path):
                    raise
            except OSError:  # The other way mends it, or names the cause.
                pass
        return self.open_listed(path)

    def open_listed(self, path: str) -> Descriptor:
        """For a writer, who would lose data by a stale read."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            self._listings.names(os.path.dirname(path))
        return Remote.current(path, os.O_RDONLY)

    def _ask_about(self, folder: str) -> None:
        if not ((asked := self._asked.get(folder)) and asked.holds(self._eager)):
            asked = Moment.now()
            if not renew_times(folder):
                self._listings.names(folder)
            if len(self._asked) > _REMEMBERED:
                self._asked.clear()
            self._asked[folder] = asked

    def _is_listed(self, path: str) -> bool:
        """One listing answers for all that is missing from a folder, at any depth."""
        folder, name = os.path.split(path)
        if len(folder) > len(self._top) and not os.path.isdir(folder) and not self._is_listed(folder):
            return False
        try:
            return name in self._listings.names(folder)
        except PermissionError:  # A folder may be entered by those who cannot list it.
            return True
