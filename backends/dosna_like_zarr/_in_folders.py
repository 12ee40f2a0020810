"""A store in a folder: `store/pool/name` is a plain Zarr array.

Few file systems can give a folder a name that another has in one step. So the old folder first moves to a
hidden name, under the dataset's locks. For as long as the name itself is missing, that folder is the
dataset: readers open it there, and the next writer moves it back.
"""

import contextlib
import functools
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dosna_like.base.errors import AlreadyExistsError, CorruptDataError, DatasetNotFoundError
from dosna_like.base.grid import Array, Region, Tiling, at, whole
from dosna_like.base.threads import overlapped
from dosna_like.formats.folder_store import ZARR_MARK, FolderDraft, FolderStore, deletion_named
from dosna_like.formats.folder_transaction import FolderRevision, FolderTransaction
from dosna_like.formats.shared_store import Access, deleted, replaced
from dosna_like.formats.zarr.documents import DOCUMENT, as_text
from dosna_like.formats.zarr.stored import FORMAT, NOTE, Metadata, is_stored
from dosna_like.io import coherence, commits, locks, workspace
from dosna_like.io.blobs import PART, FolderBlobs
from dosna_like.io.commits import Part
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.syncing import IN_FLIGHT, sync_if_present, sync_tree
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Layout, Source, Transaction, Volume
from dosna_like_hdf5 import HDF5Scratch
from dosna_like_zarr._zarr_volume import Edit, ZarrDraft, ZarrRevision, ZarrVolume

_LOCK, _ASIDE = ".lock", ".old"
_FEW = 1000  # For more names, a listing is quicker than a look at each.


