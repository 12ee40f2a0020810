"""Filling a new file from all ranks at once, in whole chunks or in strips of uncompressed ones."""

import functools
import itertools
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dosna_like.base import grid, host
from dosna_like.base.grid import MIB, Array, Region, Tiling
from dosna_like.base.spans import as_bytes, copy_rows, write_box
from dosna_like.formats.hdf5 import codecs
from dosna_like.formats.hdf5.checksums import checksum, checksum_of_zeros, contribution
from dosna_like.formats.hdf5.create import Skeleton, is_indexed
from dosna_like.formats.hdf5.fixed_array import FixedArray
from dosna_like.formats.hdf5.structure import Superblock
from dosna_like.io import coherence, locks
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Layout, Ranks

_ALLOCATION_LOCK = 1
_PAGE_LOG, _JOURNAL = "scraps-", "journal-"
_MOST_HELD = 4 * MIB
_PAGE_ENTRIES = 1024  # Of the chunk index, as HDF5 makes it.
_RECORD = np.dtype([("number", "<i8"), ("address", "<i8"), ("size", "<i8"), ("checksum", "<u4")])
"""Where a chunk went. The checksum is a CRC-32 of the stored bytes, or zero if nothing needs it."""


def batches(layout: Layout, tiling: Tiling, region: Region) -> Iterable[Region]:
    """Parts of a region that are small enough to stay in the processor's cache, or else single chunks.

    What is written 2 MiB at a time can be cached in huge pages, which are quicker to map and to read.
    """
    if tiling.locate(region):
        return [region]
    return grid.cut(region, grid.grow(layout.chunks, layout.shape, 2 * MIB // layout.dtype.itemsize))


def as_chunks(layout: Layout, data: Array) -> Array:
    """Whole chunks, padded to full size with the fill value: one row of bytes each, in C order."""
    if data.shape == layout.chunks and data.flags.c_contiguous:
        return as_bytes(data)[None]
    counts = grid.grid_shape(data.shape, layout.chunks)
    full = tuple(count * step for count, step in zip(counts, layout.chunks, strict=True))
    if full != data.shape:
        data, inside = np.full(full, layout.fillvalue, layout.dtype), data
        data[grid.whole(inside.shape)] = inside
    woven = data.reshape([length for pair in zip(counts, layout.chunks, strict=True) for length in pair])
    tiles = woven.transpose([*range(0, woven.ndim, 2), *range(1, woven.ndim, 2)])
    if not tiles.flags.c_contiguous:
        tiles, scattered = np.empty(tiles.shape, layout.dtype), tiles
        copy_rows(tiles, scattered)
    return as_bytes(tiles).reshape(-1, layout.chunk_nbytes)


def write_plain(file: Descriptor | coherence.JointFile, address: int, numbers: Array, chunks: Array) -> None:
    """Write uncompressed chunks, neighbours in one call."""
    for start, stop in grid.stretches(numbers):
        file.write(address + int(numbers[start]) * chunks.shape[1], chunks[start:stop].reshape(-1))


class ChunkWriter:
    """One rank's part in filling a file, in a folder of its own. With `journaled`, it can be resumed.

    Compressed chunks are appended, and indexed at the end. Ranks claim the room for them as they go. On a
    remote file each claim costs requests and is whole pages, so a rank first collects a few megabytes, unless
    they must outlive a kill. What it holds at the end follows the others' with no gap.
    """

    def __init__(
        self, path: str, layout: Layout, skeleton: Skeleton, group: Ranks, sync: bool, journaled: bool = False
    ) -> None:
        """Collective."""
        self._layout, (self._address, self._checksums), self._group = layout, skeleton, group
        self._checked = journaled or bool(self._checksums.chunks)
        self._tiling, self._folder = Tiling(layout.shape, layout.chunks), os.path.dirname(path)
        token = uuid.uuid4().hex
        log = self._beside(_PAGE_LOG + token) if journaled else None
        self._joint = coherence.JointFile(path, group, sync, log)
        self.file = self._joint.file
        self.file.drop_behind = not self.file.remote and host.outgrows_cache(layout.nbytes)
        self._journal = Journal(self._beside(_JOURNAL + token)) if journaled else None
        self._records: list[Array] = []
        self._strips: dict[int, int] = defaultdict(int)
        """For each chunk that is written in parts, this rank's `contribution` to its checksum."""
        self._resumed, self._lock = False, threading.Lock()
        self._free = self._free_end = self.file.size()
        self._appended = self._held_bytes = 0
        self._held: list[tuple[Array, bytes]] = []
        """Runs of compressed chunks, with records whose addresses count from the run's start."""
        is_shared = self.file.remote and group.size > 1 and is_indexed(layout)
        self._extents = coherence.Extents(self.file, group) if is_shared else None
        self._most_held = _MOST_HELD if is_shared and not journaled else 0
        self.prefilled = is_indexed(layout) or layout.zero_filled

    def _beside(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def write(self, region: Region, data: Array) -> None:
        if not self._tiling.aligned(region):
            return self._write_strips(region, data)
        layout, written = self._layout, []
        for part in batches(layout, self._tiling, region):
            numbers = self._tiling.numbers(part)
            chunks = as_chunks(layout, grid.at(data, grid.relative(part, region)))
            if is_indexed(layout):
                stored = codecs.encode(layout, numbers, chunks)
                starts = np.array(list(itertools.accumulate(map(len, stored[:-1]), initial=0)))
                written += self._append(self._describe(numbers, stored, starts), b"".join(stored))
            else:
                write_plain(self._joint, self._address, numbers, chunks)
                if self._checked:
                    written.append(self._describe(numbers, list(chunks)))
        self._note(written)

    def _write_strips(self, region: Region, data: Array) -> None:
        assert not is_indexed(self._layout) and not self._journal
        for number, inner, outer in self._tiling.pieces(region):
            write_box(functools.partial(self._write_run, number), 0, self._layout.chunks, inner, data[outer])

    def _write_run(self, number: int, offset: int, run: Array) -> None:
        size = self._layout.chunk_nbytes
        self._joint.write(self._address + number * size + offset, run)
        if self._checked:
            own = contribution(run, size - offset - len(run))
            with self._lock:
                self._strips[number] ^= own

    def _note(self, written: list[Array]) -> None:
        self._records += written
        if self._journal:
            self._journal.add(np.concatenate(written))

    def write_chunks(self, chunks: Sequence[tuple[Region, Array]]) -> None:
        """Neighbours go out in one call. One large write per block keeps ranks from queueing at the file."""
        if is_indexed(self._layout):
            for region, data in chunks:
                self.write(region, data)
            return
        numbers = np.concatenate([self._tiling.numbers(region) for region, _ in chunks])
        stored = [as_chunks(self._layout, data)[0] for _, data in chunks]
        for start, stop in grid.stretches(numbers):
            self._joint.write(self._address + int(numbers[start]) * len(stored[0]), *stored[start:stop])
        if self._checked:
            self._note([self._describe(numbers, stored)])

    def _describe(self, numbers: Array, stored: list[Any], addresses: Array | None = None) -> Array:
        """Without `addresses`, the chunks are uncompressed and lie in C order."""
        records = np.zeros(len(numbers), _RECORD)
        records["number"], records["size"] = numbers, list(map(len, stored))
        records["address"] = self._address + numbers * len(stored[0]) if addresses is None else addresses
        if self._checked:
            records["checksum"] = list(map(checksum, stored))
        return records

    def _append(self, records: Array, run: bytes) -> list[Array]:
        """Gives the records of the chunks that are now in the file."""
        with self._lock:
            self._held.append((records, run))
            self._held_bytes += len(run)
            if self._held_bytes < self._most_held:
                return []
            held, self._held = self._held, []
            addresses = [self._reserve(len(run)) for _, run in held]
        return [_placed(self.file, address, *each) for address, each in zip(addresses, held, strict=True)]

    def _reserve(self, size: int) -> int:
        """Room for the next of the runs that are held. A rank's reserves grow, so that claims get rarer."""
        if self._free + size > self._free_end and self._group.size > 1:
            start, stop = self._claim(size, spare=self._appended // 32)
            self._free, self._free_end = self._free if start == self._free_end else start, stop
        self._free += size
        self._appended += size
        self._held_bytes -= size
        return self._free - size

    def _claim(self, size: int, spare: int) -> tuple[int, int]:
        """The start and the end of new room."""
        if self._extents:
            # A reserve of only a few large runs would lose more at its end than a part of a page.
            is_worthwhile = spare >= size * min(16, size / coherence.PAGE)
            return self._extents.claim(self._held_bytes + spare * is_worthwhile)
        with locks.locked(self.file, _ALLOCATION_LOCK):  # Ranks of one host share out the file's length.
            end = self.file.size()
            stop = (self._free if end == self._free_end else end) + size * (1 + spare // size)
            self.file.resize(stop)
        return end, stop

    def written(self) -> Array:
        """Collective. Take over the chunks that earlier jobs have finished, and return their numbers."""

        def as_bits(everyone: list[Array]) -> Array:
            is_written = np.zeros(len(self._tiling), bool)
            is_written[np.concatenate(everyone)] = True
            return np.packbits(is_written)

        group, self._resumed = self._group, True
        names = group.first(lambda: sorted(coherence.listdir(self._folder)))
        self._joint.recover([self._beside(name) for name in names if name.startswith(_PAGE_LOG)])
        journals = [self._beside(name) for name in names if name.startswith(_JOURNAL)]
        self._records += [_confirmed(self.file, _dealt_records(journals, group.rank, group.size))]
        return np.flatnonzero(np.unpackbits(group.collect(_joined(self._records)["number"], as_bits)))

    def finish(self) -> None:
        """Collective. Complete the file."""
        if self._extents:
            address = self._extents.claim_last(self._held_bytes)
            for records, run in self._held:
                self._records.append(_placed(self._joint, address, records, run))
                address += len(run)
            self._held = []
        if not is_indexed(self._layout) and not self._checksums.chunks:
            self._joint.settle()
            return
        records = _joined(self._records)
        end, rest = int((records["address"] + records["size"]).max(initial=0)), self._index_own_pages(records)
        if self.file.remote:
            self._joint.settle()
        own = end, rest, self._strips
        self._group.collect(own, lambda everyone: self._complete(*zip(*everyone, strict=True)))
        self.file.renew()

    def _index_own_pages(self, records: Array) -> Array:
        """Those for which this rank has every chunk. It gives the other records, which are left to rank 0."""
        if self._resumed:  # Jobs that resumed each other may both have written a chunk.
            return records
        pages = records["number"] // _PAGE_ENTRIES
        _, places, counts = np.unique(pages, return_inverse=True, return_counts=True)
        is_own = counts[places] == _PAGE_ENTRIES
        self._index(self._joint, records[is_own])
        return records.compress(~is_own)

    def _index(self, file: Descriptor | coherence.JointFile, records: Array) -> None:
        records = records[np.unique(records["number"], return_index=True)[1]]
        self._checksums.write(file, records["number"], records["checksum"])
        if is_indexed(self._layout) and len(records):
            index = FixedArray(self.file.read, self._address, len(self._tiling))
            assert index.per_page == _PAGE_ENTRIES
            for offset, page in index.filled(records["number"], records["address"], records["size"]):
                file.write(offset, page)

    def _complete(
        self, ends: Sequence[int], records: Sequence[Array], strips: Sequence[dict[int, int]]
    ) -> None:
        sums = defaultdict[int, int](functools.partial(checksum_of_zeros, self._layout.chunk_nbytes))
        for number, part in (each for own in strips for each in own.items()):
            sums[number] ^= part
        assembled = np.array([(number, 0, 0, total) for number, total in sums.items()], _RECORD)
        self._index(self.file, _joined([*records, assembled]))
        if is_indexed(self._layout):
            block = Superblock.read(self.file.read)
            self.file.write(0, block.ending_at(end := max(block.end, *ends)))
            self.file.resize(end)
        self.file.flush()

    def close(self) -> None:
        self._joint.close()
        if self._journal:
            self._journal.file.close()


def _placed(file: Descriptor | coherence.JointFile, address: int, records: Array, run: bytes) -> Array:
    file.write(address, run)
    records["address"] += address
    return records


def _joined(records: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0, _RECORD), *records])


class Journal:
    """A file of this rank's own with the records of its finished chunks, for a job that resumes."""

    def __init__(self, path: str) -> None:
        self.file = Descriptor(path, os.O_WRONLY | os.O_CREAT)
        self._lock, self._end = threading.Lock(), 0

    def add(self, records: Array) -> None:
        with self._lock:
            self.file.write(self._end, records.tobytes())
            self._end += records.nbytes


def _dealt_records(paths: list[str], rank: int, size: int) -> Array:
    """A rank's share of the records in these journals."""
    journals = []
    for path in paths:
        with coherence.open_current(path) as file:
            raw = file.read(0, file.size())
        journals.append(np.frombuffer(raw, _RECORD, len(raw) // _RECORD.itemsize))
    mine = grid.portion(sum(map(len, journals)), rank, size)
    return _joined(journals)[mine.start : mine.stop]


def _confirmed(file: Descriptor, records: Array) -> Array:
    """Journals are only hints: a chunk counts if its bytes are really there."""
    size = file.size()
    good = [
        0 < length <= size - address <= size and checksum(file.read(address, length)) == expected
        for _, address, length, expected in records.tolist()
    ]
    return records.compress(good)
