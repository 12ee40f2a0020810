"""A store in a folder: `store/pool/name` is a plain Zarr array."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError
from dosna_like.formats import folder_store
from dosna_like.formats.folder_store import ZARR_MARK, FolderStore, deletion_named
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import Metadata
from dosna_like.io import coherence, workspace
from dosna_like.io.blobs import PART, FolderBlobs
from dosna_like.io.syncing import sync_tree
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Draft, Layout, Volume
from dosna_like_hdf5 import HDF5Store
from dosna_like_zarr import _naming as naming
from dosna_like_zarr._folder_volume import FolderVolume
from dosna_like_zarr._zarr_volume import ZarrDraft

_DATA = "data"
_LONGEST_NAME = 240  # Bytes. The sidecar of a longer one does not show the name.


class ZarrFolderStore(FolderStore):
    def _path(self, pool: str, name: str) -> str:
        return os.path.join(self._folder(pool), name)

    def _new_path(self, pool: str, name: str) -> str:
        if len(os.fsencode(name)) > _LONGEST_NAME:
            raise ValueError(f"the name {name[:20]!r}... is too long: the limit is {_LONGEST_NAME} bytes")
        return self._path(pool, name)

    def _belongs(self, folder: str, entry: str) -> bool:
        return _is_sidecar(entry) or naming.is_dataset(os.path.join(folder, entry))

    def _remove(self, path: str, space: Workspace) -> None:
        naming.remove_array(path)

    def create_pool(self, pool: str) -> None:
        """The mark tells a cluster that names no backend, even while there is no dataset."""
        super().create_pool(pool)
        with contextlib.suppress(PermissionError):
            self.ranks.first(lambda: FolderBlobs(self._root).put(ZARR_MARK, b""))

    def _candidates(self, pool: str) -> dict[str, bool]:
        """Names, and whether each is listed. One is not while its dataset is replaced, but its sidecar is."""
        entries = [entry for entry in self._entries(pool) if not workspace.workspace_of(entry)]
        locked = {entry[1:].removesuffix(naming.LOCK) for entry in entries if _is_sidecar(entry)}
        listed = {entry for entry in entries if entry[0] != "."}
        return {name: name in listed for name in listed | locked if name and name[0] != "."}

    def names(self, pool: str) -> list[str]:
        found = self._candidates(pool).items()
        return [name for name, listed in found if naming.located(self._path(pool, name), listed)]

    def contains(self, pool: str, name: str) -> bool:
        coherence.renew_names_if_due(self._folder(pool))
        return len(os.fsencode(name)) <= _LONGEST_NAME and naming.located(self._path(pool, name)) is not None

    def open(self, pool: str, name: str) -> Volume:
        self._use(pool)
        coherence.renew_names_if_due(self._folder(pool))
        path = self._path(pool, name)
        while found := naming.located(path):
            if found != path and not self.readonly:
                with naming.renaming(path):  # It completes what a killed job has left.
                    continue
            with contextlib.suppress(FileNotFoundError):  # Another job is replacing it this instant.
                return FolderVolume(found, self)
        raise DatasetNotFoundError(f"dataset {name!r} of pool {pool!r} has been deleted")

    def delete(self, pool: str, name: str) -> None:
        self.delete_if(pool, name, lambda: None)

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def remove() -> None:
            with deletion_named(pool, name), naming.renaming(self._path(pool, name)) as take_away:
                check()
                take_away(self._path(pool, name))
                self.sync_names(self._folder(pool))

        self.ranks.first(remove)
        coherence.renew_names(self._folder(pool))

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        source, target = self._path(pool, old), self._new_path(pool, new)

        def rename() -> None:
            if os.path.realpath(source) == os.path.realpath(target):
                raise ValueError(
                    f"{old!r} and {new!r} are links to one array, so neither can replace the other"
                )
            with deletion_named(pool, old), naming.renaming(source, target):
                naming.move(source, target, overwrite)
                self.sync_names(self._folder(pool))

        self.ranks.first(rename)
        coherence.renew_names(self._folder(pool))

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        path, text = self._new_path(pool, name), Metadata.new(layout, attrs)

        def prepare() -> None:
            assert space
            FolderBlobs(space.path).put(f"{_DATA}/{DOCUMENT}", text)
            if plan is not None:
                folder_store.write_plan(space, {"plan": plan}, self.sync is not False)

        self._use(pool)
        resumable = plan is not None
        space = Workspace.shared(self.ranks, lambda: folder_store.fresh_space(path, resumable=resumable))
        assert space
        try:
            with self.ranks.together():
                self.ranks.first(prepare)
                return _FolderDraft(self, path, space)
        except BaseException:
            space.leave()
            raise

    @functools.cached_property
    def _as_hdf5(self) -> HDF5Store:
        return HDF5Store(self._root, self.ranks, readonly=False, sync=False)

    def scratch(self, pool: str, layout: Layout) -> Draft:
        """It is read back in other blocks, and HDF5 gives a part of a chunk without reading the whole."""
        return self._as_hdf5.scratch(pool, layout)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        path = self._path(pool, name)
        space = Workspace.shared(self.ranks, lambda: folder_store.left_space(path, _DATA))
        if space is None:
            return None
        try:
            with self.ranks.together():
                plan = self.ranks.first(lambda: folder_store.read_plan(space)["plan"])
                return _FolderDraft(self, path, space), plan
        except BaseException:
            space.release()
            raise

    def cleanup(self, pool: str) -> list[str]:
        return self.ranks.first(lambda: self._cleanup(pool))

    def _cleanup(self, pool: str) -> list[str]:
        removed = workspace.sweep(self._folder(pool))
        for name, listed in sorted(self._candidates(pool).items()):
            if not listed or naming.located(self._path(pool, name)):
                removed += _tidied(self._path(pool, name))
        return removed


def _tidied(path: str) -> list[str]:
    """Remove what killed writers left of one dataset, and name it. Taking its locks does most of that."""
    hidden = list(filter(coherence.exists, (naming.aside_path(path), coherence.sidecar_path(path))))
    with naming.renaming(path):
        entries = coherence.listdir(path) if coherence.exists(path) else []
        parts = [os.path.join(path, entry) for entry in entries if entry.startswith(PART)]
        for part in parts:
            os.unlink(part)
    return [each for each in hidden if not coherence.exists(each)] + parts


def _is_sidecar(entry: str) -> bool:
    return entry.startswith(".") and entry.endswith(naming.LOCK)


class _FolderDraft(ZarrDraft):
    """Rank 0 owns the workspace; every rank holds it against `cleanup`."""

    def __init__(self, store: ZarrFolderStore, path: str, space: Workspace) -> None:
        coherence.renew_names(space.path)
        self._store, self._path, self._space, self._durable = store, path, space, store.sync is not False
        self._blobs = FolderBlobs(space.file(_DATA), write_behind=self._durable)
        super().__init__(self._blobs, store.ranks)

    def _describe(self, text: bytes) -> None:
        self._blobs.replace(DOCUMENT, text, self._durable)

    def _intact(self, numbers: list[int]) -> list[int]:
        """A kill or a power cut may have left a file short, so each is read."""

        def is_whole(number: int) -> bool:
            with contextlib.suppress(CorruptDataError):
                return self._array.decode(number, None) is not None
            return False

        shares = self._ranks.share(list(filter(is_whole, numbers[self._ranks.rank :: self._ranks.size])))
        return [number for share in shares for number in share]

    def _publish(self, overwrite: bool, check: Callable[[], None] | None) -> Volume:
        volume = FolderVolume(self._space.file(_DATA), self._store)  # Its name may soon go to another job's.
        self._ranks.share(None)
        self._ranks.first(lambda: self._move(overwrite, check or (lambda: None)))
        coherence.renew_names(os.path.dirname(self._path))
        self.discard()
        return volume.moved_to(self._path)

    def _move(self, overwrite: bool, check: Callable[[], None]) -> None:
        data = self._space.file(_DATA)
        if self._durable and not self._blobs.remote:  # A client has synced each file.
            sync_tree(data)
        with folder_store.pool_named(self._path), naming.renaming(self._path):
            check()
            self._space.check_held()
            naming.move(data, self._path, overwrite)
            self._store.sync_names(os.path.dirname(self._path))  # Only then may the old folder go.
        folder_store.remove_superseded(self._path, self._space)

    def discard(self) -> None:
        self._space.leave()
        self._ranks.share(None)

    def suspend(self) -> None:
        self._space.release()
        self._ranks.share(None)
