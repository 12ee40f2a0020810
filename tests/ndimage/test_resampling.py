"""The affine transforms against SciPy on the whole array."""

import itertools
import math
import pickle
import platform
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph import blocks
from dosna_like._graph.chunked import shared_cache
from dosna_like._plan import resources
from dosna_like.base.grid import extent
from tests.support import counting_decodes, given_on_all_ranks, warned

MODES = ["constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap"]
SAME_ROUNDING = platform.machine() == "x86_64"  # Elsewhere, SciPy's compiler may fuse products and sums.
POLES = [0, 0, 0.18, 0.27, 0.4, 0.5]
TYPES = ["f4", "f8", "u1", "u2", ">i2", "i4", "i8", "c8", "?"]


def noise(shape, dtype, seed=0):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = random.uniform(0 if dtype.kind == "u" else -255, 255, (2, *shape))
    return (
        values[0] > 0
        if dtype.kind == "b"
        else (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)
    )


def some_call(seed):
    """Round numbers give ties between cells and between integers, where the last bit decides."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def numbers(shape, limit):
        step = pick(1, 0.5, 0.1, 1 / 3, 1e-9)
        return np.round(random.uniform(-limit, limit, shape) / step) * step

    ndim = pick(1, 2, 2, 2, 3, 3, 4)
    shape = tuple(
        pick(1, 2, 3, *random.integers(4, [0, 600, 45, 15, 7][ndim], 5).tolist()) for _ in range(ndim)
    )
    array = noise(shape, pick(*TYPES), seed)
    name = pick("affine_transform", "affine_transform", "zoom", "shift", "rotate" if ndim > 1 else "shift")
    reach = pick(1, 4, max(shape), 5 * max(shape))
    if name == "affine_transform":
        form = pick("full", "full", "diagonal", "homogeneous")
        result = tuple(
            random.integers(1, max(shape) + 3, pick(ndim, max(1, ndim - 1)) if form == "full" else ndim)
        )
        matrix, offset = numbers((ndim, len(result)), pick(1, 1, 3)), numbers(ndim, reach)
        given = {"matrix": matrix, "offset": offset, "output_shape": result}
        if form == "diagonal":
            given["matrix"] = np.where(matrix[0] == 0, 1, matrix[0])
        elif form == "homogeneous":
            rows = np.vstack([np.c_[matrix, offset], np.eye(ndim + 1)[-1]])
            given |= {"matrix": rows[: ndim + pick(0, 1)], "offset": 0}
    elif name == "zoom":
        given = {"zoom": pick(2, 0.5, 1, *[abs(numbers(ndim, 2)) + 0.3] * 4), "grid_mode": pick(False, True)}
    elif name == "shift":
        given = {"shift": pick(numbers(ndim, reach), float(numbers((), reach)))}
    else:
        axes = tuple((random.permutation(ndim)[:2] - pick(0, ndim)).tolist())
        given = {
            "angle": pick(90, 45, 180, -30, random.uniform(-400, 400)),
            "axes": axes,
            "reshape": pick(True, False),
        }
    given |= {
        "order": pick(0, 1, 3, 0, 1, 3, 2, 4, 5),
        "mode": pick(*MODES),
        "cval": pick(0, 7, 2.6),
        "prefilter": pick(True, True, False),
    }
    if array.dtype.kind == "c":
        given["cval"] *= 1 - 2j
    dtype = None if array.dtype.kind == "c" else pick(None, None, None, "f8", "f4", "u1", "i2")
    chunks = tuple(int(random.integers(max(1, length // 3), length + 1)) for length in shape)
    return array, chunks, name, given, dtype, pick(1 << 21, 1 << 11, 1 << 9)


def by_scipy(array, name, given, dtype):
    if array.dtype.kind != "c":
        return getattr(scipy.ndimage, name)(array, output=dtype, **given)
    # SciPy's zoom drops grid_mode for complex input.
    real, imaginary = (
        by_scipy(f(array), name, given | {"cval": f(given["cval"])}, None) for f in (np.real, np.imag)
    )
    return real + 1j * imaginary


def rounded_across_an_edge(shape, name, given):
    """The cells of the result whose coordinates rounding alone has put outside."""
    plain = getattr(ndimage, name)(dn.asdataset(np.zeros(shape)), **given | {"cval": 0, "prefilter": False})
    transform = plain._slot.get()._transform
    indices, found = np.indices(transform.shape), np.zeros(transform.shape, bool)
    for row, origin, length in zip(transform.matrix, transform.origin, shape, strict=True):
        at = sum((x * (i + lead) for x, i, lead in zip(row, indices, transform.lead, strict=True)), origin)
        beyond = np.maximum(-at, at - (length - 1))
        found |= (beyond > 0) & (beyond < 1e-11)
    return found


def assert_like_scipy(found, array, name, given, dtype):
    expected, order = by_scipy(array, name, given, dtype), given["order"]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    if given["mode"] in ("constant", "wrap"):  # There SciPy is wrong, and another test has the values.
        expected = np.where(rounded_across_an_edge(array.shape, name, given), found, expected)
    # In these modes, SciPy's spline misses the data on a short axis.
    shortest = min([length for length in array.shape if length > 1], default=99)
    error = 1e-9 + 2000 * POLES[order] ** (2 * shortest) * (given["mode"] in MODES[4:6])
    error += 1e-6 * (order > 3 and given["mode"] == "nearest")  # Its padding is such an axis.
    if order == 0 or (order == 1 and array.ndim < 4 and SAME_ROUNDING):
        np.testing.assert_array_equal(found, expected)
    elif found.dtype.kind in "fc":
        np.testing.assert_allclose(found, expected, 2 * np.finfo(found.dtype).eps, error)
    else:  # Only a value on the border between two results may differ.
        wrong = found != expected
        exact = by_scipy(array, name, given, "f8")[wrong]
        from_border = abs(exact) - 1 if found.dtype == bool else abs(exact - found[wrong]) - 0.5
        np.testing.assert_allclose(from_border, 0, atol=error)


@pytest.mark.collective
@given_on_all_ranks(st.integers(0, 1 << 32), 0.7)
def test_every_transform(pool, seed):
    array, chunks, name, given, dtype, piece_bytes = some_call(seed)
    ds, function = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True), getattr(ndimage, name)
    with warnings.catch_warnings(action="ignore"):
        whole = function(dn.asdataset(array), dtype=dtype, **given)[...]
        assert_like_scipy(whole, array, name, given, dtype)
        with mock.patch.object(blocks, "SMALLEST", max(piece_bytes, whole.size // 2)):
            stored = function(ds, "y", dtype=dtype, overwrite=True, **given)
    np.testing.assert_array_equal(stored[...], whole, strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_small_pieces_of_a_long_line_far_beyond_its_ends(mode):
    line = noise((301,), "f8")
    for order, step in [(0, 0.5), (0, -2.5), (1, -0.7), (3, 1.3), (4, -1.1), (5, 0.9)]:
        given = {"matrix": [[step]], "offset": -700 * np.sign(step), "output_shape": (1500,)}
        given |= {"order": order, "mode": mode, "cval": -3}
        with mock.patch.object(blocks, "SMALLEST", 256):
            found = ndimage.affine_transform(dn.asdataset(line), **given)[...]
        assert_like_scipy(found, line, "affine_transform", given, None)


@pytest.mark.parametrize("mode", MODES)
def test_coordinates_within_rounding_of_an_edge(mode):
    line = noise((9,), "f8")
    for edge, nudge, order in itertools.product([-36, -18, -16, -9, 0, 8, 9], [-1e-17, 0, 4e-15], [0, 1]):
        given = {"matrix": [[1]], "offset": edge + nudge, "output_shape": (1,), "order": order, "mode": mode}
        found = ndimage.affine_transform(dn.asdataset(line), **given)[...]
        assert_like_scipy(found, line, "affine_transform", given, None)


@pytest.mark.parametrize("mode", [*MODES[:-1], pytest.param(MODES[-1], marks=pytest.mark.collective)])
def test_any_coordinates_in_any_order(disk, mode):
    random = np.random.default_rng(MODES.index(mode))
    for order, shape, dtype in zip(
        range(6), random.permutation([(300, 1), (40, 50)] * 3), TYPES, strict=False
    ):
        array = noise(shape, "c16" if order == 3 else "f8" if order > 1 else dtype)
        places = np.round(random.uniform(-1.5, 2.5, (2, 9, 20)) * shape[:, None, None], order % 2 * 3)
        places[:, :5] = random.uniform(-1, shape[:, None, None], (2, 5, 20))
        x, given = (
            disk.create_dataset(f"x{order}", data=array, chunks=16),
            dict(order=order, mode=mode, cval=7),
        )
        rows = [dn.asdataset(each, chunks=(4, 20)) for each in places]
        with mock.patch.multiple(blocks, SMALLEST=1024, LARGEST=8192):
            found = ndimage.map_coordinates(x, f"y{order}", rows, **given)[...]
        expected = scipy.ndimage.map_coordinates(array, places, **given)
        np.testing.assert_allclose(found, expected, atol=1e-6 * (order > 1), rtol=0, strict=True)
        np.testing.assert_array_equal(ndimage.map_coordinates(x, places, **given)[...], found)


def test_coordinates_that_are_not_finite():
    line, places = dn.asdataset(np.arange(5.0)), [[np.nan, np.inf, -np.inf, 1e300]]
    for mode, expected in dict(constant=[9] * 4, nearest=[9, 4, 0, 4], mirror=[9] * 3).items():
        found = ndimage.map_coordinates(line, places, order=1, mode=mode, cval=9)
        assert found[...].tolist()[: len(expected)] == expected


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_the_coefficients_of_a_spline(order):
    x = dn.asdataset(array := noise((120, 40), "c8" if order == 2 else "i2"))
    for mode in MODES:
        expected = scipy.ndimage.spline_filter(
            array.astype(complex if order == 2 else float), order, None, mode
        )
        np.testing.assert_allclose(
            ndimage.spline_filter(x, order, mode=mode)[50:70], expected[50:70], atol=1e-9
        )
    if order > 2:
        found = ndimage.spline_filter(x, order, "i4")[50:70]
        np.testing.assert_array_equal(
            found, scipy.ndimage.spline_filter(array, order, "i4")[50:70], strict=True
        )


class Watched:
    """Ones, as an array that is far too large to hold. It notes the shape of each read."""

    shape, dtype = (5000, 5000, 5000), np.dtype("f4")

    def __init__(self):
        self.reads = []

    def __getitem__(self, region):
        self.reads.append(extent(region))
        assert math.prod(extent(region)) < 1 << 23
        return np.broadcast_to(np.float32(1), extent(region))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("zoom", {"zoom": 0.02, "order": 1}),
        ("zoom", {"zoom": 0.02, "order": 3}),
        ("affine_transform", {"matrix": [[35, 35, 0], [-35, 35, 0], [0, 0, 50]], "order": 0, "mode": "wrap"}),
        ("downsample", {"factors": 50}),
        ("map_coordinates", {"coordinates": np.indices((6, 6, 6)) * 900.5, "order": 1}),
    ],
)
def test_shrinking_reads_a_little_at_a_time(name, given):
    shrunk = getattr(ndimage, name)(dn.asdataset(Watched()), **given)
    np.testing.assert_allclose(shrunk[:6, :6, :6], 1, 1e-6)


@pytest.mark.parametrize(("mode", "cells"), [("constant", 0), ("grid-wrap", 16**3), ("mirror", 16**3)])
def test_a_region_reads_only_the_cells_around_it(mode, cells):
    array = Watched()
    ndimage.shift(dn.asdataset(array), shift=(3.5, 3.5, 9000.5), order=1, mode=mode)[:8, :8, :8]
    assert sum(map(math.prod, array.reads)) <= cells


@pytest.mark.collective
def test_turning_compressed_frames_decodes_each_only_a_few_times(disk):
    array = noise((64, 64, 64), "f4")
    frames = disk.create_dataset("x", data=array, chunks=(1, -1, -1), compression="zstd")
    with (
        mock.patch.multiple(blocks, SMALLEST=1 << 15, LARGEST=1 << 15),
        mock.patch.object(resources, "SMALL", 0),
        mock.patch.object(shared_cache, "capacity", 0),
        counting_decodes() as decodes,
    ):
        turned = ndimage.rotate(frames, "y", 90, order=1, chunks=-1)
    assert decodes[0] <= 3 * 64
    np.testing.assert_array_equal(turned[...], np.rot90(array))


def test_zooming_keeps_labels_of_64_bits():
    labels = np.array([2**64 - 1, 2**53 + 1], "u8")
    assert ndimage.zoom(dn.asdataset(labels), zoom=2, order=0)[:].tolist() == labels.repeat(2).tolist()


def test_an_expression_pickles_and_follows_its_input(pool):
    array, amounts = noise((20, 30), "f8"), [1.5, -2]
    ds = pool.create_dataset("x", data=array, chunks=7)
    moved = ndimage.shift(ndimage.rotate(ds.expr + 1, angle=20), shift=amounts, mode="nearest")
    amounts[0] = 0
    ds.apply(np.negative)
    expected = scipy.ndimage.shift(scipy.ndimage.rotate(1 - array, 20), [1.5, -2], mode="nearest")
    np.testing.assert_allclose(moved[3:, ::2], expected[3:, ::2], atol=1e-9)
    zoomed = ndimage.zoom(dn.asdataset(array), zoom=2)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(zoomed))[...], zoomed[...])


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("zoom", {"zoom": 2, "grid_mode": True}),
        ("rotate", {"angle": 30}),
        ("affine_transform", {"matrix": [2, 0], "offset": [1, 3]}),
    ],
)
def test_matrix_and_offset_give_the_coordinates(name, given):
    array = noise((9, 12), "f8")
    result = getattr(ndimage, name)(dn.asdataset(array), mode="nearest", **given)
    source = result._slot.get()
    expected = scipy.ndimage.affine_transform(
        array, source.matrix, source.offset, result.shape, mode="nearest"
    )
    np.testing.assert_allclose(result[...], expected, atol=1e-9)


def test_nan_stays_near():
    array = noise((80, 3, 80), "f4")
    array[5, 1, 5] = np.nan
    ds, given = dn.asdataset(array), {"angle": 10, "axes": (0, 2), "order": 1, "cval": np.nan}
    np.testing.assert_array_equal(ndimage.rotate(ds, **given)[...], scipy.ndimage.rotate(array, **given))
    missing = np.isnan(ndimage.shift(ds, shift=0.5, mode="mirror")[...])
    assert missing[5, 1, 5] and not missing[37:].any()
    with warned("NaN has no value in int16"):
        ndimage.shift(ds, shift=1, order=0, dtype="i2")[...]


def test_results_at_the_limits_of_their_types(disk):
    ds = dn.asdataset(np.array([-1e300, 2.5, 1e300]))
    assert ndimage.shift(ds, shift=0, order=0, dtype="u8")[:].tolist() == [0, 3, 2**64 - 2048]
    with warned("too large for float16"):
        assert ndimage.shift(ds, "y", 0, 0, dtype="f2", pool=disk)[:].tolist() == [-np.inf, 2.5, np.inf]
    with warned("'grid-constant' suits it better"):
        assert ndimage.zoom(dn.asdataset(np.ones((0, 4))), "empty", 2, grid_mode=True, pool=disk).shape == (
            0,
            8,
        )


@pytest.mark.parametrize(
    ("name", "given", "error", "words"),
    [
        ("rotate", {}, TypeError, "missing a required argument: 'angle'"),
        ("rotate", {"angle": 5, "axes": (0, -2)}, ValueError, "two different axes"),
        ("rotate", {"angle": [5, 6]}, TypeError, "one number"),
        ("zoom", {"zoom": 2, "order": 6}, ValueError, "an order from 0 to 5, not 6"),
        ("spline_filter", {"order": 1}, ValueError, "an order from 2 to 5"),
        ("map_coordinates", {"coordinates": [1, 2]}, ValueError, "then the axes of the result"),
        ("map_coordinates", {"coordinates": [[1j], [2]]}, TypeError, "real numbers"),
        ("zoom", {"zoom": 1e300}, ValueError, "more than 2"),
        ("zoom", {"zoom": -1}, ValueError, "must not be negative"),
        ("zoom", {"zoom": 2, "output": np.empty(3)}, TypeError, "writes to no array"),
        ("shift", {"shift": np.nan}, ValueError, "shift must be finite"),
        ("shift", {"shift": "1"}, TypeError, "real numbers"),
        ("shift", {"shift": 1e17}, ValueError, "coordinates beyond"),
        ("shift", {"shift": 1, "mode": "edge"}, ValueError, "mode must be one of"),
        ("shift", {"shift": 1, "cval": 1j}, TypeError, "is complex"),
        ("affine_transform", {"matrix": np.eye(4)}, ValueError, "a row for each"),
        ("affine_transform", {"matrix": np.ones((3, 3))}, ValueError, "the last row"),
        ("affine_transform", {"matrix": np.eye(3), "offset": 1}, ValueError, "leave out offset="),
    ],
)
def test_refusals(name, given, error, words):
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(dn.asdataset(np.zeros((4, 4))), **given)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_rounding_takes_no_sample_across_the_edge(order, mode):
    options = dict(order=order, mode=mode)
    np.testing.assert_allclose(ndimage.zoom(dn.asdataset(np.ones((32, 48))), zoom=0.5, **options)[...], 1)
    for old, new in itertools.product(range(26, 34), range(12, 29, 2)):
        zoomed = ndimage.zoom(dn.asdataset(np.arange(1.0, old + 1)), zoom=new / old, **options)
        np.testing.assert_allclose([zoomed[0], zoomed[-1], zoomed[...][-1]], [1, old, old])
    array = noise((9, 9), "f8")
    ds, cos = dn.asdataset(array), math.cos(math.pi / 2)
    for found, expected in [
        (
            ndimage.affine_transform(ds, matrix=[[cos, 1], [-1, cos]], offset=(0, 8), **options),
            np.rot90(array),
        ),
        (ndimage.rotate(ds, angle=math.degrees(11 * math.pi / 2), **options), np.rot90(array, 3)),
        (ndimage.shift(ds, shift=0.1 + 0.2 - 0.3, **options), array),
    ]:
        np.testing.assert_allclose(found[...], expected, atol=1e-9)
    line = ndimage.affine_transform(ds.lazy[0, :4], matrix=[0.1], offset=0.1, output_shape=(30,), **options)
    assert line[-1] == pytest.approx(array[0, 3])
    beyond = ndimage.shift(ds, shift=(1e-9, 0), **options)[0]
    np.testing.assert_allclose(beyond, array[-1] * (mode == "wrap"), atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_turn_that_keeps_the_rows(mode):
    for shape, dtype, angle in [
        ((9, 14, 20), "u2", 31),
        ((3, 8, 7, 17), "f8", 135),
        ((12, 5, 33), "c8", -7.7),
    ]:
        given = {"angle": angle, "axes": (0, -2), "order": 1, "mode": mode, "cval": 7}
        turned = ndimage.rotate(dn.asdataset(array := noise(shape, dtype)), **given)
        assert turned._slot.get()._blends_rows
        assert_like_scipy(turned[...], array, "rotate", given, None)
        np.testing.assert_array_equal(turned[2:5, ..., 3:11], turned[...][2:5, ..., 3:11])
