"""Folding the blocks of an array. A result depends on neither the ranks nor the order in which they come."""

import contextlib
import functools
import math
import operator
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dosna_like._comm.routing import in_turn
from dosna_like._execute import runner
from dosna_like._execute.job import Job
from dosna_like._execute.read_ahead import fetching_ahead
from dosna_like._execute.runner import Collector, Sink
from dosna_like._graph.blockwise import Blocking, Blockwise, called
from dosna_like._graph.derived import Derived, computes, stand_ins
from dosna_like._graph.reduced import Percentiles, check_numeric
from dosna_like._graph.statistics import MergeTree, Quantiles
from dosna_like._graph.views import indexed, rearranged
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, Region, Shape, Tiling, collapsed, cut, grow, portion, whole
from dosna_like.base.threads import in_order
from dosna_like.storage import Source

_T = TypeVar("_T")
_Merge = Callable[[_T, _T], _T]
_HELD_RESULTS = 4 * MIB  # Pickled, of a user's function on one rank.
_STRIP, _COPIES = 1 << 17, 40  # Cells, and the bytes for each that the function of a `fold` may need.
_BIN_BYTES = 40  # Our edges and counts, and those that NumPy makes for a block.
_BINS = 1 << 18  # Per pass of a search for percentiles, over all wanted values.
_FEW = 1 << 18  # So many candidates for percentiles are simply collected and sorted.


