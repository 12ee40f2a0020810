"""Datasets spread over several hosts: each rank owns a run of chunks, reached by one-sided MPI."""

import dataclasses
import functools
import os
import socket
import threading
from collections.abc import Sequence

import numpy as np

from dosna_like._base.copying import altered
from dosna_like._base.errors import DatasetNotFoundError
from dosna_like._base.grid import MIB, Array, Region, Tiling, at
from dosna_like._base.spans import as_bytes, read_box, write_box
from dosna_like._comm.guard import before_finalize
from dosna_like._comm.launch import library_name, load_mpi
from dosna_like._system.host import SHARED_FOLDER
from dosna_like.storage import Layout, Ranks
from dosna_like_memory._memory_volume import MemoryVolume, check_room

MOST_WINDOWS = 500  # Each costs MPICH up to three of its 2,048 communicators, and it crashes beyond them.
_LONGEST_TRANSFER = 1024 * MIB

_windows: list["WindowVolume"] = []
"""Of all stores, in the order of creation, which is the same on the ranks that share them."""


class Hosts:
    """The windows of one store, and the thread that lets other hosts reach them."""

    def __init__(self, ranks: Ranks, local_ranks: int) -> None:
        self._ranks, self._local_ranks = ranks, local_ranks
        self._stop = threading.Event()
        self._comm = ranks.comm.Dup()
        self._thread = threading.Thread(target=self._serve, name="dosna_like-memory", daemon=True)
        self._thread.start()
        before_finalize.append(self.close)

    @classmethod
    def if_several(cls, ranks: Ranks) -> "Hosts | None":
        """Collective."""
        if ranks.size == 1:
            return None
        if ranks.comm is None:
            _require_one_host(ranks)
            return None
        mpi = load_mpi()
        local = ranks.comm.Split_type(mpi.COMM_TYPE_SHARED)
        local_ranks = local.size
        local.Free()
        if local_ranks == ranks.size:
            return None
        if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
            raise RuntimeError("across hosts, the memory backend needs an MPI with MPI_THREAD_MULTIPLE")
        _require_windows(ranks)
        return cls(ranks, local_ranks)

    def _serve(self) -> None:
        """Without RDMA, a transfer waits until its target calls MPI, however long the target computes."""
        while not self._stop.wait(0.001):
            for _ in range(4):
                self._comm.Iprobe()

    def allocate(self, layout: Layout) -> "WindowVolume":
        """Collective."""
        if len(_windows) >= MOST_WINDOWS:
            raise MemoryError(
                f"too many datasets: across hosts, the memory backend holds {MOST_WINDOWS} at a time; "
                "delete some, or use the hdf5 backend"
            )
        each = max(1, -(-len(Tiling(layout.shape, layout.chunks)) // self._ranks.size))
        check_room(each * layout.chunk_nbytes * self._local_ranks, shared=self._local_ranks > 1)
        self._ranks.share(None)  # Every rank has passed the checks; MPI's own call cannot be left.
        return WindowVolume(layout, self._ranks, each, self)

    def close(self) -> None:
        """Collective."""
        if not self._stop.is_set():
            for volume in [volume for volume in _windows if volume.hosts is self]:
                volume.free()
            self._stop.set()
            self._thread.join()
            self._comm.Free()


def _require_one_host(ranks: Ranks) -> None:
    """Collective. Without MPI, ranks reach each other's datasets only through shared memory."""
    places = ranks.share((socket.gethostname(), os.stat(SHARED_FOLDER).st_dev))
    if other := next((rank for rank, place in enumerate(places) if place != places[0]), None):
        raise RuntimeError(
            f"on torch's ranks the memory backend needs one host, but rank 0 on {places[0][0]!r} and rank "
            f"{other} on {places[other][0]!r} do not share {SHARED_FOLDER}; use the hdf5 backend, a process "
            "group for each host, or MPI"
        )


def _require_windows(ranks: Ranks) -> None:
    """Collective. Open MPI 4 has none on plain TCP, where its osc/pt2pt refuses MPI_THREAD_MULTIPLE."""
    mpi = load_mpi()
    try:
        mpi.Win.Allocate(4096, comm=ranks.comm).Free()
    except mpi.Exception as error:
        raise RuntimeError(
            f"across hosts, the memory backend needs one-sided MPI with threads, but {library_name(mpi)} "
            f"made no window ({error}). Open MPI's osc/pt2pt refuses MPI_THREAD_MULTIPLE: select UCX "
            "with OMPI_MCA_osc=ucx, on plain TCP also with OMPI_MCA_opal_common_ucx_tls=any and "
            "OMPI_MCA_opal_common_ucx_devices=any; or use the hdf5 backend"
        ) from error


class WindowVolume(MemoryVolume):
    """Rank r holds `each` full-size chunks, starting with number r * each."""

    def __init__(self, layout: Layout, ranks: Ranks, each: int, hosts: Hosts) -> None:
        super().__init__(layout)
        self.hosts, self._rank, self._each, self._pid = hosts, ranks.rank, each, os.getpid()
        self._tiling = Tiling(layout.shape, layout.chunks)
        self._lock = threading.Lock()
        nbytes = -(-each * layout.chunk_nbytes // 4096) * 4096
        self._window = load_mpi().Win.Allocate(nbytes, comm=ranks.comm)
        self._own: Array | None = np.frombuffer(self._window.tomemory(), np.uint8)
        self._own[:] = 0
        self._window.Lock_all()
        self._window.Sync()
        _windows.append(self)
        ranks.share(None)

    def _memory(self) -> Array:
        if self._own is None:
            raise DatasetNotFoundError("the dataset has been replaced or deleted")
        self._window.Sync()
        return self._own

    def _pieces(self, region: Region) -> list[tuple[int, int, Region, Region]]:
        if os.getpid() != self._pid:
            raise RuntimeError("a forked worker cannot reach a memory dataset that spans hosts")
        return [
            (number // self._each, number % self._each * self.layout.chunk_nbytes, inner, outer)
            for number, inner, outer in self._tiling.pieces(region)
        ]

    def _chunk(self, memory: Array, base: int) -> Array:
        return np.ndarray(self.layout.chunks, self.layout.dtype, memory.data, base)

    def read_into(self, region: Region, out: Array) -> None:
        def get(owner: int, offset: int, buffer: Array) -> None:
            for start in range(0, len(buffer), _LONGEST_TRANSFER):
                self._window.Get(buffer[start : start + _LONGEST_TRANSFER], owner, offset + start)
            self._window.Flush(owner)

        pieces = self._pieces(region)
        with self._lock:
            memory = self._memory()
            for owner, base, inner, outer in pieces:
                if owner == self._rank:
                    at(out, outer)[...] = at(self._chunk(memory, base), inner)
                else:
                    read_box(functools.partial(get, owner), base, self.layout.chunks, inner, at(out, outer))

    def write(self, region: Region, data: Array) -> None:
        in_flight: list[Array] = []

        def put(owner: int, offset: int, buffer: Array) -> None:
            in_flight.append(buffer)
            for start in range(0, len(buffer), _LONGEST_TRANSFER):
                self._window.Put(buffer[start : start + _LONGEST_TRANSFER], owner, offset + start)

        pieces = self._pieces(region)
        with self._lock:
            memory = self._memory()
            self._writes += 1
            for owner, base, inner, outer in pieces:
                if owner == self._rank:
                    at(self._chunk(memory, base), inner)[...] = at(data, outer)
                else:
                    write_box(functools.partial(put, owner), base, self.layout.chunks, inner, at(data, outer))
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
