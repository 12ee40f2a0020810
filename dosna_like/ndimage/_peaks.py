"""The threshold and the markers with which a segmentation starts, as scikit-image finds them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._dataset.arguments import integer, per_axis
from dosna_like._dataset.array import Expression
from dosna_like._execute.reductions import Folding, fold_along
from dosna_like._graph.derived import Together
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import Array, Region, region_text
from dosna_like.ndimage._calls import check_array
from dosna_like.ndimage._collective import check_input
from dosna_like.ndimage._morphology import maximum_filter


def threshold_otsu(x: Expression, nbins: int = 256) -> Any:
    """Return the threshold that splits the values into the two most distinct classes. Collective.

    It is that of `skimage.filters.threshold_otsu`: the foreground is `x > threshold`. Floats are counted in
    `nbins` bins, which takes two passes, and must be finite. Each integer is counted on its own.
    """
    check_array("threshold_otsu", x)
    bins = integer(nbins, "nbins", 2)
    if x.dtype.kind not in "biuf":
        raise TypeError(f"threshold_otsu is not defined for the type {x.dtype}")
    if not x.size:
        raise ValueError(f"threshold_otsu has no value for an empty array; the shape is {x.shape}")
    if x.dtype.kind in "iu":
        centres, counts = x.unique(return_counts=True)
        centres = centres.astype(np.int64 if np.can_cast(x.dtype, np.int64) else np.uint64)
    else:
        try:
            counts, edges = x.histogram(bins)
        except ValueError as error:  # It names options that this call does not have.
            if (lowest := x.min()) == x.max():  # One large value leaves no room for bins around it.
                return lowest
            reason = str(error).partition(";")[0]
            raise ValueError(f"threshold_otsu cannot count the values: {reason}") from None
        centres = (edges[:-1] + edges[1:]) / 2
    if np.count_nonzero(counts) == 1:
        return x.min()
    counts = counts.astype(np.float32)  # Near the best threshold, scikit-image's rounding decides.
    sizes, sums = (np.array([y.cumsum()[:-1], y[::-1].cumsum()[-2::-1]]) for y in (counts, counts * centres))
    return centres[np.argmax(sizes[0] * sizes[1] * np.subtract(*sums / sizes) ** 2)]


def peak_local_max(
    x: Expression,
    min_distance: int | Sequence[int] = 1,
    threshold_abs: float | None = None,
    exclude_border: bool | int | Sequence[int] = True,
) -> Array:
    """Return the local maxima, highest first, as `skimage.feature.peak_local_max` does. Collective.

    Args:
        x: A dataset or an expression without NaN.
        min_distance: No cell within so many of a peak, along every axis, is higher. Of equal peaks that are
            closer than this, the first is kept. For voxels that are not cubes, give one for each axis.
        threshold_abs: A peak must be higher than this. The default is the minimum of `x`.
        exclude_border: The depth of the border that has no peaks, for all axes or for each. True stands for
            `min_distance`.

    Returns:
        An array with a row of indices for each peak, on every rank. It suits `watershed` as its markers.
    """
    check_array("peak_local_max", x)
    reach = _lengths(min_distance, x.ndim, "min_distance", 1)
    depth = reach * exclude_border if isinstance(exclude_border, bool | np.bool_) else exclude_border
    border = _lengths(depth, x.ndim, "exclude_border", 0)
    if threshold_abs is not None and np.ndim(threshold_abs):
        raise TypeError(f"threshold_abs must be a number, not {threshold_abs!r}")
    check_input("peak_local_max", x._slot.get())
    if not x.size:
        return np.empty((0, x.ndim), np.intp)
    is_peak, lowest = x == maximum_filter(x, (2 * reach + 1).tolist(), mode="nearest"), x.lazy.min()
    if threshold_abs is None:
        is_peak = is_peak & (x > lowest)
    else:  # An array of one value has no peaks.
        is_peak = is_peak & (x > threshold_abs) & ((lowest != x.lazy.max()) | (x.size == 1))

    def of_block(blocks: Any, region: Region) -> list[tuple[Array, Array]]:
        if np.isnan(blocks[1].max()):
            raise ValueError(
                f"peak_local_max found NaN in {region_text(region)}; "
                "replace it, as with np.where(np.isnan(x), -np.inf, x)"
            )
        own = np.unravel_index(np.flatnonzero(blocks[0]), blocks[0].shape)
        points = np.transpose(own) + [part.start for part in region]
        inside = ((points >= border) & (points < x.shape - border)).all(1)
        return [(points[inside], blocks[1][own][inside])]

    with x._reducing("peak_local_max", reach, threshold_abs, border) as job:
        both, axes = Together(is_peak._inputs(job, [x])), tuple(range(x.ndim))
        folding = Folding(both, of_block, operator.add, cell_bytes=0)
        [[(_, found)]] = fold_along(job, [folding], axes, scan_blocks(both, axes))
    points, heights = map(np.concatenate, zip(*found, strict=True))
    return _spaced(points[np.lexsort((*-points.T[::-1], heights))[::-1]], reach)


def _lengths(given: Any, ndim: int, what: str, least: int) -> Array:
    return np.array([integer(each, what, least) for each in per_axis(given, ndim, what)], np.intp)


def _spaced(points: Array, distance: Array) -> Array:
    """Those that no earlier one of the result is closer to than this, along every axis."""
    from scipy.spatial import KDTree

    if (distance == 1).all() or len(points) < 2:
        return points
    scaled = points / (distance - 0.5)
    tree, kept = KDTree(scaled), np.ones(len(points), bool)
    crowded = np.isfinite(tree.query(scaled, [2], p=np.inf, distance_upper_bound=1)[0])
    for number in np.flatnonzero(crowded).tolist():
        if kept[number]:
            kept[tree.query_ball_point(scaled[number], 1, np.inf)] = False
            kept[number] = True
    return np.asarray(points[kept])
