"""Collective calls that cannot hang on a mistake.

Everything goes through one kind of exchange, in which each rank says which call it is in and whether
it has failed. So wherever ranks part ways, their next exchanges still meet, and all learn of it.
"""

import contextlib
import hashlib
import operator
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from dosna_like._comm.over_mpi import Done, MpiTransport
from dosna_like._comm.over_torch import LostRanksError, TorchTransport
from dosna_like._comm.wire import describe, portable, ranks_text
from dosna_like.base.errors import CollectiveError
from dosna_like.base.grid import Array
from dosna_like.base.threads import in_worker
from dosna_like.io.coherence import new_call

_T = TypeVar("_T")

EXIT = "the end of the program"
_WELL, _FAILED, _LEAVING = range(3)  # What a rank says of itself in an exchange.
# Tags of the notes that ranks post to each other.
STOP, PROGRESS, REQUEST, TASKS, _WAITING, _NOTED = _TAGS = range(1, 7)

exit_actions: list[Callable[[], None]] = []


def patience() -> float:
    """Seconds after which a wait is reported."""
    return float(os.environ.get("DOSNA_LIKE_WAIT_SECONDS", 60))


def say(text: str) -> None:
    sys.stderr.write(f"dosna_like: {text}\n")
    sys.stderr.flush()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def poll(done: Callable[[], bool], meanwhile: Callable[[float], bool | None] = lambda waited: None) -> None:
    """Wait without taking the core from a rank that works, as MPI's own waiting would.

    `meanwhile` gets the seconds waited. If it returns True, it has worked, and the wait starts anew.
    """
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited < 0.002:
            os.sched_yield()
        elif meanwhile(waited):
            start = time.monotonic()
        else:
            time.sleep(min(waited / 20, 0.005))


