"""Finding out whether this process is one of several MPI ranks, and loading MPI only if it is."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from typing import Any

from dosna_like.base import launcher
from dosna_like.base.errors import CollectiveError, suggestion

NAMES = ("self", "torch", "mpi")
SETTING = "DOSNA_LIKE_COMM"
# Children inherit the launcher's variables, but are no ranks. So a rank signs the environment: at import
# for the launcher that it sees, and for good once it has started MPI.
_CLAIM, _OWNER = "DOSNA_LIKE_RANK_CLAIM", "DOSNA_LIKE_RANK_PID"
_IMPORTED_IN = os.getpid()
_WORKER_ARGUMENTS = ("--multiprocessing-fork", "from multiprocessing.forkserver import main")
_ASK_VERSION = "from mpi4py import MPI; print(MPI.Get_library_version())"
REMEDY = (
    "Launch with the mpiexec of the library that mpi4py loads, or select the launcher's library with "
    "MPI4PY_LIBMPI=/path/to/libmpi.so; on a cluster, leave out the 'mpich' extra"
)
_SLURM_REMEDY = (
    "Give srun the --mpi= that the library speaks, usually --mpi=pmi2 for MPICH and --mpi=pmix for Open MPI "
    "('srun --mpi=list' shows the choices), or select another library with MPI4PY_LIBMPI=/path/to/libmpi.so"
)
_APART = 'If each process should work on its own, pass comm="self" or set DOSNA_LIKE_COMM=self'


def setting() -> str | None:
    """The ranks that DOSNA_LIKE_COMM makes the default: one of `NAMES`, or None."""
    name = os.environ.get(SETTING) or None
    if name is not None and name not in NAMES:
        raise ValueError(f"{SETTING}={name} names no ranks{suggestion(name, NAMES)}")
    return name


def prepare_environment() -> None:
    """Mark this process as the one that the launcher meant, for its children to see, and set up MPICH."""
    if (launcher.may_have_peers() or launcher.by_torchrun()) and not is_child():
        os.environ[_CLAIM] = f"{os.getpid()} {launcher.signature()}"
    # With its default network, the 'mpich' package sends Slurm addresses so long that a job may hang.
    if launcher.by_srun() and _may_be_awaited() and _loads_mpich_package():
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")


def is_child() -> bool:
    """Whether this process was forked or spawned by a rank or by a serial program."""
    pid = os.getpid()
    if pid != _IMPORTED_IN or os.environ.get(_OWNER, str(pid)) != str(pid):
        return True
    if (processes := sys.modules.get("multiprocessing.process")) and processes.parent_process():
        return True
    claimant, _, signature = os.environ.get(_CLAIM, str(pid)).partition(" ")
    if claimant != str(pid) and signature == launcher.signature():
        return True
    return any(argument.startswith(_WORKER_ARGUMENTS) for argument in sys.orig_argv)


def _is_task() -> bool:
    """Whether the variables of `mpiexec` or `srun`, if there are any, are meant for this process."""
    return not (is_child() or launcher.by_torchrun() or launcher.in_interactive_shell())


def may_start_mpi() -> bool:
    """Whether MPI would start as what this process is, and not in the place of one of its ancestors."""
    return _is_task() or not (is_child() or launcher.may_have_peers())


def expects_mpi() -> bool:
    """Whether this process's ranks are MPI's unless a call says otherwise."""
    name = os.environ.get(SETTING)
    return not is_child() if name == "mpi" else name not in NAMES and _is_task()


def declared_size() -> int:
    """How many processes `mpiexec` or `srun` says it started with this one."""
    return launcher.size() if _is_task() or expects_mpi() else 1


def declared_rank() -> int:
    """This process's rank among the default ranks, for use before they have met."""
    name = os.environ.get(SETTING)
    if name == "torch" or (not name and launcher.by_torchrun()):
        return 0 if is_child() else launcher.number("RANK") or 0
    return launcher.rank() if expects_mpi() else 0


