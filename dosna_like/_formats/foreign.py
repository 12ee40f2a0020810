"""Uncompressed bytes in a file that is not ours, which its owner may truncate at any moment.

Touching a mapped page that the file has lost ends the process with SIGBUS, where `pread` gives an error.
"""

from dosna_like._formats.raw import RawSource
from dosna_like._grid import KIB, MIB, Array, Region, Shape
from dosna_like._spans import as_bytes

_LONG_RUN = 256 * KIB  # From this length on, a system call is as fast as a copy out of a mapping.
_LARGE_READ = MIB  # From this size on, the time to find several runs does not show.


def _run(region: Region, tile: Shape, itemsize: int) -> int:
    """The most bytes of a region that can follow each other, in an array that is stored in such tiles."""
    for part, step in zip(region[::-1], tile[::-1]):  # noqa: B905 (a hot path)
        length: int = part.stop - part.start
        if length < step:
            return itemsize * length
        itemsize *= step
    return itemsize


def suits_pread(region: Region, tile: Shape, out: Array) -> bool:
    """Whether a read is large, and consists of long runs of bytes."""
    return out.nbytes >= _LARGE_READ and _run(region, tile, out.itemsize) >= _LONG_RUN


class ForeignRawSource(RawSource):
    """Reads long runs with `pread`, and leaves only short ones to the mapping."""

    def read_into(self, region: Region, out: Array) -> None:
        if out.nbytes < _LONG_RUN:
            super().read_into(region, out)
        elif self._is_one_run(region, out):
            first = 0
            for part, length in zip(region, self.layout.shape, strict=True):
                first = first * length + part.start
            self.file.open().read_into(self.offset + first * out.itemsize, as_bytes(out))
        elif suits_pread(region, self.tiling.tile, out):
            self._read_unmapped(region, out)
        else:
            super().read_into(region, out)

    def _is_one_run(self, region: Region, out: Array) -> bool:
        shape = self.layout.shape
        plain = self.tiling.tile == shape and out.flags.c_contiguous
        return plain and _run(region, shape, out.itemsize) == out.nbytes
