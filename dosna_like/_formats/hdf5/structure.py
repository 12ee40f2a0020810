"""The superblock and the layout message, as the HDF5 file format specification gives them."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import imagecodecs

Read: TypeAlias = Callable[[int, int], bytes]
"""Gives up to so many bytes from an offset."""

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNDEFINED = (1 << 64) - 1
SUPERBLOCK_SIZE = 48
BTREE_1, SINGLE_CHUNK, IMPLICIT, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_2 = range(6)  # Kinds of chunk index.
WRITING, SWMR_WRITING = 1, 5  # The status of a file that HDF5 has open for writing.

_LAYOUT, _CONTINUATION = 8, 16  # Kinds of header message.


def sealed(body: bytes) -> bytes:
    """A structure followed by its checksum."""
    return body + struct.pack("<I", imagecodecs.h5checksum_lookup3(body))


def is_sound(block: bytes) -> bool:
    return len(block) > 4 and sealed(block[:-4]) == block


def find_superblock(read: Read, size: int) -> int | None:
    """It follows a user block of 0, 512, 1024, ... bytes."""
    offset = 0
    while offset < size:
        if read(offset, 8) == SIGNATURE:
            return offset
        offset = max(512, 2 * offset)
    return None


def status(read: Read, size: int) -> int:
    """The consistency flags of a superblock of any version."""
    head = read(find_superblock(read, size) or 0, 21).ljust(21, b"\0")
    return head[11] if head[8] >= 2 else head[20]


def without_writer(raw: bytes) -> bytes | None:
    """A superblock of version 2 or 3 that a writer has marked, as a reader must see it; else None.

    The mark is gone, and the end is far off: a writer flushes datasets without recording the new end.
    """
    width = raw[9] if raw[:9] in (SIGNATURE + b"\2", SIGNATURE + b"\3") and len(raw) > 11 else 0
    if not width or not raw[11] or not is_sound(raw[: 16 + 4 * width]):
        return None
    body = bytearray(raw[: 12 + 4 * width])
    body[11], body[12 + 2 * width : 12 + 3 * width] = (
        0,
        min(1 << 61, 256**width - 2).to_bytes(width, "little"),
    )
    return sealed(bytes(body))


class Superblock(NamedTuple):
    """Version 2 or 3 with 8-byte addresses, at the start of the file."""

    raw: bytes

    @property
    def recognised(self) -> bool:
        return self.raw[:11] in (SIGNATURE + b"\2\b\b", SIGNATURE + b"\3\b\b") and is_sound(self.raw)

    @property
    def open_for_writing(self) -> bool:
        return bool(self.raw[11])

    @property
    def end(self) -> int:
        return int.from_bytes(self.raw[28:36], "little")

    def closed(self) -> bytes:
        return sealed(self.raw[:11] + b"\0" + self.raw[12:44])

    def ending_at(self, end: int) -> bytes:
        return sealed(self.raw[:28] + struct.pack("<Q", end) + self.raw[36:44])

    @classmethod
    def read(cls, read: Read) -> "Superblock":
        return cls(read(0, SUPERBLOCK_SIZE))


class IndexMessage(NamedTuple):
    kind: int
    address: int
    filters_edges: bool
    """False if chunks on the far edges are stored without their filters."""


def header_span(read: Read, address: int) -> tuple[int, int] | None:
    """Where the messages of a version 2 object header's first block start and stop."""
    prefix = read(address, 34)
    if prefix[:5] != b"OHDR\2":
        return None
    flags = prefix[5]
    start = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0)
    width = 1 << (flags & 3)
    first = address + start + width
    return first, first + int.from_bytes(prefix[start : start + width], "little")


def _messages(read: Read, address: int) -> Iterator[tuple[int, bytes]]:
    """The kind and body of each message. HDF5 has already verified this header, in opening the dataset."""
    if span := header_span(read, address):
        # Further blocks have a signature before their messages, and a checksum after them.
        prefix, frame = struct.Struct("<BH3x" if read(address + 5, 1)[0] & 4 else "<BHx"), 4
    else:  # Version 1.
        span = address + 16, address + 16 + int.from_bytes(read(address + 8, 4), "little")
        prefix, frame = struct.Struct("<HH4x"), 0
    blocks = [span]
    for start, stop in blocks:
        block, position = read(start, stop - start), 0
        while position + prefix.size <= len(block):
            kind, size = prefix.unpack_from(block, position)
            position += prefix.size + size
            body = block[position - size : position]
            if kind == _CONTINUATION:
                offset, length = struct.unpack("<QQ", body[:16])
                blocks.append((offset + frame, offset + length - frame))
            yield kind, body


def index_message(read: Read, address: int) -> IndexMessage | None:
    """The chunk index of the dataset whose header is at `address`; None for other versions than 3 to 5."""
    body = next((body for kind, body in _messages(read, address) if kind == _LAYOUT), b"")
    if body[:2] == b"\3\2":
        return IndexMessage(BTREE_1, int.from_bytes(body[3:11], "little"), True)
    if body[:2] not in (b"\4\2", b"\5\2"):
        return None
    flags, rank, width = body[2:5]
    position = 5 + rank * width
    kind = body[position]
    parameters = {SINGLE_CHUNK: 12 if flags & 2 else 0, FIXED_ARRAY: 1, EXTENSIBLE_ARRAY: 5, BTREE_2: 6}
    position += 1 + parameters.get(kind, 0)
    return IndexMessage(kind, int.from_bytes(body[position : position + 8], "little"), not flags & 1)
