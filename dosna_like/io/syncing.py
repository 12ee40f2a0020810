"""Making files and names outlast a power cut."""

import atexit
import contextlib
import errno
import os
import threading
from collections.abc import Callable, Hashable

from dosna_like.base.threads import overlapped
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor

IN_FLIGHT = 16
"""A file system commits together what is synced at once."""


def sync_path(path: str) -> None:
    """A file, or the names in a folder. A folder that we may not read, or that has no such call, is left."""
    try:
        with Descriptor(path) as descriptor:
            descriptor.sync()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES) or not os.path.isdir(path):
            raise


def sync_tree(path: str) -> None:
    """A file, or a folder with all in it."""
    inside = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in (*names, ".")]
    overlapped(sync_path, inside or [path], IN_FLIGHT)


def sync_if_present(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another job has replaced or deleted it.
        sync_path(path)


def make_folders(path: str, sync: bool) -> None:
    """Make a folder and those that lead to it."""
    missing = [os.path.abspath(path)]
    while not os.path.lexists(missing[-1]):
        missing.append(os.path.dirname(missing[-1]))
    coherence.make_folders(path)
    for parent in missing[1:] if sync else ():
        sync_path(parent)


class Unflushed:
    """What writes in place have left for later. It is done at the latest when the program ends."""

    def __init__(self) -> None:
        self._actions: dict[Hashable, Callable[[], None]] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def add(self, key: Hashable, action: Callable[[], None]) -> None:
        self._actions[key] = action
        _waiting.add(self)

    def flush(self) -> None:
        """A thread that comes second waits for the first, which may have taken its actions."""
        if self._pid != os.getpid():  # Another thread may have held the lock at the fork.
            self._lock, self._pid = threading.RLock(), os.getpid()
        with self._lock:
            _waiting.discard(self)
            for key in list(self._actions):
                try:
                    self._actions.pop(key)()
                except BaseException:
                    _waiting.add(self)
                    raise


_waiting: set[Unflushed] = set()


@atexit.register
def _flush_all() -> None:
    with contextlib.ExitStack() as stack:
        for each in list(_waiting):
            stack.callback(each.flush)
