"""Clusters, pools and datasets as users handle them. The conformance suite has the rest."""

import multiprocessing
import operator
import pickle

import h5py
import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.base.grid import MIB
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import on_root

collective = pytest.mark.collective


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def test_properties(pool):
    dataset = pool.create_dataset("x", (10, 6, 4), chunks=(4, -1, 99), fillvalue=2, compression="zstd")
    assert (dataset.name, dataset.shape, dataset.ndim, len(dataset)) == ("x", (10, 6, 4), 3, 10)
    assert (dataset.size, dataset.nbytes, dataset.dtype, dataset.fillvalue) == (240, 960, np.float32, 2)
    assert dataset.chunks == dataset.chunk_size == (4, 6, 4)
    assert (dataset.chunk_grid, dataset.total_chunks, dataset.compression) == ((3, 1, 1), 3, "zstd")
    assert [row.shape for row in dataset] == [(6, 4)] * 10


@pytest.mark.parametrize("shape", [(10**7,), (5000, 300), (900, 64, 64), (4, 3000, 2000)], ids=str)
def test_default_chunks_hold_about_a_mebibyte_of_whole_rows(disk, shape):
    chunks = disk.create_dataset("x", shape).chunks
    assert MIB / 2 <= 4 * np.prod(chunks) <= MIB
    assert len(shape) == 1 or chunks[-1] == shape[-1]


@collective
@pytest.mark.parametrize("name", ["", ".hidden", "a/b", "..", "a\\b", "a\0", "x" * 300], ids=ascii)
def test_bad_names(disk, folder, name):
    with pytest.raises(ValueError, match="name"):
        disk.create_dataset(name, 3)
    with dn.Cluster(folder / "store") as cluster, pytest.raises(ValueError, match="name"):
        cluster.create_pool(name)
    assert name not in disk
    assert [path.name for path in folder.rglob("*")] == ["store", "pool"]


def test_the_longest_name_can_be_written(disk):
    dataset = disk.create_dataset("é" * 126, 3, compression="gzip")
    dataset[1] = 5
    assert disk.cleanup() == [] and disk["é" * 126][:].tolist() == [0, 5, 0]


@collective
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, TypeError, "needs a shape or data"),
        ({"shape": (-1, 2)}, ValueError, "at least 0, not -1"),
        ({"shape": (2.5,)}, TypeError, "must be an integer"),
        ({"shape": (1 << 40,) * 2}, ValueError, "too large"),
        ({"shape": (4, 4), "chunks": (2,)}, ValueError, "1 entries, but there are 2 axes"),
        ({"shape": (4, 4), "chunks": (0, 2)}, ValueError, "positive lengths"),
        ({"shape": (1 << 16,) * 2, "chunks": -1}, ValueError, "under 2 GiB"),
        ({"shape": 4, "dtype": object}, TypeError, "cannot store the type object"),
        ({"data": ["text"]}, TypeError, "encode text as bytes"),
        ({"shape": 4, "dtype": "u1", "fillvalue": 256}, ValueError, "not a value of type uint8"),
        ({"shape": 4, "dtype": "i4", "fillvalue": np.nan}, ValueError, "not a value of type int32"),
        ({"shape": 4, "compression": "zip"}, ValueError, "'gzip', 'zstd', 'lz4', not 'zip'"),
        ({"shape": 4, "compression": "gzip", "compression_opts": 10}, ValueError, "from 0 to 9"),
        ({"shape": 4, "compression_opts": 1}, ValueError, "needs a compression"),
        ({"shape": 4, "data": [1, 2]}, ValueError, r"data has shape \(2,\)"),
        ({"data": [1], "root": 9}, ValueError, "root=9 is not a rank"),
        ({"data": np.ma.masked_all(2)}, TypeError, "lose its mask"),
    ],
)
def test_bad_arguments_change_nothing(pool, options, error, words):
    pool.create_dataset("x", data=[7])
    with pytest.raises(error, match=words):
        pool.create_dataset("x", overwrite=True, **options)
    assert pool["x"][:].tolist() == [7] and pool.cleanup() == []


@collective
def test_bad_clusters(folder):
    with pytest.raises(ValueError, match="did you mean 'hdf5'"):
        dn.Cluster(folder, backend="hdf")
    with pytest.raises(ValueError, match="mode must be one of 'a', 'r'"):
        dn.Cluster(folder, mode="w")
    with pytest.raises(TypeError, match="stripes"):
        dn.Cluster(folder, stripes=4)
    with pytest.raises(FileNotFoundError, match="no store at"):
        dn.Cluster(folder / "absent", mode="r")
    assert not any(folder.iterdir())


