"""A rank's tasks, of which ranks that have run out may take some.

A rank with nothing to do asks a few others, at distances 1, 2, 4 and so on. A request stands until that
rank can spare half of what it has left, and nobody waits for an answer. A rank tells the first owner of
stolen tasks when it has done them. The work ends with an exchange in which the owners' counts add up, and
ranks that wait in it go on stealing.
"""

import bisect
import operator
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from dosna_like._comm.group import FINISHED, REQUEST, TASKS, poll
from dosna_like._execute.progress import Progress
from dosna_like.base.grid import portion
from dosna_like.base.threads import for_each

_LONGEST_WAIT = 5.0  # Seconds that an owner waits outside an exchange, where it would not notice a lost rank.
_WORTH_STEALING = 0.005  # Seconds of work. Less is done sooner than it is handed over.


def owner_of(number: int, count: int, size: int) -> int:
    """The rank whose `portion` of so many things has this one."""
    return bisect.bisect_right(range(size), number, key=lambda rank: portion(count, rank, size).stop)


class Queue:
    """Tasks are numbers. Only the thread that made the queue talks to other ranks."""

    def __init__(
        self, mine: range, task: Callable[[int], object], threads: int, progress: Progress, least: int
    ) -> None:
        self._group, self._task, self._threads, self._progress = progress.group, task, threads, progress
        self._left, self._lock, self._least = deque([mine]), threading.Lock(), least
        self._mine, self._total = mine, 0
        self._finished: Counter[int] = Counter()
        """By owner, the tasks that are known to be done, but for those that their owner has been told of."""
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
            group = self._group
            owner = group.rank if number in self._mine else owner_of(number, self._total, group.size)
            with self._lock:
                self._finished[owner] += 1

        def keep_going() -> bool:
            between()
            return self._progress.keep_going()

        for_each(step, self, self._threads, keep_going)

    def work_with_others(self, total: int) -> None:
        """Collective. A rank that fails raises at once, and leaves it to the caller to tell the others."""
        group, self._total = self._group, total
        self._work_and_ask()
        with group.waiting(self._take_stolen):
            while not self._failure:
                if group.fold(self._await_thieves(), operator.add) == total:
                    break
        if self._failure:
            raise self._failure

    def _await_thieves(self) -> int:
        """How many of this rank's own tasks are done. The wait spares a second exchange."""
        group, deadline = self._group, time.monotonic() + _LONGEST_WAIT

        def over() -> bool:
            for _, count in group.notes(FINISHED, self._progress.since):
                self._finished[group.rank] += count
            complete = self._finished[group.rank] == len(self._mine)
            return complete or not self._progress.keep_going() or time.monotonic() > deadline

        self._take_stolen()
        poll(over, lambda _: self._take_stolen())
        return self._finished[group.rank]

    def _work_and_ask(self) -> None:
        group = self._group
        try:
            self.work(self._give)
        except BaseException as error:  # Raising it within an exchange would leave this rank out of step.
            self._failure = error
            self._progress.stop_others()
        for owner in self._finished.keys() - {group.rank}:
            group.post(owner, FINISHED, self._finished.pop(owner))
        if not self._progress.stopped:
            others = {(group.rank - (1 << k)) % group.size for k in range((group.size - 1).bit_length())}
            for rank in others - self._asked:
                group.post(rank, REQUEST)
            self._asked |= others

    def _take_stolen(self) -> bool:
        """Returns whether there was work."""
        stolen = self._group.notes(TASKS, self._progress.since) if self._progress.keep_going() else []
        if stolen:
            self._asked -= {rank for rank, _ in stolen}
            self._left += (tasks for _, tasks in stolen)
            self._work_and_ask()
        return bool(stolen)

    def _give(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._hungry += (rank for rank, _ in self._group.notes(REQUEST, self._progress.since))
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
