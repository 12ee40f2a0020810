"""Printing from rank 0, for people or as JSON."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dosna_like._base.errors import escaped
from dosna_like._comm.helpers import pprint
from dosna_like._dataset import Expression
from dosna_like.formats.json_attrs import as_json


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    pprint(text.encode(encoding, "backslashreplace").decode(encoding), rank=0)


def json_text(value: Any) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(as_json(value, lambda number: None), indent=2)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Aligned text. The last cell of a row sets no width."""
    rows = [list(map(escaped, row)) for row in rows]
    count = max(map(len, rows), default=0)
    widths = [max((len(row[n]) for row in rows if n < len(row) - 1), default=0) for n in range(count)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def fields(facts: Mapping[str, object]) -> str:
    return columns([(name, str(value)) for name, value in facts.items()])


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def summary(dataset: Expression) -> str:
    return f"{shape_text(dataset.shape)} {dataset.dtype}"
