"""Filters that SciPy computes, on blocks with enough halo to make its answer that of the whole array."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._compute.blocks import halo_blocks
from dosna_like._compute.engine import Recipe
from dosna_like._compute.halo import core, inside, read_block
from dosna_like._grid import Array, Halo, Region, Shape, at
from dosna_like._ranks.wire import describe
from dosna_like.storage import Source

Filter = Callable[[Array, Any], Array]
"""Takes a block, and SciPy's `output` type or None."""

_RANKING = ("median_filter", "minimum_filter", "maximum_filter")


def scipy_filter(name: str, arguments: Mapping[str, Any]) -> Filter:
    def run(block: Array, dtype: Any) -> Array:
        from scipy import ndimage

        missing = np.isnan(block) if name in _RANKING and block.dtype.kind == "f" else np.False_
        if not missing.any():
            return np.asarray(getattr(ndimage, name)(block, output=dtype, **arguments))
        # A NaN would upset the order that SciPy keeps along a line, and so spoil other windows too.
        result = run(np.where(missing, 0, block), dtype)
        if result.dtype.kind == "f":
            result[ndimage.maximum_filter(missing, **{**arguments, "cval": 0})] = np.nan
        return result

    return run


def result_type(run: Filter, source: Source) -> np.dtype[Any]:
    """Found on a single cell, which also makes SciPy check the arguments before any work is done."""
    layout = source.layout
    found = run(np.zeros((1,) * len(layout.shape), _supported(layout.dtype)), None).dtype
    return layout.dtype.newbyteorder("=") if found == _supported(layout.dtype) else found


def recipe(
    source: Source,
    run: Filter,
    halo: Halo,
    modes: Sequence[str],
    dtype: np.dtype[Any],
    chunks: Shape,
    settings: object,
) -> Recipe:
    shape = source.layout.shape

    def compute(region: Region, inputs: Sequence[Source]) -> Array:
        # SciPy adds a constant border itself, as the block's type may not hold `cval`.
        within = inside(region, halo, shape)
        depth = tuple(a if mode == "constant" else b for a, b, mode in zip(within, halo, modes, strict=True))
        block = read_block(inputs[0], region, depth, modes)
        return at(
            run(block.astype(_supported(block.dtype), copy=False), _supported(dtype)), core(region, depth)
        )

    blocks = halo_blocks(shape, chunks, source.layout.dtype.itemsize, halo)
    return Recipe(blocks, compute, [source], halo, describe(settings), 2 * dtype.itemsize)


def _supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype.char == "e" else dtype.newbyteorder("=")
