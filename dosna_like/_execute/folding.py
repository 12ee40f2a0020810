"""The sink of reductions. Its result depends on neither the ranks nor the order in which blocks come."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.runner import joined, run
from dosna_like._execute.sinks import Sink
from dosna_like._graph.derived import computes
from dosna_like._graph.reduced import collapsed
from dosna_like._graph.statistics import MergeTree, Nodes
from dosna_like._plan.blocks import scan_blocks
from dosna_like.base.grid import Array, Region, Shape, Tiling, whole
from dosna_like.storage import Source

_T = TypeVar("_T")


class _Fold(Sink, Generic[_T]):
    cell_bytes = 24

    def __init__(self, blocks: Tiling, axes: Shape, folding: "Folding[_T]") -> None:
        others = [axis for axis in range(len(blocks.shape)) if axis not in axes]
        self._blocks, self._of_block, self._order = blocks, folding.of_block, [*others, *sorted(axes)]
        self._count = math.prod(blocks.grid[axis] for axis in axes)
        self.tree = MergeTree(self._count, folding.merge)
        self.block_bytes = folding.block_bytes

    def combine(self, own: Nodes[_T], other: Nodes[_T]) -> Nodes[_T]:
        """The trees of two ranks."""
        self.tree.nodes = own
        for key, value in other.items():
            self.tree.add(*key, value)
        return own

    def numbers(self) -> Sequence[int]:
        """The blocks of one result follow each other, so that a rank merges most of them as they come."""
        if self._order == sorted(self._order):
            return range(len(self._blocks))
        numbers: list[int] = (
            np.arange(len(self._blocks)).reshape(self._blocks.grid).transpose(self._order).ravel().tolist()
        )
        return numbers

    @np.errstate(all="ignore")
    def write(self, region: Region, values: Array) -> None:
        number = 0
        for axis in self._order:
            number = number * self._blocks.grid[axis] + region[axis].start // self._blocks.tile[axis]
        self.tree.add(number // self._count, 0, number % self._count, self._of_block(values, region))


class Folding(NamedTuple, Generic[_T]):
    """`merge` must not raise. `block_bytes` is the memory that `of_block` needs whatever the block's size."""

    source: Source
    of_block: Callable[[Array, Region], _T]
    merge: Callable[[_T, _T], _T]
    block_bytes: int = 0


def fold_along(
    job: Job, foldings: Sequence[Folding[_T]], axes: Shape, blocks: Shape
) -> list[list[tuple[Region, _T]]]:
    """Collective. For each source, its blocks' results merged along `axes`. One pass serves them all.

    The sources have one shape. Each region has length 1 in those axes.
    """
    shape = foldings[0].source.layout.shape
    if not all(shape):
        with np.errstate(all="ignore"):
            found = [x.of_block(np.empty(shape, x.source.layout.dtype), whole(shape)) for x in foldings]
        return [[(whole(collapsed(shape, axes)), value)] for value in found]

    sinks = [_Fold(Tiling(shape, blocks), axes, each) for each in foldings]
    source, sink = joined([(each.source, own) for each, own in zip(foldings, sinks, strict=True)])
    run(job, source, blocks, sink, sinks[0].numbers())
    with np.errstate(all="ignore"):
        trees = [job.group.fold(each.tree.nodes, each.combine) for each in sinks]
    if any(computes(each.source) for each in foldings):
        job.report_losses()
    results = Tiling(collapsed(shape, axes), collapsed(blocks, axes))
    return [[(results[key[0]], value) for key, value in nodes.items()] for nodes in trees]


def fold(
    job: Job,
    source: Source,
    of_block: Callable[[Array], _T],
    merge: Callable[[_T, _T], _T],
    block_bytes: int = 0,
) -> _T:
    """Collective. `fold_along` all axes."""
    axes = tuple(range(len(source.layout.shape)))
    folding = Folding(source, lambda block, _: of_block(block), merge, block_bytes)
    return fold_along(job, [folding], axes, scan_blocks(source, axes))[0][0][1]
