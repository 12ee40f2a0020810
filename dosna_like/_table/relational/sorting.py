"""A sample sort: rows are shuffled into ranges of keys, each of which fits into a block.

A sample gives the bounds. Each block is cut into Arrow batches by range, which go to the scratch of arrays.
Each range is then sorted on its own, or divided again if it is too large. `group_by` sends the partial
results of fixed blocks the same way, and `merge` sorts both sides unless every rank can hold the right one.
The sizes of text and ragged rows are not known beforehand, so blocks are dealt in rounds, and there is no
plan to explain. Keys become integers, since NumPy sorts those five times as fast as Arrow sorts floats.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._table.formats import arrow
from dosna_like._table.formats.scanning import BLOCK_BYTES, Scan
from dosna_like._table.ragged import offsets_of
from dosna_like._table.relational.kept import Kept, Result, keep
from dosna_like._table.relational.keys import Key, order_of
from dosna_like.base.grid import KIB, MIB, Array

_RANGE_BYTES = 8 * MIB  # If memory allows. So much stays in the processor's cache while it is sorted.
_MOST_RANGES, _LEAST_BATCH = 256, 4 * KIB  # Beyond these, it is quicker to divide each range again.
_SAMPLES_PER_RANGE = 32


class Shuffle(NamedTuple):
    """What is done to the rows of each range of keys."""

    keys: Sequence[Key]
    finish: Callable[[Any], Any]
    """It takes them as Arrow's table, where those with equal keys are in their first order."""
    schema: Any
    """That of its results."""
    splits_ties: bool
    """Whether the rows of one key may go to several ranges."""


def sorted_rows(scan: Scan, keys: Sequence[Key], given: Any, names: Sequence[str]) -> Kept:
    """Collective. Some of the columns in a stable order. All are read in the types of the schema `given`."""

    def finish(table: Any) -> Any:
        return arrow.taken(table.select(names), order_of(table, keys))

    return by_ranges(scan, given, Shuffle(keys, finish, given.empty_table().select(names).schema, True))


def by_ranges(scan: Scan, given: Any, shuffle: Shuffle) -> Kept:
    """Collective. The results of all ranges, in the order of the keys."""
    job, blocks = scan.job, scan.blocks(max(BLOCK_BYTES, scan.nbytes // _MOST_RANGES))

    def finished(table: Any) -> Iterator[Result]:
        if table.nbytes > 2 * scan.largest:
            remedy = "aggregate with something else than list, or allow more with memory="
            job.check_memory(3 * table.nbytes, "the rows of one key", remedy)
        yield Result.of(shuffle.finish(table))

    if len(blocks) == 1:
        return keep(scan, shuffle.schema, lambda _: finished(scan.arrow(blocks[0], given)), 1)
    most = min(_MOST_RANGES, max(16, scan.largest // _LEAST_BATCH))
    count = min(most, max(len(blocks), scan.nbytes // min(_RANGE_BYTES, scan.largest)))
    runs = _shuffled(scan, given, shuffle, blocks, count)
    labels, by_label = runs.records["label"], runs.records["label"].argsort(kind="stable")
    starts = offsets_of(np.bincount(labels, minlength=count))
    rows, nbytes = (np.bincount(labels, runs.records[name], count) for name in ("rows", "nbytes"))
    is_large = (np.maximum(nbytes, scan.LEAST_ROW_BYTES * rows) > 2 * scan.largest) & (rows < runs.length)
    small = np.flatnonzero(~is_large & (rows > 0))

    def finish(number: int) -> Iterator[Result]:
        return finished(runs.table(by_label[starts[small[number]] : starts[small[number] + 1]]))

    parts = [keep(scan, shuffle.schema, finish, len(small), scan.nbytes)]
    parts[0].records["label"] = small[parts[0].records["task"]]
    for label in np.flatnonzero(is_large):
        parts.append(by_ranges(Scan(job, runs.only(labels == label), given.names), given, shuffle))
        parts[-1].records["label"] = label
    return Kept.joined(parts, lambda records: records["label"].argsort(kind="stable"))


def _shuffled(scan: Scan, given: Any, shuffle: Shuffle, blocks: Sequence[range], count: int) -> Kept:
    """Collective. The rows of each block, in batches whose labels are their ranges."""
    pa, keys = arrow.pyarrow(), shuffle.keys
    bounds, origins = _bounds(scan, given, keys, blocks, count)

    most = max(1, int(max(_RANGE_BYTES, scan.nbytes / _MOST_RANGES) / scan.row_bytes))

    def divide(number: int) -> Iterator[Result]:
        """Rows that tie with a bound come after it, unless it is from a later block."""
        block, is_before = scan.arrow(blocks[number], given), (origins <= number) | (not shuffle.splits_ties)
        before, after = bounds.filter(is_before), bounds.filter(~is_before)
        length = math.ceil(len(block) / math.ceil(len(block) / most))
        for table in (block.slice(start, length) for start in range(0, len(block), length)):
            order = order_of(pa.concat_tables([before, table.select(bounds.column_names), after]), keys)
            is_bound = (order < len(before)) | (order >= len(before) + len(table))
            edges = np.flatnonzero(is_bound) - np.arange(len(bounds))
            rows = order[~is_bound] - len(before)
            yield Result.of(arrow.taken(table, rows), np.concatenate([[0], edges, [len(table)]]))

    return keep(scan, given, divide, len(blocks), scan.nbytes)


def _bounds(
    scan: Scan, given: Any, keys: Sequence[Key], blocks: Sequence[range], count: int
) -> tuple[Any, Array]:
    """Collective. The keys at which so many ranges of equal length meet, and the block that each is from."""
    pa, samples = arrow.pyarrow(), dict[int, Any]()
    schema = pa.schema([given.field(name) for name in dict.fromkeys(key.name for key in keys)])

    def sample(number: int) -> None:
        length = len(blocks[number])
        size = min(length, 1 + count * _SAMPLES_PER_RANGE * length // scan.contents.length)
        rows = np.random.default_rng(number).choice(length, size, replace=False)
        samples[number] = scan.arrow(blocks[number], schema).take(rows)

    def chosen(everyone: list[dict[int, Any]]) -> tuple[Any, Array]:
        found = dict(sorted(each for own in everyone for each in own.items()))
        table, origins = (
            pa.concat_tables(found.values()),
            np.repeat(list(found), list(map(len, found.values()))),
        )
        rows = order_of(table, keys)[np.arange(1, count) * len(table) // count]
        return table.take(rows), origins[rows]

    scan.job.deal(sample, range(len(blocks)), scan.threads)
    return scan.job.group.collect(samples, chosen)
