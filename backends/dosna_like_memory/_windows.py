"""Datasets spread over several hosts: each rank owns a run of chunks, reached by one-sided MPI.

A thread calls `Iprobe`, so that transfers need not wait for a busy owner.
"""

import contextlib
import dataclasses
import os
import socket
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from dosna_like.base.errors import DatasetNotFoundError
from dosna_like.base.grid import MIB, Array, Region, Tiling, at
from dosna_like.base.host import SHARED_FOLDER
from dosna_like.base.spans import as_bytes, read_box, write_box
from dosna_like.storage import Layout, Ranks, Store, altered
from dosna_like_memory._volumes import MemoryVolume, check_room

MOST_WINDOWS = 500  # Each costs MPICH up to three of its 2,048 communicators, and it crashes beyond them.
_LONGEST_TRANSFER = 1024 * MIB
_UNUSED_TAG = 32767

_windows: list["WindowVolume"] = []
"""Of all stores, in the order of creation, which is the same on the ranks that share them."""
_on_host: weakref.WeakKeyDictionary[Ranks, int] = weakref.WeakKeyDictionary()


def ranks_on_host(ranks: Ranks) -> int:
    """Collective. How many share this rank's memory. Raises if the others could not reach it.

    MPI's answer takes messages from every rank to every other, so it is kept.
    """
    if ranks not in _on_host:
        with ranks.together():
            count = _count_on_host(ranks)
        _on_host[ranks] = count
    return _on_host[ranks]


def _count_on_host(ranks: Ranks) -> int:
    mpi = ranks.mpi
    if mpi is None:
        places = ranks.share((socket.gethostname(), os.stat(SHARED_FOLDER).st_dev))
        if other := next((rank for rank, place in enumerate(places) if place != places[0]), None):
            raise RuntimeError(
                f"on torch's ranks the memory backend needs one host, but rank 0 on {places[0][0]!r} and "
                f"rank {other} on {places[other][0]!r} do not share {SHARED_FOLDER}; use the hdf5 backend, a "
                "process group for each host, or MPI"
            )
        return ranks.size
    ranks.share(None)  # MPI's own calls cannot be left, so no rank may have failed.
    local = ranks.comm.Split_type(mpi.COMM_TYPE_SHARED)
    count: int = local.size
    local.Free()
    if count == ranks.size:
        return count
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
        raise RuntimeError("across hosts, the memory backend needs an MPI with MPI_THREAD_MULTIPLE")
    try:
        mpi.Win.Allocate(4096, comm=ranks.comm).Free()
    except mpi.Exception as error:
        raise RuntimeError(
            f"across hosts, the memory backend needs one-sided MPI with threads, but {mpi.get_vendor()[0]} "
            f"made no window ({error}). Open MPI's osc/pt2pt refuses MPI_THREAD_MULTIPLE: select UCX "
            "with OMPI_MCA_osc=ucx, on plain TCP also with OMPI_MCA_opal_common_ucx_tls=any and "
            "OMPI_MCA_opal_common_ucx_devices=any; or use the hdf5 backend"
        ) from error
    return count


def free_windows(store: Store | None = None) -> None:
    """Collective. Those of one store, or all."""
    for volume in [volume for volume in _windows if store in (volume.store, None)]:
        volume.free()


