"""A dataset being built in a hidden folder of its pool, with a journal if it may be resumed."""

import contextlib
import glob
import json
import os
import shutil
import threading
import uuid
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dosna_like._errors import PoolNotFoundError
from dosna_like._formats.hdf5.create import create_skeleton
from dosna_like._formats.hdf5.writer import RECORD, ChunkWriter
from dosna_like._grid import Array, Region, share
from dosna_like._ranks import Group
from dosna_like._system import workspace
from dosna_like._system.files import Descriptor, move_into_place, sync_path
from dosna_like._system.workspace import Workspace
from dosna_like.storage import Draft, Layout, Volume
from dosna_like_hdf5._volume import HDF5Volume, metadata_at_rest

_DATA, _PLAN, _JOURNAL = "data.h5", "plan.json", "journal-"


class HDF5Draft(Draft):
    """Rank 0 owns the folder; every rank holds it against `cleanup`."""

    def __init__(
        self,
        path: str,
        space: Workspace,
        layout: Layout,
        address: int,
        group: Group,
        sync: bool,
        journaled: bool,
    ) -> None:
        self.layout, self._path, self._space, self._group, self._sync = layout, path, space, group, sync
        journal = _Journal(space.file(_JOURNAL + uuid.uuid4().hex)) if journaled else None
        self._writer = ChunkWriter(space.file(_DATA), layout, address, group, journal)
        self.prefilled = self._writer.prefilled

    @classmethod
    def begin(
        cls, path: str, layout: Layout, attrs: Mapping[str, Any], plan: str | None, group: Group, sync: bool
    ) -> "HDF5Draft":
        def prepare(space: Workspace) -> int:
            address = create_skeleton(space.file(_DATA), layout, attrs)
            if plan is not None:  # Last, and in one step: it marks the draft as fit to resume.
                Path(space.file("new")).write_text(json.dumps({"plan": plan, "address": address}))
                os.replace(space.file("new"), space.file(_PLAN))
            return address

        space = Workspace.shared(
            group.rank, group.share, lambda: _fresh_space(path, resumable=plan is not None)
        )
        assert space
        try:
            with group.together():
                return cls(
                    path, space, layout, group.first(lambda: prepare(space)), group, sync, plan is not None
                )
        except BaseException:
            (space.release if group.rank else space.remove)()
            raise

    @classmethod
    def resume(cls, path: str, group: Group, sync: bool) -> "tuple[HDF5Draft, str] | None":
        space = Workspace.shared(group.rank, group.share, lambda: _left_space(path))
        if space is None:
            return None
        try:
            with group.together():
                note = json.loads(Path(space.file(_PLAN)).read_text())
                layout = HDF5Volume(space.file(_DATA)).layout
                return cls(path, space, layout, note["address"], group, sync, True), note["plan"]
        except BaseException:
            space.release()
            raise

    def write(self, region: Region, data: Array) -> None:
        self._writer.write(region, data)

    def write_chunks(self, chunks: Sequence[tuple[Region, Array]]) -> None:
        self._writer.write_chunks(chunks)

    def written(self) -> Array:
        """The journals are only hints: a chunk counts if its bytes are really there."""
        journals = sorted(glob.glob(glob.escape(self._space.file(_JOURNAL)) + "*"))
        records = np.concatenate([np.empty(0, RECORD), *(np.fromfile(name, RECORD) for name in journals)])
        mine = records[share(len(records), self._group.rank, self._group.size)]
        file, size = self._writer.file, self._writer.file.size()
        good = [
            0 < length <= size - address <= size and zlib.crc32(file.read(address, length)) == checksum
            for _, address, length, checksum in mine.tolist()
        ]
        self._writer.records.append(mine[np.array(good, bool)])
        return np.concatenate(self._group.share(self._writer.records[-1]["number"]))

    def finish(self) -> Volume:
        self._writer.finish()
        self._volume = HDF5Volume(self._space.file(_DATA), self._group, self._sync)
        return self._volume

    def publish(self, overwrite: bool) -> Volume:
        # Old data must not give way to new data that a power cut could still lose.
        durable = self._sync or self._group.first(lambda: overwrite and os.path.exists(self._path))
        if durable:
            os.fsync(self._writer.file.fd)
        self._group.share(None)
        self._group.first(lambda: self._move(overwrite))
        self._volume.file.moved_to(self._path)
        self.discard()
        return self._volume

    def _move(self, overwrite: bool) -> None:
        with contextlib.suppress(FileNotFoundError):  # From here on the draft's name may alias live data.
            os.unlink(self._space.file(_PLAN))
        with metadata_at_rest(self._path, sync=False):
            move_into_place(self._space.file(_DATA), self._path, overwrite)
        if self._sync:
            sync_path(os.path.dirname(self._path))
        superseded = workspace.resume_path(self._path)
        if superseded != self._space.path and os.path.exists(superseded):
            with contextlib.suppress(OSError):
                workspace.remove_if_dead(superseded)

    def discard(self) -> None:
        self._writer.file.close()
        (self._space.release if self._group.rank else self._space.remove)()
        self._group.share(None)

    def suspend(self) -> None:
        self._writer.file.close()
        self._space.release()
        self._group.share(None)


class _Journal:
    """Appends the records of finished chunks to a file of this rank's own."""

    def __init__(self, path: str) -> None:
        self._file = Descriptor(path, os.O_WRONLY | os.O_CREAT)
        self._lock, self._end = threading.Lock(), 0

    def __call__(self, records: Array) -> None:
        with self._lock:
            self._file.write(self._end, records.tobytes())
            self._end += records.nbytes


def _fresh_space(path: str, *, resumable: bool) -> Workspace:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise PoolNotFoundError(f"the pool at {folder} has been deleted")
    if not resumable:
        return Workspace.create(folder)
    space = Workspace.resumable(path)
    shutil.rmtree(space.path, ignore_errors=True)
    os.mkdir(space.path)
    return space


def _left_space(path: str) -> Workspace | None:
    if not os.path.exists(workspace.resume_path(path)):
        return None
    space = Workspace.resumable(path)
    if os.path.exists(space.file(_PLAN)) and os.path.exists(space.file(_DATA)):
        return space
    space.remove()
    return None
