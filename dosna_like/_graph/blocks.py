"""The search for a shape of tile that repeats little work."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dosna_like.base.grid import MIB, Shape, clip, visits, with_axis

SMALLEST = 2 * MIB
"""Below this, the cost of a block is mostly overhead."""
LARGEST = 48 * MIB

_CHEAP = 1.3


class Cost(NamedTuple):
    """Of working in blocks of some shape."""

    repeats: float
    """The work, over that of doing all at once."""
    nbytes: int
    """Of the largest array for one block."""


def spanning(shape: Shape, unit: Shape, itemsize: int, tile: Shape) -> Shape:
    """A multiple of `unit` that reads little twice, from an input that is read in whole tiles."""
    least = clip(unit, shape)
    return widened(shape, least, lambda each: Cost(visits(shape, tile, each), math.prod(each) * itemsize))


def widened(shape: Shape, blocks: Shape, cost: Callable[[Shape], Cost], largest: int | None = None) -> Shape:
    """Double the blocks along the best axis, for as long as that saves work and they fit."""
    now, largest = cost(blocks), LARGEST if largest is None else largest
    while now.repeats > _CHEAP:
        doubled = (clip(with_axis(blocks, a, 2 * blocks[a]), shape) for a in range(len(shape)))
        options = [(cost(each), each) for each in doubled if each != blocks]
        options = [option for option in options if option[0].nbytes <= max(largest, 1.25 * now.nbytes)]
        best = min(options, key=lambda option: (option[0].repeats, option[1]), default=None)
        if not best or best[0].repeats > 0.97 * now.repeats:
            break
        now, blocks = best
    return blocks
