"""A published file: reading it, and changing it in place from any rank or thread."""

import contextlib
import dataclasses
import errno
import functools
import json
import math
import mmap
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import h5py
import numpy as np

from dosna_like._base.compression import LEVELS
from dosna_like._base.copying import altered
from dosna_like._base.errors import CorruptDataError, DatasetNotFoundError, ReadOnlyError
from dosna_like._base.geometry import Geometry
from dosna_like._base.grid import (
    KIB,
    MIB,
    Array,
    Mask,
    Region,
    Tiling,
    at,
    copy_masked,
    enclosing,
    extent,
    relative,
)
from dosna_like._base.spans import write_box
from dosna_like._comm import ALONE, Group
from dosna_like._graph.locating import stored_geometry
from dosna_like.formats.folder_store import check_in_place
from dosna_like.formats.hdf5 import codecs, create, metadata, placing, redo
from dosna_like.formats.hdf5.checksums import Checksums, checksum
from dosna_like.formats.hdf5.fixed_array import Entry, FixedArray, IndexDamage
from dosna_like.formats.hdf5.held import HeldSource
from dosna_like.formats.hdf5.reader import IndexedChunks, dataset_reader, header_address
from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE, Superblock
from dosna_like.formats.hdf5.writer import as_chunks, batches, encode_chunks, write_plain
from dosna_like.formats.raw import RawSource
from dosna_like.formats.watched import FileSource
from dosna_like.io import coherence, locks, sidecar
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File, Kind
from dosna_like.io.syncing import Unflushed, sync_if_present
from dosna_like.storage import Layout, Source, Volume
from dosna_like_hdf5._editing import change_attrs, kept_from_hdf5, left_open
from dosna_like_hdf5._space import Space, handed_on

_Reader: TypeAlias = RawSource | IndexedChunks
_R = TypeVar("_R", bound=_Reader)
_FEW_WRITES = 8  # Each write to a server waits for its disk, so more chunks than this are appended in one.


class Access(NamedTuple):
    """How a cluster uses its datasets."""

    group: Group = ALONE
    kind: Kind = "stored"
    sync: bool | None = False
    unsafe: str = ""
    """Why the mount cannot make writes in place safe, if so."""
    unflushed: Unflushed = Unflushed()

    @property
    def durable(self) -> bool:
        """Whether a power cut must damage nothing."""
        return self.sync is not False


