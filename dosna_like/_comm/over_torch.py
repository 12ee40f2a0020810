"""Messages between torch's ranks, on Gloo connections of our own.

The ranks find each other through their group's key-value store, and never use the group itself. So it may
be one of NCCL's, and the order of the program's own collectives does not matter. A rank that ends waits
for nobody: its connections close, and whoever waits for it raises.
"""

import atexit
import collections
import contextlib
import ctypes
import os
import pickle
import socket
import sys
import time
import uuid
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from dosna_like._comm import launch, pytorch
from dosna_like._comm.over_mpi import Done
from dosna_like._comm.wire import ranks_text
from dosna_like.base import launcher
from dosna_like.base.errors import CollectiveError
from dosna_like.base.grid import Array

_FOREVER = timedelta(days=365)  # A slow rank is reported, and the wait goes on.
_INVITATION = "dosna_like/invitation"

_connected: "weakref.WeakSet[TorchTransport]" = weakref.WeakSet()
_busy: "set[TorchTransport]" = set()
"""Kept alive, because freeing Gloo's connections waits for the operation that they are in."""


class LostRanksError(CollectiveError):
    """Some rank is gone, so the transport is of no more use."""


class TorchTransport:
    """As `MpiTransport`. `members` are the numbers that the ranks have among all of torch's workers."""

    mpi = comm = None

    def __init__(self, rank: int, size: int, find_store: Callable[[], Any], members: Sequence[int]) -> None:
        self.rank, self.size, self._find_store, self._members = rank, size, find_store, members
        self._pid = os.getpid()
        self._store: Any = None
        self._gloo: Any = None
        self._work: Any = None
        self._taken: collections.Counter[int] = collections.Counter()

    def connect(self) -> Done:
        if pytorch.is_helper():
            raise RuntimeError("a collective call cannot be made in a forked worker")
        steps = self._connecting()
        return lambda: next(steps, True) is True

    def _connecting(self) -> Iterator[None]:
        with self._guarded():
            distributed, store = pytorch.distributed(), self._find_store()
            token, start = uuid.uuid4().hex, time.monotonic()
            if self.rank == 0:
                store.set(_INVITATION, token)
            # The store outlives a failed attempt, so a meeting has a token that only a live rank 0 confirms.
            while not store.check([f"{token}/confirmed"]):
                if self.rank != 0:
                    token = store.compare_set(_INVITATION, "", "").decode() or token
                    store.set(f"{token}/{self.rank}", "")
                elif store.check([f"{token}/{rank}" for rank in range(1, self.size)]):
                    store.set(_INVITATION, "")
                    store.set(f"{token}/confirmed", "")
                    break
                if self._exited():
                    raise RuntimeError("a rank exited before the first collective call")
                if (waited := time.monotonic() - start) > (limit := store.timeout).total_seconds():
                    raise RuntimeError(f"not all ranks came within the process group's timeout, {limit}")
                while time.monotonic() < start + waited + min(waited / 10, 1):  # One server answers all.
                    yield
            self._store = distributed.PrefixStore(token, store)
            self._gloo = distributed.ProcessGroupGloo(self._store, self.rank, self.size, store.timeout)
        _connected.add(self)

    def meet(self) -> Done:
        """Gloo cannot say whether a message has come, so the ranks wait here, and then block only briefly."""
        options = pytorch.distributed().AllreduceOptions()
        options.timeout = _FOREVER
        _busy.add(self)
        with self._guarded():
            self._work = self._open().allreduce([_tensor(np.zeros(1, np.uint8))], options)
        return self._finished

    def _finished(self) -> bool:
        if not self._work.is_completed():
            return False
        with self._guarded():
            self._work.wait()
        _busy.discard(self)
        return True

    def send(self, payload: bytes, rank: int) -> Done:
        arrays = np.array([len(payload)], np.int64), np.frombuffer(bytearray(payload), np.uint8)
        with self._guarded():
            works = [self._open().send([_tensor(array)], rank, 0) for array in arrays if len(array)]

        def sent() -> bool:
            with self._guarded():
                while works:
                    works.pop(0).wait(_FOREVER)
            return True

        return sent

    def receive(self, rank: int) -> Generator[None, None, bytes]:
        def filled(array: Array) -> Array:
            if len(array):
                self._open().recv([_tensor(array)], rank, 0).wait(_FOREVER)
            return array

        yield from ()
        with self._guarded():
            return filled(np.empty(filled(np.empty(1, np.int64))[0], np.uint8)).tobytes()

    def post(self, rank: int, tag: int, note: object) -> None:
        with contextlib.suppress(RuntimeError):  # If the store is gone, the next exchange will say so.
            number = self._store.add(f"notes/{rank}/{tag}", 1)
            self._store.set(f"notes/{rank}/{tag}/{number}", pickle.dumps(note))

    def notes(self, tag: int) -> Iterator[Any]:
        with contextlib.suppress(RuntimeError):
            while self._store.check([key := f"notes/{self.rank}/{tag}/{self._taken[tag] + 1}"]):
                self._taken[tag] += 1
                yield pickle.loads(self._store.get(key))
                self._store.delete_key(key)

    def _open(self) -> Any:
        if self._gloo is None:
            raise RuntimeError("the connections between the ranks are closed")
        return self._gloo

    def _close(self) -> None:
        self._work = self._gloo = None
        _busy.discard(self)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Torch reports a lost rank as a RuntimeError. Closing passes the news to those who wait for us."""
        try:
            yield
        except RuntimeError as error:
            self._close()
            if exited := self._exited():
                found = f"{ranks_text(exited)} exited"
            else:
                found = f"another rank has ended or cannot be reached ({str(error).splitlines()[0]})"
            raise LostRanksError(
                f'{found}; all ranks must make the same collective calls; one rank alone needs comm="self"'
            ) from error

    def _exited(self) -> list[int]:
        """The ranks that have told the store of their exit."""
        with contextlib.suppress(RuntimeError):
            store, key = _exit_record()
            if store and store.check([key]):
                gone = set(map(int, store.get(key).split()))
                return [rank for rank, member in enumerate(self._members) if member in gone]
        return []


def is_connected() -> bool:
    """Whether this process has met other ranks of torch."""
    return any(transport._pid == os.getpid() for transport in _connected)


def guard_exit() -> None:
    """Arrange that this process, if it is one of torch's ranks, leaves nobody waiting when it ends."""
    chosen = os.environ.get(launch.SETTING) or "torch"
    if chosen == "torch" and pytorch.worker_count() > 1 and _ends_a_worker():
        with contextlib.suppress(ImportError):
            pytorch.distributed()  # At exit it is too late to import torch.
    atexit.register(_leave)


