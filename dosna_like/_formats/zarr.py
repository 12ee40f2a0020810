"""Zarr arrays of version 2 and 3, read through the `zarr` package."""

import contextlib
import itertools
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from dosna_like._errors import CorruptDataError, DatasetNotFoundError, listing, require, suggestion
from dosna_like._formats import ome_zarr
from dosna_like._geometry import Dimension, Geometry, check_fits, from_dimensions
from dosna_like._grid import Array, Region
from dosna_like._sources.chunked import ChunkCache, ChunkedSource
from dosna_like._sources.layouts import check_chunk_size, check_only_grown, found_layout
from dosna_like._sources.locating import Located, stored_geometry
from dosna_like._system.files import Folder
from dosna_like.storage import Source

_UNSUPPORTED = re.compile("Unknown codec|codec not available|No Zarr data type")


def is_zarr(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("zarr.json", ".zarray", ".zgroup"))


class ZarrSource(ChunkedSource, Located):
    """Without a key, a group must hold exactly one array, or a pyramid, whose finest level is meant."""

    cacheable = False

    def __init__(self, folder: Folder, key: str | None) -> None:
        folder.check()
        self._folder, self._key = folder, key
        self._array = array = _find(folder.path, key)
        self._place = os.path.join(folder.path, array.path)
        self._description = os.path.join(
            self._place, ".zarray" if array.metadata.zarr_format == 2 else "zarr.json"
        )
        self._described: object = None
        check_chunk_size(folder.path, array.chunks, array.dtype.itemsize)
        chunks = [max(1, n) for n in array.chunks]
        super().__init__(found_layout(folder.path, array.shape, array.dtype, chunks, array.fill_value))

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrSource, (self._folder, self._key)

    def _current(self) -> Any:
        """The array, opened again if its description has changed: that says how to decode the chunks."""
        self._folder.check()
        status = os.stat(self._description)
        if (state := (status.st_ino, status.st_size, status.st_ctime_ns)) != self._described:
            array = _find(self._folder.path, self._key)
            check_only_grown(self._folder.path, self.layout, array.shape, array.dtype)
            self._array, self._described = array, state
        return self._array

    def through(self, cache: ChunkCache) -> Source:
        self._current()  # The copy then need not open it again.
        return super().through(cache)

    def _read(self, region: Region) -> Array:
        array = self._current()
        try:
            return np.asarray(array[region], self.layout.dtype)
        except (ValueError, RuntimeError, EOFError) as error:
            raise CorruptDataError(f"cannot read {self._folder.path}: {error}") from None
        finally:
            self._folder.check()

    def decode(self, number: int, place: Any) -> Array:
        return self._read(self.tiling[number])

    def read_into(self, region: Region, out: Array) -> None:
        if self.cache.private:
            super().read_into(region, out)
        else:  # The library has a high cost per call.
            out[...] = self._read(region)

    def origin(self) -> str:
        return f"{self._folder.origin}::{self._array.path}"

    def stamp(self) -> str:
        self._folder.check()
        return Folder(self._place).stamp()

    def geometry(self) -> Geometry | None:
        if ours := stored_geometry(self):
            return ours
        place = pathlib.Path(self._place)
        for group in itertools.takewhile(is_zarr, map(str, place.parents)):
            pyramid = ome_zarr.pyramid_in(open_node(group, None).attrs)
            if pyramid and (found := ome_zarr.read_geometry(pyramid, str(place.relative_to(group)))):
                return check_fits(found, self.layout.shape)
        names = getattr(self._array.metadata, "dimension_names", None) or self.attrs().get(
            "_ARRAY_DIMENSIONS"
        )
        return check_fits(from_dimensions([Dimension(name) for name in names or ()]), self.layout.shape)

    def attrs(self) -> dict[str, Any]:
        return dict(self._current().attrs)


def open_node(path: str, key: str | None) -> Any:
    """The array or the group at a key."""
    with _metadata_errors_named(path):
        node = require("zarr", f"reading {path}").open(path, mode="r")
        found = node if key is None else getattr(node, "get", lambda key: None)(key)
    if found is None:
        raise DatasetNotFoundError(f"{path} has no array or group {key!r}")
    return found


def _find(path: str, key: str | None) -> Any:
    zarr, node = require("zarr", f"reading {path}"), open_node(path, None)
    if isinstance(node, zarr.Array):
        if key is not None:
            raise ValueError(f"{path} holds one array and has no keys; leave out the key {key!r}")
        return node
    with _metadata_errors_named(path):
        found = node if key is None else node.get(key)
        if isinstance(found, zarr.Group) and (pyramid := ome_zarr.pyramid_in(found.attrs)):
            found = found.get(pyramid["datasets"][0]["path"])
        if isinstance(found, zarr.Array):
            return found
        members = dict(node.members(max_depth=None))
    arrays = {name: members[name] for name in sorted(members) if isinstance(members[name], zarr.Array)}
    if key is not None or not arrays:
        raise DatasetNotFoundError(f"{path} has no array {key or '/'!r}{suggestion(key, arrays)}")
    if len(arrays) > 1:
        raise ValueError(f"{path} has {len(arrays)} arrays; give one as the key: {listing(arrays, 20)}")
    return next(iter(arrays.values()))


@contextlib.contextmanager
def _metadata_errors_named(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        if "'pickle'" in str(error):
            raise TypeError(f"{path} holds pickled Python objects, which are never loaded") from None
        if _UNSUPPORTED.search(str(error)):
            raise OSError(
                f"{path} needs a codec or type that zarr lacks; install the package that adds it: {error}"
            ) from None
        raise CorruptDataError(f"{path} has damaged Zarr metadata: {error}") from None
