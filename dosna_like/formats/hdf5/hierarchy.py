"""Quick lookups in a file that has thousands of small datasets.

Opening a dataset with h5py takes longer than decoding a small one. So the common headers are read here,
and h5py interprets only the first dataset of each kind. Later ones whose messages are the same, byte
for byte, differ from it only in their lengths and addresses. Whatever is unusual or damaged goes to h5py.
"""

import contextlib
import os
import struct
from collections.abc import Hashable
from typing import Any

import h5py
import numpy as np

from dosna_like._graph.arrays import check_chunk_size, found_layout
from dosna_like.base.errors import CorruptDataError
from dosna_like.formats.hdf5 import metadata, structure
from dosna_like.formats.hdf5.codecs import Filter
from dosna_like.formats.hdf5.fixed_array import IndexDamage
from dosna_like.formats.hdf5.headers import ObjectHeader, chunk_entries, global_heap, symbol_table
from dosna_like.formats.hdf5.reader import LISTED_AT_ONCE, StoredChunks
from dosna_like.formats.hdf5.source import HDF5Source, open_dataset
from dosna_like.formats.hdf5.structure import UNDEFINED, IndexMessage, Read, Superblock
from dosna_like.formats.raw import RawSource
from dosna_like.io import coherence
from dosna_like.io.files import File
from dosna_like.storage import Layout, Source

_LEFT_TO_H5PY = ValueError, LookupError, OverflowError, struct.error, CorruptDataError, IndexDamage
_CONTIGUOUS = b"\3\1", b"\4\1", b"\5\1"  # The version and class that start a layout message.
_INTERPRETED = structure.DATATYPE, structure.OLD_FILL, structure.FILL, structure.FILTERS
_READ_AHEAD = 1024  # Bytes. What belongs to one object mostly lies together.
_MOST_KINDS = 1024


class _Storage:
    """Where a dataset's values lie: in `chunks`, or else in `size` bytes from `address`."""

    def __init__(self, header: ObjectHeader) -> None:
        messages, (self.shape, largest) = header.messages, header.shapes()
        row, layout = self.shape[1:], messages[structure.LAYOUT]
        self.chunks = index = structure.chunk_index(layout)
        if not index and (layout[:2] not in _CONTIGUOUS or structure.EXTERNAL_FILES in messages):
            raise ValueError("the dataset's values lie in its header, or in other files")
        if index and index.kind != structure.BTREE_1 and row != largest[1:]:
            raise ValueError("the index numbers its chunks over a larger shape")
        self.address, self.size = (index.address, 0) if index else struct.unpack_from("<QQ", layout, 2)
        placing = layout[:2], index and (index.kind, index.filters_edges)
        self.kind = (*map(messages.get, _INTERPRETED), row, largest[1:], largest[0] == UNDEFINED, placing)
        """Equal for datasets that are read in the same way."""


class _KnownChunks(StoredChunks):
    """Chunks that are listed at once."""

    def __init__(
        self, file: File, layout: Layout, filters: list[Filter], read: Read, index: IndexMessage
    ) -> None:
        super().__init__(file, layout, index.tile, filters)
        if len(self.tiling) > LISTED_AT_ONCE:
            raise ValueError("the dataset has many chunks")
        self._entries = chunk_entries(read, index, self.tiling)

    def entry(self, number: int) -> tuple[int, int, int] | None:
        return self._entries.get(number)


_models: dict[Hashable, tuple[Layout, list[Filter]]] = {}
"""For each kind of dataset that has a fast reader, what h5py made of the first."""


