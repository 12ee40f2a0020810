"""Room for datasets that last only as long as one collective call."""

import contextlib
import os
import shutil
import tempfile

from dosna_like._engine.backends import store_type
from dosna_like._grid import size_text
from dosna_like._ranks import Group
from dosna_like._system import coherence, workspace
from dosna_like._system.workspace import Workspace
from dosna_like.storage import Draft, Layout, Source, Store

_POOL = "scratch"


class Scratch:
    """In a pool of a store; or else in a folder, which defaults to that for temporary files."""

    def __init__(self, store: Store | None = None, pool: str = _POOL, folder: str | None = None) -> None:
        self._store, self._pool, self._folder = store, pool, folder
        self._cleanup = contextlib.ExitStack()
        self._space: Workspace | None = None
        self.plans: dict[object, tuple[Source, Source]] = {}
        """Each graph that has been planned, with the graph that reads from here instead."""

    def nested(self) -> "Scratch":
        """The same place, for what can go sooner."""
        return Scratch(self._store, self._pool, self._folder)

    def has_room(self, group: Group, nbytes: int) -> bool:
        """Collective. False if there is no store, and no folder with room that all ranks see."""
        if self._store is None:
            self._open_folder(group, nbytes)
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

    def draft(self, group: Group, layout: Layout) -> Draft:
        """Collective."""
        store, pool = self.place(group, layout.nbytes)
        draft = store.scratch(pool, layout)
        self._cleanup.callback(draft.discard)
        return draft

    def abandon(self) -> None:
        """Remove its folder without waiting for other ranks, at the end of the program."""
        if self._space:
            self._space.leave()

    def close(self) -> None:
        """Collective."""
        self.plans.clear()
        self._cleanup.close()

    def _open_folder(self, group: Group, nbytes: int) -> None:
        def claim() -> Workspace | None:
            folder = os.environ.get("DOSNA_LIKE_SCRATCH") or self._folder or tempfile.gettempdir()
            if shutil.disk_usage(folder).free < 2 * nbytes:
                return None
            workspace.sweep_drafts(folder)
            space = Workspace.create(folder)
            os.chmod(space.path, 0o700)
            return space

        space = self._space = None if group.rank else claim()
        if space:
            self._cleanup.callback(space.remove)
        path = group.share(space.path if space else "")[0]
        if path and all(group.share(coherence.exists(path))):
            self._store = store_type("hdf5")(path, group, readonly=False, sync=False)
            self._store.create_pool(_POOL)
