"""Two jobs on one name. One is stopped before each of its system calls in turn, while the other acts."""

import contextlib
import os
import select
import signal

import h5py
import numpy as np
import pytest

import dosna_like as dn
from dosna_like._graph.locating import visible
from dosna_like.formats.hdf5 import overlay, redo
from tests.support import finish, script, start

# Stops itself before its n-th call that looks at or changes the file system. It gets its orders by line.
STEPPED = """
    import fcntl, signal
    left = -1

    def watched(call):
        def stepped(*args, **options):
            global left
            left -= 1
            if left == 0:
                dn.pprint("stopped")
                os.kill(os.getpid(), signal.SIGSTOP)
            return call(*args, **options)
        return stepped

    for name in "open stat listdir link unlink replace rename mkdir pwritev ftruncate".split():
        setattr(os, name, watched(getattr(os, name)))
    fcntl.fcntl = watched(fcntl.fcntl)
    from dosna_like.io.s3.client import Client
    Client.request = watched(Client.request)

    for line in sys.stdin:
        folder, backend, step, action = line.rstrip().split(" ", 3)
        cluster = dn.Cluster(folder, backend=backend, threads=1)
        pool = cluster["p"]
        x = pool["x"]
        dn.pprint("ready")
        sys.stdin.readline()
        left = int(step)
        try:
            result = ACTIONS[action]()
            outcome = "done" if result is None else result
        except (dn.Error, OSError) as error:
            outcome = type(error).__name__
        left = -1
        dn.pprint(outcome)
"""
ACTIONS = {
    "apply": "x.apply(lambda block: block + 10) and None",
    "map": "x.lazy[:].map(lambda block: block + 10, 'x', overwrite=True) and None",
    "write": "x.__setitem__(0, 5)",
    "write beside": "x.__setitem__(1, 7)",
    "attrs": "x.attrs.update(a=1)",
    "delete": "x.delete()",
    "replace": "pool.create_dataset('x', data=[50, 60], overwrite=True) and None",
    "create": "pool.create_dataset('y', data=[os.getpid()]) and None",
    "rename": "pool.rename('x', 'y')",
    "read": "str((pool['x'][:].tolist(), list(pool['x'].attrs)) and 'done')",
    "cleanup": "pool.cleanup() and None or None",
    "del_pool": "cluster.del_pool('p')",
}
WAIT = 0.3 if "SHARED" in os.environ else 0.03
REFUSALS = {"ReadOnlyError", "DatasetNotFoundError", "AlreadyExistsError", "PoolNotFoundError"}


class Worker:
    def __init__(self, client):
        table = ", ".join(f"{name!r}: lambda: {code}" for name, code in ACTIONS.items())
        self.job = start(script(f"    ACTIONS = {{{table}}}" + STEPPED), client=client, stdin=-1, bufsize=1)

    def prepare(self, folder, backend, step, action):
        print(folder, backend, step, action, file=self.job.stdin)
        assert self.answer() == "ready"

    def go(self):
        print(file=self.job.stdin)

    def answer(self, timeout=60):
        ready = select.select([self.job.stdout], [], [], timeout)[0]
        return os.read(self.job.stdout.fileno(), 100).decode().strip() if ready else None


@pytest.fixture(scope="module")
def workers():
    pair = [Worker(client) for client in (1, 2)]
    yield pair
    for worker in pair:
        worker.job.send_signal(signal.SIGCONT)
        assert finish(worker.job).stderr == ""


def after(actions, pids):
    """The state after these actions in turn, or None if that order cannot have succeeded.

    Both jobs took their handles first, so nothing through one succeeds once its version has gone.
    """
    state, current = {"x": ([0, 1], {})}, True
    for action, pid in zip(actions, pids, strict=True):
        through_handle = action in ("apply", "map", "write", "write beside", "attrs", "delete")
        if (
            state is None
            or (through_handle and not current)
            or (action in ("create", "rename") and "y" in state)
        ):
            return "impossible"
        data, attrs = state.get("x", (None, None))
        if action in ("apply", "map"):
            state["x"] = [value + 10 for value in data], attrs if action == "apply" else {}
        elif action.startswith("write"):
            data[action != "write"] = 5 if action == "write" else 7
        elif action == "attrs":
            attrs["a"] = 1
        elif action == "delete":
            del state["x"]
        elif action == "rename":
            state["y"] = state.pop("x")
        elif action == "replace":
            state["x"] = [50, 60], {}
        elif action == "create":
            state["y"] = [pid], {}
        elif action == "del_pool":
            state = None
        current = current and action not in ("apply", "map", "delete", "replace", "rename")
    return state


