"""Reading a block with its halo, padded beyond the edges as SciPy pads."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like.base.grid import Array, Halo, Region, Shape, at, extent, joined_boxes, padded
from dosna_like.storage import Source

BOUNDARIES = ("reflect", "constant", "nearest", "mirror", "wrap", "none")


class _AxisPlan(NamedTuple):
    reads: list[tuple[slice, slice]]
    """A run of the source, and its place in the block; that place may run backwards."""
    copies: list[int]
    originals: list[int]
    """Places that repeat other places."""


def source_index(index: int, length: int, mode: str) -> int:
    """The cell that stands at `index` of a padded axis, or -1 for the constant."""
    if mode == "constant":
        return index if 0 <= index < length else -1
    if mode == "wrap":
        return index % length
    if mode == "nearest" or length == 1:
        return min(max(index, 0), length - 1)
    period = 2 * length if mode == "reflect" else 2 * length - 2
    index %= period
    return index if index < length else period - index - (mode == "reflect")


@functools.lru_cache(4096)
def _plan_axis(start: int, stop: int, length: int, mode: str) -> _AxisPlan:
    """Cells `start` to `stop`, which may lie beyond the axis. Each source cell is read once."""
    low, high = max(start, 0), min(stop, length)
    plan = _AxisPlan([(slice(low, high), slice(low - start, high - start))], [], [])
    if mode == "constant":
        return plan
    fresh: dict[int, int] = {}
    for index in itertools.chain(range(start, low), range(high, stop)):
        origin = source_index(index, length, mode)
        if low <= origin < high or origin in fresh:
            plan.copies.append(index - start)
            plan.originals.append(fresh.get(origin, origin - start))
        else:
            fresh[origin] = index - start
    stretches: list[list[int]] = []  # First source cell, its place, length, direction.
    for origin, place in sorted(fresh.items()):
        if stretches:
            first, begin, count, step = last = stretches[-1]
            step = step if count > 1 else place - begin
            if origin == first + count and abs(step) == 1 and place == begin + count * step:
                last[2:] = count + 1, step
                continue
        stretches.append([origin, place, 1, 1])
    for first, begin, count, step in stretches:
        end = begin + count * step
        plan.reads.append((slice(first, first + count), slice(begin, end if end >= 0 else None, step)))
    return plan


def regions_with_halo(own: Shape, region: Region, halo: Halo, modes: Sequence[str]) -> Iterator[Region]:
    """What a block with its halo takes from an array of shape `own`, which may be broadcast."""
    axes = []
    lead = len(region) - len(own)
    for length, part, (before, after), mode in zip(
        own, region[lead:], halo[lead:], modes[lead:], strict=True
    ):
        if max(before, after) >= length - 1 and (length == 1 or mode not in ("constant", "none", "nearest")):
            axes.append([slice(0, length)])  # A plan would take time in proportion to the halo.
            continue
        own_mode = "constant" if mode in ("none", "nearest") else mode
        plan = _plan_axis(part.start - before, part.stop + after, length, own_mode)
        axes.append([run for (run,) in joined_boxes((run,) for run, _ in plan.reads)])
    return itertools.product(*axes)


def no_halo(shape: Shape) -> Halo:
    return ((0, 0),) * len(shape)


def inside(region: Region, halo: Halo, shape: Shape) -> Halo:
    """The part of a block's halo that lies within the array."""
    return tuple(
        (min(before, part.start), min(after, length - part.stop))
        for part, (before, after), length in zip(region, halo, shape, strict=True)
    )


def core(region: Region, halo: Halo) -> Region:
    """The block itself, within the block and its halo."""
    return tuple(slice(before, before + n) for n, (before, _) in zip(extent(region), halo, strict=True))


def fill_outside(block: Array, halo: Halo, within: Halo, cval: Any) -> None:
    """Set the cells of a block's halo that lie beyond the array."""
    for axis, ((before, after), (real_before, real_after)) in enumerate(zip(halo, within, strict=True)):
        lines = block.swapaxes(0, axis)
        lines[: before - real_before] = cval
        lines[len(lines) - (after - real_after) :] = cval


def read_block(
    source: Source, region: Region, halo: Halo = (), modes: Sequence[str] = (), out: Array | None = None
) -> Array:
    """The block and its halo, in `out` or a new array. The caller fills the border of a constant mode."""
    layout, shape = source.layout, padded(extent(region), halo) if halo else extent(region)
    block = np.empty(shape, layout.dtype) if out is None else out
    if not block.size:
        return block
    if not any(map(any, halo)):
        source.read_into(region, block)
        return block
    plans = [
        _plan_axis(part.start - before, part.stop + after, length, mode)
        for part, (before, after), length, mode in zip(region, halo, layout.shape, modes, strict=True)
    ]
    for reads in itertools.product(*(plan.reads for plan in plans)):
        origin, place = zip(*reads, strict=True)
        source.read_into(origin, at(block, place))
    for axis, plan in enumerate(plans):
        if plan.copies:
            lines = block.swapaxes(0, axis)
            lines[plan.copies] = lines[plan.originals]
    return block


def read_broadcast(source: Source, shape: Shape, region: Region, halo: Halo, mode: str, cval: Any) -> Array:
    """A padded block of a source that is broadcast to `shape`. It is read-only if anything was broadcast."""
    own = source.layout.shape
    if own == shape:
        block = read_block(source, region, halo, [mode] * len(own))
    else:
        lead = len(shape) - len(own)
        real = [length == full for length, full in zip(own, shape[lead:], strict=True)]
        parts = tuple(part if keep else slice(0, 1) for part, keep in zip(region[lead:], real, strict=True))
        depths = tuple(depth if keep else (0, 0) for depth, keep in zip(halo[lead:], real, strict=True))
        block = np.broadcast_to(
            read_block(source, parts, depths, [mode] * len(own)), padded(extent(region), halo)
        )
    if mode == "constant" and (within := inside(region, halo, shape)) != halo:
        block = block if own == shape else block.copy()
        fill_outside(block, halo, within, cval)
        block.flags.writeable = own == shape
    return block
