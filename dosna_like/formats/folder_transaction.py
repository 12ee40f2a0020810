"""Changes to several datasets of a pool in a folder, as one commit. Rank 0 holds the locks."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from dosna_like.formats import json_attrs
from dosna_like.formats.folder_store import ATTRS, FolderDraft, FolderStore, pool_named
from dosna_like.io import coherence, commits, locks
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.commits import CHANGES, NEW, Part
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.syncing import sync_tree
from dosna_like.io.workspace import Workspace, name_taken
from dosna_like.storage import Replacement, Revision, Transaction, Volume


class FolderRevision(Revision):
    """It fills a part of the kind `changes`."""

    part: Part

    @abstractmethod
    def begin(self) -> None:
        """On rank 0, before any chunk is written."""

    @abstractmethod
    def finish(self) -> None:
        """Collective. Complete the part."""

    @abstractmethod
    def tidy(self) -> None:
        """On rank 0, once the part has been applied. The locks of the chunks are still held."""

    @abstractmethod
    def abandon(self) -> None:
        """On rank 0, if there was no commit, once no rank writes any more."""

    @abstractmethod
    def close(self) -> None:
        """On every rank."""


class FolderTransaction(Transaction, ABC):
    store: FolderStore

    def __init__(self, store: FolderStore, pool: str) -> None:
        super().__init__(store, pool)
        self._access, self._folder = store.access, os.path.realpath(store._folder(pool))
        self._held = contextlib.ExitStack()
        self._sides: dict[str, Descriptor | None] = {}
        self._space: Workspace | None = None
        self._space_path = ""
        self._volumes: Mapping[str, Volume] = {}
        self._revisions: list[FolderRevision] = []
        self._replaced: list[str] = []
        self._targets: dict[str, commits.Identity] = {}
        self._is_committed = False

    @abstractmethod
    def _can_revise(self, volume: Any, side: Descriptor) -> bool:
        """On rank 0."""

    @abstractmethod
    def _raise_version(self, path: str, side: Descriptor) -> None:
        """On rank 0. Give a dataset a format version that is refused by code that knows no commits."""

    @abstractmethod
    def _revision(
        self, volume: Any, part: Part, rows: int | None, attrs: Mapping[str, Any]
    ) -> FolderRevision:
        """Collective."""

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name + self.store.suffix)

    def _lock(self, paths: Iterable[str]) -> None:
        """In one order, so that two jobs cannot block each other. Readers are not yet kept out."""
        wanted = {each for path in paths for each in (path, os.path.realpath(path))}
        for path in sorted(wanted - self._sides.keys()):
            lock = commits.locked_if_possible(path, self.store.apply, self._access.durable, metadata=False)
            self._sides[path] = self._held.enter_context(lock)

    def _workspace(self, kind: str) -> Workspace:
        self._space = self._space or Workspace.create(self._folder)
        if not os.path.isdir(self._space.file(kind)):
            os.mkdir(self._space.file(kind))
        return self._space

    def _include(self, path: str) -> None:
        """On rank 0, for a locked name that gets a part."""
        self._targets[os.path.basename(path)] = found = commits.Identity.of(path, self.store.id_of)
        if found.id and (side := self._sides[path]) and not (self._access.unsafe or os.path.islink(path)):
            self._raise_version(path, side)

    def hold(self, volumes: Mapping[str, Volume]) -> dict[str, int]:
        def hold() -> tuple[dict[str, int], str]:
            paths = {name: self._path(name) for name in volumes}
            with pool_named(self._path("")):
                self._lock(paths.values())
                self.check_current(volumes)
                sides = {} if self._access.unsafe else {name: self._sides[x] for name, x in paths.items()}
                usable = ((name, side) for name, side in sides.items() if not os.path.islink(paths[name]))
                names = [name for name, side in usable if side and self._can_revise(volumes[name], side)]
                return dict.fromkeys(names, 0), self._workspace(CHANGES).path

        self._volumes = volumes
        found, self._space_path = self.store.ranks.first(hold)
        return found

    def revise(self, name: str, volume: Any, rows: int | None, attrs: Mapping[str, Any]) -> Revision:
        def begin() -> None:
            self._include(part.target)
            revision.begin()

        part = Part(self._space_path, CHANGES, self._path(name))
        self._revisions.append(revision := self._revision(volume, part, rows, attrs))
        self.store.ranks.first(begin)
        return revision

    def commit(self, drafts: Mapping[str, Replacement], attrs: Mapping[str, Any]) -> dict[str, Volume]:
        if len(drafts) == 1 and not self._volumes and not attrs:
            return super().commit(drafts, attrs)
        for revision in self._revisions:
            revision.finish()
        self.store.ranks.first(lambda: self._commit(drafts, attrs))
        self._is_committed = True
        coherence.renew_names(self._folder)
        self.published.update(each.draft for each in drafts.values())
        return {name: _draft_of(each).published() for name, each in drafts.items()}

    def _commit(self, drafts: Mapping[str, Replacement], attrs: Mapping[str, Any]) -> None:
        with pool_named(self._path("")):
            self._lock(paths := list(map(self._path, drafts)))
            self._replaced = paths
            for path, (_, overwrite, check) in zip(paths, drafts.values(), strict=True):
                if check:
                    check()
                if coherence.exists(path):
                    self.store.check_replaceable(path)
                    if not overwrite:
                        raise name_taken(path)
            parts = [revision.part for revision in self._revisions]
            parts += [Part(self._workspace(NEW).path, NEW, path) for path in paths]
            for part, each in zip(parts[len(self._revisions) :], drafts.values(), strict=True):
                _draft_of(each).hand_over(part.path)
            if not (parts := parts + ([self._attrs_part(attrs)] if attrs else [])):
                return
            assert self._space
            if not commits.is_one_rename(parts):
                for path in paths:
                    self._include(path)
                commits.record_targets(self._space.path, self._targets)
            if self._access.durable and not coherence.is_remote(self._folder):  # Clients sync each file.
                sync_tree(self._space.path)
            self._space.check_held()
        with contextlib.ExitStack() as stack:
            for side in filter(None, self._sides.values()):
                stack.enter_context(locks.locked(side, 0))
            commits.commit(parts, self.store.apply, self._sides, self._access.durable)
        for revision in self._revisions:
            with contextlib.suppress(OSError):  # The commit stands, and only some room stays unused.
                revision.tidy()

    def _attrs_part(self, changes: Mapping[str, Any]) -> Part:
        """Their lock is the last that a job takes."""
        self._lock([path := os.path.join(self._folder, ATTRS)])
        part = Part(self._workspace(NEW).path, NEW, path)
        fields = json_attrs.changed(self.store.stored_attrs(self.pool), changes)
        FolderBlobs(os.path.dirname(part.path)).put(ATTRS, self.store.attrs_text(fields))
        return part

    def close(self) -> None:
        def abandon() -> None:
            if self._space and coherence.exists(self._space.path):  # Otherwise it is committed after all.
                for revision in self._revisions:
                    with contextlib.suppress(OSError):
                        revision.abandon()

        with contextlib.ExitStack() as stack:
            stack.callback(self._tidy_names)
            stack.callback(self._held.close)
            if self._space:
                stack.callback(self._space.leave)
            for revision in self._revisions:
                revision.close()
            if self._revisions and not self._is_committed:
                self.store.ranks.first(abandon)

    def _tidy_names(self) -> None:
        for path in self._replaced:
            with contextlib.suppress(OSError):
                self.store.tidy_name(path)


def _draft_of(replacement: Replacement) -> FolderDraft:
    assert isinstance(replacement.draft, FolderDraft)
    return replacement.draft
