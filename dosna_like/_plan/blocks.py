"""The blocks that suit a graph. They never depend on the ranks, threads or memory.

A step that can only compute whole tiles, such as a map, has those as its blocks. Within a block, a step may
work in smaller pieces, which it finds by the same search, in `_graph/blocks.py`.
"""

import math
from collections.abc import Callable, Collection, Sequence, Set

from dosna_like._graph import blocks as planning
from dosna_like._graph.blocks import Cost
from dosna_like._graph.blockwise import GROUP, Blockwise
from dosna_like._graph.derived import Derived, computes, graph
from dosna_like._graph.halo import Stencil
from dosna_like._graph.lines import Lines
from dosna_like._graph.piecewise import Piecewise
from dosna_like._graph.reduced import Reduced
from dosna_like._graph.statistics import MOST_CELLS
from dosna_like._graph.views import Cast, View, rechunked
from dosna_like.base.grid import (
    MIB,
    Halo,
    Shape,
    Tiling,
    clip,
    collapsed,
    divides,
    grow,
    halved,
    padded,
    visits,
)
from dosna_like.storage import Layout, Source

TOLERATED_DECODES = 3.0
"""Per chunk. Beyond it, an input is decoded in a stage of its own."""
_MOST_PIECES = 64  # In a block. Larger blocks could leave ranks without work.
_FEWEST_GROUPS = 8192  # So that the ranks stay evenly loaded, and a resumed run repeats little.
_DEPTH = 32  # The cells that a partial result of a reduction stands for.


def blocks_for(source: Source, chunks: Shape) -> Shape:
    """The blocks in which to read all of a source, for a sink that likes multiples of `chunks`."""
    shape, itemsize = source.layout.shape, source.layout.dtype.itemsize
    match source:
        case Cast():
            return blocks_for(source.inputs[0], chunks)
        case View() if source.computes and tuple(map(len, source.picks)) == source.inputs[0].layout.shape:
            asked = dict(zip(source.axes, chunks, strict=True))  # It only reorders.
            found = blocks_for(source.inputs[0], tuple(asked.get(a, 1) for a in range(len(source.picks))))
            return tuple(1 if axis is None else found[axis] for axis in source.axes)
        case Blockwise(reshapes=False):
            return in_groups(source.tile, source)
        case Lines():
            return _in_lines(source, chunks)
        case Derived() if source.tile is not None:
            return source.tile
        case Reduced():
            return planning.spanning(shape, chunks, 1, source.piece)
        case Piecewise():  # Whole chunks, unless those would cut the pieces thin or hold very many of them.
            aligned = planning.spanning(shape, chunks, itemsize, source.piece)
            thin = visits(shape, source.piece, aligned) > TOLERATED_DECODES
            many = math.prod(aligned) > _MOST_PIECES * math.prod(source.piece)
            return source.piece if thin or many else aligned
        case Stencil() if not computes(source.inputs[0]):
            return halo_blocks(shape, chunks, source.itemsize, source.halo, source.smallest_block)
        case Derived(computes=True):
            smallest = max(getattr(node, "smallest_block", None) or 0 for node in graph(source))
            itemsize = max(node.layout.dtype.itemsize for node in graph(source))
            least = (smallest or planning.SMALLEST) // itemsize
            return _cheap_blocks(shape, chunks, least, source.cost, (16,) * len(shape))
    least = multiple_of(chunks, source.layout)
    if source.decodes:  # Memory permitting, a copy takes whole chunks of its input too.
        blocks = planning.spanning(shape, least, itemsize, source.layout.chunks)
        if visits(shape, source.layout.chunks, blocks) <= TOLERATED_DECODES:
            return blocks
    return least


