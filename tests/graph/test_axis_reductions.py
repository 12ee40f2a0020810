"""Reductions along axes, in memory and stored, and their independence of the ranks."""

import time
import warnings

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like._graph import blocks, reduced
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from tests.support import given_on_all_ranks

VERBS = ["sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "median", "percentile"]
FUNCTIONS = [*VERBS, *(f"nan{verb}" for verb in VERBS), "any", "all", "count_nonzero"]


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 6), max_size=3).map(tuple))
    axis = draw(
        st.none() | st.sets(st.sampled_from(range(len(shape))), min_size=1).map(tuple) if shape else st.none()
    )
    name, dtype = draw(st.sampled_from(FUNCTIONS)), draw(st.sampled_from(["u1", ">i2", "f8", "f8"]))
    given = {
        "axis": axis[0] - len(shape) if axis and "arg" in name else axis,
        "keepdims": draw(st.booleans()),
    }
    given |= {"q": draw(st.sampled_from([30, [0, 45.5, 100], [[10], [90]]]))} if "perc" in name else {}
    return shape, draw(_examples.tiles(shape)), dtype, name, given, draw(st.integers(0, 99))


@pytest.mark.collective
@given_on_all_ranks(cases(), 2)
def test_reductions_equal_numpys(pool, monkeypatch, example):
    shape, chunks, dtype, name, given, seed = example
    random = np.random.default_rng(seed)
    array = np.asarray(random.integers(0, 5, shape)).astype(dtype)
    if dtype == "f8":
        array[random.random(shape) < 0.15] = np.nan
    monkeypatch.setattr(blocks, "SMALLEST", 1)
    monkeypatch.setattr(reduced, "_LONGEST_SORTED", [1000, 1000, 20][seed % 3])
    monkeypatch.setattr(reduced, "LARGE_RESULT", seed % 2 * 1000)
    e, func = dn.asdataset(array, chunks=chunks).expr, getattr(np, name)
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy's nanpercentile misplaces the axes of a 2-D q.
            flat = given | {"q": np.ravel(given["q"])} if np.ndim(given.get("q")) > 1 else given
            expected = func(array, **flat)
            expected = expected if flat is given else expected[:, None]
    except ValueError:
        with pytest.raises(ValueError, match="all values are NaN"):
            func(e, **given)
        return
    results = [func(e, **given)]
    assert isinstance(results[0], np.ndarray) == bool(np.ndim(expected))
    if name != "count_nonzero":
        skip = {"skipna": True} if name.startswith("nan") else {}
        stored = getattr(e, name.removeprefix("nan"))(**given, **skip, name="r", pool=pool, overwrite=True)
        lazy = getattr(e.lazy, name.removeprefix("nan"))(**given, **skip)
        results += [stored[...], lazy[...], *dn.compute(lazy)]
        assert len({np.asarray(found).tobytes() for found in results}) == 1
    for found in results:
        assert (found.shape, found.dtype) == (
            np.shape(expected),
            np.asarray(expected).dtype.newbyteorder("="),
        )
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.collective
def test_a_stored_reduction_takes_the_output_options(pool, monkeypatch):
    monkeypatch.setattr(reduced, "LARGE_RESULT", 0)
    array = values((7, 20, 30), "u2")
    x = pool.create_dataset("x", data=array, chunks=(2, 6, 30))
    mean = x.mean(0, name="mean", dtype="f4", chunks=(7, 9), compression="gzip")
    assert (mean.chunks, mean.compression) == ((7, 9), "gzip")
    assert_same(mean[...], array.mean(0).astype("f4"))
    assert_same(x.lazy[:0].sum(0, name="none")[...], array[:0].sum(0))
    with pytest.raises(dn.AlreadyExistsError):
        x.max(1, name="mean")
    with pytest.raises(MemoryError, match="pass name="):
        np.broadcast_to(dn.asdataset(1.0).expr, (2, 10**7, 10**7)).sum(0)


@pytest.mark.collective
def test_the_median_of_infinities_and_flags():
    for array in (np.array([[1, np.inf, np.inf], [-np.inf, 2, 3]], "f4"), np.array([[True, False]] * 2)):
        for axis in (None, 0, 1):
            assert_same(dn.asdataset(array, chunks=1).median(axis), np.median(array, axis))


