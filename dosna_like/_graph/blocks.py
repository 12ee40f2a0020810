"""The block shapes that suit a source. They never depend on the ranks, threads or memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dosna_like._base.grid import MIB, Halo, Shape, clip, grow, padded, visits, with_axis
from dosna_like.storage import Source

SMALLEST = 2 * MIB
"""Below this, the cost of a block is mostly overhead."""
LARGEST = 48 * MIB
TOLERATED_DECODES = 3.0
"""Per chunk. Beyond it, an input is first decoded into a scratch dataset."""

_CHEAP = 1.3


class Cost(NamedTuple):
    """Of working in blocks of some shape."""

    repeats: float
    """The work, over that of doing all at once."""
    nbytes: int
    """Of the largest array for one block."""


def no_halo(shape: Shape) -> Halo:
    return ((0, 0),) * len(shape)


def plan_blocks(
    shape: Shape, unit: Shape, itemsize: int, grain: Shape | None = None, smallest: int | None = None
) -> Shape:
    """A multiple of `unit` that reads little twice, from an input that is read in pieces of `grain`."""
    blocks = grow(unit, shape, (SMALLEST if smallest is None else smallest) // itemsize)
    if grain is None:
        return blocks
    return widened(shape, blocks, lambda each: Cost(visits(shape, grain, each), math.prod(each) * itemsize))


def widened(shape: Shape, blocks: Shape, cost: Callable[[Shape], Cost], largest: int | None = None) -> Shape:
    """Double the blocks along the best axis, for as long as that saves work and they fit."""
    now, largest = cost(blocks), LARGEST if largest is None else largest
    while now.repeats > _CHEAP:
        doubled = (clip(with_axis(blocks, a, 2 * blocks[a]), shape) for a in range(len(shape)))
        options = [(cost(each), each) for each in doubled if each != blocks]
        options = [option for option in options if option[0].nbytes <= max(largest, 1.25 * now.nbytes)]
        best = min(options, key=lambda option: (option[0].repeats, option[1]), default=None)
        if not best or best[0].repeats > 0.97 * now.repeats:
            break
        now, blocks = best
    return blocks


def cheap_blocks(
    shape: Shape,
    chunks: Shape,
    itemsize: int,
    cost: Callable[[Shape], Cost],
    smallest: int | None = None,
    seed: Shape | None = None,
) -> Shape:
    """Whole output chunks, unless blocks that grow from `seed` save much work or memory."""
    least = (SMALLEST if smallest is None else smallest) // itemsize
    aligned = widened(shape, grow(chunks, shape, least), cost)
    own = cost(aligned)
    if own.repeats <= 2.5 and own.nbytes <= 4 * LARGEST:
        return aligned
    free = widened(shape, grow(clip(seed or [16] * len(shape), shape), shape, least), cost)
    # Unaligned blocks pass through a scratch dataset, which costs about as much as reading once more.
    other = cost(free)
    return free if own.nbytes > 4 * other.nbytes or other.repeats + 1.5 < own.repeats else aligned


def _rereads(shape: Shape, blocks: Shape, halo: Halo) -> float:
    sides = zip(shape, blocks, halo, strict=True)
    return math.prod(min(n, block + sum(depth)) / block if block < n else 1.0 for n, block, depth in sides)


def halo_blocks(shape: Shape, chunks: Shape, itemsize: int, halo: Halo, smallest: int | None = None) -> Shape:
    """Blocks for a stencil: whole output chunks, unless those are too thin to carry the halo."""

    def cost(blocks: Shape) -> Cost:
        return Cost(_rereads(shape, blocks, halo), math.prod(padded(blocks, halo)) * itemsize)

    return cheap_blocks(shape, chunks, itemsize, cost, smallest, tuple(1 + sum(depth) for depth in halo))


def copy_blocks(source: Source, chunks: Shape) -> Shape:
    """Blocks of whole output chunks that, memory permitting, hold whole input chunks too."""
    layout = source.layout
    if source.decodes:
        blocks = plan_blocks(layout.shape, chunks, layout.dtype.itemsize, layout.chunks)
        if visits(layout.shape, layout.chunks, blocks) <= TOLERATED_DECODES:
            return blocks
    return plan_blocks(layout.shape, chunks, layout.dtype.itemsize)
