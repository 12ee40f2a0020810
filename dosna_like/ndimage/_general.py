"""Filters that SciPy computes, on blocks with enough halo to make its answer that of the whole array."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._compute.blocks import halo_blocks
from dosna_like._compute.engine import Recipe
from dosna_like._compute.halo import core, inside, read_block
from dosna_like._compute.output import Output
from dosna_like._grid import Array, Halo, Region, at, padded
from dosna_like._ranks.wire import describe
from dosna_like.ndimage._overflow import Overflow
from dosna_like.ndimage._ranking import RANKING, ranked
from dosna_like.storage import Source

Filter = Callable[[Array, Any], Array]
"""Takes a block, and SciPy's `output` type or None."""


def scipy_filter(name: str, arguments: Mapping[str, Any]) -> Filter:
    def run(block: Array, dtype: Any) -> Array:
        from scipy import ndimage

        return np.asarray(getattr(ndimage, name)(block, output=dtype, **arguments))

    return functools.partial(ranked, name, arguments) if name in RANKING else run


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
    output: Output,
    arguments: Mapping[str, Any],
    kernels: Sequence[Array],
    table_bytes: int = 0,
) -> Recipe:
    """`kernels` has the weights of each pass. `table_bytes` is the memory that SciPy needs for a window."""
    shape, dtype = source.layout.shape, output.dtype
    assert dtype is not None
    constant = any(mode == "constant" and any(depth) for mode, depth in zip(modes, halo, strict=True))
    overflow = Overflow(kernels, [arguments["cval"]] if constant else [], output.losses)

    def compute(region: Region, inputs: Sequence[Source]) -> Array:
        # SciPy adds a constant border itself, as the block's type may not hold `cval`.
        within = inside(region, halo, shape)
        depth = tuple(a if mode == "constant" else b for a, b, mode in zip(within, halo, modes, strict=True))
        block = read_block(inputs[0], region, depth, modes)
        block = block.astype(_supported(block.dtype), copy=False)
        return overflow.checked(
            lambda own: at(run(block, own), core(region, depth)), block, _supported(dtype)
        )

    blocks = halo_blocks(shape, output.chunks, source.layout.dtype.itemsize, halo)
    cell_bytes = 2 * dtype.itemsize + table_bytes // math.prod(padded(blocks, halo))
    return Recipe(blocks, compute, [source], halo, describe(arguments), cell_bytes)


def _supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype.char == "e" else dtype.newbyteorder("=")
