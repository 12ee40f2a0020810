"""Expressions: arrays on which NumPy's vocabulary is lazy."""

import copy
import functools
import html
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from dosna_like._base.errors import ReadOnlyError, escaped
from dosna_like._base.geometry import Geometry
from dosna_like._base.grid import Array, Shape, size_text
from dosna_like._comm.wire import describe
from dosna_like._dataset import arguments, attributes
from dosna_like._dataset.deriving import DerivableArray, slot_of, source_of
from dosna_like._dataset.lazy import Lazy
from dosna_like._dataset.session import Context, PoolBase
from dosna_like._dataset.slots import DerivedSlot, Slot
from dosna_like._graph import locating
from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.derived import computes
from dosna_like._graph.elementwise import Elementwise, Operation
from dosna_like._graph.shaping import reshaped
from dosna_like._graph.views import transposed
from dosna_like.storage import Source

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Our lazy or collective version of each NumPy function that has one."""

_CHANGING = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
"""Those that would change the loaded copy of their first argument, and so do nothing."""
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


class _ForNumPyAlone:
    """A method that shows on its class, where NumPy looks for it, and not on instances.

    Dask and xarray would take an array that has it for one of their kind, with `copy()` and lazy indexing.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if instance is not None:
            raise AttributeError(self._method.__name__)
        return self._method


class Expression(DerivableArray):
    """The array: lazy, read-only, and split into chunks. A `Dataset` is one that is stored.

    Operators, ufuncs and NumPy's functions of shape give new expressions, and read nothing. Indexing one
    computes only what the index needs, on this rank alone. `copy(name)`, `export` and the reductions are
    collective. It reads its datasets when it is computed, and is in the pool of the first that has one. Of
    a NumPy array it keeps a copy, unless that is passed as `dn.asdataset(array)`.

    A call that stores a dataset takes these options as `**output`. Those that you omit, but for `maxshape`,
    default to the input's.

    Options:
        pool: Where to store the result. An input that is in no pool needs it.
        dtype, chunks, fillvalue, compression, compression_opts, geometry, maxshape: As in `create_dataset`.
        overwrite: Replace a dataset of that name, in one step.
        resume: Keep the finished blocks if the call fails or is killed, and use those of an earlier one.
            It refuses if the inputs, arguments or functions have changed; "trust" lets the functions change.

    Example:
        frames = -np.log((raw - dark) / (flat - dark))
        preview = frames[100]
        stored = frames.astype("f4").copy("absorption")
    """

    def __init__(self, slot: Slot, context: Context, pool: PoolBase | None = None, text: str = "") -> None:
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

    @_ForNumPyAlone
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not ufunc.signature and options.keys() <= {"dtype", "casting"}:
            return _applied(ufunc, operands, options)
        form = f".{method}" if method != "__call__" else "".join(f" with {name}=" for name in options)
        return _after_loading(getattr(ufunc, method), operands, options, _no_lazy_form(ufunc.__name__ + form))

    @_ForNumPyAlone
    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            if func not in FUNCTIONS:
                raise _no_lazy_form(func.__name__)
            return FUNCTIONS[func](*args, **kwargs)
        except TypeError as error:  # Also for arguments that the lazy form does not take.
            refusal = error
        return _after_loading(func, args, kwargs, refusal)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use any() or all(), and & and | for and and or")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("an expression cannot be assigned to; use np.where, or store it with copy(name)")

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes. Changing those of a dataset is collective."""
        return attributes.Attributes(self._slot.get, self._change_attrs)

    @property
    def geometry(self) -> Geometry | None:
        """The names, spacing, offsets and units of the axes, if any are known."""
        return locating.geometry_of(self._slot.get())

    @property
    def expr(self) -> "Expression":
        """A read-only view of all of it."""
        return Expression(self._slot, self._context, self._pool, self._text)

    @property
    def lazy(self) -> Lazy:
        """`x.lazy[index]` and reductions such as `x.lazy.sum(axis=0)` are expressions. Independent."""
        return Lazy(self._view)

    def transpose(self, *axes: Any) -> "Expression":
        """The axes reordered, by default reversed."""
        packed = len(axes) == 1 and (axes[0] is None or arguments.is_sequence(axes[0]))
        order = copy.copy(axes[0] if packed else axes or None)
        text = ".T" if order is None else f".transpose{tuple(order)}"
        return self._view(text, lambda source: transposed(source, order))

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

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self._slot, self._context, None, self._text)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A handle, like an open file. xarray copies what it wraps.

    def __copy__(self) -> Self:
        return self

    def _facts(self) -> dict[str, str]:
        layout = self._slot.get().layout
        facts = {"shape": layout.shape, "dtype": layout.dtype, "chunks": layout.chunks}
        shown = {name: str(value) for name, value in facts.items()}
        return shown | ({"compression": layout.compression} if layout.compression else {})

    def __repr__(self) -> str:
        try:
            facts = ", ".join(f"{name} {value}" for name, value in self._facts().items())
        except (KeyError, ValueError) as error:
            return escaped(f"<{self._title()}: {error}>")
        return escaped(f"<{self._title()}: {facts}, {size_text(self.nbytes)}>")

    def _repr_html_(self) -> str:
        try:
            facts = self._facts() | {"size": f"{size_text(self.nbytes)} in {self.total_chunks:,} chunks"}
        except (KeyError, ValueError):
            return f"<pre>{html.escape(repr(self))}</pre>"
        return html_table(self._title(), facts)

    def _title(self) -> str:
        return f"Expression {_bare(_text_of(self))}"

    def _view(self, text: str, derive: Callable[[Source], Source]) -> "Expression":
        return derived("{}" + _literal(text), derive, [self])

    def _derived(self, form: str, derive: Callable[..., Source], operands: Sequence[Any]) -> "Expression":
        return derived(form, derive, operands)

    def _change_attrs(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        raise ReadOnlyError("an expression is read-only; store it with copy(name) to change it")


def derived(form: str, derive: Callable[..., Source], operands: Sequence[Any]) -> Expression:
    """An expression for `derive(*sources)`. `form` shows it, with {} for each dataset or array."""
    return _made(form, derive, operands, operands)


def _made(
    form: str, derive: Callable[..., Source], arrays: Sequence[Any], shown: Iterable[Any]
) -> Expression:
    datasets = [each for each in arrays if isinstance(each, Expression)]
    owner = next((each for each in datasets if each._pool is not None), datasets[0])
    slot = DerivedSlot([slot_of(_as_it_is(each)) for each in arrays], derive, owner._slot)
    texts = map(_text_of, shown)
    return Expression(
        slot, owner._context, owner._pool, form.format(*(texts if form[0] in "({-+~" else map(_bare, texts)))
    )


def _as_it_is(operand: Any) -> Any:
    """A copy of an array that its owner may change. A file that is mapped for reading stays where it is."""
    if isinstance(operand, Expression | np.ma.MaskedArray) or not isinstance(source_of(operand), ArraySource):
        return operand
    if isinstance(operand, np.memmap) and operand.mode == "r":
        return operand
    array = np.asarray(operand)
    distinct = array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]
    return np.broadcast_to(distinct.copy(), array.shape)


def elementwise(form: str, operation: Operation, operands: Sequence[Any], shape: Shape = ()) -> Expression:
    """Scalars among the operands reach NumPy as they are, since their Python type affects the result's."""
    given = [each if isinstance(each, Expression) or np.ndim(each) else _Scalar(each) for each in operands]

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
    if isinstance(operand, Expression):
        return operand._text or operand.name
    return f"array{np.shape(operand)}" if np.ndim(operand) else str(operand)


