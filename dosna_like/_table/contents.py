"""What a table selects from: named columns of one length."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._base.errors import suggestion
from dosna_like._base.grid import MIB, Array, Region, whole
from dosna_like._base.spans import read_box
from dosna_like._dataset import Expression
from dosna_like._dataset.readable import slot_of
from dosna_like._dataset.slots import Slot
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._graph.derived import demands, graph
from dosna_like._graph.reduced import AlongAxes
from dosna_like._table.columns import Grain
from dosna_like._table.ragged import Rows, Values, as_array, ascends, compose, count_before
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source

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
    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        """The caller's own copy of these rows. Each needed chunk is decoded once."""

    def read_into(self, name: str, rows: Rows, out: Array, threads: int, cache: ChunkCache) -> bool:
        """Fill `out` if the column is stored in its type and row shape. Returns whether it is."""
        return False

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        """A column as values and how often each is repeated, if that is known without reading it."""
        return None

    @abstractmethod
    def grain(self, names: Sequence[str]) -> Grain:
        """The columns taken together."""

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        """Equal for rows that share the chunks that cost most to read."""
        return as_array(rows) // self.grain(names).rows

    def block_edges(self, names: Sequence[str]) -> Array:
        """The first row of each block of a scan, and then the length."""
        return np.append(np.arange(0, self.length, block_rows(self.grain(names))), self.length)

    def suits_threads(self, names: Sequence[str]) -> bool:
        """False if the columns lie in such small pieces that threads would queue for the interpreter."""
        return True

    def entries(self, rows: Rows) -> Rows:
        """The number of each row in the table first opened."""
        return rows

    def units(self, name: str) -> str:
        return ""

    @abstractmethod
    def held(self) -> dict[str, Source]:
        """All that the rows depend on, each with its name for a message."""

    def check_same(self, job: Job, remedy: str) -> None:
        """Collective."""
        if job.group.size > 1:
            check_same(job, "columns", self.held(), f"use the same on all, or {remedy}")

    def hint(self, name: str, names: Sequence[str]) -> str:
        """The end of the message that a table with these names lacks a column."""
        return suggestion(name, names)


class Selected(Contents):
    """Some rows of other contents, numbered anew."""

    def __init__(self, inner: Contents, rows: Rows) -> None:
        self._inner: Contents = inner._inner if isinstance(inner, Selected) else inner
        self._rows: Rows = compose(inner._rows, rows) if isinstance(inner, Selected) else rows
        self.length, self.names, self.depth = len(rows), inner.names, inner.depth

    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        return self._inner.read(names, compose(self._rows, rows), threads, cache)

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        return self._inner.runs(name, compose(self._rows, rows))

    def grain(self, names: Sequence[str]) -> Grain:
        return self._inner.grain(names)

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        return self._inner.chunk_numbers(names, compose(self._rows, rows))

    def block_edges(self, names: Sequence[str]) -> Array:
        if not ascends(self._rows):  # Each block may need every chunk, so there are few.
            return np.append(np.arange(0, self.length, block_rows(self.grain(names), 16)), self.length)
        return np.unique(count_before(self._rows, self._inner.block_edges(names)))

    def suits_threads(self, names: Sequence[str]) -> bool:
        return self._inner.suits_threads(names)

    def entries(self, rows: Rows) -> Rows:
        return self._inner.entries(compose(self._rows, rows))

    def units(self, name: str) -> str:
        return self._inner.units(name)

    def held(self) -> dict[str, Source]:
        rows = self._rows
        chosen = np.array([rows.start, rows.stop]) if isinstance(rows, range) else rows
        found = self._inner.held()
        return found | {f"the selection of rows ({len(found)})": ArraySource(chosen)}

    def hint(self, name: str, names: Sequence[str]) -> str:
        return self._inner.hint(name, names)


