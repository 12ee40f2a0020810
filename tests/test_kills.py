"""Jobs that are killed. TEST_KILLS sets how often for each operation."""

import os
import random
import signal
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import dosna_like as dn
from support import finish, run, script, start

KILLS = int(os.environ.get("TEST_KILLS", 2))
SHAPE = (48, 64, 64)
OPERATIONS = {
    "create": "pool.create_dataset('x', data=np.full(SHAPE, n), overwrite=True, **layout)",
    "load": "x.load(np.full(SHAPE, n))",
    "map": "zeros.map(lambda b: b + n, 'x', overwrite=True)",
    "apply": "x.apply(lambda b: b + 1, halo=1, blocks=20)",
    "copy": "dn.asdataset(np.full(SHAPE, n)).copy('x', pool=pool, overwrite=True, **layout)",
    "export": "dn.asdataset(np.full(SHAPE, n)).export('store/p/out.npy', overwrite=True)",
    "write": "x[n % 48, rank::2] = n",
    "attrs": "x.attrs.update({'n': n, 'text': str(n) * 500, f'key{n % 20}': n})",
}
# Each rank logs the number of every call that has returned.
FOREVER = """
    SHAPE, rank = {shape}, dn.mpi_rank()
    layout = dict(chunks=(4, 32, 64), compression={compression!r})
    pool = dn.Cluster("store").create_pool("p")
    x, zeros = (pool.create_dataset(name, SHAPE, "i8", **layout) for name in ("x", "zeros"))
    with open(f"log{{rank}}", "w", buffering=1) as log:
        for n in range(1, 10**9):
            {operation}
            print(n, file=log)
            if n == 1:
                dn.pprint(os.getpid())
"""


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


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_kill_at_any_moment(tmp_path, name, seed):
    chance, compression = random.Random(f"{name}{seed}"), "gzip" if name == "write" or seed % 2 else None
    code = FOREVER.format(shape=SHAPE, compression=compression, operation=OPERATIONS[name])
    job = start(script(code), 2, cwd=tmp_path)
    pids = [int(job.stdout.readline()) for _ in range(2)]
    time.sleep(chance.uniform(0, 0.25))
    kill(chance.sample(pids, chance.choice([1, 2, 2])), signal.SIGKILL)
    wait_until_gone(job, pids)
    returned = [int((tmp_path / f"log{rank}").read_text().split()[-1]) for rank in range(2)]

    for mode in "ra":
        with dn.Cluster(tmp_path / "store", mode=mode) as cluster:
            pool = cluster["p"]
            assert list(pool) == ["x", "zeros"] and pool.verify() == []
            data, attrs = pool["x"][...], dict(pool["x"].attrs)
            if mode == "a":
                pool.cleanup()
        if name == "write":
            for rank, last in enumerate(returned):
                for n in range(max(1, last - 47), last + 1):
                    allowed = [{n}, {last + 1}] if n + 48 == last + 1 else [{n}]
                    assert set(data[n % 48, rank::2, 0]) <= set().union(*allowed)
        elif name == "attrs":
            assert attrs["n"] - max(returned) in (0, 1) and attrs["text"] == str(attrs["n"]) * 500
        else:
            found = np.load(tmp_path / "store/p/out.npy") if name == "export" else data
            assert (
                found.shape == SHAPE and found.min() == found.max() and found.max() - max(returned) in (0, 1)
            )
    with h5py.File(tmp_path / "store/p/x.h5") as file:
        assert (file["data"][...] == data).all() and set(file["data"].attrs) == set(attrs)
    assert not [entry for entry in os.listdir(tmp_path / "store/p") if entry.startswith(".draft")]


# The input is read through `Slow`, which notes the planes that it gives, and stops the job at plane 40.
RESUMABLE = """
    from dosna_like import ndimage
    from dosna_like._sources import blocks, stencil
    blocks.SMALLEST = 1
    stencil.halo_blocks = lambda shape, chunks, *_: chunks
    data, stop = np.arange(48 * 6.0).reshape(48, 6), sys.argv[1]

    def note(region):
        if stop and region[0].start == 40:
            time.sleep(0.5)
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
    how = dict(resume=True, compression=sys.argv[2] or None)
    result = {operation}
    assert (result[...] == 2 * data).all() or (result[...] == data).all()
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
def test_resuming_on_another_number_of_ranks(tmp_path, number, name):
    code, stop = script(RESUMABLE.format(operation=RESUMED[name])), ["9", "15", "raise"][number % 3]
    compression, (before, after) = "zstd" * (number % 2), [(2, 3), (3, None), (None, 2)][number // 2 % 3]
    first = run([*code, stop, compression], before, ok=False, cwd=tmp_path)
    with dn.Cluster(tmp_path / "store") as cluster:
        assert list(cluster["p"]) == ["x"] and cluster["p"]["x"][47, 5] == 287
    second = run([*code, "", compression], after, cwd=tmp_path)
    done, rest = (
        {int(line) for line in job.stdout.splitlines() if line.isdigit()} for job in (first, second)
    )
    samples = {0, 24, 46}  # Resuming compares these chunks of an input that has no version.
    assert len(done) >= 12 and rest - samples == set(range(0, 48, 2)) - done - samples
    assert not list(tmp_path.glob("store/p/.*"))


def test_resuming_recomputes_a_kept_block_that_is_damaged(disk, folder):
    done = []

    def generate(failing):
        def block(region):
            done.append(region[0].start + 0 // (region[0].start - failing))
            return np.full(1000, region[0].start + 1.5)

        return disk.generate("x", 8000, "f8", block, chunks=1000, resume=True)

    with pytest.raises(dn.CollectiveError):
        generate(7000)
    (draft,) = folder.glob("store/pool/.resume-*/data.h5")
    draft.write_bytes(draft.read_bytes().replace(np.float64(2001.5).tobytes(), bytes(8), 1))
    done.clear()
    assert generate(-1)[::1000].tolist() == [n + 1.5 for n in range(0, 8000, 1000)] and sorted(done) == [
        2000,
        7000,
    ]