class HDF5Volume(FileSource, Volume):
    """One version of a dataset. It stays readable when another job gives its name to a new one."""

    def __init__(self, path: str, access: Access = Access(), version: str | None = None) -> None:  # noqa: B008
        self._access, self._version = access, version
        self._head = b""
        self._writer: Source | None = None
        self.grows, self._checksums = False, Checksums()
        super().__init__(File(path, access.kind))
        self._state = (not isinstance(self._reader, HeldSource) and self._head) or self._state

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.file.path, self._access.kind, self._version)

    def observe(self) -> object:
        """Other ranks change the data and the index all the time; only new metadata needs parsing."""
        if not self._head:
            return self.file.signature()
        start = self.file.open().read(0, SUPERBLOCK_SIZE + len(self._head))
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
            self._checksums = Checksums.at(
                view.get, root.attrs.get(create.CHECKSUMS_ATTR), str(self._version)
            )
            data = reader.offset if isinstance(reader, RawSource) else 4096
            head = view.get(0, min(4096, data, self._checksums.start or data))
            head = head[SUPERBLOCK_SIZE:].partition(b"FADB")[0].rstrip(b"\0")
            covered = header_address(dataset) < SUPERBLOCK_SIZE + len(head) and len(root) == 1
            self._head = head if covered and str(self._version).encode() in head else b""
        return reader

    def _check_version(self, root: Any) -> None:
        number, version = root.attrs.get(create.VERSION_ATTR), metadata.text_attr(root, create.ID_ATTR)
        if not isinstance(number, np.integer) or number < 1:
            raise CorruptDataError(f"{self.file.path} has no valid format version; dn.open may still read it")
        if number > create.CHECKED_VERSION:
            raise OSError(
                f"{self.file.path} has format version {number}, but this release reads up to version "
                f"{create.CHECKED_VERSION}; upgrade dosna_like"
            )
        if self._version not in (None, version):
            raise OSError(f"{self.file.path} has been replaced since this handle was made; open it again")
        self._version = version
        self.grows = bool(number == create.GROWING_VERSION or root.attrs.get(create.GROWING_ATTR))

    def attrs(self) -> dict[str, Any]:
        self.reader()
        with metadata.located(self.file, "data") as (_, dataset, _):
            return metadata.read_attrs(dataset)

    def attr(self, name: str) -> Any:
        self.reader()
        with metadata.located(self.file, "data") as (_, dataset, _):
            found = metadata.read_attrs(dataset, name)
        return found[name]

    def geometry(self) -> Geometry | None:
        return stored_geometry(self)

    def origin(self) -> str:
        return f"{self._version} {'' if self.file.remote else self.file.marks.inode}"

    def stamp(self) -> str:
        return f"{self._version}:{self.file.signature()}"

    def check_current(self) -> None:
        self._check_named()
        with self._opened(os.O_RDONLY):
            self.file.open().renew()
            self.reader()

    def _check_named(self) -> None:
        """A client can still open a file by the name that another host has renamed it from."""
        if self.file.remote and not coherence.exists(self.file.path):
            raise DatasetNotFoundError(f"{self.file.path} has been deleted, so it cannot be written")

    def check_stored(self, region: Region) -> int:
        reader = self.reader()
        if not self.decodes:
            return self._check_plain(reader, region)
        for number in reader.tiling.numbers(region).tolist() if isinstance(reader, IndexedChunks) else ():
            assert isinstance(reader, IndexedChunks)
            entry = reader.find(number)
            found = entry and placing.tagged_number(self.file.open().read, entry[0], entry[1])
            if found not in (None, number) and reader.find(number) == entry:
                other = reader.tiling.position(found) if found < len(reader.tiling) else "of another dataset"
                raise reader.damaged(number, f"chunk {other} lies in its place")
        return 0

    def _check_plain(self, reader: Source, region: Region) -> int:
        """A writer clears a checksum before it changes the chunk, so a mismatch gets a second look."""
        file, numbers, size = self.file.open(), self._tiling.numbers(region), self.layout.chunk_nbytes
        sums, checked = self._checksums.read(file.read, numbers), 0
        for number, expected in zip(numbers[sums != 0].tolist(), sums[sums != 0].tolist(), strict=True):
            if isinstance(reader, RawSource):
                address = reader.offset + number * size
            elif isinstance(reader, IndexedChunks) and (entry := reader.find(number)):
                address = entry[0]
            else:
                continue
            checked += 1
            if checksum(file.read(address, size)) != expected:
                file.renew()
                if self._checksums.any_within(file.read, range(number, number + 1)):
                    raise CorruptDataError(
                        f"chunk {self._tiling.position(number)} of {self.file.path} fails its checksum: it "
                        "is damaged, or another program has changed it"
                    )
        return len(numbers) - checked

    def write(self, region: Region, data: Array) -> None:
        self._write(region, data, None)

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self._write(region, data, mask)

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        self._write(region, data, list(names))

    def _locked_for(self, chunks: range) -> range | None:
        """The chunks to lock for a write to these, or None for all."""
        return chunks

    def _write(self, region: Region, data: Array, mask: Mask) -> None:
        check_in_place(self.file.path, self._access.unsafe)
        layout, tiling = self.layout, self._tiling
        coherence.notice_clients(self._store)
        # The lock on uncompressed chunks also covers those that share a page with the last of them.
        margin = -(-coherence.PAGE // layout.chunk_nbytes) * (self._is_shared and not self.decodes)
        parts = list(batches(layout, tiling, region))
        for part in parts:
            pieces, values = tiling.pieces(part), at(data, relative(part, region))
            chunks = range(pieces[0][0], pieces[-1][0] + 1)
            if part is parts[0]:
                self._clear_checksums(region, chunks if len(parts) == 1 else range(chunks.start, len(tiling)))
            with self._editing(self._locked_for(range(chunks.start, chunks.stop + margin))) as files:
                reader = self._writable_reader(files[0])
                files[0].write_behind = self._access.durable
                if isinstance(reader, IndexedChunks):
                    self._write_encoded(reader, *files, part, values, mask)
                else:
                    self._write_plain(reader, *files, part, values, mask)
                if part is parts[-1] and not self.decodes:
                    self._written(files[0])
            coherence.new_write()

    def _clear_checksums(self, region: Region, within: range) -> None:
        """They are only ever cleared, so a look without a lock can find too many, but never too few."""
        try:
            read = self.file.open().read
            found = self._checksums.any_within(read, within)
            if not found or not self._checksums.read(read, numbers := self._tiling.numbers(region)).any():
                return
        except OSError as error:
            if error.errno in coherence.GONE:  # An NFS server frees a file that another host has replaced.
                self.check_current()
            raise
        with self._editing(None) as (file, side):
            file.renew(side)
            self._superblock(file, side)
            self._writable_reader(file)
            self._checksums.clear(file, numbers, self._access.durable)
            coherence.count_change(side)

    def _written(self, file: Descriptor) -> None:
        """After a change that needs no order on the disk. A server has it there already."""
        if self._access.sync:
            file.sync()
        elif self._access.durable and not file.remote:
            self._access.unflushed.add(file.path, functools.partial(sync_if_present, file.path))

    @functools.cached_property
    def _tiling(self) -> Tiling:
        return Tiling(self.layout.shape, self.layout.chunks)

    @property
    def _store(self) -> str:
        return self.file.real_path.rsplit("/", 2)[0]

    @property
    def _is_shared(self) -> bool:
        """A client may have come since the file was opened on the server."""
        return self.file.remote or coherence.is_remote(self.file.real_path.rpartition("/")[0])

    def _write_plain(
        self,
        reader: RawSource,
        file: Descriptor,
        side: Descriptor,
        region: Region,
        data: Array,
        mask: Mask,
    ) -> None:
        tiling = reader.tiling
        if mask is not None:
            data = merged(reader, region, region, data, mask)
        if tiling.aligned(region):
            write_plain(file, reader.offset, tiling.numbers(region), as_chunks(self.layout, data))
        else:
            gap = MIB if file.remote else 16 * KIB  # Each remote write waits for the server's disk.
            for number, inner, outer in tiling.pieces(region):
                base = reader.offset + number * reader.tile_nbytes
                write_box(file.write, base, tiling.tile, inner, data[outer], file.read_into, gap)
        if file.remote:
            with locks.locked(side, 0):
                coherence.count_change(side)

    def _write_encoded(
        self,
        reader: IndexedChunks,
        file: Descriptor,
        side: Descriptor,
        region: Region,
        data: Array,
        mask: Mask,
    ) -> None:
        """A chunk's bytes are never overwritten: a new copy is stored, and then the index turns to it."""
        tiling, unfinished = reader.tiling, set()
        if mask is not None or not tiling.aligned(region):
            unfinished = {
                number
                for number, inner, _ in tiling.pieces(region)
                if tuple(part.stop for part in inner) != extent(tiling[number])
            }
            data = merged(reader, enclosing(region, tiling.tile, tiling.shape), region, data, mask)
        numbers = tiling.numbers(region)
        stored = encode_chunks(self.layout, numbers, as_chunks(self.layout, data))
        with contextlib.nullcontext() if sidecar.holds_all(self.file.real_path) else locks.locked(side, 0):
            file.renew(side)
            block = self._superblock(file, side)
            end = max(block.end, file.size())
            self._put(self._index_of(reader, file), file, side, block, end, [(numbers, stored)], unfinished)

    def _index_of(self, reader: IndexedChunks, file: Descriptor) -> FixedArray:
        try:
            return reader.index(file.read)
        except IndexDamage as error:
            raise reader.damaged(0, error) from None

    def _put(
        self,
        index: FixedArray,
        file: Descriptor,
        side: Descriptor,
        block: Superblock,
        end: int,
        chunks: Iterable[tuple[Array, list[Any]]],
        unfinished: Container[int],
        then: Sequence[tuple[int, bytes]] = (),
        reserved: Sequence[int] = (),
    ) -> None:
        """Store numbered chunks, and commit them with further changes. The caller holds the metadata lock.

        Writes have not yet reached the last cell of the chunks that are `unfinished`. The uncompressed chunks
        that are `reserved` get places too, with nothing written to them.
        """
        with handed_on(file, side) as space:
            entries, replaced, end = self._stored(index, file, space, end, chunks, unfinished)
            if reserved:
                size = self.layout.chunk_nbytes
                # The page cache holds a file in larger pieces, and so works faster, when writes are aligned.
                start = end + -end % max(mmap.PAGESIZE, math.gcd(size, 2 * MIB))
                entries |= {number: Entry(start + n * size, size) for n, number in enumerate(reserved)}
                file.resize(end := start + len(reserved) * size)
                if not file.remote:
                    with contextlib.suppress(OSError, AttributeError):  # It only makes the writes faster.
                        os.posix_fallocate(file.fd, start, end - start)
            self._commit_entries(index, file, side, block.ending_at(end), entries, then)
            space.free(replaced if self.decodes else [])

    def _stored(
        self,
        index: FixedArray,
        file: Descriptor,
        space: Space,
        end: int,
        chunks: Iterable[tuple[Array, list[Any]]],
        unfinished: Container[int],
    ) -> tuple[dict[int, Entry], list[Entry], int]:
        """Gives the entries of the chunks, those that they replace, and the file's new end."""
        entries: dict[int, Entry] = {}
        replaced: list[Entry] = []
        for numbers, stored in chunks:
            olds = [self._entry(index, file, number) for number in numbers.tolist()]  # Damage shows first.
            replaced += filter(None, olds)
            reuse = not file.remote or len(stored) <= _FEW_WRITES
            start, appended = end, []
            for number, old, chunk in zip(numbers.tolist(), olds, stored, strict=True):
                address, before, end = end, end, end + len(chunk)
                if self.decodes:
                    address, end = space.take(len(chunk), old, number not in unfinished, before, reuse)
                elif old:
                    address, end = old.address, before
                entries[number] = Entry(address, len(chunk))
                if address == before:
                    appended += [chunk, bytes(end - before - len(chunk))]
                    continue
                file.write(address, chunk)
                if end > before:
                    file.write(start, *appended)
                    file.resize(end)
                    start, appended = end, []
            file.write(start, *appended)
        return entries, replaced, end

    def _commit_entries(
        self,
        index: FixedArray,
        file: Descriptor,
        side: Descriptor,
        superblock: bytes,
        entries: Mapping[int, Entry],
        then: Sequence[tuple[int, bytes]] = (),
    ) -> None:
        try:
            changes = list(index.changes(file.read, entries))
        except IndexDamage as error:
            raise CorruptDataError(f"cannot write to {file.path}: {error}") from None
        redo.commit(side, file, [(0, superblock), *changes, *then], self._access.durable)

    def _entry(self, index: FixedArray, file: Descriptor, number: int) -> Entry | None:
        try:
            return index.lookup(file.read, number)
        except IndexDamage as error:
            position = tuple(map(int, np.unravel_index(number, (index.count, *self._tiling.grid[1:]))))
            raise CorruptDataError(f"cannot write chunk {position} of {file.path}: {error}") from None

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        def update() -> None:
            with self._editing(None) as (file, side):
                self._superblock(file, side)
                with handed_on(file, side):
                    change_attrs(file, side, changes, self._access.durable)

        self._access.group.first(update)

    @contextlib.contextmanager
    def _editing(self, chunks: range | None) -> Iterator[tuple[Descriptor, Descriptor]]:
        """The file and its sidecar, with these chunks locked, or else all. The name stays meanwhile."""
        path, file = self.file.real_path, None
        if not chunks:
            coherence.notice_clients(self._store)
        try:
            with sidecar.chunks_locked(path, chunks) if chunks else sidecar.all_locked(path) as side:
                if side.remote and not side.size():  # It is new, so the old one may have gone with the name.
                    self._check_named()
                with self._opened(os.O_RDWR) as file, kept_from_hdf5(file) as marked:
                    if marked and chunks:
                        with locks.locked(side, 0):
                            file.renew(side)
                            self._superblock(file, side)
                    yield file, side
        except OSError as error:
            if file is None and error.errno in coherence.GONE:
                self.check_current()
            if file is None and error.errno in (errno.EACCES, errno.EPERM):
                raise ReadOnlyError(f"cannot write {self.file.path}: {error.strerror}") from None
            raise

    def _opened(self, flags: int) -> Descriptor:
        """The file that has the name now, if it is this version."""
        path = self.file.path
        try:
            file = coherence.open_current(path, flags, through=True)
        except FileNotFoundError:
            raise DatasetNotFoundError(f"{path} has been deleted, so it cannot be written") from None
        if not self.file.is_same(file):
            raise ReadOnlyError(
                f"another job has replaced {path}, and this handle shows the old version; "
                "take a new handle from the pool to write"
            )
        return file

    def _superblock(self, file: Descriptor, side: Descriptor) -> Superblock:
        """With a killed writer's change completed. The caller holds the lock for metadata."""
        redo.replay(side, file, self._access.durable)
        block = Superblock.read(file.read)
        if not block.recognised:
            raise self._restructured()
        if block.open_for_writing:
            raise left_open(file)
        if file.size() < block.end:
            raise CorruptDataError(f"{file.path} is truncated, so it cannot be changed in place")
        return block

    def _writable_reader(self, file: Descriptor) -> _Reader:
        """It sees what the holders of this lock have written before."""
        self.file.open().renew()
        reader = self.reader()
        if not isinstance(reader, RawSource | IndexedChunks):
            raise self._restructured()
        if reader is not self._writer:
            if not _has_our_structure(reader, self.layout, file):
                raise self._restructured()
            self._writer = reader
        if isinstance(reader, RawSource) and file.size() < reader.end:
            raise CorruptDataError(f"{file.path} is truncated, so it cannot be changed in place")
        return self._as_writer(reader, file)

    def _as_writer(self, reader: _R, file: Descriptor) -> _R:
        return altered(reader, file=self.file.through(file)) if file.remote else reader

    def _restructured(self) -> ReadOnlyError:
        return ReadOnlyError(
            f"another tool has changed the structure of {self.file.path}, so it cannot be written in place; "
            "make a writable one with ds.copy(name), or ds.copy(ds.name, overwrite=True)"
        )


def _unpickled(path: str, kind: Kind, version: str | None) -> HDF5Volume:
    return HDF5Volume(path, Access(kind=kind), version)


def _as_requested(layout: Layout, dataset: Any, note: str) -> Layout:
    """Add what HDF5 has no place for: LZ4's level, and the chunks of a 0-d or empty dataset."""
    with contextlib.suppress(ValueError, TypeError):
        chunks, compression, level = json.loads(note)
        if not (layout.shape and layout.nbytes) and len(chunks) == len(layout.shape):
            chunks = tuple(max(1, int(length)) for length in chunks)
            layout = dataclasses.replace(layout, chunks=chunks, compression=compression)
        if layout.compression == compression and level in LEVELS.get(compression, LEVELS["lz4"]).allowed:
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


def merged(reader: Source, outer: Region, region: Region, data: Array, mask: Mask) -> Array:
    """The stored values of `outer`, with the new ones on top."""
    values = np.empty(extent(outer), data.dtype)
    reader.read_into(outer, values)
    copy_masked(at(values, relative(region, outer)), data, mask)
    return values
