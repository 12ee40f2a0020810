"""What backends that keep a store in a folder share: pools as folders, and drafts in hidden ones."""

import contextlib
import errno
import glob
import json
import os
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dosna_like.base.errors import (
    AlreadyExistsError,
    DatasetNotFoundError,
    PoolNotFoundError,
    ReadOnlyError,
    listing,
)
from dosna_like.formats.hdf5.create import VERSION_ATTR
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import NOTE
from dosna_like.io import coherence, probing, workspace
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.syncing import Unflushed, make_folders, sync_path, sync_tree
from dosna_like.io.urls import check_local
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Ranks, Store

PLAN = "plan.json"
ZARR_MARK = ".zarr-backend"
_FORMS = {"hdf5": (".h5", []), "zarr": ("", ["zarr.json"])}
"""For each backend, the suffix of a dataset's entry, and the file within that shows what it is."""


class FolderStore(Store):
    """`name` is the folder, which every rank must see."""

    whole_chunks = grows = True
    suffix = ""

    def __init__(self, name: str, ranks: Ranks, *, readonly: bool, sync: bool | None) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root = os.path.abspath(check_local(name))
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise NotADirectoryError(f"{name} is a file, but a store is a folder; dn.open reads single files")
        self.unflushed, self._announced = Unflushed(), False
        ranks.first(lambda: None if readonly else make_folders(self._root, sync is not False))
        coherence.renew_names(self._root)
        if not os.path.isdir(self._root):
            where = f" on rank {ranks.rank}; all ranks must see the same folder" if ranks.rank else ""
            raise FileNotFoundError(f"there is no store at {self._root}{where}")
        for folder in (self._root, os.path.dirname(self._root)):  # The command line opens pools as stores.
            coherence.notice_clients(folder)
        remote = coherence.agree_on_remote(self._root, ranks.share)
        self.unsafe = self._tried() if remote and not readonly else ""
        """Why the mount cannot make writes in place safe, if so."""

    @abstractmethod
    def _belongs(self, folder: str, entry: str) -> bool:
        """Whether an entry of a pool's folder is a dataset, or is kept for one."""

    def flush(self) -> None:
        self.unflushed.flush()

    def sync_names(self, folder: str) -> None:
        if self.sync is not False:
            sync_path(folder)

    def _use(self, pool: str) -> None:
        """Before a dataset is opened or begun. A folder that only stands in for a pool is left unmarked."""
        if pool != "." and not self._announced:
            coherence.announce_client(self._root)
            self._announced = True
        coherence.notice_clients(self._root)

    def other_form(self, pool: str, name: str) -> str:
        """The end of a "not found" message, if the pool's folder holds that name in another form."""
        for backend, (suffix, inner) in _FORMS.items():
            path = os.path.join(self._folder(pool), name + suffix)
            if os.path.isfile(os.path.join(path, *inner)):
                way = "" if suffix == self.suffix else f"a cluster with backend={backend!r} or "
                return f", though there is {path}; {way}dn.open may read it"
        return ""

    def _tried(self) -> str:
        """Collective. Several ranks try the first folder that takes a new file, if any does."""
        ranks, no_locks = self.ranks, f"its locks do not exclude other hosts; {probing.LOCK_REMEDY}"
        if any(ranks.share(coherence.keeps_locks_local(self._root))):
            return no_locks
        for pool in ranks.first(lambda: [".", *self.pools()[:8]]) if ranks.size > 1 else ():
            with contextlib.suppress(OSError), ranks.together():
                if probing.stale_names(self._folder(pool), ranks)[0]:
                    return f"it hides the names that other hosts change; {probing.NAME_REMEDY}"
                return "" if probing.locks_exclude(self._folder(pool), ranks) else no_locks
        return ""

    def _folder(self, pool: str) -> str:
        return os.path.normpath(os.path.join(self._root, pool))

    def _entries(self, pool: str) -> list[str]:
        with deletion_named(pool):
            return sorted(coherence.listdir(self._folder(pool)))

    def pools(self) -> list[str]:
        names = (name for name in coherence.listdir(self._root) if name[0] != ".")
        return [name for name in names if os.path.isdir(self._folder(name))]

    def create_pool(self, pool: str) -> None:
        def create() -> None:
            if not coherence.make_folder(self._folder(pool)):
                raise AlreadyExistsError(f"{self._folder(pool)} already exists")
            self.sync_names(self._root)

        self.ranks.first(create)
        coherence.renew_names(self._root)

    def delete_pool(self, pool: str) -> None:
        self.ranks.first(lambda: self._delete_pool(pool))

    def _delete_pool(self, pool: str) -> None:
        """The folder leaves in one step, so that neither a kill nor another job meets half a pool."""
        folder = self._folder(pool)
        self._check_deletable(pool, folder)
        workspace.sweep_drafts(self._root)  # What NFS kept of earlier pools, for files that were open.
        space = Workspace.create(self._root)
        with deletion_named(pool):
            try:
                os.rename(folder, aside := space.file("pool"))
            except OSError:
                space.remove()
                raise
        try:
            if os.path.islink(aside):  # Its target is named from the store's folder.
                aside = os.path.join(self._root, os.readlink(aside))
            self._check_deletable(pool, aside)  # Something may have come since the first look.
        except BaseException:
            os.rename(space.file("pool"), folder)
            space.remove()
            raise
        self.sync_names(self._root)
        for entry in coherence.listdir(aside):
            self._remove(os.path.join(aside, entry), space)
        space.remove()

    def _remove(self, path: str, space: Workspace) -> None:
        """An entry of a pool that has left the store for this workspace."""
        space.unlink(path)

    def _check_deletable(self, pool: str, folder: str) -> None:
        with deletion_named(pool):
            files = [entry for entry in coherence.listdir(folder) if not workspace.workspace_of(entry)]
        others = (x for x in files if not coherence.is_unlinked(x) and not self._belongs(folder, x))
        if foreign := [entry for entry in others if coherence.exists(os.path.join(folder, entry))]:
            reason = f"pool {pool!r} was not deleted, as it holds files that are not its datasets"
            raise OSError(errno.ENOTEMPTY, f"{reason}: {listing(sorted(foreign))}")
        if not all(list(map(workspace.remove_if_dead, workspace.found_in(folder)))):
            raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")


