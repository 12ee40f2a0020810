"""Tables: lazy selections of rows and columns."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._engine.exporting import new_file
from dosna_like._errors import NoColumnError, listing, suggestion
from dosna_like._formats import paths
from dosna_like._grid import Array, portion
from dosna_like._handles import Dataset, arguments
from dosna_like._handles.dataset import html_table
from dosna_like._handles.session import Context
from dosna_like._ranks.wire import describe
from dosna_like._system.coherence import new_read
from dosna_like._system.files import File
from dosna_like._system.threads import in_order
from dosna_like._table import lh5, ragged, scanning
from dosna_like._table.contents import Contents, HeldPart, Parts, block_rows
from dosna_like._table.hdf5_tables import Opener
from dosna_like._table.joining import Follower, Hits, by_file
from dosna_like._table.ragged import Rows


class Table:
    """Columns of one length: a Pool, or a mapping of names to datasets, arrays or `Ragged`.

    Selecting reads nothing. `where` and `export` are collective; all else is independent.
    """

    def __init__(self, columns: Mapping[str, Any], *, comm: Any = None) -> None:
        held = as_mapping(columns)
        self._begin(Parts([HeldPart(held)], list(held)), _context(held, comm))

    def _begin(self, contents: Contents, context: Context, files: Sequence[str] = ()) -> "Table":
        self._contents, self._context, self._files = contents, context, files
        self._names = contents.names
        self._rows: Rows = range(contents.length)
        return self

    @classmethod
    def open(cls, files: paths.Paths, group: str = "/", *, comm: Any = None) -> "Table":
        """The rows of HDF5 files: a path, a glob or a list. Independent.

        The columns are the datasets under `group`, or the fields of a compound dataset; nested ones are
        named like `geds.energy`. LH5 and larcv3 layouts are understood.
        """
        found, opener = paths.expand(files), Opener()
        parts = [opener.open(File(path), group) for path in found]
        layouts = {
            id(part.columns): part.columns for part in [part for part in parts if part.length] or parts
        }
        contents = Parts(parts, list(dict.fromkeys(name for columns in layouts.values() for name in columns)))
        contents.origin = f" of {parts[0].name}"
        return cls.__new__(cls)._begin(contents, Context(comm), found)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        return list(self._names)

    @property
    def index(self) -> Array:
        """The entry list: the number of each row in the table first opened."""
        return ragged.as_array(self._rows).copy()

    @property
    def files(self) -> list[str]:
        return list(self._files)

    @property
    def file_starts(self) -> Array:
        """The entry number at which each of `files` starts."""
        return self._starts()[: len(self._files)].copy()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, key: Any) -> Any:
        """A column for a name; one row, as a dict, for an integer; and otherwise a lazy table.

        That table has some columns for a list of names, and some rows for a slice, a mask or integers.
        """
        if isinstance(key, str):
            return self[[key]].read()[key]
        if ragged.is_integer(key):
            return self.__getitems__([key])[0]
        if isinstance(key, list | tuple) and key and all(isinstance(name, str) for name in key):
            for name in key:
                if name not in self._names:
                    raise NoColumnError(
                        f"there is no column {name!r}{self._contents.origin}{suggestion(name, self._names)}"
                    )
            return self._with(self._rows, list(dict.fromkeys(key)))
        return self._with(ragged.compose(self._rows, ragged.select_rows(key, len(self))), self._names)

    def __getitems__(self, rows: list[int]) -> list[dict[str, Any]]:
        """Several rows in one read; torch's DataLoader asks for its batches this way."""
        columns = self[np.asarray(rows, np.int64)].read()
        return [{name: values[row] for name, values in columns.items()} for row in range(len(rows))]

    def read(self) -> dict[str, Any]:
        """Every column, as an array or a `Ragged`."""
        new_read()
        return self._contents.read(self._names, self._rows, self._context.threads)

    def shard(self) -> "Table":
        """This rank's contiguous share of the rows."""
        group = self._context.group_for_sharing("shard()")
        return self._with(ragged.compose(self._rows, portion(len(self), group.rank, group.size)), self._names)

    def where(self, cut: str | Callable[[Mapping[str, Any]], ArrayLike]) -> "Table":
        """The rows that pass a cut. Collective.

        `cut` is a string such as "energy > 25 and any(geds.t0 < 5)", or a function that takes a lazy
        mapping of a block's columns and returns a mask.
        """
        with self._context.collective("where()", self, cut) as job:
            self._contents.check_same(job, 'a table with comm="self"')
            return self._with(
                scanning.passing(job, self._contents, self._names, self._rows, cut), self._names
            )

    def join(self, files: paths.Paths, group: str, *, key: str, row: str, keys: Any = None) -> "Table":
        """The hits of these events, one row each. Independent.

        The columns `key` and `row` hold the pairs: that row of `group.format(key=...)`, in the file that
        has the same position in `files` as the event's. `keys` keeps only those tables. The result has
        the columns that the tables share, `event` (the row of this table) and `key`.
        """
        found, starts = paths.expand(files), self._starts()
        if len(found) != len(starts) - 1:
            raise ValueError(
                f"join needs one file for each of this table's {len(starts) - 1}, but got {len(found)}"
            )
        events, follower = self[[key, row]], Follower(found, group, keys)

        def follow(block: tuple[range, Array]) -> Any:
            span, owners = block
            pairs = events[span.start : span.stop].read()
            return follower.follow(span.start, pairs[key], pairs[row], owners)

        blocks = list(in_order(follow, by_file(self._rows, starts), self._context.threads))
        return Table.__new__(Table)._begin(Hits(blocks, follower), self._context)

    def export(
        self,
        path: str | os.PathLike[str],
        group: str = "table",
        *,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the selection as one HDF5 file in LH5 layout, whole or not at all. Collective."""
        given = self, self._names, path, group, compression, overwrite
        with self._context.collective("export()", *given) as job:
            self._contents.check_same(job, 'a table with comm="self" and a file for each rank')
            arguments.compression_level(compression, None)
            units = {name: self._contents.units(name) for name in self._names}
            with new_file(job.group, os.fspath(path), overwrite) as draft:
                job.group.first(lambda: lh5.write(draft, group, self._blocks(), units, compression))

    def _blocks(self) -> Iterator[dict[str, Any]]:
        step = 32 * block_rows(self._contents.grain(self._names))
        return (self[start : start + step].read() for start in range(0, max(1, len(self)), step))

    def _starts(self) -> Array:
        return (
            self._contents.starts
            if isinstance(self._contents, Parts)
            else np.array([0, self._contents.length])
        )

    def _with(self, rows: Rows, names: list[str]) -> "Table":
        table = copy.copy(self)
        table._rows, table._names = rows, names
        return table

    def _identity(self) -> str:
        files = f" in files {describe(np.array(self._files, str))}" if self._files else ""
        whole = len(self) == self._contents.length
        hint = (
            "" if whole else " (all ranks must select the same; shard() comes last, and a Loader needs none)"
        )
        return f"rows {describe(self._rows)} of {self._contents.length}{files}{hint}"

    def __repr__(self) -> str:
        files = f" from {len(self._files)} file{'s' * (len(self._files) > 1)}" if self._files else ""
        return f"<Table: {len(self):,} rows{files}; columns {listing(self._names)}>"

    def _repr_html_(self) -> str:
        facts = {"rows": f"{len(self):,}", "columns": listing(self._names, 100)}
        return html_table("Table", facts | ({"files": listing(self._files, 3)} if self._files else {}))


def as_mapping(columns: Any) -> dict[str, Any]:
    if not isinstance(columns, Mapping):
        raise TypeError(
            f"columns must be a Pool or a mapping of names, not {type(columns).__name__}; "
            "for files, use Table.open"
        )
    return dict(columns)


def _context(columns: Mapping[str, Any], comm: Any) -> Context:
    """Without `comm`, a table works on the ranks of its first dataset."""
    first = next((data._context for data in columns.values() if isinstance(data, Dataset)), None)
    if first is None:
        return Context(comm)
    return first if comm is None else Context(comm, first.threads, first.progress)
