"""Histograms of a table, with weights and for each of many keys, from one pass on all ranks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dosna_like._engine.job import Job
from dosna_like._grid import MIB, Array, size_text
from dosna_like._sources.statistics import MergeTree, Nodes
from dosna_like._system import host
from dosna_like._table import ragged_ufuncs
from dosna_like._table.contents import Blocks, Contents
from dosna_like._table.joining import ranked
from dosna_like._table.ragged import Ragged, Rows, Values, as_nested, innermost, kind_of, unchecked
from dosna_like._table.scanning import scan

_T = TypeVar("_T")

VALUES, WEIGHTS, KEYS = "column", "weights", "by"
"""The names of the columns that a histogram is made of."""


class _Counts(NamedTuple):
    keys: Array
    """Distinct and ascending."""
    counts: Array
    """A row for each key."""


def histogram(job: Job, contents: Contents, rows: Rows, bins: Any, limits: Any) -> tuple[Array, ...]:
    """Collective. One pass, after one for the extremes if neither edges nor a range are given."""
    if isinstance(bins, str):
        raise ValueError(
            f"bins={bins!r} would need all the data at once; give a number of bins, or their edges"
        )
    empty = contents.read(contents.names, range(0), 1)
    for name, kinds in ((VALUES, "biuf"), (WEIGHTS, "biufc")):
        if name in empty and innermost(empty[name]).dtype.kind not in kinds:
            raise TypeError(f"a histogram needs numbers as its {name}, not {kind_of(empty[name])}")
    _check_room(1, int(bins) if isinstance(bins, int | np.integer) else np.size(bins))
    is_uniform = np.ndim(bins) == 0
    if limits is None and is_uniform:
        limits = _extremes(job, contents, rows)
    edges = np.histogram_bin_edges(_numbers(empty[VALUES]), bins, limits)
    count = functools.partial(_counted, edges, ((0, 1) if limits is None else limits) if is_uniform else None)
    keys, counts = _fold(job, contents, contents.names, rows, count, _merged)
    return (counts, edges, keys) if KEYS in empty else (counts[0], edges)


def _fold(
    job: Job,
    contents: Contents,
    names: list[str],
    rows: Rows,
    of_block: Callable[[dict[str, Values]], _T],
    merge: Callable[[_T, _T], _T],
) -> _T:
    """Collective. Results are merged in a fixed tree, so rounding does not depend on the ranks."""
    blocks = Blocks(contents, names, rows)
    if not blocks:
        return of_block(contents.read(names, range(0), 1))
    tree = MergeTree(len(blocks), merge)

    def combine(own: Nodes[_T], other: Nodes[_T]) -> Nodes[_T]:
        tree.nodes = own
        for place, value in other.items():
            tree.add(*place, value)
        return own

    scan(
        job,
        contents,
        names,
        len(blocks),
        lambda n: tree.add(0, 0, n, of_block(contents.read(names, blocks[n], 1))),
    )
    (result,) = job.group.fold(tree.nodes, combine).values()
    return result


def _numbers(column: Values) -> Array:
    values: Array = innermost(column).ravel()
    return values.view(np.uint8) if values.dtype == bool else values


def _extremes(job: Job, contents: Contents, rows: Rows) -> tuple[Any, Any] | None:
    def both(values: Array) -> Array:
        return np.array([values.min(), values.max()]) if len(values) else values

    found = _fold(
        job, contents, [VALUES], rows, lambda x: both(_numbers(x[VALUES])), lambda *x: both(np.concatenate(x))
    )
    if not np.isfinite(found).all():
        raise ValueError(f"the column's range, [{found[0]}, {found[1]}], is not finite; pass range=")
    return (found[0], found[1]) if len(found) else None


def _counted(edges: Array, limits: Any, columns: dict[str, Values]) -> _Counts:
    keys, given = np.zeros(1), {name: as_nested(column) for name, column in columns.items()}
    if KEYS in given:
        keys, codes = _distinct(innermost(given[KEYS]))
        given[KEYS] = _with_innermost(given[KEYS], codes)
    flat: dict[str, Array] = {}
    ragged_ufuncs.apply(lambda *arrays: flat.update(zip(given, arrays, strict=True)), list(given.values()))
    size = len(edges) + 1  # With a bin on each side for what lies outside.
    _check_room(len(keys), size)
    places = _bin_numbers(_numbers(flat[VALUES]), edges, limits)
    if KEYS in flat:
        places += flat[KEYS] * size
    if WEIGHTS in flat:
        weights = flat[WEIGHTS]
        wide = {"b": "i8", "i": "i8", "u": "u8"}.get(weights.dtype.kind) or np.result_type(
            weights, np.float64
        )
        counts = np.zeros(len(keys) * size, wide)
        with np.errstate(all="ignore"):
            np.add.at(counts, places, weights.astype(wide, copy=False))
    else:
        counts = np.bincount(places, minlength=len(keys) * size)
    return _Counts(keys, np.ascontiguousarray(counts.reshape(-1, size)[:, 1:-1]))


def _with_innermost(column: Values, values: Array) -> Values:
    return (
        unchecked(_with_innermost(column.values, values), column.offsets)
        if isinstance(column, Ragged)
        else values
    )


def _bin_numbers(values: Array, edges: Array, limits: Any) -> Array:
    """0 below the first bin, and `len(edges)` above the last. Even bins have `limits`, and need no search."""
    count = len(edges) - 1
    if limits is None:
        places = edges.searchsorted(values, "right")
        places[values == edges[-1]] = count
        return places
    low, high = limits if limits[0] != limits[1] else (limits[0] - 0.5, limits[1] + 0.5)
    inside = (values >= low) & (values <= high)
    own = np.where(inside, values.astype(edges.dtype, copy=False), edges[0])
    places = ((own - np.float64(edges[0])) * (count / (np.float64(edges[-1]) - edges[0]))).astype(np.intp)
    np.minimum(places, count - 1, out=places)
    places -= own < edges.take(places)  # Rounding may have put a value next to its bin.
    places += own >= np.append(edges[1:-1], edges.dtype.type(np.inf)).take(places)
    places += 1
    places *= inside
    return np.asarray(places)


def _distinct(keys: Array) -> tuple[Array, Array]:
    """The distinct keys, ascending, and the place of each key among them."""
    if keys.dtype.kind in "iu" and len(keys):
        distinct, places = ranked(keys)
        return distinct, places.astype(np.intp)
    if keys.dtype.kind not in "SU" or not len(keys):
        return np.unique(keys, return_inverse=True)
    # Sorting text is slow, and names of groups come in long runs.
    letters = np.ascontiguousarray(keys).view("u4" if keys.dtype.kind == "U" else "u1")
    width = len(letters) // len(keys)
    changed = np.zeros(len(keys), bool)
    changed[0] = changed[np.flatnonzero(letters[width:] != letters[:-width]) // width + 1] = True
    starts = np.flatnonzero(changed)
    distinct, places = np.unique(keys[starts], return_inverse=True)
    return distinct, places.repeat(np.diff(starts, append=len(keys)))


def _merged(a: _Counts, b: _Counts) -> _Counts:
    keys, places = np.unique(np.concatenate([a.keys, b.keys]), return_inverse=True)
    counts = np.zeros((len(keys), a.counts.shape[1]), np.result_type(a.counts, b.counts))
    counts[places[: len(a.keys)]] = a.counts
    with np.errstate(all="ignore"):
        counts[places[len(a.keys) :]] += b.counts
    return _Counts(keys, counts)


def _check_room(keys: int, bins: int) -> None:
    if (nbytes := 32 * keys * bins) > 64 * MIB and nbytes > (free := host.rank_memory()):
        raise MemoryError(
            f"histogram() needs about {size_text(nbytes)} for {bins:,} bins of {keys:,} keys, but this "
            f"rank has {size_text(free)} of memory; choose fewer bins or keys"
        )
