"""Room for datasets that have no name: those of one collective call, and persisted results."""

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dosna_like._comm import ALONE, Group
from dosna_like._execute.target import store_type
from dosna_like._graph.origins import register
from dosna_like._plan.resources import Resources
from dosna_like._plan.stages import Stage
from dosna_like.base.grid import Shape, size_text
from dosna_like.io import coherence, workspace
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Draft, Layout, Source, Store, Volume, altered

_POOL = "scratch"
_Fill = Callable[[Store, str, str], Volume]
"""Stores a result in a pool, under a name."""
held_in_memory: Counter[Group] = Counter()
"""The bytes of scratch, and of persisted results, in the memory of all the ranks of a group."""
_kept: dict[Group, list[tuple[weakref.ref[Source], Callable[[], None]]]] = {}
"""Each persisted result, and the collective call that frees it."""


@contextlib.contextmanager
def _holding(group: Group, nbytes: int) -> Iterator[None]:
    held_in_memory[group] += nbytes
    try:
        yield
    finally:
        held_in_memory[group] -= nbytes


def settle(group: Group, draft: Draft) -> None:
    """Collective. After a draft has been begun, finished or published."""
    if draft.needs_barriers:
        group.barrier()


def memory_store(group: Group) -> Store | None:
    """Collective. It has one pool, `_POOL`. None where the ranks cannot reach each other's memory."""
    store = None
    with contextlib.suppress(RuntimeError), group.together():
        store = store_type("memory")(_POOL, group, readonly=False, sync=False)
        store.create_pool(_POOL)
    return store


_lasting_store = functools.cache(memory_store)


class Scratch:
    """In the ranks' memory, in a pool of a store, or in a folder: by default that for temporary files."""

    def __init__(self, store: Store | None = None, pool: str = _POOL, folder: str | None = None) -> None:
        self._store, self._pool, self._folder = store, pool, folder
        self._cleanup = contextlib.ExitStack()
        self._space: Workspace | None = None
        self._memory: Store | None = None
        self._group = ALONE
        self.used = False
        """Whether closing it may need the other ranks."""
        self._owners: dict[Draft | Source, contextlib.ExitStack] = {}
        self.ready: dict[tuple[Source, Shape, Shape | None], Stage] = {}
        """For each graph that has been planned in some blocks, its last stage, which reads from here."""

    def nested(self) -> "Scratch":
        """The same place, for what can go sooner."""
        return Scratch(self._store, self._pool, self._folder)

    def has_memory(self, group: Group) -> bool:
        """Collective."""
        self.used = True
        if self._memory is None and (store := memory_store(group)):
            self._memory = store
            self._cleanup.callback(store.close, True)
        return self._memory is not None

    def has_room(self, group: Group, nbytes: int) -> bool:
        """Collective. False if there is no store, and no folder with room that all ranks see."""
        self.used = True
        if self._store is not None:
            return True

        def claim() -> Workspace | None:
            folder = os.environ.get("DOSNA_LIKE_SCRATCH") or self._folder or tempfile.gettempdir()
            if shutil.disk_usage(folder).free < 2 * nbytes:
                return None
            workspace.sweep_drafts(folder)
            space = Workspace.create(folder)
            os.chmod(space.path, 0o700)
            return space

        if space := None if group.rank else claim():
            self._cleanup.callback(space.remove)
        path = group.share(space.path if space else "")[0]
        if path and all(group.share(coherence.exists(path))):
            self._space = space or Workspace.join(path)
            self._cleanup.callback(self._space.release)
            self._store = store_type("hdf5")(path, group, readonly=False, sync=False)
            self._store.create_pool(_POOL)
        return self._store is not None

    def place(self, group: Group, nbytes: int) -> tuple[Store, str]:
        """Collective. The store and the pool."""
        if not self.has_room(group, nbytes):
            raise OSError(
                f"this call needs {size_text(2 * nbytes)} for scratch, in a folder that all ranks "
                "see; name one with DOSNA_LIKE_SCRATCH"
            )
        assert self._store
        return self._store, self._pool

    def draft(self, group: Group, layout: Layout, in_memory: bool = False) -> Draft:
        """Collective. `in_memory` needs `has_memory`."""
        store, pool = (self._memory, _POOL) if in_memory else self.place(group, layout.nbytes)
        assert store
        draft = store.scratch(pool, layout)
        owner = self._owners[draft] = self._cleanup.enter_context(contextlib.ExitStack())
        owner.callback(draft.discard)
        owner.enter_context(_holding(group, layout.nbytes * in_memory))
        self._group = group
        settle(group, draft)
        return draft

    def finished(self, draft: Draft) -> Source:
        """Collective. The draft's values, which `free` can drop before the call ends."""
        source = draft.finish()
        settle(self._group, draft)
        self._owners[source] = self._owners.pop(draft)
        return source

    def free(self, source: Source) -> None:
        """Collective."""
        self._owners.pop(source, contextlib.ExitStack()).close()

    def abandon(self) -> None:
        """At the end of the program. Other ranks may still be reading, so the last one removes the folder."""
        if self._space:
            self._space.remove_if_last()

    def close(self) -> None:
        """Collective."""
        self.ready.clear()
        self._owners.clear()
        self._cleanup.close()


def kept(
    group: Group, resources: Callable[[], Resources], nbytes: int, folder: str | None, fill: _Fill
) -> Volume:
    """Collective. A result that lasts while some rank refers to it: in memory, or else in `folder`."""
    name = group.first(lambda: uuid.uuid4().hex)
    with contextlib.ExitStack() as stack, group.together():
        if _fits(resources(), nbytes) and (store := _lasting_store(group)):
            volume = fill(store, _POOL, name)
            stack.callback(store.delete, _POOL, name)
            stack.enter_context(_holding(group, nbytes))
        else:
            scratch = stack.enter_context(contextlib.closing(Scratch(folder=folder)))
            volume = fill(*scratch.place(group, nbytes), name)
            atexit.register(scratch.abandon)
            stack.callback(atexit.unregister, scratch.abandon)
        volume = altered(volume)  # The store has its own reference.
        register(volume, f"persisted/{name}")
        group.barrier()
        _kept.setdefault(group, []).append((weakref.ref(volume), stack.pop_all().close))
    return volume


def outlasting(group: Group, scratch: Scratch, sources: Sequence[Source]) -> list[Source]:
    """Collective. Finished drafts, whose scratch is closed only once no rank refers to the first of them."""
    name, copies = group.first(lambda: uuid.uuid4().hex), [altered(source) for source in sources]
    for number, source in enumerate(copies):
        if isinstance(source, Volume):
            register(source, f"persisted/{name}/{number}")
    atexit.register(scratch.abandon)

    def free() -> None:
        atexit.unregister(scratch.abandon)
        scratch.close()

    _kept.setdefault(group, []).append((weakref.ref(copies[0]), free))
    return copies


def free_unused(group: Group) -> None:
    """Collective, if anything is kept."""
    if results := _kept.get(group):
        used = group.fold(np.array([volume() is not None for volume, _ in results]), np.logical_or)
        _kept[group] = list(itertools.compress(results, used))
        for _, free in itertools.compress(results, ~used):
            free()


def _fits(resources: Resources, nbytes: int) -> bool:
    """An iteration holds several results at a time."""
    return 2 * nbytes <= resources.pooled
