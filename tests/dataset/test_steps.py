"""`pool.writer()` and `pool.attrs`: their values, their cost, and other jobs beside them."""

import os
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._dataset import transaction
from dosna_like._execute import revising
from dosna_like._plan.owners import shares
from dosna_like.formats.hdf5 import codecs
from dosna_like.testing._examples import assert_same, values
from tests.comm.test_many_ranks import on_ranks
from tests.support import given_on_all_ranks, on_root

collective = pytest.mark.collective
RANK, SIZE = dn.mpi_rank(), dn.mpi_size()
FILL = 7


@pytest.fixture
def pool(pool):
    if not pool._session.store.grows:
        pytest.skip("across hosts, the memory backend does not grow")
    return pool


def growing(pool, name, data, **options):
    data = np.asarray(data)
    return pool.create_dataset(name, data=data, maxshape=(None, *data.shape[1:]), overwrite=True, **options)


calls = st.tuples(st.sampled_from(["resize", "append", "set", "add", "points"]), *[st.integers(0, 9)] * 3)


def expected_and_written(writer, expected, block):
    """Make one block's calls, and give what they leave. Between two resizes, appends come last."""
    appended, writes, length = [], [], len(expected)
    for number, (verb, rank, a, b) in enumerate([*block, ("end", 0, 0, 0)], 10):
        rank %= SIZE
        if verb in ("resize", "end"):
            rows = sorted(appended, key=lambda each: each[0])
            writes, appended = [*writes, (rank, "rows", rows, a if verb == "resize" else None)], []
            if verb == "resize":
                writer.resize(length := a)
        elif verb == "append":
            appended.append((rank, np.full((a, 5), number)))
            if rank == RANK:
                writer.append(appended[-1][1])
        elif length:
            index = (
                ([a % length, b % length], [a % 5, 4])
                if verb == "points"
                else np.s_[a % length : length, b % 5 :]
            )
            writes.append((rank, verb, index, number))
            if rank == RANK:
                (writer.add if verb == "add" else writer.__setitem__)(index, number)
    # Each cell gets the writes that no resize has dropped, by rank and then by call.
    kept, appenders, expected = [], np.zeros(199, int), expected.copy()
    for rank, verb, index, given in writes:
        if verb != "rows":
            kept.append([rank, verb, index, given, 99])
            continue
        for appender, data in index:
            appenders[len(expected) : len(expected) + len(data)] = appender
            expected = np.concatenate([expected, data])
        if given is not None:
            appenders[given:] = 0
            expected = np.concatenate([expected, np.full((9, 5), FILL)])[:given]
            kept = [[*each[:-1], min(each[-1], given)] for each in kept]
    for rank, verb, index, number, limit in sorted(kept, key=lambda each: each[0]):
        is_hit = np.zeros((max(99, len(expected)), 5), bool)
        is_hit[index], is_hit[limit:] = True, False
        hit = is_hit[: len(expected)] & (appenders[: len(expected), None] <= rank)
        expected[hit] = expected[hit] * (verb == "add") + number
    return expected


@collective
@given_on_all_ranks(
    st.tuples(
        st.lists(st.lists(calls, max_size=5), min_size=2, max_size=3),
        st.tuples(st.integers(1, 4), st.integers(2, 5)),
        st.sampled_from([None, "lz4"]),
        st.booleans(),
    ),
    0.6,
)
def test_resizes_appends_and_writes_in_any_order(pool, monkeypatch, example):
    blocks, chunks, compression, is_short_of_memory = example
    monkeypatch.setattr(transaction, "_MOST_HELD", 0 if is_short_of_memory else 1 << 20)
    monkeypatch.setattr(revising, "_ROUND", 600 if is_short_of_memory else 1 << 20)
    expected = np.arange(25).reshape(5, 5)
    x = growing(pool, "x", expected, chunks=chunks, compression=compression, fillvalue=FILL)
    for block in blocks:
        with pool.writer() as w:
            before, expected = expected, expected_and_written(w["x"], expected, block)
            assert_same(x[...], before)
        assert_same(x[...], expected)
    assert_same(pool["x"][...], expected)
    assert pool.verify() == []


@collective
def test_an_append_does_not_undo_later_writes_to_its_rows(pool):
    x = growing(pool, "x", [0, 1], chunks=3)
    with x.writer() as w:
        w.append([5, 6] * (RANK == 0))
        w.resize(4)
        w[2] = 9
        w.add(3, 1)
    assert x[:].tolist() == [0, 1, 9, 6 + SIZE]


