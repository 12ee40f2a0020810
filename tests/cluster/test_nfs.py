"""Linux's own NFS, with a client for each of two ranks. scripts/test-nfs runs these under several mounts."""

import collections
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import dosna_like as dn
from dosna_like._cli import doctor
from dosna_like._comm import group_of
from dosna_like.formats.hdf5 import writer
from dosna_like.io import coherence
from dosna_like.io.coherence import moments, mounts
from dosna_like.testing._lockstep import from_all_ranks
from tests.io import test_server_load as load

pytestmark = [
    pytest.mark.mpi(min_size=2),
    pytest.mark.skipif(os.environ.get("SHARED") != "/nfs/shared", reason="needs scripts/testbeds/on-nfs"),
]
backends = pytest.mark.parametrize("backend", ["hdf5", "zarr"])
RANK = dn.mpi_rank()


def on_server(path):
    return Path("/nfs/export") / path.relative_to("/nfs/shared")


def litter(folder):
    """As the server has it. A client removes a file that was open a moment after it is closed."""
    for _ in range(50):
        found = [path.name for path in on_server(folder).rglob(".*")]
        found = [name for name in found if name.startswith((".draft", ".resume", ".nfs", ".part"))]
        if not found:
            break
        time.sleep(0.1)
    return found


def as_job(rank, action):
    dn.mpi_comm().Barrier()
    if rank == RANK:
        action()
    dn.mpi_comm().Barrier()


@backends
def test_a_write_does_not_erase_a_chunk_that_another_host_has_just_made(folder, backend):
    pool = dn.Cluster(folder, backend=backend).create_pool("p")
    for number in range(4):  # In some rounds, all of it happens within one tick of the server's clock.
        ds = pool.create_dataset(f"x{number}", 8, "i4", chunks=2)
        as_job(0, lambda ds=ds: ds.__setitem__(slice(0, 2), 1))
        assert not ds[2:].any()
        as_job(0, lambda ds=ds: ds.__setitem__(slice(0, 7), 1))
        as_job(1, lambda ds=ds: ds.__setitem__(7, 2))
        assert ds[:].tolist() == [1] * 7 + [2]


@backends
def test_a_job_sees_the_name_that_another_makes(folder, backend):
    as_job(0, lambda: dn.Cluster(folder, backend=backend, comm="self").create_pool("p"))
    pool = dn.Cluster(folder, comm="self")["p"]
    for name in "abcd":
        assert name not in pool
        as_job(0, lambda name=name: pool.create_dataset(name, data=[7]))
        assert name in pool and pool[name][0] == 7


def test_new_names_in_a_folder_that_takes_many_requests_to_list(folder):
    def make(names):
        for name in names:
            (on_server(folder) / name).touch()

    as_job(0, lambda: make(map(str, range(3000))))
    for first in range(3):
        paths = [str(folder / f"new{first}-{number}") for number in range(4)]
        assert not any(map(os.path.exists, paths))
        as_job(0, lambda paths=paths: make(map(os.path.basename, paths)))
        assert all(coherence.open_current(path).size() == 0 for path in paths)


@backends
def test_a_pool_is_deleted_though_its_files_are_open(folder, backend):
    cluster = dn.Cluster(folder, backend=backend)
    x = cluster.create_pool("new").create_dataset("x", data=[1, 2])
    cluster.del_pool("new")
    assert litter(folder) == []

    pool = cluster.create_pool("p")
    x = pool.create_dataset("x", data=[1, 2])
    reader = dn.open(x.url or folder / "p/x.h5")
    assert reader[0] == 1
    pool.create_dataset("x", data=[3], overwrite=True)
    cluster.del_pool("p")
    assert list(cluster) == []
    del reader
    dn.mpi_barrier()
    cluster.del_pool(cluster.create_pool("later").name)
    assert litter(folder) == []


@backends
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_new_datasets_leave_no_litter(folder, backend, compression):
    pool, how = dn.Cluster(folder, backend=backend).create_pool("p"), {"compression": compression}
    x = pool.create_dataset("x", data=np.arange(40).reshape(4, 10), chunks=(1, 10), **how)
    first = x.map(np.negative, "y", resume=True, blocks=(4, 3))
    x.export(folder / "a.h5")
    assert litter(folder) == []
    second = x.map(np.square, "y", resume=True, overwrite=True)
    assert first[1, 1] == second[1, 1] == 121 and litter(folder) == []


def test_an_export_replaces_a_folder(folder):
    for value in (1, 2):
        dn.asdataset(np.full(4, value), chunks=2).export(folder / "a.zarr", overwrite=True)
        dn.mpi_barrier()
        assert dn.open(folder / "a.zarr")[:].tolist() == [value] * 4
    assert os.listdir(on_server(folder)) == ["a.zarr"]


