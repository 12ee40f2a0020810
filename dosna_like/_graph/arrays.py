"""Sources over arrays of other libraries, and layouts for arrays that someone else has described."""

import math
import os
import sys
import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import (
    Array,
    Region,
    Shape,
    at,
    clip,
    contains,
    default_chunks,
    relative,
    size_text,
    with_axis,
)
from dosna_like.io.files import Folder, origin_of_file
from dosna_like.storage import Layout, Source

LARGEST_CHUNK = (1 << 32) - 1  # What HDF5 1.10 can store.


def found_layout(
    name: str,
    shape: Sequence[int],
    dtype: Any,
    chunks: Sequence[int] | None = None,
    fillvalue: Any = None,
    compression: str | None = None,
    level: int | None = None,
) -> Layout:
    """A layout from a file's header, which is refused if it claims what cannot be."""
    shape, dtype = tuple(int(length) for length in shape), np.dtype(dtype)
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize >= 1 << 62 or not dtype.itemsize:
        raise CorruptDataError(f"{name} claims an impossible array: shape {shape} of {dtype}")
    if chunks is None:
        chunks = default_chunks(shape, dtype.itemsize)
    elif len(chunks) != len(shape) or min(chunks, default=1) < 1:
        raise CorruptDataError(f"{name} claims chunks of {tuple(chunks)} for shape {shape}")
    fill = np.zeros((), dtype)
    if fillvalue is not None:
        fill[()] = fillvalue
    return Layout(shape, dtype, clip([int(n) for n in chunks], shape), fill[()], compression, level)


def check_chunk_size(name: str, tile: Sequence[int], itemsize: int) -> None:
    nbytes = math.prod(map(int, tile)) * itemsize
    if nbytes > LARGEST_CHUNK:
        raise CorruptDataError(f"{name} claims chunks of {size_text(nbytes)}; the limit is 4 GiB")


def check_stored(name: str, needed: int, present: int) -> None:
    if needed > present:
        raise CorruptDataError(
            f"{name} is truncated or damaged: its header claims {size_text(needed)}, "
            f"but the file holds {size_text(present)}"
        )


