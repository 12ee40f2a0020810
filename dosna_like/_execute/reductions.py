"""Folding the blocks of an array. A result depends on neither the ranks nor the order in which they come."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.runner import fetching_ahead, joined, last_stage, run, threads_for
from dosna_like._execute.sinks import Collector, Sink
from dosna_like._graph.blockwise import Blocking, Blockwise, called
from dosna_like._graph.derived import Derived, computes, stand_ins
from dosna_like._graph.reduced import check_numeric
from dosna_like._graph.statistics import MergeTree
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import MIB, Array, Region, Shape, Tiling, collapsed, portion, whole
from dosna_like.base.threads import in_order
from dosna_like.storage import Source

_T = TypeVar("_T")


class _Fold(Sink, Generic[_T]):
    cell_bytes = 24

    def __init__(self, blocks: Tiling, axes: Shape, folding: "Folding[_T]") -> None:
        others = [axis for axis in range(len(blocks.shape)) if axis not in axes]
        self._blocks, self._of_block, self.order = blocks, folding.of_block, [*others, *sorted(axes)]
        self._count = math.prod(blocks.grid[axis] for axis in axes)
        self.tree = MergeTree(self._count, folding.merge)
        self.block_bytes = folding.block_bytes

    @np.errstate(all="ignore")
    def write(self, region: Region, values: Array) -> None:
        number = 0
        for axis in self.order:
            number = number * self._blocks.grid[axis] + region[axis].start // self._blocks.tile[axis]
        self.tree.add(number // self._count, 0, number % self._count, self._of_block(values, region))


class Folding(NamedTuple, Generic[_T]):
    """`merge` must not raise. `block_bytes` is the memory that `of_block` needs whatever the block's size."""

    source: Source
    of_block: Callable[[Array, Region], _T]
    merge: Callable[[_T, _T], _T]
    block_bytes: int = 0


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

    sinks = [_Fold(Tiling(shape, blocks), axes, each) for each in foldings]
    source, sink = joined([(each.source, own) for each, own in zip(foldings, sinks, strict=True)])
    # The blocks of one result follow each other, so that a rank merges most of them as they come.
    run(job, last_stage(job, source, blocks), sink, Tiling(shape, blocks).in_order(sinks[0].order))
    with np.errstate(all="ignore"):
        trees = [job.group.fold(each.tree.nodes, each.tree.combine) for each in sinks]
    if any(computes(each.source) for each in foldings):
        job.report_losses()
    results = Tiling(collapsed(shape, axes), collapsed(blocks, axes))
    return [[(results[key[0]], value) for key, value in nodes.items()] for nodes in trees]


def fold(
    job: Job,
    source: Source,
    of_block: Callable[[Array], _T],
    merge: Callable[[_T, _T], _T],
    block_bytes: int = 0,
) -> _T:
    """Collective. `fold_along` all axes."""
    axes = tuple(range(len(source.layout.shape)))
    folding = Folding(source, lambda block, _: of_block(block), merge, block_bytes)
    return fold_along(job, [folding], axes, scan_blocks(source, axes))[0][0][1]


_BIN_BYTES = 40  # Our edges and counts, and those that NumPy makes for a block.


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

    def of_block(block: Array) -> tuple[Array, Array]:
        if dtype.kind in "bu" and dtype.itemsize <= 2 and block.size > 1 << 16:
            counts = np.bincount(block.ravel())
            return np.flatnonzero(counts).astype(dtype), counts[counts > 0]
        return np.unique(block, return_counts=True)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        values, places = np.unique(np.concatenate([a[0], b[0]], dtype=dtype), return_inverse=True)
        counts = np.zeros(len(values), np.intp)
        np.add.at(counts, places, np.concatenate([a[1], b[1]]))
        return values, counts

    return fold(job, source, of_block, merge)


def user_fold(
    job: Job,
    sources: Sequence[Source],
    func: Callable[..., Any],
    combine: Callable[[Any, Any], Any],
    blocking: Blocking,
    with_region: bool,
) -> Any:
    """Collective. A strict left fold, so `combine` need not be associative. Rank 0 folds, in rounds."""
    group, tiling = job.group, Tiling(blocking.shape, blocking.blocks)
    if not len(tiling):
        raise ValueError(f"{job.call} has no block to start from: the shape is {tiling.shape}")
    # The inputs are planned and read as those of a map.
    as_map = Blockwise(job.call, func, sources, blocking, sources[0].layout)
    stage = last_stage(job, as_map, tiling.tile, sweeps=False)
    graph, threads = stage.source, threads_for(job, stage, Collector())

    def visit(region: Region) -> Any:
        assert isinstance(graph, Derived)
        blocks = blocking.read(stand_ins(graph, region), region)
        return called(func, region, *blocks, **({"region": region} if with_region else {}))

    work, threads = fetching_ahead(visit, graph, tiling, threads)
    per_round = 8 * sum(group.share(threads))
    total: Any = None
    with job.tracked(len(tiling)) as progress:
        for start in range(0, len(tiling), per_round):
            count = min(per_round, len(tiling) - start)
            mine = [tiling[start + number] for number in portion(count, group.rank, group.size)]
            with contextlib.closing(in_order(work, mine, threads)) as results:
                everyone = group.gather(list(results))
            for number, result in enumerate((each for part in everyone for each in part), start):
                total = called(combine, tiling[number], total, result) if number else result
                progress.advance()
            progress.report()
    job.report_losses()
    return group.first(lambda: total)
