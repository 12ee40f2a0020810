"""Files as memory."""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

from dosna_like.base.grid import MIB, Array
from dosna_like.io.descriptor import libc

libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_POPULATE_WRITE, _COLLAPSE = 23, 25  # Since Linux 5.14 and 6.1.
_FIXED = 0x10
HUGE_PAGE = 2 * MIB

_sizes: dict[int, int] = {}
"""Of each mapping, by its address."""


class _Mapping:
    """Mapped bytes that last while an array refers to them. Unlike `mmap.mmap`, it holds no descriptor."""

    def __init__(self, fd: int, size: int, writable: bool) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        alignment = HUGE_PAGE if size >= HUGE_PAGE else 1  # Huge pages need a mapping that starts on one.
        start = _mapped(None, room := size + alignment - 1, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        _sizes[start] = room
        weakref.finalize(self, _unmap, start).atexit = False
        address = _mapped(start + -start % alignment, size, access, mmap.MAP_SHARED | _FIXED, fd)
        self.__array_interface__ = {"data": (address, not writable), "shape": (size,), "typestr": "|u1"}


def _mapped(address: int | None, size: int, access: int, flags: int, fd: int) -> int:
    found: int = libc.mmap(address, size, access, flags, fd, 0)
    if found == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return found


def _unmap(address: int) -> None:
    libc.munmap(address, _sizes.pop(address))


def mapped_bytes() -> int:
    """The address space that the mappings of `map_bytes` take."""
    return sum(_sizes.copy().values())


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
