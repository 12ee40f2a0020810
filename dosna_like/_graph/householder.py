"""The QR decomposition of a tall matrix, a block of rows at a time. Importing it loads SciPy's LAPACK."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import get_lapack_funcs

from dosna_like._graph.derived import Need, derived_layout
from dosna_like._graph.piecewise import TileByTile
from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Array, Region, cells_along, tiles_along
from dosna_like.storage import Layout, Source


class Factored(TileByTile):
    """For each block of `rows` rows, the transpose of what LAPACK's `geqrt` gives: its T, and then the block.

    That has R on and above the diagonal, and the reflectors V below. The block's Q is 1 - V T V*.
    """

    local, uses_blas = True, True

    def __init__(self, source: Source, rows: int) -> None:
        (length, width), dtype, self._rows = source.layout.shape, source.layout.dtype, rows
        tile = 1, width, width + rows
        layout = Layout((-(-length // rows), *tile[1:]), dtype, tile, dtype.type(0))
        super().__init__([source], layout, tile, rows)
        self.cell_bytes = dtype.itemsize

    def reads(self, tiles: Region) -> list[Need]:
        length, width = self.inputs[0].layout.shape
        return [(0, (cells_along(tiles[0], self._rows, length), slice(0, width)))]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        given = inputs[0].peek(self.reads(tile)[0][1])
        block = np.zeros((self._rows, width := given.shape[1]), out.dtype, order="F")
        for start in range(0, len(given), 64):  # A few rows at a time stay in cache while they are turned.
            block[start : min(start + 64, len(given))] = given[start : start + 64]
        factored, triangle, _ = get_lapack_funcs("geqrt", dtype=out.dtype)(width, block, overwrite_a=True)
        out[0, :, :width], out[0, :, width:] = np.triu(triangle).T, factored.T

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [Dimension()] * 3


class Reflected(TileByTile):
    """The Q of each block of `factored`, times its own square of the matrix `squares`."""

    local, tolerated, uses_blas = True, 1.5, True

    def __init__(self, factored: Source, squares: Source, like: Layout) -> None:
        _, width, both = factored.layout.shape
        tile, dtype = (both - width, width), factored.layout.dtype
        super().__init__([factored, squares], derived_layout(like, like.shape, dtype, tile), tile, None)
        self.decodes, self.cell_bytes = True, dtype.itemsize

    def reads(self, tiles: Region) -> list[Need]:
        rows, width = self.tile
        blocks, columns = tiles_along(tiles[0], rows), slice(0, width)
        squares = slice(blocks.start * width, blocks.stop * width)
        return [(0, (blocks, columns, slice(0, width + rows))), (1, (squares, columns))]

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        block, square = (inputs[n].peek(part) for n, part in self.reads(tile))
        reflected(block[0], square, out)

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        return [Dimension()] * 2


def reflected(block: Array, square: Array, out: Array) -> Array:
    """As many rows as `out` has, of a factored block's Q times a square."""
    count, width = out.shape
    triangle, reflectors = block[:, :width].T, block[:, width:].T
    top = np.tril(reflectors[:width], -1) + np.eye(width, dtype=out.dtype)
    weights = -triangle @ (top.conj().T @ square)
    out[:width] = (square + top @ weights)[:count]
    np.matmul(reflectors[width:count], weights, out=out[width:])
    return out
