"""Changing a published file under its locks: its attributes, its chunks and their index."""

import contextlib
import fcntl
import math
import mmap
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import h5py
import numpy as np

from dosna_like import CorruptDataError, ReadOnlyError
from dosna_like.base.grid import KIB, MIB, Array, Mask, Region, at, copy_masked, enclosing, extent, relative
from dosna_like.base.spans import as_bytes, write_box
from dosna_like.formats.hdf5 import codecs, committed, create, redo, versions
from dosna_like.formats.hdf5.fixed_array import Entry, FixedArray, IndexDamage
from dosna_like.formats.hdf5.library import is_locked
from dosna_like.formats.hdf5.overlay import Overlay, deferred_interrupt
from dosna_like.formats.hdf5.patches import MARK
from dosna_like.formats.hdf5.reader import IndexedChunks
from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE, UNDEFINED, Read, Superblock
from dosna_like.formats.hdf5.writer import as_chunks, write_plain
from dosna_like.formats.raw import RawSource
from dosna_like.io import coherence, commits, locks
from dosna_like.io.descriptor import Descriptor
from dosna_like_hdf5._space import Space

Chunks: TypeAlias = RawSource | IndexedChunks
"""The readers of the layouts that we write."""
_FEW_WRITES = 8  # Each write to a server waits for its disk, so more chunks than this are appended in one.


class Edit:
    """A file that is open for writing, and its sidecar, in which some chunks are locked, or else all."""

    superblock: Superblock
    end: int
    """The file's length, with what this change has added."""

    def __init__(self, file: Descriptor, side: Descriptor, sync: bool, all_locked: bool) -> None:
        self.file, self.side, self.sync, self._all_locked = file, side, sync, all_locked

    def metadata_locked(self) -> contextlib.AbstractContextManager[None]:
        """The other methods need this lock."""
        return contextlib.nullcontext() if self._all_locked else locks.locked(self.side, 0)

    def begin(self) -> None:
        """Before each change, complete that of a killed writer, and find the superblock and the end."""
        file = self.file
        if not self._all_locked:  # Else the file was opened inside the lock.
            file.renew(self.side)
        redo.replay(self.side, file, self.sync)
        self.superblock, self.end = Superblock.read(file.read), file.size()
        if not self.superblock.recognised:
            raise restructured(file)
        if self.superblock.flags:
            raise _left_open(file)
        check_length(file, self.superblock.end)

    def count_change(self) -> None:
        """For one that needs no record. It takes the lock for metadata itself."""
        with self.metadata_locked():
            if not self._all_locked:
                self.side.status()
            coherence.count_change(self.side)

    def commit(self, changes: Iterable[tuple[int, bytes]]) -> None:
        redo.commit(self.side, self.file, changes, self.sync)

    def change_attrs(self, changes: Mapping[str, Any]) -> None:
        """HDF5 edits a copy in memory, since a kill would leave its own edit torn. All must be locked."""
        self.begin()
        file, space, patches = self.file, Space.load(self.file, self.side), []
        with deferred_interrupt():
            view = with_attrs(file.read, file.size(), changes)
            for offset, data in view.changes():
                # What lies past the old end is not referred to yet, so it can be written directly.
                start, stop = max(0, SUPERBLOCK_SIZE - offset), min(len(data), max(0, self.end - offset))
                file.write(offset + stop, data[stop:])
                if start < stop:
                    patches.append((offset + start, data[start:stop]))
            file.resize(view.size)
            self.commit([*patches, (0, view.get(0, SUPERBLOCK_SIZE))])
        space.save(file, self.side)

    def raise_version_for_commits(self) -> None:
        self.begin()
        space = Space.load(self.file, self.side)
        self.commit(versions.raised_for_commits(self.file.read))
        space.save(self.file, self.side)


def with_attrs(read: Read, size: int, changes: Mapping[str, Any], *, afresh: bool = False) -> Overlay:
    """HDF5 fails to flush some changes among many large attributes. Storing them all afresh avoids that."""
    view = Overlay(read, size)
    try:
        with h5py.File(view, "r+", libver=create.LIBVER) as root:
            attrs = root["data"].attrs
            kept = {name: (attrs[name], attrs.get_id(name).dtype) for name in attrs} if afresh else {}
            for name in kept:
                del attrs[name]
            for name in kept.keys() - changes.keys():
                attrs.create(name, kept[name][0], dtype=kept[name][1])
            create.set_attrs(root["data"], changes)
    except RuntimeError as error:
        if afresh or "Pinned entry count" not in str(error):
            raise
        return with_attrs(read, size, changes, afresh=True)
    return view


