"""Reductions along axes in one pass, histograms, and a user's own fold."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dosna_like._compute import blocks as planning
from dosna_like._compute.halo import read_block
from dosna_like._compute.job import Job
from dosna_like._grid import MIB, Array, Region, Shape, Tiling, grow, share, size_text
from dosna_like._system import host
from dosna_like._system.threads import in_order
from dosna_like.storage import Source

_R = TypeVar("_R")

Parts = tuple[Array, ...]
_BIN_BYTES = 40  # Our edges and counts, and those that NumPy makes for a block.


class Statistic(NamedTuple):
    """Partial results that can be merged in any grouping."""

    empty: Callable[[Shape], Parts]
    of_block: Callable[[Array], Parts]
    """Keeps the reduced axes, with length 1."""
    merge: Callable[[Parts, Parts], Parts]
    """Updates and returns its first argument."""
    result: Callable[[Parts], Array]


def scan(
    job: Job,
    source: Source,
    task: Callable[[Array], _R],
    absorb: Callable[[Region, _R], None],
    axes: Sequence[int] = (),
    task_bytes: int = 0,
) -> None:
    """Collective. Absorb a result for each block of this rank's share. Blocks are long in `axes` first.

    `task_bytes` is the memory that a task needs whatever the size of its block.
    """
    layout = source.layout
    order = sorted(range(len(layout.shape)), key=lambda axis: (axis not in axes, -axis))
    tiling = Tiling(layout.shape, grow(layout.chunks, layout.shape, planning.SMALLEST // 2, order))
    threads = job.threads_for(tiling.tile, math.prod(tiling.tile) * (layout.dtype.itemsize + 24) + task_bytes)

    def visit(number: int) -> tuple[Region, _R]:
        region = tiling[number]
        return region, task(read_block(source, region) if source.decodes else source.peek(region))

    with np.errstate(all="ignore"):
        job.fold(visit, lambda found: absorb(*found), len(tiling), threads)


def check_numeric(source: Source, call: str, kinds: str = "biufc") -> np.dtype[Any]:
    dtype = source.layout.dtype
    if dtype.kind not in kinds:
        raise TypeError(f"{call} is not defined for the type {dtype}")
    return dtype.newbyteorder("=")


def statistic(job: Job, source: Source, name: str, axis: Any, skipna: bool, ddof: float = 0) -> Any:
    """Collective. One of sum, mean, var, std, min and max."""
    shape, dtype = source.layout.shape, check_numeric(source, job.call)
    axes = tuple(range(len(shape))) if axis is None else normalize_axis_tuple(axis, len(shape))
    skipna = skipna and dtype.kind in "fc"
    if name in ("min", "max"):
        if any(shape[axis] == 0 for axis in axes):
            raise ValueError(f"{job.call} has no value along an empty axis; the shape is {shape}")
        method = _extreme(name, dtype, axes, skipna)
    elif name in ("sum", "mean"):
        method = _total(name, dtype, axes, skipna, math.prod(shape[axis] for axis in axes))
    else:
        method = _spread(name, dtype, axes, skipna, ddof)

    kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    job.threads_for(kept, 6 * 8 * math.prod(kept))
    totals = method.empty(kept)

    def absorb(region: Region, parts: Parts) -> None:
        place: Any = (*(slice(None) if axis in axes else part for axis, part in enumerate(region)), ...)
        method.merge(tuple(total[place] for total in totals), parts)

    scan(job, source, method.of_block, absorb, axes)
    with np.errstate(all="ignore"):
        return np.asarray(method.result(job.group.fold(totals, method.merge))).squeeze(axes)[()]


def _extreme(name: str, dtype: np.dtype[Any], axes: Shape, skipna: bool) -> Statistic:
    largest = name == "max"
    ufunc: np.ufunc = (np.fmax if skipna else np.maximum) if largest else (np.fmin if skipna else np.minimum)
    if dtype.kind in "fc":
        start: Any = np.nan if skipna else -np.inf if largest else np.inf
        start = complex(start, start) if dtype.kind == "c" else start
    else:
        start = not largest if dtype.kind == "b" else np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    return Statistic(
        lambda shape: (np.full(shape, start, dtype),),
        lambda block: (ufunc.reduce(block, axes, keepdims=True),),
        lambda a, b: (ufunc(a[0], b[0], out=a[0]),),
        lambda parts: parts[0],
    )


def _total(name: str, dtype: np.dtype[Any], axes: Shape, skipna: bool, count: int) -> Statistic:
    exact = name == "sum" and dtype.kind in "biu"
    wide = np.dtype("u8" if dtype.kind == "u" else "i8") if exact else np.result_type(dtype, np.float64)

    def of_block(block: Array) -> Parts:
        if not skipna:
            return (block.sum(axes, wide, keepdims=True),)
        valid = ~np.isnan(block)
        return np.where(valid, block, 0).sum(axes, wide, keepdims=True), valid.sum(axes, keepdims=True)

    return Statistic(
        lambda shape: (np.zeros(shape, wide), np.zeros(shape, np.int64))[: 1 + skipna],
        of_block,
        lambda a, b: tuple(np.add(x, y, out=x) for x, y in zip(a, b, strict=True)),
        lambda parts: parts[0] if name == "sum" else parts[0] / (parts[1] if skipna else count),
    )


def _spread(name: str, dtype: np.dtype[Any], axes: Shape, skipna: bool, ddof: float) -> Statistic:
    """Counts, means and sums of squared deviations, merged by the formula of Chan, Golub and LeVeque."""
    wide = np.result_type(dtype, np.float64)
    real = np.finfo(wide).dtype

    def of_block(block: Array) -> Parts:
        values = block.astype(wide)
        count: Any = math.prod(block.shape[axis] for axis in axes)
        if skipna:
            missing = np.isnan(values)
            values[missing] = 0
            count = count - missing.sum(axes, keepdims=True)
        mean = values.sum(axes, keepdims=True) / np.maximum(count, 1)
        values -= mean
        if skipna:
            values[missing] = 0
        squares = abs(values) ** 2 if wide.kind == "c" else np.square(values, out=values)
        return count, mean, squares.sum(axes, keepdims=True)

    def merge(a: Parts, b: Parts) -> Parts:
        count, mean, squares = a
        step = b[1] - mean
        pull = step * (b[0] / np.maximum(count + b[0], 1))
        squares += b[2] + (step * count * pull.conj()).real
        mean += pull
        count += b[0]
        return a

    def result(parts: Parts) -> Array:
        variance = parts[2] / np.maximum(parts[0] - ddof, 0)
        if skipna:
            variance = np.where(parts[0] > ddof, variance, np.nan)
        return np.sqrt(variance) if name == "std" else variance

    return Statistic(
        lambda shape: (np.zeros(shape, np.int64), np.zeros(shape, wide), np.zeros(shape, real)),
        of_block,
        merge,
        result,
    )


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
    counts = np.zeros(len(edges) - 1, np.intp)

    def absorb(region: Region, found: Array) -> None:
        counts[...] += found

    def counted(block: Array) -> Array:
        return np.histogram(block.astype(dtype, copy=False), bins, limits)[0]

    scan(job, source, counted, absorb, task_bytes=nbytes // 2)
    return job.group.fold(counts, np.add), edges


def _extremes(job: Job, source: Source, dtype: np.dtype[Any], skipna: bool) -> tuple[Any, Any] | None:
    low, high = (np.fmin, np.fmax) if skipna else (np.minimum, np.maximum)
    found: list[Any] = []

    def both(values: Array) -> list[Any]:
        return [low.reduce(values, None), high.reduce(values, None)]

    def absorb(region: Region, pair: list[Any]) -> None:
        found[:] = both(np.array(found + pair))

    scan(job, source, both, absorb)
    smallest, largest = both(np.array([value for pair in job.group.share(found) for value in pair], dtype))
    if skipna and np.isnan(smallest):
        return None
    if not (np.isfinite(smallest) and np.isfinite(largest)):
        raise ValueError(
            f"the data's range, [{smallest}, {largest}], is not finite; pass range=, or skipna=True for NaN"
        )
    return smallest, largest


def user_fold(
    job: Job, source: Source, func: Callable[[Array], Any], combine: Callable[[Any, Any], Any], blocks: Shape
) -> Any:
    """Collective. A strict left fold, so `combine` need not be associative. Rank 0 folds, in rounds."""
    group, tiling = job.group, Tiling(source.layout.shape, blocks)
    if not len(tiling):
        raise ValueError(f"{job.call} has no block to start from: the shape is {tiling.shape}")
    threads = job.threads_for(blocks, 2 * math.prod(blocks) * source.layout.dtype.itemsize)
    per_round = 8 * sum(group.share(threads))

    def visit(number: int) -> Any:
        region = tiling[number]
        return job.user(func, region, read_block(source, region))

    total: Any = None
    with job.tracked(len(tiling)) as tracker:
        for start in range(0, len(tiling), per_round):
            numbers = range(start, min(start + per_round, len(tiling)))
            mine = share(len(numbers), group.rank, group.size)
            with contextlib.closing(in_order(visit, numbers[mine.start : mine.stop], threads)) as results:
                everyone = group.gather(list(results))
            for number, result in enumerate((each for part in everyone for each in part), start):
                total = job.user(combine, tiling[number], total, result) if number else result
                tracker.advance()
            tracker.report()
    return group.first(lambda: total)
