"""The cut language: a few kinds of Python expression, turned into functions without ever being run."""

import ast
import functools
import math
import operator
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._table.cuts import missing, operations, ragged_ufuncs
from dosna_like._table.cuts.missing import Nullable, strict
from dosna_like._table.cuts.operations import Collection
from dosna_like._table.ragged import Ragged, Values, as_nested, map_innermost
from dosna_like._table.text import text_kind
from dosna_like.base.errors import NoColumnError, suggestion

LONGEST, DEEPEST = 10_000, 100

Term: TypeAlias = Callable[[Mapping[str, Values]], Any]

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operations.power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operations.shift_left,
    ast.RShift: operator.rshift,
    ast.Not: np.logical_not,
    ast.Invert: operations.in_64_bits(np.invert),
    ast.USub: operations.in_64_bits(operator.neg),
    ast.UAdd: operations.in_64_bits(operator.pos),
}
_FUNCTIONS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in (
        *("abs", "sign", "sqrt", "hypot", "exp", "expm1", "log", "log2", "log10", "log1p"),
        *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arctan2"),
        *("asin", "acos", "atan", "atan2", "floor", "ceil", "minimum", "maximum"),
        *("isnan", "isinf", "isfinite"),
    )
} | {"round": np.rint, "min": np.minimum, "max": np.maximum}
_SIGNATURES = {(name, function.nin) for name, function in _FUNCTIONS.items()}
_ON_NULLS: dict[tuple[str, int], Callable[..., Any]] = {
    ("is_null", 1): missing.is_null,
    ("fill_null", 2): missing.fill_null,
    ("where", 3): missing.where,
}
_KNOWN = [*ragged_ufuncs.REDUCTIONS, *_FUNCTIONS, *(name for name, _ in _ON_NULLS)]
_DECISIVE = {ast.BitAnd: False, ast.BitOr: True}
_EQUAL = strict(operations.comparison(operator.eq))
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}


