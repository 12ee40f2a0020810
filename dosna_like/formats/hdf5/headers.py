"""Object headers, and the heaps and indexes that they point to, read without h5py in the common cases.

Damage and anything unusual raises ValueError, LookupError, struct.error or IndexDamage.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from dosna_like.base.grid import Shape, Tiling
from dosna_like.formats.hdf5 import structure
from dosna_like.formats.hdf5.fixed_array import FixedArray, parse_entry, read_sound
from dosna_like.formats.hdf5.structure import UNDEFINED, IndexMessage, Read

_Entries: TypeAlias = Mapping[int, tuple[int, int, int]]
"""By a chunk's number: its address, its size, and its mask of skipped filters."""

_ATTRIBUTE = struct.Struct("<BBHHH")  # Version, flags, and the sizes of the name, the type and the space.
_HEAP_OBJECT = struct.Struct("<H6xQ")  # Index, size.
_STRING, _COMPOUND, _VARIABLE_LENGTH = 3, 6, 9  # Classes of datatype.
_SPACE_PADDED = 2
_OF_GROUP, _OF_CHUNKS = 0, 1  # Kinds of B-tree.
_NODE = struct.Struct("<4sBBH16x")  # Signature, kind of tree, level, number of children, siblings.
_SYMBOL_NODE = struct.Struct("<5sxH")  # Signature with version, number of symbols.
_SYMBOL = np.dtype([("name", "<u8"), ("address", "<u8"), ("cached", "<u4"), ("rest", "V20")])
_SOFT_LINK = 2  # As the kind of what a symbol has cached.
_LOCAL_HEAP = struct.Struct("<5s3xQ8xQ")  # Signature with version, size and address of its data.
_EXTENSIBLE_ARRAY = struct.Struct("<6xB5s48xQ4x")  # Size of an entry, parameters, address of the first block.
_PARAMETERS = bytes([32, 4, 16, 4, 10])  # HDF5 has only ever used these. `_extensible_array` relies on them.


class ObjectHeader:
    def __init__(self, read: Read, address: int) -> None:
        self._all = structure.messages(read, address)
        self.messages = dict(self._all)
        """The last one of each kind."""
        if structure.SHARED in self.messages:
            raise ValueError("the header refers to a message elsewhere")
        self.is_group = structure.SYMBOL_TABLE in self.messages or structure.LINK_INFO in self.messages

    @property
    def has_fields(self) -> bool:
        return self.messages[structure.DATATYPE][0] & 15 == _COMPOUND

    def shapes(self) -> tuple[Shape, Shape]:
        """A dataset's shape, and its largest shape."""
        space = self.messages[structure.DATASPACE]
        version, ndim, flags = space[:3]
        lengths = struct.unpack_from(f"<{ndim * (1 + (flags & 1))}Q", space, {1: 8, 2: 4}[version])
        shape, largest = lengths[:ndim], lengths[-ndim:]
        if not ndim or any(map(int.__gt__, shape, largest)):
            raise ValueError("the dataset has no rows, or is larger than it can be")
        return shape, largest

    def text_attr(self, name: str, heap_object: Callable[[int, int], bytes]) -> str:
        """An attribute that is one string, or "" if there is none. `heap_object` finds the longer ones."""
        wanted = name.encode() + b"\0"
        for body in (body for kind, body in self._all if kind == structure.ATTRIBUTE):
            version, flags, *sizes = _ATTRIBUTE.unpack_from(body)
            start = {1: 8, 2: 8, 3: 9}[version]
            if body[start : start + sizes[0]] == wanted:
                named, typed, spaced = (size + -size % 8 if version == 1 else size for size in sizes)
                datatype, space = body[start + named :], body[start + named + typed :]
                if flags or space[1] or (space[0] == 2 and space[3]):
                    raise ValueError("the attribute is not a single value")
                return _string(datatype, space[spaced:], heap_object).decode(errors="replace")
        info = self.messages.get(structure.ATTRIBUTE_INFO)
        if info and struct.unpack_from("<Q", info, 4 if info[1] & 1 else 2)[0] != UNDEFINED:
            raise ValueError("the attributes are stored densely")
        return ""


