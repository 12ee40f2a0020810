"""Which paths other hosts may change behind this one's back."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from dosna_like._grid import KIB

PAGE = 64 * KIB
"""The largest unit in which a client writes back. Two hosts never write to the same one without a lock."""

_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_served: tuple[str, ...] = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in os.environ.get("DOSNA_LIKE_SERVED", "").split(os.pathsep)
    if folder
)
"""Folders on a local disk that other hosts mount."""
_resolved = functools.lru_cache(1024)(os.path.realpath)


def is_remote(folder: str) -> bool:
    """Whether the files in a folder may be shared with other hosts."""
    folder = _resolved(folder if folder.startswith("/") else os.path.abspath(folder))
    return file_system(folder) not in _LOCAL or bool(_served and f"{folder}/".startswith(_served))


def agree_on_remote(folder: str, share: Callable[[bool], list[bool]]) -> bool:
    """Collective. A rank that runs on the file server itself sees a local disk, but must act as a client."""
    global _served
    remote = any(share(is_remote(folder)))
    if remote and not is_remote(folder):
        _served += (os.path.join(os.path.realpath(folder), ""),)
    return remote


@functools.lru_cache(1024)
def file_system(real_path: str) -> str:
    """The type of file system that holds a path without links, or "unknown"."""
    with contextlib.suppress(OSError):
        mounts = [line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
        kinds = {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), mount[1]): mount[2] for mount in mounts}
        for folder in (Path(real_path), *Path(real_path).parents):
            if str(folder) in kinds:
                return kinds[str(folder)]
    return "unknown"
