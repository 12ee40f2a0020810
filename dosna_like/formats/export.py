"""Writers of other programs' formats. Rank 0 lays out the file, and then every rank fills in its blocks."""

import contextlib
import copy
import dataclasses
import functools
import io
import json
import os
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from dosna_like._base.errors import listing, require
from dosna_like._base.geometry import GEOMETRY_ATTR, Geometry, dimensions, from_dimensions, to_text
from dosna_like._base.grid import Array, Region, Shape
from dosna_like._base.spans import write_box
from dosna_like._comm import Group
from dosna_like._graph.locating import COUNTS, ORDER, POSITION, adjusted, stale_among
from dosna_like.formats.hdf5.create import create_skeleton
from dosna_like.formats.hdf5.dimension_scales import write_nexus_axes
from dosna_like.formats.hdf5.writer import ChunkWriter
from dosna_like.formats.json_attrs import as_json, survives
from dosna_like.formats.mrc import describe_in
from dosna_like.formats.tiff.saving import write_options
from dosna_like.io import coherence
from dosna_like.io.blobs import FolderBlobs
from dosna_like.storage import Layout

Attrs = Mapping[str, Any]
_MRC_EXTREMES, _MRC_SPREAD = 76, 216  # Offsets in the header.


class Writer(Protocol):
    def write(self, region: Region, data: Array) -> None:
        """Store whole chunks. Independent."""

    def finish(self) -> None:
        """Collective."""

    def close(self) -> None:
        """Let go of the file, finished or not."""


class Header(NamedTuple):
    """All that goes into a file but the values."""

    layout: Layout
    key: str
    attrs: Attrs
    geometry: Geometry | None
    sync: bool
    """Whether the file will be synced."""

    def all_attrs(self) -> Attrs:
        """For a format that has no place of its own for all of a geometry."""
        own = {GEOMETRY_ATTR: to_text(self.geometry, self.layout.shape)} if self.geometry else {}
        return {**self.attrs, **own}


def _hdf5(path: str, header: Header, group: Group, **more: Any) -> Writer:
    layout, key, attrs = header.layout, header.key, header.all_attrs()
    if not isinstance(key, str) or "\0" in key or key.rpartition("/")[2] in ("", "."):
        raise ValueError(f"key={key!r} cannot name an HDF5 dataset")
    skeleton = group.first(lambda: create_skeleton(path, layout, attrs, key, **more))
    return ChunkWriter(path, layout, skeleton, group, header.sync)


def _nexus(path: str, header: Header, group: Group) -> Writer:
    """A short key is put under /entry/data, since a signal needs an NXdata group in an NXentry."""

    def annotate(dataset: Any) -> None:
        parts = dataset.name.split("/")[1:]
        node = dataset.file
        for depth, part in enumerate(parts[:-1]):
            node.attrs["default"] = part
            node = node[part]
            last = depth == len(parts) - 2
            node.attrs["NX_class"] = "NXdata" if last else "NXsubentry" if depth else "NXentry"
        node.attrs["signal"] = parts[-1]
        if header.geometry:
            write_nexus_axes(dataset, header.geometry)

    parts = header.key.strip("/").split("/")
    full = "/".join(["entry", "data"][: max(0, 3 - len(parts))] + parts)
    return _hdf5(path, header._replace(key=full), group, annotate=annotate)


def _laid_out(path: str, begin: Callable[[], int], group: Group) -> int:
    """Collective. Rank 0 begins the output with the format's own library, and all get its result."""

    def for_all_hosts() -> int:
        result = begin()
        coherence.flush_path(path)
        return result

    return group.first(for_all_hosts)


class _Contiguous:
    """A C-order array behind a header. `begin` writes that header, and returns its length."""

    def __init__(self, path: str, layout: Layout, begin: Callable[[], int], group: Group, sync: bool) -> None:
        self._offset = _laid_out(path, begin, group)
        self._layout, self._file = layout, coherence.JointFile(path, group, sync)

    def write(self, region: Region, data: Array) -> None:
        data = data.astype(self._layout.dtype, copy=False)
        write_box(self._file.write, self._offset, self._layout.shape, region, data)

    def finish(self) -> None:
        self._file.settle()

    def close(self) -> None:
        self._file.close()


