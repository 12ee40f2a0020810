"""`downsample` against a loop over the windows."""

import collections
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph import blocks
from dosna_like._graph.downsampling import METHODS, downsampled
from dosna_like.base.grid import Tiling
from dosna_like.testing import _examples
from tests.support import given_on_all_ranks


def of_window(window, method):
    numbers = window.ravel().tolist()
    if method == "mean" and window.dtype.kind in "biu":
        return round(Fraction(sum(numbers), len(numbers)))
    if method == "mode":
        return min(collections.Counter(numbers).items(), key=lambda item: (-item[1], item[0]))[0]
    return numbers[0] if method == "first" else getattr(window, method)()


@st.composite
def calls(draw):
    shape = draw(st.lists(st.integers(1, 9), max_size=3).flatmap(lambda rest: st.permutations([*rest, 23])))
    dtype = np.dtype(
        draw(st.sampled_from(["u2", "f4", "u1", "i1", ">i2", "i4", "i8", "u8", "?", "f2", ">f8"]))
    )
    choices = [0, 1, 2, 5]
    if dtype.kind in "iu":
        choices += [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1]
    random = np.random.default_rng(draw(_examples.seeds))
    array = random.choice(random.choice(np.array(choices, dtype), 4), shape).astype(dtype)
    factors = draw(st.tuples(*[st.sampled_from([2, 2, 1, 3, 4, 9, 19, 50])] * len(shape)))
    chunks = draw(st.tuples(*(st.integers(max(1, length // 3), length) for length in shape)))
    return (
        array,
        chunks,
        factors,
        draw(st.sampled_from(["mean", *METHODS])),
        draw(st.sampled_from([256, 1 << 21])),
    )


@pytest.mark.collective
@given_on_all_ranks(calls(), 0.6)
def test_every_method(pool, example):
    array, chunks, factors, method, piece_bytes = example
    windows = Tiling(array.shape, factors)
    dtype = array.sum().dtype if method == "sum" else array.dtype.newbyteorder("=")
    expected = np.array([of_window(array[each], method) for each in windows], dtype).reshape(windows.grid)
    ds = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    with mock.patch.object(blocks, "SMALLEST", piece_bytes):
        stored = ndimage.downsample(ds, "y", factors, method, overwrite=True)
        lazy = ndimage.downsample(ds, factors=factors, method=method)
        for found in (stored[...], lazy[...], downsampled(array, factors, method)):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_float_means_do_not_depend_on_the_block():
    array = np.random.default_rng(0).random((60, 60), "f4")
    singly = [downsampled(array[window], (20, 30), "mean").item() for window in Tiling(array.shape, (20, 30))]
    assert downsampled(array, (20, 30), "mean").ravel().tolist() == singly


@pytest.mark.parametrize(
    ("method", "expected"), [("mode", [np.nan, 1]), ("min", [np.nan] * 2), ("mean", [np.nan] * 2)]
)
def test_nan(method, expected):
    array = np.array([np.nan, 1, np.nan, np.nan, 2, 1])
    np.testing.assert_array_equal(downsampled(array, (3,), method), expected)


@pytest.mark.collective
def test_types_and_odd_shapes(pool):
    ds = pool.create_dataset("x", data=np.array([1, 2, 255, 254, 7], "u1"))
    assert ndimage.downsample(ds, "mean", 2, dtype="f4", chunks=2)[:].tolist() == [1.5, 254.5, 7]
    assert (pool["mean"].dtype, pool["mean"].chunks) == ("f4", (2,))
    assert ndimage.downsample(ds.expr * 1j, factors=10**30, method="sum")[:].tolist() == [519j]
    assert ndimage.downsample(dn.asdataset(np.zeros((0, 5))), "empty", 2, pool=pool).shape == (0, 3)
    assert ndimage.downsample(dn.asdataset(np.array(3)), "single", 2, pool=pool)[()] == 3
    text = dn.asdataset(np.array([b"a", b"b", b"c"]))
    assert ndimage.downsample(text, factors=2, method="first")[:].tolist() == [b"a", b"c"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, TypeError, "missing a required argument: 'factors'"),
        ({"factors": 0}, ValueError, "at least 1"),
        ({"factors": 1.5}, TypeError, "must be an integer"),
        ({"factors": (2, 2, 2)}, ValueError, "3 entries"),
        ({"factors": 2, "method": "median"}, ValueError, "method must be one of"),
        ({"factors": 2, "method": "max"}, TypeError, "not defined for the type complex64"),
    ],
)
def test_refusals(disk, arguments, error, words):
    with pytest.raises(error, match=words):
        ndimage.downsample(disk.create_dataset("x", (4, 4), "c8"), "y", **arguments)
    assert "y" not in disk
