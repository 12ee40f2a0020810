"""Tables: lazy selections of rows and columns."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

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
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.joining import HitFinder, Hits, HitsByEvent, by_file
from dosna_like._table.ragged import Numbers, Rows
from dosna_like._table.relational import calls
from dosna_like._table.relational.grouping import Call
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

    A column of integers, Booleans or text that has missing values reads as a masked array.

    `where`, `histogram`, `sort`, `merge`, `agg` and `export` are collective; all else is independent.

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
        self._numbers: Numbers = self._rows
        """The entry number of each row of the contents."""

    @classmethod
    def _of(cls, contents: Contents, context: Context, files: _Files | None = None) -> "Table":
        table = cls.__new__(cls)
        table._begin(contents, context, files)
        return table

    @classmethod
    def open(cls, files: paths.Paths, group: str = "/", *, comm: Any = None) -> "Table":
        """The rows of HDF5 or Parquet files, one file after the other. Independent.

        `files` is a path, a glob or a list. It may name a folder of Parquet files, and their folders like
        `run=1` become columns. In HDF5, the columns are the datasets under `group`, or the
        fields of a compound dataset; nested ones are named like `geds.energy`. LH5 and larcv3 layouts are
        understood. A pattern as `group` gives the rows of every matching group, by file and then in
        natural order, and adds the text column `group`. `comm` is as for a Cluster.

            hits = dn.Table.open("run*.lh5", "ch*/hit")
        """
        contents, found, starts = open_files(files, group)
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

    def shard(self) -> "Table":
        """A lazy table with this rank's contiguous share of the rows. Independent."""
        group = self._context.group_for_sharing("shard()")
        return altered(self, _rows=ragged.compose(self._rows, portion(len(self), group.rank, group.size)))

    def with_columns(
        self,
        mapping: Mapping[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        /,
        **columns: Any,
    ) -> "Table":
        """A lazy table with more columns, or with others under the same names. Independent.

        Each is a string of the cut language; a function that takes a lazy mapping of a block's columns, and
        returns a row for each of its rows; a number; an array, dataset or `Ragged` of `len(self)`; or a table
        of that length, which nests. Each may use the columns before it. `mapping` takes names with dots.
        The strings may use `variables`, as those of `where` do.

            table.with_columns(ratio="amplitude / energy", first="geds.t0[0]", dsp=other_tier)
        """
        table = self
        _check_variables(variables)
        for name, given in (_named({} if mapping is None else mapping) | _named(columns)).items():
            if isinstance(given, str) or is_constant(given) or callable(given):
                new = {name: table._defined(name, given, variables)}
            else:
                added = _contents_of({name: given})
                if (length := added.length) != len(self):
                    raise ValueError(f"column {name!r} has {length} rows, but the table has {len(self)}")
                new = scope_of(added, added.names)
                table = table._numbered()
            table = table._showing(table._scope() | new)
        return table

    def _defined(self, name: str, rule: Any, variables: Mapping[str, Any] | None = None) -> Definition:
        """The column that a name, an expression, a constant or a function stands for."""
        scope = self._scope()
        if isinstance(rule, str):
            if rule in scope and rule not in (variables or ()):
                return scope[rule]
            rule = Formula(rule, self._names, "expression", self._hint, variables)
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

    def drop(self, *names: str) -> "Table":
        """A lazy table without these columns. Independent."""
        self._check_columns(names)
        return altered(self, _names=[name for name in self._names if name not in names])

    def where(self, cut: _Rule, variables: Mapping[str, Any] | None = None) -> "Table":
        """A lazy table of the rows that pass a cut. Collective; every rank gets all of them.

        `cut` is a string of the cut language, or a function that takes a lazy mapping of a block's columns
        and returns a mask. A string may use the names in `variables`: numbers and text as they are, and
        sequences, sets and mappings after `in` or with brackets. A row whose answer is null does not pass.

            table.where("energy > least and key in good and any(geds.t0 < 5)", {"least": 25, "good": [3, 5]})
        """
        with self._context.collective("where()", self, cut, comparable_form(variables)) as job:
            self._check_same(job)
            _check_variables(variables)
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
        column: _Rule | Sequence[_Rule],
        bins: Any = 10,
        range: Any = None,
        *,
        weights: _Rule | None = None,
        by: _Rule | None = None,
    ) -> tuple[Any, ...]:
        """`(counts, edges)`, as `np.histogram` gives them for `bins` and `range`. Collective.

        `column`, `weights` and `by` are each a name, a string of the cut language, or a function as in
        `with_columns`. Every value of a ragged column counts, with the weight and key of its row or with
        its own. Weights are added in 64 bits. With `by`, the result is `(counts, edges, keys)`, where `keys`
        are its distinct values, ascending, and `counts` has a row for each. Without edges or a `range`, a
        first pass finds the extremes. For a tuple of columns, the arguments and the result are those of
        `np.histogramdd`. An entry whose value, weight or key is null does not count.

            counts, edges, groups = hits.histogram("energy", 100, (0, 3000), weights="1 / live", by="group")
        """
        several = column if isinstance(column, tuple | list) and column else None
        axes = {f"{histograms.VALUES} {n}": x for n, x in enumerate(several or ())} or {
            histograms.VALUES: column
        }
        given = axes | {histograms.WEIGHTS: weights, histograms.KEYS: by}
        with self._context.collective("histogram()", self, given, bins, range) as job:
            self._check_same(job)
            rules = {name: x for name, x in given.items() if x is not None or name in axes}
            for name, rule in rules.items():
                if not isinstance(rule, str) and not callable(rule):
                    raise TypeError(
                        f"{name} must be a name, an expression or a function, not {type(rule).__name__}; "
                        "add an array to the table with with_columns"
                    )
            columns = {name: self._defined(name, rule) for name, rule in rules.items()}
            return histograms.histogram(job, Combined(self._contents, columns), self._rows, bins, range)

    def sort(self, by: _Rule | Sequence[_Rule], descending: bool | Sequence[bool] = False) -> "Table":
        """A table of the same rows, in a stable order. Collective, and it needs pyarrow.

        `by` is a name, an expression or a function as in `with_columns`, or a list of those. `descending` is
        for all of them, or a list too. Missing keys come last. `index` keeps the entry number of each row.

        The result lies in the ranks' memory if it fits, and else in scratch, until no rank refers to it.

            events.sort(["run", "sum(geds.energy)"], descending=[False, True])
        """
        with self._context.collective("sort()", self, self._names, by, descending) as job:
            rules = _listed(by, "by")
            self._check_same(job)
            table = self._numbered()
            keys = [(rule, table._defined("by", rule)) for rule in rules]
            contents, numbers = calls.sort(
                job, table._contents, table._scope(), keys, descending, table._numbers
            )
        return altered(Table._of(contents, self._context, self._files), _names=self._names, _numbers=numbers)

    def group_by(self, keys: str | Sequence[str]) -> "GroupBy":
        """The rows by their keys, for `agg`. Independent.

        `keys` is a name or an expression, or a list of those. Each becomes a column under its own text.
        """
        return GroupBy(self, list({key: self._defined(key, key) for key in _listed(keys, "keys")}))

    def merge(
        self, other: "Table", on: str | Sequence[str], how: Literal["inner", "left"] = "inner"
    ) -> "Table":
        """A table of the pairs of rows whose keys are equal, as in pandas. Collective, and it needs pyarrow.

        `other` is a table, or anything that `Table` takes. `on` names columns that both have, and a missing
        key matches a missing one. With `how="left"`, a row without a partner stays, and its other columns are
        missing. Rows are in the order of this table and then of `other`, and are numbered anew. Other columns
        that both have get the endings `_x` and `_y`. The result is kept as that of `sort` is.

            hits.merge(calibrations, on=["run", "key"], how="left")
        """
        with self._context.collective("merge()", self, self._names, on, how) as job:
            other = other if isinstance(other, Table) else Table(other, comm=job.group)
            with job.group.collective("merge()", other, other._names):
                keys, keeps_all = _listed(on, "on"), arguments.one_of(how, ("inner", "left"), "how") == "left"
                for table in (self, other):
                    table._check_columns(keys)
                    table._check_same(job)
                sides = [(table._contents, table._scope()) for table in (self._numbered(), other._numbered())]
                return Table._of(calls.merge(job, sides[0], sides[1], keys, keeps_all), self._context)

    def join(
        self,
        files: paths.Paths,
        group: str,
        *,
        key: str,
        row: str,
        keys: Any = None,
        nest: str | None = None,
        missing: Literal["raise", "skip"] = "raise",
    ) -> "Table":
        """A lazy table of the hits of these events, one row each. Independent.

        The columns `key` and `row` hold the pairs: that row of `group.format(key=...)`, in the file that
        has the same position in `files` as the event's. `keys` keeps only those tables, and `missing="skip"`
        omits the keys that have none. The result has the columns that the tables share, `event` (the row of
        this table) and `key`.

        With `nest`, the result is this table, and the hits are its ragged columns under that name.

            hits = events.join("hit*.lh5", "ch{key}/hit", key="table_key", row="row_in_table")
        """
        skips_absent = arguments.one_of(missing, ("raise", "skip"), "missing") == "skip"
        if nest is not None and (not isinstance(nest, str) or not nest):
            raise TypeError(f"nest must be a name for the hits, such as 'geds', not {nest!r:.60}")
        found, starts = paths.expand(files), self._files.starts
        if len(found) != len(starts) - 1:
            raise ValueError(
                f"join needs one file for each of this table's {len(starts) - 1}, but got {len(found)}"
            )
        events, finder = self[[key, row]], HitFinder(found, group, keys, skips_absent)

        def follow(block: tuple[slice, Array]) -> Any:
            place, owners = block
            pairs = events[place].read()
            return finder.follow(place.start, pairs[key], pairs[row], owners)

        blocks = list(in_order(follow, by_file(self._entries, starts), self._context.threads))
        hits = Hits(blocks, finder)
        if nest is None:
            return Table._of(hits, self._context)
        nested = self.with_columns({nest: Table._of(HitsByEvent(hits, len(self)), self._context)})
        return altered(nested, _hint=functools.partial(hits.nested_hint, nest))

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

    def export(
        self,
        path: str | os.PathLike[str],
        group: str = "table",
        *,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the rows, units and attributes as one file, whole or not at all. Collective; all ranks write.

        A `path` that ends in `.parquet` gives Parquet, which needs pyarrow. Others give HDF5 in the LH5
        layout, with the table under `group`. `compression` is None, "gzip", "zstd" or "lz4". An existing
        file is replaced only with `overwrite`.
        """
        given = self, self._names, path, group, compression, overwrite
        with self._context.collective("export()", *given) as job:
            self._check_same(job, 'a table with comm="self" and a file for each rank')
            write = file_writer(os.fspath(path), group, compression)
            with new_file(job.group, os.fspath(path), overwrite) as draft:
                described = job.group.first(lambda: self._contents.described(self._names))
                write(Scan(job, self._renumbered(), self._names), draft, described)

    def _numbered(self) -> "Table":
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


class GroupBy:
    """The rows of a table by their keys. `Table.group_by` makes it."""

    def __init__(self, table: Table, keys: list[str]) -> None:
        self._table, self._keys = table, keys

    def agg(self, mapping: Mapping[str, str] | None = None, /, **columns: str) -> Table:
        """A table with a row for each key, ascending. Collective, and it needs pyarrow.

        Each column is `"count()"`, or `count`, `sum`, `mean`, `std`, `min`, `max`, `first` or `list` of an
        expression. As in pandas, all but `list` skip missing values, and `std` divides by one less than their
        number. Every value of a ragged column counts, but `first` and `list` take whole rows. Rows whose key
        is missing form the last group. `mapping` takes names with dots. The result is kept as in `sort`.

            hits.group_by("key").agg(hits="count()", energy="mean(energy / 1000)")
        """
        table, given = self._table, _named({} if mapping is None else mapping) | columns
        with table._context.collective("agg()", table, self._keys, list(given.items())) as job:
            table._check_same(job)
            wanted, table = {name: Call.of(name, text) for name, text in given.items()}, table._numbered()
            texts = [*self._keys, *(call.argument for call in wanted.values() if call.argument)]
            scope = {text: table._defined(text, text) for text in texts}
            return Table._of(calls.aggregate(job, table._contents, scope, self._keys, wanted), table._context)

    def __repr__(self) -> str:
        return f"<GroupBy: {len(self._table):,} rows by {listing(self._keys)}>"


def _readable(contents: Contents) -> Contents:
    if contents.depth > _DEEPEST:
        raise ValueError(
            f"the table would be built on more than {_DEEPEST} levels of other tables, which is the limit; "
            "concatenate all parts in one call, or go on from dn.Table(table.read()) or from an export"
        )
    return contents


def _check_variables(variables: object) -> None:
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"variables must map names to values, and cannot be {type(variables).__name__}")


def _listed(keys: Any, what: str) -> list[Any]:
    """One key, or a list of them."""
    found = list(keys) if isinstance(keys, list | tuple) else [keys]
    if not found or not all(isinstance(key, str) or (what == "by" and callable(key)) for key in found):
        raise TypeError(f"{what} must be the name of a column, or a list of one or more, not {keys!r:.60}")
    return found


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
    if comm is None:
        return first
    return altered(Context(comm, first.threads, first.progress), memory=first.memory)
