"""Labels, measurements, filled holes and distances against SciPy on the whole array."""

import contextlib
import itertools
import os
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._execute import resolving, runner
from dosna_like._execute.job import Job
from dosna_like._graph import blocks as planning
from dosna_like._plan import resources
from dosna_like._plan.stages import Stage
from dosna_like.ndimage import (
    _boxes,
    _collective,
    _components,
    _distance,
    _measuring,
    _peaks,
    _pieces,
    _statistics,
)
from dosna_like.testing._examples import assert_same, seeds
from dosna_like.testing._lockstep import from_all_ranks
from tests.support import given_on_all_ranks

NUMBERS = itertools.count()
STORED = [ndimage.label, ndimage.binary_fill_holes, ndimage.distance_transform_edt]


@contextlib.contextmanager
def small_blocks(tile, largest=4096, longest=100):
    """Left alone, the operations would take a small array in one block."""
    with (
        mock.patch.object(_components, "_cuts", lambda *_: _components._Cuts(tile, tile)),
        mock.patch.object(_boxes, "compact_tile", lambda *_: tile),
        mock.patch.multiple(_measuring, scan_blocks=lambda *_: tile, compact_tile=lambda *_: tile),
        mock.patch.multiple(_statistics, scan_blocks=lambda *_: tile),
        mock.patch.multiple(_peaks, scan_blocks=lambda *_: tile),
        mock.patch.multiple(planning, SMALLEST=largest // 4, LARGEST=largest),
        mock.patch.multiple(_distance, THINNEST=2, LONGEST=longest),
    ):
        yield


@st.composite
def masks(draw):
    """An array, its chunks and blocks. Long axes cross the kernels' words and strips."""
    shape = [draw(st.integers(1, 7)) for _ in range(draw(st.sampled_from([3, 2, 3, 1, 4])))]
    if draw(st.booleans()):
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([150, 64, 63, 20]))
    random, share = (
        np.random.default_rng(draw(seeds)),
        draw(st.sampled_from([0.5, 0.3, 0.7, 0.9, 0.997, 0.1])),
    )
    dtype = draw(st.sampled_from(["?", "?", "i1", ">u2", "f4"]))
    array = ((random.random(shape) < share) * random.choice([1, 2, 100], shape)).astype(dtype)
    tile = st.tuples(*(st.integers(-(-length // 3), length) for length in shape))
    return array, draw(tile), draw(tile)


@st.composite
def structures(draw, ndim):
    if draw(st.booleans()):
        return draw(
            st.sampled_from([None, np.ones((3,) * ndim), scipy.ndimage.generate_binary_structure(ndim, 2)])
        )
    half = np.random.default_rng(draw(seeds)).random((3,) * ndim) < draw(st.sampled_from([0.1, 0.3]))
    return half | np.flip(half)


def exact_distances(array, sampling=None):
    return (
        np.full(array.shape, np.inf) if array.all() else scipy.ndimage.distance_transform_edt(array, sampling)
    )


def fresh():
    """A new name, since replacing a dataset waits for the disk."""
    return str(next(NUMBERS))


def stored(pool, array, chunks=None):
    return pool.create_dataset(fresh(), data=array, chunks=chunks)


def assert_labels(ds, array, structure=None):
    labels, count = ndimage.label(ds, fresh(), structure)
    expected = scipy.ndimage.label(array != 0, structure)
    assert_same(labels[...], expected[0])
    assert count == expected[1] and type(count) is int
    return labels, count


@pytest.mark.collective
@given_on_all_ranks(masks().flatmap(lambda m: st.tuples(st.just(m), structures(m[0].ndim))), 0.4)
def test_label(pool, example):
    (array, chunks, blocks), structure = example
    with small_blocks(blocks):
        assert_labels(stored(pool, array, chunks), array, structure)


@pytest.mark.collective
@given_on_all_ranks(masks().flatmap(lambda m: st.tuples(st.just(m), structures(m[0].ndim))), 0.3)
def test_label_by_value(pool, example):
    (array, chunks, blocks), structure = example
    with small_blocks(blocks):
        labels, count = ndimage.label(stored(pool, array, chunks), fresh(), structure, by_value=True)
    apart = np.zeros(array.shape, int)
    for value in np.unique(array[array != 0]):
        apart += (own := scipy.ndimage.label(array == value, structure)[0]) + apart.max() * (own > 0)
    assert_same(labels[...], in_order(apart))
    assert count == apart.max()


def in_order(labels):
    """Numbered as by `label`."""
    _, firsts, places = np.unique(np.append(0, labels), return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[places[1:]].reshape(labels.shape).astype("i4")


@st.composite
def fillings(draw):
    array, chunks, blocks = draw(masks())
    axes = draw(st.none() | st.lists(st.integers(0, array.ndim - 1), min_size=1, unique=True))
    structure = draw(structures(len(axes) if axes else array.ndim))
    if structure is not None:
        structure.flat[structure.size // 2] = True
        structure = structure[1:2] if draw(st.integers(0, 4)) == 4 else structure
    return array, chunks, blocks, {"structure": structure, "axes": axes}


@pytest.mark.collective
@given_on_all_ranks(fillings(), 0.25)
def test_binary_fill_holes(pool, example):
    array, chunks, blocks, given = example
    with small_blocks(blocks):
        filled = ndimage.binary_fill_holes(stored(pool, array, chunks), fresh(), **given)
    assert_same(filled[...], scipy.ndimage.binary_fill_holes(array, **given))


@pytest.mark.collective
@given_on_all_ranks(st.tuples(masks(), st.sampled_from([4096, 256, 1 << 20]), st.booleans(), seeds), 0.3)
def test_distance_transform_edt(pool, example):
    (array, chunks, blocks), largest, spaced, seed = example
    sampling = np.random.default_rng(seed).choice([0.01, 0.3, 1, 2.5, 40], array.ndim) if spaced else None
    ds, expected = stored(pool, array, chunks), exact_distances(array, sampling)
    given = {"sampling": sampling, "dtype": "f8" if spaced else None}
    with small_blocks(blocks, max(largest, array.size // 2), 100 if seed % 2 else 200):
        found = ndimage.distance_transform_edt(ds.expr != 0 if seed % 3 == 1 else ds, fresh(), **given)[...]
    if spaced:
        np.testing.assert_allclose(found, expected, 1e-14, strict=True)
    else:
        assert_same(found, expected.astype("f4"))


@pytest.mark.collective
@given_on_all_ranks(st.tuples(masks(), seeds), 0.4)
def test_morphology_until_nothing_changes(disk, example):
    (array, chunks, blocks), random = example[0], np.random.default_rng(example[1])
    structure = random.random(random.choice([3, 3, 1, 5], array.ndim) if array.ndim < 4 else (3,) * 4) < 0.3
    structure.flat[structure.size // 2] = True
    given = {"structure": structure | np.flip(structure) if random.random() < 0.6 else structure}
    name = random.choice(["propagation", "propagation", "erosion", "opening", "closing", "fill_holes"])
    if name != "fill_holes":
        given |= {"mask": random.random(array.shape) < 0.6, "border_value": int(random.random() < 0.3)}
        array = (array != 0) & (random.random(array.shape) < (0.1 if name == "propagation" else 1))
    given |= {"iterations": 0} if name in ("erosion", "opening", "closing") else {}
    with small_blocks(blocks, 1 << 14):
        found = getattr(ndimage, f"binary_{name}")(stored(disk, array, chunks), **given)
    assert isinstance(found, dn.Dataset)
    # SciPy's quicker way crashes on an axis that is shorter than the structure.
    slowly = {**given, "iterations": 0, "brute_force": True}
    if name == "fill_holes":
        expected = ~scipy.ndimage.binary_dilation(array != array, mask=array == 0, border_value=1, **slowly)
    else:
        expected = getattr(scipy.ndimage, f"binary_{name.replace('propagation', 'dilation')}")(
            array, **slowly
        )
    assert_same(found[...], expected)


@pytest.mark.collective
@given_on_all_ranks(st.tuples(masks(), seeds), 0.3)
def test_the_nearest_zeros_are_scipys_also_where_they_tie(disk, example):
    (array, chunks, blocks), random = example[0], np.random.default_rng(example[1])
    sampling = random.choice([0.5, 1, 1, 3], array.ndim)
    with small_blocks(blocks, max(4096, array.size)):
        far, nearest = ndimage.distance_transform_edt(stored(disk, array, chunks), sampling, True, True)
    expected = scipy.ndimage.distance_transform_edt(array, sampling, False, True)
    assert_same(nearest[...], np.full_like(expected, -1) if array.all() else expected)
    np.testing.assert_allclose(far[...], exact_distances(array, sampling), 1e-6)


def test_the_order_of_axes_does_not_turn_the_structure(disk):
    array, given = np.eye(3) == 0, {"structure": [[0, 0, 1], [1, 1, 1], [1, 0, 0]], "axes": (1, 0)}
    array[0, 1] = False
    filled = ndimage.binary_fill_holes(stored(disk, array), "y", **given)
    assert_same(filled[...], scipy.ndimage.binary_fill_holes(array, **given))
    assert filled[1, 1]


def assert_measured(table, labels, intensity=None):
    found, names = table.read(), np.unique(labels[labels != 0])
    places = [np.argwhere(labels == name) for name in names]
    expected = {
        "label": names.astype(names.dtype.newbyteorder("=")),
        "size": np.array(list(map(len, places)), int),
    }
    for column, of, dtype in (("centroid", np.mean, float), ("start", np.min, int), ("stop", np.max, int)):
        rows = [of(each, 0) + (column == "stop") for each in places]
        expected[column] = np.array(rows, dtype).reshape(len(names), labels.ndim)
    for column, values in expected.items():
        assert_same(found.pop(column), values)
    covariances = [np.cov(each.T, bias=True) for each in places]
    expected = np.reshape(covariances, (len(names), labels.ndim, labels.ndim))
    np.testing.assert_allclose(found.pop("covariance"), expected, 1e-12, 1e-12, strict=True)
    if intensity is not None:
        wide = intensity.astype(float) if intensity.dtype.kind == "f" else intensity
        for column in ("sum", "mean", "std", "min", "max"):
            of, values = getattr(np, column), found.pop(column)
            with np.errstate(invalid="ignore"):
                rows = np.array([of(wide[labels == name]) for name in names], values.dtype)
            assert (
                values.dtype == of(np.ones(1, (intensity if column in ("min", "max") else wide).dtype)).dtype
            )
            if values.dtype.kind == "f":
                np.testing.assert_allclose(values, rows, 1e-9, 1e-9)
            else:
                assert_same(values, rows)
    assert not found


@pytest.mark.collective
@given_on_all_ranks(
    st.tuples(
        masks(), st.sampled_from(["i4", "u8", ">i2", "?"]), st.sampled_from(["f4", None, ">u2", "f8"]), seeds
    ),
    0.3,
)
def test_measure(pool, example):
    (array, chunks, blocks), dtype, kind, seed = example
    random = np.random.default_rng(seed)
    names = random.integers(-(1 << 63), 1 << 63, 12).astype(dtype)
    labels = np.where(
        array, names[random.integers(0, 12, array.size).repeat(3)[: array.size]].reshape(array.shape), 0
    )
    labels, intensity = labels.astype(dtype), kind and (1e4 + 100 * random.random(array.shape)).astype(kind)
    if kind == "f8":
        intensity.flat[random.integers(0, array.size, 3)] = np.nan, np.inf, -np.inf
    with small_blocks(blocks):
        table = ndimage.measure(stored(pool, labels, chunks), intensity)
    assert_measured(table, labels, intensity)


def blobs(shape, seed=0):
    return scipy.ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), 1.5)


@pytest.mark.collective
def test_channels_and_extra_columns_are_scikit_images(disk):
    regionprops = pytest.importorskip("skimage.measure").regionprops
    labels, count = scipy.ndimage.label(blobs((14, 30, 33)) > 0.52)
    colours, seen = np.random.default_rng(1).integers(0, 999, (*labels.shape, 3), "u2"), []
    lazy = stored(disk, colours, (5, 7, 9, 2)).map(lambda x: seen.append(x.size) or x, dtype="u2")
    extra = {"median": lambda mask, box: np.median(box[mask], axis=0), "box": lambda _, box: box.sum()}
    with small_blocks((5, 8, 9)):
        table = ndimage.measure(stored(disk, labels, 6), lazy, extra=extra).read()
    assert len(table["label"]) == count == 10 and sum(from_all_ranks(sum(seen))) == colours.size
    for row, region in enumerate(regionprops(labels, colours)):
        covariance = table["covariance"][row]
        np.testing.assert_allclose(
            np.trace(covariance) * np.eye(3) - covariance, region.inertia_tensor, atol=1e-9
        )
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(table[name][row], region[f"intensity_{name}"], atol=1e-9, strict=False)
        assert_same(table["median"][row], np.median(region.image_intensity[region.image], axis=0))
        assert table["box"][row] == colours[region.slice].sum()


def test_the_covariance_of_a_small_object_far_from_the_origin_is_exact():
    labels = np.zeros(1 << 22, "u1")
    labels[[-9, -8, -6, -1]] = 1
    table = ndimage.measure(dn.asdataset(labels), extra={"none": lambda mask, box: box is None})
    assert table["covariance"].tolist() == [[[np.var([9, 8, 6, 1])]]] and table["none"].tolist() == [True]


@pytest.mark.parametrize("index", [None, 2, [3, 0, 99, 3, 1]])
@pytest.mark.collective
def test_sums_centres_and_boxes(disk, index):
    labels = scipy.ndimage.label((values := blobs((20, 31))) > 0.5)[0]
    x, own = stored(disk, values, 7), stored(disk, labels, 9)
    with small_blocks((6, 7)), np.errstate(invalid="ignore"):
        assert ndimage.find_objects(own, 20) == scipy.ndimage.find_objects(labels, 20)
        for name in ("sum_labels", "center_of_mass"):
            found = getattr(ndimage, name)(x, own, index)
            expected = getattr(scipy.ndimage, name)(values, labels, index)
            assert type(found) is type(expected)
            np.testing.assert_allclose(found, expected, 1e-12)


@pytest.mark.parametrize("dtype", [pytest.param("f4", marks=pytest.mark.collective), "f8", "u1", "i2"])
def test_thresholds_and_peaks_are_scikit_images(disk, dtype):
    filters, feature = (pytest.importorskip(f"skimage.{name}") for name in ("filters", "feature"))
    for array in (
        blobs((13, 40, 22)) * 100,
        blobs((60, 70), 1) * 40 - 20 * (dtype != "u1"),
        np.full((9, 9), 3),
    ):
        x = stored(disk, array := array.astype(dtype), 11)
        assert ndimage.threshold_otsu(x, 99) == filters.threshold_otsu(array, 99)
        for distance, least, border in [(1, None, True), (3, 1, False), (2, None, (1, 0, 4)[: x.ndim])]:
            with small_blocks((6, 13, 9)[: x.ndim], 1 << 20):
                found = ndimage.peak_local_max(x, distance, least, border)
            assert_same(found, feature.peak_local_max(array, distance, least, exclude_border=border))


@pytest.mark.collective
@pytest.mark.parametrize("least", [None, 0.5])
def test_peaks_beside_nan_are_refused_with_a_remedy_that_finds_them(disk, least):
    array = np.zeros((9, 9))
    array[2, 2], array[7, 6], array[7, 7] = 2, 1, np.nan
    x = stored(disk, array, 3)
    with small_blocks((3, 3)):
        with pytest.raises(ValueError, match=r"found NaN in \[6:9, 6:9\]"):
            ndimage.peak_local_max(x, threshold_abs=least)
        found = ndimage.peak_local_max(np.where(np.isnan(x), -np.inf, x), threshold_abs=least)
    assert found.tolist()[:2] == [[2, 2], [7, 6]]


def test_the_pair_that_label_returns_is_named_as_such():
    pair = ndimage.label(x := dn.asdataset(np.eye(3)))
    for function in (ndimage.measure, ndimage.find_objects):
        with pytest.raises(TypeError, match=r"the pair \(labels, count\)"):
            function(pair)
    for function in (ndimage.measure, ndimage.sum_labels, ndimage.center_of_mass, ndimage.watershed):
        with pytest.raises(TypeError, match=r"the pair \(labels, count\)"):
            function(x, pair)


def test_the_indices_of_the_nearest_zeros_never_wrap():
    def indices(length, dtype):
        line = dn.asdataset(np.arange(length) < length - 1)
        return ndimage.distance_transform_edt(line, None, False, True, dtype=dtype)[...]

    assert_same(indices(128, "i1"), np.full((1, 128), 127, "i1"))
    for length, dtype in [(129, "i1"), (5, "u4"), (3000, "f2")]:
        with pytest.raises(ValueError, match=f"indices from -1 to {length - 1:,} do not fit"):
            indices(length, dtype)


def test_the_threshold_of_one_large_value_is_that_value():
    assert ndimage.threshold_otsu(dn.asdataset(np.full(5, 1e6, "f4"))) == 1e6


def test_a_history_has_the_call_and_the_records_of_all_its_arrays(disk):
    x, markers, mask = (disk.create_dataset(name, data=np.eye(4, dtype="i4")) for name in "xmk")
    *earlier, last = ndimage.watershed(x, "w", markers, mask=mask > 0).history
    assert sorted(record["name"] for record in earlier) == sorted(last["inputs"]) == ["k", "m", "x"]
    assert last["steps"] == ["watershed(x, m, 1, k > 0)"]
    tiles, shown = dict(func=abs, tile=3, overlap=1), "x, func=abs, tile=(3, 3), overlap=(1, 1), axes=(0, 1)"
    for result, text in [
        (ndimage.label(x, "a", by_value=True)[0], "label(x, by_value=True)"),
        (ndimage.distance_transform_edt(x, "b", 2, False, True), "distance_transform_edt(x, sampling=2, "),
        (ndimage.label_tiles(x, "c", **tiles)[0], f"label_tiles({shown}, iou=0.5)"),
        (ndimage.blend_tiles(x, "d", **tiles), f"blend_tiles({shown}, blend='gaussian'"),
        (ndimage.blend_tiles(x, **tiles).copy("e"), f"blend_tiles({shown}, blend='gaussian'"),
    ]:
        assert text in result.history[-1]["steps"][0]


@pytest.mark.collective
def test_sums_and_extremes_of_large_integers_are_exact(disk):
    labels, intensity = np.array([1, 1, 0, 2, 2, 1]), np.array([1 << 61, 1, 7, (1 << 64) - 2, 1, 3], "u8")
    with small_blocks((2,)):
        table = ndimage.measure(stored(disk, labels), dn.asdataset(intensity))
    assert table["sum"].tolist() == [(1 << 61) + 4, (1 << 64) - 1]
    assert table["max"].tolist() == [1 << 61, (1 << 64) - 2]
    assert table.where("size > 2")["label"].tolist() == [1]


def spiral(size):
    """One wall, and one corridor that runs from the edge to the middle."""
    array, place, step = np.zeros((size, size), bool), np.array([0, 0]), np.array([0, 1])
    for length in [size - 1, *np.repeat(np.arange(size - 1, 0, -2), 2)]:
        for _ in range(length):
            array[tuple(place)], place = True, place + step
        step = np.array([step[1], -step[0]])
    return array


@pytest.mark.collective
def test_a_spiral_that_crosses_every_block(disk):
    ds = stored(disk, array := spiral(41), (6, 7))
    with small_blocks((6, 7)):
        assert assert_labels(ds, array)[1] == 1
        assert_same(ndimage.binary_fill_holes(ds, "open")[...], array)
        dn.mpi_barrier()
        ds[1, 0] = True
        dn.mpi_barrier()
        assert ndimage.binary_fill_holes(ds, "closed")[...].all()


@pytest.mark.parametrize(("connectivity", "count"), [(1, 270), (2, 1)])
def test_a_checkerboard(disk, connectivity, count):
    array = np.indices((6, 9, 10)).sum(0) % 2 == 0
    structure = scipy.ndimage.generate_binary_structure(3, connectivity)
    with small_blocks((3, 4, 5)):
        assert assert_labels(stored(disk, array), array, structure)[1] == count


def test_blocks_that_touch_only_at_corners(disk):
    for flips in itertools.product([1, -1], repeat=2):
        array = np.zeros((4, 4, 4), bool)
        array[:, :: flips[0], :: flips[1]][(range(4),) * 3] = True
        with small_blocks((2, 2, 2)):
            assert assert_labels(stored(disk, array), array, np.ones((3, 3, 3)))[1] == 1


@pytest.mark.parametrize("chunks", [(1, 70, 90), (3, 35, 90), (41, 1, 90)])
@pytest.mark.collective
def test_thin_chunks_are_painted_from_thick_tiles(disk, chunks):
    array = np.random.default_rng(6).random((41, 70, 90)) < 0.3
    ds, cuts, found = stored(disk, array, chunks), _components._cuts, []
    with (
        mock.patch.multiple(_components, LARGEST=1 << 16, multiple_of=lambda chunks, _: chunks),
        mock.patch.object(_components, "_cuts", lambda *given: found.append(cuts(*given)) or found[-1]),
    ):
        assert_labels(ds, array)
        assert_same(ndimage.binary_fill_holes(~ds, "solid")[...], scipy.ndimage.binary_fill_holes(~array))
    assert found[0].blocks == chunks and found[0].kept > 1


def test_many_components_in_blocks_of_the_usual_size(disk):
    array = np.zeros((130, 130, 130), bool)
    array[::2, ::2, ::2] = True
    labels, count = assert_labels(stored(disk, array, (20, 65, 65)), array)
    table = ndimage.measure(labels)
    assert count == len(table) == 65**3
    assert_same(table["start"], np.argwhere(array))


@pytest.mark.parametrize("shape", [(5, 150, 160), (4200, 3), (3, 40000)])
def test_one_background_cell_in_a_far_corner(disk, shape):
    array = np.ones(shape, bool)
    array.flat[-1] = False
    with small_blocks(shape, 1 << 16, _distance.LONGEST):
        found = ndimage.distance_transform_edt(stored(disk, array, 50), "y")
    assert_same(found[...], exact_distances(array).astype("f4"))


def test_rounding_of_distances_does_not_depend_on_blocks(disk):
    ds, found = stored(disk, np.random.default_rng(0).random((4, 140, 140)) < 0.9998, 30), []
    for largest in (1 << 16, 1 << 24):
        with small_blocks(None, largest, 200):
            found.append(ndimage.distance_transform_edt(ds, str(largest), (0.7, 0.1, 0.3), dtype="f8")[...])
    assert_same(*found)
    np.testing.assert_allclose(found[0], exact_distances(ds[...], (0.7, 0.1, 0.3)), 1e-14)


@pytest.mark.parametrize(
    "array", [np.zeros((4, 6)), np.full((4, 6), np.nan), np.ones((0, 6)), np.ones((4, 0))]
)
def test_empty_and_full_volumes(disk, array):
    with small_blocks((2, 3), 64):
        labels, _ = assert_labels(ds := stored(disk, array), array)
        assert_measured(ndimage.measure(labels, ds), labels[...], array)
        assert_same(ndimage.binary_fill_holes(ds, "filled")[...], array != 0)
        assert_same(ndimage.distance_transform_edt(ds, "far")[...], np.where(array, np.inf, 0).astype("f4"))


def test_output_options_and_the_geometry(pool):
    array = np.random.default_rng(1).random((12, 30)) < 0.4
    ds = dn.asdataset(array, geometry=dn.Geometry(("y", "x"), (2, 3)))
    with small_blocks((5, 7), 256):
        for call in STORED:
            result = call(ds, call.__name__, pool=pool, dtype=">u2", chunks=(4, 4), compression="gzip")
            result, expected = (
                result[0] if call is ndimage.label else result,
                getattr(scipy.ndimage, call.__name__)(array),
            )
            assert (result.chunks, result.compression, result.geometry) == ((4, 4), "gzip", ds.geometry)
            assert_same(result[...], (expected[0] if call is ndimage.label else expected).astype(">u2"))


def test_labels_are_wider_only_if_their_count_needs_it(disk):
    ds = stored(disk, np.arange(256) % 2)
    with pytest.raises(ValueError, match="128 labels, too many for int8"):
        ndimage.label(ds, "y", dtype="i1")
    with mock.patch.object(_collective, "_NARROW_LABELS", np.int8):
        assert ndimage.label(ds.lazy[:254], "narrow")[0].dtype == np.int8
        assert_same(ndimage.label(ds, "wide")[0][1::2], np.arange(1, 129))


@pytest.mark.parametrize("call", [*STORED, lambda ds, name: ndimage.measure(ds)])
@pytest.mark.collective
def test_an_expression_is_computed_once(disk, call):
    array, seen = np.random.default_rng(2).random((12, 12)) < 0.7, []
    counted = stored(disk, array, 4).map(lambda block: seen.append(block.size) or block, dtype=bool)
    with small_blocks((4, 4), 256):
        call(counted, "y")
    assert sum(from_all_ranks(sum(seen))) == array.size


@pytest.mark.parametrize("call", [ndimage.distance_transform_edt, lambda ds, name: ndimage.measure(ds)])
def test_a_map_whose_blocks_cut_the_chunks_is_computed_once(disk, call):
    array, seen = np.random.default_rng(2).random((60, 60)) < 0.7, []
    counted = stored(disk, array, 8).map(lambda x: seen.append(x.size) or x, blocks=(5, 5), dtype=bool)
    with mock.patch.object(planning, "SMALLEST", 256):
        call(counted, "y")
    assert sum(seen) == array.size


@contextlib.contextmanager
def keeping_in(place):
    """A small array then stands for one whose steps can meet only in that place."""
    found = resources.Resources(dn.mpi_size(), 1, 1 << 30, 1 << 28 if place == "memory" else 0)
    with (
        mock.patch.object(resources, "SMALL", resources.SMALL if place == "every rank" else 0),
        mock.patch.object(Job, "resources", lambda *_: found),
    ):
        yield


def test_filters_sweep_on_their_way_into_labels(disk, monkeypatch):
    array, kept, keep = np.random.default_rng(5).random((200, 20, 24)), [], runner.keep
    frames = disk.create_dataset("x", data=array, chunks=(1, -1, -1), compression="lz4")
    mask = ndimage.gaussian_filter(ndimage.median_filter(frames, 3), 2) > 0.5
    expected = mask[...]
    monkeypatch.setattr(resolving, "keep", lambda job, stage: kept.append(stage) or keep(job, stage))
    monkeypatch.setattr(_pieces, "stages_to_store", lambda source, *_: [Stage(source, (4, 10, 24))])
    with small_blocks((4, 10, 24), 1024), keeping_in("scratch"):
        assert_labels(mask, expected)
    assert [bool(stage.sweep) for stage in kept] == [True]


@pytest.mark.parametrize("place", ["memory", "scratch"])
@pytest.mark.collective
def test_steps_meet_in_any_place(pool, place):
    array = np.random.default_rng(4).random((9, 20, 24)) < 0.8
    ds = stored(pool, array, (3, 5, 6)).expr != 0
    with small_blocks((3, 10, 12), 1024), keeping_in(place):
        assert_labels(~ds, ~array)
        assert_same(ndimage.binary_fill_holes(ds, "solid")[...], scipy.ndimage.binary_fill_holes(array))
        assert_same(ndimage.distance_transform_edt(ds, "far")[...], exact_distances(array).astype("f4"))


@pytest.mark.parametrize(("call", "lazy"), [*((call, False) for call in STORED), (STORED[-1], True)])
@pytest.mark.collective
def test_a_failure_leaves_nothing_and_the_call_can_be_resumed(disk, folder, call, lazy):
    array = np.random.default_rng(3).random((12, 12)) < 0.7
    ds, old = stored(disk, array, 4), disk.create_dataset("y", data=[1, 2])
    ds = ~ds if lazy else ds
    last = _distance._AlongOthers if call is ndimage.distance_transform_edt else _components.Painted
    parts, files = last.parts, sorted(os.listdir(folder / "store/pool"))

    def failing(self, region, *rest):
        if region[0].stop == 12:
            raise OSError("the disk is full")
        return parts(self, region, *rest)

    def fail(**output):
        with mock.patch.object(last, "parts", failing), pytest.raises(OSError, match="disk is full"):
            call(ds, "y", overwrite=True, **output)

    with small_blocks((4, 4), 256), keeping_in("scratch"):
        fail()
        assert old[...].tolist() == [1, 2] and sorted(os.listdir(folder / "store/pool")) == files
        fail(resume=True)
        with pytest.raises(ValueError, match=r"the input .*changed"):
            call(ds.lazy[::-1], "y", overwrite=True, resume=True)
        for place in ("scratch", "memory", "every rank"):
            with keeping_in(place):
                fail(resume=True)
        call(ds, "y", overwrite=True, resume=True)
        call(ds, "z")
    assert_same(disk["y"][...], disk["z"][...])


@pytest.mark.parametrize(("shape", "chunks"), [((256, 128, 128), (16, 16, 128)), ((1 << 22,), 1 << 15)])
def test_no_call_takes_as_much_as_half_a_byte_for_each_cell(disk, shape, chunks):
    ds = stored(disk, (np.arange(1 << 22) % 65536 < 50000).reshape(shape), chunks)
    for call in [*STORED, lambda ds, name: ndimage.measure(ds)]:
        with small_blocks(ds.chunks, 1 << 17), keeping_in("scratch"):
            call(ds.lazy[: 2 * ds.chunks[0]], fresh())  # It loads the kernels.
            tracemalloc.start()
            call(ds, fresh())
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < ds.size // 2


@pytest.mark.parametrize("call", [*STORED, lambda ds, name: ndimage.measure(ds)])
def test_progress_is_shown(folder, capsys, call):
    with dn.Cluster(folder, backend="memory", progress=True) as cluster, small_blocks((2, 4), 32):
        ds = stored(cluster.create_pool("pool"), np.eye(8, 4, dtype=int), (2, 4))
        capsys.readouterr()
        call(ds, "y")
    assert "4/4" in capsys.readouterr().err


LOPSIDED = np.tri(3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda ds: ndimage.label(ds[...], "y"), TypeError, "takes a Dataset"),
        (lambda ds: ndimage.label(ds, overwrite=True), TypeError, "overwrite= only with a name"),
        (lambda ds: ndimage.label(ds, "y", np.ones(3)), ValueError, "2 axes of length 3"),
        (lambda ds: ndimage.label(ds, "y", LOPSIDED), ValueError, "symmetric"),
        (lambda ds: ndimage.label(ds, "y", dtype="f4"), TypeError, "integers"),
        (lambda ds: ndimage.label(ds.expr * 1j, "y"), TypeError, "complex"),
        (lambda ds: ndimage.label(ds.lazy[0, 0], "y"), ValueError, "at least one axis"),
        (lambda ds: ndimage.label(ds, ds.name), dn.AlreadyExistsError, "overwrite"),
        (lambda ds: ndimage.binary_fill_holes(ds, "y", origin=(0, 2)), ValueError, "outside the window"),
        (lambda ds: ndimage.distance_transform_edt(ds, "y", (1, 2, 3)), ValueError, "2 axes"),
        (lambda ds: ndimage.distance_transform_edt(ds, "y", (1, 0)), ValueError, "sampling must lie"),
        (lambda ds: ndimage.distance_transform_edt(ds, "y", "1"), TypeError, "a number"),
        (
            lambda ds: ndimage.distance_transform_edt(ds, "y", return_indices=True),
            ValueError,
            "make a second call",
        ),
        (lambda ds: ndimage.measure(ds.expr / 2), TypeError, "must be integers"),
        (lambda ds: ndimage.measure(ds, np.ones(4)), ValueError, r"intensity has shape \(4,\)"),
        (lambda ds: ndimage.measure(ds, ds.expr * 1j), TypeError, "complex"),
        (lambda ds: ndimage.measure(ds, extra={"size": len}), ValueError, "column 'size' already"),
        (lambda ds: ndimage.measure(ds, extra={"a": lambda *_: None}), TypeError, "must return a number"),
        (lambda ds: ndimage.measure(ds, extra={"a": lambda *_: 1 / 0}), dn.CollectiveError, "ZeroDivision"),
        (lambda ds: ndimage.threshold_otsu(ds + np.nan), ValueError, "is not finite$"),
        (lambda ds: ndimage.peak_local_max(ds, 0), ValueError, "min_distance must be at least 1"),
        (
            lambda ds: ndimage.binary_propagation(ds.lazy[0], "y", [1, 0, 1]),
            ValueError,
            "never comes to rest",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(disk, call, error, words):
    ds = stored(disk, np.eye(4, dtype=int))
    with pytest.raises(error, match=words):
        call(ds)
    assert list(disk) == [ds.name]


def test_chunks_of_an_odd_width_are_labelled_in_little_memory(tmp_path):
    pool, array = dn.Cluster(tmp_path, memory="48MiB", sync=False).create_pool("p"), np.zeros((75, 75, 1200))
    array[5, 5, 70:80] = array[70, :, 149:151] = array[9, 9, -1] = 1
    labels, count = ndimage.label(pool.create_dataset("x", data=array, chunks=75), name="labels")
    assert count == 3
    np.testing.assert_array_equal(labels[...], scipy.ndimage.label(array)[0])
