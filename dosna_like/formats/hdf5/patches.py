"""Changes to the bytes of a file, each with what it replaces, so that it can be made again after a kill."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE, Read, Superblock

_PATCH = struct.Struct("<QQ")  # Offset, length; then that many old bytes, and as many new.
MARK = 3  # As the superblock's flags: open for writing, and a flag that HDF5 itself never sets.


class Patch(NamedTuple):
    offset: int
    old: bytes
    new: bytes

    def found(self, read: Read) -> bytes:
        """What the file has in its place, without the mark."""
        data = read(self.offset, len(self.old))
        block = Superblock(data[:SUPERBLOCK_SIZE])
        return block.with_flags(0) + data[SUPERBLOCK_SIZE:] if not self.offset and block.recognised else data

    def is_under_way(self, read: Read) -> bool:
        """Whether each byte is the old or the new one. Otherwise another program has changed the file."""
        if (data := self.found(read)) in (self.old, self.new):
            return True
        places = zip(data, self.old, self.new, strict=False)
        return len(data) == len(self.old) and all(byte in (old, new) for byte, old, new in places)


def encoded(patches: Iterable[Patch]) -> bytes:
    return b"".join(_PATCH.pack(patch.offset, len(patch.new)) + patch.old + patch.new for patch in patches)


def decoded(body: bytes) -> list[Patch]:
    """There are none in bytes that make no sense."""
    patches, position = [], 0
    while position + _PATCH.size <= len(body):
        offset, size = _PATCH.unpack_from(body, position)
        old, new = position + _PATCH.size, position + _PATCH.size + size
        position = new + size
        if position > len(body) or offset >= 1 << 62:
            return []
        patches.append(Patch(offset, body[old:new], body[new:position]))
    return patches
