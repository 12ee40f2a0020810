"""The level at which the sea floods each basin, over all ranks. Importing it loads Numba.

Basins are named as pieces are, and an edge is a pass between two of them. A basin floods at the highest
pass on its way to the sea, where the way is chosen so that this is as low as possible. A level is written as
an edge too, which leads straight to the sea.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dosna_like._comm.routing import Split, up_and_down
from dosna_like._execute.job import Job
from dosna_like._kernels import flooding
from dosna_like.base.grid import Array
from dosna_like.ndimage._uniting import JOINING, check_room

SEA = -1
"""Its name."""
EDGE = np.dtype([("one", "i8"), ("other", "i8"), ("height", "f8"), ("distance", "f8"), ("cell", "i8")])


def joined(edges: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0, EDGE), *edges])


def in_order(heights: Array, distances: Array, cells: Array) -> Array:
    """The indices that sort cells. Only those of equal height need NumPy's slow sort by several keys."""
    order, tied = heights.argsort(), np.zeros(len(heights) + 1, bool)
    ascending = heights[order]
    tied[1:-1] = ascending[1:] == ascending[:-1]
    own = order[places := np.flatnonzero(tied[1:] | tied[:-1])]
    order[places] = own[np.lexsort((cells[own], distances[own], heights[own]))]
    return order


def _linked(edges: Array, kept: Array) -> tuple[Array, Array, Array, Array]:
    """The edges in order, between the roots that they joined; which matter to `kept`; all names; `spills`."""
    edges = edges.take(in_order(edges["height"], edges["distance"], edges["cell"]))
    names, nodes = np.unique(np.concatenate([edges["one"], edges["other"], kept, [SEA]]), return_inverse=True)
    ones, others, chosen = np.split(nodes, [len(edges), 2 * len(edges)])
    is_kept, spills = np.zeros(len(names), bool), np.full(len(names), -1)
    is_kept[chosen] = True
    flooding.link(ones, others, is_kept, np.arange(len(names)), spills)
    edges["one"], edges["other"] = names[ones], names[others]
    return edges, is_kept[ones] & (ones != 0), names, spills


def reduced(edges: Array, kept: Array) -> Array:
    """Few edges, which join these basins and the sea at the same levels."""
    edges, matters, _, _ = _linked(edges, kept)
    return edges.compress(matters)


def levels(edges: Array) -> Array:
    """Those of all basins that the sea reaches, in the order of their names."""
    edges, _, names, spills = _linked(edges, np.empty(0, np.int64))
    found = edges.take(spills[spills >= 0])
    found["one"], found["other"] = names[spills >= 0], SEA
    return found


class Graph(NamedTuple):
    """The edges of a range of tiles. Those that leave it are in the graph at their other end too."""

    tiles: range
    edges: Array


def levels_over_ranks(job: Job, own: Graph) -> Array:
    """Collective. Those of the basins in this rank's graph. Only what joins it to others goes up the tree."""
    border, split = _merged(job, [own])
    return split(up_and_down(job.group, border, functools.partial(_merged, job), lambda _: joined([])))[0]


def _merged(job: Job, graphs: list[Graph]) -> tuple[Graph, Split[Array]]:
    check_room(job, JOINING * sum(x.edges.nbytes for x in graphs))
    tiles, edges = range(graphs[0].tiles.start, graphs[-1].tiles.stop), joined([x.edges for x in graphs])
    ends = _ends(edges)
    leaves = ((ends != SEA) & ((ends >> 32 < tiles.start) | (ends >> 32 >= tiles.stop))).any(0)
    inner = reduced(edges.compress(~leaves), ends[:, leaves].ravel()) if leaves.any() else edges[:0]

    def split(known: Array) -> list[Array]:
        found = levels(joined([*(x.edges for x in graphs), known]))
        return [found.compress(np.isin(found["one"], _ends(x.edges))) for x in graphs]

    return Graph(tiles, joined([inner, edges.compress(leaves)])), split


def _ends(edges: Array) -> Array:
    return np.stack([edges["one"], edges["other"]])
