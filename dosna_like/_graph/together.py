"""Several results as one source, so that a pass computes what they share once for each block."""

import math
from collections.abc import Sequence
from typing import Any

from dosna_like._graph.derived import Derived, Need, Parts
from dosna_like.base.grid import Array, Region, Shape
from dosna_like.storage import Source


class Together(Derived):
    """Its inputs have one shape. For a block, it gives the list of their values."""

    local, tolerated = True, math.inf

    def __init__(self, sources: Sequence[Source]) -> None:
        distinct = list(dict.fromkeys(sources))
        super().__init__(distinct, sources[0].layout)
        self._places = list(map(distinct.index, sources))

    def needs(self, region: Region) -> list[Need]:
        return [(number, region) for number in range(len(self.inputs))]

    def parts(self, region: Region, inputs: Sequence[Source], chunks: Shape | None) -> Parts:
        values = [each.peek(region) for each in inputs]
        listed: Any = [values[place] for place in self._places]
        return [(region, listed)]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        raise TypeError("only a sink takes several results at once")

    def settings(self) -> object:
        return self._places
