"""Who the ranks are under each launcher, and what each rank may use. Real Slurm is in tests/cluster."""

import os
import re
import sys

import numpy as np
import pytest

import dosna_like as dn
from dosna_like.base import host, launcher
from tests.support import MPIEXEC, run, script

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"}


@pytest.fixture
def environment(monkeypatch):
    """Sets variables, in an environment that no launcher has touched."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PMI", "OMPI_", "MPI_", "DOSNA_LIKE_COMM", "LOCAL_")):
            monkeypatch.delenv(name)
    return lambda **values: [monkeypatch.setenv(name, str(value)) for name, value in values.items()]


def test_self_is_this_process_alone_and_loads_no_mpi(tmp_path):
    code = """
        own = f"own{os.environ.get('PMI_RANK') or os.environ['PMIX_RANK']}"
        with dn.Cluster(own, comm="self") as cluster, dn.MpiTimer(comm="self"):
            x = cluster.create_pool("p").create_dataset("x", data=np.arange(6), chunks=2)
            x.export(f"{own}.npy")
            assert len(x.regions()) == 3 and len(list(dn.Loader(np.ones(4), 1, comm="self"))) == 4
        dn.mpi_barrier("self")
        dn.pprint(dn.open(f"{own}.npy", comm="self").sum(), "mpi4py" in sys.modules, rank=0, comm="self")
    """
    assert run(code, 2, cwd=tmp_path).stdout == "15 False\n" * 2


def test_the_variable_sets_the_default_and_an_argument_overrides_it():
    code = "dn.pprint(dn.mpi_size(), dn.mpi_comm(), 'mpi4py' in sys.modules, dn.mpi_size('mpi'))"
    assert run(code, 2, {"DOSNA_LIKE_COMM": "self"}).stdout == "1 None False 2\n" * 2


def test_mistaken_ranks(environment):
    with pytest.raises(ValueError, match="did you mean 'torch'"):
        dn.Cluster("m", backend="memory", comm="troch")
    with pytest.raises(TypeError, match=r"a torch process group.* not int"):
        dn.mpi_rank(3)
    environment(DOSNA_LIKE_COMM="slef")
    with pytest.raises(ValueError, match=r"DOSNA_LIKE_COMM=slef .*did you mean 'self'"):
        dn.mpi_rank()


@pytest.mark.parametrize("pmix", [{}, {"PMIX_RANK": "1"}], ids=["none", "pmix"])
def test_tasks_that_mpi_cannot_connect_may_read_but_not_write(tmp_path, pmix):
    if pmix and "MPIEXEC" in os.environ:
        pytest.skip("this needs an MPI library without PMIx")
    dn.Cluster(tmp_path / "store").create_pool("p").create_dataset("x", data=np.arange(8), chunks=2)
    code = """
        with dn.Cluster("store", mode="r") as cluster:
            x = cluster["p"]["x"]
            print(x.sum(), [b["data"].tolist() for b in dn.Loader(x, 4, rank=1, world_size=4)])
            for divide in (x.regions, dn.Table({"x": x}).shard, dn.Loader(x, 4).__iter__):
                try: divide()
                except dn.CollectiveError as error: print(error, file=sys.stderr)
        dn.Cluster("store")
    """
    done = run(code, env=SRUN | pmix, ok=False, cwd=tmp_path)
    assert done.stdout == "28 [[1], [5]]\n" and done.stderr.count("since MPI cannot connect them") == 3
    assert "--mpi=" in done.stderr.splitlines()[-1] and 'comm="self"' in done.stderr.splitlines()[-1]


def test_the_command_names_the_variable(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    command, env = ["-m", "dosna_like", "info", tmp_path / "x.npy"], SRUN | {"SLURM_PROCID": "0"}
    assert "set DOSNA_LIKE_COMM=self" in run(command, env=env, ok=False).stderr
    assert "int64" in run(command, env=SRUN | {"DOSNA_LIKE_COMM": "self"}).stdout


@pytest.mark.skipif("MPIEXEC" in os.environ, reason="only MPICH's launcher has this option")
def test_mpiexec_with_a_port():
    code = "if os.environ['PMI_ID'] == '0': print(dn.mpi_size(), flush=True); dn.mpi_barrier()"
    done = run(code, prefix=[*MPIEXEC, "-pmi-port", "-n", "2"], ok=False)
    assert done.stdout.startswith("2\n") and "rank 1 exited" in done.stderr


@pytest.mark.parametrize(
    ("variables", "rank", "size", "peers"),
    [
        ({}, 0, 1, False),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, 0, 1, False),  # A batch script itself.
        ({"ALPS_APP_PE": 0}, 0, 1, True),
        ({"ALPS_APP_PE": 5}, 5, 6, True),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 4}, 0, 4, True),
        ({"PMI_RANK": 9, "PMI_SIZE": 16, "SLURM_STEP_NUM_TASKS": 1}, 9, 16, True),
        ({"PMI_RANK": 0, "PMI_SIZE": 1, "MPI_LOCALNRANKS": 1, **SRUN}, 0, 1, False),
        ({"PMIX_RANK": 0, "SLURM_STEP_NUM_TASKS": 1}, 0, 1, False),
    ],
)
def test_what_launchers_declare(environment, variables, rank, size, peers):
    environment(**variables)
    assert (launcher.rank(), launcher.size(), launcher.may_have_peers()) == (rank, size, peers)


@pytest.mark.skipif("MPIEXEC" in os.environ, reason="this needs the mpich package")
def test_under_srun_mpich_gets_a_network_with_short_addresses(environment):
    code, name = "print(os.environ.get('MPIR_CVAR_CH4_NETMOD'))", "MPIR_CVAR_CH4_NETMOD"
    task = SRUN | {"PMI_RANK": "1", "PMI_SIZE": "4"}
    found = [run(code, env=env).stdout for env in (task, task | {name: "ucx"}, {})]
    assert found == ["ofi\n", "ucx\n", "None\n"]


def test_crays_launchers_are_noticed():
    assert "does not match" in run("dn.mpi_size()", env={"PALS_RANKID": "3"}, ok=False).stderr
    code = "print(dn.mpi_size(), 'mpi4py.MPI' in sys.modules)"
    assert run(code, env={"ALPS_APP_PE": "0"}).stdout == "1 True\n"


def test_helpers_started_before_the_first_mpi_call_are_no_ranks(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, subprocess, sys\n"
        "ASK = 'import dosna_like as dn; assert dn.mpi_size() == 1'\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('forkserver').Pool(1) as workers:\n"
        "        workers.apply(exec, [ASK])\n"
        "    import dosna_like as dn\n"
        "    subprocess.run([sys.executable, '-c', ASK], check=True)\n"
        "    dn.pprint(dn.mpi_size())\n"
    )
    assert run([tmp_path / "job.py"], 2).stdout == "2\n2\n"


def test_a_task_may_launch_ranks_of_its_own():
    inner = [*MPIEXEC, "-n", "2", sys.executable, *script("dn.pprint(dn.mpi_size())")]
    assert run(f"import subprocess; subprocess.run({inner})", env=SRUN).stdout == "2\n2\n"


@pytest.mark.parametrize(
    "divide",
    [
        lambda: dn.Table({"x": np.arange(4)}).shard(),
        lambda: dn.asdataset(np.arange(4)).regions(),
    ],
    ids=["shard", "regions"],
)
def test_a_worker_that_would_get_all_the_data_is_refused(environment, divide):
    environment(LOCAL_RANK=1, WORLD_SIZE=2, DOSNA_LIKE_COMM="self")  # Lightning sets no RANK.
    divide()
    environment(DOSNA_LIKE_COMM="")
    with pytest.raises(dn.CollectiveError, match=r'among the 2 ranks, since they have no .* comm="self"'):
        divide()


def test_with_one_process_torchs_ranks_are_that_process(environment):
    assert dn.mpi_size("torch") == 1 and dn.asdataset(np.arange(4), comm="torch").sum() == 6
    assert "init_process_group first" in run("dn.mpi_size('torch')", env=SRUN, ok=False).stderr


PROGRESS = """
    from dosna_like._execute import progress
    progress._LINE_EVERY = 0.05
    for chosen in (None, False):
        pool = dn.Cluster("m", backend="memory", threads=1, progress=chosen).create_pool("p")
        x = pool.create_dataset("x", data=np.arange(40), chunks=1)
        x.map(lambda block: time.sleep(0.03) or block, f"with {chosen}", blocks=1)
