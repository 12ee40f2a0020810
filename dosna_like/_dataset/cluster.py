"""Clusters: a store, and the ranks that are connected to it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from dosna_like._dataset import arguments
from dosna_like._dataset.pool import Pool
from dosna_like._dataset.session import Session
from dosna_like._execute.target import store_type
from dosna_like.base import host
from dosna_like.base.errors import AlreadyExistsError, PoolNotFoundError, suggestion
from dosna_like.formats.folder_store import backend_at
from dosna_like.io.blobs import is_s3, refuse_keys


class Cluster(Mapping[str, Pool], contextlib.AbstractContextManager["Cluster"]):
    """A read-only mapping of pools, sorted by name. Creating it connects, and is collective.

    Args:
        name: A folder for the backends "hdf5" and "zarr", or a label for "memory". A URL such as
            "s3://bucket/prefix" implies "zarr".
        backend: The default is that of an existing store, and else "hdf5".
        mode: "a" to read and write, or "r" only to read.
        comm: An mpi4py communicator, a torch process group, "mpi" or "torch" for their default ranks, or
            "self" for this process alone. The default is what DOSNA_LIKE_COMM names, or else the launcher's
            ranks: MPI's, or torch's under torchrun and Lightning.
        threads: For each rank. The default shares a host's cores among its ranks.
        memory: What a rank may use in a collective call, in bytes or as text such as "8GiB". The default is
            DOSNA_LIKE_MEMORY, or else half of the rank's share of what is free. No result depends on it.
            A process keeps 128 MiB of chunks for small reads, or a quarter of this if that is more.
        sync: By default, all that was written before a collective call, `flush` or `close` returns outlasts
            a power cut, and a cut damages nothing. With True, so does every write once it returns. False
            never waits for the disk, which suits scratch work.
        progress: Whether to show the progress of long work. The default is a bar at a terminal, and under a
            launcher a line every half minute.
        options: For the backend. On S3, `endpoint_url` names the server, and `anonymous=True` uses no keys.
            All else comes from the usual AWS variables and files.

    Leaving a `with` block closes the cluster, and its handles raise afterwards. It shows only the datasets of
    its own backend. Datasets of "hdf5" and "zarr" pickle, for forked and spawned workers.

    Waiting for the disk
    --------------------

    By default a collective call waits once, and the commit of a writer or of `Pool.store` a few times. A
    write in place waits where order matters: up to four times for an append or for compressed data in HDF5,
    once for each chunk in Zarr, and once to clear the checksums of the chunks that it is the first to change.

    Memory
    ------

    `memory` does not include the interpreter, and is at least 16 MiB. Up to half of it may hold results that
    all ranks read, and up to an eighth is the cache of chunks. Fewer threads work if their blocks would not
    fit. Blocks of a copy or a filter shrink to fit, or to keep all threads busy. Those of a map or reduction
    never change, since the bits of a sum depend on them. A reduction of a stored array of real numbers over
    all axes needs up to about 26 MiB. One along an axis needs more if its result is large, and so do chunks
    of over a million cells. Your own functions, loaders, the results of `unique` and `peak_local_max`, and
    the row numbers that a cut or a join gives every rank are not counted.

    A pass also reads ahead into the page cache, by up to a quarter of the rank's share of free memory. It
    does so in TIFF, MRC, `.npy`, local Zarr without shards, and HDF5 other than virtual datasets.

    Scratch
    -------

    A call that stores a result keeps its scratch in the result's pool, and an export beside the file. A
    reduction or `compute` uses the expression's pool if that is writable. So does `persist`, but its result
    lies in the folder of the store if it does not fit in memory. All others, and calls on S3, use the folder
    for temporary files. DOSNA_LIKE_SCRATCH names a folder in place of any but a pool. If not all ranks see
    that folder, or it lacks room, the step is computed again wherever it is needed. Scratch goes as soon as
    no later pass needs it.

    Network file systems
    --------------------

    Any file system that is not a known local one is taken to cache data, lengths and names on each host.

    - A collective write puts each chunk straight into its place, so a compressed HDF5 file has small gaps
      between the ranks' parts.
    - A write in place lists the pool's folder, and waits for the server's disk. It raises `ReadOnlyError` if
      the mount's options keep locks on one host, or if the ranks find, as they open the store, that its locks
      do not exclude each other or that it hides new names.
    - Without locks between hosts, `cleanup` takes a live job on another host for a dead one, which then
      fails.
    - With `mode="r"` and in `dn.open`, reads ask the server for changes at each collective call and pass of a
      loader, and otherwise once a second. After a change, reads pass by the host's cache until the dataset
      has been quiet for two seconds.
    - A job on the file server itself sees a local disk. So the first client that uses a store leaves the file
      `.served` in it, and from then on the server's jobs act as clients. If you move the store to a local
      disk, delete that file to get the local speed back. Name a store in DOSNA_LIKE_SERVED if none of its
      clients may write to its folder.
    - On NFS, a removed file that is still open stays as a hidden `.nfs...` file until it is closed. The
      server frees a dataset that another host has replaced, so an old handle raises `OSError`.
    - On GlusterFS, another program may move a Zarr chunk of up to 64 KiB aside, or rewrite it in place to the
      same length. A host on which another process has just read it may then show the old one for a second or
      two.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        backend: str | None = None,
        mode: str = "a",
        comm: Any = None,
        threads: int | None = None,
        memory: int | str | None = None,
        sync: bool | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        name = os.fsdecode(name)
        refuse_keys(name, endpoint_url=options.get("endpoint_url"))
        backend = "zarr" if backend in (None, "hdf5") and is_s3(name) else backend
        threads = None if threads is None else arguments.integer(threads, "threads", 1)
        self._session = Session(name, comm, threads, progress)
        self._session.allow(None if memory is None else host.as_bytes(memory, "memory"))
        if mode == "r":
            self._session.allow_reading_alone()
        with self._session.collective(f"Cluster({name!r})", backend, mode, sync, options) as job:
            readonly = arguments.one_of(mode, "ar", "mode") == "r"
            if not name:
                raise ValueError("a cluster's name cannot be empty; for the current folder, pass '.'")
            self._backend = job.group.first(lambda: backend_at(name)) if backend is None else backend
            sync = None if sync is None else bool(sync)
            store = store_type(self._backend)(name, job.group, readonly=readonly, sync=sync, **options)
            self._session.connect(store)

    @property
    def name(self) -> str:
        """The folder, URL or label that it was opened with."""
        return self._session.name

    @property
    def connected(self) -> bool:
        """False once it has been closed."""
        return self._session._store is not None

    def __getitem__(self, name: str) -> Pool:
        if name not in (pools := self._session.store.pools()):
            hint = suggestion(name, sorted(pools))
            raise PoolNotFoundError(f"cluster {self.name!r} has no pool {name!r}{hint}")
        return Pool(self._session, name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._session.store.pools()))

    def __len__(self) -> int:
        return len(self._session.store.pools())

    def __bool__(self) -> bool:
        return True

    def create_pool(self, name: str, *, exist_ok: bool = False) -> Pool:
        """Make an empty pool, and return it. Collective.

        Args:
            name: A valid file name that does not start with a dot.
            exist_ok: Return the pool of that name if there is one, in place of raising `AlreadyExistsError`.
        """
        with self._session.collective(f"create_pool({name!r})", exist_ok) as job:
            arguments.check_name(name, "pool")
            exists = job.group.first(lambda: name in self)
            if not (exists and exist_ok):
                store = self._session.writable_store()
                if exists:
                    raise AlreadyExistsError(
                        f"cluster {self.name!r} already has a pool {name!r}; pass exist_ok=True to use it"
                    )
                try:
                    with job.group.together():
                        store.create_pool(name)
                except AlreadyExistsError:  # Another job may have been quicker.
                    if not (exist_ok and job.group.first(lambda: name in self)):
                        raise
        return Pool(self._session, name)

    def del_pool(self, name: str) -> None:
        """Remove a pool with its datasets, unless it holds other files. Collective."""
        with self._session.collective(f"del_pool({name!r})") as job:
            store = self._session.writable_store()
            arguments.check_name(name, "pool")
            job.group.first(lambda: self[name].name)  # It raises if there is no such pool.
            store.delete_pool(name)
            self._session.forget(name)

    def flush(self) -> None:
        """Make this rank's writes in place and appends outlast a power cut. Independent.

        Every collective call on the cluster does so too, and so does the end of the program.
        """
        self._session.flush()

    def close(self) -> None:
        """Disconnect, which frees a memory store. Closing again does nothing. Collective."""
        if self.connected:
            with self._session.collective(f"close({self.name!r})"):
                self._session.close(together=True)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif self.connected:  # The other ranks may never come, and waiting would hide the error.
            with contextlib.suppress(OSError):
                self.flush()
            self._session.close(together=False)

    def __repr__(self) -> str:
        state = f"pools {list(self)}" if self.connected else "closed"
        return f"<Cluster {self.name!r} ({self._backend}): {state}>"
