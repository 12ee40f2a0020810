"""How a job that is larger than memory is measured: from a cold cache, with the bytes that the disk moves."""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import dosna_like as dn
from benchmarks.harness import OURS, OUT, Contender, with_fsync

TESTBED = [str(Path(__file__).parents[1] / "testbeds/on-small-memory"), "2"]
RAW, WARM_UP, SIZES = "raw copy", "warm-up", Path("sizes.json")


@dataclass(frozen=True)
class LargeJob:
    name: str
    work: str
    most: tuple[float, float] | None
    """The targets for the bytes and for the time, each over those of a raw copy."""
    prepare: Callable[[], None]
    """Writes the input into the current folder, and a small one of its kind into `WARM_UP`."""
    input: str
    check: Callable[[Any], None]
    contenders: dict[str, Contender] = field(default_factory=dict)
    reads: int | None = None
    """The bytes that it needs, if those are not the whole input."""


class Run(NamedTuple):
    seconds: float
    cpu: float
    moved: int
    written: int
    """The size of the result."""


def _raw_copy(job: LargeJob) -> Contender:
    """Each rank reads its half of the input's bytes, and meanwhile writes half as many as our result has."""

    def work() -> None:
        piece, size = memoryview(bytearray(1 << 21)), os.path.getsize(job.input)
        reads = min(size, job.reads or size) // dn.mpi_size()
        writes = json.loads(SIZES.read_text()) // dn.mpi_size() if SIZES.exists() else 0
        with open(job.input, "rb", 0) as source, open(OUT / str(dn.mpi_rank()), "wb", 0) as target:
            source.seek(dn.mpi_rank() * reads // len(piece) * len(piece))
            for done in range(len(piece), reads + len(piece), len(piece)):
                source.readinto(piece)
                while target.tell() < writes * min(done, reads) // reads:
                    target.write(piece)

    return with_fsync(Contender(lambda: work, 2, False, None))


def _contenders(job: LargeJob) -> dict[str, Contender]:
    return job.contenders | {RAW: _raw_copy(job)}


def _counts() -> tuple[float, int]:
    words = Path("/proc/self/io").read_text().split()
    return sum(os.times()[:2]), sum(int(words[words.index(f"{x}_bytes:") + 1]) for x in ("read", "write"))


def _begin_afresh() -> None:
    if dn.mpi_is_root():
        shutil.rmtree(OUT, ignore_errors=True)
        OUT.mkdir()
        os.sync()
        for path in filter(Path.is_file, Path().rglob("*")):
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dn.mpi_barrier()


def compete(job: LargeJob, name: str) -> None:
    """In the contender's own processes: a warm-up on a small input, one run, and the check."""
    contender = _contenders(job)[name]
    for folder in (WARM_UP, "."):
        with contextlib.chdir(folder):
            _begin_afresh()
            work, before = contender.begin(), _counts()
            with dn.MpiTimer() as timer:
                result = work()
    used = [[now - then for now, then in zip(_counts(), before, strict=True)]]
    used = dn.mpi_comm().allgather(*used) if dn.mpi_size() > 1 else used
    if dn.mpi_is_root():
        if contender.view:
            job.check(contender.view(result))
        written = sum(path.stat().st_size for path in OUT.rglob("*") if path.is_file())
        if name == OURS:
            SIZES.write_text(json.dumps(written))
        print(json.dumps([timer.time, *map(sum, zip(*used, strict=True)), written]))


def measure(job: LargeJob, name: str, patience: float) -> Run | str:
    """Run a contender in fresh processes. Text says why it did not finish."""
    ranks = _contenders(job)[name].ranks
    launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else []
    own = [sys.executable, "-m", "benchmarks", "--contender", name, job.name]
    command = [*TESTBED, "timeout", "--foreground", str(patience + 10), *launcher, *own]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        if (status := process.wait()) == -signal.SIGKILL:  # The held memory is free again.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.stdout.read()  # It ends when the contender has.
            return "out of memory"
        if status == 124:
            return f"over {patience:g} s"
        if status:
            raise subprocess.CalledProcessError(status, command)
        return Run(*json.loads(process.stdout.read().splitlines()[-1]))


def run(job: LargeJob, rounds: int, patience: float) -> dict:
    """Prints the job's results, and returns its row of the table. Peers run only once."""
    print(f"{job.name}: {job.work}", flush=True)
    turns = [[measure(job, name, 1800) for name in (OURS, RAW)] for _ in range(rounds)]
    own, raw = (Run(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True))
    peers = {name: measure(job, name, patience) for name in job.contenders if name != OURS and patience}
    needed = (job.reads or os.path.getsize(job.input)) + own.written
    for name, found in {OURS: own, f"({RAW})": raw, **peers}.items():
        if not isinstance(found, str):
            found = f"{found.seconds:7.2f} s {found.cpu:7.2f} s of CPU {found.moved / needed:6.2f}x the bytes"
        print(f"  {name:30}{found}")
    others = {name: x if isinstance(x, str) else [x.seconds, x.moved / needed] for name, x in peers.items()}
    figures = {"seconds": own.seconds, "cpu": own.cpu, "copy": raw.seconds, "bytes": own.moved / needed}
    return {"name": job.name, "work": job.work, "most": job.most, **figures, "peers": others}


def table(rows: list[dict]) -> str:
    def against(value: float, most: float | None, digits: int) -> str:
        return f"**{value:.{digits}f}**" + (
            f" ({most:g}{', missed' * (round(value, digits) > most)})" if most else ""
        )

    def peer(row: dict, kind: str) -> str:
        found = next((each for name, each in row["peers"].items() if name.lower().startswith(kind)), "")
        return found if isinstance(found, str) else f"{found[0] / row['seconds']:.1f}"

    heads = ["Job", "Work", "Ours (s)", "CPU (s)", "Bytes (target)", "Time (target)", "Dask", "h5py"]
    lines = [heads, ["---"] * len(heads)]
    for row in rows:
        most_bytes, most_time = row["most"] or (None, None)
        own = f"{row['seconds']:.1f}", f"{row['cpu']:.1f}"
        ratios = against(row["bytes"], most_bytes, 2), against(row["seconds"] / row["copy"], most_time, 1)
        lines.append([row["name"], row["work"], *own, *ratios, peer(row, "dask"), peer(row, "h5py")])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
