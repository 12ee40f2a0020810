"""A published file: reading it, and changing it in place from any rank or thread."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from dosna_like._errors import CorruptDataError, DatasetNotFoundError, ReadOnlyError
from dosna_like._formats.hdf5 import codecs, create, metadata, redo
from dosna_like._formats.hdf5.fixed_array import Entry, IndexDamage
from dosna_like._formats.hdf5.held import HeldSource
from dosna_like._formats.hdf5.overlay import Overlay
from dosna_like._formats.hdf5.reader import IndexedChunks, dataset_reader
from dosna_like._formats.hdf5.structure import SUPERBLOCK_SIZE, Superblock
from dosna_like._formats.hdf5.writer import as_chunks, batches, encode_chunks, write_plain
from dosna_like._formats.raw import RawSource
from dosna_like._formats.watched import FileSource
from dosna_like._grid import Array, Region, Tiling, at, extent, relative
from dosna_like._ranks import ALONE, Group
from dosna_like._spans import write_box
from dosna_like._system import locks
from dosna_like._system.files import Descriptor, File
from dosna_like.storage import Layout, Source, Volume


class HDF5Volume(FileSource, Volume):
    """One version of a dataset. It stays readable when another job gives its name to a new one."""

    def __init__(
        self, path: str, group: Group = ALONE, sync: bool = False, version: str | None = None
    ) -> None:
        self._group, self._sync, self._version = group, sync, version
        self._head = b""
        self._writer: Source | None = None
        super().__init__(File(path))
        self._state = (not isinstance(self._reader, HeldSource) and self._head) or self._state

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(HDF5Volume, version=self._version), (self.file.path,)

    def observe(self) -> object:
        """Other ranks change the data and the index all the time; only new metadata needs parsing."""
        if not self._head:
            return self.file.signature()
        descriptor = self.file.open()
        start = os.pread(descriptor.fd, SUPERBLOCK_SIZE + len(self._head), 0)
        # While h5py has the file open for writing, its chunks need another reader.
        return self.file.signature() if any(start[11:12]) else start[SUPERBLOCK_SIZE:]

    def parse(self) -> Source:
        file = self.file
        with metadata.located(file, "/") as (_, root, view):
            self._check_version(root)
            dataset = root.get("data")
            if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual:
                raise CorruptDataError(f"{file.path} has lost its dataset /data")
            reader = dataset_reader(file, dataset, view)
            reader.layout = _as_requested(
                reader.layout, dataset, metadata.text_attr(root, create.LAYOUT_ATTR)
            )
            head = view.get(0, min(4096, reader.offset) if isinstance(reader, RawSource) else 4096)
            head = head[SUPERBLOCK_SIZE:].partition(b"FADB")[0].rstrip(b"\0")
            self._head = head if len(root) == 1 and str(self._version).encode() in head else b""
        return reader

    def _check_version(self, root: Any) -> None:
        number, version = root.attrs.get(create.VERSION_ATTR), metadata.text_attr(root, create.ID_ATTR)
        if not isinstance(number, np.integer) or number < 1:
            raise CorruptDataError(f"{self.file.path} has no valid format version; dn.open may still read it")
        if number > create.FORMAT_VERSION:
            raise OSError(
                f"{self.file.path} has format version {number}, but this release reads up to version "
                f"{create.FORMAT_VERSION}; upgrade dosna_like"
            )
        if self._version not in (None, version):
            raise OSError(f"{self.file.path} has been replaced since this handle was made; open it again")
        self._version = version

    def attrs(self) -> dict[str, Any]:
        self.reader()
        with metadata.located(self.file, "data") as (_, dataset, _):
            return metadata.read_attrs(dataset)

    def stamp(self) -> str:
        _, size, modified = self.file.signature()
        return f"{self._version}:{size}:{modified}"

    def check_current(self) -> None:
        if not os.path.exists(self.file.path):
            raise DatasetNotFoundError(f"{self.file.path} has been deleted, so it cannot be written")
        if not self.file.open().is_at(self.file.path):
            raise ReadOnlyError(
                f"another job has replaced {self.file.path}, and this handle shows the old version; "
                "take a new handle from the pool to write"
            )
        self.reader()

    def write(self, region: Region, data: Array) -> None:
        self._write(region, data, None)

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self._write(region, data, mask)

    def _write(self, region: Region, data: Array, mask: Array | None) -> None:
        with self._editing() as (file, sidecar):
            reader = self._writable_reader(file)
            tiling = reader.tiling
            for part in batches(self.layout, tiling, region):
                pieces, values = tiling.pieces(part), at(data, relative(part, region))
                with locks.locked(sidecar, 1 + pieces[0][0], 1 + pieces[-1][0] - pieces[0][0]):
                    if isinstance(reader, IndexedChunks):
                        self._write_encoded(reader, file, sidecar, part, values, mask)
                    else:
                        self._write_plain(reader, file, part, values, mask)
            if self._sync:
                os.fsync(file.fd)

    def _write_plain(
        self, reader: RawSource, file: Descriptor, region: Region, data: Array, mask: Array | None
    ) -> None:
        tiling = reader.tiling
        with _coherent(file, self.file):
            if mask is not None:
                data = _merged(reader, region, region, data, mask)
            if tiling.aligned(region):
                write_plain(file, reader.offset, tiling.numbers(region), as_chunks(self.layout, data))
                return
            for number, inner, outer in tiling.pieces(region):
                base = reader.offset + number * reader.tile_nbytes
                write_box(file.write, base, tiling.tile, inner, data[outer], file.read_into)

    def _write_encoded(
        self,
        reader: IndexedChunks,
        file: Descriptor,
        sidecar: Descriptor,
        region: Region,
        data: Array,
        mask: Array | None,
    ) -> None:
        """Old bytes are never overwritten: the chunks are appended, and then the index turns to them."""
        tiling = reader.tiling
        if mask is not None or not tiling.aligned(region):
            data = _merged(reader, _enclosing(tiling, region), region, data, mask)
        numbers = tiling.numbers(region).tolist()
        stored = encode_chunks(self.layout, as_chunks(self.layout, data))
        with self._changing_metadata(file, sidecar) as block:
            start = end = max(block.end, file.size())
            entries = {}
            for number, chunk in zip(numbers, stored, strict=True):
                entries[number] = Entry(end, len(chunk))
                end += len(chunk)
            try:
                changes = list(reader.index(file.read).changes(file.read, entries))
            except IndexDamage as error:
                raise reader.damaged(numbers[0], error) from None
            file.write(start, b"".join(stored))
            redo.commit(sidecar, file, [(0, block.ending_at(end)), *changes], self._sync)

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        self._group.first(lambda: self._update_attrs(changes))

    def _update_attrs(self, changes: Mapping[str, Any]) -> None:
        """HDF5 edits a copy in memory, since a kill would leave its own edit torn."""
        with self._editing() as (file, sidecar), self._changing_metadata(file, sidecar):
            view = Overlay(file.read, file.size())
            with h5py.File(view, "r+", libver=create.LIBVER) as root:
                create.set_attrs(root["data"], changes)
            # What lies past the old end is not referred to yet, so it can be written directly.
            size, patches = file.size(), []
            for offset, data in view.changes():
                inside = max(0, size - offset)
                file.write(offset + inside, data[inside:])
                if inside:
                    patches.append((offset, data[:inside]))
            file.resize(view.size)
            redo.commit(sidecar, file, patches, self._sync)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[tuple[Descriptor, Descriptor]]:
        """The file and its sidecar, opened for this one write so that their locks exclude other threads."""
        path = self.file.path
        try:
            file = Descriptor(path, os.O_RDWR)
        except FileNotFoundError:
            self.check_current()
            raise
        except PermissionError as error:
            raise ReadOnlyError(f"cannot write {path}: {error.strerror}") from None
        with file, Descriptor(redo.sidecar_path(self.file.real_path), os.O_RDWR | os.O_CREAT) as sidecar:
            own = self.file.open()
            if not os.path.sameopenfile(file.fd, own.fd):
                self.check_current()
            with _kept_from_hdf5(file):
                yield file, sidecar
            if not file.is_at(path):  # The write must raise, not vanish with the old version.
                self.check_current()

    @contextlib.contextmanager
    def _changing_metadata(self, file: Descriptor, sidecar: Descriptor) -> Iterator[Superblock]:
        with locks.locked(sidecar, 0), _coherent(file, self.file):
            if not file.is_at(file.path):  # The sidecar belongs to whichever file has the name.
                raise ReadOnlyError(f"another job has replaced or deleted {file.path} during this write")
            redo.replay(sidecar, file, self._sync)
            block = Superblock.read(file.read)
            if not block.recognised:
                raise self._restructured()
            if file.size() < block.end:
                raise CorruptDataError(f"{file.path} is truncated, so it cannot be changed in place")
            yield block

    def _writable_reader(self, file: Descriptor) -> RawSource | IndexedChunks:
        reader = self.reader()
        if not isinstance(reader, RawSource | IndexedChunks):
            raise self._restructured()
        if reader is not self._writer:
            if not _has_our_structure(reader, self.layout, file):
                raise self._restructured()
            self._writer = reader
        if isinstance(reader, RawSource) and file.size() < reader.end:
            raise CorruptDataError(f"{file.path} is truncated, so it cannot be changed in place")
        return reader

    def _restructured(self) -> ReadOnlyError:
        return ReadOnlyError(
            f"another tool has changed the structure of {self.file.path}, so it cannot be written in place; "
            "make a writable one with ds.copy(name), or ds.copy(ds.name, overwrite=True)"
        )


def _as_requested(layout: Layout, dataset: Any, note: str) -> Layout:
    """Add what HDF5 has no place for: LZ4's level, and the chunks of a 0-d or empty dataset."""
    with contextlib.suppress(ValueError, TypeError):
        chunks, compression, level = json.loads(note)
        if not (layout.shape and layout.nbytes) and len(chunks) == len(layout.shape):
            chunks = tuple(max(1, int(length)) for length in chunks)
            layout = dataclasses.replace(layout, chunks=chunks, compression=compression)
        if (
            layout.compression == compression
            and level in codecs.CODECS.get(compression, codecs.CODECS["lz4"]).levels
        ):
            layout = dataclasses.replace(layout, compression_opts=level)
    return layout


