"""Sorting along an axis. A line that does not fit in a block is sorted in runs, which are then merged.

Every so many cells of each run are a sample. The order of the samples shows which stretch of each run can
lie in a tile of the result, so each tile is merged on its own, whatever the values are.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._graph.derived import Need, derived_layout
from dosna_like._graph.elementwise import applied
from dosna_like._graph.lines import Lines, longest_line, ready_for
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.shaping import counting
from dosna_like._graph.views import moved_axis, sliced
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, extent, rounded_up
from dosna_like.storage import Layout, Source

_PLACE = np.dtype(np.intp)


def is_long(source: Source, axis: int, extra: int = 0) -> bool:
    """Whether a line is too long for a block, with so many more bytes for each cell."""
    layout = source.layout
    return layout.shape[axis] * (layout.dtype.itemsize + extra) > longest_line() and layout.nbytes > 0


def sorted_along(source: Source, axis: int, kind: Any) -> Source:
    layout = source.layout
    if is_long(source, axis):
        return _merged(source, axis)
    kernel = functools.partial(_sorted, axis, kind)
    return Lines([source], {axis: layout.shape[axis]}, layout.dtype, kernel, ("sort", kind))


def order_along(source: Source, axis: int, kind: Any) -> Source:
    """As `np.argsort`. For a long line it is stable, whatever the kind."""
    if is_long(source, axis, _PLACE.itemsize):
        return sorted_with(source, counting(source.layout.shape, axis), axis)[1]
    kernel = functools.partial(_order, axis, kind)
    return Lines([source], {axis: source.layout.shape[axis]}, _PLACE, kernel, ("argsort", kind))


def sorted_with(keys: Source, values: Source, axis: int) -> tuple[Source, Source]:
    """The keys in stable order, and the values in the same."""
    records = _merged(applied(_records, keys, values), axis, _KEY)
    return applied(functools.partial(_field, name=_KEY), records), applied(
        functools.partial(_field, name="value"), records
    )


_KEY = "key"


def _records(keys: Array, values: Array) -> Array:
    records = np.empty(
        np.broadcast_shapes(keys.shape, values.shape), [(_KEY, keys.dtype), ("value", values.dtype)]
    )
    records[_KEY], records["value"] = keys, values
    return records


def _field(records: Array, name: str) -> Array:
    return records[name]


def _staggered(block: Array, axis: int) -> Array:
    """A copy whose rows lie an odd number of cache lines apart, so that a line's cells stay in cache."""
    if (width := math.prod(block.shape[axis + 1 :])) * block.itemsize < 256:
        return block.copy()
    stride = 64 * (width * block.itemsize // 64 + 1 | 1)
    room = np.empty((*block.shape[: axis + 1], stride // block.itemsize), block.dtype)
    values = room[..., :width].reshape(block.shape)  # Splitting an axis never copies.
    values[...] = block
    return values


def _sorted(axis: int, kind: Any, block: Array) -> Array:
    (values := _staggered(block, axis)).sort(axis, kind)
    return values


def _order(axis: int, kind: Any, block: Array) -> Array:
    return _staggered(block, axis).argsort(axis, kind)


def _in_order(line: Array, key: str | None) -> Array:
    """Records are sorted by their key alone, and stay in their order where that is equal."""
    return np.sort(line) if key is None else line.take(np.argsort(line[key], kind="stable"))


def _merged(source: Source, axis: int, key: str | None = None) -> Source:
    """Runs grow with the line, so that the samples of one are never more than a run."""
    lines, itemsize = moved_axis(source, axis, -1), source.layout.dtype.itemsize
    length = lines.layout.shape[-1]
    least = max(longest_line() // (2 * itemsize), round(2 * length ** (2 / 3)))
    step = max(1, least // (8 * math.ceil(length / least)))
    runs = _Runs(lines, rounded_up(least, step), key)
    count = runs.tiles.grid[-1]
    kernel = functools.partial(_stretches, length, runs.tile[-1], step, key)
    samples = sliced(runs, len(lines.layout.shape) - 1, 0, length, step)
    bounds = Lines([samples], {len(lines.layout.shape) - 1: 2 * count**2}, _PLACE, kernel, "stretches")
    bounds.tolerated, bounds.read_anywhere = 0.0, True
    return moved_axis(_Merged(runs, bounds, key), -1, axis)


def _stretches(length: int, run: int, step: int, key: str | None, samples: Array) -> Array:
    """For each tile of each line: where its candidates start in each run, and where they stop.

    Sample `t` of their stable order comes after at most `t * step` cells, and after at least
    `(t - count) * step`.
    """
    starts = np.arange(0, length, run)
    count, orders = len(starts), np.argsort(samples if key is None else samples[key], kind="stable")
    found = np.empty((*samples.shape[:-1], count, 2, count), _PLACE)
    for line in np.ndindex(samples.shape[:-1]):
        ranks = np.argsort(orders[line])
        for number, start in enumerate(starts):
            own = ranks[start // step : (start + run) // step]
            low, high = own.searchsorted([starts // step, (starts + run) // step + count])
            found[line][:, 0, number] = start + np.maximum(0, (low - 1) * step + 1)
            found[line][:, 1, number] = np.minimum(length, start + high * step)
    return found.reshape(*samples.shape[:-1], -1)


def _in_runs(like: Layout, run: int) -> Layout:
    chunks = (*[1] * (len(like.shape) - 1), min(run, like.shape[-1]))
    return derived_layout(like, like.shape, like.dtype, chunks)


class _Runs(TileByTile):
    """Each tile is sorted. They lie along the last axis."""

    local, tolerated, read_anywhere = True, 0.0, True

    def __init__(self, source: Source, run: int, key: str | None) -> None:
        layout, self._key = _in_runs(source.layout, run), key
        super().__init__([ready_for(source, layout.chunks)], layout, (*layout.chunks[:-1], run), (run, key))
        self.cell_bytes = layout.dtype.itemsize + 16 * bool(key)

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        out[...] = _in_order(inputs[0].peek(tile).ravel(), self._key)


class _Merged(TileByTile):
    local, tolerated = True, 1.5

    def __init__(self, runs: _Runs, bounds: Source, key: str | None) -> None:
        super().__init__([runs, bounds], runs.layout, runs.tile, key)
        self._key, self.cell_bytes, self.decodes = key, 3 * runs.cell_bytes, True

    def reads(self, tiles: Region) -> list[Need]:
        """Of the runs, it reads about as much as this, from places that depend on the values."""
        run, width = self.tile[-1], 2 * self.tiles.grid[-1]
        rows = slice(tiles[-1].start // run * width, -(-tiles[-1].stop // run) * width)
        return [(0, tiles), (1, (*tiles[:-1], rows))]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        starts, stops = inputs[1].peek(self.reads(tile)[1][1]).reshape(2, -1)
        stretches = (slice(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))
        parts = [inputs[0].peek((*tile[:-1], part)).ravel() for part in stretches if part.start < part.stop]
        first = tile[-1].start - int((starts - np.arange(len(starts)) * self.tile[-1]).sum())
        out[...] = _in_order(np.concatenate(parts), self._key)[first : first + extent(tile)[-1]]

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [*inputs[0][:-1], inputs[0][-1].transformed()]
