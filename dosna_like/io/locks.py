"""Byte-range locks that belong to an open file, so they exclude threads as well as processes.

Each holder opens the file for itself. The kernel frees the locks of a killed process.
"""

import contextlib
import errno
import fcntl
import struct
import sys
from collections.abc import Iterator

from dosna_like.io.descriptor import Descriptor

_TRY, _WAIT = (90, 91) if sys.platform == "darwin" else (fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)


def _request(kind: int, start: int, count: int) -> bytes:
    if sys.platform == "darwin":
        return struct.pack("qqihh", start, count, 0, kind, 0)
    return struct.pack("hhqqi4x", kind, 0, start, count, 0)


class NoLocksError(OSError):
    """The file system refuses locks."""


def acquire(file: Descriptor, start: int, count: int = 1, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock a range (to the end, if `count` is 0). False means that it is held and `wait` is off."""
    request = _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, start, count)
    try:
        fcntl.fcntl(file.fd, _WAIT if wait else _TRY, request)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL):
            raise NoLocksError(
                f"the file system refuses to lock {file.path} ({error.strerror}), and this operation is not "
                "safe without locks; keep the store on one that has them (on Lustre, mount with 'flock')"
            ) from error
        raise
    return True


def release(file: Descriptor, start: int, count: int = 1) -> None:
    """Unlock now. Closing is not enough: a child forked meanwhile would keep the lock alive."""
    fcntl.fcntl(file.fd, _TRY, _request(fcntl.F_UNLCK, start, count))


@contextlib.contextmanager
def locked(file: Descriptor, start: int, count: int = 1, *, shared: bool = False) -> Iterator[None]:
    acquire(file, start, count, shared=shared)
    try:
        yield
    finally:
        release(file, start, count)
