"""Which pages of a TIFF file form the array that is asked for, and whether the file has them all.

tifffile only logs a loss of pages or tags, and shows the rest.
"""

import contextlib
import html
import math
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, Error, listing, require, warn
from dosna_like.base.grid import KIB
from dosna_like.formats.joined import shared_attrs
from dosna_like.io.files import File

_COUNTED = ("shaped", "imagej")  # Kinds of series whose description gives a shape, and no more.
_MAPPED = ("ome", "mmstack", "ndtiff")  # Kinds whose description places each plane, perhaps in another file.
_OME_FILES = re.compile(r"""\b(?:FileName|MetadataFile)=(["'])(.*?)\1""")
_WINDOW = 4 * KIB  # Directories often follow each other, so one read serves many.
_LONGEST = 80 * KIB  # A longer directory is garbage to tifffile too.
_VALUE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 7: 1, 13: 4, 16: 8, 18: 8}  # By the number of a tag's type.
_PLACE_TAGS = {273: "StripOffsets", 279: "StripByteCounts", 324: "TileOffsets", 325: "TileByteCounts"}
_TYPE_TAGS = {258: "BitsPerSample", 338: "ExtraSamples", 339: "SampleFormat"}
_NEEDED_TAGS = _PLACE_TAGS | _TYPE_TAGS | {270: "ImageDescription", 347: "JPEGTables", 42113: "GDAL_NODATA"}


class Catalogue:
    """The series of one file, which stays open until `stack` closes."""

    def __init__(self, file: File, stack: contextlib.ExitStack) -> None:
        self._file, self._stack = file, stack
        with parser_errors_named(file):
            self.tif = tif = self._open()
            self._directories = _directory_offsets(file, tif)
            self._series: list[Any] = tif.series
            self._shaped = dict(zip(map(id, self._series), tif.shaped_metadata or (), strict=False))
            self.siblings = self._siblings()
            """The real paths of the other files of its set."""
        self.is_ome_set = bool(self.siblings) and any(each.kind == "ome" for each in self._series)

    def _open(self, **flags: bool) -> Any:
        tifffile = require("tifffile", f"reading {self._file.path}")
        return self._stack.enter_context(tifffile.TiffFile(self._file.path, **flags))

    def _siblings(self) -> set[str]:
        tif, mapped = self.tif, (each for each in self._series if each.kind in _MAPPED)
        holders: set[Any] = {None if page is None else page.parent for each in mapped for page in each}
        paths = {holder.filehandle.path for holder in holders - {None, tif}}
        if tif.is_ome and holders != {tif}:  # tifffile passes over the files that it cannot find.
            names = {html.unescape(name) for _, name in _OME_FILES.findall(tif.ome_metadata or "")}
            if len(names) > 1 or not holders:  # A single name is the file's own, perhaps a former one.
                paths |= {os.path.join(tif.filehandle.dirname, name) for name in names}
        return {os.path.realpath(path) for path in paths} - {self._file.real_path}

    def of_the_set(self, key: str) -> list[Any]:
        """A series of an OME set, in whichever files its pages lie."""
        (series,) = self._chosen(self._series, key)
        if absent := sum(page is None for page in series):
            lost = sorted(os.path.basename(path) for path in self.siblings if not os.path.exists(path))
            cause = f", since files are missing: {listing(lost, 4)}" if lost else ""
            raise OSError(
                f"series {key!r} of {self._file.path} lacks {absent} of its {len(series)} planes{cause}; "
                "leave out the key to read this file's own pages"
            )
        return [series]

    def own(self, key: str | None) -> list[Any]:
        """A series that lies in this file, or several that are to be stacked.

        If the file's description does not fit its pages, the series are those of the pages alone.
        """
        with parser_errors_named(self._file):
            tif = self.tif
            series = [s for s in self._series if s.kind not in _MAPPED or any(map(self._is_own, s))]
            given_up = (tif.is_shaped or tif.is_imagej) and all(each.kind == "generic" for each in series)
            if given_up or not series or not all(map(self._fits, series)):
                self._check_block()
                series = self._open(**{f"is_{kind}": False for kind in _COUNTED + _MAPPED}).series
                if not self.siblings:
                    warn(
                        f"the description in {self._file.path} does not fit its {len(self._directories)} "
                        "pages, so they are read without it"
                    )
            elif omission := self._omission(series[0]):
                warn(f"{self._file.path} {omission}")
        return self._chosen(series, key)

    def attrs(self, series: list[Any]) -> dict[str, Any]:
        """Those in the description of each series, or else in ImageJ's of the whole file."""
        if id(series[0]) not in self._shaped:
            return dict(self.tif.imagej_metadata or {})
        path = self._file.path
        named = [(f"series {n} of {path}", self._shaped[id(each)]) for n, each in enumerate(series)]
        return {name: value for name, value in shared_attrs(named).items() if name != "shape"}

    def _is_own(self, page: Any) -> bool:
        return page is not None and page.parent is self.tif

    def _fits(self, series: Any) -> bool:
        """Whether this file has the pages that the description of a series calls for."""
        if series.kind in _MAPPED:
            return all(map(self._is_own, series))
        if series.kind == "shaped" and tuple(self._shaped[id(series)]["shape"]) != series.shape:
            return False
        page = series.keyframe
        if series.kind not in _COUNTED or (len(series) == 1 and series.size == page.size):
            return True
        if start := series.dataoffset:  # The images follow each other, and need no directories of their own.
            end = start + series.nbytes
            return end <= self._file.open().size() and not any(start <= at < end for at in self._directories)
        at_hand = len(self._directories) - page.treeindex[0]
        return bool(len(series) * page.size == series.size and len(series) <= at_hand)

    def _check_block(self) -> None:
        """One directory can stand for a block of images. Bytes after the first show that more were there."""
        page = self.tif.pages.first
        if len(self._directories) == 1 and page.is_final and (page.is_shaped or page.is_imagej):
            start, size = page.dataoffsets[0], self._file.open().size()
            if all(tag.valueoffset < start for tag in page.tags) and size > start + page.nbytes + 1:
                raise damaged(self._file, "it ends within the images that its description calls for")

    def _omission(self, series: Any) -> str | None:
        """What a series that fits leaves out, as the end of a sentence."""
        if series.kind == "imagej" and (extra := len(self._directories) - len(series)) > 0:
            return f"has {extra} more pages than its ImageJ description gives; they are not read"
        if series.kind == "mmstack":
            summary = self.tif.micromanager_metadata["Summary"]
            planned = math.prod(int(summary.get(n, 1)) for n in ("Channels", "Slices", "Frames", "Positions"))
            if planned > len(series):
                return f"holds {len(series)} of the {planned} images of its acquisition; no others were found"
        return None

    def _chosen(self, series: list[Any], key: str | None) -> list[Any]:
        """The series that is asked for, or all if they are the like pages of a file written page by page."""
        path = self._file.path
        if not series:
            raise damaged(self._file, "it holds no image")
        alike = len({(each.shape, each.dtype) for each in series}) == 1
        if key is None and alike and (len(series) == 1 or all(s.shape == s.keyframe.shape for s in series)):
            return series
        for number, each in enumerate(series):
            if key is not None and key in (str(number), each.name):
                return [each]
        choices = listing(f"{number}: {each.shape} {each.dtype}" for number, each in enumerate(series))
        if key is not None:
            raise DatasetNotFoundError(f"{path} has no series {key!r}; it holds {choices}")
        raise ValueError(f"{path} holds {len(series)} series; give the number of one as the key: {choices}")


