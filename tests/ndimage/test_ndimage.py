"""Every filter against SciPy on the whole array."""

import contextlib
import inspect
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._graph.arrays import ArraySource
from dosna_like.ndimage import _cells, _separable
from dosna_like.ndimage._block_filter import BlockFilter
from dosna_like.ndimage._calls import image_filter
from dosna_like.testing import _examples
from dosna_like.testing._examples import assert_same, values
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import given_on_all_ranks, warned

pytestmark = pytest.mark.collective
PADDING = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
modes = st.sampled_from(list(PADDING))
weights = st.lists(st.integers(-8, 8).map(lambda n: n / 4), min_size=1, max_size=11)


@contextlib.contextmanager
def blocks_of(tile):
    """Left alone, the filters would take a small array in one block."""
    with mock.patch("dosna_like._plan.blocks.halo_blocks", lambda *_: tile):
        yield


def origins(length):
    return st.integers(-(length // 2), (length - 1) // 2)


@st.composite
def volumes(draw, types):
    shape = list(draw(_examples.shapes(1, 6)))
    if draw(st.booleans()):  # Long rows take the vectorised paths.
        shape[draw(st.sampled_from([-1, -1, 0]))] = draw(st.sampled_from([70, 17, 131]))
    dtype = np.dtype(draw(st.sampled_from(types)))
    array = values(tuple(shape), dtype, draw(_examples.seeds))
    tile = st.tuples(*(st.integers(max(1, length // 3), length) for length in shape))
    return array, draw(tile), draw(tile)


@st.composite
def separable_calls(draw):
    array, chunks, blocks = draw(volumes(["f4", "f4", "f8", "u2", ">i2", "?", "c8"]))

    def each(strategy):
        return draw(strategy | st.tuples(*[strategy] * array.ndim))

    axis, kernel = draw(st.integers(-array.ndim, array.ndim - 1)), draw(weights)
    sizes = draw(st.tuples(*[st.integers(1, 8)] * array.ndim))
    line = {"axis": axis, "mode": draw(modes)}
    taps = {"weights": kernel, "origin": draw(origins(len(kernel))), **line}
    sigmas, orders = st.sampled_from([1.5, 0.5, 3, 0]), st.sampled_from([0, 0, 1, 2, 3])
    calls = {
        "gaussian_filter": {"sigma": each(sigmas), "order": each(orders), "mode": each(modes)},
        "gaussian_filter1d": {"sigma": 1.2, "order": draw(orders), "truncate": 2.5, **line},
        "uniform_filter": {"size": sizes, "origin": [draw(origins(n)) for n in sizes], "mode": each(modes)},
        "convolve1d": taps,
        "correlate1d": taps,
        "sobel": {"axis": axis, "mode": each(modes)},
        "prewitt": {"axis": axis, "mode": each(modes)},
        "uniform_filter1d": {"size": len(kernel), "origin": taps["origin"], **line},
    }
    name = draw(st.sampled_from(list(calls)))
    if name == "gaussian_filter" and draw(st.booleans()):
        axes = draw(st.permutations(range(array.ndim)))[: draw(st.integers(1, array.ndim))]
        calls[name] = {"sigma": [1 + n for n in axes], "radius": 3, "axes": axes, "mode": draw(modes)}
    return array, chunks, blocks, name, calls[name] | {"cval": draw(st.sampled_from([0.0, -2.5]))}


def assert_close(found, expected, scale):
    tolerance = 20 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale, strict=True)


@given_on_all_ranks(separable_calls(), 1.5)
def test_separable_filters(pool, example):
    array, chunks, blocks, name, arguments = example
    dataset = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    with blocks_of(blocks):
        found = getattr(ndimage, name)(dataset, "y", overwrite=True, **arguments)
    dtype = array.dtype if array.dtype.kind in "fc" else np.float32
    expected = getattr(scipy.ndimage, name)(array, output=dtype, **arguments)
    assert_close(found[...], expected, 100)
    assert found.chunks == chunks


@st.composite
def kernel_lists(draw):
    array, chunks, blocks = draw(volumes(["f4", "f8"]))
    return array, chunks, blocks, [draw(st.none() | weights) for _ in array.shape], draw(modes)


@given_on_all_ranks(kernel_lists(), 0.4)
def test_separable_filter_convolves_each_axis(disk, example):
    array, chunks, blocks, kernels, mode = example
    with blocks_of(blocks):
        dataset = dn.asdataset(array, chunks=chunks)
        found = ndimage.separable_filter(dataset, "y", kernels, mode, 1.5, pool=disk, overwrite=True)
    for axis, kernel in enumerate(kernels):
        array = (
            array if kernel is None else scipy.ndimage.convolve1d(array, kernel, axis, mode=mode, cval=1.5)
        )
    assert_close(found[...], array, abs(array).max())


@st.composite
def window_calls(draw):
    array, chunks, blocks = draw(volumes(["f4", "u1", ">i2", "f8"]).filter(lambda found: found[0].ndim < 4))
    sizes = draw(st.tuples(*[st.sampled_from([3, 1, 2, 4, 9])] * array.ndim))
    name = draw(
        st.sampled_from(["median_filter", "minimum_filter", "maximum_filter", "convolve", "correlate"])
    )
    kernel = values(sizes, "i4", 1) % 3
    kernel.flat[0] = 1
    windows = [{"size": sizes}, {"footprint": kernel > 0}] if "filter" in name else [{"weights": kernel / 64}]
    arguments = {"origin": [draw(origins(n)) for n in sizes], "cval": 7, **draw(st.sampled_from(windows))}
    return array, chunks, blocks, name, draw(modes), arguments


@given_on_all_ranks(window_calls())
def test_windowed_filters(pool, example):
    array, chunks, blocks, name, mode, arguments = example
    dataset = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    with blocks_of(blocks):
        found = getattr(ndimage, name)(dataset, "y", mode=mode, overwrite=True, **arguments)
    padded = np.pad(array, 9, PADDING[mode], **({"constant_values": 7} if mode == "constant" else {}))
    expected = getattr(scipy.ndimage, name)(padded, **arguments)[(slice(9, -9),) * array.ndim]
    assert_same(found[...], expected.astype(array.dtype.newbyteorder("=")))


@pytest.mark.parametrize(
    ("data", "chunks", "name", "arguments", "expected"),
    [
        ([5, 1, 9, 3, 7, 2, 8], 1, "median_filter", {"size": 5}, [5, 5, 5, 3, 7, 7, 7]),
        (range(6), 5, "correlate", {"weights": np.ones(5)}, [4, 6, 10, 15, 19, 21]),
        (range(6), 5, "correlate1d", {"weights": np.ones(5)}, [4, 6, 10, 15, 19, 21]),
        ([1.0, 2.0], 1, "correlate", {"weights": np.ones(7)}, [11, 10]),
        ([1.0, 2.0], 1, "correlate1d", {"weights": np.ones(7)}, [11, 10]),
        ([9.0] + [0] * 7, 4, "uniform_filter", {"size": 3, "mode": "wrap"}, [3, 3, 0, 0, 0, 0, 0, 3]),
        ([0, 1, 2], 1, "correlate", {"weights": np.ones(3), "mode": "constant"}, [1, 3, 3]),
        ([0, 1, 2], 1, "correlate1d", {"weights": np.ones(3), "mode": "constant"}, [1, 3, 3]),
    ],
)
def test_halos_deeper_than_a_chunk_or_the_axis(pool, data, chunks, name, arguments, expected):
    dataset = pool.create_dataset("x", data=np.array(data), chunks=chunks)
    assert getattr(ndimage, name)(dataset, "whole", **arguments)[:].tolist() == expected
    with blocks_of((chunks,)):
        assert getattr(ndimage, name)(dataset, "by chunk", **arguments)[:].tolist() == expected


@pytest.mark.parametrize("chunks", [(64, 64, 64), (1, -1, -1)], ids=str)
def test_a_volume_of_many_blocks(pool, chunks):
    array = values((150, 140, 260), "u2")
    dataset = pool.create_dataset("x", data=array, chunks=chunks, compression="lz4")
    found = ndimage.gaussian_filter(dataset, "y", 1.5)[...]
    if dn.mpi_is_root():
        assert_close(found, scipy.ndimage.gaussian_filter(array, 1.5, output="f4"), 0)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2,), (1, 2), (1, 0, 2), (2, 1)], ids=str)
def test_results_that_are_made_as_chunks(pool, monkeypatch, axes, dtype):
    monkeypatch.setattr(_separable, "_LARGE_CHUNK", 0)
    array = values((13, 10, 290), "u1")
    dataset = pool.create_dataset("x", data=array, chunks=(3, 4, 70))
    with blocks_of((6, 8, 210)):
        found = ndimage.gaussian_filter(dataset, "y", 1, axes=axes, mode="wrap", dtype=dtype)[...]
    expected = scipy.ndimage.gaussian_filter(array, 1, axes=axes, mode="wrap", output="f8")
    np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(dtype).eps)


@st.composite
def wide_calls(draw):
    """Planes that are wide enough to be read in place, in blocks of several batches."""
    rows = draw(st.sampled_from([(), (5,), (3, 4)]))
    shape = draw(st.sampled_from([21, 1, 3, 9])), *rows, draw(st.sampled_from([150, 64, 97]))
    array = values(shape, draw(st.sampled_from(["f4", "u2", "f8"])), draw(_examples.seeds))
    chunks = (*(draw(st.integers(1, n)) for n in shape[:-1]), draw(st.sampled_from([32, 37, 64])))
    blocks = tuple(
        min(n, step * draw(st.sampled_from([2, 30]))) for n, step in zip(shape, chunks, strict=True)
    )
    kernels = [draw(weights | st.none()) for _ in shape]
    return array, chunks, blocks, kernels, draw(modes)


@given_on_all_ranks(wide_calls(), 0.6)
def test_reading_in_place_gives_the_bits_that_a_copy_gives(pool, example):
    array, chunks, blocks, kernels, mode = example
    dataset = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True)
    with blocks_of(blocks), mock.patch.multiple(_separable, _BATCH=0, _SLAB=1024, _LARGE_CHUNK=0):
        found = ndimage.separable_filter(dataset, "y", kernels, mode, 1.5, overwrite=True)[...]
        with mock.patch.object(_separable, "in_place", lambda *_: None):
            assert_same(
                ndimage.separable_filter(dataset, "y", kernels, mode, 1.5, overwrite=True)[...], found
            )
    expected = array.astype(found.dtype)
    for axis, kernel in enumerate(kernels):
        if kernel is not None:
            expected = scipy.ndimage.convolve1d(expected, kernel, axis, mode=mode, cval=1.5)
    assert_close(found, expected, abs(expected).max())


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i8", "u8"])
def test_integers_are_read_in_place_over_their_whole_range(disk, monkeypatch, dtype):
    limits = np.iinfo(dtype)
    array = np.random.default_rng(0).integers(limits.min, limits.max, (9, 100), dtype, endpoint=True)
    monkeypatch.setattr(_separable, "copy_block", None)
    found = ndimage.gaussian_filter(disk.create_dataset("x", data=array, chunks=(4, 64)), "y", 1)[...]
    assert_close(found, scipy.ndimage.gaussian_filter(array.astype("f8"), 1).astype("f4"), limits.max / 20)


