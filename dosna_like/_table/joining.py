"""Following an event-to-hit map to the hits, which lie in a table per file and key."""

import contextlib
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._errors import DatasetNotFoundError
from dosna_like._formats.hdf5 import metadata
from dosna_like._grid import Array
from dosna_like._system.files import File
from dosna_like._table.columns import Grain
from dosna_like._table.contents import Contents, Parts
from dosna_like._table.files import FilePart, Opener
from dosna_like._table.ragged import Ragged, Rows, Values, as_array, as_index, kind_of


class Hits(Contents):
    """`owners` has, for each event, the position of its file."""

    def __init__(
        self, keys: Values, rows: Values, owners: Array, files: Sequence[str], group: str, wanted: Any
    ) -> None:
        _check_template(group)
        event, key, row = _pairs(keys, rows)
        chosen = None if wanted is None else np.asarray(list(wanted) if np.iterable(wanted) else [wanted])
        if chosen is not None:
            if chosen.size and chosen.dtype.kind not in "iu":
                raise TypeError(f"keys must be integers, not {wanted!r:.60}")
            kept = np.flatnonzero(np.isin(key, chosen))
            event, key, row = event[kept], key[kept], row[kept]
        distinct = np.unique(key)
        codes = owners[event] * len(distinct) + distinct.searchsorted(key)
        used = np.flatnonzero(np.bincount(codes))
        tables = [(code // len(distinct), int(distinct[code % len(distinct)])) for code in used.tolist()]
        opener, opened = Opener(), {position: File(files[position]) for position in dict(tables)}
        parts = [opener.open(opened[position], group.format(key=number)) for position, number in tables]
        parts = parts or _examples(opener, files[0], group, chosen)
        shared = (
            [name for name in parts[0].columns if all(name in part.columns for part in parts)]
            if parts
            else []
        )
        self._hits = Parts(parts, shared)

        which = used.searchsorted(codes)
        if len(outside := np.flatnonzero((row < 0) | (row >= np.diff(self._hits.starts)[which]))):
            hit, part = outside[0], parts[which[outside[0]]]
            raise IndexError(
                f"event {event[hit]} points to row {row[hit]} of {part.name}, which has {part.length} rows"
            )
        self._rows = self._hits.starts[which] + row
        self._own = {"event": event, "key": key}
        self._inner = {f"hit.{name}" if name in self._own else name: name for name in shared}
        self.length, self.names = len(event), [*self._inner, *self._own]

    def _inner_names(self, names: Sequence[str]) -> list[str]:
        return [self._inner[name] for name in names if name in self._inner]

    def read(self, names: Sequence[str], rows: Rows, threads: int) -> dict[str, Values]:
        found = self._hits.read(self._inner_names(names), self._rows[as_index(rows)], threads)
        return {
            name: self._own[name][as_array(rows)] if name in self._own else found[self._inner[name]]
            for name in names
        }

    def grain(self, names: Sequence[str]) -> Grain:
        return self._hits.grain(self._inner_names(names))

    def chunk_numbers(self, names: Sequence[str], rows: Rows) -> Array:
        return self._hits.chunk_numbers(self._inner_names(names), self._rows[as_index(rows)])

    def units(self, name: str) -> str:
        return "" if name in self._own else self._hits.units(self._inner[name])


def _check_template(group: str) -> None:
    fields = {field for _, field, _, _ in string.Formatter().parse(group) if field is not None}
    if fields != {"key"}:
        raise ValueError(f"group={group!r} must have the field {{key}} and no other, as in 'ch{{key}}/hit'")


def _pairs(keys: Values, rows: Values) -> tuple[Array, Array, Array]:
    """The event, table key and row of each hit."""
    if isinstance(keys, Ragged) and isinstance(rows, Ragged):
        if not np.array_equal(keys.offsets, rows.offsets):
            raise ValueError("the key and row columns must have as many values as each other in every row")
        event, keys, rows = np.repeat(np.arange(len(keys)), keys.lengths), keys.values, rows.values
    else:
        event = np.arange(len(keys))
    for column in (keys, rows):
        if isinstance(column, Ragged) or column.ndim != 1 or (column.dtype.kind not in "iu" and column.size):
            raise TypeError(
                f"the key and row columns must both hold integers, in one shape; one holds {kind_of(column)}"
            )
    return event, np.asarray(keys), np.asarray(rows, np.int64)


def _examples(opener: Opener, path: str, group: str, keys: Array | None) -> list[FilePart]:
    """Without a hit, the first file's tables can still say which columns there are."""
    file, parts = File(path), []
    if keys is None:
        folder = group.partition("{")[0].rpartition("/")[0]
        with contextlib.suppress(DatasetNotFoundError), metadata.located(file, folder) as (_, node, _):
            keys = np.array([int(number) for name in node for number in re.findall("[0-9]{1,18}", name)])
    for key in [] if keys is None else keys.tolist():
        with contextlib.suppress(DatasetNotFoundError):
            parts.append(opener.open(file, group.format(key=key)))
    return parts
