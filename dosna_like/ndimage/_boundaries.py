"""SciPy's modes for interpolation, and the cells that a range of coordinates needs under them."""

import math

from dosna_like._graph.halo import source_index

CELL_MODES = {
    "constant": "mirror",
    "grid-constant": "constant",
    "nearest": "nearest",
    "mirror": "mirror",
    "reflect": "reflect",
    "wrap": "mirror",
    "grid-wrap": "wrap",
}
"""A mode first brings a coordinate back to its axis. A cell next to it that still lies beyond the axis is
then found as a filter finds it in this second mode."""


def runs_around(low: float, high: float, length: int, order: int, mode: str) -> list[range]:
    """The cells for interpolating between two coordinates: in one run, or in two if they wrap around.

    A run may reach a few cells beyond the axis. There is none if all results are `cval`.
    """
    first, last = math.floor(low), math.floor(high)
    if mode == "constant" and (high < 0 or low > length - 1):
        return []
    if mode == "constant":
        spans = [(max(first, 0), min(last, length - 1))]
    elif mode in ("grid-constant", "nearest"):  # Further out, nothing changes.
        spans = [(min(max(first, -3), length - 1), max(min(last, length + 1), 0))]
    elif low >= 0 and high <= length - 1:
        spans = [(first, last)]
    else:  # A coordinate may come back up to a cell beyond the axis.
        spans = [(a - 1, b + 1) for a, b in _folded(first - 1, last + 2, length, mode)]
    return [range(a - order // 2, b + order // 2 + 2) for a, b in spans]


def _folded(first: int, last: int, length: int, mode: str) -> list[tuple[int, int]]:
    """The least and greatest cell of each run that the mode brings these cells back to."""
    step = length - 1 if mode in ("mirror", "wrap") else length  # From one turn or jump to the next.
    if last - first >= step:
        return [(0, length - 1)]
    crosses = first // step != last // step
    if mode.endswith("wrap"):
        return [(0, last % step), (first % step, length - 1)] if crosses else [(first % step, last % step)]
    ends = [source_index(first, length, mode), source_index(last, length, mode)]
    ends += [last // step % 2 * (length - 1)] * crosses
    return [(min(ends), max(ends))]
