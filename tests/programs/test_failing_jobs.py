"""Real jobs under plain `mpiexec python` that go wrong. None may hang or cost data."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import dosna_like as dn
from tests.support import TWO_HOSTS, finish, run, script, start

BEGIN = """
cluster = dn.Cluster("store")
pool, rank = cluster.create_pool("p", exist_ok=True), dn.mpi_rank()
x = pool.create_dataset("x", data=np.arange(12), chunks=2)
"""


def left_in(tmp_path):
    return sorted(os.listdir(tmp_path / "store/p"))


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_function_that_raises(tmp_path, ranks):
    done = run(BEGIN + "x.map(lambda b: b + 1 // int(b[0] - 10), 'y')", ranks, ok=False, cwd=tmp_path)
    assert f"rank {(ranks or 1) - 1} failed in map('y') on block [10:12]: ZeroDivisionError" in done.stderr
    assert left_in(tmp_path) == ["x.h5"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("if rank == 1: sys.exit(0)\nx.sum()", "ranks 0, 2 called sum('x')"),
        ("with cluster:\n  if rank == 1: sys.exit(3)\n  x.copy('y')", "rank 1 exited"),
        ("with cluster:\n  if rank == 1: raise KeyError('oops')\n  x.sum()", "uncaught KeyError on rank 1"),
        ("if rank != 1: x.copy('y')", "rank 1 exited"),
        ("if rank != 1: x.copy('y')\ncluster.close()", "rank 1 called close('store')"),
        ("x.copy('y', chunks=3 if rank == 1 else 4)", "rank 1 called copy('y') with"),
        ("x.map(lambda b: sys.exit() if rank == 1 else b, 'y')", "rank 1 was stopped in map('y')"),
        (
            "if rank == 1: dn.mpi_comm(); from mpi4py import MPI; MPI.Finalize()\nelse: x.sum()",
            "rank 1 exited",
        ),
    ],
    ids=[
        "exits",
        "exits in with",
        "raises",
        "skips the last",
        "skips",
        "arguments",
        "exits in map",
        "finalises",
    ],
)
def test_one_rank_goes_astray(tmp_path, mistake, words):
    assert words in run(BEGIN + mistake, 3, ok=False, cwd=tmp_path).stderr
    with dn.Cluster(tmp_path / "store") as cluster:
        assert list(cluster["p"]) == ["x"]


@pytest.mark.parametrize("leaving", ["sys.exit()", "raise ValueError('no input')"])
def test_a_rank_that_leaves_before_its_first_call(tmp_path, leaving):
    code = (
        f"if os.environ.get('PMI_RANK', os.environ.get('PMIX_RANK')) == '1': {leaving}\ndn.Cluster('store')"
    )
    assert "rank 1" in run(code, 2, ok=False, cwd=tmp_path).stderr


def test_a_traceback_survives_a_hook_that_holds_it_back():
    """Torch's `init_process_group` installs such a hook."""
    code = """
        import io
        dn.mpi_barrier()
        ours = sys.excepthook
        sys.excepthook = lambda *error: (setattr(sys, "stderr", io.StringIO()), ours(*error))
        assert dn.mpi_rank() == 0, "a slip"
        dn.mpi_barrier()
    """
    assert "AssertionError: a slip" in run(code, 2, ok=False).stderr


def test_a_failing_exit_ends_ranks_that_wait_in_their_own_mpi_call(tmp_path):
    code = (
        "with dn.Cluster('store'):\n    if dn.mpi_rank() == 1: sys.exit('bad')\n    dn.mpi_comm().Barrier()"
    )
    done = run(code, 2, {"DOSNA_LIKE_WAIT_SECONDS": "1"}, ok=False, cwd=tmp_path)
    assert "rank 1 exited with status 'bad'" in done.stderr


def test_an_exit_that_is_caught_ends_nothing():
    code = "dn.mpi_barrier()\ntry: sys.exit(3)\nexcept SystemExit: time.sleep(2 * dn.mpi_rank())"
    assert run(code, 2, {"DOSNA_LIKE_WAIT_SECONDS": "0.5"}).stderr == ""


