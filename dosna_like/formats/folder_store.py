"""What backends that keep a store in a folder share: pools as folders, and drafts in hidden ones."""

import contextlib
import errno
import glob
import json
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from dosna_like.base.errors import AlreadyExistsError, CorruptDataError, PoolNotFoundError, listing
from dosna_like.formats import json_attrs
from dosna_like.formats.hdf5.versions import VERSION_ATTR
from dosna_like.formats.shared_store import Access, SharedStore, deleted
from dosna_like.formats.zarr.documents import DOCUMENT, as_text
from dosna_like.formats.zarr.stored import NOTE, check_format
from dosna_like.io import coherence, commits, probing, workspace
from dosna_like.io.blobs import FolderBlobs, check_local
from dosna_like.io.commits import Part
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.syncing import Unflushed, make_folders, sync_tree
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Draft, Layout, Ranks, Volume

_PLAN = "plan.json"
ZARR_MARK = ".zarr-backend"
ATTRS, _ATTRS_FORMAT = ".attrs.json", 1
"""The file with a pool's attributes, and its version."""
_FORMS = {"hdf5": (".h5", []), "zarr": ("", ["zarr.json"])}
"""For each backend, the suffix of a dataset's entry, and the file within that shows what it is."""


class FolderStore(SharedStore):
    """`name` is the folder, which every rank must see."""

    grows = True
    suffix = ""
    longest_name = math.inf
    """In bytes."""
    draft_type: "type[FolderDraft]"
    scratch_type: "type[FolderDraft]"

    def __init__(self, name: str, ranks: Ranks, *, readonly: bool, sync: bool | None) -> None:
        super().__init__(name, ranks, readonly=readonly, sync=sync)
        self._root = os.path.abspath(check_local(name))
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise NotADirectoryError(f"{name} is a file, but a store is a folder; dn.open reads single files")
        self._announced = False
        ranks.first(lambda: None if readonly else make_folders(self._root, sync is not False))
        coherence.renew_names(self._root)
        if not os.path.isdir(self._root):
            where = f" on rank {ranks.rank}; all ranks must see the same folder" if ranks.rank else ""
            raise FileNotFoundError(f"there is no store at {self._root}{where}")
        for folder in (self._root, os.path.dirname(self._root)):  # The command line opens pools as stores.
            coherence.notice_clients(folder)
        remote = coherence.agree_on_remote(self._root, ranks.share)
        unsafe = self._tried() if remote and not readonly else ""
        self.access = Access(readonly, ranks, sync, Unflushed(), unsafe)

    @abstractmethod
    def _is_dataset(self, path: str) -> bool | None:
        """None for a file that may be one, but cannot be read."""

    @abstractmethod
    def _rename(self, source: str, target: str, overwrite: bool) -> None:
        """On rank 0."""

    @abstractmethod
    def _tidy(self, pool: str) -> list[str]:
        """On rank 0, mend or remove what killed jobs have left beside datasets, and name what went."""

    @abstractmethod
    def _apply(self, part: Part, side: Descriptor | None) -> Iterable[str]:
        """A `commits.Apply` for a dataset."""

    @abstractmethod
    def id_of(self, path: str) -> str:
        """That of the dataset at a path. It is empty if there is none."""

    @abstractmethod
    def check_replaceable(self, path: str) -> None:
        """Raise if no draft could take the place of what is there."""

    @abstractmethod
    def tidy_name(self, path: str) -> None:
        """Remove what is no longer needed after a transaction has locked a name, and perhaps replaced it."""

    def apply(self, part: Part, side: Descriptor | None) -> Iterable[str]:
        return (commits.moved if os.path.basename(part.target) == ATTRS else self._apply)(part, side)

    def _pending(self, pool: str) -> list[Part]:
        folder = self._folder(pool)
        is_there = coherence.existed_lately(os.path.join(folder, commits.FOLDER))
        return commits.pending(os.path.realpath(folder)) if is_there else []

    def _complete_commits(self, pool: str, errors: tuple[type[Exception], ...] = (OSError,)) -> bool:
        """Wait for a live job's commit, or complete a killed job's. Gives whether there was any.

        Where that fails with one of the `errors`, readers still see the commit.
        """
        parts = self._pending(pool)
        for part in () if self.readonly else parts:
            with contextlib.suppress(*errors):
                with commits.locked_if_possible(part.target, self.apply, self.access.durable):
                    pass
                if part.kind == commits.NEW and os.path.basename(part.target) != ATTRS:
                    self.tidy_name(part.target)
        return bool(parts)

    def _committed(self, pool: str, name: str) -> tuple[str, Access] | None:
        """Before a dataset is opened. It gives one that a commit has not put in place, to be only read."""
        path = os.path.join(os.path.realpath(self._folder(pool)), name + self.suffix)
        part = self._complete_commits(pool) and commits.left_for(path)
        if part and part.kind == commits.NEW and not commits.is_superseded(part, self.id_of):
            return part.path, self.access._replace(unsafe="a killed job's commit could not be completed")
        return None

    def _coming(self, pool: str) -> set[str]:
        """The names that a commit is about to give."""
        entries = (os.path.basename(part.target) for part in self._pending(pool) if part.kind == commits.NEW)
        return {entry.removesuffix(self.suffix) for entry in entries if entry != ATTRS}

    @abstractmethod
    def _names(self, pool: str) -> list[str]:
        """Those of the datasets that are in place."""

    @abstractmethod
    def _contains(self, pool: str, name: str) -> bool:
        """Whether such a dataset is in place."""

    def names(self, pool: str) -> list[str]:
        """A commit may move its datasets meanwhile, so they are sought where they lie first, and last."""
        before, names = self._coming(pool), self._names(pool)
        return list({*before, *names, *(after := self._coming(pool)), *(self._names(pool) if after else ())})

    def contains(self, pool: str, name: str) -> bool:
        return name in self._coming(pool) or self._contains(pool, name)

    def attrs(self, pool: str) -> dict[str, Any]:
        self._complete_commits(pool)
        return json_attrs.exact_values(self.stored_attrs(pool))

    def stored_attrs(self, pool: str) -> dict[str, Any]:
        folder = os.path.realpath(self._folder(pool))
        path = os.path.join(folder, ATTRS)
        part = coherence.exists(os.path.join(folder, commits.FOLDER)) and commits.part_for(path)
        places = [os.path.dirname(part.path), folder] if part else [folder]
        if not (blob := next(filter(None, (FolderBlobs(x).get_listed(ATTRS) for x in places)), None)):
            self._entries(pool)  # It raises if the pool has gone.
            return {}
        try:
            fields: dict[str, Any] = json.loads(blob.data)
            check_format(path, fields["format"], _ATTRS_FORMAT)
            json_attrs.exact_values(fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptDataError(f"{path}, with the pool's attributes, is damaged: {error}") from None
        return fields

    @staticmethod
    def attrs_text(fields: Mapping[str, Any]) -> bytes:
        return as_text({"format": _ATTRS_FORMAT, **fields})

    def _is_sidecar(self, entry: str) -> bool:
        return entry.startswith(".") and entry.endswith(f"{self.suffix}.lock")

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

    def _path(self, pool: str, name: str) -> str:
        return os.path.join(self._folder(pool), name + self.suffix)

    def _new_path(self, pool: str, name: str) -> str:
        if len(os.fsencode(name)) > self.longest_name:
            raise ValueError(f"the name {name[:20]!r}... is too long: the limit is {self.longest_name} bytes")
        return self._path(pool, name)

    def _entries(self, pool: str) -> list[str]:
        with deletion_named(pool):
            return sorted(coherence.listdir(self._folder(pool)))

    def stage(
        self, pool: str, name: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Draft:
        self._use(pool)
        return self.draft_type.begin(self._new_path(pool, name), self.access, layout, attrs, plan)

    def scratch(self, pool: str, layout: Layout) -> Draft:
        """It never has to reach the disk."""
        access = Access(readonly=False, ranks=self.ranks, sync=False)
        return self.scratch_type.begin(self._path(pool, "scratch"), access, layout, {}, None)

    def resume(self, pool: str, name: str) -> tuple[Draft, str] | None:
        return self.draft_type.resume(self._path(pool, name), self.access)

    def rename(self, pool: str, old: str, new: str, overwrite: bool) -> None:
        def rename() -> None:
            if os.path.realpath(source) == os.path.realpath(target):
                raise ValueError(f"{old!r} cannot replace {new!r}, since both are links to one dataset")
            with deletion_named(pool, old):
                self._rename(source, target, overwrite)

        source, target = self._path(pool, old), self._new_path(pool, new)
        self.ranks.first(rename)
        coherence.renew_names(self._folder(pool))

    def cleanup(self, pool: str) -> list[str]:
        def clean() -> list[str]:
            coherence.new_call()
            self._complete_commits(pool, errors=())
            commits.sweep(self._folder(pool))
            return workspace.sweep(self._folder(pool)) + self._tidy(pool)

        return self.ranks.first(clean)

    def pools(self) -> list[str]:
        names = (name for name in coherence.listdir(self._root) if name[0] != ".")
        return [name for name in names if os.path.isdir(self._folder(name))]

    def create_pool(self, pool: str) -> None:
        def create() -> None:
            if not coherence.make_folder(self._folder(pool)):
                raise AlreadyExistsError(f"{self._folder(pool)} already exists")
            self.access.sync_names(self._root)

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
        self.access.sync_names(self._root)
        for entry in coherence.listdir(aside):
            self._remove(os.path.join(aside, entry), space)
        space.remove()

    def _remove(self, path: str, space: Workspace) -> None:
        """An entry of a pool that has left the store for this workspace."""
        space.unlink(path)

    def _check_deletable(self, pool: str, folder: str) -> None:
        with deletion_named(pool):
            files = [x for x in coherence.listdir(folder) if not workspace.workspace_of(x)]
        files = [x for x in files if x not in (commits.FOLDER, ATTRS, coherence.sidecar_path(ATTRS))]
        paths = (f"{folder}/{x}" for x in files if not coherence.is_unlinked(x) and not self._is_sidecar(x))
        if foreign := [os.path.basename(x) for x in paths if not self._is_dataset(x) and coherence.exists(x)]:
            reason = f"pool {pool!r} was not deleted, as it holds files that are not its datasets"
            raise OSError(errno.ENOTEMPTY, f"{reason}: {listing(sorted(foreign))}")
        if not all(list(map(workspace.remove_if_dead, workspace.found_in(folder)))):
            raise OSError(errno.EBUSY, f"pool {pool!r} was not deleted, as another job is writing to it")


class FolderDraft(Draft):
    """A dataset being built in a workspace. Rank 0 owns that; every rank holds it against `cleanup`."""

    needs_barriers = False
    data_name: ClassVar[str]
    """That of the dataset within the workspace."""

    def __init__(self, path: str, space: Workspace, access: Access, note: Any, layout: Layout | None) -> None:
        """Collective. `note` has the `plan`, and what `_create` gave. A resumed draft gets no `layout`."""
        self._path, self._space, self._access, self._data = path, space, access, space.file(self.data_name)

    @classmethod
    @abstractmethod
    def _create(cls, path: str, layout: Layout, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """On rank 0, store the dataset with no chunk written. Gives what writers must know, for JSON."""

    @abstractmethod
    def _move(self, overwrite: bool, check: Callable[[], None]) -> None:
        """On rank 0, give the dataset its name."""

    @abstractmethod
    def _published(self) -> Volume:
        """The volume under that name. It was opened earlier, as the name may soon go to another job's."""

    @classmethod
    def begin(
        cls, path: str, access: Access, layout: Layout, attrs: Mapping[str, Any], plan: str | None
    ) -> Self:
        def claim() -> Workspace:
            with pool_named(path):
                if plan is None:
                    return Workspace.create(os.path.dirname(path))
                space = Workspace.resumable(path)
                space.empty()
                coherence.make_folder(space.path)
                return space

        def prepare(space: Workspace) -> dict[str, Any]:
            note = {"plan": plan, **cls._create(space.file(cls.data_name), layout, attrs)}
            if plan is not None:  # Last, and in one step: it marks the draft as fit to resume.
                if access.durable:
                    sync_tree(space.path)
                FolderBlobs(space.path).replace(_PLAN, json.dumps(note).encode(), access.durable)
            return note

        def create(remote: list[bool]) -> tuple[str, bool, dict[str, Any]]:
            coherence.agree_on_remote(folder, lambda _: remote)
            spaces.append(claim())
            return spaces[0].path, any(remote), prepare(spaces[0])

        folder, spaces = os.path.dirname(path), list[Workspace]()
        try:
            with access.ranks.together(wait=False):
                claimed, remote, note = access.ranks.collect(coherence.is_remote(folder), create)
                coherence.agree_on_remote(folder, lambda _: [remote])
                spaces = spaces or [Workspace.join(claimed)]
                return cls(path, spaces[0], access, note, layout)
        except BaseException:
            for space in spaces:
                space.leave()
            raise

    @classmethod
    def resume(cls, path: str, access: Access) -> tuple[Self, str] | None:
        def claim() -> Workspace | None:
            if coherence.exists(workspace.resume_path(path)):
                space = Workspace.resumable(path)
                if coherence.exists(space.file(_PLAN)) and coherence.exists(space.file(cls.data_name)):
                    return space
                space.remove()
            return None

        if not (space := Workspace.shared(access.ranks, claim)):
            return None
        try:
            with access.ranks.together():
                note = access.ranks.first(lambda: json.loads(Path(space.file(_PLAN)).read_text()))
                return cls(path, space, access, note, None), note["plan"]
        except BaseException:
            space.release()
            raise

    def publish_if(self, check: Callable[[], None]) -> Volume:
        return self.publish(True, check)

    def publish(self, overwrite: bool, check: Callable[[], None] = lambda: None) -> Volume:
        def move() -> None:
            with pool_named(self._path):
                self._move(overwrite, check)

        self._access.ranks.first(move)
        coherence.renew_names(os.path.dirname(self._path))
        return self.published()

    def hand_over(self, path: str) -> None:
        """On rank 0, in place of `publish`: make the dataset a part of a commit, which syncs it."""
        self._space.check_held()
        os.rename(self._data, path)

    def published(self) -> Volume:
        """Collective, once the dataset has its name."""
        superseded = workspace.resume_path(self._path)  # An ended job's work on that name is of no use.
        if self._access.ranks.rank == 0 and superseded != self._space.path and os.path.exists(superseded):
            with contextlib.suppress(OSError):
                workspace.remove_if_dead(superseded)
        volume = self._published()
        self.discard()
        return volume

    def _drop_plan(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._space.file(_PLAN))
            self._access.sync_names(self._space.path)

    def discard(self) -> None:
        self._space.leave()

    def suspend(self) -> None:
        self._space.release()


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
        raise deleted(pool, name) from None


@contextlib.contextmanager
def pool_named(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in coherence.GONE or coherence.exists(os.path.dirname(path)):
            raise
        raise PoolNotFoundError(f"the pool at {os.path.dirname(path)} has been deleted") from None
