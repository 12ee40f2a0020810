"""What an object header says of its group or dataset, for the common cases.

Anything else raises ValueError, LookupError or struct.error, and is then left to h5py.
"""

import struct
from collections.abc import Callable

from dosna_like.base.grid import Shape
from dosna_like.formats.hdf5 import structure
from dosna_like.formats.hdf5.structure import UNDEFINED, Read

_ATTRIBUTE = struct.Struct("<BBHHH")  # Version, flags, and the sizes of the name, the type and the space.
_HEAP_OBJECT = struct.Struct("<H6xQ")  # Index, size.
_STRING, _COMPOUND, _VARIABLE_LENGTH = 3, 6, 9  # Classes of datatype.
_SPACE_PADDED = 2


class ObjectHeader:
    def __init__(self, read: Read, address: int) -> None:
        self._all = structure.messages(read, address)
        self.messages = dict(self._all)
        """The last one of each kind."""
        if structure.SHARED in self.messages:
            raise ValueError("the header refers to a message elsewhere")

    @property
    def is_group(self) -> bool:
        return structure.SYMBOL_TABLE in self.messages or structure.LINK_INFO in self.messages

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
