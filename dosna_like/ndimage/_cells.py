"""Which cells a block of a separable filter needs, and where in memory they lie."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dosna_like._graph.arrays import Windowed
from dosna_like._graph.halo import source_index
from dosna_like._graph.shaping import read_converted
from dosna_like.base.grid import Array, Region, Shape, contains, grid_shape, joined_boxes, stretches
from dosna_like.base.spans import c_strides
from dosna_like.storage import Source

_SHORTEST_RUN = 32  # Cells.


class Reach(NamedTuple):
    """What a block needs along one axis."""

    reads: list[tuple[slice, slice]]
    """Runs of the source, and their places in the block."""
    length: int
    core: int
    """Where the block proper starts."""
    edges: list[int]
    """The place of each cell before and after it, or -1 for `cval`."""

    def indices(self) -> Array:
        """The source's index for each place."""
        return np.concatenate([np.arange(run.start, run.stop) for run, _ in self.reads])


@functools.lru_cache(1024)
def reach(start: int, stop: int, before: int, after: int, length: int, mode: str, unit: int) -> Reach:
    """The halo that is read is rounded up to a multiple of `unit`."""

    def halo(low: int, high: int) -> Array:
        around = itertools.chain(range(start - low, start), range(stop, stop + high))
        return np.array([source_index(index, length, mode) for index in around], np.int64)

    cells, read = halo(before, after), halo(before + -before % unit, after + -after % unit)
    others = np.unique(read[(read >= 0) & ((read < start) | (read >= stop))])
    spans = [slice(int(others[a]), int(others[b - 1]) + 1) for a, b in stretches(others)]
    runs = sorted(joined_boxes((span,) for span in [*spans, slice(start, stop)]))
    bounds = list(itertools.accumulate((run.stop - run.start for (run,) in runs), initial=0))
    reads = [(run, slice(*bounds[number : number + 2])) for number, (run,) in enumerate(runs)]
    places = others.searchsorted(cells) + np.clip(cells - start, 0, stop - start)
    return Reach(reads, bounds[-1], int(others.searchsorted(start)), np.where(cells < 0, -1, places).tolist())


def copy_block(source: Source, reaches: Sequence[Reach], block: Array) -> None:
    for reads in itertools.product(*(each.reads for each in reaches)):
        origin, place = zip(*reads, strict=True)
        read_converted(source, origin, block[place])


class Tiles(NamedTuple):
    """The order of an array that is stored as full-size tiles, in C order."""

    shape: Shape
    tile: Shape
    corner: Shape = ()
    """The index of its first cell, if it is a part of a larger array. It then wraps, as a ring does."""

    def offsets(self, axis: int, indices: Array) -> Array:
        """A cell's offset is the sum of these over the axes."""
        strides = c_strides((*grid_shape(self.shape, self.tile), *self.tile), 1)
        indices = (indices - self.corner[axis]) % self.shape[axis] if self.corner else indices
        positions, cells = np.divmod(indices, self.tile[axis])
        offsets: Array = positions * strides[axis] + cells * strides[len(self.tile) + axis]
        return offsets

    def runs(self, reaches: Sequence[Reach]) -> Array:
        """Each run of a plane of a block: its offset here, its offset in that plane, and its length."""
        starts, lengths = np.zeros(1, np.int64), np.ones(1, np.int64)
        for axis in reversed(range(1, len(reaches))):
            starts = np.add.outer(self.offsets(axis, reaches[axis].indices()), starts).ravel()
            lengths = np.tile(lengths, reaches[axis].length)
            heads = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
            starts, lengths = starts[heads], np.add.reduceat(lengths, heads)
        return np.stack([starts, lengths.cumsum() - lengths, lengths], axis=1)[starts.argsort()]


@functools.lru_cache(16)
def row_starts(tiles: Tiles) -> Array:
    """The offset of the first cell of each row, with a line of them for each plane."""
    starts = np.zeros((), np.int64)
    for axis, length in enumerate(tiles.shape[:-1]):
        starts = np.add.outer(starts, tiles.offsets(axis, np.arange(length)))
    return starts.reshape(tiles.shape[0], -1)


def in_place(source: Source, needed: Region) -> tuple[Array, Tiles] | None:
    """The source's own memory, flat, if the kernel can read its type and its runs can fill vectors."""
    reader, corner = source.pinned(), tuple[int, ...]()
    shape, dtype = reader.layout.shape, reader.layout.dtype
    array, tile = reader.as_tiles()
    if isinstance(reader, Windowed) and contains(reader.box, needed):
        array, corner = reader.buffer, reader.corner
        shape = tile = array.shape
    if array is None or not array.flags.c_contiguous:
        return None
    if not dtype.isnative or dtype.char in "?e" or tile[-1] < min(_SHORTEST_RUN, shape[-1]):
        return None
    return array.reshape(-1), Tiles(shape, tile, corner)