def _in_lines(source: Lines, chunks: Shape) -> Shape:
    """They are widened only if that spares a shuffle."""
    shape, unit = source.layout.shape, source.in_lines(chunks)
    if source.bytes_for(unit) > planning.LARGEST:
        unit = source.layout.chunks
    least = grow(unit, shape, math.prod(source.tile) * ((source.smallest_block or 0) // source.line_bytes))
    wide = planning.widened(shape, least, source.cost)
    return wide if source.cost(wide).repeats <= source.tolerated else least


def for_reading(source: Source) -> Source:
    """Readers split their work by chunk, so a computed source gets chunks that are worth computing alone."""
    found = rechunked(source, source.read_chunks) if isinstance(source, Derived) else source
    if isinstance(found, Derived):
        found.read_chunks = found.layout.chunks
    return found


def in_groups(blocks: Shape, source: Blockwise) -> Shape:
    """Very many tiny blocks of a map are read and written in groups."""
    shape, itemsize = source.layout.shape, max(x.layout.dtype.itemsize for x in (source, *source.inputs))
    size = len(Tiling(shape, blocks)) // _FEWEST_GROUPS * math.prod(blocks)
    return grow(blocks, shape, min(size, GROUP // itemsize))


def multiple_of(unit: Shape, layout: Layout, times: int = 1) -> Shape:
    """One that is so many `times` as large as a block must be to be worth its overhead."""
    return grow(unit, layout.shape, times * planning.SMALLEST // layout.dtype.itemsize)


def own_blocks(source: Source) -> Shape:
    """For a sink that takes any."""
    layout = source.layout
    return blocks_for(source, layout.chunks) if computes(source) else multiple_of(layout.chunks, layout, 4)


def aligned_blocks(source: Source, unit: Shape) -> Shape:
    """For a sink that takes nothing but multiples of `unit`."""
    if computes(source) and divides(unit, blocks := blocks_for(source, unit), source.layout.shape):
        return blocks
    return multiple_of(unit, source.layout, 2)


def scan_blocks(source: Source, axes: Sequence[int] = ()) -> Shape:
    """For a reduction. They are long in `axes` first."""
    layout = source.layout
    order = sorted(range(len(layout.shape)), key=lambda axis: (axis not in axes, -axis))
    blocks = grow(layout.chunks, layout.shape, planning.SMALLEST // 2, order)
    # Merging partial results costs as much as many cells do, so each should stand for many.
    width, along, across = math.prod(collapsed(blocks, axes)), order[: len(axes)], order[len(axes) :]
    blocks = grow(blocks, layout.shape, min(_DEPTH * width, MOST_CELLS), along)
    if any(node.decodes for node in graph(source)):  # Chunks must stay whole, so fewer will do.
        most = min(_DEPTH // 4 * width, 64 * MIB // layout.dtype.itemsize)
        blocks = grow(blocks, layout.shape, most, along)
    elif _DEPTH * width > MOST_CELLS:  # Wide chunks are cut.
        column = grow(collapsed(blocks, across), layout.shape, _DEPTH, along)
        blocks = grow(column, tuple(map(max, column, blocks)), MOST_CELLS, across)
    return blocks_for(source, blocks) if computes(source) else blocks


def map_blocks(like: Layout, whole: Set[int], halo: Halo, output_chunks: Shape = ()) -> Shape:
    """For a user's function: the chunks, but with these axes whole, and large enough to carry the halo."""
    shape, itemsize = like.shape, like.dtype.itemsize

    def with_whole(tile: Shape, lengths: Shape = shape) -> Shape:
        return clip([lengths[axis] if axis in whole else n for axis, n in enumerate(tile)], shape)

    blocks, ones = with_whole(like.chunks), (1,) * len(shape)
    if blocks != like.chunks and math.prod(blocks) * itemsize > planning.LARGEST:
        blocks = grow(with_whole(ones), blocks, 8 * MIB // itemsize)
    if any(map(any, halo)):  # The whole axes count as one large cell.
        cell = math.prod(n for a, n in enumerate(padded(clip(shape, shape), halo)) if a in whole)
        depths = tuple((0, 0) if axis in whole else depth for axis, depth in enumerate(halo))
        unit = with_whole(output_chunks or blocks, ones)
        blocks = with_whole(halo_blocks(with_whole(shape, ones), unit, cell * itemsize, depths))
    return blocks


def halo_blocks(shape: Shape, chunks: Shape, itemsize: int, halo: Halo, smallest: int | None = None) -> Shape:
    """For a stencil: whole output chunks, unless those are too thin to carry the halo."""

    def cost(blocks: Shape) -> Cost:
        sides = zip(shape, blocks, held := padded(blocks, halo), strict=True)
        rereads = math.prod(min(n, read) / block for n, block, read in sides if block < n)
        return Cost(rereads, math.prod(held) * itemsize)

    least = (smallest or planning.SMALLEST) // itemsize
    return _cheap_blocks(shape, chunks, least, cost, tuple(1 + sum(depth) for depth in halo))


def line_blocks(layout: Layout, unit: Shape, axes: Collection[int]) -> Shape:
    """For a step that needs `axes` whole. They are multiples of `unit` if those are not too large."""
    shape, itemsize = layout.shape, layout.dtype.itemsize
    tile = clip([length if axis in axes else unit[axis] for axis, length in enumerate(shape)], shape)
    free = [axis for axis in range(len(tile)) if axis not in axes]
    return multiple_of(halved(tile, planning.LARGEST / itemsize, free), layout)


def label_blocks(shape: Shape, chunks: Shape) -> Shape:
    """Thick blocks cut few components, so they are chosen as if for a halo."""
    smallest = min(max(math.prod(shape) // 16, 4 * MIB), 32 * MIB)
    return halo_blocks(shape, chunks, 4, ((8, 8),) * len(shape), smallest)


def _cheap_blocks(
    shape: Shape, chunks: Shape, least: int, cost: Callable[[Shape], Cost], seed: Shape
) -> Shape:
    """Whole output chunks of about `least` cells, unless blocks that grow from `seed` save work or memory."""
    aligned = planning.widened(shape, grow(chunks, shape, least), cost)
    own = cost(aligned)
    if own.repeats <= 2.5 and own.nbytes <= 4 * planning.LARGEST:
        return aligned
    free = planning.widened(shape, grow(seed, shape, least), cost)
    # Unaligned blocks are shuffled, which costs about as much as reading once more.
    other = cost(free)
    return free if own.nbytes > 4 * other.nbytes or other.repeats + 1.5 < own.repeats else aligned
