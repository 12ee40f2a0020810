"""Datasets whose first axis grows. Appenders hold all of the file's locks, and readers take none.

An append writes its chunks where no reader looks, and then makes them visible through one redo record:
the end of the file, the entries of the index, and last the length. A full index is copied into one of twice
the size. Uncompressed chunks get their places ahead of time, so most appends only change the length.
"""

import dataclasses
import mmap
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from dosna_like._base.copying import altered
from dosna_like._base.errors import CorruptDataError
from dosna_like._base.grid import Array, Mask, Region, Shape, Tiling, whole
from dosna_like._base.spans import as_bytes, write_box
from dosna_like.formats.folder_store import check_in_place
from dosna_like.formats.hdf5 import metadata, redo
from dosna_like.formats.hdf5.extent import DatasetHeader, Extent
from dosna_like.formats.hdf5.fixed_array import Entry, FixedArray
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.reader import IndexedChunks, filters_of, header_address
from dosna_like.formats.hdf5.structure import UNDEFINED, Superblock
from dosna_like.formats.hdf5.writer import as_chunks, encode_chunks
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import Kind
from dosna_like.storage import Layout, Source
from dosna_like_hdf5._space import handed_on
from dosna_like_hdf5._volume import Access, HDF5Volume, merged


def open_volume(path: str, access: Access = Access(), version: str | None = None) -> HDF5Volume:  # noqa: B008
    """A file of version 2 that another tool has given another kind of index opens as one that is fixed."""
    volume = HDF5Volume(path, access, version)
    if volume.grows:
        with metadata.located(volume.file, "data") as (_, dataset, view):
            address = header_address(dataset)
            if dataset.maxshape[1:] == dataset.shape[1:] and DatasetHeader.read(view.get, address):
                layout = dataclasses.replace(
                    volume.layout, shape=dataset.shape, chunks=dataset.chunks, growing=True
                )
                chunks = _GrowingChunks(volume.file, layout, dataset.chunks, filters_of(dataset), 0)
                chunks.header = address
                return GrowingVolume(volume, chunks, address)
    return volume


class _GrowingChunks(IndexedChunks):
    header = 0
    """The address of the dataset's header."""

    def _entry_in(self, settled: Overlay, number: int) -> Entry | None:
        """The index may have moved during the read, and the dataset may have shrunk."""
        if not (header := DatasetHeader.read(settled.get, self.header)):
            return super()._entry_in(settled, number)
        rows, _, address = header.extent
        if number >= _count(self.layout, rows):
            raise _shrunk(self.file.path, self.layout, rows)
        return IndexedChunks._entry_in(self.over(_with_rows(self.layout, rows), address), settled, number)