@collective
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_reading_and_refused_writes_change_nothing_on_disk(disk, folder, compression):
    disk.create_dataset("x", (6, 6), chunks=2, compression=compression)
    before = snapshot(folder)
    assert disk["x"][...].sum() == disk["x"].sum() == 0
    with dn.Cluster(folder / "store", mode="r") as cluster:
        pool = cluster["pool"]
        dataset = pool["x"]
        for write in (
            lambda: cluster.create_pool("new"),
            lambda: cluster.del_pool("pool"),
            lambda: pool.create_dataset("new", 1),
            lambda: pool.del_dataset("x"),
            lambda: dataset.__setitem__(0, 1),
            lambda: dataset.attrs.update(a=1),
            lambda: dataset.load(np.ones((6, 6))),
            lambda: dataset.apply(abs),
            lambda: dataset.copy("new"),
            dataset.clear,
            dataset.delete,
            pool.cleanup,
        ):
            with pytest.raises(dn.ReadOnlyError, match="mode='r'"):
                write()
    assert snapshot(folder) == before


@collective
def test_a_pool_with_other_files_is_not_deleted(disk, folder):
    disk.create_dataset("x", data=[1])
    on_root(lambda: h5py.File(folder / "store/pool/mine.h5", "w").close())
    with dn.Cluster(folder / "store") as cluster:
        with pytest.raises(OSError, match=r"not its datasets: 'mine\.h5'"):
            cluster.del_pool("pool")
        assert list(cluster["pool"]) == ["x"] and (folder / "store/pool/mine.h5").exists()
        with pytest.raises(dn.AlreadyExistsError):
            disk.create_dataset("mine", 1)


@collective
@pytest.mark.parametrize("blocks", [None, (4, -1), 100])
def test_regions_cover_the_dataset_once(pool, blocks):
    dataset, counts = pool.create_dataset("x", (9, 5), "i4", chunks=(2, 3)), np.zeros((9, 5), int)
    for region in dataset.regions(blocks):
        dataset[region] = dataset[region] + 1
        counts[region] += 1
    assert (sum(from_all_ranks(counts)) == 1).all() and (dataset[...] == 1).all()


@collective
def test_data_is_read_once_to_store_it_and_once_by_each_rank_to_compare_it(pool):
    array, cells = values((64, 256, 256), "f4"), []

    class Watched:
        shape, dtype = array.shape, array.dtype

        def __getitem__(self, region):
            cells.append(array[region].size)
            return array[region]

    assert_same(pool.create_dataset("x", data=Watched())[...], array)
    shares = from_all_ranks(sum(cells))
    compared = array.size * (dn.mpi_size() > 1)  # Nothing else shows that the ranks have the same array.
    assert sum(shares) == array.size + compared * dn.mpi_size()


@pytest.mark.mpi(min_size=2)
def test_arrays_that_differ_between_ranks(pool):
    own = np.full((50, 50), dn.mpi_rank())
    with pytest.raises(ValueError, match="root="):
        pool.create_dataset("x", data=own)
    with pytest.raises(TypeError, match="root="):
        pool.create_dataset("x", data=own if dn.mpi_is_root() else None)
    dataset = pool.create_dataset("x", data=own if dn.mpi_rank() == 1 else None, root=1, chunks=8)
    with pytest.raises(ValueError, match="root="):
        dataset.load(own)
    with pytest.raises(ValueError, match="different inputs"):
        dataset.map(np.add, "y", inputs=[own])
    assert (dataset[...] == 1).all() and list(pool) == ["x"]


@collective
def test_load_converts_and_checks_the_shape(pool):
    dataset = pool.create_dataset("x", (2, 2), "f4", chunks=1)
    dataset.load([[1, 2], [3, 4]])
    with pytest.raises(ValueError, match=r"data has shape \(4,\), but 'x' has shape \(2, 2\)"):
        dataset.load(np.zeros(4))
    dataset.load(dataset.transpose())
    assert_same(dataset[...], np.array([[1, 3], [2, 4]], "f4"))


@collective
@pytest.mark.parametrize(
    "value",
    ["", "µm", b"raw", True, 1 << 40, 2j, np.float32(1.5), ["a", "bé"], np.eye(2), [], np.arange(50_000)],
    ids=lambda value: repr(value)[:12],
)
def test_attribute_values_come_back_alike(pool, value):
    dataset = pool.create_dataset("x", data=[1, 2], compression="gzip")
    dataset.attrs["a name"] = value
    for found in (pool["x"].attrs["a name"], dataset.copy("y").attrs["a name"]):
        np.testing.assert_array_equal(found, value)
        assert isinstance(found, str) == isinstance(value, str)


