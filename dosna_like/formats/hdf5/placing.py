"""Each chunk that we compress carries its own number, which shows when it lies in another chunk's place.

The tag follows the compressed stream, inside the checksum. To zstd it is a skippable frame, and HDF5's
filters for deflate and LZ4 stop before it.
"""

import struct

from dosna_like.formats.hdf5.structure import Read

_TAG = struct.Struct("<8sQ")
_MAGIC = struct.pack("<II", 0x184D2A5D, 8)  # The kind of frame, and its length.


def tag(number: int) -> bytes:
    return _TAG.pack(_MAGIC, number)


def tagged_number(read: Read, address: int, size: int) -> int | None:
    """None for a chunk without a tag, such as one that h5py wrote."""
    found = read(address + size - 4 - _TAG.size, _TAG.size) if size > 4 + _TAG.size else b""
    return int(_TAG.unpack(found)[1]) if len(found) == _TAG.size and found.startswith(_MAGIC) else None
