"""A dataset being built in a hidden folder of its pool, with a journal if it may be resumed."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dosna_like._formats import folder_store
from dosna_like._formats.hdf5.create import create_skeleton
from dosna_like._formats.hdf5.writer import ChunkWriter
from dosna_like._grid import Array, Region
from dosna_like._system import coherence
from dosna_like._system.publishing import move_into_place, sync_path
from dosna_like._system.workspace import Workspace
from dosna_like.storage import Draft, Layout, Volume
from dosna_like_hdf5._editing import renaming
from dosna_like_hdf5._growing import open_volume
from dosna_like_hdf5._volume import Access

_DATA = "data.h5"


class HDF5Draft(Draft):
    """Rank 0 owns the folder; every rank holds it against `cleanup`."""

    def __init__(
        self, path: str, space: Workspace, layout: Layout, address: int, access: Access, journaled: bool
    ) -> None:
        self.layout, self._path, self._space, self._access = layout, path, space, access
        self._group = access.group
        self._writer = ChunkWriter(space.file(_DATA), layout, address, self._group, journaled)
        self.prefilled = self._writer.prefilled

    @classmethod
    def begin(
        cls, path: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None, access: Access
    ) -> "HDF5Draft":
        def prepare(space: Workspace) -> int:
            address = create_skeleton(space.file(_DATA), layout, attrs)
            if plan is not None:
                folder_store.write_plan(space, {"plan": plan, "address": address})
            return address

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
    def resume(cls, path: str, access: Access) -> "tuple[HDF5Draft, str] | None":
        group = access.group
        space = Workspace.shared(group, lambda: folder_store.left_space(path, _DATA))
        if space is None:
            return None
        try:
            with group.together():
                note = group.first(lambda: folder_store.read_plan(space))
                layout = group.first(lambda: open_volume(space.file(_DATA)).layout)
                return cls(path, space, layout, note["address"], access, True), note["plan"]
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
        # Old data must not give way to new data that a power cut could still lose.
        if self._access.sync or self._group.first(lambda: overwrite and os.path.exists(self._path)):
            os.fsync(self._writer.file.fd)
        self._group.share(None)
        self._group.first(lambda: self._move(overwrite, check))
        coherence.renew_names(os.path.dirname(self._path))
        self._volume.file.moved_to(self._path)
        self.discard()
        return self._volume

    def _move(self, overwrite: bool, check: Callable[[], None]) -> None:
        with folder_store.pool_named(self._path), renaming(self._path):
            check()
            with contextlib.suppress(FileNotFoundError):  # From here on the draft's name may alias live data.
                os.unlink(self._space.file(folder_store.PLAN))
            move_into_place(self._space.file(_DATA), self._path, overwrite)
        if self._access.sync:
            sync_path(os.path.dirname(self._path))
        folder_store.remove_superseded(self._path, self._space)

    def discard(self) -> None:
        self._writer.close()
        self._space.leave()
        self._group.share(None)

    def suspend(self) -> None:
        self._writer.close()
        self._space.release()
        self._group.share(None)
