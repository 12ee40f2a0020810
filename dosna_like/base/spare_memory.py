"""Memory that passes from block to block, since the system clears each large allocation anew."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_spare = contextvars.ContextVar[list[NDArray[np.uint8]]]("spare")


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """Within it, and on its worker threads, `empty` gives out again what is no longer in use."""
    token = _spare.set([])
    try:
        yield
    finally:
        _spare.reset(token)


def empty(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, for numbers. The memory becomes spare when the array and all its views are gone."""
    spare, nbytes = _spare.get([]), count * dtype.itemsize
    try:
        memory = spare.pop()
    except IndexError:
        memory = np.empty(nbytes, np.uint8)
    if len(memory) != nbytes:  # It is dropped, so that no more is held than the blocks need.
        memory = np.empty(nbytes, np.uint8)
    array = np.frombuffer(memory.data, dtype)
    weakref.finalize(array.base, spare.append, memory)
    return array