class Formula:
    """A parsed expression. `names` are the columns that it reads.

    `role` is what messages call it, and `hint` ends the message for a name that is no column.
    """

    def __init__(
        self,
        text: str,
        columns: Sequence[str],
        role: str,
        hint: Callable[[str, Sequence[str]], str] = suggestion,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._text, self._columns, self._role, self._hint = text, columns, role, hint
        self._variables = variables or {}
        self.names: list[str] = []
        try:
            self._source, tree = parsed(text)
        except ValueError as error:
            raise self._refusal(str(error)) from None
        self._term = self._compile(tree, 0, reducing=False, text=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self._text, self.names, self._role, suggestion, self._variables)

    def __call__(self, columns: Mapping[str, Values]) -> Any:
        """A column, or one value if the expression names no column."""
        given = {name: map_innermost(missing.from_column, as_nested(columns[name])) for name in self.names}
        try:
            with np.errstate(all="ignore"):
                return ragged_ufuncs.as_regular(map_innermost(missing.to_column, self._term(given)))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise self._refusal(str(error)) from None

    def mask(self, columns: Mapping[str, Values]) -> Any:
        """The result, which must be true or false for each row. A null does not pass."""
        result = self(columns)
        if isinstance(result, Ragged) or np.ndim(result) > 1:
            raise self._refusal(
                "it gives several answers per row, from a ragged column; "
                "wrap that part in any(...) or all(...)"
            )
        if (dtype := np.asarray(result).dtype).kind != "b":
            raise self._refusal(f"it gives {dtype} values, not true or false; compare them with something")
        return np.ma.filled(result, False)

    def _identity(self) -> str:
        return describe((self._text, self._variables))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot use the {self._role} {self._text!r:.200}: {reason}")

    def _compile(self, node: ast.expr, depth: int, reducing: bool, text: bool = False) -> Term:
        """`reducing` is true inside a call of any, sum, max or another function over a row.

        `text` allows quoted text, which may not stand everywhere, since arithmetic on it has no bound.
        """
        if depth > DEEPEST:
            raise self._refusal(f"it nests deeper than the limit of {DEEPEST}")

        def inner(*nodes: ast.expr, text: bool = False) -> list[Term]:
            return [self._compile(each, depth + 1, reducing, text) for each in nodes]

        match node:
            case ast.Constant(value) if isinstance(value, int | float) or (text and text_kind(value)):
                return lambda columns: value
            case ast.Name() | ast.Attribute() if column := _dotted(node):
                return self._named(column)
            case ast.Subscript(ast.Name(name), key) if collection := self._collection(name):
                return _applied(collection.look_up, inner(key, text=True))
            case ast.Subscript(value, ast.Slice(lower, upper, None)):
                rows = self._compile(value, depth + 1, True)
                start, stop = (inner(edge)[0] if edge else lambda columns: None for edge in (lower, upper))
                return lambda columns: ragged_ufuncs.sliced(rows(columns), start(columns), stop(columns))
            case ast.Subscript(value, key):
                rows, index = self._compile(value, depth + 1, True), inner(key)[0]
                return lambda columns: ragged_ufuncs.subscript(rows(columns), index(columns))
            case ast.BinOp(left, op, right) if type(op) in _DECISIVE:
                function = missing.three_valued(operations.binary(_OPERATORS[type(op)]), _DECISIVE[type(op)])
                return _with_nulls(function, inner(left, right))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _applied(operations.binary(_OPERATORS[type(op)]), inner(left, right))
            case ast.UnaryOp(op, operand):
                return _applied(_OPERATORS[type(op)], inner(operand))
            case ast.BoolOp(op, values):
                join = missing.both if isinstance(op, ast.And) else missing.either
                return _with_nulls(lambda *parts: functools.reduce(join, parts), inner(*values))
            case ast.Compare():
                return self._comparison(node, functools.partial(inner, text=True))
            case ast.Call(ast.Name(name), [argument], []) if name in ragged_ufuncs.REDUCTIONS:
                return _reduced(name, self._compile(argument, depth + 1, True), wholly=not reducing)
            case ast.Call(ast.Name(name), given, []) if (name, len(given)) in _SIGNATURES:
                return _applied(operations.in_64_bits(_FUNCTIONS[name]), inner(*given))
            case ast.Call(ast.Name(name), given, []) if (name, len(given)) in _ON_NULLS:
                return _with_nulls(_ON_NULLS[name, len(given)], inner(*given, text=True))
            case ast.Call(ast.Name(name)) if name not in _KNOWN:
                raise self._refusal(f"there is no function {name!r}{suggestion(name, _KNOWN)}")
        written = ast.get_source_segment(self._source, node)
        raise self._refusal(f"{written!r:.80} is not part of the cut language")

    def _named(self, name: str) -> Term:
        if name in self._columns:
            if name in self._variables:
                raise self._refusal(f"{name!r} is both a column and a variable; rename the variable")
            self.names += [] if name in self.names else [name]
            return lambda columns: columns[name]
        if self._collection(name):
            raise self._refusal(
                f"the variable {name!r} has several values; write 'x in {name}' or '{name}[x]', "
                "or make it a column with with_columns"
            )
        if name in (constants := {**_CONSTANTS, **self._variables}):
            return lambda columns: constants[name]
        if len(alike := [x for x in self._columns if _normal(x) == _normal(name)]) == 1:
            return self._named(alike[0])
        hint = self._hint(name, [*self._columns, *self._variables])
        raise NoColumnError(f"the {self._role} names {name!r}, which is no column{hint}")

    def _collection(self, name: str) -> Collection | None:
        if name not in self._variables or name in self._columns or is_constant(self._variables[name]):
            return None
        return Collection(name, self._variables[name])

    def _comparison(self, node: ast.Compare, sides: Callable[..., list[Term]]) -> Term:
        first, right = node.ops[0], node.comparators[0]
        if isinstance(first, ast.In | ast.NotIn) and len(node.ops) == 1:
            if isinstance(right, ast.Tuple | ast.List | ast.Set):
                found = _with_nulls(_is_in, sides(node.left, *right.elts))
            elif isinstance(right, ast.Name) and (collection := self._collection(right.id)):
                found = _applied(collection.contains, sides(node.left))
            else:
                value, row = sides(node.left, right)
                found = functools.partial(_is_in_row, value, row)
            return found if isinstance(first, ast.In) else _applied(np.logical_not, [found])
        if any(type(op) not in _COMPARISONS for op in node.ops):
            raise self._refusal("comparisons are ==, !=, <, <=, > and >=, which may be chained, and 'in'")
        if any(map(self._is_bare_bitwise, node.comparators[:-1])):
            raise self._refusal(
                "& and | bind more tightly than comparisons; write (a > 1) & (b < 2), or use 'and'"
            )
        links = [strict(operations.comparison(_COMPARISONS[type(op)])) for op in node.ops]
        return _with_nulls(functools.partial(_chain, links), sides(node.left, *node.comparators))

    def _is_bare_bitwise(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.BitAnd | ast.BitOr):
            return False
        lines = self._source.encode().splitlines()
        before = b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]])
        return not before.rstrip().endswith(b"(")


