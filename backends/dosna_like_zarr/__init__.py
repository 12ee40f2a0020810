"""The `zarr` backend of dosna_like: each dataset is a plain Zarr 3 array, in a folder or on S3.

In a folder, a dataset is the array `store/pool/name`. On S3 its `url` changes with each collective write, but
`dn.open("s3://bucket/store/pool/name")` always finds the current one. It differs from the `hdf5` backend in
these ways:

- A chunk is always read whole, also if it is uncompressed. To write a part of one in a folder, it is locked
  and its file is replaced. On S3 it is fetched, merged and swapped, again if another writer came between.
- When another job replaces or deletes a dataset, its chunks go. Reading through an old handle then raises
  `FileNotFoundError`, and never gives the fill value or the new data. On S3, a write that raises for this
  reason may still be part of the new dataset.
- A chunk that was written and has since been deleted raises `CorruptDataError`, until it is written again
  whole. That is also so if another program has deleted it because it held only the fill value. After a write
  in place, this holds from the writer's next flush on. A chunk that lies in another's place goes unnoticed.
- With `mode="r"` and `dn.open`, a chunk from a server may be up to a second old, unless a collective call
  came between. If its folder is slow to list, a new chunk may seem absent for ten times as long as the
  listing takes.
- On S3, `cleanup` leaves a killed job's work until its lease has run out. `del_pool` leaves other objects,
  and an empty catalog. If it is killed it may leave chunks, which `cleanup` removes once the pool is made
  again. Spread tens of thousands of datasets over several pools.

Settings for S3
---------------

- `endpoint_url=` names the server. The default is AWS_ENDPOINT_URL, or else what AWS's files say.
- AWS_ACCESS_KEY_ID, AWS_PROFILE and so on give the keys and the region. They are looked up again when the
  server refuses them, so a file of keys may be renewed while a job runs. No message, `repr`, pickle or file
  holds them.
- AWS_CA_BUNDLE names the certificate of a site's own authority, for an `https://` server that no public one
  vouches for.
- AWS_MAX_ATTEMPTS says how often a request is sent, with growing pauses, after a time-out, a cut connection
  or a 5xx reply. The default is 9, and then an `OSError` names the URL. Throttled requests count only if this
  is set.
- DOSNA_LIKE_S3_TIMEOUT is the seconds of silence after which a request has failed. The default is 30.
- DOSNA_LIKE_S3_LEASE is the seconds of silence after which a job counts as dead. The default is 30.
- DOSNA_LIKE_SCRATCH names a folder that all ranks see, since scratch never goes to S3.

Servers for S3
--------------

Writing needs `If-Match` and `If-None-Match`. Each process tries both before its first write, and refuses a
server that ignores them. Some releases of Ceph match a tag only without its quotes, which that trial finds
out. A bucket with Object Lock gets the checksums that it asks for. Only MinIO has been tested, with a proxy
that gives the answers of Ceph and AWS.

Each read or write keeps up to 24 requests under way, whatever `threads` is. When a server throttles with
status 429 or 503, all threads of the process halve their common rate, and raise it again as requests succeed.
A request fails once it has been throttled for four times DOSNA_LIKE_S3_TIMEOUT.

A Zarr array can be read without the right `s3:ListBucket`. But AWS then answers alike for an absent chunk and
a forbidden one, so a chunk that was never written raises `PermissionError`, and a forbidden `.zattrs` counts
as absent.

Exporting to S3
---------------

An export to `s3://bucket/a.zarr` writes to `a.zarr/.draft-<id>`. The server then copies the chunks into
place, and the top `zarr.json` comes last, so the array appears whole or not at all. A URL that holds other
objects, a pool or a dataset is refused.

With `overwrite=True`, other programs find no array at the URL during that copy, and readers that have the old
one open may get an error or new values. `dn.open` finds the new array in the draft, also if the job was
killed then. A job that is paused during the copy for longer than its lease can still complete up to 128
copies or deletions when it wakes, so do not export to that URL meanwhile. A dataset of a store has none of
these limits.
"""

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
