"""What PyTables adds to HDF5: Booleans as bit fields, and attributes that describe its layout."""

import re
from collections.abc import Sequence

import h5py

from dosna_like.formats.hdf5 import metadata
from dosna_like.io.files import File

KINDS = "TABLE", "ARRAY", "CARRAY", "EARRAY"
"""Values of the attribute CLASS."""
OWN_ATTRS = re.compile(r"CLASS|VERSION|FLAVOR|NROWS|EXTDIM|FILTERS|AUTO_INDEX|FIELD_\d+_\w+|PYTABLES_\w+")


def holds_flags(file: File, path: str, field: Sequence[str]) -> bool:
    with metadata.located(file, path) as (_, dataset, _):
        kind = dataset.id.get_type()
        for name in field:
            kind = kind.get_member_type(kind.get_member_index(name.encode()))
        return bool(kind.detect_class(h5py.h5t.BITFIELD))
