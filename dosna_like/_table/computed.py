"""Contents whose columns come from other contents, or are computed from those."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table.columns import ReadCost, together
from dosna_like._table.contents import Contents, held_by, split, subdivided, text_source, unsorted
from dosna_like._table.cuts.formula import Formula
from dosna_like._table.formats.conversions import converted
from dosna_like._table.functions import LazyColumns, check_row_by_row
from dosna_like._table.ragged import Columns, Ragged, Rows, Values, concatenate, copied
from dosna_like.base.grid import Array
from dosna_like.base.threads import in_order, in_worker
from dosna_like.storage import Source

_TRIAL_ROWS = 64
_MOST_NESTED = 16  # Columns that are being computed within each other.


class Taken(NamedTuple):
    """A column of other contents."""

    contents: Contents
    name: str

    @property
    def depth(self) -> int:
        return self.contents.depth


class Computed:
    """A column that a formula or a user's function makes of those in `scope`.

    A function is tried on the rows `trial`, to learn what it reads and returns.
    """

    def __init__(self, name: str, rule: Callable[..., Any], scope: "Scope", trial: Rows) -> None:
        self.name, self.rule, self._trial = name, rule, trial
        self._scope = {each: scope[each] for each in rule.names} if isinstance(rule, Formula) else dict(scope)
        self._inputs = self.scope if isinstance(rule, Formula) else None
        before = [each for each in self._scope.values() if isinstance(each, Computed)]
        self.level: int = 1 + max((each.level for each in before), default=0)
        """It is higher than that of any column in its scope."""
        self.depth: int = max((each.depth for each in self._scope.values()), default=0)
        """That of the deepest contents that it may read."""

    @property
    def inputs(self) -> list["Definition"]:
        """The columns that it is known to read."""
        if self._inputs is None and len(self._trial):
            self.compute(Block(self._trial, 1))
        return self._inputs or []

    @property
    def scope(self) -> list["Definition"]:
        """The columns that it may read."""
        return list(self._scope.values())

    def compute(self, block: "Block") -> Values:
        count = len(block.rows)
        if isinstance(self.rule, Formula):
            result = self.rule(block.columns(self._scope))
            return result if isinstance(result, Ragged) or np.ndim(result) else np.full(count, result)
        if not count and len(self._trial):  # A function need not expect a block without rows.
            return self.compute(Block(self._trial, 1))[:0]
        result = self._call(count, columns := block.columns(self._scope))
        # Within the trial of a later column, the function has its own trial too.
        if self._inputs is None and np.array_equal(block.rows[: _TRIAL_ROWS + 1], self._trial):
            inputs, call = [self._scope[name] for name in columns.used], functools.partial(self._call, count)
            check_row_by_row(f"the function for {self.name!r}", call, columns, result)
            self._inputs = inputs
        return result

    def _call(self, count: int, columns: Mapping[str, Values]) -> Values:
        found = list(converted(self.name, self.rule(columns)))
        if len(found) != 1 or found[0].name != self.name:
            raise TypeError(f"the function for {self.name!r} must return one column, not a table or records")
        result = found[0].values if isinstance(found[0].values, Ragged) else np.asarray(found[0].values)
        if getattr(result, "ndim", 1) == 0 or len(result) != count:
            given = f"{len(result)} rows" if getattr(result, "ndim", 1) else "a single value"
            raise ValueError(
                f"the function for {self.name!r} must return a row for each of {count}, not {given}"
            )
        return result


Definition: TypeAlias = Taken | Computed
Scope: TypeAlias = Mapping[str, Definition]


def _reached(
    wanted: Iterable[Definition], onward: Callable[[Computed], list[Definition]]
) -> list[Definition]:
    found = dict.fromkeys(wanted)
    pending = list(found)
    for column in pending:
        new = [each for each in onward(column) if each not in found] if isinstance(column, Computed) else []
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def _made_of(wanted: Iterable[Definition]) -> list[Definition]:
    return _reached(wanted, lambda computed: computed.inputs)


def _stored(columns: Iterable[Definition]) -> dict[Contents, list[str]]:
    """The names of those columns that are not computed, by their contents."""
    found: dict[Contents, list[str]] = {}
    for column in columns:
        if isinstance(column, Taken):
            found.setdefault(column.contents, []).append(column.name)
    return found


class _TooDeep(BaseException):
    """Leaves the computing of some columns, users' functions included, to begin with one that they need."""

    def __init__(self, column: Computed) -> None:
        self.column = column


