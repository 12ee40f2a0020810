"""Names as the server has them. A client remembers names that are gone, and the absence of new ones."""

import contextlib
import errno
import os
import time

from dosna_like._system.coherence import turns
from dosna_like._system.coherence.mounts import is_remote

GONE = (errno.ENOENT, errno.ESTALE)

_listed: dict[str, tuple[int, float]] = {}
"""By folder: the call in which it was last listed, and the time until which that listing holds."""


def listdir(folder: str) -> list[str]:
    """The names in a folder, which may itself have been made, replaced or removed by another host."""
    try:
        return os.listdir(folder)
    except OSError as error:
        parent, name = os.path.split(os.path.abspath(folder))
        if error.errno not in GONE or not name:
            raise
    if name not in listdir(parent):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
    return os.listdir(folder)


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
