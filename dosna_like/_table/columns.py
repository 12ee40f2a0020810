"""How a column is stored, and what it costs to read."""

from collections.abc import Sequence
from typing import NamedTuple


class Column(NamedTuple):
    """It only names its arrays, so all tables of one layout share it."""

    key: str
    """The array that has an entry for each row."""
    field: tuple[str, ...] = ()
    """The member that is meant, perhaps a nested one, if that array has a compound type."""
    values: "Column | None" = None
    """What the rows of a ragged column consist of. The array `key` then holds where each row ends."""
    extents: bool = False
    """True if it holds the `first` value of each row and their number `N` instead, as in larcv3."""
    refusal: str = ""
    """Why the column, though it is listed, cannot be read."""

    @property
    def values_key(self) -> str | None:
        """The array that holds this column's values and no others."""
        if self.values:
            return self.values.values_key
        return None if self.field or self.refusal else self.key


class ReadCost(NamedTuple):
    """What it costs to read some columns."""

    decodes: bool
    row_bytes: float
    rows: int
    """How many rows are best read together."""
    suits_threads: bool = True
    """False if they lie in such small pieces that threads would queue for the interpreter."""


def together(costs: Sequence[ReadCost]) -> ReadCost:
    """The costliest column decides all but the size of a row."""
    costliest = max(costs, default=ReadCost(False, 0, 1))
    return costliest._replace(row_bytes=sum(cost.row_bytes for cost in costs))
