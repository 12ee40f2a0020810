"""HDF5's version 1 B-trees, which index groups and chunks in the files that h5py writes by default.

Damage raises ValueError or struct.error.
"""

import functools
import struct
from typing import NamedTuple

import numpy as np

from dosna_like._formats.hdf5.structure import UNDEFINED, Read
from dosna_like._grid import Array

_NODE = struct.Struct("<4sBBH16x")  # Signature, kind of tree, level, number of children, siblings.
_SYMBOL_NODE = struct.Struct("<5sxH")  # Signature with version, number of symbols.
_HEAP = struct.Struct("<5s3xQ8xQ")  # Signature with version, size and address of its data.
_SYMBOL = np.dtype([("name", "<u8"), ("address", "<u8"), ("cached", "<u4"), ("rest", "V20")])
_OF_GROUP, _OF_CHUNKS = 0, 1
_SOFT_LINK = 2  # As the kind of what a symbol has cached.


class Links(NamedTuple):
    """The members of a group."""

    places: dict[str, int]
    """For each name, its place in `addresses`. Groups with the same names may share it."""
    addresses: Array
    """Of the object headers. Soft and external links have none."""

    def address(self, name: str) -> int:
        """Raises KeyError unless the name is a hard link."""
        address: int = self.addresses.item(self.places[name])
        if address == UNDEFINED:
            raise KeyError(name)
        return address


def _leaves(read: Read, root: int, kind: int, key_size: int) -> bytes:
    """Each key of the lowest level, followed by the address of its child."""
    nodes, size = [root], key_size + 8
    for level in range(_NODE.unpack(read(root, _NODE.size))[2], -1, -1):
        found = []
        for address in nodes:
            *head, count = _NODE.unpack(read(address, _NODE.size))
            found.append(read(address + _NODE.size, count * size))
            if head != [b"TREE", kind, level] or len(found[-1]) < count * size:
                raise ValueError(f"the B-tree at {root} is damaged")
        entries = b"".join(found)
        nodes = _children(entries, key_size) if level else []
    return entries


def _children(entries: bytes, key_size: int) -> list[int]:
    children = [child for (child,) in struct.iter_unpack(f"<{key_size}xQ", entries)]
    if len(set(children)) < len(children):
        raise ValueError("a B-tree has the same child twice")
    return children


def chunk_entries(read: Read, root: int, ndim: int) -> list[tuple[int, ...]]:
    """For each chunk: its size, its mask of skipped filters, the coordinates of its corner, its address."""
    return list(struct.iter_unpack(f"<II{ndim}Q8xQ", _leaves(read, root, _OF_CHUNKS, 16 + 8 * ndim)))


def symbol_table(read: Read, message: bytes) -> Links:
    """The members of the group that has this symbol table message."""
    root, heap = struct.unpack_from("<QQ", message)
    signature, size, start = _HEAP.unpack(read(heap, _HEAP.size))
    if signature != b"HEAP\0":
        raise ValueError(f"the heap at {heap} is damaged")
    found = []
    for address in _children(_leaves(read, root, _OF_GROUP, 8), 8):
        signature, count = _SYMBOL_NODE.unpack(read(address, _SYMBOL_NODE.size))
        found.append(read(address + _SYMBOL_NODE.size, count * _SYMBOL.itemsize))
        if signature != b"SNOD\1" or len(found[-1]) < count * _SYMBOL.itemsize:
            raise ValueError(f"the symbols at {address} are damaged")
    symbols = np.frombuffer(b"".join(found), _SYMBOL)
    addresses = symbols["address"].copy()
    addresses[symbols["cached"] == _SOFT_LINK] = UNDEFINED
    return Links(_places(read(start, size), symbols["name"].tobytes()), addresses)


@functools.lru_cache(16)
def _places(heap: bytes, offsets: bytes) -> dict[str, int]:
    starts = np.frombuffer(offsets, "<u8").tolist()
    names = [heap[start : heap.index(b"\0", start)] for start in starts]
    if names != sorted(set(names)):
        raise ValueError("the names of a group are out of order")
    return {name.decode(): place for place, name in enumerate(names)}
