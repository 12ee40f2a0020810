"""Ragged rows as a regular array."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like.base import host
from dosna_like.base.grid import MIB, Array, size_text

_LARGE = 64 * MIB


def padded(offsets: Sequence[Array], values: Array, length: Any, fill: Any) -> Array:
    """`offsets` has those of each level, outermost first."""
    lengths = [np.diff(each) for each in offsets]
    longest = [int(each.max(initial=0)) for each in lengths]
    sizes = _sizes(longest, length)
    shape = (len(lengths[0]), *sizes, *values.shape[1:])
    if (nbytes := math.prod(shape) * values.itemsize) > _LARGE:
        if len(sizes) > 1 and np.ndim(length) == 0 and sizes[0] > 100 * longest[0]:
            raise ValueError(
                f"pad({length}) would give the shape {shape} and take {size_text(nbytes)}, since one "
                f"length is that of the outermost level, whose longest row has {longest[0]} entries; give a "
                f"length for each level, as in pad({(*longest[:-1], length)})"
            )
        if nbytes > (free := host.host_memory()):
            raise MemoryError(f"padding to {shape} needs {size_text(nbytes)}, but {size_text(free)} are free")
    result = np.full(shape, _fill_value(fill, values), values.dtype)
    places = np.arange(shape[0])
    for starts, counts, size in zip(offsets, lengths, sizes, strict=True):
        places = (places * size - starts[:-1]).repeat(counts) + np.arange(starts[-1])
    result.reshape(shape[0] * math.prod(sizes), *values.shape[1:])[places] = values
    return result


def _sizes(longest: list[int], length: Any) -> list[int]:
    given = list(length) if np.ndim(length) else [length, *[None] * (len(longest) - 1)]
    if len(given) != len(longest):
        raise ValueError(f"length={length!r} must have an entry for each of the {len(longest)} ragged levels")
    sizes = [
        most if size is None else operator.index(size) for size, most in zip(given, longest, strict=True)
    ]
    for level, (size, most) in enumerate(zip(sizes, longest, strict=True)):
        if size < most:
            which = f" level {level}" if len(sizes) > 1 else ""
            raise ValueError(f"cannot pad{which} to length {size}, as the longest row has {most} values")
    return sizes


def _fill_value(fill: Any, values: Array) -> Any:
    """Floats may be rounded. Anything else must keep its value."""
    dtype = values.dtype
    if type(fill) is int and not fill:
        if dtype.kind == "O":
            return type(values.flat[0])() if values.size and isinstance(values.flat[0], str | bytes) else 0
        return np.zeros((), dtype)
    given = fill.item() if isinstance(fill, np.generic | np.ndarray) and dtype.kind not in "mM" else fill
    given = given.encode() if isinstance(given, str) and dtype.kind == "S" else given
    try:
        with np.errstate(over="raise", invalid="raise"):
            stored = np.array(given, dtype)
        is_rounded = dtype.kind in "fc" and isinstance(given, int | float | complex)
        if not stored.ndim and (is_rounded or dtype.kind in "OmM" or stored.item() == given):
            return stored
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise ValueError(
        f"cannot pad values of {dtype} with fill={fill!r}; choose a fill of that type, or convert the values"
    )
