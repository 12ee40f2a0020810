"""An expression as xarray wants its data: indexing and reductions are lazy too, with NumPy's types."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from dosna_like._dataset.dispatch import FUNCTIONS, LAZY_REDUCTIONS
from dosna_like._dataset.readable import ReadableArray
from dosna_like._graph.views import rechunked
from dosna_like.base.grid import Array, Shape, clip


def _of_expression(name: str) -> Any:
    return property(lambda self: wrapped(getattr(self.expression, name)))


def _as_function(func: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: func(self, *args, **kwargs)


class DuckArray(NDArrayOperatorsMixin):
    """Only `np.asarray` and its like compute, on the rank that calls them."""

    shape, dtype, ndim, size, nbytes, real, imag, T = map(
        _of_expression, ("shape", "dtype", "ndim", "size", "nbytes", "real", "imag", "T")
    )
    all, any, sum, mean, ravel = map(_as_function, (np.all, np.any, np.sum, np.mean, np.ravel))
    clip, round, argsort, conj = map(_as_function, (np.clip, np.round, np.argsort, np.conj))
    conjugate, squeeze = conj, _as_function(np.squeeze)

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
            return self.copy()
        return DuckArray(self.expression.lazy[entries])

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("lazy data cannot be assigned to; use where(), or load() it first")

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", **_: Any) -> "DuckArray":
        same = np.dtype(dtype) == self.dtype
        return DuckArray(self.expression if same else self.expression.astype(dtype, casting=casting))

    def transpose(self, *axes: Any) -> "DuckArray":
        return DuckArray(self.expression.transpose(*axes))

    def reshape(self, *shape: Any, order: str | None = None) -> "DuckArray":
        if order:  # Only flox passes it, on its way to loading all values.
            raise TypeError(
                "flox cannot group this lazy array; call xarray.set_options(use_flox=False) first"
            )
        return DuckArray(self.expression.reshape(*shape))

    def copy(self) -> "DuckArray":
        return DuckArray(self.expression)

    def __array_function__(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if func in _FOR_POLYFIT:
            return _FOR_POLYFIT[func](*args, **kwargs)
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
        if ufunc.signature and method == "__call__" and "axis" in options and ufunc not in FUNCTIONS:
            return _along_an_axis(ufunc, operands, **options)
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


def _along_an_axis(ufunc: Any, operands: Sequence[Any], axis: int, **options: Any) -> Any:
    """A generalised ufunc of one array and some numbers, as numbagg has for `rolling` and `ffill`."""
    from xarray.namedarray.parallelcompat import get_chunked_array_type

    array, *numbers = operands
    apply = get_chunked_array_type(array).apply_gufunc
    result = apply(ufunc, ufunc.signature, np.moveaxis(array, axis, -1), *numbers, **options)
    return np.moveaxis(result, -1, axis) if result.ndim == array.ndim else result


def _apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """As in Dask, a line of ones shows the shape and the type of each line's result."""
    from xarray.namedarray.parallelcompat import get_chunked_array_type

    trial, place = np.asarray(func1d(np.ones(arr.shape[axis], arr.dtype), *args, **kwargs)), axis % arr.ndim
    sizes = {f"m{number}": length for number, length in enumerate(trial.shape)}
    result = get_chunked_array_type(arr).apply_gufunc(
        lambda block: np.apply_along_axis(func1d, -1, block, *args, **kwargs),
        f"(n)->({','.join(sizes)})",
        np.moveaxis(arr, axis, -1),
        output_dtypes=trial.dtype,
        output_sizes=sizes,
    )
    return np.moveaxis(result, range(arr.ndim - 1, result.ndim), range(place, place + trial.ndim))


def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    """For a matrix in memory, and lazy right-hand sides."""
    _, residuals, rank, singular = np.linalg.lstsq(a := np.asarray(a), np.zeros(len(a)), rcond)
    x = np.linalg.pinv(a, rtol=rcond) @ b
    return x, np.sum(abs(a @ x - b) ** 2, 0).reshape(-1) if residuals.size else residuals, rank, singular


_FOR_POLYFIT: dict[Any, Callable[..., Any]] = {
    np.apply_along_axis: _apply_along_axis,
    np.linalg.lstsq: _lstsq,
}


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
