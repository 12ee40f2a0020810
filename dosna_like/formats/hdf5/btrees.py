"""HDF5's version 1 B-trees, which index groups and chunks in the files that h5py writes by default.

Damage raises ValueError or struct.error.
"""

import functools
import struct

import numpy as np

from dosna_like.formats.hdf5.structure import UNDEFINED, Read

_OF_GROUP, OF_CHUNKS = 0, 1

_NODE = struct.Struct("<4sBBH16x")  # Signature, kind of tree, level, number of children, siblings.
_SYMBOL_NODE = struct.Struct("<5sxH")  # Signature with version, number of symbols.
_SYMBOL = np.dtype([("name", "<u8"), ("address", "<u8"), ("cached", "<u4"), ("rest", "V20")])
_SOFT_LINK = 2  # As the kind of what a symbol has cached.
_LOCAL_HEAP = struct.Struct("<5s3xQ8xQ")  # Signature with version, size and address of its data.


def leaves(read: Read, root: int, kind: int, key_size: int) -> bytes:
    """Each key of the lowest level, followed by the address of its child."""
    nodes, size, expected = [root], key_size + 8, None
    while True:
        found = []
        for address in nodes:
            signature, tree, level, count = _NODE.unpack(read(address, _NODE.size))
            found.append(read(address + _NODE.size, count * size))
            is_whole = len(found[-1]) == count * size
            if signature != b"TREE" or tree != kind or expected not in (None, level) or not is_whole:
                raise ValueError(f"the B-tree at {root} is damaged")
        if not level:
            return b"".join(found)
        nodes, expected = _children(b"".join(found), key_size), level - 1


def _children(entries: bytes, key_size: int) -> list[int]:
    found = [child for (child,) in struct.iter_unpack(f"<{key_size}xQ", entries)]
    if not found or len(set(found)) < len(found):
        raise ValueError("a B-tree has no child, or the same one twice")
    return found


def symbol_table(read: Read, message: bytes) -> dict[str, int]:
    """The address of each member of the group with this header message. A soft link's is undefined."""
    root, heap = struct.unpack_from("<QQ", message)
    nodes = _children(leaves(read, root, _OF_GROUP, 8), 8)  # The heap lies behind, so one read has both.
    signature, size, start = _LOCAL_HEAP.unpack(read(heap, _LOCAL_HEAP.size))
    if signature != b"HEAP\0":
        raise ValueError(f"the heap at {heap} is damaged")
    names, found = read(start, size), []
    for address in nodes:
        signature, count = _SYMBOL_NODE.unpack(read(address, _SYMBOL_NODE.size))
        found.append(read(address + _SYMBOL_NODE.size, count * _SYMBOL.itemsize))
        if signature != b"SNOD\1" or len(found[-1]) < count * _SYMBOL.itemsize:
            raise ValueError(f"the symbols at {address} are damaged")
    symbols = np.frombuffer(b"".join(found), _SYMBOL)
    addresses = symbols["address"].tolist()
    if _SOFT_LINK in (cached := symbols["cached"].tolist()):
        addresses = [UNDEFINED if c == _SOFT_LINK else a for a, c in zip(addresses, cached, strict=True)]
    return dict(zip(_names(names, symbols["name"].tobytes()), addresses, strict=True))


@functools.lru_cache(16)  # The tables of one file mostly have the same.
def _names(heap: bytes, offsets: bytes) -> list[str]:
    names = [heap[start : heap.index(b"\0", start)] for start in np.frombuffer(offsets, "<u8").tolist()]
    if names != sorted(set(names)):
        raise ValueError("the names of a group are out of order")
    return [name.decode() for name in names]
