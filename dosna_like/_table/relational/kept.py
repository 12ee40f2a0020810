"""Rows that a collective call has made, as Arrow's batches in the scratch of arrays.

Their size is not known beforehand. So they go into one dataset of bytes after another: in the ranks' memory
while that has room, and then in a file.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._execute.scratch import Scratch, free_unused, outlasting
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table import contents
from dosna_like._table.contents import Attrs, Contents, Piece, ReadCost, read_pieces, split
from dosna_like._table.formats import arrow
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.ragged import Columns, Rows, offsets_of
from dosna_like.base import host
from dosna_like.base.grid import MIB, Array
from dosna_like.base.threads import for_each
from dosna_like.storage import Draft, Layout, Source

_BATCH = np.dtype([(name, np.int64) for name in ("task", "label", "rows", "nbytes", "store", "offset")])


class Result(NamedTuple):
    """Some rows in batches, each with a label."""

    batches: list[Any]
    records: Array
    sizes: Array
    """The bytes of each column, which do not depend on how the rows are cut."""

    @classmethod
    def of(cls, table: Any, edges: Array | None = None) -> "Result":
        """The rows between two `edges` get the number of the first as their label."""
        pa, batches, records = arrow.pyarrow(), [], []
        whole = pa.record_batch(list(map(arrow.contiguous, table.columns)), schema=table.schema)
        sizes = np.array(list(map(_size, whole.columns)), np.int64)
        step = max(1, contents.BLOCK_BYTES * len(whole) // max(1, int(sizes.sum())))
        for label, (start, stop) in enumerate(
            itertools.pairwise([0, len(whole)] if edges is None else edges)
        ):
            for first in range(start, stop, step):
                batches.append(batch := whole.slice(first, min(step, stop - first)))
                records.append((0, label, len(batch), pa.ipc.get_record_batch_size(batch), 0, 0))
        return cls(batches, np.array(records, _BATCH), sizes)

    @property
    def nbytes(self) -> int:
        return int(self.records["nbytes"].sum())


def _size(array: Any) -> int:
    if hasattr(array, "flatten"):
        return 8 * len(array) + _size(array.flatten())
    if not len(array) or not arrow.is_text(array.type):
        return len(array) and len(array) * max(1, int(array.type.bit_width) // 8)
    offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :]
    return int(8 * len(array) + offsets[len(array)] - offsets[0])


class Kept(Contents):
    """`records` has an entry for each batch, in the order of the rows. `sizes` are those of the columns."""

    def __init__(self, schema: Any, stores: Sequence[Source], records: Array, sizes: Array) -> None:
        self.schema, self._stores, self.records, self._sizes = schema, stores, records, sizes
        self._starts = offsets_of(records["rows"])
        self.length, self.names = int(self._starts[-1]), schema.names
        self.attributes: Mapping[str, Attrs] = {}
        """As `described` gives them."""
        self._token = object()

    def only(self, chosen: Array) -> "Kept":
        """Some of the batches."""
        records = self.records[chosen]
        share = records["nbytes"].sum() / max(1, self.records["nbytes"].sum())
        return Kept(self.schema, self._stores, records, self._sizes * share)

    @classmethod
    def joined(cls, parts: Sequence["Kept"], order: Callable[[Array], Array]) -> "Kept":
        """The batches of all, which are put in the `order` of their records."""
        records = np.concatenate([part.records for part in parts])
        firsts = offsets_of(np.array([len(part._stores) for part in parts]))[:-1]
        records["store"] += firsts.repeat([len(part.records) for part in parts])
        stores, sizes = [store for part in parts for store in part._stores], [part._sizes for part in parts]
        return cls(parts[0].schema, stores, records[order(records)], functools.reduce(operator.add, sizes))

    def _batch(self, number: int, cache: ChunkCache | None) -> Any:
        _, _, _, nbytes, store, offset = self.records[number].item()
        pa, source, region = arrow.pyarrow(), self._stores[store], (slice(offset, offset + nbytes),)
        if cache is None or source.as_array() is not None:
            data = source.peek(region)
        else:
            data = cache.load((self._token, number), lambda: source.peek(region))
        return pa.ipc.read_record_batch(pa.py_buffer(data), self.schema)

    def _rows(self, piece: Piece, names: Sequence[str], cache: ChunkCache) -> Any:
        own = piece.own_rows
        is_used_up = isinstance(own, range) and len(own) == self.records["rows"][piece.number]
        batch = self._batch(piece.number, None if is_used_up else cache).select(names)
        return batch.slice(own.start, len(own)) if isinstance(own, range) else batch.take(own)

    def table(self, numbers: Iterable[int]) -> Any:
        """These batches as one of Arrow's tables."""
        return arrow.pyarrow().Table.from_batches(
            [self._batch(number, None) for number in numbers], self.schema
        )

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        def converted(batch: Any) -> Columns:
            return {name: arrow.from_arrow(f"column {name!r}", batch[name]) for name in names}

        if not len(rows):
            return converted(self.schema.empty_table())
        return read_pieces(
            lambda piece: converted(self._rows(piece, names, cache)), rows, self._starts, threads
        )

    def arrow(self, names: Sequence[str], rows: range) -> dict[str, Any]:
        batches = [self._rows(piece, names, shared_cache) for piece in split(rows, self._starts)[1]]
        table = arrow.pyarrow().Table.from_batches(batches) if batches else self.schema.empty_table()
        return {name: table[name] for name in names}

    def cost(self, names: Sequence[str]) -> ReadCost:
        """It does not tell of the batches, since those depend on the ranks and their memory."""
        nbytes = sum(self._sizes[self.schema.get_field_index(name)] for name in names)
        row_bytes = float(nbytes / max(1, self.length))
        return ReadCost(False, row_bytes, max(1, int(MIB // 4 / max(8, row_bytes))))

    def bytes_before(self, rows: Array) -> Array | None:
        return np.asarray(np.interp(rows, self._starts, offsets_of(self.records["nbytes"])))

    def units(self, name: str) -> str:
        return str(self.attributes.get(name, {}).get("units", ""))

    def attrs(self, path: str) -> Attrs:
        found = self.attributes.get(path, {})
        return {key: value for key, value in found.items() if key != "units" or path not in self.names}

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield "the batches of a result", self.records
        yield from (("the rows of a result", store) for store in self._stores)


def keep(
    scan: Scan, schema: Any, task: Callable[[int], Iterator[Result]], count: int, nbytes: int = 0
) -> Kept:
    """Collective. The results of some tasks, in their order. `nbytes` is about their size, if known."""
    group = scan.job.group
    free_unused(group)
    with contextlib.ExitStack() as stack, group.together():
        keeper = _Keeper(scan, stack.enter_context(contextlib.closing(Scratch())), len(schema), nbytes)
        scan.in_rounds(task, count, keeper.add)
        stores = keeper.finish()
        stack.pop_all()
    records = np.concatenate(keeper.records)
    return Kept(schema, stores, records[records["task"].argsort(kind="stable")], keeper.sizes)


class _Keeper:
    """Its calls are collective."""

    def __init__(self, scan: Scan, scratch: Scratch, columns: int, nbytes: int) -> None:
        self._scan, self._group, self._scratch, self._expected = scan, scan.job.group, scratch, nbytes
        self.records, self.sizes = [np.empty(0, _BATCH)], np.zeros(columns, np.int64)
        self._held: list[Result] = []
        self._drafts: list[Draft] = []
        self._used = self._total = 0
        """The bytes in the last draft, and in all."""
        resources = scan.job.resources()
        # Under a limit, the rounds need some of the memory that persisted arrays may have.
        self._room = resources.pooled - bool(host.memory_setting()) * resources.ranks * resources.memory // 4

    def add(self, done: list[tuple[int, Result]]) -> None:
        """Small results wait for more, since each dataset in memory takes a mapping or a window."""
        for number, result in done:
            result.records["task"] = number
            self._held.append(result)
        if self._group.fold(sum(result.nbytes for result in self._held), max) >= self._scan.held // 3:
            self._write(*self._placed())

    def finish(self) -> list[Source]:
        """Every rank gets its own copy of a small result, which then needs no scratch."""
        batches, edges = self._placed()
        if not self._drafts and edges[-1] <= self._scan.resources.small // 8:
            data = self._group.fold(b"".join(batch.serialize() for batch in batches), operator.add)
            return [ArraySource(np.frombuffer(data, np.uint8))]
        self._write(batches, edges)
        self._group.barrier()
        return outlasting(self._group, self._scratch, list(map(self._scratch.finished, self._drafts)))

    def _placed(self) -> tuple[list[Any], list[int]]:
        """The batches that this rank holds, and their edges among all. The last edge is the end of all."""
        held, self._held, group = self._held, [], self._group
        own = np.concatenate([self.records[0], *(result.records for result in held)])
        everyone = group.share((own, sum(result.sizes for result in held)))
        self.sizes += sum(sizes for _, sizes in everyone)
        self.records.append(new := np.concatenate([records for records, _ in everyone]))
        edges, first = offsets_of(new["nbytes"]), sum(len(records) for records, _ in everyone[: group.rank])
        new["offset"] = edges[:-1]
        return [batch for result in held for batch in result.batches], edges[first:].tolist()

    def _write(self, batches: Sequence[Any], edges: Sequence[int]) -> None:
        def write(number: int) -> None:
            start, stop = (self._used + edge for edge in edges[number : number + 2])
            self._drafts[-1].write(
                (slice(start, stop),), np.frombuffer(batches[number].serialize(), np.uint8)
            )

        if nbytes := edges[-1]:
            if not self._drafts or self._used + nbytes > self._drafts[-1].layout.nbytes:
                self._begin_draft(nbytes)
            self.records[-1]["store"] = len(self._drafts) - 1
            self.records[-1]["offset"] += self._used
            for_each(write, range(len(batches)), self._scan.threads)
            self._used, self._total = self._used + nbytes, self._total + nbytes

    def _begin_draft(self, nbytes: int) -> None:
        """A file takes no room until it is written, so it is made for many rounds."""
        fits = max(2 * self._expected, self._total + 2 * nbytes) <= self._room
        if not (in_memory := fits and self._scratch.has_memory(self._group)):
            self._room, nbytes = 0, max(8 * nbytes, self._total)
        layout = Layout((nbytes,), np.dtype(np.uint8), (min(nbytes, MIB),), np.uint8(0))
        self._drafts.append(self._scratch.draft(self._group, layout, in_memory))
        self._used = 0