def _leave() -> None:
    uncaught_exception = hasattr(sys, "last_value")  # Then torchrun ends the other workers.
    if "torch.distributed" in sys.modules and not uncaught_exception:
        with contextlib.suppress(RuntimeError):
            _announce_exit()
    for transport in list(_connected):
        if transport in _busy or transport._pid != os.getpid():
            # Freeing it would wait for ever, for an interrupted operation or for threads lost in a fork.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport))
        else:
            transport._close()


def _announce_exit() -> None:
    if pytorch.agent_serves_ranks():
        rank, awaited = launcher.number("RANK"), _ends_a_worker()
    else:
        rank = (world := pytorch.default_group()) and world.rank()
        awaited = bool(rank) and not pytorch.is_helper() and not is_connected() and _is_served()
    if awaited:
        store, key = _exit_record()
        store.append(key, f"{rank} ")


def _is_served() -> bool:
    """Whether rank 0 still serves the store. Torch would print a stack trace in finding that it has ended."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 1).close()
        return True
    return False


def _exit_record() -> tuple[Any, str]:
    """The store, if any, and the key under which ranks list their exits."""
    if pytorch.agent_serves_ranks():  # Torchrun keeps its store when it restarts the workers.
        attempt = f"{launcher.number('TORCHELASTIC_RESTART_COUNT')}/{launcher.number('WORLD_SIZE')}"
        return pytorch.launch_store(), f"dosna_like/exits/{attempt}"
    world = pytorch.default_group()
    return world and world.get_group_store(), "dosna_like/exits"


def _ends_a_worker() -> bool:
    """Whether torchrun started this very process, so that its end is the end of a rank."""
    return pytorch.agent_has_store() and not launch.is_child() and launcher.is_parent()


def _tensor(array: Array) -> Any:
    return sys.modules["torch"].from_numpy(array)
