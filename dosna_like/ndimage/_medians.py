"""The compiled median, and any other rank: by a sorting network, or for large windows by bisection."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dosna_like._grid import Array, Shape
from dosna_like._sources.losses import Losses
from dosna_like.ndimage._windows import FlatBlock, WindowFilter

if TYPE_CHECKING:
    from dosna_like.ndimage._assembler import Value, VectorCode

LARGEST_NETWORK = 128
"""Cells of a window. A larger network takes too long to compile, and gains little."""


class RankFilter(WindowFilter):
    """The value that would stand at `rank` if the window were sorted."""

    def __init__(self, *common: Any, rank: int) -> None:
        super().__init__(*common)
        self._rank = rank

    def filtered(self, block: FlatBlock, shape: Shape, losses: Losses) -> Array:
        from dosna_like.ndimage._assembler import kernel

        size = self.window.size
        if size <= LARGEST_NETWORK:
            run = kernel(_by_network, size, self._rank, cell=self.cell)
        else:
            run = kernel(_by_bisection, size, self._rank, cell=self.cell, registers=4)
        run(block.cells, block.cells, block.offsets(self.window))
        return block.corner(shape)

    def settings(self) -> object:
        return super().settings(), self._rank


def _by_network(code: "VectorCode", size: int, rank: int) -> "Value":
    """Batcher's odd-even merge sort. LLVM drops the comparisons that do not lead to `rank`."""
    missing = code.constant(0, code.cell)

    def in_order(taps: range) -> list["Value"]:
        nonlocal missing
        if len(taps) > 2:
            half = len(taps) // 2
            return merged(in_order(taps[:half]), in_order(taps[half:]))
        cells = [code.load(tap) for tap in taps]
        missing = code.unless_nan(missing, cells[0], cells[-1])
        return merged(cells[:1], cells[1:])

    def merged(a: list["Value"], b: list["Value"]) -> list["Value"]:
        if not a or not b:
            return a + b
        if len(a) == len(b) == 1:
            return [code.minimum(*a, *b), code.maximum(*a, *b)]
        (first, *even), odd = merged(a[::2], b[::2]), merged(a[1::2], b[1::2])
        pairs = (merged(odd[n : n + 1], even[n : n + 1]) for n in range(max(len(odd), len(even))))
        return [first, *(cell for pair in pairs for cell in pair)]

    found = in_order(range(size))[rank]
    return code.unless_nan(found, missing, missing)


def _by_bisection(code: "VectorCode", size: int, rank: int) -> "Value":
    """The largest value with at most `rank` cells below it, found a bit at a time from the highest.

    The search is over keys: unsigned integers that are ordered as the values are.
    """
    builder, cell, bits = code.builder, code.cell, 8 * code.cell.itemsize
    unsigned = np.dtype(f"u{cell.itemsize}")
    counter = np.promote_types(unsigned, np.min_scalar_type(size))
    zero, sign = code.constant(0, unsigned), code.constant(1 << bits - 1, unsigned)

    def value_of(key: "Value") -> "Value":
        if cell.kind != "f":
            return builder.xor(key, sign) if cell.kind == "i" else key
        positive = builder.icmp_signed("<", key, zero)
        pattern = builder.select(positive, builder.xor(key, sign), builder.not_(key))
        return builder.bitcast(pattern, code.vector(cell))

    def cells_below(limit: "Value") -> "Value":
        def step(tap: "Value", count: "Value") -> "Value":
            return builder.sub(count, builder.sext(code.less(code.load(tap), limit), count.type))

        return code.over_window(code.constant(0, counter), step)

    def with_bit(number: "Value", key: "Value") -> "Value":
        trial = builder.or_(key, builder.lshr(sign, code.spread(number, unsigned)))
        fits = builder.icmp_unsigned("<=", cells_below(value_of(trial)), code.constant(rank, counter))
        if cell.kind == "f":  # The keys above infinity's are NaNs, which no cell is below.
            highest = int(np.array(np.inf, cell).view(unsigned)) + (1 << bits - 1)
            fits = builder.and_(fits, builder.icmp_unsigned("<=", trial, code.constant(highest, unsigned)))
        return builder.select(fits, trial, key)

    found = value_of(code.repeat(bits, zero, with_bit))
    if cell.kind != "f":
        return found
    return code.over_window(found, lambda tap, value: code.unless_nan(value, code.load(tap), value))
