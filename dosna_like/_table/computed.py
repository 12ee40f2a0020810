"""Formulas and users' functions on blocks of rows: as the columns of new contents, or as cuts."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._execute.job import Job
from dosna_like._graph.blockwise import called
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table.contents import Attrs, Contents, ReadCost, read_pieces, split, subdivided, together
from dosna_like._table.cuts.formula import Formula
from dosna_like._table.formats.conversions import converted
from dosna_like._table.ragged import (
    Columns,
    Ragged,
    Rows,
    Values,
    as_array,
    as_values,
    compose,
    copied,
    settled,
)
from dosna_like.base.errors import NoColumnError, suggestion
from dosna_like.base.grid import Array
from dosna_like.base.threads import in_worker, worker_context

_TRIAL_ROWS = 64
_REPEATS = 8  # A function that draws random numbers differs in one of so many calls.
_MOST_NESTED = 16  # Columns that are being computed within each other.


class Taken(NamedTuple):
    """A column of other contents."""

    contents: Contents
    name: str

    @property
    def depth(self) -> int:
        return self.contents.depth


class LazyColumns(Mapping[str, Values]):
    """Each is read when it is asked for. `used` names those."""

    def __init__(self, names: Collection[str], read: Callable[[str], Values]) -> None:
        self._names, self._read = names, read
        self.used: dict[str, None] = {}

    def __getitem__(self, name: str) -> Values:
        if name not in self._names:
            raise NoColumnError(f"the table has no column {name!r}{suggestion(name, self._names)}")
        self.used[name] = None
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def at(self, rows: Array) -> "LazyColumns":
        return LazyColumns(self, lambda name: self[name][rows])


class Computed:
    """A column that a formula or a user's function makes of those in `scope`.

    A function is tried on the rows `trial`, to learn what it reads and returns.
    """

    def __init__(self, name: str, rule: Callable[..., Any], scope: "Scope", trial: Rows) -> None:
        self.name, self.rule, self._trial = name, rule, trial
        self.scope = {each: scope[each] for each in rule.names} if isinstance(rule, Formula) else dict(scope)
        """The columns that it may read."""
        self._inputs = list(self.scope.values()) if isinstance(rule, Formula) else None
        before = [each for each in self.scope.values() if isinstance(each, Computed)]
        self.level: int = 1 + max((each.level for each in before), default=0)
        """It is higher than that of any column in its scope."""
        self.depth: int = max((each.depth for each in self.scope.values()), default=0)
        """That of the deepest contents that it may read."""

    @property
    def inputs(self) -> list["Definition"]:
        """The columns that it is known to read."""
        if self._inputs is None and len(self._trial):
            self.compute(Block(self._trial, 1))
        return self._inputs or []

    def compute(self, block: "Block") -> Values:
        count = len(block.rows)
        if isinstance(self.rule, Formula):
            result = self.rule(block.columns(self.scope))
            return result if isinstance(result, Ragged) or np.ndim(result) else np.full(count, result)
        if not count and len(self._trial):  # A function need not expect a block without rows.
            return self.compute(Block(self._trial, 1))[:0]
        result = self._call(count, columns := block.columns(self.scope))
        # Within the trial of a later column, the function has its own trial too.
        if self._inputs is None and np.array_equal(block.rows[: _TRIAL_ROWS + 1], self._trial):
            inputs, call = [self.scope[name] for name in columns.used], functools.partial(self._call, count)
            _check_row_by_row(f"the function for {self.name!r}", call, columns, result)
            self._inputs = inputs
        return result

    def _call(self, count: int, columns: Mapping[str, Values]) -> Values:
        what, found = f"the function for {self.name!r}", list(converted(self.name, self.rule(columns)))
        if len(found) != 1 or found[0].name != self.name:
            raise TypeError(f"{what} must return one column, not a table or records")
        result = found[0].values if isinstance(found[0].values, Ragged) else as_values(found[0].values)
        if getattr(result, "ndim", 1) == 0 or len(result) != count:
            given = f"{len(result)} rows" if getattr(result, "ndim", 1) else "a single value"
            raise ValueError(f"{what} must return a row for each of {count}, not {given}")
        return settled(result)


Definition: TypeAlias = Taken | Computed
Scope: TypeAlias = Mapping[str, Definition]


def _made_of(wanted: Iterable[Definition], *, possibly: bool = False) -> list[Definition]:
    """These columns, and all that they are known to read, or `possibly` read."""
    found = dict.fromkeys(wanted)
    pending = list(found)
    for column in pending:
        if isinstance(column, Computed):
            inputs = column.scope.values() if possibly else column.inputs
            pending += [each for each in inputs if each not in found]
            found |= dict.fromkeys(inputs)
    return list(found)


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
        inputs = [x for each in columns if isinstance(each, Computed) for x in each.inputs]
        self._uses.update([*wanted, *inputs])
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


def _check_row_by_row(
    what: str, call: Callable[[LazyColumns], Values], columns: LazyColumns, found: Values
) -> None:
    """`found` is `call(columns)`. Its second half must not change when the rows before it are replaced.

    The number of rows stays, since libraries may round differently for another.
    """
    rows, half = np.arange(len(found)), len(found) // 2
    both = columns.at(rows), columns.at(np.where(rows < half, len(rows) - 1, rows))
    try:
        if not half or _alike(found[half:], (other := call(both[1]))[half:]):
            return
        if not all(_alike(call(both[0]), found) and _alike(call(both[1]), other) for _ in range(_REPEATS)):
            return
    except Exception:  # It may not expect the same row twice, and shows its own errors on the real blocks.
        return
    raise ValueError(
        f"{what} gives a row another result when other rows change, but it gets only a block of rows at a "
        "time; compute what depends on several rows beforehand, such as table['x'].mean()"
    )


def _alike(a: Values, b: Values) -> bool:
    if isinstance(a, Ragged):
        return isinstance(b, Ragged) and _alike(a.lengths, b.lengths) and _alike(a.values, b.values)
    if isinstance(b, Ragged) or a.shape != b.shape:
        return False
    if a.dtype.kind in "fc":
        rounding = 16 * np.finfo(a.dtype).eps * abs(a[np.isfinite(a)]).max(initial=0)
        return np.allclose(a, b, 1e-6, rounding, equal_nan=True)
    return bool(np.ma.filled((a == b) | (a != a), True).all())  # NaT differs from itself.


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
        reached = _made_of(self.columns.values(), possibly=True)
        chain = sorted((each for each in reached if isinstance(each, Computed)), key=lambda each: each.level)
        return {"_in_order": [self._base, *_stored(reached), *chain]} | vars(self)

    def _stored(self, names: Sequence[str]) -> dict[Contents, list[str]]:
        return _stored(_made_of(self.columns[name] for name in names))

    def _costliest(self, names: Sequence[str]) -> tuple[Contents, list[str]]:
        return max(self._stored(names).items(), key=lambda x: x[0].cost(x[1])[:3], default=(self._base, []))

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        """Many rows are computed in blocks, since the inputs may be far larger than the results."""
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
        threads = self.useful_threads(names, threads)
        return read_pieces(lambda piece: read_block(piece.rows), rows, self.block_edges(names), threads)

    def arrow(self, names: Sequence[str], rows: range) -> dict[str, Any]:
        found: dict[Definition, Any] = {}
        for contents, own in _stored(dict.fromkeys(self.columns[name] for name in names)).items():
            found |= {Taken(contents, name): array for name, array in contents.arrow(own, rows).items()}
        return {name: found[self.columns[name]] for name in names if self.columns[name] in found}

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

    def bytes_before(self, rows: Array) -> Array | None:
        return self._base.bytes_before(rows)

    def units(self, name: str) -> str:
        column = self.columns[name]
        return column.contents.units(column.name) if isinstance(column, Taken) else ""

    def attrs(self, path: str) -> Attrs:
        """A table has those of the one that its columns come from, under the same names."""
        if column := self.columns.get(path):
            return column.contents.attrs(column.name) if isinstance(column, Taken) else {}
        prefix = f"{path}." if path else ""
        for name, column in self.columns.items():
            rest = f".{name.removeprefix(prefix)}"
            if name.startswith(prefix) and isinstance(column, Taken) and f".{column.name}".endswith(rest):
                return column.contents.attrs(f".{column.name}".removesuffix(rest)[1:])
        return {} if path else self._base.attrs(path)

    def dependencies(self) -> Iterator[tuple[str, object]]:
        ordered = dict(sorted(self.columns.items()))
        columns = {each: n for n, each in enumerate(_made_of(ordered.values(), possibly=True))}
        sources = {each.contents: n for each, n in columns.items() if isinstance(each, Taken)}
        facts: list[object] = [(name, columns[each]) for name, each in ordered.items()]
        for each in columns:
            if isinstance(each, Taken):
                facts.append((sources[each.contents], each.name))
            else:
                facts.append((describe(each.rule), [columns[x] for x in each.scope.values()]))
        for contents in dict.fromkeys([self._base, *sources]):
            yield from contents.dependencies()
        yield "the definitions of the columns", facts


def passing(job: Job, contents: Contents, names: list[str], rows: Rows, cut: Callable[..., Any]) -> Array:
    """Collective. Those of the rows that pass a formula or a user's function, in their own order."""
    scope = scope_of(contents, names)
    if isinstance(cut, Formula):
        used = cut.names
        cut.mask(contents.read(used, range(0), 1, shared_cache))  # Mistakes of type show before any work.
    else:
        used = job.group.first(lambda: worker_context().run(_try_cut, job, cut, scope, trial_rows(rows)))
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


def _try_cut(job: Job, cut: Callable[..., Any], scope: Scope, rows: Rows) -> list[str]:
    """A few rows show which columns a function reads, and so how large a block may be."""
    if not len(rows):
        return []
    columns = Block(rows, 1).columns(scope)
    with job.naming_blocks():
        mask, used = _mask(cut, columns, slice(0, len(rows))), list(columns.used)
    _check_row_by_row("the cut", lambda given: np.ma.filled(cut(given), False), columns, mask)
    return used


def _mask(cut: Callable[..., Any], columns: LazyColumns, place: slice) -> Array:
    mask, count = np.ma.filled(called(cut, (place,), columns), False), place.stop - place.start
    if mask.dtype != bool or mask.shape != (count,):
        raise ValueError(
            f"a cut must return one bool per row; for {count} rows it gave {mask.shape} {mask.dtype}"
        )
    return mask
