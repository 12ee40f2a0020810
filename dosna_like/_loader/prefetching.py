"""Making batches ahead on threads. A step takes tens of microseconds, so this is leaner than futures."""

import atexit
import gc
import itertools
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_collector: list[int] = []
"""The thread on which the garbage collector is running, if it is."""


def prefetched(
    make: Callable[[_T], _R], items: Iterable[_T], threads: int, cancel: Callable[[], None] = lambda: None
) -> Generator[_R, None, None]:
    """Yield each item's result in order. The threads take the items in turn, one at a time.

    Closing it ends the threads. Before that it calls `cancel`, which may cut their work short.
    """
    if not threads:
        yield from map(make, items)
        return
    pending, started = iter(items), []
    try:
        for item in itertools.islice(pending, threads):
            started.append(PrefetchThread(make))
            started[-1].submit(item)
        busy = deque(started)
        while busy:
            thread = busy.popleft()
            result = thread.result()
            for item in itertools.islice(pending, 1):
                thread.submit(item)
                busy.append(thread)
            yield result
    finally:
        cancel()
        stop(started)


class PrefetchThread(threading.Thread):
    """A daemon, so that an iterator that is still held cannot keep the program from ending."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        super().__init__(name="dosna_like-loader", daemon=True)
        if _note_collection not in gc.callbacks:
            gc.callbacks.append(_note_collection)
        self._make, self.busy = make, False
        self.items: queue.SimpleQueue[tuple[Any] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.start()

    def submit(self, item: Any) -> None:
        self.busy = True
        self.items.put((item,))

    def result(self) -> Any:
        result, error = self._results.get()
        if error is not None:
            raise error
        return result

    def run(self) -> None:
        while item := self.items.get():
            self._results.put(self._outcome(*item))
        self._results.put((None, RuntimeError("the loader's threads have stopped, as the program is ending")))

    def _outcome(self, item: Any) -> tuple[Any, BaseException | None]:
        try:
            return self._make(item), None
        except BaseException as error:
            return None, error
        finally:
            self.busy = False


def stop(threads: list[PrefetchThread], timeout: float | None = None) -> None:
    for thread in threads:
        thread.items.put(None)
    # The collector may have interrupted code that holds a lock which a thread needs. They end by themselves.
    if _collector != [threading.get_ident()] and not sys.is_finalizing():
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(timeout)


def wait_until_idle(seconds: float) -> None:
    """Let the threads of all loaders finish their items, for up to so long."""
    deadline, current = time.monotonic() + seconds, threading.current_thread()
    if isinstance(current, PrefetchThread):  # Two transforms that start workers would wait for each other.
        current.busy = False
    while any(thread.busy for thread in _threads()) and time.monotonic() < deadline:
        time.sleep(0.001)


def _threads() -> list[PrefetchThread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, PrefetchThread)]


def _note_collection(phase: str, info: object) -> None:
    _collector[:] = [threading.get_ident()] if phase == "start" else []


@atexit.register
def _stop_all() -> None:
    """Python would freeze a thread wherever it is, and one inside h5py would keep its lock for good."""
    if _note_collection in gc.callbacks:
        gc.callbacks.remove(_note_collection)
    stop(_threads(), 10)