def check_length(file: Descriptor, end: int) -> None:
    if file.size() < end:
        raise CorruptDataError(f"{file.path} is truncated, so it cannot be changed in place")


def restructured(file: Descriptor) -> ReadOnlyError:
    return ReadOnlyError(
        f"another tool has changed the structure of {file.path}, so it cannot be written in place; "
        "make a writable one with ds.copy(name), or ds.copy(ds.name, overwrite=True)"
    )


def _left_open(file: Descriptor) -> ReadOnlyError:
    return ReadOnlyError(
        f"{file.path} is open for writing in h5py or another HDF5 program; close it there first "
        "(if that program crashed, run 'h5clear -s' on the file)"
    )


@contextlib.contextmanager
def kept_from_hdf5(file: Descriptor) -> Iterator[bool]:
    """Exclude HDF5's own writers, which on closing restore the end-of-file address that they read.

    Gives whether the file bears the mark of a change of ours that was cut short.
    """
    try:
        busy, block = is_locked(file), Superblock.read(file.read)
        flags = block.flags if block.flags and block.recognised else 0
        if busy or flags not in (0, MARK):
            raise _left_open(file)
        yield flags == MARK
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(file.fd, fcntl.LOCK_UN)


def replay_killed_change(path: str, side: Descriptor | None, sync: bool) -> None:
    if side and redo.is_recorded(side):
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            coherence.open_current(path, os.O_RDWR, through=True) as file,
            kept_from_hdf5(file),
        ):
            redo.replay(side, file, sync)


def id_of(path: str) -> str:
    if os.path.isfile(path):
        with contextlib.suppress(FileNotFoundError, PermissionError), coherence.open_current(path) as file:
            return versions.id_in(file.read)
    return ""


def apply_part(sync: bool, part: commits.Part, side: Descriptor | None) -> list[str]:
    """A `commits.Apply`."""
    target = commits.present_target(part, id_of)
    if part.kind == commits.NEW:
        replay_killed_change(part.target, side, sync)
        if sync and side and side.size():  # A power cut must not bring back a record for another file.
            side.sync()
        return commits.moved(part, side)
    changes = committed.Changes(part)
    try:
        file = coherence.open_current(target, os.O_RDWR, through=True)
    except FileNotFoundError:
        raise commits.Outdated(part) from None
    with file, kept_from_hdf5(file):
        if not changes.fit(file):
            raise commits.Outdated(part)
        if side:
            side.status()
            coherence.count_change(side)  # Before the change too, in case of a kill.
        file.write_behind = sync
        changes.apply(file)
        if side:
            coherence.count_change(side)
    return [target]


def write_region(edit: Edit, reader: Chunks, region: Region, data: Array, mask: Mask) -> None:
    """Uncompressed chunks are changed where they lie. Others are stored anew, and the index turns to them."""
    if not reader.decodes:
        if mask is not None:
            data, mask = _merged(reader, region, region, data, mask), None
        if write_in_place(reader, edit.file, region, data):
            if edit.file.remote:
                edit.count_change()
            return
    assert isinstance(reader, IndexedChunks)
    tiling, unfinished = reader.tiling, set()
    if mask is not None or not tiling.aligned(region):
        ends = {number: tuple(part.stop for part in inner) for number, inner, _ in tiling.pieces(region)}
        unfinished = {number for number, end in ends.items() if end != extent(tiling[number])}
        data = _merged(reader, enclosing(region, tiling.tile, tiling.shape), region, data, mask)
    numbers = tiling.numbers(region)
    stored = codecs.encode(reader.layout, numbers, as_chunks(reader.layout, data))
    with edit.metadata_locked():
        edit.begin()
        update = IndexUpdate(edit, reader)
        update.store(numbers, stored, unfinished)
        update.commit()


def write_in_place(reader: Chunks, file: Descriptor, region: Region, data: Array) -> bool:
    """Into uncompressed chunks. False, with nothing written, if one has no place in the file yet."""
    tiling = reader.tiling
    if isinstance(reader, RawSource) and tiling.aligned(region):
        write_plain(file, reader.offset, tiling.numbers(region), as_chunks(reader.layout, data))
        return True
    if data.shape == tiling.tile and data.flags.c_contiguous and (one := tiling.locate(region)):
        if address := reader.address(one[0]):
            file.write(address, as_bytes(data))
        return bool(address)
    pieces = tiling.pieces(region)
    addresses = [address for number, _, _ in pieces if (address := reader.address(number))]
    if len(addresses) < len(pieces):
        return False
    gap = MIB if file.remote else 16 * KIB  # Each remote write waits for the server's disk.
    for address, (_, inner, outer) in zip(addresses, pieces, strict=True):
        write_box(file.write, address, tiling.tile, inner, data[outer], file.read_into, gap)
    return True


