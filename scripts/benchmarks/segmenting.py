"""Labelling, measuring and distances, against peers that hold the whole array in memory."""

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
]