class Blocks(Sequence[Rows]):
    """Some rows in ascending order, cut where the contents' blocks end. They depend on no rank or thread."""

    def __init__(self, contents: Contents, names: Sequence[str], rows: Rows) -> None:
        self.order = None if ascends(rows) else as_array(rows).argsort(kind="stable")
        """The position that each of the ascending rows had, unless they were given so."""
        self._rows = rows if self.order is None else as_array(rows)[self.order]
        self.edges: list[int] = np.unique(count_before(self._rows, contents.block_edges(names))).tolist()

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, number: Any) -> Any:
        return self._rows[self.edges[number] : self.edges[number + 1]]

    def in_given_order(self, values: Values) -> Values:
        return values if self.order is None else values[self.order.argsort()]


class FileBytes(Source):
    """A whole file as it was opened, for comparing the copies that hosts have of it."""

    def __init__(self, file: File) -> None:
        self._file, size = file, file.marks.signature[0]
        self.layout = Layout((size,), np.dtype(np.uint8), (size,), np.uint8(0))

    def read_into(self, region: Region, out: Array) -> None:
        read_box(self._file.open().read_into, 0, self.layout.shape, region, out)

    def origin(self) -> str:
        return self._file.origin

    def stamp(self) -> str:
        return str(self._file.signature())


def text_source(facts: object) -> Source:
    """Facts that ranks must agree on, in the form that `held` gives."""
    return ArraySource(np.frombuffer(ascii(facts).encode(), np.uint8))


def subdivided(edges: Array, step: int) -> Array:
    """Edges of blocks, with more between them so that none is longer than `step`."""
    return np.concatenate([*(np.arange(*span, step) for span in itertools.pairwise(edges)), edges[-1:]])


def held_by(several: Sequence[Contents]) -> dict[str, Source]:
    """What all of them depend on. Labels that they share are told apart."""
    found: dict[str, Source] = {}
    for label, source in (item for contents in several for item in contents.held().items()):
        found[f"{label} ({len(found)})" if label in found else label] = source
    return found


def block_rows(grain: Grain, blocks: int = 1) -> int:
    """The rows of so many blocks: whole chunks, unless wide columns beside them take too much memory."""
    row_bytes = max(8, grain.row_bytes)
    chunks = max(1, int(blocks * BLOCK_BYTES / row_bytes) // grain.rows)
    return max(1, min(chunks * grain.rows, int(_LARGEST_BLOCK / row_bytes)))


def together(grains: Sequence[Grain]) -> Grain:
    """The costliest column sets the rows."""
    costliest = max(grains, default=Grain(False, 0, 1))
    return costliest._replace(row_bytes=sum(grain.row_bytes for grain in grains))


def _refuse_reductions_over_rows(data: Expression) -> None:
    """Each read would compute one anew, from all rows."""
    source = data._slot.get()
    shape = source.layout.shape
    if (
        not shape
        or shape[0] < 2
        or not all(shape)
        or not any(isinstance(x, AlongAxes) for x in graph(source))
    ):
        return
    first, last = (demands(source, (slice(row, row + 1), *whole(shape[1:]))) for row in (0, shape[0] - 1))
    for one, other in zip(first, last, strict=True):
        if isinstance(one.node, AlongAxes) and one.boxes and one.boxes == other.boxes:
            raise ValueError(
                f"every row of {data.name!r} needs the same lazy reduction, which each read would repeat; "
                "compute that first, as in x - x.mean(), or persist the expression"
            )


def column_slot(data: Any) -> Slot:
    """A dataset's own slot, so that the table follows it when it is replaced, unless it grows."""
    if not isinstance(data, Expression):
        return slot_of(data)
    _refuse_reductions_over_rows(data)
    return Slot(data.name, data._reading.get()) if data._slot.grows else data._reading


def common_length(lengths: Mapping[str, int], place: str) -> int:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise ValueError(
                f"the columns of {place} differ in length: {first!r} has {lengths[first]} rows, "
                f"and {name!r} has {length}"
            )
    return lengths.get(first, 0)
