"""TIFF images and stacks. `tifffile` parses them; we read the bytes, one strip or tile at a time."""

import contextlib
import logging
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dosna_like._errors import CorruptDataError, DatasetNotFoundError, listing, require
from dosna_like._formats.chunked import ChunkedSource
from dosna_like._formats.joined import read_converted
from dosna_like._formats.layouts import check_chunk_size, check_stored, found_layout
from dosna_like._formats.raw import RawSource
from dosna_like._grid import MIB, Array, Region, Shape, grow
from dosna_like._system.files import File
from dosna_like.storage import Source

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_LOST_PAGES = re.compile(
    "invalid page offset|invalid offset to first page|corrupted|failed to reshape|invalid circular"
)


class TiffSource(Source):
    """One series, in native byte order. `key` is its number or name."""

    def __init__(self, file: File, key: str | None) -> None:
        tifffile = require("tifffile", f"reading {file.path}")
        with _damage_named(file.path), contextlib.ExitStack() as stack:
            tif = stack.enter_context(tifffile.TiffFile(file.path))
            if tif.is_ome and any(each.is_multifile or None in each.pages for each in tif.series):
                # Its pages in other files are for a glob to join; absent ones would read as zeros.
                tif = stack.enter_context(tifffile.TiffFile(file.path, is_ome=False))
            self._reader = _reader(file, tif, _chosen(file.path, tif.series, key))
            described = (tif.shaped_metadata or [tif.imagej_metadata or {}])[0]
            self._attrs = {name: value for name, value in described.items() if name != "shape"}
            page = tif.pages.first
        layout, self.decodes = self._reader.layout, self._reader.decodes
        self.layout = found_layout(file.path, layout.shape, layout.dtype.newbyteorder("="), layout.chunks)
        self.is_image = layout.shape == page.shape and page.photometric != 1 and page.imagedepth == 1
        """True for a single colour image."""

    def read_into(self, region: Region, out: Array) -> None:
        read_converted(self._reader, region, out)

    def as_array(self) -> Array | None:
        return self._reader.as_array() if self._reader.layout.dtype.isnative else None

    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs)


def _chosen(path: str, series: list[Any], key: str | None) -> list[Any]:
    """The series that is asked for, or all if they are the like pages of a file written a page at a time."""
    if not series:
        raise CorruptDataError(f"{path} holds no image")
    alike = len({(each.shape, each.dtype) for each in series}) == 1
    if key is None and alike and (len(series) == 1 or all(s.shape == s.keyframe.shape for s in series)):
        return series
    for number, each in enumerate(series):
        if key is not None and key in (str(number), each.name):
            return [each]
    choices = listing(f"{number}: {each.shape} {each.dtype}" for number, each in enumerate(series))
    if key is None:
        raise _SeveralSeries(
            f"{path} holds {len(series)} series; give the number of one as the key: {choices}"
        )
    raise DatasetNotFoundError(f"{path} has no series {key!r}; it holds {choices}")


class _SeveralSeries(ValueError):
    """Told apart from the ValueErrors that tifffile raises for damage."""


def _reader(file: File, tif: Any, series: list[Any]) -> Source:
    first = series[0]
    shape = first.shape if len(series) == 1 else (len(series), *first.shape)
    if len(series) == 1 and first.dataoffset is not None:
        layout = found_layout(file.path, shape, first.dtype.newbyteorder(tif.byteorder))
        check_stored(file.path, first.dataoffset + layout.nbytes, file.open().size())
        return RawSource(file, first.dataoffset, layout)
    return _Segments(file, shape, first.dtype, [page for each in series for page in each.pages])


class _Segments(ChunkedSource):
    """Strips or tiles. Numbered page by page, they are in C order over the whole series."""

    def __init__(self, file: File, shape: Shape, dtype: Any, pages: list[Any]) -> None:
        self._file, key = file, pages[0].keyframe
        across = (
            (key.tiledepth, key.tilelength, key.tilewidth)
            if key.is_tiled
            else (1, key.rowsperstrip, key.imagewidth)
        )
        tile, self._axes = [1] * len(shape), {}
        # A page's axes are (plane, depth, length, width, sample). The series has those longer than 1, last.
        theirs = [axis for axis, length in enumerate(shape) if length > 1]
        for own in [axis for axis in range(4, -1, -1) if key.shaped[axis] > 1]:
            if not theirs or shape[theirs[-1]] != key.shaped[own]:
                raise CorruptDataError(f"{file.path} describes shape {shape}, but has pages of {key.shape}")
            self._axes[theirs[-1]] = own
            tile[theirs.pop()] = max(1, min((1, *across, key.shaped[4])[own], key.shaped[own]))
        check_chunk_size(file.path, (*across, key.shaped[4]), np.dtype(dtype).itemsize)
        page_shape = tuple(length if axis in self._axes else 1 for axis, length in enumerate(shape))
        chunks = grow(tuple(tile), page_shape, MIB // np.dtype(dtype).itemsize)
        super().__init__(found_layout(file.path, shape, dtype, chunks), tuple(tile))
        self._segments = [(page.dataoffsets, page.databytecounts) for page in pages]
        self._decoders = [(page.keyframe.decode, page.jpegtables, page.keyframe.jpegheader) for page in pages]
        self._per_page, rest = divmod(math.prod(self.tiling.grid), len(pages))
        if rest or any(len(part) != self._per_page for pair in self._segments for part in pair):
            raise CorruptDataError(f"{file.path} claims shape {shape}, but lacks the strips or tiles for it")

    def decode(self, number: int, place: Any) -> Array:
        page, index = divmod(number, self._per_page)
        offset, size = (part[index] for part in self._segments[page])
        if not size:  # A sparse file leaves out empty tiles.
            return np.zeros(self.tiling.tile, self.layout.dtype)
        descriptor, (decode, tables, header) = self._file.open(), self._decoders[page]
        check_stored(self._file.path, offset + size, descriptor.size())
        try:
            segment = decode(descriptor.read(offset, size), index, jpegtables=tables, jpegheader=header)[0]
        except (ValueError, RuntimeError) as error:
            raise CorruptDataError(f"cannot read page {page} of {self._file.path}: {error}") from None
        segment = segment[None][tuple(slice(None if own in self._axes.values() else 1) for own in range(5))]
        lengths = [
            segment.shape[self._axes[axis]] if axis in self._axes else 1
            for axis in range(len(self.tiling.tile))
        ]
        return np.asarray(segment.reshape(lengths), self.layout.dtype)


@contextlib.contextmanager
def _damage_named(path: str) -> Iterator[None]:
    """For a file that has lost pages, tifffile only logs a message, and shows the pages that are left."""
    thread, logger, messages = threading.get_ident(), logging.getLogger("tifffile"), []

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and _LOST_PAGES.search(record.getMessage()):
            messages.append(record.getMessage())
            return False
        return True

    logger.addFilter(note)
    try:
        yield
    except (_SeveralSeries, DatasetNotFoundError, OSError):
        if not messages:
            raise
    except Exception as error:  # A damaged header can trip its parser in any way.
        messages.append(repr(error))
    finally:
        logger.removeFilter(note)
    if messages:
        raise CorruptDataError(f"{path} is truncated or damaged: {messages[0]}")
