"""Reads by index of computed sources, which hold what their plan says."""

import numpy as np

from dosna_like._graph.arrays import Windowed
from dosna_like._graph.derived import with_replacements
from dosna_like._indexing.read import read_region
from dosna_like._plan.reading import for_reading, read_first
from dosna_like.base.grid import Array, Region, extent
from dosna_like.storage import Source


def ready_to_read(source: Source, region: Region, threads: int, memory: int) -> Source:
    """A source of the same values, whose chunks in this region repeat little work."""
    while found := read_first(source, region, memory // 4):
        node, box = found
        held = _Held(ready_to_read(for_reading(node), box, threads, memory), box, threads)
        source, memory = (
            for_reading(with_replacements([source], {node: held})[0]),
            memory - held.buffer.nbytes,
        )
    return source


class _Held(Windowed):
    def __init__(self, source: Source, box: Region, threads: int) -> None:
        self._source, self.layout, self.box = source, source.layout, box
        self.buffer = np.empty(extent(box), source.layout.dtype)
        read_region(source, box, self.buffer, threads)

    def beyond(self, region: Region) -> Array:
        return self._source.peek(region)
