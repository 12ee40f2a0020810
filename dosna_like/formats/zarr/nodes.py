"""Users' Zarr arrays as sources. The `zarr` package parses them, and decodes what we do not."""

import contextlib
import dataclasses
import json
import os
import posixpath
import re
from typing import Any, Self

import numpy as np

from dosna_like._graph.arrays import check_chunk_size, check_only_grown, found_layout
from dosna_like._graph.chunked import ChunkedSource
from dosna_like._graph.locating import Located, stored_geometry
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, listing, suggestion
from dosna_like.base.geometry import Geometry, check_fits, reconciled
from dosna_like.base.grid import Array, Region, Tiling
from dosna_like.formats import cf
from dosna_like.formats.zarr import conventions
from dosna_like.formats.zarr.catalog import Catalog
from dosna_like.formats.zarr.chunks import Encoding, ZarrChunks
from dosna_like.formats.zarr.documents import DESCRIPTIONS, DOCUMENT, encoding_of
from dosna_like.formats.zarr.groups import chunks_of, is_node, open_node
from dosna_like.formats.zarr.stored import NOTE, StoredArray, is_stored
from dosna_like.formats.zarr.uploading import whole_draft
from dosna_like.formats.zarr.zipped import ZipBlobs
from dosna_like.io.blobs import Blobs, FolderBlobs
from dosna_like.io.coherence import Moment
from dosna_like.io.files import Folder
from dosna_like.io.s3.objects import Hidden, S3Blobs
from dosna_like.storage import Source, altered


def is_zarr(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in DESCRIPTIONS)


def _find_array(root: Blobs, key: str | None) -> tuple[Any, str]:
    """The array and its path. Its own description counts, since a consolidated copy may be stale."""
    found = conventions.search(root, key)
    own = root.at(found.path) if found.path else root
    array = open_node(own, None) if found.path and is_node(own) else found
    return _nested(array) if _has_unsaid_folders(own, array) else array, found.path


def _has_unsaid_folders(blobs: Blobs, array: Any) -> bool:
    """Before Zarr 2 had `dimension_separator`, a store could nest its chunks and not say so."""
    if array.metadata.zarr_format != 2 or array.ndim < 2 or array.metadata.dimension_separator == "/":
        return False
    if (blob := blobs.get(".zarray")) and json.loads(blob.data).get("dimension_separator"):
        return False
    with contextlib.suppress(PermissionError, FileNotFoundError), contextlib.ExitStack() as stack:
        if isinstance(blobs, S3Blobs | ZipBlobs):
            names: Any = (name.rstrip("/") for name in blobs.entries(whole=False))
        else:
            names = (entry.name for entry in stack.enter_context(os.scandir(blobs.url)))
        return "." not in next((name for name in names if re.fullmatch(r"\d[\d.]*", name)), ".")
    return False


def _nested(array: Any) -> Any:
    metadata = dataclasses.replace(array.metadata, dimension_separator="/")
    return type(array).from_dict(array.store_path, metadata.to_dict())


def open_zarr(root: Blobs, key: str | None, decode: bool = False) -> Source:
    """Without a key, a group must hold exactly one array, or a pyramid, whose finest level is meant."""
    blob = None
    with contextlib.suppress(Hidden):  # A folder is listed to prove a file absent, and it may be large.
        first = root.first_of([DOCUMENT] if isinstance(root, S3Blobs) else DESCRIPTIONS)
        blob = first[1] if first and first[0] == DOCUMENT else None
    if key is None and is_stored(blob):
        with contextlib.suppress(CorruptDataError):  # People copy our attribute to arrays of their own.
            return StoredArray(root, blob)
    if isinstance(root, S3Blobs) and (found := _in_a_pool(root, key, described=blob is not None)):
        return found
    try:
        return _meant(UsersArray(root, key, decode))
    except FileNotFoundError:
        if blob or not isinstance(root, S3Blobs):
            raise
        with contextlib.suppress(PermissionError):
            root = whole_draft(root) or root
    return _meant(UsersArray(root, key, decode))  # The job that was replacing it may have finished.


def _in_a_pool(root: S3Blobs, key: str | None, described: bool) -> StoredArray | None:
    """A dataset of a store, which is named as store/pool/name or by its pool and a key."""
    pool, name = (root, key) if described else (root.parent(), posixpath.basename(root.url))
    try:
        if pool is None or not (catalog := Catalog(pool)).exists():
            return None
    except PermissionError:  # The keys may give access to the array alone.
        return None
    datasets = (found := catalog.read()).datasets
    if name is None:
        raise ValueError(f"{pool.url} is a pool; add the name of a dataset: {listing(sorted(datasets))}")
    if name not in datasets:
        raise DatasetNotFoundError(f"{pool.url} has no dataset {name!r}{suggestion(name, sorted(datasets))}")
    staged = found.staged(datasets[name])
    return StoredArray(pool.at(datasets[name]), staged=pool.at(staged) if staged else None)


