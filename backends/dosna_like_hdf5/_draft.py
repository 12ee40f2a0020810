"""A dataset being built in a hidden folder of its pool, with a journal if it may be resumed."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dosna_like._base.grid import Array, Region
from dosna_like._comm import Group
from dosna_like.formats import folder_store
from dosna_like.formats.hdf5.checksums import Checksums
from dosna_like.formats.hdf5.create import Skeleton, create_skeleton
from dosna_like.formats.hdf5.writer import ChunkWriter
from dosna_like.io import coherence
from dosna_like.io.publishing import move_into_place
from dosna_like.io.syncing import sync_path
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Draft, Layout, Volume
from dosna_like_hdf5._editing import renaming
from dosna_like_hdf5._growing import open_volume
from dosna_like_hdf5._volume import Access

_DATA = "data.h5"


class HDF5Draft(Draft):
    """Rank 0 owns the folder; every rank holds it against `cleanup`."""

    def __init__(
        self, path: str, space: Workspace, layout: Layout, skeleton: Skeleton, access: Access, journaled: bool
    ) -> None:
        self.layout, self._path, self._space, self._access = layout, path, space, access
        self._group = access.group
        self._writer = ChunkWriter(
            space.file(_DATA), layout, skeleton, self._group, access.durable, journaled
        )
        self.prefilled = self._writer.prefilled

    @classmethod
    def begin(
        cls,
        path: str,
        layout: Layout,
        attrs: Mapping[str, Any],
        plan: str | None,
        access: Access,
        checked: bool = True,
    ) -> "HDF5Draft":
        def prepare(space: Workspace) -> Skeleton:
            skeleton = create_skeleton(space.file(_DATA), layout, attrs, checked=checked)
            if plan is not None:
                folder_store.write_plan(space, {"plan": plan, **skeleton._asdict()}, access.durable)
            return skeleton

        group = access.group
        space = Workspace.shared(group, lambda: folder_store.fresh_space(path, resumable=plan is not None))
        assert space
        try:
            with group.together():
                return cls(path, space, layout, group.first(lambda: prepare(space)), access, plan is not None)
        except BaseException:
            space.leave()
            raise

    @classmethod
    def scratch(cls, folder: str, layout: Layout, group: Group) -> "HDF5Draft":
        """One that is never published, so it needs no checksums and never has to reach the disk."""
        return cls.begin(os.path.join(folder, "scratch"), layout, {}, None, Access(group, "written"), False)

    @classmethod
    def resume(cls, path: str, access: Access) -> "tuple[HDF5Draft, str] | None":
        group = access.group
        space = Workspace.shared(group, lambda: folder_store.left_space(path, _DATA))
        if space is None:
            return None
        try:
            with group.together():
                note = group.first(lambda: folder_store.read_plan(space))
                layout = group.first(lambda: open_volume(space.file(_DATA)).layout)
                skeleton = Skeleton(note["address"], Checksums(*note.get("checksums", ())))
                return cls(path, space, layout, skeleton, access, True), note["plan"]
        except BaseException:
            space.release()
            raise

    def write(self, region: Region, data: Array) -> None:
        self._writer.write(region, data)

    def write_chunks(self, chunks: Sequence[tuple[Region, Array]]) -> None:
        self._writer.write_chunks(chunks)

    def written(self) -> Array:
        return self._writer.recover()

    def finish(self) -> Volume:
        self._writer.finish()
        self._volume = open_volume(self._space.file(_DATA), self._access)
        return self._volume

    def publish(self, overwrite: bool) -> Volume:
        return self._publish(overwrite, lambda: None)

    def publish_if(self, check: Callable[[], None]) -> Volume:
        return self._publish(True, check)

    def _publish(self, overwrite: bool, check: Callable[[], None]) -> Volume:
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
            self._writer.file.sync()
        with folder_store.pool_named(self._path), renaming(self._path, durable):
            check()
            folder_store.drop_plan(self._space, durable)
            move_into_place(self._space.file(_DATA), self._path, overwrite)
        if durable:
            sync_path(os.path.dirname(self._path))
        folder_store.remove_superseded(self._path, self._space)

    def discard(self) -> None:
        self._writer.close()
        if self._writer.file.remote:  # NFS cannot remove what a rank on this host still has open.
            self._group.share(None)
        self._space.leave()
        self._group.share(None)

    def suspend(self) -> None:
        self._writer.close()
        self._space.release()
        self._group.share(None)
