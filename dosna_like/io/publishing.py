"""Giving a finished file or folder its name."""

import contextlib
import errno
import glob
import os
import shutil

from dosna_like.base.errors import AlreadyExistsError
from dosna_like.io import coherence
from dosna_like.io.descriptor import libc

_REPLACED = ".replaced-"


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
    taken = AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace it")
    if not overwrite:
        try:
            return os.link(draft, path)
        except FileExistsError:
            raise taken from None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if coherence.exists(path):  # There are no hard links here, so this is the best check.
                raise taken from None
    os.replace(draft, path)
