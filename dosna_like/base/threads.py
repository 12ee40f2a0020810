"""Short-lived worker threads. None outlives the call that started it, so forking stays safe."""

import contextlib
import contextvars
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

in_worker = contextvars.ContextVar("in_worker", default=False)
"""True while running one of many tasks. Nested work then stays on its thread."""


def worker_context() -> contextvars.Context:
    context = contextvars.copy_context()
    context.run(in_worker.set, True)
    return context


def for_each(
    task: Callable[[_T], object],
    items: Iterable[_T],
    threads: int,
    keep_going: Callable[[], bool] = lambda: True,
) -> None:
    """Run `task` on the items, on this thread and others. The first error stops the rest and is raised.

    `keep_going` is asked on the calling thread alone, between its tasks.
    """
    pending, handing_out, stopped = iter(items), threading.Lock(), threading.Event()
    errors: list[BaseException] = []
    helpers: list[threading.Thread] = []

    def work(ask: Callable[[], bool] = lambda: True) -> None:
        try:
            while not stopped.is_set():
                with handing_out:
                    taken = list(itertools.islice(pending, 1))
                if not taken:
                    return
                task(taken[0])
                if not ask():
                    stopped.set()
        except BaseException as error:
            errors.append(error)
            stopped.set()

    try:
        with contextlib.suppress(RuntimeError):  # If threads run out, those that have started do the work.
            for _ in range(0 if in_worker.get() else min(threads, operator.length_hint(items, threads)) - 1):
                helper = threading.Thread(target=worker_context().run, args=[work], name="dosna_like")
                helper.start()
                helpers.append(helper)
        worker_context().run(work, keep_going)
        for helper in helpers:
            helper.join()
    finally:  # After Ctrl-C the helpers must still be gone before their files are closed.
        stopped.set()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]


def overlapped(task: Callable[[_T], object], items: Iterable[_T], threads: int) -> None:
    """As `for_each`, for tasks that mostly wait for a server. So they get threads within a worker too."""
    context = contextvars.copy_context()
    context.run(in_worker.set, False)
    context.run(for_each, task, items, threads)


def in_order(task: Callable[[_T], _R], items: Sequence[_T], threads: int) -> Generator[_R, None, None]:
    """Yield each item's result in order, computing a few ahead on threads."""
    if threads <= 1 or len(items) <= 1 or in_worker.get():
        context = worker_context()
        yield from (context.run(task, item) for item in items)
        return
    pool = ThreadPoolExecutor(threads, "dosna_like")
    try:
        futures = (pool.submit(worker_context().run, task, item) for item in items)
        ahead = deque(itertools.islice(futures, 2 * threads))
        while ahead:
            result = ahead.popleft().result()
            ahead.extend(itertools.islice(futures, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
