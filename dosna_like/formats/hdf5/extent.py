"""The parts of a dataset's header that change as it grows: its length, its room, and its index's address."""

import struct
from typing import NamedTuple

from dosna_like._base.copying import altered
from dosna_like.formats.hdf5.structure import FIXED_ARRAY, Read, header_span, is_sound, sealed

_DATASPACE, _LAYOUT, _CONTINUATION = 1, 8, 16  # Kinds of header message.
_NUMBER = struct.Struct("<Q")


class Extent(NamedTuple):
    rows: int
    capacity: int
    """The rows for which the index has entries."""
    address: int
    """Of the index."""


class DatasetHeader:
    """A version 2 object header. A change of attributes may move its messages, so they are sought anew."""

    def __init__(self, blocks: dict[int, bytes], places: list[tuple[int, int]]) -> None:
        """`places` has the block and the offset in it of each field of the extent."""
        self._blocks, self._places = blocks, places
        self.extent = Extent(*(_NUMBER.unpack_from(blocks[block], offset)[0] for block, offset in places))

    @classmethod
    def read(cls, read: Read, address: int) -> "DatasetHeader | None":
        """None if it is being patched this instant, is damaged, or has no fixed array."""
        span = header_span(read, address)
        pending = [(address, span[0] - address, span[1] + 4 - address)] if span else []
        blocks: dict[int, bytes] = {}
        found: dict[int, list[tuple[int, int]]] = {}
        for start, position, size in pending:
            if size > 1 << 20 or start in blocks or not is_sound(block := read(start, size)):
                return None
            blocks[start] = block
            prefix = struct.Struct("<BH3x" if blocks[address][5] & 4 else "<BHx")
            while position + prefix.size <= size - 4:
                kind, length = prefix.unpack_from(block, position)
                body = position + prefix.size
                position = body + length
                if kind == _CONTINUATION:
                    offset, length = struct.unpack_from("<QQ", block, body)
                    pending.append((offset, 4, length))
                elif kind == _DATASPACE and block[body] == 2 and block[body + 2] & 1:
                    found[kind] = [(start, body + 4), (start, body + 4 + 8 * block[body + 1])]
                elif kind == _LAYOUT and block[body : body + 2] == b"\4\2":
                    after = body + 5 + block[body + 3] * block[body + 4]
                    found |= {kind: [(start, after + 2)]} if block[after] == FIXED_ARRAY else {}
        return cls(blocks, found[_DATASPACE] + found[_LAYOUT]) if len(found) == 2 else None

    def is_current(self, read: Read) -> bool:
        return all(read(start, len(block)) == block for start, block in self._blocks.items())

    def with_rows(self, rows: int) -> "tuple[DatasetHeader, int, bytes]":
        """The header at another length, and the offset and bytes of the one block that differs."""
        start, offset = self._places[0]
        old = self._blocks[start]
        block = sealed(old[:offset] + _NUMBER.pack(rows) + old[offset + _NUMBER.size : -4])
        extent = Extent(rows, *self.extent[1:])
        return altered(self, _blocks=self._blocks | {start: block}, extent=extent), start, block

    def changes(self, extent: Extent) -> list[tuple[int, bytes]]:
        """The (offset, bytes) that give it another extent. The length comes last."""
        edited: dict[int, bytearray] = {}
        for (start, offset), value, old in reversed(
            list(zip(self._places, extent, self.extent, strict=True))
        ):
            if value != old:
                _NUMBER.pack_into(
                    edited.setdefault(start, bytearray(self._blocks[start][:-4])), offset, value
                )
        return [(start, sealed(bytes(body))) for start, body in edited.items()]
