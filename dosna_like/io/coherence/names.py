"""Names as the server has them. A client remembers names that are gone, and the absence of new ones."""

import contextlib
import errno
import os
import re
import time

from dosna_like.io.coherence import turns
from dosna_like.io.coherence.mounts import is_remote
from dosna_like.io.descriptor import Descriptor, statx

GONE = (errno.ENOENT, errno.ESTALE)
_TICK = 2.0  # Seconds. No server's clock for times of change is coarser.
_listed: dict[str, tuple[int, float]] = {}
"""By folder: the call in which it was last listed, and the time until which that listing holds."""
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
    folder, name = os.path.split(os.path.abspath(path))
    if is_remote(folder):
        try:
            return name in listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:  # A folder may be entered by those who cannot list it.
            pass
    return os.path.lexists(path)


def renew_names(folder: str) -> None:
    """Make the names that a folder has now lead to its present files."""
    if is_remote(folder):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            listdir(folder)


def renew_names_if_due(folder: str) -> None:
    """The same, but once for many lookups. Listing a large folder takes at most a tenth of the time."""
    call, started = turns.call, time.monotonic()
    last_call, until = _listed.get(folder, (-1, 0.0))
    if last_call != call or started > until:
        renew_names(folder)
        if len(_listed) > 1024:
            _listed.clear()
        _listed[folder] = call, started + max(turns.PATIENCE, 10 * (time.monotonic() - started))
