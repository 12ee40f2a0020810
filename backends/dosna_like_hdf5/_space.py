"""Where a rewritten compressed chunk goes: into room that an earlier one has left, or to the file's end.

No address is ever the start of two chunks. Each chunk that takes a place starts further in than the one
before. So a reader with an outdated entry of the index, be it ours or h5py, finds the old chunk or bytes that
fail its checksum, and never another valid chunk.

Writers hand the places on through the sidecar, where the next redo record overwrites them. They count only
for the very state of the file that they were saved with, so a kill or another program leaves them unused.
"""

import contextlib
import os
import struct
import zlib

import numpy as np

from dosna_like.base.grid import Array
from dosna_like.formats.hdf5.fixed_array import Entry
from dosna_like.io.descriptor import Descriptor

_HEAD = struct.Struct("<8s3QII")  # Magic; the file's inode, length and time; the places' number and CRC-32.
_MAGIC = b"DNFREE01"
_BASE, _START, _END, _HOLDER = range(4)
"""A place is the bytes from its base to its end. Chunks have started only before its start. Its holder is the
address of the chunk that has it, perhaps together with its neighbours, or 0 if it is free."""
_MOST_PLACES, _MOST_HELD = 1 << 14, 1 << 10


class Space:
    """The free places of one file, and those of chunks that have room to spare, by address."""

    def __init__(self, places: Array | None = None) -> None:
        self.places = np.empty((0, 4), "<i8") if places is None else places

    @classmethod
    def load(cls, file: Descriptor, side: Descriptor) -> "Space":
        """The places that the last writer left. The caller holds the lock for metadata until `save`."""
        magic, *state, count, checksum = _HEAD.unpack(side.read(0, _HEAD.size).ljust(_HEAD.size, b"\0"))
        if magic == _MAGIC and 32 * count < side.size() and state == _state(os.fstat(file.fd)):
            body = side.read(_HEAD.size, 32 * count)
            if zlib.crc32(body) == checksum:
                return cls(np.frombuffer(body, "<i8").reshape(-1, 4).copy())
        return cls()

    def save(self, file: Descriptor, side: Descriptor) -> None:
        if body := self.kept().tobytes():
            with contextlib.suppress(OSError):  # The change stands.
                side.write(
                    0, _HEAD.pack(_MAGIC, *_state(file.status()), len(body) // 32, zlib.crc32(body)), body
                )

    def take(self, size: int, old: Entry | None, complete: bool, end: int, reuse: bool) -> tuple[int, int]:
        """The address for a chunk that lies at `old` now, and the file's new end.

        A chunk that is not `complete` is likely to be written again, and to grow.
        """
        wanted = size if complete and not old else size + size // 16 + 32
        # Two versions take turns, so each leaves the one before it room to grow.
        spared = range(old.address, old.address + wanted) if old and not complete else range(0)
        run = self._fitting(size, spared, end) if reuse else None
        if not run and wanted == size:
            return end, end + size
        first, stop = run or (len(self.places), len(self.places))
        taken = self.places[first:stop].tolist() or [[end, end, end, 0]]
        left = []
        if taken[-1][_END] == end:
            base, start, _, _ = taken[0]
            if start in spared:
                split = spared.stop + size // 8
                left, taken = [[base, start, split, 0]], [[split, split, max(end, split), 0]]
            if taken[0][_START] + size > end:
                taken[-1][_END] = end = taken[0][_START] + wanted
        address, (_, start, last, _) = taken[0][_START], taken[-1]
        if complete and start <= address + wanted < last - size // 2:
            left.append([address + wanted, address + wanted, last, 0])
            taken[-1][_END] = address + wanted
        new = sorted([*left, *([*place[:_HOLDER], address] for place in taken)])
        self.places = np.concatenate([self.places[:first], np.array(new, "<i8"), self.places[stop:]])
        return address, end

    def _fitting(self, size: int, spared: range, end: int) -> tuple[int, int] | None:
        """Free neighbours that are enough, or that the file's end lets grow. The lowest are taken."""
        base, start, stop, holder = self.places.T
        apart = np.append((stop[:-1] != base[1:]) | (holder[1:] != 0), True)[: len(base)]
        reach = np.minimum.accumulate(np.where(apart, stop, 1 << 62)[::-1])[::-1]
        usable = (holder == 0) & (start < stop) & ((reach - start >= size) | (reach == end))
        usable &= (start < spared.start) | (start >= spared.stop) | (stop == end)
        if not usable.any():
            return None
        first = int(usable.argmax())
        return first, int(stop.searchsorted(min(start[first] + size, reach[first]))) + 1

    def free(self, olds: list[Entry]) -> None:
        """Once the index has turned away from these chunks."""
        if not olds:
            return
        places, (addresses, sizes) = self.places, np.array([old[:2] for old in olds], "<i8").T
        known = np.isin(addresses, places[:, _HOLDER])
        held = np.isin(places[:, _HOLDER], addresses)
        places[held & (places[:, _START] == places[:, _HOLDER]), _START] += 1
        places[held, _HOLDER] = 0
        new = np.stack([addresses, addresses + 1, addresses + sizes, 0 * sizes], 1)
        places = np.concatenate([places, new[~known]])
        self.places = places[places[:, _BASE].argsort()]

    def kept(self) -> Array:
        """The places that are most worth remembering. A chunk that has one place alone can do without it."""
        places = self.places
        if len(places) > _MOST_HELD:
            holders, first, counts = np.unique(places[:, _HOLDER], return_index=True, return_counts=True)
            alone = first[(counts == 1) & (holders != 0)]
            places = np.delete(places, _smallest(places, alone, len(alone) - _MOST_HELD), 0)
        if len(places) > _MOST_PLACES:
            free = np.flatnonzero(places[:, _HOLDER] == 0)
            places = np.delete(places, _smallest(places, free, len(places) - _MOST_PLACES), 0)
        return places


def _smallest(places: Array, among: Array, count: int) -> Array:
    order: Array = (places[among, _END] - places[among, _START]).argsort()
    return among[order[: max(0, count)]]


def _state(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns % 2**64]
