"""Tables that all ranks write, in batches."""

import contextlib
import copy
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
from dosna_like._table.formats import lh5
from dosna_like._table.formats.files import file_writer
from dosna_like._table.ragged import Columns, Values, kind_of
from dosna_like._table.table import Table
from dosna_like.io import coherence

_INDEX = "index"


class _Form(NamedTuple):
    """What a batch shows of the table."""

    empty: Columns
    """Its columns, without their rows."""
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
        self._part: lh5.TableFile | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._failure: BaseException | None = None
        self._form = _Form({})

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
        values = {name: lh5.stored_form(column) for name, column in batch.read().items()}
        own = {f"column{number}": values[name] for number, name in enumerate(sorted(values))}
        if index is not None:
            own[_INDEX] = _as_index(index, len(batch))
        empty = {name: copy.deepcopy(column[:0]) for name, column in values.items()}
        form = _Form(empty, len(batch) > 0, index is not None)
        with self._lock:
            if self._part is None:
                raise ValueError("a TableWriter takes rows only within its with block")
            self._check_whole()
            if not self._form.has_rows:  # An empty list has no type of its own.
                lh5.check_names(values)
                self._form = form
            if form.has_rows:
                _check_alike(self._form, form, "an earlier batch", "this one")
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
        """Each rank fills a file of its own, and rank 0 then joins those."""
        path, _, _, overwrite = self._how
        self._form, self._pid, self._failure = _Form({}), os.getpid(), None
        with (
            self._context.collective("TableWriter()", *self._how) as job,
            new_file(job.group, path, overwrite) as draft,
        ):
            own = f"{draft}.part{job.group.rank}"
            with job.group.around_users_code(), lh5.table_file(own, "table", None) as self._part:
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
            blocks = _joined([f"{draft}.part{rank}" for rank in filled], list(empty)) if filled else [empty]
            job.group.first(lambda: self._write(draft, blocks, dict.fromkeys(empty, "")))


def _joined(paths: list[str], names: list[str]) -> Iterator[Columns]:
    """The rows of the ranks' files, in blocks."""
    coherence.renew_names(os.path.dirname(paths[0]))
    table = Table.open(paths, "table", comm=ALONE)
    table = table[table[_INDEX].argsort(kind="stable")] if _INDEX in table else table
    stored = {name: f"column{number}" for number, name in enumerate(sorted(names))}
    for block in table._blocks():
        yield {name: block[stored[name]] for name in names}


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
