"""Hand-offs to other libraries, and what objects say of themselves."""

import dask.array
import numpy as np
import pytest
import xarray

import dosna_like as dn
from dosna_like.testing._examples import assert_same, values

ARRAY = values((6, 5), "f8")


def test_numpy(pool):
    dataset = pool.create_dataset("x", data=ARRAY, chunks=2)
    assert_same(np.asarray(dataset), ARRAY)
    assert_same(np.sqrt(dataset)[...], np.sqrt(ARRAY))
    assert np.asarray(dataset, "f4").dtype == np.float32


def test_dask_reads_by_chunk_and_stores(pool):
    dataset = pool.create_dataset("x", data=ARRAY, chunks=2, compression="gzip")
    lazy = dask.array.from_array(dataset, chunks=dataset.chunks)
    assert_same((lazy + 1).compute(), ARRAY + 1)
    assert_same(dask.array.from_array(dataset + 1).compute(), ARRAY + 1)
    assert dask.array.from_array(dataset).sum().compute() == ARRAY.sum()
    dask.array.store((lazy * 2).rechunk(3), target := dataset.clone("y"), lock=False)
    assert_same(target[...], ARRAY * 2)


def test_xarray(pool):
    labelled = xarray.DataArray(pool.create_dataset("x", data=ARRAY, chunks=2), dims=("y", "x"))
    assert_same(labelled.isel(y=[4, 1]).mean("x").values, ARRAY[[4, 1]].mean(1))


def test_reprs():
    with dn.Cluster("demo", backend="memory") as cluster:
        pool = cluster.create_pool("p")
        dataset = pool.create_dataset("<x>", (4, 1024), chunks=(2, -1), compression="lz4")
        table = dn.Table(pool)
        facts = "shape (4, 1024), dtype float32, chunks (2, 1024), compression lz4, 16.0 KiB"
        assert [repr(each) for each in (cluster, pool, dataset, table, dn.Ragged([1.0], [0, 0, 1]))] == [
            "<Cluster 'demo' (memory): pools ['p']>",
            "<Pool 'p': datasets ['<x>']>",
            f"<Dataset '<x>': {facts}>",
            "<Table: 4 rows; columns '<x>'>",
            "<Ragged: 2 rows of var * float64, 1 values>",
        ]
        assert repr(dn.Loader(table, 2)).startswith("<Loader: 4 rows in batches of 2")
        for each in (pool, dataset, table):
            assert "&lt;x&gt;" in each._repr_html_() and "<x>" not in each._repr_html_()
    assert all("closed" in repr(each) for each in (cluster, pool, dataset))


def test_comparing_with_a_number_is_no_silent_false():
    dataset = dn.asdataset(np.arange(3))
    assert dataset[dataset == 1].tolist() == [1]
    with pytest.raises(TypeError, match="no truth value"):
        bool(dataset == 1)
    assert dataset in {dataset} and dataset in [dataset]
