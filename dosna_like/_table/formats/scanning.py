"""Reading all rows of a table on all ranks, in blocks and rounds that keep within their memory."""

import dataclasses
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._graph.chunked import Sized, shared_cache
from dosna_like._table import ragged
from dosna_like._table.contents import Contents
from dosna_like._table.formats import arrow
from dosna_like._table.ragged import Columns, Values, innermost
from dosna_like._table.text import string_lengths, text_kind
from dosna_like.base.grid import MIB
from dosna_like.base.threads import for_each, worker_context

BLOCK_BYTES = 16 * MIB
"""Of a block, if memory allows."""
_LEAST_PER_THREAD = 48 * MIB  # The allocators keep up to 15 MiB for each.
_MOST_HELD = 256 * MIB
_SAMPLE_ROWS = 256


_S = TypeVar("_S", bound=Sized)


class Scan:
    """Some columns of contents, in one collective call. Making it is collective."""

    LEAST_ROW_BYTES = 24
    """A narrow row still needs room for its place in an order."""

    def __init__(self, job: Job, contents: Contents, names: Sequence[str]) -> None:
        self.job, self.contents, self.names, self.resources = job, contents, list(names), job.resources()
        memory = self.resources.memory
        self.threads = max(1, min(self.resources.threads, memory // _LEAST_PER_THREAD))
        self.largest = memory // 32 // self.threads
        """The bytes of a block, whose work takes a few times as much."""
        self.held = min(memory // 12, max(_MOST_HELD, 2 * BLOCK_BYTES * self.threads))
        """The bytes of results that a rank may collect in a round."""
        self.empty: Columns
        """The columns without rows. Text has a fixed width, which tells str from bytes."""
        self.empty, self.row_bytes = job.group.first(lambda: worker_context().run(self._sample))

    @property
    def nbytes(self) -> int:
        """An estimate."""
        return int(self.row_bytes * self.contents.length)

    @functools.cached_property
    def schema(self) -> Any:
        return arrow.schema_of(self.empty)

    def _sample(self) -> tuple[Columns, float]:
        """The first rows show the sizes that no header gives: those of text, and of computed columns."""
        rows, empty, nbytes = range(min(self.contents.length, _SAMPLE_ROWS)), {}, 0
        stored = self.contents.cost(self.names).row_bytes if rows else 0
        rows = rows[: max(1, int(self.largest / max(1, stored)))]
        for name, values in self.read(rows).items():
            empty[name] = ragged.copied(values[:0])
            if (flat := innermost(values)).dtype == object:
                blank = np.empty((0, *flat.shape[1:]), "U1" if self._holds_str(name, values) else "S1")
                empty[name] = ragged.map_innermost(lambda _: blank, empty[name])  # noqa: B023
                nbytes += int(string_lengths(np.asarray(flat)).sum()) if text_kind(flat) else 0
            nbytes += ragged.nbytes_of(values)
        return empty, max(stored, nbytes / max(1, len(rows)), self.LEAST_ROW_BYTES)

    def _holds_str(self, name: str, first: Values) -> bool:
        """Objects show their kind of text only in a value, which a ragged column may have in any row."""
        if (flat := innermost(first if innermost(first).size else self.contents.first_values(name))).size:
            return text_kind(flat) == "str"
        known = self.contents.arrow([name], range(0)).get(name)
        return known is None or "binary" not in str(known.type)

    def blocks(self, nbytes: int | None = None) -> list[range]:
        """Runs of whole chunks of about so many bytes, unless those are too large. There is at least one."""
        length, share = self.contents.length, self.nbytes // (self.threads * self.job.group.size)
        nbytes = min(nbytes or BLOCK_BYTES, self.largest, max(share, BLOCK_BYTES // 16))
        rows = self.contents.block_edges(self.names) if length else np.zeros(1, np.int64)
        known = self.contents.bytes_before(rows)
        sizes = np.maximum(np.diff(rows) * self.row_bytes, 0 if known is None else np.diff(known))
        edges, filled = [0], 0.0
        for (start, stop), size in zip(itertools.pairwise(rows.tolist()), sizes.tolist(), strict=True):
            if filled and filled + size > nbytes:
                edges.append(start)
                filled = 0
            pieces, filled = min(stop - start, math.ceil(size / (2 * self.largest))), filled + size
            edges += [start + (stop - start) * piece // pieces for piece in range(1, pieces)]
        return list(itertools.starmap(range, itertools.pairwise([*edges, length])))

    def read(self, rows: range, names: Sequence[str] | None = None) -> Columns:
        return self.contents.read(self.names if names is None else names, rows, 1, shared_cache)

    def arrow(self, rows: range, schema: Any) -> Any:
        """The columns that a schema names, as Arrow's table."""
        own = self.contents.arrow(schema.names, rows)  # Reading checks a file that has another type.
        arrays = {name: array for name, array in own.items() if array.type == self.schema.field(name).type}
        rest = [name for name in schema.names if name not in arrays]
        arrays |= {
            name: arrow.as_arrow(name, x) for name, x in (self.read(rows, rest) if rest else {}).items()
        }
        return arrow.table_of(arrays, schema)

    def in_rounds(
        self, task: Callable[[int], Iterator[_S]], count: int, flush: Callable[[list[tuple[int, _S]]], None]
    ) -> None:
        """Collective. Deal out tasks in their order, as many at a time as the ranks can hold results of.

        After each round `flush`, which is collective, takes this rank's results and the numbers of their
        tasks. A task that gives several results may go on in the next round.
        """
        group, quiet = self.job.group, dataclasses.replace(self.job, progress=False)
        current = _Round[_S](self.held, {})
        dealt, largest, unfinished = 0, max(1, min(self.nbytes // max(1, count), self.largest)), False

        def advance(number: int) -> None:
            if current.advance(number, task):
                progress.advance()

        with self.job.tracked(count) as progress:
            while dealt < count or unfinished:
                with arrow.within_memory():
                    if unfinished:
                        for_each(advance, list(current.waiting), self.threads)
                    else:
                        each = max(1, self.held // largest // self.threads) * self.threads
                        numbers = range(dealt, dealt := min(count, dealt + each * group.size))
                        quiet.deal(advance, numbers, self.threads)
                    own = max(current.sizes.values(), default=0), bool(current.waiting)
                    seen, unfinished = group.fold(own, lambda a, b: (max(a[0], b[0]), a[1] or b[1]))
                    largest = max(largest, seen)
                    flush(sorted(current.results, key=operator.itemgetter(0)))
                    current = _Round(self.held, current.waiting)
                progress.report()
            group.barrier()


class _Round(Generic[_S]):
    """What a rank's tasks have given since the last flush."""

    def __init__(self, room: int, waiting: dict[int, tuple[_S, Iterator[_S]]]) -> None:
        self._room, self._lock = room, threading.Lock()
        self.waiting = waiting
        """The next result and the rest of each task that has run out of room."""
        self.results: list[tuple[int, _S]] = []
        self.sizes: dict[int, int] = {}

    def advance(self, number: int, task: Callable[[int], Iterator[_S]]) -> bool:
        """Take a task's first result, and more while there is room. Returns whether it is done."""
        first, rest = self.waiting.pop(number, None) or (None, task(number))
        for result in itertools.chain([] if first is None else [first], rest):
            with self._lock:
                if number in self.sizes and self._room < result.nbytes:
                    self.waiting[number] = result, rest
                    return False
                self._room -= result.nbytes
                self.sizes[number] = self.sizes.get(number, 0) + result.nbytes
                self.results.append((number, result))
        return True
