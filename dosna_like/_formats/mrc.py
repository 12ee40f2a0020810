"""MRC maps, images and stacks."""

import contextlib
from typing import Any

import numpy as np

from dosna_like._errors import CorruptDataError, require
from dosna_like._formats.layouts import check_stored, found_layout
from dosna_like._formats.raw import RawSource
from dosna_like._system.files import File

_HEADER = 1024
_EXTENSIONS = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")


def is_mrc(head: bytes, path: str) -> bool:
    """Files from before the 2000 standard lack the mark, so their names must tell."""
    return len(head) >= _HEADER and (head[208:211] == b"MAP" or path.lower().endswith(_EXTENSIONS))


class MrcSource(RawSource):
    """The array in the file's own axis order, as `mrcfile` gives it."""

    def __init__(self, file: File) -> None:
        mrcfile = require("mrcfile", f"reading {file.path}")
        raw = file.open().read(0, _HEADER).ljust(_HEADER, b"\0")
        order = ">" if any(raw[14:16]) else "<"  # A mode is a small number.
        with contextlib.suppress(ValueError):
            order = mrcfile.utils.byte_order_from_machine_stamp(raw[212:216])
        fields: Any = np.rec.array(raw, mrcfile.dtypes.HEADER_DTYPE.newbyteorder(order))
        self._header = fields.reshape(())
        try:
            dtype = mrcfile.utils.data_dtype_from_header(self._header)
            with np.errstate(all="raise"):
                shape = mrcfile.utils.data_shape_from_header(self._header)
        except (ValueError, ArithmeticError) as error:
            raise CorruptDataError(f"{file.path} has a damaged or unsupported MRC header: {error}") from None
        layout, extended = found_layout(file.path, shape, dtype), int(self._header.nsymbt) % (1 << 32)
        check_stored(file.path, _HEADER + extended + layout.nbytes, file.open().size())
        super().__init__(file, _HEADER + extended, layout)

    def attrs(self) -> dict[str, Any]:
        header = self._header
        cells = np.maximum([header.mx, header.my, header.mz], 1)
        return {
            "voxel_size": np.array(header.cella.tolist()) / cells,
            "origin": np.array(header.origin.tolist()),
        }
