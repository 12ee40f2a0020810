"""Reading an HDF5 dataset through h5py: if its layout has no fast path, or HDF5 holds it open for writing."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from dosna_like.base.errors import CorruptDataError, require, warn
from dosna_like.base.grid import Array, Region, extent
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.structure import WRITING
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source

_forked = threading.Event()  # A child must not touch its parent's handles, since that can flush them.
os.register_at_fork(after_in_child=_forked.set)


class LibrarySource(Source):
    """Opens the file for each read, on one thread at a time."""

    def __init__(self, file: File, dataset: Any, layout: Layout) -> None:
        plist = dataset.id.get_create_plist()
        self.file, self.layout, self.decodes = file, layout, bool(plist.get_nfilters())
        self.key, self.name = dataset.name, f"{file.path}::{dataset.name}"
        filters = (plist.get_filter(n) for n in range(plist.get_nfilters()))
        self._filters = {number: name.decode(errors="replace") or "unnamed" for number, _, _, name in filters}
        self._is_external = bool(plist.get_external_count())

    def read_into(self, region: Region, out: Array) -> None:
        with metadata.located(self.file, self.key) as (_, dataset, view):
            before = view.short_reads
            self.copy_out(dataset, region, out)
            if view.short_reads > before:
                raise CorruptDataError(f"cannot read {self.name}: the file is truncated")

    def copy_out(self, dataset: Any, region: Region, out: Array) -> None:
        """Read from h5py's dataset. The axes of an array type come after the dataset's own."""
        if absent := self._absent_filter():
            require("hdf5plugin", f"reading {self.name}, which uses {absent},")
        try:
            out[...] = _values(dataset, region[: dataset.ndim])[(..., *region[dataset.ndim :])]
        except OSError as error:
            raise self._explained(error) from None

    def _absent_filter(self) -> str | None:
        absent = (number for number in self._filters if not h5py.h5z.filter_avail(number))
        return next((f"HDF5 filter {number} ({self._filters[number]})" for number in absent), None)

    def _explained(self, error: OSError) -> OSError:
        if absent := self._absent_filter():
            return OSError(
                f"{self.name} needs {absent}, which is not installed; "
                "install its plugin, and name the plugin's folder in HDF5_PLUGIN_PATH"
            )
        if self._is_external:
            return OSError(
                f"cannot read the external files that hold {self.name}: {error}; "
                "HDF5 looks for them in the working folder, or under HDF5_EXTFILE_PREFIX"
            )
        return metadata.unreadable(self.file, f"cannot read {self.key!r}: {error}")


def _values(dataset: Any, region: Region) -> Any:
    """HDF5 cannot convert bit fields, such as PyTables' Booleans, to integers, so those come as they lie."""
    stored = dataset.id.get_type()
    if dataset.dtype.hasobject or not region or not stored.detect_class(h5py.h5t.BITFIELD):
        return dataset[(*region, ...)]
    found, space = np.empty(shape := extent(region), dataset.dtype), dataset.id.get_space()
    space.select_hyperslab(tuple(part.start for part in region), shape)
    dataset.id.read(h5py.h5s.create_simple(shape), space, found, stored)
    return found


class HeldSource(LibrarySource):
    """Data in a file that HDF5 holds open for writing, other than in SWMR mode.

    HDF5 moves a chunk whose size changes, and gives its old place to another. Until the writer flushes, the
    index in the file can therefore lead to a sound chunk that belongs elsewhere. Uncompressed values stay in
    place, but the newest may still be in the writer's cache, so its handle is used if it is in this process.
    """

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


def is_held(file: File, *, only_here: bool = False) -> bool:
    """Whether a writer has the file open. Warns if the file is marked so, but no writer can be found."""
    if metadata.status(file) != WRITING:
        return False
    with _own_handle(file) as root:
        if root is not None or only_here:
            return root is not None
    with Descriptor(file.path) as descriptor:
        if is_locked(descriptor):
            return True
    warn(
        f"{file.path} is marked as open for writing: its writer was killed, or takes no locks. "
        "Compressed chunks that it rewrote after its last flush can read as other chunks."
    )
    return False


def is_locked(file: Descriptor) -> bool:
    """Whether a writer holds HDF5's lock. If none does, this descriptor now keeps them out."""
    try:
        fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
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
