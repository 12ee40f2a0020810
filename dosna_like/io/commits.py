"""Changing several files of a folder at once, so that a kill or a power cut leaves all changed or none.

A job takes the locks of the files, and prepares a part for each in a workspace: what is to replace the file,
or changes to it. Renaming the workspace into `.commits` commits them all. Each part is then applied and
removed. Whoever takes a file's lock first applies the part that a killed job has left for it, so no write
comes between a commit and its parts, and no job waits for any lock but that of the file that it wants.

Programs that know no commits may replace or rename a file meanwhile. So a commit records its targets.
"""

import contextlib
import errno
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from dosna_like.base.errors import warn
from dosna_like.base.threads import overlapped
from dosna_like.io import coherence, locks, sidecar
from dosna_like.io.blobs import FolderBlobs
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.syncing import IN_FLIGHT, sync_if_present

FOLDER, NEW, CHANGES = ".commits", "new", "changes"
_TARGETS, _TRIES = "targets.json", 100
_CANNOT_CREATE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class Part(NamedTuple):
    """What one commit has for one file or folder."""

    commit: str
    """The workspace, under its present name."""
    kind: str
    target: str
    is_left: bool = False
    """Whether it is another job's."""

    @property
    def path(self) -> str:
        return os.path.join(self.commit, self.kind, os.path.basename(self.target))


Apply: TypeAlias = Callable[[Part, Descriptor | None], Iterable[str]]
"""Applies a part, which may be half applied already, and names what must then be synced. It gets the target's
sidecar with all locks held, or None where there are no locks."""
IdOf: TypeAlias = Callable[[str], str]
"""Gives the id of the dataset at a path."""


class Outdated(OSError):
    """An `Apply` has found that another program changed the target, so that the part would damage it."""

    def __init__(self, part: Part) -> None:
        super().__init__(f"{part.target} lacks the last commit, since another program has changed it")


def pending(folder: str) -> list[Part]:
    """The parts that are committed and not yet removed. A target has at most one."""
    top = os.path.join(folder, FOLDER)
    return [part for name in _listed(top) for part in _parts(os.path.join(top, name), folder)]


def _parts(commit: str, folder: str) -> list[Part]:
    kinds = (kind for kind in _listed(commit) if kind in (NEW, CHANGES))
    found = ((kind, name) for kind in kinds for name in _listed(os.path.join(commit, kind)))
    return [Part(commit, kind, os.path.join(folder, name), is_left=True) for kind, name in found]


def _listed(folder: str) -> list[str]:
    try:
        return sorted(name for name in coherence.listdir(folder) if not coherence.is_unlinked(name))
    except OSError as error:
        if error.errno not in (*coherence.GONE, errno.ENOTDIR):
            raise
        return []


def part_for(path: str) -> Part | None:
    return next((part for part in pending(os.path.dirname(path)) if part.target == path), None)


def left_for(path: str) -> Part | None:
    """For a reader: the part of a killed job, after waiting for a live one. A client's cache may answer."""
    if not (os.path.isdir(os.path.join(os.path.dirname(path), FOLDER)) and part_for(path)):
        return None
    sidecar.await_change(path)
    return part_for(path)


class Identity(NamedTuple):
    """A copy of a file has its id, but not its inode. The id is empty if there is no dataset."""

    id: str
    inode: int

    @classmethod
    def of(cls, path: str, id_of: IdOf) -> "Identity":
        with contextlib.suppress(FileNotFoundError):
            return cls(found, os.stat(path).st_ino) if (found := id_of(path)) else cls("", 0)
        return cls("", 0)


def record_targets(space: str, targets: Mapping[str, Identity]) -> None:
    """In a workspace, what has each of the names before the commit."""
    FolderBlobs(space).put(_TARGETS, json.dumps(targets).encode())


def _recorded(part: Part) -> Identity | None:
    """None for a job's own part, whose target it has kept locked."""
    if blob := part.is_left and FolderBlobs(part.commit).get_listed(_TARGETS):
        with contextlib.suppress(ValueError, KeyError):  # Without syncs, a power cut may have emptied it.
            return Identity(*json.loads(blob.data)[os.path.basename(part.target)])
    return None


def is_superseded(part: Part, id_of: IdOf) -> bool:
    """Whether another program has put a dataset of its own in the target's place since the commit.

    A link is none, and what it leads to may have been replaced by this very commit.
    """
    recorded = None if os.path.islink(part.target) else _recorded(part)
    return recorded is not None and id_of(part.target) not in ("", recorded.id)


def present_target(part: Part, id_of: IdOf) -> str:
    """For an `Apply`. Changes follow a file to its new name, and no replacement undoes a later one."""
    if part.kind == NEW and is_superseded(part, id_of) and coherence.exists(part.path):
        raise Outdated(part)
    if part.kind == NEW or not (recorded := _recorded(part)) or id_of(part.target) == recorded.id:
        return part.target
    folder = os.path.dirname(part.target)
    paths = (os.path.join(folder, name) for name in _listed(folder) if name[0] != ".")
    return next((path for path in paths if Identity.of(path, id_of) == recorded), part.target)


