"""Pools and names, as folders and files."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dosna_like._errors import (
    AlreadyExistsError,
    CorruptDataError,
    DatasetNotFoundError,
    PoolNotFoundError,
    listing,
)
from dosna_like._formats.hdf5 import metadata
from dosna_like._formats.hdf5.create import VERSION_ATTR
from dosna_like._ranks import Group
from dosna_like._system import coherence, locks, probing, workspace
from dosna_like._system.files import File, sync_path
from dosna_like._system.urls import check_local
from dosna_like._system.workspace import Workspace
from dosna_like.storage import Draft, Layout, Store, Volume
from dosna_like_hdf5._draft import HDF5Draft
from dosna_like_hdf5._editing import finish_killed_change, renaming
from dosna_like_hdf5._growing import open_volume
from dosna_like_hdf5._volume import Access

SUFFIX = ".h5"


class HDF5Store(Store):
    """`name` is the folder, which every rank must see."""

    whole_chunks = grows = True
    ranks: Group

    def __init__(self, name: str, ranks: Group, *, readonly: bool, sync: bool) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root = os.path.abspath(check_local(name))
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise NotADirectoryError(f"{name} is a file, but a store is a folder; dn.open reads single files")
        ranks.first(lambda: None if readonly else self._make_root())
        coherence.renew_names(self._root)
        if not os.path.isdir(self._root):
            where = f" on rank {ranks.rank}; all ranks must see the same folder" if ranks.rank else ""
            raise FileNotFoundError(f"there is no store at {self._root}{where}")
        remote = coherence.agree_on_remote(self._root, ranks.share)
        lockable = readonly or not remote or ranks.size == 1 or self._locks_exclude()
        self._access = Access(ranks, "stored" if readonly else "written", sync, lockable, {})

    def _make_root(self) -> None:
        if not coherence.exists(self._root):
            with contextlib.suppress(OSError):  # This host may remember a folder that another has removed.
                os.mkdir(self._root)
        os.makedirs(self._root, exist_ok=True)

    def _locks_exclude(self) -> bool:
        """Collective. They are tried in the first folder that takes a new file, if any does."""
        for pool in self.ranks.first(lambda: [".", *self.pools()[:8]]):
            with contextlib.suppress(OSError), self.ranks.together():
                return probing.locks_exclude(self._folder(pool), self.ranks)
        return True

    def _folder(self, pool: str) -> str:
        return os.path.normpath(os.path.join(self._root, pool))

    def _path(self, pool: str, name: str) -> str:
        return os.path.join(self._folder(pool), name + SUFFIX)

    def _entries(self, pool: str) -> list[str]:
        try:
            return sorted(coherence.listdir(self._folder(pool)))
        except FileNotFoundError:
            raise PoolNotFoundError(f"pool {pool!r} has been deleted") from None

    def pools(self) -> list[str]:
        names = (name for name in coherence.listdir(self._root) if name[0] != ".")
        return [name for name in names if os.path.isdir(self._folder(name))]

    def create_pool(self, pool: str) -> None:
        def create() -> None:
            try:
                os.mkdir(self._folder(pool))
            except FileExistsError:
                raise AlreadyExistsError(f"{self._folder(pool)} already exists") from None
            if self.sync:
                sync_path(self._root)

        self.ranks.first(create)
        coherence.renew_names(self._root)

    def delete_pool(self, pool: str) -> None:
        self.ranks.first(lambda: self._delete_pool(pool))

    def _delete_pool(self, pool: str) -> None:
        """The folder leaves in one step, so that neither a kill nor another job meets half a pool."""
        folder = self._folder(pool)
        self._check_deletable(pool, folder)
        space = Workspace.create(self._root)
        try:
            os.rename(folder, aside := space.file("pool"))
        except OSError as error:
            space.remove()
            if error.errno in coherence.GONE:
                raise PoolNotFoundError(f"pool {pool!r} has been deleted") from None
            raise
        try:
            if os.path.islink(aside):  # Its target is named from the store's folder.
                aside = os.path.join(self._root, os.readlink(aside))
            self._check_deletable(pool, aside)  # Something may have come since the first look.
        except BaseException:
            os.rename(space.file("pool"), folder)
            space.remove()
            raise
        for entry in coherence.listdir(aside):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(aside, entry))
        space.remove()

    def _check_deletable(self, pool: str, folder: str) -> None:
        try:
            files = [entry for entry in coherence.listdir(folder) if not workspace.workspace_of(entry)]
        except FileNotFoundError:
            raise PoolNotFoundError(f"pool {pool!r} has been deleted") from None
        foreign = [entry for entry in files if not _is_sidecar(entry) and not _is_ours(folder, entry)]
        if foreign := [entry for entry in foreign if coherence.exists(os.path.join(folder, entry))]:
            reason = f"pool {pool!r} was not deleted, as it holds files that are not its datasets"
            raise OSError(errno.ENOTEMPTY, f"{reason}: {listing(sorted(foreign))}")
        workspace.sweep(folder)
        if any(map(workspace.workspace_of, coherence.listdir(folder))):
            raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")

    def names(self, pool: str) -> list[str]:
        names = (entry.removesuffix(SUFFIX) for entry in self._entries(pool) if entry.endswith(SUFFIX))
        return [name for name in names if self.contains(pool, name)]

    def contains(self, pool: str, name: str) -> bool:
        coherence.renew_names_if_due(self._folder(pool))
        # A file too damaged to tell still counts, so that opening it says what is wrong.
        return _is_ours(self._folder(pool), name + SUFFIX) is not False

    def open(self, pool: str, name: str) -> Volume:
        coherence.renew_names_if_due(self._folder(pool))
        if not self.readonly:
            finish_killed_change(self._path(pool, name), self.sync)
        with _deletion_named(pool, name):
            return open_volume(self._path(pool, name), self._access)

    def delete(self, pool: str, name: str) -> None:
        self.delete_if(pool, name, lambda: None)

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def remove() -> None:
            with _deletion_named(pool, name), renaming(self._path(pool, name)):
                check()
                os.unlink(self._path(pool, name))

        self.ranks.first(remove)

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        self.ranks.first(lambda: self._rename(pool, old, new, overwrite))
        coherence.renew_names(self._folder(pool))

    def _rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        source, target = self._path(pool, old), self._path(pool, new)
        if os.path.realpath(source) == os.path.realpath(target):
            raise ValueError(f"{old!r} and {new!r} are links to one file, so neither can replace the other")
        first, second = sorted([source, target], key=os.path.realpath)  # Two renames cannot block each other.
        with _deletion_named(pool, old), renaming(first) as one, renaming(second) as other:
            if not overwrite and coherence.exists(target):
                raise AlreadyExistsError(f"{target} already exists; pass overwrite=True to replace it")
            if one and other and one.remote:  # Other hosts may have cached it before its last change.
                coherence.continue_count(*((one, other) if first == source else (other, one)))
            os.replace(source, target)
        if self.sync:
            sync_path(self._folder(pool))

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        return HDF5Draft.begin(self._path(pool, name), layout, attrs, plan, self._access)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        return HDF5Draft.resume(self._path(pool, name), self._access)

    def cleanup(self, pool: str) -> list[str]:
        return self.ranks.first(lambda: self._cleanup(pool))

    def _cleanup(self, pool: str) -> list[str]:
        folder = self._folder(pool)
        removed = workspace.sweep(folder)
        paths = [os.path.join(folder, entry) for entry in self._entries(pool)]
        for path in paths:
            if _is_ours(folder, os.path.basename(path)) is not False:
                finish_killed_change(path, self.sync)
        in_use = set(map(coherence.sidecar_path, paths))
        orphans = [path for path in paths if _is_sidecar(os.path.basename(path)) and path not in in_use]
        return removed + [path for path in orphans if _remove_if_orphan(path)]


@contextlib.contextmanager
def _deletion_named(pool: str, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in coherence.GONE:
            raise
        raise DatasetNotFoundError(f"dataset {name!r} of pool {pool!r} has been deleted") from None


def _remove_if_orphan(path: str) -> bool:
    """A job that is about to publish a dataset holds the lock on its sidecar."""
    folder = os.path.dirname(path)
    with contextlib.suppress(FileNotFoundError), coherence.open_current(path, os.O_RDWR) as side:
        if locks.acquire(side, 0, 0, wait=False) and side.is_at(path):
            names = (os.path.join(folder, entry) for entry in coherence.listdir(folder))
            if path not in map(coherence.sidecar_path, names):
                os.unlink(path)
                return True
    return False


def _is_sidecar(entry: str) -> bool:
    return entry.startswith(".") and entry.endswith(f"{SUFFIX}.lock")


def _is_ours(folder: str, entry: str) -> bool | None:
    """Whether an entry is a dataset of a store. None for an `.h5` file that cannot be read."""
    path = os.path.join(folder, entry)
    if entry.startswith(".") or not entry.endswith(SUFFIX):
        return False
    try:
        with coherence.open_current(path, os.O_RDONLY | os.O_NONBLOCK) as file:
            if not stat.S_ISREG(os.fstat(file.fd).st_mode):
                return False
            if VERSION_ATTR.encode() in file.read(0, 4096):
                return True
        with metadata.opened(File(path, "stored")) as (root, _):
            return VERSION_ATTR in root.attrs
    except (CorruptDataError, PermissionError):
        return None
    except OSError as error:
        if error.errno not in (*coherence.GONE, errno.ENOTDIR, errno.ELOOP, errno.ENXIO):
            raise
        return False
