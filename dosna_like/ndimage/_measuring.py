"""The size, the place and the intensity of each label. Importing it loads Numba.

Each block gives a tally of its own labels, and tallies are merged in a fixed order.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import Folding, fold_along
from dosna_like._graph.derived import Together
from dosna_like._kernels import bits, measuring
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import Array, Region, whole
from dosna_like.storage import Source

Tally: TypeAlias = dict[str, Array]
"""Columns with a row for each label, ascending."""

_MERGED_BY: dict[str, np.ufunc] = {
    **dict.fromkeys(["size", "moment", "sum", "squares"], np.add),
    **dict.fromkeys(["start", "min"], np.minimum),
    **dict.fromkeys(["stop", "max"], np.maximum),
}


def measured(job: Job, sources: Sequence[Source]) -> Tally:
    """Collective. The columns of `measure`, for labels and perhaps an intensity."""
    both, shape = Together(sources), sources[0].layout.shape
    if all(shape):
        axes = tuple(range(len(shape)))
        blocks = scan_blocks(both if len(sources) > 1 else sources[0], axes)
        [[(_, tally)]] = fold_along(job, [Folding(both, _tally, _merged)], axes, blocks)
    else:
        tally = _tally([np.empty(shape, each.layout.dtype) for each in sources], whole(shape))
    size = tally["size"]
    tally["centroid"] = tally.pop("moment") / size[:, None]
    if "squares" in tally:
        with np.errstate(all="ignore"):
            tally["std"] = np.sqrt(tally.pop("squares") / size)
    order = "label", "size", "centroid", "start", "stop", "sum", "mean", "std", "min", "max"
    return {name: tally[name] for name in order if name in tally}


def _tally(blocks: Iterable[Array], region: Region) -> Tally:
    block, *intensities = blocks
    flat = np.ascontiguousarray(block, block.dtype.newbyteorder("=")).reshape(-1)
    changes = np.empty(len(flat) + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes[1:-1])
    changes[:: max(1, block.shape[-1])] = True
    edges = bits.places(bits.packed(changes))
    runs, rows, firsts = measuring.group_runs(flat.take(edges[:-1]).astype(np.uint64))
    boxes = np.zeros((len(firsts), block.ndim, 3), np.int64)
    boxes[..., 1] = np.iinfo(np.int64).max
    size = measuring.add_runs(edges, runs, rows, np.array(block.shape), boxes)
    corner, (moment, start, stop) = [part.start for part in region], boxes.transpose(2, 0, 1)
    tally = {"label": flat[edges[firsts]], "size": size, "start": start + corner, "stop": stop + corner}
    tally["moment"] = moment + size[:, None] * np.array(corner, float)
    for values in intensities:
        own = values.dtype.newbyteorder("=")
        wide = values.astype({"f": "f8", "u": "u8"}.get(own.kind, "i8"), "C").reshape(-1)
        found = measuring.add_values(wide, edges, runs, rows, size, wide[edges[firsts]])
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
    if "mean" in a:
        means, share = (a["mean"][ours], b["mean"][theirs]), b["size"][theirs] / both["size"]
        step = means[1] - means[0]
        both["mean"] = np.where(np.isfinite(step), means[0] + step * share, means[0] + means[1])
        both["squares"] += step * step * share * a["size"][ours]
    order = np.argsort(np.concatenate([a["label"], b["label"][new]]), kind="stable")
    merged = {}
    for name in list(a):
        column = np.concatenate([a.pop(name), b.pop(name).take(new, 0)])
        if name in both:
            column[ours] = both[name]
        merged[name] = column.take(order, 0)
    return merged
