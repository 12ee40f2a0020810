"""Our files in other tools' hands, and theirs in ours."""

import gc
import os
import shutil
import subprocess
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd and LZ4)
import numpy as np
import pytest

import dosna_like as dn
from dosna_like._cli import main
from dosna_like._graph.chunked import shared_cache
from dosna_like._graph.locating import visible
from dosna_like.formats.hdf5 import redo
from dosna_like.io.descriptor import Descriptor
from dosna_like.testing._examples import COMPRESSIONS, TYPES, assert_same, values
from tests.support import ROOT, counting_decodes, on_root

plain_and_gzip = pytest.mark.parametrize("compression", [None, "gzip"])


@pytest.fixture
def path(folder):
    return folder / "store/pool/x.h5"


def by_h5py(path):
    with h5py.File(path) as file:
        return file["data"][...]


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return subprocess.run([name, *map(str, arguments)], check=True, capture_output=True, timeout=60).stdout


@pytest.mark.collective
@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("chunks", [(16, 9), -1, 1], ids=["a few chunks", "one chunk", "a paged index"])
def test_h5py_reads_what_all_ranks_wrote(disk, path, compression, chunks):
    array = np.full((50, 45), 7, "u2")
    dataset = disk.create_dataset("x", array.shape, "u2", chunks=chunks, fillvalue=7, compression=compression)
    array[3:30, 20:] = values((27, 25), "u2")
    rows = slice(3 + dn.mpi_rank(), 30, dn.mpi_size())
    dataset[rows, 20:] = array[rows, 20:]
    dataset.attrs["unit"] = "µm"
    assert_same(by_h5py(path), array)
    dataset.apply(lambda block: block + 1, blocks=20)
    with h5py.File(path) as file:
        assert_same(file["data"][...], array + 1)
        assert (file["data"].chunks, file["data"].attrs["unit"]) == (dataset.chunks, "µm")
        assert file["data"].fletcher32 == file["data"].shuffle == bool(compression)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_h5py_reads_every_type(disk, path, dtype):
    for shape in ((5, 3), (), (0, 2)):
        disk.create_dataset("x", data=values(shape, dtype), chunks=2, compression="zstd", overwrite=True)
        assert_same(by_h5py(path), values(shape, dtype))


@plain_and_gzip
@pytest.mark.parametrize("chunks", [(4, 9), -1, 1], ids=str)
def test_h5dump_reads_it(disk, folder, path, compression, chunks):
    array = np.full((40, 30), 3, "<i4")
    dataset = disk.create_dataset(
        "x", array.shape, "<i4", chunks=chunks, fillvalue=3, compression=compression
    )
    dataset[5:9] = array[5:9] = values((4, 30), "i4")
    dataset.attrs.update({f"key {n}": "value" * n for n in range(20)})
    tool("h5dump", "-d", "/data", "-b", "LE", "-o", folder / "dump", path)
    assert_same(np.fromfile(folder / "dump", "<i4").reshape(array.shape), array)
    assert b"key 19" in tool("h5dump", "-A", path)


def test_a_small_write_costs_only_its_chunks(disk, path):
    dataset = disk.create_dataset("x", data=values((64, 4096), "f4"), chunks=(1, -1), compression="gzip")
    size = path.stat().st_size
    with counting_decodes() as decoded:
        dataset[5, 7] = -1
        dataset[6] = 0
    assert decoded == [1] and path.stat().st_size - size < 2 * size / 64


def test_small_reads_share_a_bounded_cache(disk, monkeypatch):
    dataset = disk.create_dataset("x", data=values((20, 4096), "f4"), chunks=(1, -1), compression="lz4")
    with counting_decodes() as decoded:
        assert [dataset[3, n] for n in range(50)] == values((20, 4096), "f4")[3, :50].tolist()
    assert decoded == [1]
    monkeypatch.setattr(shared_cache, "capacity", 5 * 4096 * 4)
    with counting_decodes() as decoded:
        for row in [*range(20), 19, 0]:
            dataset[row, 0]
    assert decoded == [21]


