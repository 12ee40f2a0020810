"""Filters that join the results of others, cell by cell, in the result's type as SciPy does."""

from collections.abc import Sequence

import numpy as np

from dosna_like._graph.conversions import as_type, note_loss
from dosna_like._graph.derived import Derived
from dosna_like.base.grid import Array, Region, Tiling, at, extent, grow
from dosna_like.storage import Layout, Source

_STRIP = 1 << 16  # Cells, which stay in cache.


class Total(Derived):
    """The sum of inputs that have the result's shape. Subclasses join them in other ways."""

    local = True

    def __init__(self, inputs: Sequence[Source], layout: Layout) -> None:
        super().__init__(inputs, layout)
        self.decodes, self.cell_bytes = True, (32 if layout.dtype.kind in "iu" else 2 * layout.dtype.itemsize)

    def work_bytes(self, region: Region) -> int:
        return self.cell_bytes * min(self.effort(region), _STRIP)

    def joined(self, terms: Sequence[Array]) -> Array:
        return sum(terms[1:], terms[0])

    def overflowed(self, terms: Sequence[Array], result: Array) -> bool:
        exact = self.joined([term.astype(np.float64) for term in terms])
        return not np.allclose(exact, result, rtol=1e-9, atol=1)

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        whole_terms, dtype = [each.peek(region) for each in inputs], self.layout.dtype
        out, shape = self._room(region, out), extent(region)
        overflows: list[object] = []
        for strip in Tiling(shape, grow((1,) * len(shape), shape, _STRIP)):
            terms = [at(term, strip) for term in whole_terms]
            with np.errstate(all="ignore", over="call", call=lambda *event: overflows.append(event)):
                result = np.asarray(self.joined(terms))
                if overflows or (result.dtype.kind in "iu" and self.overflowed(terms, result)):
                    note_loss(
                        f"Values in the filter's last step do not fit {result.dtype}; pass a wider dtype=."
                    )
            at(out, strip)[...] = as_type(result, dtype)
        return out

    def settings(self) -> object:
        return None


class Magnitude(Total):
    """The root of the sum of squares."""

    def joined(self, terms: Sequence[Array]) -> Array:
        squares = np.asarray(terms[0] * terms[0])
        for term in terms[1:]:
            squares += term * term
        np.sqrt(squares, out=squares, casting="unsafe")
        return squares


class Difference(Total):
    """The first input less the second. For two of booleans, it is where they differ."""

    def joined(self, terms: Sequence[Array]) -> Array:
        first, second = terms
        return first ^ second if first.dtype == second.dtype == bool else first - second

    def overflowed(self, terms: Sequence[Array], result: Array) -> bool:
        return bool(((terms[0] < terms[1]) != (result < 0)).any())


class Curvature(Total):
    """The first two inputs, less twice the third."""

    def joined(self, terms: Sequence[Array]) -> Array:
        first, second, middle = terms
        return np.asarray(first + second - middle - middle)
