"""Power cuts on a real file system. scripts/test-power-cuts runs these, and TEST_CUTS sets how many."""

import contextlib
import ctypes
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from random import Random

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd)
import numpy as np
import pytest
import zarr

import dosna_like as dn
from tests.io import power_cut_job as job
from tests.programs import stepping
from tests.support import run, start

pytestmark = pytest.mark.skipif(not shutil.which("power"), reason="needs scripts/testbeds/on-power-cut")
CUTS = int(os.environ.get("TEST_CUTS", 32))
libc = ctypes.CDLL(None)


@pytest.fixture
def place():
    path = Path(os.environ["DISK"], "job")
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    libc.syncfs(disk := os.open(path, os.O_RDONLY))
    os.close(disk)
    return path


def power(state):
    """A killed job takes a moment to let go of the file system."""
    for _ in range(500):
        if not subprocess.run(["power", state], stderr=subprocess.DEVNULL).returncode:
            return
        time.sleep(0.02)
    users = subprocess.run(
        "ls -l /proc/*/fd /proc/*/cwd | grep $DISK", shell=True, capture_output=True, text=True
    )
    pytest.exit(f"power {state} failed; in use are:\n{users.stdout}")


def write_back_some(place, random):
    """As the kernel may at any time: some pages of some files, and the journal with its names and lengths."""
    for path in (Path(folder, name) for folder, _, names in os.walk(place) for name in names):
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            pages = range(0, os.fstat(file.fileno()).st_size, 4096)
            for page in (page for page in pages if random.random() < 0.5):
                libc.sync_file_range(file.fileno(), ctypes.c_int64(page), ctypes.c_int64(4096), 7)
    commit_journal(place)


def commit_journal(place):
    with open(place.parent / "unrelated", "w") as file:
        file.write("x")
        file.flush()
        os.fsync(file.fileno())


def descendants(pid):
    found = [pid]
    for parent in found:
        for path in Path(f"/proc/{parent}/task").glob("*/children"):
            found += map(int, path.read_text().split())
    return found


def send(pids, how):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, how)


def cut_while_running(place, log, arguments, ranks, random):
    """Returns the last step that had returned before the cut, and the last that may have begun."""
    running = start(arguments, ranks)
    while not log.exists():
        assert running.poll() is None, running.communicate()
        time.sleep(0.005)
    pids = descendants(running.pid)
    try:
        time.sleep(random.uniform(0, 0.6))
        assert running.poll() is None, running.communicate()
        if random.random() < 0.75:  # Otherwise the cut may come within a system call.
            send(pids, signal.SIGSTOP)
            random.choice([lambda *_: commit_journal(place), write_back_some, write_back_some])(place, random)
        returned = len(log.read_text().split()) - 1
        power("cut")
    finally:
        send(pids, signal.SIGKILL)
        running.communicate()
    power("on")
    return returned, len(log.read_text().split())


def found_at(place, mode):
    with dn.Cluster(place / "store", mode=mode) as cluster:
        pool = cluster["p"]
        assert pool.verify() == []
        found = {name: dataset[...] for name, dataset in pool.items()}
        found |= {f"{name}@": np.array(pool[name].attrs.get("step", 0)) for name in job.COMPRESSIONS}
    for path in place.glob("out/[!.]*"):
        found[path.name] = dn.Table.open(path, "table")["x"] if "table" in path.name else dn.open(path)[...]
    return found


def check(found, states, cell_by_cell):
    """Each array is that of one of the states. Written in place, each of its cells is."""
    for name in {*found, *states[0]}:
        known = [state.get(name) for state in states]
        if name not in found:
            assert any(each is None for each in known), f"{name} is lost"
            continue
        known = [each for each in known if each is not None]
        assert any(each.shape == found[name].shape for each in known), f"{name} has {found[name].shape}"
        same = [each == found[name] for each in known if each.shape == found[name].shape]
        assert np.any(same, 0).all() if cell_by_cell else any(map(np.all, same)), f"{name} has wrong values"


