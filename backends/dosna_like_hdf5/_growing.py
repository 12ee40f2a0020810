"""Datasets whose first axis grows. Appenders hold all of the file's locks, and readers take none.

An append writes its chunks where no reader looks, and then makes them visible through one redo record:
the end of the file, the entries of the index, and last the length. A full index is copied into one of twice
the size.
"""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from dosna_like._errors import CorruptDataError
from dosna_like._formats.hdf5 import create, metadata, redo
from dosna_like._formats.hdf5.extent import DatasetHeader, Extent
from dosna_like._formats.hdf5.fixed_array import FixedArray
from dosna_like._formats.hdf5.reader import IndexedChunks, filters_of, header_address
from dosna_like._formats.hdf5.writer import as_chunks, encode_chunks
from dosna_like._grid import Array, Region, Tiling, at, whole
from dosna_like._spans import write_box
from dosna_like._system import coherence
from dosna_like._system.descriptor import Descriptor
from dosna_like._system.files import Kind
from dosna_like.storage import Layout, Source
from dosna_like_hdf5._volume import Access, HDF5Volume


def open_volume(path: str, access: Access = Access(), version: str | None = None) -> HDF5Volume:  # noqa: B008
    """A file of version 2 that another tool has given another kind of index opens as one that is fixed."""
    volume = HDF5Volume(path, access, version)
    if volume.format_version == create.GROWING_VERSION:
        with metadata.located(volume.file, "data") as (_, dataset, view):
            address = header_address(dataset)
            if dataset.maxshape[1:] == dataset.shape[1:] and DatasetHeader.read(view.get, address):
                layout = dataclasses.replace(
                    volume.layout, shape=dataset.shape, chunks=dataset.chunks, growing=True
                )
                chunks = IndexedChunks(volume.file, layout, dataset.chunks, filters_of(dataset), 0)
                return GrowingVolume(volume, chunks, address)
    return volume


