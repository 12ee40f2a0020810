"""Reading an HDF5 dataset through h5py, for every layout that has no fast path."""

from typing import Any

import h5py

from dosna_like._base.errors import CorruptDataError, require
from dosna_like._base.grid import Array, Region
from dosna_like.formats.hdf5 import metadata
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source


class LibrarySource(Source):
    """Opens the file for each read, on one thread at a time."""

    def __init__(self, file: File, dataset: Any, layout: Layout) -> None:
        plist = dataset.id.get_create_plist()
        self.file, self.layout, self.decodes = file, layout, bool(plist.get_nfilters())
        self.key, self.name = dataset.name, f"{file.path}::{dataset.name}"
        filters = (plist.get_filter(n) for n in range(plist.get_nfilters()))
        self._filters = {number: name.decode(errors="replace") or "unnamed" for number, _, _, name in filters}
        self._is_external = bool(plist.get_external_count())

    def read_into(self, region: Region, out: Array) -> None:
        with metadata.located(self.file, self.key) as (_, dataset, view):
            before = view.short_reads
            self.copy_out(dataset, region, out)
            if view.short_reads > before:
                raise CorruptDataError(f"cannot read {self.name}: the file is truncated")

    def copy_out(self, dataset: Any, region: Region, out: Array) -> None:
        """Read from h5py's dataset. The axes of an array type come after the dataset's own."""
        if absent := self._absent_filter():
            require("hdf5plugin", f"reading {self.name}, which uses {absent},")
        try:
            out[...] = dataset[(*region[: dataset.ndim], ...)][(..., *region[dataset.ndim :])]
        except OSError as error:
            raise self._explained(error) from None

    def _absent_filter(self) -> str | None:
        absent = (number for number in self._filters if not h5py.h5z.filter_avail(number))
        return next((f"HDF5 filter {number} ({self._filters[number]})" for number in absent), None)

    def _explained(self, error: OSError) -> OSError:
        if absent := self._absent_filter():
            return OSError(
                f"{self.name} needs {absent}, which is not installed; "
                "install its plugin, and name the plugin's folder in HDF5_PLUGIN_PATH"
            )
        if self._is_external:
            return OSError(
                f"cannot read the external files that hold {self.name}: {error}; "
                "HDF5 looks for them in the working folder, or under HDF5_EXTFILE_PREFIX"
            )
        return metadata.unreadable(self.file, f"cannot read {self.key!r}: {error}")
