"""Finding the rows that pass a cut, a block at a time on all ranks and threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._graph.blockwise import called
from dosna_like._graph.chunked import shared_cache
from dosna_like._table.computed import Block, LazyColumns, Scope, check_row_by_row, scope_of, trial_rows
from dosna_like._table.contents import Contents, split
from dosna_like._table.cuts.formula import Formula
from dosna_like._table.ragged import Rows, as_array, compose
from dosna_like.base.grid import Array
from dosna_like.base.threads import worker_context


def passing(job: Job, contents: Contents, names: list[str], rows: Rows, cut: Callable[..., Any]) -> Array:
    """Collective. Those of the rows that pass a formula or a user's function, in their own order."""
    scope = scope_of(contents, names)
    if isinstance(cut, Formula):
        used = cut.names
        cut.mask(contents.read(used, range(0), 1, shared_cache))  # Mistakes of type show before any work.
    else:
        used = job.group.first(lambda: worker_context().run(_trial, job, cut, scope, trial_rows(rows)))
    order, pieces = split(rows, contents.block_edges(used))
    found: dict[int, Array] = {-1: np.empty(0, np.int64)}

    def test(number: int) -> None:
        own, place, *_ = pieces[number]
        if isinstance(cut, Formula):
            mask = np.broadcast_to(cut.mask(contents.read(used, own, 1, shared_cache)), len(own))
        else:
            (block := Block(own, 1)).fetch([scope[name] for name in used])
            mask = _mask(cut, block.columns(scope), place)
        found[number] = np.flatnonzero(mask)
        found[number] += place.start

    job.deal(test, range(len(pieces)), contents.useful_threads(used, job.threads))
    parts = {number: part for own in job.group.share(found) for number, part in own.items()}
    positions = np.concatenate([parts[number] for number in sorted(parts)])
    return as_array(compose(rows, positions if order is None else np.sort(order[positions])))


def _trial(job: Job, cut: Callable[..., Any], scope: Scope, rows: Rows) -> list[str]:
    """A few rows show which columns a function reads, and so how large a block may be."""
    if not len(rows):
        return []
    columns = Block(rows, 1).columns(scope)
    with job.naming_blocks():
        mask, used = _mask(cut, columns, slice(0, len(rows))), list(columns.used)
    check_row_by_row("the cut", lambda given: np.asarray(cut(given)), columns, mask)
    return used


def _mask(cut: Callable[..., Any], columns: LazyColumns, place: slice) -> Array:
    mask, count = np.asarray(called(cut, (place,), columns)), place.stop - place.start
    if mask.dtype != bool or mask.shape != (count,):
        raise ValueError(
            f"a cut must return one bool per row; for {count} rows it gave {mask.shape} {mask.dtype}"
        )
    return mask
