"""The members of a group, in each of the three ways that HDF5 stores them.

Damage raises ValueError, LookupError or struct.error. So do groups with a deep index of links.
"""

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dosna_like.formats.hdf5 import btrees, structure
from dosna_like.formats.hdf5.headers import ObjectHeader
from dosna_like.formats.hdf5.structure import UNDEFINED, Read, read_sound, sealed

_SYMBOL_NODE = struct.Struct("<5sxH")  # Signature with version, number of symbols.
_SYMBOL = np.dtype([("name", "<u8"), ("address", "<u8"), ("cached", "<u4"), ("rest", "V20")])
_SOFT_LINK = 2  # As the kind of what a symbol has cached.
_LOCAL_HEAP = struct.Struct("<5s3xQ8xQ")  # Signature with version, size and address of its data.
_NAME_INDEX = struct.Struct("<10xHH2xQH12x")  # Size of a record, depth, root, number of the root's records.
_NAME_RECORD = struct.Struct("<4xBIH")  # After the name's hash: the kind, offset and size of a heap object.
# The size of the filters, flags, blocks per row, the first and largest size of a block, bits of an offset,
# the root block and its number of rows.
_FRACTAL_HEAP = struct.Struct("<7xHB100xHQQH2xQH4x")
_BLOCK_PREFIX = 17  # Of the blocks of a fractal heap: signature, version, the heap's address, an offset.


class Links(NamedTuple):
    places: dict[str, int]
    """For each name, its place in `addresses`. Groups with the same names may share it."""
    addresses: Sequence[int]
    """Of the object headers. Soft and external links have none."""

    @classmethod
    def of(cls, links: Iterable[tuple[bytes, int]]) -> "Links":
        ordered = sorted(links)
        return cls(_places(tuple(name for name, _ in ordered)), [address for _, address in ordered])

    def address(self, name: str) -> int:
        """Raises KeyError unless the name is a hard link."""
        address = int(self.addresses[self.places[name]])
        if address == UNDEFINED:
            raise KeyError(name)
        return address


def links_of(read: Read, group: ObjectHeader) -> Links:
    info = group.messages.get(structure.LINK_INFO)
    if info is None:
        return _symbol_table(read, *struct.unpack_from("<QQ", group.messages[structure.SYMBOL_TABLE]))
    heap, index = struct.unpack_from("<QQ", info, 10 if info[1] & 1 else 2)
    messages = group.all_of(structure.LINK) if heap == UNDEFINED else _dense_links(read, heap, index)
    return Links.of(map(_link, messages))


@functools.lru_cache(16)
def _places(names: tuple[bytes, ...]) -> dict[str, int]:
    if list(names) != sorted(set(names)):
        raise ValueError("the names of a group are out of order")
    return {name.decode(): place for place, name in enumerate(names)}


def _symbol_table(read: Read, root: int, heap: int) -> Links:
    nodes = btrees.leaves(read, root, btrees.OF_GROUP, 8)
    signature, size, start = _LOCAL_HEAP.unpack(read(heap, _LOCAL_HEAP.size))
    if signature != b"HEAP\0":
        raise ValueError(f"the heap at {heap} is damaged")
    names, found = read(start, size), []
    for address in btrees.children(nodes, 8):
        signature, count = _SYMBOL_NODE.unpack(read(address, _SYMBOL_NODE.size))
        found.append(read(address + _SYMBOL_NODE.size, count * _SYMBOL.itemsize))
        if signature != b"SNOD\1" or len(found[-1]) < count * _SYMBOL.itemsize:
            raise ValueError(f"the symbols at {address} are damaged")
    symbols = np.frombuffer(b"".join(found), _SYMBOL)
    addresses = symbols["address"].tolist()
    if _SOFT_LINK in (cached := symbols["cached"].tolist()):
        addresses = [UNDEFINED if c == _SOFT_LINK else a for a, c in zip(addresses, cached, strict=True)]
    return Links(_places_in_heap(names, symbols["name"].tobytes()), addresses)


@functools.lru_cache(16)
def _places_in_heap(heap: bytes, offsets: bytes) -> dict[str, int]:
    starts = np.frombuffer(offsets, "<u8").tolist()
    return _places(tuple(heap[start : heap.index(b"\0", start)] for start in starts))


def _link(message: bytes) -> tuple[bytes, int]:
    """The name and the address."""
    version, flags = message[:2]
    if version != 1:
        raise ValueError("the link is of a later version")
    is_hard = not (flags & 8 and message[2])
    start = 2 + (flags >> 3 & 1) + (flags & 4) * 2 + (flags >> 4 & 1)  # Kind, creation order and encoding.
    name = start + (1 << (flags & 3))
    end = name + int.from_bytes(message[start:name], "little")
    return message[name:end], struct.unpack_from("<Q", message, end)[0] if is_hard else UNDEFINED


def _dense_links(read: Read, heap: int, index: int) -> list[bytes]:
    """The messages in a fractal heap that a version 2 B-tree of one node points to."""
    size, depth, root, count = _NAME_INDEX.unpack(read_sound(read, index, _NAME_INDEX.size, b"BTHD\0\5"))
    if depth or size != _NAME_RECORD.size:
        raise ValueError("the group has many members")
    records = list(_NAME_RECORD.iter_unpack(read_sound(read, root, 10 + count * size, b"BTLF\0\5")[6:-4]))
    if any(kind for kind, _, _ in records):
        raise ValueError("a link lies outside the heap's blocks")
    objects = _fractal_heap(read, heap)
    return [objects[offset : offset + length] for _, offset, length in records]


def _fractal_heap(read: Read, address: int) -> bytes:
    """Its blocks, end to end, as offsets count them."""
    header = read_sound(read, address, _FRACTAL_HEAP.size, b"FRHP\0")
    filters, flags, width, first, largest, bits, root, rows = _FRACTAL_HEAP.unpack(header)
    if filters or not flags & 2 or bits != 32 or first << max(0, rows - 2) > largest or largest > 1 << 20:
        raise ValueError("the heap is large or unusual")
    blocks = [root]
    if rows:
        table = read_sound(read, root, _BLOCK_PREFIX + 8 * rows * width + 4, b"FHIB\0")
        blocks = list(struct.unpack_from(f"<{rows * width}Q", table, _BLOCK_PREFIX))
    sizes = (first << max(0, number // width - 1) for number in range(len(blocks)))
    return b"".join(_direct_block(read, *each) for each in zip(blocks, sizes, strict=True))


def _direct_block(read: Read, address: int, size: int) -> bytes:
    if address == UNDEFINED:
        return bytes(size)
    block, end = read(address, size), _BLOCK_PREFIX + 4
    if sealed(block[:_BLOCK_PREFIX] + bytes(4) + block[end:])[-4:] != block[_BLOCK_PREFIX:end]:
        raise ValueError(f"the heap's block at {address} is damaged")
    return block
