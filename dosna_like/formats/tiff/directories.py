"""Checks that a TIFF file is whole. tifffile only logs a loss of pages or tags, and shows the rest."""

import struct
from collections.abc import Iterator
from typing import Any

from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import KIB
from dosna_like.io.files import File

_WINDOW = 4 * KIB  # Directories often follow each other, so one read serves many.
_LONGEST = 80 * KIB  # A longer directory is garbage to tifffile too.
_VALUE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 7: 1, 13: 4, 16: 8, 18: 8}  # By the number of a tag's type.
_NEEDED_TAGS = {
    258: "BitsPerSample",
    270: "ImageDescription",
    273: "StripOffsets",
    279: "StripByteCounts",
    324: "TileOffsets",
    325: "TileByteCounts",
    338: "ExtraSamples",
    339: "SampleFormat",
    347: "JPEGTables",
    42113: "GDAL_NODATA",
}


def damaged(file: File, reason: str) -> CorruptDataError:
    return CorruptDataError(f"{file.path} is truncated or damaged: {reason}")


def directory_offsets(file: File, tif: Any) -> list[int]:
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
