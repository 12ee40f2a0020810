"""The text by which an expression shows itself. A form has {} for each operand."""

import html
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_LONGEST_TEXT = 200
SYMBOLS = {
    np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.floor_divide: "//", np.remainder: "%",
    np.power: "**", np.bitwise_and: "&", np.bitwise_or: "|", np.bitwise_xor: "^", np.left_shift: "<<",
    np.right_shift: ">>", np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=",
    np.equal: "==", np.not_equal: "!=", np.negative: "-", np.positive: "+", np.invert: "~",
}  # fmt: skip


def filled(form: str, operands: Iterable[str]) -> str:
    text, half = form.format(*(operands if form[0] in "({-+~" else map(bare, operands))), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT + 5 else f"{text[:half]} ... {text[-half:]}"


def formula(ufunc: np.ufunc) -> str:
    if symbol := SYMBOLS.get(ufunc):
        return symbol + "{}" if ufunc.nin == 1 else f"({{}} {symbol} {{}})"
    return literal(ufunc.__name__) + f"({', '.join(['{}'] * ufunc.nin)})"


def literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def bare(text: str) -> str:
    """Without the brackets that an operator put around all of it."""
    depths = itertools.accumulate((character == "(") - (character == ")") for character in text[:-1])
    return text[1:-1] if text[0] == "(" and all(depths) else text


def html_table(title: str, rows: Mapping[str, str]) -> str:
    row = "<tr><th>{}</th><td>{}</td></tr>"
    cells = (
        row.format(html.escape(name), html.escape(text).replace("\n", "<br>")) for name, text in rows.items()
    )
    return f"<table><caption>{html.escape(title)}</caption>{''.join(cells)}</table>"


def entry_text(entry: Any) -> str:
    if isinstance(entry, slice):
        ends = ("" if end is None else str(end) for end in (entry.start, entry.stop, entry.step))
        return ":".join(ends).removesuffix(":")
    return "..." if entry is ... else "array" if isinstance(entry, np.ndarray | list) else str(entry)
