"""What breaks when hosts have caches of their own.

`scripts/test-cluster` runs these with a client for each rank. Elsewhere the folder is only treated as remote.
"""

import contextlib
import errno
import os
import shutil
import threading
import time
import types
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd)
import numpy as np
import pytest
import tifffile

import dosna_like as dn
from dosna_like._cli import doctor
from dosna_like._comm import group_of
from dosna_like.formats.folder_store import FolderStore
from dosna_like.io import coherence, locks
from dosna_like.io.coherence import descriptors, moments, mounts
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Layout
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.formats.test_export import READERS
from tests.support import on_root

pytestmark = pytest.mark.collective
several = pytest.mark.mpi(min_size=2)
plain_and_zstd = pytest.mark.parametrize("compression", [None, "zstd"])
RANK, SIZE = dn.mpi_rank(), dn.mpi_size()


@pytest.fixture(autouse=True)
def remote(folder, monkeypatch):
    monkeypatch.setattr(mounts, "_served", (f"{folder.resolve()}/",))


def own_barrier():
    """One that the library knows nothing of."""
    if SIZE > 1:
        request = dn.mpi_comm().Ibarrier()
        while not request.Test():
            time.sleep(0.0005)


@pytest.fixture
def own(folder, disk):
    """The same pool, as a job of this rank alone has it."""
    with dn.Cluster(folder / "store", comm="self") as cluster:
        yield cluster["pool"]


@plain_and_zstd
def test_a_slow_collective_write(disk, folder, compression):
    def row(region):
        time.sleep(0.02)
        return np.full((1, 3001), region[0].start + 1)

    expected = np.repeat(np.arange(1, 41, dtype="i4")[:, None], 3001, 1)
    dataset = disk.generate("x", (40, 3001), "i4", row, chunks=(1, -1), compression=compression)
    assert_same(dataset[...], expected)
    assert disk.verify() == []
    with h5py.File(folder / "store/pool/x.h5") as file:
        assert_same(file["data"][...], expected)


def test_zarr_chunks_in_new_folders_are_not_waited_for(folder, monkeypatch):
    pauses, data = [], values((40, 3, 4), "u2")
    clock = types.SimpleNamespace(**vars(time))
    clock.sleep = lambda seconds: pauses.append(time.sleep(seconds))
    monkeypatch.setattr(descriptors, "time", clock)
    dn.asdataset(data, chunks=(1, -1, -1)).export(folder / "x.zarr")
    assert len(pauses) < 10
    assert_same(dn.open(folder / "x.zarr")[...], data)


def test_unequal_shares_leave_no_holes(disk, folder):
    data = np.zeros((60, 40_000), "u1")
    data[-20:] = np.random.default_rng(0).integers(256, size=(20, 40_000))
    assert_same(disk.create_dataset("x", data=data, chunks=(1, -1), compression="lz4")[...], data)
    with h5py.File(folder / "store/pool/x.h5") as file:
        assert (folder / "store/pool/x.h5").stat().st_size - file["data"].id.get_storage_size() < 8192


