"""SciPy's arguments for resampling, checked and turned into a map from the result to the input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._base.grid import Array, Shape
from dosna_like._dataset.arguments import as_shape, is_sequence, per_axis
from dosna_like.ndimage._parameters import as_axis


class Transform(NamedTuple):
    """Result cell i lies at matrix @ (i + lead) + origin. SciPy's functions split the offset differently."""

    shape: Shape
    """Of the result."""
    matrix: Array
    origin: Array
    lead: Array
    axes: Sequence[int]
    """The input's axes that are interpolated. Along the others, coordinates are whole numbers."""


def general(shape: Shape, matrix: Any, offset: Any, output_shape: Any) -> Transform:
    ndim, result = len(shape), shape if output_shape is None else as_shape(output_shape, "output_shape")
    matrix, offset = _finite(matrix, "matrix"), _for_each_axis(offset, ndim, "offset")
    if not result:
        raise ValueError("output_shape needs at least one axis")
    if matrix.shape == (ndim,) and len(result) == ndim:
        if matrix.all():
            return Transform(result, np.diag(matrix), np.zeros(ndim), offset / matrix, range(ndim))
        matrix = np.diag(matrix)
    if matrix.shape in ((ndim, ndim + 1), (ndim + 1, ndim + 1)) and len(result) == ndim:
        if len(matrix) > ndim and matrix[-1].tolist() != (row := [0] * ndim + [1]):
            raise ValueError(f"the last row of a homogeneous matrix must be {row}, not {matrix[-1].tolist()}")
        if offset.any():
            raise ValueError("a homogeneous matrix holds the offset in its last column, so leave out offset=")
        matrix, offset = matrix[:ndim, :ndim], matrix[:ndim, ndim]
    if matrix.shape != (ndim, len(result)):
        raise ValueError(
            f"matrix has the shape {matrix.shape}, but needs a row for each of the input's {ndim} axes "
            f"and a column for each of the result's {len(result)}"
        )
    return Transform(result, matrix, offset, np.zeros(len(result)), range(ndim))


def zooming(shape: Shape, zoom: Any, grid_mode: bool) -> Transform:
    ndim = len(shape)
    if (_for_each_axis(zoom, ndim, "zoom") < 0).any():
        raise ValueError(f"zoom must not be negative, but is {zoom!r}; flip an axis with ds.lazy[::-1]")
    result = tuple(
        round(length * each) for length, each in zip(shape, per_axis(zoom, ndim, "zoom"), strict=True)
    )
    ends, half = (0, 0.5) if grid_mode else (1, 0.0)
    steps = [
        (old - ends) / (new - ends) if new != ends else 1.0 for old, new in zip(shape, result, strict=True)
    ]
    return Transform(result, np.diag(steps), np.full(ndim, -half), np.full(ndim, half), range(ndim))


def shifting(shape: Shape, shift: Any) -> Transform:
    ndim = len(shape)
    return Transform(shape, np.eye(ndim), -_for_each_axis(shift, ndim, "shift"), np.zeros(ndim), range(ndim))


def rotating(shape: Shape, angle: Any, axes: Any, reshape: bool) -> Transform:
    from scipy.special import cosdg, sindg  # They are exact at right angles.

    ndim = len(shape)
    plane = sorted(as_axis(axis, ndim) for axis in axes) if is_sequence(axes) and ndim > 1 else []
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(f"axes must be two different axes of the input, which has {ndim}, not {axes!r}")
    if _finite(angle, "angle").ndim:
        raise TypeError(f"angle must be one number, not {angle!r}")
    turn = np.array([[cosdg(angle), sindg(angle)], [-sindg(angle), cosdg(angle)]])
    matrix, offset, result = np.eye(ndim), np.zeros(ndim), np.array(shape)
    old = result[plane]
    if reshape:
        corners = turn @ (old[:, None] * [[0, 0, 1, 1], [0, 1, 0, 1]])
        result[plane] = np.ptp(corners, axis=1) + 0.5
    matrix[np.ix_(plane, plane)], offset[plane] = turn, (old - 1) / 2 - turn @ ((result[plane] - 1) / 2)
    return Transform(tuple(result.tolist()), matrix, offset, np.zeros(ndim), plane)


def _for_each_axis(value: Any, ndim: int, what: str) -> Array:
    numbers = _finite(per_axis(value, ndim, what), what)
    if numbers.ndim > 1:
        raise ValueError(f"{what} must be a number, or one for each axis, not {value!r}")
    return numbers


def _finite(value: Any, what: str) -> Array:
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"{what} must consist of real numbers, not {value!r}")
    if not np.isfinite(value).all():
        raise ValueError(f"{what} must be finite, but is {value!r}")
    return np.array(value, float, order="C")
