"""The functions that put a dataset on another grid. Those that SciPy has take its arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._dataset.arguments import as_shape, integer, is_sequence, one_of, per_axis
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import chosen_chunks
from dosna_like._execute.target import check_dtype
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.downsampling import METHODS, Downsampled
from dosna_like._graph.views import Cast, converted, rechunked
from dosna_like.base.errors import warn
from dosna_like.base.grid import Array, Shape, clip, default_chunks, grid_shape
from dosna_like.ndimage._affine import Affine, Transform
from dosna_like.ndimage._calls import Input, as_axis, image_filter, image_filter_like
from dosna_like.ndimage._coordinates import Sampled
from dosna_like.ndimage._splines import coefficients, order_and_mode
from dosna_like.ndimage._whole_lines import by_scipys_lines
from dosna_like.storage import Layout, Source


@image_filter
def shift(
    input: Input,
    shift: float | Sequence[float],
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> Source:
    """Move the values by `shift` cells, towards higher indices.

    `shift` is a number, or one for each axis. The result has the input's shape. The other arguments and the
    result's type are those of `affine_transform`.
    """
    origin = -_for_each_axis(shift, ndim := input.ndim, "shift")
    return _resampled(input, Transform(input.shape, np.eye(ndim), origin, np.zeros(ndim), range(ndim)))


@image_filter_like(shift)
def affine_transform(
    input: Input,
    matrix: ArrayLike,
    offset: ArrayLike = 0.0,
    output_shape: Sequence[int] | None = None,
    **_: Any,
) -> Source:
    """Take each cell from the input at `matrix @ index + offset`.

    `matrix` has a row for each axis of the input and a column for each axis of the result. It may also be
    just the diagonal, or be homogeneous and hold the offset. `output_shape` defaults to the input's shape.

    `order` is 0 (the nearest cell), 1 (linear) or up to 5 (a spline, which passes through the input's values
    unless `prefilter` is false). `mode` says what lies beyond the edges: "constant" or "grid-constant" for
    `cval`, or "nearest", "mirror", "reflect", "grid-mirror", "wrap" or "grid-wrap".

    The result has the input's type unless `dtype=` is given. As in SciPy, integers are rounded half away from
    zero and clipped, and Booleans are truncated. Values pass through double precision, which rounds integers
    beyond `2**53`. Only `zoom` and `shift` of order 0 keep every bit, if the type stays and holds `cval`.

    Orders 0 and 1 round each step as SciPy does on x86-64, for up to three axes. Higher orders agree with
    SciPy to about 1e-12 of the largest values, so an integer result that lies halfway may round the other
    way. All resampling has these further differences:

    - In the modes "constant" and "wrap", a coordinate that only rounding puts beyond an edge counts as on the
      edge. So SciPy's `zoom(np.ones((32, 48)), 0.5)` ends in a row and a column of zeros, while ours is all
      ones.
    - From order 2 on, a NaN or an infinity spoils the results within 20 to 50 cells of it. In SciPy it spoils
      all.
    - In the modes "reflect" and "grid-mirror", our spline passes through the data on an axis of any length.
      SciPy's misses it slightly on short axes: at order 3, on those of fewer than about ten cells.
    - The `grid_mode` of `zoom` also applies to complex input, where SciPy ignores it.
    - An `offset` beside a homogeneous matrix, a real `dtype=` for complex input, and one axis named twice in
      `rotate` are refused.

    A block is computed in pieces, each of which reads only the box of input around its coordinates, so memory
    does not grow with the dataset or with how much you shrink it. The orders 2 to 5 read 21, 28, 36 and 44
    more cells on each side of a piece. If the pieces would decode the input's chunks many times, as in
    turning a stack of compressed frames across the frames, the data is decoded first.
    """
    ndim, result = input.ndim, input.shape if output_shape is None else as_shape(output_shape, "output_shape")
    matrix, offset = _finite(matrix, "matrix"), _for_each_axis(offset, ndim, "offset")
    if not result:
        raise ValueError("output_shape needs at least one axis")
    if matrix.shape == (ndim,) and len(result) == ndim:
        if matrix.all():
            scaling = Transform(result, np.diag(matrix), np.zeros(ndim), offset / matrix, range(ndim))
            return _resampled(input, scaling)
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
    return _resampled(input, Transform(result, matrix, offset, np.zeros(len(result)), range(ndim)))


@image_filter_like(shift)
def zoom(input: Input, zoom: float | Sequence[float], *, grid_mode: bool = False, **_: Any) -> Source:
    """Multiply the lengths of the axes by `zoom`, and round them.

    `zoom` is a number, or one for each axis. The centres of the first and last cells stay in place, or with
    `grid_mode` their outer edges. The other arguments and the result's type are those of `affine_transform`.
    Shrinking does not average; `downsample` does.
    """
    mode, prefilter = input.arguments["mode"], input.arguments["prefilter"]
    if grid_mode and isinstance(mode, str) and mode in ("constant", "wrap"):
        warn(f"zoom with grid_mode=True reaches beyond the edge cells, so mode='grid-{mode}' suits it better")
    shape, ndim = input.shape, input.ndim
    if (_for_each_axis(zoom, ndim, "zoom") < 0).any():
        raise ValueError(f"zoom must not be negative, but is {zoom!r}; flip an axis with ds.lazy[::-1]")
    result = tuple(round(n * each) for n, each in zip(shape, per_axis(zoom, ndim, "zoom"), strict=True))
    ends, half = (0, 0.5) if grid_mode else (1, 0.0)
    steps = [(a - ends) / (b - ends) if b != ends else 1.0 for a, b in zip(shape, result, strict=True)]
    transform = Transform(result, np.diag(steps), np.full(ndim, -half), np.full(ndim, half), range(ndim))
    return _resampled(input, transform, copies=prefilter and bool(np.all(np.equal(zoom, 1))))  # As in SciPy.


@image_filter_like(shift)
def rotate(
    input: Input, angle: float, axes: Sequence[int] = (1, 0), reshape: bool = True, **_: Any
) -> Source:
    """Turn each plane of two `axes` about its centre.

    `angle` is in degrees. With `reshape` the result is large enough to hold all of the input, and otherwise
    it has the input's shape. The other arguments and the result's type are those of `affine_transform`.
    """
    from scipy.special import cosdg, sindg  # They are exact at right angles.

    ndim = input.ndim
    plane = sorted(as_axis(axis, ndim) for axis in axes) if is_sequence(axes) and ndim > 1 else []
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(f"axes must be two different axes of the input, which has {ndim}, not {axes!r}")
    if _finite(angle, "angle").ndim:
        raise TypeError(f"angle must be one number, not {angle!r}")
    turn = np.array([[cosdg(angle), sindg(angle)], [-sindg(angle), cosdg(angle)]])
    matrix, offset, result = np.eye(ndim), np.zeros(ndim), np.array(input.shape)
    old = result[plane]
    if reshape:
        corners = turn @ (old[:, None] * [[0, 0, 1, 1], [0, 1, 0, 1]])
        result[plane] = np.ptp(corners, axis=1) + 0.5
    matrix[np.ix_(plane, plane)], offset[plane] = turn, (old - 1) / 2 - turn @ ((result[plane] - 1) / 2)
    return _resampled(input, Transform(tuple(result.tolist()), matrix, offset, np.zeros(ndim), plane))


@image_filter_like(shift)
def map_coordinates(input: Input, coordinates: Expression | ArrayLike, **_: Any) -> Source:
    """Take each cell from the input at its own coordinates.

    `coordinates` is a dataset, an expression or an array, or a list of them. Its first axis has an entry for
    each axis of the input, and its others are those of the result. A coordinate that is NaN gives `cval`.
    The other arguments and the result's type are those of `affine_transform`.

    The plan cannot know where the coordinates lie. So for a result of several blocks, it first keeps an input
    that is computed or compressed, or the coefficients of its spline.

    Example:
        registered = ndimage.map_coordinates(moving, [z + dz, y + dy, x + dx], order=1)
    """
    if input.operand is None or (own := input.operand.layout).dtype.kind not in "biuf":
        raise TypeError("coordinates must consist of real numbers")
    if len(own.shape) < 2 or own.shape[0] != input.ndim:
        raise ValueError(
            f"coordinates has the shape {own.shape}, but needs an entry for each of the input's {input.ndim} "
            "axes, and then the axes of the result"
        )
    return Sampled(input, input.operand, _layout(input, own.shape[1:], own.chunks[1:]))


@image_filter
def spline_filter(
    input: Input, order: int = 3, output: DTypeLike | None = np.float64, mode: str = "mirror"
) -> Source:
    """The coefficients of the spline of this `order`, from 2 to 5, through the input's values.

    Interpolating them with `prefilter=False` and the same `mode` spares each call the work. The result is
    float64 or complex128, unless `dtype=` is given.
    """
    if integer(order, "order") < 2:
        raise ValueError(f"{input.verb} needs an order from 2 to 5, not {order}")
    return _coefficients(input, range(input.ndim))


@image_filter_like(spline_filter)
def spline_filter1d(input: Input, order: int = 3, axis: int = -1, **_: Any) -> Source:
    """As `spline_filter`, along one `axis`. The orders 0 and 1 leave the values as they are."""
    return _coefficients(input, [as_axis(axis, input.ndim)])


def _coefficients(input: Input, axes: Sequence[int]) -> Source:
    (order, mode), found = order_and_mode(input), input.source
    dtype = input.result_type(np.dtype(float))
    dtype = np.promote_types(dtype, np.complex64) if found.layout.dtype.kind == "c" else dtype
    if dtype.kind not in "fc":  # SciPy truncates after each axis, so the last bit of its recursion decides.
        for axis in axes:
            found = by_scipys_lines(
                "spline_filter1d", found, axis, {"dtype": dtype}, dict(order=order, axis=axis, mode=mode)
            )
    elif order > 1:
        found = coefficients(found, axes, order, mode, None)
    return Cast(found, input._replace(options={**input.options, "dtype": dtype}).result_layout(dtype))


@functools.partial(image_filter, any_type=True)
def downsample(input: Input, factors: int | Sequence[int], method: str = "mean") -> Source:
    """Make one cell of each window of `factors` cells.

    `factors` is a positive integer, or one for each axis. `method` is "mean", "sum", "min", "max", "mode"
    (the most frequent value, or the smallest of several) or "first".

    The result's shape is rounded up, and a window at an edge uses the cells that it has. A sum has NumPy's
    type, and the other methods keep the input's. The mean of integers is rounded half to even, unless
    `dtype=` is a float type.

    "min" and "max" give NaN if the window holds one, and for "mode" all NaN count as one value, the largest.
    "first" takes any type, also text and records. A single window must fit in memory.
    """
    source, like = input.source, input.source.layout
    steps = tuple(integer(each, "each factor", 1) for each in per_axis(factors, input.ndim, "factors"))
    chunks = chosen_chunks(input.options, grid_shape(like.shape, steps), ())
    dtype = None if (asked := input.options.get("dtype")) is None else check_dtype(np.dtype(asked))
    adds = one_of(method, METHODS, "method") in ("mean", "sum") and like.dtype.kind in "biufc"
    if adds and dtype is not None and dtype.kind in "fc":
        source = converted(source, np.promote_types(like.dtype, dtype))
    result = Downsampled(source, steps, method, chunks)
    return result if dtype is None else converted(result, dtype)


def _resampled(input: Input, transform: Transform, copies: bool = False) -> Source:
    like, shape = input.source.layout, transform.shape
    layout = _layout(input, shape, clip(like.chunks, shape) if len(shape) == input.ndim else ())
    if copies:
        return rechunked(converted(input.source, layout.dtype), layout.chunks)
    return Affine(input, layout, transform)


def _layout(input: Input, shape: Shape, chunks: Shape) -> Layout:
    """Of an interpolation, whose arguments it checks."""
    verb, like, cval = input.verb, input.source.layout, np.asarray(input.arguments["cval"]).item()
    dtype = input.result_type(like.dtype.newbyteorder("="))
    order_and_mode(input)
    if like.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{verb} of complex values needs a complex dtype=, not {dtype}")
    if like.dtype.kind != "c" and isinstance(cval, complex):
        raise TypeError(f"cval={cval!r} is complex, but the input has the type {like.dtype}")
    if not like.shape:
        raise ValueError(f"{verb} needs an input with at least one axis")
    if all(shape) and not all(like.shape):
        raise ValueError(f"{verb} cannot fill a shape of {shape} from an empty input of shape {like.shape}")
    if math.prod(shape) >= 1 << 63:
        raise ValueError(f"{verb} would give a result of more than 2**63 cells, which is the limit")
    chunks = chosen_chunks(input.options, shape, chunks or default_chunks(shape, dtype.itemsize))
    return derived_layout(like, shape, dtype, chunks)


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
