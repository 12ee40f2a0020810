"""The compiled median, and any other rank: by a sorting network, or for large windows by bisection."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dosna_like._base.grid import Array, Shape
from dosna_like._graph.losses import Losses
from dosna_like.ndimage._flat_blocks import FlatBlock, WindowFilter

if TYPE_CHECKING:
    from dosna_like.ndimage._assembler import Value, VectorCode

LARGEST_NETWORK = 128
"""Cells of a window. A larger network takes too long to compile, and gains little."""
_SHORTEST_SPACING = 128  # Cells. Each run of results ends in a vector that is partly wasted.


class RankFilter(WindowFilter):
    """The value that would stand at `rank` if the window were sorted."""

    def __init__(self, *common: Any, rank: int) -> None:
        super().__init__(*common)
        self._rank = rank
        self.cell_bytes += self.itemsize

    def filtered(self, block: FlatBlock, shape: Shape, losses: Losses) -> Array:
        from dosna_like.ndimage._assembler import kernel

        offsets = block.offsets(self.window)
        results, spacing = block, 0
        if len(offsets) > LARGEST_NETWORK:
            run = kernel(_by_bisection, len(offsets), self._rank, cell=self.cell, registers=4)
        else:
            offsets, own, spacing = _paired(offsets, block.strides, shape)
            run = kernel(_by_network, len(offsets) - 2 * own, own, self._rank, cell=self.cell)
            results = FlatBlock(block.array.shape, self.cell) if spacing else block
        run(block.cells, results.cells, offsets, spacing=spacing)
        return results.corner(shape)

    def settings(self) -> object:
        return super().settings(), self._rank


def _paired(offsets: Array, strides: Shape, shape: Shape) -> tuple[Array, int, int]:
    """Join a window with the neighbour that shares the most cells, if that is at least half of them.

    Returns the offsets of the shared cells and then of each window's own; how many each owns; and the step
    to the neighbour. Without one, the last two are 0.
    """
    first = set(offsets.tolist())
    steps = [
        step for step, length in zip(strides, shape, strict=True) if step >= _SHORTEST_SPACING and length > 2
    ]
    spacing = max(steps, key=lambda step: sum(each + step in first for each in first), default=0)
    second = {each + spacing for each in first}
    if not spacing or 2 * len(first & second) < len(first):
        return offsets, 0, 0
    parts = sorted(first & second) + sorted(first - second) + sorted(second - first)
    return np.array(parts, np.int64), len(first - second), spacing


def _by_network(code: "VectorCode", shared: int, own: int, rank: int) -> list["Value"]:
    """Batcher's merge sort, of which LLVM drops the comparisons that do not lead to `rank`.

    With `own` cells, it serves two windows, and sorts the cells that they share only once.
    """
    common, missing = _sorted(code, range(shared), code.constant(0, code.cell))
    below, results = max(0, rank - own), []  # So many shared cells come before the result, whatever the rest.
    for start in (shared, shared + own) if own else (shared,):
        rest, spoilt = _sorted(code, range(start, start + own), missing)
        found = _merged(code, common[below : rank + 1], rest)[rank - below]
        results.append(code.unless_nan(_reordered(code, found, code.cell), spoilt, spoilt))
    return results


def _sorted(code: "VectorCode", taps: range, missing: "Value") -> tuple[list["Value"], "Value"]:
    """The cells as integers, in order; and `missing`, made NaN where one of them is."""
    if len(taps) > 2:
        first, missing = _sorted(code, taps[: len(taps) // 2], missing)
        second, missing = _sorted(code, taps[len(taps) // 2 :], missing)
        return _merged(code, first, second), missing
    cells = [code.load(tap) for tap in taps]
    keys = [_reordered(code, cell, np.dtype(f"i{code.cell.itemsize}")) for cell in cells]
    return _merged(code, keys[:1], keys[1:]), code.unless_nan(
        missing, cells[0], cells[-1]
    ) if cells else missing


def _merged(code: "VectorCode", a: list["Value"], b: list["Value"]) -> list["Value"]:
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return [code.minimum(*a, *b), code.maximum(*a, *b)]
    (first, *even), odd = _merged(code, a[::2], b[::2]), _merged(code, a[1::2], b[1::2])
    pairs = (_merged(code, odd[n : n + 1], even[n : n + 1]) for n in range(max(len(odd), len(even))))
    return [first, *(cell for pair in pairs for cell in pair)]


def _reordered(code: "VectorCode", values: "Value", dtype: np.dtype[Any]) -> "Value":
    """Turns float cells into signed integers in the same order, and those back.

    Integers compare faster. They also tell the two zeros apart, so that every network picks the same one.
    """
    if code.cell.kind != "f":
        return values
    builder, signed = code.builder, np.dtype(f"i{dtype.itemsize}")
    bits = builder.bitcast(values, code.vector(signed))
    negative = builder.ashr(bits, code.constant(8 * signed.itemsize - 1, signed))
    flipped = builder.xor(bits, builder.and_(negative, code.constant(np.iinfo(signed).max, signed)))
    return builder.bitcast(flipped, code.vector(dtype))


def _by_bisection(code: "VectorCode", size: int, rank: int) -> "Value":
    """The largest value with at most `rank` cells below it, found a bit at a time from the highest.

    The search is over keys: unsigned integers that are ordered as the values are.
    """
    builder, cell, bits = code.builder, code.cell, 8 * code.cell.itemsize
    unsigned = np.dtype(f"u{cell.itemsize}")
    counter = np.promote_types(unsigned, np.min_scalar_type(size))
    zero, sign = code.constant(0, unsigned), code.constant(1 << bits - 1, unsigned)

    def value_of(key: "Value") -> "Value":
        return key if cell.kind in "ub" else _reordered(code, builder.xor(key, sign), cell)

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
