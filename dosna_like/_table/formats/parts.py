"""The files in which ranks keep the rows of a TableWriter, until those are exported.

They hold only numbers: text is ragged bytes, times are integers, and a mask is a column of its own.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from dosna_like._graph.chunked import ChunkCache
from dosna_like._table.contents import Contents, Selected
from dosna_like._table.formats import lh5
from dosna_like._table.ragged import (
    Columns,
    Ragged,
    Regular,
    Rows,
    Values,
    innermost,
    map_innermost,
    masked,
    offsets_of,
    unchecked,
)
from dosna_like._table.text import encoded, text_kind
from dosna_like.base.grid import KIB, Array
from dosna_like.formats.hdf5.create import LIBVER
from dosna_like.formats.hdf5.overlay import Overlay, deferred_interrupt
from dosna_like.io.descriptor import Descriptor

INDEX = "index"
_CHUNK = 64 * KIB


class _DraftFile(Overlay):
    """A file object whose writes never raise: from the first failure on they stay in memory.

    HDF5 writes chunks in destructors, where errors are lost, and crashes on a file that it could not close.
    So the library always succeeds, and `check` and the end of the `with` block raise in its place.
    """

    def __init__(self, path: str) -> None:
        self._pid, self._failure = os.getpid(), 0
        self._file = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        super().__init__(self._file.read)

    def writable(self) -> bool:
        return True

    def put(self, offset: int, data: bytes) -> None:
        if not self._failure and os.getpid() == self._pid:  # A forked child leaves the file to its parent.
            try:
                self._file.write(offset, data)
            except OSError as error:
                self._failure = error.errno or -1
            else:
                self.size = max(self.size, offset + len(data))
                return
        super().put(offset, data)

    def check(self) -> None:
        if self._failure:
            raise OSError(self._failure, os.strerror(self._failure))

    def __exit__(self, kind: object, *_: Any) -> None:
        with self._file as file:
            if kind is None:
                self.check()
                file.resize(self.size)  # HDF5 may have reserved room that it never wrote to.


@contextlib.contextmanager
def new_part(path: str) -> Iterator["Part"]:
    """It is complete when the block ends without an error."""
    with _DraftFile(path) as draft:
        root = h5py.File(draft, "w", libver=LIBVER)
        try:
            yield Part(draft, root)
        finally:
            with deferred_interrupt():
                root.close()


class Part:
    def __init__(self, draft: _DraftFile, root: Any) -> None:
        self._draft, self._root = draft, root

    def append(self, columns: Columns) -> None:
        """Columns as `packed` gives them. After an error, they may differ in length."""
        arrays, counted = lh5.arrays_of(columns), lh5.counted_by(columns)
        with deferred_interrupt():
            datasets = {key: self._root.get(key) or self._created(key, x) for key, x in arrays.items()}
            before = {key: len(dataset) for key, dataset in datasets.items()}
            for key, array in arrays.items():
                datasets[key].resize(before[key] + len(array), axis=0)
                datasets[key][before[key] :] = array + before[counted[key]] if key in counted else array
            datasets.clear()  # Closing them writes their last chunks.
        self._draft.check()

    def _created(self, key: str, array: Array) -> Any:
        row = tuple(max(1, length) for length in array.shape[1:])
        chunks = max(1, _CHUNK // (math.prod(row) * array.itemsize)), *row
        largest = None, *(length or None for length in array.shape[1:])
        return self._root.create_dataset(
            key, (0, *array.shape[1:]), array.dtype, chunks=chunks, maxshape=largest
        )


def packed(columns: Columns, with_masks: bool) -> Columns:
    """Under names that any file can hold."""
    found = {}
    for number, name in enumerate(sorted(columns)):
        found[f"values{number}"] = map_innermost(_packed, columns[name])
        if with_masks and innermost(columns[name]).dtype.kind not in "fcmM":
            found[f"mask{number}"] = map_innermost(np.ma.getmaskarray, columns[name])
    return found


def _packed(values: Array) -> Values:
    values = np.asarray(values)
    if not text_kind(values):
        return values.astype(np.int64) if values.dtype.kind in "mM" else values
    strings = encoded(values).ravel().tolist()
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    rows = unchecked(np.frombuffer(b"".join(strings), np.uint8), offsets_of(lengths))
    return rows if values.ndim == 1 else Regular(rows, len(values), math.prod(values.shape[1:]))


class Unpacked(Selected):
    """Some rows of the parts, in the types of `empty`."""

    def __init__(self, parts: Contents, rows: Rows, empty: Columns) -> None:
        super().__init__(parts, rows)
        self._empty, self.names = empty, list(empty)
        both = {name: (f"values{number}", f"mask{number}") for number, name in enumerate(sorted(empty))}
        self._stored = {name: [key for key in keys if key in parts.names] for name, keys in both.items()}

    def _keys(self, names: Sequence[str]) -> list[str]:
        return [key for name in names for key in self._stored[name]]

    def read(self, names: Sequence[str], rows: Rows, threads: int, cache: ChunkCache) -> Columns:
        found = super().read(self._keys(names), rows, threads, cache)
        return {
            name: _unpacked(self._empty[name], *map(found.__getitem__, self._stored[name])) for name in names
        }

    def cost(self, names: Sequence[str]) -> Any:
        return super().cost(self._keys(names))

    def block_edges(self, names: Sequence[str]) -> Array:
        return Contents.block_edges(self, names)


def _unpacked(like: Values, values: Any, mask: Any = None) -> Values:
    if isinstance(like, Ragged):
        return unchecked(
            _unpacked(like.values, values.values, None if mask is None else mask.values), values.offsets
        )
    count = len(values)
    if kind := text_kind(like):
        while isinstance(values.values, Ragged):
            values = values.values
        data, edges = values.values.tobytes(), itertools.pairwise(values.offsets.tolist())
        strings = [data[start:stop] for start, stop in edges]
        values = np.array([text.decode() for text in strings] if kind == "str" else strings, object)
    found = innermost(values).reshape(count, *like.shape[1:])
    found = found.astype(like.dtype) if like.dtype.kind in "mM" else found
    return found if mask is None else masked(found, innermost(mask).reshape(found.shape))
