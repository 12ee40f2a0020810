"""Layouts for arrays that were described by someone else."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import Shape, clip, default_chunks, size_text
from dosna_like.storage import Layout

LARGEST_CHUNK = (1 << 32) - 1  # What HDF5 1.10 can store.


def found_layout(
    name: str,
    shape: Sequence[int],
    dtype: Any,
    chunks: Sequence[int] | None = None,
    fillvalue: Any = None,
    compression: str | None = None,
    level: int | None = None,
) -> Layout:
    """A layout from a file's header, which is refused if it claims what cannot be."""
    shape, dtype = tuple(int(length) for length in shape), np.dtype(dtype)
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize >= 1 << 62 or not dtype.itemsize:
        raise CorruptDataError(f"{name} claims an impossible array: shape {shape} of {dtype}")
    if chunks is None:
        chunks = default_chunks(shape, dtype.itemsize)
    elif len(chunks) != len(shape) or min(chunks, default=1) < 1:
        raise CorruptDataError(f"{name} claims chunks of {tuple(chunks)} for shape {shape}")
    fill = np.zeros((), dtype)
    if fillvalue is not None:
        fill[()] = fillvalue
    return Layout(shape, dtype, clip([int(n) for n in chunks], shape), fill[()], compression, level)


def check_chunk_size(name: str, tile: Sequence[int], itemsize: int) -> None:
    nbytes = math.prod(map(int, tile)) * itemsize
    if nbytes > LARGEST_CHUNK:
        raise CorruptDataError(f"{name} claims chunks of {size_text(nbytes)}; the limit is 4 GiB")


def check_stored(name: str, needed: int, present: int) -> None:
    if needed > present:
        raise CorruptDataError(
            f"{name} is truncated or damaged: its header claims {size_text(needed)}, "
            f"but the file holds {size_text(present)}"
        )


def check_only_grown(path: str, old: Layout, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Rows appended since are harmless; they stay out of sight until the file is opened again."""
    if dtype != old.dtype or shape[1:] != old.shape[1:] or shape[:1] < old.shape[:1]:
        raise OSError(
            f"{path} has changed from {old.shape} {old.dtype} to {shape} {dtype} since it was opened; "
            "open it again"
        )