@pytest.mark.parametrize("seed", range(CUTS))
def test_a_cut_at_any_moment(place, tmp_path, seed):
    random, kind, backend = Random(seed), list(job.KINDS)[seed % 4], ["hdf5", "zarr"][seed // 4 % 2]
    sync, ranks = random.choice([None, None, None, True]), random.choice([None, None, 2])
    arguments = [
        job.__file__,
        json.dumps([str(place), str(log := tmp_path / "log"), backend, seed, kind, sync]),
    ]
    returned, begun = cut_while_running(place, log, arguments, ranks, random)

    steps = list(itertools.islice(job.steps(seed, kind), begun + 1))
    promised = max(number for number, verb, *_ in steps[: returned + 1] if sync or verb not in job.DEFERRED)
    for mode in "ra":  # The second completes what was under way.
        found = found_at(place, mode)
        check(found, [step[-1] for step in steps[promised:]], kind == "in place")
    with dn.Cluster(place / "store") as cluster:
        pool = cluster["p"]
        for name in pool:
            if backend == "zarr":
                assert np.array_equal(zarr.open_array(pool[name].url, mode="r")[...], found[name])
            else:
                with h5py.File(place / f"store/p/{name}.h5") as file:
                    assert np.array_equal(file["data"][...], found[name])
        number, verb, name, _, state = steps[returned + 1]
        if verb == "resume" and begun == number:
            assert np.array_equal(job.generate(pool, name, number)[...], state[name])
        for name in job.COMPRESSIONS:
            pool[name][3:40] = -1
            first = pool[f"{name}-rows"].append(np.full((4, job.ROW), -1))
            assert np.array_equal(pool[name][40:], found[name][40:]) and (pool[name][3:40] == -1).all()
            assert np.array_equal(pool[f"{name}-rows"][:first], found[f"{name}-rows"])
        assert pool.verify() == []


@pytest.mark.parametrize("seed", range(CUTS // 4))
def test_a_cut_during_the_steps_of_a_simulation(place, tmp_path, seed):
    random, backend, kind = Random(seed), ["hdf5", "zarr"][seed % 2], "store" if seed % 8 > 5 else "writer"
    stepping.create(store := str(place / "store"), backend, kind)
    arguments = [stepping.__file__, json.dumps([store, kind, str(log := tmp_path / "log")])]
    returned, begun = cut_while_running(place, log, arguments, random.choice([None, None, 2]), random)
    step = stepping.checked_step(store, kind, "r")
    assert returned <= step <= begun and stepping.checked_step(store, kind, "a") == step
    stepping.simulate(store, kind, log, steps=1)
    assert stepping.checked_step(store, kind, "a") == step + 1


ENDING_WELL = """
    data = np.arange(60_000, dtype="f4").reshape(6, 100, 100)
    for backend in ("hdf5", "zarr"):
        pool = dn.Cluster(f"new/{{backend}}", backend=backend, sync={sync}).create_pool("p")
        for compression in (None, "zstd"):
            x = pool.create_dataset(f"made-{{compression}}", data=data, compression=compression)
            written = x.clone(f"written-{{compression}}")
            grown = pool.create_dataset(f"grown-{{compression}}", (0, 100, 100), maxshape=(None, 100, 100))
            if dn.mpi_rank() == dn.mpi_size() - 1:
                grown.append(data)
                written[...] = data
    for name in ("h5", "nxs", "npy", "tif", "ome.tif", "mrc", "zarr", "ome.zarr"):
        dn.asdataset(data).export(f"new/out/a.{{name}}", sync={sync})
"""


@pytest.mark.parametrize(("ranks", "sync"), [(None, None), (2, None), (None, False)])
def test_a_cut_after_a_job_that_ended_well(place, ranks, sync):
    """The job closes nothing. With sync=False it does lose data, which shows that the cut is real."""
    run(ENDING_WELL.format(sync=sync), ranks, cwd=place)
    commit_journal(place)
    power("cut")
    power("on")
    data, whole = np.arange(60_000, dtype="f4").reshape(6, 100, 100), 0
    for path in [*place.glob("new/*/p/[!.]*"), *place.glob("new/out/[!.]*")]:
        with contextlib.suppress(*[OSError, ValueError] * (sync is False)):
            whole += np.array_equal(dn.open(path)[...], data)
    assert whole == 20 if sync is None else whole < 20
