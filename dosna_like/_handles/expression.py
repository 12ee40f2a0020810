"""Expressions: datasets on which NumPy's vocabulary is lazy."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._errors import ReadOnlyError
from dosna_like._grid import Array, Shape
from dosna_like._handles import arguments
from dosna_like._handles.dataset import Dataset, slot_of, source_of
from dosna_like._handles.reducing import Axis
from dosna_like._handles.session import Context, PoolBase
from dosna_like._handles.slots import DerivedSlot, Slot
from dosna_like._handles.writing import OutputOptions
from dosna_like._ranks.wire import describe
from dosna_like._sources.arrays import ArraySource
from dosna_like._sources.elementwise import Elementwise, Operation
from dosna_like._sources.shaping import reshaped
from dosna_like._sources.views import for_reading
from dosna_like.storage import Source

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Our lazy or collective version of each NumPy function that has one."""

_LONGEST_TEXT = 200
_SYMBOLS = {
    np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.floor_divide: "//", np.remainder: "%",
    np.power: "**", np.bitwise_and: "&", np.bitwise_or: "|", np.bitwise_xor: "^", np.left_shift: "<<",
    np.right_shift: ">>", np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=",
    np.equal: "==", np.not_equal: "!=", np.negative: "-", np.positive: "+", np.invert: "~",
}  # fmt: skip
# For these, NumPy's operator does more than call its ufunc.
_OPERATORS = {np.power: operator.pow, np.equal: operator.eq, np.not_equal: operator.ne}


