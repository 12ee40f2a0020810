"""Statistics as partial results of blocks, and the fixed order in which those are merged."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dosna_like.base.grid import Array, Region, Shape, collapsed, cut, grow, whole
from dosna_like.base.spans import c_strides
from dosna_like.storage import Layout

_T = TypeVar("_T")
_STRIP = 1 << 16  # Cells.
MOST_CELLS = 1 << 22
"""Of a block that is reduced in one piece."""
Partial = tuple[Any, ...]
Nodes = dict[tuple[int, int, int], _T]
"""By result, level and place on that level."""


class Statistic(NamedTuple):
    of_block: Callable[[Array, Region], Partial]
    """Keeps the reduced axes, with length 1."""
    merge: Callable[[Partial, Partial], Partial]
    """May change its arguments."""
    result: Callable[[Partial], Array]


class MergeTree(Generic[_T]):
    """For each of some results, merges `count` numbered values in pairs, then those in pairs, and so on.

    The values may come in any order and from any thread, so rounding does not depend on who computed what.
    """

    def __init__(self, count: int, merge: Callable[[_T, _T], _T]) -> None:
        self._count, self._merge, self._lock = count, merge, threading.Lock()
        self.nodes: Nodes[_T] = {}
        """In the end, each result has one."""

    def add(self, result: int, level: int, place: int, value: _T) -> None:
        while 1 << level < self._count:
            if (place ^ 1) << level < self._count:
                with self._lock:
                    if (result, level, place ^ 1) not in self.nodes:
                        self.nodes[result, level, place] = value
                        return
                    other = self.nodes.pop((result, level, place ^ 1))
                value = self._merge(other, value) if place & 1 else self._merge(value, other)
            level, place = level + 1, place >> 1
        self.nodes[result, level, place] = value

    def combine(self, own: Nodes[_T], other: Nodes[_T]) -> Nodes[_T]:
        """The `nodes` of two ranks."""
        self.nodes = own
        for key, value in other.items():
            self.add(*key, value)
        return own


def statistic(name: str, layout: Layout, axes: Shape, skipna: bool, ddof: float = 0) -> Statistic:
    method = _of_any_size(name, layout, axes, skipna, ddof)
    return method._replace(of_block=functools.partial(_in_strips, method.of_block, axes, MOST_CELLS))


def working_bytes(name: str, dtype: np.dtype[Any], skipna: bool, blocks: Shape, axes: Shape) -> int:
    """The most that a statistic needs for its copies of a block's cells."""
    if name in ("var", "std"):
        each = np.result_type(dtype, np.float64).itemsize * (2 if dtype.kind == "c" else 1) + 1
    elif name in ("min", "max", "any", "all") or (name == "sum" and dtype.kind in "biu"):
        each = 0
    else:
        each = (dtype.itemsize + 1) * (1 + skipna + (not dtype.isnative))
    return each * math.prod(_strip(blocks, axes, MOST_CELLS))


def _of_any_size(name: str, layout: Layout, axes: Shape, skipna: bool, ddof: float) -> Statistic:
    dtype = layout.dtype.newbyteorder("=")
    skipna = skipna and dtype.kind in "fc"
    if name in ("sum", "mean"):
        return _total(name, dtype, axes, skipna, math.prod(layout.shape[axis] for axis in axes))
    if name == "prod":
        return _product(dtype, axes, skipna)
    if name in ("var", "std"):
        return _spread(name, dtype, axes, skipna, ddof)
    if name in ("argmin", "argmax"):
        return _place(name == "argmax", layout.shape, axes, skipna)
    low, high = (np.fmin, np.fmax) if skipna else (np.minimum, np.maximum)
    ufunc: Any = {"min": low, "max": high, "any": np.logical_or, "all": np.logical_and}[name]
    return Statistic(
        lambda block, _: (ufunc.reduce(block, axes, keepdims=True),),
        lambda a, b: (ufunc(a[0], b[0]),),
        lambda partial: partial[0],
    )


def widened(dtype: np.dtype[Any], ufunc: np.ufunc = np.add) -> np.dtype[Any]:
    """The type of a partial sum, or of a partial product, which needs a wider range."""
    if dtype.kind in "biu":
        return np.dtype("u8" if dtype.kind == "u" else "i8")
    return np.result_type(dtype, np.longdouble if ufunc is np.multiply else np.float64)


