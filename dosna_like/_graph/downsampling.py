"""Shrinking by whole factors: each window of cells becomes one cell."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import derived_layout
from dosna_like._graph.piecewise import Piecewise
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, Shape, at, cells, cells_along, clip, grid_shape, grow
from dosna_like.storage import Source

METHODS = ("mean", "sum", "min", "max", "mode", "first")

_SHORT_AXIS = 8  # Of a window. Longer ones are folded in half until they are this short.
_SMALL_WINDOW = 32  # Up to this many cells, comparing all pairs finds the mode faster than sorting.


class Downsampled(Piecewise):
    """`downsampled` on the whole of a source. It keeps the source's chunks, unless others are given."""

    def __init__(self, source: Source, factors: Shape, method: str, chunks: Shape | None = None) -> None:
        like = source.layout
        self.factors, self.method = factors, method
        shape, window = grid_shape(like.shape, factors), clip(factors, like.shape)
        dtype = downsampled_type(like.dtype, method)
        room = planning.SMALLEST // (math.prod(window) * like.dtype.itemsize)
        # A piece takes whole chunks of the input, if that leaves it small.
        unit = clip([n // math.gcd(n, factor) for n, factor in zip(like.chunks, factors, strict=True)], shape)
        smallest = grow(unit if math.prod(unit) <= 4 * room else (1,) * len(shape), shape, room)
        layout = derived_layout(like, shape, dtype, chunks or clip(like.chunks, shape))
        super().__init__(source, layout, smallest)

    def reads(self, piece: Region) -> list[Region]:
        return [tuple(map(cells_along, piece, self.factors, self.inputs[0].layout.shape))]

    def fill(self, piece: Region, source: Source, out: Array) -> None:
        downsampled(source.peek(self.reads(piece)[0]), self.factors, self.method, out)

    def work_bytes(self, region: Region) -> int:
        cell_bytes = 2 * self.inputs[0].layout.dtype.itemsize + 12 * (self.method == "mode")
        return cell_bytes * cells(self.reads(self.typical_piece(region))[0])

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """A cell lies in the middle of its window, unless it is the window's first."""
        centred, sides = self.method != "first", zip(inputs[0], self.factors, strict=True)
        return [axis.resampled(centred * (n - 1) / 2, n) for axis, n in sides]

    def settings(self) -> object:
        return self.factors, self.method


def downsampled_type(dtype: np.dtype[Any], method: str) -> np.dtype[Any]:
    """The type of the result. Raises TypeError if the method is not defined for the input's."""
    if method != "first" and dtype.kind not in ("biufc" if method in ("mean", "sum") else "biuf"):
        raise TypeError(f"downsampling by {method!r} is not defined for the type {dtype}; 'first' takes any")
    return np.zeros(1, dtype).sum(keepdims=True).dtype if method == "sum" else dtype.newbyteorder("=")


def downsampled(block: Array, factors: Shape, method: str, out: Array | None = None) -> Array:
    """A cell for each window of `factors` cells, in `out` or a new array. An edge window may be smaller.

    No value depends on the block's shape, so blocks that start at multiples of `factors` can be joined.
    """
    if out is None:
        out = np.empty(grid_shape(block.shape, factors), downsampled_type(block.dtype, method))
    if method == "first" or not block.ndim:
        out[...] = at(block, tuple(slice(None, None, factor) for factor in factors))
        return out
    for sides in itertools.product(*map(_even_parts, block.shape, factors)):
        origin, place, window = zip(*sides, strict=True)
        with np.errstate(all="ignore"):
            out[place] = _reduced(block[origin], window, method)
    return out


def _even_parts(length: int, factor: int) -> list[tuple[slice, slice, int]]:
    """The whole windows of an axis, and then the rest: their cells, their results, and their length."""
    count, rest = divmod(length, factor)
    whole = slice(0, length - rest), slice(0, count), factor
    edge = slice(length - rest, length), slice(count, count + 1), rest
    return [whole] * bool(count) + [edge] * bool(rest)


def _reduced(block: Array, window: Shape, method: str) -> Array:
    """For a block of whole windows."""
    dtype, count = block.dtype.newbyteorder("="), math.prod(window)
    if count == 1:
        return block
    if method == "mode":
        return _mode(block, window)
    if method in ("min", "max"):
        return _folded(np.minimum if method == "min" else np.maximum, block, window, dtype)
    if method == "mean" and dtype.kind in "biu":
        return _rounded_mean(block, window)
    sums = _folded(np.add, block, window, _sum_type(dtype, count))
    return sums if method == "sum" else np.divide(sums, count, out=sums)


def _sum_type(dtype: np.dtype[Any], count: int) -> np.dtype[Any]:
    """For integers, the narrowest that holds the sum of so many, since that is the fastest."""
    if dtype.kind in "fc":
        return np.promote_types(dtype, np.float32)
    bits = 8 * dtype.itemsize + count.bit_length()
    return np.dtype(f"{'i' if dtype.kind == 'i' else 'u'}{2 if bits <= 16 else 4 if bits <= 32 else 8}")


def _folded(combine: np.ufunc, block: Array, window: Shape, dtype: np.dtype[Any]) -> Array:
    """Combine the cells of each window, in an order that depends only on the window's shape."""
    for axis in (axis for axis, length in enumerate(window) if length > 1):
        split = block.reshape(*block.shape[:axis], -1, window[axis], *block.shape[axis + 1 :])
        layers = np.moveaxis(split, axis + 1, 0)
        while len(layers) > _SHORT_AXIS:
            half, odd = divmod(len(layers), 2)
            last, layers = layers[-1], combine(layers[:half], layers[half : 2 * half], dtype=dtype)
            if odd:
                combine(layers[0], last, out=layers[0])
        block = combine(layers[0], layers[1], dtype=dtype)
        for layer in layers[2:]:
            combine(block, layer, out=block)
    return block


def _rounded_mean(block: Array, window: Shape) -> Array:
    """Exact, with halves rounded to even."""
    count = math.prod(window)
    dtype = _sum_type(block.dtype, count)
    if 8 * block.itemsize + count.bit_length() <= 64:
        sums = _folded(np.add, block, window, dtype)
        means = sums // count
    else:  # The sums may wrap, but they still give the right remainders below.
        parts = np.divmod(block, dtype.type(count))
        quotients, remainders = (_folded(np.add, each, window, dtype) for each in parts)
        means, sums = quotients + remainders // count, quotients * count + remainders
    sums -= means * count
    means += 2 * sums + (means & 1) > count
    return means


def _mode(block: Array, window: Shape) -> Array:
    """The most frequent value, or the smallest of several. NaN counts as one value, the largest."""
    shape, count = grid_shape(block.shape, window), math.prod(window)
    if count <= _SMALL_WINDOW and block.dtype.kind != "f":
        starts = itertools.product(*map(range, window))
        layers = [block[tuple(map(slice, start, block.shape, window))].copy() for start in starts]
        return _mode_of_layers(layers)
    split = block.reshape([length for pair in zip(shape, window, strict=True) for length in pair])
    moved = split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2))
    lines = moved.astype(block.dtype.newbyteorder("="), "C").reshape(-1, count)
    lines.sort()
    places = np.arange(count, dtype=np.min_scalar_type(count))
    run_starts = np.zeros(lines.shape, places.dtype)
    run_starts[:, 1:] = places[1:] * ((lines[:, 1:] != lines[:, :-1]) & (lines[:, :-1] == lines[:, :-1]))
    longest = (places - np.maximum.accumulate(run_starts, axis=1)).argmax(axis=1)
    modes: Array = lines[np.arange(len(lines)), longest]
    return modes.reshape(shape)


def _mode_of_layers(layers: list[Array]) -> Array:
    """A value has its full count in the last layer that holds it."""
    modes, most = layers[0].copy(), np.zeros(layers[0].shape, np.uint8)
    for number, layer in enumerate(layers[1:], 1):
        repeats = np.zeros_like(most)
        for earlier in layers[:number]:
            repeats += (layer == earlier).view(np.uint8)
        np.copyto(modes, layer, where=repeats + (layer < modes) > most)
        np.maximum(most, repeats, out=most)
    return modes
