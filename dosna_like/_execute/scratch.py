"""Room for datasets that last only as long as one collective call."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator

from dosna_like._comm import Group
from dosna_like._execute.target import store_type
from dosna_like._plan.stages import Stage
from dosna_like.base.grid import Shape, size_text
from dosna_like.io import coherence, workspace
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Draft, Layout, Source, Store

POOL = "scratch"
_held: Counter[Group] = Counter()


def held_in_memory(group: Group) -> int:
    """The bytes of scratch, and of persisted results, in the memory of all these ranks."""
    return _held[group]


@contextlib.contextmanager
def holding(group: Group, nbytes: int) -> Iterator[None]:
    _held[group] += nbytes
    try:
        yield
    finally:
        _held[group] -= nbytes


def memory_store(group: Group) -> Store | None:
    """Collective. It has one pool, `POOL`. None where the ranks cannot reach each other's memory."""
    store = None
    with contextlib.suppress(RuntimeError), group.together():
        store = store_type("memory")(POOL, group, readonly=False, sync=False)
        store.create_pool(POOL)
    return store


class Scratch:
    """In the ranks' memory, in a pool of a store, or in a folder: by default that for temporary files."""

    def __init__(self, store: Store | None = None, pool: str = POOL, folder: str | None = None) -> None:
        self._store, self._pool, self._folder = store, pool, folder
        self._cleanup = contextlib.ExitStack()
        self._space: Workspace | None = None
        self._memory: Store | None = None
        self._owners: dict[Draft | Source, contextlib.ExitStack] = {}
        self.ready: dict[tuple[Source, Shape, Shape | None], Stage] = {}
        """For each graph that has been planned in some blocks, its last stage, which reads from here."""

    def nested(self) -> "Scratch":
        """The same place, for what can go sooner."""
        return Scratch(self._store, self._pool, self._folder)

    def has_memory(self, group: Group) -> bool:
        """Collective."""
        if self._memory is None and (store := memory_store(group)):
            self._memory = store
            self._cleanup.callback(store.close, True)
        return self._memory is not None

    def has_room(self, group: Group, nbytes: int) -> bool:
        """Collective. False if there is no store, and no folder with room that all ranks see."""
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
            self._store.create_pool(POOL)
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
        store, pool = (self._memory, POOL) if in_memory else self.place(group, layout.nbytes)
        assert store
        draft = store.scratch(pool, layout)
        owner = self._owners[draft] = self._cleanup.enter_context(contextlib.ExitStack())
        owner.callback(draft.discard)
        owner.enter_context(holding(group, layout.nbytes * in_memory))
        return draft

    def finished(self, draft: Draft) -> Source:
        """Collective. The draft's values, which `free` can drop before the call ends."""
        source = draft.finish()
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
