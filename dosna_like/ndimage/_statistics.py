"""Measurements of labelled objects."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._dataset.arguments import function, integer
from dosna_like._dataset.array import Expression, compute
from dosna_like._dataset.reducing import described
from dosna_like._execute.reductions import Folding, fold_along
from dosna_like._graph.derived import Together
from dosna_like._plan.blocks import scan_blocks
from dosna_like._table import Table
from dosna_like.base.grid import Array, Region
from dosna_like.ndimage._boxes import for_two_passes
from dosna_like.ndimage._calls import check_array, check_unpacked
from dosna_like.ndimage._collective import check_input


def measure(
    labels: Expression, intensity: Any = None, *, extra: Mapping[str, Callable[..., Any]] | None = None
) -> Table:
    """A table with a row for each nonzero label that occurs, in ascending order. Collective.

    The columns are `label` and `size`; `centroid`, `start` and `stop` with an entry for each axis; and the
    `covariance` of the cells' indices, with one for each two axes. All are in cells.

    Args:
        labels: A dataset or an expression of any integers.
        intensity: A dataset or an array of the same shape, which adds its `sum`, `mean`, `std`, `min` and
            `max` over each label. If it has a last axis of channels besides, these columns have it too.
        extra: More columns, each from `func(mask, intensity)`. That gets an object's bounding box, however
            many chunks it crosses: `mask` is true on the object, and `intensity` has the values of the whole
            box, or is None. It returns a number or an array of one shape, and may run on several threads.

    Returns:
        The whole table, on every rank.

    `stop` is one past the last cell. The covariance, and the variance behind `std`, are divided by `size`.
    Sums of integers have 64 bits, `min` and `max` have the intensity's type, and the rest is in double
    precision. A NaN in an object makes its five columns of intensity NaN. The bits are the same on any ranks,
    but their rounding may depend on the chunks.

    Example:
        table = ndimage.measure(labels, raw, extra={"median": lambda mask, box: np.median(box[mask])})
        large = table.where("size > 100")
    """
    from dosna_like.ndimage._measuring import INTENSITY_COLUMNS, SHAPE_COLUMNS, measured, of_each_object

    check_array("measure", labels)
    check_unpacked("measure", intensity)
    others = [] if intensity is None else [intensity]
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"extra must be a dict from names to functions, not {type(extra).__name__}")
    functions = {name: function(func, f"extra[{name!r}]") for name, func in (extra or {}).items()}
    with labels._reducing("measure", described(others), list(functions)) as job:
        sources = labels._inputs(job, others)
        shape, dtype, last = sources[0].layout.shape, sources[0].layout.dtype, sources[-1].layout.shape
        if dtype.kind == "f":
            raise TypeError(f"labels must be integers, not {dtype}; convert them with astype(int)")
        if last != shape and (last[:-1] != shape or last[-1] == 0):
            remedy = "; put its channels last, with np.moveaxis" if len(last) == len(shape) + 1 else ""
            raise ValueError(f"intensity has shape {last}, but the labels have {shape}{remedy}")
        check_input("measure", *sources)
        for name in functions.keys() & {*SHAPE_COLUMNS, *INTENSITY_COLUMNS * len(others)}:
            raise ValueError(f"measure has a column {name!r} already, so extra= needs another name")
        sources = for_two_passes(job, sources) if functions else sources
        columns = measured(job, sources)
        more = of_each_object(job, sources, columns, functions) if functions else {}
        return Table(columns | more, comm=job.group)


def find_objects(input: Expression, max_label: int = 0) -> list[tuple[slice, ...] | None]:
    """Return the bounding box of each label from 1 on, or None for one that does not occur. Collective.

    The list ends with `max_label`, or by default with the largest label.
    """
    check_array("find_objects", input)
    last, ndim = integer(max_label, "max_label"), input.ndim
    table = measure(input if ndim else input.reshape(1))
    labels, starts, stops = (table[name].tolist() for name in ("label", "start", "stop"))
    boxes = {n: tuple(map(slice, a, b))[:ndim] for n, a, b in zip(labels, starts, stops, strict=True)}
    found: list[tuple[slice, ...] | None] = [None] * (last if last > 0 else max(boxes, default=0))
    for label in (label for label in boxes if 0 < label <= len(found)):
        found[label - 1] = boxes[label]
    return found


def sum_labels(input: Expression, labels: Any = None, index: ArrayLike | None = None) -> Any:
    """Return the sum of the values under each label of `index`. Collective.

    `labels` is a dataset or an array that is broadcast against the input. One label gives a number, as `sum`
    does, and several give an array of float64. Without `index` the sum is over all positive labels, and
    without `labels` over all cells.
    """
    return _sums("sum_labels", input, labels, index, moments=False)[0]


def center_of_mass(input: Expression, labels: Any = None, index: ArrayLike | None = None) -> Any:
    """Return the mean of the indices, weighted by the values: a tuple, or a list with one for each label.

    The arguments are those of `sum_labels`. Collective.
    """
    mass, *moments = _sums("center_of_mass", input, labels, index, moments=True)
    centres = [moment / mass for moment in moments]
    return tuple(centres) if np.ndim(mass) == 0 else list(map(tuple, np.transpose(centres)))


def _sums(verb: str, input: Any, labels: Any, index: Any, moments: bool) -> list[Any]:
    """Those of the values, and with `moments` of their products with the index along each axis."""
    check_array(verb, input)
    check_unpacked(verb, labels)
    if labels is None or not np.ndim(index):
        labels = labels if isinstance(labels, Expression | None) else np.asarray(labels)
        chosen = None if labels is None else labels > 0 if index is None else labels == index
        values = input if chosen is None else np.where(chosen, input, input.dtype.type(0))
        places = [place.astype(float) for place in np.indices(values.shape, sparse=True)] if moments else []
        return list(compute(*(each.lazy.sum() for each in [values, *(values * x for x in places)])))
    shape = np.broadcast_shapes(input.shape, np.shape(labels))
    input, labels = (x if np.shape(x) == shape else np.broadcast_to(x, shape) for x in (input, labels))
    wanted, rows = np.unique(index, return_inverse=True)

    def of_block(blocks: Any, region: Region) -> Array:
        from dosna_like.ndimage._stitching import run_starts

        values, line = blocks[0].astype(float), blocks[1].ravel()
        heads = line[starts := run_starts(line)]
        bins = np.where(np.isin(heads, wanted), wanted.searchsorted(heads), len(wanted))
        terms = ((values * factor).ravel() for factor in [1, *(np.ogrid[region] if moments else ())])
        return np.array([np.bincount(bins, np.add.reduceat(x, starts), len(wanted) + 1) for x in terms])

    with input._reducing(verb, described([labels]), wanted) as job:
        sources = input._inputs(job, [labels])
        check_input(verb, *sources)
        both, axes = Together(sources), tuple(range(len(shape)))
        sums = np.zeros((1 + len(shape) * moments, len(wanted)))
        if all(shape):
            [[(_, sums)]] = fold_along(job, [Folding(both, of_block, np.add)], axes, scan_blocks(both, axes))
    return list(sums[:, rows.reshape(np.shape(index))])
