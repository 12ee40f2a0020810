"""Sources over arrays and array-likes of other libraries."""

import dataclasses
import os
import threading
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dosna_like._formats.layouts import found_layout
from dosna_like._formats.zarr import local_folder
from dosna_like._grid import Array, Region, Shape, at
from dosna_like._system.files import origin_of_file
from dosna_like.storage import Layout, Source


class ArraySource(Source):
    """A NumPy array."""

    def __init__(self, array: Array, chunks: Shape | None = None) -> None:
        self._array = array
        self.layout = found_layout("the array", array.shape, array.dtype, chunks)

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = at(self._array, region)

    def as_array(self) -> Array:
        return self._array

    def origin(self) -> str:
        """Of a part of a mapped file. An array in memory has none."""
        array: Any = self._array
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if not isinstance(root, np.memmap) or root.mode in (None, "c") or not root.filename:
            return ""
        origin = _file_origin(os.fspath(root.filename))
        return origin and f"{origin} {array.ctypes.data - root.ctypes.data + root.offset} {array.strides}"


def _file_origin(path: str, fd: int | None = None) -> str:
    try:
        return origin_of_file(path, os.stat(path if fd is None else fd))
    except FileNotFoundError:
        return ""


class SlicedSource(Source):
    """Anything with `shape`, `dtype` and slicing. It is read by one thread at a time."""

    def __init__(self, array: Any) -> None:
        self._array, self._lock = array, threading.Lock()
        own = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
        if not (isinstance(own, tuple) and len(own) == len(array.shape) and all(type(n) is int for n in own)):
            own = None
        self.decodes = own is not None
        self.layout = found_layout("the array", array.shape, array.dtype, own)

    def __reduce__(self) -> tuple[Any, ...]:
        return SlicedSource, (self._array,)

    def read_into(self, region: Region, out: Array) -> None:
        with self._lock:
            part = np.asarray(self._array[region])
        if part.shape != out.shape:
            kind = type(self._array).__name__
            raise ValueError(f"slicing the {kind} gave shape {part.shape} where {out.shape} was asked for")
        out[...] = part

    def origin(self) -> str:
        array = self._array
        if isinstance(array, h5py.Dataset):  # One that is open for writing may hold changes in memory.
            file = array.file
            plain = file.mode == "r" and file.driver == "sec2" and array.name
            origin = _file_origin(file.filename, file.id.get_vfd_handle()) if plain else ""
            return origin and f"{origin}::{array.name}"
        folder = local_folder(array)
        return folder.origin if folder else ""

    def stamp(self) -> str | None:
        folder = local_folder(self._array)
        return folder.stamp() if folder else None

    def attrs(self) -> dict[str, Any]:
        attrs = getattr(self._array, "attrs", None)
        return dict(attrs) if isinstance(attrs, Mapping) else {}

    def attr(self, name: str) -> Any:
        attrs = getattr(self._array, "attrs", None)
        return (attrs if isinstance(attrs, Mapping) else {})[name]


class AbsentSource(Source):
    """Stands in for an array that only another rank holds, so that all ranks plan alike."""

    def __init__(self, layout: Layout, decodes: bool) -> None:
        self.layout, self.decodes = layout, decodes

    def read_into(self, region: Region, out: Array) -> None:
        raise RuntimeError("only the root rank holds this data")


class _Rechunked(Source):
    def __init__(self, source: Source, chunks: Shape) -> None:
        self._source, self.layout = source, dataclasses.replace(source.layout, chunks=chunks)

    def read_into(self, region: Region, out: Array) -> None:
        self._source.read_into(region, out)

    def attrs(self) -> dict[str, Any]:
        return self._source.attrs()

    def attr(self, name: str) -> Any:
        return self._source.attr(name)

    def origin(self) -> str:
        return self._source.origin()

    def stamp(self) -> str | None:
        return self._source.stamp()


def rechunked(source: Source, chunks: Shape) -> Source:
    """The same values, under another grid of chunks."""
    if isinstance(source, ArraySource):
        return ArraySource(source.as_array(), chunks)
    return source if chunks == source.layout.chunks else _Rechunked(source, chunks)


def wrap_array(array: Any) -> Source:
    """A source over an array-like, or over anything that NumPy converts."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled(value) instead")
    if not isinstance(array, np.ndarray | np.generic) and _is_sliceable(array):
        return SlicedSource(array)
    return ArraySource(np.asarray(array))


def _is_sliceable(array: Any) -> bool:
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")) or hasattr(array, "iloc"):
        return False
    try:
        np.dtype(array.dtype)
    except TypeError:  # A tensor, say, which NumPy converts without a copy.
        return False
    return True
