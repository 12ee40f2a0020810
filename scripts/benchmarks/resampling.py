"""Resampling a volume, from store to store."""

import functools

import numpy as np
import scipy.ndimage
from scipy.spatial.transform import Rotation

import dosna_like as dn
from benchmarks.computing import CUBE, INPUT, beside, on_dask, ours, prepared
from benchmarks.harness import OURS, Job
from dosna_like import ndimage

SHAPE = (256,) * 3
_MATRIX = Rotation.from_euler("z", 10, degrees=True).as_matrix()
_CENTRE = (np.array(SHAPE) - 1) / 2
_TILT = {"matrix": _MATRIX, "offset": _CENTRE - _MATRIX @ _CENTRE, "order": 1}
_tilted = functools.partial(ndimage.affine_transform, name="y", **_TILT)


def _by_dask_image(array):
    from dask_image.ndinterp import affine_transform

    return affine_transform(array, output_chunks=array.chunksize, **_TILT)


def _check(result):
    expected = scipy.ndimage.affine_transform(dn.open(INPUT)[...], **_TILT)
    np.testing.assert_allclose(result[...], expected, 1e-6)


JOBS = [
    Job(
        "affine",
        "256³ float32 in 64³ chunks, a tilt of 10°, order 1, 2 ranks",
        2.5,
        prepared(SHAPE, "f4", CUBE, for_dask=True),
        _check,
        {
            OURS: ours(_tilted),
            "dask-image, blocks of 64": on_dask(_by_dask_image, 64, CUBE),
            "dask-image, blocks of 128": on_dask(_by_dask_image, 128, CUBE),
            **beside(_tilted),
        },
    )
]
