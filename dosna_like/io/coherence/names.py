"""Names as the server has them. A client remembers names that are gone, and the absence of new ones."""

import contextlib
import errno
import os
import re
import time

from dosna_like.io.coherence.moments import Moment
from dosna_like.io.coherence.mounts import is_remote
from dosna_like.io.descriptor import Descriptor, statx

GONE = (errno.ENOENT, errno.ESTALE)
_TICK = 2.0  # Seconds. No server's clock for times of change is coarser.
_FINE_TICK = 0.05  # Of a clock that has fractions of a second.
_TRIES = 20
_changed: dict[str, tuple[object, float]] = {}
"""By folder: its times of change, and when they were first seen; or 0 once it was listed a tick later."""


def listdir(folder: str) -> list[str]:
    """The names in a folder, which may itself have been made, replaced or removed by another host."""
    try:
        return _names(folder)
    except OSError as error:
        parent, name = os.path.split(os.path.abspath(folder))
        if error.errno not in GONE or not name:
            raise
    if name not in listdir(parent):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
    if is_remote(parent):
        forget_absence(folder)
    return _names(folder)


def _names(folder: str) -> list[str]:
    """A client keeps a listing while the folder's times stand, and so misses changes within one tick."""
    if is_remote(folder):
        with Descriptor(folder, os.O_RDONLY | os.O_DIRECTORY) as opened:
            statx(opened.fd, ask_server=True)
            status, now = os.fstat(opened.fd), time.monotonic()
            times = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            before, since = _changed.get(folder, (None, now))
            since = since if times == before else now
            if since:
                opened.drop_cache()
            if len(_changed) > 1024:
                _changed.clear()
            _changed[folder] = times, since * (now < since + _TICK)
    return os.listdir(folder)


def forget_absence(path: str) -> None:
    """For a name that is listed, but that the client remembers as absent. Only making it asks the server."""
    if not os.path.lexists(path) and exists(path):
        with contextlib.suppress(OSError):
            os.symlink(os.path.basename(path), path)
            os.unlink(path)  # It had gone after all.


def is_unlinked(name: str) -> bool:
    """Whether it is what NFS keeps of a removed file, for as long as that is open."""
    return bool(re.fullmatch(r"\.nfs[0-9a-f]{16,}", name))


def exists(path: str) -> bool:
    """Whether there is such a name; a broken link counts."""
    return is_among(path, names_beside(path))


def names_beside(path: str) -> list[str] | None:
    """Those in the folder of a remote path. None if it is local, or may be entered but not listed."""
    if is_remote(folder := os.path.dirname(os.path.abspath(path))):
        try:
            return listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError:
            pass
    return None


def is_among(path: str, names: list[str] | None) -> bool:
    """As `exists`, by an answer of `names_beside`."""
    return os.path.lexists(path) if names is None else os.path.basename(os.path.abspath(path)) in names


def renew_names(folder: str) -> None:
    """Make the names that a folder has now lead to its present files."""
    if is_remote(folder):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            listdir(folder)


class Listings:
    """The names in folders, listed once for many lookups. Listing takes at most a tenth of the time.

    With `eager`, each read lists anew.
    """

    def __init__(self, eager: bool = False) -> None:
        self._eager = eager
        self._known: dict[str, tuple[Moment, frozenset[str]]] = {}

    def names(self, folder: str) -> frozenset[str]:
        if not ((known := self._known.get(folder)) and known[0].holds(self._eager)):
            listed, started = Moment.now(), time.monotonic()
            names, due = frozenset(listdir(folder)), started + 10 * (time.monotonic() - started)
            if len(self._known) > 1024:
                self._known.clear()
            known = self._known[folder] = listed._replace(due=max(listed.due, due)), names
        return known[1]

    def forget(self, folder: str) -> None:
        self._known.pop(folder, None)


_listings = Listings()


def renew_names_if_due(folder: str) -> None:
    """As `renew_names`, but once for many lookups."""
    if is_remote(folder):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            _listings.names(folder)


def existed_lately(path: str) -> bool:
    """As `exists`, by the listing of `renew_names_if_due`."""
    folder, name = os.path.split(path)
    if is_remote(folder):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return name in _listings.names(folder)
    return os.access(path, os.F_OK)


def renew_times(folder: str) -> bool:
    """A client that sees new times of a folder looks its names up again, without a listing.

    False if they are so recent that a later change may have left them as they are.
    """
    statx(folder, ask_server=True)
    changed = os.stat(folder).st_mtime_ns
    return abs(time.time() - changed / 1e9) > (_FINE_TICK if changed % 10**9 else _TICK)


def is_folder(path: str) -> bool:
    """Whether a folder is there for certain. Its names are renewed on the way."""
    if not is_remote(path):
        return os.path.isdir(path)
    try:
        listdir(path)
    except OSError:
        return False
    return True


def make_folder(path: str) -> bool:
    """Make a folder, unless the name is taken. Returns whether this call made it.

    GlusterFS undoes a `mkdir` during which another host looks the name up, and answers that the name exists.
    The other host sees the folder for a second. So neither that answer nor `stat` is proof, only a listing.
    """
    parent = os.path.dirname(os.path.abspath(path))
    for attempt in range(1, _TRIES + 1):
        try:
            os.mkdir(path)
            break
        except OSError as error:
            if exists(path) or is_folder(path):  # A share that ignores case may list another spelling.
                return False
            if error.errno in GONE and not (is_remote(parent) and exists(parent)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
            if error.errno not in (*GONE, errno.EEXIST) or attempt == _TRIES:
                raise
            time.sleep(0.01 * attempt)
    return True


def make_folders(path: str, below: str = "/") -> None:
    """Make a folder and those that lead to it, as far as they lie below the absolute path `below`."""
    if (path := os.path.abspath(path)) == below:
        return
    if not os.path.isdir(parent := os.path.dirname(path)):
        make_folders(parent, below)
    try:
        make_folder(path)
    except FileNotFoundError:  # The parent only seemed to be there.
        make_folders(parent, below)
        make_folder(path)
    if not os.path.isdir(path) and os.path.lexists(path):  # A file or a broken link has the name.
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
