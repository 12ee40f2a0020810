"""A dataset in a folder. Writers hold the locks of its sidecar, and replace each file in one step."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like.base.errors import DatasetNotFoundError
from dosna_like.base.grid import Array, Tiling, whole
from dosna_like.base.threads import overlapped
from dosna_like.formats.shared_store import Access, replaced
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.io import coherence, sidecar
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.syncing import IN_FLIGHT, sync_if_present
from dosna_like_zarr._zarr_volume import Edit, ZarrVolume


class FolderVolume(ZarrVolume):
    blobs: FolderBlobs

    def __init__(self, path: str, access: Access) -> None:
        super().__init__(FolderBlobs(path, not access.readonly), access, IN_FLIGHT if access.durable else 1)
        self._path, self._real_path = path, os.path.realpath(path)
        self._unsynced: set[str] = set()
        """The folders whose names have changed."""
        self._syncing = threading.Lock()

    def moved_to(self, path: str) -> "FolderVolume":
        self.blobs = FolderBlobs(path, self.eager)
        self.url, self._path, self._real_path = path, path, os.path.realpath(path)
        return self

    def check_current(self) -> None:
        coherence.new_write()
        if not coherence.exists(self._path):
            raise DatasetNotFoundError(f"{self._path} has been deleted, so it cannot be written")
        try:
            self.metadata()
        except FileNotFoundError:
            raise replaced(self._path) from None

    @contextlib.contextmanager
    def _changing(self, chunks: range | None = None) -> Iterator[None]:
        self._access.check_in_place(self._path)
        try:
            with sidecar.locked(self._real_path, chunks):
                self.check_current()
                if chunks:
                    self.check()
                yield
        except OSError as error:
            self._raise_explained(error, self._path)
        finally:
            coherence.new_write()

    def _replace(self, key: str, data: bytes) -> None:
        """The description may speak only of chunks whose names are on the disk."""
        if key == DOCUMENT:
            self._sync_names()
        self.blobs.replace(key, data, self._access.durable)
        while key and self._access.durable:
            self._unsynced.add(os.path.join(self._path, key := os.path.dirname(key)))

    def _sync_names(self) -> None:
        with self._syncing:
            folders = list(self._unsynced)
            self._unsynced.difference_update(folders)
            overlapped(sync_if_present, folders, IN_FLIGHT)

    def _flush_later(self) -> None:
        if self._access.sync:
            self._sync_names()
        super()._flush_later()

    def flush(self) -> None:
        super().flush()
        self._sync_names()

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        super().update_attrs(changes)
        self._sync_names()

    def _edit(self, key: str, edit: Edit) -> None:
        self._replace(key, edit(self.blobs.get(key)))

    def append_rows(self, rows: Array) -> int:
        """The chunks come first. No reader looks beyond the length, which comes last."""
        with self._changing():
            first, step = self.current_length(), self.layout.chunks[0]
            if len(rows):
                self._store_rows(first, rows)
                self._set_length(first + len(rows), written_from=first - first % step)
        self._flush_later()
        return first

    def resize_rows(self, length: int) -> None:
        self._access.ranks.first(lambda: self._resize(length))

    def _resize(self, length: int) -> None:
        with self._changing():
            self.check_resize(length)
            old = self.current_length()
            if length < old:
                self._set_length(length)
                self._sync_names()
            self._clear_from(min(old, length))
            self._set_length(length)
            self._sync_names()

    def _count(self, rows: int) -> int:
        return len(Tiling((rows, *self.layout.shape[1:]), self.layout.chunks))

    def _store_rows(self, first: int, rows: Array) -> None:
        region = (slice(first, first + len(rows)), *whole(rows.shape[1:]))
        self._store(self.tiling.pieces(region), rows, None)

    def _set_length(self, length: int, written_from: int | None = None) -> None:
        """The chunks from the row `written_from` on have been written for it."""
        old, count = self.metadata(), self._count(length)
        new = range(count if written_from is None else self._count(written_from), count)
        self._replace(DOCUMENT, old.with_chunks(old.written.below(count).joined([new]), length))

    def _clear_from(self, row: int) -> None:
        """What a killed append or an earlier length has left must not show."""
        layout, step, top = self.layout, self.layout.chunks[0], os.path.join(self._path, "c")
        if row % step:
            fill = np.asarray(layout.fillvalue, layout.dtype)
            self._store_rows(row, np.broadcast_to(fill, (-row % step, *layout.shape[1:])))
        for name in coherence.listdir(top) if coherence.exists(top) else ():
            if name.isdecimal() and int(name) * step >= row:
                (shutil.rmtree if len(layout.shape) > 1 else os.unlink)(os.path.join(top, name))
                self._unsynced.update([top] if self._access.durable else [])
