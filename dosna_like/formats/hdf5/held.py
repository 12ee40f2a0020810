"""Data in a file that HDF5 holds open for writing, other than in SWMR mode.

HDF5 moves a chunk whose size changes, and gives its old place to another. Until the writer flushes, the
index in the file can therefore lead to a sound chunk that belongs elsewhere. Uncompressed
values stay in place, but the newest may still be in the writer's cache.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from typing import Any

import h5py

from dosna_like._base.errors import warn
from dosna_like._base.grid import Array, Region
from dosna_like.formats.hdf5 import structure
from dosna_like.formats.hdf5.library import LibrarySource
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File

_forked = threading.Event()  # A child must not touch its parent's handles, since that can flush them.
os.register_at_fork(after_in_child=_forked.set)


def is_held(file: File) -> bool:
    """Whether a writer has the file open. Warns if the file is marked so, but no writer can be found."""
    if not _is_marked(file):
        return False
    if is_held_here(file) or _is_locked(file):
        return True
    warn(
        f"{file.path} is marked as open for writing: its writer was killed, or takes no locks. "
        "Compressed chunks that it rewrote after its last flush can read as other chunks."
    )
    return False


def is_held_here(file: File) -> bool:
    """Whether this process has the file open for writing."""
    if not _is_marked(file):
        return False
    with _own_handle(file) as root:
        return root is not None


def _is_marked(file: File) -> bool:
    descriptor = file.open()
    return structure.status(descriptor.read, descriptor.size()) == structure.WRITING


def _is_locked(file: File) -> bool:
    with Descriptor(file.path) as descriptor:
        try:
            fcntl.flock(descriptor.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # Other errors mean that the file system has no such locks.
            return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def _own_handle(file: File) -> Iterator[Any]:
    """The file as a writer in this process sees it, or None. HDF5 shares a file that is opened twice."""
    root = None
    if not _forked.is_set() and file.open().is_at(file.path):
        with contextlib.suppress(OSError):
            root = h5py.File(file.path, "r")
    with contextlib.nullcontext() if root is None else root:
        yield root if root is not None and root.mode == "r+" else None


class HeldSource(LibrarySource):
    """Reads through the writer's handle if that is in this process, and else refuses compressed data."""

    def read_into(self, region: Region, out: Array) -> None:
        with _own_handle(self.file) as root:
            if root is not None:
                self.copy_out(root[self.key], region, out)
                return
        if self.decodes and is_held(self.file):
            raise OSError(
                f"another process has {self.file.path} open for writing, so its compressed data cannot be "
                "read safely; close the file there, or write it in SWMR mode"
            )
        super().read_into(region, out)
