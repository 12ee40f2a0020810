"""Zarr arrays of version 2 and 3, read through the `zarr` package."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from dosna_like._errors import CorruptDataError, DatasetNotFoundError, listing, require, suggestion
from dosna_like._formats.chunked import ChunkedSource, current_cache
from dosna_like._formats.layouts import check_chunk_size, found_layout
from dosna_like._grid import Array, Region

_UNSUPPORTED = re.compile("Unknown codec|codec not available|No Zarr data type")


def is_zarr(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("zarr.json", ".zarray", ".zgroup"))


class ZarrSource(ChunkedSource):
    """Without a key, a group must hold exactly one array."""

    cacheable = False

    def __init__(self, path: str, key: str | None) -> None:
        self._path, self._key = os.path.abspath(path), key
        self._array = array = _find(self._path, key)
        check_chunk_size(path, array.chunks, array.dtype.itemsize)
        super().__init__(
            found_layout(path, array.shape, array.dtype, [max(1, n) for n in array.chunks], array.fill_value)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrSource, (self._path, self._key)

    def _read(self, region: Region) -> Array:
        try:
            return np.asarray(self._array[region], self.layout.dtype)
        except (ValueError, RuntimeError, EOFError) as error:
            raise CorruptDataError(f"cannot read {self._path}: {error}") from None

    def decode(self, number: int, place: Any) -> Array:
        return self._read(self.tiling[number])

    def read_into(self, region: Region, out: Array) -> None:
        if current_cache.get().private:
            super().read_into(region, out)
        else:  # The library has a high cost per call.
            out[...] = self._read(region)

    def origin(self) -> str:
        return f"{self._path}::{self._key}"

    def attrs(self) -> dict[str, Any]:
        return dict(self._array.attrs)


def _find(path: str, key: str | None) -> Any:
    zarr = require("zarr", f"reading {path}")
    with _metadata_errors_named(path):
        node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        if key is not None:
            raise ValueError(f"{path} holds one array and has no keys; leave out the key {key!r}")
        return node
    with _metadata_errors_named(path):
        if key is not None and isinstance(found := node.get(key), zarr.Array):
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
