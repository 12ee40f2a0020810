"""What a table selects from: named columns, whose rows lie in one part or in many."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._engine.identity import check_same
from dosna_like._engine.job import Job
from dosna_like._errors import DatasetNotFoundError, NoColumnError
from dosna_like._formats.hdf5 import metadata
from dosna_like._grid import MIB, Array, grouped
from dosna_like._handles import Dataset
from dosna_like._handles.dataset import slot_of
from dosna_like._handles.slots import Slot
from dosna_like._sources.chunked import ChunkCache, shared_cache
from dosna_like._system.threads import for_each
from dosna_like._table.columns import Column, Grain, Nested, Part, Plain, Reading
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
)
from dosna_like.storage import Source

BLOCK_BYTES = 2 * MIB
_Group: TypeAlias = tuple[Part, Rows, slice]
"""A part, some of its rows, and their place among all the grouped rows."""


class Contents(ABC):
    length: int
    names: list[str]
    origin = ""
    """Where the names come from, for a message."""

    @abstractmethod
    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        """Each needed chunk is decoded once."""

    @abstractmethod
    def grain(self, names: Sequence[str]) -> Grain:
        """The columns taken together."""

    @abstractmethod
    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        """Equal for rows that share the chunks that cost most to read."""

    def units(self, name: str) -> str:
        return ""

    @abstractmethod
    def held(self) -> dict[str, Source]:
        """All that the rows depend on, each with its name for a message."""

    def check_same(self, job: Job, remedy: str) -> None:
        """Collective."""
        if job.group.size > 1:
            check_same(job, "columns", self.held(), f"use the same on all, or {remedy}")

    def block_edges(self, names: Sequence[str]) -> Array:
        """The first row of each block of a scan, and then the length."""
        return np.append(np.arange(0, self.length, block_rows(self.grain(names))), self.length)


def block_rows(grain: Grain) -> int:
    return grain.rows * max(1, int(BLOCK_BYTES / max(8, grain.row_bytes)) // grain.rows)


def together(grains: Sequence[Grain]) -> Grain:
    """The costliest column sets the rows."""
    costliest = max(grains, default=Grain(False, 0, 1))
    return costliest._replace(row_bytes=sum(grain.row_bytes for grain in grains))


def column_slot(data: Any) -> Slot:
    """A dataset's own slot, so that the table follows it when it is replaced, unless it grows."""
    if isinstance(data, Dataset) and data._slot.grows:
        return Slot(data.name, data._reading.get())
    return data._reading if isinstance(data, Dataset) else slot_of(data)


class HeldPart(Part):
    """Datasets, arrays and Ragged."""

    name = "the table"

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._slots: dict[str, Slot] = {}
        self.columns = {name: self._column(name, data) for name, data in given.items()}
        lengths = {name: column.length(self) for name, column in self.columns.items()}
        self.length = common_length(lengths, self.name)

    def _column(self, name: str, data: Any, depth: int = 0) -> Column:
        if not isinstance(name, str):
            raise TypeError(f"a column's name must be text, not {name!r}")
        key = repr(name) + (f", at depth {depth}" if depth else "")
        if isinstance(data, Ragged):
            self._slots[key] = slot_of(data.offsets[1:])
            return Nested(key, self._column(name, data.values, depth + 1))
        self._slots[key] = column_slot(data)
        if not self.source(key).layout.shape:
            raise ValueError(f"column {name!r} has no rows: it is a single value")
        return Plain(key)

    def source(self, key: str) -> Source:
        return self._slots[key].get()

    def held(self) -> dict[str, Source]:
        return {key: self._slots[key].get() for key in sorted(self._slots)}


def common_length(lengths: Mapping[str, int], place: str) -> int:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise ValueError(
                f"the columns of {place} differ in length: {first!r} has {lengths[first]} rows, "
                f"and {name!r} has {length}"
            )
    return lengths.get(first, 0)


