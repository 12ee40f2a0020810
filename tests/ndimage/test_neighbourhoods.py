"""The compiled filters with a window, morphology, and the sums of derivatives."""

import contextlib
import functools
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph.derived import outline
from dosna_like._kernels import windows as kernels
from dosna_like.ndimage import _block_filter, _windows
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from tests.ndimage.test_ndimage import PADDING, assert_close, modes, origins
from tests.support import given_on_all_ranks, warned

TYPES = ["u2", "f4", "u1", "i1", ">i2", "i4", "u4", "i8", "u8", "f8", "f2", "?"]
GREY = ["grey_erosion", "grey_dilation", "grey_opening", "grey_closing", "white_tophat", "black_tophat"]
BINARY = ["binary_erosion", "binary_dilation", "binary_opening", "binary_closing"]


def filtered(pool, name, array, tiles, **arguments):
    """In the given chunks and blocks; left alone, a filter would take a small array in one block."""
    chunks, blocks = tiles
    dataset = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    with mock.patch("dosna_like._plan.blocks._cheap_blocks", lambda *_: blocks):
        return getattr(ndimage, name)(dataset, "y", overwrite=True, **arguments)[...]


def without_scipy():
    return mock.patch.object(_block_filter.BlockFilter, "compute", None)


def extreme_values(shape, dtype, seed):
    """From the whole range of the type, with ties."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        rare = [np.inf, -np.inf, limits.max, limits.min, limits.smallest_subnormal, 0.0, -0.0]
        choices = np.array([*rare, *random.normal(0, 100, 20), *[np.nan] * (seed % 3 == 0)])
    else:
        limits, native = np.iinfo(dtype), dtype.newbyteorder("=")
        ends = np.array([limits.min, limits.max, limits.max - 1, 0], native)
        choices = np.append(ends, random.integers(limits.min, limits.max, 30, native))
    return random.choice(choices, shape).astype(dtype)


@st.composite
def shapes_and_tiles(draw, least=1):
    shape = [draw(st.integers(least, 9)) for _ in range(draw(st.sampled_from([2, 3, 1])))]
    if draw(st.booleans()):
        shape[-1] = draw(st.sampled_from([70, 131]))
    tile = st.tuples(*(st.integers(-(-length // 3), length) for length in shape))
    return tuple(shape), (draw(tile), draw(tile))


@st.composite
def footprints(draw, ndim, lengths=(3, 1, 2, 4)):
    shape = draw(st.tuples(*[st.sampled_from(lengths)] * ndim))
    footprint = values(shape, "u1", draw(_examples.seeds)) >= draw(st.sampled_from([0, 40]))
    footprint.flat[draw(st.integers(0, footprint.size - 1))] = True
    return footprint


def sorted_windows(array, footprint, origin, mode, cval):
    """The oracle for ranks, since SciPy rounds 64-bit integers. A NaN comes last."""
    halo = [(n // 2 + shift, (n - 1) // 2 - shift) for n, shift in zip(footprint.shape, origin, strict=True)]
    padded = np.pad(array, halo, PADDING[mode], **({"constant_values": cval} if mode == "constant" else {}))
    windows = np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)[..., footprint]
    return np.sort(windows.astype(array.dtype.newbyteorder("=")))


def at_rank(windows, rank):
    return np.where(windows[..., -1] != windows[..., -1], windows[..., -1], windows[..., rank])


@st.composite
def rank_calls(draw):
    shape, tiles = draw(shapes_and_tiles())
    array = extreme_values(shape, draw(st.sampled_from(TYPES)), draw(_examples.seeds))
    footprint = draw(footprints(len(shape)))
    size = int(footprint.sum())
    rank = draw(st.sampled_from([size // 2, 0, -1]) | st.integers(-size, size - 1))
    border = {"origin": [draw(origins(n)) for n in footprint.shape], "mode": draw(modes), "cval": 1}
    return array, tiles, footprint, rank, border, draw(st.sampled_from([kernels.LARGEST_NETWORK, 0]))


@pytest.mark.collective
@given_on_all_ranks(rank_calls(), 0.7)
def test_ranks_by_network_and_by_bisection(pool, example):
    array, tiles, footprint, rank, border, largest = example
    with without_scipy(), mock.patch.multiple(kernels, LARGEST_NETWORK=largest, _SHORTEST_SPACING=1):
        found = filtered(pool, "rank_filter", array, tiles, rank=rank, footprint=footprint, **border)
    assert_same(found, at_rank(sorted_windows(array, footprint, **border), rank))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("u2", (5, 5, 5)), ("u1", (7, 7, 7)), ("f4", (1, 12, 13)), ("i1", (2, 3, 50))],
    ids=str,
)
def test_the_median_of_large_windows(dtype, size):
    array = extreme_values((6, 9, 70), dtype, 1)
    with without_scipy():
        found = ndimage.median_filter(dn.asdataset(array), size=size)[...]
    windows = sorted_windows(array, np.ones(size, bool), [0] * 3, "reflect", 0)
    assert_same(found, at_rank(windows, windows.shape[-1] // 2))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("median_filter", {"size": (3, 201)}),
        ("maximum_filter", {"footprint": np.eye(201)}),
        ("convolve", {"weights": np.eye(201)}),
    ],
)
def test_a_window_that_dwarfs_the_data_is_left_to_scipy(monkeypatch, name, arguments):
    monkeypatch.setattr(_windows.WindowFilter, "compute", None)
    array = values((3, 4), "f8")
    found = getattr(ndimage, name)(dn.asdataset(array), mode="constant", **arguments)[...]
    assert_same(found, getattr(scipy.ndimage, name)(array, mode="constant", **arguments))


def test_the_sign_of_a_zero_does_not_depend_on_the_blocks(disk):
    array = np.where(values((12, 200), "?"), 0.0, -0.0)
    found = {filtered(disk, "median_filter", array, (-1, (n, 200)), size=3).tobytes() for n in (1, 5, 12)}
    assert len(found) == 1


@pytest.mark.parametrize("size", [7, 8, 9, 63, 64, 65, 513, 700])
def test_long_boxes_take_several_passes(size):
    array = np.random.default_rng(0).random((3, 1500), "f4")
    for name, data, axis in (("maximum_filter", array, 1), ("minimum_filter", array.T, 0)):
        with without_scipy():
            found = getattr(ndimage, name)(dn.asdataset(data), size=size, axes=axis, origin=2)[...]
        assert_same(found, getattr(scipy.ndimage, name)(data, size, axes=axis, origin=2))


@st.composite
def window_arguments(draw, ndim, lengths=(3, 1, 2, 4)):
    """A footprint for some axes, in any order, and origins that fit it however SciPy pairs them."""
    axes = draw(st.permutations(range(ndim)))[: draw(st.sampled_from([ndim, ndim, max(1, ndim - 1)]))]
    axes = draw(st.sampled_from([sorted(axes), axes]))
    if axes != sorted(axes):
        footprint = draw(footprints(len(axes), (3, 4)))
        return footprint, {"axes": axes, "origin": [draw(st.integers(-1, 0)) for _ in axes]}
    footprint = draw(footprints(len(axes), lengths))
    return footprint, {"axes": axes, "origin": [draw(origins(n)) for n in footprint.shape]}


@st.composite
def grey_calls(draw):
    shape, tiles = draw(shapes_and_tiles(4))
    name = draw(st.sampled_from([*GREY, "percentile_filter"]))
    dtype = draw(st.sampled_from(["u1", "f4", ">i2", "f8", "?"]))
    footprint, arguments = draw(window_arguments(len(shape)))
    windows = [{"footprint": footprint}, {"size": footprint.shape}]
    if name == "percentile_filter":
        arguments["percentile"] = draw(st.sampled_from([25, 0, 100, -10, 99.9, -100]))
        windows = windows[len(shape) == 1 :]  # SciPy ignores the holes in a line.
    elif dtype != "?":
        structure = values(footprint.shape, "f8", 2) // 20
        windows += [{"structure": structure}, {"structure": structure / 4, "footprint": footprint}]
    arguments |= {
        "mode": draw(modes),
        "cval": draw(st.sampled_from([1, 0])),
        **draw(st.sampled_from(windows)),
    }
    return values(shape, dtype, draw(_examples.seeds)), tiles, name, arguments


@pytest.mark.collective
@given_on_all_ranks(grey_calls(), 0.7)
def test_grey_morphology_and_percentiles(pool, example):
    array, tiles, name, arguments = example
    with warnings.catch_warnings(action="ignore", category=dn.DataWarning):
        found = filtered(pool, name, array, tiles, **arguments)
    assert_same(found, getattr(scipy.ndimage, name)(array.astype(array.dtype.newbyteorder("=")), **arguments))


@st.composite
def binary_calls(draw):
    shape, tiles = draw(shapes_and_tiles(4))
    share, seed = draw(st.sampled_from([50, 5, 95])), draw(_examples.seeds)
    array = (values(shape, "u1", seed) < share) * np.array(2, draw(st.sampled_from(["?", "u1", "f4"])))
    structure, arguments = draw(window_arguments(len(shape)))
    arguments = draw(st.sampled_from([{"structure": structure, **arguments}, {"axes": arguments["axes"]}]))
    arguments["mask"] = draw(st.sampled_from([None, values(shape, "u1", seed + 1) // 20]))
    arguments["iterations"] = draw(st.sampled_from([1, 2, 3, 12]))
    return array, tiles, draw(st.sampled_from(BINARY)), {"border_value": draw(st.integers(0, 1)), **arguments}


@pytest.mark.collective
@given_on_all_ranks(binary_calls(), 0.5)
def test_binary_morphology(pool, example):
    array, tiles, name, arguments = example
    expected = getattr(scipy.ndimage, name)(array, brute_force=True, **arguments)
    assert_same(filtered(pool, name, array, tiles, **arguments), expected)


@pytest.mark.collective
def test_a_mask_may_be_an_expression_and_limits_any_number_of_iterations(pool):
    array = values((30, 40), "u1")
    dataset, seed = pool.create_dataset("x", data=array, chunks=8), array == array.max()
    grown = functools.partial(
        ndimage.binary_dilation, dn.asdataset(seed), iterations=10**9, mask=dataset.expr > 30
    )
    expected = scipy.ndimage.binary_propagation(seed, mask=array > 30)
    assert_same(
        ndimage.binary_erosion(dataset, "z", mask=dataset)[...],
        scipy.ndimage.binary_erosion(array, mask=array),
    )
    assert_same(grown()[5:9, 20:], expected[5:9, 20:])
    assert_same(grown("y", pool=pool, dtype="u1")[...], expected.astype("u1"))


@st.composite
def correlation_calls(draw):
    shape, tiles = draw(shapes_and_tiles(4))
    array = values(shape, draw(st.sampled_from(TYPES)), draw(_examples.seeds))
    footprint, arguments = draw(window_arguments(len(shape)))
    weights = footprint * (values(footprint.shape, "f8", 3) - draw(st.sampled_from([-1, 30.5]))) / 256
    border = {"mode": draw(modes), "cval": draw(st.sampled_from([1, -2.5]))}
    dtype = draw(st.sampled_from(["f4", "u1", "u2", "i1", "i4", "u4", "i8", "f8"]))
    return (
        array,
        tiles,
        draw(st.sampled_from(["convolve", "correlate"])),
        dtype,
        {"weights": weights, **arguments, **border},
    )


@pytest.mark.collective
@given_on_all_ranks(correlation_calls(), 0.5)
def test_correlations_truncate_wrap_and_warn(pool, example):
    array, tiles, name, dtype, arguments = example
    by_scipy = functools.partial(getattr(scipy.ndimage, name), array.astype("f8"), **arguments)
    expected = by_scipy(output=dtype)
    lost = (abs(by_scipy() - expected) >= 1).any()
    with without_scipy(), warned("do not fit" if lost else None):
        assert_same(filtered(pool, name, array, tiles, dtype=dtype, **arguments), expected)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4"])
def test_a_correlation_reads_the_whole_range_of_a_type(dtype):
    array, weights = extreme_values((5, 90), dtype, 3), [[0.5, 0, 1e-17], [0, -0.25, 0]]
    found = ndimage.correlate(dn.asdataset(array), weights=weights, dtype="f8")[...]
    assert_same(found, scipy.ndimage.correlate(array, weights, "f8"))


@st.composite
def derivative_calls(draw):
    shape, tiles = draw(shapes_and_tiles())
    array = values(shape, draw(st.sampled_from(["f4", "u2", "f8", "c8"])), draw(_examples.seeds))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.sampled_from([3, 3, 2, 1, 0]))]
    arguments = {"axes": axes, "mode": [draw(modes) for _ in axes], "cval": draw(st.sampled_from([0, 2.5]))}
    name = draw(st.sampled_from(["laplace", "gaussian_laplace", "gaussian_gradient_magnitude"]))
    if name != "laplace":
        smoothed = axes if name == "gaussian_laplace" else shape
        arguments["sigma"] = [draw(st.sampled_from([1.5, 0.6, 0])) for _ in smoothed]
        arguments |= draw(st.sampled_from([{}, {"truncate": 2}, {"radius": 3}]))
    dtype = None if array.dtype.kind == "c" else draw(st.sampled_from([None, None, "i4"]))
    return array, tiles, name, dtype, arguments


@pytest.mark.collective
@given_on_all_ranks(derivative_calls(), 0.4)
def test_sums_of_derivatives(pool, example):
    array, tiles, name, dtype, arguments = example
    found = filtered(pool, name, array, tiles, dtype=dtype, **arguments)
    expected = getattr(scipy.ndimage, name)(array, output=dtype or np.result_type(array, "f4"), **arguments)
    if dtype:
        assert_same(found, expected)
    else:
        assert_close(found, expected, 100)


@pytest.mark.parametrize("name", GREY)
@pytest.mark.parametrize(
    "window", [{"size": (2, 3)}, {"structure": [[1, 0, 2], [0, 3, 0]]}], ids=["flat", "not"]
)
def test_a_nan_reaches_as_far_as_the_windows_do(name, window):
    array, marks = values((9, 12), "f4"), np.zeros((9, 12), bool)
    array[4, 5], marks[4, 5] = np.nan, True
    if name != "grey_dilation":
        marks = ~scipy.ndimage.grey_erosion(~marks, (2, 3))
    if name != "grey_erosion":
        marks = scipy.ndimage.grey_dilation(marks, (2, 3))
    expected = np.where(marks, np.nan, getattr(scipy.ndimage, name)(np.nan_to_num(array), **window))
    assert_same(getattr(ndimage, name)(dn.asdataset(array), **window)[...], expected)


@pytest.mark.parametrize("name", GREY)
def test_a_cval_of_nan_counts_only_in_the_constant_mode(name):
    array, arguments = values((4, 6), "i2"), {"structure": np.eye(3), "mode": "wrap", "cval": np.nan}
    with warned(None):
        found = getattr(ndimage, name)(dn.asdataset(array), dtype="f8", **arguments)[...]
    assert_same(found, getattr(scipy.ndimage, name)(array, output="f8", **arguments))


@pytest.mark.parametrize(
    ("array", "name", "arguments", "words"),
    [
        (np.array([-100, 100, -100], "i1"), "white_tophat", {"size": 3}, "last step do not fit int8"),
        (np.array([-100, 20, -100], "i1"), "white_tophat", {"size": 3}, None),
        (np.array([9, 9, 9], "u1"), "black_tophat", {"size": 3, "mode": "constant"}, "do not fit uint8"),
        (np.array([250, 3, 9], "u1"), "grey_dilation", {"structure": [9, 9, 9]}, "259.0 do not fit uint8"),
        (np.array([250, 3, 9], "u1"), "grey_dilation", {"structure": [5, 5, 5]}, None),
        (np.array([3, 250, 9], "u1"), "grey_dilation", {"structure": [9, 9, 9], "dtype": "i4"}, "Sums with"),
        (np.diag([0, 40, 0]), "laplace", {"dtype": "i1"}, "last step do not fit int8"),
        (np.diag([0, 30, 0]), "laplace", {"dtype": "i1"}, None),
        (np.array([0, 1e25]), "gaussian_gradient_magnitude", {"sigma": 1, "dtype": "f4"}, "fit float32"),
    ],
)
def test_values_that_do_not_fit_are_scipys_with_a_warning(disk, array, name, arguments, words):
    with warned(words):
        found = getattr(ndimage, name)(dn.asdataset(array), "y", pool=disk, **arguments)
    own = {key.replace("dtype", "output"): value for key, value in arguments.items()}
    with np.errstate(all="ignore"):
        assert_same(found[...], getattr(scipy.ndimage, name)(array, **own))


@pytest.mark.parametrize(
    ("kind", "dtype", "cval", "compiled"),
    [("u1", "f4", 7, True), ("f4", "f4", 0.1, True), ("f4", "f8", 0.1, False), ("u1", "f4", 2.5, False)],
)
def test_a_border_is_not_rounded_to_the_inputs_type(kind, dtype, cval, compiled):
    array, arguments = np.zeros((4, 5), kind), {"size": 3, "mode": "constant", "cval": cval}
    with without_scipy() if compiled else contextlib.nullcontext():
        found = ndimage.maximum_filter(dn.asdataset(array), dtype=dtype, **arguments)[...]
    assert_same(found, scipy.ndimage.maximum_filter(array, output=dtype, **arguments))


CALLS = [
    ("rank_filter", {"rank": 2, "size": 3}),
    ("rank_filter", {"rank": 3, "size": 3}),
    ("grey_erosion", {"size": 3}),
    ("grey_erosion", {"size": 3, "mode": "wrap"}),
    ("grey_erosion", {"size": 3, "origin": 1}),
    ("grey_erosion", {"footprint": np.eye(3)}),
    ("grey_dilation", {"size": 3}),
    ("white_tophat", {"size": 3}),
    ("black_tophat", {"size": 3}),
    ("correlate", {"weights": [[1, 2]]}),
    ("correlate", {"weights": [[1, 3]]}),
    ("binary_opening", {}),
    ("binary_opening", {"iterations": 2}),
    ("binary_opening", {"border_value": 1}),
    ("laplace", {}),
]


def test_expressions_pickle_and_are_told_apart_for_resuming():
    array, outlines = values((12, 13), "f4") // 10, set()
    for name, arguments in CALLS:
        expression = getattr(ndimage, name)(dn.asdataset(array).expr + 0, **arguments)
        source = pickle.loads(pickle.dumps(expression._slot.get()))
        expected = getattr(scipy.ndimage, name)(array, **arguments)
        assert_same(source.peek((slice(3, 9), slice(0, 5))), expected[3:9, :5])
        outlines.add(outline(source))
    assert len(outlines) == len(CALLS)


@pytest.mark.parametrize("name", ["white_tophat", "binary_closing", "laplace", "median_filter"])
def test_empty_and_0d_arrays(name):
    function = functools.partial(getattr(ndimage, name), **({"size": 3} if name[0] in "wm" else {}))
    assert function(dn.asdataset(np.zeros((0, 4))))[...].shape == (0, 4)
    assert function(dn.asdataset(1.0))[()] == (name != "white_tophat")


@pytest.mark.parametrize(
    ("name", "arguments", "error", "words"),
    [
        ("rank_filter", {"size": 3}, TypeError, "missing a required argument: 'rank'"),
        ("rank_filter", {"rank": 9, "size": 3}, ValueError, "pass -9 to 8"),
        ("rank_filter", {"rank": 1.5, "size": 3}, TypeError, "rank must be an integer"),
        ("rank_filter", {"rank": 1, "size": 3, "origin": 2}, ValueError, "origin=2 lies outside the window"),
        ("percentile_filter", {"percentile": np.nan, "size": 3}, ValueError, "from -100 to 100"),
        ("percentile_filter", {"percentile": "5", "size": 3}, TypeError, "must be a number"),
        ("median_filter", {"footprint": np.zeros((3, 3))}, ValueError, "footprint has no true cell"),
        ("grey_opening", {}, ValueError, "either size or footprint"),
        ("grey_erosion", {"size": 3, "structure": np.eye(3)}, ValueError, "no size beside it"),
        ("grey_erosion", {"footprint": np.eye(2), "structure": np.eye(3)}, ValueError, "footprint has shape"),
        ("grey_erosion", {"structure": [[np.nan]]}, ValueError, "structure must be finite"),
        ("white_tophat", {"size": 3, "dtype": "u1"}, TypeError, "cannot give uint8 for float64"),
        ("binary_erosion", {"iterations": 0.5}, TypeError, "iterations must be an integer"),
        ("binary_erosion", {"structure": [1, 1]}, ValueError, "1 entries, but there are 2 axes"),
        ("binary_erosion", {"mask": np.ones(4)}, ValueError, r"mask has shape \(4,\)"),
        ("binary_erosion", {"mask": np.ones((4, 4), "c8")}, TypeError, "not defined for the type complex64"),
        ("binary_closing", {"border_value": 0.5}, TypeError, "border_value must be an integer"),
        ("gaussian_laplace", {"sigma": 1, "order": 1}, TypeError, "unexpected keyword argument 'order'"),
        ("gaussian_laplace", {"sigma": -1}, ValueError, "sigma must be finite and not negative"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(disk, name, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(dn.asdataset(np.zeros((4, 4))), "y", pool=disk, **arguments)
    assert not list(disk)
