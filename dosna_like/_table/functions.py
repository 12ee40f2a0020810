"""Users' functions of a block of rows: what they are given, and whether they treat each row on its own."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from dosna_like._table.ragged import Ragged, Values
from dosna_like.base.errors import NoColumnError, suggestion
from dosna_like.base.grid import Array

_REPEATS = 8  # A function that draws random numbers differs in one of so many calls.


class LazyColumns(Mapping[str, Values]):
    """Each is read when it is asked for. `used` names those."""

    def __init__(self, names: Collection[str], read: Callable[[str], Values]) -> None:
        self._names, self._read = names, read
        self.used: dict[str, None] = {}

    def __getitem__(self, name: str) -> Values:
        if name not in self._names:
            raise NoColumnError(f"the table has no column {name!r}{suggestion(name, self._names)}")
        self.used[name] = None
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def at(self, rows: Array) -> "LazyColumns":
        return LazyColumns(self, lambda name: self[name][rows])


def check_row_by_row(
    what: str, call: Callable[[LazyColumns], Values], columns: LazyColumns, found: Values
) -> None:
    """`found` is `call(columns)`. Its second half must not change when the rows before it are replaced.

    The number of rows stays, since libraries may round differently for another.
    """
    rows, half = np.arange(len(found)), len(found) // 2
    both = columns.at(rows), columns.at(np.where(rows < half, len(rows) - 1, rows))
    try:
        if not half or _alike(found[half:], (other := call(both[1]))[half:]):
            return
        if not all(_alike(call(both[0]), found) and _alike(call(both[1]), other) for _ in range(_REPEATS)):
            return
    except Exception:  # It may not expect the same row twice, and shows its own errors on the real blocks.
        return
    raise ValueError(
        f"{what} gives a row another result when other rows change, but it gets only a block of rows at a "
        "time; compute what depends on several rows beforehand, such as table['x'].mean()"
    )


def _alike(a: Values, b: Values) -> bool:
    if isinstance(a, Ragged):
        return isinstance(b, Ragged) and _alike(a.lengths, b.lengths) and _alike(a.values, b.values)
    if isinstance(b, Ragged) or a.shape != b.shape:
        return False
    if a.dtype.kind in "fc":
        rounding = 16 * np.finfo(a.dtype).eps * abs(a[np.isfinite(a)]).max(initial=0)
        return np.allclose(a, b, 1e-6, rounding, equal_nan=True)
    return bool(((a == b) | (a != a)).all())  # NaT differs from itself.
