"""Opening Zarr's arrays and groups with the `zarr` package, and naming what it refuses."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, require
from dosna_like.base.grid import Shape
from dosna_like.formats.zarr.documents import DESCRIPTIONS
from dosna_like.formats.zarr.zipped import ZipBlobs
from dosna_like.io.blobs import Blobs
from dosna_like.io.s3.objects import S3Blobs

_UNSUPPORTED = re.compile(
    "Unknown (codec|chunk)|not available|No Zarr data type|not supported|disabled by default"
    "|must_understand|unexpected keyword"
)


def is_node(blobs: Blobs) -> bool:
    with contextlib.suppress(PermissionError):
        return bool(blobs.first_of(DESCRIPTIONS))
    return False


def open_node(root: Blobs, key: str | None) -> Any:
    """The array or the group at a key."""
    path, zarr = root.url, require("zarr", f"reading {root.url}")
    store: Any = path
    if isinstance(root, S3Blobs | ZipBlobs):
        from dosna_like.formats.zarr.s3_store import BucketStore

        store = BucketStore(root)
        if not root.first_of(DESCRIPTIONS):
            raise FileNotFoundError(f"there is no Zarr array or group at {path}; only Zarr is read from S3")
    with metadata_errors_named(path):
        node = zarr.open(store, mode="r")
        found = node if key is None else getattr(node, "get", lambda key: None)(key)
    if found is None:
        raise DatasetNotFoundError(f"{path} has no array or group {key!r}")
    return found


@contextlib.contextmanager
def metadata_errors_named(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        if "'pickle'" in str(error):
            raise TypeError(f"{path} holds pickled Python objects, which are never loaded") from None
        if _UNSUPPORTED.search(str(error)):
            raise OSError(
                f"{path} needs a codec, a type or an extension that zarr lacks; upgrade zarr, or install the "
                f"package that adds it: {error}"
            ) from None
        raise CorruptDataError(f"{path} has damaged Zarr metadata: {error}") from None


def chunks_of(array: Any) -> Shape:
    """Of a rectilinear grid, the longest along each axis."""
    try:
        return tuple(max(1, length) for length in array.chunks)
    except NotImplementedError:
        return tuple(max(1, 1, *lengths) for lengths in array.read_chunk_sizes)


def groups_above(blobs: Blobs) -> Iterator[tuple[Blobs, Any]]:
    """From the nearest on. A damaged one ends them, since it says nothing of what lies in it."""
    while (above := blobs.parent()) and is_node(above):
        try:
            yield (blobs := above), open_node(above, None)
        except CorruptDataError:
            return
