"""The cut language: a few kinds of Python expression, turned into functions without ever being run."""

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._comm.wire import describe
from dosna_like._table.cuts import arithmetic, ragged_ufuncs
from dosna_like._table.cuts.variables import Collection, is_constant
from dosna_like._table.ragged import Ragged, Values, as_nested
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
    ast.Pow: arithmetic.power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: arithmetic.shift_left,
    ast.RShift: operator.rshift,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
    ast.Invert: arithmetic.in_64_bits(np.invert),
    ast.USub: arithmetic.in_64_bits(operator.neg),
    ast.UAdd: arithmetic.in_64_bits(operator.pos),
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
        if len(text) > LONGEST:
            raise self._refusal(f"it has {len(text)} characters, and the limit is {LONGEST}")
        self._source = f"(\n{text}\n)"  # The parentheses let it span lines.
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self._refusal(getattr(error, "msg", "it nests too deeply, or is not text")) from None
        if tree.lineno == 1:
            raise self._refusal("it is not one expression")
        self._term = self._text_constant(tree) or self._compile(tree, 0, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self._text, self.names, self._role, suggestion, self._variables)

    def __call__(self, columns: Mapping[str, Values]) -> Any:
        """A column, or one value if the expression names no column."""
        given = {name: as_nested(columns[name]) for name in self.names}
        try:
            with np.errstate(all="ignore"):
                return ragged_ufuncs.as_regular(ragged_ufuncs.unmasked(self._term(given)))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise self._refusal(str(error)) from None

    def mask(self, columns: Mapping[str, Values]) -> Any:
        """The result, which must be true or false for each row."""
        result = self(columns)
        if isinstance(result, Ragged) or np.ndim(result) > 1:
            raise self._refusal(
                "it gives several answers per row, from a ragged column; "
                "wrap that part in any(...) or all(...)"
            )
        if np.asarray(result).dtype != bool:
            raise self._refusal(
                f"it gives {np.asarray(result).dtype} values, not true or false; compare them with something"
            )
        return result

    def _identity(self) -> str:
        return describe((self._text, self._variables))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot use the {self._role} {self._text!r:.200}: {reason}")

    def _compile(self, node: ast.expr, depth: int, reducing: bool) -> Term:
        """`reducing` is true inside a call of any, all, sum, count, min or max."""
        if depth > DEEPEST:
            raise self._refusal(f"it nests deeper than the limit of {DEEPEST}")

        def inner(*nodes: ast.expr) -> list[Term]:
            return [self._compile(each, depth + 1, reducing) for each in nodes]

        match node:
            case ast.Constant(value=int() | float() as value):
                return lambda columns: value
            case ast.Name() | ast.Attribute() if column := _dotted(node):
                return self._named(column)
            case ast.Subscript(ast.Name(name), key) if collection := self._collection(name):
                return _applied(collection.look_up, [self._text_constant(key) or inner(key)[0]])
            case ast.Subscript(value, ast.Slice(lower, upper, None)):
                rows = self._compile(value, depth + 1, True)
                edges = [inner(edge)[0] if edge else None for edge in (lower, upper)]
                return lambda columns: ragged_ufuncs.subscript(
                    rows(columns), slice(*(edge and edge(columns) for edge in edges))
                )
            case ast.Subscript(value, key):
                rows, index = self._compile(value, depth + 1, True), inner(key)[0]
                return lambda columns: ragged_ufuncs.subscript(rows(columns), index(columns))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _applied(arithmetic.binary(_OPERATORS[type(op)]), inner(left, right))
            case ast.UnaryOp(op, operand):
                return _applied(_OPERATORS[type(op)], inner(operand))
            case ast.BoolOp(op, values):
                return _applied(lambda *parts: functools.reduce(_OPERATORS[type(op)], parts), inner(*values))
            case ast.Compare():
                return self._comparison(node, inner)
            case ast.Call(ast.Name(name), [argument], []) if name in ragged_ufuncs.REDUCTIONS:
                term = self._compile(argument, depth + 1, True)
                return lambda columns: ragged_ufuncs.reduce(name, term(columns), wholly=not reducing)
            case ast.Call(ast.Name(name), given, []) if (
                name in _FUNCTIONS and len(given) == _FUNCTIONS[name].nin
            ):
                return _applied(arithmetic.in_64_bits(_FUNCTIONS[name]), inner(*given))
            case ast.Call(ast.Name(name)) if name not in (known := [*ragged_ufuncs.REDUCTIONS, *_FUNCTIONS]):
                raise self._refusal(f"there is no function {name!r}{suggestion(name, known)}")
        raise self._refusal(
            f"{ast.get_source_segment(self._source, node)!r:.80} is not part of the cut language"
        )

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
        hint = self._hint(name, [*self._columns, *self._variables])
        raise NoColumnError(f"the {self._role} names {name!r}, which is no column{hint}")

    def _collection(self, name: str) -> Collection | None:
        is_one = (
            name in self._variables and name not in self._columns and not is_constant(self._variables[name])
        )
        return Collection(name, self._variables[name]) if is_one else None

    @staticmethod
    def _text_constant(node: ast.expr) -> Term | None:
        """Text may not stand everywhere, since arithmetic on it has no bound."""
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str | bytes):
            return lambda columns: text
        return None

    def _comparison(self, node: ast.Compare, inner: Callable[..., list[Term]]) -> Term:
        def side(each: ast.expr) -> Term:
            return self._text_constant(each) or inner(each)[0]

        first, right = node.ops[0], node.comparators[0]
        if isinstance(first, ast.In | ast.NotIn) and len(node.ops) == 1:
            if isinstance(right, ast.Tuple | ast.List | ast.Set):
                found = _applied(ragged_ufuncs.is_in, [side(each) for each in (node.left, *right.elts)])
            elif isinstance(right, ast.Name) and (collection := self._collection(right.id)):
                found = _applied(collection.contains, [side(node.left)])
            else:
                found = _any(
                    _applied(
                        functools.partial(ragged_ufuncs.chain, [operator.eq]), [side(node.left), side(right)]
                    )
                )
            return found if isinstance(first, ast.In) else _applied(np.logical_not, [found])
        if any(type(op) not in _COMPARISONS for op in node.ops):
            raise self._refusal("comparisons are ==, !=, <, <=, > and >=, which may be chained, and 'in'")
        if any(map(self._is_bare_bitwise, node.comparators[:-1])):
            raise self._refusal(
                "& and | bind more tightly than comparisons; write (a > 1) & (b < 2), or use 'and'"
            )
        chain = functools.partial(ragged_ufuncs.chain, [_COMPARISONS[type(op)] for op in node.ops])
        return _applied(chain, [side(each) for each in (node.left, *node.comparators)])

    def _is_bare_bitwise(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.BitAnd | ast.BitOr):
            return False
        lines = self._source.encode().splitlines()
        return (
            not b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]])
            .rstrip()
            .endswith(b"(")
        )


def _applied(function: Callable[..., Any], terms: list[Term]) -> Term:
    return lambda columns: ragged_ufuncs.apply(function, [term(columns) for term in terms])


def _any(term: Term) -> Term:
    return lambda columns: ragged_ufuncs.reduce("any", term(columns), wholly=True)


def _dotted(node: ast.expr) -> str | None:
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(names)]) if isinstance(node, ast.Name) else None
