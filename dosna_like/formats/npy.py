"""NumPy's `.npy` files."""

import dataclasses
import io
from typing import Any

import numpy as np

from dosna_like._graph.arrays import check_stored, found_layout
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import KIB, Array, Region, Shape
from dosna_like.formats.paths import Candidate
from dosna_like.formats.raw import RawSource
from dosna_like.io.files import File
from dosna_like.storage import Source

_LONGEST_HEADER = 32 * KIB  # More than NumPy parses.


def is_npy(found: Candidate) -> bool:
    return found.head.startswith(b"\x93NUMPY")


def parse(file: File) -> Source:
    try:
        shape, is_fortran, dtype, offset = _header(file)
    except OSError:
        raise
    except Exception as error:  # NumPy's parser of headers raises whatever Python's own does.
        if "max_header_size" in str(error):
            raise ValueError(
                f"{file.path} has a longer header than NumPy parses by default; if you trust the file, pass "
                "np.load(path, mmap_mode='r', max_header_size=...) to dn.asdataset"
            ) from None
        raise CorruptDataError(f"{file.path} is truncated, or its header is damaged: {error}") from None
    if dtype.hasobject:
        raise TypeError(f"{file.path} holds pickled Python objects, which are never loaded")
    is_fortran = is_fortran and all(shape) and sum(length > 1 for length in shape) > 1
    layout = found_layout(file.path, (shape[::-1] if is_fortran else shape) + dtype.shape, dtype.base)
    check_stored(file.path, offset + layout.nbytes, file.open().size())
    source = RawSource(file, offset, layout)
    return _FortranOrder(source) if is_fortran else source


def _header(file: File) -> tuple[Shape, bool, np.dtype[Any], int]:
    """NumPy's three fields, and where the values start. `np.load` would map the whole file."""
    stream = io.BytesIO(file.open().read(0, _LONGEST_HEADER))
    version = np.lib.format.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"NumPy has no format of version {version}")
    size = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    if len(text := stream.read(size)) < size and stream.tell() < _LONGEST_HEADER:
        raise ValueError("the file ends within the header")
    # Version 3 has no public reader, but differs only in that its names are in UTF-8.
    text = text.decode().encode("ascii", "backslashreplace") if version == (3, 0) else text
    header = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return (*np.lib.format.read_array_header_2_0(header), stream.tell())


class _FortranOrder(Source):
    def __init__(self, source: Source) -> None:
        self._source, self.fetches, layout = source, source.fetches, source.layout
        self.layout = dataclasses.replace(layout, shape=layout.shape[::-1], chunks=layout.chunks[::-1])

    def read_into(self, region: Region, out: Array) -> None:
        self._source.read_into(region[::-1], out.T)
