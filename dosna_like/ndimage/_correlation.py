"""The compiled N-D correlation. It adds SciPy's products in SciPy's order, so it rounds as SciPy does."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dosna_like._base.grid import Array, Shape
from dosna_like._graph.losses import Losses, losses_of
from dosna_like.ndimage._flat_blocks import FlatBlock, WindowFilter

if TYPE_CHECKING:
    from dosna_like.ndimage._assembler import Value, VectorCode

_DOUBLE = np.dtype(np.float64)


class Correlation(WindowFilter):
    """`weights` are those of the window's cells, in C order."""

    def __init__(self, *common: Any, weights: Array) -> None:
        super().__init__(*common)
        self._weights = weights
        self.cell_bytes += 16 + 2 * self.layout.dtype.itemsize

    def filtered(self, block: FlatBlock, shape: Shape, losses: Losses) -> Array:
        dtype = self.layout.dtype.newbyteorder("=")
        sums, too_large = self._sums(block, shape, dtype)
        if not too_large:
            return sums
        exact, _ = self._sums(block, shape, _DOUBLE)
        for kind, example in losses_of(exact, dtype):
            losses.add(kind, example)
        with np.errstate(all="ignore"):  # Only a signed type is sure to wrap a negative float.
            return (exact.astype(np.int64) if dtype.kind == "u" else exact).astype(dtype)

    def _sums(self, block: FlatBlock, shape: Shape, dtype: np.dtype[Any]) -> tuple[Array, bool]:
        """The sums as `dtype`, and whether any may not fit it."""
        from dosna_like.ndimage._assembler import kernel

        run = kernel(_weighted_sum, cell=self.cell, result=dtype, registers=self.cell.itemsize / 2)
        sums = FlatBlock(block.array.shape, dtype)
        return sums.corner(shape), run(block.cells, sums.cells, block.offsets(self.window), self._weights)

    def settings(self) -> object:
        return super().settings(), self._weights.tolist()


def _weighted_sum(code: "VectorCode") -> "Value":
    builder, result = code.builder, code.result
    widen = {"f": builder.fpext, "i": builder.sitofp}.get(code.cell.kind, builder.uitofp)

    def step(tap: "Value", total: "Value") -> "Value":
        return builder.fadd(total, builder.fmul(widen(code.load(tap), total.type), code.weight(tap)))

    total = code.over_window(code.constant(0, _DOUBLE), step)
    if result == _DOUBLE:
        return total
    limits = np.finfo(result) if result.kind == "f" else np.iinfo(result)
    low, high = (code.constant(end, _DOUBLE) for end in (float(limits.min) - 1, float(limits.max) + 1))
    # A NaN fits a float, but no integer.
    compare = builder.fcmp_ordered if result.kind == "f" else builder.fcmp_unordered
    code.report(builder.or_(compare("<=", total, low), compare(">=", total, high)))
    narrow = {"f": builder.fptrunc, "i": builder.fptosi, "u": builder.fptoui}[result.kind]
    return narrow(total, code.vector(result))
