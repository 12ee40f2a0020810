"""The format version and the id of a stored dataset, which are attributes of its file's root group."""

import contextlib
import re

from dosna_like.formats.hdf5.structure import Read, Superblock, messages, with_checksum

VERSION_ATTR, ID_ATTR = "dosna_like_format", "dosna_like_id"
FIXED, GROWING, CHECKED = 1, 2, 3
"""A new file has the earliest that holds it. With the second the index moves, and the third has checksums."""
WITH_COMMITS = {FIXED: 4, GROWING: 5}
"""What the first two become before a commit. Code that reads only those would not complete a killed one."""
LATEST = max(WITH_COMMITS.values())

# In an attribute's message, the name is followed by the type, the shape and the value.
_VERSION = re.compile(VERSION_ATTR.encode() + rb"\0.{16}(.)\0{7}", re.DOTALL)
_ID = re.compile(ID_ATTR.encode() + rb"\0.{12}([0-9a-f]{32})", re.DOTALL)


def _root_header(read: Read) -> dict[int, bytes]:
    """Its blocks by address, or none if the file is damaged. HDF5 would refuse one that is being changed."""

    def read_block(start: int, size: int) -> bytes:
        blocks[start] = read(start, min(size, 1 << 20))
        return blocks[start]

    blocks: dict[int, bytes] = {}
    with contextlib.suppress(ValueError, LookupError, OverflowError):
        if (superblock := Superblock.read(read)).recognised:
            messages(read_block, superblock.root)
            return blocks if blocks[superblock.root].startswith(b"OHDR") else {}
    return {}


def id_in(read: Read) -> str:
    """It is empty if the file has none."""
    found = _ID.search(b"".join(_root_header(read).values()))
    return found[1].decode() if found else ""


def raised_for_commits(read: Read) -> list[tuple[int, bytes]]:
    """The (offset, bytes) that give the file a version with commits, unless it has one."""
    return [
        (start, with_checksum(block[: found.start(1)] + bytes([new]) + block[found.end(1) : -4]))
        for start, block in _root_header(read).items()
        if (found := _VERSION.search(block)) and (new := WITH_COMMITS.get(found[1][0]))
    ]
