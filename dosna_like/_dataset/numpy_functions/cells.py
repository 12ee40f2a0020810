"""NumPy's questions about an array, and its functions that take each cell on its own."""

import functools
from typing import Any

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._dataset.array import Expression, elementwise
from dosna_like._dataset.dispatch import implements
from dosna_like._graph.elementwise import Operation
from dosna_like.base.grid import Array

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.result_type)(
    lambda *xs: np.result_type(*(x.dtype if isinstance(x, Expression) else x for x in xs))
)
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")
implements(np.real)(lambda val: val.real)
implements(np.imag)(lambda val: val.imag)
implements(np.round, np.around)(lambda a, decimals=0: a.round(decimals))
implements(np.astype)(lambda x, dtype, /, *, copy=True: x.astype(dtype))
implements(np.can_cast)(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))


@implements(np.angle)
def _angle(z: Expression, deg: bool = False) -> Expression:
    return elementwise("angle({})", Operation(np.angle, "angle"), [z, bool(deg)])


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expression:
    return elementwise(
        "isclose({}, {})", Operation(np.isclose, "isclose"), [a, b, rtol, atol, bool(equal_nan)]
    )


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Expression:
    limits = (min if a_min is None else a_min), (max if a_max is None else a_max)
    return elementwise("clip({}, {}, {})", Operation(np.clip, "clip", takes_out=True), [a, *limits])


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Expression:
    if x is None or y is None:
        raise TypeError("np.where of a computed expression needs three arguments; for places, use np.nonzero")
    return elementwise("where({}, {}, {})", Operation(np.where, "where"), [condition, x, y])


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expression:
    if not copy:
        raise ValueError("an expression cannot be changed in place; leave out copy=False")
    func = functools.partial(np.nan_to_num, nan=float(nan), posinf=posinf, neginf=neginf)
    return elementwise("nan_to_num({})", Operation(func, f"nan_to_num {describe(func.keywords)}"), [x])


@implements(np.isin)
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
