"""What a plan may use, and the results that it keeps for a while."""

from typing import Literal, NamedTuple, TypeAlias

from dosna_like.base.grid import MIB, Array, Region
from dosna_like.storage import Layout, Source

SMALL = 32 * MIB
"""Every rank may hold a result up to this size, and the chunks of such an input stay in the cache."""


class Resources(NamedTuple):
    """The same on every rank."""

    ranks: int
    threads: int
    memory: int
    """For each rank."""
    pooled: int
    """How much of all ranks' memory may hold results that every rank can read."""
    spills: bool = True
    """False if there is no room for scratch."""
    sweeps: bool = True
    """False if the blocks must be computed in their own order."""
    held: int = 0
    """How much of the memory of a rank holds such results already."""

    @property
    def small(self) -> int:
        return min(SMALL, self.memory // 8)

    @property
    def cached(self) -> int:
        """The most that the page cache is likely to hold. By default, `memory` is half of what is free."""
        return 2 * self.ranks * self.memory

    @property
    def for_blocks(self) -> int:
        """The chunk cache takes the rest."""
        return self.memory - self.held - min(128 * MIB, self.memory // 8)

    def place_for(self, nbytes: int) -> "Place | None":
        if nbytes <= self.small:
            return "every rank"
        return "memory" if nbytes <= self.pooled else "scratch" if self.spills else None

    def less(self, temporary: "Temporary") -> "Resources":
        """What is left while a result is kept."""
        nbytes = temporary.layout.nbytes * (temporary.place == "memory")
        return self._replace(pooled=self.pooled - nbytes, held=self.held + nbytes // self.ranks)


Place: TypeAlias = Literal["every rank", "memory", "scratch", "ring"]
"""Whole on each rank, spread over the ranks' memory, in a file, or a few planes at a time."""


class Temporary(Source):
    """Stands for a result that an earlier stage keeps. The executor puts that result in its place."""

    def __init__(self, layout: Layout, place: Place, step: Source | None = None) -> None:
        self.layout, self.place, self.step = layout, place, step
        """The `step` is the one whose values it has, if other stages may need those too."""

    def read_into(self, region: Region, out: Array) -> None:
        raise AssertionError("a plan holds no values")
