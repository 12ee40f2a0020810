"""Steps in which a cell depends on its neighbours, with no padding: differences, and sliding windows."""

import functools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dosna_like._comm.wire import describe
from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Derived, Need, derived_layout, placed
from dosna_like._graph.elementwise import astype
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, Shape, at, cells, clip, cut, grow, relative, whole, with_axis
from dosna_like.storage import Source

_IN_CACHE = 1 << 18  # Bytes.


class _Neighbours(Derived):
    """`kernel(block, part)`, for the `part` of an axis that reaches so far around a region.

    Its result starts where the block does. It is shorter by `lost`, and the part is so much longer.
    """

    local, overlaps, tolerated = True, True, 2.5

    def __init__(
        self,
        source: Source,
        dtype: np.dtype[Any],
        kernel: functools.partial[Array],
        axis: int,
        reach: int = 0,
        lost: int = 0,
    ) -> None:
        like, self._kernel, self._axis, self._reach, self._lost = source.layout, kernel, axis, reach, lost
        shape = with_axis(like.shape, axis, max(0, like.shape[axis] - lost))
        super().__init__([source], derived_layout(like, shape, dtype, clip(like.chunks, shape)))
        self.decodes, self.cell_bytes = True, 2 * dtype.itemsize

    def _box(self, region: Region) -> Region:
        part, length = region[self._axis], self.inputs[0].layout.shape[self._axis]
        box = slice(max(0, part.start - self._reach), min(length, part.stop + self._reach + self._lost))
        return with_axis(region, self._axis, box)

    def needs(self, region: Region) -> list[Need]:
        return [(0, self._box(region))]

    def work_bytes(self, region: Region) -> int:
        return self.cell_bytes * cells(self._box(region))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        box = self._box(region)
        return placed(at(self._kernel(inputs[0].peek(box), box[self._axis]), relative(region, box)), out)

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [x.resampled(self._lost / 2 * (axis == self._axis), 1) for axis, x in enumerate(inputs[0])]

    def settings(self) -> object:
        return self._kernel.func.__name__, describe([getattr(x, "__name__", x) for x in self._kernel.args])


def differences(source: Source, axis: int, count: int) -> Source:
    dtype = np.diff(np.zeros(0, source.layout.dtype)).dtype
    return _Neighbours(source, dtype, functools.partial(_differences, axis, count), axis, lost=count)


def _differences(axis: int, count: int, block: Array, part: slice) -> Array:
    return np.diff(block, count, axis)


def gradient(source: Source, axis: int, spacing: Any, edge_order: int) -> Source:
    """`spacing` is a number, or the coordinates of the cells."""
    shape = source.layout.shape
    if shape[axis] <= edge_order:
        raise ValueError(
            f"a gradient with edge_order={edge_order} needs more cells along axis {axis} of {shape}"
        )
    if np.ndim(spacing) and spacing.shape != (shape[axis],):
        raise ValueError(f"coordinates of shape {spacing.shape} do not fit axis {axis} of {shape}")
    if np.ndim(spacing):
        steps = np.diff(spacing := spacing.astype(np.result_type(spacing, 1.0)))
        spacing = steps[0] if steps.min() == steps.max() else spacing
    dtype = np.gradient(np.zeros(3, source.layout.dtype)).dtype
    return _Neighbours(
        source, dtype, functools.partial(_gradient, axis, spacing, edge_order), axis, edge_order
    )


def _gradient(axis: int, spacing: Any, edge_order: Any, block: Array, part: slice) -> Array:
    if not np.ndim(spacing):
        return np.asarray(np.gradient(block, spacing, axis=axis, edge_order=edge_order))
    # NumPy would take another formula for a block whose own coordinates are even.
    rows, places = np.moveaxis(block, axis, 0), spacing[part]
    first, last = (
        np.gradient(rows[end], places[end], axis=0, edge_order=edge_order) for end in np.s_[:3, -3:]
    )
    steps = np.diff(places).reshape(-1, *[1] * (block.ndim - 1))
    a, b = steps[:-1], steps[1:]
    inner = -b / (a * (a + b)) * rows[:-2] + (b - a) / (a * b) * rows[1:-1] + a / (b * (a + b)) * rows[2:]
    return np.moveaxis(np.concatenate([first[:1], inner, last[-1:]], dtype=first.dtype), 0, axis)