class _Edit(NamedTuple):
    """The file as it is, while all its locks are held."""

    file: Descriptor
    side: Descriptor
    block: Superblock
    header: DatasetHeader
    chunks: IndexedChunks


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
            return self._note(header)
        return header, chunks

    def _note(self, header: DatasetHeader) -> tuple[DatasetHeader, IndexedChunks]:
        rows, _, address = header.extent
        seen = self._seen[0] = header, self._seen[0][1].over(_with_rows(self.layout, rows), address)
        return seen

    def reader(self) -> IndexedChunks:
        header, chunks = self._current()
        if header.extent.rows < self.layout.shape[0]:
            raise _shrunk(self.file.path, self.layout, header.extent.rows)
        return chunks

    def current_length(self) -> int:
        return self._current()[0].extent.rows

    def at_length(self, length: int) -> Self:
        latest = self._seen[0][1].layout  # After an append it is the one that is wanted.
        other = altered(self, layout=latest if latest.shape[0] == length else _with_rows(latest, length))
        vars(other).pop("_tiling", None)
        return other

    def stamp(self) -> str:
        return f"{super().stamp()}:{self.current_length()}"

    def _locked_for(self, chunks: range) -> range | None:
        """Its uncompressed chunks may share a page with any others."""
        return None if self._is_shared and not self.decodes else chunks

    def _writable_reader(self, file: Descriptor) -> IndexedChunks:
        self.file.open().renew()
        return self._as_writer(self.reader(), file)

    def _write_encoded(
        self,
        reader: IndexedChunks,
        file: Descriptor,
        side: Descriptor,
        region: Region,
        data: Array,
        mask: Mask,
    ) -> None:
        if not self.decodes and mask is not None:
            data, mask = merged(reader, region, region, data, mask), None
        if self.decodes or not _write_in_place(reader, file, region, data):
            super()._write_encoded(reader, file, side, region, data, mask)
        elif file.remote:
            coherence.count_change(side)

    def append_rows(self, rows: Array) -> int:
        check_in_place(self.file.path, self._access.unsafe)
        with self._editing(None) as files:
            edit = self._edit_of(*files)
            old = edit.header.extent.rows
            self._clear_checksums_of(edit, old, old + len(rows))
            if len(rows) and not self._appended_in_place(edit, rows):
                self._commit(edit, rows, old + len(rows), reserve=not self.decodes)
        return old

    def resize_rows(self, length: int) -> None:
        """What a killed append or an earlier length has left beyond the last row must not show."""

        def resize() -> None:
            layout = self.layout
            check_in_place(self.file.path, self._access.unsafe)
            with self._editing(None) as files:
                edit = self._edit_of(*files)
                self.check_resize(length)
                old, step = edit.header.extent.rows, layout.chunks[0]
                if length > old:
                    self._clear_checksums_of(edit, old, length)
                    self._blank(edit, _count(layout, old), _count(layout, length))
                shape = (max(0, min(-old % step, length - old)), *layout.shape[1:])
                self._commit(self._edit_of(*files), _filled(layout, shape), length)
                if length < old:
                    self._blank(self._edit_of(*files), _count(layout, length), 0)

        self._access.group.first(resize)

    def _clear_checksums_of(self, edit: _Edit, start: int, stop: int) -> None:
        first = _count(self.layout, start - start % self.layout.chunks[0]) if self._checksums.chunks else 0
        if first < self._checksums.chunks:
            numbers = np.arange(first, min(_count(self.layout, stop), self._checksums.chunks))
            self._checksums.clear(edit.file, numbers, self._access.durable)

    def _blank(self, edit: _Edit, first: int, stop: int) -> None:
        """From `first` on, compressed chunks give up their places, and others up to `stop` are filled."""
        file, side, block, _, chunks = edit
        index = self._index_of(chunks, file)
        numbers = [number for number in index.stored_from(file.read, first) if self.decodes or number < stop]
        entries = [entry for number in numbers if (entry := self._entry(index, file, number))]
        if entries and self.decodes:
            with handed_on(file, side) as space:
                self._commit_entries(
                    index, file, side, block.raw, dict.fromkeys(numbers, Entry(UNDEFINED, 0))
                )
                space.free(entries)
        elif entries:
            fill = as_bytes(np.ascontiguousarray(_filled(self.layout, self.layout.chunks)))
            for entry in entries:
                file.write(entry.address, fill)

    def _edit_of(self, file: Descriptor, side: Descriptor) -> _Edit:
        file.renew(side)
        block = self._superblock(file, side)
        self.file.open().renew()
        header, chunks = self._current()
        return _Edit(file, side, block, header, self._as_writer(chunks, file))

    def _appended_in_place(self, edit: _Edit, rows: Array) -> bool:
        """Into reserved chunks. One small write, which a kill cannot tear, then makes the rows visible."""
        file, side, _, header, chunks = edit
        old, capacity, _ = header.extent
        if self.decodes or old + len(rows) > capacity:
            return False
        longer, start, data = header.with_rows(old + len(rows))
        if not _write_in_place(chunks, file, (slice(old, old + len(rows)), *whole(rows.shape[1:])), rows):
            return False
        if file.remote or start + len(data) > mmap.PAGESIZE or not side.size():
            redo.commit(side, file, [(0, edit.block.raw), (start, data)], self._access.durable)
        else:
            if self._access.durable:  # The length may cover only rows that are on the disk.
                file.sync()
            file.write(start, data)
            self._written(file)
            self._note(longer)  # This spares the next append a search.
        return True

    def _commit(self, edit: _Edit, rows: Array, length: int, reserve: bool = False) -> None:
        """Store rows after the last, and give the dataset this length."""
        (file, side, block, header, chunks), layout = edit, self.layout
        old, capacity, _ = header.extent
        extent, index = header.extent._replace(rows=length), self._index_of(chunks, file)
        end, step = max(block.end, file.size()), layout.chunks[0]
        if length > capacity:
            capacity, kept = 2 * -(-length // step) * step, _count(layout, capacity)
            file.write(end, moved := index.copied(file.read, end, _count(layout, capacity), kept))
            extent, index = Extent(length, capacity, end), FixedArray(file.read, end, 0)
            end += len(moved)
        parts = self._new_chunks(chunks, file, old, rows)
        stored = (
            (numbers, encode_chunks(layout, numbers, as_chunks(layout, data))) for numbers, data in parts
        )
        ahead = range(
            _count(layout, length), _count(layout, min(capacity, length + max(length // 4, 16 * step)))
        )
        reserved = [number for number in ahead if reserve and not self._entry(index, file, number)]
        unfinished = range(_count(layout, length - length % step), _count(layout, length))
        changes = header.changes(extent)
        self._put(index, file, side, block, end, stored, unfinished, changes, reserved)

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
    if data.shape == chunks.tiling.tile and data.flags.c_contiguous and (one := chunks.tiling.locate(region)):
        if entry := chunks.find(one[0]):
            file.write(entry[0], as_bytes(data))
        return bool(entry)
    pieces = [(chunks.find(number), inner, outer) for number, inner, outer in chunks.tiling.pieces(region)]
    if not all(entry for entry, _, _ in pieces):
        return False
    for entry, inner, outer in pieces:
        assert entry
        write_box(file.write, entry[0], chunks.tiling.tile, inner, data[outer], file.read_into)
    return True


def _filled(layout: Layout, shape: Shape) -> Array:
    return np.broadcast_to(np.asarray(layout.fillvalue, layout.dtype), shape)


def _shrunk(path: str, layout: Layout, rows: int) -> OSError:
    return OSError(f"{path} has shrunk from {layout.shape[0]} rows to {rows}; call refresh() on the dataset")


def _with_rows(layout: Layout, rows: int) -> Layout:
    return altered(layout, shape=(rows, *layout.shape[1:]))


def _count(layout: Layout, rows: int) -> int:
    return len(Tiling((rows, *layout.shape[1:]), layout.chunks))


def _unpickled(path: str, kind: Kind, version: str | None, length: int) -> Source:
    return open_volume(path, Access(kind=kind), version).at_length(length)
