"""The size, the place and the intensity of each label. Importing it loads Numba.

Each block gives a tally of its own labels, and tallies are merged in a fixed order.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._base.grid import Array, Region
from dosna_like._execute.folding import Folding, fold_along
from dosna_like._execute.job import Job
from dosna_like._graph.derived import Derived, Need
from dosna_like._graph.losses import Losses
from dosna_like._plan.blocks import scan_blocks
from dosna_like.ndimage import _bits
from dosna_like.ndimage._on_demand import helper, kernel
from dosna_like.storage import Layout, Source

Tally: TypeAlias = dict[str, Array]
"""Columns with a row for each label, ascending."""

_MERGED_BY: dict[str, np.ufunc] = {
    **dict.fromkeys(["size", "moment", "sum", "squares"], np.add),
    **dict.fromkeys(["start", "min"], np.minimum),
    **dict.fromkeys(["stop", "max"], np.maximum),
}
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


def measured(job: Job, sources: Sequence[Source]) -> Tally:
    """Collective. The columns of `measure`, for labels and perhaps an intensity."""
    source = sources[0] if len(sources) == 1 else _Zipped(sources)
    axes = tuple(range(len(source.layout.shape)))
    [[(_, tally)]] = fold_along(job, [Folding(source, _tally, _merged)], axes, scan_blocks(source, axes))
    size = tally["size"]
    tally["centroid"] = tally.pop("moment") / size[:, None]
    if "squares" in tally:
        with np.errstate(all="ignore"):
            tally["std"] = np.sqrt(tally.pop("squares") / size)
    order = "label", "size", "centroid", "start", "stop", "sum", "mean", "std", "min", "max"
    return {name: tally[name] for name in order if name in tally}


class _Zipped(Derived):
    """Labels and intensities as the fields of one array, so that one pass plans and reads both."""

    def __init__(self, sources: Sequence[Source]) -> None:
        labels, values = (each.layout for each in sources)
        dtype = np.dtype([("label", labels.dtype), ("value", values.dtype)], align=True)
        super().__init__(sources, Layout(labels.shape, dtype, labels.chunks, np.zeros((), dtype)[()]))

    def needs(self, region: Region) -> list[Need]:
        return [(0, region), (1, region)]

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        out = self._room(region, out)
        out["label"], out["value"] = (each.peek(region) for each in inputs)
        return out

    def settings(self) -> object:
        return None


def _tally(block: Array, region: Region) -> Tally:
    labels = block["label"] if block.dtype.names else block
    flat = np.ascontiguousarray(labels, labels.dtype.newbyteorder("=")).reshape(-1)
    changes = np.empty(len(flat) + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes[1:-1])
    changes[:: max(1, block.shape[-1])] = True
    edges = _bits.places(_bits.packed(changes))
    runs, rows, firsts = _group_runs(flat.take(edges[:-1]).astype(np.uint64))
    boxes = np.zeros((len(firsts), block.ndim, 3), np.int64)
    boxes[..., 1] = np.iinfo(np.int64).max
    size = _add_runs(edges, runs, rows, np.array(block.shape), boxes)
    corner, (moment, start, stop) = [part.start for part in region], boxes.transpose(2, 0, 1)
    tally = {"label": flat[edges[firsts]], "size": size, "start": start + corner, "stop": stop + corner}
    tally["moment"] = moment + size[:, None] * np.array(corner, float)
    if block.dtype.names:
        tally |= _intensities(block["value"], edges, runs, rows, firsts, size)
    order = np.argsort(tally["label"])
    return {name: column.take(order, 0) for name, column in tally.items()}


def _intensities(values: Array, edges: Array, runs: Array, rows: Array, firsts: Array, size: Array) -> Tally:
    own = values.dtype.newbyteorder("=")
    wide = values.astype({"f": "f8", "u": "u8"}.get(own.kind, "i8"), "C").reshape(-1)
    first = wide[edges[firsts]]
    total, low, high = np.zeros_like(first), first.copy(), first.copy()
    mean, squares = np.zeros(len(size)), np.zeros(len(size))
    _add_values(wide, edges, runs, rows, size, total, low, high, mean, squares)
    return {"sum": total, "mean": mean, "squares": squares, "min": low.astype(own), "max": high.astype(own)}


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


@helper
def _slot(table: Array, keys: Array, key: Any) -> Any:
    """Where a hash table has the position of a key among `keys`, or else the free place for it."""
    last = np.uint64(len(table) - 1)
    slot = key * _SCATTER >> np.uint64(32) & last
    while table[slot] >= 0 and keys[np.uint64(table[slot])] != key:
        slot = slot + np.uint64(1) & last
    return slot


@kernel
def _group_runs(keys: Array) -> tuple[Array, Array, Array]:
    """The runs whose keys are not zero, the row of each, and the first run of each row."""
    runs, count = np.empty(len(keys), np.int64), 0
    for run in range(len(keys)):
        runs[count] = run
        count += keys[run] != 0
    capacity = 2
    while capacity < 2 * count:
        capacity *= 2
    table, rows, firsts = np.empty(capacity, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    found, known = np.empty(count, np.uint64), 0
    for slot in range(capacity):
        table[slot] = -1
    for number in range(count):
        key = keys[np.uint64(runs[number])]
        slot = _slot(table, found, key)
        if table[slot] < 0:
            table[slot], found[known], firsts[known] = known, key, runs[number]
            known += 1
        rows[number] = table[slot]
    return runs[:count], rows, firsts[:known]


@kernel
def _add_runs(edges: Array, runs: Array, rows: Array, shape: Array, boxes: Array) -> Array:
    """Each row's size. For each row and axis, `boxes` gets the sum of indices, the start and the stop."""
    size, index = np.zeros(len(boxes), np.int64), np.zeros(len(shape), np.int64)
    last, width, line = len(shape) - 1, shape[-1], 0
    for number in range(len(runs)):
        run, row = np.uint64(runs[number]), np.uint64(rows[number])
        first, length = edges[run], edges[run + np.uint64(1)] - edges[run]
        while first >= line + width:
            line, axis = line + width, last - 1
            index[axis] += 1
            while index[axis] == shape[axis]:
                index[axis], axis = 0, axis - 1
                index[axis] += 1
        size[row] += length
        for axis in range(last):
            _add_span(boxes, row, np.uint64(axis), index[axis] * length, index[axis], index[axis] + 1)
        first -= line
        _add_span(boxes, row, np.uint64(last), (2 * first + length - 1) * length >> 1, first, first + length)
    return size


