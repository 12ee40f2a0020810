"""A published file: reading it, and changing it in place from any rank or thread."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import h5py
import numpy as np

from dosna_like import CorruptDataError, DatasetNotFoundError
from dosna_like.base.grid import Array, Mask, Region, Tiling, at, relative
from dosna_like.formats.hdf5 import codecs, create, metadata, versions
from dosna_like.formats.hdf5.checksums import Checksums, checksum
from dosna_like.formats.hdf5.fixed_array import IndexDamage
from dosna_like.formats.hdf5.library import HeldSource
from dosna_like.formats.hdf5.reader import IndexedChunks, dataset_reader, header_address
from dosna_like.formats.hdf5.source import HDF5Source
from dosna_like.formats.hdf5.structure import SUPERBLOCK_SIZE
from dosna_like.formats.hdf5.writer import batches
from dosna_like.formats.raw import RawSource
from dosna_like.formats.shared_store import Access, SharedVolume, replaced
from dosna_like.io import coherence, commits
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.files import File
from dosna_like.io.syncing import sync_if_present
from dosna_like.storage import LEVELS, Layout, Source, altered
from dosna_like_hdf5._editing import (
    Chunks,
    Edit,
    apply_part,
    check_length,
    kept_from_hdf5,
    restructured,
    write_region,
)

_C = TypeVar("_C", bound=Chunks)


class HDF5Volume(HDF5Source, SharedVolume):
    """One version of a dataset. It stays readable when another job gives its name to a new one."""

    has_scales = False

    def __init__(self, path: str, access: Access, version: str | None = None) -> None:
        self._access, self.version, self._head = access, version, b""
        self._writable: Source | None = None
        """The last result of `parse` whose structure was found to be ours."""
        super().__init__(File(path, "stored" if access.readonly else "written"), "data")
        self._state = (not isinstance(self._reader, HeldSource) and self._head) or self._state

    def __reduce__(self) -> tuple[Any, ...]:
        return HDF5Volume, (self.file.path, self._access, self.version)

    def observe(self) -> object:
        """Other ranks change the data and the index all the time; only new metadata needs parsing."""
        if not self._head:
            return self.file.signature()
        start = self.file.open().read(0, SUPERBLOCK_SIZE + len(self._head))
        # While h5py has the file open for writing, its chunks need another reader.
        return self.file.signature() if any(start[11:12]) else start[SUPERBLOCK_SIZE:]

    def parse(self) -> Source:
        with metadata.opened(self.file) as (root, view):
            version, dataset = self._check_version(root), root.get("data")
            if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual:
                raise CorruptDataError(f"{self.file.path} has lost its dataset /data")
            reader = dataset_reader(self.file, dataset, view)
            reader.layout = _as_requested(reader.layout, metadata.text_attr(root, create.LAYOUT_ATTR))
            self._checksums = Checksums.at(view.get, root.attrs.get(create.CHECKSUMS_ATTR), version)
            data = reader.offset if isinstance(reader, RawSource) else 4096
            head = view.get(0, min(4096, data, self._checksums.start or data))
            head = head[SUPERBLOCK_SIZE:].partition(b"FADB")[0].rstrip(b"\0")
            covered = header_address(dataset) < SUPERBLOCK_SIZE + len(head) and len(root) == 1
            self._head = head if covered and version.encode() in head else b""
        return reader

    def _check_version(self, root: Any) -> str:
        number, version = root.attrs.get(versions.VERSION_ATTR), metadata.text_attr(root, versions.ID_ATTR)
        if not isinstance(number, np.integer) or number < 1:
            raise CorruptDataError(f"{self.file.path} has no valid format version; dn.open may still read it")
        if number > versions.LATEST:
            raise OSError(
                f"{self.file.path} has format version {number}, but this release reads up to version "
                f"{versions.LATEST}; upgrade dosna_like"
            )
        if self.version not in (None, version):
            raise OSError(f"{self.file.path} has been replaced since this handle was made; open it again")
        self.version = version
        growing = versions.GROWING, versions.WITH_COMMITS[versions.GROWING]
        self.grows = bool(number in growing or root.attrs.get(create.GROWING_ATTR))
        return version

    def _located(self) -> metadata.Located:
        self.reader()  # It checks the version.
        return super()._located()

    def origin(self) -> str:
        return f"{self.version} {'' if self.file.remote else self.file.marks.inode}"

    def stamp(self) -> str:
        return f"{self.version}:{self.file.signature()}"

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
        reader, numbers = self.reader(), self._tiling.numbers(region)
        if not self.decodes:
            sums = self._checksums.read(self.file.open().read, numbers).tolist()
            return sum(not self._verified(reader, *each) for each in zip(numbers.tolist(), sums, strict=True))
        if isinstance(reader, IndexedChunks):
            for number in reader.tiling.numbers(region).tolist():
                _check_place(reader, number)
        return 0

    def _verified(self, reader: Source, number: int, expected: int) -> bool:
        """A writer clears a checksum before it changes the chunk, so a mismatch gets a second look."""
        if not expected or not isinstance(reader, Chunks) or (address := reader.address(number)) is None:
            return False
        file = self.file.open()
        if checksum(file.read(address, self.layout.chunk_nbytes)) != expected:
            file.renew()
            if self._checksums.any_of(file.read, np.array([number])):
                raise CorruptDataError(
                    f"chunk {self._tiling.position(number)} of {self.file.path} fails its checksum: it "
                    "is damaged, or another program has changed it"
                )
        return True

    def write(self, region: Region, data: Array, mask: Mask = None) -> None:
        self._access.check_in_place(self.file.path)
        coherence.notice_clients(self._store)
        self._clear_checksums(numbers := self._tiling.numbers(region))
        parts = list(batches(self.layout, self._tiling, region))
        for part in parts:
            with self._editing(self._to_lock(self._tiling.numbers(part) if parts[1:] else numbers)) as edit:
                edit.file.write_behind = self._access.durable
                write_region(edit, self._writer(edit.file), part, at(data, relative(part, region)), mask)
                if part is parts[-1] and not self.decodes:
                    self._written(edit.file)
            coherence.new_write()

    def _to_lock(self, numbers: Array) -> range | None:
        """The chunks to lock for a write to these, or None for all. Hosts must not write to one page."""
        margin, pool = 0, self.file.real_path.rpartition("/")[0]
        # A client may have come since the file was opened on the server.
        if not self.decodes and (self.file.remote or coherence.is_remote(pool)):
            if self.layout.growing:  # Its chunks lie in any order.
                return None
            margin = -(-coherence.PAGE // self.layout.chunk_nbytes)
        return range(numbers.item(0), numbers.item(-1) + 1 + margin)

    def _clear_checksums(self, numbers: Array) -> None:
        """They are only ever cleared, so a look without a lock can find too many, but never too few."""
        try:
            if not self._checksums.any_of(self.file.open().read, numbers):
                return
        except OSError as error:
            self._raise_explained(error, self.file.path)
        with self._editing(None) as edit:
            edit.begin()
            self._writer(edit.file)
            self._checksums.clear(edit.file, numbers, edit.sync)
            edit.count_change()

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

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        def update() -> None:
            with self._editing(None) as edit:
                edit.change_attrs(changes)

        self._access.ranks.first(update)

    @contextlib.contextmanager
    def _editing(self, chunks: range | None) -> Iterator[Edit]:
        """With these chunks locked, or else all. The name stays meanwhile."""
        if not chunks:
            coherence.notice_clients(self._store)
        sync = self._access.durable
        apply = functools.partial(apply_part, sync)
        with self._errors_named(), commits.locked(self.file.real_path, apply, sync, chunks) as side:
            if side.remote and not side.size():  # It is new, so the old one may have gone with the name.
                self._check_named()
            with self._opened(os.O_RDWR) as file, kept_from_hdf5(file) as marked:
                edit = Edit(file, side, sync, all_locked=not chunks)
                if marked and chunks:
                    with edit.metadata_locked():
                        edit.begin()
                yield edit

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except IndexDamage as error:
            raise CorruptDataError(f"cannot write to {self.file.path}: {error}") from None
        except OSError as error:
            self._raise_explained(error, self.file.path)

    def await_commit(self) -> None:
        if commits.left_for(self.file.real_path) and not self._access.readonly:
            with contextlib.suppress(OSError, DatasetNotFoundError), self._editing(None):
                pass

    def _opened(self, flags: int) -> Descriptor:
        """The file that has the name now, if it is this version."""
        path = self.file.path
        try:
            file = coherence.open_current(path, flags, through=True)
        except FileNotFoundError:
            raise DatasetNotFoundError(f"{path} has been deleted, so it cannot be written") from None
        if not self.file.is_same(file):
            raise replaced(path)
        return file

    def _writer(self, file: Descriptor) -> Chunks:
        """A reader that sees what the holders of this lock have written before."""
        self.file.open().renew()
        if not isinstance(reader := self.reader(), Chunks):
            raise restructured(file)
        return self._as_writer(reader, file)

    def _as_writer(self, reader: _C, file: Descriptor) -> _C:
        if (parsed := self._reader) is not self._writable:
            if not _has_our_structure(reader, self.layout, file):
                raise restructured(file)
            self._writable = parsed
        if isinstance(reader, RawSource):
            check_length(file, reader.end)
        return altered(reader, file=self.file.through(file)) if file.remote else reader


def _as_requested(layout: Layout, note: str) -> Layout:
    """Add what HDF5 has no place for: LZ4's level, and the chunks of a 0-d or empty dataset."""
    with contextlib.suppress(ValueError, TypeError):
        chunks, compression, level = json.loads(note)
        if not (layout.shape and layout.nbytes) and len(chunks) == len(layout.shape):
            chunks = tuple(max(1, int(length)) for length in chunks)
            layout = dataclasses.replace(layout, chunks=chunks, compression=compression)
        if layout.compression == compression and level in LEVELS.get(compression, LEVELS["lz4"]).allowed:
            layout = dataclasses.replace(layout, compression_opts=level)
    return layout


def _has_our_structure(reader: Chunks, layout: Layout, file: Descriptor) -> bool:
    if reader.tiling.tile != layout.chunks or (reader.layout.shape != layout.shape and not layout.growing):
        return False
    if isinstance(reader, RawSource):
        return True
    ours = [each.id for each in codecs.written_filters(layout)]
    is_indexed = create.is_indexed(layout) and reader.index(file.read).has_every_page(file.read)
    return is_indexed and [each.id for each in reader.filters] == ours


def _check_place(reader: IndexedChunks, number: int) -> None:
    entry = reader.find(number)
    found = entry and codecs.tagged_number(reader.file.open().read, entry[0], entry[1])
    if found not in (None, number) and reader.find(number) == entry:
        other = reader.tiling.position(found) if found < len(reader.tiling) else "of another dataset"
        raise reader.damaged(number, f"chunk {other} lies in its place")