PAIRS = [
    ("apply", "apply"),
    ("apply", "write"),
    ("apply", "attrs"),
    ("apply", "delete"),
    ("map", "replace"),
    ("map", "write"),
    ("write", "apply"),
    ("write", "write beside"),
    ("write", "attrs"),
    ("write", "delete"),
    ("attrs", "replace"),
    ("attrs", "write"),
    ("attrs", "read"),
    ("delete", "replace"),
    ("delete", "delete"),
    ("rename", "write"),
    ("apply", "rename"),
    ("rename", "create"),
    ("create", "rename"),
    ("create", "create"),
    ("create", "cleanup"),
    ("cleanup", "create"),
    ("create", "del_pool"),
    ("del_pool", "create"),
    ("read", "write"),
    ("read", "attrs"),
    ("read", "delete"),
    ("read", "replace"),
]


@pytest.mark.parametrize("actions", PAIRS, ids=" against ".join)
@pytest.mark.parametrize("kind", ["hdf5", "zarr", "s3"])
def test_whatever_succeeds_shows_and_nothing_else(request, tmp_path, workers, actions, kind):
    first, second = workers
    place, backend = (request.getfixturevalue("bucket"), "zarr") if kind == "s3" else (tmp_path, kind)
    stride = int(os.environ.get("TEST_STRIDE", 5 if kind == "zarr" else 1))
    for step in range(1 + PAIRS.index(actions) % min(stride, 2), 1000, stride):
        with dn.Cluster(f"{place}/{step}", backend=backend) as cluster:
            cluster.create_pool("p").create_dataset("x", data=[0, 1], compression="gzip")
            first.prepare(cluster.name, backend, step, actions[0])
            second.prepare(cluster.name, backend, -1, actions[1])
            first.go()
            outcome = first.answer()
            second.go()
            other = second.answer(
                WAIT if outcome == "stopped" and kind != "s3" else 60
            )  # It may wait for the first's lock.
            if stopped := outcome == "stopped":
                os.waitid(os.P_PID, first.job.pid, os.WSTOPPED)
                first.job.send_signal(signal.SIGCONT)
                outcome = first.answer()
            outcomes = outcome, other or second.answer()
            refusals = REFUSALS | ({"OSError"} if "del_pool" in actions else set())
            if backend == "zarr" and {"replace", "delete", "rename", "apply", "map"} & {*actions}:
                refusals |= {"FileNotFoundError"}  # A version that has gone cannot be read any more.
            assert "done" in outcomes and set(outcomes) <= {"done", *refusals}, (step, outcomes)
            may_fail = "delete" in actions or "FileNotFoundError" in refusals
            assert outcomes == ("done", "done") or not {"cleanup", "read"} & {*actions} or may_fail
            done = [(a, w.job.pid) for a, w, o in zip(actions, workers, outcomes, strict=True) if o == "done"]
            found = None
            if "p" in cluster:
                found = {name: (ds[:].tolist(), dict(ds.attrs)) for name, ds in cluster["p"].items()}
            orders = [done, done[::-1]]
            if kind == "s3" and actions[0] in ("write", "attrs"):  # It may be refused after it was read.
                orders.append([(actions[0], 0), *done])
            assert found in [after(*zip(*order, strict=True)) for order in orders], (step, outcomes)
        if not stopped:
            # On S3, cleaning a tidy pool takes only two requests.
            assert step > (2 if (kind, actions[0]) == ("s3", "cleanup") else 3)
            print((step - 1) // stride, "races")
            return
    pytest.fail("the action never ended")


def test_jobs_that_apply_at_once_succeed_as_often_as_the_data_shows(tmp_path):
    code = """
        pool, count = dn.Cluster("store")["p"], 0
        for _ in range(30):
            try:
                pool["x"].apply(lambda block: block + 1)
                count += 1
            except dn.ReadOnlyError:
                pass
        print(count)
    """
    with dn.Cluster(tmp_path / "store") as cluster:
        pool = cluster.create_pool("p")
        pool.create_dataset("x", 4, "i4")
        jobs = [start(script(code), client=client, cwd=tmp_path) for client in (1, 2)]
        assert sum(int(finish(job).stdout) for job in jobs) == pool["x"][0] >= 30


@contextlib.contextmanager
def killed_after(writes, monkeypatch):
    """The change that is made in the block ends after so many writes to the file."""
    apply = redo._apply

    def cut_short(sidecar, file, patches, sync):
        left, write = iter(range(writes)), file.write
        file.write = lambda *args: (next(left), write(*args))
        apply(sidecar, file, patches, sync)

    with monkeypatch.context() as patched, pytest.raises((StopIteration, RuntimeError)):
        patched.setattr(redo, "_apply", cut_short)
        yield


@pytest.mark.parametrize("writes", range(5))
def test_h5py_edits_a_file_whose_writer_was_killed(disk, folder, monkeypatch, writes):
    data = np.arange(2000)
    dataset = disk.create_dataset("x", data=data, chunks=1, compression="gzip")
    with killed_after(writes, monkeypatch):
        dataset[1023:1025] = -1  # On two pages of the index.
    with h5py.File(folder / "store/pool/x.h5", "r+") as file:
        file["data"].attrs["note"] = np.arange(1000)
    data[1023 : 1023 + writes // 2] = -1
    with dn.Cluster(folder / "store", mode="r") as cluster:
        assert (cluster["pool"]["x"][:] == data).all()
    assert disk["x"].attrs["note"][-1] == 999 and disk.verify() == []
    with h5py.File(folder / "store/pool/x.h5") as file:
        assert (file["data"][:] == data).all()


@pytest.mark.parametrize("writes", [1, 2])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_h5py_refuses_a_half_changed_attribute_until_it_is_whole(
    disk, folder, monkeypatch, compression, writes
):
    dataset = disk.create_dataset("x", data=np.arange(4), compression=compression)
    dataset.attrs["first"] = 1
    with killed_after(writes, monkeypatch):
        dataset.attrs.update(first=2, long="x" * 5000)
    with pytest.raises(OSError, match="already open for write"):
        h5py.File(folder / "store/pool/x.h5", "r+")
    assert dataset.attrs["first"] == 2
    dataset[0] = 9
    with h5py.File(folder / "store/pool/x.h5", "r+") as file:
        assert (file["data"][0], file["data"].attrs["first"], len(file["data"].attrs["long"])) == (9, 2, 5000)


@pytest.mark.parametrize("action", ["change", "read", "open", "create"])
@pytest.mark.parametrize("call", [1, 3, 5])
def test_ctrl_c_inside_hdf5_is_an_interrupt(disk, monkeypatch, action, call):
    dataset = disk.create_dataset("x", 4)
    dataset.attrs["a"] = 1
    calls, seek = iter(range(1, 10**6)), overlay.Overlay.seek

    def interrupted(*args):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return seek(*args)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(overlay.Overlay, "seek", interrupted)
        {
            "change": lambda: dataset.attrs.update(a=2),
            "read": lambda: dataset.attrs["a"],
            "open": lambda: disk["x"],
            "create": lambda: disk.create_dataset("y", 3),
        }[action]()
    assert list(disk) == ["x"] and disk["x"].attrs["a"] == (2 if action == "change" else 1)


def test_attributes_that_keep_changing_size(disk, folder):
    """HDF5 itself fails at some of these changes, with "Pinned entry count not decreasing"."""
    random, dataset, expected = np.random.default_rng(2), disk.create_dataset("x", 4), {}
    for _ in range(100):
        changes = {f"k{random.integers(40)}": "v" * random.integers(50) for _ in range(2)}
        changes[f"big{random.integers(3)}"] = np.arange(random.integers(1, 1500))
        dataset.attrs.update(changes)
        expected |= changes
    with h5py.File(folder / "store/pool/x.h5") as file:
        np.testing.assert_equal(visible(file["data"].attrs), expected)
