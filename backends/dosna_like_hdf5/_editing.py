"""Changes to the metadata of a published file: its superblock, its attributes, and its name."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py

from dosna_like import CorruptDataError, ReadOnlyError
from dosna_like.base.interrupts import deferred_interrupt
from dosna_like.formats.hdf5 import create, redo
from dosna_like.formats.hdf5.library import is_locked
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE, Superblock
from dosna_like.io import coherence, locks, sidecar
from dosna_like.io.descriptor import Descriptor
from dosna_like_hdf5._space import Space

_CANNOT_CREATE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class Edit:
    """A file that is open for writing, and its sidecar, in which some chunks are locked, or else all."""

    superblock: Superblock
    end: int
    """The file's length, with what this change has added."""

    def __init__(self, file: Descriptor, side: Descriptor, sync: bool, all_locked: bool) -> None:
        self.file, self.side, self.sync, self._all_locked = file, side, sync, all_locked

    def metadata_locked(self) -> contextlib.AbstractContextManager[None]:
        """The other methods need this lock."""
        return contextlib.nullcontext() if self._all_locked else locks.locked(self.side, 0)

    def begin(self, *, renew: bool = True) -> None:
        """Before each change, complete that of a killed writer, and find the superblock and the end."""
        file = self.file
        if renew:
            file.renew(self.side)
        redo.replay(self.side, file, self.sync)
        self.superblock, self.end = Superblock.read(file.read), file.size()
        if not self.superblock.recognised:
            raise restructured(file)
        if self.superblock.flags:
            raise _left_open(file)
        check_length(file, self.superblock.end)

    def commit(self, changes: Iterable[tuple[int, bytes]]) -> None:
        redo.commit(self.side, self.file, changes, self.sync)

    def change_attrs(self, changes: Mapping[str, Any]) -> None:
        """HDF5 edits a copy in memory, since a kill would leave its own edit torn. All must be locked."""
        self.begin(renew=False)  # The file has only just been opened, inside the locks.
        file, space, patches = self.file, Space.load(self.file, self.side), []
        with deferred_interrupt():
            view = _with_attrs(file, changes)
            for offset, data in view.changes():
                # What lies past the old end is not referred to yet, so it can be written directly.
                start, stop = max(0, SUPERBLOCK_SIZE - offset), min(len(data), max(0, self.end - offset))
                file.write(offset + stop, data[stop:])
                if start < stop:
                    patches.append((offset + start, data[start:stop]))
            file.resize(view.size)
            self.commit([*patches, (0, view.get(0, SUPERBLOCK_SIZE))])
        space.save(file, self.side)


def _with_attrs(file: Descriptor, changes: Mapping[str, Any], *, afresh: bool = False) -> Overlay:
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
        return _with_attrs(file, changes, afresh=True)
    return view


def check_length(file: Descriptor, end: int) -> None:
    if file.size() < end:
        raise CorruptDataError(f"{file.path} is truncated, so it cannot be changed in place")


def restructured(file: Descriptor) -> ReadOnlyError:
    return ReadOnlyError(
        f"another tool has changed the structure of {file.path}, so it cannot be written in place; "
        "make a writable one with ds.copy(name), or ds.copy(ds.name, overwrite=True)"
    )


def _left_open(file: Descriptor) -> ReadOnlyError:
    return ReadOnlyError(
        f"{file.path} is open for writing in h5py or another HDF5 program; close it there first "
        "(if that program crashed, run 'h5clear -s' on the file)"
    )


@contextlib.contextmanager
def kept_from_hdf5(file: Descriptor) -> Iterator[bool]:
    """Exclude HDF5's own writers, which on closing restore the end-of-file address that they read.

    Gives whether the file bears the mark of a change of ours that was cut short.
    """
    try:
        busy, block = is_locked(file), Superblock.read(file.read)
        flags = block.flags if block.flags and block.recognised else 0
        if busy or flags not in (0, redo.MARK):
            raise _left_open(file)
        yield flags == redo.MARK
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(file.fd, fcntl.LOCK_UN)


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


def remove_if_orphan(path: str) -> bool:
    """A job that is about to publish a dataset holds the lock on its sidecar."""
    folder = os.path.dirname(path)
    with contextlib.suppress(FileNotFoundError), coherence.open_current(path, os.O_RDWR) as side:
        if locks.acquire(side, 0, 0, wait=False) and side.is_at(path):
            names = (os.path.join(folder, entry) for entry in coherence.listdir(folder))
            if path not in map(coherence.sidecar_path, names):
                os.unlink(path)
                return True
    return False
