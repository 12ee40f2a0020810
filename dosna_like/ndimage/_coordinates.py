"""The source behind `map_coordinates`."""

import math
from collections.abc import Sequence

import numpy as np

from dosna_like._graph import blocks as planning
from dosna_like._graph.derived import Derived, Need, placed
from dosna_like._plan.blocks import halo_blocks
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, Tiling, cells, extent, places_of_groups
from dosna_like.ndimage._calls import Input
from dosna_like.ndimage._splines import Spline, runs_around
from dosna_like.storage import Layout, Source

_FARTHEST = 1e15  # It stands for infinity, and still fits an integer.


class Sampled(Derived):
    """A block reads its coordinates, and then the input around them, a tile at a time."""

    def __init__(self, input: Input, coordinates: Source, layout: Layout) -> None:
        self._spline = spline = Spline(input, layout.dtype, range(input.ndim))
        super().__init__([source := spline.coefficients(input.source), coordinates], layout)
        like, halo = source.layout, tuple(zip(spline.orders, spline.halos, strict=True))
        unit = like.chunks if input.source.decodes else (1,) * input.ndim
        tile = halo_blocks(like.shape, unit, spline.cell.itemsize, halo, planning.SMALLEST // 2)
        self._tiles, self.decodes, self.cell_bytes = Tiling(like.shape, tile), True, 24 * input.ndim + 48

    def needs(self, region: Region) -> list[Need]:
        """Only the coordinates can tell which tiles of the input, so one stands for them."""
        return [(0, self._tiles.middle()), (1, self._coordinates(region))]

    def share_of(self, position: int) -> float:
        """A block may need every tile. So a costly input is kept first, if there are several blocks."""
        return 1.0 if position else len(self._tiles)

    def work_bytes(self, region: Region) -> int:
        return super().work_bytes(region) + 2 * math.prod(self._tiles.tile) * self._spline.cell.itemsize

    def _coordinates(self, region: Region) -> Region:
        return (slice(0, len(self._tiles.shape)), *region)

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        spline, dtype = self._spline, self.layout.dtype
        points = inputs[1].peek(self._coordinates(region)).astype(float, "C").reshape(-1, cells(region))
        outside, values = self._bring_back(points), np.empty(cells(region), dtype)
        mode = "constant" if spline.mode == "constant" else "nearest"  # The kernel must not fold them again.
        zeros = np.zeros((len(points), 1))
        for chosen in self._by_tile(points):
            near = np.ascontiguousarray(points[:, chosen])
            low, high = near.min(1) + spline.paddings, near.max(1) + spline.paddings
            sides = zip(low, high, spline.lengths, strict=True)
            runs = [runs_around(*side, spline.order, "nearest") for side in sides]
            block = spline.block(inputs[0], runs, spline.cell)
            values[chosen] = spline.values(block, runs, (zeros, near, zeros), mode, zeros[:, 0]).ravel()
        if outside.any():
            values[outside] = spline.outside()
        return placed(values.reshape(extent(region)), out)

    def _bring_back(self, points: Array) -> Array:
        """Fold them, if the mode repeats the input. Returns those that have no place, and so give `cval`."""
        from dosna_like._kernels.interpolation import MODES, fold

        spline, outside = self._spline, np.zeros(points.shape[1], bool)
        for line, length in zip(points, spline.lengths, strict=True):
            fold(line, length, MODES.index(spline.mode))
            outside |= (missing := np.isnan(line))
            line[missing] = 0
            line.clip(-_FARTHEST, _FARTHEST, line)
        return outside

    def _by_tile(self, points: Array) -> list[slice | Array]:
        """The points that are read together."""
        tiles = self._tiles
        if np.prod(np.ptp(points, axis=1) + 1) <= math.prod(tiles.tile):
            return [slice(None)]
        positions = (line.astype(np.intp) // step for line, step in zip(points, tiles.tile, strict=True))
        return places_of_groups(np.ravel_multi_index(tuple(positions), tiles.grid, "clip"))

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return list(inputs[1][1:])

    def settings(self) -> object:
        return self._spline.settings()
