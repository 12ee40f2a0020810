"""Files and folders that are read for a long time, and files as memory, within the process's limits."""

import ctypes
import functools
import hashlib
import mmap
import os
import resource
import sys
import weakref
from collections import OrderedDict
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dosna_like.base import host
from dosna_like.base.grid import MIB, Array
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor, Signature, libc, statx
from dosna_like.storage import altered

Kind: TypeAlias = Literal["foreign", "stored", "written"]
"""A user's file; a dataset, which has a version of its own; or one that ranks may write between reads."""

_MOST_OPEN = 4096
_open_files: OrderedDict[weakref.ref["File"], None] = OrderedDict()
"""Those that have a descriptor, from the oldest on."""

libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_POPULATE_WRITE, _COLLAPSE = 23, 25  # Since Linux 5.14 and 6.1.
_FIXED = 0x10
HUGE_PAGE = 2 * MIB

_mapped_sizes: dict[int, int] = {}
"""Of each mapping, by its address."""


class _Marks(NamedTuple):
    """What a file was like when it was first opened."""

    host: str
    inode: int
    born: int
    signature: Signature

    @classmethod
    def of(cls, file: Descriptor, kind: Kind, earlier: "_Marks | None") -> "_Marks":
        """Those of a file that is new to us, or else the `earlier` ones, which it must fit."""
        found = cls(os.uname().nodename, os.fstat(file.fd).st_ino, statx(file.fd), Descriptor.signature(file))
        if earlier and not earlier.fit(found, kind):
            raise OSError(f"{file.path} has been replaced since this handle was made; open it again")
        return earlier or found

    def fit(self, found: "_Marks", kind: Kind) -> bool:
        """Inode numbers are reused. Another host may have a copy, which kept the length and the time."""
        unchanged = found.signature == self.signature
        if (found.inode, found.born) == (self.inode, self.born):
            return bool(self.born) or unchanged or kind != "foreign"
        return unchanged and found.host != self.host


def origin_of_file(path: str, fd: int | None = None) -> str:
    """Text that two processes share only if they have opened one file. It is empty if the file is gone."""
    try:
        status = os.stat(path if fd is None else fd)
    except FileNotFoundError:
        return ""
    return _origin(os.path.realpath(path), status.st_ino, (status.st_size, status.st_mtime_ns))


def _origin(real_path: str, inode: int, facts: object) -> str:
    """Hosts may each have a local file of one name. Clients of a server may each number its files anew."""
    local = "" if coherence.is_remote(os.path.dirname(real_path)) else f"{os.uname().nodename}:{inode}"
    return f"{real_path} {local} {facts}"


