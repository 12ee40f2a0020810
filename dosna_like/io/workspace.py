"""Hidden folders for unfinished work, and giving what is finished there its name."""

import contextlib
import errno
import glob
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable

from dosna_like.base.errors import AlreadyExistsError
from dosna_like.io import coherence, locks
from dosna_like.io.descriptor import Descriptor, libc
from dosna_like.storage import Ranks

_NAME = re.compile(r"(\.(?:draft|resume)-[0-9a-f]{32})(?:\.lock|\.unlinked)?")
_REPLACED = ".replaced-"


class Workspace:
    """A hold on such a folder. A lock file, which comes before it and goes after it, shows a live job."""

    def __init__(self, path: str, lock: Descriptor, owned: bool = True) -> None:
        self.path, self._lock, self._owned = path, lock, owned
        self._pid = os.getpid()

    @classmethod
    def create(cls, parent: str) -> "Workspace":
        while True:  # A cleanup may take the lock file in the instant before it is locked.
            if space := cls.claim(os.path.join(parent, f".draft-{uuid.uuid4().hex}")):
                os.mkdir(space.path)
                return space

    @classmethod
    def resumable(cls, target: str) -> "Workspace":
        """Take the one workspace in which work on the file `target` is kept between runs."""
        deadline = time.monotonic() + 3  # The ranks of a job that was just killed take a moment to go.
        while not (space := cls.claim(resume_path(target))):
            if time.monotonic() > deadline:
                raise AlreadyExistsError(f"another job is still building {target}, so it cannot be resumed")
            time.sleep(0.05)
        return space

    @classmethod
    def claim(cls, path: str, *, need_locks: bool = False) -> "Workspace | None":
        """Take a workspace, which need not exist yet. None if a live job has it."""
        lock = coherence.open_current(f"{path}.lock", os.O_RDWR | os.O_CREAT)
        with contextlib.suppress(*() if need_locks else (locks.NoLocksError,)):
            if not locks.acquire(lock, 0, wait=False) or not lock.is_at(lock.path):
                return None
            locks.acquire(lock, 0, shared=True)  # Let the job's other ranks join.
        return cls(path, lock)

    @classmethod
    def join(cls, path: str) -> "Workspace":
        """Keep alive a workspace that another rank of this job has claimed."""
        if os.path.basename(path).startswith(".resume-"):  # An earlier job has used the same names.
            coherence.renew_names(os.path.dirname(path))
        lock = coherence.open_current(f"{path}.lock")
        with contextlib.suppress(locks.NoLocksError):
            locks.acquire(lock, 0, shared=True)
        return cls(path, lock, owned=False)

    @classmethod
    def shared(cls, group: Ranks, claim: Callable[[], "Workspace | None"]) -> "Workspace | None":
        """Collective. Rank 0 claims a workspace, and the others join it."""
        own = None if group.rank else claim()
        if not (path := group.share(own and own.path)[0]):
            return None
        coherence.agree_on_remote(os.path.dirname(path), group.share)
        return own or cls.join(path)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def release(self) -> None:
        if self._lock.fd >= 0:
            with contextlib.suppress(OSError):
                locks.release(self._lock, 0)
            self._lock.close()

    def check_held(self) -> None:
        """Where locks do not work between hosts, another job's cleanup takes a live job for a dead one."""
        if not self._lock.is_at(self._lock.path):
            raise FileNotFoundError(f"another job has removed the unfinished work in {self.path}")

    def leave(self) -> None:
        """Remove it if this process claimed it, and else let go of it."""
        if os.getpid() == self._pid:  # A forked child that unwinds leaves the work to its parent.
            (self.remove if self._owned else self.release)()

    def remove_if_last(self) -> None:
        """Let go of it, and remove it unless another rank still holds it."""
        if os.getpid() == self._pid:
            self.release()
            if last := self.claim(self.path):
                last.remove()

    def empty(self) -> None:
        with contextlib.suppress(OSError):
            for entry in coherence.listdir(self.path):
                if os.path.isdir(path := self.file(entry)) and not os.path.islink(path):
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    self.unlink(path)

    def unlink(self, path: str) -> None:
        """NFS keeps an open file in its folder, which then cannot go. So the file leaves the folder first."""
        with contextlib.suppress(OSError):
            if self._lock.remote:
                os.rename(path, path := f"{self.path}.unlinked")
            os.unlink(path)

    def remove(self) -> None:
        self.empty()
        with contextlib.suppress(OSError):
            os.rmdir(self.path)
        for path in (f"{self.path}.unlinked", self._lock.path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.release()


def resume_path(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".resume-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}")


def workspace_of(entry: str) -> str | None:
    """The workspace to which a folder entry belongs, if any."""
    match = _NAME.fullmatch(entry)
    return match[1] if match else None


def remove_if_dead(path: str) -> bool:
    if space := Workspace.claim(path, need_locks=True):
        space.remove()
    return space is not None


def found_in(parent: str, prefix: str = ".") -> list[str]:
    names = sorted({name for entry in coherence.listdir(parent) if (name := workspace_of(entry))})
    return [os.path.join(parent, name) for name in names if name.startswith(prefix)]


def sweep(parent: str, prefix: str = ".") -> list[str]:
    """Remove the workspaces that no live job holds, and return their paths."""
    return list(filter(remove_if_dead, found_in(parent, prefix)))


def sweep_drafts(parent: str) -> None:
    """Unasked, where nothing else tidies up after a killed job. Without locks, a live job would seem dead."""
    if not coherence.keeps_locks_local(parent):
        with contextlib.suppress(OSError):
            sweep(parent, ".draft-")


def swap_into_place(draft: str, path: str) -> None:
    """Let a workspace's folder trade names with another: in one step where the system can, else in three.

    Between those, the old folder lies in plain sight, where `set_aside` finds it.
    """
    exchange, here = getattr(libc, "renameat2", None), -100  # AT_FDCWD; the flag 2 is RENAME_EXCHANGE.
    if exchange is None or exchange(here, os.fsencode(draft), here, os.fsencode(path), 2):
        aside = path + _REPLACED + os.path.dirname(draft).rpartition("-")[2]
        os.rename(path, aside)
        try:
            os.rename(draft, path)
        except OSError:
            os.rename(aside, path)
            raise
        os.rename(aside, draft)


def set_aside(path: str) -> list[str]:
    """The old folders of this name, from jobs that are within `swap_into_place` or were killed there."""
    coherence.renew_names(os.path.dirname(os.path.abspath(path)))
    return sorted(glob.glob(glob.escape(os.path.normpath(path) + _REPLACED) + "[0-9a-f]" * 32))


def end_killed_swaps(path: str) -> None:
    """After the workspaces of dead jobs have been swept."""
    for aside in set_aside(path):
        if not coherence.exists(os.path.join(os.path.dirname(path), f".draft-{aside[-32:]}.lock")):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(aside) if coherence.exists(path) else os.rename(aside, path)


def move_into_place(draft: str, path: str, overwrite: bool) -> None:
    """Give a finished file its name in one step. Without `overwrite`, of two contenders only one wins.

    The draft's name may stay, and goes with its workspace.
    """
    if not overwrite:
        try:
            return os.link(draft, path)
        except FileExistsError:
            raise name_taken(path) from None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if coherence.exists(path):  # There are no hard links here, so this is the best check.
                raise name_taken(path) from None
    os.replace(draft, path)


def name_taken(path: str) -> AlreadyExistsError:
    return AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace it")
