"""Datasets that grow, under appenders, followers, kills, h5py and the first release."""

import io
import os
import pickle
import shutil
import subprocess
import tarfile
import threading

import h5py
import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.formats.hdf5 import redo
from dosna_like.testing._examples import assert_same, values
from tests.support import ROOT, finish, given_on_all_ranks, on_root, run, script, start, warned

collective = pytest.mark.collective
plain_and_compressed = pytest.mark.parametrize("compression", [None, "zstd"])
FIRST_RELEASE = "a31e434"


@pytest.fixture
def pool(pool):
    if not pool._session.store.grows:
        pytest.skip("the memory backend does not grow across hosts")
    return pool


steps = st.lists(
    st.tuples(st.sampled_from(["append", "append", "resize", "write", "attrs", "apply"]), st.integers(0, 40)),
    max_size=10,
)


@collective
@given_on_all_ranks(
    st.tuples(st.sampled_from([None, "gzip"]), st.integers(1, 5), st.integers(0, 6), steps), 0.4
)
def test_any_history_equals_a_list_of_rows(pool, folder, example):
    compression, depth, length, history = example
    model = values((length, 3), ">i2")
    options = {"maxshape": (None, 3), "chunks": (depth, 2), "fillvalue": 9, "compression": compression}
    x = pool.create_dataset("x", data=model, overwrite=True, **options)
    for step, number in history:
        rows = np.full((number, 3), number, ">i2")
        if step == "append":
            assert on_root(lambda: x.append(rows)) == len(model)  # noqa: B023
            model = np.concatenate([model, rows], dtype=">i2")
        elif step == "resize":
            x.resize(number)
            model = np.concatenate([model, np.full_like(rows, 9)], dtype=">i2")[:number]
        elif step == "write":
            on_root(lambda: x.__setitem__(np.s_[number % 7 :: 2, 1:], -number))  # noqa: B023
            model[number % 7 :: 2, 1:] = -number
        elif step == "attrs":
            x.attrs[f"note {number}"] = "text" * number
        else:
            x.apply(np.negative)
            model = np.negative(model).astype(">i2")
        x.refresh()
        assert_same(x[...], model)
        dn.mpi_barrier()
    assert (x.maxshape, x.chunks, pool["x"].shape) == ((None, 3), (depth, 2), model.shape)
    if (path := folder / "store/pool/x.h5").exists():
        with h5py.File(path, locking=False) as file:
            assert_same(file["data"][...], model)
        assert_same(dn.open(path)[...], model)
        assert pool.verify() == []


