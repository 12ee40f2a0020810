"""The locks of a stored dataset, which lie in its sidecar.

Byte 0 is the lock for the file's metadata and the sidecar's own content, and byte 1 + n that for chunk n.
Locks are taken in this order: the gate, chunks, metadata.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from dosna_like.io import coherence, locks
from dosna_like.io.descriptor import Descriptor

_GATE = 1 << 62  # Whoever waits for every chunk holds it, so that a stream of writers cannot starve them.
_held = threading.local()
"""Its `path` is that of the file that this thread has all to itself."""


def create(path: str) -> Descriptor:
    return coherence.open_current(coherence.sidecar_path(path), os.O_RDWR | os.O_CREAT, through=True)


@contextlib.contextmanager
def locked(path: str, chunks: range | None = None, metadata: bool = True) -> Iterator[Descriptor]:
    """Lock these chunks of the file at a path without links; or else all, and by default its metadata.

    Gives its sidecar, which is opened anew so that the locks exclude threads too.
    """
    start, count = (1 + chunks.start, len(chunks)) if chunks else (0, _GATE) if metadata else (1, _GATE - 1)
    while True:
        with create(path) as sidecar:
            locks.acquire(sidecar, _GATE, shared=bool(chunks))
            try:
                if chunks:
                    locks.release(sidecar, _GATE)
                locks.acquire(sidecar, start, count)
                if sidecar.is_at(sidecar.path):  # Otherwise it went with its dataset while we waited.
                    _held.path = None if start else path
                    yield sidecar
                    return
            finally:
                _held.path = None
                locks.release(sidecar, 0, _GATE + 1)


def await_change(path: str) -> None:
    """Wait until no job changes the metadata or the name of the file at a path without links."""
    with (
        contextlib.suppress(FileNotFoundError, PermissionError, locks.NoLocksError),
        coherence.open_current(coherence.sidecar_path(path)) as sidecar,
        locks.locked(sidecar, 0, shared=True),
    ):
        pass


@contextlib.contextmanager
def read_locked(file: Descriptor) -> Iterator[Descriptor | None]:
    """Hold off changes to a file's metadata. Gives its sidecar, if it has one that can be locked."""
    path = os.path.realpath(file.path)
    name = coherence.sidecar_path(path)
    while path != getattr(_held, "path", None):
        with contextlib.ExitStack() as stack:
            sidecar = None
            with contextlib.suppress(FileNotFoundError, PermissionError, locks.NoLocksError):
                if os.path.exists(name):
                    found = stack.enter_context(coherence.open_current(name))
                    stack.enter_context(locks.locked(found, 0, shared=True))
                    if not file.remote and not found.is_at(name):
                        continue
                    sidecar = found
                elif not file.remote:  # A remote dataset has had its sidecar from the start.
                    own = stack.enter_context(Descriptor(path))
                    if locks.acquire(own, 0, shared=True, wait=False):
                        stack.callback(locks.release, own, 0)
                    if os.path.exists(name):
                        continue
            yield sidecar
            return
    yield None
