"""Tables: how they are made from columns, files and other tables, and their collective calls."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from dosna_like._dataset import Expression, arguments
from dosna_like._dataset.session import Context
from dosna_like._execute.exporting import new_file
from dosna_like._execute.identity import check_same
from dosna_like._execute.job import Job
from dosna_like._table import histograms, ragged
from dosna_like._table.computed import Combined, Computed, Definition, passing, scope_of, trial_rows
from dosna_like._table.contents import Contents, common_length, distinctly
from dosna_like._table.cuts.formula import Formula, comparable_form, is_constant
from dosna_like._table.formats import arrow, conversions
from dosna_like._table.formats.files import file_writer, open_files
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.joining import HitFinder, Hits, HitsByEvent, by_file
from dosna_like._table.readable import Files, ReadableTable
from dosna_like._table.relational import calls
from dosna_like._table.relational.grouping import Call
from dosna_like._table.stacking import Concatenated
from dosna_like._table.stored import GivenColumns
from dosna_like.base.errors import listing
from dosna_like.base.grid import Array
from dosna_like.base.threads import in_order
from dosna_like.formats import paths
from dosna_like.storage import altered

_Rule = str | Callable[[Mapping[str, Any]], Any]


class Table(ReadableTable):
    """Columns of one length, which are read only when their values are asked for.

    `columns` is a Pool, a pandas DataFrame, an Arrow table, an Awkward record array, or a mapping of names
    to datasets, arrays or `Ragged`. A table among the values nests: its columns are named like
    `hit.energy`. `comm` is as for a Cluster, and defaults to the ranks of the first dataset or table.

    A column of integers, Booleans or text that has missing values reads as a masked array.

    `where`, `histogram`, `sort`, `merge`, `agg` and `export` are collective; all else is independent.

        events = dn.Table({"hit": dn.Table.open("hit*.lh5", "ch1/hit"), "weight": weights})
        chosen = events.where("hit.energy > 25")

    `sort`, `merge`, `agg` and `export` use one thread for each 48 MiB of `memory`. `agg` holds a chunk or a
    row group at once, which takes 90 to 140 MiB for a million narrow rows. Below about 48 MiB, what the
    allocators keep of freed memory may exceed the limit.

    `t[name]` is a column, and `t[5]` a dict of one row. `t[names]` is a table of those columns, and `t[rows]`
    one of a slice, a mask, or integers in any order and with repeats. Missing floats and times are NaN and
    NaT, and a missing list is empty.

    A read decodes each chunk that it needs once, and no other. Compressed chunks under 8 KiB, and tables with
    under 128 KiB in a column, are read on one thread of each rank, since more would only wait for the
    interpreter. More ranks do speed those up.

    Chains of selections, cuts, renames, concatenations and computed columns may be of any length. Tables nest
    where a loop alternates `concat` with another step, or adds arrays or tables to a selection. The step that
    would nest them more than 64 levels deep raises `ValueError`.
    """

    def __init__(self, columns: Any, *, comm: Any = None) -> None:
        if (foreign := conversions.foreign_table(columns)) is not None:
            self._begin(GivenColumns(foreign), Context(comm))
            return
        given = _named(columns)
        files = (_files_of_all([table]) for table in given.values() if isinstance(table, Table))
        self._begin(_contents_of(given), context_of(given, comm), next(filter(None, files), None))

    @classmethod
    def open(cls, files: paths.Paths, group: str = "/", *, comm: Any = None) -> "Table":
        """The rows of HDF5 or Parquet files, one file after the other. Independent.

        `files` is a path, a glob or a list. It may name a folder of Parquet files, and their folders like
        `run=1` become columns. In HDF5, the columns are the datasets under `group`, or the
        fields of a compound dataset; nested ones are named like `geds.energy`. LH5 and larcv3 layouts are
        understood. A pattern as `group` gives the rows of every matching group, by file and then in
        natural order, and adds the text column `group`. `comm` is as for a Cluster.

            hits = dn.Table.open("run*.lh5", "ch*/hit")

        In a pattern, `*` does not match a slash. A file without a match gives a warning, and no match at all
        is an error. A stored column named `group` becomes `table.group`. Empty files are fine. A column is
        first touched when it is used, so only then does an error name a file that lacks it, or has another
        type or other units.
        """
        contents, found, starts = open_files(files, group)
        return cls._of(contents, Context(comm), Files(found, starts))

    @classmethod
    def concat(cls, tables: Iterable["Table"]) -> "Table":
        """A lazy table with the rows of all `tables`, in turn and numbered anew. Independent.

        They must have the same columns, in any order. Numbers of different types get a common one, as in
        `np.concatenate`. The result works on the ranks of the first table.

        Units follow their columns, and using a column whose parts have different units raises `ValueError`.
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

        A string that is only a name keeps that column's units. A function may return an array, a `Ragged` or
        an Awkward array. It must treat each row on its own: it is first tried on up to 64 rows, and is
        refused if that shows otherwise, as with `x - x.mean()`. The same holds for a function in `where`.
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

    def where(self, cut: _Rule, variables: Mapping[str, Any] | None = None) -> "Table":
        """A lazy table of the rows that pass a cut. Collective; every rank gets all of them.

        `cut` is a string of the cut language, or a function that takes a lazy mapping of a block's columns
        and returns a mask. A string may use the names in `variables`: numbers and text as they are, and
        sequences, sets and mappings after `in` or with brackets. A row whose answer is null does not pass.

            table.where("energy > least and key in good and any(geds.t0 < 5)", {"least": 25, "good": [3, 5]})
        """
        with self._collective("where()", cut, comparable_form(variables)) as job:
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

        NaN falls into no bin, but makes the search for the extremes raise. Sums of weights are the same on
        any number of ranks and threads, but other chunks can change their last digits.
        """
        several = column if isinstance(column, tuple | list) and column else None
        axes = {f"{histograms.VALUES} {n}": x for n, x in enumerate(several or ())} or {
            histograms.VALUES: column
        }
        given = axes | {histograms.WEIGHTS: weights, histograms.KEYS: by}
        with self._collective("histogram()", given, bins, range) as job:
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

        A sort needs room for twice the table, in DOSNA_LIKE_SCRATCH or the folder for temporary files. Here,
        and in `agg` and `merge`, a column of one chunk or row group must fit in memory, text comes back as
        objects, and complex or structured columns are refused.
        """
        with self._collective("sort()", self._names, by, descending) as job:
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
        with self._collective("merge()", self._names, on, how) as job:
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

        The map may have any layout of LH5. Columns of the hits that are named `event` or `key` become
        `hit.event` and `hit.key`. Asking for a column that only some tables have raises an error that names
        the others. Every rank that calls this reads the whole map, so for a very large one give each rank its
        own files, with `comm="self"`.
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

        The attributes of a table of several files are those on which the files agree. For several groups of
        one length, export a table of tables. If the disk is full, even for a moment, it raises `OSError` and
        an old file stays as it was.
        """
        given = self._names, path, group, compression, overwrite
        with self._collective("export()", *given) as job:
            self._check_same(job, 'a table with comm="self" and a file for each rank')
            write = file_writer(os.fspath(path), group, compression)
            with new_file(job.group, os.fspath(path), overwrite) as draft:
                described = job.group.first(lambda: self._contents.described(self._names))
                write(Scan(job, self._renumbered(), self._names), draft, described)

    @contextlib.contextmanager
    def _collective(self, call: str, *given: object) -> Iterator[Job]:
        with self._context.collective(call, self, *given) as job, arrow.within_memory():
            yield job

    def _check_same(self, job: Job, remedy: str = 'a table with comm="self"') -> None:
        """Collective."""
        if job.group.size > 1:
            check_same(job, "columns", self._contents.sources(), f"use the same on all, or {remedy}")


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

        `count` counts false values too, so write `sum(energy > 25)` for the true ones. The `list` of one key
        must fit in memory. Sums have the same bits with any ranks and memory.
        """
        table, given = self._table, _named({} if mapping is None else mapping) | columns
        with table._collective("agg()", self._keys, list(given.items())) as job:
            table._check_same(job)
            wanted, table = {name: Call.of(name, text) for name, text in given.items()}, table._numbered()
            texts = [*self._keys, *(call.argument for call in wanted.values() if call.argument)]
            scope = {text: table._defined(text, text) for text in texts}
            return Table._of(calls.aggregate(job, table._contents, scope, self._keys, wanted), table._context)

    def __repr__(self) -> str:
        return f"<GroupBy: {len(self._table):,} rows by {listing(self._keys)}>"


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


def _files_of_all(tables: Sequence[Table]) -> Files | None:
    """The files of concatenated tables, if the rows of each table follow its files in order."""
    if not all(table.files and ragged.ascends(table._entries) for table in tables):
        return None
    lengths = [np.diff(ragged.count_before(table._entries, table._files.starts)) for table in tables]
    starts = ragged.offsets_of(np.concatenate(lengths))
    return Files([path for table in tables for path in table.files], starts)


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