class _Progress(threading.Thread):
    """Without RDMA, a transfer waits until its target calls MPI, however long the target computes.

    The windows of the same ranks share one such thread, which ends with the last of them.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(name="dosna_like-memory", daemon=True)
        self.ranks, self.ended = ranks, threading.Event()
        self.start()

    def run(self) -> None:
        while not self.ended.wait(0.001):
            for _ in range(4):
                self.ranks.comm.Iprobe(tag=_UNUSED_TAG)


class WindowVolume(MemoryVolume):
    """Rank r holds `_each` full-size chunks, starting with number r * _each. Creating it is collective."""

    def __init__(self, layout: Layout, store: Store, local_ranks: int) -> None:
        if len(_windows) >= MOST_WINDOWS:
            raise MemoryError(
                f"too many datasets: across hosts, the memory backend holds {MOST_WINDOWS} at a time; "
                "delete some, or use the hdf5 backend"
            )
        super().__init__(layout)
        self.store, self._pid, self._lock, ranks = store, os.getpid(), threading.Lock(), store.ranks
        self._tiling = Tiling(layout.shape, layout.chunks)
        self._each = max(1, -(-len(self._tiling) // ranks.size))
        nbytes = self._each * layout.chunk_nbytes
        check_room(nbytes * local_ranks, shared=local_ranks > 1)
        ranks.share(None)  # Every rank has passed the checks; MPI's own call cannot be left.
        self._window = ranks.mpi.Win.Allocate(nbytes + -nbytes % 4096, comm=ranks.comm)
        self._own: Array | None = np.frombuffer(self._window.tomemory(), np.uint8)
        self._own[:] = 0
        self._window.Lock_all()
        self._window.Sync()
        running = (other._progress for other in _windows if other.store.ranks is ranks)
        self._progress: _Progress = next(running, None) or _Progress(ranks)
        _windows.append(self)
        ranks.at_exit(free_windows)
        ranks.share(None)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Array]:
        """This rank's chunks, with the window kept from other threads."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked worker cannot reach a memory dataset that spans hosts")
        with self._lock:
            if self._own is None:
                raise DatasetNotFoundError("the dataset has been replaced or deleted")
            self._window.Sync()
            yield np.ndarray((self._each, *self.layout.chunks), self.layout.dtype, self._own.data)

    def read_into(self, region: Region, out: Array) -> None:
        def get(offset: int, buffer: Array) -> None:
            for start in range(0, len(buffer), _LONGEST_TRANSFER):
                self._window.Get(buffer[start : start + _LONGEST_TRANSFER], owner, offset + start)
            self._window.Flush(owner)

        with self._locked() as own:
            for number, inner, outer in self._tiling.pieces(region):
                owner, place = divmod(number, self._each)
                if owner == self.store.ranks.rank:
                    at(out, outer)[...] = at(own[place, ...], inner)
                else:
                    read_box(get, place * self.layout.chunk_nbytes, self.layout.chunks, inner, at(out, outer))

    def write(self, region: Region, data: Array) -> None:
        in_flight: list[Array] = []

        def put(offset: int, buffer: Array) -> None:
            in_flight.append(buffer)
            for start in range(0, len(buffer), _LONGEST_TRANSFER):
                self._window.Put(buffer[start : start + _LONGEST_TRANSFER], owner, offset + start)

        with self._locked() as own:
            self._writes += 1
            for number, inner, outer in self._tiling.pieces(region):
                (owner, place), part = divmod(number, self._each), at(data, outer)
                if owner == self.store.ranks.rank:
                    at(own[place, ...], inner)[...] = part
                else:
                    write_box(put, place * self.layout.chunk_nbytes, self.layout.chunks, inner, part)
                    self._window.Flush(owner)
                    in_flight.clear()
            self._window.Sync()

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        """A field is a run of bytes in each record, so records are taken for a last axis of bytes."""
        layout, fields = self.layout, self.layout.dtype.fields
        assert fields
        size, grid = layout.dtype.itemsize, self._tiling
        bytewise = dataclasses.replace(layout, dtype=np.dtype("u1"), chunks=(*layout.chunks, size))
        volume = altered(self, layout=bytewise, _tiling=Tiling((*grid.shape, size), bytewise.chunks))
        records = as_bytes(np.ascontiguousarray(data)).reshape(*data.shape, size)
        for dtype, offset, *_ in (fields[name] for name in names):
            if dtype.itemsize:
                part = slice(offset, offset + dtype.itemsize)
                volume.write((*region, part), records[..., part])
        self._writes += 1

    def free(self) -> None:
        with self._lock:
            if self._own is not None:
                self._own = None
                _windows.remove(self)
                self._window.Unlock_all()
                self._window.Free()
                if all(other._progress is not self._progress for other in _windows):
                    self._progress.ended.set()
                    self._progress.join()
