"""The room that a handle has freed by rewriting compressed chunks, and may use again.

Nothing on disk records it, so no other process knows of it, and a kill only leaves it unused.
"""

import os


class FreedSpace:
    """Its users hold the file's lock for metadata."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._gaps: list[tuple[int, int]] = []

    def _own(self) -> list[tuple[int, int]]:
        if self._pid != os.getpid():  # A forked child must leave them to its parent.
            self._pid, self._gaps = os.getpid(), []
        return self._gaps

    def add(self, start: int, stop: int) -> None:
        gaps = self._own()
        for gap in [gap for gap in gaps if gap[1] == start or gap[0] == stop]:
            gaps.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        gaps.append((start, stop))
        if len(gaps) > 256:
            gaps.remove(min(gaps, key=lambda gap: gap[1] - gap[0]))

    def take(self, size: int, end: int) -> int:
        """The first place that has room, which may reach past the file's `end`."""
        gaps = self._own()
        fitting = [gap for gap in gaps if gap[1] - gap[0] >= size or gap[1] == end]
        if not fitting:
            return end
        gaps.remove(gap := min(fitting))
        if gap[0] + size < gap[1]:
            gaps.append((gap[0] + size, gap[1]))
        return gap[0]