def running_mpi() -> Any:
    """The `mpi4py.MPI` module if this process has started MPI and not finalised it, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and not is_child() and mpi.Is_initialized() and not mpi.Is_finalized() else None


def start_if_awaited() -> None:
    """Start MPI in a rank that ends without having used it: the others would wait for it in MPI_Init."""
    if _may_be_awaited() and launcher.is_parent():  # In a script, the rank may go on with another program.
        with contextlib.suppress(CollectiveError):
            load_mpi()


def start_after_crash(seconds: float) -> None:
    """Start MPI in a rank that has crashed, so that it can end the job. Srun would let the others wait."""
    start_if_awaited()
    if _may_be_awaited() and launcher.by_srun():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)  # Behind a script, the others may never start MPI.
        with contextlib.suppress(CollectiveError):
            load_mpi()
        signal.setitimer(signal.ITIMER_REAL, 0)


def _may_be_awaited() -> bool:
    unstarted = "mpi4py.MPI" not in sys.modules
    return unstarted and launcher.may_have_peers() and launcher.offers_mpi() and expects_mpi()


def world(*, insist: bool = False) -> Any:
    """The world communicator, or None where this process is on its own.

    With `insist`, a worker of torchrun or of an interactive shell takes the place of the task around it.
    """
    if is_child():
        return None
    if insist or _is_task():
        if launcher.size() > 1 or running_mpi():
            return load_mpi().COMM_WORLD
        if launcher.may_have_peers() and (insist or "PMIX_RANK" in os.environ or _library_version()):
            return load_mpi().COMM_WORLD
    return mpi.COMM_WORLD if (mpi := running_mpi()) else None


@functools.cache
def load_mpi() -> Any:
    """Import and start MPI. Raises CollectiveError if there is none, or not the launcher's."""
    if "mpi4py.MPI" not in sys.modules and (found := _fatal_pairing()):
        raise _mismatch(found)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        advice = f". {remedy()}" if declared_size() > 1 else ""
        raise CollectiveError(
            "no MPI library could be loaded; install dosna_like[mpich], or load your site's MPI module "
            f"({str(error).splitlines()[0]}){advice}"
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.size > 1:
        os.environ[_OWNER] = str(os.getpid())
    elif declared_size() > 1:
        raise _mismatch(
            f"the launcher started {declared_size()} processes, but {library_name(MPI)} sees only one, "
            "so each would do the whole job"
        )
    return MPI


def library_name(mpi: Any) -> str:
    return " ".join(mpi.Get_library_version().replace("\0", "").splitlines()[0].split(",")[0].split())


def remedy() -> str:
    """What to do about a launcher that does not match the MPI library."""
    return f"{_SLURM_REMEDY if launcher.by_srun() else REMEDY}. {_APART}"


def _mismatch(found: str) -> CollectiveError:
    return CollectiveError(f"the launcher does not match the MPI library: {found}. {remedy()}")


def _fatal_pairing() -> str | None:
    """Describe a launcher and a library that would end the process inside the import, past any handler."""
    if launcher.by_srun() and os.environ.get(SETTING) != "mpi":
        if not launcher.offers_mpi() and launcher.size() > 1 and "Open MPI" in _library_version():
            return "srun started this job with --mpi=none, under which Open MPI finds no other rank"
        version = _library_version() if "PMIX_RANK" in os.environ else ""
        if version.startswith("MPICH") and "pmix" not in version.lower():
            return "srun started this job with --mpi=pmix, but mpi4py would load an MPICH built without PMIx"
    if "OMPI_COMM_WORLD_SIZE" in os.environ and _loads_mpich_package():
        return "Open MPI's launcher started this job, but mpi4py would load the 'mpich' package"
    return None


def _loads_mpich_package() -> bool:
    from importlib.metadata import distributions

    return not os.environ.keys() & {"MPI4PY_MPIABI", "MPI4PY_LIBMPI"} and any(distributions(name="mpich"))


@functools.cache
def _library_version() -> str:
    """How the library that mpi4py would load describes itself; empty if there is none.

    Another process asks, since importing mpi4py without starting MPI would change what later imports do.
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "MPI4PY_RC_INITIALIZE": "0"}
    asked = subprocess.run(
        [sys.executable, "-c", _ASK_VERSION], stdin=subprocess.DEVNULL, capture_output=True, env=environment
    )
    return asked.stdout.decode(errors="replace")
