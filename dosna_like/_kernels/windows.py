"""Extremes, ranks and weighted sums over an N-D window.

A block with its halo is treated as one long row, in which a window is a list of offsets from its first
corner. So one loop serves any number of axes, and short rows still fill vectors. The results of windows that
run over the end of a row are meaningless, and are left out afterwards.

A median is a sorting network that is pruned to one output, so it is built for its size, through llvmlite, and
kept only in memory. Numba would be one compiler fewer, but it takes three to forty times as long for each
window, and a second more in each process. A median along an axis uses the kernel for large windows, and a
variance has a small one of the same kind.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from dosna_like._kernels.vectors import FEATURES, Memory, Update, Value, Vectors, int64, standalone
from dosna_like.base.grid import Array, Shape, at, whole
from dosna_like.base.spans import c_strides

LARGEST_NETWORK = 128
"""Cells of a window. A larger sorting network takes too long to compile, and gains little."""
_REGISTER = 64 if "+avx512bw" in FEATURES else 32 if "+avx2" in FEATURES else 16  # Bytes.
_SLACK = 256  # Cells after a block, so that the last vector may reach beyond it.
_STRIP = 1 << 20  # Bytes.
_TAPS = 8  # In one pass of an extreme along an axis.
_SHORTEST_SPACING = 128  # Cells. Each run of results ends in a vector that is partly wasted.
_DOUBLE, _FALSE = np.dtype(np.float64), ir.IntType(1)(0)
_compiling = threading.Lock()


class FlatBlock:
    """For results of some `shape`, over the true cells of `footprint`, or else over the whole `box`.

    The caller fills `array` with the block and its halo. Extremes and ranks overwrite it.
    """

    def __init__(self, shape: Shape, dtype: np.dtype[Any], box: Shape, footprint: Array | None) -> None:
        self._shape, self._box, self._footprint = shape, box, footprint
        self._padded = tuple(length + reach - 1 for length, reach in zip(shape, box, strict=True))
        self._strides, self._cells = c_strides(self._padded, 1), self._row(dtype)
        self.array = self._cells[:-_SLACK].reshape(self._padded)

    def extremes(self, largest: bool) -> Array:
        cells, boxed = self._cells, self._footprint is None
        for offsets in _box_passes(self._box, self._strides) if boxed else [self._offsets()]:
            _run((_extreme, largest), 4, cells, cells, offsets)
            cells = cells[: len(cells) - offsets[-1]]
        return self._corner(self._cells)

    def ranks(self, rank: int) -> Array:
        """The value that would stand at `rank` if the window were sorted."""
        cells, offsets = self._cells, self._offsets()
        if len(offsets) > LARGEST_NETWORK:
            _run((_by_bisection, len(offsets), rank), 4, cells, cells, offsets)
            return self._corner(cells)
        offsets, own, spacing = _paired(offsets, self._strides, self._shape)
        results = self._row(cells.dtype) if spacing else cells
        _run((_by_network, len(offsets) - 2 * own, own, rank), 1, cells, results, offsets, spacing=spacing)
        return self._corner(results)

    def sums(self, weights: Array, dtype: np.dtype[Any]) -> tuple[Array, bool]:
        """The weighted sums as `dtype`, and whether any may not fit it. They round as SciPy's do."""
        cells, sums = self._cells, self._row(dtype)
        return self._corner(sums), _run((_sum,), cells.itemsize / 2, cells, sums, self._offsets(), weights)

    def _row(self, dtype: np.dtype[Any]) -> Array:
        size = math.prod(self._padded)
        raw = np.empty(size + _SLACK + 64, dtype)
        row = raw[-raw.ctypes.data % 64 // raw.itemsize :][: size + _SLACK]  # It starts a cache line.
        row[size:] = 0
        return row

    def _corner(self, row: Array) -> Array:
        return at(row[:-_SLACK].reshape(self._padded), whole(self._shape))

    def _offsets(self) -> Array:
        """Of the window's cells, in C order."""
        footprint = np.ones(self._box, bool) if self._footprint is None else self._footprint
        return np.argwhere(footprint).astype(np.int64) @ np.array(self._strides, np.int64)


def column_ranks(rows: Array, ranks: Sequence[int]) -> Array:
    """For each rank, the row that would stand there if each column were sorted; NaN for one that has any.

    A column is a window. They are copied in strips, whose odd width spreads the rows over the cache.
    """
    (count, width), lanes = rows.shape, 4 * _REGISTER // rows.itemsize
    step = min(width, lanes * (_STRIP // (count * 4 * _REGISTER) | 1))
    cells, results = np.zeros(count * step + _SLACK, rows.dtype), np.empty(step + _SLACK, rows.dtype)
    found, offsets = np.empty((len(ranks), width), rows.dtype), np.arange(count) * step
    for start in (min(each, width - step) for each in range(0, width, step)):
        cells[:-_SLACK].reshape(count, step)[...] = rows[:, start : start + step]
        for rank, row in zip(ranks, found, strict=True):
            _run((_by_bisection, count, rank), 4, cells, results, offsets)
            row[start : start + step] = results[:step]
    return found


def _box_passes(box: Shape, strides: Shape) -> list[Array]:
    """Each pass joins runs along one axis into runs `_TAPS` times as long. The last ones may overlap."""
    passes = []
    for length, stride in zip(box, strides, strict=True):
        run = 1
        while run < length:
            longer = min(length, _TAPS * run)
            passes.append(np.array([*range(0, longer - run, run), longer - run], np.int64) * stride)
            run = longer
    return passes


def _paired(offsets: Array, strides: Shape, shape: Shape) -> tuple[Array, int, int]:
    """Join a window with the neighbour that shares the most cells, if that is at least half of them.

    Returns the offsets of the shared cells and then of each window's own; how many each owns; and the step
    to the neighbour. Without one, the last two are 0.
    """
    first = set(offsets.tolist())
    steps = [step for step, n in zip(strides, shape, strict=True) if step >= _SHORTEST_SPACING and n > 2]
    spacing = max(steps, key=lambda step: sum(each + step in first for each in first), default=0)
    second = {each + spacing for each in first}
    if not spacing or 2 * len(first & second) < len(first):
        return offsets, 0, 0
    parts = sorted(first & second) + sorted(first - second) + sorted(second - first)
    return np.array(parts, np.int64), len(first - second), spacing


def _run(recipe: tuple[Any, ...], registers: float, *arrays: Array, spacing: int = 0) -> bool:
    """Set each `results[i]` from `cells[i + offsets]`, in vectors of cells that fill so many `registers`.

    The `arrays` are those three, and the weights of a sum. The cells and the results may be one array, since
    no offset is negative, unless results come in pairs `spacing` apart.
    """
    cells, results, offsets = arrays[:3]
    count, lanes = len(cells) - _SLACK - int(offsets.max()), int(registers * _REGISTER) // cells.itemsize
    assert max(1, spacing) <= count <= len(results) - _SLACK - spacing
    assert offsets.min() >= 0 and lanes <= _SLACK
    with _compiling:
        run = _compiled(tuple(each.dtype for each in arrays), lanes, *recipe)
    return bool(run(arrays, count, spacing or count))


@functools.lru_cache(256)
def _compiled(dtypes: tuple[Any, ...], lanes: int, body: Callable[..., Value], *settings: Hashable) -> Any:
    """`body(code, *settings)` makes a vector of results, or a list of two."""

    def write(builder: Any, arrays: list[Memory], count: Value, spacing: Value) -> Value:
        return _Code(builder, lanes, *arrays).loop(lambda code: body(code, *settings), count, spacing)

    return standalone(write, dtypes, 2)


class _Code(Vectors):
    """Writes the instructions that make vectors of results from the cells of their windows."""

    def __init__(self, builder: Any, lanes: int, *arrays: Memory) -> None:
        super().__init__(builder, lanes)
        self._cells, self._results, self._offsets, *self.further = arrays
        self.cell, self.result, self.alarm = self._cells.dtype, self._results.dtype, _FALSE

    def loop(self, body: Callable[["_Code"], Value], count: Value, spacing: Value) -> Value:
        """Over all results. Gives whether the `alarm` that `body` sets ever held."""
        builder = self.builder

        def vector(place: Value, alarm: Value) -> Value:
            self._corner = self._cells._replace(data=builder.gep(self._cells.data, [place]))
            found = body(self)
            for values in found if isinstance(found, list) else [found]:
                self.store(self._results, place, values)
                place = builder.add(place, spacing)
            return builder.or_(alarm, self.alarm)

        def run(start: Value, alarm: Value) -> Value:
            last = builder.sub(count, spacing)  # The last run overlaps its neighbour.
            start = builder.select(builder.icmp_signed("<", start, last), start, last)
            return self.repeat(builder.add(start, spacing), alarm, vector, start, int64(self.lanes))

        return self.repeat(builder.add(count, spacing), _FALSE, run, step=builder.add(spacing, spacing))

    def tap(self, number: Value) -> Value:
        """One cell of each result's window."""
        return self.load(self._corner, self.item(self._offsets, number))

    def over_window(self, first: Value, step: Update) -> Value:
        return self.repeat(self._offsets.length, first, step)

    def less(self, a: Value, b: Value) -> Value:
        """Compares cells, or signed integers that stand for float cells."""
        if self.cell.kind == "f" and a.type == self.type(self.cell):
            return super().less(a, b)
        return (self.builder.icmp_unsigned if self.cell.kind in "ub" else self.builder.icmp_signed)("<", a, b)

    def unless_nan(self, value: Value, a: Value, b: Value) -> Value:
        """`value`, but NaN where `a` or `b` is."""
        if self.cell.kind != "f":
            return value
        missing = self.builder.fcmp_unordered("uno", a, b)
        return self.builder.select(missing, self.constant(np.nan, self.cell), value)


def _extreme(code: _Code, largest: bool) -> Value:
    def step(tap: Value, best: Value) -> Value:
        cell = code.tap(tap)
        return code.unless_nan((code.maximum if largest else code.minimum)(best, cell), best, cell)

    return code.over_window(code.tap(int64(0)), step)


def _sum(code: _Code) -> Value:
    builder, result, (weights,) = code.builder, code.result, code.further

    def step(tap: Value, total: Value) -> Value:
        cell = code.converted(code.tap(tap), code.cell, _DOUBLE)
        return builder.fadd(total, builder.fmul(cell, code.spread(code.item(weights, tap))))

    total = code.over_window(code.constant(0, _DOUBLE), step)
    if result != _DOUBLE:
        code.alarm = code.any_beyond(total, result)
    return code.converted(total, _DOUBLE, result)


def _by_network(code: _Code, shared: int, own: int, rank: int) -> list[Value]:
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


def _sorted(code: _Code, taps: range, missing: Value) -> tuple[list[Value], Value]:
    """The cells as integers, in order; and `missing`, made NaN where one of them is."""
    if len(taps) > 2:
        first, missing = _sorted(code, taps[: len(taps) // 2], missing)
        second, missing = _sorted(code, taps[len(taps) // 2 :], missing)
        return _merged(code, first, second), missing
    if not (cells := [code.tap(int64(tap)) for tap in taps]):
        return [], missing
    keys = [_reordered(code, cell, np.dtype(f"i{code.cell.itemsize}")) for cell in cells]
    return _merged(code, keys[:1], keys[1:]), code.unless_nan(missing, cells[0], cells[-1])


def _merged(code: _Code, a: list[Value], b: list[Value]) -> list[Value]:
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return [code.minimum(*a, *b), code.maximum(*a, *b)]
    (first, *even), odd = _merged(code, a[::2], b[::2]), _merged(code, a[1::2], b[1::2])
    pairs = (_merged(code, odd[n : n + 1], even[n : n + 1]) for n in range(max(len(odd), len(even))))
    return [first, *(cell for pair in pairs for cell in pair)]


def _reordered(code: _Code, values: Value, dtype: np.dtype[Any]) -> Value:
    """Turns float cells into signed integers in the same order, and those back.

    Integers compare faster. They also tell the two zeros apart, so that every network picks the same one.
    """
    if code.cell.kind != "f":
        return values
    builder, signed = code.builder, np.dtype(f"i{dtype.itemsize}")
    bits = builder.bitcast(values, code.type(signed))
    negative = builder.ashr(bits, code.constant(8 * signed.itemsize - 1, signed))
    flipped = builder.xor(bits, builder.and_(negative, code.constant(np.iinfo(signed).max, signed)))
    return builder.bitcast(flipped, code.type(dtype))


def _by_bisection(code: _Code, size: int, rank: int) -> Value:
    """The largest value with at most `rank` cells below it, found a bit at a time from the highest.

    The search is over keys: unsigned integers that are ordered as the values are.
    """
    builder, cell, bits = code.builder, code.cell, 8 * code.cell.itemsize
    unsigned = np.dtype(f"u{cell.itemsize}")
    counter = np.promote_types(unsigned, np.min_scalar_type(size))
    zero, sign = code.constant(0, unsigned), code.constant(1 << bits - 1, unsigned)

    def value_of(key: Value) -> Value:
        return key if cell.kind in "ub" else _reordered(code, builder.xor(key, sign), cell)

    def cells_below(limit: Value) -> Value:
        def step(tap: Value, count: Value) -> Value:
            return builder.sub(count, builder.sext(code.less(code.tap(tap), limit), count.type))

        return code.over_window(code.constant(0, counter), step)

    def with_bit(number: Value, key: Value) -> Value:
        trial = builder.or_(key, builder.lshr(sign, code.spread(builder.trunc(number, sign.type.element))))
        fits = builder.icmp_unsigned("<=", cells_below(value_of(trial)), code.constant(rank, counter))
        if cell.kind == "f":  # The keys above infinity's are NaNs, which no cell is below.
            highest = int(np.array(np.inf, cell).view(unsigned)) + (1 << bits - 1)
            fits = builder.and_(fits, builder.icmp_unsigned("<=", trial, code.constant(highest, unsigned)))
        return builder.select(fits, trial, key)

    found = value_of(code.repeat(int64(bits), zero, with_bit))
    if cell.kind != "f":
        return found
    return code.over_window(found, lambda tap, value: code.unless_nan(value, code.tap(tap), value))
