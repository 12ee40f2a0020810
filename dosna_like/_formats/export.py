"""Writers of other programs' formats. Rank 0 lays out the file, and then every rank fills in its blocks."""

import contextlib
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from dosna_like._errors import listing, require
from dosna_like._formats.hdf5.create import create_skeleton
from dosna_like._formats.hdf5.writer import ChunkWriter
from dosna_like._formats.json_attrs import as_json, survives
from dosna_like._grid import Array, Region, Shape, Tiling
from dosna_like._ranks import Group
from dosna_like._spans import write_box
from dosna_like._system import coherence
from dosna_like.storage import Layout

Attrs = Mapping[str, Any]


class Writer(Protocol):
    def write(self, region: Region, data: Array) -> None:
        """Store whole chunks. Independent."""

    def finish(self) -> None:
        """Collective."""

    def close(self) -> None:
        """Let go of the file, finished or not."""


def _hdf5(path: str, layout: Layout, key: str, attrs: Attrs, group: Group, **more: Any) -> Writer:
    if not isinstance(key, str) or "\0" in key or key.rpartition("/")[2] in ("", "."):
        raise ValueError(f"key={key!r} cannot name an HDF5 dataset")
    return ChunkWriter(
        path, layout, group.first(lambda: create_skeleton(path, layout, attrs, key, **more)), group
    )


def _nexus(path: str, layout: Layout, key: str, attrs: Attrs, group: Group) -> Writer:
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

    parts = key.strip("/").split("/")
    full = "/".join(["entry", "data"][: max(0, 3 - len(parts))] + parts)
    return _hdf5(path, layout, full, attrs, group, annotate=annotate)


def _laid_out(path: str, begin: Callable[[], int], group: Group) -> int:
    """Collective. Rank 0 begins the output with the format's own library, and all get its result."""

    def for_all_hosts() -> int:
        result = begin()
        coherence.flush_path(path)
        return result

    return group.first(for_all_hosts)


class _Contiguous:
    """A C-order array behind a header. `begin` writes that header, and returns its length."""

    def __init__(self, path: str, layout: Layout, begin: Callable[[], int], group: Group) -> None:
        self._offset = _laid_out(path, begin, group)
        self._layout, self._file = layout, coherence.JointFile(path, group)

    def write(self, region: Region, data: Array) -> None:
        data = data.astype(self._layout.dtype, copy=False)
        write_box(self._file.write, self._offset, self._layout.shape, region, data)

    def finish(self) -> None:
        self._file.settle()

    def close(self) -> None:
        self._file.close()


def _npy(path: str, layout: Layout, key: str, attrs: Attrs, group: Group) -> Writer:
    def begin() -> int:
        return int(np.lib.format.open_memmap(path, "w+", layout.dtype, layout.shape).offset)

    return _Contiguous(path, layout, begin, group)


def _tiff(path: str, layout: Layout, key: str, attrs: Attrs, group: Group) -> Writer:
    tifffile = require("tifffile", "writing TIFF")
    _check_image("TIFF", layout, range(2, 32), layout.dtype.kind in "iufc" and layout.dtype.char not in "gG")
    layout = dataclasses.replace(layout, dtype=layout.dtype.newbyteorder("="))
    reserved = ("shape", "axes", "truncated")  # tifffile gives these names a meaning.
    metadata = {f"{name}_" if name in reserved else name: value for name, value in attrs.items()}
    big = layout.nbytes + 1024 * math.prod(layout.shape[:-2]) > (1 << 32) - (1 << 25)

    def begin() -> int:
        options = {"photometric": "minisblack", "metadata": metadata, "bigtiff": big, "returnoffset": True}
        return int(tifffile.imwrite(path, shape=layout.shape, dtype=layout.dtype, **options)[0])

    return _Contiguous(path, layout, begin, group)