def _npy(path: str, header: Header, group: Group) -> Writer:
    layout = header.layout

    def begin() -> int:
        return int(np.lib.format.open_memmap(path, "w+", layout.dtype, layout.shape).offset)

    return _Contiguous(path, layout, begin, group, header.sync)


def _for_tiff(layout: Layout, axes: range) -> Layout:
    _check_image("TIFF", layout, axes, layout.dtype.kind in "biufc" and layout.dtype.char not in "gG")
    dtype = np.dtype(np.uint8) if layout.dtype.kind == "b" else layout.dtype.newbyteorder("=")
    return dataclasses.replace(layout, dtype=dtype)


def _tiff(path: str, header: Header, group: Group, ome: bool = False) -> Writer:
    tifffile, layout = require("tifffile", "writing TIFF"), _for_tiff(header.layout, range(2, 32))
    options = write_options(layout, header.attrs, header.geometry, ome)

    def begin() -> int:
        return int(
            tifffile.imwrite(path, shape=layout.shape, dtype=layout.dtype, returnoffset=True, **options)[0]
        )

    return _Contiguous(path, layout, begin, group, header.sync)


def ome_tiff(path: str, header: Header, group: Group) -> Writer:
    return _tiff(path, header, group, ome=True)


class TiffSlices:
    """A folder with a file for each index of axis 0. It takes whole slices. The key is the files' name."""

    def __init__(self, path: str, header: Header, group: Group) -> None:
        self._tifffile, self._group = require("tifffile", "writing TIFF"), group
        layout, (stem, extension) = _for_tiff(header.layout, range(3, 32)), os.path.splitext(header.key)
        digits = max(4, len(str(layout.shape[0] - 1)))
        self._names = [f"{stem}_{n:0{digits}}{extension}" for n in range(layout.shape[0])]
        self._layout = dataclasses.replace(layout, shape=layout.shape[1:], chunks=layout.shape[1:])
        geometry = from_dimensions(dimensions(header.geometry, len(layout.shape))[1:])
        attrs = adjusted(header.attrs, stale_among(header.attrs, POSITION | ORDER | COUNTS), None)
        self._options = write_options(self._layout, attrs, geometry, ome=False)
        group.first(lambda: os.mkdir(path))
        self._files = FolderBlobs(path, write_behind=header.sync)

    def write(self, region: Region, data: Array) -> None:
        for number, plane in enumerate(data, region[0].start):
            options = copy.deepcopy(self._options)  # tifffile changes the metadata.
            content = io.BytesIO()  # NumPy's own writing of a file hides the cause of a failure.
            self._tifffile.imwrite(content, plane.astype(self._layout.dtype, copy=False), **options)
            self._files.put(self._names[number], content.getvalue())

    def finish(self) -> None:
        self._group.share(None)

    def close(self) -> None:
        """Each file is closed as it is written."""


