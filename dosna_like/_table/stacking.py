"""Contents whose rows lie in several parts: the tables of many files, or tables that were concatenated."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.chunked import ChunkCache, shared_cache
from dosna_like._table import ragged
from dosna_like._table.contents import Attrs, Contents, Piece, ReadCost, Split, split, together, unsorted
from dosna_like._table.ragged import Columns, Ragged, Rows, Values, innermost, kind_of
from dosna_like._table.row_cache import RowCache
from dosna_like._table.text import text_kind
from dosna_like.base.errors import DatasetNotFoundError, NoColumnError
from dosna_like.base.grid import KIB, Array, grouped
from dosna_like.base.threads import for_each
from dosna_like.formats.hdf5 import metadata

_SMALL_PART = 128 * KIB  # With less in a column, threads spend their gain in waiting for the interpreter.
_FEW_PARTS = 4  # A batch visits so many without noticeable cost.


class _ColumnType(NamedTuple):
    """As `part` has it."""

    part: Contents
    empty: Values
    kind: str
    is_known: bool = True
    """False for objects without any value, which may be either kind of text."""


class Stacked(Contents):
    """Parts joined by rows. A column must have one unit in all, and one type, which reading them checks."""

    def __init__(self, parts: Sequence[Contents], names: list[str]) -> None:
        self.parts, self.names = parts, names
        self.starts = ragged.offsets_of(np.array([part.length for part in parts], np.int64))
        self.length = int(self.starts[-1])
        self._types: dict[str, _ColumnType] = {}
        self._costs: dict[str, ReadCost] = {}
        self._units: dict[str, str] = {}

    def dependencies(self) -> Iterator[tuple[str, object]]:
        """The parts of one file all depend on that file."""
        by_file = {part.file or number: part for number, part in enumerate(self.parts)}
        for part in by_file.values():
            yield from part.dependencies()
        if len(by_file) < len(self.parts):
            yield "the groups", [part.name for part in self.parts]

    def hint(self, name: str, names: Sequence[str]) -> str:
        return f" of {self.parts[0].name}{super().hint(name, names)}"

    def units(self, name: str) -> str:
        if name not in self._units:
            stated: dict[str, Contents] = {}
            filled = [part for part in self.parts if part.length and name in part.names]
            for file, run in itertools.groupby(filled or [self._holder(name)], lambda part: part.file):
                with metadata.kept_open(file):
                    for part in run:
                        with contextlib.suppress(DatasetNotFoundError, FileNotFoundError):  # A read names it.
                            stated.setdefault(part.units(name), part)
            stated.pop("", None)
            if len(stated) > 1:
                raise ValueError(f"column {name!r} is in {self._unlike_units(*list(stated.items())[:2])}")
            self._units[name] = "".join(stated)
        return self._units[name]

    def _unlike_units(self, one: tuple[str, Contents], other: tuple[str, Contents]) -> str:
        return (
            f"{one[0]!r} in {one[1].name}, but in {other[0]!r} in {other[1].name}; open them apart, "
            "convert one with with_columns, and use Table.concat"
        )

    def attrs(self, path: str) -> Attrs:
        """A column has those of its first part. A table has those on which all parts agree."""
        if path in self.names:
            return self._holder(path).attrs(path)
        filled = [part for part in self.parts if part.length] or self.parts[:1]
        found = filled[0].attrs(path) if filled else {}
        for part in filled[1:]:
            own = found and part.attrs(path)
            found = {key: x for key, x in found.items() if key in own and str(own[key]) == str(x)}
        return found

    def arrow(self, names: Sequence[str], rows: range) -> dict[str, Any]:
        pieces = split(rows, self.starts)[1] or [Piece(range(0), slice(0), 0)]
        part, own = self.parts[pieces[0].number], pieces[0].own_rows
        assert isinstance(own, range)
        return part.arrow([name for name in names if name in part.names], own) if len(pieces) == 1 else {}

    def _holder(self, name: str) -> Contents:
        """The first part that has rows sets the type. An empty file may have been written with another."""
        holders = (part for part in self.parts if name in part.names)
        first = next(holders)
        return first if first.length else next((part for part in holders if part.length), first)

    def _type(self, name: str) -> _ColumnType:
        if name not in self._types:
            if len(self.parts) > 1:
                self.units(name)
            self._types[name] = self._find_type(name)
        return self._types[name]

    def _find_type(self, name: str) -> _ColumnType:
        first = _type_in(self._holder(name), name)
        others = (_type_in(part, name) for part in self.parts if name in part.names)
        return first if first.is_known else next((each for each in others if each.is_known), first)

    def _fits(self, found: Values, wanted: _ColumnType) -> bool:
        own = innermost(found)
        is_sure = not own.size if own.dtype == object else own.dtype == innermost(wanted.empty).dtype
        return (is_sure and _form(found) == _form(wanted.empty)) or kind_of(found) == wanted.kind

    def _located(self, rows: Rows) -> tuple[Array, Array]:
        """The number of each row's part, and its number in that part."""
        owners = self.starts.searchsorted(rows := ragged.as_array(rows), "right") - 1
        return owners, rows - self.starts[owners]

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        if len(self.parts) == 1:
            with metadata.kept_open(self.parts[0].file):
                return self.parts[0].read(names, rows, threads, cache)
        if ragged.ascends(rows):
            return self._read_parts(names, split(rows, self.starts), threads, cache)
        return self.gather(names, *self._located(rows), threads, cache)

    def gather(
        self, names: Sequence[str], owners: Array, rows: Array, threads: int, cache: ChunkCache
    ) -> Columns:
        """Like `read`, for rows that are given as the number of a part and a row in it."""
        # A loader's batch has a few rows of each part, and visiting a part costs as much as many rows.
        suits = len(rows) and cache.private and len(self.parts) > _FEW_PARTS
        kept = suits and cache.reserve((self, *names), RowCache(self.length, self.cost(names).row_bytes))
        if not kept:
            return self._read_parts(names, _by_owner(owners, rows), threads, cache)
        if len(missing := kept.missing(entries := self.starts.take(owners) + rows)):
            chunks = self._whole_chunks(names, missing)
            kept.add(chunks, self._read_parts(names, split(chunks, self.starts), threads, cache))
        return kept.take(entries)

    def _whole_chunks(self, names: Sequence[str], rows: Array) -> Array:
        """All rows of the chunks that hold these, ascending."""
        owners, own_rows = self._located(rows)
        used, places = np.unique(owners, return_inverse=True)
        steps = self._chunk_rows(names, used.tolist())[places]
        starts, first = np.unique(rows - own_rows % steps, return_index=True)
        stops = np.minimum(starts + steps[first], self.starts[owners[first] + 1])
        return ragged.as_array(ragged.spanned(starts, stops)[0])

    def _chunk_rows(self, names: Sequence[str], numbers: Sequence[int]) -> Array:
        """For each of these parts, the rows that are best read together."""
        steps = []
        for file, run in itertools.groupby((self.parts[n] for n in numbers), lambda part: part.file):
            with metadata.kept_open(file):
                steps += [_having(part, names).cost(names).rows if part.length else 1 for part in run]
        return np.array(steps, np.int64)

    def _read_parts(self, names: Sequence[str], rows: Split, threads: int, cache: ChunkCache) -> Columns:
        order, pieces = rows
        count = pieces[-1].place.stop if pieces else 0
        empties = {name: self._type(name).empty for name in names}
        # Where every part is sure to give the same type, its rows go straight to their place.
        results: dict[str, Any] = {
            name: np.empty((count, *empty.shape[1:]), empty.dtype)
            for name, empty in empties.items()
            if isinstance(empty, np.ndarray) and empty.dtype.kind not in "SUTO"
        }
        others: dict[str, dict[int, Values]] = {name: {} for name in names if name not in results}
        masks: list[tuple[str, slice | Array, Any]] = []
        threads = self.useful_threads(names, threads) if count > 1000 else 1

        def read_piece(piece: Piece) -> None:
            part, own, place = _having(self.parts[piece.number], names), piece.own_rows, piece.place
            direct = results if order is None else {}
            done = [x for x in direct if part.read_into(x, own, direct[x][place], threads, cache)]
            left = [name for name in names if name not in done]
            for name, values in part.read(left, own, threads, cache).items() if left else ():
                if not self._fits(values, wanted := self._type(name)):
                    raise ValueError(
                        f"column {name!r} is {kind_of(values)} in {part.name}, "
                        f"but {wanted.kind} in {wanted.part.name}"
                    )
                if name in results:
                    results[name][target := place if order is None else order[place]] = values
                    masks.extend(
                        [(name, target, values.mask)] if isinstance(values, np.ma.MaskedArray) else []
                    )
                else:
                    others[name][piece.number] = values

        self._visit(pieces, read_piece, threads)
        for name, target, mask in masks:
            if not np.ma.isMaskedArray(results[name]):
                results[name] = np.ma.MaskedArray(results[name], np.zeros(results[name].shape, bool))
            results[name].mask[target] = mask
        for name, by_part in others.items():
            found = [by_part[piece.number] for piece in pieces]
            is_final = len(found) == 1 and innermost(found[0]).dtype == innermost(empties[name]).dtype
            joined = found[0] if is_final else ragged.concatenate([*found, empties[name]])
            results[name] = unsorted(joined, order)
        return {name: ragged.settled(results[name]) for name in names}

    def _visit(self, pieces: list[Piece], task: Callable[[Piece], None], threads: int) -> None:
        """Threads take whole files or parts if there are enough, or else share each."""

        def visit_file(own: list[Piece]) -> None:
            with metadata.kept_open(self.parts[own[0].number].file):
                for piece in own:
                    task(piece)

        files = [list(run) for _, run in itertools.groupby(pieces, lambda x: self.parts[x.number].file)]
        if threads > 1 and len(pieces) >= 2 * threads:
            for_each(visit_file, files if len(files) >= 2 * threads else [[x] for x in pieces], threads)
        else:
            for own in files:
                visit_file(own)

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        pieces = split(rows, self.starts)[1] if ragged.ascends(rows) else []
        found = [own for piece in pieces if (own := self.parts[piece.number].runs(name, piece.own_rows))]
        if not found or len(found) < len(pieces):
            return None
        values, counts = map(np.concatenate, zip(*found, strict=True))
        return values, counts

    def cost(self, names: Sequence[str]) -> ReadCost:
        for name in (name for name in names if name not in self._costs):
            cost = self._type(name).part.cost([name])
            is_large = self.length * cost.row_bytes >= _SMALL_PART * len(self.parts)
            self._costs[name] = cost._replace(suits_threads=cost.suits_threads and is_large)
        return together([self._costs[name] for name in names])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        steps, (owners, own_rows) = self._chunk_rows(names, range(len(self.parts))), self._located(rows)
        firsts = ragged.offsets_of(-(-np.diff(self.starts) // steps))
        return np.asarray(firsts[owners] + own_rows // steps[owners])

    def block_edges(self, names: Sequence[str]) -> Array:
        """A block is a run of chunks in a large part, or several small parts of one file."""
        step, edges, file = self.block_rows(names), [0], None
        for part, start in zip(self.parts, self.starts.tolist(), strict=False):
            if part.file is not file or start + part.length - edges[-1] > step:
                edges += range(start, start + max(1, part.length), step)
            file = part.file
        return np.unique([*edges, self.length])


class Concatenated(Stacked):
    """Tables joined by rows. Numbers of different types get a common one, as in `np.concatenate`."""

    def __init__(self, tables: Sequence[Contents], names: list[str]) -> None:
        """A table that grows in a loop would otherwise nest too deeply."""
        flat = (table.parts if isinstance(table, Concatenated) else [table] for table in tables)
        super().__init__(list(itertools.chain.from_iterable(flat)), names)
        self.depth = 1 + max(part.depth for part in self.parts)

    def _find_type(self, name: str) -> _ColumnType:
        numbered = [(n, part) for n, part in enumerate(self.parts) if part.length] or [(0, self.parts[0])]
        types = {number: _type_in(part, name) for number, part in numbered}
        first, (part, empty, kind, _) = max(types.items(), key=lambda item: item[1].is_known)
        for number, other in types.items():
            may_be = not other.is_known and _form(other.empty) == _form(empty) and text_kind(innermost(empty))
            if other.kind != kind and not may_be and not _are_numbers_alike(other.empty, empty):
                raise ValueError(
                    f"column {name!r} is {other.kind} in table {number}, but {kind} in table {first}"
                )
        empty = ragged.concatenate([each.empty for each in types.values()])
        return _ColumnType(part, empty, kind if innermost(empty).dtype.hasobject else kind_of(empty))

    def _fits(self, found: Values, wanted: _ColumnType) -> bool:
        if _are_numbers_alike(found, wanted.empty):
            return np.can_cast(innermost(found).dtype, innermost(wanted.empty).dtype)
        return super()._fits(found, wanted)

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        order, pieces = _by_owner(*self._located(rows))
        numbers, taken = np.empty(len(rows), np.int64), 0
        for piece in pieces:
            own = taken + self.parts[piece.number].chunk_numbers(names, piece.own_rows)
            numbers[piece.place if order is None else order[piece.place]], taken = own, own.max() + 1
        return numbers

    def block_edges(self, names: Sequence[str]) -> Array:
        parts = zip(self.parts, self.starts, strict=False)
        edges = [part.block_edges(names) + start for part, start in parts if part.length]
        return np.unique(np.concatenate([[0], *edges]))

    def _unlike_units(self, one: tuple[str, Contents], other: tuple[str, Contents]) -> str:
        return f"{one[0]!r} in one table and in {other[0]!r} in another; convert one with with_columns first"


def _by_owner(owners: Array, rows: Array) -> Split:
    """Grouping is quicker than sorting."""
    order, spans = grouped(owners)
    rows = rows if order is None else rows.take(order)
    numbers = (owners.item(start if order is None else order[start]) for start, _ in spans)
    places = itertools.starmap(slice, spans)
    return order, [Piece(rows[place], place, number) for place, number in zip(places, numbers, strict=True)]


def _having(part: Contents, names: Sequence[str]) -> Contents:
    for name in names:
        if name not in part.names:
            raise NoColumnError(f"{part.name} has no column {name!r}")
    return part


def _type_in(part: Contents, name: str) -> _ColumnType:
    empty = part.read([name], range(0), 1, shared_cache)[name]
    if innermost(empty).dtype != object:
        return _ColumnType(part, empty, kind_of(empty))
    sample = part.first_values(name)
    return _ColumnType(part, empty, kind_of(sample), is_known=bool(innermost(sample).size))


def _form(values: Values) -> tuple[int | None, ...]:
    """The axes of a row, with None for a ragged one."""
    return (None, *_form(values.values)) if isinstance(values, Ragged) else values.shape[1:]


def _are_numbers_alike(a: Values, b: Values) -> bool:
    return _form(a) == _form(b) and all(innermost(each).dtype.kind in "biufc" for each in (a, b))
