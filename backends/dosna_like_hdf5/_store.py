"""Names, as files in the folders of pools, and the drafts that are given them."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dosna_like import CorruptDataError
from dosna_like.formats.folder_store import FolderDraft, FolderStore, deletion_named
from dosna_like.formats.hdf5 import metadata, redo
from dosna_like.formats.hdf5.checksums import Checksums
from dosna_like.formats.hdf5.create import Skeleton, create_skeleton
from dosna_like.formats.hdf5.versions import VERSION_ATTR
from dosna_like.formats.hdf5.writer import ChunkWriter
from dosna_like.formats.shared_store import Access
from dosna_like.io import coherence, commits, locks, sidecar
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.io.syncing import sync_path
from dosna_like.io.workspace import Workspace, move_into_place, name_taken
from dosna_like.storage import Layout, Transaction, Volume
from dosna_like_hdf5._editing import apply_part, id_of, replay_killed_change
from dosna_like_hdf5._growing import open_volume
from dosna_like_hdf5._revising import HDF5Transaction


class HDF5Draft(ChunkWriter, FolderDraft):
    """It has a journal if it may be resumed."""

    data_name, checksummed = "data.h5", True

    def __init__(self, path: str, space: Workspace, access: Access, note: Any, layout: Layout | None) -> None:
        FolderDraft.__init__(self, path, space, access, note, layout)
        self.layout = layout or access.ranks.first(lambda: open_volume(self._data, Access()).layout)
        skeleton = Skeleton(note["address"], Checksums(*note.get("checksums", ())))
        journaled = note["plan"] is not None
        super().__init__(self._data, self.layout, skeleton, access.ranks, access.durable, journaled)

    @classmethod
    def _create(cls, path: str, layout: Layout, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return create_skeleton(path, layout, attrs, checked=cls.checksummed)._asdict()

    def finish(self) -> Volume:  # type: ignore[override]
        super().finish()
        self._volume = open_volume(self._data, self._access)
        return self._volume

    def _move(self, overwrite: bool, check: Callable[[], None]) -> None:
        """Other hosts have flushed their parts to the server, and the rest is in this host's cache."""
        if self._access.durable:
            self.file.sync()
        with _renaming(self._path, self._access.durable):
            check()
            self._drop_plan()  # The draft's own name may stay, and then leads to live data.
            move_into_place(self._data, self._path, overwrite)
        self._access.sync_names(os.path.dirname(self._path))

    def _published(self) -> Volume:
        self._volume.file.moved_to(self._path)
        self._volume.file.open().follow_name()
        return self._volume

    def discard(self) -> None:
        self.close()
        try:
            if self.file.remote:  # NFS cannot remove what a rank on this host still has open.
                self._group.share(None)
        finally:
            super().discard()

    def suspend(self) -> None:
        self.close()
        super().suspend()


class HDF5Scratch(HDF5Draft):
    checksummed = False


class HDF5Store(FolderStore):
    """Each dataset is one file."""

    suffix, draft_type, scratch_type = ".h5", HDF5Draft, HDF5Scratch
    takes_strips = True

    def _is_dataset(self, path: str) -> bool | None:
        if os.path.basename(path).startswith(".") or not path.endswith(self.suffix):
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

    def _names(self, pool: str) -> list[str]:
        names = (x.removesuffix(self.suffix) for x in self._entries(pool) if x.endswith(self.suffix))
        return [name for name in names if self._contains(pool, name)]

    def _contains(self, pool: str, name: str) -> bool:
        coherence.renew_names_if_due(self._folder(pool))
        # A file too damaged to tell still counts, so that opening it says what is wrong.
        return self._is_dataset(self._path(pool, name)) is not False

    def open(self, pool: str, name: str) -> Volume:
        self._use(pool)
        coherence.renew_names_if_due(self._folder(pool))
        if committed := self._committed(pool, name):
            with contextlib.suppress(FileNotFoundError):  # Another job has just put it in place.
                return open_volume(*committed)
        if not self.readonly:
            _finish_killed_change(self._path(pool, name), self.access.durable)
        with deletion_named(pool, name):
            return open_volume(self._path(pool, name), self.access)

    def transaction(self, pool: str) -> Transaction:
        return HDF5Transaction(self, pool)

    def _apply(self, part: commits.Part, side: Descriptor | None) -> list[str]:
        return apply_part(self.access.durable, part, side)

    def id_of(self, path: str) -> str:
        return id_of(path)

    def check_replaceable(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            raise IsADirectoryError(f"{path} is a folder, so no dataset replaces it")

    def tidy_name(self, path: str) -> None:
        with _at_rest(path, self.access.durable) as side:
            if side and not (coherence.exists(path) if side.remote else side.size()):
                os.unlink(side.path)

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def remove() -> None:
            with deletion_named(pool, name), _renaming(self._path(pool, name), self.access.durable):
                check()
                os.unlink(self._path(pool, name))
            self.access.sync_names(self._folder(pool))

        self.ranks.first(remove)

    def _rename(self, source: str, target: str, overwrite: bool) -> None:
        first, second = sorted([source, target], key=os.path.realpath)  # Two renames cannot block each other.
        with _renaming(first, self.access.durable) as one, _renaming(second, self.access.durable) as other:
            if not overwrite and coherence.exists(target):
                raise name_taken(target)
            if one and other and one.remote:  # Other hosts may have cached it before its last change.
                coherence.continue_count(*((one, other) if first == source else (other, one)))
            if self.access.durable:  # Other jobs that have written to it will look for it under its old name.
                sync_path(source)
            os.replace(source, target)
        self.access.sync_names(os.path.dirname(target))

    def _tidy(self, pool: str) -> list[str]:
        paths = [os.path.join(self._folder(pool), entry) for entry in self._entries(pool)]
        for path in paths:
            if self._is_dataset(path) is not False:
                _finish_killed_change(path, self.access.durable)
        in_use = set(map(coherence.sidecar_path, paths))
        orphans = [path for path in paths if self._is_sidecar(os.path.basename(path)) and path not in in_use]
        return list(filter(_remove_if_orphan, orphans))


@contextlib.contextmanager
def _at_rest(path: str, sync: bool) -> Iterator[Descriptor | None]:
    """Keep other jobs from a file, after completing the change that a killed writer left.

    Gives its sidecar; or None, where that cannot be made or locked, and so nobody writes in place.
    """
    folder, name = os.path.split(path)
    apply, real_path = functools.partial(apply_part, sync), os.path.realpath(path)
    if os.path.islink(path) and commits.part_for(link := os.path.join(os.path.realpath(folder), name)):
        with commits.locked_if_possible(link, apply, sync):  # A commit replaces the link itself.
            real_path = os.path.realpath(path)
    with commits.locked_if_possible(real_path, apply, sync) as side:
        replay_killed_change(path, side, sync)
        yield side


@contextlib.contextmanager
def _renaming(path: str, sync: bool) -> Iterator[Descriptor | None]:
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


def _finish_killed_change(path: str, sync: bool) -> None:
    """Also gives a remote dataset the sidecar that it lacks, if it was copied there."""
    real_path = os.path.realpath(path)
    with contextlib.suppress(OSError):
        remote = coherence.is_remote(os.path.dirname(real_path))
        with sidecar.create(real_path) if remote else Descriptor(coherence.sidecar_path(real_path)) as side:
            if not redo.is_recorded(side):
                return
        with _at_rest(path, sync):
            pass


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
