"""What interpolation reads under SciPy's modes: a spline's coefficients, and the cells around a range."""

import math
from collections.abc import Sequence

import numpy as np

from dosna_like._graph.derived import derived_layout
from dosna_like._graph.elementwise import Elementwise, Operation
from dosna_like._graph.halo import source_index
from dosna_like._graph.shaping import extended
from dosna_like.base.grid import Array
from dosna_like.ndimage._separable import AxisPass, Separable
from dosna_like.storage import Source

CELL_MODES = {
    "constant": "mirror",
    "grid-constant": "constant",
    "nearest": "nearest",
    "mirror": "mirror",
    "reflect": "reflect",
    "wrap": "mirror",
    "grid-wrap": "wrap",
}
"""A mode first brings a coordinate back to its axis. A cell next to it that still lies beyond the axis is
then found as a filter finds it in this second mode."""
RADIUS = 28
_WEIGHTS = math.sqrt(3) * (math.sqrt(3) - 2) ** abs(np.arange(-RADIUS, RADIUS + 1))
_PADDED_WITH = {"nearest": "nearest", "grid-constant": "constant"}
_FILTER_MODES = {"nearest": "reflect", "reflect": "reflect", "grid-wrap": "wrap"}


def runs_around(low: float, high: float, length: int, order: int, mode: str) -> list[range]:
    """The cells for interpolating between two coordinates: in one run, or in two if they wrap around.

    A run may reach a few cells beyond the axis. There is none if all results are `cval`.
    """
    first, last = math.floor(low), math.floor(high)
    if mode == "constant" and (high < 0 or low > length - 1):
        return []
    if mode == "constant":
        spans = [(max(first, 0), min(last, length - 1))]
    elif mode in ("grid-constant", "nearest"):  # Further out, nothing changes.
        spans = [(min(max(first, -3), length - 1), max(min(last, length + 1), 0))]
    elif low >= 0 and high <= length - 1:
        spans = [(first, last)]
    else:  # A coordinate may come back up to a cell beyond the axis.
        spans = [(a - 1, b + 1) for a, b in _folded(first - 1, last + 2, length, mode)]
    return [range(a - order // 2, b + order // 2 + 2) for a, b in spans]


def _folded(first: int, last: int, length: int, mode: str) -> list[tuple[int, int]]:
    """The least and greatest cell of each run that the mode brings these cells back to."""
    step = length - 1 if mode in ("mirror", "wrap") else length  # From one turn or jump to the next.
    if last - first >= step:
        return [(0, length - 1)]
    crosses = first // step != last // step
    if mode.endswith("wrap"):
        return [(0, last % step), (first % step, length - 1)] if crosses else [(first % step, last % step)]
    ends = [source_index(first, length, mode), source_index(last, length, mode)]
    ends += [last // step % 2 * (length - 1)] * crosses
    return [(min(ends), max(ends))]


def padding_for(mode: str) -> int:
    """In the modes that do not repeat the data, SciPy first adds so many cells at each end."""
    return 12 if mode in _PADDED_WITH else 0


def coefficients(source: Source, axes: Sequence[int], mode: str, cval: complex) -> Source:
    """Those of the cubic spline through a source's cells along these axes, each with its padding.

    SciPy finds them by a recursion over whole lines. Its response to one cell falls below double precision
    within `RADIUS` cells, so an ordinary separable filter gives the same, and gives it for any blocks.
    """
    like = source.layout
    if like.dtype.kind == "c":
        parts = [
            coefficients(Elementwise(Operation(part, part.__name__), [source]), axes, mode, part(cval))
            for part in (np.real, np.imag)
        ]
        return Elementwise(Operation(_joined, "complex"), parts)
    if padding := padding_for(mode):
        value = np.pad(np.zeros(0, like.dtype), 1, constant_values=cval if mode == "grid-constant" else 0)
        widths = tuple((padding * (axis in axes),) * 2 for axis in range(len(like.shape)))
        source = extended(source, widths, _PADDED_WITH[mode], [value] * len(widths))
    shape, boundary = source.layout.shape, _FILTER_MODES.get(mode, "mirror")
    passes = [AxisPass(axis, _WEIGHTS, RADIUS) for axis in axes if shape[axis] > 1]
    layout = derived_layout(like, shape, np.dtype(float), like.chunks)
    return Separable(source, layout, passes, [boundary] * len(shape), 0.0) if passes else source


def _joined(real: Array, imaginary: Array) -> Array:
    values = np.array(real, complex)
    values.imag = imaginary
    return values
