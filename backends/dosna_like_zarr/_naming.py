"""Giving a folder a name that another has. Few file systems can do that in one step.

The old folder first moves to a hidden name, under the dataset's locks. For as long as the name itself is
missing, that folder is the dataset: readers open it there, and the next writer moves it back.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator

from dosna_like.base.errors import AlreadyExistsError
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import is_stored
from dosna_like.io import coherence, locks, sidecar
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.workspace import Workspace

LOCK, ASIDE = ".lock", ".old"


def aside_path(path: str) -> str:
    return coherence.sidecar_path(path).removesuffix(LOCK) + ASIDE


def is_dataset(path: str) -> bool:
    try:
        return is_stored(FolderBlobs(path).get(DOCUMENT))
    except (PermissionError, IsADirectoryError):
        return False


def located(path: str, listed: bool = True) -> str | None:
    """The folder of the dataset that has this name. A client may still find one that is not `listed`."""
    if listed and is_dataset(path):
        return path
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError, PermissionError, locks.NoLocksError):
            side = stack.enter_context(coherence.open_current(coherence.sidecar_path(path)))
            stack.enter_context(locks.locked(side, 0, shared=True))
        found = path if coherence.exists(path) else aside_path(path)
        return found if coherence.exists(found) and is_dataset(found) else None


@contextlib.contextmanager
def renaming(*paths: str) -> Iterator[Callable[[str], None]]:
    """Keep other jobs from some names. Gives a function that takes a folder away.

    The folders are emptied after the locks are released.
    """
    taken: list[Workspace] = []

    def take_away(path: str) -> None:
        taken.append(space := Workspace.create(os.path.dirname(path)))
        os.rename(path, space.file("old"))

    try:
        with contextlib.ExitStack() as stack:
            for path in sorted(paths):  # Two renames cannot block each other.
                with contextlib.suppress(locks.NoLocksError):  # Then nobody writes in place.
                    stack.enter_context(sidecar.all_locked(path))
                    stack.callback(_remove_unused_sidecar, path)
                stack.callback(_settle, path, take_away)
                _settle(path, take_away)
            yield take_away
    finally:
        for space in taken:
            remove_array(space.file("old"))
            space.remove()


def _settle(path: str, take_away: Callable[[str], None]) -> None:
    if coherence.exists(aside := aside_path(path)):
        if coherence.exists(path):
            take_away(aside)
        else:
            os.rename(aside, path)


def _remove_unused_sidecar(path: str) -> None:
    if not coherence.exists(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(coherence.sidecar_path(path))


def move(source: str, path: str, overwrite: bool) -> None:
    """Within `renaming`."""
    if coherence.exists(path):
        if not is_dataset(path):
            raise AlreadyExistsError(f"{path} is not a dataset of this store, so it is not replaced")
        if not overwrite:
            raise AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace it")
        os.rename(path, aside_path(path))
    os.rename(source, path)


def remove_array(path: str) -> None:
    """The description goes first, so that no reader takes a chunk that has gone for the fill value."""
    with contextlib.suppress(OSError):
        os.unlink(path if os.path.islink(path) or os.path.isfile(path) else os.path.join(path, DOCUMENT))
    shutil.rmtree(path, ignore_errors=True)
