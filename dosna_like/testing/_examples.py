"""Strategies for arrays, chunks and indices, and the comparison with NumPy."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dosna_like.base.grid import Array, Shape

TYPES = ["?", "u1", "i2", ">u2", "i8", "f2", "f4", ">f8", "c8", "S3", [("a", "u1"), ("b", "f4", (2,))]]
COMPRESSIONS = [None, "gzip", "zstd", "lz4"]
seeds = st.integers(0, 1 << 16)


def values(shape: Shape, dtype: Any, seed: int = 0) -> Array:
    """Varied values that every type can hold."""
    made = np.zeros(shape, dtype)
    for offset, name in enumerate(made.dtype.names or ()):
        made[name] = values(made[name].shape, made[name].dtype, seed + offset)
    if not made.dtype.names:
        made[...] = np.random.default_rng(seed).integers(0, 2 if made.dtype == bool else 100, shape)
    return made


def shapes(least: int = 0, most: int = 7) -> st.SearchStrategy[Shape]:
    lengths = st.sampled_from([*range(most, least - 1, -1), *range(max(least, 3), most)])
    return st.sampled_from([2, 3, 1, 2, 3, 4, least]).flatmap(lambda ndim: st.tuples(*[lengths] * ndim))


def tiles(shape: Shape) -> st.SearchStrategy[Shape]:
    return st.tuples(*(st.integers(1, length + 1).map(lambda n: n % 7 + 1) for length in shape))


def _entries(length: int) -> st.SearchStrategy[Any]:
    inside = st.integers(-length, length - 1) if length else st.just(0)
    ends = st.none() | st.integers(-length - 2, length + 2)
    return st.one_of(
        st.builds(slice, ends, ends, st.sampled_from([None, None, 1, 2, 3, -1, -2])),
        inside,
        st.just(slice(None)),
        st.lists(inside, max_size=4),
        arrays.arrays(np.int16, st.sampled_from([(3,), (1,), (2, 1), (2, 3), ()]), elements=inside),
        arrays.arrays(bool, length),
    )


@st.composite
def indices(draw: st.DrawFn, shape: Shape) -> Any:
    """Any index. Some are invalid, so that errors are compared too."""
    used = draw(st.sampled_from([len(shape), *range(len(shape) + 1)]))
    if draw(st.integers(0, 9)) == 9:
        return draw(arrays.arrays(bool, shape[:used]))
    entries = [draw(_entries(length)) for length in shape[:used]]
    extras: list[Any] = [None, None, ..., ..., ..., True, False, 99, 1.5]
    for extra in draw(st.lists(st.sampled_from(extras), max_size=2)) if draw(st.booleans()) else ():
        entries.insert(draw(st.integers(0, len(entries))), extra)
    return entries[0] if len(entries) == 1 and draw(st.booleans()) else tuple(entries)


def outcome(action: Callable[[], Any]) -> Any:
    """The result, or the type of the error that NumPy too might raise."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Out of bound index found")
            return action()
    except DeprecationWarning:  # Before version 2.3, NumPy only warns of a bad index into an empty result.
        return IndexError
    except (IndexError, ValueError, TypeError, OverflowError) as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")


def assert_same(found: Any, expected: Any) -> None:
    """Equal in type, shape and value; or the same type of error."""
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected, f"got {found!r}, but NumPy gives {expected!r}"
    else:
        assert type(found) is type(expected), f"got a {type(found)}, but NumPy gives a {type(expected)}"
        np.testing.assert_array_equal(found, expected, strict=True)
