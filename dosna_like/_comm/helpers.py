"""Small conveniences for scripts that run on one rank or many."""

import contextlib
import sys
import time
from typing import Any, Self

from dosna_like._comm import launch, pytorch
from dosna_like._comm.choice import group_of
from dosna_like.base.errors import CollectiveError


def mpi_comm(comm: Any = None) -> Any:
    """`comm`, or else MPI's world communicator. Independent.

    None in a worker process, in a serial run without an MPI library, and where the default ranks are not
    MPI's, as under torchrun; every `comm=` accepts that.
    """
    if comm is not None:
        return comm
    if launch.setting() in ("self", "torch") or (pytorch.is_worker() and not group_of().mpi):
        return None
    if launch.world() is None and launch.may_start_mpi():
        with contextlib.suppress(CollectiveError):
            launch.load_mpi()
    return launch.world()


def mpi_rank(comm: Any = None) -> int:
    """This process's rank. Independent."""
    return group_of(comm).rank


def mpi_size(comm: Any = None) -> int:
    """The number of ranks. Independent."""
    return group_of(comm).size


def mpi_is_root(comm: Any = None) -> bool:
    """Whether this is rank 0. Independent."""
    return mpi_rank(comm) == 0


mpi_root = mpi_is_root


def mpi_barrier(comm: Any = None) -> None:
    """Wait for every rank; afterwards each sees what the others wrote. Collective."""
    with group_of(comm).collective("mpi_barrier()"):
        pass


def pprint(*args: object, rank: int | None = None, comm: Any = None) -> None:
    """Print on that rank, or on all, in one piece so that lines do not interleave. Independent."""
    if rank is None or rank == mpi_rank(comm):
        sys.stdout.write(" ".join(map(str, args)) + "\n")
        sys.stdout.flush()


class MpiTimer:
    """Times a `with` block; afterwards `time` is the slowest rank's seconds. Collective."""

    def __init__(self, label: str = "", comm: Any = None) -> None:
        self.label = label
        self.time = 0.0
        self._group = group_of(comm)

    def __enter__(self) -> Self:
        with self._group.collective(f"the start of MpiTimer({self.label!r})"):
            pass
        self._start = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.time = time.perf_counter() - self._start
        if error is None:  # Otherwise the other ranks may never come.
            with self._group.collective(f"the end of MpiTimer({self.label!r})"):
                self.time = self._group.fold(self.time, max)

    def __repr__(self) -> str:
        return f"<MpiTimer {self.label!r}: {self.time:.3f} s>"
