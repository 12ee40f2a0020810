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
        comm: An mpi4py communicator, a torch process group, "torch" for torch's default group, or "self" for
            this process alone. The default is what DOSNA_LIKE_COMM names, or else the launcher's ranks:
            MPI's, or torch's under torchrun and Lightning.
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
