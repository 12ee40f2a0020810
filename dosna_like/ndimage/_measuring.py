"""The size, the place and the intensity of each label. Importing it loads Numba.

Each block gives a tally of its own labels, and tallies are merged in a fixed order.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import Folding, fold_along
from dosna_like._graph.blockwise import called
from dosna_like._graph.derived import Need, Together
from dosna_like._kernels import bits, measuring
from dosna_like._plan.blocks import line_blocks, scan_blocks
from dosna_like.base import grid
from dosna_like.base.grid import Array, Region, Tiling, cells, extent, relative, whole
from dosna_like.ndimage._boxes import BoxReader, compact_tile, read_box
from dosna_like.storage import Source

Tally: TypeAlias = dict[str, Array]
"""Columns with a row for each label, ascending."""

SHAPE_COLUMNS = "label", "size", "centroid", "start", "stop", "covariance"
INTENSITY_COLUMNS = "sum", "mean", "std", "min", "max"
_MERGED_BY: dict[str, np.ufunc] = {
    **dict.fromkeys(["size", "moment", "scatter", "sum", "squares"], np.add),
    **dict.fromkeys(["start", "min"], np.minimum),
    **dict.fromkeys(["stop", "max"], np.maximum),
}


def measured(job: Job, sources: Sequence[Source]) -> Tally:
    """Collective. The columns of `measure`, for labels and perhaps an intensity."""
    like, last = sources[0].layout, sources[-1].layout
    if all(shape := like.shape):
        axes, both = tuple(range(len(shape))), _WithChannels(sources)
        if last.shape == shape:
            blocks = scan_blocks(both if len(sources) > 1 else sources[0], axes)
        else:
            blocks = line_blocks(last, last.chunks, [len(shape)])[:-1]
        [[(_, tally)]] = fold_along(job, [Folding(both, _tally, _merged)], axes, blocks)
    else:
        tally = _tally([np.empty(each.layout.shape, each.layout.dtype) for each in sources], whole(shape))
    size = tally["size"][:, None]
    tally["centroid"] = tally.pop("moment") / size
    tally["covariance"] = tally.pop("scatter") / size[..., None]
    if "squares" in tally:
        with np.errstate(all="ignore"):
            tally["std"] = np.sqrt(tally.pop("squares") / size)
        tally |= {name: tally[name][:, 0] for name in INTENSITY_COLUMNS if last.shape == shape}
    return {name: tally[name] for name in (*SHAPE_COLUMNS, *INTENSITY_COLUMNS) if name in tally}


class _WithChannels(Together):
    """An input may have further axes, which each block holds whole."""

    def needs(self, region: Region) -> list[Need]:
        return [(n, read_box(each, range(len(region)), region)) for n, each in enumerate(self.inputs)]


def of_each_object(
    job: Job, sources: Sequence[Source], tally: Tally, functions: Mapping[str, Callable[..., Any]]
) -> Tally:
    """Collective. A column for each function. Small objects that begin in one tile are read together."""
    like, starts, stops = sources[0].layout, tally["start"], tally["stop"]
    if not len(starts):
        return {name: np.empty(0) for name in functions}
    cell_bytes = 1 + sum(each.layout.nbytes for each in sources) // math.prod(like.shape)
    tiles = Tiling(like.shape, compact_tile(job.resources(), like.shape, 2 ** len(like.shape) * cell_bytes))
    keys = np.ravel_multi_index(tuple((starts // tiles.tile).T), tiles.grid)
    large = np.flatnonzero((stops - starts > tiles.tile).any(1))
    keys[large] = len(tiles) + large
    order = keys.argsort(kind="stable")
    groups = [order[start:stop] for start, stop in grid.runs(keys[order])]
    boxes = [_box(starts[rows].min(0), stops[rows].max(0)) for rows in groups]
    results: dict[int, list[Array]] = {}

    def visit(number: int, labels: Array, intensity: Array | None = None) -> None:
        for row in groups[number].tolist():
            part = relative(box := _box(starts[row], stops[row]), boxes[number])
            mask, values = labels[part] == tally["label"][row], None if intensity is None else intensity[part]
            results[row] = [
                np.array(called(func, box, mask.copy(), copy.copy(values))) for func in functions.values()
            ]

    BoxReader(sources, boxes).run(job, visit, extent(max(boxes, key=cells)), 2 * cell_bytes)
    found = job.group.fold(results, operator.or_)
    columns = zip(*(found[row] for row in range(len(starts))), strict=True)
    return {name: _column(name, values) for name, values in zip(functions, columns, strict=True)}


def _box(start: Array, stop: Array) -> Region:
    return tuple(map(slice, start.tolist(), stop.tolist()))


def _column(name: str, values: Sequence[Array]) -> Array:
    if len(shapes := {each.shape for each in values}) > 1:
        raise ValueError(
            f"extra[{name!r}] must give one shape for all objects, but gave {sorted(shapes)[:2]}"
        )
    if (column := np.array(values)).dtype.hasobject:
        raise TypeError(f"extra[{name!r}] must return a number, a text or an array for each object")
    return column


def _tally(blocks: Iterable[Array], region: Region) -> Tally:
    block, *intensities = blocks
    flat = np.ascontiguousarray(block, block.dtype.newbyteorder("=")).reshape(-1)
    changes = np.empty(len(flat) + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes[1:-1])
    changes[:: max(1, block.shape[-1])] = True
    edges = bits.places(bits.packed(changes))
    keys = flat.view(f"u{flat.itemsize}")
    keys.flags.writeable = False  # So one kernel serves mapped blocks and copies.
    runs, rows, firsts = measuring.group_runs(keys, edges)
    boxes = np.zeros((len(firsts), block.ndim, 3), np.int64)
    boxes[..., 1] = np.iinfo(np.int64).max
    scatter = np.zeros((len(firsts), block.ndim, block.ndim))
    size = measuring.add_runs(edges, runs, rows, changes[:-1].reshape(block.shape), boxes, scatter)
    corner, (moment, start, stop) = [part.start for part in region], boxes.transpose(2, 0, 1)
    tally = {"label": flat[edges[firsts]], "size": size, "start": start + corner, "stop": stop + corner}
    tally["moment"], tally["scatter"] = moment + size[:, None] * np.array(corner, float), scatter
    for values in intensities:
        own, channels = values.dtype.newbyteorder("="), []
        for channel in np.moveaxis(values, -1, 0) if values.ndim > block.ndim else [values]:
            wide = channel.astype({"f": "f8", "u": "u8"}.get(own.kind, "i8"), "C").reshape(-1)
            channels.append(measuring.add_values(wide, edges, runs, rows, size, wide[edges[firsts]]))
        found = (np.stack(column, 1) for column in zip(*channels, strict=True))
        tally["sum"], tally["mean"], tally["squares"], low, high = found
        tally["min"], tally["max"] = low.astype(own), high.astype(own)
    order = np.argsort(tally["label"])
    return {name: column.take(order, 0) for name, column in tally.items()}


def _merged(a: Tally, b: Tally) -> Tally:
    """Means and squared deviations are merged by the formula of Chan, Golub and LeVeque."""
    count = len(a["label"])
    if not count:
        return b
    places = np.minimum(np.searchsorted(a["label"], b["label"]), count - 1)
    shared = a["label"][places] == b["label"]
    ours, theirs, new = places[shared], np.flatnonzero(shared), np.flatnonzero(~shared)
    both = {name: merge(a[name][ours], b[name][theirs]) for name, merge in _MERGED_BY.items() if name in a}
    sizes = a["size"][ours, None], b["size"][theirs, None]
    share = sizes[1] / both["size"][:, None]
    step = b["moment"][theirs] / sizes[1] - a["moment"][ours] / sizes[0]
    both["scatter"] += step[:, None] * step[..., None] * (share * sizes[0])[..., None]
    if "mean" in a:
        means = a["mean"][ours], b["mean"][theirs]
        step = means[1] - means[0]
        both["mean"] = np.where(np.isfinite(step), means[0] + step * share, means[0] + means[1])
        both["squares"] += step * step * share * sizes[0]
    order = np.argsort(np.concatenate([a["label"], b["label"][new]]), kind="stable")
    merged = {}
    for name in list(a):
        column = np.concatenate([a.pop(name), b.pop(name).take(new, 0)])
        if name in both:
            column[ours] = both[name]
        merged[name] = column.take(order, 0)
    return merged