class Folder:
    """One folder that is read for a long time. `check` raises once its name has gone to another."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        with Descriptor(path) as folder:
            self._marks = _Marks.of(folder, "stored", None)
        self.origin = _origin(os.path.realpath(path), self._marks.inode, "folder")

    def check(self) -> None:
        with Descriptor(self.path) as folder:
            _Marks.of(folder, "stored", self._marks)

    def stamp(self) -> str:
        """A digest of the name, length and time of every file in it."""
        self.check()
        total, local = hashlib.sha256(), not coherence.is_remote(self.path)
        for folder, inner, names in os.walk(self.path, followlinks=True):
            inner.sort()
            for path in (os.path.join(folder, name) for name in sorted(names)):
                try:
                    status = os.stat(path)
                except FileNotFoundError:  # A writer has just given it another name.
                    continue
                inode = local and status.st_ino  # A file may be replaced within one tick of the clock.
                facts = path, inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                total.update(ascii(facts).encode())
        return total.hexdigest()


class File:
    """One file that is read for a long time, whichever has its name later.

    It gives up its descriptor when too many others are open. If the name has gone to another file by the
    time that it is needed again, or is unpickled, it raises.
    """

    def __init__(self, path: str, kind: Kind = "foreign", marks: _Marks | None = None) -> None:
        self.path, self.real_path, self.kind = os.path.abspath(path), os.path.realpath(path), kind
        self._descriptor: Descriptor | None = None
        self._mapped: tuple[Descriptor, Array | None] | None = None
        self.views: tuple[Any, ...] = ()
        """What a reader has made of the mapping. It is kept here, so that it goes with the descriptor."""
        self.remote = self._open(marks).remote

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.path, self.kind, self.marks)

    def open(self) -> Descriptor:
        """The descriptor. Keep it while using its number: that is what holds it open."""
        return self._descriptor or self._open(self.marks)

    def _open(self, marks: _Marks | None) -> Descriptor:
        descriptor = coherence.open_watched(self.path, self.real_path, eager=self.kind == "written")
        self.marks = _Marks.of(descriptor, self.kind, marks)
        self._descriptor, forget = descriptor, _open_files.pop  # This module's names may be gone at exit.
        _open_files[weakref.ref(self, lambda gone: forget(gone, None))] = None
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        share = limit // (6 if descriptor.remote else 4)  # A remote file may take three descriptors.
        while len(_open_files) > (min(share, _MOST_OPEN) if limit > 0 else _MOST_OPEN):
            if oldest := _open_files.popitem(last=False)[0]():
                oldest._descriptor, oldest._mapped, oldest.views = None, None, ()
        return descriptor

    @functools.cached_property
    def origin(self) -> str:
        """Text that two processes share only if they have opened one file."""
        # A dataset is written in place, and its version tells it from others.
        return _origin(self.real_path, self.marks.inode, self.kind == "foreign" and self.marks.signature[:2])

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether the page cache is unlikely to keep it, beside the files that are mapped."""
        return host.outgrows_cache(self.open().size(), sum(_mapped_sizes.copy().values()))

    def is_same(self, other: Descriptor) -> bool:
        """Whether another descriptor, opened by the same path, is of this file."""
        return os.fstat(other.fd).st_ino == self.marks.inode

    def through(self, descriptor: Descriptor) -> "File":
        """This file as a writer sees it, through the descriptor that it has opened under its lock."""
        return altered(self, _descriptor=descriptor) if descriptor.remote else self

    def moved_to(self, path: str) -> None:
        self.path, self.real_path = path, os.path.realpath(path)
        if descriptor := self._descriptor:
            descriptor.path = path

    def signature(self) -> Signature:
        """What changes when the file does."""
        return (self._descriptor or self.open()).signature()

    def mapping(self, end: int) -> Array | None:
        """The file's bytes, if the first `end` of them exist and can be touched without risk of SIGBUS.

        A user's file has none, since its owner may truncate it at any moment.
        """
        if self.remote or self.kind == "foreign":
            return None
        descriptor, mapped = self._descriptor or self.open(), self._mapped
        if os.lseek(descriptor.fd, 0, os.SEEK_END) < end:
            return None
        if mapped is None or mapped[0] is not descriptor or (mapped[1] is not None and len(mapped[1]) < end):
            mapped = self._mapped = descriptor, self._map(descriptor)
        return mapped[1]

    def _map(self, descriptor: Descriptor) -> Array | None:
        status = os.fstat(descriptor.fd)
        # Reading a hole of a tmpfs file allocates a page, and there may be none left.
        in_memory = coherence.file_system(os.path.dirname(self.real_path)) == "tmpfs"
        if in_memory and status.st_blocks * 512 < status.st_size:
            return None
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit > 0 and sum(_mapped_sizes.copy().values()) + status.st_size > limit // 4:
            return None  # The rest of the address space is for computing.
        if not in_memory and self.is_large:
            return None  # A page fault reads all around it, and pushes out what is needed.
        try:
            return map_bytes(descriptor.fd, status.st_size)
        except OSError:  # Positioned reads still work.
            return None


class _Mapping:
    """Mapped bytes that last while an array refers to them. Unlike `mmap.mmap`, it holds no descriptor."""

    def __init__(self, fd: int, size: int, writable: bool) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        alignment = HUGE_PAGE if size >= HUGE_PAGE else 1  # Huge pages need a mapping that starts on one.
        start = _mapped(None, room := size + alignment - 1, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        _mapped_sizes[start] = room
        weakref.finalize(self, _unmap, start).atexit = False
        address = _mapped(start + -start % alignment, size, access, mmap.MAP_SHARED | _FIXED, fd)
        self.__array_interface__ = {"data": (address, not writable), "shape": (size,), "typestr": "|u1"}


def _mapped(address: int | None, size: int, access: int, flags: int, fd: int) -> int:
    found: int = libc.mmap(address, size, access, flags, fd, 0)
    if found == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return found


def _unmap(address: int) -> None:
    libc.munmap(address, _mapped_sizes.pop(address))


def map_bytes(fd: int, size: int, *, writable: bool = False) -> Array:
    return np.asarray(_Mapping(fd, size, writable))


def populate(mapped: Array) -> bool:
    """Allocate a mapping's pages now, where a lack of room is no SIGBUS. False if that did not work."""
    if sys.platform != "linux":
        return False
    # Shared memory gets huge pages only on request, and only where it has a page already.
    for start in range(0, len(mapped) - HUGE_PAGE + 1, HUGE_PAGE):
        address = mapped.ctypes.data + start
        if libc.madvise(address, 1, _POPULATE_WRITE) or libc.madvise(address, HUGE_PAGE, _COLLAPSE):
            break
    return not len(mapped) or not libc.madvise(mapped.ctypes.data, len(mapped), _POPULATE_WRITE)
