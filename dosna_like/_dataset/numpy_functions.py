"""NumPy's functions, for arguments among which there is an expression. Each keeps NumPy's parameters."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments
from dosna_like._dataset.array import Expression, derived, elementwise
from dosna_like._dataset.dispatch import FUNCTIONS
from dosna_like._graph import shaping
from dosna_like._graph.elementwise import Operation
from dosna_like._graph.views import indexed, rearranged
from dosna_like.base.errors import listing
from dosna_like.base.grid import Array
from dosna_like.storage import Source

_F = TypeVar("_F", bound=Callable[..., Any])
_PAD_MODES = dict(constant="constant", edge="nearest", reflect="mirror", symmetric="reflect", wrap="wrap")


def _for(*functions: Callable[..., Any]) -> Callable[[_F], _F]:
    def register(ours: _F) -> _F:
        ours.__qualname__ = f"np.{functions[0].__name__} of an expression"  # Errors of arguments show it.
        FUNCTIONS.update(dict.fromkeys(functions, ours))
        return ours

    return register


_for(np.shape)(lambda a: a.shape)
_for(np.ndim)(lambda a: a.ndim)
_for(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
_for(np.result_type)(lambda *xs: np.result_type(*(x.dtype if isinstance(x, Expression) else x for x in xs)))
_for(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
_for(np.isrealobj)(lambda x: x.dtype.kind != "c")
_for(np.real)(lambda val: val.real)
_for(np.imag)(lambda val: val.imag)
_for(np.round, np.around)(lambda a, decimals=0: a.round(decimals))
_for(np.astype)(lambda x, dtype, /, *, copy=True: x.astype(dtype))
_for(np.transpose)(lambda a, axes=None: a.transpose(axes))
_for(np.reshape)(lambda a, shape: a.reshape(shape))
_for(np.ravel)(lambda a: a.reshape(-1))
_for(np.count_nonzero)(lambda a, axis=None, *, keepdims=False: a.astype(bool).sum(axis, keepdims=keepdims))


@_for(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Expression:
    limits = (min if a_min is None else a_min), (max if a_max is None else a_max)
    return elementwise("clip({}, {}, {})", Operation(np.clip, "clip", takes_out=True), [a, *limits])


@_for(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Expression:
    if x is None or y is None:
        raise TypeError(
            "np.where of a computed expression needs three arguments; for places, load it with e[...]"
        )
    return elementwise("where({}, {}, {})", Operation(np.where, "where"), [condition, x, y])


@_for(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expression:
    if not copy:
        raise ValueError("an expression cannot be changed in place; leave out copy=False")
    func = functools.partial(np.nan_to_num, nan=float(nan), posinf=posinf, neginf=neginf)
    return elementwise("nan_to_num({})", Operation(func, f"nan_to_num {describe(func.keywords)}"), [x])


@_for(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Expression:
    if isinstance(test_elements, Expression):
        raise TypeError("np.isin needs the values to look for in memory; pass their unique()")
    tests = np.unique(test_elements)
    func = functools.partial(_among, tests, bool(invert))
    return elementwise("isin({}, ...)", Operation(func, f"isin {describe(func.args)}"), [element])


def _among(tests: Array, invert: bool, values: Array) -> Array:
    """NumPy would sort many tests anew for each strip."""
    if len(tests) < 100 or not values.dtype.kind == tests.dtype.kind == np.result_type(values, tests).kind:
        return np.isin(values, tests, invert=invert)
    return np.asarray((tests.take(tests.searchsorted(values), mode="clip") == values) != invert)


@_for(np.take)
def _take(a: Expression, indices: Any, axis: int | None = None, *, mode: Any = "raise") -> Expression:
    """NumPy comes here only if `a` is an expression, whatever `indices` is."""
    if isinstance(indices, Expression) and a.ndim == 1 and axis in (None, 0, -1):
        func = functools.partial(np.take, table := a[...], mode=mode)
        return elementwise("take(..., {})", Operation(func, f"take {describe(table)} {mode}"), [indices])
    if isinstance(indices, Expression) or mode != "raise" or np.ndim(indices) > 1:
        raise TypeError("np.take of an expression needs a 1-D lookup table, or 1-D indices in memory")
    whole = a.reshape(-1) if axis is None else a
    before = [slice(None)] * normalize_axis_index(axis or 0, whole.ndim)
    return whole.lazy[(*before, np.asarray(indices, np.intp))]


@_for(np.broadcast_to)
def _broadcast_to(array: Expression, shape: Any) -> Expression:
    lengths = arguments.as_shape(shape)
    result = elementwise(f"broadcast_to({{}}, {lengths})", Operation(np.asarray, "same"), [array], lengths)
    if result.shape != lengths:
        raise ValueError(f"an expression of shape {array.shape} cannot be broadcast to {lengths}")
    return result


def _rearranging(name: str, a: Expression, axes: Sequence[int | None]) -> Expression:
    return derived(name + "({})", lambda source: rearranged(source, axes), [a])


@_for(np.moveaxis)
def _moveaxis(a: Expression, source: Any, destination: Any) -> Expression:
    order = np.moveaxis(np.empty(range(a.ndim), bool), source, destination).shape
    return _rearranging("moveaxis", a, order)


@_for(np.swapaxes)
def _swapaxes(a: Expression, axis1: int, axis2: int) -> Expression:
    return _rearranging("swapaxes", a, np.empty(range(a.ndim), bool).swapaxes(axis1, axis2).shape)


@_for(np.expand_dims)
def _expand_dims(a: Expression, axis: Any) -> Expression:
    ndim = a.ndim + (len(axis) if arguments.is_sequence(axis) else 1)
    new, old = normalize_axis_tuple(axis, ndim), iter(range(a.ndim))
    return _rearranging("expand_dims", a, [None if place in new else next(old) for place in range(ndim)])


@_for(np.squeeze)
def _squeeze(a: Expression, axis: Any = None) -> Expression:
    ones = [place for place, length in enumerate(a.shape) if length == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(f"cannot squeeze out axis {axis} of shape {a.shape}: its length is not 1")
    return _rearranging("squeeze", a, [place for place in range(a.ndim) if place not in dropped])


@_for(np.flip)
def _flip(m: Expression, axis: Any = None) -> Expression:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    index = tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))
    return derived("flip({})", lambda source: indexed(source, index), [m])


def _joining(name: str, join: Callable[..., Source], arrays: Sequence[Any]) -> Expression:
    if isinstance(arrays, Expression):
        raise TypeError("pass a list of the arrays to join, not one expression")
    shown = ", ".join(["{}"] * min(len(arrays), 3)) + ", ..." * (len(arrays) > 3)
    return derived(f"{name}([{shown}])", join, list(arrays))


@_for(np.concatenate)
def _concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> Expression:
    def joined(*sources: Source) -> Source:
        flat = [shaping.reshaped(each, (-1,)) for each in sources] if axis is None else sources
        return shaping.concatenated(flat, axis or 0)

    return _joining("concatenate", joined, arrays)


@_for(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Expression:
    def stacked(*sources: Source) -> Source:
        if len(shapes := {each.layout.shape for each in sources}) > 1:
            raise ValueError(f"all arrays to stack must have one shape, but they have {sorted(shapes)}")
        axes: list[int | None] = list(range(len(shapes.pop())))
        axes.insert(place := normalize_axis_index(axis, len(axes) + 1), None)
        return shaping.concatenated([rearranged(each, axes) for each in sources], place)

    return _joining("stack", stacked, arrays)


@_for(np.pad)
def _pad(
    array: Expression, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> Expression:
    if not (ours := _PAD_MODES.get(mode)):
        modes = listing(_PAD_MODES)
        raise TypeError(f"the mode of np.pad for an expression must be one of {modes}, not {mode!r}")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"constant_values= needs mode='constant', not {mode!r}")
    if np.asarray(pad_width).dtype.kind not in "iu":
        raise TypeError(f"pad_width must hold integers, not {pad_width!r}")
    halo = arguments.as_halo(np.broadcast_to(pad_width, (array.ndim, 2)).tolist(), array.ndim, ours)
    values = np.array(np.broadcast_to(0 if constant_values is None else constant_values, (array.ndim, 2)))

    def padded(source: Source) -> Source:
        shape, dtype = source.layout.shape, source.layout.dtype
        if mode != "constant" and any(any(depth) and not n for depth, n in zip(halo, shape, strict=True)):
            raise ValueError(f"an empty axis of shape {shape} can be padded only with a constant")
        ends = [np.pad(np.empty(0, dtype), 1, constant_values=pair) for pair in values]
        return shaping.extended(source, halo, ours, ends)

    return derived("pad({})", padded, [array])


def _reduce(func: Callable[..., Any], verb: str, /, a: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy's `func` as the method `verb`. Of some of its parameters, we take only the default."""
    if not isinstance(a, Expression):
        raise TypeError(f"only the data of np.{verb} may be an expression")
    by_position = list(inspect.signature(func).parameters)[1:] if args else []
    given = dict(zip(by_position, args, strict=False)) | kwargs
    for name, default in {"dtype": None, "out": None, "method": "linear", "weights": None}.items():
        if not isinstance(value := given.pop(name, default), str | None) or value != default:
            raise TypeError(f"np.{verb} of an expression cannot honour {name}=")
    if isinstance(given.get("bins"), str):
        raise TypeError(f"np.{verb} of a computed expression needs a number of bins, or their edges")
    given.pop("overwrite_input", None)
    return getattr(a, verb)(**given)


_WITH_NAN_FORMS = "sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "percentile", "median"
for _verb in (*_WITH_NAN_FORMS, "any", "all", "histogram", "unique"):
    FUNCTIONS[getattr(np, _verb)] = functools.partial(_reduce, getattr(np, _verb), _verb)
for _verb in _WITH_NAN_FORMS:
    FUNCTIONS[getattr(np, f"nan{_verb}")] = functools.partial(FUNCTIONS[getattr(np, _verb)], skipna=True)
FUNCTIONS[np.amin], FUNCTIONS[np.amax] = FUNCTIONS[np.min], FUNCTIONS[np.max]
