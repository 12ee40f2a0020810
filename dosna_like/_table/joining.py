"""Following an event-to-hit map to the hits, which lie in a table per file and key."""

import contextlib
import functools
import itertools
import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._graph.chunked import ChunkCache
from dosna_like._table import ragged
from dosna_like._table.contents import Attrs, Contents, ReadCost, split, subdivided
from dosna_like._table.formats.hdf5 import FilePart, Opener, absolute
from dosna_like._table.ragged import (
    Columns,
    Ragged,
    Rows,
    Values,
    as_array,
    as_index,
    kind_of,
    spanned,
    unchecked,
)
from dosna_like._table.stacking import Stacked
from dosna_like.base.errors import DatasetNotFoundError, listing
from dosna_like.base.grid import Array, runs
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.hierarchy import Hierarchy
from dosna_like.io.files import File

_OWN = ("event", "key")


class _BlockHits(NamedTuple):
    """The hits of a block of events."""

    events: Callable[[], Array]
    """Gives each hit's event. Many queries never ask, so that is kept in short form."""
    tables: Array
    """For each hit, its place in `parts`."""
    rows: Array
    parts: list[FilePart]
    keys: Array
    """Of the parts."""


class HitFinder:
    """Finds the tables and rows that pairs point to. `wanted` keeps only some keys."""

    def __init__(self, files: Sequence[str], group: str, wanted: Any, skips_absent: bool) -> None:
        if {field for _, field, _, _ in string.Formatter().parse(group) if field is not None} != {"key"}:
            raise ValueError(
                f"group={group!r} must have the field {{key}} and no other, as in 'ch{{key}}/hit'"
            )
        self._files, self._group, self._opener, self._skips_absent = files, group, Opener(), skips_absent
        self._wanted = None if wanted is None else np.array(list(wanted) if np.iterable(wanted) else [wanted])
        if self._wanted is not None and self._wanted.size and self._wanted.dtype.kind not in "iu":
            raise TypeError(f"keys must be integers, not {wanted!r:.60}")

    def follow(self, first: int, keys: Values, rows: Values, owners: Array) -> _BlockHits:
        """For the events from number `first` on. `owners` has the position of each one's file, or of all."""
        counts, key, row = _pairs(keys, rows)
        distinct, tables = ranked(key, self._wanted)
        events = functools.partial(_events_of, first, counts, is_kept := tables < len(distinct))
        if self._wanted is not None:
            kept = np.flatnonzero(is_kept)
            tables, row = tables.take(kept), row.take(kept)
        if len(owners) == 1:
            places = owners.repeat(len(distinct))
        else:
            used, tables = ranked(owners[events() - first] * len(distinct) + tables)
            places, distinct = used // max(1, len(distinct)), distinct[used % max(1, len(distinct))]
        found: list[FilePart | None] = []
        for start, stop in runs(places):
            hierarchy, own = Hierarchy(File(self._files[places[start]])), distinct[start:stop].tolist()
            with metadata.kept_open(hierarchy.file):
                found += [self._table(hierarchy, key) for key in own]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            exists = np.array([part is not None for part in found])
            is_kept[is_kept.copy()] = has_table = exists.take(tables)
            tables = (exists.cumsum() - 1).take(tables[has_table])
            row, distinct = row[has_table], distinct[exists]
        lengths = np.array([part.length for part in parts], np.int64)
        for hit in np.flatnonzero((row < 0) | (row >= lengths.take(tables))):
            raise IndexError(
                f"event {events()[hit]} points to row {row[hit]} of {parts[tables[hit]].name}, "
                f"which has {lengths[tables[hit]]} rows"
            )
        return _BlockHits(events, tables, row, parts, distinct)

    def _table(self, hierarchy: Hierarchy, key: int) -> FilePart | None:
        try:
            hierarchy.members(absolute(group := self._group.format(key=key)))
        except DatasetNotFoundError as error:
            if self._skips_absent:
                return None
            raise DatasetNotFoundError(
                f"the map names the key {key}, but {error} (missing='skip' omits keys that have no table)"
            ) from None
        return self._opener.open(hierarchy, group)

    def examples(self) -> list[FilePart]:
        """Without a hit, the first file's tables can still say which columns there are."""
        hierarchy, keys, parts = Hierarchy(File(self._files[0])), self._wanted, []
        if keys is None:
            folder = self._group.partition("{")[0].rpartition("/")[0]
            with contextlib.suppress(DatasetNotFoundError):
                names = " ".join(hierarchy.members(absolute(folder)) or ())
                keys = np.array([int(number) for number in re.findall("[0-9]{1,18}", names)])
        for key in [] if keys is None else keys.tolist():
            with contextlib.suppress(DatasetNotFoundError):
                parts.append(self._opener.open(hierarchy, self._group.format(key=key)))
        return parts


