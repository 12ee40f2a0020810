"""Jobs that are killed. TEST_KILLS sets how often for each operation."""

import contextlib
import fcntl
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import dosna_like as dn
from dosna_like._graph.locating import visible
from tests.support import finish, run, script, start

KILLS = int(os.environ.get("TEST_KILLS", 2))
# One system call decides each change: a rename, a redo record, or the write of uncompressed cells. A process
# logs "c" after that call, and "r" when the change has returned. It locks its log from before the call until
# it has logged it, and is killed under the same lock. So the log says exactly which changes must show.
LOGGING = """
    import fcntl, traceback
    from dosna_like.formats.hdf5 import redo
    from dosna_like.io.descriptor import Descriptor

    def logged(call, decides):
        def locked(*args):
            if not decides(*args):
                return call(*args)
            fcntl.flock(log, fcntl.LOCK_EX)
            call(*args)
            log.write(b"c")
            fcntl.flock(log, fcntl.LOCK_UN)
        return locked

    def replaying():  # That completes another process's change.
        return any(frame.f_code is redo.replay.__code__ for frame, _ in traceback.walk_stack(None))

    def forever(name, change, raw=False):
        global log
        log = open(os.path.join(sys.argv[1], str(name)), "ab", 0)
        os.replace = logged(os.replace, lambda draft, path: path.endswith(("/x.h5", "/out.npy")))
        Descriptor.write = logged(Descriptor.write, lambda file, offset, *buffers: (
            file.path.endswith("/x.h5") and not replaying() if raw
            else file.path.endswith(".h5.lock") and buffers[0].startswith(b"DNREDO01")
        ))
        for n in range(1, 10**9):
            change(n)
            log.write(b"r")
            if n == 1:
                dn.pprint(os.getpid())
"""
BASE = np.arange(48 * 64 * 64).reshape(48, 64, 64)
OPERATIONS = {
    "create": "pool.create_dataset('x', data=BASE + n, overwrite=True, **layout)",
    "load": "x.load(BASE + n)",
    "map": "base.map(lambda b: b + n, 'x', overwrite=True)",
    "apply": "x.apply(lambda b: b + 1, halo=1, blocks=20)",
    "copy": "dn.asdataset(BASE + n).copy('x', pool=pool, overwrite=True, **layout)",
    "export": "dn.asdataset(BASE + n).export('store/p/out.npy', overwrite=True)",
    "write": "x.__setitem__(np.s_[n % 48, rank::2], -n)",
    "attrs": "x.attrs.update({'n': n, 'text': str(n) * 500, f'key{n % 20}': n})",
}
FOREVER = """
    BASE, rank = np.arange(48 * 64 * 64).reshape(48, 64, 64), dn.mpi_rank()
    layout = dict(chunks=(4, 32, 64), compression={compression!r})
    pool = dn.Cluster("store").create_pool("p")
    x, base = (pool.create_dataset(name, data=BASE, **layout) for name in ("x", "base"))
    forever(rank, lambda n: {operation})
"""


