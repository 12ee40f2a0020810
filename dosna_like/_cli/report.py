"""Printing from rank 0, for people or as JSON."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from dosna_like._comm.helpers import pprint
from dosna_like._dataset import Expression
from dosna_like.base.errors import escaped
from dosna_like.formats.json_attrs import as_json


def say(*lines: str) -> None:
    """Names come from users' files, so any control characters within a line are escaped."""
    text, encoding = "\n".join(map(escaped, lines)), sys.stdout.encoding or "utf-8"
    pprint(text.encode(encoding, "backslashreplace").decode(encoding), rank=0)


def as_asked(given: Namespace, facts: Any, lines: list[str]) -> list[str]:
    """With --json, the facts in place of the lines. JSON has no NaN or infinity, so those become null."""
    return json.dumps(as_json(facts, lambda number: None), indent=2).splitlines() if given.json else lines


def columns(table: Iterable[Sequence[object]]) -> list[str]:
    """Aligned lines. The last cell of a row sets no width."""
    rows = [[escaped(str(cell)) for cell in row] for row in table]
    count = max(map(len, rows), default=0)
    widths = [max((len(row[n]) for row in rows if n < len(row) - 1), default=0) for n in range(count)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def summary(dataset: Expression) -> str:
    return f"{shape_text(dataset.shape)} {dataset.dtype}"