def test_a_rank_that_vanishes(tmp_path):
    job = start(script(BEGIN + "if rank == 1: os._exit(1)\nx.sum()\nprint('went on')"), 2, cwd=tmp_path)
    assert "went on" not in finish(job).stdout and job.returncode != 0


def test_a_job_that_never_uses_its_ranks_just_ends():
    assert run("dn.Ragged([], [0])", 2).stderr == ""


def test_a_long_wait_names_the_missing_ranks(tmp_path):
    code = BEGIN + "os.environ['DOSNA_LIKE_WAIT_SECONDS'] = '0.5'\ntime.sleep(4 * (rank in (0, 2)))\nx.sum()"
    assert "in sum('x') for ranks 0, 2\n" in run(code, 4, cwd=tmp_path).stderr


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_a_mismatched_launcher_is_refused(tmp_path, variable):
    done = run("dn.Cluster('store')", env={variable: "4"}, ok=False, cwd=tmp_path)
    assert "does not match the MPI library" in done.stderr and "MPI4PY_LIBMPI" in done.stderr
    assert not any(tmp_path.iterdir())


def test_a_serial_run_needs_no_mpi(tmp_path):
    code = "sys.modules['mpi4py'] = None\n" + BEGIN + "print(x.sum(), dn.mpi_size(), dn.mpi_comm())"
    assert run(code, cwd=tmp_path).stdout == "66 1 None\n"


def test_workers_of_a_rank_are_no_ranks(tmp_path):
    code = """
        import multiprocessing, operator
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as workers:
                assert workers.apply(dn.mpi_size) == 1 and workers.apply(dn.Dataset.sum, [x]) == 66
        dn.mpi_barrier()
    """
    run(BEGIN + script(code)[1], 2, cwd=tmp_path)


def test_of_two_jobs_that_create_one_name_one_wins(tmp_path):
    """Each waits in its last block for the other, so both are past the first check of the name."""
    code = """
        from pathlib import Path
        own = int(sys.argv[1])
        def block(region):
            if region[0].stop == 8:
                Path(f"ready{own}").touch()
                while not Path("go").exists():
                    time.sleep(0.01)
            return np.full(2, own)
        with dn.Cluster("store") as cluster:
            try:
                cluster.create_pool("p", exist_ok=True).generate("x", 8, "i4", block, chunks=2)
                dn.pprint("won", rank=0)
            except dn.AlreadyExistsError:
                dn.pprint("lost", rank=0)
    """
    jobs = [start([*script(code), own], 2, cwd=tmp_path) for own in (1, 2)]
    try:
        while len(list(tmp_path.glob("ready*"))) < 2:
            with pytest.raises(subprocess.TimeoutExpired):
                jobs[0].wait(0.05)
        with dn.Cluster(tmp_path / "store") as cluster:
            assert list(cluster["p"]) == [] and cluster["p"].cleanup() == []
            with pytest.raises(OSError, match="another job is writing"):
                cluster.del_pool("p")
    finally:
        (tmp_path / "go").touch()
        outcomes = [finish(job).stdout.strip() for job in jobs]
    assert sorted(outcomes) == ["lost", "won"] and left_in(tmp_path) == ["x.h5"]
    assert dn.open(tmp_path / "store/p/x.h5")[:].tolist() == [1 + outcomes.index("won")] * 8


def with_small_disk(mount_point, size, code, ranks, **options):
    """Run a job that sees a tmpfs of this size, in a mount namespace of its own."""
    private = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    mounted = [*private, "sh", "-c", 'mount -t tmpfs -o size="$1" none "$2" && shift 2 && exec "$@"', "sh"]
    prefix = [*mounted, size, str(mount_point)]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, sys.executable, "-V"], capture_output=True).returncode
    ):
        pytest.skip("a small file system cannot be mounted here")
    return run(code, ranks, prefix=prefix, **options)


