"""Finding a user's Zarr arrays and groups, with the `zarr` package."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, listing, require, suggestion
from dosna_like.formats import ome_zarr
from dosna_like.io.blobs import Blobs
from dosna_like.io.s3.objects import S3Blobs

DESCRIPTIONS = ("zarr.json", ".zarray", ".zgroup")
_UNSUPPORTED = re.compile("Unknown codec|codec not available|No Zarr data type")


def is_zarr(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in DESCRIPTIONS)


def is_node(blobs: Blobs) -> bool:
    with contextlib.suppress(PermissionError):
        return any(map(blobs.get, DESCRIPTIONS))
    return False


def open_node(root: Blobs, key: str | None) -> Any:
    """The array or the group at a key."""
    path, zarr = root.url, require("zarr", f"reading {root.url}")
    store: Any = path
    if isinstance(root, S3Blobs):
        from dosna_like.formats.zarr.s3_store import BucketStore

        store = BucketStore(root)
        if not any(map(root.get, DESCRIPTIONS)):
            raise FileNotFoundError(f"there is no Zarr array or group at {path}; only Zarr is read from S3")
    with _metadata_errors_named(path):
        node = zarr.open(store, mode="r")
        found = node if key is None else getattr(node, "get", lambda key: None)(key)
    if found is None:
        raise DatasetNotFoundError(f"{path} has no array or group {key!r}")
    return found


def find_array(root: Blobs, key: str | None) -> tuple[Any, str]:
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
