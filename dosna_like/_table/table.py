"""Tables: lazy selections of rows and columns."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._comm.wire import describe
from dosna_like._dataset import Expression, arguments
from dosna_like._dataset.formulas import html_table
from dosna_like._dataset.session import Context
from dosna_like._execute.exporting import new_file
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._graph.chunked import shared_cache
from dosna_like._table import histograms, ragged
from dosna_like._table.computed import Combined, Computed, Definition, passing, scope_of, trial_rows
from dosna_like._table.contents import Contents, Selected, common_length, distinctly
from dosna_like._table.cuts.formula import Formula, comparable_form, is_constant
from dosna_like._table.formats import conversions
from dosna_like._table.formats.files import file_writer, open_files
from dosna_like._table.joining import HitFinder, Hits, by_file
from dosna_like._table.ragged import Rows
from dosna_like._table.stacking import Concatenated
from dosna_like._table.stored import GivenColumns
from dosna_like.base.errors import NoColumnError, listing
from dosna_like.base.grid import Array, portion
from dosna_like.base.threads import in_order
from dosna_like.formats import paths
from dosna_like.io.coherence import new_read
from dosna_like.storage import altered

_Rule = str | Callable[[Mapping[str, Any]], Any]
_DEEPEST = 64  # Each level takes about ten frames of Python's stack.


class _Files(NamedTuple):
    paths: Sequence[str]
    starts: Array
    """The entry number at which each file starts, and then the number of entries."""


class Table:
    """Columns of one length, which are read only when their values are asked for.

    `columns` is a Pool, a pandas DataFrame, an Arrow table, an Awkward record array, or a mapping of names
    to datasets, arrays or `Ragged`. A table among the values nests: its columns are named like
    `hit.energy`. `comm` is as for a Cluster, and defaults to the ranks of the first dataset or table.

    `where`, `histogram` and `export` are collective; all else is independent.

        events = dn.Table({"hit": dn.Table.open("hit*.lh5", "ch1/hit"), "weight": weights})
        chosen = events.where("hit.energy > 25")
    """

    def __init__(self, columns: Any, *, comm: Any = None) -> None:
        if (foreign := conversions.foreign_table(columns)) is not None:
            self._begin(GivenColumns(foreign), Context(comm))
            return
        given = _named(columns)
        files = (_files_of_all([table]) for table in given.values() if isinstance(table, Table))
        self._begin(_contents_of(given), context_of(given, comm), next(filter(None, files), None))

    def _begin(self, contents: Contents, context: Context, files: _Files | None = None) -> None:
        self._contents, self._context, self._names = _readable(contents), context, contents.names
        self._files = files or _Files((), np.array([0, contents.length]))
        self._hint = contents.hint
        self._rows: Rows = range(contents.length)
        """Those of the contents that the table shows."""
        self._numbers = self._rows
        """The entry number of each row of the contents."""

    @classmethod
    def _of(cls, contents: Contents, context: Context, files: _Files | None = None) -> "Table":
        table = cls.__new__(cls)
        table._begin(contents, context, files)
        return table

    @classmethod
    def open(cls, files: paths.Paths, group: str = "/", *, comm: Any = None) -> "Table":
        """The rows of HDF5 or Parquet files, one file after the other. Independent.

        `files` is a path, a glob or a list. In HDF5, the columns are the datasets under `group`, or the
        fields of a compound dataset; nested ones are named like `geds.energy`. LH5 and larcv3 layouts are
        understood. A pattern as `group` gives the rows of every matching group, by file and then in
        natural order, and adds the text column `group`. `comm` is as for a Cluster.

            hits = dn.Table.open("run*.lh5", "ch*/hit")
        """
        found = paths.expand(files)
        contents, starts = open_files(found, group)
        return cls._of(contents, Context(comm), _Files(found, starts))

    @classmethod
    def concat(cls, tables: Iterable["Table"]) -> "Table":
        """A lazy table with the rows of all `tables`, in turn and numbered anew. Independent.

        They must have the same columns, in any order. Numbers of different types get a common one, as in
        `np.concatenate`. The result works on the ranks of the first table.
        """
        given: list[Any] = [None] if isinstance(tables, Table) else list(tables)
        if not all(isinstance(table, Table) for table in given):
            raise TypeError("concat needs a list of tables, as in Table.concat([a, b])")
        if not given:
            raise ValueError("concat needs one or more tables")
        first = given[0]
        for number, table in enumerate(given):
            if odd := sorted(set(table._names) ^ set(first._names)):
                raise ValueError(
                    f"only one of table 0 and table {number} has {listing(odd)}; "
                    "choose the same columns in all, with table[names]"
                )
        contents = Concatenated([table._renumbered() for table in given], first.columns)
        return altered(cls._of(contents, first._context, _files_of_all(given)), _hint=first._hint)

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
        """The units of each column that has any: its `units` attribute, in the first file that has rows."""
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

    def shard(self) -> "Table":
        """A lazy table with this rank's contiguous share of the rows. Independent."""
        group = self._context.group_for_sharing("shard()")
        return altered(self, _rows=ragged.compose(self._rows, portion(len(self), group.rank, group.size)))

    def with_columns(self, mapping: Mapping[str, Any] | None = None, /, **columns: Any) -> "Table":
        """A lazy table with more columns, or with others under the same names. Independent.

        Each is a string of the cut language; a function that takes a lazy mapping of a block's columns, and
        returns a row for each of its rows; a number; an array, dataset or `Ragged` of `len(self)`; or a table
        of that length, which nests. Each may use the columns before it. `mapping` takes names with dots.

            table.with_columns(ratio="amplitude / energy", first="geds.t0[0]", dsp=other_tier)
        """
        table, rows = self, range(len(self))
        for name, given in (_named({} if mapping is None else mapping) | _named(columns)).items():
            if isinstance(given, str) or is_constant(given) or callable(given):
                new = {name: table._defined(name, given)}
            else:
                added = _contents_of({name: given})
                if (length := added.length) != len(self):
                    raise ValueError(f"column {name!r} has {length} rows, but the table has {len(self)}")
                new = scope_of(added, added.names)
                table = altered(table, _contents=table._renumbered(), _rows=rows, _numbers=self._entries)
            table = table._showing(table._scope() | new)
        return table

    def _defined(self, name: str, rule: Any) -> Definition:
        """The column that a name, an expression, a constant or a function stands for."""
        scope = self._scope()
        if isinstance(rule, str):
            if rule in scope:
                return scope[rule]
            rule = Formula(rule, self._names, "expression", self._hint)
        elif not callable(rule):
            rule = Formula("value", [], "constant", variables={"value": rule})
        return Computed(name, rule, scope, range(0) if isinstance(rule, Formula) else trial_rows(self._rows))

    def rename(self, mapping: Mapping[str, str]) -> "Table":
        """A lazy table in which each column that `mapping` names has its new name. Independent.

        Names may be swapped, but two columns cannot end up with the same one.

            table.rename({"cuspEmax_ctc_cal": "energy"})
        """
        if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
            raise TypeError(f"rename needs a mapping of old names to new ones, not {mapping!r:.60}")
        self._check_columns(mapping)
        return self._showing(distinctly((mapping.get(old, old), own) for old, own in self._scope().items()))

    def where(self, cut: _Rule, variables: Mapping[str, Any] | None = None) -> "Table":
        """A lazy table of the rows that pass a cut. Collective; every rank gets all of them.

        `cut` is a string of the cut language, or a function that takes a lazy mapping of a block's columns
        and returns a mask. A string may use the names in `variables`: numbers and text as they are, and
        sequences, sets and mappings after `in` or with brackets.

            table.where("energy > least and key in good and any(geds.t0 < 5)", {"least": 25, "good": [3, 5]})
        """
        with self._context.collective("where()", self, cut, comparable_form(variables)) as job:
            self._check_same(job)
            if not isinstance(variables, Mapping | None):
                raise TypeError(
                    f"variables must map names to values, and cannot be {type(variables).__name__}"
                )
            if isinstance(cut, str):
                cut = Formula(cut, self._names, "cut", self._hint, variables)
            elif not callable(cut):
                raise TypeError(
                    f"a cut is a string or a function, not {type(cut).__name__}; for a mask, use table[mask]"
                )
            elif variables:
                raise ValueError("variables= are for a cut that is a string; a function can use Python's own")
            return altered(self, _rows=passing(job, self._contents, self._names, self._rows, cut))

    def histogram(
        self,
        column: _Rule,
        bins: ArrayLike = 10,
        range: tuple[float, float] | None = None,
        *,
        weights: _Rule | None = None,
        by: _Rule | None = None,
    ) -> tuple[Array, ...]:
        """`(counts, edges)`, as `np.histogram` gives them for `bins` and `range`. Collective.

        `column`, `weights` and `by` are each a name, a string of the cut language, or a function as in
        `with_columns`. Every value of a ragged column counts, with the weight and key of its row or with
        its own. Weights are added in 64 bits. With `by`, the result is `(counts, edges, keys)`, where `keys`
        are its distinct values, ascending, and `counts` has a row for each. Without edges or a `range`, a
        first pass finds the extremes.

            counts, edges, groups = hits.histogram("energy", 100, (0, 3000), weights="1 / live", by="group")
        """
        given = {histograms.VALUES: column, histograms.WEIGHTS: weights, histograms.KEYS: by}
        with self._context.collective("histogram()", self, given, bins, range) as job:
            self._check_same(job)
            rules = {name: x for name, x in given.items() if x is not None or name == histograms.VALUES}
            for name, rule in rules.items():
                if not isinstance(rule, str) and not callable(rule):
                    raise TypeError(
                        f"{name} must be a name, an expression or a function, not {type(rule).__name__}; "
                        "add an array to the table with with_columns"
                    )
            columns = {name: self._defined(name, rule) for name, rule in rules.items()}
            return histograms.histogram(job, Combined(self._contents, columns), self._rows, bins, range)

    def join(self, files: paths.Paths, group: str, *, key: str, row: str, keys: Any = None) -> "Table":
        """A lazy table of the hits of these events, one row each. Independent.

        The columns `key` and `row` hold the pairs: that row of `group.format(key=...)`, in the file that
        has the same position in `files` as the event's. `keys` keeps only those tables. The result has
        the columns that the tables share, `event` (the row of this table) and `key`.

            hits = events.join("hit*.lh5", "ch{key}/hit", key="table_key", row="row_in_table")
        """
        found, starts = paths.expand(files), self._files.starts
        if len(found) != len(starts) - 1:
            raise ValueError(
                f"join needs one file for each of this table's {len(starts) - 1}, but got {len(found)}"
            )
        events, finder = self[[key, row]], HitFinder(found, group, keys)

        def follow(block: tuple[slice, Array]) -> Any:
            place, owners = block
            pairs = events[place].read()
            return finder.follow(place.start, pairs[key], pairs[row], owners)

        blocks = list(in_order(follow, by_file(self._entries, starts), self._context.threads))
        return Table._of(Hits(blocks, finder), self._context)

    def to_pandas(self) -> Any:
        """Every column, read into a DataFrame whose `attrs["units"]` has the units. Independent.

        Columns with several values per row get Arrow's list types, and so need pyarrow as well as pandas.
        """
        return conversions.to_pandas(self.read(), self.units, len(self))

    def to_arrow(self) -> Any:
        """Every column, read into a `pyarrow.Table` whose fields have the units as metadata. Independent."""
        return conversions.to_arrow(self.read(), self.units)

    def to_awkward(self) -> Any:
        """Every column, read into an Awkward record array, with the units as parameters. Independent.

        A name such as `geds.t0` becomes a field of a nested record.
        """
        return conversions.to_awkward(self.read(), self.units, len(self))

    def export(
        self,
        path: str | os.PathLike[str],
        group: str = "table",
        *,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the rows and their units as one file, whole or not at all. Collective.

        A `path` that ends in `.parquet` gives Parquet, which needs pyarrow. Others give HDF5 in the LH5
        layout, with the table under `group`. `compression` is None, "gzip", "zstd" or "lz4". An existing
        file is replaced only with `overwrite`.
        """
        given = self, self._names, path, group, compression, overwrite
        with self._context.collective("export()", *given) as job:
            self._check_same(job, 'a table with comm="self" and a file for each rank')
            write = file_writer(os.fspath(path), group, compression)
            with new_file(job.group, os.fspath(path), overwrite) as draft:
                no_units = dict.fromkeys(self._names, "")
                job.group.first(lambda: write(draft, self._blocks(), no_units | self.units))

    def _blocks(self) -> Iterator[dict[str, Any]]:
        """At least one."""
        step = self._contents.block_rows(self._names, 32)
        return self._batches(step, step) if len(self) else iter([self.read()])

    def _renumbered(self) -> Contents:
        """Contents whose rows are exactly this table's."""
        is_whole = isinstance(self._rows, range) and len(self) == self._contents.length
        return self._contents if is_whole else Selected(self._contents, self._rows)

    def _scope(self) -> dict[str, Definition]:
        return scope_of(self._contents, self._names)

    def _showing(self, columns: Mapping[str, Definition]) -> "Table":
        return altered(self, _contents=_readable(Combined(self._contents, columns)), _names=list(columns))

    def _check_same(self, job: Job, remedy: str = 'a table with comm="self"') -> None:
        """Collective."""
        if job.group.size > 1:
            check_same(job, "columns", self._contents.sources(), f"use the same on all, or {remedy}")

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


def _named(columns: Any) -> dict[str, Any]:
    """A user's mapping of columns, with the mappings in it as tables."""
    given = as_mapping(columns)
    for name in given:
        if not isinstance(name, str):
            raise TypeError(f"a column's name must be text, not {name!r}")
    return {name: Table(value) if isinstance(value, Mapping) else value for name, value in given.items()}


def _contents_of(given: Mapping[str, Any]) -> Contents:
    tables = {name: value for name, value in given.items() if isinstance(value, Table)}
    groups = {name: list(conversions.converted(name, x)) for name, x in given.items() if name not in tables}
    arrays = GivenColumns([column for own in groups.values() for column in own])
    if not tables:
        return arrays
    lengths = {name: len(table) for name, table in tables.items()}
    arrays.length = common_length(dict.fromkeys(arrays.names[:1], arrays.length) | lengths, arrays.name)
    columns: list[tuple[str, Definition]] = []
    for name in given:
        if name in tables:
            inner = scope_of(tables[name]._renumbered(), tables[name]._names)
            columns += ((f"{name}.{own}", column) for own, column in inner.items())
        else:
            columns += scope_of(arrays, [each.name for each in groups[name]]).items()
    return Combined(arrays, distinctly(columns))


def _files_of_all(tables: Sequence[Table]) -> _Files | None:
    """The files of concatenated tables, if the rows of each table follow its files in order."""
    if not all(table.files and ragged.ascends(table._entries) for table in tables):
        return None
    lengths = [np.diff(ragged.count_before(table._entries, table._files.starts)) for table in tables]
    starts = ragged.offsets_of(np.concatenate(lengths))
    return _Files([path for table in tables for path in table.files], starts)


def as_mapping(columns: Any) -> dict[str, Any]:
    if not isinstance(columns, Mapping):
        raise TypeError(
            f"columns must be a Pool or a mapping of names, not {type(columns).__name__}; "
            'pass an array as {"name": array}, and files to Table.open'
        )
    return dict(columns)


def context_of(columns: Mapping[str, Any], comm: Any) -> Context:
    """Without `comm`, a table works on the ranks of its first dataset or table."""
    first = next((data._context for data in columns.values() if isinstance(data, Expression | Table)), None)
    if first is None:
        return Context(comm)
    return first if comm is None else Context(comm, first.threads, first.progress)
