"""How NumPy reaches our versions of its functions, and what happens where we have none."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dosna_like._dataset.readable import ReadableArray
from dosna_like._graph.derived import computes

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Our lazy or collective version of each NumPy function that has one."""

_CHANGING = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
"""Those that would change the loaded copy of their first argument, and so do nothing."""


class ForNumPyAlone:
    """A method that shows on its class, where NumPy looks for it, and not on instances.

    Dask and xarray would take an array that has it for one of their kind, with `copy()` and lazy indexing.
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
