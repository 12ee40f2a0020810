"""The checksums that a collective write leaves for uncompressed chunks, which HDF5 has no place for.

They lie in bytes of the file that HDF5 does not refer to, behind the dataset's id. Each is a CRC-32, or zero
for a chunk that was not written then or has been changed in place since.
"""

import functools
import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from dosna_like.base.grid import Array, stretches
from dosna_like.formats.hdf5.structure import Read
from dosna_like.io.coherence import JointFile
from dosna_like.io.descriptor import Descriptor

_HEAD = struct.Struct("<8s32sQ")  # Magic, the dataset's id, the number of checksums.
_MAGIC, HEAD_SIZE = b"DNSUMS01", _HEAD.size
_ONES, _POLYNOMIAL = 0xFFFFFFFF, 0xEDB88320


def checksum(chunk: Any) -> int:
    return int(imagecodecs.deflate_crc32(chunk))


def contribution(run: Array, after: int) -> int:
    """What a run of bytes changes in the checksum of a chunk of zeros, in which so many bytes follow it.

    A CRC is linear. So the runs of a chunk may come in any order and on any rank, to be joined by XOR.
    """
    return _product(int(imagecodecs.deflate_crc32(run, _ONES)) ^ _ONES, _shift(8 * after))


def checksum_of_zeros(count: int) -> int:
    return _product(_ONES, _shift(8 * count)) ^ _ONES


@functools.lru_cache(4096)
def _shift(bits: int) -> int:
    """x to that power."""
    if bits < 32:
        return 1 << 31 - bits
    return _product(_shift(bits // 2), _shift(bits - bits // 2))


def _product(a: int, b: int) -> int:
    """Of two polynomials, modulo that of CRC-32. The highest bit stands for 1, and the next for x."""
    total = 0
    for bit in reversed(range(32)):
        total ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return total


class Checksums(NamedTuple):
    """Those of the first chunks of one file."""

    address: int = 0
    chunks: int = 0

    @classmethod
    def at(cls, read: Read, address: Any, version: str) -> "Checksums":
        """There are none in a file that a tool has repacked."""
        found = read(int(address), HEAD_SIZE) if isinstance(address, np.integer) and address > 0 else b""
        table = cls(int(address) + HEAD_SIZE, int.from_bytes(found[-8:], "little")) if found else cls()
        return table if found == table.head(version) else cls()

    @property
    def start(self) -> int:
        return self.address and self.address - HEAD_SIZE

    def head(self, version: str) -> bytes:
        return _HEAD.pack(_MAGIC, version.encode(), self.chunks)

    def read(self, read: Read, numbers: Array) -> Array:
        """For ascending chunk numbers, of which there is at least one."""
        first, last = numbers.item(0), numbers.item(-1)
        sums = np.frombuffer(self._span(read, numbers).ljust(4 * (last + 1 - first), b"\0"), "<u4")
        return np.asarray(sums[numbers - first])

    def any_of(self, read: Read, numbers: Array) -> bool:
        return bool(self._span(read, numbers).strip(b"\0") and self.read(read, numbers).any())

    def _span(self, read: Read, numbers: Array) -> bytes:
        count = min(numbers.item(-1) + 1, self.chunks) - numbers.item(0)
        return read(self.address + 4 * numbers.item(0), 4 * count) if count > 0 else b""

    def write(self, file: Descriptor | JointFile, numbers: Array, values: Array) -> None:
        """For distinct, ascending chunk numbers."""
        for start, stop in stretches(numbers[numbers < self.chunks]):
            file.write(self.address + 4 * int(numbers[start]), values[start:stop].astype("<u4").tobytes())

    def clear(self, file: Descriptor, numbers: Array, sync: bool) -> None:
        """Before chunks change. A power cut must not leave new values beside an old checksum."""
        if len(known := numbers[self.read(file.read, numbers) != 0]):
            self.write(file, known, np.zeros(len(known)))
            if sync:
                file.sync()
