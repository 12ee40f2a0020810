"""Changing a published file from all ranks, where no reader looks until the commit.

Each rank encodes its own chunks and writes them into the file, in places that rank 0 hands out. An
uncompressed chunk that has a place must keep it, so its new values wait in the rank's journal.

Rank 0 lengthens the file and erases the list of free places before any rank writes, so a rank that outlives
it can damage nothing. On a network file system, a rank writes its whole pages and sends the rest to rank 0.
"""

import contextlib
import errno
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like import CorruptDataError, ReadOnlyError
from dosna_like.base.grid import Array, Region, Tiling, stretches
from dosna_like.formats.folder_transaction import FolderRevision, FolderTransaction
from dosna_like.formats.hdf5 import codecs, committed, versions
from dosna_like.formats.hdf5.committed import Copy
from dosna_like.formats.hdf5.overlay import Overlay, deferred_interrupt
from dosna_like.formats.hdf5.patches import Patch
from dosna_like.formats.hdf5.reader import IndexedChunks
from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE, Extent
from dosna_like.formats.hdf5.writer import as_chunks
from dosna_like.io import coherence, locks
from dosna_like.io.commits import Part
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.io.syncing import sync_path
from dosna_like_hdf5._editing import Chunks, Edit, IndexUpdate, kept_from_hdf5, with_attrs
from dosna_like_hdf5._growing import GrowingVolume, blank, chunks_in, index_for
from dosna_like_hdf5._volume import HDF5Volume

_JOURNAL = -1  # In place of an address.


class HDF5Transaction(FolderTransaction):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._edits: dict[File, Edit] = {}

    def _can_revise(self, volume: HDF5Volume, side: Descriptor) -> bool:
        """Not one that another program has open or has restructured, or that may only be replaced."""
        with contextlib.suppress(ReadOnlyError, PermissionError):
            file = self._held.enter_context(volume._opened(os.O_RDWR))
            self._held.enter_context(kept_from_hdf5(file))
            edit = Edit(file, side, self._access.durable, all_locked=False)
            with volume._errors_named():
                with edit.metadata_locked():
                    edit.begin()
                volume._writer(file)
            self._edits[volume.file] = edit
        return volume.file in self._edits

    def _raise_version(self, path: str, side: Descriptor) -> None:
        """Nobody writes in place to a file for which that fails."""
        with contextlib.suppress(ReadOnlyError, CorruptDataError, PermissionError):
            with coherence.open_current(path) as file:
                if not versions.raised_for_commits(file.read):
                    return
            with coherence.open_current(path, os.O_RDWR, through=True) as file, kept_from_hdf5(file):
                edit = Edit(file, side, self._access.durable, all_locked=False)
                with edit.metadata_locked():
                    edit.raise_version_for_commits()

    def _revision(
        self, volume: Any, part: Part, rows: int | None, attrs: Mapping[str, Any]
    ) -> FolderRevision:
        edit = self._edits.get(volume.file)
        return _Revision(volume, part, rows, _Changes(volume, edit, rows, attrs) if edit else None)


