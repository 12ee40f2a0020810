"""The plan of a read by index: what its blocks would compute again and again is computed first."""

import math

from dosna_like._graph.derived import Derived, demands
from dosna_like._graph.views import rechunked
from dosna_like.base.grid import Region, cells, enclosing, extent, grid_shape, middle_part
from dosna_like.storage import Source


def for_reading(source: Source) -> Source:
    """Readers split their work by chunk, so a computed source gets chunks that are worth computing alone."""
    found = rechunked(source, source.read_chunks) if isinstance(source, Derived) else source
    if isinstance(found, Derived):
        found.read_chunks = found.layout.chunks
    return found


def read_first(source: Source, region: Region, memory: int) -> tuple[Source, Region] | None:
    """The step nearest to the result that is worth holding for a read by chunks, and the part to hold."""
    shape, chunks = source.layout.shape, source.layout.chunks
    count = math.prod(grid_shape(extent(enclosing(region, chunks, shape)), chunks))
    if count < 3 or not isinstance(source, Derived) or source.depth < 2:
        return None
    block = middle_part(region, chunks, shape)
    for one, whole in zip(*(demands(source, x, into_views=False) for x in (block, region)), strict=True):
        node = one.node
        if not (isinstance(node, Derived) and node.computes) or len(whole.boxes) != 1:
            continue
        if not node.local:  # Its `needs` may name only some of what it reads.
            return None
        fits = cells(whole.boxes[0]) * node.layout.dtype.itemsize <= memory
        if fits and node is not source and count * one.effort() > node.tolerated * whole.effort():
            return node, whole.boxes[0]
    return None
