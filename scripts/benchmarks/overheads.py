"""What a process pays to start, and what each rank does as ranks are added."""

import collections
import fcntl
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import dosna_like as dn
from benchmarks.harness import pool
from dosna_like._comm import group_of


def _whole_process(*arguments, **environment):
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment, timeout=600)
    return time.perf_counter() - started


def start_up():
    print("start-up: seconds of a whole process, best of three")
    np.save("small.npy", np.zeros((64, 64, 64), "f4"))
    filtering = (
        "-m",
        "dosna_like",
        "filter",
        "gaussian",
        "small.npy",
        "small.h5",
        "--sigma=1.5",
        "--overwrite",
    )
    caches = [tempfile.mkdtemp(dir=".") for _ in range(3)]
    for label, arguments in [
        ("import numpy, h5py", ("-c", "import numpy, h5py")),
        ("import dosna_like", ("-c", "import dosna_like")),
        ("the same, and its first use", ("-c", "from dosna_like import Cluster")),
        ("dosna-like --help", ("-m", "dosna_like", "--help")),
        ("filter gaussian on 64³, first run", filtering),
        ("filter gaussian on 64³, later runs", filtering),
    ]:
        print(
            f"  {label:36}{min(_whole_process(*arguments, NUMBA_CACHE_DIR=cache) for cache in caches):6.2f}"
        )


def counts():
    print("counts: exchanges, notes, locks and file opens of the busiest rank, for 512 and 4,096 chunks")
    for ranks in (2, 4, 8):
        command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "benchmarks.overheads"]
        subprocess.run(command, check=True, env=os.environ | {"MPIEXEC_TIMEOUT": "600"})


def _count_on_this_rank():
    group, tally = group_of(), collections.Counter()

    def hook(event, arguments):
        tally["opens"] += event == "open" and "counted" in str(arguments[0])
        tally["locks"] += event == "fcntl.fcntl" and arguments[1] in (fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)

    def post(*arguments, send=group.post):
        tally["notes"] += 1
        send(*arguments)

    sys.addaudithook(hook)
    group.post, found = post, collections.defaultdict(list)
    for chunks in (512, 4096):
        own = pool(f"counted-{group.size}-{chunks}")
        noise = np.random.default_rng(0).integers(0, 99, (16, 4096), "u2")
        source = own.generate("x", (16 * chunks, 4096), "u2", lambda region: noise, chunks=(16, -1))  # noqa: B023
        for name, work in {
            "map": lambda: source.map(abs, "y"),  # noqa: B023
            "compressed copy": lambda: source.copy("z", compression="lz4"),  # noqa: B023
            "loader epoch": lambda: sum(1 for _ in dn.Loader(own["z"], 128, shuffle="chunks")),  # noqa: B023
        }.items():
            tally.clear()
            before = group.exchanges
            work()
            mine = [group.exchanges - before, tally["notes"], tally["locks"], tally["opens"]]
            found[name].append(np.max(dn.mpi_comm().allgather(mine), 0))
    for name, (few, many) in found.items():
        dn.pprint(
            f"  {group.size} ranks, {name:16}",
            *(f"{a:5},{b:4}" for a, b in zip(few, many, strict=True)),
            rank=0,
        )


if __name__ == "__main__":
    _count_on_this_rank()
