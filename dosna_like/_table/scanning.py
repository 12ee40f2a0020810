"""Finding the rows that pass a cut, a block at a time on all ranks and threads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._base.grid import Array
from dosna_like._execute.job import Job
from dosna_like._graph.blockwise import called
from dosna_like._system.threads import worker_context
from dosna_like._table.computed import Block, BlockColumns, scope_of, trial_rows
from dosna_like._table.contents import Blocks, Contents
from dosna_like._table.cuts import Formula
from dosna_like._table.ragged import Rows, as_array, compose
from dosna_like._table.row_by_row import check_row_by_row

_Test = Callable[[Rows, int], Array]
"""The mask of some rows, the first of which has that position in the scan."""


def scan(job: Job, contents: Contents, names: Sequence[str], count: int, task: Callable[[int], None]) -> None:
    """Collective. Do the task for each of so many blocks, which reads these columns."""
    job.deal(task, range(count), job.threads if contents.suits_threads(names) else 1)


def passing(
    job: Job, contents: Contents, names: Sequence[str], rows: Rows, cut: Any, variables: Any
) -> Array:
    """Collective. Those of the rows that pass, in their own order."""
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"variables must map names to values, and cannot be {type(variables).__name__}")
    if isinstance(cut, str):
        test, used = _formula_test(contents, Formula(cut, names, "cut", contents.hint, variables))
    elif not callable(cut):
        raise TypeError(
            f"a cut is a string or a function, not {type(cut).__name__}; for a mask, use table[mask]"
        )
    elif variables:
        raise ValueError("variables= are for a cut that is a string; a function can use Python's own")
    else:
        test, used = _function_test(job, contents, names, rows, cut)
    blocks = Blocks(contents, used, rows)
    found: dict[int, Array] = {-1: np.empty(0, np.int64)}

    def test_block(number: int) -> None:
        start = blocks.edges[number]
        found[number] = np.flatnonzero(test(blocks[number], start))
        found[number] += start

    scan(job, contents, used, len(blocks), test_block)
    parts = {number: part for own in job.group.share(found) for number, part in own.items()}
    positions = np.concatenate([parts[number] for number in sorted(parts)])
    return as_array(compose(rows, positions if blocks.order is None else np.sort(blocks.order[positions])))


def _formula_test(contents: Contents, cut: Formula) -> tuple[_Test, list[str]]:
    """The test, and the columns that it reads."""

    def test(rows: Rows, start: int) -> Array:
        return np.broadcast_to(cut.mask(contents.read(cut.names, rows, 1)), len(rows))

    test(range(0), 0)  # Mistakes of type show before any work.
    return test, cut.names


def _function_test(
    job: Job, contents: Contents, names: Sequence[str], rows: Rows, cut: Callable[..., Any]
) -> tuple[_Test, list[str]]:
    scope = scope_of(contents, names)

    def test(own: Rows, start: int, columns: BlockColumns | None = None) -> Array:
        if columns is None:
            columns = BlockColumns(scope, block := Block(own, 1))
            block.fetch([scope[name] for name in used])
        mask = np.asarray(called(cut, (slice(start, start + len(own)),), columns))
        if mask.dtype != bool or mask.shape != (len(own),):
            raise ValueError(
                f"a cut must return one bool per row; for {len(own)} rows it gave {mask.shape} {mask.dtype}"
            )
        return mask

    def trial() -> list[str]:
        """A few rows show which columns the function reads, and so how large a block may be."""
        some = trial_rows(rows)
        columns = BlockColumns(scope, Block(some, 1))
        if not len(some):
            return []
        with job.naming_blocks():
            mask, names = test(some, 0, columns), list(columns.used)
        check_row_by_row("the cut", lambda given: np.asarray(cut(given)), columns, mask)
        return names

    used = job.group.first(lambda: worker_context().run(trial))
    return test, used
