"""What backends that keep a store in a folder share: pools as folders, and drafts in hidden ones."""

import contextlib
import errno
import json
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dosna_like._errors import (
    AlreadyExistsError,
    DatasetNotFoundError,
    PoolNotFoundError,
    ReadOnlyError,
    listing,
)
from dosna_like._ranks import Group
from dosna_like._system import coherence, locks, probing, workspace
from dosna_like._system.publishing import sync_path
from dosna_like._system.urls import check_local
from dosna_like._system.workspace import Workspace
from dosna_like.storage import Store

PLAN = "plan.json"
_FORMS = {"hdf5": (".h5", []), "zarr": ("", ["zarr.json"])}
"""For each backend, the suffix of a dataset's entry, and the file within that shows what it is."""


class FolderStore(Store):
    """`name` is the folder, which every rank must see."""

    whole_chunks = grows = True
    suffix = ""
    ranks: Group

    def __init__(self, name: str, ranks: Group, *, readonly: bool, sync: bool) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root = os.path.abspath(check_local(name))
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise NotADirectoryError(f"{name} is a file, but a store is a folder; dn.open reads single files")
        ranks.first(lambda: None if readonly else coherence.make_folders(self._root))
        coherence.renew_names(self._root)
        if not os.path.isdir(self._root):
            where = f" on rank {ranks.rank}; all ranks must see the same folder" if ranks.rank else ""
            raise FileNotFoundError(f"there is no store at {self._root}{where}")
        remote = coherence.agree_on_remote(self._root, ranks.share)
        self._lockable = readonly or not remote or ranks.size == 1 or self._locks_exclude()

    @abstractmethod
    def _belongs(self, folder: str, entry: str) -> bool:
        """Whether an entry of a pool's folder is a dataset, or is kept for one."""

    def other_form(self, pool: str, name: str) -> str:
        """The end of a "not found" message, if the pool's folder holds that name in another form."""
        for backend, (suffix, inner) in _FORMS.items():
            path = os.path.join(self._folder(pool), name + suffix)
            if os.path.isfile(os.path.join(path, *inner)):
                way = "" if suffix == self.suffix else f"a cluster with backend={backend!r} or "
                return f", though there is {path}; {way}dn.open may read it"
        return ""

    def _locks_exclude(self) -> bool:
        """Collective. They are tried in the first folder that takes a new file, if any does."""
        for pool in self.ranks.first(lambda: [".", *self.pools()[:8]]):
            with contextlib.suppress(OSError), self.ranks.together():
                return probing.locks_exclude(self._folder(pool), self.ranks)
        return True

    def _folder(self, pool: str) -> str:
        return os.path.normpath(os.path.join(self._root, pool))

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
            if not coherence.make_folder(self._folder(pool)):
                raise AlreadyExistsError(f"{self._folder(pool)} already exists")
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
            self._remove(os.path.join(aside, entry))
        space.remove()

    def _remove(self, path: str) -> None:
        """An entry of a pool that has left the store."""
        with contextlib.suppress(OSError):
            os.unlink(path)

    def _check_deletable(self, pool: str, folder: str) -> None:
        try:
            files = [entry for entry in coherence.listdir(folder) if not workspace.workspace_of(entry)]
        except FileNotFoundError:
            raise PoolNotFoundError(f"pool {pool!r} has been deleted") from None
        foreign = [entry for entry in files if not self._belongs(folder, entry)]
        if foreign := [entry for entry in foreign if coherence.exists(os.path.join(folder, entry))]:
            reason = f"pool {pool!r} was not deleted, as it holds files that are not its datasets"
            raise OSError(errno.ENOTEMPTY, f"{reason}: {listing(sorted(foreign))}")
        workspace.sweep(folder)
        if any(map(workspace.workspace_of, coherence.listdir(folder))):
            raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")


@contextlib.contextmanager
def deletion_named(pool: str, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in coherence.GONE:
            raise
        raise DatasetNotFoundError(f"dataset {name!r} of pool {pool!r} has been deleted") from None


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


@contextlib.contextmanager
def pool_named(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in coherence.GONE or coherence.exists(os.path.dirname(path)):
            raise
        raise PoolNotFoundError(f"the pool at {os.path.dirname(path)} has been deleted") from None


def fresh_space(path: str, *, resumable: bool) -> Workspace:
    with pool_named(path):
        if not resumable:
            return Workspace.create(os.path.dirname(path))
        space = Workspace.resumable(path)
        shutil.rmtree(space.path, ignore_errors=True)
        os.mkdir(space.path)
        return space


def left_space(path: str, data: str) -> Workspace | None:
    """That of an unfinished job, if it holds a plan and `data`."""
    if not coherence.exists(workspace.resume_path(path)):
        return None
    space = Workspace.resumable(path)
    if coherence.exists(space.file(PLAN)) and coherence.exists(space.file(data)):
        return space
    space.remove()
    return None


def write_plan(space: Workspace, note: dict[str, Any]) -> None:
    """Last, and in one step: it marks the draft as fit to resume."""
    Path(space.file("new")).write_text(json.dumps(note))
    coherence.flush_path(space.file("new"))
    os.replace(space.file("new"), space.file(PLAN))


def read_plan(space: Workspace) -> Any:
    return json.loads(Path(space.file(PLAN)).read_text())


def remove_superseded(path: str, own: Workspace) -> None:
    """Once a dataset is published, the unfinished work of an ended job on that name is of no use."""
    superseded = workspace.resume_path(path)
    if superseded != own.path and os.path.exists(superseded):
        with contextlib.suppress(OSError):
            workspace.remove_if_dead(superseded)


def without_locks(path: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"cannot write to {path} in place: the locks of its file system do not exclude other hosts, so "
        f"writes would be lost; {probing.LOCK_REMEDY}, or use collective calls such as load(), apply() and "
        "generate(), which need none"
    )