@pytest.fixture
def logs():
    """A folder on a local disk, wherever the store is."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def undecided(*paths):
    """In the block, the processes that keep these logs decide no change."""
    with contextlib.ExitStack() as stack:
        for path in paths:
            fcntl.flock(stack.enter_context(open(path)), fcntl.LOCK_EX)
        yield


def counts(log):
    """How many changes were decided, and how many had returned."""
    text = log.read_text()
    return text.count("c"), text.count("r")


def kill(pids, how):
    for pid in pids:
        try:
            os.kill(pid, how)
        except ProcessLookupError:  # The launcher was quicker.
            continue


def wait_until_gone(job, pids):
    finish(job)
    deadline = time.monotonic() + 30
    for pid in pids:
        while True:
            try:
                if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z":
                    break
            except OSError:
                break
            assert time.monotonic() < deadline, f"process {pid} outlived its job"
            time.sleep(0.01)


def assert_holds(folder, names, data, attrs, earlier=()):
    """For a reader, then for a writer, which repairs the file, and then for plain h5py.

    A write that was recorded but not begun leaves the index whole, so the reader may see an `earlier` state.
    """
    for mode in "ra":
        with dn.Cluster(folder / "store", mode=mode) as cluster:
            pool = cluster["p"]
            assert list(pool) == names and pool.verify() == []
            found = pool["x"][...]
            if mode == "a" or not any(np.array_equal(found, each) for each in earlier):
                np.testing.assert_array_equal(found, data, f"mode={mode!r}", strict=True)
            assert dict(pool["x"].attrs) == attrs
            if mode == "a":
                pool.cleanup()
    with h5py.File(folder / "store/p/x.h5") as file:
        np.testing.assert_array_equal(file["data"][...], data, strict=True)
        assert visible(file["data"].attrs) == attrs
    assert not [entry for entry in os.listdir(folder / "store/p") if entry.startswith(".draft")]


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_kill_at_any_moment(tmp_path, logs, name, seed):
    chance, compression = random.Random(f"{name}{seed}"), "gzip" if name == "write" or seed % 2 else None
    code = LOGGING + FOREVER.format(compression=compression, operation=OPERATIONS[name])
    job = start([*script(code), logs], 2, cwd=tmp_path)
    pids = [int(job.stdout.readline()) for _ in range(2)]
    time.sleep(chance.uniform(0, 0.25))
    with undecided(logs / "0", logs / "1"):
        kill(chance.sample(pids, chance.choice([1, 2, 2])), signal.SIGKILL)
        wait_until_gone(job, pids)
    decided, returned = zip(counts(logs / "0"), counts(logs / "1"), strict=True)
    for rank in range(2):
        own, steps = (rank, 2) if name == "write" else (0, 1)  # A write changes two chunks, one at a time.
        assert 0 <= decided[own] - steps * returned[rank] <= steps

    def written(undone=None):
        data = BASE.copy()
        for rank in range(2):
            for n, half in (divmod(step, 2) for step in range(2, decided[rank] + 2 - (rank == undone))):
                data[n % 48, 32 * half + rank : 32 * half + 32 : 2] = -n
        return data

    data, attrs, last, earlier = BASE.copy(), {}, decided[0], []
    if name == "write":
        data, earlier = written(), [written(rank) for rank in range(2) if decided[rank] > 2 * returned[rank]]
    elif name == "attrs":
        attrs = {"n": last, "text": str(last) * 500} | {f"key{n % 20}": n for n in range(1, last + 1)}
    elif name == "export":
        np.testing.assert_array_equal(np.load(tmp_path / "store/p/out.npy"), BASE + last, strict=True)
    else:
        data += last
    assert_holds(tmp_path, ["base", "x"], data, attrs, earlier)


# Jobs 0 to 2 each write every third column, 3 and 4 change attributes, and 5 and 6 read until told to stop.
CROWD = """
    import select
    number = int(sys.argv[2])
    pool = dn.Cluster("store", mode="r" if number == 6 else "a", threads=1)["p"]
    x, rows = pool["x"], np.arange(8)[:, None]
    text = lambda n: f"{n} " * (1 + n % 7 * 300)
    if number < 3:
        forever(number, lambda n: x.__setitem__(np.s_[n % 8, number::3], n), raw=not x.compression)
    if number < 5:
        forever(number, lambda n: x.attrs.update({f"n{number}": n, f"text{number}": text(n)}))

    def logged_now(letter):
        return [open(os.path.join(sys.argv[1], str(each))).read().count(letter) for each in range(5)]

    reads = 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        least = logged_now("r") if number == 5 else [0] * 5  # With mode="r", remote reads may lag.
        handle = pool["x"] if reads % 3 == 2 else x
        data, texts = handle[...], [handle.attrs.get(f"text{each}", "0 ") for each in (3, 4)]
        most = [count + 1 for count in logged_now("c")]
        for each in range(3):
            own = data[:, each::3]
            assert ((own % 8 == rows) | (own == 0)).all(), own
            assert least[each] - 8 < own.min() and own.max() <= most[each], (least, own, most)
        for each, found in enumerate(texts, 3):
            n = int(found.split()[0])
            assert least[each] <= n <= most[each] and found == text(n), (least, found, most)
        reads += 1
        if reads == 1:
            dn.pprint(os.getpid())
