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