class Block:
    """Some rows, of which each column is read or computed once."""

    def __init__(self, rows: Rows, threads: int, cache: ChunkCache = shared_cache) -> None:
        self.rows, self._threads, self._cache = rows, threads, cache
        self._values: dict[Definition, Values] = {}
        self._uses = Counter[Definition]()
        """How often each column is still needed, if `fetch` has found that out."""
        self._nested = 0

    def columns(self, scope: Scope) -> LazyColumns:
        return LazyColumns(scope, lambda name: self[scope[name]])

    def fetch(self, wanted: Sequence[Definition]) -> None:
        """Read what these are made of, together. The steps in between are dropped once they are used."""
        columns = _made_of(wanted)
        self._uses.update(
            [*wanted, *(x for each in columns if isinstance(each, Computed) for x in each.inputs)]
        )
        self._read(columns)

    def _read(self, columns: Iterable[Definition]) -> None:
        for contents, names in _stored(each for each in columns if each not in self._values).items():
            found = contents.read(names, self.rows, self._threads, self._cache)
            self._values |= {Taken(contents, name): values for name, values in found.items()}

    def __getitem__(self, column: Definition) -> Values:
        """Only a call shows what a function needs, and a long chain of calls would exhaust the stack."""
        pending = [] if column in self._values else [column]
        while pending:
            try:
                self._find(pending[-1])
                pending.pop()
            except _TooDeep as deeper:
                if self._nested:
                    raise
                pending.append(deeper.column)
        return self._values[column]

    def _find(self, column: Definition) -> None:
        if isinstance(column, Taken):
            self._read([column])
            return
        if self._nested >= _MOST_NESTED:
            raise _TooDeep(column)
        self._nested += 1
        try:
            self._values[column] = column.compute(self)
        finally:
            self._nested -= 1
        for each in column.inputs if self._uses[column] > 0 else ():
            self._uses[each] -= 1
            if not self._uses[each] and isinstance(each, Computed):
                self._values.pop(each, None)


def trial_rows(rows: Rows) -> Rows:
    """The lowest few, which lie in few chunks."""
    if isinstance(rows, range) or len(rows) <= _TRIAL_ROWS:
        return rows[:_TRIAL_ROWS]
    return np.sort(np.partition(rows, _TRIAL_ROWS)[:_TRIAL_ROWS])


def scope_of(contents: Contents, names: Sequence[str]) -> dict[str, Definition]:
    if isinstance(contents, Combined):
        return {name: contents.columns[name] for name in names}
    return {name: Taken(contents, name) for name in names}


class Combined(Contents):
    """Columns with the rows of `base`, under any names."""

    def __init__(self, base: Contents, columns: Scope) -> None:
        self._base: Contents = base._base if isinstance(base, Combined) else base
        self.columns, self.length, self.names = columns, base.length, list(columns)
        self.depth = 1 + max([self._base.depth, *(each.depth for each in columns.values())])

    def __getstate__(self) -> dict[str, Any]:
        """Each column is pickled after those in its scope, so that a long chain needs no deep stack."""
        reached = _reached(self.columns.values(), lambda each: each.scope)
        chain = sorted((each for each in reached if isinstance(each, Computed)), key=lambda each: each.level)
        return {"_in_order": [self._base, *_stored(reached), *chain]} | vars(self)

    def _stored(self, names: Sequence[str]) -> dict[Contents, list[str]]:
        return _stored(_made_of(self.columns[name] for name in names))

    def _costliest(self, names: Sequence[str]) -> tuple[Contents, list[str]]:
        return max(self._stored(names).items(), key=lambda x: x[0].cost(x[1])[:3], default=(self._base, []))

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        wanted = [self.columns[name] for name in names]

        def read_block(own: Rows) -> Columns:
            block, found, seen = Block(own, threads, cache), {}, set()
            block.fetch(wanted)
            for name, column in zip(names, wanted, strict=True):  # A computed one may be a view of another.
                is_own = isinstance(column, Taken) and column not in seen
                found[name] = block[column] if is_own else copied(block[column])
                seen.add(column)
            return found

        at_once = in_worker.get() or all(isinstance(column, Taken) for column in wanted)
        if at_once or len(rows) <= _TRIAL_ROWS or len(rows) <= self.block_rows(names):
            return read_block(rows)
        order, pieces = split(rows, self.block_edges(names))  # The inputs may be far larger than the results.
        found = list(in_order(read_block, [x.rows for x in pieces], self.useful_threads(names, threads)))
        return {name: unsorted(concatenate([each.pop(name) for each in found]), order) for name in names}

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        column = self.columns[name]
        return column.contents.runs(column.name, rows) if isinstance(column, Taken) else None

    def cost(self, names: Sequence[str]) -> ReadCost:
        return together([contents.cost(own) for contents, own in self._stored(names).items()])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        contents, own = self._costliest(names)
        return contents.chunk_numbers(own, rows)

    def block_edges(self, names: Sequence[str]) -> Array:
        contents, own = self._costliest(names)
        edges = contents.block_edges(own)
        return edges if len(self._stored(names)) < 2 else subdivided(edges, self.block_rows(names, 8))

    def units(self, name: str) -> str:
        column = self.columns[name]
        return column.contents.units(column.name) if isinstance(column, Taken) else ""

    def held(self) -> dict[str, Source]:
        ordered = dict(sorted(self.columns.items()))
        columns = {each: n for n, each in enumerate(_reached(ordered.values(), lambda each: each.scope))}
        sources = {each.contents: n for each, n in columns.items() if isinstance(each, Taken)}
        facts: list[object] = [(name, columns[each]) for name, each in ordered.items()]
        for each in columns:
            if isinstance(each, Taken):
                facts.append((sources[each.contents], each.name))
            else:
                facts.append((describe(each.rule), [columns[x] for x in each.scope]))
        found = held_by(dict.fromkeys([self._base, *sources]))
        return found | {f"the definitions of the columns ({len(found)})": text_source(facts)}
