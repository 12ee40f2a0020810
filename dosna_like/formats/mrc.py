"""MRC maps, images and stacks."""

import contextlib
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like._graph.arrays import check_stored, found_layout
from dosna_like._graph.locating import Located
from dosna_like.base.errors import CorruptDataError, require, warn
from dosna_like.base.geometry import Dimension, Geometry, UnitCell, dimensions, from_dimensions, xyz_axes
from dosna_like.base.grid import Array, size_text
from dosna_like.formats.paths import Candidate
from dosna_like.formats.raw import RawSource
from dosna_like.formats.units import factor
from dosna_like.io.coherence import JointFile
from dosna_like.io.files import File
from dosna_like.storage import Ranks

_HEADER = 1024
_EXTENSIONS = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali")
_OTHER_MODES = {3: "complex 16-bit integers", 16: "RGB bytes", 101: "4-bit values"}
_IMOD_STAMP, _IMOD_SIGNED = 1146047817, 1  # At byte 152, and a flag in the word after it.
_EXTREMES, _SPREAD = 76, 216  # Offsets in the header.
MODES = {"b1": 0, "i1": 0, "i2": 1, "f4": 2, "c8": 4, "u1": 6, "u2": 6, "f2": 12}  # It has no unsigned bytes.


def is_mrc(found: Candidate) -> bool:
    """Files from before the 2000 standard lack the mark, so their names must tell."""
    is_marked = found.head[208:211] == b"MAP" or found.path.lower().endswith(_EXTENSIONS)
    return is_marked and len(found.head) >= _HEADER


class MrcSource(RawSource, Located):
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
        voxel_size = np.array(header.cella.tolist()) / cells
        return {"voxel_size": voxel_size, "origin": np.array(header.origin.tolist())}

    def geometry(self) -> Geometry | None:
        """The offsets come from the origin, or if that is zero, from the numbers of the first cell."""
        header, attrs = self._header, self.attrs()
        order = [int(header[key]) - 1 for key in ("maps", "mapr", "mapc")]
        order = order if sorted(order) == [0, 1, 2] else [2, 1, 0]
        if not attrs["voxel_size"].any() and order == [2, 1, 0]:
            return None
        starts = [int(header[key]) for key in ("nzstart", "nystart", "nxstart")]
        by_start, axes = any(starts) and not attrs["origin"].any(), [Dimension()]
        for axis, start in zip(order, starts, strict=True):
            scale, origin = (float(f"{attrs[key][axis]:.7g}") for key in ("voxel_size", "origin"))
            offset = start * scale if by_start else origin
            axes.append(Dimension("xyz"[axis], *((scale, offset, "angstrom") if scale else ())))
        axes = axes[-len(self.layout.shape) :]
        angles = [angle or 90 for angle in header.cellb.tolist()]
        cell = UnitCell([axis.name for axis in axes], by_start, header.cella.tolist(), angles)
        return from_dimensions(axes, cell)


def describe(file: Any, geometry: Geometry | None, attrs: Mapping[str, Any]) -> None:
    """Fill in a new file's header. The attributes count only if the geometry has no scale."""
    if geometry:
        _place(file.header, geometry)
    if not (geometry and any(geometry.scale)):
        if "voxel_size" in attrs:
            file.voxel_size = tuple(np.broadcast_to(attrs["voxel_size"], 3).tolist())
        if "origin" in attrs:
            file.header.origin = tuple(attrs["origin"])


def _place(header: Any, geometry: Geometry) -> None:
    """Lengths are converted to angstrom, unless their unit is unknown."""
    axes, cell = xyz_axes(geometry), geometry._cell
    factors = [factor(axis.unit, "angstrom") or 1 for axis in axes]
    scale, offset = np.array([(axis.scale or 0, axis.offset or 0) for axis in axes]).T * factors
    names = [axis.name for axis in dimensions(geometry, 0)[::-1][:3]] if cell else []
    order = ["xyz".index(str(name)) for name in (*names, *(name for name in "xyz" if name not in names))]
    header.mapc, header.mapr, header.maps = np.add(order, 1)
    counts = np.array([header.nx, header.ny, header.mz])[np.argsort(order)]
    if cell and cell.skewed and scale.all():
        counts, header.cellb = np.maximum(1, np.round(cell.lengths / abs(scale))), tuple(cell.angles)
    header.mx, header.my, header.mz = counts
    header.cella = tuple(abs(scale) * counts)
    starts = offset / np.where(scale, scale, 1)
    if cell and cell.by_start and abs(starts - starts.round()).max() < 1e-3:
        header.nxstart, header.nystart, header.nzstart = starts.round()[order]
    else:
        header.origin = tuple(offset)


class Statistics:
    """Those for a new header, taken as the blocks pass. They stay unknown unless all is real and finite."""

    def __init__(self) -> None:
        self._blocks: list[tuple[float, ...]] = []

    @np.errstate(all="ignore")
    def add(self, data: Array) -> None:
        if data.dtype.kind != "c":
            moments = data.mean(dtype=float), data.var(dtype=float)
            self._blocks.append((data.size, data.min(), data.max(), *moments))

    def write(self, file: JointFile, ranks: Ranks) -> None:
        """Collective."""
        blocks = np.array(sorted(block for own in ranks.gather(self._blocks) for block in own), float)
        if len(blocks) and np.isfinite(blocks).all():
            sizes, lows, highs, means, variances = blocks.T
            mean = np.average(means, weights=sizes)
            spread = np.average(variances + (means - mean) ** 2, weights=sizes) ** 0.5
            file.write(_EXTREMES, struct.pack("=3f", lows.min(), highs.max(), mean))
            file.write(_SPREAD, struct.pack("=f", spread))


def _byte_order(mrcfile: Any, raw: bytes, size: int) -> str:
    """The machine stamp's order, unless only the other makes sense: stamps can be absent or wrong."""
    orders = ["<", ">"]
    with contextlib.suppress(ValueError):
        orders.insert(0, mrcfile.utils.byte_order_from_machine_stamp(raw[212:216]))

    def makes_sense(order: str) -> bool:
        *lengths, mode = struct.unpack_from(f"{order}4I", raw)
        return bool(mode < 1 << 16 and (mode or math.prod(lengths) <= size))

    return next(filter(makes_sense, orders), orders[0])
