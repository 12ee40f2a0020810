"""A source with writes applied to it, and the bytes in which those writes wait."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.halo import read_block
from dosna_like._graph.piecewise import TileByTile
from dosna_like._indexing.selection import Selection, pieces
from dosna_like.base.grid import Array, Region, Shape, Tiling, at
from dosna_like.storage import Source


class Write(NamedTuple):
    """One write, or several that differ only in their points."""

    adds: bool
    selection: Selection
    values: Array
    """As `selection.arrange` gives them."""

    def continues(self, other: "Write") -> bool:
        own, theirs = self.selection, other.selection
        alike = self.adds == other.adds and own.ranges == theirs.ranges
        return alike and bool(own.points) and list(own.points) == list(theirs.points)

    @staticmethod
    def joined(patches: Sequence["Write"]) -> "Write":
        if len(patches) == 1:
            return patches[0]
        adds, first, values = patches[0]
        points = {axis: np.concatenate([p.selection.points[axis] for p in patches]) for axis in first.points}
        values = np.concatenate([p.values for p in patches], dtype=values.dtype)
        return Write(adds, first._replace(points=points), values)

    def records(self, blocks: Tiling) -> Iterator[tuple[int, bytes]]:
        """The part in each block that it touches, with the block's number.

        A record has 64-bit integers and then the values. The integers are: whether it adds; the number of
        points; a start, a stop and a step for each axis, where a step of 0 stands for points; and the points.
        """
        ranges, points = self.selection.ranges, self.selection.points
        for region, key, target in pieces(self.selection, blocks.tile):
            found, values = blocks.locate(region), self.values[target]
            assert found
            spans = [
                (s.start, s.stop, abs(ranges[a].step) if a in ranges else 0) for a, s in enumerate(found[1])
            ]
            integers = [[self.adds, len(values)], *spans, *key[: len(points)]]
            yield found[0], np.concatenate(integers, dtype=np.int64).tobytes() + values.tobytes()


def apply_records(block: Array, data: Array) -> None:
    """`data` has the bytes of whole records, end to end."""
    position = 0

    def take(count: int, dtype: np.dtype[np.generic] = np.dtype(np.int64)) -> Array:  # noqa: B008 (immutable)
        nonlocal position
        position += count * dtype.itemsize
        return data[position - count * dtype.itemsize : position].view(dtype)

    while position < len(data):
        adds, count = take(2).tolist()
        spans = take(3 * block.ndim).reshape(-1, 3).tolist()
        listed = [axis for axis, (_, _, step) in enumerate(spans) if not step]
        points = tuple(take(count) for _ in listed)
        box = at(block, tuple(slice(start, stop, step or 1) for start, stop, step in spans))
        box = np.moveaxis(box, listed, range(len(listed)))
        shape = (count,) * bool(listed) + box.shape[len(listed) :]
        values = take(int(np.prod(shape)), block.dtype).reshape(shape)
        key: Any = (*points, ...)
        if not adds:
            box[key] = values
        elif points and len(np.unique(np.ravel_multi_index(points, box.shape[: len(points)]))) < count:
            np.add.at(box, points, values)
        else:
            box[key] += values


class Patched(TileByTile):
    """`log` holds records. For a block's number, `runs` gives the start and stop of each stretch."""

    def __init__(self, source: Source, log: Source, runs: Callable[[int], Array], blocks: Shape) -> None:
        super().__init__([source, log], source.layout, blocks, blocks)
        self._runs, self.cell_bytes = runs, 2 * source.layout.dtype.itemsize

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        inputs[0].read_into(tile, out)
        for start, stop in self._runs(int(self.tiles.numbers(tile)[0])).tolist():
            apply_records(out, read_block(inputs[1], (slice(start, stop),)))
