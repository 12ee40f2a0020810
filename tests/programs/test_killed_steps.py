"""Kills during `pool.writer()` and `pool.store`. TEST_KILLS sets how many for each, at random moments."""

import functools
import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import dosna_like as dn
from dosna_like.io import commits
from dosna_like.io.s3.client import Client
from tests.programs import stepping
from tests.support import ROOT, finish, run, start

KILLS = int(os.environ.get("TEST_KILLS", 3))
every_kind = pytest.mark.parametrize("kind", ["writer", "store"])


@pytest.fixture(params=["hdf5", "zarr", "s3"])
def places(request, tmp_path, monkeypatch):
    """Gives a new store for each call, with a log on a local disk."""
    top = request.getfixturevalue("bucket") if request.param == "s3" else tmp_path
    monkeypatch.setenv("DOSNA_LIKE_S3_LEASE", "1")
    numbers = itertools.count()

    def new(kind):
        stepping.create(place := f"{top}/{next(numbers)}", request.param.replace("s3", "zarr"), kind)
        return place, Path(logs, os.path.basename(place))

    with tempfile.TemporaryDirectory(dir="/tmp") as logs:
        yield new


def files_in(place):
    paths = [] if place.startswith("s3:") or "SHARED" in os.environ else Path(place).rglob("*")
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def check(place, kind, log, then_writer):
    """No step that has returned is lost, and a reader changes nothing."""
    returned, before = int(log.read_text().split()[-1]), files_in(place)
    step = stepping.checked_step(place, kind, "r")
    assert step in (returned, returned + 1) and files_in(place) == before
    if then_writer:
        assert stepping.checked_step(place, kind, "a") == step
    return step


@every_kind
def test_kills_at_random_moments(places, kind):
    """Each job goes on from what the last has left, on another number of ranks."""
    chance, step, pending, (place, log) = random.Random(f"{kind}{KILLS}"), 0, 0, places(kind)
    for _ in range(KILLS):
        place, log = places(kind) if step > 12 else (place, log)
        log.write_text("")
        pids = stepping.fork_ranks(
            chance.choice([1, 2, 3]), functools.partial(stepping.simulate, place, kind, log)
        )
        try:
            moments, deadline = [], time.monotonic() + 60
            while len(moments) < 2:  # The time of its first step says how long the next may take.
                assert time.monotonic() < deadline and not os.waitpid(pids[0], os.WNOHANG)[0]
                moments += [time.monotonic()] * (len(log.read_text().split()) - len(moments))
                time.sleep(0.001)
            time.sleep(chance.uniform(0, moments[1] - moments[0]) * chance.choice([0.6, 1]))
        finally:
            for pid in chance.sample(pids, len(pids)):  # Some ranks outlive others for a moment.
                stepping.kill(pid)
                time.sleep(chance.choice([0, 0, 0.01]))
        pending += not place.startswith("s3:") and bool(commits.pending(f"{place}/p"))
        step = check(place, kind, log, chance.random() < 0.3)
    print(f"{KILLS} kills, {pending} between a commit and its last part")


def die_before(count, once_committed):
    """Before so many more calls that change a file or send a request."""
    left = itertools.count(count - 1, -1)

    def watched(call):
        def counted(*given, **options):
            nonlocal once_committed
            if not once_committed and next(left) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            once_committed = once_committed and f"/{commits.FOLDER}/" not in str(given[1:])
            return call(*given, **options)

        return counted

    for name in ("unlink", "replace", "rename", "mkdir", "rmdir", "pwritev", "ftruncate"):
        setattr(os, name, watched(getattr(os, name)))
    Client.request = watched(Client.request)


