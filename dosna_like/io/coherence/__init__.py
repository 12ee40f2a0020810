"""Making a network file system coherent. No other code knows how.

Of a file system that is not local we assume only that each client caches data, lengths and names, and
writes back whole pages; that what a client wrote is on the server after `fsync`; and that listing a folder
past the cache renews its names, and `fsync` and then `statx` a file's length. Known clients need less.
On a local file system, all of this costs nothing.

- `mounts` tells the two apart.
- `moments` says for how long an answer of the server holds.
- `names` looks names up afresh, and makes folders that other hosts may be making too.
- `descriptors` see what other hosts have flushed. Those for readers keep the cache until the file changes.
- `folders` opens many files that are each read once.
- `joint` lets all ranks fill a new file with no lock, and `extents` lets them append to it.

Asking the server
-----------------

A sync or a listing loads the server, so readers ask about a file in a cheaper way where one is known.

- On NFS, Lustre, GPFS and CephFS, they call `statx` with `AT_STATX_FORCE_SYNC`. Only NFS has been tested.
- GlusterFS's process has a cache that `statx` does not pass. A seek for a hole passes it, and a direct read
  of a file over 64 KiB renews it. The times of a smaller file need `fsync`.
- On any other, they call `fsync` and then `statx`. A folder of chunks is also listed, once for many of them.

The method of each operation
----------------------------

- In a collective write, a rank writes whole pages itself, and sends the parts on the borders of its share to
  rank 0. So no page is written by two hosts.
- For compressed data, hosts cannot agree on a file's length, so the end is kept as the name of an empty file.
  A rank claims whole pages by renaming that, and writes its chunks straight into them. It first collects 4
  MiB, unless the job may be resumed. Rank 0 checks at the end that no two claims overlap.
- A rank writes each page of 1,024 entries of the chunk index whose chunks are all its own. Its other entries
  go to rank 0, as do all in a job that was resumed.
- A write in place locks its chunks and any that share their last page, and opens the file inside the lock. It
  reads past the cache, since the kernel keeps pages that another reader is using. It writes with `O_DSYNC`,
  so that a killed writer's bytes cannot arrive after its lock is freed.
- Writers count their changes in the length of the sidecar. A reader keeps its cache while that count stands,
  and reads with `O_DIRECT` for two seconds after it moves.
- A chunk of Zarr is opened with `O_DIRECT`, and the server is asked whether the file still has a name. Its
  folder is listed only if a chunk seems absent or replaced, or if the folder has just changed. One listing
  answers for all absent chunks. A writer always lists.
- For small reads, an uncompressed chunk that is read across is fetched whole, with up to four at a time, and
  kept while the count stands. A loader of one rank that will read most of a dataset fetches it in long
  stretches, if it fits in memory.
- To find a name, the folder is listed, since a client remembers both names that are gone and the absence of
  new ones. The client's own listing is dropped until the folder has been quiet for two seconds, as NFS misses
  changes within one tick of the server's clock. A name that is listed and still cannot be opened is forgotten
  by trying to create it.
- NFS keeps a removed file that is open under a hidden name, so its folder cannot go. A new dataset is
  therefore opened again by its final name, and a file leaves a folder before both are removed.
- GlusterFS undoes a `mkdir` during which another host looks the name up, and answers that the name exists. So
  that answer is checked against a listing, and the call is repeated.

The requests of a small change
------------------------------

These are for one cell or one row of an HDF5 dataset, as Linux's client counts them on NFS 4.2.
`scripts/test-nfs` checks the totals.

                                                                    Uncompressed    Compressed
                                                                    Write  Append   Write  Append
    Opening and closing the sidecar, and the file inside its locks      6       6       6       6
    Locking and releasing the gate, the chunks and the metadata        11       7      11       7
    Checking names, and the lengths that each lock makes doubtful      10       6      11       8
    Listing, as the dataset may have been deleted during the wait       1       1       1       1
    Reading the superblock, redo record, index and old chunk            4       5       7       5
    Writing data, the redo record and its patches, and free places      1       4       6       7
    Lengthening the sidecar, also before a redo record                  1       2       2       2
    All                                                                34      31      44      36
"""

# ruff: noqa: F401
# mypy: implicit-reexport
from dosna_like.io.coherence.descriptors import (
    continue_count,
    count_change,
    flush_path,
    open_current,
    open_watched,
    sidecar_path,
    was_beside,
)
from dosna_like.io.coherence.extents import Extents
from dosna_like.io.coherence.folders import FolderReader
from dosna_like.io.coherence.joint import JointFile
from dosna_like.io.coherence.moments import Moment, new_call, new_read, new_write
from dosna_like.io.coherence.mounts import (
    PAGE,
    agree_on_remote,
    announce_client,
    file_system,
    is_remote,
    keeps_locks_local,
    notice_clients,
)
from dosna_like.io.coherence.names import (
    GONE,
    existed_lately,
    exists,
    is_among,
    is_folder,
    is_unlinked,
    listdir,
    make_folder,
    make_folders,
    names_beside,
    renew_names,
    renew_names_if_due,
)
