"""Filters with an N-D window: SciPy's arguments for one, and the sources that a compiled kernel computes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset.arguments import integer, per_axis
from dosna_like._graph.conversions import exact_scalar, note_losses
from dosna_like._graph.derived import placed
from dosna_like._graph.halo import fill_outside, read_block
from dosna_like._graph.stencil import Stencil
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, Halo, Region, Shape, extent, padded, size_text
from dosna_like.ndimage._arguments import as_axes, window_length
from dosna_like.ndimage._block_filter import halo_that_is_read, meets_cval, modes_of, supported
from dosna_like.ndimage._calls import Input
from dosna_like.storage import Layout, Source

if TYPE_CHECKING:
    from dosna_like._kernels.windows import FlatBlock

LARGE_WINDOW = 128  # Cells.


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

    def mirrored(self) -> "Window":
        footprint = None if self.footprint is None else np.flip(self.footprint)
        return Window(tuple((after, before) for before, after in self.halo), footprint)

    def dwarfs(self, shape: Shape) -> bool:
        """Whether it is large, and so much wider than the data that a kernel would work mostly on padding."""
        plane = shape[1:]
        return self.size > LARGE_WINDOW and math.prod(padded(plane, self.halo[1:])) > 32 * math.prod(plane)

    def block(self, shape: Shape, dtype: np.dtype[Any]) -> "FlatBlock":
        """Room for a kernel to make results of this shape."""
        from dosna_like._kernels.windows import FlatBlock

        return FlatBlock(shape, dtype, self.shape, self.footprint)


def window_of(
    input: Input, size: Any, footprint: Array | None = None, separable: bool = False, mirrored: bool = False
) -> Window:
    """A box of `size`, with the call's `axes` and `origin`. It is `mirrored` for a dilation.

    SciPy pairs unsorted `axes` with the lengths and the origins only for a `separable` box.
    """
    ndim, origin = input.ndim, input.arguments["origin"]
    axes = as_axes(input.arguments["axes"], ndim)
    lengths = [window_length(length, 1) for length in per_axis(size, len(axes), "the window's shape")]
    origins = [integer(each, "origin") for each in per_axis(origin, len(axes), "origin")]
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


def table_bytes(input: Input, window: Window) -> int:
    """SciPy lists the offsets of a window's cells, once for each way that the window can cross an edge."""
    sides = zip(window.shape, input.shape, modes_of(input), strict=True)
    crossings = math.prod(min(reach, n) if mode == "constant" else reach for reach, n, mode in sides)
    if (nbytes := 8 * window.size * crossings) > MIB and nbytes > host.rank_memory():
        raise MemoryError(
            f"{input.verb} needs about {size_text(nbytes)} for a window of {window.shape}, but this rank has "
            f"{size_text(host.rank_memory())} of memory; choose a smaller window"
        )
    return nbytes


def border_of(input: Input, window: Window) -> Any:
    """`cval`, or 0 if the window never meets it."""
    return input.arguments["cval"] if meets_cval(window.halo, modes_of(input)) else 0


def is_exact(value: Any, dtype: np.dtype[Any]) -> bool:
    try:
        held = exact_scalar(value, dtype, "cval").item()
    except ValueError:
        return False
    return bool(held == np.asarray(value).item() or math.isnan(held))


class WindowFilter(Stencil):
    """Reads a block in a type that holds `cval`, and has a kernel filter it with one `setting`."""

    def __init__(self, input: Input, layout: Layout, window: Window, cval: Any, setting: Any) -> None:
        super().__init__(input.source, layout, window.halo, modes_of(input))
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
        if not all(extent(region)):
            return self._room(region, out)
        source, halo, block = inputs[0], self.halo, self._window.block(extent(region), self._cell)
        if source.layout.dtype == self._cell:
            read_block(source, region, halo, self.modes, block.array)
        else:
            with np.errstate(invalid="ignore"):  # A constant border is not yet filled.
                block.array[...] = read_block(source, region, halo, self.modes)
        if (read := halo_that_is_read(self, region)) != halo:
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