class _Mrc(_Contiguous):
    """It takes the statistics for the header as the blocks pass."""

    def __init__(self, path: str, header: Header, group: Group) -> None:
        mrcfile, (layout, _, attrs, geometry, sync) = require("mrcfile", "writing MRC"), header
        modes = {
            "b1": 0,
            "i1": 0,
            "i2": 1,
            "f4": 2,
            "c8": 4,
            "u1": 6,
            "u2": 6,
            "f2": 12,
        }  # It has no unsigned bytes.
        mode = modes.get(layout.dtype.str[1:])
        _check_image("MRC", layout, range(2, 5), mode is not None)

        def begin() -> int:
            with mrcfile.new_mmap(path, layout.shape, mode) as file:
                if geometry:
                    describe_in(file.header, geometry)
                if "voxel_size" in attrs and not (geometry and any(geometry.scale)):
                    file.voxel_size = tuple(np.broadcast_to(attrs["voxel_size"], 3).tolist())
                if "origin" in attrs and not (geometry and any(geometry.scale)):
                    file.header.origin = tuple(attrs["origin"])
                return int(file.header.nbytes)

        super().__init__(
            path, dataclasses.replace(layout, dtype=mrcfile.utils.dtype_from_mode(mode)), begin, group, sync
        )
        self._group, self._blocks = group, list[tuple[float, ...]]()

    @np.errstate(all="ignore")
    def write(self, region: Region, data: Array) -> None:
        super().write(region, data)
        if data.dtype.kind != "c":
            self._blocks.append(
                (data.size, data.min(), data.max(), data.mean(dtype=float), data.var(dtype=float))
            )

    def finish(self) -> None:
        blocks = np.array(sorted(block for own in self._group.share(self._blocks) for block in own), float)
        if not self._group.rank and len(blocks) and np.isfinite(blocks).all():  # Else they stay unknown.
            sizes, lows, highs, means, variances = blocks.T
            mean = np.average(means, weights=sizes)
            spread = np.average(variances + (means - mean) ** 2, weights=sizes) ** 0.5
            self._file.write(_MRC_EXTREMES, struct.pack("=3f", lows.min(), highs.max(), mean))
            self._file.write(_MRC_SPREAD, struct.pack("=f", spread))
        super().finish()


def _check_image(form: str, layout: Layout, axes: range, type_fits: bool) -> None:
    if not type_fits:
        raise TypeError(f"{form} cannot hold the type {layout.dtype}; convert it to another dtype first")
    if len(layout.shape) not in axes or not layout.nbytes:
        raise ValueError(f"{form} cannot hold an array of shape {layout.shape}; .h5, .npy and .zarr can")


Format = Callable[[str, Header, Group], Writer]
_FORMATS: dict[str, Format | None] = {
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".nxs": _nexus,
    ".npy": _npy,
    ".tif": _tiff,
    ".tiff": _tiff,
    ".mrc": _Mrc,
    ".zarr": None,
}
EXTENSIONS = tuple(_FORMATS)


def by_extension(path: str) -> Format | None:
    """None for Zarr, which is not one file."""
    extension = os.path.splitext(os.path.normpath(path))[1].lower()
    if extension not in _FORMATS:
        raise ValueError(f"cannot tell the format of {path!r}; end its name with one of {listing(_FORMATS)}")
    return _FORMATS[extension]


def is_contiguous(form: Format) -> bool:
    """Whether its files hold one array in C order, so that it takes any region and not only chunks."""
    return form in (_npy, _tiff, ome_tiff, _Mrc)


class Kept(NamedTuple):
    """The attributes to write, and the names of those that are left out or changed."""

    attrs: dict[str, Any]
    lost: list[str]
    why: str


def attrs_keeper(path: str) -> Callable[[Attrs], Kept] | None:
    """What prepares attributes for a file's writer. None for HDF5, which holds all that a dataset can."""
    keepers: dict[Format | None, Callable[[Attrs], Kept]] = {
        _npy: lambda attrs: Kept({}, list(attrs), "A .npy file holds none; .h5 and .zarr do"),
        _Mrc: _mrc_attrs,
        _tiff: functools.partial(_json_attrs, float),  # tifffile reads its own NaN back.
        None: functools.partial(_json_attrs, json.dumps),
    }
    return keepers.get(by_extension(path))


def _mrc_attrs(attrs: Attrs) -> Kept:
    kept = {}
    allowed: dict[str, list[Shape]] = {"voxel_size": [(), (1,), (3,)], "origin": [(3,)]}
    for name, shapes in allowed.items():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if attrs[name] is not None and (value := np.asarray(attrs[name], float)).shape in shapes:
                kept[name] = value
    why = "An MRC file holds only voxel_size and origin, as three numbers each; .h5 and .zarr hold others"
    return Kept(kept, [name for name in attrs if name not in kept], why)


def _json_attrs(non_finite: Callable[[float], Any], attrs: Attrs) -> Kept:
    written = as_json(attrs, non_finite)
    lost = [name for name, value in attrs.items() if not survives(value, written[str(name)])]
    why = "JSON has no form for such a value, so text or a list stands for it; .h5 holds NumPy's values"
    return Kept(written, lost, why)
