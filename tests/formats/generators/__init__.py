"""Seeded writers of files, over the options of each format's own library.

A generator takes a random source and an empty folder, and yields a `Case` while its files are in place.
"""

from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    path: Any
    expected: np.ndarray
    """What the format's own library reads."""
    key: str | None = None
    join: str | None = None
    warning: str | None = None
    """A pattern, if opening must warn."""


def some_shape(random, ndim, most=9):
    return tuple(random.randint(1, most) for _ in range(ndim))


def some_values(random, shape, dtype):
    """Values over the type's whole range, or a few that compress well."""
    array, numbers = np.zeros(shape, dtype), np.random.default_rng(random.getrandbits(32))
    dtype = array.dtype
    if dtype.names:
        for name in dtype.names:
            array[name] = some_values(random, array[name].shape, array[name].dtype)
    elif dtype.kind in "iu" and random.random() < 0.5:
        array[...] = np.frombuffer(numbers.bytes(array.nbytes), dtype).reshape(array.shape)
    elif dtype.kind in "fc" and random.random() < 0.5:
        array[...] = numbers.normal(0, 1000, array.shape)
    else:
        array[...] = numbers.integers(0, 2 if dtype.kind == "b" else random.choice([3, 100]), array.shape)
    if dtype.kind == "c":
        array *= 1 + 2j
    return array
