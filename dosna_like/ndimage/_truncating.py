"""Separable filters with an integer result, which SciPy truncates after each pass."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from dosna_like._graph.derived import placed
from dosna_like.base.grid import Array, Region
from dosna_like.ndimage._block_filter import BlockFilter, Kernel
from dosna_like.ndimage._calls import Input, is_exact
from dosna_like.ndimage._separable import AxisPass, Passes, Separable, Work, halo_of
from dosna_like.ndimage._windows import Window, border_of
from dosna_like.storage import Layout, Source

FEWEST_CELLS = 1 << 22
"""SciPy is done with a smaller array before a kernel is loaded."""
LONGEST = 1000
"""Weights in a pass."""


def is_compiled(input: Input) -> bool:
    """Whether the size and the types of a call suit the kernels."""
    given, dtype = input.source.layout.dtype, input.result_type(np.dtype(np.float32))
    if given.kind not in "iu" or dtype.kind not in "iu" or math.prod(input.shape) < FEWEST_CELLS:
        return False
    return dtype.itemsize <= 4 and dtype.isnative and np.can_cast(given, dtype)


def truncating(input: Input, layout: Layout, passes: Sequence[AxisPass], kernel: Kernel | None) -> Source:
    """The compiled filter if it serves the call, and else SciPy's."""
    halo, weights = halo_of(passes, input.ndim), [each.weights for each in passes]
    cval = border_of(input, Window(halo))
    suits = is_compiled(input) and layout.dtype.kind in "iu" and is_exact(cval, layout.dtype)
    if suits and 0 < max(map(len, weights), default=0) <= LONGEST:
        return _Truncating(input, layout, passes, kernel, cval)
    return BlockFilter(input, halo, kernel, weights, layout)


class _Truncating(BlockFilter):
    """A block in which a value does not fit is left to SciPy, whose way of wrapping it is the answer."""

    smallest_block = Separable.smallest_block

    def __init__(
        self, input: Input, layout: Layout, passes: Sequence[AxisPass], kernel: Kernel | None, cval: float
    ) -> None:
        super().__init__(input, halo_of(passes, input.ndim), kernel, [x.weights for x in passes], layout)
        weights = np.concatenate([np.ones(len(x.weights)) if x.is_mean else x.weights for x in passes])
        with np.errstate(all="ignore"):  # An estimate that is infinite is in doubt.
            singles = weights.astype(np.float32)
        self._passes = Passes(passes, layout.dtype, cval, singles, weights, list(map(_form, passes)))

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        if _rounds_as_scipy():
            values = (work := Work(self, self._passes, inputs[0], region)).result()
            if not work.overflowed:
                return placed(values, out)
        return super().compute(region, inputs, out)


def _form(each: AxisPass) -> tuple[int, int, bool]:
    symmetry, divisor = _symmetry(each.weights), len(each.weights) if each.is_mean else 1
    # Sums with whole weights are whole too, so an estimate would leave each in doubt.
    return symmetry, divisor, divisor == 1 and all(each.weights >= 0) and any(each.weights % 1)


def _symmetry(weights: Array) -> int:
    """1 or -1 if SciPy takes the weights on both sides of the centre to be equal or opposite, and else 0."""
    half = len(weights) // 2
    for sign in (1, -1) if len(weights) % 2 else ():
        if not (abs(weights[:half] - sign * weights[:half:-1]) > np.finfo(float).eps).any():
            return sign
    return 0


@functools.cache
def _rounds_as_scipy() -> bool:
    """Whether this build of SciPy sums as the kernels do. Compilers for some processors fuse its products."""
    from scipy import ndimage

    rows = np.random.default_rng(0).integers(0, 1000, (256, 5)).astype(float)
    (a, b, c, d, e), (u, v, w) = rows.T, np.sqrt([2, 3, 5])
    expected = {
        (u, v, w, v, u): c * w + (a + e) * u + (b + d) * v,
        (u, v, w, -v, -u): c * w + (a - e) * u + (b - d) * v,
        (u, v, w, u, v): e * v + a * u + b * v + c * w + d * u,
    }
    means = ndimage.uniform_filter1d(rows, 3)[:, 3] == (c + d + e) / 3
    return all(np.all(ndimage.correlate1d(rows, x)[:, 2] == sums) for x, sums in expected.items()) and all(
        means
    )


def scipys_gaussian(sigma: float, order: int, radius: int) -> Array:
    """The very weights with which it convolves: its answer to a single cell."""
    from scipy import ndimage

    cell = np.zeros(2 * radius + 1)
    cell[radius] = 1
    return np.asarray(ndimage.gaussian_filter1d(cell, sigma, order=order, mode="constant", radius=radius))
