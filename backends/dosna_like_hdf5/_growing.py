"""Datasets whose first axis grows. Appenders hold all of the file's locks, and readers take none.

An append writes its chunks where no reader looks, and then makes them visible through one redo record:
the end of the file, the entries of the index, and last the length. A full index is copied into one of twice
the size. Uncompressed chunks get their places ahead of time, so most appends only change the length.
"""

import dataclasses
import mmap
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from dosna_like import CorruptDataError
from dosna_like.base.grid import MIB, Array, Shape, Tiling, whole
from dosna_like.formats.hdf5 import codecs, committed, metadata, redo
from dosna_like.formats.hdf5.fixed_array import Entry, FixedArray
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.reader import IndexedChunks, filters_of, header_address
from dosna_like.formats.hdf5.structure import DatasetHeader, Extent
from dosna_like.formats.hdf5.writer import as_chunks
from dosna_like.formats.shared_store import Access
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Layout, altered
from dosna_like_hdf5._editing import Edit, IndexUpdate, write_in_place
from dosna_like_hdf5._volume import HDF5Volume


def open_volume(path: str, access: Access, version: str | None = None, rows: int | None = None) -> HDF5Volume:
    """A file of version 2 that another tool has given another kind of index opens as one that is fixed."""
    volume = HDF5Volume(path, access, version)
    if volume.grows:
        with metadata.located(volume.file, "data") as (_, dataset, view):
            header, tile = DatasetHeader.read(view.get, header_address(dataset)), dataset.chunks
            if header and dataset.maxshape[1:] == dataset.shape[1:]:
                layout = dataclasses.replace(volume.layout, shape=dataset.shape, chunks=tile, growing=True)
                file = committed.as_viewed(volume.file, view)
                chunks = _GrowingChunks(file, layout, tile, filters_of(dataset), header.extent.address)
                volume = GrowingVolume(volume, chunks.under(header))
    return volume if rows is None else volume.at_length(rows)


class _GrowingChunks(IndexedChunks):
    """The chunks as one state of the dataset's header has them."""

    header: DatasetHeader

    def under(self, header: DatasetHeader) -> Self:
        """At another length, and with an index that may have moved."""
        layout, address = _with_rows(self.layout, header.extent.rows), header.extent.address
        tiling, index = Tiling(layout.shape, layout.chunks), self._index if address == self._address else None
        return altered(self, header=header, layout=layout, tiling=tiling, _address=address, _index=index)

    def _entry_in(self, settled: Overlay, number: int) -> Entry | None:
        """The index may have moved during the read, and the dataset may have shrunk."""
        header = DatasetHeader.read(settled.get, self.header.address)
        if header and number >= chunks_in(self.layout, header.extent.rows):
            raise _shrunk(self.file.path, self.layout, header.extent.rows)
        return IndexedChunks._entry_in(self.under(header) if header else self, settled, number)


class GrowingVolume(HDF5Volume):
    """It shows so many rows. Its reader has all that the file holds now."""

    def __init__(self, plain: HDF5Volume, chunks: _GrowingChunks) -> None:
        vars(self).update(vars(plain), layout=chunks.layout, decodes=chunks.decodes)
        self.fetches = self.file.remote and not self.decodes
        self._latest = [chunks]
        """The list is shared with this volume at other lengths."""

    def __reduce__(self) -> tuple[Any, ...]:
        return open_volume, (self.file.path, self._access, self.version, self.layout.shape[0])

    def _current(self, file: Descriptor | None = None) -> _GrowingChunks:
        """`file` is a writer's own descriptor."""
        chunks = self._latest[0]
        file = file or chunks.file.open()
        if not chunks.header.is_current(file.read):
            header = DatasetHeader.read(file.read, chunks.header.address)
            if header is None:
                with redo.settled(file) as view:
                    header = DatasetHeader.read(view.get, chunks.header.address)
            if header is None:
                raise CorruptDataError(f"{file.path} has a damaged header, or another tool has rewritten it")
            chunks = self._latest[0] = chunks.under(header)
        return chunks

    def reader(self) -> IndexedChunks:
        chunks = self._current()
        if chunks.layout.shape[0] < self.layout.shape[0]:
            raise _shrunk(self.file.path, self.layout, chunks.layout.shape[0])
        return chunks

    def current_length(self) -> int:
        return self._current().layout.shape[0]

    def at_length(self, length: int) -> Self:
        latest = self._latest[0].layout  # After an append it is the one that is wanted.
        other = altered(self, layout=latest if latest.shape[0] == length else _with_rows(latest, length))
        vars(other).pop("_tiling", None)
        return other

    def stamp(self) -> str:
        return f"{super().stamp()}:{self.current_length()}"

    def append_rows(self, rows: Array) -> int:
        self._access.check_in_place(self.file.path)
        with self._editing(None) as edit:
            chunks = self._begin(edit)
            old = chunks.layout.shape[0]
            if len(rows):
                self._clear_checksums_of(edit, old, old + len(rows))
                if not self._appended_in_place(edit, chunks, rows):
                    _extend(edit, chunks, rows, old + len(rows), reserve=not self.decodes)
        coherence.new_write()
        return old

    def resize_rows(self, length: int) -> None:
        """What a killed append or an earlier length has left beyond the last row must not show."""

        def resize() -> None:
            self._access.check_in_place(self.file.path)
            with self._editing(None) as edit:
                layout, chunks = self.layout, self._begin(edit)
                self.file.open().renew()
                self.check_resize(length)
                old = chunks.layout.shape[0]
                if length > old:
                    self._clear_checksums_of(edit, old, length)
                    blank(edit, chunks, chunks_in(layout, old), chunks_in(layout, length))
                shape = (max(0, min(-old % layout.chunks[0], length - old)), *layout.shape[1:])
                _extend(edit, self._begin(edit), _filled(layout, shape), length)
                if length < old:
                    blank(edit, self._begin(edit), chunks_in(layout, length))

        self._access.ranks.first(resize)

    def _begin(self, edit: Edit) -> _GrowingChunks:
        edit.begin()
        return self._as_writer(self._current(edit.file), edit.file)

    def _clear_checksums_of(self, edit: Edit, start: int, stop: int) -> None:
        first = chunks_in(self.layout, start - start % self.layout.chunks[0]) if self._checksums.chunks else 0
        if first < self._checksums.chunks:
            numbers = np.arange(first, min(chunks_in(self.layout, stop), self._checksums.chunks))
            self._checksums.clear(edit.file, numbers, edit.sync)

    def _appended_in_place(self, edit: Edit, chunks: _GrowingChunks, rows: Array) -> bool:
        """Into reserved chunks. One small write, which a kill cannot tear, then makes the rows visible."""
        file, (old, capacity, address) = edit.file, chunks.header.extent
        region = slice(old, old + len(rows)), *whole(rows.shape[1:])
        if self.decodes or old + len(rows) > capacity or not write_in_place(chunks, file, region, rows):
            return False
        longer, [(start, data)] = chunks.header.changed_to(Extent(old + len(rows), capacity, address))
        if file.remote or start + len(data) > mmap.PAGESIZE or not edit.side.size():
            edit.commit([(0, edit.superblock.raw), (start, data)])
        else:
            if edit.sync:  # The length may cover only rows that are on the disk.
                file.sync()
            file.write(start, data)
            self._written(file)
            self._latest[0] = chunks.under(longer)  # This spares the next append a search.
        return True