@backends
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_job_on_the_server_is_coherent_with_a_client(folder, monkeypatch, backend, compression):
    """The server's job has the dataset open before any client comes."""
    monkeypatch.setattr(mounts, "_served", ())
    if RANK == 0:
        pool = dn.Cluster(on_server(folder), backend=backend, comm="self").create_pool("p")
        x = pool.create_dataset("x", data=np.zeros(40, "i4"), chunks=8, compression=compression)
    dn.mpi_comm().Barrier()
    if RANK == 1:
        x = dn.Cluster(folder, comm="self")["p"]["x"]
    for value in range(1, 7):
        assert x[3] == value - 1
        as_job(0, lambda value=value: x.__setitem__(3, value))
    for cell in range(RANK, 40, 2):
        x[cell] = -1
    dn.mpi_comm().Barrier()
    assert (x[:] == -1).all()


def mount_statistics():
    mounts = Path("/proc/self/mountstats").read_text()
    return mounts.rpartition("mounted on /nfs/shared")[2].partition("\ndevice")[0]


def requests():
    """Those that this rank's client has sent, by kind."""
    counts = re.findall(r"^\s+([A-Z_]+): (\d+)", mount_statistics(), re.M)
    return collections.Counter({kind: int(count) for kind, count in counts})


@pytest.mark.skipif(os.environ.get("VERSION") == "3", reason="its locks are another protocol's")
@pytest.mark.parametrize(("compression", "write", "append"), [(None, 36, 33), ("zstd", 46, 38)])
def test_a_tiny_change_takes_only_the_requests_that_the_manual_lists(
    folder, monkeypatch, compression, write, append
):
    monkeypatch.setattr(moments, "PATIENCE", 100)
    pool = dn.Cluster(folder / str(RANK), comm="self").create_pool("p")
    x = pool.create_dataset("x", data=range(100), chunks=10, compression=compression)
    log = pool.create_dataset("log", 0, "i8", chunks=100, maxshape=(None,), compression=compression)
    for change, most in ((lambda: x.__setitem__(3, 1), write), (lambda: log.append([1]), append)):
        for _ in range(3):
            before = requests()
            change()
        sent = requests() - before
        assert sent["WRITE"] and sent.total() <= most and sent["READ"] <= 7, sent


def test_a_read_of_unchanged_data_is_one_request(folder, monkeypatch):
    monkeypatch.setattr(moments, "PATIENCE", 100)
    x = dn.Cluster(folder).create_pool("p").create_dataset("x", data=range(100), chunks=10)
    for pause in (
        2.1,
        0,
    ):  # Its last write may have moved its time, and then reads pass the cache for a while.
        assert x.sum() == x[:].sum() == 4950
        time.sleep(pause)
    before = requests()
    assert [x[n] for n in range(100)] == [*range(100)]
    sent = requests() - before
    assert sent["GETATTR"] >= 100 and sent.total() <= 105, sent


@pytest.mark.parametrize("change", load.CHANGES)
def test_a_users_zarr_is_fresh_after_a_collective_call(folder, change):
    load.test_a_users_zarr_is_fresh_after_a_collective_call(folder, change, 10)


def test_a_stores_zarr_is_fresh_after_any_barrier(folder):
    load.test_a_stores_zarr_is_fresh_after_any_barrier(folder, 10)


def test_compressed_output_crosses_the_network_once(folder, monkeypatch):
    """By the clients' own count of the bytes that the server has read and written."""

    def moved():
        counts = re.search(r"bytes:\s+(.*)", mount_statistics())[1].split()
        return np.array(counts[4:6], int)

    monkeypatch.setattr(writer, "_MOST_HELD", 1 << 19)
    data = np.random.default_rng(0).integers(256, size=(64, 100_000), dtype="u1")
    pool, before = dn.Cluster(folder).create_pool("p"), moved()
    x = pool.create_dataset("x", data=data, chunks=(1, -1), compression="lz4")
    read, written = sum(from_all_ranks(moved() - before))
    assert read < 0.1 * data.nbytes and data.nbytes < written < 1.05 * data.nbytes
    assert np.array_equal(x[...], data)


def test_ranks_claim_different_extents(folder):
    load.test_ranks_claim_different_extents(folder)


def test_doctor_approves(folder, monkeypatch):
    monkeypatch.setattr(doctor.socket, "gethostname", lambda: f"host{RANK}")
    with group_of().collective("doctor"):
        found = {each.check: each.status for each in doctor._files(group_of(), str(folder))}
    assert found == {"file system": "ok", "file names": "ok", "file locks": "ok"}
