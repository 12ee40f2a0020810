"""Damage that reading alone would not show, and stores that are opened without their history."""

import os
import shutil

import h5py
import numpy as np
import pytest
import zarr

import dosna_like as dn
from dosna_like._cli import main
from dosna_like.testing._examples import assert_same, values
from tests.support import ROOT, on_root, run

DATA = values((12, 2048), "i4") | 1
plain_and_zstd = pytest.mark.parametrize("compression", [None, "zstd"])


def zero_a_page(x, row):
    folder = x._pool._session.store._folder("pool")
    path = f"{x.url}/c/{row // 2}/0" if x.url else f"{folder}/x.h5"
    with open(path, "r+b") as file:
        file.seek(file.read().index(DATA[row].tobytes()))
        file.write(bytes(4096))
        file.flush()
        os.fsync(file.fileno())


@pytest.mark.collective
@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
@pytest.mark.parametrize("maxshape", [None, (None, 2048)])
def test_verify_names_an_uncompressed_chunk_with_a_zeroed_page(folder, backend, maxshape):
    with dn.Cluster(folder / "store", backend=backend) as cluster:
        pool = cluster.create_pool("pool")
        x = pool.create_dataset("x", data=DATA, chunks=(2, -1), maxshape=maxshape)
        if dn.mpi_rank() == dn.mpi_size() - 1:
            x[4, 7] = 0
            x[[0, 11], [1, 2]] = 0
        assert pool.verify() == []
        on_root(lambda: zero_a_page(x, 7))
        ((name, chunk, message),) = pool.verify()
        assert (name, chunk) == ("x", (3, 0)) and "checksum" in message


def test_the_command_counts_the_chunks_without_a_checksum(disk, folder, capsys):
    x = disk.create_dataset("x", data=DATA[:11], chunks=(2, -1), maxshape=(None, 2048))
    for change, count in [(lambda: 0, 0), (lambda: x.__setitem__(2, 5), 1), (lambda: x.append(DATA[:2]), 3)]:
        change()
        for path in ("store", "store/pool/x.h5"):
            assert main(["verify", str(folder / path)]) == 0
            out = capsys.readouterr().out
            assert (
                f"{count} chunk{'s' * (count > 1)} could not be checked" in out if count else "not" not in out
            )
    x.resize(1)
    x.resize(4)
    x.append(DATA)
    assert disk.verify() == []


def test_checksums_outlast_resuming_and_do_not_disturb_h5py(disk, folder):
    def generate(stop):
        def block(region):
            assert region[0].start < stop
            return DATA[region]

        return disk.generate("x", DATA.shape, "i4", block, chunks=(2, -1), resume="trust")

    with pytest.raises(dn.CollectiveError):
        generate(8)
    x = generate(99)
    with h5py.File(folder / "store/pool/x.h5", "r+") as file:
        assert list(file) == ["data"]
        file["notes"], file["data"].attrs["note"] = np.arange(999), np.arange(9)
    assert [(each.damage, each.unchecked) for each in disk._verdicts()] == [([], 0)]
    zero_a_page(x, 0)
    assert [each.chunk for each in disk.verify()] == [(0, 0)]


@plain_and_zstd
@pytest.mark.parametrize(
    "written", ["collectively", "in place", "by a job that closes nothing", "by appending"]
)
def test_deleted_zarr_chunks_are_missed(folder, compression, written):
    pool = dn.Cluster(folder / "store", backend="zarr").create_pool("pool")
    layout = dict(chunks=(2, -1), compression=compression, maxshape=(None, 2048))
    if written == "collectively":
        x = pool.create_dataset("x", data=DATA, **layout)
    else:
        x = pool.create_dataset("x", (12 * (written != "by appending"), 2048), "i4", **layout)
    if written == "in place":
        x[...] = DATA
    elif written == "by appending":
        x.append(DATA)
    elif written != "collectively":
        run(f"dn.Cluster('store')['pool']['x'][...] = np.array({DATA[:, :1].tolist()})", cwd=folder)
    shutil.rmtree(f"{x.url}/c/3")
    for use in (lambda: x[7], lambda: x.__setitem__(6, 0), x.sum, lambda: dn.open(x.url)[...]):
        with pytest.raises(dn.CorruptDataError, match=r"chunk \(3, 0\).*has since been deleted"):
            use()
    assert [each.chunk for each in pool.verify()] == [(3, 0)]
    x[6:8] = DATA[6:8]
    x.resize(3)
    x.resize(20)
    assert pool.verify() == [] and not x[3:].any()
    assert_same(zarr.open_array(x.url)[:3, 0], DATA[:3, 0])