def test_unaligned_memory_is_read_in_place(disk, monkeypatch):
    array = np.frombuffer(b"\0" + values((9, 100), "f4").tobytes(), "f4", offset=1).reshape(9, 100)
    monkeypatch.setattr(_separable, "copy_block", None)
    found = ndimage.gaussian_filter(dn.asdataset(array), "y", 1, pool=disk)[...]
    assert_close(found, scipy.ndimage.gaussian_filter(array, 1), 0)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda array: array[::-1],
        lambda array: array.astype(">f4"),
        lambda array: array.astype("f2"),
        lambda array: array > 50,
    ],
    ids=["Fortran", "reversed", "swapped", "half", "bool"],
)
def test_memory_that_the_kernel_cannot_read_is_copied(disk, disguise):
    array = disguise(values((9, 100), "f4"))
    assert _cells.in_place(ArraySource(array), ()) is None
    found = ndimage.gaussian_filter(dn.asdataset(array), "y", 1, pool=disk, dtype="f4")[...]
    assert_close(found, scipy.ndimage.gaussian_filter(array.astype("f4"), 1), 0)


def test_results_that_share_their_rows_do_not_share_an_infinity(pool):
    array = np.ones((40, 12, 70), "f4")
    array[np.arange(4) * 9 + 3, np.arange(4) + 3, 30] = np.inf
    found = ndimage.gaussian_filter(pool.create_dataset("x", data=array), "y", 0.5)[...]
    assert_close(found, scipy.ndimage.gaussian_filter(array, 0.5), 0)


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_filter_that_writes_chunks_together_resumes(disk, monkeypatch, compression):
    monkeypatch.setattr(_separable, "_LARGE_CHUNK", 0)
    array, compute, done = values((8, 10, 150), "f4"), _separable.Separable.parts, []
    dataset, broken = disk.create_dataset("x", data=array, chunks=(2, 4, 64)), True

    def watched(self, region, *rest):
        if broken and region[0].start == 6:
            raise RuntimeError("stopped")
        done.append(region[0].start)
        return compute(self, region, *rest)

    monkeypatch.setattr(_separable.Separable, "parts", watched)
    options = {"resume": True, "compression": compression}
    with blocks_of((2, 8, 128)):
        with pytest.raises(Exception, match="stopped"):
            ndimage.gaussian_filter(dataset, "y", 1, **options)
        broken = False
        found = ndimage.gaussian_filter(dataset, "y", 1, **options)[...]
    assert sum(from_all_ranks(len(done))) == 4 * 2 * 2
    assert_close(found, scipy.ndimage.gaussian_filter(array, 1), 0)