@collective
def test_bad_attributes(pool):
    attrs = pool.create_dataset("x", 2).attrs
    for value in (None, {"a": 1}, object()):
        with pytest.raises(TypeError, match="attribute 'bad' cannot hold"):
            attrs.update(good=1, bad=value)
    with pytest.raises(KeyError, match="no attribute 'good'"):
        del attrs["good"]
    assert dict(attrs) == {}


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_read_pickled_datasets(disk, folder, method):
    array = values((6, 4), "i4")
    np.save(folder / "a.npy", array)
    plain, packed = (disk.create_dataset(str(c), data=array, chunks=2, compression=c) for c in (None, "gzip"))
    datasets = [plain, packed, dn.open(folder / "a.npy"), packed.transpose().lazy[...].transpose()]
    with multiprocessing.get_context(method).Pool(1) as workers:
        for found in workers.starmap(operator.getitem, [(dataset, np.s_[1:]) for dataset in datasets]):
            assert_same(found, array[1:])


def test_a_memory_dataset_says_why_it_cannot_be_pickled():
    with (
        dn.Cluster("m", backend="memory") as cluster,
        pytest.raises(TypeError, match="copy it to an hdf5 pool"),
    ):
        pickle.dumps(cluster.create_pool("p").create_dataset("x", 1))


@collective
def test_the_memory_backend_refuses_what_cannot_fit():
    with dn.Cluster("m", backend="memory") as cluster:
        pool = cluster.create_pool("p")
        with pytest.raises(MemoryError, match="use the hdf5 backend"):
            pool.create_dataset("x", (1 << 22, 1 << 22))
        assert pool.create_dataset("x", 3).sum() == 0


def test_a_million_chunks_cost_no_work_per_chunk(disk, folder):
    for compression in (None, "gzip"):
        options = {"chunks": 4, "compression": compression, "overwrite": True}
        disk.create_dataset("x", (400, 400, 400), **options)[399, 0, 200] = 5
        assert disk["x"][399, 0, 199:202].tolist() == [0, 5, 0] and disk["x"].total_chunks == 10**6
        assert (folder / "store/pool/x.h5").stat().st_blocks * 512 < 20 * MIB


@pytest.mark.collective
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_rename(pool, compression):
    old = pool.create_dataset("old", data=[1, 2, 3], compression=compression)
    other, view = pool.create_dataset("other", data=[9]), old.expr + 1
    old.attrs["unit"] = "mm"
    on_root(lambda: old.__setitem__(0, 5))
    pool.rename("old", "new")
    assert list(pool) == ["new", "other"] and old.name == view.name == "new"
    on_root(lambda: old.__setitem__(1, 6))
    assert pool["new"][:].tolist() == [5, 6, 3] and view[1] == 7
    with pytest.raises(dn.AlreadyExistsError, match="overwrite=True"):
        pool.rename("new", "other")
    with pytest.raises(dn.DatasetNotFoundError, match="did you mean 'new'"):
        pool.rename("neww", "x")
    with pytest.raises(ValueError, match="cannot name"):
        pool.rename("new", "../x")
    pool.rename("new", "new")
    pool.rename("new", "other", overwrite=True)
    assert list(pool) == ["other"] and other[:].tolist() == [5, 6, 3] and dict(other.attrs) == {"unit": "mm"}
    old.apply(np.negative)
    assert other[0] == -5 and pool.cleanup() == []


@pytest.mark.collective
def test_large_chunks_with_short_rows(pool):
    """The memory backend keeps each of these in one piece."""
    model = np.random.default_rng(0).random((60, 62, 120), "f4")
    x = pool.create_dataset("x", data=model, chunks=(32, 32, 64))
    for index in (np.s_[5:40, 30:33], np.s_[::3, [1, 40], 7], model > 0.999):
        model[index] = -1
        if dn.mpi_is_root():
            x[index] = -1
    dn.mpi_barrier()
    for index in (..., np.s_[31:33, 4, 60:70], np.s_[59, 61, 119], np.s_[[3, 50], ::7]):
        np.testing.assert_array_equal(x[index], model[index])
    smooth = ndimage.gaussian_filter(x, "y", 1)
    np.testing.assert_allclose(smooth[...], scipy.ndimage.gaussian_filter(model, 1), atol=1e-6)


def test_a_name_cannot_steer_the_terminal(pool):
    x = pool.create_dataset("a\x1b[2J\nb", data=[1])
    for shown in map(repr, (x, x.expr + 1, x.lazy[:1], pool)):
        assert shown.isprintable() and r"a\x1b[2J\nb" in shown