class Group:
    """The ranks that a transport connects. Without one it is this process alone."""

    def __init__(self, transport: MpiTransport | TorchTransport | None = None) -> None:
        self.rank: int = transport.rank if transport else 0
        self.size: int = transport.size if transport else 1
        self.mpi: Any = transport and transport.mpi
        self.connected = False
        """Whether the ranks have met, which they do in their first collective call."""
        self.comm: Any = None
        """From then on, our duplicate of the MPI communicator. None if the ranks do not use MPI."""
        self.call = EXIT
        self.exchanges = 0
        self.on_wait: Callable[[], bool | None] = lambda: None
        if transport:  # A process on its own sends nothing.
            self._link = transport
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._signature = EXIT
        self._agreed: BaseException | None = None
        self._interrupted = False

    @contextlib.contextmanager
    def collective(self, call: str, *arguments: object) -> Iterator[None]:
        """A barrier on entry and exit, which checks that all ranks make this call with these arguments."""
        if in_worker.get():
            raise RuntimeError(f"{call} is collective, so it cannot be called while working on a block")
        new_call()
        if self.size == 1:
            yield
            return
        if os.getpid() != self._pid:
            raise RuntimeError(f"{call} is collective, so it cannot be called in a forked worker")
        with self._lock:
            outer = self.call, self._signature
            self.call = call
            self._signature = f"{call} with {describe(arguments)}" if arguments else call
            try:
                self._exchange(None)
                new_call()
                with self._settling() if outer[0] == EXIT else contextlib.nullcontext(), self.together():
                    yield
            except LostRanksError as lost:
                raise CollectiveError(f"rank {self.rank} cannot finish {call}: {lost}") from lost.__cause__
            finally:
                new_call()
                self.call, self._signature = outer
                if self.call == EXIT:
                    self._agreed = None

    @contextlib.contextmanager
    def _settling(self) -> Iterator[None]:
        """After a failure, wait until every rank has cleaned up, whatever else fails meanwhile."""
        try:
            yield
        except BaseException as error:
            payload, settled = pickle.dumps(portable(error, self.rank, self.call)), self._interrupted
            while not settled:
                done, headers = self._announce(payload, _LEAVING)
                self._wait(done)
                self._receive(payload, headers)
                settled = (headers[:, 1] == _LEAVING).all()
            raise

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave this block together: normally, or with the same exception."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and error is not self._agreed and not self._interrupted:
                self._exchange(None, error)
            raise
        self.share(None)

    @contextlib.contextmanager
    def around_users_code(self) -> Iterator[None]:
        """As `together`, but a failed rank waits only so long: the others may be in an MPI call of theirs."""
        try:
            yield
        except BaseException as error:
            deadline, failure = time.monotonic() + patience(), error

            def give_up_when_due() -> None:
                if time.monotonic() > deadline:
                    raise failure

            with self.waiting(give_up_when_due), self.together():
                raise
        self.share(None)

    @contextlib.contextmanager
    def waiting(self, action: Callable[[], bool | None]) -> Iterator[None]:
        """Meanwhile, a rank that waits for others does this now and then, as `poll` describes."""
        before, self.on_wait = self.on_wait, action
        try:
            yield
        finally:
            self.on_wait = before

    def share(self, value: _T) -> list[_T]:
        """Every rank's value, in rank order."""
        return [value] if self.size == 1 else self._exchange(value)

    def first(self, action: Callable[[], _T]) -> _T:
        """Run `action` on rank 0, and give its result to every rank."""
        return cast(_T, self.share(action() if self.rank == 0 else None)[0])

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value on rank 0; nothing on the others."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)  # This may raise, so it comes first.
        self.share(None)
        return [pickle.loads(each) for each in self._link.gather(payload)]

    def fold(self, value: _T, combine: Callable[[_T, _T], _T]) -> _T:
        """Combine large values in rank order, through a tree. `combine` must not raise."""
        if self.size == 1:
            return value
        self.share(None)
        return self._link.fold(value, combine)

    def post(self, rank: int, tag: int, value: object = None) -> None:
        """Send a small note."""
        self._link.post(rank, tag, (self.exchanges, self.rank, value))

    def notes(self, tag: int, since: int | None = None) -> dict[int, Any]:
        """The notes that have come, by sender. Those from before the last exchange, or `since`, are void."""
        arrived = self._link.notes(tag) if self.connected else ()
        since = self.exchanges if since is None else since
        return {sender: value for exchanges, sender, value in arrived if exchanges >= since}

    def at_exit(self, action: Callable[[], None]) -> None:
        if action not in exit_actions:
            exit_actions.append(action)

    def leave(self) -> Iterator[None]:
        """Meet the others at the end of the program, yielding while they are awaited.

        Raises if they are in some call instead.
        """
        if not self.connected and not self._interrupted:
            done = self._link.connect()
            deadline = time.monotonic() + patience()  # A rank that never imported us never comes.
            while not done():
                if time.monotonic() > deadline:
                    return
                yield
            self.connected, self.comm = True, self._link.comm
        done, headers = self._announce(b"", _WELL)
        while not done():
            yield
        self._conclude(headers, b"", None)
        for tag in _TAGS:
            self.notes(tag)

    def _connect(self) -> None:
        done, start = self._link.connect(), time.monotonic()
        poll(lambda: done() or time.monotonic() > start + patience())
        if not done():
            say(
                f"rank {self.rank} has waited {time.monotonic() - start:.0f} s in {self.call}, the first "
                f"collective call of {self.size} ranks; the missing ranks are those that do not print this. "
                'A call that one rank makes alone needs comm="self"'
            )
            poll(done)
        self.connected, self.comm = True, self._link.comm

    def _exchange(self, value: Any, error: BaseException | None = None) -> list[Any]:
        if error is not None:
            value = portable(error, self.rank, self.call)
        payload = b"" if value is None else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        done, headers = self._announce(payload, _WELL if error is None else _FAILED)
        self._wait(done)
        return self._conclude(headers, payload, error)

    def _announce(self, payload: bytes, state: int) -> tuple[Done, Array]:
        if self._interrupted:
            raise CollectiveError(f"rank {self.rank} was interrupted in an earlier collective call")
        self._interrupted = True  # Until the exchange is over, this rank is out of step.
        if not self.connected:
            self._connect()
        digest = hashlib.blake2b(self._signature.encode(errors="replace"), digest_size=7).digest()
        self._header = np.array([int.from_bytes(digest), state, len(payload)], np.int64)
        self._headers = np.empty((self.size, 3), np.int64)  # Both stay in use after an interruption.
        return self._link.allgather(self._header, self._headers.reshape(-1)), self._headers

    def _wait(self, done: Done) -> None:
        """Name the missing ranks if it takes long.

        Each waiting rank tries rank 0, 1, ... until one answers, so the lowest of them hears from all.
        """
        present, untried, settled = {self.rank}, iter(range(self.rank)), False

        def call_roll(waited: float) -> bool | None:
            nonlocal settled
            if (worked := self.on_wait()) or waited < patience():
                return worked
            for sender in self.notes(_WAITING):
                present.add(sender)
                self.post(sender, _NOTED)
            if settled or self.notes(_NOTED):
                settled = True
            elif (lower := next(untried, None)) is not None:
                self.post(lower, _WAITING)
            elif waited > 1.5 * patience() + 0.5:
                settled = True
                if missing := sorted(set(range(self.size)) - present):
                    awaited = ranks_text(missing)
                    say(f"rank {self.rank} has waited {waited:.0f} s in {self.call} for {awaited}")
            return False

        poll(done, call_roll)

    def _conclude(self, headers: Array, payload: bytes, error: BaseException | None) -> list[Any]:
        if failed := np.flatnonzero(headers[:, 1]).tolist():
            self._agreed = self._common_error(failed[0], self._receive(payload, headers), error)
            if self._agreed is error:
                return []
            raise self._agreed from (error.__cause__ or error if error else None)
        values = self._receive(payload, headers)
        if (headers[:, 0] != headers[0, 0]).any():
            self._agreed = CollectiveError(_mismatch(self._link.fold([self._signature], operator.add)))
            raise self._agreed
        return values

    def _common_error(self, rank: int, errors: list[Exception], own: BaseException | None) -> BaseException:
        error = errors[rank]
        if own is not None and (not isinstance(own, Exception) or repr(errors[self.rank]) == repr(error)):
            return own
        if not isinstance(error, CollectiveError) and own is None:
            error.add_note(f"(raised by rank {rank} in {self.call})")
        return error

    def _receive(self, payload: bytes, headers: Array) -> list[Any]:
        """The second half of an exchange: every rank's value."""
        lengths, values = headers[:, 2], [None] * self.size
        if lengths.any():
            mine, joined = np.frombuffer(payload, np.uint8), np.empty(lengths.sum(), np.uint8)
            poll(self._link.allgather(mine, joined, lengths.tolist()), lambda _: self.on_wait())
            parts = np.split(joined, lengths.cumsum()[:-1])
            values = [pickle.loads(part.data) if len(part) else None for part in parts]
        self.exchanges += 1
        self._interrupted = False
        return values


def _mismatch(calls: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, call in enumerate(calls):
        ranks.setdefault(call, []).append(rank)
    places = (
        f"{ranks_text(found)} {'exited' if call == EXIT else 'called ' + call[:400]}"
        for call, found in list(ranks.items())[:6]
    )
    return "all ranks must make the same collective calls, in the same order, but " + "; ".join(places)
