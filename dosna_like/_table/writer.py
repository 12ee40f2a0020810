"""Tables that all ranks write, in batches."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._comm import ALONE
from dosna_like._dataset.session import Context
from dosna_like._execute.exporting import new_file
from dosna_like._execute.job import Job
from dosna_like._table.formats import lh5
from dosna_like._table.formats.files import file_writer
from dosna_like._table.ragged import Columns, Values, kind_of
from dosna_like._table.table import Table
from dosna_like.io import coherence

_INDEX = "index"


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
        self._names: list[str] = []
        self._kinds: Any = None
        self._empty: Columns = {}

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
        values = {name: lh5.stored_form(column) for name, column in sorted(batch.read().items())}
        own = {f"column{number}": column for number, column in enumerate(values.values())}
        if index is not None:
            own[_INDEX] = _as_index(index, len(batch))
        kinds = {name: kind_of(column) for name, column in values.items()}, index is not None
        with self._lock:
            if self._part is None:
                raise ValueError("a TableWriter takes rows only within its with block")
            self._check_whole()
            if not self._names:
                self._names = list(lh5.keys_of(batch.columns))
            if len(batch):  # An empty list has no type of its own.
                self._kinds = self._kinds or kinds
                _check_alike(self._kinds, kinds, "an earlier batch", "this one")
                try:
                    self._part.append(own)
                except BaseException as error:
                    self._failure = error
                    if isinstance(error, OSError) and error.errno:
                        error.filename = self._how[0]
                    raise
            else:
                self._empty = values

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
        self._names, self._kinds, self._empty = [], None, {}
        self._pid, self._failure = os.getpid(), None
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
            self._join(job, draft, job.group.share((own, self._kinds, self._names, self._empty)))

    def _join(self, job: Job, draft: str, ranks: list[tuple[str, Any, list[str], Columns]]) -> None:
        filled = [(rank, *own) for rank, own in enumerate(ranks) if own[1]]
        for rank, _, kinds, _, _ in filled:
            _check_alike(filled[0][2], kinds, f"rank {filled[0][0]}", f"rank {rank}")
        _, _, names, empty = ranks[filled[0][0]] if filled else max(ranks, key=lambda own: len(own[3]))

        def blocks() -> Iterator[Columns]:
            if not filled:
                yield empty
                return
            coherence.renew_names(os.path.dirname(draft))
            table = Table.open([own[1] for own in filled], "table", comm=ALONE)
            table = table[table[_INDEX].argsort(kind="stable")] if _INDEX in table else table
            for block in table._blocks():
                yield {name: block[f"column{number}"] for number, name in enumerate(sorted(names))}

        job.group.first(lambda: self._write(draft, blocks(), dict.fromkeys(names, "")))


def _as_index(index: ArrayLike, count: int) -> Values:
    numbers = np.asarray(index)
    if numbers.shape != (count,) or (count and numbers.dtype.kind not in "iu"):
        raise ValueError(
            f"index needs an integer for each of the {count} rows, but is {numbers.shape} {numbers.dtype}"
        )
    if count and numbers.max() >= 1 << 63:
        raise ValueError(f"index must be below 2**63, unlike {numbers.max()}")
    return numbers.astype(np.int64)


def _check_alike(first: Any, second: Any, one: str, other: str) -> None:
    if first[1] != second[1]:
        raise ValueError(f"only one of {one} and {other} has an index; give it for all rows or for none")
    for name in sorted({*first[0], *second[0]}):
        if first[0].get(name) != second[0].get(name):
            found = [kinds[0].get(name, "missing") for kinds in (first, second)]
            raise ValueError(f"column {name!r} is {found[0]} in {one}, but {found[1]} in {other}")