class _FolderVolume(ZarrVolume):
    """Writers hold the locks of its sidecar, and replace each file in one step."""

    blobs: FolderBlobs

    def __init__(self, path: str, access: Access) -> None:
        super().__init__(FolderBlobs(path, not access.readonly), access, IN_FLIGHT if access.durable else 1)
        self._path, self._real_path = path, os.path.realpath(path)
        self._unsynced: set[str] = set()
        """The folders whose names have changed."""
        self._syncing = threading.Lock()

    def moved_to(self, path: str) -> "_FolderVolume":
        self.blobs = FolderBlobs(path, self.eager)
        self.url, self._path, self._real_path = path, path, os.path.realpath(path)
        return self

    def check_current(self) -> None:
        coherence.new_write()
        if not coherence.exists(self._path):
            raise DatasetNotFoundError(f"{self._path} has been deleted, so it cannot be written")
        try:
            self.metadata_in(self.blobs.get_listed(DOCUMENT))
        except FileNotFoundError:
            raise replaced(self._path) from None

    @contextlib.contextmanager
    def _changing(self, chunks: range | None = None) -> Iterator[None]:
        self._access.check_in_place(self._path)
        sync = self._access.durable
        try:
            with commits.locked(self._real_path, functools.partial(_apply_part, sync), sync, chunks):
                self.check_current()
                if chunks:
                    self.check()
                yield
        except OSError as error:
            self._raise_explained(error, self._path)
        finally:
            coherence.new_write()

    def await_commit(self) -> None:
        if staged := self._left_in_folder():
            if not self._access.readonly:
                with contextlib.suppress(OSError, DatasetNotFoundError), self._changing():
                    pass
            self.show_staged(staged)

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
        self._replace(key, edit(self.blobs.get_listed(key)))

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
        layout, step = self.layout, self.layout.chunks[0]
        if row % step:
            fill = np.asarray(layout.fillvalue, layout.dtype)
            self._store_rows(row, np.broadcast_to(fill, (-row % step, *layout.shape[1:])))
        self.remove_chunks(row)

    def remove_chunks(self, start: int, stop: int = 1 << 62) -> None:
        """Those that begin within these rows."""
        step, top = self.layout.chunks[0], os.path.join(self._path, "c")
        wanted = range(-(-start // step), -(-stop // step))
        if len(wanted) < _FEW and not self.blobs.remote:
            names = [name for name in map(str, wanted) if os.path.lexists(os.path.join(top, name))]
        else:
            names = coherence.listdir(top) if wanted and coherence.exists(top) else []
        for name in (name for name in names if name.isdecimal() and int(name) in wanted):
            (shutil.rmtree if len(self.layout.shape) > 1 else os.unlink)(os.path.join(top, name))
            self._unsynced.update([top] if self._access.durable else [])


class _Revision(ZarrRevision, FolderRevision):
    volume: _FolderVolume

    def __init__(self, volume: _FolderVolume, part: Part, rows: int | None, attrs: Mapping[str, Any]) -> None:
        super().__init__(volume, FolderBlobs(part.path, write_behind=volume._access.durable), rows, attrs)
        self.part = part

    def begin(self) -> None:
        """What a killed append or an earlier length has left must not show."""
        if self.volume.metadata(fresh=False).note["format"] < FORMAT:  # It has just been raised.
            self.volume.check_current()
        super().begin()
        os.mkdir(self.part.path)
        if self.rows is not None:
            self.volume.remove_chunks(self.volume.layout.shape[0], self.rows)
            self.volume._sync_names()

    def read_into(self, region: Region, out: Array) -> None:
        volume, found = self.volume, self.volume.tiling.locate(region)
        assert found
        if not (blob := volume.blobs.get_listed(volume.key(found[0]))):
            volume.check_never_written(found[0])
        out[...] = at(volume.decoded(found[0], blob.data if blob else None), found[1])

    def tidy(self) -> None:
        if self.rows is not None:
            self.volume.remove_chunks(self.rows, self.volume.layout.shape[0])

    def abandon(self) -> None:
        """All is in the workspace."""


class _Transaction(FolderTransaction):
    def _can_revise(self, volume: Any, side: Descriptor) -> bool:
        return os.access(volume.url, os.W_OK)

    def _raise_version(self, path: str, side: Descriptor) -> None:
        document = _document(path)
        if document and document["attributes"][NOTE].get("format") == 1 and os.access(path, os.W_OK):
            document["attributes"][NOTE]["format"] = FORMAT
            FolderBlobs(path).replace(DOCUMENT, as_text(document), self._access.durable)
            self._access.sync_names(path)
            coherence.new_write()

    def _revision(
        self, volume: Any, part: Part, rows: int | None, attrs: Mapping[str, Any]
    ) -> FolderRevision:
        return _Revision(volume, part, rows, attrs)


class _Draft(ZarrDraft, FolderDraft):
    data_name = "data"

    def __init__(self, path: str, space: Workspace, access: Access, note: Any, layout: Layout | None) -> None:
        FolderDraft.__init__(self, path, space, access, note, layout)
        coherence.renew_names(space.path)
        super().__init__(FolderBlobs(self._data, write_behind=access.durable), access)

    @classmethod
    def _create(cls, path: str, layout: Layout, attrs: Mapping[str, Any]) -> dict[str, Any]:
        FolderBlobs(os.path.dirname(path)).put(f"{cls.data_name}/{DOCUMENT}", Metadata.new(layout, attrs))
        return {}

    def _intact(self, numbers: list[int]) -> list[int]:
        """A kill or a power cut may have left a file short, so each is read."""

        def is_whole(number: int) -> bool:
            with contextlib.suppress(CorruptDataError):
                return self._array.decode(number, None) is not None
            return False

        mine = numbers[self._ranks.rank :: self._ranks.size]
        own = [number for number in mine if not is_whole(number)]
        broken = self._ranks.collect(own, lambda shares: {number for share in shares for number in share})
        return [number for number in numbers if number not in broken]

    def finish(self) -> Source:
        source = super().finish()
        self._volume = _FolderVolume(self._data, self._access)
        return source

    def _move(self, overwrite: bool, check: Callable[[], None]) -> None:
        if self._access.durable and not self._blobs.remote:  # A client has synced each file.
            sync_tree(self._data)
        with _renaming(self._access.durable, self._path):
            check()
            self._space.check_held()
            _move_folder(self._data, self._path, overwrite)
            self._access.sync_names(os.path.dirname(self._path))  # Only then may the old folder go.

    def _published(self) -> Volume:
        return self._volume.moved_to(self._path)


class ZarrFolderStore(FolderStore):
    longest_name = 240  # The sidecar of a longer one does not show the name.
    # Scratch is read back in other blocks, and HDF5 gives a part of a chunk without reading the whole.
    draft_type, scratch_type = _Draft, HDF5Scratch

    def _is_dataset(self, path: str) -> bool:
        return _is_array(path)

    def _remove(self, path: str, space: Workspace) -> None:
        _remove_array(path)

    def create_pool(self, pool: str) -> None:
        """The mark tells a cluster that names no backend, even while there is no dataset."""
        super().create_pool(pool)
        with contextlib.suppress(PermissionError):
            self.ranks.first(lambda: FolderBlobs(self._root).put(ZARR_MARK, b""))

    def _candidates(self, pool: str) -> dict[str, bool]:
        """Names, and whether each is listed. One is not while its dataset is replaced, but its sidecar is."""
        entries = [entry for entry in self._entries(pool) if not workspace.workspace_of(entry)]
        locked = {entry[1:].removesuffix(_LOCK) for entry in entries if self._is_sidecar(entry)}
        listed = {entry for entry in entries if entry[0] != "."}
        return {name: name in listed for name in listed | locked if name and name[0] != "."}

    def _names(self, pool: str) -> list[str]:
        found = self._candidates(pool).items()
        return [name for name, listed in found if _located(self._path(pool, name), listed)]

    def _contains(self, pool: str, name: str) -> bool:
        coherence.renew_names_if_due(self._folder(pool))
        return len(os.fsencode(name)) <= self.longest_name and bool(_located(self._path(pool, name)))

    def open(self, pool: str, name: str) -> Volume:
        self._use(pool)
        coherence.renew_names_if_due(self._folder(pool))
        if committed := self._committed(pool, name):
            with contextlib.suppress(FileNotFoundError):  # Another job has just put it in place.
                return _FolderVolume(*committed)
        path = self._path(pool, name)
        while found := _located(path):
            if found != path and not self.readonly:
                with _renaming(self.access.durable, path):  # It completes what a killed job has left.
                    continue
            with contextlib.suppress(FileNotFoundError):  # Another job is replacing it this instant.
                return _FolderVolume(found, self.access)
        raise deleted(pool, name)

    def transaction(self, pool: str) -> Transaction:
        return _Transaction(self, pool)

    def _apply(self, part: Part, side: Descriptor | None) -> list[str]:
        return _apply_part(self.access.durable, part, side)

    def id_of(self, path: str) -> str:
        return _id_of(path)

    def check_replaceable(self, path: str) -> None:
        _check_replaceable(path)

    def tidy_name(self, path: str) -> None:
        with _renaming(self.access.durable, path):
            pass

    def delete_if(self, pool: str, name: str, check: Callable[[], None]) -> None:
        def remove() -> None:
            with (
                deletion_named(pool, name),
                _renaming(self.access.durable, self._path(pool, name)) as take_away,
            ):
                check()
                take_away(self._path(pool, name))
                self.access.sync_names(self._folder(pool))

        self.ranks.first(remove)
        coherence.renew_names(self._folder(pool))

    def _rename(self, source: str, target: str, overwrite: bool) -> None:
        with _renaming(self.access.durable, source, target):
            _move_folder(source, target, overwrite)
            self.access.sync_names(os.path.dirname(target))

    def _tidy(self, pool: str) -> list[str]:
        found = ((self._path(pool, name), listed) for name, listed in sorted(self._candidates(pool).items()))
        paths = (path for path, listed in found if not listed or _located(path))
        return [gone for path in paths for gone in _tidied(path, self.access.durable)]


def _apply_part(sync: bool, part: Part, side: Descriptor | None) -> list[str]:
    """A `commits.Apply`. The next job that renames the dataset removes the folder that this sets aside."""
    staged, path = part.path, commits.present_target(part, _id_of)
    if part.kind == commits.NEW:
        if coherence.exists(path) and coherence.exists(staged):
            _remove_array(_aside_path(path))
            os.rename(path, _aside_path(path))
        return commits.moved(part, side)
    if not (new := FolderBlobs(staged).get_listed(DOCUMENT)):
        return [path]
    old = FolderBlobs(path).get_listed(DOCUMENT)
    if not (
        old and is_stored(old) and Metadata(json.loads(new.data)).follows(Metadata(json.loads(old.data)))
    ):
        raise commits.Outdated(part)
    changed = _merge(staged, path, ["c"]) if coherence.exists(os.path.join(staged, "c")) else []
    overlapped(sync_if_present, changed if sync else [], IN_FLIGHT)
    os.replace(os.path.join(staged, DOCUMENT), os.path.join(path, DOCUMENT))
    return [path]


def _merge(source: str, target: str, names: list[str]) -> list[str]:
    """Move some entries of a folder into another, and give the folders whose names have changed."""
    changed, present = [], coherence.names_beside(os.path.join(target, "c"))
    for name in names:
        inner, place = os.path.join(source, name), os.path.join(target, name)
        if os.path.isdir(inner) and coherence.is_among(place, present):
            changed += _merge(inner, place, coherence.listdir(inner))
        else:
            os.replace(inner, place)
            changed.append(target)
    return list(dict.fromkeys(changed))


def _tidied(path: str, sync: bool) -> list[str]:
    """Remove what killed writers left of one dataset, and name it. Taking its locks does most of that."""
    hidden = list(filter(coherence.exists, (_aside_path(path), coherence.sidecar_path(path))))
    with _renaming(sync, path):
        entries = coherence.listdir(path) if coherence.exists(path) else []
        parts = [os.path.join(path, entry) for entry in entries if entry.startswith(PART)]
        for part in parts:
            os.unlink(part)
    return [each for each in hidden if not coherence.exists(each)] + parts


def _aside_path(path: str) -> str:
    return coherence.sidecar_path(path).removesuffix(_LOCK) + _ASIDE


def _is_array(path: str) -> bool:
    try:
        return is_stored(FolderBlobs(path).get_listed(DOCUMENT))
    except (PermissionError, IsADirectoryError):
        return False


def _document(path: str) -> Any:
    """The description of the dataset at a path, or None."""
    with contextlib.suppress(PermissionError, IsADirectoryError, ValueError, TypeError, KeyError):
        blob = FolderBlobs(path).get_listed(DOCUMENT)
        if blob and isinstance((document := json.loads(blob.data))["attributes"][NOTE], dict):
            return document
    return None


def _id_of(path: str) -> str:
    return str(document["attributes"][NOTE].get("id", "")) if (document := _document(path)) else ""


def _located(path: str, listed: bool = True) -> str | None:
    """The folder of the dataset that has this name. A client may still find one that is not `listed`."""
    if listed and _is_array(path):
        return path
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError, PermissionError, locks.NoLocksError):
            side = stack.enter_context(coherence.open_current(coherence.sidecar_path(path)))
            stack.enter_context(locks.locked(side, 0, shared=True))
        found = path if coherence.exists(path) else _aside_path(path)
        return found if coherence.exists(found) and _is_array(found) else None


@contextlib.contextmanager
def _renaming(sync: bool, *paths: str) -> Iterator[Callable[[str], None]]:
    """Keep other jobs from some names. Gives a function that takes a folder away.

    The folders are emptied after the locks are released.
    """
    taken: list[Workspace] = []

    def take_away(path: str) -> None:
        taken.append(space := Workspace.create(os.path.dirname(path)))
        os.rename(path, space.file("old"))

    def settle(path: str) -> None:
        if coherence.exists(aside := _aside_path(path)):
            if coherence.exists(path):
                take_away(aside)
            else:
                os.rename(aside, path)

    try:
        with contextlib.ExitStack() as stack:
            for path in sorted(paths):  # Two renames cannot block each other.
                apply = functools.partial(_apply_part, sync)
                if stack.enter_context(commits.locked_if_possible(path, apply, sync)):
                    stack.callback(_remove_unused_sidecar, path)
                stack.callback(settle, path)
                settle(path)
            yield take_away
    finally:
        for space in taken:
            _remove_array(space.file("old"))
            space.remove()


def _remove_unused_sidecar(path: str) -> None:
    if not coherence.exists(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(coherence.sidecar_path(path))


def _check_replaceable(path: str) -> None:
    if not _is_array(path):
        raise AlreadyExistsError(f"{path} is not a dataset of this store, so it is not replaced")


def _move_folder(source: str, path: str, overwrite: bool) -> None:
    """Within `_renaming`."""
    if coherence.exists(path):
        _check_replaceable(path)
        if not overwrite:
            raise workspace.name_taken(path)
        os.rename(path, _aside_path(path))
    os.rename(source, path)


def _remove_array(path: str) -> None:
    """The description goes first, so that no reader takes a chunk that has gone for the fill value."""
    with contextlib.suppress(OSError):
        os.unlink(path if os.path.islink(path) or os.path.isfile(path) else os.path.join(path, DOCUMENT))
    shutil.rmtree(path, ignore_errors=True)
