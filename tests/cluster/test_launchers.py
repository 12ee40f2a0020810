"""Jobs under a real Slurm of two nodes, started from its login host."""

import json
import os
import pty
import shlex
import sys

import numpy as np
import pytest

import dosna_like as dn
from tests.support import ROOT, finish, run, script, start

pytestmark = pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="there is no Slurm")
OPEN_MPI = os.environ.get("TEST_OPEN_MPI_4")
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI, reason="TEST_OPEN_MPI_4 names no libmpi.so of Open MPI 4")
MPICH_OR_OPEN_MPI = [
    ("pmi2", {}),
    pytest.param("pmix", {"MPI4PY_LIBMPI": OPEN_MPI}, marks=needs_open_mpi),
]
WRAPPER = ["sh", "-c", '"$@"; exit', "sh"]
READING = """
    task = int(os.environ["SLURM_PROCID"])
    with dn.Cluster("store", mode="r") as cluster:
        rows = [b["x"].tolist() for b in dn.Loader(cluster["p"], 4, rank=task, world_size=2)]
        assert rows == [[2 * task, 2 * task + 1], [2 * task + 4, 2 * task + 5]]
        with dn.Cluster("m", backend="memory", comm="self") as own:
            dn.pprint("sum", own.create_pool("p").create_dataset("x", data=cluster["p"]["x"][:]).sum())
"""


def srun(mpi, *options):
    return ["srun", "--nodes=2", "--ntasks=2", "--time=2", f"--mpi={mpi}", *options]


@pytest.fixture
def stored(tmp_path):
    """A folder with a store of one small dataset."""
    with dn.Cluster(tmp_path / "store", sync=True) as cluster:
        cluster.create_pool("p").create_dataset("x", data=np.arange(8), chunks=2)
    return tmp_path


@pytest.mark.parametrize(("mpi", "env"), MPICH_OR_OPEN_MPI)
def test_tasks_are_ranks(mpi, env):
    code = "dn.pprint(dn.mpi_rank(), dn.asdataset(np.arange(8), chunks=1).sum())"
    assert sorted(run(code, env=env, prefix=srun(mpi)).stdout.splitlines()) == ["0 28", "1 28"]


@pytest.mark.parametrize(("mpi", "env"), MPICH_OR_OPEN_MPI)
@pytest.mark.parametrize("leaving", ["sys.exit()", "raise ValueError('no input')"])
def test_a_task_that_leaves_before_its_first_call_ends_the_job(mpi, env, leaving):
    code = f"if os.environ['SLURM_PROCID'] == '1': {leaving}\ndn.mpi_barrier()"
    errors = run(code, env=env, prefix=srun(mpi), ok=False).stderr
    assert "rank 1" in errors and "TIME LIMIT" not in errors


@pytest.mark.parametrize(("mpi", "env"), MPICH_OR_OPEN_MPI)
@pytest.mark.parametrize("other", ["dn.mpi_barrier()", "pass"])
def test_a_task_that_raises_behind_a_wrapper_ends_the_job(mpi, env, other):
    code = f"assert os.environ['SLURM_PROCID'] == '0', 'no input'\n{other}"
    env = env | {"DOSNA_LIKE_WAIT_SECONDS": "5"}
    errors = run(code, env=env, prefix=srun(mpi, *WRAPPER), ok=False).stderr
    assert "no input" in errors and "TIME LIMIT" not in errors


@pytest.mark.parametrize(
    ("mpi", "env"),
    [("none", {}), ("pmix", {}), pytest.param("none", {"MPI4PY_LIBMPI": OPEN_MPI}, marks=needs_open_mpi)],
)
def test_tasks_that_mpi_cannot_connect_may_read_but_not_write(stored, mpi, env):
    code = READING + "    try: dn.Cluster('store')\n    except dn.CollectiveError as error: dn.pprint(error)"
    output = run(code, env=env, prefix=srun(mpi), cwd=stored).stdout
    assert output.count("sum 28") == output.count('comm="self"') == 2 and "--mpi=pmi2" in output


def test_torchrun_under_srun(stored):
    """Its workers are ranks across the nodes."""
    pytest.importorskip("torch")
    across = """
    dn.pprint("ranks", dn.mpi_size(), dn.open("store/p/x.h5").sum())
    assert "mpi4py" not in sys.modules
    try: dn.Cluster("m", backend="memory")
    except RuntimeError as error: dn.pprint(error)
    """
    (stored / "job.py").write_text(script(READING + across)[1])
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID"
    task = f"{torchrun} --master-addr=$(scontrol show hostnames | head -n 1) job.py"
    output = run([], prefix=[*srun("pmi2"), "sh", "-c", task], cwd=stored).stdout
    assert [output.count(words) for words in ("sum 28", "ranks 2 28", "needs one host")] == [2, 2, 2]


def test_lightning_under_srun_without_mpi(tmp_path):
    pytest.importorskip("lightning")
    tasks = ["srun", "--nodes=1", "--ntasks-per-node=2", "--overcommit", "--time=2", "--mpi=none"]
    run([ROOT / "tests/programs/with_lightning.py", "ddp", 2], prefix=tasks, cwd=tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert [rank["whole_mean"] for rank in ranks] == [48, 48]
    assert sorted(dn.Table.open(tmp_path / "predictions.h5", "table")["x"]) == [*range(97)]


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_a_program_in_an_interactive_shell_is_on_its_own(stored, mpi):
    (stored / "job.py").write_text(script(READING + "    assert dn.mpi_size() == 1")[1])
    keyboard, terminal = pty.openpty()
    with open(keyboard, "r+b", 0) as person, open(terminal, "r+b", 0) as screen:
        shell = ["sh", "-c", shlex.join(srun(mpi, "--pty", "sh"))]
        job = start([], prefix=shell, stdin=screen, stdout=screen, cwd=stored)
        person.write(f"{sys.executable} job.py; exit\n".encode())
        done, shown = finish(job), person.read(1 << 16)
    assert done.returncode == 0 and b"sum 28" in shown, (done, shown)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot tell the counts apart")
@pytest.mark.parametrize(("cores", "binding"), [(1, "none"), (2, "threads")])
def test_a_task_has_a_thread_for_each_core_that_it_asked_for(cores, binding):
    code = "from dosna_like.base import host; dn.pprint(host.default_threads())"
    options = f"--cpus-per-task={cores}", f"--cpu-bind={binding}", *WRAPPER
    assert run(code, prefix=srun("none", *options)).stdout == f"{cores}\n" * 2


@needs_open_mpi
def test_the_memory_backend_says_what_to_select_in_place_of_pt2pt():
    env = {"MPI4PY_LIBMPI": OPEN_MPI, "OMPI_MCA_osc": "pt2pt"}
    done = run("dn.Cluster('m', backend='memory')", env=env, prefix=srun("pmix"), ok=False)
    assert "OMPI_MCA_osc=ucx" in done.stderr
