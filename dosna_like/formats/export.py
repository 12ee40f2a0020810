"""Writing other programs' formats. Rank 0 lays out the file, and then every rank fills in its blocks."""

import contextlib
import copy
import dataclasses
import functools
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dosna_like._graph.blocks import LARGEST
from dosna_like._graph.locating import COUNTS, ORDER, POSITION, adjusted, stale_among
from dosna_like._graph.views import converted, rearranged
from dosna_like.base.errors import listing, require
from dosna_like.base.geometry import GEOMETRY_ATTR, Geometry, dimensions, from_dimensions, to_text
from dosna_like.base.grid import KIB, Array, Region, Shape, clip, grow
from dosna_like.base.spans import write_box
from dosna_like.formats import cf, mrc
from dosna_like.formats.dimensions import Dimensions
from dosna_like.formats.hdf5 import netcdf, nexus
from dosna_like.formats.hdf5.create import Skeleton, create_skeleton, create_skeletons, set_attrs
from dosna_like.formats.hdf5.dimension_scales import write_scales
from dosna_like.formats.hdf5.writer import ChunkWriter
from dosna_like.formats.json_attrs import as_json, survives
from dosna_like.formats.tiff.description import ome_order, write_options
from dosna_like.io import coherence
from dosna_like.io.blobs import FolderBlobs
from dosna_like.storage import Layout, Ranks, Source, writable

Attrs: TypeAlias = Mapping[str, Any]
Write: TypeAlias = Callable[[Region, Array], None]
_SHORTEST_RUN = 16 * KIB  # Below this, the cost of a write is mostly overhead.


class Export(NamedTuple):
    """What is to be written. A format is a collective function of this and a path."""

    source: Source
    key: str
    attrs: Attrs
    geometry: Geometry | None
    sync: bool
    """Whether the file will be synced."""
    ranks: Ranks
    run: Callable[[Source, Shape, Write], None]
    """Collective. Gives a function every block of a source, in multiples of a shape."""

    @property
    def layout(self) -> Layout:
        like = self.source.layout
        compression = writable(like.compression, like.compression_opts)
        return Layout(like.shape, like.dtype, clip(like.chunks, like.shape), like.fillvalue, *compression)

    def all_attrs(self) -> Attrs:
        """For a format that has no place of its own for all of a geometry."""
        own = {GEOMETRY_ATTR: to_text(self.geometry, self.layout.shape)} if self.geometry else {}
        return {**self.attrs, **own}

    def transposed(self, order: list[int]) -> "Export":
        if order == sorted(order):
            return self
        axes = dimensions(self.geometry, len(order))
        geometry = from_dimensions([axes[axis] for axis in order])
        attrs = adjusted(self.attrs, stale_among(self.attrs, ORDER), geometry)
        return self._replace(source=rearranged(self.source, order), attrs=attrs, geometry=geometry)


def shared_dimensions(exports: Sequence[Export]) -> Dimensions:
    """Of arrays that go into one group, each under the last part of its key."""
    return Dimensions({x.key.rpartition("/")[2]: (x.layout.shape, x.geometry) for x in exports})


def _check_hdf5_key(key: object) -> None:
    if not isinstance(key, str) or "\0" in key or key.rpartition("/")[2] in ("", "."):
        raise ValueError(f"key={key!r} cannot name an HDF5 dataset")


def _fill_hdf5(export: Export, path: str, layout: Layout, skeleton: Skeleton) -> None:
    with contextlib.closing(ChunkWriter(path, layout, skeleton, export.ranks, export.sync)) as writer:
        export.run(converted(export.source, layout.dtype), layout.chunks, writer.write)
        writer.finish()


def _one_dataset(export: Export, path: str, annotate: Callable[[Any], None]) -> None:
    layout, attrs = export.layout, netcdf.without_own(export.all_attrs())
    skeleton = export.ranks.first(lambda: create_skeleton(path, layout, attrs, export.key, annotate))
    _fill_hdf5(export, path, layout, skeleton)


def _hdf5(export: Export, path: str) -> None:
    _check_hdf5_key(export.key)
    found = export.geometry and shared_dimensions([export])
    _one_dataset(export, path, lambda dataset: write_scales(dataset.parent, found, False) if found else None)


def _nexus(export: Export, path: str) -> None:
    """A short key is put under /entry/data, since a signal needs an NXdata group in an NXentry."""
    _check_hdf5_key(export.key)
    parts = export.key.strip("/").split("/")
    full = "/".join(["entry", "data"][: max(0, 3 - len(parts))] + parts)
    _one_dataset(export._replace(key=full), path, lambda dataset: nexus.describe(dataset, export.geometry))


