"""Read-only datasets over users' own files and arrays."""

import os
from typing import Any

from dosna_like._formats.arrays import rechunked
from dosna_like._formats.detect import open_source
from dosna_like._formats.paths import Paths
from dosna_like._handles import arguments
from dosna_like._handles.arguments import ShapeLike
from dosna_like._handles.dataset import Dataset, source_of
from dosna_like._handles.session import Context, Slot


def open(path: Paths, key: str | None = None, *, comm: Any = None) -> Dataset:
    """A read-only dataset over a file where it lies. Independent.

    The file is HDF5, `.npy`, TIFF, MRC, Zarr or a DosNa folder. A glob, a list of files or a folder of
    TIFF images is joined along axis 0, and 2-D images are stacked. Without `key`, it is the file's only
    dataset or its NeXus default signal.
    """
    if not isinstance(key, str | None):
        raise TypeError(f"key must be text, not {type(key).__name__}")
    if not isinstance(path, str | os.PathLike):
        path = list(path)
    source = open_source(path, key)
    first = path[0] if isinstance(path, list) else path
    return Dataset(key or os.path.basename(os.path.normpath(first)), Slot(source), Context(comm))


def asdataset(array_like: Any, *, chunks: ShapeLike | None = None, comm: Any = None) -> Dataset:
    """A read-only dataset over anything with `shape`, `dtype` and slicing. Independent."""
    if isinstance(array_like, Dataset) and chunks is None and comm is None:
        return array_like
    source = source_of(array_like)
    if chunks is not None:
        source = rechunked(source, arguments.as_tile(chunks, source.layout.shape, "chunks"))
    return Dataset(
        array_like.name if isinstance(array_like, Dataset) else "array", Slot(source), Context(comm)
    )
