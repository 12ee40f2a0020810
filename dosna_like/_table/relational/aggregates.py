"""The functions of `agg`, as partial results for the groups of a block, and the merging of those.

Sums run in the order of the rows and then of the blocks, so their rounding depends on nothing else.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dosna_like._table.cuts.ragged_ufuncs import sum_type
from dosna_like._table.ragged import Ragged, Values, as_nested, is_missing, masked, offsets_of, unchecked
from dosna_like._table.relational.keys import stable_order
from dosna_like._table.text import text_kind
from dosna_like.base.grid import Array


class Groups:
    """`numbers` has the group of each row, from 0 to below `count`."""

    def __init__(self, numbers: Array, count: int) -> None:
        self.numbers, self.count = numbers, count

    @functools.cached_property
    def sizes(self) -> Array:
        return np.bincount(self.numbers, minlength=self.count)

    @functools.cached_property
    def order(self) -> Array:
        return stable_order(self.numbers, self.count)

    def present(self, column: Values) -> tuple["Groups", Array]:
        """All values of the rows, but for the missing ones, and their groups."""
        groups, values = self, as_nested(column)
        while isinstance(values, Ragged):
            groups, values = Groups(groups.numbers.repeat(values.lengths), self.count), values.values
        if not (missing := is_missing(values)).any():
            return groups, np.asarray(values)
        return Groups(groups.numbers[~missing], self.count), np.asarray(values)[~missing]

    def sums(self, values: Any, dtype: Any = None) -> Array:
        found = np.zeros(self.count, dtype or sum_type(values.dtype))
        np.add.at(found, self.numbers, values.astype(found.dtype, copy=False))
        return found

    def first_rows(self) -> Array:
        """Past the end for a group without rows."""
        rows = np.full(self.count, len(self.numbers))
        np.minimum.at(rows, self.numbers, np.arange(len(self.numbers)))
        return rows

    def at(self, values: Array, rows: Array) -> Array:
        """A value for each group. It is missing if the group has no rows."""
        blank = np.full(1, "" if text_kind(values) else 0, values.dtype) if not len(values) else values
        return masked(blank.take(rows, mode="clip"), self.sizes == 0)


class Aggregate(NamedTuple):
    partial: Callable[[Groups, Any], list[Values]]
    """From a column of a block."""
    merged: Callable[..., Values]
    """From the groups of the partial results, and each of their columns."""
    kinds: str = "biufmMSUOT"
    """Of the types that it takes."""


def _count(groups: Groups, column: Values | None) -> list[Values]:
    return [groups.sizes if column is None else groups.present(column)[0].sizes]


def _sum(groups: Groups, column: Values) -> list[Values]:
    groups, values = groups.present(column)
    return [groups.sums(values)]


def _count_and_sum(groups: Groups, column: Values) -> list[Values]:
    groups, values = groups.present(column)
    return [groups.sizes, groups.sums(values, np.float64)]


def _mean(groups: Groups, counts: Array, sums: Array) -> Array:
    return np.asarray(groups.sums(sums) / groups.sums(counts))


def _moments(groups: Groups, column: Values) -> list[Values]:
    groups, values = groups.present(column)
    sums = groups.sums(values, np.float64)
    deviations = values - (sums / groups.sizes).take(groups.numbers)
    return [groups.sizes, sums, groups.sums(np.square(deviations, out=deviations))]


def _std(groups: Groups, counts: Array, sums: Array, squares: Array) -> Array:
    """With one degree of freedom less, as in pandas and SQL."""
    apart = np.where(counts > 0, sums / counts - _mean(groups, counts, sums).take(groups.numbers), 0)
    total, spread = groups.sums(counts), groups.sums(squares + counts * apart**2)
    return np.sqrt(np.where(total > 1, spread / (total - 1), np.nan))


def _extreme(function: np.ufunc, groups: Groups, column: Values) -> Array:
    groups, values = groups.present(column)
    if text_kind(values):
        distinct, places = np.unique(values, return_inverse=True)
        return groups.at(distinct, np.asarray(_extreme(function, groups, places)))
    values = np.asarray(values, values.dtype.name).view(
        values.dtype.name
    )  # `at` is slow on a copy of a type.
    opposite = np.max if function is np.minimum else np.min
    found = np.full(groups.count, opposite(values) if len(values) else 0, values.dtype)
    function.at(found, groups.numbers, values)
    return masked(found, groups.sizes == 0)


def _first(groups: Groups, column: Values) -> Values:
    """The first value that is not missing, or else the first row of a column with several."""
    if isinstance(column, Ragged) or column.ndim > 1:
        found: Values = column[groups.first_rows()]
        return found
    groups, values = groups.present(column)
    return groups.at(values, groups.first_rows())


def _list(groups: Groups, column: Values) -> Ragged:
    return unchecked(column[groups.order], offsets_of(groups.sizes))


def _joined_lists(groups: Groups, lists: Ragged) -> Ragged:
    ordered = lists[groups.order]
    return unchecked(ordered.values, ordered.offsets[offsets_of(groups.sizes)])


def _repeated(function: Callable[[Groups, Any], Values]) -> Aggregate:
    """One that merges partial results as it does values."""
    return Aggregate(lambda groups, column: [function(groups, column)], function)


AGGREGATES = {
    "count": Aggregate(_count, Groups.sums, "biufcmMSUOT"),
    "sum": Aggregate(_sum, Groups.sums, "biuf"),
    "mean": Aggregate(_count_and_sum, _mean, "biuf"),
    "std": Aggregate(_moments, _std, "biuf"),
    "min": _repeated(functools.partial(_extreme, np.minimum)),
    "max": _repeated(functools.partial(_extreme, np.maximum)),
    "first": _repeated(_first),
    "list": Aggregate(lambda groups, column: [_list(groups, column)], _joined_lists),
}
