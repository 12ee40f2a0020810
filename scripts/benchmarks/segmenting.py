"""Labelling, measuring, distances and the watershed, against peers that hold the whole array in memory."""

import h5py
import numpy as np
import scipy.ndimage

from benchmarks.harness import OURS, OUT, Contender, Job, pool
from dosna_like import ndimage

SHAPE = (384, 384, 384)


def prepare():
    """The top fifth of smoothed noise, its labels, and the rest. The peers get contiguous copies."""
    noise = scipy.ndimage.gaussian_filter(np.random.default_rng(0).random(SHAPE, "f4"), 2)
    mask = noise > np.quantile(noise, 0.8)
    with h5py.File("contiguous.h5", "w") as file:
        for name, array in {"mask": mask, "labels": scipy.ndimage.label(mask)[0], "rest": ~mask}.items():
            pool().create_dataset(name, data=array, chunks=64)
            file[name] = array.view("u1") if array.dtype == bool else array


def whole(name):
    with h5py.File("contiguous.h5") as file:
        return file[name][...]


def written(array):
    with h5py.File(OUT / "y.h5", "w") as file:
        file["data"] = array
    return array


def ours(name, operation):
    """Us, and beside that the other way to use two cores."""

    def contender(ranks, threads):
        def begin():
            source = pool(threads=threads)[name]
            return lambda: operation(source, lambda: pool(OUT, threads=threads))

        return Contender(begin, ranks, peer=False)

    return {OURS: contender(2, None), "1 rank, 2 threads": contender(1, 2)}


def _label_by_cc3d():
    import cc3d

    return lambda: written(cc3d.connected_components(whole("mask"), connectivity=6, binary_image=True))


def _check_labels(result):
    np.testing.assert_array_equal(result[...], whole("labels"))


def _measure_by_cc3d():
    import cc3d

    def work():
        found = cc3d.statistics(whole("labels").view("u4"), no_slice_conversion=True)
        return {"size": found["voxel_counts"][1:], "centroid": found["centroids"][1:]}

    return work


def _check_measures(result):
    labels = whole("labels")
    cells = np.nonzero(labels)
    owners = labels[cells] - 1
    np.testing.assert_array_equal(result["size"], np.bincount(owners))
    centroids = [np.bincount(owners, indices) / result["size"] for indices in cells]
    np.testing.assert_allclose(result["centroid"], np.transpose(centroids), 1e-6)


def _distance_by_edt():
    import edt

    return lambda: written(edt.edt(whole("rest"), parallel=2))


def _check_distances(result):
    """Around the plane where the ranks meet. No distance is as long as the margin."""
    expected = scipy.ndimage.distance_transform_edt(whole("rest")[160:224])[24:-24]
    np.testing.assert_allclose(result[184:200], expected, 1e-6)


def prepare_balls():
    """Balls that overlap their neighbours, the depth within them, and a marker at each of its peaks."""
    random, mask = np.random.default_rng(0), np.zeros((256, 256, 256), bool)
    for corner in np.ndindex(10, 10, 10):
        centre, radius = 20 + 24 * np.array(corner) + random.integers(-3, 4, 3), random.uniform(11, 15)
        box = tuple(slice(index - 15, index + 16) for index in centre)
        mask[box] |= np.linalg.norm(np.indices((31, 31, 31)) - 15, axis=0) < radius
    depth = ndimage.distance_transform_edt(pool().create_dataset("mask", data=mask, chunks=64))
    points, markers = ndimage.peak_local_max(depth, 6), np.zeros(mask.shape, "i4")
    markers[tuple(points.T)] = np.arange(1, len(points) + 1)
    with h5py.File("contiguous.h5", "w") as file:
        file["mask"] = mask.view("u1")
        for name, array in {"heights": -depth[...], "markers": markers}.items():
            pool().create_dataset(name, data=array, chunks=64)
            file[name] = array


def _watershed(heights, out):
    markers, mask = (pool()[name] for name in ("markers", "mask"))
    return ndimage.watershed(heights, "y", markers, mask=mask, pool=out())


def _watershed_by_skimage():
    from skimage.segmentation import watershed

    return lambda: written(watershed(whole("heights"), whole("markers"), mask=whole("mask")))


def _check_basins(result):
    """Depths tie, so the cells at the necks may go either way."""
    from skimage.segmentation import watershed

    part = np.s_[90:170]
    found, mask = result[...], whole("mask")
    expected = watershed(whole("heights")[part], whole("markers")[part], mask=mask[part])[25:-25]
    np.testing.assert_array_equal(found > 0, mask > 0)
    assert (found[part][25:-25] == expected)[expected > 0].mean() > 0.98


JOBS = [
    Job(
        "label",
        "384³; noise smoothed with sigma 2, its top fifth; cells connect by their faces",
        1,
        prepare,
        _check_labels,
        ours("mask", lambda mask, out: ndimage.label(mask, "y", pool=out())[0])
        | {"connected-components-3d": Contender(_label_by_cc3d)},
    ),
    Job(
        "measure",
        "sizes, centroids and boxes of those labels",
        2,
        prepare,
        _check_measures,
        ours("labels", lambda labels, _: ndimage.measure(labels).read())
        | {"connected-components-3d": Contender(_measure_by_cc3d)},
    ),
    Job(
        "distance",
        "the exact distance transform of the rest of that volume",
        2,
        prepare,
        _check_distances,
        ours("rest", lambda rest, out: ndimage.distance_transform_edt(rest, "y", pool=out()))
        | {"edt, 2 threads": Contender(_distance_by_edt)},
    ),
    Job(
        "watershed",
        "1,000 touching balls in 256³, by their depth and within their mask",
        3,
        prepare_balls,
        _check_basins,
        ours("heights", _watershed) | {"scikit-image": Contender(_watershed_by_skimage)},
    ),
]
