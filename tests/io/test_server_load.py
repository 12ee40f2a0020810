"""What a job asks of a file server, counted in system calls and bytes.

`scripts/test-cluster` runs these with a client for each rank. Elsewhere the folder is only treated as remote.
"""

import collections
import contextlib
import itertools
import json
import os
import time
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read zstd and lz4)
import numpy as np
import pytest

import dosna_like as dn
from dosna_like._comm import group_of
from dosna_like.formats.hdf5 import writer
from dosna_like.io import coherence
from dosna_like.io.coherence import moments, mounts
from dosna_like.io.descriptor import Descriptor
from dosna_like.testing._examples import assert_same
from dosna_like.testing._lockstep import from_all_ranks
from tests.io.test_network import own_barrier, remote  # noqa: F401 (a fixture)
from tests.support import on_root

pytestmark = pytest.mark.collective
several = pytest.mark.mpi(min_size=2)
RANK, SIZE = dn.mpi_rank(), dn.mpi_size()
CHANGES = ["replaced", "linked", "moved", "rewritten", "made"]


@pytest.fixture
def counting(folder, monkeypatch):
    """Gives a block that counts this rank's calls. No answer of the server runs out meanwhile."""
    if mounts.client_of(str(folder)) is mounts.Client.OTHER:
        pytest.skip("only a sync and a listing are known to pass this client's cache")
    monkeypatch.setattr(moments, "PATIENCE", 100)

    @contextlib.contextmanager
    def block():
        calls, counts = [], collections.Counter()

        def counted(name, call):
            def noted(first, *rest, **options):
                if isinstance(first, int) or str(first).startswith(str(folder)):
                    calls.append(name)
                return call(first, *rest, **options)

            return noted

        with monkeypatch.context() as patch:
            for name in ("open", "listdir", "scandir", "fsync", "preadv"):
                patch.setattr(os, name, counted(name.replace("scandir", "listdir"), getattr(os, name)))
            yield counts
        counts.update(calls)

    return block


def users_zarr(path, rows, present, separator=".", cells=4):
    """Zarr 2, last changed long ago, with a chunk for each row. A row that is present holds its number."""

    def write():
        path.mkdir()
        array = {"shape": [rows, cells], "chunks": [1, cells], "dtype": "<i4", "fill_value": -1, "order": "C"}
        rest = {"zarr_format": 2, "compressor": None, "filters": None, "dimension_separator": separator}
        (path / ".zarray").write_text(json.dumps(array | rest))
        for row in present:
            (chunk := path / f"{row}{separator}0").parent.mkdir(exist_ok=True)
            chunk.write_bytes(np.full(cells, row, "<i4").tobytes())
            os.utime(chunk.parent, (0, 0))
        os.utime(path, (0, 0))

    on_root(write)
    return path


@pytest.mark.parametrize("separator", "./")
def test_a_users_zarr_costs_one_open_for_each_chunk(folder, counting, separator):
    path = users_zarr(folder / "a.zarr", 100, range(100), separator)
    with counting() as calls:
        x = dn.open(path)
        assert [x[row, 0] for row in range(8)] == [*range(8)]
    assert not calls["listdir"] and calls["open"] < 20
    with counting() as calls:
        assert x[8:].sum() == 4 * sum(range(8, 100))
    assert 92 <= calls["open"] <= 95 and not calls["listdir"] and calls["fsync"] <= 1


def test_a_second_pass_over_a_users_zarr_is_fresh_and_lists_at_most_once(folder, counting):
    x = dn.open(path := users_zarr(folder / "a.zarr", 100, range(100)))
    assert x[:].max() == 99
    own_barrier()
    if RANK == 0:
        (path / "90.0").write_bytes(np.full(4, 1000, "<i4").tobytes())
        coherence.flush_path(str(path / "90.0"))
    dn.mpi_barrier()
    with counting() as calls:
        assert x[:].max() == 1000
    assert calls["listdir"] <= 1 and calls["fsync"] <= 20