def _netcdf(export: Export, path: str) -> None:
    _check_hdf5_key(export.key)
    write_variables([export], {}, export.ranks, path)


def write_variables(exports: Sequence[Export], attrs: Attrs, ranks: Ranks, path: str) -> None:
    """Collective. The arrays of one group, with their dimensions: as netCDF-4, or in HDF5's own types."""
    is_netcdf, found = path.endswith(".nc"), shared_dimensions(exports)
    arrays = {each.key: _as_variable(each, is_netcdf) for each in exports}

    def annotate(root: Any) -> None:
        set_attrs(root, netcdf.without_own(attrs) | (netcdf.MARK if is_netcdf else {}))
        write_scales(root[exports[0].key].parent if exports else root, found, is_netcdf)

    skeletons = ranks.first(lambda: create_skeletons(path, arrays, annotate))
    for export, skeleton in zip(exports, skeletons, strict=True):
        _fill_hdf5(export, path, arrays[export.key][0], skeleton)


def _as_variable(export: Export, is_netcdf: bool) -> tuple[Layout, Attrs]:
    """The only compression that every build of netCDF reads is gzip."""
    layout, attrs = export.layout, netcdf.without_own(export.all_attrs())
    if layout.compression not in (None, "gzip"):
        layout = dataclasses.replace(layout, compression="gzip", compression_opts=1)
    if is_netcdf or layout.dtype.char == "e":  # netCDF4 takes HDF5's float16 for text, and crashes.
        attrs |= {"dtype": "bool"} if layout.dtype.kind == "b" else {}  # This is how xarray marks a mask.
        dtype = netcdf.stored_type(layout.dtype, export.key)
        layout = dataclasses.replace(layout, dtype=dtype, fillvalue=dtype.type(layout.fillvalue))
    if is_netcdf:
        attrs = {name: netcdf.attr_value(value) for name, value in attrs.items()}
    return layout, cf.for_readers(attrs, layout.dtype)


def _contiguous(
    export: Export, path: str, dtype: Any, begin: Callable[[], int], statistics: mrc.Statistics | None = None
) -> None:
    """A C-order array behind a header. `begin` writes that header on rank 0, and returns its length."""

    def begin_for_all_hosts() -> int:
        length = begin()
        coherence.flush_path(path)
        return int(length)

    def write(region: Region, block: Array) -> None:
        write_box(file.write, offset, layout.shape, region, block.astype(dtype, copy=False))
        if statistics:
            statistics.add(block)

    layout, offset = export.layout, export.ranks.first(begin_for_all_hosts)
    with contextlib.closing(coherence.JointFile(path, export.ranks, export.sync)) as file:
        export.run(export.source, _long_runs(layout), write)
        if statistics:
            statistics.write(file, export.ranks)
        file.settle()


