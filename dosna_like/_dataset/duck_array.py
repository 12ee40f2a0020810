"""An expression as xarray wants its data: indexing and reductions are lazy too, with NumPy's types."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from dosna_like._dataset.dispatch import LAZY_REDUCTIONS
from dosna_like._dataset.readable import ReadableArray
from dosna_like._graph.views import rechunked
from dosna_like.base.grid import Array, Shape, clip


def _of_expression(name: str) -> Any:
    return property(lambda self: wrapped(getattr(self.expression, name)))


def _as_function(func: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: func(self, *args, **kwargs)


class DuckArray(NDArrayOperatorsMixin):
    """Only `np.asarray` and its like compute, on the rank that calls them."""

    shape, dtype, ndim, size, nbytes, real, imag, T = map(
        _of_expression, ("shape", "dtype", "ndim", "size", "nbytes", "real", "imag", "T")
    )
    all, any, sum, mean, ravel = map(_as_function, (np.all, np.any, np.sum, np.mean, np.ravel))
    clip, round, argsort, conj = map(_as_function, (np.clip, np.round, np.argsort, np.conj))
    conjugate = conj

    def __init__(self, expression: Any) -> None:
        self.expression = expression

    @property
    def chunks(self) -> tuple[Shape, ...]:
        """The length of each chunk along each axis, as in Dask."""
        return lengths_of(self.expression.chunks, self.shape)

    def rechunk(self, chunks: Shape) -> "DuckArray":
        return DuckArray(self.expression._view("", lambda x: rechunked(x, clip(chunks, x.layout.shape))))

    def __getitem__(self, index: Any) -> "DuckArray":
        entries = unwrapped(index if isinstance(index, tuple) else (index,))
        if all(
            x is ... or (isinstance(x, slice) and x in (slice(None), slice(None, None, 1))) for x in entries
        ):
            return self
        return DuckArray(self.expression.lazy[entries])

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("lazy data cannot be assigned to; use where(), or load() it first")

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", **_: Any) -> "DuckArray":
        return (
            self
            if np.dtype(dtype) == self.dtype
            else DuckArray(self.expression.astype(dtype, casting=casting))
        )

    def transpose(self, *axes: Any) -> "DuckArray":
        return DuckArray(self.expression.transpose(*axes))

    def reshape(self, *shape: Any) -> "DuckArray":
        return DuckArray(self.expression.reshape(*shape))

    def copy(self) -> "DuckArray":
        return DuckArray(self.expression)

    def __array_function__(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        func = LAZY_REDUCTIONS.get(func, func)
        return wrapped(func(*unwrapped(args), **{name: unwrapped(x) for name, x in kwargs.items()}))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *operands: Any, **options: Any) -> Any:
        """As in Dask, `a += b` makes `a` another lazy array."""
        match (rest := dict(options)).pop("out", None):
            case [DuckArray() as out]:
                result = self.__array_ufunc__(ufunc, method, *operands, **rest)
                if result.shape != out.shape:
                    raise ValueError(f"a result of shape {result.shape} does not fit into {out.shape}")
                out.expression = result.astype(out.dtype, casting="same_kind").expression
                return out
        return wrapped(getattr(ufunc, method)(*unwrapped(operands), **options))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.expression, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.expression)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        return repr(self.expression)

    def _repr_inline_(self, max_width: int) -> str:
        return f"lazy, in chunks of {self.expression.chunks}"[:max_width]


def lengths_of(chunks: Shape, shape: Shape) -> tuple[Shape, ...]:
    sides = zip(chunks, shape, strict=True)
    return tuple(((step,) * (n // step) + (n % step,) * bool(n % step)) or (0,) for step, n in sides)


def _each(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Also within lists and tuples."""
    if isinstance(value, list | tuple):
        changed = [_each(kind, change, each) for each in value]
        return getattr(value, "_make", type(value))(changed)
    return change(value) if isinstance(value, kind) else value


wrapped = functools.partial(_each, ReadableArray, DuckArray)
unwrapped = functools.partial(_each, DuckArray, lambda array: array.expression)


class _Namespace:
    """A module of NumPy, whose functions take each expression for a `DuckArray`."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if isinstance(found, types.ModuleType):
            return _Namespace(found)
        if callable(found) and not isinstance(found, type):
            return lambda *args, **kwargs: found(*wrapped(args), **kwargs)
        return found


NAMESPACE = _Namespace(np)
