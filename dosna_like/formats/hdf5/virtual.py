"""Virtual datasets, resolved here because HDF5 answers a missing source with fill values."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np

from dosna_like._graph.chunked import Cached, through
from dosna_like._indexing import read
from dosna_like.base.errors import DatasetNotFoundError
from dosna_like.base.grid import Array, Region, Shape
from dosna_like.formats.hdf5.metadata import linked_path
from dosna_like.formats.hdf5.reader import dataset_layout
from dosna_like.storage import Source

Axes = list[range | Array]
"""A selection, as ascending coordinates on each axis."""


class _Link(NamedTuple):
    place: Axes
    origin: Callable[[Shape], Axes]
    """What is taken from a source of that shape."""
    file: str
    key: str


class VirtualSource(Source, Cached):
    """Opens each source when it is first needed."""

    def __init__(self, path: str, dataset: Any, open_source: Callable[[str, str], Source]) -> None:
        self._path, self._name = path, f"{dataset.name!r} in {path}"
        self.layout = dataset_layout(self._name, dataset, [])
        self._open, type_axes, shape = functools.cache(open_source), dataset.dtype.ndim, self.layout.shape
        self._mappings = [
            _Link(_axes(place, type_axes, self._name)(shape), _axes(origin, type_axes, self._name), file, key)
            for place, file, key, origin in dataset.virtual_sources()
            if place.get_select_type() != h5py.h5s.SEL_NONE
        ]
        bounds = [[(axis[0], axis[-1]) for axis in mapping.place] for mapping in self._mappings]
        self._bounds = np.array(bounds, np.int64).reshape(len(bounds), len(shape), 2)

    def _source(self, mapping: _Link) -> Source:
        name = mapping.file.replace("%%", "%")
        path = self._path if name == "." else linked_path(self._path, name, self._name, "HDF5_VDS_PREFIX")
        try:
            return self._open(path, mapping.key.replace("%%", "%"))
        except DatasetNotFoundError as error:
            raise OSError(f"a source of {self._name} is missing: {error}") from None

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = self.layout.fillvalue
        starts, stops = [part.start for part in region], [part.stop for part in region]
        near = ((self._bounds[..., 0] < stops) & (self._bounds[..., 1] >= starts)).all(axis=1)
        for mapping in (self._mappings[number] for number in np.flatnonzero(near)):
            wanted = [_overlap(axis, part) for axis, part in zip(mapping.place, region, strict=True)]
            if all(wanted):
                target = [
                    np.asarray(axis[span.start : span.stop]) - part.start
                    for axis, span, part in zip(mapping.place, wanted, region, strict=True)
                ]
                out[_outer(target)] = self._fetch(mapping, wanted).reshape([len(span) for span in wanted])

    def _fetch(self, mapping: _Link, wanted: list[range]) -> Array:
        """The two selections pair their elements in C order."""
        source = self._source(mapping)
        shape = source.layout.shape
        origin = mapping.origin(shape)
        sizes, origin_sizes = [len(axis) for axis in mapping.place], [len(axis) for axis in origin]
        fits = len(origin) == len(shape) and math.prod(sizes) == math.prod(origin_sizes)
        if not fits or any(axis[-1] >= length for axis, length in zip(origin, shape, strict=True)):
            raise OSError(f"{mapping.file}::{mapping.key} has shape {shape}, which does not fit {self._name}")
        if [n for n in sizes if n > 1] == [n for n in origin_sizes if n > 1]:
            spans = iter([span for span, size in zip(wanted, sizes, strict=True) if size > 1])
            picks = [next(spans) if len(axis) > 1 else range(1) for axis in origin]
            index = _outer([np.asarray(a[s.start : s.stop]) for a, s in zip(origin, picks, strict=True)])
        else:
            positions = np.unravel_index(np.ravel_multi_index(np.ix_(*wanted), sizes), origin_sizes)
            index = tuple(np.asarray(axis)[found] for axis, found in zip(origin, positions, strict=True))
        values = np.asarray(read(through(source, self.cache), index, 1))
        try:
            return _converted(values, self.layout.dtype)
        except TypeError:
            raise TypeError(
                f"{mapping.file}::{mapping.key} holds {values.dtype}, which HDF5 cannot convert to the "
                f"{self.layout.dtype} of {self._name}; open the source files"
            ) from None

    def stamp(self) -> str:
        stamps = []
        for mapping in self._mappings:
            try:
                stamps.append(self._source(mapping).stamp())
            except OSError:
                stamps.append(None)
        return str(stamps)


def _converted(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert by HDF5's rules, which clamp numbers and match fields by name."""
    if values.dtype == dtype:
        return values
    if values.dtype.hasobject or dtype.hasobject:
        raise TypeError
    buffer = np.zeros(values.size * max(values.itemsize, dtype.itemsize), np.uint8)
    np.ndarray(values.shape, values.dtype, buffer)[...] = values
    types = h5py.h5t.py_create(values.dtype), h5py.h5t.py_create(dtype)
    h5py.h5t.convert(*types, values.size, buffer, np.zeros_like(buffer))
    return np.ndarray(values.shape, dtype, buffer)


def _overlap(axis: range | Array, part: slice) -> range:
    """The positions along a selection that fall in `part`."""
    return range(bisect.bisect_left(axis, part.start), bisect.bisect_left(axis, part.stop))


def _outer(axes: list[Array]) -> tuple[Any, ...]:
    if all(axis[-1] - axis[0] + 1 == len(axis) for axis in axes):
        return tuple(slice(axis[0], axis[-1] + 1) for axis in axes)
    return np.ix_(*axes)


def _axes(space: Any, type_axes: int, name: str) -> Callable[[Shape], Axes]:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return lambda shape: [range(length) for length in shape]
    axes: Axes = []
    if space.is_regular_hyperslab():
        for start, stride, count, block in zip(*space.get_regular_hyperslab(), strict=True):
            if h5py.h5s.UNLIMITED in (count, block):
                raise ValueError(f"{name} is a virtual dataset of unlimited extent; open its source files")
            if count == 1 or block == stride:
                axes.append(range(start, start + count * block))
            else:
                axes.append(np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel())
    else:
        boxes = space.get_select_hyper_blocklist().astype(np.int64)
        for corners in boxes.transpose(2, 0, 1):
            axes.append(np.unique(np.concatenate([np.arange(low, high + 1) for low, high in corners])))
        if math.prod(map(len, axes)) != space.get_select_npoints():
            raise ValueError("a virtual dataset maps a selection that is no grid; open its source files")
    # The axes of an array type come last, and are taken whole.
    return lambda shape: axes + [range(length) for length in shape[len(axes) :]][:type_axes]
