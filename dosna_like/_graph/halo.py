"""Blocks with a halo, padded beyond the edges as SciPy pads, and the base of the filters that read them."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.derived import Derived, Need
from dosna_like.base.grid import Array, Halo, Region, Shape, at, extent, joined_boxes, padded, stretches
from dosna_like.storage import Layout, Source

BOUNDARIES = ("reflect", "constant", "nearest", "mirror", "wrap", "none")


class _AxisPlan(NamedTuple):
    reads: list[tuple[slice, slice]]
    """A run of the source, and the place in the block that it is read to."""
    copies: list[int]
    originals: list[int]
    """Places that then take their values from other places, all at once."""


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
    reads = [(slice(low, high), slice(low - start, high - start))]
    if mode == "constant" or (low, high) == (start, stop):
        return _AxisPlan(reads, [], [])
    places = np.r_[: low - start, high - start : stop - start]
    origins = np.array([source_index(start + place, length, mode) for place in places.tolist()])
    # Those that the block does not hold already are read into the first places of the border.
    lacking, originals = (origins < low) | (origins >= high), origins - start
    others, numbers = np.unique(origins[lacking], return_inverse=True)
    originals[lacking] = places[numbers]
    for a, b in stretches(others + places[: len(others)] - np.arange(len(others))):  # No gap in either.
        origin, place = int(others[a]), int(places[a])
        reads.append((slice(origin, origin + b - a), slice(place, place + b - a)))
    moved = originals != places
    return _AxisPlan(reads, places[moved].tolist(), originals[moved].tolist())


def regions_with_halo(own: Shape, region: Region, halo: Halo, modes: Sequence[str]) -> Iterator[Region]:
    """What a block with its halo takes from an array of shape `own`, which may be broadcast."""
    axes = []
    for axis, length in enumerate(own, len(region) - len(own)):
        part, (before, after), mode = region[axis], halo[axis], modes[axis]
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
        block = read_block(source, parts, depths, [mode] * len(own))
        block = np.broadcast_to(block, padded(extent(region), halo))
    if mode == "constant" and (within := inside(region, halo, shape)) != halo:
        block = block if own == shape else block.copy()
        fill_outside(block, halo, within, cval)
        block.flags.writeable = own == shape
    return block


class Stencil(Derived):
    """Each cell depends on a neighbourhood in the inputs. `modes` has SciPy's boundary mode for each axis."""

    local, overlaps, tolerated = True, True, 2.5

    def __init__(self, inputs: Sequence[Source], layout: Layout, halo: Halo, modes: Sequence[str]) -> None:
        super().__init__(inputs, layout)
        self.halo, self.modes, self.decodes = halo, modes, True
        self.itemsize = inputs[0].layout.dtype.itemsize
        """Of the block with its halo, as it is worked on."""

    def needs(self, region: Region) -> Iterator[Need]:
        parts = regions_with_halo(self.layout.shape, region, self.halo, self.modes)
        return itertools.product(range(len(self.inputs)), parts)

    def halo_that_is_read(self, region: Region) -> Halo:
        """All but a constant border."""
        sides = zip(inside(region, self.halo, self.layout.shape), self.halo, self.modes, strict=True)
        return tuple(within if mode == "constant" else full for within, full, mode in sides)

    def work_bytes(self, region: Region) -> int:
        return (self.itemsize + self.cell_bytes) * math.prod(padded(extent(region), self.halo))