"""


@pytest.mark.parametrize("seed", range(KILLS))
def test_kills_among_writers_readers_and_changes_of_attributes(tmp_path, logs, seed):
    """They share every chunk. One after another is killed, and the others carry on over what it left."""
    chance = random.Random(seed)
    layout = dict(chunks=(4, 60), compression=None if seed % 2 else "gzip")
    with dn.Cluster(tmp_path / "store") as cluster:
        cluster.create_pool("p").create_dataset("x", (8, 60), "i4", **layout)
    for number in range(5):
        (logs / str(number)).touch()
    code, jobs, alive = script(LOGGING + CROWD), [], chance.sample(range(5), 5)
    try:
        for number in range(7):
            jobs.append(start([*code, logs, number], client=number, cwd=tmp_path, stdin=-1))
        for job in jobs:
            assert job.stdout.readline(), finish(job).stderr
        while alive:
            deadline = time.monotonic() + 100
            for number, goal in [(number, counts(logs / str(number))[1] + 2) for number in alive]:
                while counts(logs / str(number))[1] < goal:
                    assert jobs[number].poll() is None, finish(jobs[number]).stderr
                    assert time.monotonic() < deadline, f"job {number} is stuck"
                    time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.1))
            with undecided(logs / str(number := alive.pop())):
                jobs[number].kill()
                done = finish(jobs[number])
            assert done.returncode == -signal.SIGKILL, done.stderr
        for done in map(finish, jobs[5:]):
            assert done.returncode == 0, done.stderr
    finally:
        for job in jobs:
            job.kill()

    decided, returned = zip(*(counts(logs / str(number)) for number in range(5)), strict=True)
    assert set(np.subtract(decided, returned)) <= {0, 1}

    def written(undone=None):
        data = np.zeros((8, 60), "i4")
        for each in range(3):
            for n in range(1, (returned if each == undone else decided)[each] + 1):
                data[n % 8, each::3] = n
        return data

    attrs = {}
    for each, last in enumerate(decided[3:], 3):
        attrs |= {f"n{each}": last, f"text{each}": f"{last} " * (1 + last % 7 * 300)}
    assert_holds(tmp_path, ["x"], written(), attrs, [written(undone=number)])  # That job was the last to die.


# The input is read through `Slow`, which notes the planes that it gives. At plane 40 it waits until the
# twenty blocks before it are in the journals, and then stops the job.
RESUMABLE = """
    from pathlib import Path
    from dosna_like import ndimage
    from dosna_like._execute import stealing
    from dosna_like.formats.hdf5.writer import Journal
    from dosna_like import _graph, _plan
    _graph.blocks.SMALLEST = 1
    _plan.blocks.halo_blocks = lambda shape, chunks, *_: chunks
    data, (stop, compression, kept) = np.arange(48 * 6.0).reshape(48, 6), sys.argv[1:]
    if stop:  # The rank that waits must hold none of the blocks that it waits for.
        stealing._WORTH_STEALING = np.inf
    log, add = open(kept, "ab", 0), Journal.add
    Journal.add = lambda self, records: add(self, records) or log.write(records["number"].astype("u1"))

    def note(region):
        if stop and region[0].start == 40:
            while not set(range(20)) <= set(Path(kept).read_bytes()):
                time.sleep(0.005)
            if stop == "raise":
                raise RuntimeError("stopped")
            os.kill(os.getpid(), int(stop))
            time.sleep(60)
        dn.pprint(region[0].start)

    def doubled(block, region):
        return note(region) or 2 * block

    class Slow:
        shape, dtype = data.shape, data.dtype
        def __getitem__(self, region):
            return note(region) or data[region]

    pool = dn.Cluster("store", threads=1).create_pool("p", exist_ok=True)
    x = pool["x"] if "x" in pool else pool.create_dataset("x", data=data, chunks=(2, 6))
    slow = dn.asdataset(Slow(), chunks=(2, 6))
    how = dict(resume="trust", compression=compression or None)
    result = {operation}
    np.testing.assert_array_equal(result[...], {factor} * data, strict=True)
"""
RESUMED = {
    "generate": "pool.generate('y', data.shape, 'f8', lambda r: doubled(data[r], r), chunks=(2, 6), **how)",
    "map": "x.map(doubled, 'y', with_region=True, **how)",
    "regrouped": "x.map(doubled, 'y', with_region=True, blocks=(2, 6), chunks=(5, 4), **how)",
    "apply": "x.apply(doubled, with_region=True, **how)",
    "copy": "slow.copy('y', pool=pool, **how)",
    "separable": "ndimage.correlate1d(slow, 'y', [0, 2, 0], pool=pool, **how)",
    "windowed": "ndimage.convolve(slow, 'y', [[0, 2, 0]], pool=pool, **how)",
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(RESUMED)), ids=list(RESUMED))
def test_resuming_on_another_number_of_ranks(tmp_path, logs, number, name):
    code = script(RESUMABLE.format(operation=RESUMED[name], factor=1 if name == "copy" else 2))
    stop = ["9", "15", "raise"][number % 3]
    compression, (before, after) = "zstd" * (number % 2), [(2, 3), (3, None), (None, 2)][number // 2 % 3]
    run([*code, stop, compression, logs / "kept"], before, ok=False, cwd=tmp_path)
    with dn.Cluster(tmp_path / "store") as cluster:
        assert list(cluster["p"]) == ["x"]
        np.testing.assert_array_equal(cluster["p"]["x"][...], np.arange(48 * 6.0).reshape(48, 6))
    resumed = run([*code, "", compression, logs / "kept"], after, cwd=tmp_path)
    samples = {0, 24, 46}  # Resuming compares these chunks of an input that has no version.
    assert set(map(int, resumed.stdout.split())) - samples == {40, 42, 44}
    sidecars = {".x.h5.lock", ".y.h5.lock"} if "SHARED" in os.environ else set()  # Remote datasets keep them.
    assert {path.name for path in tmp_path.glob("store/p/.*")} <= sidecars


def test_resuming_recomputes_a_kept_block_that_is_damaged(disk, folder):
    done = []

    def generate(failing):
        def block(region):
            done.append(region[0].start + 0 // (region[0].start - failing))
            return np.full(1000, region[0].start + 1.5)

        return disk.generate("x", 8000, "f8", block, chunks=1000, resume="trust")

    with pytest.raises(dn.CollectiveError):
        generate(7000)
    (draft,) = folder.glob("store/pool/.resume-*/data.h5")
    draft.write_bytes(draft.read_bytes().replace(np.float64(2001.5).tobytes(), bytes(8), 1))
    done.clear()
    assert generate(-1)[::1000].tolist() == [n + 1.5 for n in range(0, 8000, 1000)] and sorted(done) == [
        2000,
        7000,
    ]