def _operator(ufunc: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Expression", *other: Any) -> Any:
        operands = (*other, self) if reflected else (self, *other)
        if ufunc in _OPERATORS:
            return elementwise(_formula(ufunc), Operation(_OPERATORS[ufunc], _SYMBOLS[ufunc]), operands)
        return _applied(ufunc, operands, {})

    return method


def _both(ufunc: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


class Expression(Dataset):
    """A read-only dataset that is computed as it is read. Get one from `ds.expr`, or a call with no name.

    Operators, ufuncs and NumPy's functions of shape give new expressions, and read nothing. Indexing one
    computes only what the index needs, on this rank alone. `copy(name)`, `export` and the reductions are
    collective. It reads its datasets when it is computed, and is in the pool of the first that has one. Of
    a NumPy array it keeps a copy, unless that is passed as `dn.asdataset(array)`.

    Example:
        frames = -np.log((raw.expr - dark) / (flat - dark))
        preview = frames[100]
        stored = frames.astype("f4").copy("absorption")
    """

    def __init__(self, slot: Slot, context: Context, pool: PoolBase | None, text: str) -> None:
        super().__init__(slot, context, pool)
        half = _LONGEST_TEXT // 2
        self._text = text if len(text) <= _LONGEST_TEXT + 5 else f"{text[:half]} ... {text[-half:]}"

    __add__, __radd__ = _both(np.add)
    __sub__, __rsub__ = _both(np.subtract)
    __mul__, __rmul__ = _both(np.multiply)
    __truediv__, __rtruediv__ = _both(np.divide)
    __floordiv__, __rfloordiv__ = _both(np.floor_divide)
    __mod__, __rmod__ = _both(np.remainder)
    __divmod__, __rdivmod__ = _both(np.divmod)
    __pow__, __rpow__ = _both(np.power)
    __and__, __rand__ = _both(np.bitwise_and)
    __or__, __ror__ = _both(np.bitwise_or)
    __xor__, __rxor__ = _both(np.bitwise_xor)
    __lshift__, __rlshift__ = _both(np.left_shift)
    __rshift__, __rrshift__ = _both(np.right_shift)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.signature:
            _refuse(f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__"))
        for option in options.keys() - {"dtype", "casting"}:
            raise TypeError(
                f"np.{ufunc.__name__} of an expression takes no {option}=, as it gives a new expression"
            )
        return _applied(ufunc, operands, options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func not in FUNCTIONS:
            _refuse(f"np.{func.__name__}")
        return FUNCTIONS[func](*args, **kwargs)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use any() or all(), and & and | for and and or")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("an expression cannot be assigned to; use np.where, or store it with copy(name)")

    @property
    def expr(self) -> "Expression":
        return self

    @property
    def real(self) -> "Expression":
        """The real parts."""
        return elementwise("{}.real", Operation(np.real, "real"), [self])

    @property
    def imag(self) -> "Expression":
        """The imaginary parts."""
        return elementwise("{}.imag", Operation(np.imag, "imag"), [self])

    @property
    def T(self) -> "Expression":
        """The axes reversed."""
        return self.transpose()

    def astype(self, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> "Expression":
        """The values in another type, converted as NumPy converts them."""
        wanted = np.empty(0, self.dtype).astype(dtype, casting=casting).dtype
        operation = Operation(functools.partial(_as_type, wanted), f"astype {wanted}", takes_out=True)
        return elementwise("{}" + _literal(f".astype({wanted})"), operation, [self])

    def clip(self, min: Any = None, max: Any = None) -> "Expression":
        """The values, limited to a range. Either end may be an array, a dataset or None."""
        return cast("Expression", np.clip(self, min, max))

    def round(self, decimals: int = 0) -> "Expression":
        """The values rounded as `np.round` rounds them, with halves to even."""
        return elementwise("round({}, {})", Operation(np.round, "round"), [self, operator.index(decimals)])

    def reshape(self, *shape: Any) -> "Expression":
        """The same cells in C order, in another shape. One length may be -1."""
        lengths = arguments.as_shape(shape[0] if len(shape) == 1 else shape, least=-1)
        return self._view(f".reshape{lengths}", lambda source: reshaped(source, lengths))

    def any(
        self,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        name: str | None = None,
        out: None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Whether any value is true. Collective."""
        return self._statistic("any", axis, False, keepdims, name, dict(output, out=out))

    def all(
        self,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        name: str | None = None,
        out: None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """Whether every value is true. Collective."""
        return self._statistic("all", axis, False, keepdims, name, dict(output, out=out))

    def argmin(
        self,
        axis: int | None = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        out: None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """The place of the first minimum: along an axis, or in C order. Collective."""
        axis = None if axis is None else operator.index(axis)
        return self._statistic("argmin", axis, skipna, keepdims, name, dict(output, out=out))

    def argmax(
        self,
        axis: int | None = None,
        *,
        skipna: bool = False,
        keepdims: bool = False,
        name: str | None = None,
        out: None = None,
        **output: Unpack[OutputOptions],
    ) -> Any:
        """The place of the first maximum: along an axis, or in C order. Collective."""
        axis = None if axis is None else operator.index(axis)
        return self._statistic("argmax", axis, skipna, keepdims, name, dict(output, out=out))

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self._slot, self._context, None, self._text)

    @functools.cached_property
    def _reading(self) -> Slot:
        return DerivedSlot([self._slot], for_reading)

    def _title(self) -> str:
        return f"Expression {_bare(self._text)}"

    def _view(self, text: str, derive: Callable[[Source], Source]) -> "Expression":
        return derived("{}" + _literal(text), derive, [self])

    def _volume(self) -> NoReturn:
        raise ReadOnlyError("an expression is read-only; store it with copy(name) to change it")


def derived(form: str, derive: Callable[..., Source], operands: Sequence[Any]) -> Expression:
    """An expression for `derive(*sources)`. `form` shows it, with {} for each dataset or array."""
    return _made(form, derive, operands, operands)


def _made(
    form: str, derive: Callable[..., Source], arrays: Sequence[Any], shown: Iterable[Any]
) -> Expression:
    datasets = [each for each in arrays if isinstance(each, Dataset)]
    owner = next((each for each in datasets if each._pool is not None), datasets[0])
    slot = DerivedSlot([slot_of(_as_it_is(each)) for each in arrays], derive, owner._slot)
    texts = map(_text_of, shown)
    return Expression(
        slot, owner._context, owner._pool, form.format(*(texts if form[0] in "({-+~" else map(_bare, texts)))
    )


def _as_it_is(operand: Any) -> Any:
    """A copy of an array that its owner may change. A file that is mapped for reading stays where it is."""
    if isinstance(operand, Dataset | np.ma.MaskedArray) or not isinstance(source_of(operand), ArraySource):
        return operand
    if isinstance(operand, np.memmap) and operand.mode == "r":
        return operand
    array = np.asarray(operand)
    distinct = array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]
    return np.broadcast_to(distinct.copy(), array.shape)


def elementwise(form: str, operation: Operation, operands: Sequence[Any], shape: Shape = ()) -> Expression:
    """Scalars among the operands reach NumPy as they are, since their Python type affects the result's."""
    given = [each if isinstance(each, Dataset) or np.ndim(each) else _Scalar(each) for each in operands]

    def derive(*sources: Source) -> Source:
        remaining = iter(sources)
        return Elementwise(
            operation, [x.value if isinstance(x, _Scalar) else next(remaining) for x in given], shape
        )

    return _made(form, derive, [each for each in given if not isinstance(each, _Scalar)], operands)


class _Scalar:
    def __init__(self, value: Any) -> None:
        self.value = (
            np.array(value) if hasattr(value, "shape") and not isinstance(value, np.generic) else value
        )


def _applied(ufunc: np.ufunc, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    func, text = (
        functools.partial(ufunc, **options) if options else ufunc,
        f"{ufunc.__name__} {describe(options)}",
    )
    if ufunc.nout == 1:
        return elementwise(_formula(ufunc), Operation(func, text, takes_out=True), operands)
    return tuple(
        elementwise(
            f"{_formula(ufunc)}[{n}]", Operation(functools.partial(_nth, func, n), f"{text} {n}"), operands
        )
        for n in range(ufunc.nout)
    )


def _nth(func: Callable[..., Sequence[Array]], number: int, *operands: Any) -> Array:
    return func(*operands)[number]


def _as_type(dtype: np.dtype[Any], values: Array, out: Array | None = None) -> Array:
    if out is None:
        return values.astype(dtype)
    np.copyto(out, values, "unsafe")
    return out


def _formula(ufunc: np.ufunc) -> str:
    if symbol := _SYMBOLS.get(ufunc):
        return symbol + "{}" if ufunc.nin == 1 else f"({{}} {symbol} {{}})"
    return _literal(ufunc.__name__) + f"({', '.join(['{}'] * ufunc.nin)})"


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _text_of(operand: Any) -> str:
    if isinstance(operand, Dataset):
        return operand._text if isinstance(operand, Expression) else operand.name
    return f"array{np.shape(operand)}" if np.ndim(operand) else str(operand)


def _bare(text: str) -> str:
    """Without the brackets that an operator put around all of it."""
    depths = itertools.accumulate((character == "(") - (character == ")") for character in text[:-1])
    return text[1:-1] if text[0] == "(" and all(depths) else text


def _refuse(name: str) -> NoReturn:
    raise TypeError(
        f"{name} is not available for an expression, as it would load all of it; use map for a function of "
        "blocks, or load the values yourself with e[...]"
    )
