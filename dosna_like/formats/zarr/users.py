"""Users' Zarr arrays, of version 2 and 3. The `zarr` package parses them, and decodes what we do not."""

import contextlib
import json
import posixpath
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from dosna_like._graph.chunked import ChunkedSource
from dosna_like._graph.layouts import check_chunk_size, check_only_grown, found_layout
from dosna_like._graph.locating import Located, stored_geometry
from dosna_like.base.copying import altered
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, listing, suggestion
from dosna_like.base.geometry import Dimension, Geometry, check_fits, from_dimensions
from dosna_like.base.grid import Array, Region, Tiling
from dosna_like.formats import ome_zarr
from dosna_like.formats.zarr import nodes
from dosna_like.formats.zarr.catalog import Catalog
from dosna_like.formats.zarr.chunks import ZarrChunks
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.encoding import Encoding, encoding_of
from dosna_like.formats.zarr.stored import NOTE, StoredArray, is_stored
from dosna_like.formats.zarr.uploading import whole_draft
from dosna_like.io.blobs import Blobs
from dosna_like.io.coherence import Moment
from dosna_like.io.files import Folder
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.storage import Source


def open_zarr(root: Blobs, key: str | None) -> Source:
    """Without a key, a group must hold exactly one array, or a pyramid, whose finest level is meant."""
    blob = root.get(DOCUMENT)
    if key is None and is_stored(blob):
        with contextlib.suppress(CorruptDataError):  # People copy our attribute to arrays of their own.
            return StoredArray(root, blob)
    if isinstance(root, S3Blobs) and (found := _in_a_pool(root, key, described=blob is not None)):
        return StoredArray(found)
    try:
        return _opened(UsersArray(root, key))
    except FileNotFoundError:
        if blob or not isinstance(root, S3Blobs):
            raise
        with contextlib.suppress(PermissionError):
            root = whole_draft(root) or root
    return _opened(UsersArray(root, key))  # The job that was replacing it may have finished.


def _in_a_pool(root: S3Blobs, key: str | None, described: bool) -> S3Blobs | None:
    """Where a dataset of a store lies, that is named as store/pool/name or by its pool and a key."""
    pool, name = (root, key) if described else (root.parent(), posixpath.basename(root.url))
    try:
        if pool is None or not (catalog := Catalog(pool)).exists():
            return None
    except PermissionError:  # The keys may give access to the array alone.
        return None
    datasets = catalog.read().datasets
    if name is None:
        raise ValueError(f"{pool.url} is a pool; add the name of a dataset: {listing(sorted(datasets))}")
    if name not in datasets:
        raise DatasetNotFoundError(f"{pool.url} has no dataset {name!r}{suggestion(name, sorted(datasets))}")
    return pool.at(datasets[name])


class UsersArray:
    """An array as the `zarr` package sees it, opened again when its description changes."""

    def __init__(self, root: Blobs, key: str | None, folder: Folder | None = None) -> None:
        self._root, self._key, self.url = root, key, root.url
        self._folder = None if isinstance(root, S3Blobs) else folder or Folder(root.url)
        if folder:
            folder.check()
        array, path = nodes.find_array(root, key)
        self.array, self.blobs, self.encoding = array, root.at(path), _encoding_of(array)
        self._name = ".zarray" if array.metadata.zarr_format == 2 else DOCUMENT
        check_chunk_size(self.url, array.chunks, array.dtype.itemsize)
        self.tile = tuple(max(1, n) for n in array.chunks)
        self.layout = found_layout(self.url, array.shape, array.dtype, self.tile, array.fill_value)
        self._text, self._checked = self._description(), Moment.now()

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersArray, (self._root, self._key, self._folder)

    def _description(self) -> bytes | None:
        """None from the start if only a group's consolidated metadata describes the array."""
        blob = self.blobs.get(self._name)
        return blob.data if blob else None

    def check(self) -> None:
        if self._folder:
            self._folder.check()
        self._checked = Moment.now()
        if (text := self._description()) == self._text:
            return
        if text is None:
            raise FileNotFoundError(f"{self.url} has been replaced or deleted since it was opened")
        array = nodes.find_array(self._root, self._key)[0]
        check_only_grown(self.url, self.layout, array.shape, array.dtype)
        if _encoding_of(array) != self.encoding or repr(array.fill_value) != repr(self.array.fill_value):
            raise OSError(f"{self.url} has got other chunks or codecs since it was opened; open it again")
        self.array, self._text = array, text

    def check_if_due(self) -> None:
        if not self.blobs.remote or not self._checked.holds(eager=False):
            self.check()

    def pyramids(self) -> Iterator[tuple[Any, str]]:
        """Those of the groups above the array, each with the array's path in it."""
        group = self.blobs.parent()
        while group and nodes.is_node(group):
            try:
                pyramid = ome_zarr.pyramid_in(nodes.open_node(group, None).attrs)
            except CorruptDataError:  # It says nothing of this array.
                return
            if pyramid:
                yield pyramid, posixpath.relpath(self.blobs.url, group.url)
            group = group.parent()


