"""Filling a new file from all ranks at once, in whole chunks."""

import itertools
import os
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dosna_like.base import grid
from dosna_like.base.grid import MIB, Array, Region, Tiling
from dosna_like.base.spans import as_bytes, copy_rows
from dosna_like.formats.hdf5 import codecs
from dosna_like.formats.hdf5.checksums import checksum
from dosna_like.formats.hdf5.create import Skeleton, is_indexed
from dosna_like.formats.hdf5.fixed_array import FixedArray
from dosna_like.formats.hdf5.structure import Superblock
from dosna_like.io import coherence, locks
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Layout, Ranks

_ALLOCATION_LOCK = 1
_PART, _PAGE_LOG, _JOURNAL = "part-", "scraps-", "journal-"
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

    Compressed chunks are appended, and indexed at the end. Hosts cannot agree on a remote file's length,
    so there only rank 0 appends to the file itself. Each other rank appends to a part of its own, and
    moves that into the file once all know how much room the others need.
    """

    def __init__(
        self, path: str, layout: Layout, skeleton: Skeleton, group: Ranks, sync: bool, journaled: bool = False
    ) -> None:
        self._layout, (self._address, self._checksums), self._group = layout, skeleton, group
        self._checked = journaled or bool(self._checksums.chunks)
        self._tiling, self._folder = Tiling(layout.shape, layout.chunks), os.path.dirname(path)
        token = uuid.uuid4().hex
        log = self._beside(_PAGE_LOG + token) if journaled else None
        self._joint = coherence.JointFile(path, group, sync, log)
        self.file = self._appended_to = self._joint.file
        if self.file.remote and group.rank and is_indexed(layout):
            self._appended_to = coherence.open_current(self._beside(_PART + token), os.O_RDWR | os.O_CREAT)
        self._journal = Journal(self._beside(_JOURNAL + token)) if journaled else None
        self._records: dict[str, list[Array]] = {path: [], self._appended_to.path: []}
        """By the file that holds the chunks."""
        self._lock = threading.Lock()
        self._free = self._free_end = self._appended_to.size()
        self._appended = 0
        self.prefilled = is_indexed(layout) or layout.zero_filled

    def _beside(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def write(self, region: Region, data: Array) -> None:
        layout, written = self._layout, []
        for part in batches(layout, self._tiling, region):
            numbers = self._tiling.numbers(part)
            chunks = as_chunks(layout, grid.at(data, grid.relative(part, region)))
            if is_indexed(layout):
                stored = codecs.encode(layout, numbers, chunks)
                ends = list(itertools.accumulate(map(len, stored), initial=0))
                self._appended_to.write(address := self._reserve(ends[-1]), b"".join(stored))
                written.append(self._describe(numbers, stored, address + np.array(ends[:-1])))
            else:
                write_plain(self._joint, self._address, numbers, chunks)
                if self._checked:
                    written.append(self._describe(numbers, list(chunks)))
        self._note(written)

    def _note(self, written: list[Array]) -> None:
        self._records[self._appended_to.path].extend(written)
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

    def _reserve(self, size: int) -> int:
        """Ranks of one host share out the file's length. Their reserves grow, so that locks get rarer."""
        with self._lock:
            if self._free + size > self._free_end and self._group.size > 1 and not self.file.remote:
                with locks.locked(self.file, _ALLOCATION_LOCK):
                    end = self.file.size()
                    self._free = self._free if end == self._free_end else end
                    self._free_end = self._free + size * (1 + self._appended // 32 // size)
                    self.file.resize(self._free_end)
            self._free += size
            self._appended += size
            return self._free - size

    def written(self) -> Array:
        """Collective. Take over the chunks that earlier jobs have finished, and return their numbers."""
        group = self._group
        names = group.first(lambda: sorted(coherence.listdir(self._folder)))
        self._joint.recover([self._beside(name) for name in names if name.startswith(_PAGE_LOG)])
        journals = [self._beside(name) for name in names if name.startswith(_JOURNAL)]
        for journal, records in _dealt_records(journals, group.rank, group.size):
            part = _PART + os.path.basename(journal).removeprefix(_JOURNAL)
            with coherence.open_current(self._beside(part) if part in names else self.file.path) as holder:
                self._records.setdefault(holder.path, []).append(_confirmed(holder, records))
        found = [records for held in self._records.values() for records in held]
        return np.concatenate(group.share(_joined(found)["number"]))

    def finish(self) -> None:
        """Collective. Complete the file."""
        group, records = self._group, {path: _joined(found) for path, found in self._records.items()}
        if is_indexed(self._layout):
            self._appended_to.flush()
            in_parts = sum(int(own["size"].sum()) for path, own in records.items() if path != self.file.path)
            ends, sizes = zip(*group.share((self._free, in_parts)), strict=True)
            if any(sizes):
                self._move_parts(records, ends[0] + sum(sizes[: group.rank]), ends[0] + sum(sizes))
        else:
            self._joint.settle()
            if not self._checksums.chunks:
                return
        everyone = group.gather(_joined(list(records.values())))
        group.first(lambda: self._complete(_joined(everyone)))
        self.file.renew()

    def _move_parts(self, records: dict[str, Array], address: int, end: int) -> None:
        """Collective. Copy this rank's chunks into the file from `address` on, and correct their records."""
        if not self._group.rank:
            self.file.resize(end)
            self.file.flush()
        self._group.share(None)
        self.file.renew()
        for path, found in records.items():
            if path == self.file.path:
                continue
            found.sort(order="address")
            places = address + found["size"].cumsum() - found["size"]
            with Descriptor(path) if path == self._appended_to.path else coherence.open_current(path) as part:
                for first, last in grid.runs(places - found["address"]):
                    source, size = int(found["address"][first]), int(found["size"][first:last].sum())
                    for done in range(0, size, 8 * MIB):
                        piece = np.empty(min(8 * MIB, size - done), np.uint8)
                        part.read_into(source + done, piece)
                        self._joint.write(int(places[first]) + done, piece)
            found["address"], address = places, address + int(found["size"].sum())
        self._joint.settle()

    def _complete(self, records: Array) -> None:
        """Jobs that resumed each other may both have written a chunk."""
        records = records[np.unique(records["number"], return_index=True)[1]]
        self._checksums.write(self.file, records["number"], records["checksum"])
        if is_indexed(self._layout):
            index = FixedArray(self.file.read, self._address, len(self._tiling))
            block = Superblock.read(self.file.read)
            end = max(block.end, int((records["address"] + records["size"]).max(initial=0)))
            for offset, page in index.filled(records["number"], records["address"], records["size"]):
                self.file.write(offset, page)
            self.file.write(0, block.ending_at(end))
            self.file.resize(end)
        self.file.flush()

    def close(self) -> None:
        self._joint.close()
        self._appended_to.close()
        if self._journal:
            self._journal.file.close()


def _joined(records: list[Array]) -> Array:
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


def _dealt_records(paths: list[str], rank: int, size: int) -> Iterator[tuple[str, Array]]:
    """A rank's share of the records in these journals, with the path of each."""
    journals = []
    for path in paths:
        with coherence.open_current(path) as file:
            raw = file.read(0, file.size())
        journals.append(np.frombuffer(raw, _RECORD, len(raw) // _RECORD.itemsize))
    mine, first = grid.portion(sum(map(len, journals)), rank, size), 0
    for path, records in zip(paths, journals, strict=True):
        if len(own := records[max(0, mine.start - first) : max(0, mine.stop - first)]):
            yield path, own
        first += len(records)


def _confirmed(file: Descriptor, records: Array) -> Array:
    """Journals are only hints: a chunk counts if its bytes are really there."""
    size = file.size()
    good = [
        0 < length <= size - address <= size and checksum(file.read(address, length)) == expected
        for _, address, length, expected in records.tolist()
    ]
    return records.compress(good)
