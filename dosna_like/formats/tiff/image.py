"""A series of a TIFF file as a source: two fast readers for listed layouts, and tifffile for the rest."""

import contextlib
import math
import os
import re
import threading
from typing import Any

import numpy as np

from dosna_like._graph.arrays import check_chunk_size, check_stored, found_layout
from dosna_like._graph.chunked import Cached, ChunkedSource, through
from dosna_like._graph.locating import Located, stored_geometry
from dosna_like._graph.shaping import read_converted
from dosna_like._indexing.read import Gathering
from dosna_like._indexing.selection import Selection
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.geometry import Geometry
from dosna_like.base.grid import MIB, Array, Region, Shape, grow
from dosna_like.formats.paths import Candidate
from dosna_like.formats.raw import RawSource
from dosna_like.formats.tiff.description import Description
from dosna_like.formats.tiff.series import Catalogue, damaged, parser_errors_named
from dosna_like.formats.unmapped import joined_runs
from dosna_like.io.files import File
from dosna_like.storage import Source

_GDAL_NODATA = 42113
_UNSUPPORTED = re.compile("not supported|not a known|requires the")


def is_tiff(found: Candidate) -> bool:
    return found.head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


class TiffSource(Source, Cached, Gathering, Located):
    """One series, in native byte order. `key` is its number or name.

    Only a key, on a file of an OME set that is opened `alone` and not in a join, reaches into other files.
    """

    def __init__(self, file: File, key: str | None, alone: bool) -> None:
        with contextlib.ExitStack() as stack:
            catalogue = Catalogue(file, stack)
            self.siblings, self.is_ome_set = catalogue.siblings, catalogue.is_ome_set
            """The other files of its set, which are not read."""
            if key is not None and alone and self.is_ome_set:
                series, self.siblings = catalogue.of_the_set(key), set()
            else:
                series = catalogue.own(key)
            self.reader, self._attrs = _pages_reader(file, series), catalogue.attrs(series)
            self._description = Description(catalogue.tif, series[0], stacked=len(series) > 1)
        layout, self.decodes, page = self.reader.layout, self.reader.decodes, series[0].keyframe
        self.layout = found_layout(file.path, layout.shape, layout.dtype.newbyteorder("="), layout.chunks)
        self.is_image: bool = layout.shape == page.shape and page.imagedepth == 1
        """True for a single image, of any number of bands."""

    def read_into(self, region: Region, out: Array) -> None:
        read_converted(through(self.reader, self.cache), region, out)

    def read_ahead(self, region: Region) -> None:
        self.reader.read_ahead(region)

    def gather(self, selection: Selection, out: Array) -> bool:
        if not isinstance(reader := self.reader, Gathering):
            return False
        done = reader.gather(selection, out.view(reader.layout.dtype))
        if done and not reader.layout.dtype.isnative:
            out.byteswap(inplace=True)
        return done

    def attrs(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError, LookupError, SyntaxError):  # `geometry` warns of it.
            if (ours := self._description.our_attrs()) is not None:
                return ours
        return dict(self._attrs)

    def geometry(self) -> Geometry | None:
        return self._description.geometry(self.layout.shape, self.layout.dtype, stored_geometry(self))

    def stamp(self) -> str | None:
        return self.reader.stamp()


def _pages_reader(file: File, series: list[Any]) -> Source:
    """The reader of one series, or of several alike as a stack."""
    first, key = series[0], series[0].keyframe
    shape = first.shape if len(series) == 1 else (len(series), *first.shape)
    if key.dtype is None:
        raise TypeError(f"{file.path} holds {key.bitspersample}-bit samples of a kind that NumPy lacks")
    with parser_errors_named(file):
        as_stored = not first.transform and not first.is_multifile and key.parent is first.parent
        if not math.prod(shape) or (as_stored and len(series) == 1 and first.dataoffset):
            layout = found_layout(file.path, shape, first.dtype.newbyteorder(key.parent.byteorder))
            offset = first.dataoffset if layout.nbytes else 0
            check_stored(file.path, offset + layout.nbytes, file.open().size())
            return RawSource(file, offset, layout)
        pages = [page for each in series for page in each]
        _check_pages(file, first.kind, shape, pages)
        axes = _page_axes(shape, key)
        if as_stored and axes is not None and _share_one_grid(pages):
            return Segments(file, shape, first.dtype, pages, axes)
        return WholePages(file, shape, first, pages)