def product(values: Array, axes: Shape, dtype: np.dtype[Any]) -> Array:
    """Finite values give a finite product, so that a zero in an earlier block still makes the whole zero."""
    found = np.asarray(values.prod(axes, dtype, keepdims=True))
    if dtype.kind in "fc" and not np.isfinite(found).all():
        return np.where(np.isfinite(values).all(axes, keepdims=True), np.nan_to_num(found), found)
    return found


def _product(dtype: np.dtype[Any], axes: Shape, skipna: bool) -> Statistic:
    wide = widened(dtype, np.multiply)
    return Statistic(
        lambda block, _: (product(np.where(np.isnan(block), 1, block) if skipna else block, axes, wide),),
        lambda a, b: (product(np.stack([a[0], b[0]]), (0,), wide)[0, ...],),
        lambda partial: partial[0].astype(widened(dtype)),
    )


def _total(name: str, dtype: np.dtype[Any], axes: Shape, skipna: bool, count: int) -> Statistic:
    exact = name == "sum" and dtype.kind in "biu"
    wide = widened(dtype) if exact else np.result_type(dtype, np.float64)

    def of_block(block: Array, region: Region) -> Partial:
        if not exact:  # The order in which NumPy adds depends on the strides and the alignment.
            block = np.require(block, requirements=["C", "A"])
        elif dtype.itemsize <= 2 and axes and 128 <= block.shape[max(axes)] <= 1 << 16:
            # 32 bits hold the sums along one axis, and are twice as quick.
            block = block.sum(max(axes), f"{wide.kind}4", keepdims=True)
        if not skipna:
            return (np.asarray(block.sum(axes, wide, keepdims=True)),)
        valid = ~np.isnan(block)
        sums = np.where(valid, block, 0).sum(axes, wide, keepdims=True), valid.sum(axes, keepdims=True)
        return tuple(map(np.asarray, sums))

    return Statistic(
        of_block,
        lambda a, b: tuple(np.add(x, y, out=x) for x, y in zip(a, b, strict=True)),
        lambda partial: partial[0] if name == "sum" else partial[0] / (partial[1] if skipna else count),
    )


def _spread(name: str, dtype: np.dtype[Any], axes: Shape, skipna: bool, ddof: float) -> Statistic:
    """Counts, means and sums of squared deviations, merged by the formula of Chan, Golub and LeVeque."""
    wide = np.result_type(dtype, np.float64)

    def of_strip(block: Array, region: Region) -> Partial:
        values = block.astype(wide, "C")
        count: Any = math.prod(block.shape[axis] for axis in axes)
        if skipna:
            missing = np.isnan(values)
            values[missing] = 0
            count = count - missing.sum(axes, keepdims=True)
        mean = values.sum(axes, keepdims=True) / np.maximum(count, 1)
        values -= mean
        if skipna:
            values[missing] = 0
        squares = abs(values) ** 2 if wide.kind == "c" else np.square(values, out=values)
        return count, mean, squares.sum(axes, keepdims=True)

    def of_block(block: Array, region: Region) -> Partial:
        if block.size <= _STRIP or skipna:
            return _in_strips(of_strip, axes, _STRIP, block, region)
        from dosna_like._kernels import moments

        if (axis := moments.suited_axis(block, axes)) is None:
            return _in_strips(of_strip, axes, _STRIP, block, region)
        means, squares = moments.along(block, axis)
        if math.prod(block.shape[each] for each in axes) == (length := block.shape[axis]):
            return length, means, squares
        count, mean, between = of_strip(means, region)
        return count * length, mean, squares.sum(axes, keepdims=True) + length * between

    def merge(a: Partial, b: Partial) -> Partial:
        count, mean, squares = a
        step = b[1] - mean
        pull = step * (b[0] / np.maximum(count + b[0], 1))
        squares += b[2] + (step * count * pull.conj()).real
        mean += pull
        return count + b[0], mean, squares

    def result(partial: Partial) -> Array:
        variance = partial[2] / np.maximum(partial[0] - ddof, 0)
        if skipna:
            variance = np.where(partial[0] > ddof, variance, np.nan)
        return np.asarray(np.sqrt(variance) if name == "std" else variance)

    return Statistic(of_block, merge, result)


