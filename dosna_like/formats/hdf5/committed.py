"""The part that a commit has for an HDF5 file: applying it, and reading the file as if it were applied.

New chunks lie in the file already, where nothing refers to them. So the part has only patches for the
metadata, and a list of the uncompressed chunks that must go over old ones. Those wait in the ranks' journals.
"""

import bisect
import contextlib
import functools
import hashlib
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like.base.grid import MIB, Array
from dosna_like.formats.hdf5 import patches
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.patches import MARK, Patch
from dosna_like.formats.hdf5.structure import Superblock
from dosna_like.io import coherence, commits
from dosna_like.io.commits import Part
from dosna_like.io.descriptor import Descriptor, Signature
from dosna_like.io.files import File

MAGIC = b"DNPART01"
"""It starts the part. At the start of the file's sidecar, it tells readers to look for one."""
_HEAD = struct.Struct("<8sIQQ")  # Magic, the CRC-32 of what follows, and the bytes of patches and of copies.
_AT_ONCE = 8 * MIB


class Copy(NamedTuple):
    """Bytes that go from a rank's journal into the file."""

    address: int
    size: int
    rank: int
    offset: int


def journal_path(part: Part, rank: int) -> str:
    name = hashlib.sha256(os.fsencode(os.path.basename(part.target))).hexdigest()[:32]
    return os.path.join(part.commit, f"journal-{name}-{rank}")


def save(part: Part, changes: Sequence[Patch], copies: Sequence[Copy]) -> None:
    """No two of them change one byte. The superblock comes last if readers must not see a part of them."""
    body, table = patches.encoded(changes), np.array(copies, "<i8").tobytes()
    with coherence.open_current(part.path, os.O_WRONLY | os.O_CREAT) as file:
        file.write(0, _HEAD.pack(MAGIC, zlib.crc32(body + table), len(body), len(table)), body, table)
        file.flush()


class Changes:
    """A part that has been read."""

    def __init__(self, part: Part) -> None:
        self.part = part
        with coherence.open_current(part.path) as file:
            data = file.read(0, file.size()).ljust(_HEAD.size, b"\0")
        magic, checksum, length, _ = _HEAD.unpack_from(data)
        body = data[_HEAD.size :] if (magic, checksum) == (MAGIC, zlib.crc32(data[_HEAD.size :])) else b""
        self.patches = patches.decoded(body[:length])
        self.copies = list(map(Copy._make, np.frombuffer(body[length:], "<i8").reshape(-1, 4).tolist()))
        self.journal = functools.lru_cache(16)(lambda rank: coherence.open_current(journal_path(part, rank)))

    def fit(self, file: Descriptor) -> bool:
        """False if another program has changed the file, which also cuts off the new chunks."""
        ends = [Superblock(patch.new).end for patch in self.patches if not patch.offset]
        return bool(ends) and ends[0] <= file.size() and all(x.is_under_way(file.read) for x in self.patches)

    def apply(self, file: Descriptor) -> None:
        if not (last := self.patches[-1]).offset:
            file.write(0, Superblock(last.old).with_flags(MARK))
        for address, size, rank, offset in self.copies:
            for done in range(0, size, _AT_ONCE):
                self.journal(rank).read_into(
                    offset + done, data := np.empty(min(_AT_ONCE, size - done), "u1")
                )
                file.write(address + done, data)
        self.journal.cache_clear()
        for patch in self.patches:
            if patch.new != patch.old or patch is last:
                file.write(patch.offset, patch.new)


class Applied(Descriptor):
    """A file as it will be once a part is applied, and as it is from then on."""

    remote = True  # Readers then use its methods, and never its number.

    def __init__(self, file: Descriptor, changes: Changes) -> None:
        self.path, self.file, self._changes = file.path, file, changes
        changed: list[Patch | Copy] = [*(x for x in changes.patches if x.new != x.old or not x.offset)]
        self._pieces = sorted([*changed, *changes.copies], key=lambda piece: piece[0])
        self._ends = [x[0] + (x.size if isinstance(x, Copy) else len(x.new)) for x in self._pieces]
        self._asked: coherence.Moment | None = None
        self._is_done = False

    def read(self, offset: int, count: int) -> bytes:
        first = bisect.bisect(self._ends, offset)
        if not self._is_done and first < len(self._pieces) and self._pieces[first][0] < offset + count:
            try:
                data = self._patched(offset, bytearray(self.file.read(offset, count)), first)
                if self._still_pending():
                    return data
            except OSError:  # A journal goes with its commit.
                self._asked = None
                if self._still_pending():
                    raise
        return self.file.read(offset, count)

    def _patched(self, offset: int, data: bytearray, first: int) -> bytes:
        for number in range(first, len(self._pieces)):
            piece = self._pieces[number]
            low, high = max(offset, piece[0]), min(offset + len(data), self._ends[number])
            if low >= high:
                break
            room, skipped = np.frombuffer(data, np.uint8)[low - offset : high - offset], low - piece[0]
            if isinstance(piece, Copy):
                self._changes.journal(piece.rank).read_into(piece.offset + skipped, room)
            else:
                room[:] = np.frombuffer(piece.new, np.uint8, len(room), skipped)
        return bytes(data)

    def _still_pending(self) -> bool:
        """Asked after a read, since later writes come only once the part has gone."""
        if not (self.file.remote and (asked := self._asked) and asked.holds(eager=True)):
            self._asked = coherence.Moment.now()
            if not coherence.exists(self._changes.part.path):
                self._is_done = True
                self.file.renew()
        return not self._is_done

    def read_into(self, offset: int, buffer: Array) -> None:
        if len(data := self.read(offset, len(buffer))) < len(buffer):
            raise self.truncated(offset + len(buffer))
        buffer[:] = np.frombuffer(data, np.uint8)

    def read_ahead(self, runs: Iterable[tuple[int, int]]) -> None:
        self.file.read_ahead(runs)

    def size(self) -> int:
        return self.file.size()

    def signature(self) -> Signature:
        return self.file.signature()

    def renew(self, *neighbours: Descriptor) -> None:
        self._asked = None
        self.file.renew(*neighbours)


class AppliedView(Overlay):
    def __init__(self, applied: Applied) -> None:
        super().__init__(applied.read, applied.size())
        self.applied = applied


def view_of(file: Descriptor) -> AppliedView | None:
    """None unless a killed job has left a part that fits the file. The caller holds off changes."""
    with contextlib.suppress(FileNotFoundError):
        part = commits.part_for(os.path.realpath(file.path))
        if part and part.kind == commits.CHANGES and (changes := Changes(part)).fit(file):
            return AppliedView(Applied(file, changes))
    return None


class _AppliedFile(File):
    def __init__(self, file: File, applied: Applied) -> None:
        vars(self).update(vars(file), remote=True, _descriptor=applied, _mapped=None, views=())

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("only the dataset over this file can be pickled")


def as_viewed(file: File, view: Overlay) -> File:
    """The file from which to read the chunks that a view of its metadata speaks of."""
    return _AppliedFile(file, view.applied) if isinstance(view, AppliedView) else file