def _mrc(path: str, layout: Layout, key: str, attrs: Attrs, group: Group) -> Writer:
    mrcfile = require("mrcfile", "writing MRC")
    modes = {"i1": 0, "i2": 1, "f4": 2, "c8": 4, "u1": 6, "u2": 6, "f2": 12}  # MRC has no unsigned bytes.
    mode = modes.get(layout.dtype.str[1:])
    _check_image("MRC", layout, range(2, 5), mode is not None)

    def begin() -> int:
        with mrcfile.new_mmap(path, layout.shape, mode) as file:
            if "voxel_size" in attrs:
                file.voxel_size = tuple(np.broadcast_to(attrs["voxel_size"], 3).tolist())
            if "origin" in attrs:
                file.header.origin = tuple(attrs["origin"])
            return int(file.header.nbytes)

    stored = mrcfile.utils.dtype_from_mode(mode)
    return _Contiguous(path, dataclasses.replace(layout, dtype=stored), begin, group)


def _check_image(form: str, layout: Layout, axes: range, type_fits: bool) -> None:
    if not type_fits:
        raise TypeError(
            f"{form} cannot hold the type {layout.dtype}; convert it first, with copy(name, dtype=...)"
        )
    if len(layout.shape) not in axes or not layout.nbytes:
        raise ValueError(f"{form} cannot hold an array of shape {layout.shape}; .h5, .npy and .zarr can")


class _Zarr:
    """The array is the root of the store, unless a key other than the default puts it in a group."""

    def __init__(self, path: str, layout: Layout, key: str, attrs: Attrs, group: Group) -> None:
        zarr, self._group = require("zarr", "writing Zarr"), group
        name = None if key == "data" else key
        options = {"shape": layout.shape, "chunks": layout.chunks, "dtype": layout.dtype}
        options |= {"fill_value": layout.fillvalue, "attributes": dict(attrs)}
        _laid_out(path, lambda: zarr.create_array(path, name=name, **options).ndim, group)
        with zarr.config.set({"array.write_empty_chunks": True}):  # Its test takes -0.0 for empty.
            self._array = zarr.open_array(path, path=name or "", mode="r+")
        self._folder, self._chunks = os.path.join(path, self._array.path), Tiling(layout.shape, layout.chunks)

    def write(self, region: Region, data: Array) -> None:
        self._array[region] = data
        for number in self._chunks.numbers(region) if coherence.is_remote(self._folder) else ():
            key = self._array.metadata.encode_chunk_key(self._chunks.position(number))
            coherence.flush_path(os.path.join(self._folder, key))

    def finish(self) -> None:
        self._group.share(None)

    def close(self) -> None:
        """Each chunk's file is closed as it is written."""


Format = Callable[[str, Layout, str, Attrs, Group], Writer]
_FORMATS: dict[str, Format] = {
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".nxs": _nexus,
    ".npy": _npy,
    ".tif": _tiff,
    ".tiff": _tiff,
    ".mrc": _mrc,
    ".zarr": _Zarr,
}


def by_extension(path: str) -> Format:
    extension = os.path.splitext(os.path.normpath(path))[1].lower()
    if extension not in _FORMATS:
        raise ValueError(f"cannot tell the format of {path!r}; end its name with one of {listing(_FORMATS)}")
    return _FORMATS[extension]


def is_contiguous(form: Format) -> bool:
    """Whether its files hold one array in C order, so that it takes any region and not only chunks."""
    return form in (_npy, _tiff, _mrc)


class Kept(NamedTuple):
    """The attributes to write, and the names of those that are left out or changed."""

    attrs: dict[str, Any]
    lost: list[str]
    why: str


def attrs_keeper(path: str) -> Callable[[Attrs], Kept] | None:
    """What prepares attributes for a file's writer. None for HDF5, which holds all that a dataset can."""
    keepers: dict[Format, Callable[[Attrs], Kept]] = {
        _npy: lambda attrs: Kept({}, list(attrs), "A .npy file holds none; .h5 and .zarr do"),
        _mrc: _mrc_attrs,
        _tiff: functools.partial(_json_attrs, float),  # tifffile reads its own NaN back.
        _Zarr: functools.partial(_json_attrs, json.dumps),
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