class Hierarchy:
    """The groups and datasets of one file, by their absolute paths without a trailing slash."""

    def __init__(self, file: File) -> None:
        self.file, self._signature = file, file.signature()
        self._window = 0, b""
        self._links: dict[str, dict[str, int]] = {}
        self._headers: dict[str, ObjectHeader] = {}
        self._heaps: dict[int, dict[int, bytes]] = {}
        with contextlib.suppress(*_LEFT_TO_H5PY):
            self._headers[""] = ObjectHeader(self._read, self._root_address())

    def __reduce__(self) -> tuple[Any, ...]:
        return Hierarchy, (self.file,)

    def members(self, path: str) -> tuple[str, ...] | None:
        """The names in a group when it was first asked for, or None if the object is no group."""
        if path in self._links:
            return tuple(self._links[path])
        with contextlib.suppress(*_LEFT_TO_H5PY):
            return tuple(self._links_of(path)) if self._current(path).is_group else None
        with metadata.located(self.file, path) as (_, node, _):
            if not isinstance(node, h5py.Group):
                return None
            # It raises where sorting may crash.
            node.id.links.iterate(lambda _: None, order=h5py.h5.ITER_NATIVE)
            return tuple(node)

    def length(self, path: str) -> int | None:
        """The number of a dataset's rows, or None if the object has no rows."""
        with contextlib.suppress(*_LEFT_TO_H5PY):
            return self._current(path).shapes()[0][0]
        with metadata.located(self.file, path) as (_, node, _):
            return node.shape[0] if getattr(node, "shape", None) else None

    def fields(self, path: str) -> list[tuple[str, ...]]:
        """The path to each innermost member of a dataset's type, if that is compound."""
        with contextlib.suppress(*_LEFT_TO_H5PY):
            if not self._current(path).has_fields:
                return []
        with metadata.located(self.file, path) as (_, node, _):
            return _fields(node.dtype) if isinstance(node, h5py.Dataset) and node.dtype.names else []

    def text_attr(self, path: str, name: str) -> str:
        """An attribute as text, which is empty if there is none."""
        with contextlib.suppress(*_LEFT_TO_H5PY):
            return self._current(path).text_attr(name, self._heap_object)
        with metadata.located(self.file, path) as (_, node, _):
            return metadata.text_attr(node, name)

    def source(self, path: str) -> HDF5Source:
        storage = None
        with contextlib.suppress(*_LEFT_TO_H5PY):
            storage = _Storage(self._header(path))  # Whether the file has changed is asked afterwards.
            source = HDF5Source(self.file, path, self._reader(path, storage, *_models[storage.kind]))
            if self._is_unchanged():
                return source
        source = open_dataset(self.file, path)
        reader = source.reader()
        if storage and isinstance(reader, StoredChunks if storage.chunks else RawSource):
            if len(_models) >= _MOST_KINDS:
                _models.clear()
            if self._is_unchanged():
                _models[storage.kind] = reader.layout, getattr(reader, "filters", [])
        return source

    def _is_unchanged(self) -> bool:
        return self.file.signature() == self._signature

    def _read(self, offset: int, count: int) -> bytes:
        start, held = self._window
        if start <= offset <= start + len(held) - count:
            return held[offset - start : offset - start + count]
        if (left := self._signature[0] - offset) <= 0:
            raise ValueError(f"the address {offset} lies outside the file")
        held = self.file.open().read(offset, min(max(count, _READ_AHEAD), left))
        self._window = offset, held
        return held[:count]

    def _root_address(self) -> int:
        """Only in a file that has no writer, no user block and no sidecar, and has addresses of 8 bytes."""
        head = self._read(0, 96)
        is_stored = os.path.exists(coherence.sidecar_path(self.file.real_path))
        if is_stored or structure.status(self._read, len(head)):
            raise ValueError("the file may be changing")
        if structure.has_unknown_extension(self._read):
            raise ValueError("the superblock has an unusual extension")
        if Superblock(head[: structure.SUPERBLOCK_SIZE]).recognised:
            base, root = struct.unpack_from("<12xQ16xQ", head)
        elif head[:9] == structure.SIGNATURE + b"\0" and head[13:15] == b"\b\b":
            base, root = struct.unpack_from("<24xQ32xQ", head)
        else:
            raise ValueError("the superblock is unusual")
        return UNDEFINED if base else int(root)

    def _current(self, path: str) -> ObjectHeader:
        if not self._is_unchanged():
            raise ValueError("the file has changed")
        return self._header(path)

    def _header(self, path: str) -> ObjectHeader:
        if path and path not in self._headers:
            group, _, name = path.rpartition("/")
            self._headers[path] = ObjectHeader(self._read, self._links_of(group)[name])
        return self._headers[path]

    def _links_of(self, path: str) -> dict[str, int]:
        """The address of each member, in h5py's order. That of a soft or external link is undefined."""
        if path not in self._links:
            messages = self._header(path).messages
            if info := messages.get(structure.LINK_INFO):
                self._links[path] = self._links_by_h5py(path, is_ordered=bool(info[1] & 1))
            else:
                self._links[path] = symbol_table(self._read, messages[structure.SYMBOL_TABLE])
        return self._links[path]

    def _links_by_h5py(self, path: str, is_ordered: bool) -> dict[str, int]:
        """They are sorted here, since some releases of HDF5 crash in sorting those of a damaged group."""
        found: list[tuple[int, bytes, int]] = []

        def note(name: bytes, link: Any) -> None:
            address = link.u if link.type == h5py.h5l.TYPE_HARD else UNDEFINED
            found.append((link.corder * is_ordered, name, address))

        with metadata.opened(self.file) as (root, _):
            root.id.links.iterate(note, info=True, order=h5py.h5.ITER_NATIVE, obj_name=f"{path}/".encode())
        return {name.decode(): address for _, name, address in sorted(found)}

    def _heap_object(self, address: int, index: int) -> bytes:
        if address not in self._heaps:
            self._heaps[address] = global_heap(self._read, address)
        return self._heaps[address][index]

    def _reader(self, path: str, storage: _Storage, model: Layout, filters: list[Filter]) -> Source:
        name, tile = f"{self.file.path}::{path}", storage.chunks and storage.chunks.tile
        layout = found_layout(
            name, storage.shape, model.dtype, tile, model.fillvalue, model.compression, model.compression_opts
        )
        if not layout.nbytes or storage.address + storage.size > self._signature[0]:
            raise ValueError("the dataset has no values in the file")
        if not storage.chunks:
            if storage.size != layout.nbytes:
                raise ValueError("the dataset's size contradicts its shape")
            return RawSource(self.file, storage.address, layout)
        check_chunk_size(name, storage.chunks.tile, layout.dtype.itemsize)
        return _KnownChunks(self.file, layout, filters, self._read, storage.chunks)


def _fields(dtype: np.dtype[Any]) -> list[tuple[str, ...]]:
    return [(name, *rest) for name in dtype.names for rest in _fields(dtype[name])] if dtype.names else [()]
