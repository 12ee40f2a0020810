"""Sums over the runs of equal labels in a block. Each label has a row in the results."""

from typing import Any

import numpy as np

from dosna_like._kernels.compiling import helper, kernel
from dosna_like.base.grid import Array

_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


@kernel
def group_runs(labels: Array, edges: Array) -> tuple[Array, Array, Array]:
    """The runs whose labels are not zero, the row of each, and the first run of each row."""
    runs, keys, count = np.empty(len(edges), np.int64), np.empty(len(edges), np.uint64), 0
    for run in range(len(edges) - 1):
        key = labels[np.uint64(edges[run])]
        runs[np.uint64(count)], keys[np.uint64(count)] = run, key
        count += key != 0
    capacity = 2
    while capacity < 2 * count:
        capacity *= 2
    table, rows, firsts = np.empty(capacity, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    found, known, last = np.empty(count, np.uint64), 0, np.uint64(capacity - 1)
    table[:] = -1  # A hash table of positions in `found`.
    for number in range(count):
        key = keys[number]
        slot = key * _SCATTER >> np.uint64(32) & last
        while table[slot] >= 0 and found[np.uint64(table[slot])] != key:
            slot = slot + np.uint64(1) & last
        if table[slot] < 0:
            table[slot], found[known], firsts[known] = known, key, runs[number]
            known += 1
        rows[number] = table[slot]
    return runs[:count], rows, firsts[:known]


@kernel
def add_runs(edges: Array, runs: Array, rows: Array, like: Array, boxes: Array, scatter: Array) -> Array:
    """Each row's size. For each row and axis, `boxes` gets the sum of indices, the start and the stop.

    `scatter` gets, for each two axes, the sum of the products of the cells' deviations from their mean.
    `like` has the block's shape. Its type fixes the number of axes, so the loops over those are unrolled.
    """
    shape = like.shape
    size, index = np.zeros(len(boxes), np.int64), np.zeros(len(shape), np.int64)
    last, width, line = len(shape) - 1, shape[-1], 0
    anchors, away = np.empty((len(boxes), len(shape))), np.empty(len(shape))
    for number in range(len(runs)):
        run, row = np.uint64(runs[number]), np.uint64(rows[number])
        first, length = edges[run], edges[run + np.uint64(1)] - edges[run]
        while first >= line + width:
            line, axis = line + width, last - 1
            index[axis] += 1
            while index[axis] == shape[axis]:
                index[axis], axis = 0, axis - 1
                index[axis] += 1
        for axis in range(len(shape)):  # Counting from a cell of its own keeps the squares small.
            middle = first - line + (length - 1) / 2 if axis == last else index[axis]
            if not size[row]:
                anchors[row, axis] = middle
            away[axis] = middle - anchors[row, axis]
            for other in range(axis + 1):
                scatter[row, axis, other] += length * away[axis] * away[other]
        scatter[row, last, last] += length * (length * length - 1.0) * (1 / 12)
        size[row] += length
        for axis in range(last):
            _add_span(boxes, row, np.uint64(axis), index[axis] * length, index[axis], index[axis] + 1)
        first -= line
        _add_span(boxes, row, np.uint64(last), (2 * first + length - 1) * length >> 1, first, first + length)
    for label in range(len(boxes)):
        for axis in range(len(shape)):
            away[axis] = boxes[label, axis, 0] - size[label] * anchors[label, axis]
            for other in range(axis + 1):
                scatter[label, axis, other] -= away[axis] * away[other] / size[label]
                scatter[label, other, axis] = scatter[label, axis, other]
    return size


@helper
def _add_span(boxes: Array, row: Any, axis: Any, moment: int, start: int, stop: int) -> None:
    boxes[row, axis, 0] += moment
    boxes[row, axis, 1] = min(boxes[row, axis, 1], start)
    boxes[row, axis, 2] = max(boxes[row, axis, 2], stop)


@kernel
def add_values(values: Array, edges: Array, runs: Array, rows: Array, size: Array, firsts: Array) -> Any:
    """Each row's sum, mean, squared deviations, minimum and maximum. `firsts` has one of its values.

    It takes two passes, so that a large mean costs the deviations no precision. NaN spreads, as in NumPy.
    """
    total, low, high = np.zeros_like(firsts), firsts.copy(), firsts.copy()
    mean, squares = np.zeros(len(size)), np.zeros(len(size))
    for number in range(len(runs)):
        row = rows[number]
        exact, rounded, least, most = total[row], 0.0, low[row], high[row]
        for cell in range(edges[runs[number]], edges[runs[number] + 1]):
            value = values[np.uint64(cell)]
            exact, rounded = exact + value, rounded + value
            least = value if (value < least) | (value != value) else least
            most = value if (value > most) | (value != value) else most
        total[row], low[row], high[row] = exact, least, most
        mean[row] += rounded
    for row in range(len(size)):
        mean[row] /= size[row]
    for number in range(len(runs)):
        row, rounded = rows[number], 0.0
        for cell in range(edges[runs[number]], edges[runs[number] + 1]):
            deviation = values[np.uint64(cell)] - mean[row]
            rounded += deviation * deviation
        squares[row] += rounded
    return total, mean, squares, low, high