class UsersArray:
    """An array as the `zarr` package sees it, opened again when its description changes."""

    def __init__(self, root: Blobs, key: str | None, decode: bool, folder: Folder | None = None) -> None:
        self._root, self._key, self._decode, self.url = root, key, decode, root.url
        self._folder = folder or Folder(root.url) if isinstance(root, FolderBlobs) else None
        if folder:
            folder.check()
        array, path = _find_array(root, key)
        self.array, self.blobs, self.encoding = array, root.at(path), _encoding_of(array)
        self._name = ".zarray" if array.metadata.zarr_format == 2 else DOCUMENT
        self.tile = chunks_of(array)
        check_chunk_size(self.url, self.tile, array.dtype.itemsize)
        self.layout = found_layout(self.url, array.shape, array.dtype, self.tile, array.fill_value)
        self._checked, self._seen, self._text = Moment.now(), self._cached_status(), self._description()
        self._is_variable = conventions.is_variable(self.blobs, array)
        self.packing = (
            cf.Packing(array.dtype, self._stored_attrs(array)) if decode and self._is_variable else None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersArray, (self._root, self._key, self._decode, self._folder)

    def _stored_attrs(self, array: Any) -> dict[str, Any]:
        attrs = conventions.variable_attrs(array) if self._is_variable else array.attrs
        return {name: value for name, value in attrs.items() if name not in (NOTE, conventions.DIMENSIONS)}

    def attrs(self) -> dict[str, Any]:
        self.check_if_due()
        attrs = self._stored_attrs(self.array)
        return self.packing.attrs(attrs) if self.packing else attrs

    def _description(self) -> bytes | None:
        """None from the start if only a group's consolidated metadata describes the array."""
        blob = self.blobs.get(self._name)
        return blob.data if blob else None

    def _cached_status(self) -> object:
        """It costs no request, and changes once this client follows the name to another array."""
        with contextlib.suppress(OSError):
            status = self._folder and os.stat(f"{self.blobs.url}/{self._name}")
            return status and (status.st_ino, status.st_ctime_ns)
        return None

    def check(self) -> None:
        now, seen = Moment.now(), self.blobs.remote and self._cached_status()
        if self._folder:
            self._folder.check()
        if (text := self._description()) != self._text:
            self._open_again(text)
        self._checked, self._seen = now, seen

    def _open_again(self, text: bytes | None) -> None:
        if text is None:
            raise FileNotFoundError(f"{self.url} has been replaced or deleted since it was opened")
        array = _find_array(self._root, self._key)[0]
        check_only_grown(self.url, self.layout, array.shape, array.dtype)
        if _encoding_of(array) != self.encoding or repr(array.fill_value) != repr(self.array.fill_value):
            raise OSError(f"{self.url} has got other chunks or codecs since it was opened; open it again")
        old, new = ([repr(each.attrs.get(name)) for name in cf.PACKING] for each in (self.array, array))
        if self.packing and old != new:
            raise OSError(f"{self.url} has got another packing since it was opened; open it again")
        self.array, self._text = array, text

    def check_if_due(self) -> None:
        if (
            not self.blobs.remote
            or not self._checked.holds(eager=False)
            or self._cached_status() != self._seen
        ):
            self.check()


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
        return self.opened.attrs()

    def current_length(self) -> int:
        self.opened.check()
        return int(self.opened.array.shape[0])

    def at_length(self, length: int) -> Self:
        old = self.layout
        layout = found_layout("", (length, *old.shape[1:]), old.dtype, self.tiling.tile, old.fillvalue)
        return altered(self, layout=layout, tiling=Tiling(layout.shape, self.tiling.tile), _fetched={})

    def geometry(self) -> Geometry | None:
        ours, shape = stored_geometry(self), self.layout.shape
        own = conventions.geometry(self.opened.blobs, self.opened.array, shape)
        return reconciled(check_fits(own, shape), ours, shape)


class _Decoded(_OfAUser, ZarrChunks):
    def __init__(self, opened: UsersArray, encoding: Encoding) -> None:
        self.opened = opened
        ZarrChunks.__init__(self, opened.blobs, opened.layout, encoding)

    def check(self) -> None:
        self.opened.check()

    def check_source(self) -> None:
        self.opened.check_if_due()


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


def _meant(opened: UsersArray) -> Source:
    return cf.decoded(_opened(opened), opened.packing)