@collective
@plain_and_compressed
def test_ranks_and_threads_append_at_once(pool, compression):
    x = pool.create_dataset("x", (0, 2), "i4", maxshape=(None, 2), chunks=(3, 2), compression=compression)

    def append(writer):
        for number in range(20):
            x.append([[writer, number]] * 2)

    threads = [threading.Thread(target=append, args=[2 * dn.mpi_rank() + n]) for n in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    rows = x.copy("y")[...]
    assert (rows[::2] == rows[1::2]).all() and x.shape == rows.shape and pool["y"].maxshape == rows.shape
    for writer in range(2 * dn.mpi_size()):
        assert rows[rows[:, 0] == writer][::2, 1].tolist() == list(range(20))


@collective
def test_a_handle_keeps_its_length_until_it_is_told(pool, folder):
    geometry = dn.Geometry("tx", (2, 1))
    x = pool.create_dataset("x", data=np.ones((2, 5), "f4"), maxshape=(None, 5), geometry=geometry)
    other, table = pool["x"], dn.Table({"x": x})
    doubled = other.expr * 2
    on_root(lambda: x.append(np.full(5, 3)))
    assert (len(other), len(doubled), len(x)) == (2, 2, 2 + dn.mpi_is_root())
    assert doubled.sum() == 50 and len(other) == 3 and other.geometry == geometry
    assert len(table["x"]) == 2 and len(table.where("any(x > 0)")) == 2
    assert list(other.follow(1, timeout=0)) == [slice(1, 3)]
    assert ndimage.maximum_filter(x, "y", 3).shape == (3, 5) and x.chunks[0] > 1000
    x.export(folder / "x.h5")
    assert dn.open(folder / "x.h5").chunks == (3, 5)


def test_mistakes_are_named(pool):
    fixed, x = (
        pool.create_dataset("fixed", (2, 3)),
        pool.create_dataset("x", (0, 512, 640), "u2", maxshape=(None, 512, 640)),
    )
    assert x.chunks == (1, 512, 640)
    for call, words in [
        (lambda: fixed.append([1, 2, 3]), r"fixed shape.*maxshape=\(None, 3\)"),
        (lambda: x.append(np.ones((2, 640))), r"whose rows are \(512, 640\)"),
        (lambda: x.resize(-1), "at least 0"),
        (lambda: x.resize(10**15), "the limit is"),
        (lambda: fixed.copy("y", maxshape=(None, None)), "only the first axis can grow"),
        (lambda: fixed.copy("y", maxshape=(9, 3)), "only the first axis can grow"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_another_jobs_rows_are_never_dropped(disk, folder):
    x = disk.create_dataset("x", data=[1, 2], maxshape=(None,))
    with dn.Cluster(folder / "store") as cluster:
        other = cluster["pool"]["x"]
        with pytest.raises(dn.ReadOnlyError, match="was written to during apply"):
            x.apply(lambda block: block + 0 * other.append(3))
        copy = pickle.loads(pickle.dumps(x))
        assert x.apply(np.negative)[:].tolist() == [-1, -2, -3] and len(copy) == 2
        with pytest.raises(dn.ReadOnlyError, match="another job has replaced"):
            other.append(4)
        other = cluster["pool"]["x"]
        x.resize(1)
        with pytest.raises(OSError, match=r"has shrunk .* refresh"):
            other[2]
        other.refresh()
        assert other[:].tolist() == [-1]


@plain_and_compressed
def test_an_index_of_many_pages_reads_in_h5py_and_h5dump(disk, folder, compression):
    x = disk.create_dataset("x", 0, "i4", maxshape=(None,), chunks=1, compression=compression and "gzip")
    for first in range(0, 3000, 250):
        x.append(np.arange(first, first + 250))
    with h5py.File(path := folder / "store/pool/x.h5") as file:
        assert_same(file["data"][...], np.arange(3000, dtype="i4"))
    if shutil.which("h5dump"):
        assert "2999" in subprocess.run(["h5dump", "-d", "data", path], capture_output=True, text=True).stdout


def test_following_an_swmr_writer(tmp_path):
    writer = start(
        script("""
            import h5py
            with h5py.File("a.h5", "w", libver="latest") as file:
                how = {"maxshape": (None, 4), "chunks": (2, 4), "compression": "gzip"}
                data = file.create_dataset("d", (0, 4), "i4", **how)
                file.swmr_mode = True
                print(flush=True)
                for row in range(9):
                    sys.stdin.readline()
                    data.resize(row + 1, 0)
                    data[row] = row
                    data.flush()
                sys.stdin.read()
        """),
        cwd=tmp_path,
        stdin=subprocess.PIPE,
    )
    writer.stdout.readline()
    x, seen = dn.open(tmp_path / "a.h5"), []
    print(file=writer.stdin, flush=True)
    for rows in x.follow(timeout=30):
        seen += x[rows, 0].tolist()
        if len(seen) == 9:
            break
        print(file=writer.stdin, flush=True)
    assert finish(writer).returncode == 0 and seen == list(range(9))


APPENDER = """
    x, me = dn.Cluster("store", comm="self")["p"]["x"], int(sys.argv[1])
    for line in sys.stdin:  # A child for each line, which is killed soon after its first append.
        progress, report = os.pipe()
        if not (child := os.fork()):
            log = os.open(f"log{me}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for value in range(int(line), int(line) + 1000):
                count = 1 + value % 4
                os.write(log, b"%d %d %d\\n" % (x.append(np.full((count, 700), value)), count, value))
                os.write(report, b".")
            os._exit(0)
        os.close(report)
        os.read(progress, 1)
        time.sleep(float(sys.argv[2]) * (0.2 + int(line) * 0.618 % 1))
        os.kill(child, 9)
        os.wait()
        os.close(progress)
"""
FOLLOWER = """
    x = dn.Cluster("store", mode="r", comm="self")["p"]["x"]
    seen = []
    print(flush=True)
    while not (seen and os.path.exists("done")):
        for rows in x.follow(len(seen), timeout=0.05):
            found = x[rows]
            assert (found == found[:, :1]).all() and found.all(), rows
            seen += found[:, 0].tolist()
    assert x[: len(seen), 0].tolist() == seen
"""


@plain_and_compressed
def test_kills_among_appenders_and_followers_lose_nothing(folder, compression):
    """`TEST_KILLS` sets how many there are."""
    with dn.Cluster(folder / "store") as cluster:
        cluster.create_pool("p").create_dataset(
            "x", (0, 700), "i8", maxshape=(None, 700), chunks=(3, 400), compression=compression
        )
    kills, pause = int(os.environ.get("TEST_KILLS", 40)), 0.3 if "SHARED" in os.environ else 0.03
    followers = [start(script(FOLLOWER), cwd=folder, client=n) for n in range(2)]
    appenders = [
        start([*script(APPENDER), n, pause], cwd=folder, client=n, stdin=subprocess.PIPE) for n in range(4)
    ]
    for job in followers:
        assert job.stdout.readline(), finish(job).stderr
    for kill in range(kills):
        print(1 + 1001 * kill, file=appenders[kill % 4].stdin, flush=True)
    assert [finish(job, 900).stderr for job in appenders] == [""] * 4
    (folder / "draft").touch()
    (folder / "draft").rename(folder / "done")  # GlusterFS may refuse to create a name that is being polled.
    assert [finish(job).stderr for job in followers] == [""] * 2
    with dn.Cluster(folder / "store") as cluster:
        rows = cluster["p"]["x"][...]
    promised = [
        map(int, line.split()) for log in folder.glob("log?") for line in log.read_text().splitlines()
    ]
    assert len(promised) >= kills
    for first, count, value in promised:
        assert_same(rows[first : first + count], np.full((count, 700), value))
    assert (rows == rows[:, :1]).all() and rows.all()
    assert_same(dn.open(folder / "store/p/x.h5")[...], rows)


def test_a_stored_dataset_of_version_2(tmp_path):
    shutil.copytree(ROOT / "tests/data/format-2", tmp_path / "store")
    with dn.Cluster(tmp_path / "store") as cluster:
        assert list(cluster["pool"]) == ["plain", "zstd"]
        for x in cluster["pool"].values():
            assert x.append([[46, 47]]) == 23 and x.geometry.names == ("t", "x") and x.attrs["unit"] == "mm"
            assert_same(x[...], np.arange(48, dtype="i2").reshape(24, 2))


def test_the_first_release_refuses_only_what_grows(tmp_path):
    archive = subprocess.run(["git", "-C", ROOT, "archive", FIRST_RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    tarfile.open(fileobj=io.BytesIO(archive.stdout)).extractall(tmp_path / "old", filter="data")  # noqa: SIM115
    with dn.Cluster(tmp_path / "store") as cluster:
        pool = cluster.create_pool("p")
        pool.create_dataset("grows", data=[1], maxshape=(None,), compression="gzip")
        x = pool.create_dataset(
            "x", data=np.arange(99), chunks=9, compression="zstd", geometry=dn.Geometry("x")
        )
        for number in range(30):
            x[number] = -number
        code = """
            assert "old" in dn.__file__
            pool = dn.Cluster("store")["p"]
            pool["x"][50] = pool["x"][:30].sum()
            pool["grows"]
        """
        old = {"PYTHONPATH": f"{tmp_path}/old:{tmp_path}/old/backends"}
        assert "format version 2" in run(code, env=old, cwd=tmp_path, ok=False).stderr.splitlines()[-1]
        x[31] = 0
        assert x[50] == -435


def repack(path, filters):
    if not shutil.which("h5repack"):
        pytest.skip("h5repack is not installed")
    command = ["h5repack", "--low=2", "--high=2", "-m", "1", "-f", filters, path, f"{path}.new"]
    subprocess.run(command, check=True, timeout=60)
    os.replace(f"{path}.new", path)


def test_a_repacked_file_without_an_index_reads(disk, folder):
    disk.create_dataset("x", (4, 3), fillvalue=7, maxshape=(None, 3))
    repack(folder / "store/pool/x.h5", "FLET")
    assert disk["x"][...].tolist() == [[7] * 3] * 4


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("filters", ["GZIP=1", "FLET"])
def test_a_file_that_is_repacked_with_other_filters_is_not_written(disk, folder, compression, filters):
    data = values((10, 400), "i8")
    disk.create_dataset("x", data=data, chunks=(2, -1), maxshape=(None, 400), compression=compression)
    repack(folder / "store/pool/x.h5", filters)
    x = disk["x"]
    for change in (lambda: x.__setitem__(0, 7), lambda: x.append(data), lambda: x.resize(11)):
        with pytest.raises(dn.ReadOnlyError, match=r"ds\.copy"):
            change()
    assert_same(x[...], data)
    assert x.copy("x", overwrite=True).append(data) == 10


@plain_and_compressed
def test_growing_names_a_damaged_index(disk, folder, compression):
    disk.create_dataset("x", data=np.arange(6), chunks=2, maxshape=(None,), compression=compression)
    raw = bytearray((path := folder / "store/pool/x.h5").read_bytes())
    raw[raw.index(b"FADB") + 20] ^= 1
    path.write_bytes(raw)
    for change in (lambda: disk["x"].append(np.arange(99)), lambda: disk["x"].resize(8)):
        with pytest.raises(dn.CorruptDataError, match=r"x\.h5: .*index is damaged"):
            change()


def test_a_reader_that_holds_an_index_which_has_moved_reads_right(disk):
    x = disk.create_dataset("x", data=[[1] * 99], maxshape=(None, 99), chunks=(1, 99), compression="lz4")
    earlier = x._slot.get().reader()
    x.append([[2] * 99] * 8)
    for row in (0, 1, 2):
        x[row] = 3 + row
    assert earlier.peek((slice(0, 1), slice(0, 99)))[0, 0] in (1, 3)


@pytest.fixture(params=["hdf5", "zarr"])
def two_jobs(request, folder):
    """One pool, as two jobs have it."""
    with dn.Cluster(folder, backend=request.param) as one, dn.Cluster(folder, backend=request.param) as other:
        yield one.create_pool("p"), other["p"]


@pytest.mark.parametrize("length", [2, 3, 4])
def test_resize_does_not_drop_rows_that_it_has_not_seen(two_jobs, length):
    x = two_jobs[0].create_dataset("x", data=[1, 2, 3], maxshape=(None,))
    two_jobs[1]["x"].append([4, 5, 6, 7, 8])
    with pytest.raises(ValueError, match=r"appended since this handle saw 3: there are 8 now; call refresh"):
        x.resize(length)
    volume = x._slot.get()
    two_jobs[1]["x"].append(9)
    with pytest.raises(ValueError, match="there are 9 now"):  # As if it had come after the first look.
        volume.resize_rows(length)
    x.resize(10)
    assert x[:].tolist() == [*range(1, 10), 0]


@collective
def test_resize_drops_rows_that_some_rank_has_seen(pool):
    x = pool.create_dataset("x", data=[1], maxshape=(None,))
    x.append([2, 3])
    x.resize(2)
    assert x[:].tolist() == [1, 2] and dict(x.attrs) == dict(x.copy("y").attrs) == {}


def shrunk_and_grown(x):
    x.resize(1)
    x.append([1] * 5)


@pytest.mark.parametrize("change", [shrunk_and_grown, lambda x: x.apply(np.negative), lambda x: x.delete()])
def test_following_raises_where_it_would_wait_in_vain_or_skip_rows(two_jobs, change):
    x = two_jobs[0].create_dataset("x", data=[1, 1, 1], maxshape=(None,))
    rows = x.follow(timeout=20)
    assert next(rows) == slice(0, 3)
    change(two_jobs[1]["x"])
    with pytest.raises(OSError, match=r"has shrunk below the 3 rows|replaced or deleted"):
        next(rows)


def test_following_goes_on_where_no_row_that_it_has_seen_is_lost(two_jobs):
    x = two_jobs[0].create_dataset("x", data=[1, 1, 1], maxshape=(None,))
    rows, other = x.follow(timeout=0), two_jobs[1]["x"]
    assert next(rows) == slice(0, 3)
    other.resize(9)
    other.resize(4)
    assert next(rows) == slice(3, 4)
    x.apply(np.negative).append(7)
    assert list(rows) == [slice(4, 5)]


def test_following_a_file_that_is_replaced(tmp_path):
    dn.asdataset(np.ones(3)).export(tmp_path / "a.npy")
    rows = dn.open(tmp_path / "a.npy").follow(3, timeout=20)
    dn.asdataset(np.ones(5)).export(tmp_path / "a.npy", overwrite=True)
    with pytest.raises(FileNotFoundError, match="follow it from row 3"):
        next(rows)


@plain_and_compressed
@pytest.mark.parametrize("applied", range(5))
def test_a_reader_that_comes_after_a_kill_within_append(disk, folder, monkeypatch, compression, applied):
    x = disk.create_dataset("x", data=[1, 2, 3, 4], chunks=2, maxshape=(None,), compression=compression)

    def stop(sidecar, file, patches, sync):
        for patch in patches[:applied]:
            file.write(patch.offset, patch.new)
        raise SystemExit

    monkeypatch.setattr(redo, "_apply", stop)
    with pytest.raises(SystemExit):
        x.append([5, 6])
    for found in (dn.Cluster(folder / "store", mode="r")["pool"]["x"], dn.open(folder / "store/pool/x.h5")):
        assert found[:].tolist() in ([1, 2, 3, 4], [1, 2, 3, 4, 5, 6])


@collective
@pytest.mark.parametrize(
    ("dtype", "rows", "words"),
    [("u1", np.array([300]), "wrapped"), ("S2", np.array([b"long"]), "cut"), ("S2", [b"long"], "cut")],
)
def test_appends_and_writers_warn_of_what_they_lose(pool, dtype, rows, words):
    x = pool.create_dataset("x", 1, dtype, maxshape=(None,))
    with warned(words):
        x.append(rows)
    with x.writer() as writer, warned(words):
        writer[:1] = rows
    assert set(x[:].tolist()) == set(np.array(rows).astype(dtype).tolist())


@collective
def test_a_result_that_replaces_its_own_input_still_grows(pool):
    x = pool.create_dataset("x", data=[1, 2], chunks=8, maxshape=(None,))
    assert x.copy("x", overwrite=True).maxshape == (x.expr * 2).copy("x", overwrite=True).maxshape == (None,)
    assert x.chunks == (8,) and x.append(3) >= 2
    assert x.copy("y").maxshape == x.copy("x", overwrite=True, maxshape=None).maxshape == x.shape
