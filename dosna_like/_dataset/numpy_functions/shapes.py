"""NumPy's functions that rearrange, repeat, join or pad the cells of arrays, or copy only their shape."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from dosna_like._dataset import arguments
from dosna_like._dataset.array import Expression, derived, elementwise
from dosna_like._dataset.dispatch import implements
from dosna_like._graph import shaping
from dosna_like._graph.elementwise import UNCHANGED, Elementwise, Operation, applied
from dosna_like._graph.locating import geometry_of
from dosna_like._graph.views import indexed, rearranged
from dosna_like._graph.windows import Windows
from dosna_like.base.errors import listing
from dosna_like.base.grid import Shape, with_axis
from dosna_like.storage import Source

_PAD_MODES = dict(constant="constant", edge="nearest", reflect="mirror", symmetric="reflect", wrap="wrap")

implements(np.transpose)(lambda a, axes=None: a.transpose(axes))
implements(np.ravel)(lambda a: a.reshape(-1))


@implements(np.reshape)
def _reshape(a: Expression, shape: Any, order: str = "C", *, copy: bool | None = None) -> Expression:
    if order != "C":
        raise TypeError(f"an expression is reshaped in C order, not {order!r}")
    return a.reshape(shape)


@implements(np.broadcast_to)
def _broadcast_to(array: Expression, shape: Any) -> Expression:
    lengths = arguments.as_shape(shape)
    result = elementwise(f"broadcast_to({{}}, {lengths})", UNCHANGED, [array], lengths)
    if result.shape != lengths:
        raise ValueError(f"an expression of shape {array.shape} cannot be broadcast to {lengths}")
    return result


def _rearranging(name: str, a: Expression, axes: Sequence[int | None]) -> Expression:
    return derived(name + "({})", lambda source: rearranged(source, axes), [a])


@implements(np.moveaxis)
def _moveaxis(a: Expression, source: Any, destination: Any) -> Expression:
    order = np.moveaxis(np.empty(range(a.ndim), bool), source, destination).shape
    return _rearranging("moveaxis", a, order)


@implements(np.swapaxes)
def _swapaxes(a: Expression, axis1: int, axis2: int) -> Expression:
    return _rearranging("swapaxes", a, np.empty(range(a.ndim), bool).swapaxes(axis1, axis2).shape)


@implements(np.expand_dims)
def _expand_dims(a: Expression, axis: Any) -> Expression:
    ndim = a.ndim + (len(axis) if arguments.is_sequence(axis) else 1)
    new, old = normalize_axis_tuple(axis, ndim), iter(range(a.ndim))
    return _rearranging("expand_dims", a, [None if place in new else next(old) for place in range(ndim)])


@implements(np.squeeze)
def _squeeze(a: Expression, axis: Any = None) -> Expression:
    ones = [place for place, length in enumerate(a.shape) if length == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(f"cannot squeeze out axis {axis} of shape {a.shape}: its length is not 1")
    return _rearranging("squeeze", a, [place for place in range(a.ndim) if place not in dropped])


@implements(np.flip)
def _flip(m: Expression, axis: Any = None) -> Expression:
    axes = arguments.axes_or_all(axis, m.ndim)
    index = tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))
    return derived("flip({})", lambda source: indexed(source, index), [m])


def _joining(name: str, join: Callable[..., Source], arrays: Sequence[Any]) -> Expression:
    if isinstance(arrays, Expression):
        raise TypeError("pass a list of the arrays to join, not one expression")
    shown = ", ".join(["{}"] * min(len(arrays), 3)) + ", ..." * (len(arrays) > 3)
    return derived(f"{name}([{shown}])", join, list(arrays))


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> Expression:
    def joined(*sources: Source) -> Source:
        flat = [shaping.reshaped(each, (-1,)) for each in sources] if axis is None else sources
        return shaping.concatenated(flat, axis or 0)

    return _joining("concatenate", joined, arrays)


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Expression:
    def stacked(*sources: Source) -> Source:
        if len(shapes := {each.layout.shape for each in sources}) > 1:
            raise ValueError(f"all arrays to stack must have one shape, but they have {sorted(shapes)}")
        axes: list[int | None] = list(range(len(shapes.pop())))
        axes.insert(place := normalize_axis_index(axis, len(axes) + 1), None)
        return shaping.concatenated([rearranged(each, axes) for each in sources], place)

    return _joining("stack", stacked, arrays)


@implements(np.pad)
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


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def _matrix_transpose(x: Expression, /) -> Expression:
    if x.ndim < 2:
        raise ValueError(f"a matrix has at least two axes, but the shape is {x.shape}")
    return _swapaxes(x, -1, -2)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(each if np.shape(each) == shape else np.broadcast_to(each, shape) for each in args)


@implements(np.unstack)
def _unstack(x: Expression, /, *, axis: int = 0) -> tuple[Expression, ...]:
    if not x.ndim:
        raise ValueError("an array without axes cannot be unstacked")
    before = [slice(None)] * normalize_axis_index(axis, x.ndim)
    return tuple(x.lazy[(*before, place)] for place in range(x.shape[axis]))


@implements(np.roll)
def _roll(a: Expression, shift: Any, axis: Any = None) -> Expression:
    if axis is None:
        return _roll(a.reshape(-1), shift, 0).reshape(a.shape)
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    shifts = [0] * a.ndim
    if pairs.ndim > 1:
        raise ValueError("shift and axis must be numbers, or lists of them")
    for step, own in pairs:
        shifts[own] += int(step)

    def rolled(source: Source) -> Source:
        for own, step in enumerate(shifts):
            source = shaping.rolled(source, own, step)
        return source

    return derived("roll({})", rolled, [a], named=dict(shift=shifts))


def _repeated(source: Source, axis: int, count: int, in_place: bool) -> Source:
    """Each cell, or else the whole axis, so many times."""
    if count < 0:
        raise ValueError(f"cells cannot be repeated {count} times")
    if count == 1:
        return source
    shape, place = source.layout.shape, axis + in_place
    view = rearranged(source, [*range(place), None, *range(place, len(shape))])
    copies = Elementwise(UNCHANGED, [view], with_axis(view.layout.shape, place, count))
    return shaping.reshaped(copies, with_axis(shape, axis, count * shape[axis]))


@implements(np.tile)
def _tile(A: Expression, reps: Any) -> Expression:
    given = [operator.index(count) for count in (reps if np.iterable(reps) else [reps])]
    counts, new = [1] * (A.ndim - len(given)) + given, [None] * (len(given) - A.ndim)

    def tiled(source: Source) -> Source:
        source = rearranged(source, [*new, *range(len(source.layout.shape))])
        for axis, count in enumerate(counts):
            source = _repeated(source, axis, count, in_place=False)
        return source

    return derived("tile({})", tiled, [A], named=dict(reps=given))


@implements(np.repeat)
def _repeat(a: Expression, repeats: Any, axis: int | None = None) -> Expression:
    """An array of counts is loaded."""
    a = a.reshape(-1) if axis is None or not a.ndim else a
    own, counts = normalize_axis_index(axis or 0, a.ndim), np.asarray(repeats)
    if counts.size == 1 and counts.ndim < 2:
        step = functools.partial(_repeated, axis=own, count=int(counts.item()), in_place=True)
        return derived("repeat({})", step, [a], named=dict(repeats=counts.item(), axis=own))
    return a.lazy[(*[slice(None)] * own, np.repeat(np.arange(a.shape[own]), repeats))]


def _triangle(upper: bool, m: Expression, k: int = 0) -> Expression:
    offset = operator.index(k)
    if not m.ndim:
        raise ValueError("an array without axes has no triangle")

    def triangle(source: Source) -> Source:
        shape = (source.layout.shape * 2)[-2:]
        diagonals = applied(np.subtract, shaping.counting(shape, 1), shaping.counting(shape, 0))
        inside = applied(np.greater_equal if upper else np.less_equal, diagonals, offset)
        return applied(_kept_where, source, inside)

    return derived(("triu" if upper else "tril") + "({})", triangle, [m], named=dict(k=offset))


def _kept_where(values: Any, inside: Any) -> Any:
    return np.where(inside, values, np.zeros(1, values.dtype))


implements(np.triu)(lambda m, k=0: _triangle(True, m, k))
implements(np.tril)(lambda m, k=0: _triangle(False, m, k))


@implements(np.diagonal)
def _diagonal(a: Expression, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expression:
    matrices = _moveaxis(a, (axis1, axis2), (-2, -1))
    rows, columns = max(0, -offset), max(0, offset)
    places = np.arange(max(0, min(matrices.shape[-2] - rows, matrices.shape[-1] - columns)))
    return matrices.lazy[..., rows + places, columns + places]


implements(np.linalg.diagonal)(lambda x, /, *, offset=0: _diagonal(x, offset, -2, -1))


@implements(sliding_window_view)
def _sliding_window_view(
    x: Expression, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Expression:
    sizes = arguments.as_shape(window_shape, "window_shape")
    axes = arguments.axes_or_all(axis, x.ndim, repeats=True)
    if len(sizes) != len(axes):
        raise ValueError(f"window_shape={window_shape!r} must have a length for each of the axes {axes}")
    if writeable:
        raise TypeError("the windows of an expression cannot be written to")
    step = functools.partial(Windows, sizes=sizes, axes=axes)
    return derived("sliding_window_view({})", step, [x], named=dict(window_shape=sizes, axis=axes))


@implements(np.full_like)
def _full_like(
    a: Expression,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Expression:
    wanted = a.dtype if dtype is None else dtype
    lengths = None if shape is None else arguments.as_shape(shape)
    if isinstance(fill_value, Expression) or np.ndim(fill_value):
        blank = _full_like(a, np.zeros((), wanted), wanted, shape=shape)
        values = np.broadcast_to(fill_value, blank.shape)
        return elementwise("full_like({}, {})", Operation(_converted_like, "full"), [blank, values])
    value = np.full_like(np.empty((), a.dtype), fill_value, wanted)

    def filled(source: Source) -> Source:
        own: Shape = source.layout.shape if lengths is None else lengths
        return shaping.full(source.layout, own, value, geometry_of(source) if lengths is None else None)

    return derived("full_like({})", filled, [a], named=dict(fill_value=value))


def _converted_like(model: Any, values: Any) -> Any:
    return values.astype(model.dtype)


def _like(
    make: Callable[..., Any], a: Expression, dtype: Any = None, *args: Any, **options: Any
) -> Expression:
    return _full_like(a, make((), a.dtype if dtype is None else dtype), dtype, *args, **options)


implements(np.zeros_like, np.empty_like)(lambda *args, **options: _like(np.zeros, *args, **options))
implements(np.ones_like)(lambda *args, **options: _like(np.ones, *args, **options))
