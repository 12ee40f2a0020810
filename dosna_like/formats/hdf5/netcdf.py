"""What netCDF-4 adds to HDF5: a variable is as long as its dimensions, and some attributes are its own."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dosna_like._graph.chunked import Cached, through
from dosna_like.base.grid import Array, Region, Shape, at, clip, extent, whole
from dosna_like.formats import cf
from dosna_like.formats.hdf5.dimension_scales import (
    DIMENSION_ID,
    DIMENSION_IDS,
    is_bare_dimension,
    is_scale,
    scales_of,
)
from dosna_like.storage import Source

NOT_A_COORDINATE = "_nc4_non_coord_"
"""It starts the name of a variable that is named like a dimension, but is not its coordinates."""
MARK = {"_NCProperties": np.bytes_(f"version=2,hdf5={h5py.version.hdf5_version}")}
_MARKS = *MARK, "_nc3_strict"
_OWN_ATTRS = {*_MARKS, DIMENSION_ID, DIMENSION_IDS, "DIMENSION_LIST", "REFERENCE_LIST"}
_DEFAULT_FILLS = {"i1": -127, "i2": -32767, "i4": 1 - 2**31, "i8": 2 - 2**63, "f4": 15 * 2.0**119}
_DEFAULT_FILLS |= {"u1": 255, "u2": 65535, "u4": 2**32 - 1, "u8": 2**64 - 2, "f8": 15 * 2.0**119}


def is_variable(dataset: Any, path: str) -> bool:
    """Files from before 2016 have no mark at their root, and those from before 2010 none at all."""
    if any(h5py.h5a.exists(dataset.id, mark.encode(), obj_name=b"/") for mark in _MARKS):
        return True
    if "DIMENSION_LIST" not in dataset.attrs and not is_scale(dataset):
        return False
    with contextlib.suppress(RuntimeError, ValueError, KeyError):  # Its scales may have been deleted.
        scales = [scale for scale in scales_of(dataset) if scale is not None]
        return path.lower().endswith((".nc", ".nc4")) or any(DIMENSION_ID in each.attrs for each in scales)
    return False


def without_own(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Without the attributes that tie a variable to its file."""
    of_scale = {"CLASS", "NAME"} if "DIMENSION_SCALE" in str(attrs.get("CLASS")) else set()
    return {name: value for name, value in attrs.items() if name not in _OWN_ATTRS | of_scale}


def full_shape(dataset: Any) -> Shape:
    """HDF5 has only the records that were written. An unlimited dimension is as long as its longest user."""
    shape = list(dataset.shape)
    if None not in dataset.maxshape:
        return tuple(shape)
    for place, scale in enumerate(scales_of(dataset)):
        if scale is None or dataset.maxshape[place] is not None:
            continue
        shape[place] = max(shape[place], 0 if is_bare_dimension(scale) else len(scale))
        for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
            with contextlib.suppress(ValueError, LookupError):  # That variable has been deleted.
                shape[place] = max(shape[place], h5py.h5r.dereference(reference, scale.id).shape[axis])
    return tuple(shape)


def padded(reader: Source, dataset: Any, attrs: cf.Attrs) -> Source:
    """The reader of a variable, with the fill value in the records that were never written."""
    like = reader.layout
    if (shape := full_shape(dataset) + like.shape[dataset.ndim :]) == like.shape:
        return reader
    fill = like.fillvalue
    if like.dtype.hasobject:
        fill = b""
    elif dataset.id.get_create_plist().fill_value_defined() != h5py.h5d.FILL_VALUE_USER_DEFINED:
        fill = _DEFAULT_FILLS.get(like.dtype.str[1:], fill)
    return _Padded(reader, shape, dataset.chunks, cf.for_readers(attrs, like.dtype).get(cf.FILL, fill))


class _Padded(Source, Cached):
    def __init__(self, stored: Source, shape: Shape, chunks: Shape, fill: Any) -> None:
        self._stored, self._fill, self.decodes = stored, fill, stored.decodes
        chunks = clip(chunks + shape[len(chunks) :], shape)
        self.layout = dataclasses.replace(stored.layout, shape=shape, chunks=chunks)

    def read_into(self, region: Region, out: Array) -> None:
        sides = zip(region, self._stored.layout.shape, strict=True)
        inside = tuple(slice(part.start, max(part.start, min(part.stop, length))) for part, length in sides)
        if inside != region:
            out[...] = self._fill
        if all(extent(inside)):
            through(self._stored, self.cache).read_into(inside, at(out, whole(extent(inside))))


def stored_type(dtype: np.dtype[Any], name: str = "") -> np.dtype[Any]:
    """The type in which netCDF holds another."""
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"netCDF cannot hold the type {dtype} of {name!r}; .h5 and .zarr can")
    return np.dtype({"b1": "i1", "f2": "f4"}.get(dtype.str[1:], dtype.str[1:]))


def attr_value(value: Any) -> Any:
    """As netCDF holds it: text, or one axis of real numbers or texts. None if it cannot."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if isinstance(value, str):
        return np.bytes_(value.encode(errors="replace"))
    with contextlib.suppress(ValueError):
        array = np.asarray(value).ravel() if np.ndim(value) else np.asarray(value)
        if array.dtype.kind in "biuf" and array.dtype.char != "g":
            return array.astype(stored_type(array.dtype))
        if array.ndim and all(isinstance(each, str | bytes) for each in array.tolist()):
            return np.array([attr_value(each).decode() for each in array.tolist()], object)
    return None
