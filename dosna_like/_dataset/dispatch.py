"""How NumPy reaches our versions of its functions, and what happens where we have none."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from dosna_like._dataset.readable import ReadableArray
from dosna_like._graph.derived import computes

_F = TypeVar("_F", bound=Callable[..., Any])
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Our lazy or collective version of each NumPy function that has one."""
LAZY_REDUCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""A version of each reduction that gives an expression, of NumPy's type."""

_CHANGING = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
"""Those that would change the loaded copy of their first argument, and so do nothing."""


def implements(*functions: Callable[..., Any]) -> Callable[[_F], _F]:
    def register(ours: _F) -> _F:
        ours.__qualname__ = f"np.{functions[0].__name__} of an expression"  # Errors of arguments show it.
        FUNCTIONS.update(dict.fromkeys(functions, ours))
        return ours

    return register


def refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError("a lazy result cannot go to out=; store it with copy(name), or use read(out=)")


class ForNumPyAlone:
    """A method that shows on its class, where NumPy looks for it, and not on instances.

    Dask would take an array that has it for one of its kind, with `copy()` and lazy indexing.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if instance is not None:
            raise AttributeError(self._method.__name__)
        return self._method


def no_lazy_form(name: str) -> TypeError:
    return TypeError(
        f"np.{name} is not available for a computed expression, as it would load all of it; use map for a "
        "function of blocks, or load the values yourself with e[...]"
    )


def called(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Our version of a function if there is one for these arguments, and else NumPy's `after_loading`."""
    try:
        if func not in FUNCTIONS:
            raise no_lazy_form(func.__name__)
        return FUNCTIONS[func](*args, **kwargs)
    except TypeError as error:  # Also for arguments that the lazy form does not take.
        refusal = error
    return after_loading(func, args, kwargs, refusal)


def after_loading(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], refusal: Exception) -> Any:
    """NumPy's own result, if the arrays are stored and need only be read."""

    def loaded(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(loaded, value))
        if isinstance(value, ReadableArray) and computes(value._slot.get()):
            raise refusal
        return np.asarray(value) if isinstance(value, ReadableArray) else value

    outs = kwargs.get("out") if isinstance(kwargs.get("out"), tuple) else [kwargs.get("out")]
    changed = args[:1] if getattr(func, "__name__", "") in _CHANGING else ()
    if any(isinstance(each, ReadableArray) for each in (*outs, *changed)):  # type: ignore[misc]
        raise TypeError(f"NumPy's {func.__name__} cannot write to a dataset; assign to it, or use apply")
    return func(*loaded(args), **{name: loaded(value) for name, value in kwargs.items()})
