"""What the launcher of this process says about it, in the environment."""

import contextlib
import os
import re
import socket
import struct
from pathlib import Path

# Where launchers are nested, the variables of the inner one come first.
_RANKS = (
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_ID",  # MPICH's `mpiexec -pmi-port`
    "PMI_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "PMIX_RANK",
)
_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
_MPIEXEC_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_LOCAL_SIZES = (*_MPIEXEC_LOCAL_SIZES, "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE")
_TORCHRUN = "TORCHELASTIC_RUN_ID"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


def number(*names: str) -> int | None:
    """The value of the first of these variables that holds a whole number."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def by_torchrun() -> bool:
    return _TORCHRUN in os.environ


def by_srun() -> bool:
    """Whether this is a task of `srun`, and not a rank of an `mpiexec` that runs inside a task."""
    inner = os.environ.keys() & {"OMPI_COMM_WORLD_SIZE", *_MPIEXEC_LOCAL_SIZES}
    return "SLURM_STEP_NUM_TASKS" in os.environ and not inner


def offers_mpi() -> bool:
    """Whether the launcher runs a server through which an MPI library can find the other ranks."""
    return number(*_RANKS) is not None


def rank() -> int:
    """Which of the launcher's processes this is. Torchrun's workers do not count."""
    return number(*_RANKS, *["SLURM_PROCID"] * by_srun()) or 0


def is_first_process() -> bool:
    """Whether a launcher started this process, and as the first of its job."""
    if by_torchrun():
        return number("RANK") == 0
    return (offers_mpi() or by_srun()) and rank() == 0


def size() -> int:
    """How many processes the launcher started, or the least that is certain if it does not say."""
    at_least = max(rank() + 1, number(*_LOCAL_SIZES) or 1) if offers_mpi() else 1
    return max(_stated_size() or at_least, 1)


def may_have_peers() -> bool:
    """Whether the launcher started several processes, or leaves it to MPI to say how many."""
    return size() > 1 or (offers_mpi() and _stated_size() is None)


def _stated_size() -> int | None:
    stated = number(*_SIZES, *["SLURM_STEP_NUM_TASKS"] * by_srun())
    return stated if stated is not None and stated > rank() else None


def local_tasks() -> int:
    """How many processes the launcher put on this host. Each may be a torchrun with workers of its own."""
    if stated := number(*_LOCAL_SIZES):
        return stated
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # 4(x2),3
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))] or [1]
    return max(1, counts[min(number("SLURM_NODEID") or 0, len(counts) - 1)])


def workers_per_task() -> int:
    """How many of torch's workers share one of those processes' cores and memory."""
    workers = number("LOCAL_WORLD_SIZE") or 1
    # Without torchrun, a script has often just copied the launcher's count, for torch to read.
    return workers if by_torchrun() or workers != local_tasks() else 1


def signature() -> str:
    """Text that a process shares with its children, until one of them runs another launcher."""
    names = (*_RANKS, *_SIZES, "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "SLURM_TASK_PID", _TORCHRUN)
    return ",".join(os.environ.get(name, "") for name in names)


def in_interactive_shell() -> bool:
    """Whether a person started this process from the shell of `srun --pty`, which no other task follows."""
    if not by_srun() or "SLURM_PTY_PORT" not in os.environ:
        return False
    shell, *options = _strings(number("SLURM_TASK_PID") or 0, "cmdline") or [""]
    return os.path.basename(shell).lstrip("-") in _SHELLS and all(word[0] == "-" for word in options)


def process_id() -> int:
    """The launcher's process on this host: the nearest ancestor that is no wrapper around this rank."""
    marks = tuple(f"{name}=" for name in (*_RANKS, "SLURM_PROCID", _TORCHRUN))

    def place(environment: list[str]) -> set[str]:
        return {entry for entry in environment if entry.startswith(marks)}

    own, pid = place(_strings(os.getpid(), "environ")), os.getppid()
    with contextlib.suppress(OSError):
        while own and pid > 1 and place(_strings(pid, "environ")) == own:
            after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
            pid = int(after_name.split()[1])
    return pid


def is_parent() -> bool:
    """Whether the launcher started this very process, so that no other program will follow as this rank."""
    if by_torchrun():
        return os.path.isdir("/proc/self") and process_id() == os.getppid()
    if by_srun() and number("SLURM_TASK_PID") == os.getpid():
        return True
    with contextlib.suppress(OSError):
        if os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe")).startswith(("prte", "orte", "hydra")):
            return True
    with (
        contextlib.suppress(KeyError, ValueError, AttributeError, OSError),
        socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link,
    ):
        peer: int = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        return peer == os.getppid()
    return False


def _strings(pid: int, name: str) -> list[str]:
    """The arguments or the environment that a process started with; nothing if it is another user's."""
    try:
        return [os.fsdecode(each) for each in Path(f"/proc/{pid}/{name}").read_bytes().split(b"\0") if each]
    except OSError:
        return []