def is_one_rename(parts: Sequence[Part]) -> bool:
    return len(parts) == 1 and parts[0].kind == NEW


def commit(parts: Sequence[Part], apply: Apply, sides: dict[str, Descriptor | None], sync: bool) -> None:
    """For the parts of one workspace, which are on the disk. `sides` has the sidecar of each target."""
    space, folder = parts[0].commit, os.path.dirname(parts[0].target)
    if is_one_rename(parts):
        return _sync(apply(parts[0], sides[parts[0].target]), sync)
    top = os.path.join(folder, FOLDER)
    committed = os.path.join(top, os.path.basename(space).rpartition("-")[2])
    for attempt in itertools.count():  # Another job removes the folder with its last commit.
        coherence.make_folder(top)
        try:
            os.rename(space, committed)
            break
        except OSError as error:
            if error.errno not in coherence.GONE or attempt == _TRIES or not coherence.exists(space):
                raise
    try:
        _sync([top, folder], sync)
        try:
            _complete([part._replace(commit=committed) for part in parts], apply, sides, sync)
        except OSError:  # There is no way back, and a disk may have been full for only a moment.
            if not (left := _parts(committed, folder)):
                raise
            _complete(left, apply, sides, sync)
    except OSError as error:
        raise unfinished(error) from None


def unfinished(error: OSError) -> OSError:
    """For a failure after the moment of the commit."""
    text = "the changes are committed, and the next job that opens the pool for writing puts them in place"
    return OSError(*([error.errno] if error.errno else []), f"{text}; this one could not: {error}")


def _complete(parts: Sequence[Part], apply: Apply, sides: dict[str, Descriptor | None], sync: bool) -> None:
    """A part that came back in a power cut would undo later writes, so its removal is synced too."""
    _sync([path for part in parts for path in apply(part, sides[part.target])], sync)
    for part in (x for x in parts if x.kind == CHANGES or (x.is_left and coherence.exists(x.path))):
        shutil.rmtree(part.path) if os.path.isdir(part.path) else os.unlink(part.path)
    _sync([os.path.dirname(part.path) for part in parts], sync)
    remove_if_done(parts[0].commit)


def _take_over(part: Part, apply: Apply, side: Descriptor | None, sync: bool) -> None:
    try:
        _complete([part], apply, {part.target: side}, sync)
    except Outdated as error:
        _complete([part], lambda *_: (), {part.target: side}, sync)
        warn(f"after a job was killed, {error}")


def _sync(paths: Iterable[str], sync: bool) -> None:
    overlapped(sync_if_present, sorted(set(paths)) if sync else [], IN_FLIGHT)


def remove_if_done(commit: str) -> None:
    top = os.path.dirname(commit)
    if not _parts(commit, os.path.dirname(top)):
        shutil.rmtree(commit, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(top)


def sweep(folder: str) -> None:
    """Remove the commits whose parts have all been applied."""
    top = os.path.join(folder, FOLDER)
    for name in _listed(top):
        remove_if_done(os.path.join(top, name))
    with contextlib.suppress(OSError):
        os.rmdir(top)


def moved(part: Part, side: Descriptor | None) -> list[str]:
    """An `Apply` for a file that replaces another."""
    try:
        os.replace(part.path, part.target)
    except FileNotFoundError:
        if side or coherence.exists(part.path):  # Without locks, another job may have been quicker.
            raise
    return [os.path.dirname(part.target)]


@contextlib.contextmanager
def locked(
    path: str, apply: Apply, sync: bool, chunks: range | None = None, metadata: bool = True
) -> Iterator[Descriptor]:
    """As `sidecar.locked`, with no part of a killed job left for the file."""
    while True:
        with sidecar.locked(path, chunks, metadata) as side:
            if not (coherence.was_beside(side, FOLDER) and part_for(path)):
                yield side
                return
        with sidecar.locked(path) as side:
            if part := part_for(path):
                _take_over(part, apply, side, sync)


@contextlib.contextmanager
def locked_if_possible(
    path: str, apply: Apply, sync: bool, metadata: bool = True
) -> Iterator[Descriptor | None]:
    """Gives None where the sidecar cannot be made or locked, and so nobody writes in place."""
    with contextlib.ExitStack() as stack:
        side = None
        try:
            side = stack.enter_context(locked(path, apply, sync, metadata=metadata))
        except OSError as error:
            if not isinstance(error, locks.NoLocksError) and error.errno not in _CANNOT_CREATE:
                raise
            if part := part_for(path):
                if not isinstance(error, locks.NoLocksError):
                    raise
                _take_over(part, apply, None, sync)
        yield side