def _has_our_structure(reader: RawSource | IndexedChunks, layout: Layout, file: Descriptor) -> bool:
    if reader.layout.shape != layout.shape or reader.tiling.tile != layout.chunks:
        return False
    if isinstance(reader, RawSource):
        return True
    if layout.compression not in codecs.CODECS or layout.compression_opts is None:
        return False
    ours = codecs.written_filters(layout.compression, layout.compression_opts, layout.dtype.itemsize)
    try:
        complete = reader.index(file.read).has_every_page(file.read)
    except IndexDamage as error:
        raise reader.damaged(0, error) from None
    return complete and [each.id for each in reader.filters] == [each.id for each in ours]


def _enclosing(tiling: Tiling, region: Region) -> Region:
    return tuple(
        slice(part.start - part.start % step, min(length, part.stop + -part.stop % step))
        for part, step, length in zip(region, tiling.tile, tiling.shape, strict=True)
    )


def _merged(reader: Source, outer: Region, region: Region, data: Array, mask: Array | None) -> Array:
    """The stored values of `outer`, with the new ones on top."""
    merged = np.empty(extent(outer), data.dtype)
    reader.read_into(outer, merged)
    np.copyto(at(merged, relative(region, outer)), data, where=True if mask is None else mask)
    return merged


def _coherent(file: Descriptor, like: File) -> contextlib.AbstractContextManager[None]:
    """NFS refreshes a host's cache when it takes a lock on the data file, and flushes it on release."""
    return locks.locked(file, 0, shared=True) if like.on_nfs else contextlib.nullcontext()


