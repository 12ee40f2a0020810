"""Sources over arrays and array-likes of other libraries."""

import dataclasses
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dosna_like._formats.layouts import found_layout
from dosna_like._grid import Array, Region, Shape, Tiling, at
from dosna_like.storage import Layout, Source

_SAMPLES = 4096


class ArraySource(Source):
    """A NumPy array."""

    def __init__(self, array: Array, chunks: Shape | None = None) -> None:
        self._array = array
        self.layout = found_layout("the array", array.shape, array.dtype, chunks)

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = at(self._array, region)

    def as_array(self) -> Array:
        return self._array

    def stamp(self) -> str:
        return _checksum(self._array)

    def origin(self) -> str:
        """A checksum of a few thousand elements from all over the array."""
        size = self._array.size
        if size <= _SAMPLES:
            return _checksum(self._array)
        places = np.random.default_rng(0).integers(size, size=_SAMPLES)
        places[:2] = 0, size - 1
        return _checksum(self._array[np.unravel_index(places, self._array.shape)])


def sample_of(source: Source) -> str:
    """A checksum of some values: of the first, middle and last chunks, unless all are at hand."""
    if isinstance(source, ArraySource):
        return source.origin()
    chunks = Tiling(source.layout.shape, source.layout.chunks)
    numbers = sorted({0, len(chunks) // 2, len(chunks) - 1} if len(chunks) else ())
    return f"{source.layout.shape}{source.layout.dtype}{[_checksum(source.peek(chunks[n])) for n in numbers]}"


def _checksum(array: Array) -> str:
    """Of the values alone: the padding of structured types and long doubles is arbitrary."""
    if array.dtype.names:
        return "".join(_checksum(array[name]) for name in array.dtype.names)
    if array.dtype.hasobject:
        return f"{zlib.crc32(repr(array.tolist()).encode()):08x}"
    dtype = {"g": "f8", "G": "c16"}.get(array.dtype.char, array.dtype)
    total = 0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for piece in np.nditer(array, flags, op_dtypes=[dtype], order="C", casting="unsafe", buffersize=1 << 16):
        total = zlib.crc32(np.asarray(piece).tobytes(), total)
    return f"{total:08x}"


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
        return f"{array.file.filename}::{array.name}" if isinstance(array, h5py.Dataset) else ""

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