class Hits(Contents):
    """The hits of one or more blocks of events, in turn."""

    def __init__(self, blocks: Sequence[_BlockHits], finder: HitFinder) -> None:
        parts = [part for block in blocks for part in block.parts]
        firsts = itertools.accumulate((len(block.parts) for block in blocks), initial=0)
        small = np.min_scalar_type(len(parts))
        tables = [block.tables.astype(small) + first for block, first in zip(blocks, firsts, strict=False)]
        self._tables = np.concatenate(tables)
        self._rows = np.concatenate([block.rows for block in blocks], dtype=np.int64, casting="unsafe")
        self._keys = np.concatenate([block.keys for block in blocks])
        self._events = [block.events for block in blocks]
        self._edges = ragged.offsets_of(np.array([len(block.rows) for block in blocks]))
        parts = parts or finder.examples()
        shared = [name for name in parts[0].names if all(name in x.columns for x in parts)] if parts else []
        self._hits = Stacked(parts, shared)
        self._inner = {f"hit.{name}" if name in _OWN else name: name for name in shared}
        self.length, self.names = len(self._rows), [*self._inner, *_OWN]

    @functools.cached_property
    def event_numbers(self) -> Array:
        return np.concatenate([events() for events in self._events])

    def hint(self, name: str, names: Sequence[str]) -> str:
        lacking = [part.name for part in self._hits.parts if name not in part.names]
        if 0 < len(lacking) < len(self._hits.parts):
            return f" in all tables of the join: {listing(lacking, 5)} lack it; choose tables with keys="
        empty = "" if self.length else " (no event points to a chosen table, so there is no hit)"
        return empty + super().hint(name, names)

    def nested_hint(self, nest: str, name: str, names: Sequence[str]) -> str:
        """For a table of events that has these columns under the name `nest`."""
        own = name.removeprefix(f"{nest}.")
        is_known = own != name and (not self.length or any(own in part.names for part in self._hits.parts))
        return self.hint(own, names) if is_known else super().hint(name, names)

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield from self._hits.dependencies()
        yield "the tables of the hits", self._keys.take(self._tables)
        yield "the rows of the hits", self._rows
        yield "the events of the hits", self.event_numbers

    def _inner_names(self, names: Sequence[str]) -> list[str]:
        return [self._inner[name] for name in names if name in self._inner]

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        tables, inner = self._tables[as_index(rows)], self._inner_names(names)
        found = self._hits.gather(inner, tables, self._rows[as_index(rows)], threads, cache) if inner else {}

        def own(name: str) -> Array:
            return self.event_numbers.take(as_array(rows)) if name == "event" else self._keys.take(tables)

        return {name: own(name) if name in _OWN else found[self._inner[name]] for name in names}

    def cost(self, names: Sequence[str]) -> ReadCost:
        return self._hits.cost(self._inner_names(names))

    def block_edges(self, names: Sequence[str]) -> Array:
        """Each block cuts through a chunk of every table, so they are long, and end where a file does."""
        return subdivided(self._edges, self.block_rows(names, 8))

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        entries = self._hits.starts[self._tables[as_index(rows)]] + self._rows[as_index(rows)]
        return self._hits.chunk_numbers(self._inner_names(names), entries)

    def units(self, name: str) -> str:
        return "" if name in _OWN else self._hits.units(self._inner[name])

    def attrs(self, path: str) -> Attrs:
        return {} if path in _OWN else self._hits.attrs(self._inner.get(path, path))


