"""Datasets in the memory of one host, which all of its ranks map.

Each is an unlinked file in `/dev/shm`. Unlike an MPI shared window, that has no limit on their number,
reports a lack of room, and is freed only when no rank refers to it. Large chunks with short rows are each
kept in one piece, and any other dataset is one plain array.
"""

import contextlib
import copy
import dataclasses
import errno
import math
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from dosna_like.base.grid import KIB, Array, Region, Shape, Tiling, at, copy_masked, portion, size_text
from dosna_like.base.host import SHARED_FOLDER, host_memory
from dosna_like.base.spans import copy_rows
from dosna_like.io import locks
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import HUGE_PAGE, map_bytes, populate
from dosna_like.storage import Layout, Ranks, Volume, altered

_HEAD = 64  # Bytes before the rows of a dataset that grows. The first eight hold its length.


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

    def stamp(self) -> str | None:
        return f"{self._version}:{self._writes}"

    def free(self) -> None:
        """Collective. Give back what reference counting alone would not."""


class ArrayVolume(MemoryVolume):
    """One array. Its pages are freed when the last rank lets go of it, so no use can come too late."""

    def __init__(self, layout: Layout, array: Array) -> None:
        super().__init__(layout)
        self._array = array

    def as_array(self) -> Array | None:
        return self._array

    def _views(self, region: Region, values: Array) -> list[tuple[Array, Array]]:
        """The stored cells of a region, in as many views as that takes, each with its part of `values`."""
        return [(at(self._array, region), values)]

    def read_into(self, region: Region, out: Array) -> None:
        copy_rows(out, at(self._array, region))

    def write(self, region: Region, data: Array) -> None:
        self._writes += 1
        for stored, part in self._views(region, data):
            copy_rows(stored, part.astype(self.layout.dtype, copy=False))

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self._writes += 1
        np.copyto(self.peek(region), data, where=mask)

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        self._writes += 1
        for stored, part in self._views(region, data):
            copy_masked(stored, part, list(names))


class TiledVolume(ArrayVolume):
    """Each chunk in one piece. In a plain array, its short rows would each wait for memory."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self._tiling = Tiling(layout.shape, layout.chunks)
        super().__init__(layout, zeros((len(self._tiling), *layout.chunks), layout.dtype, ranks))

    @staticmethod
    def suits(layout: Layout) -> bool:
        """Large chunks with short rows, which waste little on the edges."""
        if layout.chunk_nbytes < 128 * KIB or layout.chunks[1:] == layout.shape[1:]:
            return False
        nbytes = len(Tiling(layout.shape, layout.chunks)) * layout.chunk_nbytes
        return layout.chunks[-1] * layout.dtype.itemsize <= KIB and nbytes < 1.25 * layout.nbytes

    def as_array(self) -> None:
        return None

    def as_tiles(self) -> tuple[Array, Shape]:
        return self._array, self.layout.chunks

    def peek(self, region: Region) -> Array:
        found = self._tiling.locate(region)
        return at(self._array[found[0]], found[1]) if found else super().peek(region)

    def read_into(self, region: Region, out: Array) -> None:
        for number, inner, outer in self._tiling.pieces(region):
            copy_rows(out[outer], self._array[number][inner])

    def _views(self, region: Region, values: Array) -> list[tuple[Array, Array]]:
        return [(self._array[n][inner], at(values, outer)) for n, inner, outer in self._tiling.pieces(region)]


class GrowingVolume(ArrayVolume):
    """Rows in a file that every rank has open. It never shrinks, so no mapping of it loses a page."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self.layout, self._ranks, self._file = layout, ranks, _shared_file(ranks)
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._row = math.prod(layout.shape[1:]) * layout.dtype.itemsize
        self._mapped = [np.empty(0, np.uint8)]
        """Shared with this volume at other lengths."""
        self._length = map_bytes(self._file.fd, _HEAD, writable=True).view(np.int64)[:1]
        ranks.first(lambda: self._length.fill(len(self._make_room(layout.shape[0]))))
        super().__init__(layout, self._rows(layout.shape[0]))

    def _rows(self, count: int) -> Array:
        if len(mapped := self._mapped[0]) < _HEAD + count * self._row:
            mapped = self._mapped[0] = map_bytes(self._file.fd, self._file.size(), writable=True)
        return np.ndarray((count, *self.layout.shape[1:]), self.layout.dtype, mapped.data, _HEAD)

    def _make_room(self, count: int) -> Array:
        size, needed = self._file.size(), _HEAD + count * self._row
        if needed > size:
            wanted = max(needed, size + size // 4)
            check_room(wanted - size, shared=True)
            _allocate(self._file, wanted)
        return self._rows(count)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keep appenders out."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked worker cannot append to a dataset of the memory backend")
        with self._lock, locks.locked(self._file, 0):
            yield

    def current_length(self) -> int:
        return int(self._length[0])

    def at_length(self, length: int) -> Self:
        rows = self._rows(length)
        return altered(self, layout=dataclasses.replace(self.layout, shape=rows.shape), _array=rows)

    def append_rows(self, rows: Array) -> int:
        with self.alone():
            first = self.current_length()
            self._make_room(first + len(rows))[first:] = rows
            self._length[0] = first + len(rows)
        return first

    def resize_rows(self, length: int) -> None:
        def resize() -> None:
            with self.alone():
                self.check_resize(length)
                self.fill_up_to(length)
                self._length[0] = length

        self._ranks.first(resize)

    def fill_up_to(self, length: int) -> None:
        """Make rows beyond the last, which do not show yet."""
        self._make_room(length)[self.current_length() :] = self.layout.fillvalue

    def show_rows(self) -> None:
        """Give the dataset the length of this volume."""
        self._length[0] = self.layout.shape[0]

    def stamp(self) -> None:
        """Other ranks append at any time, so a resumed call compares the values."""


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


def _shared_file(ranks: Ranks, nbytes: int = 0) -> Descriptor:
    """A file that every rank has open. It loses its name before it has pages, so a kill leaks no memory."""

    def create() -> str:
        check_room(nbytes, shared=True)
        number, path = tempfile.mkstemp(prefix="dosna_like-", dir=SHARED_FOLDER)
        stack.callback(os.unlink, path)
        os.close(number)
        os.truncate(path, nbytes)
        return path

    with contextlib.ExitStack() as stack:
        file = Descriptor(ranks.first(create), os.O_RDWR)
        ranks.first(stack.close)
    return file


def zeros(shape: Shape, dtype: np.dtype[Any], ranks: Ranks) -> Array:
    """Collective. An array that every rank maps."""
    nbytes = math.prod(shape) * dtype.itemsize
    if ranks.size == 1 or not nbytes:
        check_room(nbytes, shared=False)
        return np.zeros(shape, dtype)
    with _shared_file(ranks, nbytes) as file:
        try:
            mapped = map_bytes(file.fd, nbytes, writable=True)
        except OSError as error:
            raise MemoryError(f"cannot map another dataset ({error.strerror}); delete some first") from None
        # Each rank takes the pages that it is likely to write. `posix_fallocate` would let only one work.
        pages = portion(-(-nbytes // HUGE_PAGE), ranks.rank, ranks.size)
        if not all(ranks.share(populate(mapped[pages.start * HUGE_PAGE : pages.stop * HUGE_PAGE]))):
            ranks.first(lambda: _allocate(file, nbytes))
    return np.ndarray(shape, dtype, mapped.data)


def _allocate(file: Descriptor, nbytes: int) -> None:
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fd, 0, nbytes)
    except OSError as error:
        raise _short_of_shared_memory(nbytes) if error.errno == errno.ENOSPC else error from None
