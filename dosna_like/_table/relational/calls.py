"""From the columns of tables to the scans that sort, group and merge them, and back to described contents."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.scratch import free_unused
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table.computed import Combined, Definition, Scope, Taken
from dosna_like._table.contents import Attrs, Contents, ReadCost, distinctly
from dosna_like._table.formats import arrow
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.ragged import Columns, Numbers, Rows, as_array, compose
from dosna_like._table.relational import merging
from dosna_like._table.relational.grouping import Call, aggregated
from dosna_like._table.relational.kept import Kept
from dosna_like._table.relational.keys import Key, check_key
from dosna_like._table.relational.sorting import sorted_rows

Side: TypeAlias = tuple[Contents, Scope]
_ENTRY = "\0entry"  # No column of a user's has such a name.


class _Entries(Contents):
    """One column, with a number for each row."""

    def __init__(self, numbers: Numbers, length: int) -> None:
        self._numbers, self.length, self.names = numbers, length, [_ENTRY]
        is_small = isinstance(numbers, range) and numbers.stop <= 1 << 32
        self._dtype = np.dtype(np.uint32 if is_small else np.int64)

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        return {_ENTRY: as_array(compose(self._numbers, rows)).astype(self._dtype)}

    def cost(self, names: Sequence[str]) -> ReadCost:
        return ReadCost(False, 0)

    def units(self, name: str) -> str:
        return ""

    def dependencies(self) -> Iterator[tuple[str, object]]:
        return iter(())


class _KeptNumbers:
    """The entry numbers of a sorted table, which are read when they are needed."""

    def __init__(self, contents: Kept) -> None:
        self._contents = contents

    def __getitem__(self, index: Any) -> Any:
        rows = range(index.start, index.stop) if isinstance(index, slice) else index
        return np.asarray(self._contents.read([_ENTRY], rows, 1, shared_cache)[_ENTRY], np.int64)


def _scan(job: Job, contents: Contents, scope: Scope) -> Scan:
    arrow.pyarrow(job.call)
    return Scan(job, Combined(contents, scope), list(scope))


def _described(job: Job, contents: Contents, scope: Scope) -> dict[str, Attrs]:
    return job.group.first(lambda: Combined(contents, scope).described(list(scope)))


def sort(
    job: Job,
    contents: Contents,
    scope: Scope,
    by: Sequence[tuple[Any, Definition]],
    descending: Any,
    numbers: Numbers,
) -> tuple[Kept, Numbers]:
    """Collective. `by` has each key as it was given, and as a column."""
    falling = list(descending) if isinstance(descending, list | tuple) else [descending] * len(by)
    if len(falling) != len(by) or not all(isinstance(each, bool | np.bool_) for each in falling):
        raise ValueError(
            f"descending must be True or False, or a list of {len(by)} of those, not {descending!r:.60}"
        )
    names = [
        rule if isinstance(rule, str) and rule in scope else f"\0key {n}" for n, (rule, _) in enumerate(by)
    ]
    shown = {**scope, _ENTRY: Taken(_Entries(numbers, contents.length), _ENTRY)}
    scan = _scan(job, contents, shown | {name: column for name, (_, column) in zip(names, by, strict=True)})
    for name, (rule, _) in zip(names, by, strict=True):
        check_key(rule if isinstance(rule, str) else "by", scan.empty[name])
    found = sorted_rows(scan, list(map(Key, names, falling)), scan.schema, list(shown))
    found.attributes = _described(job, contents, scope)
    free_unused(job.group)
    return found, _KeptNumbers(found)


def aggregate(
    job: Job, contents: Contents, scope: Scope, keys: Sequence[str], calls: Mapping[str, Call]
) -> Kept:
    """Collective. `scope` has the keys, and the arguments of the calls, under their own text."""
    distinctly((name, None) for name in [*keys, *calls])
    scan = _scan(job, contents, scope)
    for key in keys:
        check_key(key, scan.empty[key])
    found, given = aggregated(scan, keys, calls), _described(job, contents, scope)
    values = {name: given[call.argument] for name, call in calls.items() if call.function != "count"}
    lasting: dict[str, Attrs] = {
        name: {key: own[key] for key in ("units", "timezone") if key in own} for name, own in values.items()
    }
    found.attributes = {key: given[key] for key in keys} | lasting
    free_unused(job.group)
    return found


def merge(job: Job, left: Side, right: Side, on: Sequence[str], keeps_all: bool) -> Kept:
    """Collective."""
    both = (left[1].keys() & right[1].keys()) - set(on)
    ours = distinctly((f"{name}_x" if name in both else name, column) for name, column in left[1].items())
    theirs = distinctly(
        (f"{x}_y" if x in both else x, column) for x, column in right[1].items() if x not in on
    )
    distinctly([*ours.items(), *theirs.items()])
    place = {merging.PLACE: Taken(_Entries(range(left[0].length), left[0].length), _ENTRY)}
    scans = [
        _scan(job, contents, {merging.key_name(name): scope[name] for name in on} | own)
        for (contents, scope), own in ((left, ours | place), (right, theirs))
    ]
    for name in on:
        for scan in scans:
            check_key(name, scan.empty[merging.key_name(name)])
        if len(units := {scan.contents.units(merging.key_name(name)) for scan in scans} - {""}) > 1:
            raise ValueError(
                f"cannot merge on {name!r}, which is in {min(units)!r} and in {max(units)!r}; convert one"
            )
    found = merging.merged(scans[0], scans[1], on, keeps_all)
    found.attributes = _described(job, right[0], theirs) | _described(job, left[0], ours)
    free_unused(job.group)
    return found
