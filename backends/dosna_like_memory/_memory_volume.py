"""Datasets in the memory of one host, which all of its ranks map."""

import copy
import errno
import math
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._base.grid import (
    KIB,
    Array,
    Region,
    Shape,
    Tiling,
    at,
    copy_masked,
    cut,
    portion,
    relative,
    size_text,
)
from dosna_like._base.spans import copy_rows
from dosna_like._graph.arrays import Tiled
from dosna_like._system.host import SHARED_FOLDER, host_memory
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.memory_maps import HUGE_PAGE, map_bytes, populate
from dosna_like.storage import Layout, Ranks, Volume


class MemoryVolume(Volume):
    """Every rank keeps its own copy of the attributes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._attrs: dict[str, Any] = {}
        self._version, self._writes = uuid.uuid4().hex, 0

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a dataset of the memory backend cannot be pickled; copy it to an hdf5 pool first")

    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._attrs)

    def attr(self, name: str) -> Any:
        return copy.deepcopy(self._attrs[name])

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        self._attrs.update(changes)  # In place, since a volume at another length shares them.
        for name in [name for name, value in changes.items() if value is None]:
            del self._attrs[name]

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        """Each chunk is addressable memory."""
        self._writes += 1
        for part in cut(region, self.layout.chunks):
            copy_masked(self.peek(part), at(data, relative(part, region)), list(names))

    def stamp(self) -> str | None:
        return f"{self._version}:{self._writes}"

    def free(self) -> None:
        """Collective. Give back what reference counting alone would not."""


class SharedVolume(MemoryVolume):
    """A plain array. Its pages are freed when the last rank lets go of it, so no use can come too late."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        super().__init__(layout)
        self._array = _zeros(layout.shape, layout.dtype, ranks)

    def read_into(self, region: Region, out: Array) -> None:
        copy_rows(out, at(self._array, region))

    def as_array(self) -> Array:
        return self._array

    def write(self, region: Region, data: Array) -> None:
        self._writes += 1
        copy_rows(at(self._array, region), data.astype(self.layout.dtype, copy=False))

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self._writes += 1
        np.copyto(at(self._array, region), data, where=mask)


class TiledVolume(MemoryVolume, Tiled):
    """Each chunk in one piece. In a plain array, its short rows would each wait for memory."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        super().__init__(layout)
        self._tiling = Tiling(layout.shape, layout.chunks)
        self._tiles = _zeros((len(self._tiling), *layout.chunks), layout.dtype, ranks)

    @staticmethod
    def suits(layout: Layout) -> bool:
        """Large chunks with short rows, which waste little on the edges."""
        if layout.chunk_nbytes < 128 * KIB or layout.chunks[1:] == layout.shape[1:]:
            return False
        nbytes = len(Tiling(layout.shape, layout.chunks)) * layout.chunk_nbytes
        return layout.chunks[-1] * layout.dtype.itemsize <= KIB and nbytes < 1.25 * layout.nbytes

    def as_tiles(self) -> tuple[Array, Shape]:
        return self._tiles, self.layout.chunks

    def peek(self, region: Region) -> Array:
        found = self._tiling.locate(region)
        return at(self._tiles[found[0]], found[1]) if found else super().peek(region)

    def read_into(self, region: Region, out: Array) -> None:
        for number, inner, outer in self._tiling.pieces(region):
            copy_rows(out[outer], self._tiles[number][inner])

    def write(self, region: Region, data: Array) -> None:
        self._writes += 1
        for number, inner, outer in self._tiling.pieces(region):
            copy_rows(self._tiles[number][inner], data[outer].astype(self.layout.dtype, copy=False))

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self._writes += 1
        np.copyto(self.peek(region), data, where=mask)


def _zeros(shape: Shape, dtype: np.dtype[Any], ranks: Ranks) -> Array:
    """Collective. An array that every rank maps."""
    nbytes = math.prod(shape) * dtype.itemsize
    ranks.first(lambda: check_room(nbytes, shared=ranks.size > 1))
    if ranks.size == 1 or not nbytes:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, _shared_bytes(nbytes, ranks).data)


def check_room(nbytes: int, *, shared: bool) -> None:
    """Refuse now what would end in SIGBUS or the out-of-memory killer."""
    if nbytes > host_memory():
        raise MemoryError(
            f"the dataset needs {size_text(nbytes)} on this host, which has {size_text(host_memory())} of "
            "memory free; use the hdf5 backend, or more hosts"
        )
    if shared and nbytes > shutil.disk_usage(SHARED_FOLDER).free:
        raise _short_of_shared_memory(nbytes)


def _short_of_shared_memory(nbytes: int) -> MemoryError:
    return MemoryError(
        f"the dataset needs {size_text(nbytes)} of shared memory, but {SHARED_FOLDER} has "
        f"{size_text(shutil.disk_usage(SHARED_FOLDER).free)} free; enlarge it (in Docker, with --shm-size), "
        "delete datasets, or use the hdf5 backend"
    )


def shared_file(ranks: Ranks) -> Descriptor:
    """An empty file that every rank has open. It has lost its name already, so a kill leaks no memory."""
    path = ranks.first(lambda: os.path.join(SHARED_FOLDER, f"dosna_like-{uuid.uuid4().hex}"))
    try:
        if ranks.rank == 0:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        ranks.share(None)
        file = Descriptor(path, os.O_RDWR)
        ranks.share(None)
    finally:
        if ranks.rank == 0 and os.path.exists(path):
            os.unlink(path)
    return file


def _shared_bytes(nbytes: int, ranks: Ranks) -> Array:
    """Zeroed bytes that every rank maps."""
    with shared_file(ranks) as file:
        ranks.first(lambda: file.resize(nbytes))
        try:
            mapped = map_bytes(file.fd, nbytes, writable=True)
        except OSError as error:
            raise MemoryError(f"cannot map another dataset ({error.strerror}); delete some first") from None
        # Each rank takes the pages that it is likely to write. `posix_fallocate` would let only one work.
        pages = portion(-(-nbytes // HUGE_PAGE), ranks.rank, ranks.size)
        if not all(ranks.share(populate(mapped[pages.start * HUGE_PAGE : pages.stop * HUGE_PAGE]))):
            ranks.first(lambda: allocate(file, nbytes))
        return mapped


def allocate(file: Descriptor, nbytes: int) -> None:
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fd, 0, nbytes)
    except OSError as error:
        raise _short_of_shared_memory(nbytes) if error.errno == errno.ENOSPC else error from None