class _Revision(FolderRevision):
    """One rank's share. Only rank 0 has the `changes`."""

    def __init__(self, volume: HDF5Volume, part: Part, rows: int | None, changes: "_Changes | None") -> None:
        self.part, self._volume, self._ranks = part, volume, volume._access.ranks
        shape = volume.layout.shape
        self._tiling = Tiling(shape if rows is None else (rows, *shape[1:]), volume.layout.chunks)
        if changes:
            self._changes = changes
        self._stored: dict[int, Any] = {}
        self._placed: list[tuple[int, list[Any]]] = []
        self._file: Descriptor | None = None
        self._journal: Descriptor | None = None
        self._journaled = 0

    def begin(self) -> None:
        with self._volume._errors_named():
            self._changes.begin()

    def read_into(self, region: Region, out: Array) -> None:
        self._volume.read_into(region, out)

    def write(self, region: Region, data: Array) -> None:
        layout, numbers = self._volume.layout, self._tiling.numbers(region)
        self._stored[numbers.item()] = codecs.encode(layout, numbers, as_chunks(layout, data))[0]

    def flush(self) -> None:
        def place(everyone: list[Array]) -> list[Array]:
            with self._volume._errors_named():
                return self._changes.place(everyone)

        stored, self._stored = sorted(self._stored.items()), {}
        sizes = np.array([(number, len(chunk)) for number, chunk in stored], np.int64).reshape(-1, 2)
        addresses, chunks = self._ranks.scatter(sizes, place), [chunk for _, chunk in stored]
        self._to_journal(list(itertools.compress(chunks, addresses == _JOURNAL)))
        runs = _runs([each for each in zip(addresses.tolist(), chunks, strict=True) if each[0] != _JOURNAL])
        if self._volume.file.remote and self._ranks.size > 1:  # No two hosts may write to one page.
            ends = [end for address, run in runs for end in self._write_pages(address, b"".join(run))]
            runs = _runs(sorted(itertools.chain.from_iterable(self._ranks.gather(ends))))
        self._placed = runs

    def drain(self) -> None:
        runs, self._placed = self._placed, []
        for address, run in runs:
            self._opened().write(address, *run)

    def _write_pages(self, address: int, data: bytes) -> list[tuple[int, bytes]]:
        """Write the whole pages, and give the ends that are left."""
        head = min(len(data), -address % coherence.PAGE)
        tail = len(data) - (len(data) - head) % coherence.PAGE
        if head < tail:
            self._opened().write(address + head, memoryview(data)[head:tail])
        return [end for end in ((address, data[:head]), (address + tail, data[tail:])) if end[1]]

    def _opened(self) -> Descriptor:
        if not self._file:
            self._file = self._volume._opened(os.O_RDWR)
            self._file.write_behind = self._volume._access.durable
        return self._file

    def _to_journal(self, chunks: list[Any]) -> None:
        if chunks:
            path = committed.journal_path(self.part, self._ranks.rank)
            self._journal = self._journal or coherence.open_current(path, os.O_WRONLY | os.O_CREAT)
            self._journal.write_behind = self._volume._access.durable
            self._journal.write(self._journaled, *chunks)
            self._journaled += sum(map(len, chunks))

    def finish(self) -> None:
        def save() -> None:
            with self._volume._errors_named():
                self._changes.save(self.part)

        if self._journal:
            self._journal.flush()
        self.close()
        self._ranks.first(save)

    def tidy(self) -> None:
        self._changes.tidy()

    def abandon(self) -> None:
        self._changes.abandon()

    def close(self) -> None:
        for file in filter(None, (self._file, self._journal)):
            file.close()


def _runs(pieces: Sequence[tuple[int, Any]]) -> list[tuple[int, list[Any]]]:
    """Bytes by address, with those that follow each other together."""
    runs: list[tuple[int, list[Any]]] = []
    end = None
    for address, data in pieces:
        if address != end:
            runs.append((address, []))
        runs[-1][1].append(data)
        end = address + len(data)
    return runs


