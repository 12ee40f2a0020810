"""Read-only datasets over users' own files and arrays."""

import os
from typing import Any

from dosna_like._dataset import arguments
from dosna_like._dataset.arguments import ShapeLike
from dosna_like._dataset.array import Dataset, Expression
from dosna_like._dataset.labelled import from_xarray
from dosna_like._dataset.readable import source_of
from dosna_like._dataset.session import Context
from dosna_like._dataset.slots import Slot
from dosna_like._graph.views import Relocated, rechunked
from dosna_like.base.geometry import Geometry, check_fits
from dosna_like.formats.detect import open_source
from dosna_like.formats.joined import Join
from dosna_like.formats.paths import Paths
from dosna_like.io.s3.objects import Server
from dosna_like.storage import Source


def open(
    path: Paths,
    key: str | None = None,
    *,
    comm: Any = None,
    join: Join = None,
    geometry: Geometry | None = None,
    decode: bool = True,
    endpoint_url: str | None = None,
    anonymous: bool = False,
) -> Dataset:
    """Return a read-only dataset over a file where it lies. It loads no data. Independent.

    Args:
        path: An HDF5, netCDF, `.npy`, TIFF or MRC file; a Zarr or DosNa folder; zipped Zarr; an `s3://` URL
            of Zarr; or several files, as a glob, a list or a folder of TIFF images.
        key: The name of a dataset, a variable or a series. The default is the file's only one apart from
            coordinates, or its NeXus signal.
        comm: The ranks for its collective calls, as in `Cluster`.
        join: "stack" gives the files a new first axis, and "rows" joins them along their own. By default,
            single images and other 2-D arrays are stacked, and all else is joined by rows. A join keeps the
            attributes on which its files agree, and names the others in a `DataWarning`.
        geometry: It replaces the one that the file gives.
        decode: Apply the scale, offset and missing values of a netCDF variable, or of an array that xarray
            wrote to Zarr, as xarray does. Missing values become NaN, and times stay numbers. A field of
            NeXus's NXdata becomes `(stored + offset) * scaling_factor`. With False, the stored values and
            their attributes are given.
        endpoint_url, anonymous: For S3, as in `Cluster`.

    The reference has the details under "File formats", which is the docstring of `dosna_like.formats`.

    Example:
        scan = dn.open("scan.nxs", "entry/imaging/data")
    """
    if not isinstance(key, str | None):
        raise TypeError(f"key must be text, not {type(key).__name__}")
    if join not in (None, "stack", "rows"):
        raise ValueError(f"join must be 'stack', 'rows' or None, not {join!r}")
    if not isinstance(path, str | os.PathLike):
        path = list(path)
    source = _with(geometry, open_source(path, key, join, Server(endpoint_url, anonymous), bool(decode)))
    first = path[0] if isinstance(path, list) else path
    return Dataset(Slot(key or os.path.basename(os.path.normpath(first)), source), Context(comm))


def asdataset(
    array_like: Any, *, chunks: ShapeLike | None = None, comm: Any = None, geometry: Geometry | None = None
) -> Expression:
    """Return a read-only dataset over an array, without copying it. An expression stays one. Independent.

    Args:
        array_like: Anything with `shape`, `dtype` and slicing, or anything that NumPy converts.
        chunks: The chunks that work on it is divided by, and that its copies get.
        comm: The ranks for its collective calls, as in `Cluster`.
        geometry: The names, spacing and units of its axes.

    Masked cells of floats become NaN. Masked integers, and values that the array's stated `dtype` cannot
    hold, raise `TypeError`. A lazy result of `to_xarray` keeps its names, coordinates and attributes.

    A collective call makes sure that all ranks have the same array. One dataset, file or Zarr folder is known
    as such at no cost, also behind `np.memmap`, zarr or a read-only h5py file. Anything else is checksummed
    in full: each host's own copy of a file once, and a NumPy array at every call. Another library's array is
    compared in full by the first call. In later ones each rank checksums only its share, and all is compared
    again if any share has changed. So if one rank alone changes such an array, wrap it again on all.
    """
    array_like = from_xarray(array_like)
    if isinstance(array_like, Expression) and chunks is None and comm is None and geometry is None:
        return array_like
    source = source_of(array_like)
    if chunks is not None:
        source = rechunked(source, arguments.as_tile(chunks, source.layout.shape, "chunks"))
    name = array_like.name if isinstance(array_like, Expression) else "array"
    kind = type(array_like) if isinstance(array_like, Expression) else Dataset
    return kind(Slot(name, _with(geometry, source)), Context(comm))


def _with(geometry: Geometry | None, source: Source) -> Source:
    return source if geometry is None else Relocated(source, check_fits(geometry, source.layout.shape))
