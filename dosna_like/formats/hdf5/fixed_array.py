"""HDF5's fixed array: a chunk index with an entry for each chunk that the dataset has room for."""

import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dosna_like.base.grid import MIB, Array, runs
from dosna_like.formats.hdf5.structure import UNDEFINED, Read, is_sound, with_checksum

_HEADER_SIZE, _PREFIX_SIZE = 28, 14
_KEPT_PAGES = 256


class IndexDamage(Exception):
    """A part of the index fails its checks: it is damaged, or is being patched this instant."""


class Entry(NamedTuple):
    address: int
    size: int
    """0 where chunks are not filtered."""
    skipped: int = 0
    """A mask of the filters that were not applied."""


def parse_entry(raw: bytes) -> Entry | None:
    """An element of a fixed or an extensible array. None if its chunk was never written."""
    if (address := int.from_bytes(raw[:8], "little")) == UNDEFINED:
        return None
    return Entry(address, int.from_bytes(raw[8:-4], "little"), int.from_bytes(raw[8:][-4:], "little"))


def read_sound(read: Read, offset: int, size: int, prefix: bytes) -> bytes:
    """A block of an index, with its checksum."""
    # The last byte of a large one comes first, so that a false size costs no allocation.
    data = read(offset, size) if size < MIB or read(offset + size - 1, 1) else b""
    if len(data) < size or not data.startswith(prefix) or not is_sound(data):
        raise IndexDamage("its page of the chunk index is damaged")
    return data


