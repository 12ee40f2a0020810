"""Lazy expressions, a fused pipeline, and blocks of uneven cost."""

import time

import numpy as np
import scipy.ndimage

import dosna_like as dn
from benchmarks.computing import INPUT, on_dask, ours, prepared
from benchmarks.harness import OURS, OUT, Contender, Job
from dosna_like import ndimage

FRAMES, FRAME = (256, 512, 640), (1, 512, 640)
DARK = np.random.default_rng(0).uniform(90, 110, FRAMES[1:]).astype("f4")
FLAT = np.random.default_rng(1).uniform(1900, 2100, FRAMES[1:]).astype("f4")
THRESHOLD = 0.7
frames = prepared(FRAMES, "u2", FRAME, for_dask=True)


def absorption(raw):
    return -np.log((raw - DARK) / (FLAT - DARK))


def _frames_for_blosc2():
    import blosc2

    frames()
    blosc2.asarray(dn.open(INPUT)[...], urlpath="x.b2nd", chunks=FRAME, cparams={"clevel": 0})


def _by_blosc2():
    import blosc2

    def work():
        raw, stored = (
            blosc2.open("x.b2nd", mode="r"),
            {"urlpath": str(OUT / "y.b2nd"), "cparams": {"clevel": 0}},
        )
        formula = blosc2.lazyexpr(
            "-log((raw - dark) / gain)", {"raw": raw, "dark": DARK, "gain": FLAT - DARK}
        )
        return formula.compute(**stored)

    return work


def _check_absorption(result):
    for plane in (0, 127, 128, 255):
        np.testing.assert_allclose(result[plane], absorption(dn.open(INPUT)[plane]), 1e-5)


def _mask(source, **output):
    return (ndimage.gaussian_filter(absorption(source), sigma=1.5) > THRESHOLD).copy("y", **output)


def _mask_by_dask_image(array):
    from dask_image.ndfilters import gaussian_filter

    return gaussian_filter(absorption(array), 1.5) > THRESHOLD


def _check_mask(result):
    smooth = scipy.ndimage.gaussian_filter(absorption(dn.open(INPUT)[121:135]), 1.5)[6:8]
    assert ((result[127:129] == (smooth > THRESHOLD)) | (abs(smooth - THRESHOLD) < 1e-5)).all()


def _uneven(is_slow):
    """Both contenders have the same 64 slow blocks of 256, in other places."""

    def work(block, region):
        end = time.thread_time() + (0.020 if is_slow(region[0].start) else 0.001)
        while time.thread_time() < end:
            pass
        return block

    return ours(lambda source, **output: source.map(work, "y", with_region=True, **output), peer=True)


JOBS = [
    Job(
        "expression",
        "-log((raw - dark) / (flat - dark)), 256x512x640 uint16 in frames",
        2.5,
        _frames_for_blosc2,
        _check_absorption,
        {
            OURS: ours(lambda source, **output: absorption(source).copy("y", **output)),
            "Dask on Zarr": on_dask(absorption, (4, -1, -1), FRAME),
            "Blosc2": Contender(_by_blosc2),
        },
    ),
    Job(
        "pipeline",
        "that, a Gaussian of sigma 1.5 and a threshold; only the mask is stored",
        6.5,
        _frames_for_blosc2,
        _check_mask,
        {OURS: ours(_mask), "dask-image on Zarr": on_dask(_mask_by_dask_image, (128, -1, -1), FRAME)},
    ),
    Job(
        "skew",
        "map on 2 ranks, the first quarter of 256 blocks 20 times as slow",
        0.85,
        prepared((256, 64, 64), "f4", (1, -1, -1)),
        lambda result: np.testing.assert_array_equal(result[...], dn.open(INPUT)[...]),
        {
            OURS: _uneven(lambda block: block < 64),
            "the slow blocks spread evenly": _uneven(lambda b: b % 4 == 0),
        },
    ),
]
