"""A dataset in a folder. Writers hold the locks of its sidecar, and replace each file in one step."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable

import numpy as np

from dosna_like._errors import DatasetNotFoundError, ReadOnlyError
from dosna_like._formats.folder_store import without_locks
from dosna_like._formats.zarr.documents import DOCUMENT
from dosna_like._grid import Array, whole
from dosna_like._ranks import Group
from dosna_like._system import coherence, sidecar
from dosna_like._system.blobs import FolderBlobs
from dosna_like._system.publishing import sync_path
from dosna_like_zarr._zarr_volume import Edit, ZarrVolume

PART = ".part-"
"""What the name of a file starts with until it is whole."""


class FolderVolume(ZarrVolume):
    blobs: FolderBlobs

    def __init__(self, path: str, group: Group, eager: bool, sync: bool, lockable: bool) -> None:
        super().__init__(FolderBlobs(path, eager), group, eager)
        self._path, self._real_path, self._sync, self._lockable = path, os.path.realpath(path), sync, lockable

    def moved_to(self, path: str) -> "FolderVolume":
        self.blobs = FolderBlobs(path, self.eager)
        self.url, self._path, self._real_path = path, path, os.path.realpath(path)
        return self

    def check_current(self) -> None:
        coherence.new_write()
        if not coherence.exists(self._path):
            raise DatasetNotFoundError(f"{self._path} has been deleted, so it cannot be written")
        try:
            self.document()
        except FileNotFoundError:
            raise self._replaced() from None

    def _changing(self, chunks: range | None, change: Callable[[], None]) -> None:
        if not self._lockable:
            raise without_locks(self._path)
        path = self._real_path
        try:
            with sidecar.chunks_locked(path, chunks) if chunks else sidecar.all_locked(path):
                self.check_current()
                if chunks:
                    self.check()
                change()
        except OSError as error:
            if error.errno in coherence.GONE:
                self.check_current()
            if error.errno not in (errno.EACCES, errno.EPERM):
                raise
            raise ReadOnlyError(f"cannot write {self._path}: {error.strerror}") from None
        finally:
            coherence.new_write()

    def _replace(self, key: str, data: bytes) -> None:
        name, folder = PART + uuid.uuid4().hex, os.path.dirname(key)
        part, path = os.path.join(self._path, name), os.path.join(self._path, key)
        try:
            self.blobs.put(name, data)
            if self._sync:
                sync_path(part)
            if not coherence.is_folder(os.path.dirname(path)):
                self.blobs.make_folder(folder)
                coherence.renew_names(os.path.dirname(path))
            os.replace(part, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(part)
            raise
        while self._sync and path != self._path:
            sync_path(path := os.path.dirname(path))

    def _edit(self, key: str, edit: Edit) -> None:
        self._replace(key, edit(self.blobs.get(key)))

    def append_rows(self, rows: Array) -> int:
        """The chunks come first. No reader looks beyond the length, which comes last."""
        first = 0

        def append() -> None:
            nonlocal first
            first = self.current_length()
            if len(rows):
                self._store_rows(first, rows)
                self._set_length(first + len(rows))

        self._changing(None, append)
        return first

    def resize_rows(self, length: int) -> None:
        def resize() -> None:
            old = self.current_length()
            if length < old:
                self._set_length(length)
            self._clear_from(min(old, length))
            self._set_length(length)

        self._group.first(lambda: self._changing(None, resize))

    def _store_rows(self, first: int, rows: Array) -> None:
        region = (slice(first, first + len(rows)), *whole(rows.shape[1:]))
        self._store(self.tiling.pieces(region), rows, None)

    def _set_length(self, length: int) -> None:
        self._describe(lambda document: document | {"shape": [length, *self.layout.shape[1:]]})

    def _clear_from(self, row: int) -> None:
        """What a killed append or an earlier length has left must not show."""
        layout, step, top = self.layout, self.layout.chunks[0], os.path.join(self._path, "c")
        if row % step:
            fill = np.asarray(layout.fillvalue, layout.dtype)
            self._store_rows(row, np.broadcast_to(fill, (-row % step, *layout.shape[1:])))
        for name in coherence.listdir(top) if coherence.exists(top) else ():
            if name.isdecimal() and int(name) * step >= row:
                (shutil.rmtree if len(layout.shape) > 1 else os.unlink)(os.path.join(top, name))


def remove_array(path: str) -> None:
    """The description goes first, so that no reader takes a chunk that has gone for the fill value."""
    with contextlib.suppress(OSError):
        os.unlink(path if os.path.islink(path) or os.path.isfile(path) else os.path.join(path, DOCUMENT))
    shutil.rmtree(path, ignore_errors=True)
