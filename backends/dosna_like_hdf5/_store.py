"""Pools and names, as folders and files."""

import contextlib
import errno
import os
from collections.abc import Mapping
from typing import Any

from dosna_like._errors import AlreadyExistsError, CorruptDataError, PoolNotFoundError, listing
from dosna_like._formats.hdf5 import metadata, redo
from dosna_like._formats.hdf5.create import VERSION_ATTR
from dosna_like._ranks import Group
from dosna_like._system import workspace
from dosna_like._system.files import Descriptor, File, sync_path
from dosna_like._system.urls import check_local
from dosna_like.storage import Draft, Layout, Store, Volume
from dosna_like_hdf5._draft import HDF5Draft
from dosna_like_hdf5._volume import HDF5Volume, finish_killed_change

SUFFIX = ".h5"


class HDF5Store(Store):
    """`name` is the folder, which every rank must see."""

    whole_chunks = True
    ranks: Group

    def __init__(self, name: str, ranks: Group, *, readonly: bool, sync: bool) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root = os.path.abspath(check_local(name))
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise NotADirectoryError(f"{name} is a file, but a store is a folder; dn.open reads single files")
        ranks.first(lambda: None if readonly else os.makedirs(self._root, exist_ok=True))
        if not os.path.isdir(self._root):
            where = f" on rank {ranks.rank}; all ranks must see the same folder" if ranks.rank else ""
            raise FileNotFoundError(f"there is no store at {self._root}{where}")

    def _folder(self, pool: str) -> str:
        return os.path.normpath(os.path.join(self._root, pool))

    def _path(self, pool: str, name: str) -> str:
        return os.path.join(self._folder(pool), name + SUFFIX)

    def _entries(self, pool: str) -> list[str]:
        try:
            return sorted(os.listdir(self._folder(pool)))
        except FileNotFoundError:
            raise PoolNotFoundError(f"pool {pool!r} has been deleted") from None

    def pools(self) -> list[str]:
        return [entry.name for entry in os.scandir(self._root) if entry.is_dir() and entry.name[0] != "."]

    def create_pool(self, pool: str) -> None:
        def create() -> None:
            try:
                os.mkdir(self._folder(pool))
            except FileExistsError:
                raise AlreadyExistsError(f"{self._folder(pool)} already exists") from None
            if self.sync:
                sync_path(self._root)

        self.ranks.first(create)

    def delete_pool(self, pool: str) -> None:
        self.ranks.first(lambda: self._delete_pool(pool))

    def _delete_pool(self, pool: str) -> None:
        folder, entries = self._folder(pool), self._entries(pool)
        files = [entry for entry in entries if not workspace.workspace_of(entry)]
        foreign = [entry for entry in files if not _is_sidecar(entry) and not _is_ours(folder, entry)]
        if foreign:
            reason = f"pool {pool!r} was not deleted, as it holds files that are not its datasets"
            raise OSError(errno.ENOTEMPTY, f"{reason}: {listing(foreign)}")
        workspace.sweep(folder)
        if any(map(workspace.workspace_of, self._entries(pool))):
            raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")
        for entry in files:
            os.unlink(os.path.join(folder, entry))
        (os.unlink if os.path.islink(folder) else os.rmdir)(folder)

    def names(self, pool: str) -> list[str]:
        names = (entry.removesuffix(SUFFIX) for entry in self._entries(pool) if entry.endswith(SUFFIX))
        return [name for name in names if self.contains(pool, name)]

    def contains(self, pool: str, name: str) -> bool:
        # A file too damaged to tell still counts, so that opening it says what is wrong.
        return _is_ours(self._folder(pool), name + SUFFIX) is not False

    def open(self, pool: str, name: str) -> Volume:
        if not self.readonly:
            finish_killed_change(self._path(pool, name), self.sync)
        return HDF5Volume(self._path(pool, name), self.ranks, self.sync)

    def delete(self, pool: str, name: str) -> None:
        def remove() -> None:
            finish_killed_change(self._path(pool, name), sync=False)
            os.unlink(self._path(pool, name))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(redo.sidecar_path(self._path(pool, name)))

        self.ranks.first(remove)

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        return HDF5Draft.begin(self._path(pool, name), layout, attrs, plan, self.ranks, self.sync)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        return HDF5Draft.resume(self._path(pool, name), self.ranks, self.sync)

    def cleanup(self, pool: str) -> list[str]:
        return self.ranks.first(lambda: self._cleanup(pool))

    def _cleanup(self, pool: str) -> list[str]:
        folder = self._folder(pool)
        removed = workspace.sweep(folder)
        paths = [os.path.join(folder, entry) for entry in self._entries(pool)]
        for path in paths:
            if path.endswith(SUFFIX):
                finish_killed_change(path, self.sync)
        in_use = set(map(redo.sidecar_path, paths))
        for path in paths:
            if _is_sidecar(os.path.basename(path)) and path not in in_use:
                os.unlink(path)
                removed.append(path)
        return removed


def _is_sidecar(entry: str) -> bool:
    return entry.startswith(".") and entry.endswith(SUFFIX + redo.SIDECAR_SUFFIX)


def _is_ours(folder: str, entry: str) -> bool | None:
    """Whether an entry is a dataset of a store. None for an `.h5` file that cannot be read."""
    path = os.path.join(folder, entry)
    if entry.startswith(".") or not entry.endswith(SUFFIX) or not os.path.isfile(path):
        return False
    try:
        with Descriptor(path) as file:
            if VERSION_ATTR.encode() in file.read(0, 4096):
                return True
        with metadata.opened(File(path)) as (root, _):
            return VERSION_ATTR in root.attrs
    except FileNotFoundError:
        return False
    except (CorruptDataError, PermissionError):
        return None
