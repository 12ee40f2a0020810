"""Filters that SciPy computes, on blocks with enough halo to make its answer that of the whole array."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._base.grid import Array, Halo, Region, at, extent, padded
from dosna_like._comm.wire import describe
from dosna_like._graph.derived import placed
from dosna_like._graph.halo import core, inside, read_block
from dosna_like._graph.losses import Losses, losses_of
from dosna_like._graph.stencil import Stencil
from dosna_like.ndimage._overflow import Overflow
from dosna_like.ndimage._ranking import RANKING, ranked
from dosna_like.storage import Layout, Source

Filter = Callable[[Array, Any], Array]
"""Takes a block, and SciPy's `output` type or None."""


def scipy_filter(name: str, arguments: Mapping[str, Any]) -> Filter:
    return functools.partial(ranked if name in RANKING else _plain, name, arguments)


def _plain(name: str, arguments: Mapping[str, Any], block: Array, dtype: Any) -> Array:
    from scipy import ndimage

    return np.asarray(getattr(ndimage, name)(block, output=dtype, **arguments))


def result_type(run: Filter, source: Source) -> np.dtype[Any]:
    """Found on a single cell, which also makes SciPy check the arguments before any work is done."""
    layout = source.layout
    found = run(np.zeros((1,) * len(layout.shape), supported(layout.dtype)), None).dtype
    return layout.dtype.newbyteorder("=") if found == supported(layout.dtype) else found


class ThroughScipy(Stencil):
    """`kernels` has the weights of each pass. `table_bytes` is the memory that SciPy needs for a window."""

    def __init__(
        self,
        source: Source,
        layout: Layout,
        halo: Halo,
        modes: Sequence[str],
        name: str,
        run: Filter,
        arguments: Mapping[str, Any],
        kernels: Sequence[Array],
        table_bytes: int = 0,
    ) -> None:
        super().__init__(source, layout, halo, modes)
        self._run, self._kernels, self._table_bytes = run, kernels, table_bytes
        self._settings, self.cell_bytes = (name, describe(arguments)), 2 * layout.dtype.itemsize
        constant = any(mode == "constant" and any(depth) for mode, depth in zip(modes, halo, strict=True))
        self._cvals = [arguments["cval"]] if constant else []

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        # SciPy adds a constant border itself, as the block's type may not hold `cval`.
        sides = zip(inside(region, self.halo, self.layout.shape), self.halo, self.modes, strict=True)
        depth = tuple(within if mode == "constant" else full for within, full, mode in sides)
        block, dtype = read_block(inputs[0], region, depth, self.modes), self.layout.dtype
        block = block.astype(supported(block.dtype), copy=False)
        values = self._filtered(block, core(region, depth), supported(dtype), losses)
        return placed(values if values.dtype == dtype else losses.converted(values, dtype), out)

    def _filtered(self, block: Array, part: Region, dtype: np.dtype[Any], losses: Losses) -> Array:
        overflow = Overflow(self._kernels, self._cvals, losses)
        return overflow.checked(lambda own: at(self._run(block, own), part), block, dtype)

    def work_bytes(self, region: Region) -> int:
        return super().work_bytes(region) + self._table_bytes

    def settings(self) -> object:
        return self._settings


class NonFlatMorphology(ThroughScipy):
    """SciPy adds a `structure` in the input's own type, where the sums may wrap whatever the result's is."""

    def _filtered(self, block: Array, part: Region, dtype: np.dtype[Any], losses: Losses) -> Array:
        values = at(self._run(block, dtype), part)
        if block.dtype.kind == "f" and np.can_cast(block.dtype, dtype):
            return values
        exact = at(self._run(block.astype(np.float64), None), part)
        for kind, example in losses_of(exact, dtype):
            losses.add(kind, example)
        if block.dtype.kind in "iu" and not np.allclose(values, exact, rtol=1e-6, atol=2):
            losses.add(
                f"Sums with the structure do not fit {block.dtype}; convert the input with astype first."
            )
        return values

    def work_bytes(self, region: Region) -> int:
        return super().work_bytes(region) + 40 * math.prod(padded(extent(region), self.halo))


def supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values of `dtype` are filtered."""
    return np.dtype(np.float32) if dtype.char == "e" else dtype.newbyteorder("=")
