"""The kernels of the watershed.

A block is flat, and a cell's neighbours lie at `steps` from it, which ascend and include 0. Cells are ordered
by their height, then by their distance, and then by their place. Those of the border and outside the mask
have the height NaN and the basin 0. Callers allocate most arrays, which would take Numba long to compile.
"""

from typing import Any

import numpy as np

from dosna_like._kernels.compiling import helper, kernel
from dosna_like._kernels.pieces import root
from dosna_like.base.grid import Array

SEA = 1
"""The one basin of all cells that run down to a marker."""
_STRIP, _SHORT_STRIP = 512, 64  # Cells.
_LAST = np.iinfo(np.int64).max
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing.


@helper
def _is_lower(heights: Array, distances: Array, one: int, other: int) -> Any:
    a, b = np.uint64(one), np.uint64(other)
    nearer = (distances[a] < distances[b]) | ((distances[a] == distances[b]) & (one < other))
    return (heights[a] < heights[b]) | ((heights[a] == heights[b]) & nearer)


@helper
def _differ(one: Any, other: Any) -> Any:
    return (one != other) & (one != 0) & (other != 0)


@kernel
def descend(heights: Array, distances: Array, steps: Array, down: Array) -> None:
    """Give each cell the place of the lowest among itself and its neighbours."""
    lowest, nearest = np.empty(_STRIP, heights.dtype), np.empty(_STRIP, distances.dtype)
    ways, end = np.empty(_STRIP, np.int32), len(heights) - steps[-1]
    for left in range(steps[-1], end, _STRIP):
        count = min(_STRIP, end - left)
        for x in range(count):
            lowest[x], nearest[x], ways[x] = np.inf, np.inf, 0
        for step in steps:
            high, far, way = heights[left + step :], distances[left + step :], np.int32(step)
            for x in range(count):
                height, distance, least, near, best = high[x], far[x], lowest[x], nearest[x], ways[x]
                is_lower = (height < least) | ((height == least) & (distance < near))
                # Without the zero, LLVM makes this a masked store, which halves the speed.
                lowest[x] = (height if is_lower else least) + np.float32(0)
                nearest[x] = distance if is_lower else near
                ways[x] = way if is_lower else best
        found = down[left:]
        for x in range(count):
            found[x] = left + x + ways[x]


@kernel
def follow(down: Array, wanted: Array, numbers: Array, count: int) -> int:
    """Give each wanted cell the first number on its way down. A way that ends without one gets a new one.

    They follow `count`, and the last is returned.
    """
    for start in range(len(down)):
        if wanted[start] and not numbers[start]:
            cell = np.uint64(down[start])
            while not numbers[cell] and np.uint64(down[cell]) != cell:
                cell = np.uint64(down[cell])
            if not numbers[cell]:
                count += 1
                numbers[cell] = count
            number, cell = numbers[cell], np.uint64(start)
            while not numbers[cell]:
                numbers[cell], cell = number, np.uint64(down[cell])
    return count


@kernel
def mark_passes(basins: Array, heights: Array, distances: Array, step: int, table: Array, out: Array) -> None:
    """Look for the lowest cell over which each two basins connect, by one positive step.

    `table` starts as zeros, and has a row with two basins and their lowest cell so far. Its length is a power
    of two. A cell that must make room is marked in `out`.
    """
    end, last = len(basins) - step, np.uint64(len(table) - 1)
    for left in range(0, end, _SHORT_STRIP):
        count, found = _SHORT_STRIP if left + _SHORT_STRIP < end else end - left, False
        for x in range(count):
            found |= _differ(basins[np.uint64(left + x)], basins[np.uint64(left + step + x)])
        for cell in range(left, left + count * found):
            one, other = np.int64(basins[np.uint64(cell)]), np.int64(basins[np.uint64(cell + step)])
            if _differ(one, other):
                top = cell + step * _is_lower(heights, distances, cell, cell + step)
                pair = one << 32 | other if one < other else other << 32 | one
                slot = np.uint64(pair) * _SCATTER >> np.uint64(40) & last
                if table[slot, 0] != pair:
                    out[table[slot, 1]] |= table[slot, 0] != 0
                    table[slot, 0], table[slot, 1] = pair, top
                elif _is_lower(heights, distances, top, table[slot, 1]):
                    table[slot, 1] = top


