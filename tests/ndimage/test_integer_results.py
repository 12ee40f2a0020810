"""Separable filters with an integer result, which must be SciPy's to the last unit."""

import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.ndimage import _truncating
from dosna_like.ndimage._block_filter import BlockFilter
from dosna_like.testing._examples import assert_same, seeds
from tests.ndimage.test_ndimage import blocks_of, modes, origins, separable_calls, volumes
from tests.support import given_on_all_ranks, warned

pytestmark = pytest.mark.skipif(not _truncating._rounds_as_scipy(), reason="this SciPy fuses its products")


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setattr(_truncating, "FEWEST_CELLS", 0)


def terraces(shape, dtype, seed):
    """Noise, and flat parts in which the last bit of a sum decides."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    highest = random.choice([min(limits.max, 1000), limits.max])
    noise = random.integers(max(limits.min, -highest), highest, shape, dtype, endpoint=True)
    steps = noise.ravel()[np.indices(shape).sum(0) // 40]
    return np.where(random.random(shape) < random.choice([0, 0.02, 1]), noise, steps)


@pytest.mark.collective
@given_on_all_ranks(st.tuples(separable_calls(), st.sampled_from(["u2", "i4"]), seeds), 2)
def test_any_call_equals_scipy(disk, example):
    (like, chunks, blocks, name, arguments), dtype, seed = example
    array, arguments["cval"] = terraces(like.shape, dtype, seed), round(arguments["cval"] ** 2)
    dataset = disk.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    with blocks_of(blocks), warnings.catch_warnings(action="ignore", category=dn.DataWarning):
        found = getattr(ndimage, name)(dataset, "y", overwrite=True, dtype=dtype, **arguments)
    assert_same(found[...], getattr(scipy.ndimage, name)(array, **arguments))


@pytest.mark.parametrize(
    ("name", "arguments", "given", "dtype"),
    [
        ("gaussian_filter", {"sigma": 2}, "u2", "u2"),
        (
            "gaussian_filter",
            {"sigma": np.float32([0.3, 7.1, 1.1]), "mode": "constant", "cval": 9},
            "u2",
            "u2",
        ),
        ("uniform_filter", {"size": (3, 4, 7)}, "u2", "u2"),
        ("convolve1d", {"weights": [0.1, 0.2, 0.3, 0.4]}, "u2", "u2"),
        ("convolve1d", {"weights": [0.1, 0.2, 0.3, 0.4], "axis": 0}, "u2", "u2"),
        ("gaussian_filter", {"sigma": 1.5, "order": (0, 1, 2)}, "u1", "i2"),
        ("sobel", {"axis": 1}, "u1", "i2"),
        ("gaussian_filter", {"sigma": 1}, "i4", "i4"),
    ],
)
def test_the_kernels_alone_give_scipys_answer(name, arguments, given, dtype):
    for seed in range(6):
        array = terraces((20, 30, 150), given, seed)
        array //= 1 + (given == "i4")
        with mock.patch.object(BlockFilter, "compute", side_effect=AssertionError):
            found = getattr(ndimage, name)(dn.asdataset(array), dtype=dtype, **arguments)[...]
        assert_same(found, getattr(scipy.ndimage, name)(array, output=dtype, **arguments))


def test_every_flat_level_is_truncated_as_scipy_does():
    array = np.repeat(np.arange(1 << 16, dtype="u2")[None], 5, 0)
    for sigma, axis in itertools.product((0.7, 1, 2, 3.3), (0, 1)):
        found = ndimage.gaussian_filter1d(dn.asdataset(array), sigma, axis, dtype="u2")[...]
        assert_same(found, scipy.ndimage.gaussian_filter1d(array, sigma, axis))


@pytest.mark.parametrize("weights", [[-1, 0, 1], [0.7, 0.7, 0.7]])
def test_values_that_do_not_fit_wrap_as_in_scipy_and_warn(weights):
    array = np.random.default_rng(0).integers(0, 1 << 16, (8, 100), "u2")
    with warned("do not fit uint16"):
        found = ndimage.correlate1d(dn.asdataset(array), weights, dtype="u2")[...]
    assert_same(found, scipy.ndimage.correlate1d(array, weights))


@st.composite
def rounded_means(draw):
    like, chunks, blocks = draw(volumes(["f8", "f8", ">f4", "i8", "u1"]))
    axes = draw(st.permutations(range(like.ndim)))[: draw(st.integers(1, like.ndim))]
    sizes = [draw(st.sampled_from([3, 5, 1, 4])) for _ in axes]
    arguments = {"size": sizes, "axes": axes, "origin": [draw(origins(n)) for n in sizes]}
    arguments |= {"mode": [draw(modes) for _ in axes], "cval": draw(st.sampled_from([0.1, 0, -7]))}
    noise = np.random.default_rng(draw(seeds)).random(like.shape)
    flat = np.where(np.indices(like.shape).sum(0) % 9 < 2, 200 * noise, 200)  # The last bit decides there.
    array = (flat * 2**53 if like.dtype == "i8" else flat).astype(like.dtype)
    return array, chunks, blocks, arguments, draw(st.sampled_from(["u1", "i8", "i1", "u4", "u8", "bool"]))


@pytest.mark.collective
@given_on_all_ranks(rounded_means(), 2)
def test_means_whose_sums_are_rounded_equal_scipys(pool, example):
    array, chunks, blocks, arguments, dtype = example
    dataset = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    expected = scipy.ndimage.uniform_filter(array, output=np.dtype(dtype), **arguments)
    with blocks_of(blocks), warnings.catch_warnings(action="ignore", category=dn.DataWarning):
        means = ndimage.uniform_filter(dataset, dtype=dtype, **arguments)
        assert_same(means.copy("y", overwrite=True)[...], expected)
        assert_same(means[len(array) // 2 :], expected[len(array) // 2 :])
    assert means.chunks == dataset.chunks


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_filter", {"size": 3}),
        ("uniform_filter1d", {"size": 3}),
        ("spline_filter", {}),
        ("generic_filter1d", {"function": lambda line, result: np.copyto(result, line), "filter_size": 1}),
    ],
)
@pytest.mark.parametrize(("value", "words"), [(3000, "do not fit uint8"), (np.nan, "NaN has no value")])
def test_whole_lines_warn_of_what_does_not_fit(name, arguments, value, words):
    array = np.full(40, 100.0)
    array[7] = value
    with warned(words):
        found = getattr(ndimage, name)(dn.asdataset(array), dtype="u1", **arguments)[...]
    assert_same(found, getattr(scipy.ndimage, name)(array, output=np.uint8, **arguments))
