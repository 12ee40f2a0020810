"""Making folders that other hosts may be making too.

GlusterFS undoes a `mkdir` during which another host looks the name up, and answers that the name exists. The
other host sees the folder for a second. So neither that answer nor `stat` is proof, and only a listing is.
"""

import errno
import os
import time

from dosna_like.io.coherence.mounts import is_remote
from dosna_like.io.coherence.names import GONE, exists, listdir

_TRIES = 20


def is_folder(path: str) -> bool:
    """Whether a folder is there for certain. Its names are renewed on the way."""
    if not is_remote(path):
        return os.path.isdir(path)
    try:
        listdir(path)
    except OSError:
        return False
    return True


def make_folder(path: str) -> bool:
    """Make a folder, unless the name is taken. Returns whether this call made it."""
    parent = os.path.dirname(os.path.abspath(path))
    for attempt in range(1, _TRIES + 1):
        try:
            os.mkdir(path)
        except OSError as error:
            if exists(path) or is_folder(path):  # A share that ignores case may list another spelling.
                return False
            if error.errno in GONE and not (is_remote(parent) and exists(parent)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
            if error.errno not in (*GONE, errno.EEXIST) or attempt == _TRIES:
                raise
            time.sleep(0.01 * attempt)
        else:
            break
    return True


def make_folders(path: str, below: str = "/") -> None:
    """Make a folder and those that lead to it, as far as they lie below the absolute path `below`."""
    if (path := os.path.abspath(path)) == below:
        return
    if not os.path.isdir(parent := os.path.dirname(path)):
        make_folders(parent, below)
    try:
        make_folder(path)
    except FileNotFoundError:  # The parent only seemed to be there.
        make_folders(parent, below)
        make_folder(path)
    if not os.path.isdir(path) and os.path.lexists(path):  # A file or a broken link has the name.
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
