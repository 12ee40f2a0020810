"""Kernels that are compiled when they are first called with some types. Importing it loads Numba."""

import functools
import hashlib
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding

_F = TypeVar("_F", bound=Callable[..., Any])
_compiling = threading.Lock()


def helper(function: _F) -> _F:
    """A function that only kernels call."""
    return cast(_F, numba.njit(nogil=True, error_model="numpy", forceinline=True)(function))


def kernel(function: _F) -> _F:
    """A function that Python calls, and that runs without the interpreter's lock."""
    variants: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # Numba's own types take longer to find than a small block takes to compute.
        key = tuple(
            [(x.dtype, x.ndim, x.flags.num) if isinstance(x, np.ndarray) else type(x) for x in arguments]
        )
        if key not in variants:
            variants[key] = for_types(function, tuple(map(numba.typeof, arguments)))
        return variants[key](*arguments)

    return cast(_F, call)


def for_types(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    """The kernel for these of Numba's types."""
    with _compiling:
        return _variant(function, signature)


@functools.cache
def _variant(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    # Numba numbers the cached variants of a function without a lock, so jobs that start together could
    # load each other's. Under a name of its own, each variant has its own files.
    variant = types.FunctionType(function.__code__, function.__globals__)
    options = {"nogil": True, "error_model": "numpy"}
    compiled: Callable[..., Any]
    try:
        # Numba notices changes to the kernel's own file only.
        modules = {inspect.getmodule(each) for each in function.__globals__.values()}
        code = sorted(inspect.getsource(m) for m in modules if m and m.__package__ == __package__)
        host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        facts = str((signature, host, numba.__version__, code))
        variant.__qualname__ = f"{function.__name__}_{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
        compiled = numba.njit([signature], cache=True, **options)(variant)
    except Exception:  # No folder can be written, or a cached file is damaged.
        compiled = numba.njit([signature], **options)(variant)
    return compiled
