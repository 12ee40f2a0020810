"""The superblock and object headers, as the HDF5 file format specification gives them."""

import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import imagecodecs

Read: TypeAlias = Callable[[int, int], bytes]
"""Gives up to so many bytes from an offset."""
_Place: TypeAlias = tuple[int, int]
"""The address of a block of an object header, and an offset in it."""

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNDEFINED = (1 << 64) - 1
SUPERBLOCK_SIZE = 48
BTREE_1, SINGLE_CHUNK, IMPLICIT, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_2 = range(6)  # Kinds of chunk index.
WRITING, SWMR_WRITING = 1, 5  # The status of a file that HDF5 has open for writing.

# Kinds of header message.
DATASPACE, LINK_INFO, DATATYPE, OLD_FILL, FILL, EXTERNAL_FILES, LAYOUT = 1, 2, 3, 4, 5, 7, 8
FILTERS, ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, ATTRIBUTE_INFO = 11, 12, 16, 17, 21
_KNOWN_EXTENSIONS = {0, 15, 19, 23}  # Nothing, shared messages, the ranks of B-trees, and free space.
SHARED = -1
"""Stands for the kind of a message that only refers to one elsewhere."""

_PREFIX_1, _PREFIX_2, _ORDERED_PREFIX_2 = map(struct.Struct, ("<HHB3x", "<BHB", "<BHB2x"))
_NUMBER = struct.Struct("<Q")


def with_checksum(body: bytes) -> bytes:
    return body + struct.pack("<I", imagecodecs.h5checksum_lookup3(body))


def is_sound(block: bytes) -> bool:
    return len(block) > 4 and with_checksum(block[:-4]) == block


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
    start, end = 12 + 2 * width, min(1 << 61, 256**width - 2).to_bytes(width, "little")
    return with_checksum(raw[:11] + b"\0" + raw[12:start] + end + raw[start + width :][:width])


class Superblock(NamedTuple):
    """Version 2 or 3 with 8-byte addresses, at the start of the file."""

    raw: bytes

    @property
    def recognised(self) -> bool:
        return self.raw[:11] in (SIGNATURE + b"\2\b\b", SIGNATURE + b"\3\b\b") and is_sound(self.raw)

    @property
    def flags(self) -> int:
        return int.from_bytes(self.raw[11:12])

    @property
    def end(self) -> int:
        return int.from_bytes(self.raw[28:36], "little")

    @property
    def root(self) -> int:
        """The address of the root group's header."""
        return int.from_bytes(self.raw[36:44], "little")

    def with_flags(self, flags: int) -> bytes:
        return with_checksum(self.raw[:11] + bytes([flags]) + self.raw[12:44])

    def ending_at(self, end: int) -> bytes:
        return with_checksum(self.raw[:28] + struct.pack("<Q", end) + self.raw[36:44])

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


def messages(read: Read, address: int, places: dict[int, _Place] | None = None) -> list[tuple[int, bytes]]:
    """The kind and body of each message in an object header. Raises ValueError if that is damaged.

    `places` is told where the body of each kind lies.
    """
    head = read(address, 34)
    if head[:1] == b"\1":
        prefix, blocks = _PREFIX_1, {address + 16: int.from_bytes(head[8:12], "little")}
        lead = frame = 0
    elif head[:5] == b"OHDR\2":  # Each block has a signature first, and a checksum last.
        flags, frame = head[5], 4
        start = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0)
        prefix, lead = _ORDERED_PREFIX_2 if flags & 4 else _PREFIX_2, start + (1 << (flags & 3))
        blocks = {address: lead + int.from_bytes(head[start:lead], "little") + frame}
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
                if places is not None:
                    places[kind] = start, position - size
            elif (offset := int.from_bytes(body[:8], "little")) not in blocks:
                blocks[offset] = int.from_bytes(body[8:16], "little")
                pending.append(offset)
        if position > end or len(block) < blocks[start] or (frame and not is_sound(block)):
            raise ValueError(f"the object header at {address} is damaged")
    return found


def has_unknown_extension(read: Read) -> bool:
    """Whether the superblock has an extension that may change what the file's other bytes mean.

    A metadata cache image does: it holds the true headers and indexes, and leaves stale ones in their places.
    """
    block = Superblock.read(read)
    if not block.recognised or (address := _NUMBER.unpack_from(block.raw, 20)[0]) == UNDEFINED:
        return False
    try:
        return not {kind for kind, _ in messages(read, address)} <= _KNOWN_EXTENSIONS
    except (ValueError, OverflowError):  # HDF5 names the damage.
        return False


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


class Extent(NamedTuple):
    """The parts of a dataset's header that change as it grows."""

    rows: int
    capacity: int
    """The rows for which the index has entries."""
    address: int
    """Of the index."""


class DatasetHeader(NamedTuple):
    """A version 2 object header. A change of attributes may move its messages, so they are sought anew."""

    address: int
    blocks: dict[int, bytes]
    extent: Extent
    places: list[_Place]
    """Of each field of the extent."""

    @classmethod
    def read(cls, read: Read, address: int) -> "DatasetHeader | None":
        """None if it is being patched this instant, is damaged, or has no fixed array."""
        blocks: dict[int, bytes] = {}
        bodies: dict[int, _Place] = {}

        def read_block(start: int, size: int) -> bytes:
            blocks[start] = read(start, min(size, 1 << 20))
            return blocks[start]

        try:
            found = dict(messages(read_block, address, bodies))
            space, layout = found[DATASPACE], found[LAYOUT]
        except (ValueError, LookupError):
            return None
        if blocks[address][:4] != b"OHDR" or space[0] != 2 or not space[2] & 1 or layout[:2] != b"\4\2":
            return None
        # `h5repack` may give a dataset that was never written no index at all.
        kind = 5 + layout[3] * layout[4]
        if layout[kind] != FIXED_ARRAY or layout[kind + 2 : kind + 10] == _NUMBER.pack(UNDEFINED):
            return None
        (one, first), (other, second) = bodies[DATASPACE], bodies[LAYOUT]
        places = [(one, first + 4), (one, first + 4 + 8 * space[1]), (other, second + kind + 2)]
        extent = Extent(*(_NUMBER.unpack_from(blocks[start], offset)[0] for start, offset in places))
        return cls(address, blocks, extent, places)

    def is_current(self, read: Read) -> bool:
        return all(read(start, len(block)) == block for start, block in self.blocks.items())

    def changed_to(self, extent: Extent) -> "tuple[DatasetHeader, list[tuple[int, bytes]]]":
        """The header with another extent, and the (offset, bytes) that differ. The length comes last."""
        changed: dict[int, bytes] = {}
        for field in (2, 1, 0):
            if extent[field] != self.extent[field]:
                start, offset = self.places[field]
                old = changed.get(start, self.blocks[start])
                body = old[:offset] + _NUMBER.pack(extent[field]) + old[offset + 8 : -4]
                changed[start] = with_checksum(body)
        return DatasetHeader(self.address, self.blocks | changed, extent, self.places), list(changed.items())
