"""A dataset being built in a hidden folder of its pool, with a journal if it may be resumed."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from dosna_like.formats import folder_store
from dosna_like.formats.hdf5.checksums import Checksums
from dosna_like.formats.hdf5.create import Skeleton, create_skeleton
from dosna_like.formats.hdf5.writer import ChunkWriter
from dosna_like.io import coherence
from dosna_like.io.publishing import move_into_place
from dosna_like.io.syncing import sync_path
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Draft, Layout, Ranks, Volume
from dosna_like_hdf5._editing import renaming
from dosna_like_hdf5._growing import open_volume
from dosna_like_hdf5._volume import Access

_DATA = "data.h5"


class HDF5Draft(ChunkWriter, Draft):
    """Rank 0 owns the folder; every rank holds it against `cleanup`."""

    def __init__(
        self, path: str, space: Workspace, layout: Layout, skeleton: Skeleton, access: Access, journaled: bool
    ) -> None:
        assert access.ranks
        super().__init__(space.file(_DATA), layout, skeleton, access.ranks, access.durable, journaled)
        self.layout, self._path, self._space, self._access = layout, path, space, access

    @classmethod
    def begin(
        cls, path: str, layout: Layout, attrs: Mapping[str, Any] | None, plan: str | None, access: Access
    ) -> "HDF5Draft":
        """Without `attrs` it is scratch, which needs no checksums."""

        def prepare(space: Workspace) -> Skeleton:
            skeleton = create_skeleton(space.file(_DATA), layout, attrs or {}, checked=attrs is not None)
            if plan is not None:
                folder_store.write_plan(space, {"plan": plan, **skeleton._asdict()}, access.durable)
            return skeleton

        ranks = access.ranks
        assert ranks
        space = Workspace.shared(ranks, lambda: folder_store.fresh_space(path, resumable=plan is not None))
        assert space
        try:
            with ranks.together():
                return cls(path, space, layout, ranks.first(lambda: prepare(space)), access, plan is not None)
        except BaseException:
            space.leave()
            raise

    @classmethod
    def scratch(cls, folder: str, layout: Layout, ranks: Ranks) -> "HDF5Draft":
        """One that is never published, so it never has to reach the disk."""
        return cls.begin(os.path.join(folder, "scratch"), layout, None, None, Access("written", ranks))

    @classmethod
    def resume(cls, path: str, ranks: Ranks, access: Access) -> "tuple[HDF5Draft, str] | None":
        space = Workspace.shared(ranks, lambda: folder_store.left_space(path, _DATA))
        if space is None:
            return None
        try:
            with ranks.together():
                note = ranks.first(lambda: folder_store.read_plan(space))
                layout = ranks.first(lambda: open_volume(space.file(_DATA), Access()).layout)
                skeleton = Skeleton(note["address"], Checksums(*note.get("checksums", ())))
                return cls(path, space, layout, skeleton, access, True), note["plan"]
        except BaseException:
            space.release()
            raise

    def finish(self) -> Volume:  # type: ignore[override]
        super().finish()
        self._volume = open_volume(self._space.file(_DATA), self._access)
        return self._volume

    def publish_if(self, check: Callable[[], None]) -> Volume:
        return self.publish(True, check)

    def publish(self, overwrite: bool, check: Callable[[], None] = lambda: None) -> Volume:
        self._group.share(None)
        self._group.first(lambda: self._move(overwrite, check))
        coherence.renew_names(os.path.dirname(self._path))
        self._volume.file.moved_to(self._path)
        self._volume.file.open().follow_name()
        self.discard()
        return self._volume

    def _move(self, overwrite: bool, check: Callable[[], None]) -> None:
        """Other hosts have flushed their parts to the server, and the rest is in this host's cache."""
        durable = self._access.durable
        if durable:
            self.file.sync()
        with folder_store.pool_named(self._path), renaming(self._path, durable):
            check()
            folder_store.drop_plan(self._space, durable)
            move_into_place(self._space.file(_DATA), self._path, overwrite)
        if durable:
            sync_path(os.path.dirname(self._path))
        folder_store.remove_superseded(self._path, self._space)

    def discard(self) -> None:
        self.close()
        if self.file.remote:  # NFS cannot remove what a rank on this host still has open.
            self._group.share(None)
        self._space.leave()
        self._group.share(None)

    def suspend(self) -> None:
        self.close()
        self._space.release()
        self._group.share(None)