def parsed(text: str) -> tuple[str, ast.expr]:
    """The source that was parsed, and its tree. Raises ValueError with the reason."""
    if len(text) > LONGEST:
        raise ValueError(f"it has {len(text)} characters, and the limit is {LONGEST}")
    source = f"(\n{text}\n)"  # The parentheses let it span lines.
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(getattr(error, "msg", "it nests too deeply, or is not text")) from None
    if tree.lineno == 1:
        raise ValueError("it is not one expression")
    if not text.isascii():
        _restore_names(tree, source.encode().splitlines())
    return source, tree


def _restore_names(tree: ast.expr, lines: list[bytes]) -> None:
    """Python normalises them, and so turns the sign for micro into a Greek letter."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
        elif isinstance(node, ast.Attribute):
            line = lines[(node.end_lineno or 0) - 1][: node.end_col_offset]
            node.attr = line.rpartition(b".")[2].decode().strip()


def _normal(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def _applied(function: Callable[..., Any], terms: list[Term]) -> Term:
    return _with_nulls(strict(function), terms)


def _with_nulls(function: Callable[..., Any], terms: list[Term]) -> Term:
    """For a function that knows what to make of them."""
    return lambda columns: ragged_ufuncs.apply(function, [term(columns) for term in terms])


def _chain(links: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    return functools.reduce(missing.both, (link(*operands[n : n + 2]) for n, link in enumerate(links)))


def _is_in(value: Any, *members: Any) -> Any:
    none = np.zeros(np.shape(missing.values_of(value)), bool)
    return functools.reduce(missing.either, (_EQUAL(value, member) for member in members), none)


def _is_in_row(value: Term, row: Term, columns: Mapping[str, Values]) -> Any:
    wanted = value(columns)
    found = ragged_ufuncs.reduce("any", ragged_ufuncs.apply(_EQUAL, [wanted, row(columns)]), wholly=True)
    return Nullable(found, wanted.nulls) if isinstance(wanted, Nullable) else found


def _reduced(name: str, term: Term, *, wholly: bool) -> Term:
    return lambda columns: ragged_ufuncs.reduce(name, term(columns), wholly=wholly)


def _dotted(node: ast.expr) -> str | None:
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(names)]) if isinstance(node, ast.Name) else None


def is_constant(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype != object and not np.ma.is_masked(value)
    return isinstance(value, int | float | complex | str | bytes | np.generic)


def comparable_form(variables: Any) -> Any:
    """What ranks compare. The order of a set differs between processes."""
    if not isinstance(variables, Mapping):
        return variables
    plain = {name: np.asarray(x) if hasattr(x, "__array__") else x for name, x in variables.items()}
    return {name: sorted(map(repr, x)) if isinstance(x, Set) else x for name, x in plain.items()}
