"""NumPy's reductions. Most are an array's own, which are collective."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dosna_like._dataset.array import Expression
from dosna_like._dataset.dispatch import FUNCTIONS, LAZY_REDUCTIONS, implements
from dosna_like._execute import reductions
from dosna_like.base.grid import Array

_WITH_NAN_FORMS = "sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax"
_WITH_NAN_FORMS += "median", "percentile", "quantile"
_ALONG_AXES: dict[Callable[..., Any], str] = {
    **{getattr(np, verb): verb for verb in (*_WITH_NAN_FORMS, "any", "all")},
    **{getattr(np, f"nan{verb}"): verb for verb in _WITH_NAN_FORMS},
    np.amin: "min",
    np.amax: "max",
}
"""The method for each function."""


def _arguments(func: Callable[..., Any], a: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Those of the method for NumPy's `func`, and `dtype`. Of some parameters, we take only the default."""
    if not isinstance(a, Expression):
        raise TypeError(f"only the data of np.{func.__name__} may be an expression")
    by_position = list(inspect.signature(func).parameters)[1:] if args else []
    given = dict(zip(by_position, args, strict=False)) | kwargs
    for name, default in {"out": None, "method": "linear", "weights": None}.items():
        if not isinstance(value := given.pop(name, default), str | None) or value != default:
            raise TypeError(f"np.{func.__name__} of an expression cannot honour {name}=")
    if isinstance(given.get("bins"), str):
        raise TypeError("np.histogram of a computed expression needs a number of bins, or their edges")
    given.pop("overwrite_input", None)
    given |= {"ddof": given.pop("correction")} if "correction" in given else {}
    return given | ({"skipna": True} if func.__name__.startswith("nan") else {})


def _at_once(func: Callable[..., Any], verb: str, /, a: Any, *args: Any, **kwargs: Any) -> Any:
    given = _arguments(func, a, args, kwargs)
    if given.pop("dtype", None) is not None:
        raise TypeError(f"np.{verb} of an expression cannot honour dtype=")
    return getattr(a, verb)(**given)


def _lazily(func: Callable[..., Any], /, a: Any, *args: Any, **kwargs: Any) -> Expression:
    given = _arguments(func, a, args, kwargs)
    with warnings.catch_warnings(action="ignore"):
        dtype = np.asarray(func(np.ones((1,) * a.ndim, a.dtype), *args, **kwargs)).dtype
    if (asked := given.pop("dtype", None)) is not None:
        a = a.astype(asked)
    result: Expression = getattr(a.lazy, _ALONG_AXES[func])(**given)
    return result if result.dtype == dtype else result.astype(dtype)


for _func, _verb in _ALONG_AXES.items():
    LAZY_REDUCTIONS[_func] = functools.partial(_lazily, _func)
    FUNCTIONS[_func] = (
        LAZY_REDUCTIONS[_func] if _verb in ("prod", "quantile") else functools.partial(_at_once, _func, _verb)
    )
for _func in (np.histogram, np.unique):
    FUNCTIONS[_func] = functools.partial(_at_once, _func, _func.__name__)

implements(np.count_nonzero)(
    lambda a, axis=None, *, keepdims=False: a.astype(bool).sum(axis, keepdims=keepdims)
)
implements(np.unique_values)(lambda x: _distinct(x)[0])
implements(np.unique_counts)(lambda x: np.unique_counts([])._make(_distinct(x)))


def _distinct(x: Expression) -> tuple[Array, Array]:
    """As `unique`, but each NaN counts as a value of its own."""
    values, counts = x.unique(return_counts=True)
    copies = np.where(values != values, counts, 1)
    return np.repeat(values, copies), np.repeat(counts // copies, copies)


@implements(np.argwhere)
def _argwhere(a: Expression) -> Array:
    with a._reducing("argwhere") as job:
        return reductions.argwhere(job, a._inputs(job)[0])


@implements(np.nonzero)
def _nonzero(a: Expression) -> tuple[Array, ...]:
    if not a.ndim:
        raise ValueError("np.nonzero needs an array with at least one axis")
    return tuple(_argwhere(a).T)
