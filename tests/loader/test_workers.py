"""The loader's worker processes."""

import os
import random
import signal
import threading
import time
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._loader import workers
from dosna_like.io.descriptor import libc
from dosna_like.testing._examples import assert_same, values
from tests.loader.test_loader import ORDERS, attributes, numbers, our_threads
from tests.support import finish, run, script, start
from tests.table.test_tables import ragged

pytestmark = pytest.mark.filterwarnings("error:.*use of fork")
COLUMNS = {
    "x": dn.asdataset(values((23, 2, 3), ">f4"), chunks=3),
    "name": np.array([b"a" * n for n in range(23)]),
    "hits": ragged([[n] * (n % 3) for n in range(23)]),
}


def with_pid(batch):
    return {**batch, "pid": os.getpid()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture(autouse=True)
def nothing_is_left():
    def resources():
        children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
        shared = [
            path for path in Path("/proc/self/fd").iterdir() if "dosna_like-batch" in str(path.resolve())
        ]
        return "".join(children), shared, our_threads()

    before = resources()
    yield
    assert resources() == before


@given(
    order=st.sampled_from(ORDERS),
    size=st.integers(1, 25),
    count=st.integers(1, 3),
    last=st.sampled_from(["short", "pad", "drop"]),
    ranks=st.integers(1, 4),
    step=st.integers(0, 2),
)
def test_workers_give_what_threads_give(order, size, count, last, ranks, step):
    def transform(batch):
        return {**batch, "turned": batch["x"].T[::-1], "noise": batch.seeds % 7}

    def epoch(**options):
        options |= {"last": last, "rank": ranks - 1, "world_size": ranks, "extras": True, **order}
        loader = dn.Loader(COLUMNS, size, transform=transform, **options)
        loader.load_state_dict(loader.state_dict() | {"epoch": 1, "step": step})
        return list(loader), loader.state_dict(), loader.stats["rows"], loader.stats["bytes"]

    (found, *facts), (expected, *expected_facts) = epoch(workers=count), epoch()
    assert facts == expected_facts
    for batch, other in zip(found, expected, strict=True):
        assert attributes(batch) == attributes(other) and list(batch) == list(other)
        assert batch.pop("hits").tolist() == other.pop("hits").tolist()
        for name in batch:
            assert_same(np.asarray(batch[name]), np.asarray(other[name]))
        assert batch["x"].flags.writeable and batch["x"].flags.aligned


@pytest.mark.collective
def test_workers_read_a_pool_on_every_rank(disk):
    disk.create_dataset("x", data=np.arange(400), chunks=40, compression="gzip")
    loader = dn.Loader(disk, 8, workers=2, transform=with_pid)
    batches = list(loader)
    assert [batch["x"].tolist() for batch in batches] == [batch["x"].tolist() for batch in dn.Loader(disk, 8)]
    assert len({batch["pid"] for batch in batches} - {os.getpid()}) == 2
    assert (
        10 <= loader.stats["chunks_decoded"] <= 20
        and min(loader.stats["read"], loader.stats["transform"]) > 0
    )


def test_workers_read_the_memory_backend_and_large_batches():
    data = values((6, 1 << 18), "f4")
    with dn.Cluster("workers", backend="memory") as cluster:
        stored = cluster.create_pool("p").create_dataset("x", data=data)
        assert_same(np.concatenate([batch["data"] for batch in dn.Loader(stored, 4, workers=1)]), data)


def test_the_global_generators_differ_by_step_and_epoch_but_not_by_workers():
    def draws(count):
        loader = dn.Loader(
            numbers(8), 2, workers=count, transform=lambda _: {"a": random.random(), "b": np.random.rand()}
        )
        return [value for _ in range(2) for batch in loader for value in batch.values()]

    assert draws(1) == (found := draws(3)) and len(set(found)) == 16


class UnpicklableError(Exception):
    def __init__(self, one, other):
        super().__init__(one + other)


def raise_(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "kind", "words"),
    [
        (lambda: 1 // 0, ZeroDivisionError, "in failing_transform"),
        (lambda: raise_(UnpicklableError("a", "b")), RuntimeError, "UnpicklableError: ab"),
        (lambda: {"lock": threading.Lock()}, TypeError, "all that the transform returns is pickled"),
        (lambda: os._exit(3), RuntimeError, "worker 0 .* exited with status 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "killed by signal 9"),
    ],
)
def test_a_failure_raises_in_the_loop_at_its_step(fail, kind, words):
    def failing_transform(batch):
        return fail() if batch.index[0] == 8 else batch

    seen, loader = [], dn.Loader(numbers(20), 2, workers=2, transform=failing_transform)
    with pytest.raises(kind, match=words):
        seen.extend(batch.index[0] for batch in loader)
    assert seen == [0, 2, 4, 6] and loader.state_dict()["step"] == 4


def test_a_dead_worker_is_noticed_although_its_child_lives():
    hold, release = os.pipe()

    def die(batch):
        if not os.fork():
            os.read(hold, 1)
        os._exit(0)

    with pytest.raises(RuntimeError, match="exited with status 0"):
        list(dn.Loader(numbers(4), 2, workers=1, transform=die))
    os.write(release, b"\0")
    os.close(hold), os.close(release)


def test_leaving_early_ends_even_a_stuck_worker(monkeypatch):
    monkeypatch.setattr(workers, "_GRACE", 0.05)

    def stuck(batch):
        time.sleep(1000 * batch.index[0])
        return with_pid(batch)

    assert not is_running(next(iter(dn.Loader(numbers(20), 2, workers=2, transform=stuck)))["pid"])


def test_workers_outlive_the_thread_that_began_the_pass_and_other_passes():
    batches, seen = iter(dn.Loader(numbers(40), 2, workers=2)), []
    thread = threading.Thread(target=lambda: seen.append(next(batches)))
    thread.start()
    thread.join()
    assert len(list(dn.Loader(numbers(6), 2, workers=2))) == 3
    assert_same(np.concatenate([batch["x"] for batch in [*seen, *batches]]), np.arange(40))


@pytest.mark.parametrize("ending", ["kill", "interrupt", "exit"])
def test_no_worker_outlives_its_parent(ending):
    code = f"""
        import re
        from dosna_like._loader import workers
        workers._GRACE = 0.05
        def transform(batch):
            if batch.index[0] > 1:
                re.match("(a*)*b", "a" * 99)  # It never lets another thread run.
            return {{"pid": os.getpid()}}
        batches = iter(dn.Loader(np.arange(9), 1, workers=2, transform=transform))
        print(next(batches)["pid"], next(batches)["pid"], flush=True)
        {ending != "exit"} and next(batches)
    """
    job = start(script(code))
    pids = job.stdout.readline().split()
    if ending == "kill":
        files = [os.readlink(path) for path in Path(f"/proc/{job.pid}/fd").iterdir()]
        assert files.count("/memfd:dosna_like-batch (deleted)") == 2  # They have no name that could be left.
        job.kill()
    elif ending == "interrupt":
        os.killpg(job.pid, signal.SIGINT)
    done = finish(job, 30)  # A worker that lived on would hold the job's output open.
    assert len(pids) == 2 and done.stderr.count("Traceback") == (ending == "interrupt")


def test_a_worker_that_dies_ends_an_mpi_job():
    code = """
        def transform(batch):
            return os._exit(7) if batch.index[0] == 3 else batch
        for batch in dn.Loader(np.arange(8), 2, workers=1, transform=transform):
            dn.mpi_barrier()
    """
    assert "exited with status 7" in run(code, 2, ok=False).stderr


def test_workers_without_memfd_create_or_a_warning_on_fork(monkeypatch):
    def fork(original=os.fork):
        """As Python's own since 3.12, in a process with threads."""
        if pid := original():
            text = "This process is multi-threaded, use of fork() may lead to deadlocks in the child."
            warnings.warn(text, DeprecationWarning, stacklevel=2)
        return pid

    monkeypatch.setattr(os, "fork", fork)
    monkeypatch.setattr("dosna_like._loader.workers.libc", types.SimpleNamespace(prctl=libc.prctl))
    column = np.ma.masked_equal(np.arange(5), 3)
    assert [batch["x"].tolist() for batch in dn.Loader({"x": column}, 3, workers=2)] == [[0, 1, 2], [None, 4]]
