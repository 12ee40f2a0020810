"""The checksums that a collective write leaves for uncompressed chunks, which HDF5 has no place for.

They lie in bytes of the file that HDF5 does not refer to, behind the dataset's id. Each is a CRC-32, or zero
for a chunk that was not written then or has been changed in place since.
"""

import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from dosna_like._base.grid import Array, stretches
from dosna_like.formats.hdf5.structure import Read
from dosna_like.io.descriptor import Descriptor

_HEAD = struct.Struct("<8s32sQ")  # Magic, the dataset's id, the number of checksums.
_MAGIC = b"DNSUMS01"


def checksum(chunk: Any) -> int:
    return int(imagecodecs.deflate_crc32(chunk))


def head(version: str, count: int) -> bytes:
    return _HEAD.pack(_MAGIC, version.encode(), count)


def size_for(count: int) -> int:
    return _HEAD.size + 4 * count


class Checksums(NamedTuple):
    """Those of the first chunks of one file."""

    address: int = 0
    chunks: int = 0

    @classmethod
    def at(cls, read: Read, address: Any, version: str) -> "Checksums":
        """There are none in a file that a tool has repacked."""
        found = read(int(address), _HEAD.size) if isinstance(address, np.integer) and address > 0 else b""
        count = int.from_bytes(found[-8:], "little")
        return cls(int(address) + _HEAD.size, count) if found == head(version, count) else cls()

    @property
    def start(self) -> int:
        return self.address and self.address - _HEAD.size

    def read(self, read: Read, numbers: Array) -> Array:
        """For ascending chunk numbers."""
        found = np.zeros(len(numbers), "<u4")
        for start, stop in stretches(numbers[numbers < self.chunks]):
            data = read(self.address + 4 * int(numbers[start]), 4 * (stop - start))
            found[start:stop] = np.frombuffer(data.ljust(4 * (stop - start), b"\0"), "<u4")
        return found

    def any_within(self, read: Read, numbers: range) -> bool:
        count = min(numbers.stop, self.chunks) - numbers.start
        return count > 0 and bool(read(self.address + 4 * numbers.start, 4 * count).strip(b"\0"))

    def write(self, file: Descriptor, numbers: Array, values: Array) -> None:
        """For distinct, ascending chunk numbers."""
        for start, stop in stretches(numbers[numbers < self.chunks]):
            file.write(self.address + 4 * int(numbers[start]), values[start:stop].astype("<u4").tobytes())

    def clear(self, file: Descriptor, numbers: Array, sync: bool) -> None:
        """Before chunks change. A power cut must not leave new values beside an old checksum."""
        if len(known := numbers[self.read(file.read, numbers) != 0]):
            self.write(file, known, np.zeros(len(known)))
            if sync:
                file.sync()
