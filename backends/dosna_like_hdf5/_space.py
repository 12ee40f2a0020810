"""Where a rewritten compressed chunk goes: into room that this process has freed, or to the file's end.

No address is ever the start of two chunks. A place holds one chunk at a time, each a byte further in than the
one before, and places are never merged. So a reader with an outdated entry of the index, be it ours or h5py,
finds the old chunk or bytes that fail its checksum, and never another valid chunk.

Nothing on disk records the places. No other process knows of them, and a kill only leaves them unused.
"""

import bisect
import os
from typing import NamedTuple

from dosna_like._formats.hdf5.fixed_array import Entry

_MOST_PLACES = 1 << 14


class Place(NamedTuple):
    room: int
    address: int


class Space:
    """The places of one file. Its users hold the file's lock for metadata."""

    def __init__(self, chunk_nbytes: int) -> None:
        self._chunk_nbytes, self._pid, self._index = chunk_nbytes, os.getpid(), 0
        self._free: list[Place] = []
        """The smallest comes first."""
        self._rooms: dict[Entry, int] = {}
        """Of the chunks that were placed here under the present index."""

    def begin(self, index: int) -> None:
        """Before each change. `index` is the address of the chunk index, which moves as a dataset grows."""
        if self._pid != os.getpid():  # A forked child must leave the places to its parent.
            self._pid, self._free, self._rooms = os.getpid(), [], {}
        if self._index != index:
            self._index, self._rooms = index, {}

    def take(self, size: int, old: Entry | None, complete: bool, end: int, reuse: bool) -> Place:
        """A place for a chunk that lies at `old` now. It is at the file's `end` if no free one suits it.

        A chunk that is not `complete` is likely to be written again, and to grow.
        """
        if complete and not old:
            return Place(size, end)
        wanted = _with_margin(size)
        if old and not complete and (room := self._rooms.get(old)):
            wanted = max(wanted, room if size <= room else _with_margin(min(4 * size, self._chunk_nbytes)))
        found, place = bisect.bisect(self._free, (size, 0)), Place(wanted, end)
        if reuse and found < len(self._free) and not (complete and self._free[found].room > 1.25 * wanted):
            place = self._free.pop(found)
        self._rooms[Entry(place.address, size)] = place.room
        if len(self._rooms) > _MOST_PLACES:
            del self._rooms[next(iter(self._rooms))]
        return place

    def free(self, old: Entry) -> None:
        """Once the index has turned away from a chunk. A reader may still hold an earlier index, though."""
        if old in self._rooms or old.address > self._index:
            bisect.insort(self._free, Place(self._rooms.pop(old, old.size) - 1, old.address + 1))
            del self._free[:-_MOST_PLACES]


def _with_margin(size: int) -> int:
    """Room for the next version of a chunk, which compresses a little differently."""
    return size + size // 16 + 32
