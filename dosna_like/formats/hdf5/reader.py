"""Readers of one HDF5 dataset, for the store and for users' files alike."""

import contextlib
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import h5py
import numpy as np

from dosna_like._graph.arrays import check_chunk_size, found_layout
from dosna_like._graph.chunked import ChunkCache, ChunkedSource
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import Array, Region, Shape, at
from dosna_like.base.spans import as_bytes
from dosna_like.formats.hdf5 import codecs, committed, metadata, redo, structure
from dosna_like.formats.hdf5.codecs import Filter
from dosna_like.formats.hdf5.fixed_array import Entry, FixedArray, IndexDamage
from dosna_like.formats.hdf5.library import HeldSource, LibrarySource, is_held
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.raw import RawSource
from dosna_like.formats.unmapped import RawTiles, joined_runs
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source, altered

_ReadStored = Callable[[int, int], bytes | memoryview]
LISTED_AT_ONCE = 4096  # Chunks. Listing more takes a noticeable time, so it waits for a real need.


def dataset_reader(file: File, dataset: Any, view: Overlay) -> Source:
    """A fast reader if the dataset's layout is on the list, and else h5py. It must not be virtual."""
    file, filters = committed.as_viewed(file, view), filters_of(dataset)
    layout = dataset_layout(f"{file.path}::{dataset.name}", dataset, filters)
    if (filters or file.kind == "foreign") and is_held(file, only_here=not filters):
        return HeldSource(file, dataset, layout)
    return _fast_reader(file, dataset, view, layout, filters) or LibrarySource(file, dataset, layout)


def _fast_reader(
    file: File, dataset: Any, view: Overlay, layout: Layout, filters: list[Filter]
) -> Source | None:
    """The list of the layouts that have a fast path. In each, the stored bytes need no conversion."""
    if not layout.nbytes or layout.dtype.hasobject or dataset.dtype.shape:
        return None
    if dataset.id.get_type() != h5py.h5t.py_create(layout.dtype, logical=True):
        return None
    plist = dataset.id.get_create_plist()
    if dataset.chunks is None:
        contiguous = plist.get_layout() == h5py.h5d.CONTIGUOUS and not plist.get_external_count()
        is_stored = contiguous and dataset.id.get_storage_size() >= layout.nbytes
        return RawSource(file, dataset.id.get_offset(), layout) if is_stored else None
    check_chunk_size(f"{file.path}::{dataset.name}", dataset.chunks, layout.dtype.itemsize)
    file_plist = h5py.h5i.get_file_id(dataset.id).get_create_plist()
    if file_plist.get_sizes() != (8, 8):
        return None
    base = file_plist.get_userblock()

    def read(offset: int, count: int) -> bytes:
        return view.get(base + offset, count)

    if structure.has_unknown_extension(read):
        return None
    index = structure.index_message(read, header_address(dataset))
    if index is None or not index.filters_edges or not codecs.can_decode(filters):
        return None
    # An index numbers its chunks over the largest shape, which then agrees with our numbering.
    in_order = index.address != structure.UNDEFINED and dataset.maxshape[1:] == layout.shape[1:]
    if index.kind in (structure.SINGLE_CHUNK, structure.IMPLICIT) and in_order and not filters:
        return RawSource(file, base + index.address, layout, dataset.chunks)
    if plist.get_fill_time() == h5py.h5d.FILL_TIME_NEVER:
        layout = dataclasses.replace(layout, fillvalue=np.zeros((), layout.dtype)[()])  # As h5py reads it.
    if index.kind == structure.FIXED_ARRAY and in_order and not base:
        return IndexedChunks(file, layout, dataset.chunks, filters, index.address)
    return ListedChunks(file, layout, dataset, filters) if _is_listed_rightly(dataset, index, base) else None


def _is_listed_rightly(dataset: Any, index: structure.IndexMessage, base: int) -> bool:
    """Whether h5py's `chunk_iter` gives the true corner and address of each chunk."""
    if not hasattr(dataset.id, "chunk_iter") or (base and h5py.version.hdf5_version_tuple < (1, 14, 4)):
        return False  # Those versions leave the user block out of the addresses.
    if index.kind == structure.EXTENSIBLE_ARRAY:
        return dataset.maxshape[0] is None  # HDF5 moves the unlimited axis to the front, and not back.
    return index.kind in (structure.BTREE_1, structure.BTREE_2, structure.FIXED_ARRAY, structure.SINGLE_CHUNK)


def filters_of(dataset: Any) -> list[Filter]:
    plist = dataset.id.get_create_plist()
    return [Filter(*plist.get_filter(n)[:3:2]) for n in range(plist.get_nfilters())]


