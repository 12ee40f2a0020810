"""What a rank sends, holds and computes as ranks are added, with the same work for each."""

import itertools
import json
import operator
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import dosna_like as dn
from benchmarks.harness import pool
from dosna_like import ndimage
from dosna_like._comm import group_of

FEW, MANY, MOST, GROWTH = 4, 32, 64, 3
SLAB, CHUNKS = (64, 128, 128), (16, 64, 64)
"""Each rank has a slab, of 2 MiB."""
ON_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def _noise(region):
    random = np.random.default_rng([part.start for part in region])
    return random.integers(0, 100, [part.stop - part.start for part in region], "u2")


def _through_a_writer(x, name):
    with x.writer() as writer:
        for region in x.regions():
            writer[region] = x[region]


OPERATIONS = {
    "map": lambda x, name: x.map(np.invert, name),
    "compressed copy": lambda x, name: x.copy(name, compression="lz4"),
    "sum": lambda x, name: x.sum(),
    "reduce": lambda x, name: x.reduce(np.sum, operator.add),
    "label": lambda x, name: ndimage.label(x < 20, name),
    "writer": _through_a_writer,
}


def _launched(ranks, what, hosts):
    """In a network of its own, whose loopback device carries nothing but this job."""
    private = ["unshare", "--net", *["--map-root-user"] * bool(os.getuid())]
    command = [*private, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", "mpiexec", "-n", str(ranks)]
    environment = os.environ | ON_TCP | {"MPIR_CVAR_NUM_CLIQUES": str(hosts), "MPIEXEC_TIMEOUT": "900"}
    command += [sys.executable, "-m", "benchmarks.many_ranks", what]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment, timeout=1000).stdout
    return json.loads(output.splitlines()[-1])


def traffic():
    print("many-ranks: bytes that the average rank sends over TCP, with headers; median of three")
    few, many = (_launched(ranks, "traffic", ranks) for ranks in (FEW, MANY))
    print(f"| Call | {FEW} ranks | {MANY} ranks | Growth | Exchanges |\n|---|---|---|---|---|")
    for name in OPERATIONS:
        (less, _), (more, exchanges) = few[name], many[name]
        missed = f", above {GROWTH}" * (more > GROWTH * less)
        print(f"| {name} | {less:,.0f} | {more:,.0f} | {more / less:.1f}{missed} | {exchanges} |")


def balance():
    print(f"rank-0: on {MOST} ranks of one host, rank 0 beside the median and the most of the others")
    print("| Call | CPU time (ms) | Peak memory so far (MiB) |\n|---|---|---|")
    for name, columns in _launched(MOST, "balance", 1).items():
        cells = (f"{own:.0f}; {statistics.median(rest):.0f}, {max(rest):.0f}" for own, *rest in columns)
        print(f"| {name} | {' | '.join(cells)} |")


def _sent():
    """The bytes that have crossed the loopback device. No rank sends any while they are read."""
    dn.mpi_barrier()
    time.sleep(0.2)
    words = Path("/proc/net/dev").read_text().replace(":", " ").split()
    time.sleep(0.2)
    return int(words[words.index("lo") + 1])


def _traffic_of(calls):
    """The first call opens connections, so it does not count. Nor does the barrier."""
    idle, counts = -_sent() + _sent(), [_sent()]
    for call in itertools.islice(calls, 4):
        before = group_of().exchanges
        call()
        exchanges = group_of().exchanges - before
        counts.append(_sent())
    return (np.median(np.diff(counts)[1:]) - idle) / dn.mpi_size(), exchanges


def _balance_of(calls):
    next(calls)()
    dn.mpi_barrier()
    before = time.process_time()
    next(calls)()
    own = 1000 * (time.process_time() - before), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with group_of().collective("the figures"):
        return list(zip(*group_of().share(own), strict=True))


def _on_this_rank(measure):
    shape = (SLAB[0] * dn.mpi_size(), *SLAB[1:])
    x = pool(f"{measure.__name__}-{dn.mpi_size()}", threads=1).generate(
        "x", shape, "u2", _noise, chunks=CHUNKS
    )

    def calls(name):
        for number in itertools.count():
            yield lambda number=number: OPERATIONS[name](x, f"{name}{number}")

    dn.pprint(json.dumps({name: measure(calls(name)) for name in OPERATIONS}), rank=0)


if __name__ == "__main__":
    _on_this_rank({"traffic": _traffic_of, "balance": _balance_of}[sys.argv[1]])