def _strip(shape: Shape, axes: Shape, cells: int) -> Shape:
    """A block of more than so many cells is taken in parts, which have all of `axes`."""
    if math.prod(shape) <= cells:
        return shape
    kept = [axis for axis in reversed(range(len(shape))) if axis not in axes]
    unit = collapsed(shape, kept)
    return grow(unit, shape, max(min(cells, MOST_CELLS // 4), 256 * math.prod(unit)), kept)


def _in_strips(
    of_strip: Callable[[Array, Region], Partial], axes: Shape, cells: int, block: Array, region: Region
) -> Partial:
    """The partial result of a block, from parts that need less memory, or that stay in cache."""
    if (tile := _strip(block.shape, axes, cells)) == block.shape:
        return of_strip(block, region)
    shape, totals = collapsed(block.shape, axes), list[Any]()
    for strip in cut(whole(block.shape), tile):
        sides = zip(strip, region, strict=True)
        found = of_strip(block[strip], tuple(slice(a.start + b.start, a.stop + b.start) for a, b in sides))
        totals = totals or [np.empty(shape, x.dtype) if np.ndim(x) else x for x in found]
        for total, values in zip(totals, found, strict=True):
            if np.ndim(values):
                total[strip] = values
    return tuple(totals)


def _place(largest: bool, shape: Shape, axes: Shape, skipna: bool) -> Statistic:
    """The first extreme along one axis or in C order: its value, its place, and whether all else was NaN."""
    find = np.argmax if largest else np.argmin
    axis = axes[0] if len(axes) == 1 else None

    def of_block(block: Array, region: Region) -> Partial:
        missing = np.isnan(block) if skipna else np.zeros((1,) * block.ndim, bool)
        block = np.where(missing, -np.inf if largest else np.inf, block) if skipna else block
        found = find(block, axis, keepdims=True)
        if axis is not None:
            value, place = np.take_along_axis(block, found, axis), found + region[axis].start
        else:
            cell = np.unravel_index(found.item(), block.shape)
            sides = zip(cell, region, c_strides(shape, 1), strict=True)
            number = sum((index + part.start) * step for index, part, step in sides)
            value, place = np.full(found.shape, block[cell]), np.full(found.shape, number, np.intp)
        return value, place, missing.all(axes, keepdims=True)

    def merge(a: Partial, b: Partial) -> Partial:
        values = np.where(a[1] < b[1], [a[0], b[0]], [b[0], a[0]])
        second = find(values, 0) == 1
        places = np.where(second, np.maximum(a[1], b[1]), np.minimum(a[1], b[1]))
        return np.where(second, values[1], values[0]), places, a[2] & b[2]

    def result(partial: Partial) -> Array:
        if partial[2].any():
            raise ValueError("there is no extreme where all values are NaN")
        return np.asarray(partial[1])

    return Statistic(of_block, merge, result)


class Quantiles(NamedTuple):
    """NumPy's default percentiles, or its median, which differs for infinite values."""

    fractions: Array
    dtype: np.dtype[Any]
    is_median: bool

    def places(self, count: Any) -> tuple[Array, Array]:
        """Where each one's neighbours lie among so many sorted values. The fractions are the last axis."""
        last = np.maximum(np.asarray(count)[..., None] - 1, 0)
        exact = last * self.fractions.ravel()
        below = np.minimum(np.floor(exact).astype(np.int64), last)
        return below, np.minimum(below + (exact > below if self.is_median else 1), last)

    @np.errstate(all="ignore")
    def between(self, low: Array, high: Array, count: Any) -> Array:
        low, high = low.astype(np.float64), high.astype(np.float64)
        if self.is_median:
            return np.asarray(np.where(low == high, low, (low + high) / 2), self.dtype)
        weight = (np.asarray(count)[..., None] - 1) * self.fractions.ravel() - self.places(count)[0]
        step = high - low
        return np.asarray(np.where(weight < 0.5, low + step * weight, high - step * (1 - weight)), self.dtype)
