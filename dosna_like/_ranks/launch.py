"""Finding out whether this process is one rank of several, and loading MPI only if it is."""

import contextlib
import functools
import os
import socket
import struct
import sys
from typing import Any

from dosna_like._errors import CollectiveError

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_OWNER = "DOSNA_LIKE_RANK_PID"  # Children inherit the launcher's variables, but are no ranks.
_IMPORTED_IN = os.getpid()
REMEDY = (
    "Launch with the mpiexec of the library that mpi4py loads, or select the launcher's library with "
    "MPI4PY_LIBMPI=/path/to/libmpi.so; on a cluster, leave out the 'mpich' extra"
)


def declared_size() -> int:
    """How many processes the launcher says it started."""
    values = (os.environ.get(name, "") for name in _SIZES)
    return max([1, *(int(value) for value in values if value.isdigit())])


def declared_rank() -> int:
    """Which of those processes this is, for use before MPI has started."""
    values = (os.environ.get(name, "") for name in _RANKS)
    return next((int(value) for value in values if value.isdigit()), 0) if declared_size() > 1 else 0


def is_child() -> bool:
    """Whether this process was forked or spawned by a rank or by a serial program."""
    pid = os.getpid()
    if pid != _IMPORTED_IN or os.environ.get(_OWNER, str(pid)) != str(pid):
        return True
    return "--multiprocessing-fork" in sys.orig_argv


def running_mpi() -> Any:
    """The `mpi4py.MPI` module if this process has started MPI and not finalised it, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and not is_child() and mpi.Is_initialized() and not mpi.Is_finalized() else None


def start_if_awaited() -> None:
    """Start MPI in a rank that ends without having used it: the others would wait for it in MPI_Init."""
    if "mpi4py.MPI" in sys.modules or is_child() or declared_size() == 1:
        return
    with contextlib.suppress(KeyError, ValueError, AttributeError, OSError, CollectiveError):
        if _parent_is_launcher():  # In a shell script, the rank may go on with another program.
            load_mpi()


def _parent_is_launcher() -> bool:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe")).startswith(("prte", "orte"))
    with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
        peer: int = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return peer == os.getppid()


def world() -> Any:
    """The world communicator, or None where this process is on its own."""
    if is_child():
        return None
    launched = declared_size() > 1 or "PMIX_RANK" in os.environ
    return load_mpi().COMM_WORLD if launched or running_mpi() else None


@functools.cache
def load_mpi() -> Any:
    """Import and start MPI. Raises CollectiveError if there is none, or not the launcher's."""
    _refuse_wheel_under_open_mpi()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise CollectiveError(
            "no MPI library could be loaded; install dosna_like[mpich], or load your site's MPI module "
            f"({str(error).splitlines()[0]})"
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.size > 1:
        os.environ[_OWNER] = str(os.getpid())
    elif declared_size() > 1:
        raise CollectiveError(
            f"the launcher started {declared_size()} processes, but {library_name(MPI)} sees only one: the "
            f"launcher does not match the MPI library, and each process would do the whole job. {REMEDY}"
        )
    return MPI


def library_name(mpi: Any) -> str:
    return " ".join(mpi.Get_library_version().replace("\0", "").splitlines()[0].split(",")[0].split())


def _refuse_wheel_under_open_mpi() -> None:
    """That pairing aborts inside the import, with no word of the cause."""
    chosen = "mpi4py.MPI" in sys.modules or os.environ.keys() & {"MPI4PY_MPIABI", "MPI4PY_LIBMPI"}
    if chosen or "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return
    from importlib.metadata import distributions

    if any(distributions(name="mpich")):
        raise CollectiveError(
            "Open MPI's launcher started this job, but mpi4py would load the 'mpich' package of this "
            f"environment: the launcher does not match the MPI library. {REMEDY}"
        )
