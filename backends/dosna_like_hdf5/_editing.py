"""Changes to a published file that are no writes of chunks: its attributes, its name, and repairs."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py

from dosna_like._base.errors import ReadOnlyError
from dosna_like._system.interrupts import deferred_interrupt
from dosna_like.formats.hdf5 import create, redo
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE, Superblock
from dosna_like.io import coherence, locks, sidecar
from dosna_like.io.descriptor import Descriptor

_CANNOT_CREATE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


def change_attrs(file: Descriptor, side: Descriptor, changes: Mapping[str, Any], sync: bool) -> None:
    """HDF5 edits a copy in memory, since a kill would leave its own edit torn. The caller holds all locks."""
    with deferred_interrupt():
        view, size = _edited(file, changes), file.size()
        patches = []
        for offset, data in view.changes():
            # What lies past the old end is not referred to yet, so it can be written directly.
            start, stop = max(0, SUPERBLOCK_SIZE - offset), min(len(data), max(0, size - offset))
            file.write(offset + stop, data[stop:])
            if start < stop:
                patches.append((offset + start, data[start:stop]))
        file.resize(view.size)
        redo.commit(side, file, [*patches, (0, view.get(0, SUPERBLOCK_SIZE))], sync)


def _edited(file: Descriptor, changes: Mapping[str, Any], *, afresh: bool = False) -> Overlay:
    """HDF5 fails to flush some changes among many large attributes. Storing them all afresh avoids that."""
    view = Overlay(file.read, file.size())
    try:
        with h5py.File(view, "r+", libver=create.LIBVER) as root:
            attrs = root["data"].attrs
            kept = {name: (attrs[name], attrs.get_id(name).dtype) for name in attrs} if afresh else {}
            for name in kept:
                del attrs[name]
            for name in kept.keys() - changes.keys():
                attrs.create(name, kept[name][0], dtype=kept[name][1])
            create.set_attrs(root["data"], changes)
    except RuntimeError as error:
        if afresh or "Pinned entry count" not in str(error):
            raise
        return _edited(file, changes, afresh=True)
    return view


@contextlib.contextmanager
def kept_from_hdf5(file: Descriptor) -> Iterator[bool]:
    """Exclude HDF5's own writers, which on closing restore the end-of-file address that they read.

    Gives whether the file bears the mark of a change of ours that was cut short.
    """
    busy = False
    try:
        fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        busy = isinstance(error, BlockingIOError)
    try:
        block = Superblock.read(file.read)
        flagged = any(block.raw[11:12]) and block.recognised
        marked = flagged and redo.is_marked(block)
        if busy or (flagged and not marked):
            raise left_open(file)
        yield marked
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(file.fd, fcntl.LOCK_UN)


def left_open(file: Descriptor) -> ReadOnlyError:
    return ReadOnlyError(
        f"{file.path} is open for writing in h5py or another HDF5 program; close it there first "
        "(if that program crashed, run 'h5clear -s' on the file)"
    )


@contextlib.contextmanager
def _at_rest(path: str, sync: bool) -> Iterator[Descriptor | None]:
    """Keep other jobs from a file, after completing the change that a killed writer left.

    Gives its sidecar; or None, where that cannot be made or locked, and so nobody writes in place.
    """
    with contextlib.ExitStack() as stack:
        side = None
        try:
            side = stack.enter_context(sidecar.all_locked(os.path.realpath(path)))
        except OSError as error:
            if not isinstance(error, locks.NoLocksError) and error.errno not in _CANNOT_CREATE:
                raise
        if side and redo.is_recorded(side):
            with (
                contextlib.suppress(FileNotFoundError, PermissionError),
                coherence.open_current(path, os.O_RDWR, through=True) as file,
                kept_from_hdf5(file),
            ):
                redo.replay(side, file, sync)
        yield side


@contextlib.contextmanager
def renaming(path: str, sync: bool) -> Iterator[Descriptor | None]:
    """Keep other jobs from a name while it is given to a new file, or taken away. Gives its sidecar.

    A remote dataset has a sidecar from the start, since readers watch it. A local one gets it when needed.
    """
    with _at_rest(path, sync) as side:
        if sync and side and side.size():  # A power cut must not bring back a record for another file.
            side.sync()
        done = False
        try:
            yield side
            done = True
        finally:
            if side and (not coherence.exists(path) if side.remote else done or not side.size()):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(side.path)


def finish_killed_change(path: str, sync: bool) -> None:
    """Also gives a remote dataset the sidecar that it lacks, if it was copied there."""
    real_path = os.path.realpath(path)
    with contextlib.suppress(OSError):
        remote = coherence.is_remote(os.path.dirname(real_path))
        with sidecar.create(real_path) if remote else Descriptor(coherence.sidecar_path(real_path)) as side:
            if not redo.is_recorded(side):
                return
        with _at_rest(path, sync):
            pass
