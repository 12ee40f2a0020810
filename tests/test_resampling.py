"""The affine transforms against SciPy on the whole array."""

import platform
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like import ndimage
from dosna_like._sources import blocks
from support import given_on_all_ranks

pytestmark = pytest.mark.collective
MODES = ["constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap"]
SAME_ROUNDING = platform.machine() == "x86_64"  # Elsewhere, SciPy's compiler may fuse products and sums.
TYPES = ["f4", "f8", "u1", "u2", ">i2", "i4", "i8", "c8", "?"]


def noise(shape, dtype, seed=0):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = random.uniform(0 if dtype.kind == "u" else -255, 255, (2, *shape))
    return (
        values[0] > 0
        if dtype.kind == "b"
        else (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)
    )


def some_call(seed):
    """Round numbers give ties between cells and between integers, where the last bit decides."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def numbers(shape, limit):
        step = pick(1, 0.5, 0.1, 1 / 3, 1e-9)
        return np.round(random.uniform(-limit, limit, shape) / step) * step

    ndim = pick(1, 2, 2, 2, 3, 3, 4)
    shape = tuple(
        pick(1, 2, 3, *random.integers(4, [0, 600, 45, 15, 7][ndim], 5).tolist()) for _ in range(ndim)
    )
    array = noise(shape, pick(*TYPES), seed)
    name = pick("affine_transform", "affine_transform", "zoom", "shift", "rotate" if ndim > 1 else "shift")
    reach = pick(1, 4, max(shape), 5 * max(shape))
    if name == "affine_transform":
        form = pick("full", "full", "diagonal", "homogeneous")
        result = tuple(
            random.integers(1, max(shape) + 3, pick(ndim, max(1, ndim - 1)) if form == "full" else ndim)
        )
        matrix, offset = numbers((ndim, len(result)), pick(1, 1, 3)), numbers(ndim, reach)
        given = {"matrix": matrix, "offset": offset, "output_shape": result}
        if form == "diagonal":
            given["matrix"] = np.where(matrix[0] == 0, 1, matrix[0])
        elif form == "homogeneous":
            rows = np.vstack([np.c_[matrix, offset], np.eye(ndim + 1)[-1]])
            given |= {"matrix": rows[: ndim + pick(0, 1)], "offset": 0}
    elif name == "zoom":
        given = {"zoom": pick(2, 0.5, 1, *[abs(numbers(ndim, 2)) + 0.3] * 4), "grid_mode": pick(False, True)}
    elif name == "shift":
        given = {"shift": pick(numbers(ndim, reach), float(numbers((), reach)))}
    else:
        axes = tuple((random.permutation(ndim)[:2] - pick(0, ndim)).tolist())
        given = {
            "angle": pick(90, 45, 180, -30, random.uniform(-400, 400)),
            "axes": axes,
            "reshape": pick(True, False),
        }
    given |= {
        "order": pick(0, 1, 3),
        "mode": pick(*MODES),
        "cval": pick(0, 7, 2.6),
        "prefilter": pick(True, True, False),
    }
    if array.dtype.kind == "c":
        given["cval"] *= 1 - 2j
    dtype = None if array.dtype.kind == "c" else pick(None, None, None, "f8", "f4", "u1", "i2")
    chunks = tuple(int(random.integers(max(1, length // 3), length + 1)) for length in shape)
    return array, chunks, name, given, dtype, pick(1 << 21, 1 << 11, 1 << 9)


def by_scipy(array, name, given, dtype):
    if array.dtype.kind != "c":
        return getattr(scipy.ndimage, name)(array, output=dtype, **given)
    # SciPy's zoom drops grid_mode for complex input.
    real, imaginary = (
        by_scipy(f(array), name, given | {"cval": f(given["cval"])}, None) for f in (np.real, np.imag)
    )
    return real + 1j * imaginary


def assert_like_scipy(found, array, name, given, dtype):
    expected, order = by_scipy(array, name, given, dtype), given["order"]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    # In these modes, SciPy's spline misses the data on a short axis.
    shortest = min([length for length in array.shape if length > 1], default=99)
    error = 1e-9 + 2000 * 0.27 ** (2 * shortest) * (order == 3 and given["mode"] in MODES[4:6])
    if order == 0 or (order == 1 and array.ndim < 4 and SAME_ROUNDING):
        np.testing.assert_array_equal(found, expected)
    elif found.dtype.kind in "fc":
        np.testing.assert_allclose(found, expected, 2 * np.finfo(found.dtype).eps, error)
    else:  # Only a value on the border between two results may differ.
        wrong = found != expected
        exact = by_scipy(array, name, given, "f8")[wrong]
        from_border = abs(exact) - 1 if found.dtype == bool else abs(exact - found[wrong]) - 0.5
        np.testing.assert_allclose(from_border, 0, atol=error)


@given_on_all_ranks(st.integers(0, 1 << 32), 1.5)
def test_every_transform(pool, seed):
    array, chunks, name, given, dtype, piece_bytes = some_call(seed)
    ds, function = pool.create_dataset("x", data=array, chunks=chunks, overwrite=True), getattr(ndimage, name)
    with warnings.catch_warnings(action="ignore"):
        whole = function(dn.asdataset(array), dtype=dtype, **given)[...]
        assert_like_scipy(whole, array, name, given, dtype)
        with mock.patch.object(blocks, "SMALLEST", max(piece_bytes, whole.size // 2)):
            stored = function(ds, "y", dtype=dtype, overwrite=True, **given)
    np.testing.assert_array_equal(stored[...], whole, strict=True)
