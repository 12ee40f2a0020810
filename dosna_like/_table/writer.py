"""Tables that all ranks write, in batches."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._comm import ALONE
from dosna_like._dataset.session import Context
from dosna_like._execute.exporting import new_file
from dosna_like._table.contents import Contents
from dosna_like._table.formats import arrow, lh5, parts
from dosna_like._table.formats.files import file_writer, is_parquet_name
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.ragged import Columns, Rows, Values, copied, innermost, kind_of, map_innermost
from dosna_like._table.table import Table
from dosna_like._table.text import text_kind
from dosna_like.io import coherence


class _Form(NamedTuple):
    """What a batch shows of the table."""

    empty: Columns
    """Its columns, without their rows. All text is str."""
    has_rows: bool = False
    has_index: bool = False


class TableWriter:
    """A file with one table, from batches of rows that any rank appends. Its `with` is collective.

    `path`, `group`, `compression` and `overwrite` are as for `Table.export`, and `comm` is as for a Cluster.

    The file appears whole when the block ends, or not at all after an error on any rank. Its rows are in
    the order of the ranks and then of their calls, or ascend by `index`.

        with dn.TableWriter("scores.h5") as writer:
            for batch in loader:
                writer.append({"score": model(batch)}, index=batch.index)

    The columns and their order are those of the first batch that has rows. Each rank fills a part beside the
    file, and all then export the rows of those. With `index`, each rank needs 16 bytes of memory for each
    row. Once a batch could not be written, each later `append` raises again, and so does the end of the
    block. Only the process that entered the block may append; a forked worker gets `RuntimeError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        group: str = "table",
        *,
        compression: str | None = None,
        overwrite: bool = False,
        comm: Any = None,
    ) -> None:
        self._write = file_writer(os.fspath(path), group, compression)
        self._how, self._context = (os.fspath(path), group, compression, overwrite), Context(comm)
        self._part: parts.Part | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._failure: BaseException | None = None
        self._form, self._is_parquet = _Form({}), is_parquet_name(os.fspath(path))
        self._binary: set[str] = set()
        """The columns in which some text was bytes."""

    def __enter__(self) -> Self:
        self._block = self._writing()
        self._block.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._block.__exit__(*failure)

    def append(self, columns: Mapping[str, Any], index: ArrayLike | None = None) -> None:
        """Add rows. Independent.

        `columns` is anything that `Table` takes, and must have the same names and types in all batches.
        `index` has an integer for each row, by which the file is sorted; give it for all batches or none.
        """
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"a forked worker cannot append to {self._how[0]}; return the rows to the process that "
                "entered the TableWriter's with block, and append them there"
            )
        batch = Table(columns, comm=ALONE)
        values = batch.read()
        empty = {name: _as_text(copied(column[:0]), str) for name, column in values.items()}
        for name, column in values.items():
            (arrow.check_values if self._is_parquet else lh5.check_values)(name, column)
        own = parts.packed(values, with_masks=self._is_parquet)
        if index is not None:
            own[parts.INDEX] = _as_index(index, len(batch))
        form = _Form(empty, len(batch) > 0, index is not None)
        with self._lock:
            if self._part is None:
                raise ValueError("a TableWriter takes rows only within its with block")
            self._check_whole()
            if not self._form.has_rows:  # An empty list has no type of its own.
                lh5.check_names([] if self._is_parquet else values)
                self._form = form
            if form.has_rows:
                _check_alike(self._form, form, "an earlier batch", "this one")
                self._binary |= {name for name, column in values.items() if _has_bytes(column)}
                try:
                    self._part.append(own)
                except BaseException as error:
                    self._failure = error
                    if isinstance(error, OSError) and error.errno:
                        error.filename = self._how[0]
                    raise

    def _check_whole(self) -> None:
        """A batch that failed halfway has left some of its columns behind."""
        if (failure := self._failure) is not None:
            number, cause = getattr(failure, "errno", None), getattr(failure, "strerror", repr(failure))
            text = f"{self._how[0]} is not written, since an earlier batch failed: {cause}; write it again"
            raise OSError(number or errno.EIO, text) from failure

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Each rank fills a file of its own, and all then export the rows of those."""
        path, _, _, overwrite = self._how
        self._form, self._pid, self._failure, self._binary = _Form({}), os.getpid(), None, set()
        with (
            self._context.collective("TableWriter()", *self._how) as job,
            new_file(job.group, path, overwrite) as draft,
        ):
            own = f"{draft}.part{job.group.rank}"
            with job.group.around_users_code(), parts.new_part(own) as self._part:
                try:
                    yield
                finally:
                    with self._lock:
                        self._part = None
                self._check_whole()
            coherence.flush_path(own)
            forms = job.group.share(self._form)
            filled = [rank for rank, form in enumerate(forms) if form.has_rows]
            for rank in filled:
                _check_alike(forms[filled[0]], forms[rank], f"rank {filled[0]}", f"rank {rank}")
            empty = forms[filled[0]].empty if filled else max((form.empty for form in forms), key=len)
            binary = set(empty) if not self._is_parquet else job.group.fold(self._binary, set.union)
            empty = {name: _as_text(x, bytes) if name in binary else x for name, x in empty.items()}
            rows = _joined([f"{draft}.part{rank}" for rank in filled], empty)
            self._write(Scan(job, rows, list(empty)), draft, {})


def _joined(paths: list[str], empty: Columns) -> Contents:
    """The rows of the ranks' files, in their final order."""
    if not paths:
        return Table(empty, comm=ALONE)._contents
    coherence.renew_names(os.path.dirname(paths[0]))
    table = Table.open(paths, comm=ALONE)
    rows: Rows = table[parts.INDEX].argsort(kind="stable") if parts.INDEX in table else range(len(table))
    return parts.Unpacked(table._contents, rows, empty)


def _as_text(empty: Values, kind: type) -> Values:
    """A column without rows. If it is one of text, it gets this kind."""
    found: Values = map_innermost(lambda x: np.empty(x.shape, kind) if text_kind(x) else np.asarray(x), empty)
    return found


def _has_bytes(values: Values) -> bool:
    return bool(innermost(values).size) and text_kind(innermost(values)) in ("bytes", "text")


def _as_index(index: ArrayLike, count: int) -> Values:
    numbers = np.asarray(index)
    if numbers.shape != (count,) or (count and numbers.dtype.kind not in "iu"):
        raise ValueError(
            f"index needs an integer for each of the {count} rows, but is {numbers.shape} {numbers.dtype}"
        )
    if count and numbers.max() >= 1 << 63:
        raise ValueError(f"index must be below 2**63, unlike {numbers.max()}")
    return numbers.astype(np.int64)


def _check_alike(first: _Form, second: _Form, one: str, other: str) -> None:
    if first.has_index != second.has_index:
        raise ValueError(f"only one of {one} and {other} has an index; give it for all rows or for none")
    for name in sorted({*first.empty, *second.empty}):
        a, b = (kind_of(form.empty[name]) if name in form.empty else "missing" for form in (first, second))
        if a != b:
            raise ValueError(f"column {name!r} is {a} in {one}, but {b} in {other}")