def _check_pages(file: File, kind: str, shape: Shape, pages: list[Any]) -> None:
    if any(page is None for page in pages) or len(pages) * pages[0].size != math.prod(shape):
        raise damaged(file, f"it describes shape {shape}, but lacks the pages for it")
    for key in {page.keyframe for page in pages}:
        key.nodata = _nodata(key)
        listed = min(len(key.dataoffsets), len(key.databytecounts))
        if not key.is_contiguous and listed < math.prod(key.chunked):
            raise damaged(file, f"it claims shape {shape}, but lacks the strips or tiles for it")
    places = (min(each, default=0) for page in pages for each in (page.dataoffsets, page.databytecounts))
    if not all(isinstance(least, int | np.integer) and least >= 0 for least in places):
        raise damaged(file, "the place of a strip or tile is negative, or no whole number")
    if kind == "mmstack" and not all(page.dataoffsets[0] for page in pages):
        raise damaged(file, "its Micro-Manager index points outside the file")


def _nodata(key: Any) -> Any:
    """What an omitted strip or tile holds. tifffile takes 0 for some that fit, such as 32767 in int16."""
    with contextlib.suppress(ValueError, ArithmeticError), np.errstate(over="raise"):
        text = str(key.tags.valueof(_GDAL_NODATA, 0)).replace(",", ".")
        return key.dtype.type(int(text) if re.fullmatch(r"-?\d+", text) else float(text))
    return 0


def _segment_shape(key: Any) -> Shape:
    """On a page's five axes: plane, depth, length, width and sample."""
    if key.is_tiled:
        return 1, key.tiledepth, key.tilelength, key.tilewidth, key.shaped[4]
    return 1, 1, key.rowsperstrip, key.imagewidth, key.shaped[4]


def _page_axes(shape: Shape, key: Any) -> dict[int, int] | None:
    """For the last axes of a series, the page's axis that each is. None if the series reshapes its pages."""
    own = [axis for axis, length in enumerate(key.shaped) if length > 1]
    axes = dict(zip([axis for axis, length in enumerate(shape) if length > 1][::-1], own[::-1], strict=False))
    same = len(axes) == len(own) and all(shape[axis] == key.shaped[axes[axis]] for axis in axes)
    return axes if same else None


def _share_one_grid(pages: list[Any]) -> bool:
    """Whether all pages are cut alike, and list each strip or tile with its true size."""
    if len({(key.shaped, _segment_shape(key)) for key in {page.keyframe for page in pages}}) > 1:
        return False
    count = math.prod(pages[0].keyframe.chunked)
    return all(
        len(page.dataoffsets) == len(page.databytecounts) == count
        and (not page.keyframe.is_contiguous or sum(page.databytecounts) >= page.keyframe.nbytes)
        for page in pages
    )


