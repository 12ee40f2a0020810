"""A row for each key: each block gives partial results, which are shuffled by key and merged."""

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._table.cuts.formula import parsed
from dosna_like._table.formats import arrow
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.ragged import Columns, innermost, kind_of
from dosna_like._table.relational.aggregates import AGGREGATES, Groups
from dosna_like._table.relational.kept import Kept, Result, keep
from dosna_like._table.relational.keys import Key, numbered
from dosna_like._table.relational.sorting import Shuffle, by_ranges
from dosna_like.base.errors import listing


class Call(NamedTuple):
    function: str
    argument: str
    """An expression, which is empty in `count()`."""

    @classmethod
    def of(cls, name: str, text: object) -> "Call":
        try:
            source, tree = parsed(text) if isinstance(text, str) else ("", None)
        except ValueError as error:
            raise ValueError(f"cannot use {text!r:.200} for column {name!r}: {error}") from None
        match tree:
            case ast.Call(ast.Name("count"), [], []):
                return cls("count", "")
            case ast.Call(ast.Name(function), [argument], []) if function in AGGREGATES:
                return cls(function, ast.get_source_segment(source, argument) or "")
        raise (ValueError if isinstance(text, str) else TypeError)(
            f"column {name!r} must be 'count()', or one of {listing(AGGREGATES)} of an expression, as in "
            f"'sum(energy)', and not {text!r:.200}; combine such columns afterwards, with with_columns"
        )


def aggregated(scan: Scan, keys: Sequence[str], calls: Mapping[str, Call]) -> Kept:
    """Collective. The scan has the keys, and the argument of each call under its own text."""
    for name, (function, argument) in calls.items():
        if argument and innermost(scan.empty[argument]).dtype.kind not in AGGREGATES[function].kinds:
            raise TypeError(f"column {name!r} cannot be the {function} of {kind_of(scan.empty[argument])}")
    pa, by = arrow.pyarrow(), [Key(name) for name in keys]
    arguments = list(dict.fromkeys(call.argument for call in calls.values() if call.argument))
    key_schema = arrow.schema_of({name: scan.empty[name] for name in keys})

    def partials(groups: Groups, columns: Columns) -> Columns:
        found = {
            name: AGGREGATES[x.function].partial(groups, columns.get(x.argument)) for name, x in calls.items()
        }
        return {f"{name}\0{number}": each for name, own in found.items() for number, each in enumerate(own)}

    def merged(groups: Groups, columns: Columns) -> Columns:
        parts = {name: [x for key, x in columns.items() if key.rpartition("\0")[0] == name] for name in calls}
        return {name: AGGREGATES[call.function].merged(groups, *parts[name]) for name, call in calls.items()}

    @np.errstate(all="ignore")
    def by_key(table: Any, step: Any, columns: Columns, schema: Any) -> Any:
        numbers, firsts = numbered(table, by)
        arrays = {
            name: arrow.as_arrow(name, x) for name, x in step(Groups(numbers, len(firsts)), columns).items()
        }
        return arrow.table_of({name: table[name].take(firsts) for name in keys} | arrays, schema)

    none = Groups(np.empty(0, np.int64), 0)
    empty = partials(none, scan.empty)
    middle, final = (pa.schema([*key_schema, *arrow.schema_of(x)]) for x in (empty, merged(none, empty)))
    blocks = _fixed_blocks(scan, len(middle))

    def of_block(number: int) -> Iterator[Result]:
        rows = blocks[number]
        yield Result.of(by_key(scan.arrow(rows, key_schema), partials, scan.read(rows, arguments), middle))

    def finish(table: Any) -> Any:
        return by_key(table, merged, {name: arrow.from_arrow(name, table[name]) for name in empty}, final)

    found = keep(scan, middle, of_block, len(blocks))
    return by_ranges(
        Scan(scan.job, found, middle.names), middle, Shuffle(by, finish, final, splits_ties=False)
    )


def _fixed_blocks(scan: Scan, partials: int) -> list[range]:
    """They depend on no rank or memory, so there are fewer threads if they are large.

    Each row may be a group of its own, with so many columns of partial results.
    """
    edges = scan.contents.block_edges(scan.names).tolist() if scan.contents.length else []
    blocks = list(itertools.starmap(range, itertools.pairwise(edges)))
    rows = max(map(len, blocks), default=0)
    nbytes = int(rows * (2 * scan.row_bytes + 16 + 12 * partials))
    remedy = "store the table in smaller chunks or row groups, or allow more with memory="
    scan.job.check_memory(nbytes, f"each block of {rows:,} rows", remedy)
    scan.threads = max(1, min(scan.threads, scan.resources.memory // max(1, 2 * nbytes)))
    return blocks