def test_a_nan_affects_only_the_windows_that_hold_it(pool):
    array = values((20, 90), "f4")
    array[7, 40] = np.nan
    dataset, near = pool.create_dataset("x", data=array, chunks=(8, 32)), np.zeros(array.shape, bool)
    near[6:9, 39:42] = True
    assert_close(ndimage.gaussian_filter(dataset, "g", 1)[...], scipy.ndimage.gaussian_filter(array, 1), 0)
    for name in ("uniform_filter", "median_filter", "minimum_filter", "maximum_filter"):
        expected = np.where(near, np.nan, getattr(scipy.ndimage, name)(np.nan_to_num(array), 3))
        assert_close(getattr(ndimage, name)(dataset, name, 3)[...], expected, 0)


@pytest.mark.parametrize("dtype", ["u2", "f8"])
def test_dtype_stands_for_scipys_output(pool, dtype):
    array = values((12, 11), "u2")
    with blocks_of((4, 4)):
        found = ndimage.gaussian_filter(pool.create_dataset("x", data=array, chunks=4), "y", 1, dtype=dtype)
    np.testing.assert_allclose(
        found[...], scipy.ndimage.gaussian_filter(array, 1, output=dtype), 1e-14, strict=True
    )


def by_windows(function, array, dtype=None, **arguments):
    """The oracle for ranks, since SciPy's own median of one axis is not to be trusted."""
    return scipy.ndimage.generic_filter(array, function, output=dtype or array.dtype, **arguments)


