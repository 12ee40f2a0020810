"""Thrift's compact protocol, as far as the footer of a Parquet file uses it."""

import io
from collections.abc import Iterator
from typing import Any, TypeAlias

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = *range(1, 10), 12
_FIXED = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8}  # In a struct, the kind of a Boolean is its value.

Struct: TypeAlias = dict[int, tuple[int, Any]]
"""The kind and the value of each field, by number. A list is the kind of its items, and the items."""


def decode(data: bytes) -> Struct:
    found: Struct = _read(io.BytesIO(data), STRUCT)
    return found


def encode(struct: Struct) -> bytes:
    """A struct within it may be given as its bytes."""
    return b"".join(_parts(STRUCT, struct))


def _read(stream: io.BytesIO, kind: int) -> Any:
    if kind in _FIXED:
        return stream.read(_FIXED[kind])
    if kind == BINARY:
        return stream.read(_read_varint(stream))
    if kind == LIST:
        count, inner = divmod(stream.read(1)[0], 16)
        return inner, [_read(stream, inner) for _ in range(count if count < 15 else _read_varint(stream))]
    if kind != STRUCT:
        return (zigzag := _read_varint(stream)) >> 1 ^ -(zigzag & 1)
    fields, number = {}, 0
    while head := stream.read(1)[0]:
        step, inner = divmod(head, 16)
        number = number + step if step else _read(stream, I16)
        fields[number] = inner, None if inner in (TRUE, FALSE) else _read(stream, inner)
    return fields


def _read_varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) > 127:
        value, shift = value | (byte - 128) << shift, shift + 7
    return value | byte << shift


def _parts(kind: int, value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield _varint(len(value)) + value if kind == BINARY else value
    elif kind == LIST:
        inner, items = value
        yield bytes([min(len(items), 15) << 4 | inner]) + (_varint(len(items)) if len(items) >= 15 else b"")
        for item in items:
            yield from _parts(inner, item)
    elif kind == STRUCT:
        before = 0
        for number, (inner, own) in sorted(value.items()):
            yield (
                bytes([(number - before) << 4 | inner])
                if number - before < 16
                else bytes([inner]) + _varint(2 * number)
            )
            yield from () if own is None else _parts(inner, own)
            before = number
        yield b"\0"
    else:
        yield _varint(value << 1 ^ value >> 63)


def _varint(value: int) -> bytes:
    found = bytearray()
    while value > 127:
        found.append(value & 127 | 128)
        value >>= 7
    return bytes([*found, value])
