"""Choosing block shapes. The choice never depends on the ranks or threads, so neither do results."""

import math

from dosna_like._grid import MIB, Halo, Shape, clip, grow, padded, visits
from dosna_like.storage import Source

SMALLEST = 2 * MIB
"""Below this, the cost of a block is mostly overhead."""
LARGEST = 48 * MIB
TOLERATED_DECODES = 3.0
"""Per chunk. Beyond it, an input is first decoded into a scratch dataset."""

_CHEAP = 1.3


def no_halo(shape: Shape) -> Halo:
    return ((0, 0),) * len(shape)


def plan_blocks(
    shape: Shape,
    unit: Shape,
    itemsize: int,
    grain: Shape | None = None,
    halo: Halo | None = None,
    smallest: int | None = None,
) -> Shape:
    """A multiple of `unit` that reads little twice, from an input that is read in pieces of `grain`."""
    halo = halo or no_halo(shape)
    blocks = grow(unit, shape, (SMALLEST if smallest is None else smallest) // itemsize)
    cost = _rereads(shape, grain, blocks, halo)
    while cost > _CHEAP:
        doubled = (clip((*blocks[:a], 2 * blocks[a], *blocks[a + 1 :]), shape) for a in range(len(shape)))
        options = [
            (_rereads(shape, grain, each, halo), each)
            for each in doubled
            if math.prod(padded(each, halo)) * itemsize
            <= max(LARGEST, 1.25 * math.prod(padded(blocks, halo)))
        ]
        if not options or min(options)[0] > 0.97 * cost:
            break
        cost, blocks = min(options)
    return blocks


def _rereads(shape: Shape, grain: Shape | None, blocks: Shape, halo: Halo) -> float:
    if grain:
        return visits(shape, grain, blocks, halo)
    sides = zip(shape, blocks, halo, strict=True)
    return math.prod(min(n, block + sum(depth)) / block if block < n else 1.0 for n, block, depth in sides)


def halo_blocks(shape: Shape, chunks: Shape, itemsize: int, halo: Halo, smallest: int | None = None) -> Shape:
    """Blocks for a stencil: whole output chunks, unless those are too thin to carry the halo."""
    aligned = plan_blocks(shape, chunks, itemsize, None, halo, smallest)
    cost = _rereads(shape, None, aligned, halo)
    if cost <= 2.5 and math.prod(padded(aligned, halo)) * itemsize <= 4 * LARGEST:
        return aligned
    seed = clip([1 + sum(depth) for depth in halo], shape)
    free = plan_blocks(shape, seed, itemsize, None, halo, smallest)
    # Unaligned blocks pass through a scratch dataset, which costs about as much as reading once more.
    too_large = math.prod(padded(aligned, halo)) > 4 * math.prod(padded(free, halo))
    return free if too_large or _rereads(shape, None, free, halo) + 1.5 < cost else aligned


def copy_blocks(source: Source, chunks: Shape) -> Shape:
    """Blocks of whole output chunks that, memory permitting, hold whole input chunks too."""
    layout = source.layout
    if source.decodes:
        blocks = plan_blocks(layout.shape, chunks, layout.dtype.itemsize, layout.chunks)
        if visits(layout.shape, layout.chunks, blocks) <= TOLERATED_DECODES:
            return blocks
    return plan_blocks(layout.shape, chunks, layout.dtype.itemsize)


def decodes_per_chunk(source: Source, shape: Shape, blocks: Shape, halo: Halo) -> float:
    """For an input that is broadcast to `shape`."""
    layout = source.layout
    lead = len(shape) - len(layout.shape)
    own, chunks = (1,) * lead + layout.shape, (1,) * lead + layout.chunks
    chunks = tuple(chunk if mine == n else n for chunk, mine, n in zip(chunks, own, shape, strict=True))
    return visits(shape, chunks, blocks, halo)