def was_killed(place, kind, log, count, once_committed=False):
    def program(comm):
        stepping.simulate(place, kind, log, comm, 1, lambda: die_before(count, once_committed))

    status = os.waitstatus_to_exitcode(os.waitpid(stepping.fork_ranks(1, program)[0], 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@every_kind
def test_a_kill_before_each_change_of_a_file(places, kind):
    stride, (place, log) = int(os.environ.get("TEST_STRIDE", 23 if kind == "writer" else 11)), places(kind)
    for count in itertools.count(1, stride):
        if not was_killed(place, kind, log, count):
            break
        if check(place, kind, log, then_writer=True) > 5:
            place, log = places(kind)
    assert count > 10


@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
def test_an_old_handle_and_dn_open_meet_a_commit_that_is_not_in_place(tmp_path, backend):
    stepping.create(place := str(tmp_path / "store"), backend, "writer")
    stepping.simulate(place, "writer", log := tmp_path / "log", steps=1)
    pool = dn.Cluster(place)["p"]
    ids, ring, last, rho = (pool[name] for name in ("id", "ring", "last", "rho"))
    assert was_killed(place, "writer", log, 1, once_committed=True)
    state, suffix = stepping.state_after("writer", 2), ".h5" * (backend == "hdf5")
    readers = {"ring": dn.open(f"{place}/p/ring{suffix}"), "id": dn.Cluster(place, mode="r")["p"]["id"]}
    for name, reader in readers.items():
        assert (reader[...] == state[name][0]).all() and reader.attrs["step"] == 2

    ids.append(-1)
    ring[2, 0] = -1
    with pytest.raises(dn.ReadOnlyError, match="replaced"):
        last[0] = -1
    rho.refresh()
    assert len(rho) == 2 and ids[:].tolist() == [*state["id"][0], -1]
    for reader in readers.values():
        reader.refresh()
    assert readers["id"][-1] == -1 and readers["ring"][2, :2].tolist() == [
        [-1] * 400,
        list(stepping.field(2)[1]),
    ]
    pool.cleanup()
    assert not [path for path in Path(place, "p").glob(".*") if path.is_dir()] and pool.attrs["step"] == 2


def test_a_part_is_not_applied_to_a_file_that_h5py_has_changed(tmp_path):
    stepping.create(place := str(tmp_path / "store"), "hdf5", "writer")
    stepping.simulate(place, "writer", log := tmp_path / "log", steps=1)
    assert was_killed(place, "writer", log, 1, once_committed=True)
    with h5py.File(f"{place}/p/rho.h5", "r+") as file:
        file["data"].attrs["note"] = np.arange(1000)
    with pytest.warns(dn.DataWarning, match=r"rho\.h5 lacks the last commit"):
        rho = dn.Cluster(place)["p"]["rho"]
    assert (rho[...] == [stepping.field(1)]).all() and rho.attrs["note"][-1] == 999


@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
def test_a_stored_commit_that_is_not_in_place(tmp_path, backend):
    place = str(shutil.copytree(ROOT / f"tests/data/commit-1/{backend}", tmp_path / "store"))
    for mode in "ra":
        pool = dn.Cluster(place, mode=mode)["p"]
        found = {name: dataset[...].tolist() for name, dataset in pool.items()}
        assert found == {"grows": [0, 1, 2, 3, 4], "plain": [0, 9, 2, 3], "whole": [9, 9]}
        assert dict(pool.attrs) == dict(pool["grows"].attrs) == {"step": 1}
        assert os.path.exists(f"{place}/p/.commits") == (mode == "r")


def kill_store_once_committed(place, names):
    def program(comm):
        pool = dn.Cluster(place, comm=comm)["p"]
        die_before(1, once_committed=True)
        pool.store({name: dn.asdataset([ord(name)], comm=comm) for name in names}, overwrite=True)

    assert os.waitstatus_to_exitcode(os.waitpid(stepping.fork_ranks(1, program)[0], 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize(("backend", "suffix"), [("hdf5", ".h5"), ("zarr", "")])
def test_a_commit_that_replaces_a_link_and_its_target(tmp_path, backend, suffix):
    dn.Cluster(tmp_path, backend=backend).create_pool("p").create_dataset("a", data=[1])
    (tmp_path / f"p/z{suffix}").symlink_to(f"a{suffix}")
    kill_store_once_committed(tmp_path, "az")
    assert {name: x[0] for name, x in dn.Cluster(tmp_path)["p"].items()} == {"a": ord("a"), "z": ord("z")}


def test_a_commit_whose_targets_a_power_cut_has_emptied(tmp_path):
    dn.Cluster(tmp_path).create_pool("p").create_dataset("a", data=[1])
    kill_store_once_committed(tmp_path, "ab")
    (targets,) = tmp_path.glob(f"p/{commits.FOLDER}/*/targets.json")
    targets.write_bytes(b"")
    for mode in "ra":
        assert [x[0] for x in dn.Cluster(tmp_path, mode=mode)["p"].values()] == [ord("a"), ord("b")]


def test_a_commit_replaces_an_array_whose_description_is_damaged(tmp_path):
    pool = dn.Cluster(tmp_path, backend="zarr").create_pool("p")
    document = Path(pool.create_dataset("a", data=[1]).url, "zarr.json")
    document.write_text(document.read_text().replace('"attributes"', '"attribute"', 1))
    pool.store({name: dn.asdataset([2]) for name in "ab"}, overwrite=True)
    assert pool["a"][0] == pool["b"][0] == 2


@pytest.fixture(scope="module")
def release_1(tmp_path_factory):
    """Runs code with release 1.0, from the repository's history. The code has `pool`."""
    top = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", "e7595f3", "dosna_like", "backends"], capture_output=True
    )
    if archive.returncode:
        pytest.skip("the history of the repository is not here")
    subprocess.run(["tar", "-xC", top], input=archive.stdout, check=True)

    def with_release(place, backend, code):
        opening = f"pool = dn.Cluster({place!r}, backend={backend!r}).create_pool('p', exist_ok=True)"
        lines = f"assert dn.__version__ == '1.0.0'\n{opening}\n{textwrap.dedent(code)}"
        run(lines, env={"PYTHONPATH": f"{top}:{top}/backends"}, cwd=top)

    return with_release


@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
def test_release_1_cannot_damage_a_commit_that_is_not_in_place(tmp_path, release_1, backend):
    """It refuses the datasets. Their names it can still give to others, and that stands."""
    place, log = str(tmp_path / "store"), tmp_path / "log"
    release_1(
        place,
        backend,
        f"""
        for name, layout in {stepping.LAYOUTS}.items():
            maxshape = None if layout["shape"][0] else (None, *layout["shape"][1:])
            pool.create_dataset(name, dtype="i4", maxshape=maxshape, **layout)
        pool.create_dataset("untouched", data=[1, 2])
        """,
    )
    assert was_killed(place, "writer", log, 1, once_committed=True)
    shutil.copytree(place, copy := str(tmp_path / "copy"))
    release_1(
        copy,
        backend,
        f"""
        for name in {list(stepping.LAYOUTS)}:
            try:
                pool[name]
            except OSError as error:
                assert "upgrade dosna_like" in str(error)
            else:
                sys.exit(name)
        pool["untouched"][0] = 3
        pool.del_dataset("untouched")
        """,
    )
    assert [stepping.checked_step(copy, "writer", mode) for mode in "ra"] == [1, 1]

    release_1(
        place,
        backend,
        """
        try:
            pool.rename("ring", "moved")
        except OSError:  # It looks at the version only afterwards.
            pass
        pool.del_dataset("now")
        for name in "ring", "last", "rho":
            pool.create_dataset(name, data=[7, 8], overwrite=True)[0] = 9
        """,
    )
    state = stepping.state_after("writer", 1)
    expected = {name: x for name, (x, _) in state.items() if name != "now"} | {"moved": state["ring"][0]}
    expected |= {"untouched": [1, 2]} | {name: [9, 8] for name in ("ring", "last", "rho")}
    assert dn.Cluster(place, mode="r")["p"]["last"][:].tolist() == [9, 8]
    with pytest.warns(dn.DataWarning, match="lacks the last commit"):
        found = {name: dataset[...] for name, dataset in dn.Cluster(place)["p"].items()}
    np.testing.assert_equal(found, expected)
    assert not os.path.exists(f"{place}/p/{commits.FOLDER}")


def test_the_heat_example_ends_alike_after_a_kill_and_on_other_ranks(tmp_path):
    heat = [ROOT / "scripts/examples/heat.py", "--cells", 20, "--snapshots", 8, "--output"]
    run([*heat, "unbroken"], cwd=tmp_path)
    job = start([*heat, "broken", "--snapshots", 99], 3, {"PYTHONUNBUFFERED": "1"}, cwd=tmp_path)
    assert [job.stdout.readline() for _ in range(2)][-1] == "snapshot 2 of 99\n"
    pids = [job.pid]
    for pid in pids:
        pids += (
            int(x) for path in Path(f"/proc/{pid}/task").glob("*/children") for x in path.read_text().split()
        )
    os.kill(pids[-1], signal.SIGKILL)
    assert finish(job).returncode
    assert "going on from snapshot" in run([*heat, "broken"], 2, cwd=tmp_path).stdout
    states = []
    for pool in (dn.Cluster(tmp_path / name)["run"] for name in ("unbroken", "broken")):
        order = pool["id"][:4000].reshape(8, -1).argsort()
        positions = np.take_along_axis(pool["position"][:4000].reshape(8, -1, 3), order[..., None], 1)
        states.append((pool["temperature"][:8], positions))
    for unbroken, broken in zip(*states, strict=True):
        assert unbroken.tobytes() == broken.tobytes() and (unbroken[0] != unbroken[-1]).any()
