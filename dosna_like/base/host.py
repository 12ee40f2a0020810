"""This rank's share of its host."""

import contextlib
import contextvars
import functools
import itertools
import os
import re
import resource
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dosna_like.base import launcher
from dosna_like.base.grid import MIB, size_text

SHARED_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else os.environ.get("TMPDIR", "/tmp")
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY, _ZONES = Path("/proc/meminfo"), Path("/proc/zoneinfo")
# For control groups of version 2 and 1: the limit, the use, and the parts of that use that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_UNLIMITED = 1 << 62  # Version 1 shows a larger number where there is no limit.


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _words(path) if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups, and of those above them, whose limits hold too."""
    for line in _words(_OWN_CGROUPS):
        controllers, _, group = line.partition(":")[2].partition(":/")
        if not controllers or controller in controllers.split(","):
            root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            yield from (root / level for level in (Path(group), *Path(group).parents))


def _cgroup_cores() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period]:  # With no quota, only the period is a number.
                yield -(-quota // period)


def _cgroup_memory() -> Iterator[int]:
    for folder, (limit_file, use_file, reclaimable) in itertools.product(_cgroups("memory"), _MEMORY_FILES):
        if (limit := min(_numbers(folder / limit_file), default=_UNLIMITED)) < _UNLIMITED:
            counts = itertools.pairwise(_words(folder / "memory.stat"))
            cached = sum(int(count) for name, count in counts if name in reclaimable)
            held = max(0, sum(_numbers(folder / use_file)) - cached)
            yield max(0, limit - held)


def local_ranks() -> int:
    """How many ranks, or workers of torch, the launchers put on this host."""
    return launcher.local_tasks() * launcher.workers_per_task()


@functools.cache
def default_threads() -> int:
    """The cores that the job has on this host, divided among its ranks there."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = shared = len(os.sched_getaffinity(0))
        # A launcher that binds each rank to some cores keeps all of the job's for itself.
        with contextlib.suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(launcher.process_id())))
    if launcher.by_torchrun():  # Each task of `srun` or `mpiexec` is a torchrun, perhaps with its own cores.
        shared = min(os.cpu_count() or 1, shared * launcher.local_tasks())
    shared = min([shared, launcher.number("SLURM_CPUS_ON_NODE") or shared, *_cgroup_cores()])
    if granted := launcher.number("SLURM_CPUS_PER_TASK"):
        own = min(own, granted // launcher.workers_per_task())
    return max(1, min(own, shared // local_ranks()))


def host_memory() -> int:
    """Bytes that could still be allocated on this host, within the limits of this job."""
    info, page = _words(_MEMORY), os.sysconf("SC_PAGE_SIZE")
    free = total = os.sysconf("SC_PHYS_PAGES") * page
    if "MemAvailable:" in info:
        free = int(info[info.index("MemAvailable:") + 1]) * 1024
    # That leaves out the free pages that each core keeps for itself, for seconds after a file is dropped.
    # They are at most an eighth of all, and slow to count on a large host.
    if free < total // 4:
        free += page * sum(int(n) for name, n in itertools.pairwise(_words(_ZONES)) if name == "count:")
    return min([free, *_cgroup_memory()])


def outgrows_cache(nbytes: int, beside: int = 0) -> bool:
    """Whether the page cache is unlikely to keep so much, beside other bytes."""
    return nbytes > 32 * MIB and nbytes + beside > host_memory() // 2


allowed = contextvars.ContextVar[int | None]("allowed", default=None)
"""The `memory` of the cluster whose collective call is running."""


def as_bytes(value: object, name: str) -> int:
    """A number of bytes, or text such as "8GiB". As in Slurm, a plain "G" is binary too."""
    if found := re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *(?:([kmgt])(i?b)?|b?)", str(value).strip().lower()):
        number, prefix, ending = found.groups()
        count = int(float(number) * (1000 if ending == "b" else 1024) ** " kmgt".index(prefix or " "))
        if count >= 16 * MIB:
            return count
    raise ValueError(f'{name} must be at least 16 MiB, in bytes or as text such as "8GiB", not {value!r}')


def memory_setting() -> int | None:
    text = os.environ.get("DOSNA_LIKE_MEMORY")
    return allowed.get() or (as_bytes(text, "DOSNA_LIKE_MEMORY") if text else None)


def _own_share() -> int:
    """This rank's part of `host_memory`, within what `ulimit -d` and `ulimit -v` leave it."""
    share = host_memory() // local_ranks()
    for kind, field in (resource.RLIMIT_DATA, "VmData:"), (resource.RLIMIT_AS, "VmSize:"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = dict(itertools.pairwise(_words(Path("/proc/self/status")))).get(field, 0)
            share = min(share, max(0, limit - 1024 * int(used)))
    return share


def rank_memory() -> int:
    """What needs more than this is refused."""
    share = _own_share()
    return min(share, memory_setting() or share)


def check_memory(call: str, nbytes: int, purpose: str, remedy: str, free: int | None = None) -> None:
    if nbytes > (free := rank_memory() if free is None else free):
        raise MemoryError(
            f"{call} needs about {size_text(nbytes)} for {purpose}, but this rank has {size_text(free)} of "
            f"memory; {remedy}"
        )


def planning_memory(setting: int | None = None) -> int:
    """What a plan may count on. Outside a collective call, `setting` is the cluster's `memory`."""
    share, limit = _own_share(), setting or memory_setting()
    return min(share, limit) if limit else share // 2


def pooled_memory(each: int, ranks: int) -> int:
    """How much of the memory of ranks that have `each` may hold data that all of them read."""
    room = each * ranks // 2
    shared = shutil.disk_usage(SHARED_FOLDER).free * ranks // (2 * local_ranks()) if ranks > 1 else room
    return min(room, shared)


@functools.cache
def recycle_buffers() -> None:
    """Make glibc reuse block-sized buffers, instead of mapping and zeroing fresh pages for each.

    It raises its threshold for mapping to the size of the largest mapped buffer freed, up to 32 MiB.
    """
    np.empty(31 * MIB, np.uint8)


_spare = contextvars.ContextVar[list[NDArray[np.uint8]]]("spare")
"""Memory that passes from block to block, since the system clears each large allocation anew."""


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Within it, and on its worker threads, `spare_array` gives out again what is no longer in use."""
    token = _spare.set([])
    try:
        yield
    finally:
        _spare.reset(token)


def spare_array(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, for numbers. The memory becomes spare when the array and all its views are gone."""
    spare, nbytes = _spare.get([]), count * dtype.itemsize
    try:
        memory = spare.pop()
    except IndexError:
        memory = np.empty(nbytes, np.uint8)
    if len(memory) != nbytes:  # It is dropped, so that no more is held than the blocks need.
        memory = np.empty(nbytes, np.uint8)
    array = np.frombuffer(memory.data, dtype)
    weakref.finalize(array.base, spare.append, memory)
    return array
