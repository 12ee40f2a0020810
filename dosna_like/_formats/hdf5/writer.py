"""Filling a new file from all ranks at once, in whole chunks."""

import contextlib
import itertools
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dosna_like._formats.hdf5 import codecs
from dosna_like._formats.hdf5.create import is_encoded
from dosna_like._formats.hdf5.fixed_array import FixedArray
from dosna_like._formats.hdf5.structure import Superblock
from dosna_like._grid import MIB, Array, Region, Tiling, at, cut, grid_shape, grow, relative, stretches, whole
from dosna_like._ranks import Group
from dosna_like._spans import as_bytes, copy_rows
from dosna_like._system import locks
from dosna_like._system.files import Descriptor, is_remote
from dosna_like.storage import Layout

RECORD = np.dtype([("number", "<i8"), ("address", "<i8"), ("size", "<i8"), ("checksum", "<u4")])
"""Where a chunk went. The checksum is a CRC-32 of the stored bytes, and is taken only for a journal."""

_ALLOCATION_LOCK = 1


def batches(layout: Layout, tiling: Tiling, region: Region) -> Iterable[Region]:
    """Parts of a region that are small enough to stay in the processor's cache, or else single chunks.

    What is written 2 MiB at a time can be cached in huge pages, which are quicker to map and to read.
    """
    if tiling.locate(region):
        return [region]
    return cut(region, grow(layout.chunks, layout.shape, 2 * MIB // layout.dtype.itemsize))


def as_chunks(layout: Layout, data: Array) -> Array:
    """Whole chunks, padded to full size with the fill value: one row of bytes each, in C order."""
    if data.shape == layout.chunks and data.flags.c_contiguous:
        return as_bytes(data)[None]
    grid = grid_shape(data.shape, layout.chunks)
    full = tuple(count * step for count, step in zip(grid, layout.chunks, strict=True))
    if full != data.shape:
        data, inside = np.full(full, layout.fillvalue, layout.dtype), data
        data[whole(inside.shape)] = inside
    woven = data.reshape([length for pair in zip(grid, layout.chunks, strict=True) for length in pair])
    tiles = woven.transpose([*range(0, woven.ndim, 2), *range(1, woven.ndim, 2)])
    if not tiles.flags.c_contiguous:
        tiles, scattered = np.empty(tiles.shape, layout.dtype), tiles
        copy_rows(tiles, scattered)
    return as_bytes(tiles).reshape(-1, layout.chunk_nbytes)


def encode_chunks(layout: Layout, chunks: Array) -> list[bytes]:
    assert layout.compression and layout.compression_opts is not None
    return [
        codecs.encode(row, layout.dtype.itemsize, layout.compression, layout.compression_opts)
        for row in chunks
    ]


def write_plain(file: Descriptor, address: int, numbers: Array, chunks: Array) -> None:
    """Write uncompressed chunks, neighbours in one call."""
    for start, stop in stretches(numbers):
        file.write(address + int(numbers[start]) * chunks.shape[1], chunks[start:stop].reshape(-1))


class ChunkWriter:
    """One rank's part in filling a file. Compressed chunks are appended, and indexed at the end."""

    def __init__(
        self,
        path: str,
        layout: Layout,
        address: int,
        group: Group,
        journal: Callable[[Array], None] | None = None,
    ) -> None:
        self.file = Descriptor(path, os.O_RDWR)
        self.records: list[Array] = []
        self._layout, self._address, self._group, self._journal = layout, address, group, journal
        self._tiling = Tiling(layout.shape, layout.chunks)
        self._lock = threading.Lock()
        self._free = self._free_end = self._appended = 0

    @property
    def prefilled(self) -> bool:
        return is_encoded(self._layout) or self._layout.zero_filled

    def write(self, region: Region, data: Array) -> None:
        layout, encoded, written = self._layout, is_encoded(self._layout), []
        for part in batches(layout, self._tiling, region):
            numbers, chunks = self._tiling.numbers(part), as_chunks(layout, at(data, relative(part, region)))
            if encoded:
                written.append(self._append(numbers, encode_chunks(layout, chunks)))
                continue
            write_plain(self.file, self._address, numbers, chunks)
            if self._journal:
                written.append(
                    self._describe(numbers, self._address + numbers * chunks.shape[1], list(chunks))
                )
        if encoded:
            self.records += written
        if self._journal:
            self._journal(np.concatenate(written))

    def write_chunks(self, chunks: Sequence[tuple[Region, Array]]) -> None:
        """Neighbours go out in one call. Ranks that take turns chunk by chunk at a file's lock stay in
        step, and wait for each other in every block. After one long turn they are out of step."""
        layout = self._layout
        if is_encoded(layout):
            for region, data in chunks:
                self.write(region, data)
            return
        numbers = np.concatenate([self._tiling.numbers(region) for region, _ in chunks])
        addresses = self._address + numbers * layout.chunk_nbytes
        stored = [as_chunks(layout, data)[0] for _, data in chunks]
        for start, stop in stretches(numbers):
            self.file.write(int(addresses[start]), *stored[start:stop])
        if self._journal:
            self._journal(self._describe(numbers, addresses, stored))

    def _append(self, numbers: Array, stored: list[bytes]) -> Array:
        ends = list(itertools.accumulate(map(len, stored), initial=0))
        address = self._reserve(ends[-1])
        self.file.write(address, b"".join(stored))
        return self._describe(numbers, address + np.array(ends[:-1]), stored)

    def _describe(self, numbers: Array, addresses: Array, stored: list[bytes]) -> Array:
        records = np.zeros(len(numbers), RECORD)
        records["number"], records["address"], records["size"] = numbers, addresses, list(map(len, stored))
        if self._journal:
            records["checksum"] = list(map(zlib.crc32, stored))
        return records

    def _reserve(self, size: int) -> int:
        """The file's length is the allocator. Reserves grow with the work done, so locks get rarer."""
        with self._lock:
            if self._free + size > self._free_end:
                alone = self._group.size == 1
                amount = size * (1 if alone else 1 + self._appended // 32 // size)
                with contextlib.nullcontext() if alone else locks.locked(self.file, _ALLOCATION_LOCK):
                    end = self.file.size()
                    self._free = self._free if end == self._free_end else end
                    self._free_end = self._free + amount
                    self.file.resize(self._free_end)
            self._free += size
            self._appended += size
            return self._free - size

    def finish(self) -> None:
        """Collective. Complete the file."""
        if is_remote(self.file.path):
            os.fsync(self.file.fd)  # Other hosts must see what this one has written.
        if is_encoded(self._layout):
            everyone = self._group.gather(np.concatenate([np.empty(0, RECORD), *self.records]))
            self._group.first(lambda: self._write_index(np.concatenate(everyone)))
        else:
            self._group.share(None)

    def _write_index(self, records: Array) -> None:
        index = FixedArray(self.file.read, self._address, len(self._tiling))
        block = Superblock.read(self.file.read)
        end = max(block.end, int((records["address"] + records["size"]).max(initial=0)))
        self.file.write(index.block, index.build(records["number"], records["address"], records["size"]))
        self.file.write(0, block.ending_at(end))
        self.file.resize(end)
        if is_remote(self.file.path):
            os.fsync(self.file.fd)
