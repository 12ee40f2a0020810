"""Counting the tasks that all ranks have done, for a progress bar, and telling them to stop early."""

import threading
import time
from typing import Any

from dosna_like._ranks import Group
from dosna_like._ranks.group import PROGRESS, STOP

_REPORT_EVERY = 0.25  # Seconds.


class Progress:
    """Only `advance` may be called from other threads."""

    def __init__(self, group: Group, call: str, total: int, shown: bool, at_once: bool) -> None:
        self.done, self.stopped = 0, False
        self._group, self._shown, self._total, self._lock = group, shown, total, threading.Lock()
        self._counts: dict[int, int] = {}
        self._reported, self._due, self._since = 0, time.monotonic() + _REPORT_EVERY, group.exchanges
        self._bar = _bar(call, total, at_once) if shown and group.rank == 0 else None

    def advance(self) -> None:
        with self._lock:
            self.done += 1

    def keep_going(self) -> bool:
        if time.monotonic() >= self._due:
            self.stopped = self.stopped or bool(self._group.notes(STOP, self._since))
            self.report()
        return not self.stopped

    def report(self, now: bool = False) -> None:
        if not now and time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REPORT_EVERY
        if self._bar is not None:
            self._counts.update(self._group.notes(PROGRESS, self._since))
            self._bar.update(self.done + sum(self._counts.values()) - self._bar.n)
        elif self._shown and self.done != self._reported:
            self._reported = self.done
            self._group.post(0, PROGRESS, self.done)

    def stop_others(self) -> None:
        if not self.stopped and not self._group.notes(STOP, self._since):
            for rank in set(range(self._group.size)) - {self._group.rank}:
                self._group.post(rank, STOP)
        self.stopped = True

    def complete(self) -> None:
        if self._bar is not None:
            self._bar.update(self._total - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _bar(call: str, total: int, at_once: bool) -> Any:
    from tqdm import tqdm

    # tqdm's defaults would leave a monitor thread behind, and make a lock between processes.
    quiet = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    return quiet(total=total, desc=call, unit="block", delay=0 if at_once else 1.5, ncols=80)
