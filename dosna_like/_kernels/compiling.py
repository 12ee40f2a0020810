"""Kernels in Python, which Numba compiles on their first call with some types, and caches on disk.

Each variant is cached under a name of its own, because Numba's index is unsafe for jobs that start together.
"""

import functools
import hashlib
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from dosna_like._kernels.vectors import FEATURES, PROCESSOR, Memory, Value

_F = TypeVar("_F", bound=Callable[..., Any])
_compiling = threading.Lock()


def helper(function: _F) -> _F:
    """A function that only kernels call."""
    return cast(_F, numba.njit(nogil=True, error_model="numpy", forceinline=True)(function))


def inlined(function: _F) -> _F:
    """A helper whose body becomes part of its caller before either is compiled."""
    return cast(_F, numba.njit(inline="always")(function))


def kernel(function: _F) -> _F:
    """A function that Python calls, and that runs without the interpreter's lock."""
    variants: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # Numba's own types take longer to find than a small block takes to compute.
        kinds = [(x.dtype, x.ndim, x.flags.num) if isinstance(x, np.ndarray) else type(x) for x in arguments]
        if (key := tuple(kinds)) not in variants:
            with _compiling:
                variants[key] = _variant(function, tuple(map(numba.typeof, arguments)))
        return variants[key](*arguments)

    return cast(_F, call)


def instructions(write: Callable[..., Value], returns: Any = numba.void) -> Any:
    """A helper whose code is `write(builder, *arguments)`."""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Value:
        arguments = cgutils.unpack_tuple(builder, packed[0])
        for place, kind in enumerate(signature.args[0]):
            if isinstance(kind, numba.types.Array):
                array = context.make_array(kind)(context, builder, arguments[place])
                arguments[place] = Memory(array.data, array.nitems, np.dtype(kind.dtype.name), kind.mutable)
        return write(builder, *arguments)

    return intrinsic(lambda _, *kinds: (returns(numba.types.StarArgTuple.from_types(kinds)), generate))


@functools.cache
def _variant(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    # Numba numbers the cached variants of a function without a lock, so jobs that start together could
    # load each other's. Under a name of its own, each variant has its own files.
    variant = types.FunctionType(function.__code__, function.__globals__)
    compiled = functools.partial(numba.njit, [signature], nogil=True, error_model="numpy")
    try:
        # Numba notices changes to the kernel's own file only.
        modules = {inspect.getmodule(each) for each in function.__globals__.values()}
        code = sorted(inspect.getsource(m) for m in modules if m and m.__package__ == __package__)
        facts = signature, PROCESSOR, FEATURES, numba.__version__, code
        variant.__qualname__ += "_" + hashlib.sha256(str(facts).encode()).hexdigest()[:16]
        return compiled(cache=True)(variant)
    except Exception:  # No folder can be written, or a cached file is damaged.
        return compiled()(variant)