def _long_runs(layout: Layout) -> Shape:
    """Chunks, lengthened along the last axes until they lie in long runs in a C-order file."""
    ones, itemsize = (1,) * len(layout.shape), layout.dtype.itemsize
    run = grow(ones, layout.shape, _SHORTEST_RUN // itemsize)
    unit = clip([n + -n % step for n, step in zip(run, layout.chunks, strict=True)], layout.shape)
    # If that is too large, reading a chunk several times is the lesser evil.
    return grow(ones, unit, max(LARGEST, layout.chunk_nbytes) // itemsize)


def _npy(export: Export, path: str) -> None:
    shape, dtype = export.layout.shape, export.layout.dtype
    _contiguous(export, path, dtype, lambda: np.lib.format.open_memmap(path, "w+", dtype, shape).offset)


def _tiff_type(layout: Layout, axes: range) -> np.dtype[Any]:
    _check_image("TIFF", layout, axes, layout.dtype.kind in "biufc" and layout.dtype.char not in "gG")
    return np.dtype(np.uint8) if layout.dtype.kind == "b" else layout.dtype.newbyteorder("=")


def write_tiff(export: Export, path: str, ome: bool = False) -> None:
    export = export.transposed(ome_order(export.geometry, len(export.layout.shape))) if ome else export
    tifffile, shape = require("tifffile", "writing TIFF"), export.layout.shape
    dtype = _tiff_type(export.layout, range(2, 32))
    options = write_options(shape, dtype, export.attrs, export.geometry, ome)
    begin = functools.partial(tifffile.imwrite, path, shape=shape, dtype=dtype, returnoffset=True, **options)
    _contiguous(export, path, dtype, lambda: begin()[0])


def write_slices(export: Export, path: str, name: str) -> None:
    """A folder with a TIFF file for each index of axis 0, whose number is added to `name`."""
    tifffile, shape = require("tifffile", "writing TIFF"), export.layout.shape
    dtype, (stem, extension) = _tiff_type(export.layout, range(3, 32)), os.path.splitext(name)
    digits = max(4, len(str(shape[0] - 1)))
    geometry = from_dimensions(dimensions(export.geometry, len(shape))[1:])
    attrs = adjusted(export.attrs, stale_among(export.attrs, POSITION | ORDER | COUNTS), None)
    options = write_options(shape[1:], dtype, attrs, geometry, ome=False)

    def write(region: Region, block: Array) -> None:
        for number, plane in enumerate(block, region[0].start):
            content = io.BytesIO()  # NumPy's own writing of a file hides the cause of a failure.
            own = copy.deepcopy(options)  # tifffile changes the metadata.
            tifffile.imwrite(content, plane.astype(dtype, copy=False), **own)
            files.put(f"{stem}_{number:0{digits}}{extension}", content.getvalue())

    export.ranks.first(lambda: os.mkdir(path))
    files = FolderBlobs(path, write_behind=export.sync)
    export.run(export.source, (1, *shape[1:]), write)


def _mrc(export: Export, path: str) -> None:
    mrcfile, layout = require("mrcfile", "writing MRC"), export.layout
    mode = mrc.MODES.get(layout.dtype.str[1:])
    _check_image("MRC", layout, range(2, 5), mode is not None)

    def begin() -> int:
        with mrcfile.new_mmap(path, layout.shape, mode) as file:
            mrc.describe(file, export.geometry, export.attrs)
            return int(file.header.nbytes)

    _contiguous(export, path, mrcfile.utils.dtype_from_mode(mode), begin, mrc.Statistics())


def _check_image(form: str, layout: Layout, axes: range, type_fits: bool) -> None:
    if not type_fits:
        raise TypeError(f"{form} cannot hold the type {layout.dtype}; convert it to another dtype first")
    if len(layout.shape) not in axes or not layout.nbytes:
        raise ValueError(f"{form} cannot hold an array of shape {layout.shape}; .h5, .npy and .zarr can")


Format: TypeAlias = Callable[[Export, str], None]
_FORMATS: dict[str, Format | None] = {
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".nxs": _nexus,
    ".nc": _netcdf,
    ".npy": _npy,
    ".tif": write_tiff,
    ".tiff": write_tiff,
    ".mrc": _mrc,
    ".zarr": None,
}
EXTENSIONS = tuple(_FORMATS)


def by_extension(path: str) -> Format | None:
    """None for Zarr, which is not one file."""
    extension = os.path.splitext(os.path.normpath(path))[1].lower()
    if extension not in _FORMATS:
        raise ValueError(f"cannot tell the format of {path!r}; end its name with one of {listing(_FORMATS)}")
    return _FORMATS[extension]


class Kept(NamedTuple):
    """The attributes to write, and the names of those that are left out or changed."""

    attrs: dict[str, Any]
    lost: list[str]
    why: str


def attrs_keeper(path: str) -> Callable[[Attrs], Kept] | None:
    """What prepares attributes for a file's writer. None for HDF5, which holds all that a dataset can."""
    keepers: dict[Format | None, Callable[[Attrs], Kept]] = {
        _npy: lambda attrs: Kept({}, list(attrs), "A .npy file holds none; .h5 and .zarr do"),
        _mrc: _mrc_attrs,
        _netcdf: _netcdf_attrs,
        write_tiff: functools.partial(_json_attrs, float),  # tifffile reads its own NaN back.
        None: functools.partial(_json_attrs, json.dumps),
    }
    return keepers.get(by_extension(path))


def _netcdf_attrs(attrs: Attrs) -> Kept:
    kept = {name: held for name, value in attrs.items() if (held := netcdf.attr_value(value)) is not None}
    why = "netCDF holds only text and real numbers, and flattens an array of them; .zarr holds more"
    return Kept(kept, [name for name in attrs if name not in kept or np.ndim(attrs[name]) > 1], why)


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
    lost = [name for name, x in attrs.items() if name != cf.FILL and not survives(x, written[str(name)])]
    why = "JSON has no form for such a value, so text or a list stands for it; .h5 holds NumPy's values"
    return Kept(written, lost, why)
