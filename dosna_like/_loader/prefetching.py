"""Making batches ahead on threads. A step takes tens of microseconds, so this is leaner than futures."""

import queue
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

_T = TypeVar("_T")


def prefetched(make: Callable[[int], _T], steps: range, threads: int) -> Generator[_T, None, None]:
    """Yield each step's result in order, with one step per thread under way. Closing it ends the threads."""
    threads = min(threads, len(steps))
    orders: list[queue.SimpleQueue[int | None]] = [queue.SimpleQueue() for _ in range(threads)]
    results: list[queue.SimpleQueue[tuple[Any, BaseException | None]]] = [queue.SimpleQueue() for _ in orders]

    def work(lane: int) -> None:
        while (step := orders[lane].get()) is not None:
            try:
                results[lane].put((make(step), None))
            except BaseException as error:
                results[lane].put((None, error))

    workers = []
    try:
        for lane in range(threads):
            orders[lane].put(steps[lane])
            # A daemon, so that an iterator that is still held cannot keep the program from ending.
            worker = threading.Thread(target=work, args=(lane,), name="dosna_like-loader", daemon=True)
            worker.start()
            workers.append(worker)
        for number in range(len(steps)):
            result, error = results[number % threads].get()
            if error is not None:
                raise error
            if number + threads < len(steps):
                orders[number % threads].put(steps[number + threads])
            yield result
    finally:
        for each in orders:
            each.put(None)
        for worker in workers:
            if worker is not threading.current_thread() and not sys.is_finalizing():
                worker.join()
