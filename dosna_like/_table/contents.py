"""What a table selects from: named columns of one length, which are read by rows.

Stored columns, Parquet files and windows of images hold data. All other contents are made of contents: by
selecting rows, by stacking them, by following a join, or by computing columns.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table import ragged
from dosna_like._table.ragged import Columns, Rows, Values, as_array, ascends, compose, count_before
from dosna_like.base.errors import suggestion
from dosna_like.base.grid import MIB, Array
from dosna_like.base.threads import in_order
from dosna_like.io.files import File
from dosna_like.storage import Source

_T = TypeVar("_T")
Attrs: TypeAlias = dict[str, Any]

BLOCK_BYTES = 2 * MIB
_LARGEST_BLOCK = 128 * MIB


class ReadCost(NamedTuple):
    """What it costs to read some columns. The defaults are those of no column."""

    decodes: bool = False
    row_bytes: float = 0
    rows: int = 1
    """How many rows are best read together."""
    suits_threads: bool = True
    """False if they lie in such small pieces that threads would queue for the interpreter."""


def together(costs: Sequence[ReadCost]) -> ReadCost:
    """The costliest column decides all but the size of a row."""
    costliest = max(costs, default=ReadCost())
    return costliest._replace(row_bytes=sum(cost.row_bytes for cost in costs))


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
    def dependencies(self) -> Iterator[tuple[str, object]]:
        """All that the rows depend on: sources, arrays and plain values, each with its name for a message."""

    def sources(self) -> dict[str, Source]:
        """The dependencies, in the form in which ranks compare them."""
        found: dict[str, Source] = {}
        for label, item in self.dependencies():
            if not isinstance(item, Source | np.ndarray):
                item = np.frombuffer(ascii(item).encode(), np.uint8)
            label = f"{label} ({len(found)})" if label in found else label
            found[label] = item if isinstance(item, Source) else ArraySource(item)
        return found

    def read_into(self, name: str, rows: Rows, out: Array, threads: int, cache: ChunkCache) -> bool:
        """Fill `out` if the column is stored in its type and row shape. Returns whether it is."""
        return False

    def attrs(self, path: str) -> Attrs:
        """Those of a column, of a nested table, or for "" of the whole table. Units are apart."""
        return {}

    def described(self, names: Sequence[str]) -> dict[str, Attrs]:
        """By path, the attributes and units of these columns, and of the tables that hold them."""
        tables = (name[:end] for name in names for end, letter in enumerate(name) if letter == ".")
        found = {path: self.attrs(path) for path in dict.fromkeys(["", *tables, *names])}
        return found | {name: found[name] | {"units": unit} for name in names if (unit := self.units(name))}

    def arrow(self, names: Sequence[str], rows: range) -> dict[str, Any]:
        """Those of the columns that are held as Arrow's arrays, which then need no conversion."""
        return {}

    def first_values(self, name: str) -> Values:
        """Some rows with a value, if there is one. Only that shows whether objects are str or bytes."""
        found = self.read([name], range(min(self.length, 64)), 1, shared_cache)[name]
        edges = [] if ragged.innermost(found).size else self.block_edges([name]).tolist()
        blocks = (
            self.read([name], range(*ends), 1, shared_cache)[name] for ends in itertools.pairwise(edges)
        )
        return next((values for values in blocks if ragged.innermost(values).size), found)

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        """A column as values and how often each is repeated, if that is known without reading it."""
        return None

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        """Equal for rows that share the chunks that cost most to read. A loader's order depends on them."""
        return as_array(rows) // self.cost(names).rows

    def block_edges(self, names: Sequence[str]) -> Array:
        """The first row of each block of a scan, and then the length. They depend on no rank or thread."""
        return subdivided([0, self.length], self.block_rows(names))

    def bytes_before(self, rows: Array) -> Array | None:
        """About what all columns take up to each of these rows, if that is known. Rows may differ greatly."""
        return None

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

    def arrow(self, names: Sequence[str], rows: range) -> dict[str, Any]:
        own = compose(self._rows, rows)
        return self._inner.arrow(names, own) if isinstance(own, range) else {}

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

    def attrs(self, path: str) -> Attrs:
        return self._inner.attrs(path)

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield from self._inner.dependencies()
        yield "the selection of rows", self._rows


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


def read_pieces(read: Callable[[Piece], Columns], rows: Rows, edges: Array, threads: int) -> Columns:
    """Read one or more rows, a piece between two edges at a time."""
    order, pieces = split(rows, edges)
    found = list(in_order(read, pieces, threads))
    names = list(found[0])
    return {name: unsorted(ragged.concatenate([each.pop(name) for each in found]), order) for name in names}


def subdivided(edges: Sequence[int] | Array, step: int) -> Array:
    """Edges of blocks, with more between them so that none is longer than `step`."""
    return np.concatenate([*(np.arange(*span, step) for span in itertools.pairwise(edges)), edges[-1:]])


def common_length(lengths: Mapping[str, int], place: str) -> int:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise ValueError(
                f"the columns of {place} differ in length: {first!r} has {lengths[first]} rows, "
                f"and {name!r} has {length}"
            )
    return lengths.get(first, 0)


def distinctly(columns: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    found: dict[str, _T] = {}
    for name, column in columns:
        if name in found:
            raise ValueError(f"two columns would both be named {name!r}")
        found[name] = column
    return found
