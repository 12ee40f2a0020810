"""Binary erosion and dilation, with all their iterations done on one block."""

from collections.abc import Iterator, Sequence

import numpy as np

from dosna_like._base.grid import Array, Region, at, extent, padded, relative, whole
from dosna_like._comm.wire import describe
from dosna_like._graph.derived import Need, placed
from dosna_like._graph.halo import core, fill_outside, inside
from dosna_like._graph.losses import Losses
from dosna_like._graph.stencil import Stencil
from dosna_like.ndimage._extremes import take_extremes
from dosna_like.ndimage._flat_blocks import FlatBlock, Window
from dosna_like.storage import Layout, Source


class BinaryMorphology(Stencil):
    """Sets a cell if any cell of its window is set (`dilates`), or else if all are, `iterations` times.

    Only cells where `mask` is true change. `border` is the value beyond the edges.
    """

    def __init__(
        self,
        source: Source,
        mask: Source | None,
        layout: Layout,
        window: Window,
        dilates: bool,
        iterations: int,
        border: bool,
    ) -> None:
        halo = tuple(
            (min(iterations * before, length), min(iterations * after, length))
            for (before, after), length in zip(window.halo, layout.shape, strict=True)
        )
        super().__init__(source, layout, halo, ["constant"] * len(halo))
        if mask is not None:
            self._connect([source, mask])
        self._window, self._dilates, self._iterations, self._border = window, dilates, iterations, border
        self.cell_bytes = 5

    def needs(self, region: Region) -> Iterator[Need]:
        return ((position, self._surroundings(region)) for position in range(len(self.inputs)))

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        if not all(extent(region)):
            return self._room(region, out)
        around, halo = self._surroundings(region), self._window.halo
        state, *masks = (each.peek(around).astype(bool) for each in inputs)
        block = FlatBlock(padded(state.shape, halo), np.dtype(bool))
        # The border is wrong where the array goes on, but the error spreads only as far as the halo is deep.
        for remaining in reversed(range(self._iterations)):
            at(block.array, core(whole(state.shape), halo))[...] = state
            fill_outside(block.array, halo, ((0, 0),) * len(halo), self._border)
            take_extremes(block, self._window, self._dilates)
            changes = block.corner(state.shape) ^ state
            for mask in masks:
                changes &= mask
            state ^= changes
            if remaining and not changes.any():
                break
        return placed(at(state, relative(region, around)).astype(self.layout.dtype, copy=False), out)

    def _surroundings(self, region: Region) -> Region:
        depths = inside(region, self.halo, self.layout.shape)
        return tuple(
            slice(part.start - a, part.stop + b) for part, (a, b) in zip(region, depths, strict=True)
        )

    def settings(self) -> object:
        return describe([self._window, self._dilates, self._iterations, self._border])
