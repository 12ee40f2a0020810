"""The `zarr` backend of dosna_like: each dataset is a plain Zarr 3 array, in a folder or on S3."""

from dosna_like.io.blobs import is_s3
from dosna_like.io.s3.objects import Server
from dosna_like.storage import Ranks, Store
from dosna_like_zarr._in_folders import ZarrFolderStore
from dosna_like_zarr._on_s3 import S3Store

__all__ = ["open_store"]


def open_store(
    name: str,
    ranks: Ranks,
    *,
    readonly: bool,
    sync: bool | None,
    endpoint_url: str | None = None,
    anonymous: bool = False,
) -> Store:
    """Collective. `name` is a folder or an `s3://` URL."""
    server = Server(endpoint_url, anonymous)
    if is_s3(name):
        return S3Store(name, ranks, readonly=readonly, sync=sync, server=server)
    server.check_unused(name)
    return ZarrFolderStore(name, ranks, readonly=readonly, sync=sync)
