"""A function's results for overlapping tiles, and their weighted mean.

The results of all tiles are a stage of their own, in memory or in scratch. A sweep would keep only a few rows
of tiles, but would run the model twice where two ranks meet.
"""

import functools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.blockwise import called
from dosna_like._graph.conversions import as_type
from dosna_like._graph.derived import Derived, Need, placed
from dosna_like._graph.piecewise import TileByTile
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, Shape, extent, region_text, relative, whole
from dosna_like.ndimage._boxes import Tiles, read_box, tiles_of
from dosna_like.storage import Layout, Source

BLENDS = ("gaussian", "mean", "crop")
_SIGMA = 1 / 8  # Of a tile.


class Model(NamedTuple):
    """A user's function, and the tiles that it gets."""

    verb: str
    func: Callable[[Array], Any]
    axes: Shape
    tile: Shape
    overlap: Shape
    leading: Shape = ()
    """The axes that it adds in front."""

    def tiles(self, shape: Shape) -> Tiles:
        return tiles_of(tuple(shape[axis] for axis in self.axes), self.tile, self.overlap)

    def run(self, values: Array, box: Region) -> Array:
        """The result for a box. The function gets a copy of its values, in the shape of a whole tile."""
        missing = dict(zip(self.axes, np.subtract(self.tile, extent(box)), strict=True))
        widths = [(0, missing.get(axis, 0)) for axis in range(values.ndim)]
        result = called(self.func, box, np.ascontiguousarray(np.pad(values, widths, "symmetric")))
        is_plain = not isinstance(result, tuple | np.ma.MaskedArray | None)
        if not is_plain or (result := np.asarray(result)).shape != (*self.leading, *self.tile):
            kind = "None" if result is None else f"a {type(result).__name__}"
            found = f"shape {result.shape}" if is_plain else kind
            uncut = f", since axes={self.axes} of the input's {values.ndim} are cut into tiles"
            raise ValueError(
                f"{self.verb} got {found} from func for the tile {region_text(box)}; "
                f"expected an array of shape {(*self.leading, *self.tile)}"
                + (uncut if len(self.axes) < values.ndim else "")
            )
        return np.asarray(result[whole((*self.leading, *extent(box)))])


class Predictions(TileByTile):
    """The model's results for all tiles, side by side."""

    local, rereads = True, True
    tolerated = 0.5
    """A model is costly, so it is a stage of its own unless only a small part of its tiles is needed."""

    def __init__(self, source: Source, model: Model, dtype: np.dtype[Any]) -> None:
        self.model, self.cut = model, model.tiles(source.layout.shape)
        shape = (*model.leading, *self.cut.boxes.side_by_side)
        tile = (*model.leading, *self.cut.boxes.largest)
        super().__init__([source], Layout(shape, dtype, tile, dtype.type(0)), tile, model[2:])
        self.decodes = self.overlaps = True

    def reads(self, tiles: Region) -> list[Need]:
        return [(0, read_box(self.inputs[0], self.model.axes, self._box(tiles)))]

    def _box(self, tiles: Region) -> Region:
        boxes = self.cut.boxes
        steps = zip(boxes.sides, tiles[len(self.model.leading) :], boxes.largest, strict=True)
        return tuple(
            slice(own[part.start // n].start, own[part.stop // n - 1].stop) for own, part, n in steps
        )

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        [(_, region)] = self.reads(tile)
        out[...] = as_type(self.model.run(inputs[0].peek(region), self._box(tile)), out.dtype)

    def work_bytes(self, region: Region) -> int:
        """A tile, and its result in double precision."""
        like, model = self.inputs[0].layout, self.model
        whole_axes = math.prod(n for axis, n in enumerate(like.shape) if axis not in model.axes)
        return math.prod(model.tile) * (whole_axes * like.dtype.itemsize + 8 * math.prod(model.leading))

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        """Those that it will have once it is blended."""
        return [Dimension() for _ in self.model.leading] + [inputs[0][axis] for axis in self.model.axes]

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        places = enumerate(self.model.axes, len(self.model.leading))
        return {place for place, axis in places if axis in inputs[0]}

    def functions(self) -> Sequence[Callable[..., Any]]:
        return [self.model.func]


class Blended(Derived):
    """Each cell takes its tiles in their order, so its bits do not depend on the blocks."""

    local, overlaps = True, True

    def __init__(self, predictions: Predictions, layout: Layout, blend: str) -> None:
        super().__init__([predictions], layout)
        self._cut, self._leading, self._blend = predictions.cut, len(predictions.model.leading), blend
        self._cell = np.promote_types(predictions.layout.dtype, np.float32)
        self.decodes, self._tile_cells = True, math.prod(predictions.tile)

    def _pieces(self, region: Region) -> list[tuple[Region, Region]]:
        """For each tile that counts: the cells that it gives, and where it keeps them."""
        boxes, cores, found = self._cut.boxes, self._cut.cores, []
        for number, part, _ in (cores if self._blend == "crop" else boxes).pieces(region[self._leading :]):
            sides = zip(relative(part, boxes[number]), boxes.room(number), strict=True)
            found.append((part, tuple(slice(a.start + b.start, a.stop + b.start) for a, b in sides)))
        return found

    def needs(self, region: Region) -> list[Need]:
        """The box around those of `_pieces`, which would take long to list."""
        first = tuple(slice(part.start, part.start + 1) for part in region)
        last = tuple(slice(part.stop - 1, part.stop) for part in region)
        ends = zip(self._pieces(first)[0][1], self._pieces(last)[-1][1], strict=True)
        return [(0, (*region[: self._leading], *(slice(a.start, b.stop) for a, b in ends)))]

    def compute(self, region: Region, inputs: Sequence[Source], out: Array | None) -> Array:
        channels, cells, dtype = region[: self._leading], region[self._leading :], self.layout.dtype
        means = self._room(region, out) if self._blend == "crop" else np.zeros(extent(region), self._cell)
        totals = np.zeros(extent(cells), np.finfo(self._cell).dtype)
        for part, kept in self._pieces(region):
            values, place = inputs[0].peek((*channels, *kept)), relative(part, cells)
            mean = means[(*whole(extent(channels)), *place)]
            if self._blend == "crop":
                mean[...] = values
                continue
            totals[place] += (weights := self._weights(kept, totals.dtype))
            share = weights / totals[place]
            with np.errstate(invalid="ignore"):  # Where the tiles agree, their value stays as it is.
                np.copyto(mean, mean * (1 - share) + values * share, where=mean != values)
        if self._blend == "crop":
            return means
        return placed(as_type(means if dtype.kind in "fc" else np.rint(means), dtype), out)

    def work_bytes(self, region: Region) -> int:
        """The means and their total weights, and a few arrays for one tile."""
        count = math.prod(extent(region))
        return self._cell.itemsize * (2 * count + 5 * min(count, self._tile_cells))

    def _weights(self, kept: Region, dtype: np.dtype[Any]) -> Any:
        if self._blend == "mean":
            return 1
        sides = zip(kept, self._cut.boxes.largest, strict=True)
        bells = (_bell(length)[part.start % length :][: part.stop - part.start] for part, length in sides)
        return functools.reduce(np.multiply.outer, (bell.astype(dtype) for bell in bells))

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return list(inputs[0])

    def settings(self) -> object:
        return self._blend


@functools.lru_cache(16)
def _bell(length: int) -> Array:
    return np.asarray(np.exp(-0.5 * ((np.arange(length) - (length - 1) / 2) / (_SIGMA * length)) ** 2))
