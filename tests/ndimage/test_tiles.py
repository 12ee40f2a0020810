"""Stitching the labels, and blending the values, that a function gives for overlapping tiles."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.ndimage

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing._examples import assert_same, seeds
from dosna_like.testing._lockstep import from_all_ranks
from tests.ndimage.test_objects import fresh, in_order, keeping_in, small_blocks, stored
from tests.support import given_on_all_ranks


def some_tiles(random, least):
    ndim = random.choice([1, 2, 2, 3])
    shape = random.integers(1, [0, 60, 30, 14][ndim], (2, ndim)).max(0)
    tile = random.integers(shape // 3 + 2, shape + 3)
    return tuple(shape.tolist()), dict(
        tile=tuple(tile), overlap=tuple(random.integers(least, tile * 2 // 3 + 1))
    )


def starts(length, tile, overlap):
    return [*range(0, length - tile, tile - overlap), max(0, length - tile)]


@pytest.mark.collective
@given_on_all_ranks(seeds, 0.6)
def test_true_labels_in_any_numbering_give_the_true_objects(pool, seed):
    shape, given = some_tiles(random := np.random.default_rng(seed), 1)
    kinds, full = (random.random(shape) ** 2 * 3).astype(int), np.ones((3,) * len(shape))
    truth = scipy.ndimage.label(kinds == 0, full)[0] - scipy.ndimage.label(kinds == 1)[0]

    def renumbered(tile):
        assert tile.shape == given["tile"]
        names, places = np.unique(tile, return_inverse=True)
        return (np.random.default_rng().permutation(len(names)) + 1)[places].reshape(tile.shape) * (
            tile != 0
        ) << 40

    labels, count = ndimage.label_tiles(stored(pool, truth, 4), fresh(), renumbered, **given, iou=1)
    assert_same(labels[...], in_order(truth))
    assert count == len(np.unique(truth[truth != 0]))
    for structure in (None, full):  # A tile sees only the branches of an object that join beyond it.
        found, _ = ndimage.label_tiles(
            dn.asdataset(kinds == 0), lambda x, s=structure: scipy.ndimage.label(x, s)[0], **given
        )
        assert_same(found[...], scipy.ndimage.label(kinds == 0, structure)[0])


@pytest.mark.parametrize(("iou", "count"), [(0.5, 1), (0.6, 1), (0.61, 2)])
def test_objects_match_if_they_share_enough_of_the_overlap(iou, count):
    def bar(tile):
        return np.broadcast_to(np.arange(5)[:, None] < (3 if tile[0, 0] else 5), tile.shape)

    x = dn.asdataset(np.indices((5, 14))[1])
    labels, found = ndimage.label_tiles(x, bar, tile=(5, 9), overlap=(0, 4), iou=iou)
    assert found == count and (labels[...] > 0).sum(0).tolist() == [5] * 7 + [3] * 7


def test_a_sliver_at_the_edge_of_a_tile_joins_no_objects():
    def model(tile):
        """It takes the ends of two objects for one."""
        return tile if tile[0, 0] and tile[0, 1] else np.sign(tile)

    truth = np.array([[1] * 7 + [0] * 9, [0] * 16, [2] * 7 + [0] * 9])
    assert_same(
        ndimage.label_tiles(dn.asdataset(truth), model, tile=(3, 10), overlap=(0, 4), iou=0.6)[0][...],
        in_order(truth),
    )


@pytest.mark.collective
def test_the_other_axes_go_to_the_function_whole(disk):
    colours = np.random.default_rng(0).random((3, 20, 30))
    x = dn.asdataset(colours, geometry=dn.Geometry(("c", "y", "x"), (1, 2, 3)))
    given = dict(tile=(12, 8), overlap=(4, 2), axes=(-1, 1), pool=disk)
    labels, _ = ndimage.label_tiles(
        x, "a", lambda t: scipy.ndimage.label(t.sum(0) > 1.7)[0], **given, dtype="u1"
    )
    assert_same(labels[...], scipy.ndimage.label(colours.sum(0) > 1.7, output="u1")[0])
    scores = ndimage.blend_tiles(x, "b", lambda tile: tile[1:].reshape(2, 8, 12), **given, channels=2)
    assert_same(scores[...], colours[1:].astype("f4"))
    assert labels.geometry == x.lazy[0].geometry == scores.lazy[0].geometry


@pytest.mark.collective
@given_on_all_ranks(seeds, 0.6)
def test_a_blend_is_the_weighted_mean_of_one_call_for_each_tile(pool, seed):
    shape, given = some_tiles(random := np.random.default_rng(seed), 0)
    array, calls = random.random(shape), []
    blend, place = random.choice(["gaussian", "mean"]), random.choice(["every rank", "memory", "scratch"])

    def model(tile):
        calls.append(1)
        return np.stack([tile, tile - tile.mean()])

    lazy = ndimage.blend_tiles(
        stored(pool, array, 5), model, **given, channels=2, blend=str(blend), dtype="f8"
    )
    with small_blocks(None, 2048), keeping_in(place):
        found = lazy.copy(fresh())[...]
    corners = list(itertools.product(*map(starts, shape, given["tile"], given["overlap"])))
    assert sum(from_all_ranks(len(calls))) == len(corners)
    sums, totals = np.zeros((2, *shape))
    for corner in corners:
        box = tuple(slice(start, start + n) for start, n in zip(corner, given["tile"], strict=True))
        own = array[box]
        tile = np.pad(own, [(0, a - b) for a, b in zip(given["tile"], own.shape, strict=True)], "symmetric")
        away = sum(
            ((i - (n - 1) / 2) * 8 / n) ** 2 for i, n in zip(np.indices(own.shape), own.shape, strict=True)
        )
        totals[box] += (weights := np.exp(-away / 2) if blend == "gaussian" else 1)
        sums[box] += weights * (own - tile.mean())
    assert_same(found[0], array)
    np.testing.assert_allclose(found[1], sums / totals, atol=1e-12)
    assert_same(lazy[1:, len(array) // 2 :], found[1:, len(array) // 2 :])


@pytest.mark.parametrize("blend", ["gaussian", "mean", "crop"])
@pytest.mark.parametrize("dtype", ["f4", "u2", "?"])
def test_the_identity_returns_the_input(blend, dtype):
    array = np.random.default_rng(0).integers(0, 60000, (21, 30)).astype(dtype)
    array[5, 6:8] = (np.inf, np.nan) if dtype == "f4" else 0
    lazy = ndimage.blend_tiles(dn.asdataset(array), np.asarray, tile=8, overlap=3, blend=blend, dtype=dtype)
    assert_same(pickle.loads(pickle.dumps(lazy))[...], array)
    plan = lazy.explain()
    assert (plan.bytes_written, plan.bytes_scratch) == (array.nbytes, 0)


def test_cropping_hides_the_edges_of_a_filter_and_an_index_computes_only_its_tiles():
    array, calls = np.random.default_rng(0).random((100, 90), "f4"), []

    def median(tile):
        calls.append(1)
        return scipy.ndimage.median_filter(tile, 5)

    lazy = ndimage.blend_tiles(dn.asdataset(array, chunks=10), median, tile=20, overlap=4, blend="crop")
    assert lazy[40, 40] == np.median(array[38:43, 38:43]) and len(calls) == 1
    assert_same(lazy[...], scipy.ndimage.median_filter(array, 5))


def test_an_empty_array_has_no_tiles():
    x, given = dn.asdataset(np.ones((0, 9))), dict(func=pytest.fail, tile=4, overlap=1)
    assert ndimage.label_tiles(x, **given)[1] == 0 and ndimage.blend_tiles(x, **given).persist().shape == (
        0,
        9,
    )


@pytest.mark.parametrize(
    ("name", "arguments", "error", "words"),
    [
        ("label_tiles", dict(overlap=0), ValueError, "at least 1 where tiles meet"),
        ("label_tiles", dict(iou=0), ValueError, "iou must be above 0"),
        ("label_tiles", dict(func=np.sqrt), TypeError, "labels must be integers"),
        ("label_tiles", dict(func=scipy.ndimage.label), ValueError, "got a tuple from func"),
        (
            "label_tiles",
            dict(func=lambda tile: 1 // int(tile[-1, -1] < 80) * tile),
            dn.CollectiveError,
            r"\[5:9, 5:9\]",
        ),
        ("blend_tiles", dict(overlap=4), ValueError, "must be less than tile"),
        ("blend_tiles", dict(tile=(4, 4, 4)), ValueError, "3 entries, but there are 2 axes"),
        ("blend_tiles", dict(channels=2), ValueError, r"expected an array of shape \(2, 4, 4\)"),
        ("blend_tiles", dict(blend="linear"), ValueError, "blend must be one of"),
    ],
)
@pytest.mark.collective
def test_what_cannot_be_honoured_is_refused(disk, name, arguments, error, words):
    x = stored(disk, np.arange(81).reshape(9, 9))
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(x, "y", **{"func": abs, "tile": 4, "overlap": 1, **arguments})
    assert list(disk) == [x.name]