def _encoding_of(array: Any) -> Encoding | None:
    document = json.loads(json.dumps(array.metadata.to_dict() | {"fill_value": 0}, default=_plain))
    return encoding_of(document, array.dtype) if array.dtype.kind in "biufc" else None


def _plain(value: Any) -> Any:
    """Of the enumerations and the codecs in zarr's metadata."""
    return value.get_config() if hasattr(value, "get_config") else getattr(value, "value", str(value))


class _OfAUser(ChunkedSource, Located):
    """What both readers of a user's array have."""

    opened: UsersArray

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self.opened, self.layout.shape[:1])

    def origin(self) -> str:
        return self.opened.blobs.origin()

    def stamp(self) -> str:
        self.opened.check()
        return self.opened.blobs.stamp()

    def attrs(self) -> dict[str, Any]:
        self.opened.check_if_due()
        return {name: value for name, value in self.opened.array.attrs.items() if name != NOTE}

    def current_length(self) -> int:
        self.opened.check()
        return int(self.opened.array.shape[0])

    def at_length(self, length: int) -> Self:
        old = self.layout
        layout = found_layout("", (length, *old.shape[1:]), old.dtype, self.tiling.tile, old.fillvalue)
        return altered(self, layout=layout, tiling=Tiling(layout.shape, self.tiling.tile), _fetched={})

    def geometry(self) -> Geometry | None:
        if ours := stored_geometry(self):
            return ours
        for pyramid, path in self.opened.pyramids():
            if found := ome_zarr.read_geometry(pyramid, path):
                return check_fits(found, self.layout.shape)
        names = getattr(self.opened.array.metadata, "dimension_names", None)
        names = names or self.attrs().get("_ARRAY_DIMENSIONS") or ()
        return check_fits(from_dimensions([Dimension(name) for name in names]), self.layout.shape)


class _Decoded(_OfAUser, ZarrChunks):
    def __init__(self, opened: UsersArray, encoding: Encoding) -> None:
        self.opened = opened
        ZarrChunks.__init__(self, opened.blobs, opened.layout, encoding)

    def check(self) -> None:
        self.opened.check()

    def decoded(self, number: int, stored: bytes | None) -> Array:
        if self.in_flight > 1:
            self.opened.check_if_due()
        return super().decoded(number, stored)


class _ThroughZarr(_OfAUser):
    cacheable = False

    def __init__(self, opened: UsersArray) -> None:
        self.opened = opened
        super().__init__(opened.layout, opened.tile)

    def _read(self, region: Region) -> Array:
        self.opened.check_if_due()
        try:
            return np.asarray(self.opened.array[region], self.layout.dtype)
        except (ValueError, RuntimeError, EOFError) as error:
            raise CorruptDataError(f"cannot read {self.opened.url}: {error}") from None
        finally:
            self.opened.check()

    def decode(self, number: int, place: Any) -> Array:
        return self._read(self.tiling[number])

    def read_into(self, region: Region, out: Array) -> None:
        if self.cache.private:
            super().read_into(region, out)
        else:  # The library has a high cost per call.
            out[...] = self._read(region)


def _opened(opened: UsersArray, length: tuple[int, ...] = ()) -> Source:
    source = _Decoded(opened, opened.encoding) if opened.encoding else _ThroughZarr(opened)
    return source.at_length(*length) if length else source