def _bare(text: str) -> str:
    """Without the brackets that an operator put around all of it."""
    depths = itertools.accumulate((character == "(") - (character == ")") for character in text[:-1])
    return text[1:-1] if text[0] == "(" and all(depths) else text


def _no_lazy_form(name: str) -> TypeError:
    return TypeError(
        f"np.{name} is not available for a computed expression, as it would load all of it; use map for a "
        "function of blocks, or load the values yourself with e[...]"
    )


def _after_loading(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], refusal: Exception) -> Any:
    """NumPy's own result, if the arrays are stored and need only be read."""

    def loaded(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(loaded, value))
        if isinstance(value, Expression) and computes(value._slot.get()):
            raise refusal
        return np.asarray(value) if isinstance(value, Expression) else value

    outs = kwargs.get("out") if isinstance(kwargs.get("out"), tuple) else [kwargs.get("out")]
    changed = args[:1] if getattr(func, "__name__", "") in _CHANGING else ()
    if any(isinstance(each, Expression) for each in (*outs, *changed)):  # type: ignore[misc]
        raise TypeError(f"NumPy's {func.__name__} cannot write to a dataset; assign to it, or use apply")
    return func(*loaded(args), **{name: loaded(value) for name, value in kwargs.items()})


def html_table(title: str, rows: Mapping[str, str]) -> str:
    cells = (
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(text)}</td></tr>" for name, text in rows.items()
    )
    return f"<table><caption>{html.escape(title)}</caption>{''.join(cells)}</table>"
