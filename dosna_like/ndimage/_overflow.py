"""Noticing results that do not fit their type, which SciPy wraps or makes infinite without a word."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._base.grid import Array
from dosna_like._graph.losses import Losses, holds, losses_of


class Overflow(NamedTuple):
    """Compares a block's result with one in double precision, unless its input shows that it must fit."""

    kernels: Sequence[Array]
    """The weights of each of SciPy's passes. A filter that only selects values has none."""
    cvals: Sequence[complex]
    """The constant beyond the edges, if there is one."""
    losses: Losses

    @np.errstate(all="ignore")
    def checked(self, run: Callable[[np.dtype[Any]], Array], block: Array, dtype: np.dtype[Any]) -> Array:
        """`run(dtype)`, which filters `block`."""
        wide = np.promote_types(dtype, np.float64)
        if dtype == wide or self._must_fit(block, dtype):
            return run(dtype)
        exact = run(wide)
        found = list(losses_of(exact, dtype))
        for kind, example in found:
            self.losses.add(kind, example)
        if found or dtype.kind not in "iu":
            return run(dtype)
        if len(self.kernels) == 1:  # SciPy would only truncate these same sums.
            return exact.astype(dtype)
        result = run(dtype)
        if (abs(exact - result) > self._truncation()).any():
            self.losses.add(f"Values between the filter's passes do not fit {dtype}; pass a wider dtype=.")
        return result

    def _must_fit(self, block: Array, dtype: np.dtype[Any]) -> bool:
        """False may be a false alarm."""
        if dtype.kind in "fc":
            if not self.kernels and np.can_cast(block.dtype, dtype) and not any(self.cvals):
                return True
            largest = max([float(np.fmax.reduce(abs(block), None)), *map(abs, self.cvals)])
            return largest * math.prod(map(_gain, self.kernels)) <= float(np.finfo(dtype).max)
        ends = np.array([block.min(), block.max(), *self.cvals], np.float64)
        if dtype.kind == "b":
            return not np.isnan(ends).any()
        for kernel in self.kernels or [np.ones(1)]:
            up, down = kernel[kernel > 0].sum(), kernel[kernel < 0].sum()
            sums = np.array([up * ends.min() + down * ends.max(), up * ends.max() + down * ends.min()])
            if not all(holds(dtype, each * (1 + 1e-12)) for each in sums):  # The margin is for rounding.
                return False
            ends = np.array([*np.trunc(sums), *self.cvals])
        return True

    def _truncation(self) -> float:
        """How far from the exact result it leads that each pass truncates its own."""
        error = 1.0
        for kernel in self.kernels[1:]:
            error = error * _gain(kernel) + 1
        return error


def _gain(kernel: Array) -> float:
    return float(abs(kernel).sum())
