"""Sets of chunk numbers, as text such as "0:100,105:106"."""

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Ranges(NamedTuple):
    """The ascending starts and stops of runs of numbers, one after the other."""

    edges: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Ranges":
        edges = tuple(map(int, text.replace(":", ",").split(","))) if text else ()
        if len(edges) % 2 or any(a >= b for a, b in itertools.pairwise(edges)):
            raise ValueError(f"{text[:40]!r} is no list of ranges")
        return cls(edges)

    def __str__(self) -> str:
        return ",".join(f"{run.start}:{run.stop}" for run in self.runs())

    def runs(self) -> list[range]:
        return list(map(range, self.edges[::2], self.edges[1::2]))

    def has(self, number: int) -> bool:
        return bool(bisect.bisect(self.edges, number) % 2)

    def joined(self, runs: Iterable[range]) -> "Ranges":
        edges: list[int] = []
        for run in sorted(filter(None, (*self.runs(), *runs)), key=lambda run: run.start):
            if edges and run.start <= edges[-1]:
                edges[-1] = max(edges[-1], run.stop)
            else:
                edges += run.start, run.stop
        return Ranges(tuple(edges))

    def including(self, numbers: Iterable[int]) -> "Ranges":
        return self.joined(range(number, number + 1) for number in numbers)

    def below(self, stop: int) -> "Ranges":
        return Ranges().joined(range(run.start, min(run.stop, stop)) for run in self.runs())
