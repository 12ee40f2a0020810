"""Objects that are found in each tile, and matched across the overlaps. Importing it loads Numba."""

import functools
from collections.abc import Callable

import numpy as np

from dosna_like._execute.job import Job
from dosna_like.base.grid import Array, with_axis
from dosna_like.ndimage._boxes import BoxReader, Tiles, tiles_with_halo
from dosna_like.ndimage._collective import neighbour_offsets
from dosna_like.ndimage._stitching import Painter, Pieces, Seam, common, connected, numbered
from dosna_like.storage import Source

_CELL_BYTES = 48


def labels_by_value(job: Job, source: Source, offsets: Array) -> tuple[Painter, int]:
    """Collective. The connected cells of equal value, and their count."""
    tiles = tiles_with_halo(job, source.layout.shape, offsets, _CELL_BYTES)
    pieces = Pieces(job, tiles)

    def visit(number: int, values: Array) -> None:
        pieces.add_objects(number, *connected(values, offsets))

    BoxReader([source], tiles.boxes).run(job, visit, tiles.boxes.largest, _CELL_BYTES)
    return pieces.labels()


def seeded(job: Job, regions: Source, seeds: Source, offsets: Array) -> Painter:
    """Collective. True in each part of connected, equal values of `regions` that holds a seed."""
    tiles = tiles_with_halo(job, regions.layout.shape, offsets, _CELL_BYTES)
    pieces = Pieces(job, tiles)

    def visit(number: int, values: Array, chosen: Array) -> None:
        found, count = connected(values, offsets)
        has_seed = np.zeros(count + 1, bool)
        has_seed[found[chosen]] = True
        pieces.add_labelled(number, found, has_seed)

    BoxReader([regions, seeds], tiles.boxes).run(job, visit, tiles.boxes.largest, _CELL_BYTES)
    return pieces.spread()


def labels_of_tiles(
    job: Job, reader: BoxReader, tiles: Tiles, find: Callable[[int, Array], Array], iou: float
) -> tuple[Painter, int]:
    """Collective. `find(number, values)` gives the labels of a tile's box."""
    pieces = Pieces(job, tiles, functools.partial(_matches, tiles, iou))

    def visit(number: int, values: Array) -> None:
        labels, found = numbered(find(number, values))
        pieces.add_objects(number, found, len(labels) - 1)

    reader.run(job, visit, tiles.boxes.largest, _CELL_BYTES)
    return pieces.labels()


def _matches(tiles: Tiles, iou: float, seam: Seam, ones: Array, others: Array) -> Array:
    """The objects that are alike in the overlap, or of which a connected part is, where the cores meet.

    The parts are for an object whose branches join within only one of the tiles.
    """
    _, high, axis, shared = seam
    faces = neighbour_offsets("label_tiles", None, ones.ndim)
    ours, theirs = (connected(each, faces)[0] for each in (ones, others))
    meeting = tiles.cores[high][axis].start - shared[axis].start
    near = with_axis((slice(None),) * ones.ndim, axis, slice(max(0, meeting - 1), meeting + 1))
    parts = _alike(ours, theirs, iou)
    alike = np.isin(ours[near].astype(np.int64) << 32 | theirs[near], parts[:, 0] << 32 | parts[:, 1])
    crossing = common(ones[near][alike], others[near][alike])[0]
    return np.unique(np.concatenate([_alike(ones, others, iou), crossing]), axis=0)


def _alike(ones: Array, others: Array, iou: float) -> Array:
    """The pairs whose intersection is at least this share of their union."""
    pairs, shared = common(ones, others)
    sizes = np.bincount(ones.ravel())[pairs[:, 0]] + np.bincount(others.ravel())[pairs[:, 1]]
    return np.asarray(pairs[shared / (sizes - shared) >= iou])