def test_the_cache_grows_with_the_memory_that_is_allowed(folder, monkeypatch):
    monkeypatch.setattr(shared_cache, "capacity", 1 << 20)
    pool = dn.Cluster(folder / "roomy", memory="32MiB").create_pool("p")
    dataset = pool.create_dataset("x", data=values((6, 1 << 18), "f4"), chunks=(1, -1), compression="lz4")
    with counting_decodes() as decoded:
        for row in [*range(6)] * 2:
            dataset[row, 0]
    assert decoded == [6]


def damage(path, chunk, change):
    with h5py.File(path) as file:
        place = file["data"].id.get_chunk_info_by_coord(chunk)
    with open(path, "r+b") as file:
        file.seek(place.byte_offset + place.size // 2)
        file.write(change)


@pytest.mark.collective
@pytest.mark.parametrize("compression", COMPRESSIONS[1:])
def test_a_damaged_chunk_is_named_and_the_others_read(disk, path, compression):
    array = values((6, 5000), "u2")
    disk.create_dataset("x", data=array, chunks=(2, 2500), compression=compression)
    assert disk.verify() == []
    on_root(lambda: damage(path, (2, 2500), bytes(64)))
    dataset = disk["x"]
    with pytest.raises(dn.CorruptDataError, match=r"chunk \(1, 1\) of .*x\.h5: its checksum is wrong"):
        dataset[3]
    with pytest.raises(dn.CorruptDataError, match=r"chunk \(1, 1\)"):
        dataset.mean()
    assert_same(dataset[::4], array[::4])
    assert [(found.dataset, found.chunk) for found in disk.verify()] == [("x", (1, 1))]
    dataset[2:4, 2500:] = array[2:4, 2500:]
    assert disk.verify() == []


@pytest.mark.parametrize("compression", COMPRESSIONS[1:])
def test_verify_notices_chunks_in_each_others_places(disk, path, compression):
    disk.create_dataset("x", data=values((4, 500), "u2"), chunks=(1, -1), compression=compression)[3] = 5
    with h5py.File(path, "r+") as file:  # What h5py itself stores has no number, and may lie anywhere.
        file["data"][0] = file["data"][1]
    assert disk.verify() == []
    with h5py.File(path, "r+") as file:
        stored = [file["data"].id.read_direct_chunk((row, 0))[1] for row in (2, 3)]
        for row, chunk in zip((3, 2), stored, strict=True):
            file["data"].id.write_direct_chunk((row, 0), chunk)
    found = disk.verify()
    assert [each.chunk for each in found] == [(2, 0), (3, 0)] and "(3, 0) lies in its place" in found[
        0
    ].message
    assert main(["verify", str(path)]) == 1


def test_a_damaged_page_of_the_index_spares_the_others(disk, path):
    disk.create_dataset("x", data=np.arange(3000), chunks=1, compression="gzip")
    raw = bytearray(path.read_bytes())
    raw[raw.index(b"FADB") + 100] ^= 1
    path.write_bytes(raw)
    for touch in (lambda: disk["x"][5], lambda: disk["x"].__setitem__(5, 0)):
        with pytest.raises(dn.CorruptDataError, match=r"chunk \(5,\) of .*x\.h5: .*index is damaged"):
            touch()
    assert disk["x"][2000] == 2000 and path.read_bytes() == raw


@plain_and_gzip
def test_a_truncated_file_keeps_its_first_chunks(folder, path, compression):
    array = values((8, 5000), "u2")
    with dn.Cluster(folder / "store", threads=1) as cluster:
        pool = cluster.create_pool("pool")
        dataset = pool.create_dataset("x", data=array, chunks=(1, -1), compression=compression)
        assert_same(dataset[7], array[7])
        size = path.stat().st_size
        dataset.attrs.update(unit="mm", angles=np.arange(100))
        os.truncate(path, size - 1000)
        for handle in (dataset, pool["x"]):
            with pytest.raises(dn.CorruptDataError, match=r"chunk \(7, 0\).*x\.h5.* truncated"):
                handle[7]
            with pytest.raises(dn.CorruptDataError, match="truncated"):
                handle[0] = 0
            assert_same(handle[:7], array[:7])
        assert [found.chunk for found in pool.verify()] == [(7, 0)]
        os.truncate(path, 30)
        assert [found.chunk for found in pool.verify()] == [None]


@plain_and_gzip
def test_a_file_that_is_open_in_h5py(disk, path, compression):
    dataset = disk.create_dataset("x", data=np.arange(6), chunks=2, compression=compression)
    with h5py.File(path):
        dataset[0] = 10
    with h5py.File(path, "r+") as file:
        for write in (lambda: dataset.__setitem__(1, 0), lambda: dataset.attrs.update(a=1)):
            with pytest.raises(dn.ReadOnlyError, match="open for writing in h5py"):
                write()
        assert dataset[:2].tolist() == disk["x"][:2].tolist() == [10, 1]
        file["data"][2] = 20
        file["data"].attrs["by"] = "h5py"
        file["notes"] = np.arange(1000)
    assert dataset[:].tolist() == [10, 1, 20, 3, 4, 5] and dataset.attrs["by"] == "h5py"
    dataset[5] = 50
    with h5py.File(path) as file:
        assert file["data"][:].tolist() == [10, 1, 20, 3, 4, 50] and file["notes"][-1] == 999


@plain_and_gzip
def test_a_dataset_that_h5py_rewrote_in_its_file(disk, path, compression):
    dataset = disk.create_dataset("x", data=np.arange(6), chunks=2, compression=compression)
    with h5py.File(path, "r+") as file:
        del file["data"]
        file.create_dataset("data", data=np.arange(6) * 2, chunks=(3,), compression="lzf")
    assert dataset[:].tolist() == disk["x"][:].tolist() == [0, 2, 4, 6, 8, 10]
    with pytest.raises(dn.ReadOnlyError, match=r"ds\.copy"):
        dataset[0] = 1


@plain_and_gzip
@pytest.mark.parametrize("options", [[], ["-f", "GZIP=1"], ["-l", "CHUNK=3x3"], ["--latest"]], ids=str)
def test_a_repacked_file_reads_and_is_never_damaged(disk, folder, path, compression, options):
    array = values((9, 800), "i4")
    disk.create_dataset("x", data=array, chunks=(4, 300), compression=compression)
    tool("h5repack", *options, path, folder / "repacked.h5")
    os.replace(folder / "repacked.h5", path)
    assert_same(disk["x"][...], array)
    try:
        disk["x"][2] = -1
    except dn.ReadOnlyError as error:
        assert "ds.copy" in str(error)
        assert_same(by_h5py(path), array)
        disk["x"].copy("x", overwrite=True)[2] = -1
    array[2] = -1
    assert_same(by_h5py(path), array)


@pytest.mark.parametrize("what", ["chunk", "attribute"])
@pytest.mark.parametrize("applied", [0, 1, 2])
def test_a_change_that_stops_midway_is_completed(disk, folder, path, monkeypatch, what, applied):
    dataset = disk.create_dataset("x", data=np.arange(6), chunks=2, compression="gzip")

    def stop(sidecar, file, patches, sync):
        for patch in patches[:applied]:
            file.write(patch.offset, patch.new[:-2])
        raise SystemExit

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(redo, "_apply", stop)
        dataset.__setitem__(0, 9) if what == "chunk" else dataset.attrs.update(long="x" * 5000)
    torn, expected = path.read_bytes(), ([9, 1], []) if what == "chunk" else ([0, 1], ["long"])
    with dn.Cluster(folder / "store", mode="r") as reader:
        assert (reader["pool"]["x"][:2].tolist(), list(reader["pool"]["x"].attrs)) in (expected, ([0, 1], []))
    assert path.read_bytes() == torn
    disk["x"]
    with h5py.File(path) as file:
        assert (file["data"][:2].tolist(), list(visible(file["data"].attrs))) == expected


def test_sync_reaches_the_disk_before_the_index_turns(folder, monkeypatch):
    events, apply = [], redo._apply
    with dn.Cluster(folder, sync=True) as cluster:
        dataset = cluster.create_pool("p").create_dataset("x", 4, compression="gzip")
        dataset[1] = 1
        monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.readlink(f"/proc/self/fd/{fd}")[-4:]))
        monkeypatch.setattr(redo, "_apply", lambda *args: (events.append("patch"), apply(*args)))
        dataset[0] = 1
    assert events[:4] == ["x.h5", "lock", "patch", "x.h5"]


