"""NumPy's functions that work along one axis: scans, differences, sorting and looking up."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dosna_like._dataset import arguments
from dosna_like._dataset.array import Expression, derived
from dosna_like._dataset.dispatch import FUNCTIONS, implements, refuse_out
from dosna_like._graph import gathering, sorting, windows
from dosna_like._graph.elementwise import applied, astype
from dosna_like._graph.reduced import check_numeric
from dosna_like._graph.scans import scanned
from dosna_like.base.grid import Array, with_axis
from dosna_like.storage import Source

_ABSENT: Any = object()


def _along(a: Expression, axis: int | None) -> tuple[Expression, int]:
    """No axis stands for all cells in C order."""
    flat = a.reshape(-1) if axis is None and a.ndim != 1 else a
    return flat, normalize_axis_index(0 if axis is None else axis, flat.ndim)


def _scan(
    ufunc: np.ufunc, skipna: bool, a: Expression, axis: int | None = None, dtype: Any = None, out: None = None
) -> Expression:
    refuse_out(out)
    a, own = _along(a if a.ndim else a.reshape(1), axis)

    def scan(source: Source) -> Source:
        check_numeric(source, "a cumulative sum or product")
        wanted = ufunc.accumulate(np.zeros(0, source.layout.dtype), dtype=dtype).dtype
        if skipna and source.layout.dtype.kind in "fc":
            source = applied(_without_nan, source, ufunc.identity)
        return scanned(astype(source, wanted), ufunc, own)

    verb = "nan" * skipna + ("cumsum" if ufunc is np.add else "cumprod")
    return derived(verb + "({})", scan, [a], named=dict(axis=own))


def _without_nan(values: Array, other: int) -> Array:
    return np.where(np.isnan(values), other, values)


def _cumulative(
    ufunc: np.ufunc,
    x: Expression,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: None = None,
    include_initial: bool = False,
) -> Any:
    if axis is None and x.ndim > 1:
        raise ValueError(f"an array of shape {x.shape} needs axis=")
    result = _scan(ufunc, False, x, axis, dtype, out)
    first = with_axis(result.shape, (axis or 0) % result.ndim, 1)
    parts: Any = [np.full_like(result, ufunc.identity, shape=first), result]
    return np.concatenate(parts, axis or 0) if include_initial else result


for _ufunc, _verb in {np.add: "sum", np.multiply: "prod"}.items():
    FUNCTIONS[getattr(np, f"cum{_verb}")] = functools.partial(_scan, _ufunc, False)
    FUNCTIONS[getattr(np, f"nancum{_verb}")] = functools.partial(_scan, _ufunc, True)
    FUNCTIONS[getattr(np, f"cumulative_{_verb}")] = functools.partial(_cumulative, _ufunc)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = _ABSENT, append: Any = _ABSENT) -> Any:
    if not (count := arguments.integer(n, "n", 0)):
        return a
    if not np.ndim(a):
        raise ValueError("np.diff needs an array with at least one axis")
    own = normalize_axis_index(axis, np.ndim(a))
    if prepend is not _ABSENT or append is not _ABSENT:
        parts, end = (x for x in (prepend, a, append) if x is not _ABSENT), with_axis(np.shape(a), own, 1)
        a = np.concatenate([x if np.ndim(x) else np.broadcast_to(x, end) for x in parts], own)
    return derived(
        "diff({})", lambda source: windows.differences(source, own, count), [a], named=dict(n=count, axis=own)
    )


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Coordinates are loaded."""
    if not isinstance(f, Expression):
        raise TypeError("only the data of np.gradient may be an expression")
    axes = arguments.axes_or_all(axis, f.ndim)
    given = [np.array(each) if np.ndim(each) else each for each in varargs or [1.0]]
    spacings = given * len(axes) if len(given) == 1 and not np.ndim(given[0]) else given
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient got {len(given)} spacings for {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order!r}")
    results = []
    for own, spacing in zip(axes, spacings, strict=True):
        step = functools.partial(windows.gradient, axis=own, spacing=spacing, edge_order=edge_order)
        results.append(
            derived("gradient({})", step, [f], named=dict(axis=own, spacing=spacing, edge_order=edge_order))
        )
    return results[0] if len(results) == 1 else tuple(results)


def _sorting(
    argsort: bool,
    a: Expression,
    axis: int | None = -1,
    kind: Any = None,
    order: None = None,
    *,
    stable: Any = None,
) -> Expression:
    if order is not None:
        raise TypeError("an expression cannot be sorted with order=; a table sorts by columns")
    np.sort(np.zeros(0, a.dtype), kind=kind, stable=stable)  # It checks them.
    a, own = _along(a.reshape(1) if argsort and not a.ndim else a, axis)
    step = sorting.order_along if argsort else sorting.sorted_along
    form = ("argsort" if argsort else "sort") + "({})"
    return derived(
        form, lambda source: step(source, own, "stable" if stable else kind), [a], named=dict(axis=own)
    )


FUNCTIONS[np.sort], FUNCTIONS[np.argsort] = (functools.partial(_sorting, each) for each in (False, True))


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Expression:
    arr, own = _along(arr, axis)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"the indices must be integers, not {indices.dtype}")
    if indices.ndim != arr.ndim:
        raise ValueError(f"the indices must have {arr.ndim} axes, but their shape is {indices.shape}")
    if any(len({a, b} - {1}) > 1 for a, b in zip(with_axis(arr.shape, own, 1), indices.shape, strict=True)):
        raise IndexError(f"indices of shape {indices.shape} do not fit an array of shape {arr.shape}")
    step = functools.partial(gathering.taken_along, axis=own)
    return derived("take_along_axis({}, {})", step, [arr, indices], named=dict(axis=own))


@implements(np.take)
def _take(a: Expression, indices: Any, axis: int | None = None, out: None = None, mode: Any = "raise") -> Any:
    """NumPy comes here only if `a` is an expression, whatever `indices` is."""
    refuse_out(out)
    a, own = _along(a if a.ndim else a.reshape(1), axis)
    length, lazy = a.shape[own], isinstance(indices, Expression)
    places: Any = indices.astype(np.intp, casting="same_kind") if lazy else np.asarray(indices, np.intp)
    if arguments.one_of(mode, ["raise", "wrap", "clip"], "mode") != "raise" and length:
        places = places % length if mode == "wrap" else places.clip(0, length - 1)
    if not lazy:
        return a.lazy[(*[slice(None)] * own, places)]
    if a.ndim == 1:
        return derived("take({}, {})", gathering.taken, [a, places])
    found = _take_along_axis(a, places.reshape(with_axis((1,) * a.ndim, own, places.size)), own)
    return found.reshape((*a.shape[:own], *places.shape, *a.shape[own + 1 :]))


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Expression:
    arguments.one_of(side, ["left", "right"], "side")
    if np.ndim(a) != 1:
        raise ValueError(f"np.searchsorted searches one axis, but the shape is {np.shape(a)}")
    if sorter is not None:
        a, sorter = (each if hasattr(each, "shape") else np.array(each) for each in (a, sorter))
        a = np.take_along_axis(a, sorter, 0)
    step = functools.partial(gathering.searched, side=side)
    return derived("searchsorted({}, {})", step, [a, v], named=dict(side=side))