def index_for(edit: Edit, chunks: _GrowingChunks, length: int) -> tuple[FixedArray | None, int, int]:
    """A larger copy of the index, if this length needs one; and the capacity and address that it then has."""
    file, step = edit.file, chunks.layout.chunks[0]
    _, capacity, address = chunks.header.extent
    if length <= capacity:
        return None, capacity, address
    capacity, address = 2 * -(-length // step) * step, edit.end
    file.write(
        address,
        copy := chunks.index(file.read).copied(file.read, address, chunks_in(chunks.layout, capacity)),
    )
    edit.end = address + len(copy)
    return FixedArray(file.read, address, 0), capacity, address


def _extend(edit: Edit, chunks: _GrowingChunks, rows: Array, length: int, reserve: bool = False) -> None:
    """Store rows after the last, and give the dataset this length."""
    file, layout, step = edit.file, chunks.layout, chunks.layout.chunks[0]
    moved, capacity, address = index_for(edit, chunks, length)
    update, count = IndexUpdate(edit, chunks, moved), chunks_in(layout, length)
    ahead = range(count, chunks_in(layout, min(capacity, length + max(length // 4, 16 * step))))
    reserved = [number for number in ahead if not update.old_entry(number)] if reserve else []
    unfinished = range(chunks_in(layout, length - length % step), count)
    for numbers, data in _new_chunks(chunks, file, rows):
        update.store(numbers, codecs.encode(layout, numbers, as_chunks(layout, data)), unfinished)
    if reserved:
        update.reserve(reserved)
    update.commit(then=chunks.header.changed_to(Extent(length, capacity, address))[1])


def _new_chunks(chunks: IndexedChunks, file: Descriptor, rows: Array) -> Iterable[tuple[Array, Array]]:
    """The numbers and values of the chunks to store, a few at a time, for rows after the last."""
    first, step, rest = chunks.layout.shape[0], chunks.layout.chunks[0], whole(rows.shape[1:])
    if begun := min(len(rows), -first % step):
        region = (slice(first, first + begun), *rest)
        if chunks.decodes or not write_in_place(chunks, file, region, rows[:begun]):
            kept = chunks.peek((slice(first - first % step, first), *rest))
            yield chunks.tiling.numbers(region), np.concatenate([kept, rows[:begun]], dtype=rows.dtype)
    step *= max(1, 4 * MIB // max(1, step * rows[:1].nbytes))
    for start in range(begun, len(rows), step):
        part = rows[start : start + step]
        yield chunks.tiling.numbers((slice(first + start, first + start + len(part)), *rest)), part


def blank(edit: Edit, chunks: IndexedChunks, first: int, stop: int | None = None) -> None:
    """From `first` on, compressed chunks give up their places. Others are filled, if there is a `stop`."""
    update = IndexUpdate(edit, chunks)
    stop = update.index.count * chunks.decodes if stop is None else stop
    numbers = list(update.index.stored_from(edit.file.read, first, stop))
    if numbers and chunks.decodes:
        update.remove(numbers)
        update.commit()
    elif numbers:
        fill = _filled(chunks.layout, chunks.layout.chunks).tobytes()
        for entry in filter(None, map(update.old_entry, numbers)):
            edit.file.write(entry.address, fill)


def _filled(layout: Layout, shape: Shape) -> Array:
    return np.broadcast_to(np.asarray(layout.fillvalue, layout.dtype), shape)


def _shrunk(path: str, layout: Layout, rows: int) -> OSError:
    return OSError(f"{path} has shrunk from {layout.shape[0]} rows to {rows}; call refresh() on the dataset")


def _with_rows(layout: Layout, rows: int) -> Layout:
    return altered(layout, shape=(rows, *layout.shape[1:]))


def chunks_in(layout: Layout, rows: int) -> int:
    return len(Tiling((rows, *layout.shape[1:]), layout.chunks))
