"""Contents whose rows lie in several parts: the tables of many files, or tables that were concatenated."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._base.errors import NoColumnError
from dosna_like._base.grid import KIB, Array, grouped
from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._system.threads import for_each
from dosna_like._table.columns import Grain
from dosna_like._table.contents import Contents, block_rows, held_by, text_source, together
from dosna_like._table.ragged import (
    Ragged,
    Rows,
    Values,
    as_array,
    ascends,
    concatenate,
    count_before,
    innermost,
    kind_of,
    offsets_of,
    spanned,
)
from dosna_like._table.row_cache import RowCache
from dosna_like.formats.hdf5 import metadata
from dosna_like.storage import Source

_SMALL_PART = 128 * KIB  # With less in a column, threads spend their gain in waiting for the interpreter.
_FEW_PARTS = 4  # A batch visits so many without noticeable cost.


class _PartRows(NamedTuple):
    """The rows of one part, at `place` among all the grouped rows. Their numbers count from `first`."""

    part: Contents
    place: slice
    numbers: Rows
    first: int = 0

    @property
    def rows(self) -> Rows:
        own, first = self.numbers[self.place], self.first
        return range(own.start - first, own.stop - first) if isinstance(own, range) else own - first


class _ColumnModel(NamedTuple):
    """The type of a column."""

    part: Contents
    empty: Values
    kind: str


class Stacked(Contents):
    """Parts joined by rows. Each column must have one type in all, which is checked as they are read."""

    def __init__(self, parts: Sequence[Contents], names: list[str]) -> None:
        self.parts, self.names = parts, names
        self.starts = offsets_of(np.array([part.length for part in parts], np.int64))
        self.length = int(self.starts[-1])
        self._models: dict[str, _ColumnModel] = {}

    def held(self) -> dict[str, Source]:
        """The parts of one file all depend on that file."""
        found = held_by(list({part.file: part for part in self.parts}.values()))
        if len(found) < len(self.parts):
            found["the groups"] = text_source([part.name for part in self.parts])
        return found

    def hint(self, name: str, names: Sequence[str]) -> str:
        return f" of {self.parts[0].name}{super().hint(name, names)}"

    def _model(self, name: str) -> _ColumnModel:
        if name not in self._models:
            self._models[name] = self._find_model(name)
        return self._models[name]

    def _find_model(self, name: str) -> _ColumnModel:
        return _model_in(self._holder(name), name)

    def _holder(self, name: str) -> Contents:
        """The first part that has rows sets the type. An empty file may have been written with another."""
        holders = (part for part in self.parts if name in part.names)
        first = next(holders)
        return first if first.length else next((part for part in holders if part.length), first)

    def _check(self, name: str, part: Contents, found: Values) -> None:
        model = self._model(name)
        if not self._fits(found, model):
            raise ValueError(
                f"column {name!r} is {kind_of(found)} in {part.name}, but {model.kind} in {model.part.name}"
            )

    def _fits(self, found: Values, model: _ColumnModel) -> bool:
        if _form(found) != _form(model.empty):
            return False
        own, wanted = innermost(found), innermost(model.empty)
        is_sure = not own.size if own.dtype == object else own.dtype == wanted.dtype
        return is_sure or kind_of(found) == model.kind

    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        if len(self.parts) == 1:
            with metadata.kept_open(self.parts[0].file):
                return self.parts[0].read(names, rows, threads, cache)
        if ascends(rows):
            return self._read_ascending(names, rows, threads, cache)
        owners = self.starts.searchsorted(rows, "right") - 1
        return self.read_at(names, owners, rows - self.starts[owners], threads, cache)

    def read_at(
        self, names: Sequence[str], owners: Array, rows: Array, threads: int, cache: ChunkCache
    ) -> dict[str, Values]:
        """Like `read`, for rows that are given as the number of a part and a row in it."""
        if len(rows) and (kept := self._row_cache(names, cache)):
            entries = self.starts.take(owners) + rows
            if len(missing := kept.missing(entries)):
                chunks = self._whole_chunks(names, missing)
                kept.add(chunks, self._read_ascending(names, chunks, threads, cache))
            return kept.take(entries)
        order, spans = grouped(owners)
        rows = rows if order is None else rows.take(order)
        parts = (self.parts[owners[start if order is None else order[start]]] for start, _ in spans)
        places = itertools.starmap(slice, spans)
        groups = [_PartRows(part, place, rows) for part, place in zip(parts, places, strict=True)]
        return self._read_groups(names, len(rows), order, groups, threads, cache)

    def _row_cache(self, names: Sequence[str], cache: ChunkCache) -> RowCache | None:
        """A loader's batch has a few rows of each part, and visiting a part costs as much as many rows."""
        if not cache.private or len(self.parts) <= _FEW_PARTS:
            return None
        return cache.reserve((self, *names), RowCache(self.length, self.grain(names).row_bytes))

    def _whole_chunks(self, names: Sequence[str], entries: Array) -> Array:
        """All entries of the chunks that hold these, ascending."""
        owners = self.starts.searchsorted(entries, "right") - 1
        used, places = np.unique(owners, return_inverse=True)
        steps = self._chunk_rows(names, used.tolist())[places]
        starts, first = np.unique(entries - (entries - self.starts[owners]) % steps, return_index=True)
        return as_array(spanned(starts, np.minimum(starts + steps[first], self.starts[owners[first] + 1]))[0])

    def _chunk_rows(self, names: Sequence[str], numbers: Sequence[int]) -> Array:
        """For each of these parts, the rows that are best read together."""
        steps = []
        for file, run in itertools.groupby((self.parts[n] for n in numbers), lambda part: part.file):
            with metadata.kept_open(file):
                steps += [_having(part, names).grain(names).rows if part.length else 1 for part in run]
        return np.array(steps, np.int64)

    def _read_ascending(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache
    ) -> dict[str, Values]:
        return self._read_groups(names, len(rows), None, self._by_part(rows), threads, cache)

    def _by_part(self, rows: Rows) -> list[_PartRows]:
        """For ascending rows."""
        edges = count_before(rows, self.starts)
        return [
            _PartRows(self.parts[n], slice(edges.item(n), edges.item(n + 1)), rows, self.starts.item(n))
            for n in np.flatnonzero(edges[1:] > edges[:-1]).tolist()
        ]

    def _read_groups(
        self,
        names: Sequence[str],
        count: int,
        order: Array | None,
        groups: list[_PartRows],
        threads: int,
        cache: ChunkCache,
    ) -> dict[str, Values]:
        models = {name: self._model(name).empty for name in names}
        # Where every part is sure to give the same type, its rows go straight to their place.
        results: dict[str, Any] = {
            name: np.empty((count, *model.shape[1:]), model.dtype)
            for name, model in models.items()
            if isinstance(model, np.ndarray) and model.dtype.kind not in "SUTO"
        }
        pieces = {name: [models[name]] * len(groups) for name in names if name not in results}
        threads = threads if threads > 1 and count > 1000 and self.suits_threads(names) else 1

        def read_group(number: int) -> None:
            group = groups[number]
            part, own, place = _having(group.part, names), group.rows, group.place
            direct = results if order is None else {}
            left = [
                name
                for name in names
                if not (name in direct and part.read_into(name, own, direct[name][place], threads, cache))
            ]
            for name, values in part.read(left, own, threads, cache).items() if left else ():
                self._check(name, part, values)
                if name in results:
                    results[name][place if order is None else order[place]] = values
                else:
                    pieces[name][number] = values

        _visit([group.part for group in groups], read_group, threads)
        for name, found in pieces.items():
            is_final = len(found) == 1 and innermost(found[0]).dtype == innermost(models[name]).dtype
            joined = found[0] if is_final else concatenate([*found, models[name]])
            results[name] = joined if order is None else joined[order.argsort()]
        return {name: results[name] for name in names}

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        groups = self._by_part(rows) if ascends(rows) else []
        found = [own for group in groups if (own := group.part.runs(name, group.rows))]
        if not found or len(found) < len(groups):
            return None
        values, counts = map(np.concatenate, zip(*found, strict=True))
        return values, counts

    def grain(self, names: Sequence[str]) -> Grain:
        return together([self._model(name).part.grain([name]) for name in names])

    def suits_threads(self, names: Sequence[str]) -> bool:
        grains = {name: self._model(name).part.grain([name]) for name in names}
        if not grains:
            return True
        name = max(grains, key=grains.__getitem__)
        is_large = self.length * grains[name].row_bytes >= _SMALL_PART * len(self.parts)
        return is_large and self._model(name).part.suits_threads([name])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        steps = self._chunk_rows(names, range(len(self.parts)))
        rows, firsts = as_array(rows), offsets_of(-(-np.diff(self.starts) // steps))
        owners = self.starts.searchsorted(rows, "right") - 1
        return np.asarray(firsts[owners] + (rows - self.starts[owners]) // steps[owners])

    def block_edges(self, names: Sequence[str]) -> Array:
        """A block is a run of chunks in a large part, or several small parts of one file."""
        step, edges, file = block_rows(self.grain(names)), [0], None
        for part, start in zip(self.parts, self.starts.tolist(), strict=False):
            if part.file is not file or start + part.length - edges[-1] > step:
                edges += range(start, start + max(1, part.length), step)
            file = part.file
        return np.unique([*edges, self.length])

    def units(self, name: str) -> str:
        return self._holder(name).units(name)


class Concatenated(Stacked):
    """Tables joined by rows. Numbers of different types get a common one, as in `np.concatenate`."""

    def __init__(self, tables: Sequence[Contents], names: list[str]) -> None:
        """A table that grows in a loop would otherwise nest too deeply."""
        flat = (table.parts if isinstance(table, Concatenated) else [table] for table in tables)
        super().__init__(list(itertools.chain.from_iterable(flat)), names)
        self.depth = 1 + max(part.depth for part in self.parts)

    def hint(self, name: str, names: Sequence[str]) -> str:
        return self.parts[0].hint(name, names)

    def held(self) -> dict[str, Source]:
        return held_by(self.parts)

    def _find_model(self, name: str) -> _ColumnModel:
        numbered = [(n, part) for n, part in enumerate(self.parts) if part.length] or [(0, self.parts[0])]
        models = {number: _model_in(part, name) for number, part in numbered}
        first, model = next(iter(models.items()))
        for number, other in models.items():
            if other.kind != model.kind and not _are_numbers_alike(other.empty, model.empty):
                raise ValueError(
                    f"column {name!r} is {other.kind} in table {number}, but {model.kind} in table {first}"
                )
        empty = concatenate([each.empty for each in models.values()])
        return _ColumnModel(
            model.part, empty, model.kind if innermost(empty).dtype.hasobject else kind_of(empty)
        )

    def _fits(self, found: Values, model: _ColumnModel) -> bool:
        if _are_numbers_alike(found, model.empty):
            return np.can_cast(innermost(found).dtype, innermost(model.empty).dtype)
        return super()._fits(found, model)

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        rows = as_array(rows)
        owners, numbers = self.starts.searchsorted(rows, "right") - 1, np.empty(len(rows), np.int64)
        order, spans = grouped(owners)
        taken = 0
        for start, stop in spans:
            places = np.arange(start, stop) if order is None else order[start:stop]
            owner = owners[places[0]]
            numbers[places] = taken + self.parts[owner].chunk_numbers(
                names, rows[places] - self.starts[owner]
            )
            taken = numbers[places].max() + 1
        return numbers

    def block_edges(self, names: Sequence[str]) -> Array:
        parts = zip(self.parts, self.starts, strict=False)
        return np.unique(
            np.concatenate([[0], *(part.block_edges(names) + at for part, at in parts if part.length)])
        )

    def units(self, name: str) -> str:
        found = list(dict.fromkeys(filter(None, (part.units(name) for part in self.parts))))
        if len(found) > 1:
            raise ValueError(
                f"column {name!r} is in {found[0]!r} in one table and in {found[1]!r} in another; "
                "convert one with with_columns before concat"
            )
        return "".join(found)


def _visit(parts: Sequence[Contents], task: Callable[[int], None], threads: int) -> None:
    """Do a task for each part. Threads take whole files or parts if there are enough, or else share each."""

    def visit_file(numbers: list[int]) -> None:
        with metadata.kept_open(parts[numbers[0]].file):
            for number in numbers:
                task(number)

    files = [list(run) for _, run in itertools.groupby(range(len(parts)), lambda n: parts[n].file)]
    if threads > 1 and len(parts) >= 2 * threads:
        runs = files if len(files) >= 2 * threads else [[number] for number in range(len(parts))]
        for_each(visit_file, runs, threads)
    else:
        for numbers in files:
            visit_file(numbers)


def _having(part: Contents, names: Sequence[str]) -> Contents:
    for name in names:
        if name not in part.names:
            raise NoColumnError(f"{part.name} has no column {name!r}")
    return part


def _model_in(part: Contents, name: str) -> _ColumnModel:
    """Objects show their kind of text only in a row."""
    empty = sample = part.read([name], range(0), 1)[name]
    if innermost(empty).dtype == object:
        sample = part.read([name], range(min(part.length, 64)), 1)[name]
    return _ColumnModel(part, empty, kind_of(sample))


def _form(values: Values) -> tuple[int | None, ...]:
    """The axes of a row, with None for a ragged one."""
    return (None, *_form(values.values)) if isinstance(values, Ragged) else values.shape[1:]


def _are_numbers_alike(a: Values, b: Values) -> bool:
    return _form(a) == _form(b) and all(innermost(each).dtype.kind in "biufc" for each in (a, b))