class GrowingVolume(HDF5Volume):
    """It shows so many rows. Its reader has all that the file holds now."""

    def __init__(self, plain: HDF5Volume, chunks: IndexedChunks, address: int) -> None:
        vars(self).update(vars(plain), layout=chunks.layout, decodes=chunks.decodes)
        self.fetches, self._address = self.file.remote and not self.decodes, address
        self._seen: list[tuple[DatasetHeader | None, IndexedChunks]] = [(None, chunks)]
        """The latest header and its reader. It is shared with this volume at other lengths."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (
            self.file.path,
            self._access.kind,
            self._version,
            self.layout.shape[0],
        )

    def _current(self) -> tuple[DatasetHeader, IndexedChunks]:
        (header, chunks), file = self._seen[0], self.file.open()
        if header is None or not header.is_current(file.read):
            header = DatasetHeader.read(file.read, self._address)
            if header is None:
                with redo.settled(file) as view:
                    header = DatasetHeader.read(view.get, self._address)
            if header is None:
                raise CorruptDataError(f"{file.path} has a damaged header, or another tool has rewritten it")
            chunks = chunks.over(_with_rows(self.layout, header.extent.rows), header.extent.address)
            self._seen[0] = header, chunks
        return header, chunks

    def reader(self) -> IndexedChunks:
        header, chunks = self._current()
        if header.extent.rows < self.layout.shape[0]:
            raise OSError(
                f"{self.file.path} has shrunk from {self.layout.shape[0]} rows to {header.extent.rows}; "
                "call refresh() on the dataset"
            )
        return chunks

    def current_length(self) -> int:
        return self._current()[0].extent.rows

    def at_length(self, length: int) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), layout=_with_rows(self.layout, length))
        vars(other).pop("_tiling", None)
        return other

    def stamp(self) -> str:
        return f"{super().stamp()}:{self.current_length()}"

    def _locked_for(self, chunks: range) -> range | None:
        """Its uncompressed chunks may share a page with any others."""
        return None if self.file.remote and not self.decodes else chunks

    def _writable_reader(self, file: Descriptor, any_length: bool = False) -> IndexedChunks:
        self.file.open().renew()
        chunks = self._current()[1] if any_length else self.reader()
        if file.remote:
            chunks = copy.copy(chunks)
            chunks.file = self.file.through(file)
        return chunks

    def _write_encoded(
        self,
        reader: IndexedChunks,
        file: Descriptor,
        side: Descriptor,
        region: Region,
        data: Array,
        mask: Array | None,
    ) -> None:
        if self.decodes or mask is not None or not _write_in_place(reader, file, region, data):
            super()._write_encoded(reader, file, side, region, data, mask)
        elif file.remote:
            coherence.count_change(side)

    def append_rows(self, rows: Array) -> int:
        return self._extend(rows, None)

    def resize_rows(self, length: int) -> None:
        self._access.group.first(lambda: self._extend(None, length))

    def _extend(self, rows: Array | None, length: int | None) -> int:
        """Append rows, or else change the length. Returns the length before."""
        self._check_lockable()
        layout = self.layout
        with self._editing(None) as (file, side):
            file.renew(side)
            block = self._superblock(file, side)
            chunks = self._writable_reader(file, any_length=True)
            header = self._current()[0]
            old, step = header.extent.rows, layout.chunks[0]
            new = old + len(rows) if rows is not None else length or 0
            if (
                rows is None
            ):  # What a killed append or an earlier length left in the last chunk must not show.
                shape = (max(0, min(-old % step, new - old)), *layout.shape[1:])
                rows = np.broadcast_to(np.asarray(layout.fillvalue, layout.dtype), shape)
            extent, index = header.extent._replace(rows=new), self._index_of(chunks, file)
            end = max(block.end, file.size())
            if new > extent.capacity or new < old:
                capacity = max(extent.capacity, 2 * -(-new // step) * step * (new > extent.capacity))
                moved = index.copied(file.read, end, _count(layout, capacity), _count(layout, min(old, new)))
                file.write(end, moved)
                extent, index = Extent(new, capacity, end), FixedArray(file.read, end, 0)
                end += len(moved)
            parts = self._new_chunks(chunks, file, old, rows)
            stored = (
                (numbers, encode_chunks(layout, numbers, as_chunks(layout, data))) for numbers, data in parts
            )
            self._put(index, file, side, block, end, stored, header.changes(extent))
        return old

    def _new_chunks(
        self, chunks: IndexedChunks, file: Descriptor, first: int, rows: Array
    ) -> Iterable[tuple[Array, Array]]:
        """The numbers and values of the chunks to store, a few at a time, for rows from `first` on."""
        step, rest = self.layout.chunks[0], whole(self.layout.shape[1:])
        begun = min(len(rows), -first % step)
        if begun:
            region = (slice(first, first + begun), *rest)
            if self.decodes or not _write_in_place(chunks, file, region, rows[:begun]):
                kept = chunks.peek((slice(first - first % step, first), *rest))
                yield chunks.tiling.numbers(region), np.concatenate([kept, rows[:begun]], dtype=rows.dtype)
        step *= max(1, (1 << 22) // max(1, step * rows[:1].nbytes))
        for start in range(begun, len(rows), step):
            part = rows[start : start + step]
            yield chunks.tiling.numbers((slice(first + start, first + start + len(part)), *rest)), part


def _write_in_place(chunks: IndexedChunks, file: Descriptor, region: Region, data: Array) -> bool:
    """Into uncompressed chunks. False, with nothing written, if one has no place in the file yet."""
    pieces = [(chunks.find(number), inner, outer) for number, inner, outer in chunks.tiling.pieces(region)]
    if not all(entry for entry, _, _ in pieces):
        return False
    for entry, inner, outer in pieces:
        assert entry
        write_box(file.write, entry[0], chunks.tiling.tile, inner, at(data, outer), file.read_into, 1 << 14)
    return True


def _with_rows(layout: Layout, rows: int) -> Layout:
    return dataclasses.replace(layout, shape=(rows, *layout.shape[1:]))


def _count(layout: Layout, rows: int) -> int:
    return len(Tiling((rows, *layout.shape[1:]), layout.chunks))


def _unpickled(path: str, kind: Kind, version: str | None, length: int) -> Source:
    return open_volume(path, Access(kind=kind), version).at_length(length)
