"""Which positions of an epoch's order a rank gets in a step. Pure arithmetic."""

from typing import NamedTuple

import numpy as np

from dosna_like.base.grid import Array, portion

LAST = ("short", "pad", "drop")


class Position(NamedTuple):
    """A place between two steps."""

    epoch: int
    step: int = 0
    rows_moved: int = 0
    """The rows that the earlier steps have left to the later ones. It depends on the ranks that took them."""


_BEGINNING = Position(0)


class Shard(NamedTuple):
    """One rank's part of a global batch."""

    valid: range
    """The rank's valid rows, as positions in the epoch's order."""
    padding: int
    """How many masked rows follow them."""
    repeated: int
    """The position that the masked rows repeat."""
    global_count: int

    def positions(self) -> range | Array:
        """Those of the valid rows, and then those of the padding."""
        if not self.padding:
            return self.valid
        return np.append(np.arange(self.valid.start, self.valid.stop), np.full(self.padding, self.repeated))


def step_count(count: int, batch_size: int, last: str) -> int:
    return count // batch_size if last == "drop" else -(-count // batch_size)


def shard_of(
    count: int, batch_size: int, last: str, step: int, rank: int, ranks: int, start: Position = _BEGINNING
) -> Shard:
    """A step's rows go to the ranks in contiguous runs, and the first ranks take the remainder.

    With "short", the steps before the last give up rows until every rank has one in each step, if they can.
    """
    steps, moved = step_count(count, batch_size, last), start.rows_moved
    left = count - start.step * batch_size + moved
    least = ranks if last == "short" and left >= (steps - start.step) * ranks else 1
    first, end = (min(n * batch_size - moved, count - (steps - n) * least) for n in (step, step + 1))
    own = portion(rows := end - first, rank, ranks)
    wanted = -(-batch_size // ranks) if last == "pad" else max(1, len(own))
    return Shard(range(first + own.start, first + own.stop), wanted - len(own), first + own.stop - 1, rows)