@pytest.mark.collective
@pytest.mark.parametrize("axis", [None, 0, (1, 2)])
def test_sums_and_spreads_have_the_same_bits_on_any_ranks(pool, monkeypatch, axis):
    monkeypatch.setattr(blocks, "SMALLEST", 1)
    monkeypatch.setattr("dosna_like._plan.blocks._DEPTH", 1)  # So that each chunk is a block.
    array = np.random.default_rng(0).lognormal(0, 9, (23, 10, 7))
    together = pool.create_dataset("x", data=array, chunks=(2, 3, 7))
    alone = dn.asdataset(array, chunks=together.chunks, comm="self")

    def uneven(block):
        time.sleep(0.004 * (dn.mpi_rank() == 0))
        return block

    for name in ("sum", "mean", "var", "std"):
        expected = getattr(alone, name)(axis)
        assert_same(getattr(together, name)(axis), expected)
    assert_same(together.map(uneven, dtype="f8").std(axis), expected)


@pytest.mark.collective
@pytest.mark.parametrize("dtype", ["?", "u2", "i8", "f4", "S2", "u1,u1"])
def test_unique(monkeypatch, dtype):
    monkeypatch.setattr(blocks, "SMALLEST", 1)
    array = np.random.default_rng(0).integers(0, 90, (300, 300)).astype(dtype)
    if dtype == "f4":
        array[::7] = np.nan
    for part, chunks in ((array[:40, :9], 4), (array, 280), (array[:0], 1)):
        found, expected = dn.asdataset(part, chunks=chunks).unique(True), np.unique(part, return_counts=True)
        assert_same(found[0], expected[0])
        assert_same(found[1], expected[1])
    assert_same(np.unique(dn.asdataset(array).expr), np.unique(array))


@pytest.mark.collective
def test_reduce_with_inputs_and_regions(pool):
    array, weights = values((6, 4), "u1"), np.arange(4)
    found = pool.create_dataset("x", data=array, chunks=(2, 4)).reduce(
        lambda a, w, region: [(region[0].start, (a * w).sum())],
        list.__add__,
        inputs=[weights],
        with_region=True,
    )
    assert found == [(row, (array[row : row + 2] * weights).sum()) for row in (0, 2, 4)]


@pytest.mark.collective
@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)])
def test_the_spread_of_blocks_that_are_taken_in_strips(pool, axis):
    data = np.random.default_rng(0).normal(1e6, 1, (9, 300, 310))
    data[3, ::7] = np.nan
    x = pool.create_dataset("x", data=data, chunks=(1, -1, -1))
    np.testing.assert_allclose(x.var(axis=axis), data.var(axis), 1e-8)
    np.testing.assert_allclose(x.lazy[:, 1:7].std(axis=axis, ddof=1), data[:, 1:7].std(axis, ddof=1), 1e-8)
    if axis != 2:
        np.testing.assert_allclose(x.std(axis=axis, skipna=True), np.nanstd(data, axis), 1e-8)


@pytest.mark.collective
@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_wide_frames_take_deep_blocks_and_the_compiled_kernels(disk, monkeypatch, compression, dtype):
    for module in ("_graph.statistics", "_plan.blocks"):
        monkeypatch.setattr(f"dosna_like.{module}.MOST_CELLS", 1 << 14)
    monkeypatch.setattr("dosna_like._graph.statistics._STRIP", 1 << 10)
    monkeypatch.setattr(blocks, "SMALLEST", 1 << 10)
    monkeypatch.setattr(reduced, "_FEWEST_SELECTED", 0)
    array = values((40, 45, 77), dtype) + np.array(1e6 * (dtype == "f8"), dtype)
    if dtype == "f4":
        array[3, 4, 5], array[:30, 6, 7] = np.nan, np.inf
    x, wide = (
        disk.create_dataset("x", data=array, chunks=(1, -1, -1), compression=compression),
        array.astype("f8"),
    )
    with warnings.catch_warnings(action="ignore"):
        for axis in (0, 1, (0, 2), None):
            np.testing.assert_allclose(x.var(axis, ddof=1), wide.var(axis, ddof=1), 1e-9)
        for name in ("argmax", "min", "median", "nanmedian", "nanmean"):
            np.testing.assert_allclose(getattr(np, name)(x, 0), getattr(np, name)(wide, 0), 1e-6, 1e-9)
        for q, axis in [(0, 0), (100, 1), (37.5, (0, 1)), ([10, 90], 0)]:
            np.testing.assert_allclose(x.percentile(q, axis), np.percentile(wide, q, axis), 1e-6, 1e-6)
    assert_same(x.std(0, name="std")[...], x.std(0))


@pytest.mark.parametrize("dtype", ["u2", ">i2", "i1"])
@pytest.mark.parametrize("length", [1 << 16, (1 << 16) + 2])
def test_long_sums_of_the_largest_small_integers_do_not_wrap(dtype, length):
    limits = np.iinfo(dtype)
    array = np.repeat(np.array([[limits.min], [limits.max], [limits.max]], dtype), length, 1)
    for axis in (1, None):
        assert_same(np.asarray(dn.asdataset(array).sum(axis)), np.asarray(array.sum(axis)))
