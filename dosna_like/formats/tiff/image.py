"""A series of a TIFF file as a source."""

import contextlib
from typing import Any

from dosna_like._base.geometry import Geometry, check_fits
from dosna_like._base.grid import Array, Region
from dosna_like._graph.chunked import Cached, through
from dosna_like._graph.layouts import found_layout
from dosna_like._graph.locating import Located, stored_geometry
from dosna_like._graph.shaping import read_converted
from dosna_like._indexing.read import Gathering
from dosna_like._indexing.selection import Selection
from dosna_like.formats.tiff.description import Description
from dosna_like.formats.tiff.pages import pages_reader
from dosna_like.formats.tiff.series import Catalogue
from dosna_like.io.files import File
from dosna_like.storage import Source

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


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
            self.reader, self._attrs = pages_reader(file, series), catalogue.attrs(series)
            self._description = Description.of(catalogue.tif, series[0], stacked=len(series) > 1)
        layout, self.decodes, page = self.reader.layout, self.reader.decodes, series[0].keyframe
        self.layout = found_layout(file.path, layout.shape, layout.dtype.newbyteorder("="), layout.chunks)
        self.is_image: bool = layout.shape == page.shape and page.imagedepth == 1
        """True for a single image, of any number of bands."""

    def read_into(self, region: Region, out: Array) -> None:
        read_converted(through(self.reader, self.cache), region, out)

    def gather(self, selection: Selection, out: Array) -> bool:
        if not isinstance(reader := self.reader, Gathering):
            return False
        if (
            done := reader.gather(selection, out.view(reader.layout.dtype))
        ) and not reader.layout.dtype.isnative:
            out.byteswap(inplace=True)
        return done

    def attrs(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError, LookupError, SyntaxError):  # `geometry` warns of it.
            if (ours := self._description.our_attrs()) is not None:
                return ours
        return dict(self._attrs)

    def geometry(self) -> Geometry | None:
        return stored_geometry(self) or check_fits(self._description.geometry(), self.layout.shape)

    def stamp(self) -> str | None:
        return self.reader.stamp()
