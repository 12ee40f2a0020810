"""A rank's tasks, of which ranks that have run out may take some.

A rank with nothing to do asks a few others, at distances 1, 2, 4 and so on. A request stands until that
rank can spare half of what it has left. No rank ever waits for an answer: it waits in an exchange of the
numbers of finished tasks, and works on what it has stolen meanwhile. The work ends when those numbers add up.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from dosna_like._comm.group import REQUEST, TASKS
from dosna_like._execute.progress import Progress
from dosna_like.base.threads import for_each

_WORTH_STEALING = 0.005  # Seconds of work. Less is done sooner than it is handed over.


class Queue:
    """Tasks are numbers. Only the thread that made the queue talks to other ranks."""

    def __init__(
        self, mine: range, task: Callable[[int], object], threads: int, progress: Progress, least: int
    ) -> None:
        self._group, self._task, self._threads, self._progress = progress.group, task, threads, progress
        self._left, self._lock, self._least = deque([mine]), threading.Lock(), least
        self._hungry: list[int] = []
        self._asked: set[int] = set()
        self._failure: BaseException | None = None
        self._pace = 0.0
        """The seconds that the last task took."""
        self._next_look = 0.0

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._left))

    def __iter__(self) -> Iterator[int]:
        while True:
            with self._lock:
                while self._left and not self._left[0]:
                    self._left.popleft()
                if not self._left:
                    return
                number, self._left[0] = self._left[0][0], self._left[0][1:]
            yield number

    def work(self, between: Callable[[], None] = lambda: None) -> None:
        """Do this rank's tasks, unless some rank fails."""

        def step(number: int) -> None:
            started = time.monotonic()
            self._task(number)
            self._pace = time.monotonic() - started
            self._progress.advance()

        def keep_going() -> bool:
            between()
            return self._progress.keep_going()

        for_each(step, self, self._threads, keep_going)

    def work_with_others(self, total: int) -> None:
        """Collective. A failure is raised on its own rank, once all have stopped."""
        self._work_and_ask()
        with self._group.waiting(self._take_stolen):
            while True:
                states = self._group.share((self._progress.done, self._failure is not None))
                if any(failed for _, failed in states) or sum(done for done, _ in states) == total:
                    break
                self._take_stolen()
        if self._failure:
            raise self._failure

    def _work_and_ask(self) -> None:
        group = self._group
        try:
            self.work(self._give)
        except BaseException as error:  # Raising it within an exchange would leave this rank out of step.
            self._failure = error
            self._progress.stop_others()
        if not self._progress.stopped:
            others = {(group.rank - (1 << k)) % group.size for k in range((group.size - 1).bit_length())}
            for rank in others - self._asked:
                group.post(rank, REQUEST)
            self._asked |= others

    def _take_stolen(self) -> bool:
        """Returns whether there was work."""
        stolen = self._group.notes(TASKS, self._progress.since) if self._progress.keep_going() else {}
        if stolen:
            self._asked -= stolen.keys()
            self._left += stolen.values()
            self._work_and_ask()
        return bool(stolen)

    def _give(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._hungry += self._group.notes(REQUEST, self._progress.since)
        while self._hungry and len(self) * self._pace > _WORTH_STEALING * self._threads:
            with self._lock:
                if not self._left or not (last := self._left[-1]) or len(last) < 2 * self._least - 1:
                    break
                count = min(len(last), -(-sum(map(len, self._left)) // 2))
                self._left[-1] = last[:-count]
                if count == len(last):
                    self._left.pop()
            self._group.post(self._hungry.pop(0), TASKS, last[-count:])
        self._next_look = now + 50 * min(time.monotonic() - now, 0.002)  # Looking takes little of the time.
