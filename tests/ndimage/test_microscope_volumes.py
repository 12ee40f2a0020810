"""Volumes with channels, and with voxels that are not cubes."""

import numpy as np
import pytest

import dosna_like as dn
from dosna_like import ndimage
from dosna_like.testing._examples import assert_same

VOLUME = np.random.default_rng(0).random((9, 1, 20, 24))


@pytest.mark.parametrize("distance", [(1, 3, 3), (2, 1, 5), (3, 3, 3)])
@pytest.mark.parametrize("border", [True, False])
@pytest.mark.parametrize("ties", [True, False])
def test_peaks_have_a_distance_for_each_axis(distance, border, ties):
    feature = pytest.importorskip("skimage.feature")
    data, expected = VOLUME[:, 0].round(1 if ties else 15), []
    footprint = np.ones(2 * np.array(distance) + 1)
    for point in feature.peak_local_max(data, footprint=footprint, exclude_border=border and distance):
        if not any((abs(point - earlier) < distance).all() for earlier in expected):
            expected.append(point)
    found = ndimage.peak_local_max(dn.asdataset(data, chunks=7), distance, exclude_border=border)
    assert len(found) and np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("method", "arguments"), [("swapaxes", (0, -1)), ("squeeze", ()), ("squeeze", (1,)), ("ravel", ())]
)
def test_methods_that_rearrange_axes_are_lazy(method, arguments):
    found = getattr(dn.asdataset(VOLUME, chunks=7), method)(*arguments)
    assert isinstance(found, dn.Expression)
    assert_same(found[...], getattr(VOLUME, method)(*arguments))


def test_errors_name_the_remedy():
    x = dn.asdataset(VOLUME)
    with pytest.raises(ValueError, match="put its channels last"):
        ndimage.measure(x.lazy[:, 0] > 0.5, x)
    with pytest.raises(ValueError, match=r"axes=\(0, 1, 2\) of the input's 4 are cut"):
        ndimage.blend_tiles(x, lambda tile: tile[:, 0], tile=(4, 4, 4), overlap=1)[...]
    with pytest.raises(TypeError, match=r"dn\.asdataset\(\.\.\., geometry=\)"):
        x.map(np.sqrt, dtype="f4", geometry=dn.Geometry("zcyx"))