@contextlib.contextmanager
def parser_errors_named(file: File) -> Iterator[None]:
    try:
        yield
    except (Error, OSError, ImportError, Warning):
        raise
    except Exception as error:  # A damaged header can trip tifffile in any way.
        raise damaged(file, f"tifffile cannot parse it: {error!r}") from None


def damaged(file: File, reason: str) -> CorruptDataError:
    return CorruptDataError(f"{file.path} is truncated or damaged: {reason}")


def _directory_offsets(file: File, tif: Any) -> list[int]:
    """Where the directory of each page starts. Raises unless their chain comes to a proper end."""
    if not tif.pages:
        raise damaged(file, "it has no first page")
    # These programs find their pages by other means, and may leave the chain open.
    open_ended = tif.is_mmstack or (tif.is_scanimage and not tif.is_bigtiff)
    offsets: dict[int, None] = {}
    try:
        for offset in _chain(file, tif.tiff, tif.pages.first.offset):
            if offset in offsets:
                raise damaged(file, f"page {len(offsets) - 1} leads back to an earlier page")
            offsets[offset] = None
    except struct.error:
        if not (open_ended and offsets):
            raise damaged(file, f"the directory of page {len(offsets)} is lost") from None
    found = list(offsets)
    for number in {0, len(found) - 1} if not open_ended and not tif.tiff.is_ndpi else ():
        _check_values(file, tif.tiff, found[number], number)
    return found


def _chain(file: File, form: Any, offset: int) -> Iterator[int]:
    """Follow the links between directories. Raises `struct.error` at one that the file does not hold."""
    read, size = file.open().read, file.open().size()
    count_at, link_at = (struct.Struct(each).unpack_from for each in (form.tagnoformat, form.offsetformat))
    head, entry, tail = form.tagnosize, form.tagsize, form.offsetsize
    start, window = 0, b""
    while offset:
        if not start <= offset <= start + len(window) - head:
            start, window = offset, read(min(offset, size), _WINDOW)
        length = head + count_at(window, offset - start)[0] * entry
        if offset + length + tail > start + len(window):
            start, window = offset, read(offset, min(length, _LONGEST) + _WINDOW)
        following = link_at(window, min(offset - start + length, len(window)))[0]
        yield offset
        offset = following


def _check_values(file: File, form: Any, offset: int, number: int) -> None:
    """Long values lie outside their directory, and those of the first and last pages often end the file."""
    read, size = file.open().read, file.open().size()
    tags = struct.unpack(form.tagnoformat, read(offset, form.tagnosize))[0]
    entries = read(offset + form.tagnosize, tags * form.tagsize)
    for code, kind, count, value in struct.iter_unpack(form.tagformat1 + form.tagformat2[1:], entries):
        nbytes = count * _VALUE_SIZES.get(kind, 0)
        is_outside = code in _NEEDED_TAGS and nbytes > len(value)
        if is_outside and struct.unpack(form.offsetformat, value)[0] + nbytes > size:
            raise damaged(file, f"the {_NEEDED_TAGS[code]} of page {number} is lost")
