"""Where the windows of a table of patches lie: on a regular grid, or at corners that were given."""

import math
from abc import ABC, abstractmethod

import numpy as np

from dosna_like._base.grid import Array, Shape, grid_shape
from dosna_like._comm.wire import describe
from dosna_like._table.ragged import Rows, as_array, offsets_of


class Corners(ABC):
    """For each row, the number of an image and the corner of the largest window in it."""

    count: int

    @abstractmethod
    def at(self, rows: Rows) -> tuple[Array, Array]:
        """The image and the corner of each row, as the caller's own arrays."""

    @abstractmethod
    def per_chunk(self, chunks: Shape) -> int:
        """About how many windows begin in a chunk of this shape."""

    @abstractmethod
    def identity(self) -> str:
        """Text that is equal for equal corners in equal images."""


class GridCorners(Corners):
    """A grid in each image, in C order. `counts` has a row per image, and all begin at the corner `first`."""

    def __init__(self, counts: Array, first: Shape, stride: Shape) -> None:
        self._counts, self._first, self._stride = counts, first, stride
        self.count = sum(map(math.prod, counts.tolist()))
        if self.count >= 1 << 63:
            raise ValueError(f"{self.count:.3g} windows are too many to number; give a larger stride")
        self._starts = offsets_of(counts.prod(axis=1))

    def at(self, rows: Rows) -> tuple[Array, Array]:
        images = self._starts.searchsorted(as_array(rows), "right") - 1
        rest, positions = as_array(rows) - self._starts[images], self._counts[images]
        for axis in reversed(range(len(self._stride))):
            rest, positions[:, axis] = np.divmod(rest, positions[:, axis])
        return images, positions * self._stride + self._first

    def per_chunk(self, chunks: Shape) -> int:
        return math.prod(grid_shape(chunks, self._stride))

    def identity(self) -> str:
        return f"stride {self._stride}"


class GivenCorners(Corners):
    """`cells` is the size of all images together."""

    def __init__(self, images: Array, corners: Array, cells: int) -> None:
        self._images, self._corners, self._cells, self.count = images, corners, cells, len(corners)

    def at(self, rows: Rows) -> tuple[Array, Array]:
        return self._images.take(as_array(rows)), self._corners.take(as_array(rows), axis=0)

    def per_chunk(self, chunks: Shape) -> int:
        return max(1, self.count * math.prod(chunks) // max(1, self._cells))

    def identity(self) -> str:
        return f"origins {describe(np.column_stack([self._images, self._corners]))}"
