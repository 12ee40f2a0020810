"""Histograms of a table, with weights and for each of many keys, from one pass on all ranks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import bin_count
from dosna_like._graph.chunked import shared_cache
from dosna_like._graph.statistics import MergeTree
from dosna_like._table.computed import Combined
from dosna_like._table.contents import Contents, split
from dosna_like._table.cuts import ragged_ufuncs
from dosna_like._table.joining import ranked
from dosna_like._table.ragged import Ragged, Rows, Values, as_nested, innermost, kind_of, unchecked
from dosna_like._table.text import text_kind
from dosna_like.base.grid import MIB, Array

_T = TypeVar("_T")

VALUES, WEIGHTS, KEYS = "column", "weights", "by"
"""The names of the columns that a histogram is made of."""


class _Counts(NamedTuple):
    keys: Array
    """Distinct and ascending."""
    counts: Array
    """A row for each key."""


class _Bins:
    """Numbers each value's bin from 1. What lies outside gets 0 or `len(edges)`."""

    def __init__(self, edges: Array) -> None:
        self.edges = edges
        with np.errstate(all="ignore"):
            self._scale = (len(edges) - 1) / (np.float64(edges[-1]) - np.float64(edges[0]))
            errors = np.abs(self._positions(edges) - np.arange(1, len(edges) + 1))
        self._doubt = errors.max() + 1e-9
        """How far from an edge, in bins, a position may be on its wrong side."""

    def _positions(self, values: Array) -> Array:
        positions: Array = np.subtract(values, self.edges[0], dtype=np.float64, casting="unsafe")
        positions *= self._scale
        positions += 1
        return positions

    def _searched(self, values: Array) -> Array:
        numbers = self.edges.searchsorted(values, "right")
        numbers[values == self.edges[-1]] = len(self.edges) - 1
        return numbers

    def __call__(self, values: Array) -> Array:
        """With even bins, only the values beside an edge need a search."""
        if not self._doubt < 0.25:
            return self._searched(values)
        with np.errstate(all="ignore"):
            positions = self._positions(values)
            np.clip(positions, 0.5, len(self.edges) + 0.5, out=positions)
            numbers = positions.astype(np.intp)
            positions -= numbers
        unsure = np.flatnonzero(~((positions > self._doubt) & (positions < 1 - self._doubt)))  # And NaN.
        numbers[unsure] = self._searched(values[unsure])
        return numbers


def histogram(job: Job, contents: Combined, rows: Rows, bins: Any, limits: Any) -> tuple[Array, ...]:
    """Collective. One pass, after one for the extremes if neither edges nor a range are given."""
    empty = contents.read(contents.names, range(0), 1, shared_cache)
    for name, kinds in ((VALUES, "biuf"), (WEIGHTS, "biufc")):
        if name in empty and innermost(empty[name]).dtype.kind not in kinds:
            raise TypeError(f"a histogram needs numbers as its {name}, not {kind_of(empty[name])}")
    _check_room(job, 1, bin_count(bins))
    if limits is None and np.ndim(bins) == 0:
        limits = _extremes(job, Combined(contents, {VALUES: contents.columns[VALUES]}), rows)
    edges = np.histogram_bin_edges(_numbers(empty[VALUES]), bins, limits)
    count = functools.partial(_counted, job, contents, _Bins(edges))
    keys, counts = _fold(job, contents, rows, count, _merged)
    return (counts, edges, keys) if KEYS in empty else (counts[0], edges)


def _fold(
    job: Job, contents: Contents, rows: Rows, of_block: Callable[[Rows], _T], merge: Callable[[_T, _T], _T]
) -> _T:
    """Collective. Results are merged in a fixed tree, so rounding does not depend on the ranks."""
    blocks = [piece.rows for piece in split(rows, contents.block_edges(contents.names))[1]]
    if not blocks:
        return of_block(range(0))
    tree = MergeTree(len(blocks), merge)
    threads = contents.useful_threads(contents.names, job.threads)
    job.deal(lambda number: tree.add(0, 0, number, of_block(blocks[number])), range(len(blocks)), threads)
    result: _T
    (result,) = job.group.fold(tree.nodes, tree.combine).values()
    return result