def dataset_layout(name: str, dataset: Any, filters: list[Filter]) -> Layout:
    if dataset.shape is None:
        raise ValueError(f"{name} has a null dataspace: it holds no array")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} has a type that NumPy lacks: {error}") from None
    chunks = dataset.chunks and dataset.chunks + dtype.shape
    defined = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    fill = dataset.fillvalue if defined and not dtype.hasobject and not dtype.shape else None
    levels = [each.values[0] for each in filters if each.id in (codecs.GZIP, codecs.ZSTD) and each.values]
    compression = codecs.compression_name(filters)
    return found_layout(name, dataset.shape + dtype.shape, dtype.base, chunks, fill, compression, *levels[:1])


def header_address(node: Any) -> int:
    return int(h5py.h5g.get_objinfo(node.id).objno[0])


class StoredChunks(RawTiles, ChunkedSource):
    """Chunks that we read and decode ourselves. `find` gives an `Entry`, or a tuple that starts with one."""

    def __init__(self, file: File, layout: Layout, tile: Shape, filters: list[Filter]) -> None:
        super().__init__(layout, tile)
        self.file, self.filters, self.decodes = file, filters, bool(filters)
        self._nbytes = math.prod(tile) * layout.dtype.itemsize

    def through(self, cache: ChunkCache) -> Source:
        with contextlib.suppress(CorruptDataError):  # The index is looked at here, and not in every copy.
            if len(self.tiling):
                self.find(0)
        return super().through(cache)

    @abstractmethod
    def entry(self, number: int) -> tuple[int, int, int] | None:
        """The fields of an `Entry`, or None for a chunk that was never written."""

    def find(self, number: int) -> Hashable | None:
        return self.entry(number)

    def damaged(self, number: int, reason: object) -> CorruptDataError:
        position = self.tiling.position(number)
        return CorruptDataError(f"cannot read chunk {position} of {self.file.path}: {reason}")

    def decode(self, number: int, place: Any) -> Array:
        tile = np.empty(self.tiling.tile, self.layout.dtype)
        self._decode_into(number, place, self.filters, self.file.open().read, as_bytes(tile))
        return tile

    def decode_many(self, places: dict[int, Any], out: Array) -> None:
        """Small chunks are read and unshuffled together, so that threads seldom wait for the interpreter."""
        entries = places.values()
        if not all(entry and not entry[2] for entry in entries):
            super().decode_many(places, out)
            return
        read = self._read_together(min(e[0] for e in entries), max(e[0] + e[1] for e in entries), len(places))
        filters, rooms, shuffled = self.filters, as_bytes(out).reshape(len(places), -1), None
        if filters[0].id == codecs.SHUFFLE and filters[0].values[0] > 1:
            shuffled = codecs.Shuffled(len(places), self._nbytes, filters[0].values[0])
            filters, rooms = filters[1:], shuffled.chunks
        for (number, place), room in zip(places.items(), rooms, strict=True):
            self._decode_into(number, place, filters, read, room)
        if shuffled:
            shuffled.undo(as_bytes(out))

    def _read_together(self, start: int, stop: int, count: int) -> _ReadStored:
        """Chunks that lie close together are read in one call."""
        read = self.file.open().read
        if stop - start > 2 * count * self._nbytes or stop >= 1 << 62:
            return read
        held = memoryview(read(start, stop - start))
        return lambda offset, size: held[offset - start : offset - start + size]

    def _decode_into(
        self, number: int, place: Any, filters: list[Filter], read: _ReadStored, out: Array
    ) -> None:
        address, size, skipped = place[:3]
        size = size or self._nbytes
        # No filter grows its input 32 times or shrinks it 50,000 times; this check bounds both buffers.
        if not self._nbytes // 50_000 <= size <= 32 * self._nbytes + 4096 or address >= 1 << 62:
            raise self.damaged(number, f"the index claims {size} bytes at {address}")
        is_past_end = size > 1 << 24 and address + size > self.file.open().size()
        if is_past_end or len(stored := read(address, size)) < size:
            raise self.damaged(number, "the file is truncated")
        try:
            codecs.decode(np.frombuffer(stored, np.uint8), filters, skipped, out)
        except (ValueError, RuntimeError) as error:
            raise self.damaged(number, error) from None

    def address(self, number: int) -> int | None:
        entry = self.entry(number)
        if entry and entry[0] >= 1 << 62:
            raise self.damaged(number, "the index points outside the file")
        return entry[0] if entry else None

    def read_ahead(self, region: Region) -> None:
        if not self.filters:
            return super().read_ahead(region)
        entries = filter(None, map(self.entry, self.tiling.numbers(region).tolist()))
        likely = ((at, size) for at, size, _ in entries if at < 1 << 62 and size < 2 * self._nbytes + 4096)
        self.file.open().read_ahead(joined_runs(likely))

    def tile(self, number: int, keep: bool = True) -> Array:
        address = None if self.filters else self.address(number)
        if address is not None and (mapping := self.file.mapping(address + self._nbytes)) is not None:
            return np.ndarray(self.tiling.tile, self.layout.dtype, mapping.data, address)
        return super().tile(number, keep and bool(self.filters))

    def read_into(self, region: Region, out: Array) -> None:
        if self.filters or self.file.mapping(0) is not None:
            super().read_into(region, out)
        else:
            descriptor = self.file.open()
            self.announce(pieces := self.tiling.pieces(region))
            for number, inner, outer in pieces:
                self.read_part(descriptor, number, inner, at(out, outer))

    def peek(self, region: Region) -> Array:
        in_tiles = self.filters or self.file.mapping(0) is not None
        return super().peek(region) if in_tiles else Source.peek(self, region)


