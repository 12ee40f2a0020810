"""Ordering and numbering the rows of a block by their keys.

Keys become unsigned integers of the same order, since NumPy sorts those five times as fast as Arrow sorts
anything. Missing keys, whether null, NaN or NaT, are equal to each other and come last.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dosna_like._table.formats import arrow
from dosna_like._table.ragged import Ragged, Values, kind_of
from dosna_like.base.errors import require
from dosna_like.base.grid import Array

_SIGN = np.uint64(1 << 63)


class Key(NamedTuple):
    name: str
    descending: bool = False


class _Digit(NamedTuple):
    codes: Array
    width: int
    """In bits."""


def check_key(what: str, empty: Values) -> None:
    if isinstance(empty, Ragged) or empty.ndim > 1 or empty.dtype.kind in "cV":
        raise TypeError(
            f"a key needs one number, time or text in each row, but {what!r} is {kind_of(empty)}; "
            f"use an expression such as max({what}) or {what}[0]"
        )


def order_of(table: Any, keys: Sequence[Key]) -> Array:
    """The rows in a stable order."""
    return _ordered(_digits(table, keys), len(table))


def stable_order(numbers: Array, count: int) -> Array:
    """As `argsort`, for integers from 0 to below `count`."""
    return _ordered([_Digit(numbers.astype(np.uint64), count.bit_length())], len(numbers))


def numbered(table: Any, keys: Sequence[Key]) -> tuple[Array, Array]:
    """For each row the place of its key among the distinct ones, and for each of those its first row."""
    digits, length = _digits(table, keys), len(table)
    if 1 << sum(digit.width for digit in digits) <= 4 * length:  # No need to sort.
        codes = _packed(None if digits else np.zeros(length, np.uint64), digits, 64, None)[0].view(np.int64)
        firsts = np.full(codes.max() + 1, length)
        np.minimum.at(firsts, codes, np.arange(length))
        return (np.cumsum(used := firsts < length) - 1).take(codes), firsts[used]
    order, numbers, is_first = _ordered(digits, length), np.empty(length, np.int64), np.arange(length) == 0
    for codes in (digit.codes.take(order) for digit in digits):
        is_first[1:] |= codes[1:] != codes[:-1]
    numbers[order] = is_first.cumsum() - 1
    return numbers, order[is_first]


def _digits(table: Any, keys: Sequence[Key]) -> list[_Digit]:
    """The most significant first."""
    found = (digit for key in keys for digit in _of_column(arrow.contiguous(table[key.name]), key.descending))
    return [digit for digit in found if digit.width] if len(table) else []


def _of_column(array: Any, descending: bool) -> Iterator[_Digit]:
    codes, missing = _codes(array)
    if descending:
        np.invert(codes, out=codes)
    if missing is not None and missing.any():
        yield _Digit(missing.astype(np.uint64), 1)
        codes[missing] = codes[missing.argmin()]
    codes -= codes.min()
    yield _Digit(codes, int(codes.max()).bit_length())


def _codes(array: Any) -> tuple[Array, Array | None]:
    """A new array, and where it stands for nothing."""
    pa = arrow.pyarrow()
    if arrow.is_text(array.type):
        coded, compute = array.dictionary_encode(), require("pyarrow.compute", "sorting text", extra=None)
        places = np.zeros(len(coded.dictionary) + 1, np.uint64)
        places[compute.sort_indices(coded.dictionary).to_numpy()] = np.arange(len(coded.dictionary))
        codes = places.take(coded.indices.fill_null(0).to_numpy())
    elif pa.types.is_floating(array.type):
        floats = np.add(array.to_numpy(zero_copy_only=False), 0.0, dtype=np.float64)  # No more -0.0.
        missing, codes = np.isnan(floats), floats.view(np.uint64)
        codes ^= (floats.view(np.int64) >> 63).view(np.uint64) | _SIGN
        return codes, missing
    else:
        values = np.asarray(arrow.from_arrow("a key", array))
        codes = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64).view(np.uint64)
        codes ^= np.uint64(0) if values.dtype.kind == "u" else _SIGN
    return codes, array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def _packed(packed: Any, digits: list[_Digit], room: int, rows: Array | None) -> tuple[Array, list[_Digit]]:
    """Append as many leading bits of some rows as there is room for. Also gives the digits that are left.

    The first bits, which are those of all rows, begin a new array.
    """
    left = []
    for codes, width in digits:
        if taken := min(width, room):
            bits = (codes if rows is None else codes[rows]) >> np.uint64(width - taken)
            if packed is None:
                packed = bits
            else:
                packed <<= np.uint64(taken)
                packed |= bits & np.uint64((1 << taken) - 1)
        room -= taken
        left += [_Digit(codes, width - taken)] if taken < width else []
    return packed, left


def _ordered(digits: list[_Digit], length: int) -> Array:
    """Each row's place follows its leading bits in one number, which makes the fastest sort a stable one.

    Rows that tie in those bits are then sorted by the next.
    """
    order, tied, ties = np.arange(length), None, None
    while digits and (count := length if tied is None else len(tied)):
        low, high = (count - 1).bit_length(), 0 if ties is None else int(ties[-1]).bit_length()
        packed, digits = _packed(ties, digits, 64 - low - high, None if tied is None else order[tied])
        packed <<= np.uint64(low)
        packed |= (order if tied is None else np.arange(count)).view(np.uint64)
        if not (packed[1:] > packed[:-1]).all():
            packed.sort()
            places = (packed & np.uint64((1 << low) - 1)).view(np.int64)
            if tied is None:
                order = places
            else:
                order[tied] = order[tied].take(places)
        if digits:
            packed >>= np.uint64(low)
            follows = np.concatenate([[False], packed[1:] == packed[:-1], [False]])
            still = np.flatnonzero(follows[:-1] | follows[1:])
            tied, ties = still if tied is None else tied[still], np.cumsum(~follows[still], dtype=np.uint64)
    return order
