"""NumPy's `.npy` files."""

import dataclasses

import numpy as np

from dosna_like._errors import CorruptDataError
from dosna_like._formats.foreign import ForeignRawSource
from dosna_like._grid import Array, Region
from dosna_like._sources.layouts import found_layout
from dosna_like._system.files import File
from dosna_like.storage import Source

MAGIC = b"\x93NUMPY"


def parse(file: File) -> Source:
    try:  # NumPy has no public reader for the newest headers, but mapping the file reads no data.
        with np.errstate(over="raise"):
            array = np.load(file.path, mmap_mode="r", allow_pickle=False)
    except OSError:
        raise
    except Exception as error:  # Its parser of headers raises whatever Python's own does.
        if "Python objects" in str(error):
            raise TypeError(f"{file.path} holds pickled Python objects, which are never loaded") from None
        if "max_header_size" in str(error):
            raise ValueError(
                f"{file.path} has a longer header than NumPy parses by default; if you trust the file, pass "
                "np.load(path, mmap_mode='r', max_header_size=...) to dn.asdataset"
            ) from None
        raise CorruptDataError(f"{file.path} is truncated, or its header is damaged: {error}") from None
    if array.flags.c_contiguous:
        return ForeignRawSource(file, array.offset, found_layout(file.path, array.shape, array.dtype))
    return _FortranOrder(
        ForeignRawSource(file, array.offset, found_layout(file.path, array.shape[::-1], array.dtype))
    )


class _FortranOrder(Source):
    def __init__(self, source: Source) -> None:
        self._source, self.fetches, layout = source, source.fetches, source.layout
        self.layout = dataclasses.replace(layout, shape=layout.shape[::-1], chunks=layout.chunks[::-1])

    def read_into(self, region: Region, out: Array) -> None:
        self._source.read_into(region[::-1], out.T)
