"""Finding out that a user's function lets rows depend on each other, so that blocks would change it."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from dosna_like._base.grid import Array
from dosna_like._table.ragged import Ragged, Values

_REPEATS = 8  # A function that draws random numbers differs in one of so many calls.


class _Rearranged(Mapping[str, Values]):
    def __init__(self, columns: Mapping[str, Values], rows: Array) -> None:
        self._columns, self._rows = columns, rows

    def __getitem__(self, name: str) -> Values:
        return self._columns[name][self._rows]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def check_row_by_row(
    what: str, call: Callable[[Mapping[str, Values]], Values], columns: Mapping[str, Values], found: Values
) -> None:
    """`found` is `call(columns)`. Its second half must not change when the rows before it are replaced.

    The number of rows stays, since libraries may round differently for another.
    """
    rows, half = np.arange(len(found)), len(found) // 2
    both = _Rearranged(columns, rows), _Rearranged(columns, np.where(rows < half, len(rows) - 1, rows))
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
