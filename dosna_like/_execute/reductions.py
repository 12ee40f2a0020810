"""Histograms, distinct values, and a user's own fold."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dosna_like._execute.fetching import fetching_ahead
from dosna_like._execute.folding import fold
from dosna_like._execute.job import Job
from dosna_like._execute.runner import last_stage, threads_for
from dosna_like._execute.sinks import Collector
from dosna_like._graph.blockwise import Blocking, Blockwise, called
from dosna_like._graph.derived import Derived, stand_ins
from dosna_like._graph.reduced import check_numeric
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, Region, Tiling, portion, size_text
from dosna_like.base.threads import in_order
from dosna_like.storage import Source

_BIN_BYTES = 40  # Our edges and counts, and those that NumPy makes for a block.


def histogram(job: Job, source: Source, bins: Any, limits: Any, skipna: bool) -> tuple[Array, Array]:
    """Collective. One pass, after one for the extremes if neither edges nor a range are given."""
    dtype = check_numeric(source, job.call, "biuf")
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    if isinstance(bins, str):
        raise ValueError(
            f"bins={bins!r} would need all the data at once; give a number of bins, or their edges"
        )
    count = int(bins) if isinstance(bins, int | np.integer) else np.size(bins)
    if (nbytes := _BIN_BYTES * count) > MIB and nbytes > host.rank_memory():
        raise MemoryError(
            f"{job.call} needs about {size_text(nbytes)} for {count:,} bins, but this rank has "
            f"{size_text(host.rank_memory())} of memory; choose fewer bins"
        )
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
    stage = last_stage(
        job, Blockwise(job.call, func, sources, blocking, sources[0].layout), tiling.tile, sweeps=False
    )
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
