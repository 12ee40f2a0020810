"""The compiled minimum and maximum."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dosna_like._base.grid import Array, Shape
from dosna_like._graph.losses import Losses
from dosna_like.ndimage._flat_blocks import FlatBlock, Window, WindowFilter

if TYPE_CHECKING:
    from dosna_like.ndimage._assembler import Value, VectorCode

_TAPS = 8  # In one pass along an axis.


class ExtremeFilter(WindowFilter):
    """The maximum if `largest`, and otherwise the minimum."""

    def __init__(self, *common: Any, largest: bool) -> None:
        super().__init__(*common)
        self._largest = largest

    def filtered(self, block: FlatBlock, shape: Shape, losses: Losses) -> Array:
        take_extremes(block, self.window, self._largest)
        return block.corner(shape)

    def settings(self) -> object:
        return super().settings(), self._largest


def take_extremes(block: FlatBlock, window: Window, largest: bool) -> None:
    """Replace each cell by the extreme of the window whose first corner it is."""
    from dosna_like.ndimage._assembler import kernel

    cells = block.cells
    run = kernel(_extreme, largest, cell=cells.dtype, registers=4)
    passes = _box_passes(window.shape, block.strides) if window.footprint is None else [block.offsets(window)]
    for offsets in passes:
        run(cells, cells, offsets)
        cells = cells[: len(cells) - offsets[-1]]


def _box_passes(box: Shape, strides: Shape) -> list[Array]:
    """Each pass joins runs along one axis into runs `_TAPS` times as long. The last ones may overlap."""
    passes = []
    for length, stride in zip(box, strides, strict=True):
        run = 1
        while run < length:
            longer = min(length, _TAPS * run)
            passes.append(np.array([*range(0, longer - run, run), longer - run], np.int64) * stride)
            run = longer
    return passes


def _extreme(code: "VectorCode", largest: bool) -> "Value":
    pick = code.maximum if largest else code.minimum

    def step(tap: "Value", best: "Value") -> "Value":
        cell = code.load(tap)
        return code.unless_nan(pick(best, cell), best, cell)

    return code.over_window(code.load(0), step)
