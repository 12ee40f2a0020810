"""What a job is, and how one contender is timed."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import dosna_like as dn

OURS = "dosna_like"
OUT = Path("out")
"""Contenders write only here. It is emptied before each run, outside the timing."""


class Contender(NamedTuple):
    begin: Callable[[], Callable[[], Any]]
    """Does what is not timed, and returns the work."""
    ranks: int = 1
    peer: bool = True
    """False for what is shown beside the ratio: a limit, or another way to run us."""
    view: Callable[[Any], Any] | None = lambda result: result
    """Turns the work's result into what the job checks. None skips the check."""
    beside: tuple[str, ...] = ()
    """A command of scripts/testbeds that starts the server which it needs."""


@dataclass(frozen=True)
class Job:
    name: str
    work: str
    least: float | None
    """The ratio to reach: the fastest peer's time over ours."""
    prepare: Callable[[], None]
    """Writes the input into the current folder. Jobs with the same function share it."""
    check: Callable[[Any], None]
    contenders: dict[str, Contender] = field(default_factory=dict)
    on_gluster: bool = False
    cold: bool = False
    """Whether the input leaves the page cache before each run."""


class Timing(NamedTuple):
    seconds: float
    heap: int
    """The most anonymous memory of any rank, in bytes, with the interpreter and any input that it holds."""
    written: int


def measure(job: Job, name: str) -> Timing:
    """Run a contender in fresh processes."""
    ranks = job.contenders[name].ranks
    launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else []
    command = [
        *job.contenders[name].beside,
        *launcher,
        sys.executable,
        "-m",
        "benchmarks",
        "--contender",
        name,
        job.name,
    ]
    os.sync()
    environment = {**os.environ, "MPIEXEC_TIMEOUT": "1800"}
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment, timeout=1900).stdout
    return Timing(*json.loads(output.splitlines()[-1]))


def compete(job: Job, name: str) -> None:
    """In the contender's own processes: a warm-up, the best of three runs, and the check."""
    contender, times = job.contenders[name], []
    work = contender.begin()
    for run in range(4):
        result = None
        if dn.mpi_is_root():
            shutil.rmtree(OUT, ignore_errors=True)
            OUT.mkdir()
            for path in filter(Path.is_file, Path().rglob("*")) if job.cold else ():
                with path.open() as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        watch = None if run else HeapWatch()
        with dn.MpiTimer() as timer:
            result = work()
        if watch:
            heap = watch.stop()
        else:
            times.append(timer.time)
    heap = max(dn.mpi_comm().allgather(heap)) if dn.mpi_size() > 1 else heap
    if dn.mpi_is_root():
        if contender.view:
            job.check(contender.view(result))
        written = sum(path.stat().st_size for path in OUT.rglob("*") if path.is_file())
        shutil.rmtree(OUT)
        print(json.dumps([min(times), heap, written]))


class HeapWatch(threading.Thread):
    """The kernel's own peak would count mapped files, which are only the page cache."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._peak, self._done = 0, False
        self.start()

    def run(self) -> None:
        while True:
            last, words = self._done, Path("/proc/self/status").read_text().split()
            self._peak = max(self._peak, int(words[words.index("RssAnon:") + 1]) * 1024)
            if last:
                return
            time.sleep(0.002)

    def stop(self) -> int:
        self._done = True
        self.join()
        return self._peak


def pool(folder: str | Path = "store", sync: bool | None = False, **options: Any) -> dn.Pool:
    """Both sides sync, or neither does, and by default the peers do not."""
    return dn.Cluster(folder, sync=sync, **options).create_pool("pool", exist_ok=True)


def with_fsync(contender: Contender) -> Contender:
    """The same, until all that it has written is on the disk. Its ranks share that work, on many threads."""

    def sync(path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    def begin() -> Callable[[], Any]:
        work = contender.begin()

        def synced() -> Any:
            result = work()
            dn.mpi_barrier()
            with ThreadPoolExecutor(16) as threads:
                list(threads.map(sync, sorted([*OUT.rglob("*"), OUT])[dn.mpi_rank() :: dn.mpi_size()]))
            return result

        return synced

    return contender._replace(begin=begin)


def cores() -> int:
    return len(os.sched_getaffinity(0))
