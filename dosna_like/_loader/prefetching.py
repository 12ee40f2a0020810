"""Making batches ahead on threads. A step takes tens of microseconds, so this is leaner than futures."""

import itertools
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def prefetched(make: Callable[[_T], _R], items: Iterable[_T], threads: int) -> Generator[_R, None, None]:
    """Yield each item's result in order, with one item per thread under way. Closing it ends the threads."""
    if not threads:
        yield from map(make, items)
        return
    pending, lanes = iter(items), []
    try:
        for item in itertools.islice(pending, threads):
            lanes.append(_Lane(make))
            lanes[-1].orders.put((item,))
        busy = deque(lanes)
        while busy:
            lane = busy.popleft()
            result, error = lane.results.get()
            if error is not None:
                raise error
            for item in itertools.islice(pending, 1):
                lane.orders.put((item,))
                busy.append(lane)
            yield result
    finally:
        for lane in lanes:
            lane.orders.put(None)
        for lane in lanes:
            if lane is not threading.current_thread() and not sys.is_finalizing():
                lane.join()


class _Lane(threading.Thread):
    """A daemon, so that an iterator that is still held cannot keep the program from ending."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        super().__init__(name="dosna_like-loader", daemon=True)
        self._make = make
        self.orders: queue.SimpleQueue[tuple[Any] | None] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while order := self.orders.get():
            try:
                self.results.put((self._make(*order), None))
            except BaseException as error:
                self.results.put((None, error))