class _Changes:
    """What rank 0 does. It holds the locks of all chunks, so the file is as it left it."""

    _chunks: Chunks

    def __init__(self, volume: HDF5Volume, edit: Edit, rows: int | None, attrs: Mapping[str, Any]) -> None:
        self._volume, self._edit, self._rows, self._attrs = volume, edit, rows, attrs
        self._update: IndexUpdate | None = None
        self._header: list[tuple[int, bytes]] = []
        self._copies: list[Copy] = []
        self._journaled: dict[int, int] = {}
        self._first_end: int | None = None

    def begin(self) -> None:
        volume, edit, rows, moved = self._volume, self._edit, self._rows, None
        self._chunks = volume._writer(edit.file)
        with edit.metadata_locked():
            if rows is not None:
                assert isinstance(volume, GrowingVolume)
                chunks, layout = volume._begin(edit), volume.layout
                if rows > (old := chunks.layout.shape[0]):  # What lies beyond the last row must not show.
                    volume._clear_checksums_of(edit, old, rows)
                    blank(edit, chunks, chunks_in(layout, old), chunks_in(layout, rows))
                self._chunks, self._first_end = volume._begin(edit), edit.end
                moved, capacity, address = index_for(edit, chunks, rows)
                self._header = chunks.header.changed_to(Extent(rows, capacity, address))[1]
            else:
                self._first_end = edit.end
            if isinstance(self._chunks, IndexedChunks):
                self._update = IndexUpdate(edit, self._chunks, moved)
            self._announce()

    def _announce(self) -> None:
        """This overwrites the list of free places, so that no later job shares one with a rank of ours."""
        file, side = self._edit.file, self._edit.side
        is_new = not side.size()
        if is_new and not file.remote:
            with locks.locked(file, 0):  # Wait for the readers that came when there was no sidecar.
                pass
        side.write(0, committed.MAGIC)
        if is_new and self._edit.sync:
            sync_path(os.path.dirname(side.path))

    def place(self, everyone: list[Array]) -> list[Array]:
        """For each rank's rows of a chunk's number and size, the addresses."""
        edit, update, layout = self._edit, self._update, self._volume.layout
        numbers, sizes = np.concatenate(everyone).T
        if not len(numbers):
            return [numbers] * len(everyone)
        splits = np.cumsum(list(map(len, everyone)))[:-1]
        if self._chunks.decodes:
            assert update
            rows = self._rows or 0
            first, end = (chunks_in(layout, n) if rows else 0 for n in (rows - rows % layout.chunks[0], rows))
            addresses = update.place(numbers, sizes, unfinished=range(first, end))
        else:
            self._volume._checksums.clear(edit.file, np.sort(numbers), edit.sync)
            addresses = np.array([self._address(number) or 0 for number in numbers.tolist()], np.int64)
            for rank, own in enumerate(np.split(addresses, splits)):
                self._note_copies(rank, own[own != 0])
            addresses[addresses != 0] = _JOURNAL
            if len(new := numbers[addresses == 0]):
                assert update
                edit.end += -edit.end % math.gcd(layout.chunk_nbytes, 4096)
                addresses[addresses == 0] = update.place(new, sizes[: len(new)], ())
        edit.file.resize(edit.end)  # Even after a kill, the next job starts beyond what our ranks may write.
        return np.split(addresses, splits)

    def _address(self, number: int) -> int | None:
        if not self._update:
            return self._chunks.address(number)
        entry = self._update.old_entry(number)
        return entry.address if entry else None

    def _note_copies(self, rank: int, addresses: Array) -> None:
        size, file = self._volume.layout.chunk_nbytes, self._edit.file
        steps = np.cumsum(1 + (np.diff(addresses, prepend=0) != size))
        for start, stop in stretches(steps):
            copy = Copy(int(addresses[start]), (stop - start) * size, rank, self._journaled.get(rank, 0))
            self._copies.append(copy)
            self._journaled[rank] = copy.offset + copy.size
            if not file.remote and hasattr(os, "posix_fallocate"):  # A full disk must show before the commit.
                with _unless_unsupported(file):
                    os.posix_fallocate(file.fd, copy.address, copy.size)

    def save(self, part: Part) -> None:
        edit, file = self._edit, self._edit.file
        file.renew()
        view = Overlay(file.read, edit.end)
        entries = self._update.changes() if self._update else ()
        for offset, data in (0, edit.superblock.ending_at(edit.end)), *entries, *self._header:
            view.put(offset, data)
        if self._attrs:
            with deferred_interrupt():
                for offset, data in (edited := with_attrs(view.get, view.size, self._attrs)).changes():
                    file.write(offset + (inside := max(0, edit.end - offset)), data[inside:])
                    view.put(offset, data[:inside])
            file.resize(edited.size)
        committed.save(part, self._in_order(view), self._copies)
        if self._copies:  # A limit on the size of files must show before the commit.
            last = max(copy.address + copy.size for copy in self._copies) - 1
            file.write(last, file.read(last, 1))
        if edit.sync:
            file.sync()
            edit.side.sync()

    def _in_order(self, view: Overlay) -> list[Patch]:
        """The length comes after the chunks that it shows. The id is there to tell the file from others."""
        read, version = self._edit.file.read, str(self._volume.version).encode()
        rest = (
            (max(at, SUPERBLOCK_SIZE), data[max(0, SUPERBLOCK_SIZE - at) :]) for at, data in view.changes()
        )
        found = [Patch(at, read(at, len(data)), data) for at, data in rest if data]
        last = self._header[-1][0] if self._header else -1
        found.sort(key=lambda patch: patch.offset <= last < patch.offset + len(patch.new))
        if (at := read(0, 4096).find(version)) > 0 and view.get(at, len(version)) == version:
            found.insert(0, Patch(at, version, version))
        superblock = Patch(0, read(0, SUPERBLOCK_SIZE), view.get(0, SUPERBLOCK_SIZE))
        return [*found, superblock] if self._attrs or self._copies or not found else [superblock, *found]

    def tidy(self) -> None:
        volume, edit = self._volume, self._edit
        with edit.metadata_locked():
            edit.side.write(0, bytes(len(committed.MAGIC)))
            edit.begin()
            if self._update:
                self._update.release()
            if isinstance(volume, GrowingVolume) and (rows := self._rows or 0) < volume.layout.shape[0]:
                blank(edit, volume._begin(edit), chunks_in(volume.layout, rows))

    def abandon(self) -> None:
        """Nothing has ever referred to the new chunks, and on a full disk their room is wanted."""
        if self._first_end is not None:
            self._edit.file.resize(self._first_end)
            self._edit.count_change()


@contextlib.contextmanager
def _unless_unsupported(file: Descriptor) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise file.named(error) from None
