"""HDF5's version 1 B-trees, which index groups and chunks in the files that h5py writes by default."""

import struct

from dosna_like.formats.hdf5.structure import Read

OF_GROUP, OF_CHUNKS = 0, 1

_NODE = struct.Struct("<4sBBH16x")  # Signature, kind of tree, level, number of children, siblings.


def leaves(read: Read, root: int, kind: int, key_size: int) -> bytes:
    """Each key of the lowest level, followed by the address of its child. Damage raises ValueError."""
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
        nodes, expected = children(b"".join(found), key_size), level - 1


def children(entries: bytes, key_size: int) -> list[int]:
    found = [child for (child,) in struct.iter_unpack(f"<{key_size}xQ", entries)]
    if not found or len(set(found)) < len(found):
        raise ValueError("a B-tree has no child, or the same one twice")
    return found