def upper_median(window):
    return np.nan if np.isnan(window).any() else np.sort(window)[len(window) // 2]


@st.composite
def line_calls(draw):
    kind, dtype = draw(st.sampled_from(["f4", "f8", "u1", "i8", "u8"])), draw(st.sampled_from("dfl"))
    array = values((draw(st.integers(1, 30)),), kind, draw(_examples.seeds))
    footprint = draw(st.lists(st.booleans(), min_size=1, max_size=12).filter(any))
    window = draw(st.sampled_from([{"footprint": footprint}, {"size": len(footprint)}]))
    border = {"mode": draw(modes), "cval": draw(st.sampled_from([0, 2.5, -3, 300]))}
    arguments = {"origin": draw(origins(len(footprint))), **window, **border}
    return array, draw(st.integers(1, len(array))), dtype, arguments


@given_on_all_ranks(line_calls(), 2)
def test_the_median_of_a_line(disk, example):
    array, block, dtype, arguments = example
    with blocks_of((block,)):
        found = ndimage.median_filter(
            dn.asdataset(array), "y", dtype=dtype, pool=disk, overwrite=True, **arguments
        )
    mode, cval = arguments["mode"], {"constant_values": arguments["cval"]}
    padded = np.pad(array.astype("f8"), 12, PADDING[mode], **(cval if mode == "constant" else {}))
    assert_same(found[...], by_windows(upper_median, padded, dtype, **arguments)[12:-12])


@pytest.mark.parametrize(
    ("data", "arguments", "expected"),
    [
        ([0, 9, 1, 8, 2, 7, 3], {"footprint": [1, 0, 1, 0, 1]}, [1, 8, 1, 8, 2, 7, 3]),
        (np.array([5, 1, 9, 3], "f4"), {"size": 3, "dtype": "f8"}, [5, 5, 3, 3]),
        (np.array([5, 1, 9, 3], "f8"), {"size": 3, "dtype": "f4"}, [5, 5, 3, 3]),
        (np.array([1, 1 << 63, 2, 3], "u8"), {"size": 3}, [1, 2, 3, 3]),
        ([(1 << 60) + 1] * 3, {"size": 3}, [(1 << 60) + 1] * 3),
        ([True, False, True, True], {"size": 3}, [True] * 4),
    ],
)
def test_medians_that_scipys_fast_path_gets_wrong_or_only_it_gets_right(pool, data, arguments, expected):
    assert (
        ndimage.median_filter(pool.create_dataset("x", data=data), "y", **arguments)[:].tolist() == expected
    )


@pytest.mark.parametrize("shape", [(9,), (6, 7)], ids=str)
@pytest.mark.parametrize("name", ["median_filter", "minimum_filter", "maximum_filter"])
def test_a_border_of_nan(disk, name, shape):
    array, border = values(shape, "f8"), {"size": 3, "mode": "constant", "cval": np.nan}
    with blocks_of((2,) * len(shape)):
        found = getattr(ndimage, name)(dn.asdataset(array), "y", pool=disk, **border)
    function = {"median_filter": upper_median, "minimum_filter": np.min, "maximum_filter": np.max}[name]
    assert_same(found[...], by_windows(function, array, **border))


@pytest.mark.parametrize("axes", [(1, 0), (2, 0), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("name", ["minimum_filter", "maximum_filter", "uniform_filter", "gaussian_filter"])
def test_axes_in_any_order_with_a_mode_for_each(disk, name, axes):
    array, count = values((7, 8, 9), "f8"), len(axes)
    arguments = {"axes": axes, "mode": ["wrap", "constant", "mirror"][:count], "cval": 50}
    with blocks_of((3, 3, 3)):
        found = getattr(ndimage, name)(dn.asdataset(array), "y", (5, 2, 3)[:count], pool=disk, **arguments)
    assert_close(found[...], getattr(scipy.ndimage, name)(array, (5, 2, 3)[:count], **arguments), 100)


@pytest.mark.parametrize("shape", [(9, 9), (9, 9, 2)], ids=str)
def test_a_nan_follows_the_medians_own_window_when_axes_are_out_of_order(disk, shape):
    array, arguments = values(shape, "f8"), {"size": (3, 5), "origin": (1, 0), "axes": (1, 0)}
    array[4, 4] = np.nan
    with blocks_of((2,) * len(shape)):
        found = ndimage.median_filter(dn.asdataset(array), "y", pool=disk, **arguments)[...]
    near = scipy.ndimage.correlate(np.isnan(array) * 1, np.ones((3, 5)), origin=(1, 0), axes=(1, 0))
    expected = scipy.ndimage.median_filter(np.nan_to_num(array), **arguments)
    assert_same(found, np.where(near, np.nan, expected))


@pytest.mark.parametrize(("dtype", "promoted"), [("f4", "c8"), (np.float64, "c16"), ("u1", "c8")])
@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("c16", "convolve", {"weights": np.ones((2, 3))}),
        ("c8", "uniform_filter", {"size": 3}),
        ("c8", "gaussian_filter", {"sigma": 1}),
        ("c8", "sobel", {}),
        ("f4", "correlate1d", {"weights": [1, 2j]}),
        ("u1", "correlate", {"weights": [[1, 2j]]}),
    ],
)
def test_a_real_dtype_for_a_complex_result_is_promoted(disk, kind, name, arguments, dtype, promoted):
    array = (values((5, 6), "u1") * (1 + 2j if kind[0] == "c" else 1)).astype(kind)
    with warned(f"stored as {np.dtype(promoted)} and not as {np.dtype(dtype)}"):
        found = getattr(ndimage, name)(dn.asdataset(array), "y", dtype=dtype, pool=disk, **arguments)
    assert_close(found[...], getattr(scipy.ndimage, name)(array, output=promoted, **arguments), 100)


@pytest.mark.parametrize(("name", "width"), [("gaussian_filter", 1), ("uniform_filter", 3)])
def test_sums_in_single_precision_keep_the_mean(disk, name, width):
    array = np.random.default_rng(0).random((300, 300), "f4") + 5
    found = getattr(ndimage, name)(dn.asdataset(array), "y", width, pool=disk)[...]
    assert abs(found.mean(dtype="f8") / array.mean(dtype="f8") - 1) < 1.5e-8


def test_empty_and_0d_datasets(pool):
    assert ndimage.gaussian_filter(pool.create_dataset("empty", (0, 4)), "a", 1).shape == (0, 4)
    assert ndimage.median_filter(pool["empty"], "b", 3).shape == (0, 4)
    assert ndimage.gaussian_filter(pool.create_dataset("one", data=2.5), "c", 1)[()] == 2.5


@pytest.mark.parametrize("name", sorted(set(ndimage.__all__) & set(scipy.ndimage.__all__)))
def test_the_arguments_are_scipys_in_scipys_order(name):
    ours = inspect.signature(getattr(ndimage, name)).parameters.values()
    ours = [p for p in ours if p.name not in ("options", "by_value")]
    theirs = list(inspect.signature(getattr(scipy.ndimage, name)).parameters.values())
    if theirs[-1].kind == theirs[-1].VAR_KEYWORD:  # SciPy passes these on to gaussian_filter.
        assert [(p.name, p.default) for p in ours[-2:]] == [("truncate", 4.0), ("radius", None)]
        ours, theirs = ours[:-2], theirs[:-1]
    theirs = theirs[:4] if name == "distance_transform_edt" else theirs  # The rest are arrays to fill.
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("gaussian_filter", (1.5, 1), ("wrap",)),
        ("median_filter", (3, None), ("constant", 7)),
        ("sobel", (0,), ("mirror",)),
        ("zoom", (1.5,), (1, "nearest")),
        ("label", (np.ones((3, 3)),), ()),
    ],
)
def test_arguments_go_by_position_with_a_name_in_second_place_or_without(pool, name, before, after):
    array, dtype = values((9, 8), "u1") // 200 * values((9, 8), "u1"), "i8" if name == "label" else "f8"
    x, ours = pool.create_dataset("x", data=array, chunks=4), getattr(ndimage, name)
    results = [
        getattr(scipy.ndimage, name)(array, *before, dtype, *after),
        ours(x, *before, dtype, *after),
        ours(x, *before, dtype, *after, name="a"),
        ours(x, "b", *before, *after, dtype=dtype),
    ]
    expected, *found = (each[0] if name == "label" else each for each in results)
    for each in found:
        assert each.dtype == dtype
        np.testing.assert_allclose(each[...], expected, atol=1e-9)
    assert list(pool) == ["a", "b", "x"]