@pytest.mark.parametrize("separator", "./")
def test_one_listing_answers_for_all_absent_chunks(folder, counting, separator):
    x = dn.open(users_zarr(folder / "a.zarr", 100, [7], separator))
    with counting() as calls:
        assert [x[row, 0] for row in range(100)] == [7 if row == 7 else -1 for row in range(100)]
    assert calls["listdir"] == 1 and calls["fsync"] <= 1


def test_a_listing_that_outlasts_its_answer_is_not_repeated_for_each_chunk(folder, counting, monkeypatch):
    x, listdir = dn.open(users_zarr(folder / "a.zarr", 8, [])), os.listdir
    monkeypatch.setattr(moments, "PATIENCE", 0.01)
    monkeypatch.setattr(os, "listdir", lambda path: time.sleep(0.2) or listdir(path))
    with counting() as calls:
        assert [x[row, 0] for row in range(8)] == [-1] * 8
    monkeypatch.setattr(os, "listdir", listdir)
    assert calls["listdir"] == 1


@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_reads_of_a_writable_cluster_cost_no_sync_and_no_listing(folder, counting, backend, compression):
    data = np.random.default_rng(0).random((10, 2000))
    with dn.Cluster(folder / "store", backend=backend) as cluster:
        x = cluster.create_pool("p").create_dataset("x", data=data, chunks=(1, -1), compression=compression)
        on_root(lambda: [os.utime(path, (0, 0)) for path, _, _ in os.walk(folder / "store/p/x")])
        time.sleep(0.06 * (backend == "zarr"))  # GlusterFS's client keeps the earlier times.
        assert x[0, 0] == data[0, 0]  # This opens the sidecar.
        with counting() as calls:
            assert all(x[n % 10, n] == data[n % 10, n] for n in range(500))
            assert x.max() == data.max()
    assert not calls["fsync"] and not calls["listdir"]


@pytest.mark.parametrize("cells", [10, 100_000])
@pytest.mark.parametrize("change", CHANGES)
def test_a_users_zarr_is_fresh_after_a_collective_call(folder, change, cells):
    path = users_zarr(folder / "a.zarr", 4, [] if change == "made" else range(4), cells=cells)
    x = dn.open(path)

    def write(row):
        chunk, new = path / f"{row}.0", path / "new"
        if change == "linked":  # As a backup does, which keeps the old file alive.
            os.link(chunk, folder / f"backup{row}")
        if change == "moved":
            chunk.rename(folder / f"backup{row}")
        (chunk if change == "rewritten" else new).write_bytes(np.full(cells, 9, "<i4").tobytes())
        if change != "rewritten":
            new.rename(chunk)
        coherence.flush_path(str(chunk))

    for row in range(4):
        assert x[row, 0] == (-1 if change == "made" else row)
        own_barrier()
        if row % SIZE == RANK:
            write(row)
        dn.mpi_barrier()
        assert x[row, 0] == 9


@pytest.mark.parametrize("cells", [10, 100_000])
def test_a_stores_zarr_is_fresh_after_any_barrier(folder, cells):
    """Half of the time, the old file lives on because it is open."""
    with dn.Cluster(folder / "store", backend="zarr") as cluster:
        x = cluster.create_pool("p").create_dataset("x", (2, cells), "i4", chunks=(1, -1))
        for value in range(1, 13):
            with contextlib.ExitStack() as held:
                assert x[1, 3] == value - 1
                if value > 6:
                    held.enter_context(coherence.open_current(f"{x.url}/c/1/0"))
                own_barrier()
                if value % SIZE == RANK:
                    x[1, 3] = value
                own_barrier()
                assert x[1, 3] == value
                own_barrier()


@pytest.mark.parametrize(("compression", "most"), [(None, 3), ("zstd", 5)])
def test_a_tiny_change_lists_once_and_reads_no_page_twice(disk, folder, counting, compression, most):
    x = disk.create_dataset("x", data=range(100), chunks=10, compression=compression)
    log = disk.create_dataset("log", 0, "i8", chunks=100, maxshape=(None,), compression=compression)
    listings = 1 if mounts.client_of(str(folder)) is mounts.Client.KERNEL else 3
    for change in (lambda: x.__setitem__(3, 1), lambda: log.append([1])) if RANK == 0 else ():
        change()
        with counting() as calls:
            change()
        assert 1 <= calls["listdir"] <= listings and 1 <= calls["preadv"] <= most