def _merged(reader: Chunks, outer: Region, region: Region, data: Array, mask: Mask) -> Array:
    """The stored values of `outer`, with the new ones on top."""
    values = np.empty(extent(outer), data.dtype)
    reader.read_into(outer, values)
    copy_masked(at(values, relative(region, outer)), data, mask)
    return values


class IndexUpdate:
    """New entries for the index, which readers see after `commit`. No compressed chunk is overwritten."""

    def __init__(self, edit: Edit, chunks: IndexedChunks, moved: FixedArray | None = None) -> None:
        """`moved` is a copy of the chunks' index, which is about to replace it."""
        self._edit, self._chunks, self.index = edit, chunks, moved or chunks.index(edit.file.read)
        self._space = Space.load(edit.file, edit.side)
        self._entries: dict[int, Entry] = {}
        self._replaced: list[Entry] = []

    def old_entry(self, number: int) -> Entry | None:
        file = self._edit.file
        try:
            return self.index.lookup(file.read, number)
        except IndexDamage as error:
            position = tuple(map(int, np.unravel_index(number, (number + 1, *self._chunks.tiling.grid[1:]))))
            raise CorruptDataError(f"cannot write chunk {position} of {file.path}: {error}") from None

    def store(self, numbers: Array, stored: list[Any], unfinished: Container[int]) -> None:
        """Writes have not yet reached the last cell of the chunks that are `unfinished`."""
        file, end = self._edit.file, self._edit.end
        olds = list(map(self.old_entry, numbers.tolist()))  # Damage shows before anything is written.
        self._replaced += filter(None, olds)
        reuse = not file.remote or len(stored) <= _FEW_WRITES
        start, appended = end, []
        for number, old, chunk in zip(numbers.tolist(), olds, stored, strict=True):
            address, before, end = end, end, end + len(chunk)
            if self._chunks.decodes:
                address, end = self._space.take(len(chunk), old, number not in unfinished, before, reuse)
            elif old:
                address, end = old.address, before
            self._entries[number] = Entry(address, len(chunk))
            if address == before:
                appended += [chunk, bytes(end - before - len(chunk))]
                continue
            file.write(address, chunk)
            if end > before:
                file.write(start, *appended)
                file.resize(end)
                start, appended = end, []
        file.write(start, *appended)
        self._edit.end = end

    def place(self, numbers: Array, sizes: Array, unfinished: Container[int]) -> Array:
        """As `store`, for chunks that the caller writes to the addresses that this gives."""
        edit, addresses = self._edit, []
        for number, size in zip(numbers.tolist(), sizes.tolist(), strict=True):
            address, end, old = edit.end, edit.end + size, self.old_entry(number)
            if self._chunks.decodes:
                reuse = bool(len(self._space.places))
                address, end = self._space.take(size, old, number not in unfinished, edit.end, reuse)
            self._replaced += [old] if old else []
            self._entries[number], edit.end = Entry(address, size), end
            addresses.append(address)
        return np.array(addresses, np.int64)

    def reserve(self, numbers: Sequence[int]) -> None:
        """Give uncompressed chunks places at the end, with nothing written to them."""
        edit, size = self._edit, self._chunks.layout.chunk_nbytes
        # The page cache holds a file in larger pieces, and so works faster, when writes are aligned.
        start = edit.end + -edit.end % max(mmap.PAGESIZE, math.gcd(size, 2 * MIB))
        self._entries |= {number: Entry(start + n * size, size) for n, number in enumerate(numbers)}
        edit.end = start + len(numbers) * size
        edit.file.resize(edit.end)
        if not edit.file.remote:
            with contextlib.suppress(OSError, AttributeError):  # It only makes the writes faster.
                os.posix_fallocate(edit.file.fd, start, edit.end - start)

    def remove(self, numbers: Sequence[int]) -> None:
        self._replaced += filter(None, map(self.old_entry, numbers))
        self._entries |= dict.fromkeys(numbers, Entry(UNDEFINED, 0))

    def changes(self) -> Iterable[tuple[int, bytes]]:
        return self.index.changes(self._edit.file.read, self._entries)

    def commit(self, then: Iterable[tuple[int, bytes]] = ()) -> None:
        """One redo record has the new end, the entries, and `then` further changes."""
        edit = self._edit
        edit.commit([(0, edit.superblock.ending_at(edit.end)), *self.changes(), *then])
        self.release()

    def release(self) -> None:
        """Once the `changes` are on the disk, the room of the old chunks is free."""
        if self._chunks.decodes:
            self._space.free(self._replaced)
            self._space.save(self._edit.file, self._edit.side)
