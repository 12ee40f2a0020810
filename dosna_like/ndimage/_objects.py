"""Operations on the objects of a volume, in which a cell may depend on any other."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dosna_like._dataset import history
from dosna_like._dataset.arguments import integer, per_axis
from dosna_like._dataset.array import Expression
from dosna_like._dataset.writing import ResultOptions
from dosna_like._execute.job import Job
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.elementwise import Elementwise, Operation
from dosna_like._graph.shaping import Filled
from dosna_like.base.grid import Array, Shape
from dosna_like.ndimage._binary import is_symmetric, propagated, structure_window
from dosna_like.ndimage._boxes import for_two_passes
from dosna_like.ndimage._calls import Input, check_array, check_unpacked, in_scipys_order
from dosna_like.ndimage._collective import label_type, neighbour_offsets, stored
from dosna_like.ndimage._windows import generate_binary_structure
from dosna_like.storage import Layout, Source


@in_scipys_order
def label(
    input: Expression,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    *,
    by_value: bool = False,
    **options: Unpack[ResultOptions],
) -> tuple[Expression, int]:
    """Number the connected components of the nonzero cells, with SciPy's numbers. Collective.

    `structure` says which neighbours connect. It is symmetric, has length 3 on every axis, and defaults
    to the neighbours that share a face. With `by_value`, neighbours connect only if their values are equal,
    as in `skimage.measure.label`; all NaN count as one value. Returns the labels and their count.
    They are int32, or int64 if the count needs that, unless `dtype=` gives another integer type.

        labels, count = ndimage.label(smooth > 0.5, "labels")

    Objects are numbered from 1, in the order of their first cells. `np.ones((3, 3, 3))` as the structure adds
    edges and corners.
    """
    count = 0

    def make(job: Job, input: Input, layout: Layout) -> Source:
        from dosna_like.ndimage._components import Components, Painted
        from dosna_like.ndimage._matching import labels_by_value

        nonlocal count
        label_type(options)
        offsets = neighbour_offsets(input.verb, structure, input.ndim)
        if not layout.nbytes:
            return Filled(layout)
        if by_value:
            painted, count = labels_by_value(job, input.source, offsets)
            return painted(_as_type(layout, label_type(options, count)))
        found = Components(job, input.source, layout, offsets, holes=False)
        labels, count = found.labels()
        return Painted(found, layout, labels, label_type(options, count))

    return stored("label", input, options, dict(structure=structure, by_value=by_value), "i4", make), count


def _as_type(layout: Layout, dtype: np.dtype[Any]) -> Layout:
    return derived_layout(layout, layout.shape, dtype, layout.chunks)


@in_scipys_order
def watershed(
    x: Expression,
    markers: Expression | ArrayLike,
    connectivity: int | ArrayLike = 1,
    mask: Expression | ArrayLike | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """Flood the heights `x` from the markers, and give each cell the label that reaches it first. Collective.

    Where no heights tie, these are the labels of `skimage.segmentation.watershed`. Cells of equal height
    flood in the order of their distance from the nearest marker, so a flat is split midway between its
    markers. The result is the same for any chunks, memory and ranks.

    Args:
        x: A dataset or an expression. It has no NaN within the mask.
        markers: Integer labels in the shape of `x`, with 0 for no marker; or an array with a row of indices
            for each point, as from `peak_local_max`. Points are numbered from 1.
        connectivity: Along how many axes at once a step to a neighbour may go, or a structure as for `label`.
        mask: A dataset or an array in the shape of `x`. Cells where it is zero are not flooded.
        options: `name=`, which stores the result, and the options that `Expression` describes.

    Returns:
        A dataset of the markers' type, or of int32 for points; a `dtype=` must hold every label. It is 0
        where no marker reaches.

    Ties or not, each cell is joined to its marker by a path whose highest point is as low as any.

    Example:
        depth = ndimage.distance_transform_edt(mask)
        cells = ndimage.watershed(-depth, "cells", ndimage.peak_local_max(depth, 5), mask=mask)
    """
    check_array("watershed", x)
    check_unpacked("watershed", markers, mask)
    if isinstance(markers, tuple) and any(isinstance(each, np.ndarray) for each in markers):
        raise TypeError("markers is a tuple of arrays, as from np.nonzero; pass points as from np.argwhere")
    points = None if np.shape(markers) == x.shape else _points(markers, x.shape)
    others = [markers] * (points is None) + [mask] * (mask is not None)

    def make(job: Job, input: Input, layout: Layout, *marked: Source) -> Source:
        from dosna_like.ndimage._watershed import Points, flooded

        if points is not None:
            marked = Points(_as_type(layout, label_type(options, len(points))), points), *marked
        if (dtype := marked[0].layout.dtype).kind not in "iu":
            raise TypeError(f"markers must be integers, not {dtype}; number them with label")
        if (shape := marked[-1].layout.shape) != input.shape:
            raise ValueError(f"mask has shape {shape}, but the input has shape {input.shape}")
        structure: Any = connectivity
        if not np.ndim(connectivity):
            structure = generate_binary_structure(input.ndim, integer(connectivity, "connectivity", 1))
        offsets = neighbour_offsets(input.verb, structure, input.ndim)
        dtype = dtype if options.get("dtype") is None else label_type(options)
        if not (layout := _as_type(layout, dtype.newbyteorder("="))).nbytes:
            return Filled(layout)
        return flooded(job, for_two_passes(job, [input.source, *marked]), offsets, layout)

    step = history.call("watershed", [x, markers, connectivity, mask])
    given = dict(points=points, connectivity=connectivity)
    return stored("watershed", x, options, given, "i4", make, others, step)


def _points(markers: Any, shape: Shape) -> Array:
    if (own := np.shape(markers)) != (0,) and own[1:] != (len(shape),):
        raise ValueError(
            f"markers has shape {own}; pass labels of shape {shape}, or points of shape (n, {len(shape)})"
        )
    points = np.asarray(markers).reshape(-1, len(shape))
    if points.size and points.dtype.kind not in "iu":
        raise TypeError(f"points must be integers, not {points.dtype}; round them, and use astype(int)")
    for point in points[((points < 0) | (points >= shape)).any(1)][:1]:
        raise ValueError(f"the point {tuple(point.tolist())} lies outside the shape {shape}")
    return points.astype(np.int64)


@in_scipys_order
def binary_fill_holes(
    input: Expression,
    structure: ArrayLike | None = None,
    output: DTypeLike | None = None,
    origin: int | Sequence[int] = 0,
    *,
    axes: Sequence[int] | None = None,
    **options: Unpack[ResultOptions],
) -> Expression:
    """The nonzero cells, and the zeros that no path of zeros connects to the outside. Collective.

    `structure` says which neighbours connect, and `origin` shifts it. It is quickest if it is symmetric and
    reaches only the next cell; others take as long as in `binary_propagation`. With `axes=(1, 2)`, each plane
    is filled on its own. Returns a dataset of bool.
    """

    def make(job: Job, input: Input, layout: Layout) -> Source:
        from dosna_like.ndimage._components import Components, Painted

        if not input.axes:
            raise ValueError("binary_fill_holes needs at least one axis in axes=")
        offsets = structure_window(input, dilates=True).offsets
        if not layout.nbytes:
            return Filled(layout)
        if is_symmetric(offsets) and abs(offsets).max() <= 1:
            found = Components(job, input.source, layout, offsets[offsets.any(1)], holes=True)
            return Painted(found, layout, found.enclosed(), np.dtype(bool))
        opposite = Operation(np.logical_not, "not", True)
        zeros = Elementwise(opposite, [input.source])
        nothing = Filled(Layout(layout.shape, np.dtype(bool), layout.chunks, np.False_))
        spreading = Input(nothing, input.verb, {**given, "border_value": 1}, {}, zeros)
        return Elementwise(opposite, [propagated(job, spreading, dilates=True)])

    given = dict(structure=structure, origin=origin, axes=axes)
    return stored("binary_fill_holes", input, options, given, bool, make)


@in_scipys_order
def distance_transform_edt(
    input: Expression,
    sampling: float | Sequence[float] | None = None,
    return_distances: bool = True,
    return_indices: bool = False,
    **options: Unpack[ResultOptions],
) -> Any:
    """The exact Euclidean distance from each cell to the nearest zero. Collective.

    `sampling` is the spacing of the cells: one positive number, or one for each axis. Returns a dataset
    of float32 unless `dtype=` is given. If there is no zero, all of it is infinite.

    With `return_indices`, it also returns a dataset of int32, whose leading axis has the indices of each
    cell's nearest zero, or -1 if there is none. A name stores one result, so it then needs
    `return_distances=False`, with which only the indices are returned.
    """
    verb = "distance_transform_edt"
    check_array(verb, input)
    if not return_distances and not return_indices:
        raise ValueError(f"{verb} needs return_distances or return_indices")
    if return_distances and return_indices and options.get("name") is not None:
        raise ValueError(
            f"{verb} stores one result under a name; make a second call, with return_distances=False"
        )

    def lengths(job: Job, input: Input, layout: Layout) -> Source:
        from dosna_like.ndimage._distance import distances

        steps = _spacing(sampling, input.ndim)
        return distances(job, input.source, layout, steps) if layout.nbytes else Filled(layout)

    def places(job: Job, stacked: Input, layout: Layout, source: Source) -> Source:
        from dosna_like.ndimage._distance import nearest_zeros

        steps, longest = _spacing(sampling, stacked.ndim - 1), max(1, *source.layout.shape)
        if not np.can_cast(np.min_scalar_type(-longest), layout.dtype):
            raise ValueError(
                f"indices from -1 to {longest - 1:,} do not fit {layout.dtype}; pass a wider, signed dtype="
            )
        return nearest_zeros(source, layout, steps) if layout.nbytes else Filled(layout)

    given, results = dict(sampling=sampling, return_indices=return_indices), []
    if return_distances:
        results.append(stored(verb, input, options, given, "f4", lengths))
    if return_indices:
        stacked: Any = np.broadcast_to(input, (input.ndim, *input.shape))
        own = {"chunks": (1, *input.chunks), **({} if return_distances else options)}
        dtype = label_type({}, max(input.shape, default=0))
        step = history.call(verb, [input], {**given, "return_distances": False})
        results.append(stored(verb, stacked, own, given, dtype, places, [input], step))
    return tuple(results) if len(results) > 1 else results[0]


def _spacing(sampling: Any, ndim: int) -> list[float]:
    spacing = np.asarray(per_axis(1 if sampling is None else sampling, ndim, "sampling"))
    if spacing.ndim > 1 or spacing.dtype.kind not in "iuf":
        raise TypeError(f"sampling must be a number, or one for each axis, not {sampling!r}")
    if not all(1e-100 <= step <= 1e100 for step in spacing.tolist()):
        raise ValueError(f"sampling must lie between 1e-100 and 1e100, not {sampling!r}")
    return [float(step) for step in spacing]
