"""A conversion gives NumPy's or SciPy's values, and one warning if it loses any."""

import contextlib
import warnings

import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing._examples import assert_same
from tests.ndimage.test_ndimage import blocks_of
from tests.support import warned

pytestmark = pytest.mark.collective
RECORD = np.array([(300, [b"abc", b"d"])], [("n", "i4"), ("t", "S3", 2)])


def astype(array, dtype):
    with warnings.catch_warnings(action="ignore"):
        return array.astype(dtype)


@pytest.mark.parametrize(
    ("array", "dtype", "words"),
    [
        (np.array([300, -1]), "u1", "such as 300 do not fit uint8"),
        (np.array([5, -1], ">i2"), "u8", "such as -1 do not fit uint64"),
        (np.array([1 << 63], "u8"), "i8", "do not fit int64"),
        (np.array([256.0], "f2"), "u1", "such as 256.0 do not fit"),
        (np.array([2.0**31], "f4"), "i4", "do not fit int32"),
        (np.array([1, -np.inf]), "i2", "such as -inf do not fit"),
        (np.array([1, np.nan]), "i4", "NaN has no value in int32"),
        (np.array([np.nan]), "?", "NaN has no value in bool"),
        (np.array([np.nan, 300]), "u1", "NaN has no value.* such as 300.0 do not fit"),
        (np.array([np.inf, np.nan, -1e300]), "f4", r"such as -1e\+300 are too large for float32"),
        (np.array([70000]), "f2", "such as 70000 are too large for float16"),
        (np.array([1e300j]), "c8", "too large for complex64"),
        (np.array([1, 2 + 3j]), "f8", r"such as \(2\+3j\) lost their imaginary part"),
        (np.array([300 + 0j]), "u1", "do not fit uint8"),
        (np.array([b"a", b"abc"]), "S2", "such as b'abc' were cut"),
        (np.array([12345]), "S2", "such as b'12345' were cut"),
        (np.array([b"abc"], "V3"), "V2", "were cut"),
        (RECORD, [("n", "u1"), ("t", "S2", 2)], "such as 300 do not fit.* such as b'abc' were cut"),
        (np.array(300), "u1", "such as 300"),
        (np.array(1j), "f4", "imaginary"),
        (np.array(1e300), "f4", "too large"),
        (np.array(b"abc"), "S1", "cut"),
        (np.array([255, 0]), "u1", None),
        (np.array([255.9, -0.9]), "u1", None),
        (np.array([-(2.0**63)]), "i8", None),
        (np.array([0, 2, -7.5]), "?", None),
        (np.array([0.1, 1e-300, np.nan, np.inf, 3.4028235e38]), "f4", None),
        (np.array([(1 << 60) + 1]), "f4", None),
        (np.array([1 + 0j]), "f4", None),
        (np.array([1j]), "?", None),
        (np.array([b"ab"], "S9"), "S2", None),
        (np.array([True]), "f2", None),
        (RECORD, [("n", "u2"), ("t", "S3", 2)], None),
        (np.zeros(0), "u1", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_copy_gives_numpys_values_and_names_what_is_lost(pool, array, dtype, words):
    dataset = pool.create_dataset("x", data=array)
    with warned(words):
        found = dataset.copy("y", dtype=dtype)
    assert_same(np.asarray(found[...], dtype), astype(array, dtype))


def loaded(pool, array):
    pool.create_dataset("y", array.shape, "u1", chunks=2).load(array)


WRITES = {
    "create_dataset": lambda pool, array: pool.create_dataset("y", data=array, dtype="u1", chunks=2),
    "root": lambda pool, array: pool.create_dataset("y", data=array, dtype="u1", root=dn.mpi_size() - 1),
    "load": loaded,
    "map": lambda pool, array: pool["x"].map(lambda block: block, "y", dtype="u1"),
    "regrouped": lambda pool, array: pool["x"].map(lambda block: block, "y", dtype="u1", blocks=3),
    "apply": lambda pool, array: pool["x"].copy("y").apply(lambda block: block, dtype="u1"),
    "generate": lambda pool, array: pool.generate("y", array.shape, "u1", array.__getitem__, chunks=2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wrapped", [1, 20])
def test_every_write_warns_once_on_every_rank(pool, write, wrapped):
    array = np.where(np.arange(20) < 20 - wrapped, 7, 300.0)
    pool.create_dataset("x", data=array, chunks=2)
    with warned("such as 300.0 do not fit uint8"):
        WRITES[write](pool, array)
    assert_same(pool["y"][...], astype(array, "u1"))


@pytest.mark.parametrize(
    ("data", "dtype", "words"),
    [
        ([np.array([300])], "u1", "do not fit"),
        ([1e300], "f4", "too large"),
        (["abc"], "S2", "were cut"),
        (b"abc", "S2", "were cut"),
        ([(1, "abc", 1e300)], "i1,S2,f4", "too large.* were cut"),
        ([(1, "ab", 0.1)], "i1,S2,f4", None),
        ([(1 << 64) - 1, 1], "u8", None),
        ([(1 << 60) + 1, 1.5], "i8", None),
    ],
)
def test_pythons_own_values(disk, data, dtype, words):
    with warned(words):
        found = disk.create_dataset("x", data=data, dtype=dtype)
    with np.errstate(all="ignore"):
        assert_same(np.asarray(found[...], dtype), np.asarray(data, dtype))


@pytest.mark.parametrize("strict", ["every rank", "the first"])
def test_as_an_error_it_is_raised_on_all_ranks_and_publishes_nothing(pool, strict):
    dataset = pool.create_dataset("x", data=[1.0] * 19 + [300], chunks=2)
    with warnings.catch_warnings(action="error" if strict == "every rank" or dn.mpi_is_root() else "ignore"):
        with pytest.raises(dn.DataWarning, match="do not fit"):
            dataset.map(np.copy, "y", dtype="u1")
        with pytest.raises(dn.DataWarning, match="do not fit"):
            dataset.apply(np.copy, dtype="u1")
    assert list(pool) == ["x"] and dataset[-1] == 300


STEPS = np.add.outer(np.arange(6), np.arange(6)) * 25
SPIKE = np.where(STEPS == 250, 300, 100)


@pytest.mark.parametrize(
    ("array", "name", "arguments", "dtype", "words"),
    [
        (STEPS.astype("u1"), "convolve", {"weights": np.ones((1, 2))}, None, "do not fit uint8"),
        (STEPS.astype("u1"), "correlate", {"weights": [[1, -1]]}, None, "such as -25.0 do not fit"),
        (STEPS.astype("u1"), "correlate", {"weights": [[-1, 1]]}, None, None),
        (STEPS.astype("u1"), "correlate", {"weights": [[-1.3, 1.3]]}, None, None),
        (STEPS.astype("u1"), "sobel", {}, "u1", None),
        (STEPS.astype("u1"), "sobel", {}, "i1", "do not fit int8"),
        (np.full((6, 6), 255, "u1"), "gaussian_filter", {"sigma": 1}, "u1", None),
        (SPIKE, "gaussian_filter", {"sigma": 2}, "u1", None),
        (STEPS * 2, "gaussian_filter", {"sigma": 1}, "u1", "do not fit uint8"),
        (STEPS * 2, "gaussian_filter", {"sigma": 0}, "u1", "do not fit uint8"),
        (STEPS * 2, "median_filter", {"size": 3}, "u1", "do not fit uint8"),
        (SPIKE, "median_filter", {"size": (5, 5)}, "u1", None),
        (
            np.where(np.arange(6) == 2, 300, STEPS),
            "minimum_filter",
            {"size": 3},
            "u1",
            "between the filter's",
        ),
        (STEPS.astype("u1"), "minimum_filter", {"size": 3, "mode": "constant", "cval": -1}, None, "-1.0"),
        (STEPS.astype("u1"), "maximum_filter", {"size": 3, "mode": "constant", "cval": -1}, None, None),
        (
            np.where(SPIKE > 100, np.nan, 1),
            "convolve",
            {"weights": np.ones((2, 2))},
            "i4",
            "NaN has no value",
        ),
        (STEPS * 1e300, "maximum_filter", {"size": 3}, "f4", "too large for float32"),
        (np.full((6, 6), 1e300), "gaussian_filter", {"sigma": 1}, "f4", "too large for float32"),
        (STEPS * 1e300j, "convolve1d", {"weights": [1, 1]}, "c8", "too large for complex64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_filter_gives_scipys_values_and_names_what_is_lost(disk, array, name, arguments, dtype, words):
    dataset = disk.create_dataset("x", data=array, chunks=2)
    with np.errstate(all="ignore"):
        expected = getattr(scipy.ndimage, name)(array, output=dtype, **arguments)
    for blocks in (contextlib.nullcontext(), blocks_of(dataset.chunks)):
        with blocks, warned(words):
            found = getattr(ndimage, name)(dataset, "y", dtype=dtype, overwrite=True, **arguments)
        assert_same(found[...], expected)


def test_the_median_of_a_line_that_wraps(disk):
    with warned("such as 300.0 do not fit uint8"):
        found = ndimage.median_filter(dn.asdataset([1, 300, 300, 4]), "y", 3, dtype="u1", pool=disk)
    assert found[:].tolist() == [1, 44, 44, 4]


def test_a_nan_in_a_window_with_an_integer_result(disk):
    with warned("NaN has no value in int16"):
        found = ndimage.maximum_filter(dn.asdataset([1, np.nan, 3, 4]), "y", 3, dtype="i2", pool=disk)
    assert found[:].tolist() == [1, 3, 4, 4]


def test_values_that_are_computed_into_memory_warn_of_losses_too(pool):
    x = pool.create_dataset("x", data=np.full((4, 6), 300.0), chunks=2)
    narrow = x.map(np.copy, dtype="u1")
    with warned("such as 300.0 do not fit uint8"):
        assert_same(dn.compute(narrow)[0], np.full((4, 6), 44, "u1"))
    with warned("such as 300.0 do not fit uint8"):
        assert narrow.median(axis=0).tolist() == [44] * 6
    with warned("such as 300.0 do not fit uint8"):
        assert dn.compute(narrow.lazy.max(), narrow.lazy.median()) == (44, 44)
    with warned(None):
        x.sum()
