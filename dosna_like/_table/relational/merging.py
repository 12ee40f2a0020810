"""The pairs of rows of two tables that have equal keys.

Every rank holds a small right table, and the left one passes by it in its own order. Otherwise both are
sorted by key, blocks whose keys overlap are paired, and the result is sorted back into the left one's order.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dosna_like._table.formats import arrow
from dosna_like._table.formats.scanning import BLOCK_BYTES, Scan
from dosna_like._table.ragged import Values, innermost, kind_of, offsets_of
from dosna_like._table.relational.kept import Kept, Result, keep
from dosna_like._table.relational.keys import Key, numbered, stable_order
from dosna_like._table.relational.sorting import sorted_rows
from dosna_like._table.text import text_kind
from dosna_like.base.grid import Array

PLACE = "\0place"
"""The column of the left table that numbers its rows."""


def key_name(name: str) -> str:
    """That of a copy of a key, which gets a type that suits both tables."""
    return f"\0key {name}"


def merged(left: Scan, right: Scan, on: Sequence[str], keeps_all: bool) -> Kept:
    """Collective. Both have the keys under their `key_name`. The result has their other columns."""
    pa, keys = arrow.pyarrow(), [Key(key_name(name)) for name in on]
    common = arrow.schema_of(
        {key_name(x): _common(x, left.empty[key_name(x)], right.empty[key_name(x)]) for x in on}
    )
    ours, theirs = ([x for x in scan.schema if x.name not in common.names] for scan in (left, right))
    shown = [field for field in ours if field.name != PLACE]
    if right.nbytes <= right.largest:
        with left.job.group.together():
            whole = right.arrow(range(right.contents.length), pa.schema([*common, *theirs]))
        blocks, given = left.blocks(max(BLOCK_BYTES, right.nbytes)), pa.schema([*common, *shown])

        def pair(number: int) -> Iterator[Result]:
            return _pairs(left, left.arrow(blocks[number], given), whole, keys, keeps_all)

        return keep(left, pa.schema([*shown, *theirs]), pair, len(blocks))
    found = _by_sorting(
        left, right, pa.schema([*common, *ours]), pa.schema([*common, *theirs]), keys, keeps_all
    )
    names = [name for name in found.names if name != PLACE]
    return sorted_rows(Scan(left.job, found, found.names), [Key(PLACE)], found.schema, names)


def _common(name: str, a: Values, b: Values) -> Array:
    """An empty array of a type for both keys."""
    one, other = innermost(a).dtype, innermost(b).dtype
    kinds = {one.kind, other.kind}
    if text_kind(a) and text_kind(b):
        return np.empty(0, "U1" if text_kind(a) == text_kind(b) == "str" else "S1")
    if kinds <= set("biuf") or kinds in ({"m"}, {"M"}):
        common = np.result_type(one, other)
        return np.empty(0, np.int64 if common.kind == "f" and "f" not in kinds else common)
    raise TypeError(
        f"cannot merge on {name!r}, which is {kind_of(a)} in one table and {kind_of(b)} in the other"
    )


def _by_sorting(
    left: Scan, right: Scan, ours: Any, theirs: Any, keys: Sequence[Key], keeps_all: bool
) -> Kept:
    """Collective. The pairs of a left row are in the order of the right table."""
    pa, job, names = arrow.pyarrow(), left.job, [key.name for key in keys]
    left = Scan(job, sorted_rows(left, keys, ours, ours.names), ours.names)
    right = Scan(job, sorted_rows(right, keys, theirs, theirs.names), theirs.names)
    lefts, rights = left.blocks(), right.blocks()
    common = pa.schema([ours.field(name) for name in names])
    ends = _keys_at(left, common, [row for block in lefts if block for row in (block[0], block[-1])])
    limits = _keys_at(right, common, [block[-1] for block in rights[:-1]])
    numbers = numbered(pa.concat_tables([limits, ends]), keys)[0]
    bounds, spans = numbers[: len(limits)], numbers[len(limits) :].reshape(-1, 2)
    firsts, lasts = bounds.searchsorted(spans[:, 0]), bounds.searchsorted(spans[:, 1], "right")
    tasks = [(own, other) for own in range(len(spans)) for other in range(firsts[own], lasts[own] + 1)]

    def pair(number: int) -> Iterator[Result]:
        """A row without a partner belongs to the first block that reaches its key, or else to the last."""
        own, other = tasks[number]
        table, belongs = left.arrow(lefts[own], ours), np.array(keeps_all)
        if keeps_all:
            around = limits.slice(max(0, other - 1), 2 if other else 1)
            places = numbered(pa.concat_tables([around, table.select(names)]), keys)[0]
            belongs = places[: len(around)].searchsorted(places[len(around) :]) == min(other, 1)
        return _pairs(left, table, right.arrow(rights[other], theirs), keys, belongs)

    schema = pa.schema([field for field in [*ours, *theirs] if field.name not in names])
    return keep(left, schema, pair, len(tasks))


def _keys_at(scan: Scan, schema: Any, rows: Sequence[int]) -> Any:
    """Collective. The keys of a few rows, on every rank."""
    found = {}

    def read(number: int) -> None:
        found[number] = scan.arrow(range(rows[number], rows[number] + 1), schema).take([0])

    scan.job.deal(read, range(len(rows)), scan.threads)
    everyone = sorted(scan.job.group.fold(found, dict.__or__).items())
    return arrow.pyarrow().concat_tables([schema.empty_table(), *(table for _, table in everyone)])


def _pairs(scan: Scan, left: Any, right: Any, keys: Sequence[Key], keeps: Array | bool) -> Iterator[Result]:
    """In blocks. A left row without a partner gets nulls if it `keeps` its place."""
    pa, names = arrow.pyarrow(), [key.name for key in keys]
    numbers, distinct = numbered(pa.concat_tables([left.select(names), right.select(names)]), keys)
    ours, theirs = numbers[: len(left)], numbers[len(left) :]
    order, counts = stable_order(theirs, len(distinct)), np.bincount(theirs, minlength=len(distinct))
    firsts, matches = offsets_of(counts).take(ours), counts.take(ours)
    starts = offsets_of(np.maximum(matches, keeps))
    left, right = (table.drop_columns(names).combine_chunks() for table in (left, right))
    row_bytes = 2 * scan.LEAST_ROW_BYTES + sum(table.nbytes / max(1, len(table)) for table in (left, right))
    step = max(1, int(min(scan.largest, 4 * BLOCK_BYTES) / row_bytes))
    for start in range(0, starts[-1], step):
        rows = np.arange(len(ours)).repeat(np.diff(starts.clip(start, start + step)))
        places = (firsts - starts[:-1]).take(rows) + np.arange(start, start + len(rows))
        partners = order.take(places, mode="clip") if len(order) else places
        found = left.take(rows), right.take(pa.array(partners, mask=matches.take(rows) == 0))
        columns = [column for table in found for column in table.columns]
        yield Result.of(pa.table(columns, schema=pa.schema([*left.schema, *right.schema])))