def backend_at(folder: str) -> str:
    """That of a store or a pool. One that holds both kinds of dataset, or neither, is "hdf5"."""

    def paths(name: str) -> Iterator[str]:
        for pattern in (name, f"*/{name}"):
            yield from filter(os.path.isfile, glob.iglob(os.path.join(glob.escape(folder), pattern)))

    def holds(path: str, mark: str, length: int) -> bool:
        with contextlib.suppress(OSError), Descriptor(path) as file:
            return mark.encode() in file.read(0, length)
        return False

    coherence.renew_names(folder)
    if any(holds(path, VERSION_ATTR, 4096) for path in paths("*.h5")):
        return "hdf5"
    arrays = (holds(path, f'"{NOTE}"', 1 << 24) for path in paths(f"*/{DOCUMENT}"))
    return "zarr" if os.path.exists(os.path.join(folder, ZARR_MARK)) or any(arrays) else "hdf5"


@contextlib.contextmanager
def deletion_named(pool: str, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in coherence.GONE:
            raise
        if name is None:
            raise PoolNotFoundError(f"pool {pool!r} has been deleted") from None
        raise DatasetNotFoundError(f"dataset {name!r} of pool {pool!r} has been deleted") from None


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
        space.empty()
        coherence.make_folder(space.path)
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


def write_plan(space: Workspace, note: dict[str, Any], sync: bool) -> None:
    """Last, and in one step: it marks the draft as fit to resume."""
    if sync:
        sync_tree(space.path)
    FolderBlobs(space.path).replace(PLAN, json.dumps(note).encode(), sync)


def drop_plan(space: Workspace, sync: bool) -> None:
    """Before the draft gets its name, which makes it live data."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(space.file(PLAN))
        if sync:
            sync_path(space.path)


def read_plan(space: Workspace) -> Any:
    return json.loads(Path(space.file(PLAN)).read_text())


def remove_superseded(path: str, own: Workspace) -> None:
    """Once a dataset is published, the unfinished work of an ended job on that name is of no use."""
    superseded = workspace.resume_path(path)
    if superseded != own.path and os.path.exists(superseded):
        with contextlib.suppress(OSError):
            workspace.remove_if_dead(superseded)


def check_in_place(path: str, unsafe: str) -> None:
    if unsafe:
        raise ReadOnlyError(
            f"cannot write to {path} in place, since its file system would lose writes: {unsafe}, or use "
            "collective calls such as load(), apply() and generate(), which are safe there"
        )
