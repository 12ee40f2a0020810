"""Data that the page cache cannot hold: what the disk moves, what is read ahead, and chunks in strips."""

import os
import resource
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._execute import read_ahead
from dosna_like._plan import stages
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import MIB
from dosna_like.formats.hdf5.checksums import checksum_of_zeros, contribution
from dosna_like.formats.hdf5.writer import ChunkWriter
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.testing._examples import assert_same, values
from tests.support import from_all_ranks, on_root


@pytest.fixture(autouse=True)
def large_files(monkeypatch):
    monkeypatch.setattr(File, "is_large", True)


def from_the_disk(path, action):
    """The result, and the bytes that the disk read for it."""
    with Descriptor(str(path)) as file:
        file.sync()
        file.drop_cache()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    result = action()
    if not (blocks := resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before):
        pytest.skip("this file system does not count its reads")
    return result, 512 * blocks


def test_scattered_reads_take_little_more_from_the_disk_than_they_need(tmp_path):
    array, pool = values((1024, 128, 128), "u2"), dn.Cluster(tmp_path).create_pool("p")
    x, rows = pool.create_dataset("x", data=array), np.random.default_rng(0).permutation(1024)[:128]

    def batches():
        return np.concatenate([batch["x"].copy() for batch in dn.Loader({"x": x.lazy[::8]}, 32)])

    for index, read in [(rows, None), (np.s_[::8], batches), (np.s_[100:900:5, 9:], None)]:
        found, nbytes = from_the_disk(tmp_path / "p/x.h5", read or (lambda: x[index]))  # noqa: B023
        assert_same(found, array[index])
        assert nbytes < 1.4 * found.nbytes


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (lambda x: x.sum(), lambda a: a.sum()),
        (lambda x: x.median(axis=0), lambda a: np.median(a, 0)),
        (lambda x: x.copy("y", chunks=(-1, 1, -1))[:, 9], lambda a: a[:, 9]),
        (lambda x: ndimage.maximum_filter(x, (41, 1, 1), name="y")[20], lambda a: a[:41].max(0)),
    ],
    ids=["blocks", "columns", "sinograms", "sweep"],
)
def test_all_of_the_input_is_read_ahead_in_long_runs(tmp_path, monkeypatch, job, expected):
    array = np.broadcast_to(values((96, 256, 1), "u2"), (96, 256, 1024))
    pool, runs = dn.Cluster(tmp_path, sync=False, threads=1, memory="64MiB").create_pool("p"), []
    x = pool.create_dataset("x", data=array, chunks=(1, -1, -1))
    monkeypatch.setattr(read_ahead.ReadAhead, "_is_needed", lambda _: True)
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 12 * MIB)
    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", lambda _, task, *given: task(*given))
    monkeypatch.setattr("dosna_like.formats.unmapped.RawTiles.announce", lambda *_: None)
    monkeypatch.setattr(Descriptor, "read_ahead", lambda _, own: runs.extend(own))
    assert_same(np.asarray(job(x)), np.asarray(expected(array)))
    offsets, lengths = np.array(sorted(set(runs))).T
    assert (np.maximum.accumulate(offsets + lengths)[:-1] >= offsets[1:]).all()
    assert (offsets + lengths).max() - offsets[0] == array.nbytes and np.median(lengths) >= 64 * 1024


@pytest.mark.parametrize("kind", ["hdf5", "zarr", "own.h5", "own.tif", "own.npy", "joined"])
def test_every_format_reads_ahead_what_a_region_needs(tmp_path, monkeypatch, kind):
    array, lengths = np.random.default_rng(0).integers(0, 1 << 16, (8, 64, 512), "u2"), []
    pool = dn.Cluster(tmp_path / "s", backend="zarr" if kind == "zarr" else "hdf5", sync=False).create_pool(
        "p"
    )
    x = pool.create_dataset("x", data=array, chunks=(1, -1, -1), compression="lz4")
    if kind == "joined":
        for number, frame in enumerate(array):
            np.save(tmp_path / f"{number}.npy", frame)
        x = dn.open(sorted(tmp_path.glob("*.npy")))
    elif kind.startswith("own"):
        x.export(tmp_path / kind)
        x = dn.open(tmp_path / kind)
    monkeypatch.setattr(Descriptor, "read_ahead", lambda _, runs: lengths.extend(n for _, n in runs))
    x._slot.get().read_ahead((slice(2, 5), slice(0, 64), slice(0, 512)))
    assert sum(lengths) == pytest.approx(array[2:5].nbytes, rel=0.05)


