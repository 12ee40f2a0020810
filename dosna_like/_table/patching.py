"""Tables whose rows are windows of images or volumes."""

from collections.abc import Mapping
from typing import Any

from dosna_like._handles.arguments import ShapeLike
from dosna_like._table.table import Table, _context, as_mapping
from dosna_like._table.windows import Windows


def patches(
    columns: Mapping[str, Any],
    shape: ShapeLike,
    stride: ShapeLike | None = None,
    *,
    boundary: str | None = None,
) -> Table:
    """A table whose rows are aligned windows over the leading axes of datasets, in C order. Independent.

    The column `origin` holds each window's corner. `stride` defaults to `shape`. With a `boundary`, one
    of SciPy's modes, padded windows cover the far edges too.
    """
    held = as_mapping(columns)
    return Table.__new__(Table)._begin(Windows(held, shape, stride, boundary), _context(held, None))