def _range(block, output, **arguments):
    return scipy.ndimage.morphological_gradient(block, output=output, **arguments)


@image_filter
def local_range(input, size=3, output=None, mode="reflect", cval=0.0):
    return BlockFilter(input, halo=size // 2, kernel=_range)


@image_filter
def prewitt(input, axis=-1, output=None, mode="reflect", cval=0.0):
    return BlockFilter(input, halo=1)


@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_a_new_filter_states_only_its_halo_and_its_kernel(disk, mode):
    x = disk.create_dataset("x", data=(array := values((9, 8), "f4")), chunks=3)
    with blocks_of((3, 3)):
        assert_same(local_range(x, "y", 5, mode)[...], _range(array, None, size=5, mode=mode))
    assert_same(prewitt(x, 0, "f8", mode)[2:5], scipy.ndimage.prewitt(array, 0, "f8", mode)[2:5])


def test_the_mistakes_of_a_new_filter_are_named():
    @image_filter
    def edgeless(input):
        return BlockFilter(input, halo=1)

    @image_filter
    def cropping(input, mode="reflect", cval=0.0):
        return BlockFilter(input, halo=1, kernel=lambda block, **_: block[1:])

    with pytest.raises(TypeError, match="edgeless needs the parameters mode and cval"):
        edgeless(dn.asdataset(np.ones(5)))
    with pytest.raises(ValueError, match=r"cropping gave shape \(0,\) for a block of \(1,\)"):
        cropping(dn.asdataset(np.ones(5)))


def test_labels_holes_and_distances_need_no_name():
    array = values((9, 8), "u1") > 80
    for name in ("binary_fill_holes", "distance_transform_edt"):
        found = getattr(ndimage, name)(dn.asdataset(array))
        assert isinstance(found, dn.Dataset)
        np.testing.assert_allclose(found[...], getattr(scipy.ndimage, name)(array), 1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "words"),
    [
        ("gaussian_filter", {"sigma": -1}, ValueError, "sigma must be finite and not negative"),
        ("gaussian_filter", {"sigma": np.nan}, ValueError, "sigma must be finite"),
        ("gaussian_filter", {"sigma": (1, 2, 3)}, ValueError, "3 entries, but there are 2 axes"),
        ("gaussian_filter", {"sigma": 1, "mode": "none"}, ValueError, "mode must be one of"),
        ("gaussian_filter", {"sigma": 1, "output": np.empty(3)}, TypeError, "writes to no array"),
        ("gaussian_filter1d", {"sigma": 1, "axis": 2}, ValueError, "axis 2 is out of bounds"),
        ("correlate1d", {"weights": [1, 2], "origin": 1}, ValueError, "origin=1 lies outside"),
        ("convolve1d", {"weights": []}, ValueError, "at least one weight"),
        ("separable_filter", {"kernels": [[1]]}, ValueError, "1 entries, but there are 2 axes"),
        ("median_filter", {}, ValueError, "either size or footprint"),
        ("median_filter", {"size": 3, "footprint": np.ones((3, 3))}, ValueError, "either size or footprint"),
        ("correlate", {"weights": np.ones(3)}, ValueError, "1 entries, but there are 2 axes"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(disk, name, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(dn.asdataset(np.zeros((4, 4))), "y", pool=disk, **arguments)
    assert not list(disk)


@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_a_complex_mean_has_the_same_bits_in_any_block(mode):
    array = np.random.default_rng(0).random((6, 80)).view(complex)
    given = {"size": (2, 5), "origin": (-1, 1), "mode": mode, "cval": 1 + 2j}
    expected = scipy.ndimage.uniform_filter(array, **given)
    array[3, 10], expected[2:4, 9:14] = np.nan, np.nan
    means = ndimage.uniform_filter(dn.asdataset(array), **given)
    np.testing.assert_allclose(means[...], expected)
    np.testing.assert_array_equal(means._slot.get().peek((slice(0, 6), slice(21, 40))), means[...][:, 21:])
