"""Names, as files in the folders of pools."""

import errno
import os
import stat
from collections.abc import Callable, Mapping
from typing import Any

from dosna_like import AlreadyExistsError, CorruptDataError
from dosna_like.formats.folder_store import FolderStore, deletion_named
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.create import VERSION_ATTR
from dosna_like.io import coherence, workspace
from dosna_like.io.files import File
from dosna_like.io.syncing import sync_path
from dosna_like.storage import Draft, Layout, Ranks, Volume
from dosna_like_hdf5._draft import HDF5Draft
from dosna_like_hdf5._editing import finish_killed_change, remove_if_orphan, renaming
from dosna_like_hdf5._growing import open_volume
from dosna_like_hdf5._volume import Access

SUFFIX = ".h5"


class HDF5Store(FolderStore):
    """Each dataset is one file."""

    suffix = SUFFIX

    def __init__(self, name: str, ranks: Ranks, *, readonly: bool, sync: bool | None) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._access = Access("stored" if readonly else "written", ranks, sync, self.unsafe, self.unflushed)

    def _belongs(self, folder: str, entry: str) -> bool:
        return _is_sidecar(entry) or bool(_is_ours(folder, entry))

    def _path(self, pool: str, name: str) -> str:
        return os.path.join(self._folder(pool), name + SUFFIX)

    def names(self, pool: str) -> list[str]:
        names = (entry.removesuffix(SUFFIX) for entry in self._entries(pool) if entry.endswith(SUFFIX))
        return [name for name in names if self.contains(pool, name)]

    def contains(self, pool: str, name: str) -> bool:
        coherence.renew_names_if_due(self._folder(pool))
        # A file too damaged to tell still counts, so that opening it says what is wrong.
        return _is_ours(self._folder(pool), name + SUFFIX) is not False

    def open(self, pool: str, name: str) -> Volume:
        self._use(pool)
        coherence.renew_names_if_due(self._folder(pool))
        if not self.readonly:
            finish_killed_change(self._path(pool, name), self._access.durable)
        with deletion_named(pool, name):
            return open_volume(self._path(pool, name), self._access)

    def delete(self, pool: str, name: str) -> None:
        self.delete_if(pool, name, lambda: None)

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def remove() -> None:
            with deletion_named(pool, name), renaming(self._path(pool, name), self._access.durable):
                check()
                os.unlink(self._path(pool, name))
            self.sync_names(self._folder(pool))

        self.ranks.first(remove)

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        self.ranks.first(lambda: self._rename(pool, old, new, overwrite))
        coherence.renew_names(self._folder(pool))

    def _rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        source, target = self._path(pool, old), self._path(pool, new)
        if os.path.realpath(source) == os.path.realpath(target):
            raise ValueError(f"{old!r} and {new!r} are links to one file, so neither can replace the other")
        first, second = sorted([source, target], key=os.path.realpath)  # Two renames cannot block each other.
        durable = self._access.durable
        with deletion_named(pool, old), renaming(first, durable) as one, renaming(second, durable) as other:
            if not overwrite and coherence.exists(target):
                raise AlreadyExistsError(f"{target} already exists; pass overwrite=True to replace it")
            if one and other and one.remote:  # Other hosts may have cached it before its last change.
                coherence.continue_count(*((one, other) if first == source else (other, one)))
            if durable:  # Other jobs that have written to it will look for it under its old name.
                sync_path(source)
            os.replace(source, target)
        self.sync_names(self._folder(pool))

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        self._use(pool)
        return HDF5Draft.begin(self._path(pool, name), layout, attrs, plan, self._access)

    def scratch(self, pool: str, layout: Layout) -> Draft:
        return HDF5Draft.scratch(self._folder(pool), layout, self.ranks)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        return HDF5Draft.resume(self._path(pool, name), self.ranks, self._access)

    def cleanup(self, pool: str) -> list[str]:
        return self.ranks.first(lambda: self._cleanup(pool))

    def _cleanup(self, pool: str) -> list[str]:
        folder = self._folder(pool)
        removed = workspace.sweep(folder)
        paths = [os.path.join(folder, entry) for entry in self._entries(pool)]
        for path in paths:
            if _is_ours(folder, os.path.basename(path)) is not False:
                finish_killed_change(path, self._access.durable)
        in_use = set(map(coherence.sidecar_path, paths))
        orphans = [path for path in paths if _is_sidecar(os.path.basename(path)) and path not in in_use]
        return removed + [path for path in orphans if remove_if_orphan(path)]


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
