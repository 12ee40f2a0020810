"""The coefficients of the cubic spline through a source's cells.

SciPy finds them by a recursion over whole lines. Its response to one cell falls below double precision
within 28 cells, so an ordinary separable filter gives the same, and gives it for any blocks.
"""

import math
from collections.abc import Sequence

import numpy as np

from dosna_like._graph.derived import derived_layout
from dosna_like._graph.elementwise import Elementwise, Operation
from dosna_like._graph.shaping import extended
from dosna_like.base.grid import Array
from dosna_like.ndimage._separable import AxisPass, Separable
from dosna_like.storage import Source

RADIUS = 28
_WEIGHTS = math.sqrt(3) * (math.sqrt(3) - 2) ** abs(np.arange(-RADIUS, RADIUS + 1))
_PADDED_WITH = {"nearest": "nearest", "grid-constant": "constant"}
_FILTER_MODES = {"nearest": "reflect", "reflect": "reflect", "grid-wrap": "wrap"}


def padding_for(mode: str) -> int:
    """In the modes that do not repeat the data, SciPy first adds so many cells at each end."""
    return 12 if mode in _PADDED_WITH else 0


def coefficients(source: Source, axes: Sequence[int], mode: str, cval: complex) -> Source:
    """Along these axes, each with its padding."""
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
    passes = [AxisPass(axis, _WEIGHTS, RADIUS, boundary) for axis in axes if shape[axis] > 1]
    layout = derived_layout(like, shape, np.dtype(float), like.chunks)
    return Separable(source, layout, passes, [boundary] * len(shape), 0.0) if passes else source


def _joined(real: Array, imaginary: Array) -> Array:
    values = np.array(real, complex)
    values.imag = imaginary
    return values
