"""Worker processes, each of which runs through an iterator and passes its items on through shared memory.

A worker is forked, so its iterator need not pickle. It writes each item into a file in memory that has no
name, so nothing is left behind however the processes end. A byte on a socket passes that file back and forth.

Workers are forked by a thread of their own, whose end makes Linux kill them.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain
from typing import IO, Any, NoReturn, TypeVar

import numpy as np

from dosna_like._comm.group import flush_output
from dosna_like._loader.prefetching import PrefetchThread, prefetched, stop, wait_until_idle
from dosna_like.base.host import SHARED_FOLDER
from dosna_like.io.descriptor import libc

_R = TypeVar("_R")
_SET_PARENT_DEATH_SIGNAL = 1
_CLOSE_ON_EXEC = 1
_GRACE = 2.0
"""Seconds in which a worker that is no longer needed may finish its item, before it is killed."""


def in_workers(
    work: Callable[[range], Iterator[Any]], finish: Callable[..., _R], spans: Sequence[range], count: int
) -> Generator[_R, None, None]:
    """Yield `finish(*item)` for each step, in order. In a worker, `work` yields the items of a span of steps.

    Each worker has a thread here, which copies its items out of shared memory and finishes them.
    """
    workers: list[_Worker] = []
    count, owner = min(count, len(spans)), os.getpid()

    def receive(number: int) -> list[tuple[Any, BaseException | None]]:
        return list(_outcomes(finish(*workers[number % count].receive()) for _ in spans[number]))

    def cancel() -> None:
        """Tell the workers to end, and make every `receive` raise."""
        for worker in workers if os.getpid() == owner else ():
            worker.socket.shutdown(socket.SHUT_RDWR)

    # Linux kills a worker when the thread that forked it ends, so a thread of their own forks them.
    parent = PrefetchThread(workers.extend)
    try:
        wait_until_idle(10)  # A lock that another loader's thread holds would stay locked in the workers.
        flush_output()
        parent.submit(_Worker(n, chain.from_iterable(map(work, spans[n::count]))) for n in range(count))
        parent.result()
        with contextlib.closing(prefetched(receive, range(len(spans)), count, cancel)) as received:
            for item, error in chain.from_iterable(received):
                if error is not None:
                    raise error
                yield item
    finally:
        if os.getpid() == owner:  # Otherwise a process that the user has forked is ending.
            try:
                cancel()
                deadline = time.monotonic() + _GRACE
                for worker in workers:
                    worker.wait(deadline)
            finally:
                stop([parent])
                for worker in workers:
                    worker.close()


class _Worker:
    def __init__(self, number: int, task: Iterator[Any]) -> None:
        self._number, self._memory = number, _shared_memory()
        self.socket, theirs = socket.socketpair()
        parent = os.getpid()
        with theirs:
            with warnings.catch_warnings():  # Python warns of any other thread, but ours hold no lock now.
                warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
                self._pid = os.fork()
            if not self._pid:
                _serve(parent, task, theirs, self._memory)
        self.socket.settimeout(0.2)

    def receive(self) -> Any:
        """The next item. Raises what the iterator raised, or RuntimeError if the worker has died."""
        if not self._announced():
            raise RuntimeError(
                f"worker {self._number} of the Loader (process {self._pid}) "
                f"{self.wait(time.monotonic() + _GRACE) or 'has stopped answering'} before it had made its "
                "batch; with workers=0, reads and the transform run in this process"
            )
        with _from_start(self._memory, "rb") as file:
            item, error = pickle.load(file)
        with contextlib.suppress(OSError):  # The worker ends after its last item.
            self.socket.send(b"\0", socket.MSG_NOSIGNAL)
        if error is not None:
            raise error
        return item

    def _announced(self) -> bool:
        """Wait for an item. A dead worker's own children may hold its socket open, so that is no proof."""
        while True:
            ended = self._ending()
            try:
                return bool(self.socket.recv(1))
            except TimeoutError:
                if ended:
                    return False
            except ConnectionError:
                return False

    def _ending(self) -> str | None:
        """How the process ended, if it has. It stays a zombie, so that its number is not given to another."""
        try:
            found = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # The program collects its children itself, or ignores SIGCHLD.
            return "ended"
        if found is None:
            return None
        if found.si_code == os.CLD_EXITED:
            return f"exited with status {found.si_status}"
        hint = ", perhaps for lack of memory," if found.si_status == signal.SIGKILL else ""
        return f"was killed by signal {found.si_status} ({signal.strsignal(found.si_status)}){hint}"

    def wait(self, deadline: float) -> str | None:
        while not (ending := self._ending()) and time.monotonic() < deadline:
            time.sleep(0.0005)
        return ending

    def close(self) -> None:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if not self._ending():
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self.socket.close()
        self._memory.close()


def _shared_memory() -> IO[bytes]:
    """Unlike /dev/shm, which is small in containers, it has no limit. An old system has only that."""
    create = getattr(libc, "memfd_create", None)  # Some builds of Python lack it, though the system has it.
    if create is None or (descriptor := create(b"dosna_like-batch", _CLOSE_ON_EXEC)) < 0:
        return tempfile.TemporaryFile(buffering=0, dir=SHARED_FOLDER)
    return open(descriptor, "r+b", buffering=0)


def _from_start(memory: IO[bytes], mode: str) -> IO[bytes]:
    memory.seek(0)
    return open(memory.fileno(), mode, closefd=False)


def _serve(parent: int, task: Iterator[Any], channel: socket.socket, memory: IO[bytes]) -> NoReturn:
    """The life of a worker. It runs none of the parent's exit handlers, which would finalise MPI."""
    status = 1
    try:
        _detach(parent)
        channel.setblocking(True)
        with contextlib.suppress(ConnectionError):
            for number, (item, error) in enumerate(_outcomes(task)):
                flush_output()
                if number and not channel.recv(1):  # The parent has yet to copy the item before.
                    break
                _write(memory, item, None if error is None else _portable(error))
                channel.send(b"\0", socket.MSG_NOSIGNAL)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _detach(parent: int) -> None:
    libc.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    gc.freeze()  # The parent's garbage may own files, which only the parent may flush or delete.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():  # Ctrl-C and a scheduler's notice reach the whole process group.
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _outcomes(task: Iterator[Any]) -> Iterator[tuple[Any, BaseException | None]]:
    """Each item, and then any error, so that it can be raised in its turn."""
    try:
        yield from ((item, None) for item in task)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield None, error


def _portable(error: BaseException) -> BaseException:
    """An error that can be pickled, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copied: BaseException = pickle.loads(pickle.dumps(error))
        copied.add_note(f"It was raised in a worker of the Loader:\n{trace}")
    except Exception:
        return RuntimeError(f"a worker of the Loader raised an error that cannot be pickled:\n{trace}")
    return copied


def _write(memory: IO[bytes], item: Any, error: BaseException | None) -> None:
    try:
        with _from_start(memory, "wb") as file:
            _Pickler(file, protocol=5).dump((item, error))  # With 5, arrays go straight into the file.
    except Exception as failure:
        if error is not None:
            raise
        failure.add_note("With workers=, all that the transform returns is pickled.")
        _write(memory, None, _portable(failure))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor travels as an array where it can. Torch would copy its whole storage, several times."""
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):
                return torch.from_numpy, (value.numpy(),)
        if type(value) is np.ndarray and not value.flags.forc:  # NumPy would change its byte order.
            return value.copy().__reduce_ex__(5)
        return NotImplemented
