"""Filters with an N-D window: SciPy's arguments for one, and the sources that a compiled kernel computes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset.arguments import DEEPEST_HALO, integer, per_axis
from dosna_like._graph.conversions import note_losses
from dosna_like._graph.derived import placed
from dosna_like._graph.halo import Stencil, fill_outside, read_block
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, Halo, Region, Shape, extent, padded
from dosna_like.ndimage._block_filter import supported
from dosna_like.ndimage._calls import Input, is_exact
from dosna_like.storage import Layout, Source

if TYPE_CHECKING:
    from dosna_like._kernels.windows import FlatBlock

LARGE_WINDOW = 128  # Cells.
_LONGEST_WINDOW = 2 * DEEPEST_HALO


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

    @property
    def origin(self) -> list[int]:
        """SciPy's."""
        return [before - (before + 1 + after) // 2 for before, after in self.halo]

    @property
    def offsets(self) -> Array:
        """A row for each of its cells, in C order."""
        cells = np.argwhere(np.ones(self.shape, bool) if self.footprint is None else self.footprint)
        return np.asarray(cells - np.array([before for before, _ in self.halo], np.int64))

    def mirrored(self) -> "Window":
        footprint = None if self.footprint is None else np.flip(self.footprint)
        return Window(tuple((after, before) for before, after in self.halo), footprint)

    def dwarfs(self, shape: Shape) -> bool:
        """Whether it is large, and so much wider than the data that a kernel would work mostly on padding."""
        plane = shape[1:]
        return self.size > LARGE_WINDOW and math.prod(padded(plane, self.halo[1:])) > 32 * math.prod(plane)

    def table_bytes(self, input: Input) -> int:
        """SciPy lists the offsets of the cells, once for each way that the window can cross an edge."""
        sides = zip(self.shape, input.shape, input.modes, strict=True)
        crossings = math.prod(min(reach, n) if mode == "constant" else reach for reach, n, mode in sides)
        if (nbytes := 8 * self.size * crossings) > MIB:
            host.check_memory(input.verb, nbytes, f"a window of {self.shape}", "choose a smaller window")
        return nbytes

    def block(self, shape: Shape, dtype: np.dtype[Any]) -> "FlatBlock":
        """Room for a kernel to make results of this shape."""
        from dosna_like._kernels.windows import FlatBlock

        return FlatBlock(shape, dtype, self.shape, self.footprint)


def window_length(size: Any, least: int) -> int:
    length = integer(size, "size", least)
    if length > _LONGEST_WINDOW:
        raise ValueError(
            f"a window of {length:,} cells along one axis is too long: the limit is {_LONGEST_WINDOW:,}; "
            "pass a smaller size=, or reduce the whole axis with ds.mean, ds.min or ds.max"
        )
    return length


def as_footprint(cells: Any, what: str) -> Array:
    footprint = np.array(cells, bool)
    if not footprint.any():
        raise ValueError(f"{what} has no true cell, so every window would be empty")
    return footprint


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """Return a cell and its neighbours in `rank` dimensions, as bool with length 3 on each axis. Independent.

    A step to a neighbour goes along up to `connectivity` axes at once.
    """
    steps = abs(np.indices((3,) * max(0, integer(rank, "rank"))) - 1).sum(axis=0)
    return np.asarray(steps <= max(1, connectivity))


def window_of(
    input: Input, size: Any, footprint: Array | None = None, separable: bool = False, mirrored: bool = False
) -> Window:
    """A box of `size`, with the call's `axes` and `origin`. It is `mirrored` for a dilation.

    SciPy pairs unsorted `axes` with the lengths and the origins only for a `separable` box.
    """
    ndim, axes, origin = input.ndim, input.axes, input.arguments["origin"]
    lengths = [window_length(length, 1) for length in per_axis(size, len(axes), "the window's shape")]
    origins = [integer(each, "origin") for each in input.each("origin")]
    if mirrored:
        origins = [-shift - (length + 1) % 2 for shift, length in zip(origins, lengths, strict=True)]
        footprint = None if footprint is None else np.flip(footprint)
    sizes = dict(zip(axes if separable else sorted(axes), lengths, strict=True))
    shifts = dict(zip(axes if separable or len(axes) < ndim else range(ndim), origins, strict=True))
    halo = []
    for axis in range(ndim):
        length = sizes.get(axis, 1)
        before = 0 if separable and length == 1 else length // 2 + shifts.get(axis, 0)
        if not 0 <= before < length:
            raise ValueError(
                f"origin={origin} lies outside the window, whose length on axis {axis} is {length}"
            )
        halo.append((before, length - 1 - before))
    box = Window(tuple(halo))
    solid = footprint is None or footprint.all()
    return box if solid else box._replace(footprint=np.reshape(np.asarray(footprint), box.shape))


def border_of(input: Input, window: Window) -> Any:
    """`cval`, or 0 if the window never meets it."""
    return input.arguments["cval"] if input.meets_cval(window.halo) else 0


class WindowFilter(Stencil):
    """Reads a block in a type that holds `cval`, and has a kernel filter it with one `setting`."""

    def __init__(self, input: Input, layout: Layout, window: Window, cval: Any, setting: Any) -> None:
        super().__init__([input.source], layout, window.halo, input.modes)
        own = input.source.layout.dtype
        self._window, self._cval, self._setting = window, cval, setting
        self._cell = supported(own) if is_exact(cval, supported(own)) else np.dtype(np.float64)
        self.itemsize = self._cell.itemsize
        self.cell_bytes = self._spare_bytes() + (0 if self._cell == own else own.itemsize)

    def _spare_bytes(self) -> int:
        return self.itemsize

    @abstractmethod
    def _filtered(self, block: "FlatBlock") -> Array: ...

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        source, halo, block = inputs[0], self.halo, self._window.block(extent(region), self._cell)
        if source.layout.dtype == self._cell:
            read_block(source, region, halo, self.modes, block.array)
        else:
            with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
                block.array[...] = read_block(source, region, halo, self.modes)
        if (read := self.halo_that_is_read(region)) != halo:
            fill_outside(block.array, halo, read, self._cval)
        return placed(self._filtered(block).astype(self.layout.dtype, copy=False), out)

    def settings(self) -> object:
        return describe([self._window, self.modes, self._cval]), np.asarray(self._setting).tolist()


class RankFilter(WindowFilter):
    """The setting is the rank."""

    def _filtered(self, block: "FlatBlock") -> Array:
        rank = self._setting
        return block.extremes(rank > 0) if rank in (0, self._window.size - 1) else block.ranks(rank)


class Correlation(WindowFilter):
    """The setting has the weights of the window's cells, in C order."""

    def _spare_bytes(self) -> int:
        return 16 + 2 * self.layout.dtype.itemsize

    def _filtered(self, block: "FlatBlock") -> Array:
        dtype = self.layout.dtype.newbyteorder("=")
        sums, too_large = block.sums(self._setting, dtype)
        if not too_large:
            return sums
        exact, _ = block.sums(self._setting, np.dtype(np.float64))
        note_losses(exact, dtype)
        with np.errstate(all="ignore"):  # Only a signed type is sure to wrap a negative float.
            return (exact.astype(np.int64) if dtype.kind == "u" else exact).astype(dtype)