class IndexedChunks(StoredChunks):
    """Chunks in a fixed array, which other ranks may be updating."""

    def __init__(self, file: File, layout: Layout, tile: Shape, filters: list[Filter], address: int) -> None:
        super().__init__(file, layout, tile, filters)
        self._address = address
        self._index: FixedArray | None = None
        self._read_mapped: structure.Read | None = None

    def pinned(self) -> Source:
        """Lookups in a mapping are just as fresh, and spare threads the switches that system calls cost."""
        mapping = self.file.mapping(self.file.open().size()) if self._index else None
        if mapping is None:
            return self
        memory = mapping.data
        return altered(self, _read_mapped=lambda offset, count: memory[offset : offset + count].tobytes())

    def decode(self, number: int, place: Any) -> Array:
        """A writer may have moved the chunk since it was found, and filled its room with another."""
        with contextlib.suppress(CorruptDataError):
            return super().decode(number, place)
        with redo.settled(self.file.open()) as view:  # Writers wait meanwhile.
            entry = self._entry_in(view, number)
            return super().decode(number, entry) if entry else self._fill

    def decode_many(self, places: dict[int, Any], out: Array) -> None:
        try:
            super().decode_many(places, out)
        except CorruptDataError:
            ChunkedSource.decode_many(self, places, out)

    def _entry_in(self, settled: Overlay, number: int) -> Entry | None:
        try:
            return self.index(settled.get).lookup(settled.get, number)
        except IndexDamage as error:
            raise self.damaged(number, error) from None

    def index(self, read: structure.Read) -> FixedArray:
        if self._index is None:
            self._index = FixedArray(read, self._address, len(self.tiling))
        return self._index

    def entry(self, number: int) -> Entry | None:
        descriptor = self.file.open()
        read = self._read_mapped or descriptor.read
        try:
            entry = (self._index or self.index(read)).lookup(read, number)
        except IndexDamage:
            with redo.settled(descriptor) as view:
                entry = self._entry_in(view, number)
        if entry and entry.address + entry.size >= 1 << 62:
            raise self.damaged(number, "the index points outside the file")
        return entry

    def find(self, number: int) -> tuple[int, int, int, bytes] | None:
        """We never reuse an address, but h5py does. The chunk's last bytes, its checksum, tell that apart."""
        if (entry := self.entry(number)) is None:
            return None
        read = self._read_mapped or self.file.open().read
        return *entry, read(max(0, entry.address + entry.size - 4), 4) if self.filters else b""


class ListedChunks(StoredChunks):
    """Chunks in any other index, which h5py lists for us once."""

    def __init__(self, file: File, layout: Layout, dataset: Any, filters: list[Filter]) -> None:
        super().__init__(file, layout, dataset.chunks, filters)
        self._library = LibrarySource(file, dataset, layout)
        self._reads = 0
        self._listed = self._list(dataset) if len(self.tiling) <= LISTED_AT_ONCE else None

    def _list(self, dataset: Any) -> Callable[[int], Entry | None]:
        found: list[Any] = []
        dataset.id.chunk_iter(found.append)
        if not found:
            return lambda number: None
        corners, skipped, addresses, sizes = zip(*found, strict=True)
        positions = np.array(corners) // self.tiling.tile
        inside = (positions < self.tiling.grid).all(axis=1)
        numbers = np.ravel_multi_index(tuple(positions[inside].T), self.tiling.grid)
        entries = np.array([addresses, sizes, skipped], np.uint64).T[inside]
        if len(numbers) <= LISTED_AT_ONCE:
            return dict(zip(numbers.tolist(), map(Entry._make, entries.tolist()), strict=True)).get
        order = numbers.argsort()
        numbers, entries = numbers[order], entries[order]

        def search(number: int) -> Entry | None:
            row = min(int(numbers.searchsorted(number)), len(numbers) - 1)
            return Entry._make(entries[row].tolist()) if numbers[row] == number else None

        return search

    def entry(self, number: int) -> Entry | None:
        if self._listed is None:
            with metadata.located(self.file, self._library.key) as (_, dataset, _):
                self._listed = self._listed or self._list(dataset)
        return self._listed(number)

    def read_into(self, region: Region, out: Array) -> None:
        self._reads += 1  # Listing repays many reads, or a large one.
        if self._listed or self._reads > len(self.tiling) // 1000 or len(self.tiling.numbers(region)) > 64:
            super().read_into(region, out)
        else:
            self._library.read_into(region, out)

    def peek(self, region: Region) -> Array:
        return super().peek(region) if self._listed else Source.peek(self, region)