class _Fold(Sink, Generic[_T]):
    def __init__(self, blocks: Tiling, axes: Shape, folding: "Folding[_T]") -> None:
        others = [axis for axis in range(len(blocks.shape)) if axis not in axes]
        self._blocks, self._of_block, self.order = blocks, folding.of_block, [*others, *sorted(axes)]
        self._count = math.prod(blocks.grid[axis] for axis in axes)
        self.tree = MergeTree(self._count, folding.merge)
        self.cell_bytes, self.block_bytes = folding.cell_bytes, folding.block_bytes

    @np.errstate(all="ignore")
    def write(self, region: Region, values: Array) -> None:
        number = 0
        for axis in self.order:
            number = number * self._blocks.grid[axis] + region[axis].start // self._blocks.tile[axis]
        self.tree.add(number // self._count, 0, number % self._count, self._of_block(values, region))


class Folding(NamedTuple, Generic[_T]):
    """`merge` must not raise. `of_block` needs so many bytes for a block, and so many more for each cell."""

    source: Source
    of_block: Callable[[Array, Region], _T]
    merge: _Merge[_T]
    block_bytes: int = 0
    cell_bytes: int = 24


def fold_along(
    job: Job, foldings: Sequence[Folding[_T]], axes: Shape, blocks: Shape
) -> list[list[tuple[Region, _T]]]:
    """Collective. For each source, its blocks' results merged along `axes`. One pass serves them all.

    The sources have one shape. Each region has length 1 in those axes.
    """
    shape = foldings[0].source.layout.shape
    if not all(shape):
        with np.errstate(all="ignore"):
            found = [x.of_block(np.empty(shape, x.source.layout.dtype), whole(shape)) for x in foldings]
        return [[(whole(collapsed(shape, axes)), value)] for value in found]

    tiling = Tiling(shape, blocks)
    sinks = [_Fold(tiling, axes, each) for each in foldings]
    source, sink = runner.joined([(each.source, own) for each, own in zip(foldings, sinks, strict=True)])
    # The blocks of one result follow each other, so that a rank merges most of them as they come.
    runner.run(job, runner.last_stage(job, source, blocks), sink, tiling.in_order(sinks[0].order))
    may_convert = any(computes(each.source) for each in foldings)
    with job.reporting_losses() if may_convert else contextlib.nullcontext(), np.errstate(all="ignore"):
        asked = [job.group.later(each.tree.nodes, each.tree.combine) for each in sinks]
        trees = [result() for result in asked]
    results = Tiling(collapsed(shape, axes), collapsed(blocks, axes))
    return [[(results[key[0]], value) for key, value in nodes.items()] for nodes in trees]


def fold(
    job: Job, source: Source, of_block: Callable[[Array], _T], merge: _Merge[_T], block_bytes: int = 0
) -> _T:
    """Collective. `fold_along` all axes. `of_block` gets strips, so that its copies stay small."""

    def in_strips(block: Array, _: Region) -> _T:
        if block.size <= most:
            return of_block(block)
        strips = cut(whole(block.shape), grow((1,) * block.ndim, block.shape, most))
        return functools.reduce(merge, (of_block(block[strip]) for strip in strips))

    axes = tuple(range(len(source.layout.shape)))
    blocks = scan_blocks(source, axes)
    most = min(math.prod(blocks), max(_STRIP, block_bytes // 16))
    folding = Folding(source, in_strips, merge, 2 * block_bytes + _COPIES * most, 0)
    return fold_along(job, [folding], axes, blocks)[0][0][1]


def bin_count(bins: Any) -> int:
    if isinstance(bins, str):
        raise ValueError(
            f"bins={bins!r} would need all the data at once; give a number of bins, or their edges"
        )
    return int(bins) if isinstance(bins, int | np.integer) else np.size(bins)


def histogram(job: Job, source: Source, bins: Any, limits: Any, skipna: bool) -> tuple[Array, Array]:
    """Collective. One pass, after one for the extremes if neither edges nor a range are given."""
    dtype = check_numeric(source, job.call, "biuf")
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    count = bin_count(bins)
    if (nbytes := _BIN_BYTES * count) > MIB:
        job.check_memory(nbytes, f"{count:,} bins", "choose fewer bins")
    if limits is None and np.ndim(bins) == 0 and source.layout.nbytes:
        limits = _extremes(job, source, dtype, skipna)
    edges = np.histogram_bin_edges(np.empty(0, dtype), bins, limits)

    def counted(block: Array) -> Array:
        return np.histogram(block.astype(dtype, copy=False), bins, limits)[0]

    return fold(job, source, counted, np.add, nbytes), edges


def _extremes(job: Job, source: Source, dtype: np.dtype[Any], skipna: bool) -> tuple[Any, Any] | None:
    low, high = (np.fmin, np.fmax) if skipna else (np.minimum, np.maximum)

    def both(values: Array) -> Array:
        return np.array([low.reduce(values, None), high.reduce(values, None)], dtype)

    smallest, largest = fold(job, source, both, lambda a, b: both(np.concatenate([a, b])))
    if skipna and np.isnan(smallest):
        return None
    if not (np.isfinite(smallest) and np.isfinite(largest)):
        raise ValueError(
            f"the data's range, [{smallest}, {largest}], is not finite; pass range=, or skipna=True for NaN"
        )
    return smallest, largest


def unique(job: Job, source: Source) -> tuple[Array, Array]:
    """Collective. The distinct values, ascending, and how often each occurs. All NaN count as one."""
    dtype = source.layout.dtype

    def of_block(block: Array, _: Region) -> tuple[Array, Array]:
        if dtype.kind in "bu" and dtype.itemsize <= 2 and block.size > 1 << 16:
            counts = np.bincount(block.ravel())
            return np.flatnonzero(counts).astype(dtype), counts[counts > 0]
        return np.unique(block, return_counts=True)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        values, places = np.unique(np.concatenate([a[0], b[0]], dtype=dtype), return_inverse=True)
        counts = np.zeros(len(values), np.intp)
        np.add.at(counts, places, np.concatenate([a[1], b[1]]))
        return values, counts

    axes = tuple(range(len(source.layout.shape)))  # Merging strips would take longer than sorting them.
    return fold_along(job, [Folding(source, of_block, merge)], axes, scan_blocks(source, axes))[0][0][1]


class _Places(Sink):
    """Counts the cells that are not zero, and keeps their places in C order, up to `most`."""

    cell_bytes = 32

    def __init__(self, shape: Shape, most: int) -> None:
        self._shape, self._most, self._lock = shape, most, threading.Lock()
        self.count, self.found = 0, [np.empty(0, np.intp)]

    def write(self, region: Region, values: Array) -> None:
        own = np.unravel_index(np.flatnonzero(values), values.shape)
        places = np.ravel_multi_index(
            [x + part.start for x, part in zip(own, region, strict=True)], self._shape
        )
        with self._lock:
            self.count += len(places)
            self.found += [places] * (self.count <= self._most)


def argwhere(job: Job, source: Source) -> Array:
    """Collective. The indices of the cells that are not zero, on every rank."""
    if not (ndim := len(source.layout.shape)):
        return argwhere(job, rearranged(source, [None]))[:, :0]
    shape, nbytes, free = source.layout.shape, 16 * (ndim + 1), host.rank_memory()
    runner.run(
        job, runner.last_stage(job, source, scan_blocks(source)), sink := _Places(shape, free // nbytes)
    )
    job.report_losses()
    count = job.group.fold(sink.count, operator.add)
    with job.group.together():
        job.check_memory(count * nbytes, f"the places of {count:,} cells", "keep the mask as an array", free)
    places = np.concatenate(job.group.fold(sink.found, operator.add))
    places.sort()
    return np.stack(np.unravel_index(places, shape), axis=1) if count else np.empty((0, ndim), np.intp)


def user_fold(
    job: Job,
    sources: Sequence[Source],
    func: Callable[..., Any],
    combine: Callable[[Any, Any], Any],
    blocking: Blocking,
    with_region: bool,
) -> Any:
    """Collective. A strict left fold, so `combine` need not be associative.

    In each round every rank computes a run of blocks, and then the total passes from rank to rank.
    """
    group, tiling = job.group, Tiling(blocking.shape, blocking.blocks)
    if not len(tiling):
        raise ValueError(f"{job.call} has no block to start from: the shape is {tiling.shape}")
    # The inputs are planned and read as those of a map.
    as_map = Blockwise(job.call, func, sources, blocking, sources[0].layout)
    stage = runner.last_stage(job, as_map, tiling.tile, sweeps=False)
    graph, threads = stage.source, runner.threads_for(job, stage, Collector())

    def visit(region: Region) -> Any:
        assert isinstance(graph, Derived)
        blocks = blocking.read(stand_ins(graph, region), region)
        return called(func, region, *blocks, **({"region": region} if with_region else {}))

    def folded(results: list[tuple[int, Any]], total: Any) -> Any:
        with job.naming_blocks():
            for number, result in results:
                total = called(combine, tiling[number], total, result) if number else result
        return total

    work, threads = fetching_ahead(visit, graph, tiling, threads)
    each, start = 8 * group.fold(threads, min), 0
    most = each * min(group.size, 8)  # Small results may be followed by large ones.
    total: Any = None
    with job.tracked(len(tiling)) as progress:
        while numbers := range(start, min(start + each * group.size, len(tiling))):
            share = portion(len(numbers), group.rank, group.size)
            mine, results = numbers[share.start : share.stop], []
            with contextlib.closing(in_order(lambda number: work(tiling[number]), mine, threads)) as found:
                for number, result in zip(mine, found, strict=True):
                    results.append((number, result))
                    progress.advance()
                    progress.report()
            if group.size > 1:  # A large total should travel seldom, so rounds grow while results are small.
                nbytes = group.fold(len(pickle.dumps(results, pickle.HIGHEST_PROTOCOL)), max)
                each = min(most, each * max(1, _HELD_RESULTS // nbytes))
            total, start = in_turn(group, total, functools.partial(folded, results)), numbers.stop
    with job.reporting_losses():
        return group.fold(total, lambda _, last: last)


def percentiles(job: Job, node: Percentiles) -> Array:
    """Collective. Of more values than can be sorted, each pass fixes some more of their leading bits."""
    if node.sorts:
        return runner.gathered(job, [node])[0]
    (source,), axes, wanted = node.inputs, node.axes, node.wanted
    values, ndim = np.empty(node.layout.shape, wanted.dtype), len(source.layout.shape)
    for cell in np.ndindex(collapsed(source.layout.shape, axes)):
        index = tuple(slice(None) if axis in axes else place for axis, place in enumerate(cell))
        part = source if len(axes) == ndim else indexed(source, index)
        values[(..., *cell)] = _searched(job, part, wanted, node.skipna).reshape(wanted.fractions.shape)
    return values


def _searched(job: Job, source: Source, wanted: Quantiles, skipna: bool) -> Array:
    search = _Search(job, source)
    counts = search.count(None, 16)
    count = int(counts.sum())  # Of the values that are not NaN.
    if count == 0 or (count < math.prod(source.layout.shape) and not skipna) or not wanted.fractions.size:
        return np.full(wanted.fractions.size, np.nan, wanted.dtype)
    low, high = search.find(counts, np.concatenate(wanted.places(count))).reshape(2, -1)
    return wanted.between(low, high, count)


class _Search:
    """Works on keys: unsigned integers that sort as the values do."""

    def __init__(self, job: Job, source: Source) -> None:
        dtype = source.layout.dtype.newbyteorder("=")
        self._job, self._source, self._dtype = job, source, dtype
        self._key = np.dtype(f"u{dtype.itemsize}")
        self._sign = self._key.type(1 << 8 * dtype.itemsize - 1)
        self._open = 8 * dtype.itemsize  # Trailing bits that are not fixed yet.

    def _keys(self, block: Array) -> Array:
        values = block.astype(self._dtype, copy=False).ravel()
        if self._dtype.kind == "f":
            missing = np.isnan(values)
            bits = (values[~missing] if missing.any() else values).view(self._key)
            flip = (bits.view(f"i{bits.itemsize}") >> 8 * bits.itemsize - 1).view(self._key) | self._sign
            return np.asarray(bits ^ flip)
        return values.view(self._key) ^ self._sign if self._dtype.kind == "i" else values

    def _values(self, keys: Array) -> Array:
        if self._dtype.kind == "f":
            keys = np.where(keys & self._sign, keys ^ self._sign, ~keys)
        return (keys ^ self._sign if self._dtype.kind == "i" else keys).view(self._dtype)

    def _candidates(self, block: Array, prefixes: Array) -> tuple[Array, Array]:
        """The keys that start with one of the prefixes, and which."""
        keys = self._keys(block)
        leads = keys >> self._open
        wanted = np.isin(leads, prefixes)
        return keys[wanted], prefixes.searchsorted(leads[wanted])

    def count(self, prefixes: Array | None, bits: int) -> Array:
        """For each prefix, how many keys continue with each pattern of up to so many bits."""
        bits = min(bits, self._open)
        size = (1 if prefixes is None else len(prefixes)) << bits

        def counted(block: Array) -> Array:
            keys, rows = (self._keys(block), 0) if prefixes is None else self._candidates(block, prefixes)
            digits = (keys >> self._open - bits).astype(np.intp) & (1 << bits) - 1
            return np.bincount(digits + (rows << bits), minlength=size)

        counts: Array = fold(self._job, self._source, counted, lambda a, b: np.add(a, b, out=a), 8 * size)
        self._open -= bits
        return counts.reshape(-1, 1 << bits)

    def find(self, counts: Array, places: Array) -> Array:
        """The values at these places of the sorted data, after the first `count`."""
        prefixes = np.zeros(1, self._key)
        while True:
            # `places` count within the candidates, which are the keys that start with one of `prefixes`.
            ends, bits = counts.cumsum(), counts.shape[1].bit_length() - 1
            bins, which = np.unique(ends.searchsorted(places, "right"), return_inverse=True)
            sizes = counts.ravel()[bins]
            places = places - (ends[bins] - sizes)[which] + (sizes.cumsum() - sizes)[which]
            prefixes = prefixes[bins >> bits] << bits | (bins & (1 << bits) - 1).astype(self._key)
            if not self._open:
                return self._values(prefixes[which])
            if sizes.sum() <= _FEW:
                break
            counts = self.count(prefixes, min(16, max(4, (_BINS // len(prefixes)).bit_length() - 1)))
        found = fold(self._job, self._source, lambda block: self._candidates(block, prefixes)[0], np.append)
        return self._values(np.sort(found)[places])