@helper
def _add_span(boxes: Array, row: Any, axis: Any, moment: int, start: int, stop: int) -> None:
    boxes[row, axis, 0] += moment
    boxes[row, axis, 1] = min(boxes[row, axis, 1], start)
    boxes[row, axis, 2] = max(boxes[row, axis, 2], stop)


@kernel
def _add_values(
    values: Array,
    edges: Array,
    runs: Array,
    rows: Array,
    size: Array,
    total: Array,
    low: Array,
    high: Array,
    mean: Array,
    squares: Array,
) -> None:
    """Two passes, so that a large mean takes no precision from the deviations. NaN spreads, as in NumPy."""
    for number in range(len(runs)):
        row = rows[number]
        exact, rounded, least, most = total[row], 0.0, low[row], high[row]
        for cell in range(edges[runs[number]], edges[runs[number] + 1]):
            value = values[np.uint64(cell)]
            exact, rounded = exact + value, rounded + value
            least = value if (value < least) | (value != value) else least
            most = value if (value > most) | (value != value) else most
        total[row], low[row], high[row] = exact, least, most
        mean[row] += rounded
    for row in range(len(size)):
        mean[row] /= size[row]
    for number in range(len(runs)):
        row, rounded = rows[number], 0.0
        for cell in range(edges[runs[number]], edges[runs[number] + 1]):
            deviation = values[np.uint64(cell)] - mean[row]
            rounded += deviation * deviation
        squares[row] += rounded