class Segments(ChunkedSource):
    """Strips or tiles, one at a time. Numbered page by page, they are in C order over the whole series."""

    def __init__(self, file: File, shape: Shape, dtype: Any, pages: list[Any], axes: dict[int, int]) -> None:
        self._file, key = file, pages[0].keyframe
        segment = _segment_shape(key)
        check_chunk_size(file.path, segment, dtype.itemsize)
        self._kept = tuple(slice(length) for length in key.shaped[1:])  # A tile can be larger than its page.
        self._axes = [axes.get(axis) for axis in range(len(shape))]
        tile = tuple(1 if own is None else min(segment[own], key.shaped[own]) for own in self._axes)
        page_shape = tuple(1 if own is None else key.shaped[own] for own in self._axes)
        chunks = grow(tile, page_shape, MIB // dtype.itemsize)
        super().__init__(found_layout(file.path, shape, dtype, chunks), tile)
        self._per_page = math.prod(key.chunked)  # Strips or tiles.
        self._places = [(page.dataoffsets, page.databytecounts) for page in pages]
        models = ((page.keyframe, page.jpegtables) for page in pages)
        self._codings = [(model.decode, tables, model.jpegheader, model.nodata) for model, tables in models]

    def _run(self, number: int) -> tuple[int, int]:
        position, index = divmod(number, self._per_page)
        offsets, sizes = self._places[position]
        return offsets[index], sizes[index]

    def read_ahead(self, region: Region) -> None:
        descriptor, runs = self._file.open(), map(self._run, self.tiling.numbers(region).tolist())
        size = descriptor.size()
        descriptor.read_ahead(joined_runs(run for run in runs if min(run) > 0 and sum(run) <= size))

    def decode(self, number: int, place: Any) -> Array:
        (position, index), (offset, size) = divmod(number, self._per_page), self._run(number)
        decode, tables, header, nodata = self._codings[position]
        if not offset or not size:  # A sparse file leaves out empty tiles.
            return np.full(self.tiling.tile, nodata, self.layout.dtype)
        descriptor = self._file.open()
        check_stored(self._file.path, offset + size, descriptor.size())
        try:
            segment = decode(descriptor.read(offset, size), index, jpegtables=tables, jpegheader=header)[0]
        except (ValueError, RuntimeError) as error:
            raise _undecodable(self._file.path, position, error) from None
        segment = segment[self._kept][None]
        lengths = [1 if own is None else segment.shape[own] for own in self._axes]
        return np.asarray(segment.reshape(lengths), self.layout.dtype)


class WholePages(ChunkedSource):
    """Pages as tifffile reads them, from whichever file. A chunk is the fewest that make a box."""

    def __init__(self, file: File, shape: Shape, series: Any, pages: list[Any]) -> None:
        self._pages, self._transform = pages, series.transform or np.asarray
        lead = max(axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) % pages[0].size == 0)
        tile = (1,) * lead + shape[lead:]
        check_chunk_size(file.path, tile, series.dtype.itemsize)
        super().__init__(found_layout(file.path, shape, series.dtype, tile))
        self._per_chunk = math.prod(tile) // pages[0].size
        self._versions = {path: _version(path) for path in {page.parent.filehandle.path for page in pages}}

    def decode(self, number: int, place: Any) -> Array:
        pages = [self._page(number * self._per_chunk + step) for step in range(self._per_chunk)]
        return np.asarray(self._transform(np.stack(pages)), self.layout.dtype).reshape(self.tiling.tile)

    def _page(self, position: int) -> Any:
        page = self._pages[position]
        key, handle = page.keyframe, page.parent.filehandle
        if not any(page.dataoffsets):
            return np.full(key.shape, key.nodata, key.dtype)
        if (now := _version(handle.path)) != (before := self._versions[handle.path]):
            kind = CorruptDataError if now[1] < before[1] else OSError
            raise kind(f"{handle.path} has changed since it was opened; open it again")
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        end = page.dataoffsets[0] + key.nbytes if key.is_contiguous else max(ends)
        check_stored(handle.path, end, handle.size)
        with _handle_lock[0], contextlib.closing(handle):
            handle.open()
            try:
                return page.asarray(maxworkers=1)
            except (ValueError, RuntimeError) as error:
                raise _undecodable(handle.path, position, error) from None

    def stamp(self) -> str:
        return str([(path, _version(path)[1:]) for path in sorted(self._versions)])


_handle_lock = [threading.Lock()]  # The pages of a file share one handle, with one position.
os.register_at_fork(after_in_child=lambda: _handle_lock.insert(0, threading.Lock()))


def _version(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _undecodable(path: str, position: int, error: Exception) -> OSError:
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(str(error)):
        return OSError(f"tifffile cannot decode {path}; save it in another form: {error}")
    return CorruptDataError(f"cannot read page {position} of {path}: {error}")
