"""Which places of an epoch's order a rank gets in a step. Pure arithmetic."""

from typing import NamedTuple

from dosna_like._grid import portion

LAST = ("short", "pad", "drop")


class Hand(NamedTuple):
    places: range
    """The rank's valid rows, as places in the epoch's order."""
    fillers: int
    """How many masked rows follow them."""
    repeated: int
    """The place that the fillers repeat."""
    global_count: int


def step_count(count: int, batch_size: int, last: str) -> int:
    return count // batch_size if last == "drop" else -(-count // batch_size)


def deal(count: int, batch_size: int, last: str, step: int, rank: int, ranks: int) -> Hand:
    """A step's rows go to the ranks in contiguous runs, and the first ranks take the remainder."""
    first = step * batch_size
    rows = min(batch_size, count - first)
    own = portion(rows, rank, ranks)
    wanted = -(-batch_size // ranks) if last == "pad" else max(1, len(own))
    return Hand(range(first + own.start, first + own.stop), wanted - len(own), first + own.stop - 1, rows)