def check_only_grown(path: str, old: Layout, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Rows appended since are harmless; they stay out of sight until the file is opened again."""
    if dtype != old.dtype or shape[1:] != old.shape[1:] or shape[:1] < old.shape[:1]:
        raise OSError(
            f"{path} has changed from {old.shape} {old.dtype} to {shape} {dtype} since it was opened; "
            "open it again"
        )


class Windowed(Source):
    """A source of which one box lies in memory, in a buffer that may be larger.

    The buffer starts at the index `corner`. Along `axis` it is circular: its first plane follows its last.
    """

    box: Region
    buffer: Array
    corner: Shape
    axis = 0

    def places(self, region: Region) -> list[tuple[Region, Region]]:
        """The one or two parts of a region, each with its place in the buffer."""
        if not region:
            return [((), ())]
        axis, along = self.axis, region[self.axis]
        shifted = tuple([slice(a.start - b, a.stop - b) for a, b in zip(region, self.corner, strict=True)])
        first = shifted[axis].start % (planes := self.buffer.shape[axis])
        turn = min(along.stop, along.start + planes - first)
        runs = [(along.start, turn, first), (turn, along.stop, 0)][: 1 + (turn < along.stop)]
        return [
            (
                with_axis(region, axis, slice(start, stop)),
                with_axis(shifted, axis, slice(to, to + stop - start)),
            )
            for start, stop, to in runs
        ]

    def read_into(self, region: Region, out: Array) -> None:
        if not contains(self.box, region):
            out[...] = self.beyond(region)
            return
        for part, place in self.places(region):
            at(out, relative(part, region))[...] = at(self.buffer, place)

    def peek(self, region: Region) -> Array:
        if not contains(self.box, region):
            return self.beyond(region)
        places = self.places(region)
        return at(self.buffer, places[0][1]) if len(places) == 1 else super().peek(region)

    @abstractmethod
    def beyond(self, region: Region) -> Array:
        """The values of a region that the box does not contain."""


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
        origin = origin_of_file(os.fspath(root.filename))
        return origin and f"{origin} {array.ctypes.data - root.ctypes.data + root.offset} {array.strides}"


class SlicedSource(Source):
    """Anything with `shape`, `dtype` and slicing. It is read by one thread at a time."""

    def __init__(self, array: Any) -> None:
        self._array, self._lock = array, threading.Lock()
        own = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
        if not (isinstance(own, tuple) and len(own) == len(array.shape) and all(type(n) is int for n in own)):
            own = None
        self.decodes = own is not None
        dtype = array.dtype
        if hasattr(array, "set_auto_maskandscale") and all(array.shape):  # netCDF4 gives the packed type.
            dtype = np.asarray(array[(slice(1),) * len(array.shape)]).dtype
        self.layout = found_layout("the array", array.shape, dtype, own)

    def __reduce__(self) -> tuple[Any, ...]:
        return SlicedSource, (self._array,)

    def read_into(self, region: Region, out: Array) -> None:
        with self._lock:
            part = np.asanyarray(self._array[region])
        slicing = f"slicing the {type(self._array).__name__} gave"
        if part.shape != out.shape:
            raise ValueError(f"{slicing} shape {part.shape} where {out.shape} was asked for")
        with np.errstate(invalid="ignore"):
            out[...] = values = np.asarray(part)
        is_inexact = out.dtype.kind in "fc"
        if np.ma.is_masked(part):
            if not is_inexact:
                raise TypeError(
                    f"{slicing} masked cells, which {out.dtype} cannot mark; use dn.open on its file"
                )
            out[np.ma.getmaskarray(part)] = np.nan
        fits = np.can_cast(values.dtype, out.dtype, "same_kind" if is_inexact else "safe")
        if not fits and not np.array_equal(out, values):
            raise TypeError(f"{slicing} {values.dtype} values that its dtype, {out.dtype}, cannot hold")

    def origin(self) -> str:
        array = self._array
        if isinstance(array, h5py.Dataset):  # One that is open for writing may hold changes in memory.
            file = array.file
            plain = file.mode == "r" and file.driver == "sec2" and array.name
            origin = origin_of_file(file.filename, file.id.get_vfd_handle()) if plain else ""
            return origin and f"{origin}::{array.name}"
        folder = _zarr_folder(array)
        return folder.origin if folder else ""

    def stamp(self) -> str | None:
        folder = _zarr_folder(self._array)
        return folder.stamp() if folder else None

    def attrs(self) -> dict[str, Any]:
        attrs = getattr(self._array, "attrs", None)
        return dict(attrs) if isinstance(attrs, Mapping) else {}

    def attr(self, name: str) -> Any:
        attrs = getattr(self._array, "attrs", None)
        return (attrs if isinstance(attrs, Mapping) else {})[name]


def _zarr_folder(array: Any) -> Folder | None:
    """Where an array of the `zarr` package lies, if it is one and lies in a folder."""
    zarr = sys.modules.get("zarr")
    if zarr and isinstance(array, zarr.Array) and type(array.store).__name__ == "LocalStore":
        return Folder(os.path.join(array.store.root, array.path))
    return None


class HeldByOne(Source):
    """An array that only one rank holds. It looks the same on all, so that they plan alike."""

    def __init__(self, layout: Layout, decodes: bool, source: Source | None = None) -> None:
        self.layout, self.decodes, self._source = layout, decodes, source

    def read_into(self, region: Region, out: Array) -> None:
        assert self._source, "only the root rank holds this data"
        self._source.read_into(region, out)

    def peek(self, region: Region) -> Array:
        return self._source.peek(region) if self._source else super().peek(region)


def wrap_array(array: Any) -> Source:
    """A source over an array-like, or over anything that NumPy converts."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled(value) instead")
    if not isinstance(array, np.ndarray | np.generic) and is_sliceable(array):
        return SlicedSource(array)
    return ArraySource(np.asarray(array))


def is_sliceable(array: Any) -> bool:
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")) or hasattr(array, "iloc"):
        return False
    try:
        np.dtype(array.dtype)
    except TypeError:  # A tensor, say, which NumPy converts without a copy.
        return False
    return True
