"""What PyTables adds to HDF5: Booleans as bit fields, and attributes that describe its layout."""

import re
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from dosna_like.base.grid import Array, Region, extent
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.library import LibrarySource
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source

KINDS = "TABLE", "ARRAY", "CARRAY", "EARRAY"
"""Values of the attribute CLASS."""
OWN_ATTRS = re.compile(r"CLASS|VERSION|FLAVOR|NROWS|EXTDIM|FILTERS|AUTO_INDEX|FIELD_\d+_\w+|PYTABLES_\w+")


def holds_flags(file: File, path: str, field: Sequence[str]) -> bool:
    with metadata.located(file, path) as (_, dataset, _):
        kind = dataset.id.get_type()
        for name in field:
            kind = kind.get_member_type(kind.get_member_index(name.encode()))
        return bool(kind.detect_class(h5py.h5t.BITFIELD))


def source_with_flags(file: File, path: str, layout: Layout) -> Source | None:
    """None unless the dataset has bit fields."""
    with metadata.located(file, path) as (holder, dataset, _):
        has_flags = dataset.id.get_type().detect_class(h5py.h5t.BITFIELD)
        return _Unconverted(holder, dataset, layout) if has_flags and not layout.dtype.hasobject else None


class _Unconverted(LibrarySource):
    """HDF5 cannot convert bit fields to the integers that h5py asks for, so the bytes come as they lie."""

    def copy_out(self, dataset: Any, region: Region, out: Array) -> None:
        super().copy_out(_InStoredType(dataset), region, out)


class _InStoredType:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.ndim = dataset, dataset.ndim

    def __getitem__(self, index: tuple[Any, ...]) -> Array:
        region, stored = index[: self.ndim], self._dataset.id
        found, space = np.empty(shape := extent(region), self._dataset.dtype), stored.get_space()
        space.select_hyperslab(tuple(part.start for part in region), shape)
        stored.read(h5py.h5s.create_simple(shape), space, found, stored.get_type())
        return found
