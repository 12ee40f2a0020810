"""Running a rank's share of blocks on its threads, with a progress bar and an early stop."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dosna_like._grid import Region, Shape, region_text, share, size_text
from dosna_like._ranks import Group
from dosna_like._ranks.group import PROGRESS, STOP
from dosna_like._ranks.wire import user_failure
from dosna_like._system import host
from dosna_like._system.threads import for_each, in_order

_T = TypeVar("_T")
_R = TypeVar("_R")

_REPORT_EVERY = 0.25  # Seconds.


@dataclass(frozen=True)
class Job:
    """One collective call, as this rank sees it."""

    call: str
    group: Group
    threads: int
    progress: bool | None = None
    only_rank: int | None = None
    """The rank that does all the work, because it alone holds the input."""

    def mine(self, count: int) -> range:
        if self.only_rank is None:
            return share(count, self.group.rank, self.group.size)
        return range(count if self.group.rank == self.only_rank else 0)

    def user(self, func: Callable[..., _R], region: Region, /, *args: Any, **kwargs: Any) -> _R:
        """Call a user's function for a block."""
        try:
            return func(*args, **kwargs)
        except Exception as error:
            raise user_failure(error, self.group.rank, self.call, f"block {region_text(region)}") from error

    def threads_for(self, blocks: Shape, nbytes: int) -> int:
        """How many blocks that need `nbytes` each may be in work at once. Raises if not even one fits."""
        free = host.rank_memory() if nbytes > 1 << 22 else 1 << 40
        if nbytes > free:
            raise MemoryError(
                f"{self.call} needs about {size_text(nbytes)} for each block of {blocks}, but this rank has "
                f"{size_text(free)} of memory; choose smaller blocks= or chunks=, a smaller halo, "
                "or fewer ranks per host"
            )
        return max(1, min(self.threads, free // max(1, 2 * nbytes)))

    def run(self, task: Callable[[_T], object], items: Sequence[_T], total: int, threads: int) -> None:
        """Collective. Do this rank's `items`, of `total` on all ranks, in any order."""
        with self.tracked(total) as tracker:

            def step(item: _T) -> None:
                task(item)
                tracker.advance()

            for_each(step, items, threads, tracker.keep_going)

    def fold(self, task: Callable[[int], _R], absorb: Callable[[_R], None], total: int, threads: int) -> None:
        """Collective. Absorb, in order, the results of this rank's share of `total` tasks."""
        with (
            self.tracked(total) as tracker,
            contextlib.closing(in_order(task, self.mine(total), threads)) as results,
        ):
            for result in results:
                absorb(result)
                tracker.advance()
                if not tracker.keep_going():
                    break

    @contextlib.contextmanager
    def tracked(self, total: int) -> Iterator["Tracker"]:
        """Collective. A failure on one rank makes the others stop early, and is raised on all."""
        group = self.group
        host.recycle_buffers()
        shown = group.first(
            lambda: total > 1 and host.at_terminal() if self.progress is None else self.progress
        )
        tracker = Tracker(self, total, shown)
        group.on_wait = tracker.report
        try:
            with group.together():
                try:
                    yield tracker
                except BaseException:
                    tracker.stop_others()
                    raise
                tracker.report(now=True)
            tracker.complete()
        finally:
            group.on_wait = lambda: None
            tracker.close()


class Tracker:
    """Counts finished tasks. Only `advance` may be called from other threads."""

    def __init__(self, job: Job, total: int, shown: bool) -> None:
        self._group, self._shown, self._total = job.group, shown, total
        self._counter, self._done = itertools.count(1), 0
        self._counts: dict[int, int] = {}
        self._reported, self._due = 0, time.monotonic() + _REPORT_EVERY
        self._stopped = False
        self._bar = _bar(job, total) if shown and job.group.rank == 0 else None

    def advance(self) -> None:
        self._done = next(self._counter)

    def keep_going(self) -> bool:
        if time.monotonic() >= self._due:
            self._stopped = self._stopped or bool(self._group.notes(STOP))
            self.report()
        return not self._stopped

    def report(self, now: bool = False) -> None:
        if not now and time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REPORT_EVERY
        if self._bar is not None:
            self._counts.update(self._group.notes(PROGRESS))
            self._bar.update(self._done + sum(self._counts.values()) - self._bar.n)
        elif self._shown and self._done != self._reported:
            self._reported = self._done
            self._group.post(0, PROGRESS, self._done)

    def stop_others(self) -> None:
        if not self._stopped and not self._group.notes(STOP):
            for rank in set(range(self._group.size)) - {self._group.rank}:
                self._group.post(rank, STOP)

    def complete(self) -> None:
        if self._bar is not None:
            self._bar.update(self._total - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _bar(job: Job, total: int) -> Any:
    from tqdm import tqdm

    # tqdm's defaults would leave a monitor thread behind, and make a lock between processes.
    quiet = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    return quiet(total=total, desc=job.call, unit="block", delay=0 if job.progress else 1.5, ncols=80)
