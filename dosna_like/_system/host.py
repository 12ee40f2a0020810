"""This rank's share of its host."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path

import numpy as np

from dosna_like._grid import MIB

SHARED_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else os.environ.get("TMPDIR", "/tmp")
_LOCAL_RANKS = (
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun", "srun")


def _words(path: str) -> list[str]:
    try:
        return Path(path).read_text().split()
    except OSError:
        return []


def _cgroup_limits(name: str) -> list[list[str]]:
    """The limits set in one control file, by this process's control group and those above it."""
    group = Path(next((word[4:] for word in _words("/proc/self/cgroup") if word.startswith("0::/")), ""))
    found = (_words(f"/sys/fs/cgroup/{level}/{name}") for level in (group, *group.parents))
    return [words for words in found if words and words[0].isdigit()]


def local_ranks() -> int:
    """How many ranks the launcher put on this host."""
    for name in _LOCAL_RANKS:
        if number := re.match(r"\d+", os.environ.get(name, "")):
            return max(1, int(number[0]))
    return 1


@functools.cache
def default_threads() -> int:
    """The cores that the job has on this host, divided among its ranks there."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = len(os.sched_getaffinity(0))
        # A launcher that binds each rank to some cores keeps all of the job's for itself.
        with contextlib.suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    for quota, period in _cgroup_limits("cpu.max"):
        shared = min(shared, -(-int(quota) // int(period)))
    return max(1, min(own, shared // local_ranks()))


def host_memory() -> int:
    """Bytes that could still be allocated on this host."""
    info = _words("/proc/meminfo")
    if "MemAvailable:" in info:
        free = int(info[info.index("MemAvailable:") + 1]) * 1024
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([free, *(int(words[0]) for words in _cgroup_limits("memory.max"))])


def rank_memory() -> int:
    return host_memory() // local_ranks()


@functools.cache
def recycle_buffers() -> None:
    """Make glibc reuse block-sized buffers, instead of mapping and zeroing fresh pages for each.

    It raises its threshold for mapping to the size of the largest mapped buffer freed, up to 32 MiB.
    """
    np.empty(31 * MIB, np.uint8)


def at_terminal() -> bool:
    """Whether a person sees standard error, directly or through a launcher's pipe."""
    if sys.stderr is not None and sys.stderr.isatty():
        return True
    pid = os.getppid()
    with contextlib.suppress(OSError, IndexError, ValueError):
        if not os.readlink("/proc/self/fd/2").startswith(("pipe:", "socket:")):
            return False
        for _ in range(2):  # The launcher is the parent, or the parent of its proxy.
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
            if name.startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{pid}/fd/2").startswith(("/dev/pts", "/dev/tty"))
            pid = int(rest.split()[1])
    return False
