"""Which paths other hosts may change behind this one's back."""

import contextlib
import enum
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from dosna_like.base.grid import KIB

PAGE = 64 * KIB
"""The largest unit in which a client writes back. Two hosts never write to the same one without a lock."""

_LOCAL = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_ASKED_BY_STATX = {"ceph", "gpfs", "lustre", "nfs", "nfs4", *_LOCAL}
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl"}
_UNKNOWN = "unknown", ""
SERVED = ".served"
"""A file that the first client leaves in a store, for jobs on the file server, which see a local disk."""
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


class Client(enum.Enum):
    """What it takes to get an answer of the server, and not of a cache."""

    KERNEL = enum.auto()
    """`statx` asks it."""
    GLUSTER = enum.auto()
    """Its process has a cache too. A seek passes that, and a direct read of a large file renews it."""
    OTHER = enum.auto()
    """Any other, of which we assume that `fsync` renews its cache."""


def client_of(folder: str) -> Client:
    kind = file_system(_resolved(os.path.abspath(folder)))
    if kind == "fuse.glusterfs":
        return Client.GLUSTER
    return Client.KERNEL if kind in _ASKED_BY_STATX else Client.OTHER


def agree_on_remote(folder: str, share: Callable[[bool], list[bool]]) -> bool:
    """Collective. A rank that runs on the file server itself sees a local disk, but must act as a client."""
    remote = any(share(is_remote(folder)))
    if remote:
        _treat_as_remote(folder)
    return remote


def announce_client(store: str) -> None:
    """Tell jobs on the file server that a store is used over a network, if this host does."""
    if is_remote(store) and not os.path.exists(mark := os.path.join(store, SERVED)):
        with contextlib.suppress(OSError):  # Those who may not write there cannot lose a write.
            os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o666))


def notice_clients(store: str) -> None:
    if os.access(os.path.join(store, SERVED), os.F_OK):
        _treat_as_remote(store)


def _treat_as_remote(folder: str) -> None:
    global _served
    if not is_remote(folder):
        _served += (os.path.join(os.path.realpath(folder), ""),)


def file_system(real_path: str) -> str:
    """The type of file system that holds a path without links, or "unknown"."""
    return _mount(real_path)[0]


def keeps_locks_local(folder: str) -> bool:
    """Whether it is mounted with an option under which locks succeed, and exclude no other host."""
    return not _LOCAL_LOCKS.isdisjoint(_mount(os.path.realpath(folder))[1].split(","))


@functools.lru_cache(1024)
def _mount(real_path: str) -> tuple[str, str]:
    """Its type and its options."""
    with contextlib.suppress(OSError):
        mounts = _parsed(Path("/proc/mounts").read_text(errors="replace"))
        while real_path not in mounts and real_path != (parent := os.path.dirname(real_path)):
            real_path = parent
        return mounts.get(real_path, _UNKNOWN)
    return _UNKNOWN


@functools.lru_cache(1)
def _parsed(table: str) -> dict[str, tuple[str, str]]:
    mounts = map(str.split, table.splitlines())
    return {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), each[1]): (each[2], each[3]) for each in mounts}
