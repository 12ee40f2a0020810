"""Reads and writes give NumPy's result, shape and error, on every kind of source."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like.io.coherence import mounts
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, values
from tests.support import given_on_all_ranks


@st.composite
def indexed_layouts(draw):
    shape = draw(_examples.shapes())
    options = {"chunks": draw(_examples.tiles(shape)), "compression": draw(st.sampled_from([None, "lz4"]))}
    indices = draw(st.lists(_examples.indices(shape), min_size=4, max_size=4))
    return values(shape, draw(st.sampled_from(_examples.TYPES))), options, indices


class Sliceable:
    """An array that gives no more than slicing, so that every read goes by region."""

    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __getitem__(self, region):
        assert all(isinstance(part, slice) and part.step is None for part in region)
        return self._array[region]


@given(indexed_layouts())
@settings(max_examples=4 * settings.default.max_examples)
def test_reads_by_region(example):
    array, options, indices = example
    dataset = dn.asdataset(Sliceable(array), chunks=options["chunks"])
    for index in indices:
        expected = outcome(lambda: array[index])  # noqa: B023
        assert_same(outcome(lambda: dataset[index]), expected)  # noqa: B023
        if isinstance(expected, np.ndarray):
            out = np.zeros((*expected.shape, 2), array.dtype)[..., 0]
            assert dataset.read(index, out) is out
            assert_same(out, expected)


def check_writes(pool, example):
    array, options, indices = example
    array, dataset = array.copy(), pool.create_dataset("x", data=array, overwrite=True, **options)
    for seed, index in enumerate(indices, 1):
        selected = outcome(lambda: array[index])  # noqa: B023
        assert_same(outcome(lambda: dataset[index]), selected)  # noqa: B023
        shape = () if isinstance(selected, type) else selected.shape
        shapes = [shape, shape[1:], (1, *shape), (*shape, 2)]
        # With a bad value as well as a bad index, either error would be right.
        value = values(
            () if isinstance(selected, type) else shapes[(seed + array.size) % 4], array.dtype, seed
        )
        expected = outcome(lambda: array.__setitem__(index, value))  # noqa: B023
        dn.mpi_barrier()
        if dn.mpi_rank() == seed % dn.mpi_size():
            assert outcome(lambda: dataset.__setitem__(index, value)) is expected  # noqa: B023
        dn.mpi_barrier()
        assert_same(dataset[...], array)


@pytest.mark.collective
@given_on_all_ranks(indexed_layouts())
def test_writes(pool, example):
    check_writes(pool, example)


@pytest.mark.parametrize("kind", ["nfs4", "lustre"])
@given_on_all_ranks(indexed_layouts(), 0.3)
def test_file_systems_that_are_not_mapped(disk, monkeypatch, kind, example):
    monkeypatch.setattr(mounts, "file_system", lambda path: kind)
    check_writes(disk, example)


@pytest.mark.collective
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_indices_that_other_stores_get_wrong(pool, compression):
    tens = pool.create_dataset("tens", data=np.arange(5) * 10, chunks=2, compression=compression)
    assert tens[[3, 1, 1]].tolist() == [30, 10, 10]
    assert tens[[-1, 0]].tolist() == [40, 0]
    assert tens[[]].shape == (0,)
    with pytest.raises(IndexError, match="index 99 is out of bounds for axis 0 with size 5"):
        tens[[2, 99]]
    array = values((2, 3, 4), "i4")
    cube = pool.create_dataset("cube", data=array, chunks=2, compression=compression)
    assert cube[0, :, [1, 2]].shape == array[0, :, [1, 2]].shape == (2, 3)
    dn.mpi_barrier()
    cube[:, 2] = array[:, 2] = values((2, 4), "i4", 1)
    dn.mpi_barrier()
    assert_same(cube[...], array)


@pytest.mark.parametrize("index", [0, slice(None), [0, 1], ...], ids=str)
@pytest.mark.parametrize("value", [300, -1, 1.7, "x", None, [1, 2, 3], [[1, 2]], np.int64(300), 1j], ids=repr)
@pytest.mark.filterwarnings("ignore")
def test_values_convert_as_in_numpy(pool, index, value):
    array, dataset = np.zeros(2, "u1"), pool.create_dataset("x", 2, "u1")
    expected = outcome(lambda: array.__setitem__(index, value))
    assert outcome(lambda: dataset.__setitem__(index, value)) is expected
    assert_same(dataset[:], array)


def test_fields(pool):
    array = values((3, 4), [("a", "u1"), ("b", "f4", (2,)), ("c", "S2")])
    dataset = pool.create_dataset("x", data=array, chunks=2)
    assert_same(dataset["b"], array["b"])
    assert dataset[["c", "a"]].tolist() == array[["c", "a"]].tolist()
    dataset["a"] = array["a"] = 9
    assert_same(dataset[...], array)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_selections_large_enough_for_threads(pool, compression):
    array, random = values((130, 150, 170), "f4"), np.random.default_rng(0)
    dataset = pool.create_dataset("x", array.shape, chunks=(32, 40, 50), compression=compression)
    dataset[...] = array
    rows = random.permutation(130)[:120]
    for index in (np.s_[1:, 3:-1, 2:], np.s_[rows, ::-1], np.s_[:, 1:, ::2], array > 97):
        assert_same(dataset[index], array[index])
        dataset[index] = array[index] = -array[index]
    assert_same(dataset[...], array)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("dtype", ["?", ">i2", "c16", "S3", [("a", "u1"), ("b", "f4")]], ids=str)
def test_boxes_of_many_short_rows_and_single_cells(pool, folder, monkeypatch, dtype, remote):
    monkeypatch.setattr(mounts, "_served", (f"{folder.resolve()}/",) * remote)
    array, random = values((70, 75, 30), dtype), np.random.default_rng(0)
    dataset = pool.create_dataset("x", data=array, chunks=(32, 32, 12))
    for _ in range(40):
        box = tuple(slice(*sorted(random.integers(length + 1, size=2).tolist())) for length in array.shape)
        assert_same(dataset[box], array[box])
        out = np.zeros_like(array, order=random.choice(["C", "F"]))[box]
        assert_same(dataset.read(box, out), array[box])
        cell = tuple(random.integers(array.shape).tolist())
        assert_same(dataset[cell], array[cell])


def test_a_bad_out_is_refused():
    dataset = dn.asdataset(np.arange(4.0))
    with pytest.raises(ValueError, match=r"out has shape \(3,\), but the selection has shape \(4,\)"):
        dataset.read(out=np.empty(3))
    with pytest.raises(TypeError, match="float64 data into an array of int32"):
        dataset.read(out=np.empty(4, "i4"))
    assert dataset.read(np.s_[1:], np.empty(3, "f4")).tolist() == [1, 2, 3]


@pytest.mark.collective
@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"maxshape": (None, 5)}])
def test_ranks_and_threads_assign_different_fields_at_once(pool, options):
    if "maxshape" in options and not pool._session.store.grows:
        pytest.skip("the store does not grow")
    names = [[f"{letter}{rank}" for letter in "ab"] for rank in range(dn.mpi_size())]
    dtype = np.dtype([(name, "i2", (2,) * ("b" in name)) for own in names for name in own])
    x = pool.create_dataset("x", (6, 5), dtype, chunks=(4, 3), **options)

    def assign(name):
        for value in range(1, 11):
            x[name] = value
            assert (x[name] == value).all()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(assign, names[dn.mpi_rank()]))
    dn.mpi_barrier()
    assert (x[...].view("i2") == 10).all()
