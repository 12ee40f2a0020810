"""The functions that put a dataset on another grid. Those that SciPy has take its arguments."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._base.errors import warn
from dosna_like._base.grid import clip, default_chunks, grid_shape
from dosna_like._dataset.arguments import integer, one_of, per_axis
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import Options, ResultOptions, chosen_chunks
from dosna_like._execute.target import check_dtype
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.downsampling import METHODS, Downsampled
from dosna_like._graph.views import converted, rechunked
from dosna_like.ndimage import _transforms
from dosna_like.ndimage._affine import Affine
from dosna_like.ndimage._boundaries import CELL_MODES
from dosna_like.ndimage._running import in_scipys_order, own_arguments, result_of
from dosna_like.storage import Source


@in_scipys_order
def affine_transform(
    input: Expression,
    matrix: ArrayLike,
    offset: ArrayLike = 0.0,
    output_shape: Sequence[int] | None = None,
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Take each cell from the input at `matrix @ index + offset`.

    `matrix` has a row for each axis of the input and a column for each axis of the result. It may also be
    just the diagonal, or be homogeneous and hold the offset. `output_shape` defaults to the input's shape.

    `order` is 0 (the nearest cell), 1 (linear) or 3 (a cubic spline, which passes through the input's values
    unless `prefilter` is false). `mode` says what lies beyond the edges: "constant" or "grid-constant" for
    `cval`, or "nearest", "mirror", "reflect", "grid-mirror", "wrap" or "grid-wrap".

    The result has the input's type unless `dtype=` is given. Integers are rounded and clipped.
    """
    given = dict(matrix=matrix, offset=offset, output_shape=output_shape)
    return _resampled(
        "affine_transform", input, options, _transforms.general, given, order, mode, cval, prefilter
    )


@in_scipys_order
def zoom(
    input: Expression,
    zoom: float | Sequence[float],
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Multiply the lengths of the axes by `zoom`, and round them.

    `zoom` is a number, or one for each axis. The centres of the first and last cells stay in place, or with
    `grid_mode` their outer edges. The other arguments and the result's type are those of `affine_transform`.
    Shrinking does not average; `downsample` does.
    """
    if grid_mode and isinstance(mode, str) and mode in ("constant", "wrap"):
        warn(f"zoom with grid_mode=True reaches beyond the edge cells, so mode='grid-{mode}' suits it better")
    given = dict(zoom=zoom, grid_mode=grid_mode)
    return _resampled("zoom", input, options, _transforms.zooming, given, order, mode, cval, prefilter)


@in_scipys_order
def shift(
    input: Expression,
    shift: float | Sequence[float],
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Move the values by `shift` cells, towards higher indices.

    `shift` is a number, or one for each axis. The result has the input's shape. The other arguments and the
    result's type are those of `affine_transform`.
    """
    given = dict(shift=shift)
    return _resampled("shift", input, options, _transforms.shifting, given, order, mode, cval, prefilter)


@in_scipys_order
def rotate(
    input: Expression,
    angle: float,
    axes: Sequence[int] = (1, 0),
    reshape: bool = True,
    output: DTypeLike | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Turn each plane of two `axes` about its centre.

    `angle` is in degrees. With `reshape` the result is large enough to hold all of the input, and otherwise
    it has the input's shape. The other arguments and the result's type are those of `affine_transform`.
    """
    given = dict(angle=angle, axes=axes, reshape=reshape)
    return _resampled("rotate", input, options, _transforms.rotating, given, order, mode, cval, prefilter)


@in_scipys_order
def downsample(
    input: Expression, factors: int | Sequence[int], method: str = "mean", **options: Unpack[ResultOptions]
) -> Expression:
    """Make one cell of each window of `factors` cells.

    `factors` is a positive integer, or one for each axis. `method` is "mean", "sum", "min", "max", "mode"
    (the most frequent value, or the smallest of several) or "first".

    The result's shape is rounded up, and a window at an edge uses the cells that it has. A sum has NumPy's
    type, and the other methods keep the input's. The mean of integers is rounded half to even, unless
    `dtype=` is a float type.
    """

    given = copy.deepcopy(dict(factors=factors, method=method))

    def make(source: Source) -> Source:
        like = source.layout
        steps = tuple(
            integer(each, "each factor", 1) for each in per_axis(given["factors"], len(like.shape), "factors")
        )
        chunks = chosen_chunks(options, grid_shape(like.shape, steps), ())
        dtype = None if options.get("dtype") is None else check_dtype(np.dtype(options["dtype"]))
        adds = one_of(method, METHODS, "method") in ("mean", "sum") and like.dtype.kind in "biufc"
        if adds and dtype is not None and dtype.kind in "fc":
            source = converted(source, np.promote_types(like.dtype, dtype))
        result = Downsampled(source, steps, method, chunks)
        return result if dtype is None else converted(result, dtype)

    return result_of("downsample", input, options, given, make)


def _resampled(
    verb: str,
    ds: Expression,
    output: Options,
    plan: Callable[..., _transforms.Transform],
    given: Options,
    order: int,
    mode: str,
    cval: complex,
    prefilter: bool,
) -> Expression:
    """`plan` makes the transform from the input's shape and `given`."""
    given = copy.deepcopy(given)  # An expression uses them again when its input is replaced.
    shared = dict(order=order, mode=mode, cval=cval, prefilter=prefilter)

    def make(source: Source) -> Source:
        like, value = source.layout, np.asarray(own_arguments(verb, source, output, shared)["cval"]).item()
        dtype = like.dtype.newbyteorder("=") if output.get("dtype") is None else np.dtype(output["dtype"])
        if integer(order, "order") not in (0, 1, 3):
            raise ValueError(f"{verb} interpolates with order 0, 1 or 3, not {order}")
        boundary = one_of(mode, [*CELL_MODES, "grid-mirror"], "mode").replace("grid-mirror", "reflect")
        if like.dtype.kind == "c" and dtype.kind != "c":
            raise TypeError(f"{verb} of complex values needs a complex dtype=, not {dtype}")
        if like.dtype.kind != "c" and isinstance(value, complex):
            raise TypeError(f"cval={cval!r} is complex, but the input has the type {like.dtype}")
        if not like.shape:
            raise ValueError(f"{verb} needs an input with at least one axis")
        transform = plan(like.shape, **given)
        shape = transform.shape
        if all(shape) and not all(like.shape):
            raise ValueError(
                f"{verb} cannot fill a shape of {shape} from an empty input of shape {like.shape}"
            )
        if math.prod(shape) >= 1 << 63:
            raise ValueError(f"{verb} would give a result of more than 2**63 cells, which is the limit")
        alike = len(shape) == len(like.shape)
        chunks = clip(like.chunks, shape) if alike else default_chunks(shape, dtype.itemsize)
        layout = derived_layout(like, shape, dtype, chosen_chunks(output, shape, chunks))
        if prefilter and np.all(np.equal(given.get("zoom", 0), 1)):  # SciPy returns a plain copy.
            return rechunked(converted(source, dtype), layout.chunks)
        return Affine(source, layout, transform, int(order), boundary, value, bool(prefilter))

    return result_of(verb, ds, output, {**given, **shared}, make)