class Parts(Contents):
    """Parts joined by rows. A column is first looked at when it is used."""

    def __init__(self, parts: Sequence[Part], names: list[str]) -> None:
        self.parts, self.names = parts, names
        self.starts = offsets_of(np.array([part.length for part in parts], np.int64))
        self.length = int(self.starts[-1])
        self._models: dict[str, tuple[Part, Values]] = {}

    def held(self) -> dict[str, Source]:
        return {label: source for part in self.parts for label, source in part.held().items()}

    def _column(self, part: Part, name: str) -> Column:
        if name not in part.columns:
            raise NoColumnError(f"{part.name} has no column {name!r}")
        column = part.columns[name]
        try:
            length = column.length(part)
        except DatasetNotFoundError as error:  # The layout may be that of an earlier file.
            raise DatasetNotFoundError(
                f"column {name!r} of {part.name} is missing, or unlike in other files: {error}"
            ) from None
        if length != part.length:
            raise ValueError(
                f"column {name!r} of {part.name} has {length} rows, but the others have {part.length}"
            )
        return column

    def _model(self, name: str) -> tuple[Part, Values]:
        """No rows of the column, from the part that sets its type."""
        if name not in self._models:
            holders = [part for part in self.parts if name in part.columns]
            part = next((part for part in holders if part.length), holders[0])
            self._models[name] = part, self._column(part, name).take(Reading(part, 1), range(0))
        return self._models[name]

    def _check(self, name: str, part: Part, found: Values) -> None:
        first, model = self._model(name)
        if part is not first and kind_of(found) != kind_of(model):
            raise ValueError(
                f"column {name!r} is {kind_of(found)} in {part.name}, but {kind_of(model)} in {first.name}"
            )

    def read(
        self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache = shared_cache
    ) -> dict[str, Values]:
        if len(self.parts) == 1:
            reading = Reading(self.parts[0], threads, cache)
            return {name: self._column(reading.part, name).take(reading, rows) for name in names}
        if ascends(rows):
            return self._read_groups(names, len(rows), None, self._by_part(rows), threads, cache)
        owners = self.starts.searchsorted(rows, "right") - 1
        return self.read_at(names, owners, rows - self.starts[owners], threads, cache)

    def read_at(
        self, names: Sequence[str], owners: Array, rows: Array, threads: int, cache: ChunkCache
    ) -> dict[str, Values]:
        """Like `read`, for rows that are given as the number of a part and a row in it."""
        order, spans = grouped(owners)
        rows = rows if order is None else rows.take(order)
        groups: list[_Group] = [
            (
                self.parts[owners[start if order is None else order[start]]],
                rows[start:stop],
                slice(start, stop),
            )
            for start, stop in spans
        ]
        return self._read_groups(names, len(rows), order, groups, threads, cache)

    def _read_groups(
        self,
        names: Sequence[str],
        count: int,
        order: Array | None,
        groups: list[_Group],
        threads: int,
        cache: ChunkCache,
    ) -> dict[str, Values]:
        models = {name: self._model(name)[1] for name in names}
        # Where every part is sure to give the same type, its rows go straight to their place.
        results: dict[str, Any] = {
            name: np.empty((count, *model.shape[1:]), model.dtype)
            for name, model in models.items()
            if isinstance(model, np.ndarray) and model.dtype.kind != "S"
        }
        pieces = {name: [models[name]] * (len(groups) + 1) for name in names if name not in results}

        def read_group(number: int) -> None:
            part, own, place = groups[number]
            reading = Reading(part, threads, cache)
            for name in names:
                column = self._column(part, name)
                if order is None and name in results and _fits(column, part, results[name]):
                    reading.rows_of(column.key, own, results[name][place])
                    continue
                self._check(name, part, values := column.take(reading, own))
                if name in results:
                    results[name][place if order is None else order[place]] = values
                else:
                    pieces[name][number] = values

        def read_file(numbers: list[int]) -> None:
            file = groups[numbers[0]][0].file
            with metadata.kept_open(file) if file else contextlib.nullcontext():
                for number in numbers:
                    read_group(number)

        files = [list(run) for _, run in itertools.groupby(range(len(groups)), lambda n: groups[n][0].file)]
        if len(files) >= 2 * threads:
            for_each(read_file, files, threads if count > 1000 else 1)
        else:  # The threads then work within each part.
            for numbers in files:
                read_file(numbers)
        for name, found in pieces.items():
            joined = found[0] if len(groups) == 1 and _same_type(*found) else concatenate(found)
            results[name] = joined if order is None else joined[order.argsort()]
        return {name: results[name] for name in names}

    def _by_part(self, rows: Rows) -> list[_Group]:
        """For ascending rows."""
        edges, groups = count_before(rows, self.starts), []
        for number in np.flatnonzero(edges[1:] > edges[:-1]).tolist():
            place, first = slice(*edges[number : number + 2].tolist()), int(self.starts[number])
            own = rows[place]
            own = range(own.start - first, own.stop - first) if isinstance(own, range) else own - first
            groups.append((self.parts[number], own, place))
        return groups

    def grain(self, names: Sequence[str]) -> Grain:
        firsts = {name: self._model(name)[0] for name in names}
        return together([part.columns[name].grain(part) for name, part in firsts.items()])

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        steps = np.array(
            [
                together([self._column(part, name).grain(part) for name in names if part.length]).rows
                for part in self.parts
            ]
        )
        rows, firsts = as_array(rows), offsets_of(-(-np.diff(self.starts) // steps))
        owners = self.starts.searchsorted(rows, "right") - 1
        return np.asarray(firsts[owners] + (rows - self.starts[owners]) // steps[owners])

    def block_edges(self, names: Sequence[str]) -> Array:
        step = block_rows(self.grain(names))
        edges = [
            np.arange(start, start + part.length, step)
            for start, part in zip(self.starts, self.parts, strict=False)
        ]
        return np.concatenate([*edges, self.starts[-1:]])

    def units(self, name: str) -> str:
        return self._model(name)[0].columns[name].units


def _same_type(values: Values, model: Values) -> bool:
    return bool(innermost(values).dtype == innermost(model).dtype)


def _fits(column: Column, part: Part, out: Array) -> bool:
    if not isinstance(column, Plain) or part.holds_flags(column.key):
        return False
    layout = part.source(column.key).layout
    return layout.dtype == out.dtype and layout.shape[1:] == out.shape[1:]
