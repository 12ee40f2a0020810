"""Making batches ahead on threads. A step takes tens of microseconds, so this is leaner than futures."""

import atexit
import gc
import itertools
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_collector: list[int] = []
"""The thread on which the garbage collector is running, if it is."""


def prefetched(make: Callable[[_T], _R], items: Iterable[_T], threads: int) -> Generator[_R, None, None]:
    """Yield each item's result in order, with one item per thread under way. Closing it ends the threads."""
    if not threads:
        yield from map(make, items)
        return
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)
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
        _stop(lanes)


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
        self.results.put((None, RuntimeError("the loader's threads have stopped, as the program is ending")))


def _stop(lanes: list[_Lane], timeout: float | None = None) -> None:
    for lane in lanes:
        lane.orders.put(None)
    # The collector may have interrupted code that holds a lock which a lane needs. They end by themselves.
    if _collector != [threading.get_ident()] and not sys.is_finalizing():
        for lane in lanes:
            if lane is not threading.current_thread():
                lane.join(timeout)


def _note_collection(phase: str, info: object) -> None:
    _collector[:] = [threading.get_ident()] if phase == "start" else []


@atexit.register
def _stop_all() -> None:
    """Python would freeze a lane wherever it is, and one inside h5py would keep its lock for good."""
    if _note_collection in gc.callbacks:
        gc.callbacks.remove(_note_collection)
    _stop([thread for thread in threading.enumerate() if isinstance(thread, _Lane)], 10)
