"""Putting a finished file on the disk, and giving it its name."""

import errno
import os

from dosna_like._errors import AlreadyExistsError
from dosna_like._system import coherence
from dosna_like._system.descriptor import Descriptor, libc
from dosna_like._system.threads import overlapped


def sync_path(path: str) -> None:
    with Descriptor(path) as descriptor:
        os.fsync(descriptor.fd)


def sync_tree(path: str) -> None:
    """A file, or a folder with all in it. The file system commits together what is synced at once."""
    inside = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in (*names, ".")]
    overlapped(sync_path, inside or [path], 16)


def swap_into_place(draft: str, path: str) -> None:
    """Let two folders trade names: in one step where the system can, and else in three."""
    exchange, here = getattr(libc, "renameat2", None), -100  # AT_FDCWD; the flag 2 is RENAME_EXCHANGE.
    if exchange is None or exchange(here, os.fsencode(draft), here, os.fsencode(path), 2):
        aside = f"{path}.replaced-{os.getpid()}"  # In plain sight, should a kill come between the steps.
        os.rename(path, aside)
        os.rename(draft, path)
        os.rename(aside, draft)


def move_into_place(draft: str, path: str, overwrite: bool) -> None:
    """Give a finished file its name in one step. Without `overwrite`, of two contenders only one wins."""
    taken = AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace it")
    if not overwrite:
        try:
            os.link(draft, path)
        except FileExistsError:
            raise taken from None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if coherence.exists(path):  # There are no hard links here, so this is the best check.
                raise taken from None
        else:
            os.unlink(draft)
            return
    os.replace(draft, path)
