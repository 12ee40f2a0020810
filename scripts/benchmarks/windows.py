"""Medians and maxima, from file to file."""

import functools
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import scipy.ndimage

import dosna_like as dn
from benchmarks.computing import CUBE, INPUT, checking_planes, copy_of_the_bytes, on_dask, ours, prepared
from benchmarks.harness import OURS, OUT, Contender, Job
from dosna_like import ndimage

PLAIN = "plain.h5"


def with_a_contiguous_copy(shape, chunks, for_dask=False):
    """The peers that work on whole arrays or frames read a file without chunks."""

    def prepare():
        prepared(shape, "u2", chunks, for_dask=for_dask)()
        with h5py.File(PLAIN, "w") as file:
            file["data"] = dn.open(INPUT)[...]

    return prepare


def by_diplib(apply):
    def begin():
        import diplib

        diplib.SetNumberOfThreads(2)

        def work():
            with h5py.File(PLAIN) as source, h5py.File(OUT / "y.h5", "w") as target:
                target["data"] = np.asarray(apply(diplib, diplib.Image(source["data"][...], None)))
            return OUT / "y.h5"

        return work

    return Contender(begin, view=dn.open)


def by_opencv(size):
    """Two threads each take a frame at a time, which is faster than OpenCV's own threads."""

    def begin():
        import cv2

        cv2.setNumThreads(1)

        def work():
            with h5py.File(PLAIN) as source, h5py.File(OUT / "y.h5", "w") as target:
                frames = source["data"]
                result = target.create_dataset("data", frames.shape, frames.dtype, fill_time="never")

                def one(number):
                    result[number] = cv2.medianBlur(frames[number], size)

                with ThreadPoolExecutor(2) as threads:
                    list(threads.map(one, range(len(frames))))
            return OUT / "y.h5"

        return work

    return Contender(begin, view=dn.open)


def _diplib_median(diplib, image):
    return diplib.MedianFilter(image, diplib.Kernel(3, "rectangular"), ["zero order"])


def _diplib_maximum(diplib, image):
    return diplib.Dilation(image, diplib.SE(7, "rectangular"))


def _dask_image_median(array):
    from dask_image.ndfilters import median_filter

    return median_filter(array, 3, mode="nearest")


def job(name, work, least, prepare, function, size, peers):
    """The mode is "nearest", which is OpenCV's only one."""
    settings = {"size": size, "mode": "nearest"}
    check = checking_planes(functools.partial(getattr(scipy.ndimage, function), **settings), size[0] // 2)
    own = ours(functools.partial(getattr(ndimage, function), name="y", **settings))
    return Job(name, work, least, prepare, check, {OURS: own, **peers, "raw copy": copy_of_the_bytes()})


JOBS = [
    job(
        "median",
        "3³ on 256³ uint16 in 64³ chunks",
        15,
        with_a_contiguous_copy((256,) * 3, CUBE, for_dask=True),
        "median_filter",
        (3, 3, 3),
        {"DIPlib": by_diplib(_diplib_median), "dask-image on Zarr": on_dask(_dask_image_median, 128, CUBE)},
    ),
    job(
        "median-2d",
        "1x5x5 on 256x512x640 uint16 in frames",
        0.7,
        with_a_contiguous_copy((256, 512, 640), (1, -1, -1)),
        "median_filter",
        (1, 5, 5),
        {"OpenCV": by_opencv(5)},
    ),
    job(
        "maximum",
        "7³ on 384³ uint16 in 64³ chunks",
        4,
        with_a_contiguous_copy((384,) * 3, CUBE),
        "maximum_filter",
        (7, 7, 7),
        {"DIPlib": by_diplib(_diplib_maximum)},
    ),
]
