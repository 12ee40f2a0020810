"""HDF5's fixed array: a chunk index with an entry for each chunk that the dataset has room for."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dosna_like._base.grid import Array, runs
from dosna_like.formats.hdf5.structure import UNDEFINED, Read, is_sound, sealed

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


class FixedArray:
    """Lookups always go to the file, so they see what other ranks have written."""

    def __init__(self, read: Read, address: int, count: int) -> None:
        """`count` is how many entries the dataset needs."""
        header = read(address, _HEADER_SIZE)
        if header[:5] != b"FAHD\0" or len(header) != _HEADER_SIZE or not is_sound(header):
            raise IndexDamage("the header of the chunk index is damaged")
        filtered, self.width, bits, self.count, self.block = struct.unpack("<BBBQQ", header[5:24])
        widths = range(13, 21) if filtered else (8,)
        if (
            filtered > 1
            or self.width not in widths
            or not 0 < bits <= 20
            or not count <= self.count < 1 << 40
        ):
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
        if self.block == UNDEFINED or self.pages == 1:
            return bool(self.block != UNDEFINED)
        return bool(self._bitmap(read)[: self.pages].all())

    def lookup(self, read: Read, number: int) -> Entry | None:
        """Where a chunk is, or None if it was never written."""
        page, slot = divmod(number, self.per_page)
        start = self._lead + slot * self.width
        known = self._verified.get(page)
        raw = known and read(self._first + page * self._page_size + start, self.width)
        if not known or raw != known[start : start + self.width]:
            known = self._read_page(read, page)
            if known is None:
                return None
            raw = known[start : start + self.width]
        assert raw
        address = int.from_bytes(raw[:8], "little")
        if address == UNDEFINED:
            return None
        if self.width == 8:
            return Entry(address, 0)
        return Entry(address, int.from_bytes(raw[8:-4], "little"), int.from_bytes(raw[-4:], "little"))

    def changes(self, read: Read, entries: Mapping[int, Entry]) -> Iterator[tuple[int, bytes]]:
        """The (offset, bytes) that would put these entries into the index."""
        by_page: dict[int, list[int]] = defaultdict(list)
        for number in sorted(entries):
            by_page[number // self.per_page].append(number)
        for page, numbers in by_page.items():
            old = self._read_page(read, page)
            if old is None:
                raise IndexDamage("a page of the chunk index is missing")
            body, (offset, _) = bytearray(old[:-4]), self._page_span(page)
            starts = [self._lead + number % self.per_page * self.width for number in numbers]
            for number, start in zip(numbers, starts, strict=True):
                address, size = entries[number].address, entries[number].size * (self.width > 8)
                body[start : start + self.width] = struct.pack("<Q", address) + size.to_bytes(
                    self.width - 8, "little"
                )
            new = sealed(bytes(body))
            yield offset + starts[0], new[starts[0] : starts[-1] + self.width]
            yield offset + len(body), new[-4:]

    def emptied(self) -> Iterator[tuple[int, bytes]]:
        """The (offset, bytes) of a data block without a chunk, a few pages at a time."""
        if self.pages > 1:
            yield self.block, sealed(self._prefix + np.packbits(np.ones(self.pages, bool)).tobytes())
        full = self._page(self._table(self.per_page))
        for page in range(0, self.pages - 1, _KEPT_PAGES):
            yield self._page_span(page)[0], full * min(_KEPT_PAGES, self.pages - 1 - page)
        yield self._page_span(self.pages - 1)[0], self._page(self._table(self._entries_in(self.pages - 1)))

    def filled(self, numbers: Array, addresses: Array, sizes: Array) -> Iterator[tuple[int, bytes]]:
        """The (offset, bytes) of the pages that hold these chunks and no others. The numbers ascend."""
        for start, stop in runs(numbers // self.per_page):
            page, slots = int(numbers[start]) // self.per_page, numbers[start:stop] % self.per_page
            table = self._table(self._entries_in(page))
            table[slots, :8] = addresses[start:stop].astype("<u8").view(np.uint8).reshape(-1, 8)
            if self.width > 8:
                lengths = sizes[start:stop].astype("<u8").view(np.uint8).reshape(-1, 8)
                table[slots, 8:-4] = lengths[:, : self.width - 12]
            yield self._page_span(page)[0], self._page(table)

    def stored_from(self, read: Read, first: int) -> Iterator[int]:
        """The numbers of the chunks that have a place, from this one on."""
        for page in range(first // self.per_page, self.pages):
            if found := self._read_page(read, page):
                addresses = np.ndarray(self._entries_in(page), "<u8", found, self._lead, (self.width,))
                numbers = page * self.per_page + np.flatnonzero(addresses != UNDEFINED)
                yield from numbers[numbers >= first].tolist()

    def copied(self, read: Read, address: int, count: int, kept: int) -> bytes:
        """A whole index of `count` entries, to be written at `address`, with the first `kept` of these."""
        fields = self._prefix[5], self.width, self.per_page.bit_length() - 1, count, address + _HEADER_SIZE
        header = sealed(b"FAHD\0" + struct.pack("<BBBQQ", *fields))
        table = self._table(count)
        for first in range(0, kept, self.per_page):
            if page := self._read_page(read, first // self.per_page):
                entries = np.frombuffer(page[self._lead : -4], np.uint8).reshape(-1, self.width)[
                    : kept - first
                ]
                table[first : first + len(entries)] = entries
        return header + FixedArray(lambda *_: header, address, count)._block_of(table)

    def _block_of(self, table: Array) -> bytes:
        if self.pages == 1:
            return sealed(self._prefix + table.tobytes())
        bitmap = np.packbits(np.ones(self.pages, bool)).tobytes()
        pages = (
            table[start : start + self.per_page].tobytes() for start in range(0, self.count, self.per_page)
        )
        return b"".join(map(sealed, [self._prefix + bitmap, *pages]))

    def _table(self, count: int) -> Array:
        """The entries of chunks that were never written."""
        table = np.zeros((count, self.width), np.uint8)
        table[:, :8] = 0xFF
        return table

    def _page(self, table: Array) -> bytes:
        return sealed(self._prefix[: self._lead] + table.tobytes())

    def _entries_in(self, page: int) -> int:
        return int(min(self.per_page, self.count - page * self.per_page))

    def _page_span(self, page: int) -> tuple[int, int]:
        return self._first + page * self._page_size, self._lead + self._entries_in(page) * self.width + 4

    def _bitmap(self, read: Read) -> Array:
        head = self._read_sound(read, self.block, _PREFIX_SIZE + self._bitmap_size + 4, self._prefix)
        return np.unpackbits(np.frombuffer(head[_PREFIX_SIZE:-4], np.uint8))

    def _read_page(self, read: Read, page: int) -> bytes | None:
        if self.block == UNDEFINED or (self.pages > 1 and not self._bitmap(read)[page]):
            return None
        data = self._read_sound(read, *self._page_span(page), self._prefix[: self._lead])
        if len(self._verified) >= _KEPT_PAGES:
            self._verified.clear()
        self._verified[page] = data
        return data

    @staticmethod
    def _read_sound(read: Read, offset: int, size: int, prefix: bytes) -> bytes:
        # The last byte comes first, so that a false size costs no allocation.
        data = read(offset, size) if read(offset + size - 1, 1) else b""
        if not data.startswith(prefix) or not is_sound(data):
            raise IndexDamage("its page of the chunk index is damaged")
        return data
