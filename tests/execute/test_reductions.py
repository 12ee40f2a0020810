import warnings

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._execute import reductions
from dosna_like._graph import blocks
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, outcome, values
from tests.support import counting_decodes, given_on_all_ranks

pytestmark = pytest.mark.collective


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """A block per chunk, so that partial results are merged even for small arrays."""
    monkeypatch.setattr(blocks, "SMALLEST", 2)
    with warnings.catch_warnings(action="ignore"):
        yield


@st.composite
def arrays(draw, types=("?", "u1", "i2", ">i4", "u8", "f2", "f4", ">f8", "c8")):
    shape, dtype = draw(_examples.shapes()), np.dtype(draw(st.sampled_from(types)))
    random = np.random.default_rng(draw(_examples.seeds))
    array = np.asarray(random.normal(0 if dtype.kind in "ifc" else 100, 30, shape))
    if dtype.kind in "fc":
        for special in draw(st.lists(st.sampled_from([np.nan, np.nan, np.inf, -0.0]), max_size=2)):
            array[random.random(shape) < 0.3] = special
    array = array > 100 if dtype.kind == "b" else array * (1 + 2j) if dtype.kind == "c" else array
    axes = st.lists(st.integers(0, len(shape) - 1), unique=True).map(tuple) if shape else st.none()
    axis = draw(st.none() | st.integers(-len(shape), len(shape)) | axes) if shape else None
    return np.asarray(array).astype(dtype), draw(_examples.tiles(shape)), axis, draw(st.booleans())


@given_on_all_ranks(arrays(), 2)
def test_statistics_equal_numpy_in_double_precision(example):
    array, chunks, axis, skipna = example
    dataset = dn.asdataset(array, chunks=chunks)
    wide = array.astype(np.result_type(array.dtype, "f8")) if array.dtype.kind in "fc" else array
    for name in ("sum", "mean", "var", "std", "min", "max"):
        if array.dtype.kind == "c" and not np.isfinite(array).all():
            continue
        oracle, data = getattr(np, "nan" * skipna + name), array if name in ("min", "max") else wide
        expected = outcome(lambda: oracle(data, axis))  # noqa: B023
        found = outcome(lambda: getattr(dataset, name)(axis, skipna=skipna))  # noqa: B023
        if isinstance(expected, type):
            assert found is expected
        else:
            assert type(found) is type(expected) and found.dtype == expected.dtype.newbyteorder("=")
            np.testing.assert_allclose(found, expected.astype(found.dtype), 1e-12, 1e-10, strict=True)


@given_on_all_ranks(
    st.tuples(arrays(("u1", "i1", "i2", ">i4", "u8", "f4", ">f8")), st.sampled_from([1, 1 << 18]))
)
def test_percentiles_are_exact(monkeypatch, example):
    (array, chunks, _, skipna), few = example
    monkeypatch.setattr(reductions, "_FEW", few)
    for q in (50, 0, 100, [99.5, 10, 10], np.array([[25.0]])) if array.size else ():
        expected = (np.nanpercentile if skipna else np.percentile)(array.astype("f8"), q)
        found = dn.asdataset(array, chunks=chunks).percentile(q, skipna=skipna)
        assert np.shape(found) == np.shape(q)
        np.testing.assert_allclose(found, expected, 1e-6 if found.dtype == "f4" else 1e-14)


@given_on_all_ranks(arrays(("u1", "i2", "f4", ">f8")))
def test_histograms_equal_numpy(example):
    array, chunks, _, skipna = example
    kept = array[~np.isnan(array)] if skipna else array
    for options in ({}, {"bins": 7, "range": (-10, 110.5)}, {"bins": [-50, 0, 1, 100]}):
        expected = outcome(lambda: np.histogram(kept, **options))  # noqa: B023
        found = outcome(lambda: dn.asdataset(array, chunks=chunks).histogram(skipna=skipna, **options))  # noqa: B023
        if isinstance(expected, type):
            assert found is expected
        else:
            np.testing.assert_array_equal(found[0], expected[0])
            np.testing.assert_array_equal(found[1], expected[1])


def test_ranks_that_hold_nothing_add_nothing(pool):
    dataset = pool.create_dataset("x", data=[[-5, -3]])
    assert (dataset.max(), dataset.min(), dataset.mean(), dataset.percentile(100)) == (-3, -5, -4, -3)
    assert dataset.reduce(np.max, max) == -3


def test_spreads_are_stable(pool):
    rows = pool.create_dataset("x", data=np.tile(np.float32([100, -100]), (10**6, 1)), chunks=(50_000, 2))
    assert rows.std(axis=0).tolist() == [0, 0]
    offset = 1e9 + np.random.default_rng(0).normal(size=1000)
    assert pool.create_dataset("y", data=offset, chunks=70).var(ddof=1) == pytest.approx(
        offset.var(ddof=1), 1e-7
    )


def test_integer_sums_are_exact(pool):
    assert pool.create_dataset("x", data=[1 << 60, 1, 1 << 60, 1], chunks=1).sum() == (1 << 61) + 2


@pytest.mark.parametrize("name", ["sum", "mean", "std", "max"])
def test_one_pass_is_enough(disk, name):
    dataset = disk.create_dataset("x", data=values((10, 8), "f4"), chunks=(1, 8), compression="gzip")
    with counting_decodes() as decoded:
        getattr(dataset, name)(axis=0)
    assert decoded == [10]


def test_reduce_folds_in_block_order(pool):
    dataset = pool.create_dataset("x", data=np.arange(150), chunks=7)
    assert dataset.reduce(np.ndarray.tolist, list.__add__) == list(range(150))
    assert dataset.reduce(np.sum, lambda a, b: a - b, blocks=1) == -sum(range(150))
    with pytest.raises(dn.CollectiveError, match="ZeroDivisionError"):
        dataset.reduce(len, lambda a, b: a // (b - 3))


def test_numpy_functions_use_the_reductions(pool):
    dataset = pool.create_dataset("x", data=np.float32([[1, 2], [3, 6]]))
    assert_same(np.mean(dataset, axis=0), np.array([2.0, 4.0]))
    with pytest.raises(TypeError, match="cannot honour dtype="):
        dataset.sum(dtype="i4")
    with pytest.raises(ValueError, match="between 0 and 100"):
        dataset.percentile(101)
    with pytest.raises(TypeError, match="not defined for the type"):
        pool.create_dataset("text", data=[b"a"]).sum()