@pytest.mark.parametrize("target", ["plain", "zstd", *READERS])
def test_collective_writes_take_no_lock_and_share_no_page(disk, folder, monkeypatch, target):
    """A client that writes back whole pages would otherwise undo another's bytes."""
    data, pages, write = values((23, 190, 310), "f4"), set(), Descriptor.write

    def noted(file, offset, *buffers):
        if (size := sum(map(len, buffers))) and Path(file.path).stem in ("data", "output"):
            pages.update(range(offset // coherence.PAGE, (offset + size - 1) // coherence.PAGE + 1))
        write(file, offset, *buffers)

    def refuse(*args, **options):
        raise locks.NoLocksError("this file system has no locks")

    monkeypatch.setattr(Descriptor, "write", noted)
    monkeypatch.setattr(locks, "acquire", refuse)
    source = dn.asdataset(data, chunks=(3, 70, 90))
    if target in READERS:
        source.export(folder / f"x.{target}")
        assert_same(READERS[target](folder / f"x.{target}"), data)
    else:
        assert_same(source.copy("x", pool=disk, compression=target if target == "zstd" else None)[...], data)
    written = [page for each in from_all_ranks(pages) for page in each]
    assert len(written) == len(set(written)) and (written or target == "zarr")


@plain_and_zstd
def test_ranks_write_alternate_columns_of_one_chunk(disk, compression):
    dataset = disk.create_dataset("x", (8, 100), "i4", chunks=-1, compression=compression)
    for column in range(RANK, 100, SIZE):
        dataset[:, column] = 1
    own_barrier()
    assert dataset[...].all()


@plain_and_zstd
def test_ranks_write_alternate_rows(disk, compression):
    data = values((100, 301), "i4")
    dataset = disk.create_dataset("x", data.shape, "i4", chunks=(1, -1), compression=compression)
    for row in range(RANK, 100, SIZE):
        dataset[row] = data[row]
    own_barrier()
    assert_same(dataset[...], data)
    assert disk.verify() == []


@plain_and_zstd
def test_writers_lose_nothing_beside_readers_that_keep_the_cache_full(disk, folder, compression):
    dataset = disk.create_dataset("x", 30 * SIZE, "i4", chunks=-1, compression=compression)
    done, seen = threading.Event(), []

    def read():
        reader = dn.open(folder / "store/pool/x.h5")
        with open(folder / "store/pool/x.h5", "rb", 0) as other:
            while not done.wait(0.001):
                seen.append(
                    set(reader[...].tolist()) <= {0, 1} and bool(os.pread(other.fileno(), 1 << 16, 0))
                )

    (thread := threading.Thread(target=read)).start()
    while thread.is_alive() and not seen:
        time.sleep(0.001)
    for cell in range(RANK, len(dataset), SIZE):
        dataset[cell] = 1
    done.set()
    thread.join()
    own_barrier()
    assert dataset[...].all() and seen and all(seen)


@plain_and_zstd
@pytest.mark.parametrize("cells", [10, 100_000])
def test_reads_after_any_barrier_are_fresh(disk, own, monkeypatch, compression, cells):
    monkeypatch.setattr(descriptors, "_QUIET", 0.001)  # So that the cache is in use again at each change.
    dataset = disk.create_dataset("x", cells, "i4", compression=compression)
    table, alone = dn.Table(disk), own["x"]
    for value in range(1, 11):
        dn.mpi_barrier()
        assert dataset[3] == value - 1 == dataset.attrs.get("value", 0)
        own_barrier()
        if value % SIZE == RANK:
            dataset[3] = value
            alone.attrs["value"] = value
        own_barrier()
        reads = [lambda: dataset[3], lambda: table[3]["x"], lambda: dataset.attrs["value"]]
        assert reads[value % 3]() == value


@plain_and_zstd
@pytest.mark.parametrize("reading", ["item", "in", "names", "all"])
def test_attributes_are_fresh_after_a_barrier_of_the_user(disk, own, monkeypatch, compression, reading):
    """No call of the library comes between the change and the read, which is the first of its kind."""
    monkeypatch.setattr(descriptors, "_QUIET", 0.001)
    attrs, alone = disk.create_dataset("x", 10, "i4", compression=compression).attrs, own["x"].attrs
    for value in range(1, 7):
        assert attrs.get("value", 0) == value - 1
        own_barrier()
        if value % SIZE == RANK:
            alone.update({"value": value, f"key{value}": "x" * 3000 * (value % 2)})
        own_barrier()
        assert {
            "item": lambda value: attrs["value"] == value,
            "in": lambda value: f"key{value}" in attrs,
            "names": lambda value: len(attrs) == value + 1,
            "all": lambda value: dict(attrs)[f"key{value}"] == "x" * 3000 * (value % 2),
        }[reading](value)


@plain_and_zstd
def test_readers_are_fresh_after_a_collective_call_or_a_second(disk, folder, monkeypatch, compression):
    monkeypatch.setattr(moments, "PATIENCE", 0.3)
    dataset = disk.create_dataset("x", 10, "i4", compression=compression)
    with dn.Cluster(folder / "store", mode="r") as cluster:
        readers = cluster["pool"]["x"], dn.open(folder / "store/pool/x.h5")
        for value, wait in enumerate([dn.mpi_barrier, lambda: (own_barrier(), time.sleep(0.35))] * 2, 1):
            assert [each[3] for each in readers] == [value - 1] * 2
            own_barrier()
            if RANK == 0:
                dataset[3] = value
            wait()
        assert [each[3] for each in readers] == [4, 4]


def test_the_server_is_asked_no_more_often_than_needed(disk, folder, monkeypatch):
    monkeypatch.setattr(moments, "PATIENCE", 100)
    dataset = disk.create_dataset("x", data=np.arange(4000), chunks=10, compression="zstd")
    reader, asked = dn.open(folder / "store/pool/x.h5"), []
    assert dataset[1] == reader[1] == 1
    for ask in (descriptors.Remote.length, descriptors.Remote.glance):
        monkeypatch.setattr(
            descriptors.Remote, ask.__name__, lambda file, ask=ask: asked.append(1) or ask(file)
        )
    monkeypatch.setattr(descriptors.Remote, "drop_cache", lambda file: asked.append("dropped"))
    assert [reader[n] for n in range(50)] == [*range(50)] and not asked
    assert dataset[::7].sum() == sum(range(0, 4000, 7)) and len(asked) == 1
    assert dataset.sum() == sum(range(4000)) and len(asked) <= 5 and "dropped" not in asked


def test_names_follow_this_job(disk, folder):
    with dn.Cluster(folder / "store") as cluster:
        for value in range(1, 6):
            if value % 2 and value > 1:
                disk.del_dataset("x")
                assert "x" not in disk and list(disk) == []
            disk.create_dataset("x", SIZE, "i4", fillvalue=value, overwrite=True)
            disk["x"][RANK] = disk["x"][RANK] + 10
            own_barrier()
            assert disk["x"][:].tolist() == [value + 10] * SIZE
            cluster.create_pool("again").create_dataset("y", data=[value])
            assert cluster["again"]["y"][0] == value
            cluster.del_pool("again")
            assert list(cluster) == ["pool"]


@several
@plain_and_zstd
def test_names_follow_another_job(own, compression):
    def as_job(rank, action):
        own_barrier()
        if rank == RANK:
            action()
        own_barrier()

    assert "x" not in own
    as_job(0, lambda: own.create_dataset("x", data=[1, 2], compression=compression))
    old = own["x"]
    as_job(1, lambda: own["x"].apply(lambda block: block * 2))
    try:
        assert old[:].tolist() == [1, 2] or RANK == 1
    except OSError as error:  # An NFS server frees the file, whoever has it open.
        assert error.errno == errno.ESTALE and "another host has replaced" in str(error)
    assert own["x"][:].tolist() == [2, 4]
    if RANK != 1:
        with pytest.raises(dn.ReadOnlyError, match="another job has replaced"):
            old[0] = 5
    new = own["x"]
    as_job(0, lambda: own.del_dataset("x"))
    assert "x" not in own
    with pytest.raises(dn.DatasetNotFoundError):
        new[0] = 5
    as_job(1, lambda: own.create_dataset("x", data=[7]))
    as_job(0, lambda: own["x"].__setitem__(0, 8))
    assert own["x"][0] == 8


@several
def test_of_jobs_that_create_one_name_one_wins(own):
    for number in range(5):
        own_barrier()
        won = False
        with contextlib.suppress(dn.AlreadyExistsError):
            won = bool(own.create_dataset(f"x{number}", data=[RANK]))
        winners = from_all_ranks(won)
        assert sum(winners) == 1 and own[f"x{number}"][0] == winners.index(True)


@several
def test_cleanup_spares_a_job_on_another_host(own):
    def block(region):
        own_barrier()
        own_barrier()
        return np.ones(4)

    if RANK == 0:
        own.generate("x", 4, "f8", block)
    else:
        own_barrier()
        assert own.cleanup() == []
        own_barrier()
    own_barrier()
    assert own["x"][:].all()


@plain_and_zstd
def test_resuming_keeps_blocks_that_share_pages(disk, compression):
    data, done = values((64, 9001), "f4"), []

    def run(failing):
        def block(region):
            assert region[0].start not in failing
            done.append(region[0].start)
            return data[region]

        return disk.generate(
            "x", data.shape, "f4", block, chunks=(1, -1), compression=compression, resume="trust"
        )

    for failing in ({10, 15}, {15}):  # Another thread may reach block 15 before the first job has stopped.
        with pytest.raises(dn.CollectiveError):
            run(failing)
    assert_same(run(set())[...], data)
    assert sorted(start for part in from_all_ranks(done) for start in part) == [*range(64)]


@several
def test_writes_in_place_are_refused_where_locks_stay_on_their_host(folder, monkeypatch):
    acquire = locks.acquire
    monkeypatch.setattr(
        locks, "acquire", lambda file, start, *more, **how: acquire(file, start + 2**40 * RANK, *more, **how)
    )
    with dn.Cluster(folder / "store") as cluster:
        dataset = cluster.create_pool("p").create_dataset("x", data=range(8), chunks=2, compression="zstd")
        with pytest.raises(dn.ReadOnlyError, match=r"do not exclude other hosts.*'flock'.*apply\(\)"):
            dataset[RANK] = 9
        assert dataset.apply(lambda block: block + 1)[:].tolist() == [*range(1, 9)]
    assert findings(folder)["file locks"] == "problem"


def test_a_job_on_its_own_is_refused_by_the_options_of_its_mount(folder, monkeypatch):
    monkeypatch.setattr(mounts, "_mount", lambda path: ("nfs", "rw,vers=3,nolock"))
    with dn.Cluster(folder / str(RANK), comm="self") as cluster:
        dataset = cluster.create_pool("p").create_dataset("x", data=range(8), maxshape=(None,))
        for write in (lambda: dataset.__setitem__(0, 9), lambda: dataset.append(9)):
            with pytest.raises(dn.ReadOnlyError, match="'nolock'"):
                write()
    assert findings(folder)["file locks"] == "problem"


@several
def test_writes_in_place_are_refused_where_new_names_stay_hidden(folder, monkeypatch):
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: [name for name in listdir(path) if name != "name"])
    with dn.Cluster(folder / "store", backend="zarr") as cluster:
        dataset = cluster.create_pool("p").create_dataset("x", data=range(8), chunks=2)
        with pytest.raises(dn.ReadOnlyError, match=r"hides the names.*lookupcache"):
            dataset[RANK] = 9
    assert findings(folder)["file names"] == "problem"


def test_scratch_does_not_try_the_file_system_again(folder, monkeypatch):
    with dn.Cluster(folder / "store", backend="zarr") as cluster:
        cluster.create_pool("p")
        monkeypatch.setattr(FolderStore, "_tried", lambda store: 1 / 0)
        layout = Layout((4,), np.dtype("u1"), (2,), np.uint8(0))
        cluster._session.store.scratch("p", layout).discard()


def test_a_zarr_writer_ends_quietly_once_its_store_has_gone(folder):
    with dn.Cluster(folder / str(RANK), backend="zarr", comm="self") as cluster:
        x = cluster.create_pool("p").create_dataset("x", 4)
        x[:] = 1
        shutil.rmtree(folder / str(RANK))
        with pytest.raises(dn.DatasetNotFoundError):
            x[:] = 2


def findings(folder):
    with group_of().collective("doctor"):
        return {each.check: each.status for each in doctor._files(group_of(), str(folder))}


def test_doctor_approves_only_what_it_saw(folder, monkeypatch):
    assert findings(folder) == dict.fromkeys(["file system", "file names", "file locks"], "note")
    monkeypatch.setattr(doctor.socket, "gethostname", lambda: f"host{RANK}")
    assert set(findings(folder).values()) == {"ok" if SIZE > 1 else "note"}
    monkeypatch.setattr(descriptors.Remote, "read", lambda file, offset, count: bytes(count))
    assert set(findings(folder).values()) == {"problem"}
    assert on_root(lambda: os.listdir(folder)) == []


def rows_in(kind, count, disk, folder):
    """Rows of 3 KiB, each filled with its number modulo 251, in a dataset or in uncompressed files."""
    data = (np.arange(count) % 251).astype("u1").repeat(3072).reshape(count, 3072)
    if kind == "dataset":
        return disk.create_dataset("x", data=data)
    if kind == "joined datasets":
        for name, part in zip("ab", np.split(data, 2), strict=True):
            disk.create_dataset(name, data=part)
        return dn.open(folder / "store/pool/*.h5", join="rows")
    parts = np.split(data, 2 if kind.startswith("joined") else 1)
    paths = [folder / f"{number}.{kind.split()[-1]}" for number in range(len(parts))]

    def write():
        for path, part in zip(paths, parts, strict=True):
            (np.save if path.suffix == ".npy" else tifffile.imwrite)(path, part)
            coherence.flush_path(str(path))

    on_root(write)
    return dn.open(paths, join="rows") if len(paths) > 1 else dn.open(paths[0])


@pytest.mark.parametrize("reading", ["epoch", "rows", "steps"])
@pytest.mark.parametrize("kind", ["dataset", "tif", "joined datasets", "joined npy", "joined tif"])
def test_scattered_reads_fetch_about_what_they_need(disk, folder, monkeypatch, kind, reading):
    count = 32768 if (kind, reading) == ("dataset", "epoch") and "SHARED" in os.environ else 2048
    monkeypatch.setattr(descriptors, "_remembered", {})  # A reused inode is read in whole pages at first.
    dataset = rows_in(kind, count, disk, folder)
    fetched, preadv, pread = [], os.preadv, os.pread
    monkeypatch.setattr(os, "preadv", lambda *args: fetched.append(done := preadv(*args)) or done)
    monkeypatch.setattr(os, "pread", lambda *args: fetched.append(len(done := pread(*args))) or done)
    rows = np.random.default_rng(0).permutation(count)[:200]
    if reading == "epoch":
        found = [(batch["data"], batch.index) for batch in dn.Loader(dataset, 64, shuffle=True)]
    elif reading == "steps":
        found = [(dataset[::9], np.arange(0, count, 9))]
    else:
        found = [(dataset[rows], rows)]
    assert all((index % 251 == data.T).all() for data, index in found)
    assert 1 <= sum(fetched) / sum(data.nbytes for data, _ in found) < 1.6  # With a header for each row.


@pytest.mark.parametrize("width", [8, 8 * 40])
def test_planes_across_chunks_follow_each_write(disk, width):
    """On a network file system, such reads keep their chunks, and fetch many of them on threads."""
    model = values((8, 8, width), "i4").copy()
    x = disk.create_dataset("x", data=model, chunks=(8, 4, 8))
    for step in range(1, 6):
        assert (x[:, 1] == model[:, 1]).all()
        dn.mpi_barrier()
        model[step, 1] = step
        if dn.mpi_rank() == step % dn.mpi_size():
            x[step, 1] = step
            assert (x[:, 1] == model[:, 1]).all()
        dn.mpi_barrier()


@pytest.mark.parametrize("comm", [None, "self"])
def test_long_rows_that_lie_far_apart(disk, folder, comm):
    data = np.arange(300 * 400, dtype="i4").reshape(300, 400)
    disk.create_dataset("x", data=data, chunks=(7, -1))
    with dn.Cluster(folder / "store", mode="r", comm=comm) as cluster:
        for batch in dn.Loader(cluster["pool"], 6, shuffle=True, prefetch=0):
            assert_same(batch["x"], data[batch.index])


@several
@pytest.mark.parametrize("exist_ok", [False, True])
def test_jobs_that_race_to_make_a_store_and_a_pool(folder, exist_ok):
    for number in range(int(os.environ.get("TEST_RACES", 20))):
        own_barrier()
        with dn.Cluster(folder / str(number) / "store", comm="self") as cluster:
            own_barrier()
            won = False
            with contextlib.suppress(dn.AlreadyExistsError):
                won = cluster.create_pool("p", exist_ok=exist_ok).name == "p"
            assert sum(from_all_ranks(won)) == (SIZE if exist_ok else 1)
            assert list(cluster) == ["p"]


@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
def test_a_folder_is_made_though_the_server_undoes_the_first_try(folder, monkeypatch, backend):
    """GlusterFS does so in a few of a thousand races, which is too seldom to wait for."""
    mkdir, undone = os.mkdir, set()

    def undoing(path, *args):
        private = any(part.startswith((".draft-", ".resume-")) for part in Path(path).parts[-2:])
        if not private and path not in undone:
            undone.add(path)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        mkdir(path, *args)

    monkeypatch.setattr(os, "mkdir", undoing)
    data = values((4, 4, 4), "i4").copy()
    with dn.Cluster(folder / "new/store", backend=backend) as cluster:
        x = cluster.create_pool("p").create_dataset("x", data.shape, data.dtype, chunks=2)
        x[RANK::SIZE] = data[RANK::SIZE]
        dn.mpi_barrier()
        x.export(folder / "out/x.zarr")
    assert_same(dn.open(folder / "out/x.zarr")[...], data)
    assert RANK or str(folder / "new/store/p") in undone


def test_a_store_opens_though_its_parent_does_not_list_it(disk, folder, monkeypatch):
    """As on a share that ignores case, when the path is spelt in another."""
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: [name for name in listdir(path) if name != "store"])
    with dn.Cluster(folder / "store") as cluster:
        assert list(cluster) == ["pool"]
