"""Changing a live file so that a kill at any moment leaves it repairable, and with `sync` a power cut too.

The change is first recorded in the sidecar, then applied, then cleared. One of chunks has the superblock
and then, for each page of the index, its entries and its checksum. One of attributes ends with the
superblock, which until then is marked so that HDF5 refuses the file.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterable, Iterator

from dosna_like.formats.hdf5 import committed
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.patches import MARK, Patch, decoded, encoded
from dosna_like.formats.hdf5.structure import SIGNATURE, Read, Superblock
from dosna_like.io import coherence, locks
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.sidecar import read_locked
from dosna_like.io.syncing import sync_path

_HEAD = struct.Struct("<8sQI")  # Magic, length of the patches, their CRC-32.
_MAGIC = b"DNREDO01"
_HEADERS = b"OHDR", b"OCHK"  # How the blocks of a dataset's header start.


def _pending(sidecar: Descriptor, read: Read) -> list[Patch]:
    """The change that a killed writer recorded, if the file is still somewhere between before and after."""
    _, length, checksum = _HEAD.unpack(sidecar.read(0, _HEAD.size).ljust(_HEAD.size, b"\0"))
    body = sidecar.read(_HEAD.size, min(length, sidecar.size()))
    if zlib.crc32(body) != checksum:  # The kill came while recording, so nothing was applied.
        return []
    return _applicable(decoded(body), read)


def _applicable(patches: list[Patch], read: Read) -> list[Patch]:
    """All patches, unless another program has changed the file since. Then a torn page is still mended."""

    def is_under_way(patch: Patch) -> bool:
        return patch.is_under_way(read)

    if all(map(is_under_way, patches)):
        return patches
    pages = list(zip(patches[1::2], patches[2::2], strict=False))
    if any(len(checksum.new) != 4 for _, checksum in pages):
        return []
    begun = (page for page in pages if all(map(is_under_way, page)) and page[0].found(read) != page[0].old)
    return [patch for page in begun for patch in page]


@contextlib.contextmanager
def settled(file: Descriptor) -> Iterator[Overlay]:
    """The file with no change under way, and a killed writer's change completed in memory."""
    file = file.file if isinstance(file, committed.Applied) else file
    with read_locked(file) as sidecar:
        if sidecar:
            file.renew(sidecar)
        view = Overlay(file.read, file.size())
        magic = sidecar and sidecar.read(0, len(_MAGIC))
        if magic == committed.MAGIC and file.is_at(file.path):
            view = committed.view_of(file) or view
        elif sidecar and magic == _MAGIC and file.is_at(file.path):
            patches = _pending(sidecar, file.read)
            for offset, old, _ in patches[-1:]:
                # Chunks are looked up in the file itself, so an append shows only once its length is there.
                if old.startswith(_HEADERS) and file.read(offset, len(old)) == old:
                    patches.pop()
            for patch in patches:
                view.put(patch.offset, patch.new)
        yield view


def is_recorded(sidecar: Descriptor) -> bool:
    return sidecar.read(0, len(_MAGIC)) == _MAGIC


def replay(sidecar: Descriptor, file: Descriptor, sync: bool) -> None:
    """Complete a killed writer's change. The caller holds the metadata lock."""
    if is_recorded(sidecar):
        _apply(sidecar, file, _pending(sidecar, file.read), sync)


def commit(sidecar: Descriptor, file: Descriptor, changes: Iterable[tuple[int, bytes]], sync: bool) -> None:
    """Make all of the (offset, bytes) changes, in order. The caller holds the metadata lock."""
    patches = [Patch(offset, file.read(offset, len(new)), new) for offset, new in changes]
    body = encoded(patches)
    if not file.remote and not sidecar.size():
        with locks.locked(file, 0):  # Wait for the readers that came when there was no sidecar.
            pass
    coherence.count_change(sidecar)  # Before the change too, in case of a kill.
    is_new = sync and not sidecar.size()
    if sync:  # An index may point only to bytes that are on the disk.
        file.sync()
    try:
        sidecar.write(0, _HEAD.pack(_MAGIC, len(body), zlib.crc32(body)) + body)
        if sync:
            sidecar.sync()
        if is_new:
            sync_path(os.path.dirname(sidecar.path))
        _apply(sidecar, file, patches, sync)
    except OSError:  # A change that has failed, as on a full disk, must not happen later.
        with contextlib.suppress(OSError):
            for offset, old, _ in patches:
                if file.read(offset, len(old)) != old:
                    file.write(offset, old)
            _apply(sidecar, file, [], sync)
        raise


def _apply(sidecar: Descriptor, file: Descriptor, patches: list[Patch], sync: bool) -> None:
    if patches and not patches[-1].offset:
        file.write(0, Superblock(patches[-1].old).with_flags(MARK))
    for patch in patches:
        if sync and patch is patches[-1] and patch.new.startswith((SIGNATURE, *_HEADERS)):
            file.sync()  # This one shows readers the rest.
        if patch.new != patch.old or patch is patches[-1]:
            file.write(patch.offset, patch.new)
    if sync:
        file.sync()
    sidecar.write(0, bytes(len(_MAGIC)))
    coherence.count_change(sidecar)
