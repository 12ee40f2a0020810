"""MRC maps, images and stacks."""

import contextlib
import math
import struct
from typing import Any

import numpy as np

from dosna_like._errors import CorruptDataError, require, warn
from dosna_like._formats.foreign import ForeignRawSource
from dosna_like._grid import size_text
from dosna_like._sources.layouts import check_stored, found_layout
from dosna_like._system.files import File

_HEADER = 1024
_EXTENSIONS = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")
_OTHER_MODES = {3: "complex 16-bit integers", 16: "RGB bytes", 101: "4-bit values"}
_IMOD_STAMP, _IMOD_SIGNED = 1146047817, 1  # At byte 152, and a flag in the word after it.


def is_mrc(head: bytes, path: str) -> bool:
    """Files from before the 2000 standard lack the mark, so their names must tell."""
    return len(head) >= _HEADER and (head[208:211] == b"MAP" or path.lower().endswith(_EXTENSIONS))


class MrcSource(ForeignRawSource):
    """The array in the file's own axis order, as `mrcfile` gives it, except for IMOD's unsigned bytes."""

    def __init__(self, file: File) -> None:
        mrcfile = require("mrcfile", f"reading {file.path}")
        raw, size = file.open().read(0, _HEADER).ljust(_HEADER, b"\0"), file.open().size()
        order = _byte_order(mrcfile, raw, size)
        fields: Any = np.rec.array(raw, mrcfile.dtypes.HEADER_DTYPE.newbyteorder(order))
        self._header = fields.reshape(())
        if (mode := int(self._header.mode)) in _OTHER_MODES:
            raise TypeError(
                f"{file.path} holds {_OTHER_MODES[mode]} (MRC mode {mode}), which mrcfile does not read; "
                "convert it to mode 0, 1, 2, 4, 6 or 12"
            )
        try:
            dtype = mrcfile.utils.data_dtype_from_header(self._header)
            with np.errstate(all="raise"):
                shape = mrcfile.utils.data_shape_from_header(self._header)
        except (ValueError, ArithmeticError) as error:
            raise CorruptDataError(f"{file.path} has a damaged or unsupported MRC header: {error}") from None
        stamp, flags = struct.unpack_from(f"{order}2i", raw, 152)
        if mode == 0 and stamp == _IMOD_STAMP and not flags & _IMOD_SIGNED:
            dtype = np.uint8
        layout, offset = found_layout(file.path, shape, dtype), _HEADER + int(self._header.nsymbt) % (1 << 32)
        check_stored(file.path, offset + layout.nbytes, size)
        if (rest := size - offset - layout.nbytes) >= math.prod(shape[-2:]) * layout.dtype.itemsize > 0:
            warn(f"{file.path} has {size_text(rest)} after the {shape} in its header; they are not read")
        super().__init__(file, offset, layout)

    def attrs(self) -> dict[str, Any]:
        header = self._header
        cells = np.maximum([header.mx, header.my, header.mz], 1)
        return {
            "voxel_size": np.array(header.cella.tolist()) / cells,
            "origin": np.array(header.origin.tolist()),
        }


def _byte_order(mrcfile: Any, raw: bytes, size: int) -> str:
    """The machine stamp's order, unless only the other makes sense: stamps can be absent or wrong."""
    orders = ["<", ">"]
    with contextlib.suppress(ValueError):
        orders.insert(0, mrcfile.utils.byte_order_from_machine_stamp(raw[212:216]))

    def makes_sense(order: str) -> bool:
        *lengths, mode = struct.unpack_from(f"{order}4I", raw)
        return bool(mode < 1 << 16 and (mode or math.prod(lengths) <= size))

    return next(filter(makes_sense, orders), orders[0])
