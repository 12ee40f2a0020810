"""The watershed against scikit-image, and what it promises where heights tie."""

import tracemalloc
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.ndimage import _stitching, _uniting
from dosna_like.testing._examples import assert_same, seeds
from dosna_like.testing._lockstep import from_all_ranks
from tests.ndimage.test_objects import fresh, keeping_in, small_blocks, spiral, stored
from tests.support import given_on_all_ranks


def by_skimage(*arguments, **options):
    return pytest.importorskip("skimage.segmentation").watershed(*arguments, **options)


def landscape(seed):
    """Heights without ties, markers, a mask or None, a connectivity, and a tile."""
    random = np.random.default_rng(seed)
    ndim = random.choice([1, 2, 2, 2, 3, 3, 3, 4])
    shape = tuple(random.integers(1, [0, 99, 40, 15, 7][ndim], (2, ndim)).max(0).tolist())
    heights = scipy.ndimage.gaussian_filter(random.random(shape), random.choice([0, 0.7, 2]))
    heights = heights.argsort(None).argsort().reshape(shape).astype(random.choice(["f4", "f8", ">i4"]))
    markers = random.integers(-2, 9, shape, "i2") * (random.random(shape) < random.choice([0.005, 0.03, 0.3]))
    mask = random.random(shape) < 0.75 if random.random() < 0.5 else None
    tile = tuple(int(random.integers(-(-length // (5 if ndim < 3 else 3)), length + 1)) for length in shape)
    return heights, markers, mask, int(random.integers(1, ndim + 1)), tile


@pytest.mark.collective
@given_on_all_ranks(seeds, 0.7)
def test_without_ties_it_is_scikit_images(pool, seed):
    heights, markers, mask, connectivity, tile = landscape(seed)
    with small_blocks(tile, 1 << 16):
        found = ndimage.watershed(stored(pool, heights, 5), fresh(), markers, connectivity, mask)
    assert_same(found[...], by_skimage(heights, markers, connectivity, mask=mask))


def levels(heights, seeds, within, structure):
    """For each cell, the highest point of the lowest path from a seed."""
    found, before = np.where(seeds & within, heights, np.inf), None
    while not np.array_equal(found, before):
        nearby = scipy.ndimage.minimum_filter(found, footprint=structure, mode="constant", cval=np.inf)
        found, before = np.where(within, np.maximum(heights, nearby), np.inf), found
    return found


@pytest.mark.collective
@given_on_all_ranks(st.tuples(seeds, st.sampled_from([3, 8, 1])), 0.5)
def test_with_ties_each_cell_has_a_lowest_path_to_its_marker_in_any_tiles(disk, example):
    heights, markers, mask, connectivity, tile = landscape(example[0])
    heights, inside = (
        heights * example[1] // heights.size,
        np.ones(heights.shape, bool) if mask is None else mask,
    )
    x, structure = stored(disk, heights), scipy.ndimage.generate_binary_structure(heights.ndim, connectivity)
    with small_blocks(tile, 1 << 16):
        found = ndimage.watershed(x, markers, structure, mask)[...]
    assert_same(ndimage.watershed(x, markers, connectivity, mask)[...], found)
    lowest = levels(heights, markers != 0, inside, structure)
    assert_same(found != 0, np.isfinite(lowest))
    assert_same(found * (markers != 0), markers * inside)
    for label in np.unique(found[found != 0]):
        assert_same(
            levels(heights, markers == label, found == label, structure)[found == label],
            lowest[found == label],
        )


@pytest.mark.collective
def test_basins_that_wind_through_every_tile(pool):
    wall, random = spiral(41), np.random.default_rng(0)
    heights, markers = random.random(wall.shape) + 9 * wall, np.zeros(wall.shape, "u8")
    markers[1, 0], markers[0, 0] = 2**63 - 1, 2**64 - 1
    with small_blocks((6, 7), 1 << 16), keeping_in("scratch"):
        for mask in (None, ~wall):
            found = ndimage.watershed(stored(pool, heights, (1, -1)), fresh(), markers, mask=mask)[...]
            assert_same(found, by_skimage(heights, markers, mask=mask))
    assert (found[~wall] == 2**63 - 1).all()


@pytest.mark.collective
def test_touching_balls_split_at_their_neck_and_a_flat_in_its_middle(disk):
    centres, cells = np.array([[12, 13, 12], [12, 13, 29], [12, 29, 20]]), np.indices((25, 42, 42))
    away = np.linalg.norm(cells - centres[:, :, None, None, None], axis=1)
    mask, (first, second, _) = stored(disk, away.min(0) < 10, 8), np.sort(away, axis=0)
    depth = ndimage.distance_transform_edt(mask)
    assert sorted(ndimage.peak_local_max(depth, 4).tolist()) == centres.tolist()
    for heights in (-depth, -depth.astype("i1"), depth * 0):
        with small_blocks((9, 14, 15), 1 << 20):
            found = ndimage.watershed(heights, centres, mask=mask)[...]
        clear = second - first > 1.5
        assert_same(found[clear], ((away.argmin(0) + 1) * mask[...]).astype("i4")[clear])


@pytest.mark.collective
def test_costly_inputs_are_computed_once_and_the_options_are_those_of_any_result(disk):
    (heights, markers, mask), seen = np.random.default_rng(2).random((3, 20, 24)), []
    given = [dn.asdataset(x, chunks=5, geometry=dn.Geometry(("y", "x"))) for x in (heights, markers, mask)]
    x, a, b = (each.map(lambda block: seen.append(block.size) or block, dtype=float) for each in given)
    with small_blocks((7, 9), 1 << 16), keeping_in("scratch"):
        found = ndimage.watershed(
            x, "y", (a * 1.05).astype(int), mask=b > 0.1, pool=disk, dtype="u1", chunks=4
        )
    assert sum(from_all_ranks(sum(seen))) == 3 * heights.size
    assert (found.chunks, found.geometry) == ((4, 4), x.geometry)
    assert_same(found[...], by_skimage(heights, (markers * 1.05).astype("u1"), mask=mask > 0.1))


@pytest.mark.collective
def test_a_run_resumes_in_other_tiles_but_not_with_other_markers(disk):
    heights, markers = np.random.default_rng(3).random((12, 12)), np.eye(12, dtype="i4")
    x, read = stored(disk, heights, 4), _stitching.Stitched.read_into

    def failing(self, region, out):
        if region[0].stop == 12 and out.size < 144:
            raise OSError("the disk is full")
        read(self, region, out)

    with small_blocks((4, 4), 256):
        with (
            mock.patch.object(_stitching.Stitched, "read_into", failing),
            pytest.raises(OSError, match="full"),
        ):
            ndimage.watershed(x, "y", markers, resume=True)
        with pytest.raises(ValueError, match="the input changed"):
            ndimage.watershed(x, "y", 2 * markers, resume=True)
    with small_blocks((5, 12), 256):
        assert (ndimage.watershed(x, "y", markers, resume=True)[...] == 1).all()


def test_no_cells_no_markers_infinite_heights_and_a_point_given_twice():
    assert ndimage.watershed(dn.asdataset(np.ones((0, 3))), []).shape == (0, 3)
    line = dn.asdataset(np.array([np.inf, 0, np.inf, np.inf, -np.inf, np.nan, 2]))
    assert not ndimage.watershed(line, [], mask=line == line)[...].any()
    assert ndimage.watershed(line, [[4], [0], [4]], mask=line == line)[...].tolist() == [2, 2, 2, 3, 3, 0, 0]


def test_memory_follows_the_faces_and_not_the_cells(disk):
    z, y, x = np.ogrid[:128, :128, :256]
    heights = stored(disk, (np.cos(z / 5) + np.cos(y / 7) + np.cos(x / 6)).astype("f4"), 32)
    points, peaks = np.argwhere(np.ones((4, 4, 8))) * 32 + 9, []
    for length in (32, 32, 256):  # The first loads the kernels.
        with small_blocks((32, 32, 32), 1 << 19, 1000), keeping_in("scratch"):
            tracemalloc.start()
            ndimage.watershed(heights.lazy[..., :length], fresh(), points[points[:, 2] < length])
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] - peaks[1] < heights.size


@pytest.mark.collective
@pytest.mark.parametrize(
    ("dtype", "fits", "wraps"), [("u1", 255, 256), ("u8", 1, -1), ("i1", -128, -129), ("i8", 5, 2**63)]
)
def test_a_label_that_does_not_fit_the_dtype_replaces_nothing(disk, dtype, fits, wraps):
    x, markers = stored(disk, np.ones((4, 4))), np.zeros((4, 4), "i8" if wraps < 0 else "u8")
    markers[3, 2:] = fits, wraps
    with small_blocks((2, 2)):
        ndimage.watershed(x, "y", markers, mask=markers != wraps, dtype=dtype)
        with pytest.raises(ValueError, match=f"the label {wraps}, which does not fit {np.dtype(dtype)}"):
            ndimage.watershed(x, "y", markers, dtype=dtype, overwrite=True)
    assert_same(disk["y"][...], np.where(markers == wraps, 0, fits).astype(dtype))


@pytest.mark.collective
@pytest.mark.parametrize(
    "call",
    [
        lambda x: ndimage.watershed(x, "y", [[0, 0, 0]]),
        lambda x: ndimage.label(x, "y", by_value=True)[0],
        lambda x: ndimage.label(x > 0.7, "y")[0],
    ],
)
def test_what_cannot_be_joined_within_the_memory_is_refused_during_the_pass(disk, folder, call):
    """Only the last rank has noise, and other results take most of the memory."""
    array = np.zeros((128, 128, 128), "f4")
    call(stored(disk, array[:9, :9, :9]))  # It loads the kernels.
    disk.del_dataset("y")
    array[98:] = np.random.default_rng(0).random((30, 128, 128))
    name = stored(disk, array, (2, 128, 128)).name
    with dn.Cluster(folder / "store", memory="16MiB") as cluster, small_blocks((2, 128, 128), 1 << 19):
        x, held = cluster["pool"][name], defaultdict(lambda: dn.mpi_size() * 11 << 20)
        with (
            keeping_in("scratch"),
            mock.patch.object(_uniting, "held_in_memory", held),
        ):
            with pytest.raises(MemoryError, match="joining what it has found in its blocks so far"):
                call(x)
            assert "y" not in cluster["pool"]
            assert len(call(x.lazy[:8]).unique()) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (dict(markers=np.ones((4, 4))), TypeError, "markers must be integers"),
        (dict(markers=np.ones((4, 3), int)), ValueError, r"or points of shape \(n, 2\)"),
        (dict(markers=[[1.5, 2]]), TypeError, "points must be integers"),
        (dict(markers=[[1, 4]]), ValueError, r"the point \(1, 4\) lies outside"),
        (dict(mask=np.ones(4)), ValueError, r"mask has shape \(4,\)"),
        (dict(mask=True), ValueError, r"mask has shape \(\), but the input has shape \(4, 4\)"),
        (dict(markers=scipy.ndimage.label(np.eye(4))), TypeError, r"the pair \(labels, count\)"),
        (dict(markers=np.nonzero(np.eye(4, k=2))), TypeError, "a tuple of arrays"),
        (dict(markers=[[0, 0]] * 128, dtype="i1"), ValueError, "128 labels, too many for int8"),
        (dict(connectivity=0), ValueError, "connectivity must be at least 1"),
        (dict(dtype="f4"), TypeError, "labels are integers"),
        ({}, ValueError, "found NaN in"),
    ],
)
@pytest.mark.collective
def test_what_cannot_be_honoured_is_refused(disk, arguments, error, words):
    x = stored(disk, np.diag([1, 2, 3, np.nan]))
    with small_blocks((2, 2)), pytest.raises(error, match=words):
        ndimage.watershed(x, "y", **{"markers": [[0, 0]], **arguments})
    assert list(disk) == [x.name]
