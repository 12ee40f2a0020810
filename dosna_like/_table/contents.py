"""What a table selects from: named columns of one length, which are read by rows.

Stored columns, Parquet files and windows of images hold data. All other contents are made of contents: by
selecting rows, by stacking them, by following a join, or by computing columns.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import ChunkCache
from dosna_like._table.columns import ReadCost
from dosna_like._table.ragged import Columns, Rows, Values, as_array, ascends, compose, count_before
from dosna_like.base.errors import suggestion
from dosna_like.base.grid import MIB, Array
from dosna_like.io.files import File
from dosna_like.storage import Source

BLOCK_BYTES = 2 * MIB
_LARGEST_BLOCK = 128 * MIB


class Contents(ABC):
    length: int
    names: list[str]
    name = "the table"
    file: File | None = None
    """The file that holds all rows, if one does."""
    depth = 0
    """How many contents a read passes through, apart from selections."""

    @abstractmethod
    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        """The caller's own copy of these rows. Each needed chunk is decoded once."""

    @abstractmethod
    def cost(self, names: Sequence[str]) -> ReadCost:
        """The columns taken together."""

    @abstractmethod
    def units(self, name: str) -> str:
        """Empty if the column has none."""

    @abstractmethod
    def held(self) -> dict[str, Source]:
        """All that the rows depend on, each with its name for a message."""

    def read_into(self, name: str, rows: Rows, out: Array, threads: int, cache: ChunkCache) -> bool:
        """Fill `out` if the column is stored in its type and row shape. Returns whether it is."""
        return False

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        """A column as values and how often each is repeated, if that is known without reading it."""
        return None

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        """Equal for rows that share the chunks that cost most to read. A loader's order depends on them."""
        return as_array(rows) // self.cost(names).rows

    def block_edges(self, names: Sequence[str]) -> Array:
        """The first row of each block of a scan, and then the length. They depend on no rank or thread."""
        return subdivided([0, self.length], self.block_rows(names))

    def block_rows(self, names: Sequence[str], blocks: int = 1) -> int:
        """The rows of so many blocks: whole chunks, unless wide columns beside them take too much memory."""
        cost = self.cost(names)
        row_bytes = max(8, cost.row_bytes)
        chunks = max(1, int(blocks * BLOCK_BYTES / row_bytes) // cost.rows)
        return max(1, min(chunks * cost.rows, int(_LARGEST_BLOCK / row_bytes)))

    def useful_threads(self, names: Sequence[str], threads: int) -> int:
        return threads if threads > 1 and self.cost(names).suits_threads else 1

    def hint(self, name: str, names: Sequence[str]) -> str:
        """The end of the message that a table with these names lacks a column."""
        return suggestion(name, names)


class Selected(Contents):
    """Some rows of other contents, numbered anew."""

    def __init__(self, inner: Contents, rows: Rows) -> None:
        self._inner, self._rows = inner, rows
        self.length, self.names, self.depth = len(rows), inner.names, inner.depth

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        return self._inner.read(names, compose(self._rows, rows), threads, cache)

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        return self._inner.runs(name, compose(self._rows, rows))

    def cost(self, names: Sequence[str]) -> ReadCost:
        return self._inner.cost(names)

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        return self._inner.chunk_numbers(names, compose(self._rows, rows))

    def block_edges(self, names: Sequence[str]) -> Array:
        if not ascends(self._rows):  # Each block may need every chunk, so there are few.
            return subdivided([0, self.length], self.block_rows(names, 16))
        return np.unique(count_before(self._rows, self._inner.block_edges(names)))

    def units(self, name: str) -> str:
        return self._inner.units(name)

    def held(self) -> dict[str, Source]:
        rows, found = self._rows, self._inner.held()
        chosen = np.array([rows.start, rows.stop]) if isinstance(rows, range) else rows
        return found | {f"the selection of rows ({len(found)})": ArraySource(chosen)}


class Piece(NamedTuple):
    """The `rows` that lie in span `number`, which starts at row `first`, and their `place` among all."""

    rows: Rows
    place: slice
    number: int
    first: int = 0

    @property
    def own_rows(self) -> Rows:
        """Counted from the start of the span."""
        rows, first = self.rows, self.first
        return range(rows.start - first, rows.stop - first) if isinstance(rows, range) else rows - first


Split: TypeAlias = tuple[Array | None, list[Piece]]
"""The order in which some rows were put, unless they were in it, and their pieces."""


def split(rows: Rows, edges: Array) -> Split:
    """Sorted rows, with a piece for each span between two edges that has any."""
    order = None if ascends(rows) else as_array(rows).argsort(kind="stable")
    rows = rows if order is None else as_array(rows).take(order)
    counts = count_before(rows, edges)
    used = np.flatnonzero(counts[1:] > counts[:-1]).tolist()
    places = {number: slice(counts.item(number), counts.item(number + 1)) for number in used}
    return order, [Piece(rows[place], place, number, edges.item(number)) for number, place in places.items()]


def unsorted(values: Values, order: Array | None) -> Values:
    """Undo the order of a `Split`."""
    return values if order is None else values[order.argsort()]


def subdivided(edges: Sequence[int] | Array, step: int) -> Array:
    """Edges of blocks, with more between them so that none is longer than `step`."""
    return np.concatenate([*(np.arange(*span, step) for span in itertools.pairwise(edges)), edges[-1:]])


def text_source(facts: object) -> Source:
    """Facts that ranks must agree on, in the form that `held` gives."""
    return ArraySource(np.frombuffer(ascii(facts).encode(), np.uint8))


def held_by(several: Iterable[Contents]) -> dict[str, Source]:
    """What all of them depend on. Labels that they share are told apart."""
    found: dict[str, Source] = {}
    for label, source in (item for contents in several for item in contents.held().items()):
        found[f"{label} ({len(found)})" if label in found else label] = source
    return found


def common_length(lengths: Mapping[str, int], place: str) -> int:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise ValueError(
                f"the columns of {place} differ in length: {first!r} has {lengths[first]} rows, "
                f"and {name!r} has {length}"
            )
    return lengths.get(first, 0)
