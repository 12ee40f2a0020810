"""Changing a live file so that a kill at any moment leaves it repairable.

The change is first recorded in a hidden sidecar file, then applied, then cleared. The sidecar also
carries the locks: byte 0 for changing metadata, and byte 1 + n for chunk n.
"""

import contextlib
import hashlib
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dosna_like._formats.hdf5.overlay import Overlay
from dosna_like._formats.hdf5.structure import Read
from dosna_like._system import locks
from dosna_like._system.files import Descriptor

_HEAD = struct.Struct("<8sQI")  # Magic, length of the patches, their CRC-32.
_PATCH = struct.Struct("<QQ")  # Offset, length; then that many old bytes, and as many new.
_MAGIC = b"DNREDO01"
SIDECAR_SUFFIX = ".lock"


class Patch(NamedTuple):
    offset: int
    old: bytes
    new: bytes


def sidecar_path(path: str) -> str:
    folder, name = os.path.split(path)
    if len(os.fsencode(name)) > 240:
        name = hashlib.sha256(os.fsencode(name)).hexdigest() + ".h5"
    return os.path.join(folder, f".{name}{SIDECAR_SUFFIX}")


def pending(sidecar: Descriptor, read: Read) -> list[Patch]:
    """The change that a killed writer recorded, if the file is still somewhere between before and after."""
    head = sidecar.read(0, _HEAD.size)
    if len(head) < _HEAD.size or not head.startswith(_MAGIC):
        return []
    _, length, checksum = _HEAD.unpack(head)
    body = sidecar.read(_HEAD.size, min(length, sidecar.size()))
    if zlib.crc32(body) != checksum:  # The kill came while recording, so nothing was applied.
        return []
    patches, position = [], 0
    while position + _PATCH.size <= len(body):
        offset, size = _PATCH.unpack_from(body, position)
        position += _PATCH.size + 2 * size
        if position > len(body) or offset >= 1 << 62:
            return []
        patches.append(
            Patch(offset, body[position - 2 * size : position - size], body[position - size : position])
        )
    return patches if all(_in_between(read(p.offset, len(p.old)), p) for p in patches) else []


def _in_between(found: bytes, patch: Patch) -> bool:
    return len(found) == len(patch.old) and all(
        byte in pair for byte, pair in zip(found, zip(patch.old, patch.new, strict=True), strict=True)
    )


@contextlib.contextmanager
def settled(file: Descriptor) -> Iterator[Overlay]:
    """The file with no change under way, and a killed writer's change completed in memory."""
    view = Overlay(file.read, file.size())
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError, PermissionError, locks.NoLocksError):
            sidecar = stack.enter_context(Descriptor(sidecar_path(os.path.realpath(file.path))))
            stack.enter_context(locks.locked(sidecar, 0, shared=True))
            view = Overlay(file.read, file.size())
            for patch in pending(sidecar, file.read) if file.is_at(file.path) else ():
                view.put(patch.offset, patch.new)
        yield view


def is_recorded(sidecar: Descriptor) -> bool:
    return sidecar.read(0, len(_MAGIC)) == _MAGIC


def replay(sidecar: Descriptor, file: Descriptor, sync: bool) -> None:
    """Complete a killed writer's change. The caller holds the metadata lock."""
    if is_recorded(sidecar):
        _apply(sidecar, file, pending(sidecar, file.read), sync)


def commit(sidecar: Descriptor, file: Descriptor, changes: Iterable[tuple[int, bytes]], sync: bool) -> None:
    """Make all of the (offset, bytes) changes, in order. The caller holds the metadata lock."""
    patches = [Patch(offset, file.read(offset, len(new)), new) for offset, new in changes]
    body = b"".join(_PATCH.pack(patch.offset, len(patch.new)) + patch.old + patch.new for patch in patches)
    if sync:
        os.fsync(file.fd)
    sidecar.write(0, _HEAD.pack(_MAGIC, len(body), zlib.crc32(body)) + body)
    if sync:
        os.fsync(sidecar.fd)
    _apply(sidecar, file, patches, sync)


def _apply(sidecar: Descriptor, file: Descriptor, patches: list[Patch], sync: bool) -> None:
    for patch in patches:
        file.write(patch.offset, patch.new)
    if sync:
        os.fsync(file.fd)
    sidecar.write(0, bytes(len(_MAGIC)))
