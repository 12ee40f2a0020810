"""Helpers for running things on several ranks."""

import contextlib
import functools
import inspect
import os
import re
import signal
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

from hypothesis import given, settings

import dosna_like as dn
from dosna_like._comm import group_of
from dosna_like._graph.chunked import shared_cache
from dosna_like.testing._lockstep import from_all_ranks, lockstep

ROOT = Path(__file__).parents[1]
MPIEXEC = os.environ.get("MPIEXEC", str(Path(sys.executable).with_name("mpiexec"))).split()
TORCHRUN = [
    *("-m", "torch.distributed.run", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
TWO_HOSTS = {
    "MPIR_CVAR_NUM_CLIQUES": "2",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def given_on_all_ranks(strategy, scale=1.0):
    """Like `given`, for a collective test whose last parameter takes the example."""

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            count = settings.default.max_examples * scale / (1 if dn.mpi_size() == 1 else 6)

            def drive(call):
                settings(max_examples=max(3, int(count)))(given(strategy)(lambda example: call(example)))()

            lockstep(lambda example: test(**fixtures, **{last.name: example}), drive)

        *fixed, last = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature(fixed)
        del run.__wrapped__
        return run

    return decorate


def on_root(action):
    """Collective. Run something on rank 0 while the others wait."""
    with group_of().collective("on_root"):
        return group_of().first(action)


@contextlib.contextmanager
def counting_decodes():
    """Collective. Afterwards the list holds the number of chunks that all ranks decoded."""
    shared_cache.reset()
    before, total = shared_cache.decoded, []
    yield total
    total.append(sum(from_all_ranks(shared_cache.decoded - before)))


@contextlib.contextmanager
def warned(words):
    """The block gives one DataWarning with these words, at a line of the tests; with None, no warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert [each.category for each in caught] == [dn.DataWarning] * bool(words), list(map(str, caught))
    for each in caught:
        assert re.search(words, str(each.message)), each.message
        assert Path(each.filename).is_relative_to(ROOT / "tests")


def start(arguments, ranks=None, env=None, prefix=(), client=0, **options):
    """Start Python, under mpiexec if `ranks` is given. On a network file system, each has its own client."""
    launcher = [*MPIEXEC, "-n", str(ranks)] if ranks else []
    if "SHARED" in os.environ and "SLURM_CONF" not in os.environ:
        mount = f'mount --bind "$work/client$(((${{PMI_RANK:-0}} + {client}) % CLIENTS))" "$SHARED"'
        launcher += ["unshare", "--mount", "sh", "-c", f'{mount} && cd "$(pwd -P)" && exec "$@"', "-"]
    return subprocess.Popen(
        [*prefix, *launcher, sys.executable, *map(str, arguments)],
        env={**os.environ, "MPIEXEC_TIMEOUT": "150", **(env or {})},
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        text=True,
        start_new_session=True,
    )


def finish(job, timeout=120):
    try:
        out, err = job.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGTERM)
        raise AssertionError(f"the job hung: {job.communicate(timeout=30)}") from None
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def script(code):
    return [
        "-c",
        "import os, sys, time\nimport numpy as np\nimport dosna_like as dn\n" + textwrap.dedent(code),
    ]


def run(code, ranks=None, env=None, *, ok=True, **options):
    """Run a script as users do. It starts with os, sys, time, np and dn imported."""
    done = finish(start(script(code) if isinstance(code, str) else code, ranks, env, **options))
    assert (done.returncode == 0) == ok, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
