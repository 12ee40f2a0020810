"""Sums of products, as in `einsum`. Each tile is one call of NumPy, and a reduction adds the tiles up."""

import math
from collections.abc import Hashable, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from dosna_like._graph.derived import Need, derived_layout
from dosna_like._graph.elementwise import astype
from dosna_like._graph.lines import longest_line
from dosna_like._graph.piecewise import TileByTile
from dosna_like._graph.reduced import Reduced, check_numeric
from dosna_like._graph.shaping import full
from dosna_like._graph.views import rearranged
from dosna_like.base.geometry import Dimension, agreed
from dosna_like.base.grid import Array, Region, Shape, cells_along, clip
from dosna_like.storage import Source

Labels: TypeAlias = Sequence[Hashable]
"""One for each axis. Axes with the same label run together, and those that the result lacks are summed."""


def contracted(
    sources: Sequence[Source], labels: Sequence[Labels], result: Labels, dtype: np.dtype[Any]
) -> Source:
    """An axis of length 1 is broadcast."""
    numbers = {label: n for n, label in enumerate(dict.fromkeys(x for own in labels for x in own))}
    lengths = [1] * len(numbers)
    for source, own in zip(sources, labels, strict=True):
        check_numeric(source, "a product")
        for label, length in zip(own, source.layout.shape, strict=True):
            if length != 1 and lengths[numbers[label]] not in (1, length):
                shapes = " and ".join(str(each.layout.shape) for each in sources)
                raise ValueError(
                    f"in a product of {shapes}, lengths {lengths[numbers[label]]} and {length} meet"
                )
            lengths[numbers[label]] = lengths[numbers[label]] if length == 1 else length
    operands = []
    for source, own in zip(sources, labels, strict=True):
        axes = [a for a, label in enumerate(own) if source.layout.shape[a] == lengths[numbers[label]]]
        view = source if len(axes) == len(own) else rearranged(source, axes)
        operands.append((view, [numbers[own[axis]] for axis in axes]))
    kept = [numbers[label] for label in result]
    if not all(lengths):
        return full(sources[0].layout, tuple(lengths[label] for label in kept), np.zeros((), dtype))
    terms = _Terms(operands, kept, lengths, np.dtype(np.float32) if dtype.char == "e" else dtype)
    if not (count := len(terms.layout.shape) - len(kept)):
        return astype(terms, dtype)
    total = Reduced(terms, "any" if dtype.kind == "b" else "sum", tuple(range(count)), False, 0, terms.tile)
    return astype(rearranged(total, range(count, count + len(kept))), dtype)


def _steps(
    arrays: Sequence[Sequence[int]], lengths: Sequence[int], chunks: Sequence[int], most: int
) -> Shape:
    """How much of each label a tile takes, so that no array has more than `most` cells.

    If one array is too large, it is cut between its chunks. If several are, cubes read the least again.
    """
    steps = list(lengths)

    def size(labels: Sequence[int]) -> int:
        return math.prod(steps[label] for label in labels)

    by_chunks = len({frozenset(own) for own in arrays if size(own) > most}) == 1
    while size(largest := max(arrays, key=size)) > most:
        label = max(largest, key=lambda x: (by_chunks and max(1, steps[x] // chunks[x]), steps[x]))
        unit = chunks[label] if steps[label] >= 2 * chunks[label] else 1
        steps[label] = -(-steps[label] // (2 * unit)) * unit
    return tuple(steps)


class _Terms(TileByTile):
    """The result, after an axis for each summed label that the tiles cut. Those axes count the tiles."""

    local, tolerated, uses_blas = True, 1.5, True

    def __init__(
        self,
        operands: Sequence[tuple[Source, list[int]]],
        kept: list[int],
        lengths: list[int],
        dtype: np.dtype[Any],
    ) -> None:
        sources, self._labels = [source for source, _ in operands], [own for _, own in operands]
        by_size = sorted(operands, key=lambda each: each[0].layout.nbytes)
        chunks = {x: n for source, own in by_size for x, n in zip(own, source.layout.chunks, strict=True)}
        most = max(1, longest_line() // (2 * dtype.itemsize))
        self._steps = steps = _steps(
            [*self._labels, kept], lengths, [chunks[x] for x in sorted(chunks)], most
        )
        self._summed = [x for x, n in enumerate(lengths) if x not in kept and steps[x] < n]
        self._kept, self._lengths = kept, lengths
        shape = (*(-(-lengths[x] // steps[x]) for x in self._summed), *(lengths[x] for x in kept))
        tile = (*[1] * len(self._summed), *(steps[x] for x in kept))
        layout = derived_layout(by_size[-1][0].layout, shape, dtype, clip(tile, shape))
        super().__init__(sources, layout, tile, (self._labels, kept, steps))
        self.decodes = True

    def reads(self, tiles: Region) -> list[Need]:
        parts = {label: slice(0, length) for label, length in enumerate(self._lengths)}
        for label, part in zip(self._summed, tiles, strict=False):
            parts[label] = cells_along(part, self._steps[label], self._lengths[label])
        parts |= zip(self._kept, tiles[len(self._summed) :], strict=True)
        return [(n, tuple(parts[label] for label in own)) for n, own in enumerate(self._labels)]

    def work_bytes(self, region: Region) -> int:
        arrays = [*self._labels, self._kept]
        return 2 * self.layout.dtype.itemsize * sum(math.prod(self._steps[x] for x in own) for own in arrays)

    def fill(self, tile: Region, inputs: Sequence[Source], out: Array) -> None:
        blocks = (inputs[n].peek(part).astype(out.dtype, copy=False) for n, part in self.reads(tile))
        arguments = [each for pair in zip(blocks, self._labels, strict=True) for each in pair]
        out[...] = np.einsum(*arguments, self._kept, optimize=len(inputs) > 1 and out.dtype.kind in "fc")

    def located(self, inputs: Sequence[Sequence[Dimension]]) -> list[Dimension]:
        axes = [
            pair
            for own, found in zip(self._labels, inputs, strict=True)
            for pair in zip(own, found, strict=True)
        ]
        kept = (agreed([found for own, found in axes if own == label]) for label in self._kept)
        return [*[Dimension()] * len(self._summed), *kept]

    def keeps_whole(self, inputs: Sequence[Set[int]]) -> Set[int]:
        largest = max(range(len(inputs)), key=lambda n: self.inputs[n].layout.nbytes)
        whole = {self._labels[largest][axis] for axis in inputs[largest]}
        return {axis for axis, label in enumerate(self._kept, len(self._summed)) if label in whole}
