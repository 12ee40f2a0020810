"""Filters that a function of arrays computes, on blocks with enough halo to give the whole array's answer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset.arguments import HaloLike, as_halo
from dosna_like._dataset.writing import Options
from dosna_like._graph.conversions import as_type, holds, note_loss, note_losses
from dosna_like._graph.derived import placed
from dosna_like._graph.halo import Stencil, core, read_block
from dosna_like.base.grid import Array, Region, at
from dosna_like.ndimage._calls import Input
from dosna_like.storage import Layout, Source

Kernel: TypeAlias = Callable[..., Array]


class BlockFilter(Stencil):
    """`kernel(block, output=dtype, **input.arguments)`, which by default is SciPy's function of that name.

    The result's type defaults to the kernel's own. A linear filter names the `weights` of each of its passes,
    so that an overflow is noticed; any other is taken to stay within the range of its input. `table_bytes`
    is the memory that SciPy needs for a window.
    """

    def __init__(
        self,
        input: Input,
        halo: HaloLike,
        kernel: Kernel | None = None,
        weights: Sequence[Array] = (),
        layout: Layout | None = None,
        table_bytes: int = 0,
    ) -> None:
        if not {"mode", "cval"} <= input.arguments.keys():
            raise TypeError(f"{input.verb} needs the parameters mode and cval, for the edges of the array")
        layout = layout or input.result_layout(natural_type(input, kernel))
        super().__init__([input.source], layout, as_halo(halo, input.ndim, "constant"), input.modes)
        self._run = functools.partial(_filtered, input.verb, kernel, input.arguments)
        self._weights, self._table_bytes = weights, table_bytes
        self.cell_bytes += 2 * layout.dtype.itemsize
        self._settings = input.verb, describe(input.arguments)
        self._cvals = [input.arguments["cval"]] if input.meets_cval(self.halo) else []

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        # The kernel adds a constant border itself, as the block's type may not hold `cval`.
        depth, dtype = self.halo_that_is_read(region), self.layout.dtype
        block = read_block(inputs[0], region, depth, self.modes)
        block = block.astype(supported(block.dtype), copy=False)
        values = self._checked(block, core(region, depth), supported(dtype))
        return placed(as_type(values, dtype), out)

    @np.errstate(all="ignore")
    def _checked(self, block: Array, part: Region, dtype: np.dtype[Any]) -> Array:
        """SciPy wraps what does not fit, or makes it infinite, without a word.

        So the result is compared with one in double precision, unless the input shows that it must fit.
        """
        wide = np.promote_types(dtype, np.float64)
        if dtype == wide or self._must_fit(block, dtype):
            return at(self._run(block, dtype), part)
        exact = at(self._run(block, wide), part)
        truncated = not note_losses(exact, dtype) and dtype.kind in "iu"
        if truncated and len(self._weights) == 1:  # SciPy would only truncate these same sums.
            return exact.astype(dtype)
        result, error = at(self._run(block, dtype), part), 1.0
        for weights in self._weights[1:]:  # Each pass truncates its own result.
            error = error * _gain(weights) + 1
        if truncated and (abs(exact - result) > error).any():
            note_loss(f"Values between the filter's passes do not fit {dtype}; pass a wider dtype=.")
        return result

    def _must_fit(self, block: Array, dtype: np.dtype[Any]) -> bool:
        """False may be a false alarm."""
        if dtype.kind in "fc":
            if not self._weights and np.can_cast(block.dtype, dtype) and not any(self._cvals):
                return True
            largest = max([float(np.fmax.reduce(abs(block), None)), *map(abs, self._cvals)])
            return largest * math.prod(map(_gain, self._weights)) <= float(np.finfo(dtype).max)
        ends = np.array([block.min(), block.max(), *self._cvals], np.float64)
        if dtype.kind == "b":
            return not np.isnan(ends).any()
        for weights in self._weights or [np.ones(1)]:
            up, down = weights[weights > 0].sum(), weights[weights < 0].sum()
            sums = np.array([up * ends.min() + down * ends.max(), up * ends.max() + down * ends.min()])
            if not all(holds(dtype, each * (1 + 1e-12)) for each in sums):  # The margin is for rounding.
                return False
            ends = np.array([*np.trunc(sums), *self._cvals])
        return True

    def work_bytes(self, region: Region) -> int:
        return super().work_bytes(region) + self._table_bytes

    def settings(self) -> object:
        return self._settings


def _filtered(verb: str, kernel: Kernel | None, arguments: Options, block: Array, dtype: Any) -> Array:
    from scipy import ndimage

    values = np.asarray((kernel or getattr(ndimage, verb))(block, output=dtype, **arguments))
    if values.shape != block.shape:
        raise ValueError(f"the kernel of {verb} gave shape {values.shape} for a block of {block.shape}")
    return values


def natural_type(input: Input, kernel: Kernel | None) -> np.dtype[Any]:
    """Found on a single cell, which also makes the kernel check the arguments before any work is done."""
    cell = np.zeros((1,) * input.ndim, supported(own := input.source.layout.dtype))
    found = _filtered(input.verb, kernel, input.arguments, cell, None).dtype
    return own.newbyteorder("=") if found == cell.dtype else found


def supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values of `dtype` are filtered."""
    return np.dtype(np.float32) if dtype.char == "e" else dtype.newbyteorder("=")


def _gain(weights: Array) -> float:
    return float(abs(weights).sum())