@collective
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_step_with_fields_particles_and_attributes(pool, compression):
    fields = values((3, 6, 10), ">f4")
    rho = growing(
        pool, "rho", fields[:0], chunks=(1, 4, 4), compression=compression, geometry=dn.Geometry("tyx")
    )
    x, ids = growing(pool, "x", np.empty((0, 2)), chunks=4), growing(pool, "id", np.empty(0, "i2"), chunks=3)
    ring, last = (pool.create_dataset(name, (2, 6, 10), chunks=(1, 4, 4)) for name in ("ring", "last"))
    box = np.s_[:, 10 * RANK // SIZE : 10 * (RANK + 1) // SIZE]
    for step, field in enumerate(fields):
        with pool.writer() as w:
            w["rho"].resize(step + 1)
            w["rho"][step, *box] = w["ring"][step % 2, *box] = w["last"][:, *box] = field[box]
            for call in range(RANK % 3):  # Rank 0 never names these datasets.
                w["id"].append([100 * step + 10 * RANK + call] * 2)
                w["x"].append(np.full((2, 2), 100 * step + 10 * RANK + call))
            w.attrs["step"], w["rho"].attrs["step"] = step, step
            assert (w.attrs["step"], w["rho"].attrs["step"], w["rho"].shape) == (
                step,
                step,
                (step + 1, 6, 10),
            )
            assert pool.attrs.get("step", -1) == rho.attrs.get("step", -1) == len(rho) - 1 == step - 1
    assert_same(rho[...], fields)
    assert (ring[...] == fields[[2, 1]]).all() and (last[...] == fields[2]).all()
    order = [
        100 * step + 10 * rank + call for step in range(3) for rank in range(SIZE) for call in range(rank % 3)
    ]
    assert ids[::2].tolist() == x[1::2, 0].tolist() == order
    assert dict(pool.attrs) == dict(rho.attrs) == {"step": 2} and rho.geometry.names == ("t", "y", "x")
    assert pool.verify() == pool.cleanup() == []


@collective
@pytest.mark.parametrize("when", ["in the block", "in the commit"])
def test_an_error_on_one_rank_changes_nothing(pool, monkeypatch, when):
    a, b = (growing(pool, name, np.arange(8), chunks=2, compression="gzip") for name in "ab")
    whole, assembled = pool.create_dataset("all", data=np.arange(8), chunks=2), revising._assembled

    def failing(change, region, *rest):
        return assembled(change, region, *rest) if change.name < "b" or region[0].start else 1 / 0

    monkeypatch.setattr(revising, "_assembled", failing)
    with pytest.raises(ZeroDivisionError), pool.writer() as w:
        w["a"].append([1, 2, 3])
        w["a"][:] = w["b"][:] = w["all"][:] = w.attrs["step"] = w["a"].attrs["step"] = -1
        if when == "in the block" and RANK == SIZE - 1:
            raise ZeroDivisionError
    assert a[:].tolist() == b[:].tolist() == whole[:].tolist() == pool["a"][:].tolist() == list(range(8))
    assert not pool.attrs and not a.attrs and pool.cleanup() == []
    monkeypatch.undo()
    a.resize(11)
    assert a[7:].tolist() == [7, 0, 0, 0]


@collective
def test_mistakes_are_named(pool):
    x = growing(pool, "x", np.ones((2, 3)))
    pool.create_dataset("fixed", 3)
    with pool.writer() as w:
        for error, words, call in [
            (dn.DatasetNotFoundError, "did you mean 'fixed'", lambda: w["fxed"]),
            (ValueError, "has a fixed shape", lambda: w["fixed"].append(1)),
            (ValueError, "has a fixed shape", lambda: w["fixed"].resize(1)),
            (ValueError, r"whose rows are \(3,\)", lambda: w["x"].append([1, 2])),
            (ValueError, "at least 0", lambda: w["x"].resize(-1)),
            (ValueError, "too large", lambda: w["x"].resize(2**60)),
            (IndexError, "size 2", lambda: w["x"].__setitem__(2, 0)),
            (TypeError, "cannot hold", lambda: w.attrs.update(a={})),
            (KeyError, "no attribute 'a'", lambda: w["x"].attrs.__delitem__("a")),
            (ValueError, "reserved", lambda: w["x"].attrs.update(dosna_like_history="")),
        ]:
            with pytest.raises(error, match=words):
                call()
        own = w["x"]
    for call in (
        lambda: w["x"],
        lambda: w.attrs.update(a=1),
        lambda: own.resize(1),
        lambda: own.append(x[0]),
    ):
        with pytest.raises(ValueError, match="only within its with block"):
            call()
    with pytest.raises(ValueError, match="chunks of 'x' have changed"), pool.writer() as w:
        w["x"][0] = 5
        x.copy("x", chunks=1, overwrite=True)
    for change in (lambda w: w["x"].resize(3 + RANK), lambda w: RANK or w.attrs.update(a=1)) * (SIZE > 1):
        with (
            pytest.raises(dn.CollectiveError, match=r"same resizes .* rank 0 made .*, and rank 1"),
            pool.writer() as w,
        ):
            change(w)
    assert x[...].tolist() == [[1] * 3] * 2 and not pool.attrs


@collective
def test_a_pools_attributes_are_like_a_datasets(pool):
    given = {
        "text": "é",
        "small": np.int8(3),
        "nan": np.nan,
        "array": values((2, 3), ">u2"),
        "names": ["a", ""],
    }
    x = pool.create_dataset("x", 1)
    for attrs in (x.attrs, pool.attrs):
        attrs.update(given, gone=1)
        del attrs["gone"]
        with pytest.raises(KeyError, match="no attribute 'gone'"):
            del attrs["gone"]
    assert repr(pool.attrs) == repr(x.attrs) and list(pool) == ["x"]
    with pool.writer() as w:
        del w.attrs["text"]
    assert sorted(pool.attrs) == ["array", "names", "nan", "small"]
    store = pool._session.store
    store.delete_pool(pool.name)
    dn.mpi_barrier()
    with pytest.raises(dn.PoolNotFoundError):
        dict(pool.attrs)
    store.create_pool(pool.name)
    assert not pool.attrs


@collective
def test_a_file_that_cannot_be_changed_in_place_is_written_anew(disk, folder):
    path = folder / "store/pool/x.h5"
    growing(disk, "x", np.arange(6), chunks=2).attrs["kept"] = 1
    on_root(lambda: (os.rename(path, folder / "x.h5"), os.symlink(folder / "x.h5", path)))
    with disk["x"].writer() as w:
        w.resize(7)
        w[0] = w.attrs["new"] = 9
    x = disk["x"]
    assert (x[:].tolist(), dict(x.attrs), x.maxshape) == (
        [9, 1, 2, 3, 4, 5, 0],
        {"kept": 1, "new": 9},
        (None,),
    )
    assert dn.open(folder / "x.h5")[:].tolist() == list(range(6))


@pytest.fixture(params=["hdf5", "zarr", "s3"])
def jobs(request, tmp_path):
    """One pool, as two jobs have it."""
    place = request.getfixturevalue("bucket") if request.param == "s3" else tmp_path
    backend = request.param.replace("s3", "zarr")
    return [dn.Cluster(place, backend=backend, sync=False).create_pool("p", exist_ok=True) for _ in range(2)]


def test_another_job_follows_the_steps_and_writes_between_them(jobs):
    x, theirs = growing(jobs[0], "x", [1, 1, 1], chunks=4, compression="lz4"), jobs[1]["x"]
    rows = theirs.follow(timeout=0)
    assert next(rows) == slice(0, 3)
    with x.writer() as w:
        w.append([2, 2])
        w[0] = theirs[1] = 5
    theirs[2] = 6
    assert next(rows) == slice(3, 5) and theirs[:].tolist() == x[:].tolist() == [5, 5, 6, 2, 2]
    with x.writer() as w:
        w.resize(0)
        w.append([3] * 9)
    with pytest.raises(OSError, match="has shrunk below the 5 rows"):
        next(rows)


@pytest.mark.parametrize("chunks", [1, 4])
def test_rows_that_another_job_adds_meanwhile_stay(jobs, chunks):
    x = growing(jobs[0], "x", [1], chunks=chunks)

    def add_row():
        with jobs[1]["x"].writer() as other:
            other.append(2)

    with x.writer() as w:
        w.append(3)
        add_row()
    with pytest.raises(ValueError, match="had 3 rows when its writer began, and has 4 now"), x.writer() as w:
        w.resize(4)
        w[3] = 9
        add_row()
    with pytest.raises(dn.ReadOnlyError, match="replaced"), x.writer() as w:
        assert jobs[0]["x"][:].tolist() == [1, 2, 3, 2]
        w[0] = 9
        growing(jobs[1], "x", [5])
    assert jobs[0]["x"][:].tolist() == [5]


def test_jobs_that_commit_at_once_lose_nothing(jobs):
    """On S3, the second is refused. A direct write shares the chunk of the counter."""
    for name in "ab":
        growing(jobs[0], name, [0, 0], chunks=4, compression="lz4")
    counts = [0, 0]

    def work(number):
        for turn in range(8):
            jobs[number]["a"][1] = -1
            try:
                with jobs[number].writer() as w:
                    for name in "ab"[:: 1 - 2 * number]:
                        w[name].add(0, 1)
                        w[name].append(10 * number + turn)
                counts[number] += 1
            except dn.ReadOnlyError:
                assert jobs[0]["a"].url.startswith("s3:")

    threads = [threading.Thread(target=work, args=[number]) for number in range(2)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    a, b = jobs[0]["a"][:].tolist(), jobs[0]["b"][:].tolist()
    assert a[:2] == [sum(counts), -1] and b == [a[0], 0, *a[2:]] and len(set(a[2:])) == sum(counts) > 0


def test_rewritten_chunks_leave_little_dead_room(disk, folder):
    random = np.random.default_rng(0)
    x = growing(disk, "x", random.random((8, 4000)), chunks=(1, 1000), compression="lz4")
    before = os.path.getsize(path := folder / "store/pool/x.h5")
    for step in range(16):
        with x.writer() as w:
            w.resize(4)
            w.append(last := random.random((3 + step % 2, 4000)))
    assert_same(x[4:], last)
    assert os.path.getsize(path) < 2 * before


def bytes_written():
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


@pytest.mark.parametrize(
    ("side", "steps", "backend"), [(1, 40, "hdf5"), (1, 40, "zarr"), (2, 2, "zarr"), (3, 2, "hdf5")]
)
def test_each_step_writes_little_more_than_its_compressed_size(tmp_path, monkeypatch, side, steps, backend):
    field, costs, encoded, encode = np.random.default_rng(0).random((32, 32, 32)), [], [], codecs.encode
    monkeypatch.setattr(codecs, "encode", lambda *given: encoded.append(given[1].item()) or encode(*given))
    pool = dn.Cluster(tmp_path, backend=backend).create_pool("p")
    growing(pool, "x", field[None][:0], chunks=(1, 12, 12, 32), compression="zstd")

    def program(group):
        own = dn.Cluster(tmp_path, threads=1, sync=False)["p"]
        place = np.unravel_index(group.rank, (side,) * 3)
        box = tuple(slice(32 * n // side, 32 * (n + 1) // side) for n in place)
        for step in range(steps):
            before = bytes_written()
            with own.writer() as w:
                w["x"].resize(step + 1)
                w["x"][step, *box] = field[box]
                w.attrs["step"] = step
            costs.extend([bytes_written() - before] * (group.rank == 0))

    on_ranks(side**3, program)
    assert (pool["x"][...] == field).all() and len(pool["x"]) == steps
    if backend == "hdf5":
        assert sorted(encoded) == list(range(9 * steps))
        with h5py.File(tmp_path / "p/x.h5") as file:
            size = file["data"].id.get_storage_size() / steps
    else:
        size = sum(path.stat().st_size for path in tmp_path.glob("p/x/c/0/*/*/*"))
    assert size < min(costs) and max(costs) < 1.2 * size and costs[-1] < 1.01 * costs[0]


def test_owners_get_equal_shares_in_bounded_rounds_and_keep_what_is_theirs():
    random, room = np.random.default_rng(0), 5000
    own = [np.array([(number, 100) for number in range(10 * rank, 10 * rank + 10)]) for rank in range(4)]
    found = shares(own, np.arange(40), 100, room)
    assert not found[0].moves and [share.owns[:, 0].tolist() for share in found] == [
        x[:, 0].tolist() for x in own
    ]

    everyone = [
        np.stack([random.integers(0, 9, n) ** 2, random.integers(1, 500, n)], 1) for n in (900, 0, 50)
    ]
    found, taken = shares(everyone, np.arange(60), 100, room), np.zeros((3, 999))
    owners = {
        number: (rank, last) for rank, share in enumerate(found) for number, last in share.owns.tolist()
    }
    assert [len(share.owns) for share in found] == [20] * 3 and sorted(owners) == list(range(60))
    for runs, share in zip(everyone, found, strict=True):
        for (number, nbytes), (owner, turn) in zip(runs.tolist(), share.sends.tolist(), strict=True):
            if number < 60:
                assert owner == owners[number][0] and 0 <= turn <= owners[number][1] < share.rounds
                taken[owner, turn] += nbytes
            else:
                assert turn == -1
    assert taken.max() <= room + 500
