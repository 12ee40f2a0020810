"""Opening many files under one remote folder, each for one read, with no sync or listing for each."""

import contextlib
import os
import time

from dosna_like.io.coherence.descriptors import Remote
from dosna_like.io.coherence.moments import PATIENCE, Moment
from dosna_like.io.coherence.mounts import PAGE, Client, client_of
from dosna_like.io.coherence.names import Listings, renew_times
from dosna_like.io.descriptor import Descriptor

_REMEMBERED = 1 << 14
_MOST_SYNCS = 16  # In one collective call. For more files, a listing is likely to cost less.
_opened: dict[str, tuple[Moment, int]] = {}
"""When each file was last opened on GlusterFS, and its time of change then."""


class _Direct(Remote):
    """It is opened past the page cache from the start."""

    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_RDONLY | os.O_DIRECT)

    @property
    def _direct(self) -> Descriptor:
        return self


class FolderReader:
    """With `eager`, other hosts may replace files between any two reads."""

    def __init__(self, top: str, eager: bool) -> None:
        self._top, self._eager, self._listings = top, eager, Listings(eager)
        self._asked: dict[str, Moment] = {}
        self._client, self._syncs = client_of(top), (0, 0)
        """The number of a collective call, and of the syncs in it."""

    def open(self, path: str) -> Descriptor:
        """Only a file that seems absent or replaced needs a listing."""
        if self._client is not Client.OTHER:
            try:
                self._ask_about(os.path.dirname(path))
                if file := (self._on_gluster if self._client is Client.GLUSTER else _if_named)(path):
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

    def _on_gluster(self, path: str) -> Descriptor | None:
        """The client keeps a name for a second or two, and with it the content of a small file.

        Our writers replace files, which the server shows. Other programs may also move or rewrite one.
        """
        file, now = _Direct(path), Moment.now()
        cached = os.fstat(file.fd)
        then, changed = _recall(path, now, cached.st_ctime_ns)
        if cached.st_nlink != 1:  # Another name would keep it alive after it was replaced.
            return None
        if cached.st_size > PAGE:
            found = file.glance()
        elif self._eager or then.call == now.call:
            return file if _has_length(file, cached.st_size) else None
        else:
            self._syncs = now.call, 1 + self._syncs[1] * (self._syncs[0] == now.call)
            if self._syncs[1] > _MOST_SYNCS:
                self._listings.names(os.path.dirname(path))
                return self._on_gluster(path)
            found = file.status()
        return file if (found.st_nlink, found.st_ctime_ns) == (1, changed) else None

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


def _if_named(path: str) -> Descriptor | None:
    file = _Direct(path)
    return file if file.status().st_nlink else None


def _has_length(file: Remote, length: int) -> bool:
    """By the server's answer, which is an error if the file has gone."""
    return file.hole_from(max(0, length - 1)) == (length or None)


def _recall(path: str, now: Moment, changed: int) -> tuple[Moment, int]:
    """Note an opening. Gives the one before if the client may still remember it, and otherwise this one."""
    oldest = time.monotonic() - PATIENCE
    for other, (then, _) in list(_opened.items()) if len(_opened) > _REMEMBERED else ():
        if then.due < oldest:
            _opened.pop(other, None)
    before, _opened[path] = _opened.get(path), (now, changed)
    return before if before and before[0].due >= oldest else (now, changed)
