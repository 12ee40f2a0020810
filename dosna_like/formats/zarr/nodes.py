"""Users' Zarr arrays and groups. The `zarr` package parses them, and decodes what we do not."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from dosna_like._graph.arrays import check_chunk_size, check_only_grown, found_layout
from dosna_like._graph.chunked import ChunkedSource
from dosna_like._graph.locating import Located, stored_geometry
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, listing, require, suggestion
from dosna_like.base.geometry import Dimension, Geometry, check_fits, from_dimensions
from dosna_like.base.grid import Array, Region, Tiling
from dosna_like.formats.units import long_name
from dosna_like.formats.zarr.catalog import Catalog
from dosna_like.formats.zarr.chunks import Encoding, ZarrChunks
from dosna_like.formats.zarr.documents import DESCRIPTIONS, DOCUMENT, encoding_of
from dosna_like.formats.zarr.stored import NOTE, StoredArray, is_stored
from dosna_like.formats.zarr.uploading import whole_draft
from dosna_like.io.blobs import Blobs
from dosna_like.io.coherence import Moment
from dosna_like.io.files import Folder
from dosna_like.io.s3.objects import Hidden, S3Blobs
from dosna_like.storage import Source, altered

_UNSUPPORTED = re.compile("Unknown codec|codec not available|No Zarr data type")


def is_zarr(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in DESCRIPTIONS)


def is_node(blobs: Blobs) -> bool:
    with contextlib.suppress(PermissionError):
        return bool(blobs.first_of(DESCRIPTIONS))
    return False


def open_node(root: Blobs, key: str | None) -> Any:
    """The array or the group at a key."""
    path, zarr = root.url, require("zarr", f"reading {root.url}")
    store: Any = path
    if isinstance(root, S3Blobs):
        from dosna_like.formats.zarr.s3_store import BucketStore

        store = BucketStore(root)
        if not root.first_of(DESCRIPTIONS):
            raise FileNotFoundError(f"there is no Zarr array or group at {path}; only Zarr is read from S3")
    with _metadata_errors_named(path):
        node = zarr.open(store, mode="r")
        found = node if key is None else getattr(node, "get", lambda key: None)(key)
    if found is None:
        raise DatasetNotFoundError(f"{path} has no array or group {key!r}")
    return found


def _find_array(root: Blobs, key: str | None) -> tuple[Any, str]:
    """The array and its path. Its own description counts, since a consolidated copy may be stale."""
    array = _search(root, key)
    return open_node(own, None) if array.path and is_node(own := root.at(array.path)) else array, array.path


def _search(root: Blobs, key: str | None) -> Any:
    path, zarr, node = root.url, require("zarr", f"reading {root.url}"), open_node(root, None)
    if isinstance(node, zarr.Array):
        if key is not None:
            raise ValueError(f"{path} holds one array and has no keys; leave out the key {key!r}")
        return node
    with _metadata_errors_named(path):
        found = node if key is None else node.get(key)
        if isinstance(found, zarr.Group) and (pyramid := _pyramid_in(found.attrs)):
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


def open_zarr(root: Blobs, key: str | None) -> Source:
    """Without a key, a group must hold exactly one array, or a pyramid, whose finest level is meant."""
    blob = None
    with contextlib.suppress(Hidden):  # A folder is listed to prove a file absent, and it may be large.
        first = root.first_of([DOCUMENT] if isinstance(root, S3Blobs) else DESCRIPTIONS)
        blob = first[1] if first and first[0] == DOCUMENT else None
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
        array, path = _find_array(root, key)
        self.array, self.blobs, self.encoding = array, root.at(path), _encoding_of(array)
        self._name = ".zarray" if array.metadata.zarr_format == 2 else DOCUMENT
        check_chunk_size(self.url, array.chunks, array.dtype.itemsize)
        self.tile = tuple(max(1, n) for n in array.chunks)
        self.layout = found_layout(self.url, array.shape, array.dtype, self.tile, array.fill_value)
        self._checked, self._seen, self._text = Moment.now(), self._cached_status(), self._description()

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersArray, (self._root, self._key, self._folder)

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
        self.array, self._text = array, text

    def check_if_due(self) -> None:
        if (
            not self.blobs.remote
            or not self._checked.holds(eager=False)
            or self._cached_status() != self._seen
        ):
            self.check()


def _pyramid_in(attrs: Mapping[str, Any]) -> Any:
    """The first of an OME-Zarr group's multiscale images, or None."""
    listed = (attrs["ome"] if isinstance(attrs.get("ome"), dict) else attrs).get("multiscales")
    first = listed[0] if isinstance(listed, list) and listed else None
    return first if isinstance(first, dict) and first.get("datasets") else None


def _pyramid_geometry(array: Blobs) -> Geometry | None:
    """From the nearest of the groups above an array that has it as a level."""
    group, found = array.parent(), None
    with contextlib.suppress(CorruptDataError):  # A damaged group says nothing of this array.
        while not found and group and is_node(group):
            pyramid = _pyramid_in(open_node(group, None).attrs)
            found = pyramid and _level_geometry(pyramid, posixpath.relpath(array.url, group.url))
            group = group.parent()
    return found


def _level_geometry(pyramid: Any, path: str) -> Geometry | None:
    """Of the level at this path."""
    level = next((each for each in pyramid["datasets"] if each["path"] == path), None)
    if level is None or "axes" not in pyramid:
        return None
    listed = [{"name": axis} if isinstance(axis, str) else axis for axis in pyramid["axes"]]
    scale, offset = np.ones(len(listed)), np.zeros(len(listed))
    for step in (*level.get("coordinateTransformations", ()), *pyramid.get("coordinateTransformations", ())):
        factor = step["scale"] if step["type"] == "scale" else 1
        shift = step["translation"] if step["type"] == "translation" else 0
        scale, offset = scale * factor, offset * factor + shift
    axes = []
    for axis, step, start in zip(listed, scale, offset, strict=True):
        located = Dimension(axis["name"], step, start, long_name(axis.get("unit")))
        axes.append(Dimension(axis["name"]) if axis.get("type") == "channel" else located)
    return from_dimensions(axes)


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
        found = stored_geometry(self) or _pyramid_geometry(self.opened.blobs) or self._named_axes()
        return check_fits(found, self.layout.shape)

    def _named_axes(self) -> Geometry | None:
        names = getattr(self.opened.array.metadata, "dimension_names", None)
        return from_dimensions(list(map(Dimension, names or self.attrs().get("_ARRAY_DIMENSIONS") or ())))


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
