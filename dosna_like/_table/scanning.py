"""Finding the rows that pass a cut, a block at a time on all ranks and threads."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._engine.job import Job
from dosna_like._errors import NoColumnError, suggestion
from dosna_like._grid import Array
from dosna_like._sources.blockwise import called
from dosna_like._system.threads import worker_context
from dosna_like._table.contents import Contents
from dosna_like._table.cuts import Cut
from dosna_like._table.ragged import Rows, Values, as_array, ascends, compose, count_before

_TRIAL_ROWS = 64


class _LazyColumns(Mapping[str, Values]):
    """A block's columns, each read when it is first asked for."""

    def __init__(self, contents: Contents, names: Sequence[str], rows: Rows) -> None:
        self._contents, self._names, self._rows = contents, names, rows
        self.read: dict[str, Values] = {}

    def __getitem__(self, name: str) -> Values:
        if name not in self._names:
            raise NoColumnError(f"the table has no column {name!r}{suggestion(name, self._names)}")
        if name not in self.read:
            self.read |= self._contents.read([name], self._rows, 1)
        return self.read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def passing(job: Job, contents: Contents, names: Sequence[str], rows: Rows, cut: Any) -> Array:
    """Collective. Those of the rows that pass, in their own order."""
    order = None if ascends(rows) else as_array(rows).argsort(kind="stable")
    ascending = rows if order is None else as_array(rows)[order]
    test, used = _tester(job, contents, names, ascending, cut)
    edges = count_before(ascending, contents.block_edges(used))
    blocks = list(itertools.starmap(range, itertools.pairwise(np.unique(edges).tolist())))

    found: dict[int, Array] = {-1: np.empty(0, np.int64)}

    def scan(number: int) -> None:
        found[number] = np.flatnonzero(test(blocks[number])) + blocks[number].start

    job.deal(scan, range(len(blocks)), job.threads)
    parts = {number: part for own in job.group.share(found) for number, part in own.items()}
    positions = np.concatenate([parts[number] for number in sorted(parts)])
    return as_array(compose(rows, positions if order is None else np.sort(order[positions])))


def _tester(
    job: Job, contents: Contents, names: Sequence[str], rows: Rows, cut: Any
) -> tuple[Callable[[range], Array], list[str]]:
    """A function from positions to their mask, and the columns that it reads."""
    if isinstance(cut, str):
        parsed = Cut(cut, names, contents.origin)
        parsed(contents.read(parsed.names, range(0), 1))  # Mistakes of type show before any work.

        def test_text(block: range) -> Array:
            return np.broadcast_to(parsed(contents.read(parsed.names, compose(rows, block), 1)), len(block))

        return test_text, parsed.names
    if not callable(cut):
        raise TypeError(
            f"a cut is a string or a function, not {type(cut).__name__}; for a mask, use table[mask]"
        )

    def test(block: range, columns: _LazyColumns | None = None) -> Array:
        columns = _LazyColumns(contents, names, compose(rows, block)) if columns is None else columns
        mask = np.asarray(called(cut, (slice(block.start, block.stop),), columns))
        if mask.dtype != bool or mask.shape != (len(block),):
            raise ValueError(
                f"a cut must return one bool per row; for {len(block)} rows it gave {mask.shape} {mask.dtype}"
            )
        return mask

    def trial() -> list[str]:
        """A few rows show which columns the function reads, and so how large a block may be."""
        block = range(min(len(rows), _TRIAL_ROWS))
        columns = _LazyColumns(contents, names, compose(rows, block))
        if block:
            with job.naming_blocks():
                test(block, columns)
        return list(columns.read)

    return test, job.group.first(lambda: worker_context().run(trial))