class FixedArray:
    """Lookups always go to the file, so they see what other ranks have written."""

    def __init__(self, read: Read, address: int, count: int) -> None:
        """`count` is how many entries the dataset needs."""
        header = read(address, _HEADER_SIZE)
        if header[:5] != b"FAHD\0" or len(header) != _HEADER_SIZE or not is_sound(header):
            raise IndexDamage("the header of the chunk index is damaged")
        filtered, self.width, bits, self.count, self.block = struct.unpack("<BBBQQ", header[5:24])
        is_possible = filtered <= 1 and self.width in (range(13, 21) if filtered else (8,)) and 0 < bits <= 20
        if not is_possible or not count <= self.count < 1 << 40:
            raise IndexDamage("the header of the chunk index contradicts the dataset")
        if self.block != UNDEFINED and self.block >= 1 << 62:
            raise IndexDamage("the chunk index lies outside the file")
        self.per_page = 1 << bits
        self.pages = -(-self.count // self.per_page)
        self._prefix = b"FADB\0" + struct.pack("<BQ", filtered, address)
        # With one page, the entries follow the prefix and share its checksum.
        self._bitmap_size = -(-self.pages // 8) if self.pages > 1 else 0
        self._lead = 0 if self.pages > 1 else _PREFIX_SIZE
        self._first = self.block + (_PREFIX_SIZE + self._bitmap_size + 4 if self.pages > 1 else 0)
        self._page_size = self.per_page * self.width + 4
        self._verified: dict[int, bytes] = {}

    def has_every_page(self, read: Read) -> bool:
        """HDF5 leaves out pages until it needs them; we create them all, so that we never have to add one."""
        return self.block != UNDEFINED and (self.pages == 1 or bool(self._bitmap(read)[: self.pages].all()))

    def lookup(self, read: Read, number: int) -> Entry | None:
        """Where a chunk is, or None if it was never written."""
        page, slot = divmod(number, self.per_page)
        start = self._lead + slot * self.width
        place, known = slice(start, start + self.width), self._verified.get(page)
        if not known or read(self._first + page * self._page_size + start, self.width) != known[place]:
            known = self._read_page(read, page)
        return parse_entry(known[place]) if known else None

    def changes(self, read: Read, entries: Mapping[int, Entry]) -> Iterator[tuple[int, bytes]]:
        """The (offset, bytes) that would put these entries into the index."""
        for page, numbers in itertools.groupby(sorted(entries), lambda number: number // self.per_page):
            if (old := self._read_page(read, page)) is None:
                raise IndexDamage("a page of the chunk index is missing")
            body, offset, starts = bytearray(old[:-4]), self._page_span(page)[0], []
            for number in numbers:
                starts.append(start := self._lead + number % self.per_page * self.width)
                body[start : start + self.width] = struct.pack("<3Q", *entries[number])[: self.width]
            new = with_checksum(bytes(body))
            yield offset + starts[0], new[starts[0] : starts[-1] + self.width]
            yield offset + len(body), new[-4:]

    def emptied(self) -> Iterator[tuple[int, bytes]]:
        """The (offset, bytes) of a data block without a chunk, a few pages at a time."""
        yield self.block, self._head()
        full, last = self._page(self._table(0)), self.pages - 1
        for page in range(0, last, _KEPT_PAGES):
            yield self._page_span(page)[0], full * min(_KEPT_PAGES, last - page)
        yield self._page_span(last)[0], self._page(self._table(last))

    def filled(self, numbers: Array, addresses: Array, sizes: Array) -> Iterator[tuple[int, bytes]]:
        """The (offset, bytes) of the pages that hold these chunks and no others. The numbers ascend."""
        entries = np.stack([addresses, sizes, 0 * sizes], axis=1).astype("<u8").view(np.uint8)
        for start, stop in runs(numbers // self.per_page):
            table = self._table(page := int(numbers[start]) // self.per_page)
            table[numbers[start:stop] % self.per_page] = entries[start:stop, : self.width]
            yield self._page_span(page)[0], self._page(table)

    def stored_from(self, read: Read, first: int, stop: int) -> Iterator[int]:
        """The numbers of the chunks that have a place, from the first up to the stop."""
        for page in range(first // self.per_page, min(self.pages, -(-stop // self.per_page))):
            addresses = self._table(page, self._read_page(read, page))[:, :8]
            numbers = page * self.per_page + np.flatnonzero((addresses != 0xFF).any(axis=1))
            yield from numbers[(numbers >= first) & (numbers < stop)].tolist()

    def copied(self, read: Read, address: int, count: int) -> bytes:
        """A whole index, to be written at `address`, that has these entries and room for `count`."""
        fields = self._prefix[5], self.width, self.per_page.bit_length() - 1, count, address + _HEADER_SIZE
        header = with_checksum(b"FAHD\0" + struct.pack("<BBBQQ", *fields))
        other = FixedArray(lambda *_: header, address, self.count)
        tables = [other._table(page) for page in range(other.pages)]
        for page in range(self.pages):
            tables[page][: self._entries_in(page)] = self._table(page, self._read_page(read, page))
        return b"".join([header, other._head(), *map(other._page, tables)])

    def _table(self, page: int, data: bytes | None = None) -> Array:
        """A row of bytes for each entry of a page. Without `data`, no chunk has been written."""
        if data:
            return np.frombuffer(data, np.uint8)[self._lead : -4].reshape(-1, self.width)
        table = np.zeros((self._entries_in(page), self.width), np.uint8)
        table[:, :8] = 0xFF
        return table

    def _head(self) -> bytes:
        """What comes before the pages, if all are present."""
        bitmap = np.packbits(np.ones(self.pages, bool)).tobytes()
        return with_checksum(self._prefix + bitmap) if self.pages > 1 else b""

    def _page(self, table: Array) -> bytes:
        return with_checksum(self._prefix[: self._lead] + table.tobytes())

    def _entries_in(self, page: int) -> int:
        return int(min(self.per_page, self.count - page * self.per_page))

    def _page_span(self, page: int) -> tuple[int, int]:
        return self._first + page * self._page_size, self._lead + self._entries_in(page) * self.width + 4

    def _bitmap(self, read: Read) -> Array:
        head = read_sound(read, self.block, _PREFIX_SIZE + self._bitmap_size + 4, self._prefix)
        return np.unpackbits(np.frombuffer(head[_PREFIX_SIZE:-4], np.uint8))

    def _read_page(self, read: Read, page: int) -> bytes | None:
        if self.block == UNDEFINED or (self.pages > 1 and not self._bitmap(read)[page]):
            return None
        data = read_sound(read, *self._page_span(page), self._prefix[: self._lead])
        if len(self._verified) >= _KEPT_PAGES:
            self._verified.clear()
        self._verified[page] = data
        return data
