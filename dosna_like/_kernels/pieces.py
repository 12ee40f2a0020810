"""Connected cells of equal value, in a flat block whose border is zero."""

from typing import Any

import numpy as np

from dosna_like._kernels.compiling import helper, kernel
from dosna_like.base.grid import Array


@helper
def root(forest: Array, node: Any) -> Any:
    """It halves the path on its way."""
    place = np.uint64(node)
    while np.uint64(forest[place]) != place:
        forest[place] = forest[np.uint64(forest[place])]
        place = np.uint64(forest[place])
    return np.int64(place)


@kernel
def connect_equal(values: Array, steps: Array, pieces: Array) -> int:
    """Number the pieces from 1, in the order of their first cells, and return their count.

    Cells connect if they lie one of the ascending, positive `steps` apart. `pieces` starts as zeros.
    """
    forest, count = np.empty(len(values) + 1, np.int32), 0
    in_runs = len(steps) > 0 and steps[0] == 1
    for cell in range(len(values)):
        value = values[cell]
        if not value:
            continue
        goes_on = in_runs and values[np.uint64(cell - 1)] == value
        if goes_on:
            pieces[cell] = pieces[np.uint64(cell - 1)]
        else:
            count += 1
            pieces[cell] = forest[count] = count
        for number in range(in_runs, len(steps)):
            other = cell - steps[number]
            # Two runs that lie side by side need only one link.
            if values[np.uint64(other)] == value and not (goes_on and values[np.uint64(other - 1)] == value):
                one, two = root(forest, pieces[cell]), root(forest, pieces[np.uint64(other)])
                forest[max(one, two)] = min(one, two)
    forest[0], total = 0, 0
    for node in range(1, count + 1):
        total += forest[node] == node
        forest[node] = total if forest[node] == node else forest[forest[node]]
    for cell in range(len(pieces)):
        pieces[cell] = forest[np.uint64(pieces[cell])]
    return total
