"""Histograms of a table, with weights and for each of many keys, from one pass on all ranks."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.reductions import bin_count
from dosna_like._graph.chunked import shared_cache
from dosna_like._graph.statistics import MergeTree
from dosna_like._table.computed import Combined
from dosna_like._table.contents import Contents, split
from dosna_like._table.cuts import missing, ragged_ufuncs
from dosna_like._table.joining import ranked
from dosna_like._table.ragged import (
    Ragged,
    Rows,
    Values,
    as_nested,
    innermost,
    kind_of,
    map_innermost,
    unchecked,
)
from dosna_like._table.text import text_kind
from dosna_like.base.grid import MIB, Array

_T = TypeVar("_T")

VALUES, WEIGHTS, KEYS = "column", "weights", "by"
"""The names of the columns that a histogram is made of. Those of several axes are numbered."""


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


def histogram(job: Job, contents: Combined, rows: Rows, bins: Any, limits: Any) -> tuple[Any, ...]:
    """Collective. One pass, after one for the extremes if neither edges nor a range are given."""
    empty = contents.read(contents.names, range(0), 1, shared_cache)
    axes = [name for name in contents.names if name.startswith(VALUES)]
    for name, kinds in (dict.fromkeys(axes, "biuf") | {WEIGHTS: "biufc"}).items():
        if name in empty and innermost(empty[name]).dtype.kind not in kinds:
            raise TypeError(f"a histogram needs numbers as its {name}, not {kind_of(empty[name])}")
    if axes == [VALUES]:
        _check_room(job, 1, bin_count(bins))
        if limits is None and np.ndim(bins) == 0:
            limits = _extremes(job, contents, axes, rows)[0]
        edges = [np.histogram_bin_edges(_numbers(empty[VALUES]), bins, limits)]
    else:
        dtype = np.result_type(*(_numbers(empty[name]) for name in axes))
        edges = _edges_of_axes(job, contents, axes, rows, dtype, bins, limits)
    count = functools.partial(_counted, job, contents, dict(zip(axes, map(_Bins, edges), strict=True)))
    keys, counts = _fold(job, contents, rows, count, _merged)
    if axes != [VALUES]:
        counts = counts.reshape(-1, *(len(x) - 1 for x in edges)).astype(np.result_type(counts, np.float64))
    found = edges[0] if axes == [VALUES] else edges
    return (counts, found, keys) if KEYS in empty else (counts[0], found)


def _edges_of_axes(
    job: Job,
    contents: Combined,
    axes: Sequence[str],
    rows: Rows,
    dtype: np.dtype[Any],
    bins: Any,
    limits: Any,
) -> list[Array]:
    """Collective. Those of `np.histogramdd`."""
    bins = list(bins) if np.iterable(bins) and not isinstance(bins, str) else [bins] * len(axes)
    limits = [None] * len(axes) if limits is None else list(limits)
    if not len(bins) == len(limits) == len(axes):
        raise ValueError(f"bins and range need an entry for each of the {len(axes)} columns")
    _check_room(job, 1, math.prod(map(bin_count, bins)))
    is_open = [own is None and np.ndim(count) == 0 for count, own in zip(bins, limits, strict=True)]
    spans = _extremes(job, contents, axes, rows, is_open) if any(is_open) else [None]
    sample = np.array(spans, dtype).T if all(spans) else np.empty((0, len(axes)), dtype)
    return list(np.histogramdd(sample, bins, limits)[1])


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


def _flat(given: dict[str, Values]) -> dict[str, Array]:
    """A value for each entry of the histogram. Those with a null in any column are left out."""
    flat: dict[str, Array] = {}

    def note(*arrays: Array) -> Array:
        flat.update(zip(given, arrays, strict=True))
        return arrays[0]

    try:
        columns = [map_innermost(missing.from_column, as_nested(own)) for own in given.values()]
        ragged_ufuncs.apply(missing.strict(note), columns)
    except ValueError as error:
        raise ValueError(f"cannot make a histogram of this column, weights and keys: {error}") from None
    return flat


def _extremes(
    job: Job, contents: Combined, axes: Sequence[str], rows: Rows, needed: Sequence[bool] = (True,)
) -> list[tuple[Any, Any] | None]:
    """Collective. Those of each axis, or None if it has no values."""

    def both(values: Array) -> Array:
        return np.array([values.min(), values.max()]) if len(values) else values

    def of_block(own: Rows) -> list[Array]:
        return [both(_numbers(x)) for x in _flat(contents.read(axes, own, 1, shared_cache)).values()]

    def merge(a: list[Array], b: list[Array]) -> list[Array]:
        return [both(np.concatenate(pair)) for pair in zip(a, b, strict=True)]

    found = _fold(job, Combined(contents, {x: contents.columns[x] for x in axes}), rows, of_block, merge)
    for own in itertools.compress(found, needed):
        if not np.isfinite(own).all():
            raise ValueError(f"the column's range, [{own[0]}, {own[1]}], is not finite; pass range=")
    return [(own[0], own[1]) if len(own) else None for own in found]


def _counted(job: Job, contents: Contents, axes: dict[str, _Bins], rows: Rows) -> _Counts:
    runs = contents.runs(KEYS, rows) if KEYS in contents.names else None
    given = contents.read([x for x in contents.names if x != KEYS or not runs], rows, 1, shared_cache)
    keys = np.zeros(1)
    if runs:
        keys, numbers = np.unique(runs[0], return_inverse=True)
        given[KEYS] = numbers.repeat(runs[1])
    elif KEYS in given:
        keys, given[KEYS] = _distinct(as_nested(given[KEYS]))
    flat = _flat(given)
    sizes = [len(bins.edges) + 1 for bins in axes.values()]  # With a bin on each side for what lies outside.
    _check_room(job, len(keys), math.prod(sizes))
    places = flat.get(KEYS)
    for (name, bins), size in zip(axes.items(), sizes, strict=True):
        own = bins(_numbers(flat[name]))
        places = own if places is None else np.add(own, places * np.intp(size), out=own)
    assert places is not None
    counts = _added(places, flat.get(WEIGHTS), len(keys) * math.prod(sizes)).reshape(len(keys), *sizes)
    inside = counts[(slice(None), *(slice(1, -1) for _ in sizes))]
    return _Counts(keys, inside.reshape(len(keys), math.prod(inside.shape[1:])).copy())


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
    if np.ma.isMaskedArray(keys):
        found, nulls = np.zeros(len(keys), np.intp), np.ma.getmaskarray(keys)
        distinct, found[~nulls] = _distinct(np.ma.compressed(keys))
        return distinct, np.ma.MaskedArray(found, nulls)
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