@contextlib.contextmanager
def _kept_from_hdf5(file: Descriptor) -> Iterator[None]:
    """Exclude HDF5's own writers, which on closing restore the end-of-file address that they read."""
    busy = False
    try:
        fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        busy = isinstance(error, BlockingIOError)
    try:
        block = Superblock.read(file.read)
        if busy or (block.open_for_writing and block.recognised):
            raise ReadOnlyError(
                f"{file.path} is open for writing in h5py or another HDF5 program; close it there first "
                "(if that program crashed, run 'h5clear -s' on the file)"
            )
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(file.fd, fcntl.LOCK_UN)


@contextlib.contextmanager
def metadata_at_rest(path: str, sync: bool) -> Iterator[None]:
    """Hold off changes to a file's metadata, after completing one that a killed writer left."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError, PermissionError, ReadOnlyError, locks.NoLocksError):
            sidecar = stack.enter_context(Descriptor(redo.sidecar_path(os.path.realpath(path)), os.O_RDWR))
            stack.enter_context(locks.locked(sidecar, 0))
            if redo.is_recorded(sidecar):
                with Descriptor(path, os.O_RDWR) as file, _kept_from_hdf5(file):
                    redo.replay(sidecar, file, sync)
        yield


def finish_killed_change(path: str, sync: bool) -> None:
    with contextlib.suppress(OSError), Descriptor(redo.sidecar_path(os.path.realpath(path))) as sidecar:
        if not redo.is_recorded(sidecar):
            return
    with metadata_at_rest(path, sync):
        pass