@kernel
def span(
    basins: Array, heights: Array, distances: Array, steps: Array, passes: Array, forest: Array, out: Array
) -> int:
    """The basins' minimum spanning forest, from the ascending `passes`. Returns the number of its edges.

    In `forest` each basin starts as a root. An edge gets a row of `out`: its two basins, and their pass.
    """
    count = 0
    for cell in passes:
        own, one = basins[cell], root(forest, basins[cell])
        for step in steps:
            other = cell + step
            if other < 0 or other >= len(basins) or not _differ(own, basins[other]):
                continue
            two = root(forest, basins[other])
            if one != two and _is_lower(heights, distances, other, cell):
                one, two = (one, two) if one < two else (two, one)
                forest[two] = one
                out[count, 0], out[count, 1], out[count, 2] = own, basins[other], cell
                count += 1
    return count


@kernel
def link(ones: Array, others: Array, kept: Array, forest: Array, spills: Array) -> None:
    """Join the roots of `forest` by edges that ascend, as in Kruskal's algorithm. Node 0 is the sea.

    Each edge is replaced by the roots that it joined, or by zeros. A root is `kept` if any node under it is.
    `spills` starts as -1, and gets for each node the edge by which the sea reaches it.
    """
    for edge in range(len(ones)):
        child, parent = root(forest, ones[edge]), root(forest, others[edge])
        if kept[child] if kept[child] != kept[parent] else child < parent:
            child, parent = parent, child
        forest[child] = parent
        ones[edge], others[edge] = (child, parent) if child != parent else (0, 0)
    for edge in range(len(ones) - 1, -1, -1):
        if ones[edge]:
            spills[ones[edge]] = spills[others[edge]] if others[edge] else edge


@helper
def _place(rows: Array, width: int, cell: int) -> Any:
    """In the whole array."""
    row = np.uint32(cell) // np.uint32(width)
    return rows[row] + cell - np.int64(row) * width


@kernel
def drain(
    basins: Array,
    heights: Array,
    distances: Array,
    steps: Array,
    rows: Array,
    spills: Array,
    outlets: Array,
    down: Array,
    wet: Array,
    numbers: Array,
) -> None:
    """Turn the ways down the heights into those down the levels at which the cells flood.

    A cell is `wet` if it lies below its basin's entry of `spills`. It then leads to the basin's outlet; one
    that is negative lies beyond the block, and stands for the cell's entry of `numbers`. A dry cell that led
    to a wet one chooses again. `rows` has the place of each row in the whole array.
    """
    width = len(basins) // len(rows)
    for cell in range(len(basins)):
        if basins[cell] > SEA:
            spill, own = spills[basins[cell]], (np.float64(heights[cell]), np.float64(distances[cell]))
            level = spill.height, spill.distance
            wet[cell] = own < level or (own == level and _place(rows, width, cell) < spill.cell)
    for cell in range(len(basins)):
        if wet[cell]:
            outlet = outlets[basins[cell]]
            down[cell], numbers[cell] = outlet, -outlet * (outlet < 0)
        elif basins[cell] > SEA and wet[down[cell]]:
            lowest = np.inf, np.inf, _LAST
            for step in steps:
                other = cell + step
                if wet[other]:
                    spill = spills[basins[other]]
                    found = spill.height, spill.distance, spill.cell
                elif basins[other]:
                    found = (
                        np.float64(heights[other]),
                        np.float64(distances[other]),
                        _place(rows, width, other),
                    )
                else:
                    continue
                if found < lowest:
                    lowest, down[cell] = found, other