def test_chunks_that_a_shrink_has_removed_are_not_missed(folder):
    one, other = (dn.Cluster(folder, backend="zarr").create_pool("p", exist_ok=True) for _ in range(2))
    x = one.create_dataset("x", 8, "i4", chunks=2, maxshape=(None,))
    x[:] = 1
    other["x"].resize(2)
    other["x"].resize(8)
    assert x[:].tolist() == [1, 1, *[0] * 6] and one.verify() == []


@pytest.mark.collective
@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
def test_a_store_keeps_its_backend(folder, backend):
    dn.Cluster(folder, backend=backend).create_pool("p")
    for name in "xy":  # First with no dataset in it.
        assert bool(dn.Cluster(folder)["p"].create_dataset(name, data=[1]).url) == (backend == "zarr")
    assert list(dn.Cluster(folder, mode="r")["p"]) == ["x", "y"]
    with pytest.raises(dn.AlreadyExistsError):
        dn.Cluster(folder)["p"].create_dataset("x", 3)


def test_the_backend_of_stores_from_earlier_releases(tmp_path):
    store = shutil.copytree(ROOT / "tests/data/zarr-format-1/folder", tmp_path / "store")
    assert list(dn.Cluster(store, mode="r")["pool"]) == ["gzip", "lz4", "plain", "zstd"]
    shutil.copy(ROOT / "tests/data/format-1/pool/record.h5", store / "pool")
    assert list(dn.Cluster(store, mode="r")["pool"]) == ["record"]


@pytest.mark.parametrize("name", ["format-3", "zarr-format-2"])
def test_stores_of_the_latest_formats(tmp_path, name):
    with dn.Cluster(shutil.copytree(ROOT / "tests/data" / name, tmp_path / "store")) as cluster:
        pool = cluster["pool"]
        assert list(pool) == ["growing", "plain"] and pool["growing"].maxshape == (None, 3)
        for x in pool.values():
            assert_same(x[...], np.arange(15, dtype=">i2").reshape(5, 3))
        assert [(each.damage, each.unchecked) for each in pool._verdicts()] == [([], 0)] * 2
        pool["plain"][0] = 7
        assert pool["growing"].append([1, 2, 3]) == 5 and pool.verify() == []


KILLED_SWAP = """
    import ctypes, itertools
    from dosna_like.io import workspace

    workspace.libc, rename, count = None, os.rename, itertools.count()
    os.rename = lambda *names: os._exit(9) if next(count) == {stop} else rename(*names)
    dn.asdataset(np.full((3, 4, 5), 2, "u1")).export({target!r}, overwrite=True, slices={slices})
"""


@pytest.mark.parametrize(("stop", "value"), [(0, 1), (1, 1), (2, 2)])
@pytest.mark.parametrize("target", ["a.zarr", "a/slice.tif"])
def test_a_kill_while_a_folder_is_replaced_in_three_steps(tmp_path, target, stop, value):
    """As on NFS, which cannot exchange two names."""
    ones, slices, name = dn.asdataset(np.ones((3, 4, 5), "u1")), "tif" in target, target.split("/")[0]
    ones.export(tmp_path / target, slices=slices)
    run(KILLED_SWAP.format(stop=stop, target=target, slices=slices), cwd=tmp_path, ok=False)
    assert (dn.open(tmp_path / name)[...] == value).all()
    with pytest.raises(dn.AlreadyExistsError):
        ones.export(tmp_path / target, slices=slices)
    assert os.listdir(tmp_path) == [name] and (dn.open(tmp_path / name)[...] == value).all()
