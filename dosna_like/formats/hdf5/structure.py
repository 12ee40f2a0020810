"""The superblock and object headers, as the HDF5 file format specification gives them."""

import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import imagecodecs

Read: TypeAlias = Callable[[int, int], bytes]
"""Gives up to so many bytes from an offset."""

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNDEFINED = (1 << 64) - 1
SUPERBLOCK_SIZE = 48
BTREE_1, SINGLE_CHUNK, IMPLICIT, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_2 = range(6)  # Kinds of chunk index.
WRITING, SWMR_WRITING = 1, 5  # The status of a file that HDF5 has open for writing.

# Kinds of header message.
DATASPACE, DATATYPE, OLD_FILL, FILL, EXTERNAL_FILES, LAYOUT, FILTERS = 1, 3, 4, 5, 7, 8, 11
ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, ATTRIBUTE_INFO = 12, 16, 17, 21
LINK_INFO, LINK = 2, 6
SHARED = -1
"""Stands for the kind of a message that only refers to one elsewhere."""

_PREFIX_1, _PREFIX_2, _ORDERED_PREFIX_2 = map(struct.Struct, ("<HHB3x", "<BHB", "<BHB2x"))


def sealed(body: bytes) -> bytes:
    """A structure followed by its checksum."""
    return body + struct.pack("<I", imagecodecs.h5checksum_lookup3(body))


def is_sound(block: bytes) -> bool:
    return len(block) > 4 and sealed(block[:-4]) == block


def read_sound(read: Read, address: int, size: int, prefix: bytes) -> bytes:
    """A structure with its checksum. Raises ValueError if either that or its first bytes are wrong."""
    block = read(address, size)
    if len(block) < size or not block.startswith(prefix) or not is_sound(block):
        raise ValueError(f"the structure at {address} is damaged")
    return block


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
    tile: tuple[int, ...]
    single: tuple[int, int] = 0, 0
    """The size of a filtered single chunk, and its mask of skipped filters."""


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


def messages(read: Read, address: int) -> list[tuple[int, bytes]]:
    """The kind and body of each message in an object header. Raises ValueError if that is damaged."""
    head = read(address, 16)
    if head[:1] == b"\1":
        prefix, blocks = _PREFIX_1, {address + 16: int.from_bytes(head[8:12], "little")}
        lead = frame = 0
    elif span := header_span(read, address):  # Each block has a signature first, and a checksum last.
        prefix, blocks = _ORDERED_PREFIX_2 if head[5] & 4 else _PREFIX_2, {address: span[1] + 4 - address}
        lead, frame = span[0] - address, 4
    else:
        raise ValueError(f"there is no object header at {address}")
    found, pending = [], list(blocks)
    for start in pending:
        block, position, lead = read(start, blocks[start]), lead, frame
        end = len(block) - frame
        while position + prefix.size <= end:
            kind, size, flags = prefix.unpack_from(block, position)
            position += prefix.size + size
            body = block[position - size : position]
            if kind != CONTINUATION:
                found.append((SHARED if flags & 2 else kind, body))
            elif (offset := int.from_bytes(body[:8], "little")) not in blocks:
                blocks[offset] = int.from_bytes(body[8:16], "little")
                pending.append(offset)
        if position > end or len(block) < blocks[start] or (frame and not is_sound(block)):
            raise ValueError(f"the object header at {address} is damaged")
    return found


def index_message(read: Read, address: int) -> IndexMessage | None:
    """The chunk index of the dataset whose header is at `address`, which HDF5 has opened."""
    return chunk_index(dict(messages(read, address)).get(LAYOUT, b""))


def chunk_index(layout: bytes) -> IndexMessage | None:
    """From the body of a layout message. None if there are no chunks, or the version is not 3 to 5."""
    if layout[:2] == b"\3\2":
        address, *tile = struct.unpack_from(f"<Q{layout[2] - 1}I", layout, 3)
        return IndexMessage(BTREE_1, address, True, tuple(tile))
    if layout[:2] not in (b"\4\2", b"\5\2"):
        return None
    flags, rank, width = layout[2:5]
    position = 5 + rank * width
    tile = [int.from_bytes(layout[at : at + width], "little") for at in range(5, position - width, width)]
    kind = layout[position]
    parameters = {SINGLE_CHUNK: 12 if flags & 2 else 0, FIXED_ARRAY: 1, EXTENSIBLE_ARRAY: 5, BTREE_2: 6}
    single = struct.unpack_from("<QI", layout, position + 1) if kind == SINGLE_CHUNK and flags & 2 else (0, 0)
    position += 1 + parameters.get(kind, 0)
    address = int.from_bytes(layout[position : position + 8], "little")
    return IndexMessage(kind, address, not flags & 1, tuple(tile), single)