FULL_DISK = """
    import errno
    old, noise = np.arange(1000), np.random.default_rng(0).random((64, 8192))
    pool = dn.Cluster("disk/store").create_pool("p")

    def refused(call):
        try:
            call()
        except OSError as error:
            return error.errno in (errno.ENOSPC, errno.EFBIG) and "disk/" in str(error)

    for compression in (None, "lz4"):
        x = pool.create_dataset("x", data=old, chunks=100, compression=compression, overwrite=True)
        assert refused(lambda: pool.create_dataset("x", data=noise, compression=compression, overwrite=True))
        assert refused(lambda: dn.asdataset(noise).export("disk/out.npy"))
        assert list(pool) == ["x"] and pool.cleanup() == [] and os.listdir("disk") == ["store"]
        assert (x[:] == old).all() and (pool["x"][:] == old).all()

    for compression in sys.argv[1:]:
        y = pool.create_dataset("y", noise.shape, "f8", chunks=(1, -1), compression=compression or None)
        rows = range(dn.mpi_rank(), 64, dn.mpi_size())
        failed = [row for row in rows if refused(lambda: y.__setitem__(row, noise[row]))]
        assert failed and pool.verify() == []
        assert all((y[row] == noise[row]).all() for row in rows if row not in failed)
        assert refused(lambda: x.attrs.update(large=noise[:4])) and dict(pool["x"].attrs) == {}
        y.delete()
    dn.pprint("intact")
"""


def test_a_full_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    done = with_small_disk(tmp_path / "disk", "1m", [*script(FULL_DISK), "", "lz4"], 2, cwd=tmp_path)
    assert done.stdout == "intact\n" * 2


def test_a_limit_on_file_size(tmp_path):
    """This stands in for a full disk where nothing can be mounted."""
    limit = "    dn.mpi_barrier(); import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)"
    assert run(limit + FULL_DISK, 2, cwd=tmp_path).stdout == "intact\n" * 2


TOO_MUCH = """
    with dn.Cluster("m", backend="memory") as cluster:
        pool = cluster.create_pool("p")
        try:
            for number in range({count}):
                pool.create_dataset(str(number), {cells}, "u1", fillvalue=1)
        except MemoryError as error:
            dn.pprint(error)
        pool.del_dataset("0")
        assert pool.create_dataset("0", data=[1, 2], chunks=1).sum() == 3
"""


@pytest.mark.parametrize(("ranks", "env"), [(2, {}), (4, TWO_HOSTS)], ids=["one host", "two hosts"])
def test_too_little_shared_memory(ranks, env):
    done = with_small_disk("/dev/shm", "200m", TOO_MUCH.format(count=9, cells=60 << 20), ranks, env=env)
    assert done.stdout.count("of shared memory, but /dev/shm has") == ranks


def test_too_many_datasets_across_hosts():
    assert run(TOO_MUCH.format(count=3000, cells=4), 2, TWO_HOSTS).stdout.count("too many datasets") == 2


def test_an_exception_across_hosts_ends_the_job():
    code = """
        with dn.Cluster("m", backend="memory") as cluster:
            x = cluster.create_pool("p").create_dataset("x", data=np.arange(8), chunks=1)
            assert dn.mpi_rank() == 0, "a slip"
            x.sum()
    """
    assert "a slip" in run(code, 2, TWO_HOSTS, ok=False).stderr


def test_a_cluster_across_hosts_need_not_be_closed():
    code = "p = dn.Cluster('m', backend='memory').create_pool('p')\n"
    code += "x = p.create_dataset('x', data=np.arange(8), chunks=1)"
    done = run(f"{code}\ntime.sleep(dn.mpi_rank() / 2)\ndn.pprint(x[:])", 2, TWO_HOSTS)
    assert (done.stdout, done.stderr) == (f"{np.arange(8)}\n" * 2, "")


def test_across_hosts_a_thread_runs_only_while_there_are_datasets(tmp_path):
    code = """
        import threading
        def threads():
            return sum(each.name == "dosna_like-memory" for each in threading.enumerate())

        pool = dn.Cluster("m", backend="memory").create_pool("p")
        assert threads() == 0
        x = pool.create_dataset("x", data=np.arange(8), chunks=1)
        kept = (x + 1).persist()
        x.delete()
        assert threads() == 1 and kept.sum() == 36
        del kept
        pool.cleanup()
        assert threads() == 0

        x = pool.create_dataset("x", data=np.arange(8), chunks=1)
        if dn.mpi_rank() == 0:
            assert x[7] == 7
            open("read", "w").close()
        while not os.path.exists("read"):  # The owner makes no call of MPI meanwhile.
            time.sleep(0.01)
    """
    run(code, 2, TWO_HOSTS, cwd=tmp_path)
