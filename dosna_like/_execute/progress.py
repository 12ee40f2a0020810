"""Counting the tasks that all ranks have done, to show the progress, and telling them to stop early."""

import threading
import time
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from dosna_like._comm import Group
from dosna_like._comm.group import PROGRESS, STOP, say
from dosna_like.base import launcher

_REPORT_EVERY, _LINE_EVERY = 0.25, 30.0  # Seconds.

Display: TypeAlias = Literal["bar", "delayed bar", "lines"] | None


def display_for(progress: bool | None, terminal: bool, total: int, ranks: int) -> Display:
    """What `progress=` means. It and `terminal` are those of rank 0."""
    if progress is not None:
        return "bar" if progress else None
    if total > 1 and terminal:
        return "delayed bar"
    return "lines" if ranks > 1 or launcher.is_first_process() else None


class Progress:
    """A rank tells its parent the count of its subtree. Only `advance` may be called from other threads."""

    def __init__(self, group: Group, call: str, total: int, display: Display) -> None:
        self.done, self.stopped = 0, False
        self.group, self._total, self._lock = group, total, threading.Lock()
        self._counts: dict[int, int] = {}
        self._reported, self._due, self.since = 0, time.monotonic() + _REPORT_EVERY, group.exchanges
        # Most calls end long before their first line, and then send no counts.
        self._shown, self._pause = bool(display), _LINE_EVERY / 10 if display == "lines" else _REPORT_EVERY
        self._report_due = time.monotonic() + self._pause
        self._bar: Any = None
        if display and group.rank == 0:
            self._bar = _Lines(call, total) if display == "lines" else _bar(call, total, display == "bar")

    def advance(self) -> None:
        with self._lock:
            self.done += 1

    def keep_going(self) -> bool:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REPORT_EVERY
            self.stopped = self.stopped or bool(self.group.notes(STOP, self.since))
            self.report()
        return not self.stopped

    def report(self) -> None:
        if not self._shown or time.monotonic() < self._report_due:
            return
        self._report_due = time.monotonic() + self._pause
        self._counts.update(self.group.notes(PROGRESS, self.since))
        done = self.done + sum(self._counts.values())
        if self.group.parent is None:
            self._bar.update(done - self._bar.n)
        elif done != self._reported:
            self._reported = done
            self.group.post(self.group.parent, PROGRESS, done)

    def stop_others(self) -> None:
        if not self.stopped:
            self.group.stop_others()
        self.stopped = True

    def complete(self) -> None:
        if self._bar is not None:
            self._bar.update(self._total - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Lines:
    """Stands in for a bar where the output goes to a log."""

    def __init__(self, call: str, total: int) -> None:
        self.n, self._call, self._total = 0, call, total
        self._started = self._printed = time.monotonic()

    def update(self, more: int) -> None:
        self.n += more
        if (now := time.monotonic()) - self._printed >= _LINE_EVERY:
            self._printed, elapsed = now, timedelta(seconds=round(now - self._started))
            say(f"{self._call} has done {self.n:,} of {self._total:,} blocks in {elapsed}")

    def close(self) -> None:
        pass


def _bar(call: str, total: int, at_once: bool) -> Any:
    from tqdm import tqdm

    # tqdm's defaults would leave a monitor thread behind, and make a lock between processes.
    quiet = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    return quiet(total=total, desc=call, unit="block", delay=0 if at_once else 1.5, ncols=80)
