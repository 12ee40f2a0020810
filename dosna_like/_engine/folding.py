"""The sink of reductions. Its result depends on neither the ranks nor the order in which blocks come."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from dosna_like._engine.job import Job
from dosna_like._engine.runner import Sink, run
from dosna_like._grid import Array, Region, Shape, Tiling, whole
from dosna_like._sources.derived import computes
from dosna_like._sources.reduced import collapsed, scan_blocks
from dosna_like._sources.statistics import MergeTree, Nodes
from dosna_like.storage import Source

_T = TypeVar("_T")


class _Fold(Sink, Generic[_T]):
    cell_bytes = 24

    def __init__(
        self,
        blocks: Tiling,
        axes: Shape,
        of_block: Callable[[Array, Region], _T],
        merge: Callable[[_T, _T], _T],
    ) -> None:
        others = [axis for axis in range(len(blocks.shape)) if axis not in axes]
        self._blocks, self._of_block, self._order = blocks, of_block, [*others, *sorted(axes)]
        self._count = math.prod(blocks.grid[axis] for axis in axes)
        self.tree = MergeTree(self._count, merge)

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


def fold_along(
    job: Job,
    source: Source,
    axes: Shape,
    of_block: Callable[[Array, Region], _T],
    merge: Callable[[_T, _T], _T],
    block_bytes: int = 0,
) -> list[tuple[Region, _T]]:
    """Collective. Merge the blocks' results along `axes`. Each region has length 1 in those axes.

    `merge` must not raise. `block_bytes` is the memory that `of_block` needs whatever the block's size.
    """
    layout = source.layout
    if not all(layout.shape):
        with np.errstate(all="ignore"):
            found = of_block(np.empty(layout.shape, layout.dtype), whole(layout.shape))
        return [(whole(collapsed(layout.shape, axes)), found)]
    blocks = scan_blocks(source, axes)
    sink = _Fold(Tiling(layout.shape, blocks), axes, of_block, merge)
    sink.block_bytes = block_bytes
    run(job, source, blocks, sink, sink.numbers())

    def combine(own: Nodes[_T], other: Nodes[_T]) -> Nodes[_T]:
        sink.tree.nodes = own
        for key, value in other.items():
            sink.tree.add(*key, value)
        return own

    with np.errstate(all="ignore"):
        nodes = job.group.fold(sink.tree.nodes, combine)
    if computes(source):
        job.report_losses()
    results = Tiling(collapsed(layout.shape, axes), collapsed(blocks, axes))
    return [(results[key[0]], value) for key, value in nodes.items()]


def fold(
    job: Job,
    source: Source,
    of_block: Callable[[Array], _T],
    merge: Callable[[_T, _T], _T],
    block_bytes: int = 0,
) -> _T:
    """Collective. `fold_along` all axes."""
    axes = tuple(range(len(source.layout.shape)))
    return fold_along(job, source, axes, lambda block, _: of_block(block), merge, block_bytes)[0][1]
