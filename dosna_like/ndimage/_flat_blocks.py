"""What the compiled filters with an N-D window share.

A block with its halo is treated as one long row, in which a window is a list of offsets from its first
corner. So one loop serves any number of axes, and short rows still fill vectors. The results of windows that
run over the end of a row are meaningless, and are left out afterwards.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._base.grid import Array, Halo, Region, Shape, at, extent, padded, whole
from dosna_like._base.spans import c_strides
from dosna_like._comm.wire import describe
from dosna_like._graph.derived import placed
from dosna_like._graph.halo import fill_outside, inside, read_block
from dosna_like._graph.losses import Losses
from dosna_like._graph.stencil import Stencil
from dosna_like.storage import Layout, Source

SLACK = 256
"""Cells after a block, so that a kernel's last vector may reach beyond it."""


class Window(NamedTuple):
    """A neighbourhood, with an entry for every axis of the data."""

    halo: Halo
    """How far it reaches before and after its cell."""
    footprint: Array | None = None
    """Which cells of that box belong to it, or None for all."""

    @property
    def shape(self) -> Shape:
        return tuple(before + 1 + after for before, after in self.halo)

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.footprint is None else int(np.count_nonzero(self.footprint))

    def mirrored(self) -> "Window":
        footprint = None if self.footprint is None else np.flip(self.footprint)
        return Window(tuple((after, before) for before, after in self.halo), footprint)


class FlatBlock:
    """`array` has the shape, and `cells` is the same memory as one row, followed by `SLACK`."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        size = math.prod(shape)
        raw = np.empty(size + SLACK + 64, dtype)
        self.cells = raw[-raw.ctypes.data % 64 // raw.itemsize :][: size + SLACK]  # It starts a cache line.
        self.cells[size:] = 0
        self.array, self.strides = self.cells[:size].reshape(shape), c_strides(shape, 1)

    def offsets(self, window: Window) -> Array:
        """Of the window's cells, in C order."""
        footprint = np.ones(window.shape, bool) if window.footprint is None else window.footprint
        return np.argwhere(footprint).astype(np.int64) @ np.array(self.strides, np.int64)

    def corner(self, shape: Shape) -> Array:
        """Where a kernel leaves results of this shape."""
        return at(self.array, whole(shape))


class WindowFilter(Stencil):
    """Reads a block as `cell`, which must hold `cval`, and has a kernel filter it."""

    def __init__(
        self,
        source: Source,
        layout: Layout,
        window: Window,
        modes: Sequence[str],
        cval: float,
        cell: np.dtype[Any],
    ) -> None:
        super().__init__(source, layout, window.halo, modes)
        self.window, self.cval, self.cell = window, cval, cell
        self.itemsize = cell.itemsize
        self.cell_bytes = 0 if cell == source.layout.dtype else source.layout.dtype.itemsize

    @abstractmethod
    def filtered(self, block: FlatBlock, shape: Shape, losses: Losses) -> Array:
        """The results, of this shape. The block may be overwritten."""

    def compute(self, region: Region, inputs: Sequence[Source], losses: Losses, out: Array | None) -> Array:
        source, halo, shape = inputs[0], self.halo, extent(region)
        if not all(shape):
            return self._room(region, out)
        block = FlatBlock(padded(shape, halo), self.cell)
        if source.layout.dtype == self.cell:
            read_block(source, region, halo, self.modes, block.array)
        else:
            with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
                block.array[...] = read_block(source, region, halo, self.modes)
        sides = zip(inside(region, halo, self.layout.shape), halo, self.modes, strict=True)
        read = tuple(within if mode == "constant" else full for within, full, mode in sides)
        if read != halo:
            fill_outside(block.array, halo, read, self.cval)
        return placed(self.filtered(block, shape, losses).astype(self.layout.dtype, copy=False), out)

    def settings(self) -> object:
        return describe([self.window, self.modes, self.cval])