class HitsByEvent(Contents):
    """A row for each of so many events, with the columns of its hits as ragged ones."""

    def __init__(self, hits: Hits, length: int) -> None:
        self._hits, self._starts = hits, hits.event_numbers.searchsorted(np.arange(length + 1))
        self.length, self.names = length, [name for name in hits.names if name != "event"]

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        inner, offsets = spanned(self._starts[:-1][as_index(rows)], self._starts[1:][as_index(rows)])
        found = self._hits.read(names, inner, threads, cache)
        return {name: unchecked(values, offsets.copy()) for name, values in found.items()}

    def cost(self, names: Sequence[str]) -> ReadCost:
        cost, mean = self._hits.cost(names), self._hits.length / max(1, self.length)
        return cost._replace(row_bytes=8 * len(names) + mean * max(cost.row_bytes, 4 * len(names)))

    def block_edges(self, names: Sequence[str]) -> Array:
        edges = np.unique([0, *self._starts.searchsorted(self._hits.block_edges(names)), self.length])
        return subdivided(edges, self.block_rows(names, 8))

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        """An event counts with its first hit."""
        if not self._hits.length:
            return super().chunk_numbers(names, rows)
        firsts = np.minimum(self._starts[:-1][as_index(rows)], self._hits.length - 1)
        return self._hits.chunk_numbers(names, firsts)

    def units(self, name: str) -> str:
        return self._hits.units(name)

    def attrs(self, path: str) -> Attrs:
        return self._hits.attrs(path)

    def dependencies(self) -> Iterator[tuple[str, object]]:
        return self._hits.dependencies()


def by_file(rows: Rows, starts: Array) -> list[tuple[slice, Array]]:
    """Blocks of positions among `rows`, each with its file. Unsorted rows give one, with each row's."""
    if not len(rows) or not ragged.ascends(rows):
        return [(slice(0, len(rows)), starts.searchsorted(rows, "right") - 1)]
    return [(piece.place, np.array([piece.number])) for piece in split(rows, starts)[1]]


def ranked(values: Array, wanted: Array | None = None) -> tuple[Array, Array]:
    """The distinct integers, ascending, and each value's place among them: past the end if it is unwanted."""
    if len(values) and int(values.max()) - int(low := values.min()) < 4 * len(values):  # No need to sort.
        steps = np.subtract(values, low, dtype=np.int64, casting="unsafe")
        used = np.bincount(steps) > 0
        candidates = np.arange(len(used)).astype(values.dtype) + low
    else:
        candidates, steps = np.unique(values, return_inverse=True)
        used = np.ones(len(candidates), bool)
    if wanted is not None:
        used &= np.isin(candidates, wanted)
    count = np.count_nonzero(used)
    places = np.where(used, used.cumsum() - 1, count).astype(np.min_scalar_type(count))
    return candidates[used], places.take(steps)


def _events_of(first: int, counts: Array, is_kept: Array) -> Array:
    """The event of each pair that is kept, from the number of pairs in each event."""
    return np.arange(first, first + len(counts)).repeat(counts).compress(is_kept)


def _pairs(keys: Values, rows: Values) -> tuple[Array, Array, Array]:
    """The number of pairs in each event, and the table key and row of each pair."""
    if isinstance(keys, Ragged) and isinstance(rows, Ragged):
        if not np.array_equal(keys.offsets, rows.offsets):
            raise ValueError("the key and row columns must have as many values as each other in every row")
        counts, keys, rows = keys.lengths, keys.values, rows.values
    else:
        counts = np.ones(len(keys), np.int64)
    for column in (keys, rows):
        if isinstance(column, Ragged) or column.ndim != 1 or (column.dtype.kind not in "iu" and column.size):
            raise TypeError(
                f"the key and row columns must both hold integers, in one shape; one holds {kind_of(column)}"
            )
    if np.ma.is_masked(keys) or np.ma.is_masked(rows):  # Such a pair points to nothing.
        present = ~(ragged.is_missing(np.asanyarray(keys)) | ragged.is_missing(np.asanyarray(rows)))
        counts = np.diff(ragged.offsets_of(present)[ragged.offsets_of(counts)])
        keys, rows = keys[present], rows[present]
    return counts, np.asarray(keys), np.asarray(rows)