def _numbers(column: Values) -> Array:
    values: Array = innermost(column).ravel()
    return values.view(np.uint8) if values.dtype == bool else values


def _extremes(job: Job, contents: Contents, rows: Rows) -> tuple[Any, Any] | None:
    def both(values: Array) -> Array:
        return np.array([values.min(), values.max()]) if len(values) else values

    def of_block(own: Rows) -> Array:
        return both(_numbers(contents.read([VALUES], own, 1, shared_cache)[VALUES]))

    found = _fold(job, contents, rows, of_block, lambda a, b: both(np.concatenate([a, b])))
    if not np.isfinite(found).all():
        raise ValueError(f"the column's range, [{found[0]}, {found[1]}], is not finite; pass range=")
    return (found[0], found[1]) if len(found) else None


def _counted(job: Job, contents: Contents, bins: _Bins, rows: Rows) -> _Counts:
    runs = contents.runs(KEYS, rows) if KEYS in contents.names else None
    names = [name for name in contents.names if name != KEYS or not runs]
    given = {name: as_nested(own) for name, own in contents.read(names, rows, 1, shared_cache).items()}
    keys = np.zeros(1)
    if runs:
        keys, numbers = np.unique(runs[0], return_inverse=True)
        given[KEYS] = numbers.repeat(runs[1])
    elif KEYS in given:
        keys, given[KEYS] = _distinct(given[KEYS])
    flat: dict[str, Array] = {}
    try:
        ragged_ufuncs.apply(lambda *arrays: flat.update(zip(given, arrays, strict=True)), [*given.values()])
    except ValueError as error:
        raise ValueError(f"cannot make a histogram of this column, weights and keys: {error}") from None
    size = len(bins.edges) + 1  # With a bin on each side for what lies outside.
    _check_room(job, len(keys), size)
    places = bins(_numbers(flat[VALUES]))
    if KEYS in flat:
        places += flat[KEYS] * np.intp(size)
    counts = _added(places, flat.get(WEIGHTS), len(keys) * size)
    return _Counts(keys, np.ascontiguousarray(counts.reshape(-1, size)[:, 1:-1]))


def _added(places: Array, weights: Array | None, size: int) -> Array:
    if weights is None:
        return np.bincount(places, minlength=size)
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(weights.dtype.kind)
    sums = np.zeros(size, wide or np.result_type(weights, np.float64))
    with np.errstate(all="ignore"):
        np.add.at(sums, places, weights.astype(sums.dtype, copy=False))
    return sums


def _distinct(keys: Values) -> tuple[Array, Values]:
    if isinstance(keys, Ragged):
        distinct, places = _distinct(keys.values)
        return distinct, unchecked(places, keys.offsets)
    if keys.dtype.kind in "iu":
        return ranked(keys)
    if not text_kind(keys):
        return np.unique(keys, return_inverse=True)
    strings = keys.tolist()  # Hashing text is far quicker than sorting it.
    numbers = {key: number for number, key in enumerate(sorted(set(strings)))}
    return np.array(list(numbers), keys.dtype), np.fromiter(map(numbers.__getitem__, strings), np.intp)


def _merged(a: _Counts, b: _Counts) -> _Counts:
    keys, places = np.unique(np.concatenate([a.keys, b.keys]), return_inverse=True)
    counts = np.zeros((len(keys), a.counts.shape[1]), np.result_type(a.counts, b.counts))
    counts[places[: len(a.keys)]] = a.counts
    with np.errstate(all="ignore"):
        counts[places[len(a.keys) :]] += b.counts
    return _Counts(keys, counts)


def _check_room(job: Job, keys: int, bins: int) -> None:
    if (nbytes := 32 * keys * bins) > 64 * MIB:
        job.check_memory(nbytes, f"{bins:,} bins of {keys:,} keys", "choose fewer bins or keys")
