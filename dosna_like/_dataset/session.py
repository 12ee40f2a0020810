"""What handles share: their ranks, their store, and the current version of each dataset."""

import contextlib
import functools
import os
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from dosna_like._comm import ALONE, Group, group_of, launch
from dosna_like._comm.choice import check_can_divide, current_group, follows_workers
from dosna_like._dataset.arguments import is_name
from dosna_like._dataset.slots import Slot, agree_on_lengths, slots_in
from dosna_like._execute.identity import identity_of
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import Scratch, free_unused
from dosna_like._graph.chunked import USUAL_CAPACITY, shared_cache
from dosna_like._graph.conversions import noting_losses
from dosna_like._graph.origins import register
from dosna_like.base import host
from dosna_like.base.errors import CollectiveError, DatasetNotFoundError, ReadOnlyError, suggestion
from dosna_like.formats.folder_store import FolderStore
from dosna_like.storage import Source, Store, Volume


class Context:
    """Who does a handle's work. MPI is not touched before the first call that needs it.

    The default ranks may change while a handle lives, since Lightning starts its workers within the program.
    """

    def __init__(self, comm: Any = None, threads: int | None = None, progress: bool | None = None) -> None:
        self.memory: int | None = None
        self.threads, self.progress, self.comm = threads or host.default_threads(), progress, comm
        self._known = comm if comm is None or isinstance(comm, Group) else group_of(comm)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (follows_workers(self.comm),)

    @property
    def group(self) -> Group:
        group = group_of() if self._known is None else current_group(self.comm, self._known)
        if self._known is None or group.size > 1:
            self._known = group
        return group

    def allow_reading_alone(self) -> None:
        """Work as a process on its own, if no ranks were chosen and MPI cannot reach the launcher's."""
        if self.comm is None:
            self._known = group_of(only_reading=True)

    def group_for_sharing(self, call: str, *, may_precede_workers: bool = False) -> Group:
        """The ranks among which `call` divides data. Raises if other ranks would get the same data."""
        if (group := self.group).size == 1 and follows_workers(self.comm):
            check_can_divide(call, may_precede_workers=may_precede_workers)
        return group

    def join_ranks(self) -> Group:
        """Collective. The ranks, ready for a collective call."""
        return self.group

    def allow(self, memory: int | None) -> None:
        """Between collective calls, a quarter of the user's limit may keep the chunks of small reads."""
        self.memory = memory
        if memory or host.memory_setting():
            shared_cache.capacity = max(shared_cache.capacity, host.planning_memory(memory) // 4)

    def flush(self) -> None:
        """Make this rank's writes in place outlast a power cut."""

    @contextlib.contextmanager
    def collective(self, call: str, *arguments: object, scratch: Scratch | None = None) -> Iterator[Job]:
        group = self.join_ranks()
        agree_on_lengths(group, call, arguments)
        token, capacity = host.allowed.set(self.memory), shared_cache.capacity
        try:  # Meanwhile, the user's limit on memory holds.
            if limit := host.memory_setting():
                shared_cache.resize(min(capacity, USUAL_CAPACITY, limit // 8))
            sources, identity = _inputs(arguments) if scratch and group.size > 1 else ([], None)
            given = [*arguments, *(["memory="] if limit else [])]
            own = identity, self.progress, os.isatty(2)
            with group.collective(call, *given, value=own, combine=_agreed) as (same, progress, terminal):
                self.flush()  # What the call deletes or marks as done must not reach the disk before they do.
                free_unused(group)
                known = set(sources if same else ())
                job = Job(call, group, self.threads, progress, terminal=terminal, same=known)
                working = job.with_scratch(scratch) if scratch else contextlib.nullcontext(job)
                with noting_losses(), working as job:
                    yield job
        finally:
            shared_cache.capacity = capacity
            host.allowed.reset(token)


def _inputs(arguments: object) -> tuple[list[Source], str | None]:
    """The arrays among a call's arguments that cannot change meanwhile, and their `identity_of`."""
    with contextlib.suppress(Exception):  # The call meets it again, where it can tell the other ranks.
        sources = [slot.get() for slot in slots_in(arguments) if not slot.grows]
        return sources, identity_of(sources)
    return [], None


def _agreed(lower: tuple[Any, ...], higher: tuple[Any, ...]) -> tuple[Any, ...]:
    """The identity of the inputs, if the ranks have it in common; and the lower rank's settings."""
    return lower[0] if lower[0] == higher[0] else None, *lower[1:]


def alone() -> Context:
    return Context(ALONE)


def _unpickled(has_default_ranks: bool, cluster: str | None = None) -> Context:
    """A copy of a handle works on its own, unless it has come to a process that becomes a worker of torch."""
    comm = None if has_default_ranks and launch.is_child() else ALONE
    return Context(comm) if cluster is None else Session(cluster, comm, None, None)


class Session(Context):
    """A connection to a store. It keeps all handles of a name on the same version."""

    def __init__(self, name: str, comm: Any, threads: int | None, progress: bool | None) -> None:
        super().__init__(comm, threads, progress)
        self.name, self._id = name, ""
        self._store: Store | None = None
        self._connections: dict[int, tuple[Store, str]] = {}
        """The store and the id that the session has for each number of ranks that has used it."""
        self._slots: dict[tuple[str, str], weakref.WeakSet[Slot]] = defaultdict(weakref.WeakSet)
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (follows_workers(self.comm), self.name)

    def connect(self, store: Store) -> None:
        """Collective."""
        group = self.group
        self._store, self._id = self._connections[group.size] = store, group.first(lambda: uuid.uuid4().hex)

    def join_ranks(self) -> Group:
        """Collective. A folder is opened anew for ranks that have changed, and its handles follow."""
        group, store = self.group, self._store
        if isinstance(store, FolderStore) and store.ranks.size != group.size:
            if group.size not in self._connections:  # Otherwise only this rank may have been away.
                with group.collective(f"Cluster({self.name!r})"):
                    self.connect(type(store)(store._root, group, readonly=store.readonly, sync=store.sync))
            with self._lock:
                self._store, self._id = self._connections[group.size]
                for pool, name in [key for key, slots in self._slots.items() if slots]:
                    with contextlib.suppress(DatasetNotFoundError):  # Its handles keep what they opened.
                        self.track(pool, name, self.store.open(pool, name))
        return group

    def flush(self) -> None:
        for store, _ in self._connections.values():
            store.flush()

    def name_for(self, pool: str, name: str) -> str:
        """What all ranks of this session, and no others, call a dataset."""
        return f"{self._id}/{pool}/{name}"

    @property
    def store(self) -> Store:
        if self._store is None and not self._id:
            raise ValueError(f"cluster {self.name!r} has come from a pickle; open it again in this process")
        if self._store is None:
            raise _closed(self.name)
        return self._store

    def writable_store(self) -> Store:
        if self.store.readonly:
            raise ReadOnlyError(
                f"cluster {self.name!r} is open with mode='r'; open it with mode='a' to write"
            )
        if not isinstance(self.store, FolderStore) and (size := self.group.size) != self.store.ranks.size:
            raise CollectiveError(
                f"cluster {self.name!r} was opened by {self.store.ranks.size} ranks and is now used by "
                f"{size}, so it can only be read; to write, open it in the hook of Lightning that writes"
            )
        return self.store

    def track(self, pool: str, name: str, volume: Volume | None = None) -> Slot:
        """A slot for a new handle. A newly published `volume` goes to the name's other handles too."""
        with self._lock:
            current = self.store.open(pool, name) if volume is None else volume
            register(current, self.name_for(pool, name))
            slot, slots = Slot(name, current), self._slots[pool, name]
            for other in slots if volume else ():
                other.put(current)
            slots.add(slot)
        return slot

    def rename(self, pool: str, old: str, new: str) -> None:
        """After the store has done so. The handles of both names show the renamed dataset."""
        with self._lock:
            for slot in self._slots.pop((pool, old), ()):
                slot.name = new
                self._slots[pool, new].add(slot)
            self.track(pool, new, self.store.open(pool, new))

    def forget(self, pool: str, name: str | None = None) -> None:
        """Make the handles of a deleted dataset, or of all in a deleted pool, raise."""
        with self._lock:
            for key in [key for key in self._slots if key[0] == pool and name in (None, key[1])]:
                message = f"dataset {key[1]!r} of pool {pool!r} has been deleted"
                for slot in self._slots.pop(key):
                    slot.empty(functools.partial(DatasetNotFoundError, message))

    def close(self, together: bool) -> None:
        with self._lock:
            self._store = None
            while self._slots:
                for slot in self._slots.popitem()[1]:
                    slot.empty(functools.partial(_closed, self.name))
        for other, _ in self._connections.values():
            other.close(together and other.ranks.size in (1, self.group.size))
        self._connections.clear()


def _closed(name: str) -> ValueError:
    return ValueError(f"cluster {name!r} is closed")


class PoolBase:
    """What datasets, which pools import, need to know of a pool."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, name

    def _scratch(self) -> Scratch:
        """Collective."""
        group, store = self._session.join_ranks(), self._session._store
        usable = store and store.keeps_scratch and not store.readonly and store.ranks.size == group.size
        return Scratch(store, self._name) if usable else Scratch()

    def _folder(self) -> str | None:
        """That of its store, if scratch may go there."""
        store = self._session._store
        return store._root if isinstance(store, FolderStore) and not store.readonly else None

    def _check_dataset(self, name: str) -> None:
        """Collective."""
        if not self._session.group.first(lambda: self._session.store.contains(self._name, name)):
            raise self._missing(name)

    def _missing(self, name: object) -> DatasetNotFoundError:
        store = self._session.store
        hint = suggestion(name, sorted(store.names(self._name)))
        if isinstance(store, FolderStore) and is_name(name):
            hint = store.other_form(self._name, str(name)) or hint
        return DatasetNotFoundError(f"pool {self._name!r} has no dataset {name!r}{hint}")

    def _delete(self, name: str, check: Callable[[], None] = lambda: None) -> None:
        """Collective. `check` raises if the name has gone to another version than the one that is meant."""
        store = self._session.writable_store()
        self._check_dataset(name)
        store.delete_if(self._name, name, check)
        self._session.forget(self._name, name)

    def _identity(self) -> str:
        return f"pool {self._name!r}"