def _string(datatype: bytes, data: bytes, heap_object: Callable[[int, int], bytes]) -> bytes:
    kind, details, size = datatype[0] & 15, datatype[1] & 15, int.from_bytes(datatype[4:8], "little")
    if kind == _STRING and details != _SPACE_PADDED:
        return data[:size].partition(b"\0")[0]
    if kind == _VARIABLE_LENGTH and details == 1:
        length, address, index = struct.unpack_from("<IQI", data)
        return heap_object(address, index)[:length] if length else b""
    raise ValueError("the attribute is not a plain string")


def global_heap(read: Read, address: int) -> dict[int, bytes]:
    """The objects of one collection, by index."""
    signature, size = struct.unpack("<5s3xQ", read(address, 16))
    if signature != b"GCOL\1":
        raise ValueError(f"the global heap at {address} is damaged")
    data, position, objects = read(address, size), 16, {}
    while position + _HEAP_OBJECT.size <= len(data):
        index, size = _HEAP_OBJECT.unpack_from(data, position)
        if not index:  # The rest is free.
            break
        position += _HEAP_OBJECT.size
        objects[index] = data[position : position + size]
        position += size + -size % 8
    return objects


def _leaves(read: Read, root: int, kind: int, key_size: int) -> bytes:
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
    nodes = _children(_leaves(read, root, _OF_GROUP, 8), 8)  # The heap lies behind, so one read has both.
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


def chunk_entries(read: Read, index: IndexMessage, tiling: Tiling) -> _Entries:
    if index.kind == structure.BTREE_1:
        return _in_btree(read, index.address, tiling)
    if index.kind == structure.SINGLE_CHUNK:
        return {0: (index.address, *index.single)}
    if index.kind == structure.FIXED_ARRAY:
        array = FixedArray(read, index.address, len(tiling))
        return {number: entry for number in range(len(tiling)) if (entry := array.lookup(read, number))}
    if index.kind != structure.EXTENSIBLE_ARRAY:
        raise ValueError("the index is of another kind")
    header = read_sound(read, index.address, _EXTENSIBLE_ARRAY.size, b"EAHD\0")
    width, parameters, first = _EXTENSIBLE_ARRAY.unpack(header)
    if parameters != _PARAMETERS:
        raise ValueError("the index is unusual")
    blocks = _extensible_array(read, first, width)
    entries = (parse_entry(block[at : at + width]) for block in blocks for at in range(0, len(block), width))
    return {number: entry for number, entry in enumerate(itertools.islice(entries, len(tiling))) if entry}


def _in_btree(read: Read, root: int, tiling: Tiling) -> _Entries:
    ndim = len(tiling.tile)
    found = _leaves(read, root, _OF_CHUNKS, 16 + 8 * ndim)
    corners = itertools.product(*map(range, (0,) * ndim, tiling.shape, tiling.tile))
    numbers: dict[Shape, int] = dict(zip(corners, itertools.count()))
    # Each chunk must lie on the grid, and only once.
    return {numbers.pop(x[2:-1]): (x[-1], x[0], x[1]) for x in struct.iter_unpack(f"<II{ndim}Q8xQ", found)}


def _extensible_array(read: Read, address: int, width: int) -> Iterator[bytes]:
    """The entries of each block in turn, as far as blocks have no pages.

    The first block has 4 entries, and the addresses of 6 data blocks and of 25 lists of further ones. The
    number of blocks in a list and the number of entries in a block take turns to double.
    """
    first = read_sound(read, address, 14 + 4 * width + 31 * 8 + 4, b"EAIB\0")
    yield first[14 : 14 + 4 * width]
    addresses = iter(struct.unpack_from("<31Q", first, 14 + 4 * width))
    for level in range(13):
        count, size = 1 << level // 2, width * (16 << (level + 1) // 2)
        if level < 4:
            blocks = tuple(itertools.islice(addresses, count))
        elif (listed := next(addresses)) == UNDEFINED:
            blocks = (UNDEFINED,) * count
        else:
            blocks = struct.unpack_from(f"<{count}Q", read_sound(read, listed, 22 + 8 * count, b"EASB\0"), 18)
        for block in blocks:
            is_absent = block == UNDEFINED
            yield b"\xff" * size if is_absent else read_sound(read, block, 22 + size, b"EADB\0")[18:-4]