class Windows(Derived):
    """As `sliding_window_view`: the window along each of `axes` is a new last axis."""

    local, overlaps, tolerated = True, True, math.inf  # Keeping it would store each cell many times.

    def __init__(self, source: Source, sizes: Shape, axes: Shape) -> None:
        like, self.sizes, self.axes = source.layout, sizes, axes
        shape = list(like.shape)
        for axis, size in zip(axes, sizes, strict=True):
            if size < 0 or size > shape[axis]:
                raise ValueError(f"a window of {size} cells does not fit along axis {axis} of {like.shape}")
            shape[axis] -= size - 1
        chunks = clip((*like.chunks, *sizes), (*shape, *sizes))
        chunks = grow((1,) * len(chunks), chunks, 4 * planning.SMALLEST // like.dtype.itemsize)
        super().__init__([source], derived_layout(like, (*shape, *sizes), like.dtype, chunks))
        self.decodes = source.decodes

    def needs(self, region: Region) -> list[Need]:
        box = region[: len(region) - len(self.axes)]
        for axis, part in zip(self.axes, region[len(box) :], strict=True):
            box = with_axis(box, axis, slice(box[axis].start + part.start, box[axis].stop + part.stop - 1))
        return [(0, box)]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        sizes = [part.stop - part.start for part in region[len(region) - len(self.axes) :]]
        return placed(sliding_window_view(inputs[0].peek(self.needs(region)[0][1]), sizes, self.axes), out)

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        found = list(inputs[0])
        for axis, size in zip(self.axes, self.sizes, strict=True):
            found[axis] = found[axis].resampled((size - 1) / 2, 1)
        return found + [Dimension()] * len(self.axes)

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        return inputs[0]

    def settings(self) -> object:
        return self.sizes, self.axes

    def reduced(self, ufunc: np.ufunc, dtype: np.dtype[Any]) -> Source:
        """Over all the axes of the window, in steps that grow with the logarithm of its size."""
        source = self.inputs[0]
        counts = source.layout.dtype == bool and ufunc is np.add
        own = np.min_scalar_type(math.prod(self.sizes)) if counts else dtype
        for axis, size in zip(self.axes, self.sizes, strict=True):
            kernel = functools.partial(_in_windows, ufunc, own, axis, size)
            source = _Neighbours(source, own, kernel, axis, lost=size - 1)
        return astype(source, dtype)


@np.errstate(all="ignore")
def _in_windows(
    ufunc: Callable[..., Array], dtype: np.dtype[Any], axis: int, size: int, block: Array, part: slice
) -> Array:
    """Joins neighbours into pairs, those into fours, and so on. A window is some of these in a row."""
    result = np.empty(with_axis(block.shape, axis, count := block.shape[axis] - size + 1), dtype)
    rows, out = np.moveaxis(block, axis, 0), np.moveaxis(result, axis, 0)
    tile = grow(
        with_axis((1,) * block.ndim, axis, block.shape[axis]), block.shape, _IN_CACHE // dtype.itemsize
    )
    for strip in cut(whole(rows.shape), (tile[axis], *tile[:axis], *tile[axis + 1 :])):
        groups, done = rows[strip].astype(dtype), 0
        total = groups[:0]
        for width in (1 << bit for bit in range(size.bit_length())):
            if width > 1:
                groups = ufunc(groups[: -(width // 2)], groups[width // 2 :])
            if size & width:
                total = ufunc(total, groups[done : done + count]) if done else groups[:count]
                done += width
        out[(slice(None), *strip[1:])] = total
    return result