def test_plans_for_frames_need_no_scratch_and_reductions_take_deep_blocks(tmp_path):
    pool = dn.Cluster(tmp_path, threads=1).create_pool("p")
    x = pool.create_dataset("x", (512, 2048, 2048), "u2", chunks=(1, -1, -1))
    smooth = ndimage.gaussian_filter(ndimage.median_filter(x, 3), 2)
    for e in (ndimage.gaussian_gradient_magnitude(smooth, 1) > 12, ndimage.gaussian_filter(x, 2, dtype="u2")):
        for memory in (370 * MIB, 400 * MIB):
            plan = e.explain(ranks=2, memory=memory)
            assert plan.bytes_scratch == 0 and plan.bytes_read < 1.1 * x.nbytes and plan.memory < memory
    cubes = pool.create_dataset("cubes", x.shape, "u2", chunks=64)
    assert "sweep" in ndimage.gaussian_filter(cubes, 2).explain(ranks=2, memory="400MiB").passes[0].work
    turned = ndimage.rotate(x, 30, order=1)
    assert turned.explain(ranks=2, memory="400MiB").bytes_scratch == 0
    assert turned.explain(ranks=2, memory="400MiB", compression="zstd").bytes_scratch == turned.nbytes
    assert scan_blocks(x._slot.get(), (0,)) == (32, 64, 2048)


@given(st.binary(max_size=300), st.lists(st.integers(0, 300)))
def test_the_checksum_of_a_chunk_follows_from_those_of_its_runs(chunk, cuts):
    edges, total = (
        sorted({0, len(chunk), *(min(cut, len(chunk)) for cut in cuts)}),
        checksum_of_zeros(len(chunk)),
    )
    for start, stop in zip(edges, edges[1:]):  # noqa: B905, RUF007
        total ^= contribution(np.frombuffer(chunk[start:stop], np.uint8), len(chunk) - stop)
    assert total == zlib.crc32(chunk)


@pytest.mark.collective
@pytest.mark.parametrize(
    ("chunks", "blocks", "fillvalue"), [((1, -1, -1), (3, 8, -1), 0), ((2, 50, 23), (3, 13, 23), 7)]
)
def test_chunks_that_are_written_in_strips_are_whole_and_checked(
    folder, disk, monkeypatch, chunks, blocks, fillvalue
):
    array, strips, write = values((7, 96, 40), "f8"), [], ChunkWriter._write_strips
    x, expected, path = disk.create_dataset("x", data=array), -array, folder / "store/pool/y.h5"
    monkeypatch.setattr(stages, "_LONG_RUN", 2560)
    monkeypatch.setattr(ChunkWriter, "_write_strips", lambda *given: strips.append(1) or write(*given))
    y = x.map(np.negative, "y", blocks=blocks, chunks=chunks, fillvalue=fillvalue)
    assert sum(from_all_ranks(len(strips))) > 30
    assert_same(y[...], expected)
    assert y._slot.get().check_stored(tuple(map(slice, (0, 0, 0), y.shape))) == 0

    def damage():
        with h5py.File(path, locking=False) as file:
            assert_same(file["data"][...], expected)
            address = file["data"].id.get_chunk_info(5).byte_offset
        with Descriptor(str(path), os.O_RDWR) as file:
            file.write(address + 9, b"damage")

    on_root(damage)
    ((name, _, message),) = disk.verify()
    assert name == "y" and "checksum" in message
