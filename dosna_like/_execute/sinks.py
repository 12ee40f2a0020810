"""Where the blocks of a stage go."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dosna_like._graph.derived import Parts
from dosna_like.base.grid import Array, Region, Shape
from dosna_like.storage import Draft


class Sink(ABC):
    """Takes blocks in any order, on any rank and thread. It copies what it keeps."""

    chunks: Shape | None = None
    """If set, a block may come as these chunks instead."""
    cell_bytes = 0
    block_bytes = 0
    """Its working memory for a block: so much for each cell, and so much more."""

    @abstractmethod
    def write(self, region: Region, values: Array) -> None: ...

    def write_parts(self, parts: Parts) -> None:
        for region, values in parts:
            self.write(region, values)


class DraftSink(Sink):
    def __init__(self, draft: Draft) -> None:
        self._draft, self.chunks, self.cell_bytes = draft, draft.layout.chunks, draft.layout.dtype.itemsize

    def write(self, region: Region, values: Array) -> None:
        self._draft.write(region, values)

    def write_parts(self, parts: Parts) -> None:
        (self._draft.write_chunks if len(parts) > 1 else super().write_parts)(parts)


class Collector(Sink):
    """Keeps this rank's blocks."""

    def __init__(self) -> None:
        self.parts: Parts = []

    def write(self, region: Region, values: Array) -> None:
        self.parts.append((region, np.array(values)))


class Sinks(Sink):
    """One for each of the arrays that `Together` gives."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks
        self.cell_bytes = max(sink.cell_bytes for sink in sinks)
        self.block_bytes = sum(sink.block_bytes for sink in sinks)

    def write(self, region: Region, values: Array) -> None:
        for sink, own in zip(self._sinks, values, strict=True):
            sink.write(region, own)
