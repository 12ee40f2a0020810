"""What a rank does with a table on its own: selecting rows and columns lazily, and reading them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments
from dosna_like._dataset.formulas import html_table
from dosna_like._dataset.session import Context
from dosna_like._graph.chunked import shared_cache
from dosna_like._table import ragged
from dosna_like._table.computed import Combined, Definition, scope_of
from dosna_like._table.contents import Contents, Selected, distinctly
from dosna_like._table.formats import conversions
from dosna_like._table.ragged import Numbers, Rows
from dosna_like.base.errors import NoColumnError, listing
from dosna_like.base.grid import Array, portion
from dosna_like.io.coherence import new_read
from dosna_like.storage import altered

_DEEPEST = 64  # Each level takes about ten frames of Python's stack.


class Files(NamedTuple):
    paths: Sequence[str]
    starts: Array
    """The entry number at which each file starts, and then the number of entries."""


class ReadableTable:
    """Some rows and columns of contents, with their entry numbers and files."""

    def _begin(self, contents: Contents, context: Context, files: Files | None = None) -> None:
        self._contents, self._context, self._names = _readable(contents), context, contents.names
        self._files = files or Files((), np.array([0, contents.length]))
        self._hint = contents.hint
        self._rows: Rows = range(contents.length)
        """Those of the contents that the table shows."""
        self._numbers: Numbers = self._rows
        """The entry number of each row of the contents."""

    @classmethod
    def _of(cls, contents: Contents, context: Context, files: Files | None = None) -> Self:
        table = cls.__new__(cls)
        table._begin(contents, context, files)
        return table

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._names)

    @property
    def index(self) -> Array:
        """The entry list: the number of each row in the table first opened."""
        return ragged.as_array(self._entries).copy()

    @property
    def _entries(self) -> Rows:
        return ragged.compose(self._numbers, self._rows)

    @property
    def units(self) -> dict[str, str]:
        """The units of each column that has any: its `units` attribute, on which its files must agree."""
        return {name: unit for name in self._names if (unit := self._contents.units(name))}

    @property
    def files(self) -> list[str]:
        """The files that the rows come from, in order."""
        return list(self._files.paths)

    @property
    def file_starts(self) -> Array:
        """The entry number at which each of `files` starts."""
        return self._files.starts[: len(self._files.paths)].copy()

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
            self._check_columns(key)
            return altered(self, _names=list(dict.fromkeys(key)))
        return altered(self, _rows=ragged.compose(self._rows, ragged.select_rows(key, len(self))))

    def _check_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names:
                raise NoColumnError(f"there is no column {name!r}{self._hint(name, self._names)}")

    def __getitems__(self, rows: list[int]) -> list[dict[str, Any]]:
        """Several rows in one read; torch's DataLoader asks for its batches this way."""
        columns = self[np.asarray(rows, np.int64)].read()
        return [{name: values[row] for name, values in columns.items()} for row in range(len(rows))]

    def read(self) -> dict[str, Any]:
        """A dict of every column, as an array or a `Ragged`. Independent."""
        new_read()
        return self._contents.read(self._names, self._rows, self._context.threads, shared_cache)

    def batches(self, rows: int | None = None) -> Iterator[dict[str, Any]]:
        """The rows in order, as dicts like that of `read`. Independent.

        Each but the last has `rows` rows. By default that is a number of whole chunks, of about 16 MiB.

            for batch in table.shard().batches(10_000):
                total += batch["energy"].sum()
        """
        step = self._contents.block_rows(self._names, 8)
        rows = step if rows is None else arguments.integer(rows, "rows", 1)
        return self._batches(rows, rows * max(1, step // rows))

    def _batches(self, rows: int, step: int) -> Iterator[dict[str, Any]]:
        """Many small batches are cut from one read."""
        for first in range(0, len(self), step):
            block = self[first : first + step].read()
            if rows == step:
                yield block
                continue
            for start in range(0, min(step, len(self) - first), rows):
                yield {name: ragged.copied(values[start : start + rows]) for name, values in block.items()}

    def shard(self) -> Self:
        """A lazy table with this rank's contiguous share of the rows. Independent.

        Call `where` before this. A `Loader` shards by itself.
        """
        group = self._context.group_for_sharing("shard()")
        return altered(self, _rows=ragged.compose(self._rows, portion(len(self), group.rank, group.size)))

    def rename(self, mapping: Mapping[str, str]) -> Self:
        """A lazy table in which each column that `mapping` names has its new name. Independent.

        Names may be swapped, but two columns cannot end up with the same one.

            table.rename({"cuspEmax_ctc_cal": "energy"})
        """
        if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
            raise TypeError(f"rename needs a mapping of old names to new ones, not {mapping!r:.60}")
        self._check_columns(mapping)
        return self._showing(distinctly((mapping.get(old, old), own) for old, own in self._scope().items()))

    def drop(self, *names: str) -> Self:
        """A lazy table without these columns. Independent."""
        self._check_columns(names)
        return altered(self, _names=[name for name in self._names if name not in names])

    def to_pandas(self) -> Any:
        """Every column, read into a DataFrame whose `attrs["units"]` has the units. Independent.

        Columns with several values per row get Arrow's list types, and so need pyarrow as well as pandas.
        """
        return conversions.to_pandas(self.read(), self.units, len(self))

    def to_arrow(self) -> Any:
        """Every column, read into a `pyarrow.Table`, with units and attributes as metadata. Independent."""
        return conversions.to_arrow(self.read(), self._contents.described(self._names))

    def to_awkward(self) -> Any:
        """Every column, read into an Awkward record array, with the units as parameters. Independent.

        A name such as `geds.t0` becomes a field of a nested record.
        """
        return conversions.to_awkward(self.read(), self.units, len(self))

    def _numbered(self) -> Self:
        """The same table, over contents that have only its rows."""
        if (contents := self._renumbered()) is self._contents:
            return self
        return altered(self, _contents=contents, _rows=range(len(self)), _numbers=self._entries)

    def _renumbered(self) -> Contents:
        """Contents whose rows are exactly this table's."""
        is_whole = isinstance(self._rows, range) and len(self) == self._contents.length
        return self._contents if is_whole else Selected(self._contents, self._rows)

    def _scope(self) -> dict[str, Definition]:
        return scope_of(self._contents, self._names)

    def _showing(self, columns: Mapping[str, Definition]) -> Self:
        return altered(self, _contents=_readable(Combined(self._contents, columns)), _names=list(columns))

    def _identity(self) -> str:
        files = f" in files {describe(np.array(self.files, str))}" if self.files else ""
        rows = f"rows {describe(self._rows)} of {self._contents.length}{files}"
        if len(self) == self._contents.length:
            return rows
        return f"{rows} (all ranks must select the same; shard() comes last, and a Loader needs none)"

    def __repr__(self) -> str:
        count = len(self._files.paths)
        files = f" from {count} file{'s' * (count > 1)}" if count else ""
        return f"<Table: {len(self):,} rows{files}; columns {listing(self._names)}>"

    def _repr_html_(self) -> str:
        facts = {"rows": f"{len(self):,}", "columns": listing(self._names, 100)}
        return html_table("Table", facts | ({"files": listing(self.files, 3)} if self.files else {}))


def _readable(contents: Contents) -> Contents:
    if contents.depth > _DEEPEST:
        raise ValueError(
            f"the table would be built on more than {_DEEPEST} levels of other tables, which is the limit; "
            "concatenate all parts in one call, or go on from dn.Table(table.read()) or from an export"
        )
    return contents