@several
@pytest.mark.parametrize("how", ["copy", "resumable", "export"])
def test_compressed_output_crosses_the_network_once(disk, folder, monkeypatch, how):
    """The first rank has little to write, and the others much more than they hold back."""
    data = np.zeros((96, 60_000), "u1")
    data[24:] = np.random.default_rng(0).integers(256, size=(72, 60_000))
    source = disk.create_dataset("source", data=data, chunks=(1, -1), compression="lz4")
    spans, write = [], Descriptor.write

    def noted(file, offset, *buffers):
        spans.append((Path(file.path).stem in ("data", "output"), offset, sum(map(len, buffers))))
        write(file, offset, *buffers)

    monkeypatch.setattr(writer, "_MOST_HELD", 1 << 19)
    monkeypatch.setattr(Descriptor, "write", noted)
    if how == "export":
        source.export(path := folder / "x.h5")
    else:
        path = folder / "store/pool/x.h5"
        source.copy("x", resume=how == "resumable")
    with h5py.File(path) as file:
        assert_same(file["data"][...], data)
        stored = file["data"].id.get_storage_size()
    assert stored < sum(from_all_ranks(sum(size for _, _, size in spans))) < 1.01 * stored
    assert path.stat().st_size < 1.2 * stored + SIZE * coherence.PAGE
    ends = ((at, at + size - 1) for is_data, at, size in spans if is_data and size)
    pages = {page for at, last in ends for page in range(at // coherence.PAGE, last // coherence.PAGE + 1)}
    written = [page for each in from_all_ranks(pages) for page in each]
    assert len(written) == len(set(written))


@contextlib.contextmanager
def extents_in(folder):
    on_root(lambda: (folder / "file").write_bytes(b"head"))
    with group_of().collective("claim"), coherence.open_current(str(folder / "file")) as file:
        yield coherence.Extents(file, group_of())


@several
def test_ranks_claim_different_extents(folder):
    with extents_in(folder) as extents:
        mine = [extents.claim(1 + 30_000 * n) for n in range(40)]
        last = extents.claim_last(10)
    claims = sorted(itertools.chain.from_iterable(from_all_ranks(mine)))
    assert [start for start, _ in claims] == [coherence.PAGE] + [stop for _, stop in claims[:-1]]
    assert last == claims[-1][1] + 10 * RANK


def test_a_job_that_resumes_leaves_the_earlier_claims_alone(folder):
    with extents_in(folder) as extents:
        end = max(from_all_ranks(extents.claim(1_000_000)[1]))
    with extents_in(folder) as extents:
        assert extents.claim(1)[0] >= end


@several
def test_extents_that_overlap_are_an_error(folder, monkeypatch):
    with pytest.raises(OSError, match="let two hosts rename one file"), extents_in(folder) as extents:
        monkeypatch.setattr(os, "rename", lambda old, new: None)
        extents.claim(1)
        extents.claim_last(0)


@several
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_each_rank_indexes_its_own_chunks(disk, folder, monkeypatch, compression, local):
    if local:
        monkeypatch.setattr(mounts, "_served", ())
    data, left, complete = np.arange(8192 * SIZE + 5, dtype="i4"), [], writer.ChunkWriter._complete

    def noted(self, ends, records, strips):
        left.extend(map(len, records))
        complete(self, ends, records, strips)

    monkeypatch.setattr(writer.ChunkWriter, "_complete", noted)
    how = {"chunks": 1, "blocks": 2048, "compression": compression}
    x = disk.generate("x", data.shape, data.dtype, lambda region: data[region], **how)
    assert sum(left) == (0 if RANK else 5)
    with h5py.File(folder / "store/pool/x.h5") as file:
        assert_same(file["data"][::97], data[::97])
    if not compression:  # Every chunk has its checksum.
        assert x._slot.get().check_stored((slice(0, len(data)),)) == 0