"""


def test_under_a_launcher_long_work_prints_plain_lines():
    lines = [line for line in run(PROGRESS, 2).stderr.splitlines() if "map" in line]
    form = r"dosna_like: map\('with None'\) has done (\d+) of \d+ blocks in 0:00:\d\d"
    counts = [int(re.fullmatch(form, line)[1]) for line in lines]
    assert counts == sorted(counts) and counts[0] < 38
    assert run(PROGRESS).stderr == ""
    assert run("dn.asdataset(np.arange(40), chunks=1).sum()", 2).stderr == ""


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Puts this process in control groups that consist of these files."""
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "threads"),
    [
        ({}, 64, 64, 64),
        ({"MPI_LOCALNRANKS": 4}, 8, 8, 2),
        ({"MPI_LOCALNRANKS": 4}, 8, 64, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_CPUS_PER_TASK": 1}, 64, 64, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_CPUS_ON_NODE": 8}, 64, 64, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 1}, 64, 64, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 2}, 64, 64, 16),
        ({"LOCAL_WORLD_SIZE": 4}, 64, 64, 16),
        ({"LOCAL_WORLD_SIZE": 4, "PALS_LOCAL_SIZE": 4}, 64, 64, 16),
        ({"LOCAL_WORLD_SIZE": 4, "SLURM_CPUS_PER_TASK": 8}, 64, 64, 2),
        ({"LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "", "SLURM_STEP_TASKS_PER_NODE": 2}, 8, 8, 4),
        ({"LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "", "SLURM_STEP_TASKS_PER_NODE": 2}, 64, 64, 16),
    ],
)
def test_threads_on_a_host_of_64_cores(environment, cgroups, monkeypatch, variables, own, launchers, threads):
    environment(**variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    assert host.default_threads.__wrapped__() == threads


def test_the_cores_of_the_job_are_those_of_the_launcher_behind_a_wrapper():
    code = "from dosna_like.base import launcher; dn.pprint(launcher.process_id(), os.getppid())"
    wrapped = [*MPIEXEC, "-n", "2", "sh", "-c", '"$@"; true', "sh"]
    launchers, wrappers = zip(*map(str.split, run(code, prefix=wrapped).stdout.splitlines()), strict=True)
    assert len(set(launchers)) == 1 and len({*launchers, *wrappers}) == 3


def test_the_limits_of_cgroup_2(environment, cgroups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    cgroups({"own": "0::/job/task\n", "job/task/memory.max": "max", "job/task/cpu.max": "max 100000"})
    cgroups({"job/memory.max": 1000, "job/memory.current": 900, "job/cpu.max": "250000 100000"})
    cgroups({"job/memory.stat": "anon 300\nfile 600\nshmem 400\nactive_file 50\ninactive_file 150\n"})
    assert (host.host_memory(), host.default_threads.__wrapped__()) == (300, 3)


def test_the_limits_of_cgroup_1(environment, cgroups, monkeypatch):
    """In a container, the group that the process is in lies at the root of the mount."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    cgroups({"own": "4:memory:/job\n2:cpu,cpuacct:/docker/1f\n0::/\n"})
    cgroups({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000})
    cgroups({"memory/memory.limit_in_bytes": 9223372036854771712})
    cgroups({"memory/job/memory.limit_in_bytes": 1000, "memory/job/memory.usage_in_bytes": 900})
    cgroups({"memory/job/memory.stat": "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 150\n"})
    assert (host.host_memory(), host.default_threads.__wrapped__()) == (300, 4)


def test_free_pages_that_the_cores_keep_are_available(cgroups, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_MEMORY", tmp_path / "meminfo")
    monkeypatch.setattr(host, "_ZONES", tmp_path / "zoneinfo")
    cores = "".join(
        f"cpu: {n}\n count: {count}\n high: 900\n batch: 63\n" for n, count in enumerate([300, 20])
    )
    cgroups(
        {"meminfo": "MemFree: 7 kB\nMemAvailable: 64 kB\n", "zoneinfo": f"pages free 9\npagesets\n{cores}"}
    )
    assert host.host_memory() == 64 * 1024 + 320 * os.sysconf("SC_PAGE_SIZE")