@plain_and_gzip
def test_two_jobs_on_one_store(disk, folder, compression):
    old = disk.create_dataset("x", data=np.arange(4), chunks=2, compression=compression)
    with dn.Cluster(folder / "store") as other:
        other["pool"]["x"].apply(lambda block: block * 2)
        assert old[:].tolist() == [0, 1, 2, 3]
        for write in (lambda: old.__setitem__(0, 5), old.clear, old.delete, lambda: old.attrs.update(a=1)):
            with pytest.raises(dn.ReadOnlyError, match="another job has replaced"):
                write()
        new = disk["x"]
        assert new[:].tolist() == [0, 2, 4, 6]
        other["pool"].del_dataset("x")
        with pytest.raises(dn.DatasetNotFoundError, match="has been deleted"):
            new[0] = 5


def test_a_newer_format_is_refused(disk, path):
    disk.create_dataset("x", 3)
    with h5py.File(path, "r+") as file:
        file.attrs["dosna_like_format"] = 6
    with pytest.raises(OSError, match=r"format version 6, but this release reads up to version 5; upgrade"):
        disk["x"]


def test_a_store_of_format_1_stays_readable_and_writable(folder):
    shutil.copytree(ROOT / "tests/data/format-1", folder / "store")
    array = np.full((5, 7), 9, "u2")
    array[:4] = np.arange(28).reshape(4, 7)
    with dn.Cluster(folder / "store") as cluster:
        pool = cluster["pool"]
        assert list(pool) == ["empty", "gzip", "lz4", "paged", "plain", "record", "zstd"]
        for compression in COMPRESSIONS:
            dataset = pool[compression or "plain"]
            assert_same(dataset[...], array)
            assert (dataset.chunks, dataset.fillvalue, dataset.compression) == ((2, 3), 9, compression)
            assert dict(dataset.attrs) == {"unit": "µm", "step": 0.5}
            dataset[4, 6] = 1
            assert dataset[4, 5:].tolist() == [9, 1]
        assert np.flatnonzero(pool["paged"][:]).tolist() == [0, 1024] and pool["paged"].total_chunks == 1025
        assert pool["record"][()].tolist() == (3, b"abc")
        assert (pool["empty"].shape, pool["empty"].chunks, pool["empty"].compression) == (
            (0, 4),
            (1, 2),
            "gzip",
        )
        assert pool.verify() == []


@plain_and_gzip
def test_replaced_and_deleted_versions_free_their_space_at_once(disk, folder, compression):
    def held():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        lines = [*links, *Path("/proc/self/maps").read_text().splitlines()]
        return [line for line in lines if str(folder) in line and "(deleted)" in line]

    gc.disable()
    try:
        dataset = disk.create_dataset("x", data=np.arange(9), chunks=2, compression=compression)
        dataset.apply(abs, blocks=3)
        assert dataset[3] == 3 and not held()
        dataset.delete()
        assert not held()
    finally:
        gc.enable()


@pytest.mark.parametrize("most", [3, 5, None])
def test_short_writes_are_continued(tmp_path, monkeypatch, most):
    write, buffers = os.pwritev, [bytes([n % 251]) * (n % 6) for n in range(1500)]
    if most:
        monkeypatch.setattr(os, "pwritev", lambda fd, views, at: write(fd, [b"".join(views)[:most]], at))
    with Descriptor(str(tmp_path / "file"), os.O_WRONLY | os.O_CREAT) as file:
        file.write(2, *buffers)
    assert (tmp_path / "file").read_bytes() == b"\0\0" + b"".join(buffers)
