"""Collective calls that cannot hang on a mistake.

Everything goes through one kind of exchange, in which each rank says which call it is in and whether
it has failed. So wherever ranks part ways, their next exchanges still meet, and all learn of it.

An exchange goes up a tree, merging what the ranks say, and rank 0's answer comes down it. So a rank sends
and receives at most five messages, however many ranks there are.

Errors travel as text, since exceptions may not pickle. A value that is not needed at once travels with the
next exchange. Data for single ranks goes by `routing`.
"""

import contextlib
import dataclasses
import hashlib
import operator
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from dosna_like._comm.over_mpi import MpiTransport, until
from dosna_like._comm.over_torch import LostRanksError, TorchTransport
from dosna_like._comm.wire import describe, portable, ranks_text
from dosna_like.base.errors import CollectiveError
from dosna_like.base.grid import portion
from dosna_like.base.threads import in_worker
from dosna_like.io.coherence import new_call

_T = TypeVar("_T")
_R = TypeVar("_R")

EXIT = "the end of the program"
# Tags of the notes that ranks post to each other.
STOP, PROGRESS, REQUEST, TASKS, FINISHED, _WAITING, _NOTED = _TAGS = range(1, 8)
_MOST_CHILDREN = 4
_STOP_AFTER = 0.25  # Seconds. Ranks that all fail alike meet sooner, and need no notes.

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


def place_in_tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and its children. Each subtree is a range of ranks, and begins with its root."""
    parent, subtree = None, range(size)
    while True:
        below = subtree[1:]
        shares = (portion(len(below), number, _MOST_CHILDREN) for number in range(_MOST_CHILDREN))
        branches = [below[share.start : share.stop] for share in shares if share]
        if subtree[0] == rank:
            return parent, [branch[0] for branch in branches]
        parent, subtree = subtree[0], next(branch for branch in branches if rank in branch)


def _same(value: Any) -> Any:
    return value


def _either(value: _T, other: _T) -> _T:
    return value


@dataclasses.dataclass
class _Fold:
    """One of the values that an exchange carries."""

    value: Any
    combine: Callable[[Any, Any], Any]
    finish: Callable[[Any], Any] = _same
    done: bool = False
    """Whether `value` has become the result."""


class _Report(NamedTuple):
    """What some ranks say in an exchange."""

    call: bytes | None
    """A hash of the call that they are in, or None if they differ."""
    failure: tuple[int, Exception] | None
    """That of the lowest rank."""
    leaving: bool
    """Whether all of them have failed and cleaned up."""
    values: list[Any]

    def merged(self, other: "_Report", folds: Sequence[_Fold]) -> "_Report":
        call = self.call if self.call == other.call else None
        if failure := self.failure or other.failure:
            return _Report(call, failure, self.leaving and other.leaving, [])
        sides = zip(folds, self.values, other.values, strict=True) if call else ()
        return _Report(call, None, False, [fold.combine(ours, theirs) for fold, ours, theirs in sides])

    def encoded(self) -> bytes:
        return pickle.dumps(tuple(self), pickle.HIGHEST_PROTOCOL)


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
        self.parent, self.children = place_in_tree(self.rank, self.size)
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
        self._pending: list[_Fold] = []
        self._stopped_at = -1

    @contextlib.contextmanager
    def collective(
        self, call: str, *arguments: object, value: Any = None, combine: Callable[[Any, Any], Any] = _either
    ) -> Iterator[Any]:
        """A barrier on entry and exit, which checks that all ranks make this call with these arguments.

        The first barrier is a `fold`, whose result the block gets.
        """
        if in_worker.get():
            raise RuntimeError(f"{call} is collective, so it cannot be called while working on a block")
        new_call()
        if self.size == 1:
            yield value
            return
        if os.getpid() != self._pid:
            raise RuntimeError(f"{call} is collective, so it cannot be called in a forked worker")
        with self._lock:
            outer = self.call, self._signature
            self.call = call
            self._signature = f"{call} with {describe(arguments)}" if arguments else call
            try:
                value = self.fold(value, combine)
                new_call()
                with self._settling() if outer[0] == EXIT else contextlib.nullcontext(), self.together():
                    yield value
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
            settled = self._interrupted
            while not settled:
                settled = self._wait(self._round([], error, leaving=True))[0].leaving
            raise

    @contextlib.contextmanager
    def together(self, wait: bool = True) -> Iterator[None]:
        """All ranks leave this block together: normally, or with the same exception.

        Without `wait`, ranks that succeed go on, and raise the others' exception in their next exchange.
        """
        try:
            yield
        except BaseException as error:
            if self.size > 1 and error is not self._agreed and not self._interrupted:
                self._exchange(error)
            raise
        if wait:
            self.barrier()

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
        self.barrier()

    @contextlib.contextmanager
    def waiting(self, action: Callable[[], bool | None]) -> Iterator[None]:
        """Meanwhile, a rank that waits for others does this now and then, as `poll` describes."""
        before, self.on_wait = self.on_wait, action
        try:
            yield
        finally:
            self.on_wait = before

    def fold(self, value: _T, combine: Callable[[_T, _T], _T], finish: Callable[[_T], Any] = _same) -> Any:
        """Combine the ranks' values in order. All get the result, or what `finish` makes of it on rank 0."""
        return self.later(value, combine, finish)()

    def later(
        self, value: _T, combine: Callable[[_T, _T], _T] = _either, finish: Callable[[_T], Any] = _same
    ) -> Callable[[], Any]:
        """A `fold` that travels with the next exchange. Asking for its result is collective."""
        if self.size == 1:
            finished = finish(value)
            return lambda: finished
        self._pending.append(fold := _Fold(value, combine, finish))

        def result() -> Any:
            if not fold.done:
                if not any(each is fold for each in self._pending):  # Its exchange has failed.
                    self._pending.append(fold)
                self._exchange()
            return fold.value

        return result

    def catch_up(self) -> None:
        """Make an exchange, if any fold is waiting for one."""
        if self._pending:
            self._exchange()

    def barrier(self) -> None:
        if self.size > 1:
            self._exchange()

    def share(self, value: _T) -> list[_T]:
        """Every rank's value, in rank order. A value that neighbours have in common travels once."""
        if self.size == 1:
            return [value]
        runs = self.fold([(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1)], _joined_runs)
        return [pickle.loads(payload) for payload, count in runs for _ in range(count)]

    def first(self, action: Callable[[], _T]) -> _T:
        """Run `action` on rank 0 once all ranks have come, and give its result to every rank."""
        return cast(_T, self.fold(None, _either, lambda _: action()))

    def collect(self, value: _T, action: Callable[[list[_T]], _R]) -> _R:
        """As `first`, for an action that takes every rank's value."""
        return cast(_R, self.fold([value], operator.iadd, action))

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value on rank 0; nothing on the others."""
        values: list[_T] = []
        self.collect(value, values.extend)
        return values

    def scatter(self, value: _T, action: Callable[[list[_T]], Sequence[_R]]) -> _R:
        """As `collect`, for an action that has a result of its own for each rank."""
        if self.size == 1:
            return action([value])[0]
        payloads: list[bytes] = []
        self.collect(value, lambda values: payloads.extend(map(pickle.dumps, action(values))))
        self._interrupted = True
        if self.parent is not None:
            payloads = pickle.loads(complete(self._link.receive(self.parent)))
        for child in reversed(self.children):
            poll(self._link.send(pickle.dumps(payloads[child - self.rank :]), child))
            del payloads[child - self.rank :]
        self._interrupted = False
        return cast(_R, pickle.loads(payloads[0]))

    @contextlib.contextmanager
    def direct(self) -> Iterator[MpiTransport | TorchTransport]:
        """Collective. The transport, for a block in which every message that is sent is also received."""
        self.barrier()
        self._interrupted = True
        yield self._link
        self._interrupted = False

    def stop_others(self) -> None:
        """Tell ranks that are at work that this one has failed, unless one of them has said so first."""
        if self._stopped_at != self.exchanges and not self.notes(STOP):
            for rank in set(range(self.size)) - {self.rank}:
                self.post(rank, STOP)
        self._stopped_at = self.exchanges

    def post(self, rank: int, tag: int, value: object = None) -> None:
        """Send a small note."""
        self._link.post(rank, tag, (self.exchanges, self.rank, value))

    def notes(self, tag: int, since: int | None = None) -> list[tuple[int, Any]]:
        """Each new note, with its sender. Any from before the last exchange, or `since`, is void."""
        arrived = self._link.notes(tag) if self.connected else ()
        since = self.exchanges if since is None else since
        return [(sender, value) for exchanges, sender, value in arrived if exchanges >= since]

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
        self._conclude(*(yield from self._round([])))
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

    def _exchange(self, error: BaseException | None = None) -> None:
        folds, self._pending = self._pending, []
        report, own = self._wait(self._round(folds, error), failed=error is not None)
        self._conclude(report, own)
        if report.failure and error is None:
            raise cast(BaseException, own)
        for fold, value in zip(folds, report.values, strict=False):
            fold.value, fold.done = value, True

    def _round(
        self,
        folds: Sequence[_Fold],
        error: BaseException | None = None,
        leaving: bool = False,
        call: str = "",
    ) -> Generator[None, None, tuple[_Report, BaseException | None]]:
        """An exchange, which yields while it waits. It gives what all ranks say, and this rank's error."""
        if self._interrupted:
            raise CollectiveError(f"rank {self.rank} was interrupted in an earlier collective call")
        self._interrupted = True  # Until the exchange is over, this rank is out of step.
        if not self.connected:
            self._connect()
        link, signature = self._link, (call or self._signature).encode(errors="replace")
        digest = hashlib.blake2b(signature, digest_size=7).digest()

        def failed(own: BaseException) -> _Report:
            return _Report(digest, (self.rank, portable(own, self.rank, self.call)), leaving, [])

        report = _Report(digest, None, False, [x.value for x in folds]) if error is None else failed(error)
        yield from until(link.meet())
        for child in self.children:
            payload = yield from link.receive(child)
            try:
                report = report.merged(_Report(*pickle.loads(payload)), folds)
            except BaseException as own:
                error = own if error is None else error
                report = failed(error)._replace(leaving=False)
        try:
            if self.parent is None and report.call and not report.failure:
                report.values[:] = [x.finish(value) for x, value in zip(folds, report.values, strict=True)]
            payload = report.encoded()
        except BaseException as own:
            payload = failed(error := own).encoded()
        del report
        if self.parent is not None:
            yield from until(link.send(payload, self.parent))
        yield from until(link.meet())
        if self.parent is not None:
            payload = yield from link.receive(self.parent)
        for sent in [link.send(payload, child) for child in self.children]:
            yield from until(sent)
        self.exchanges += 1
        self._interrupted = False
        return _Report(*pickle.loads(payload)), error

    def _wait(self, steps: Generator[None, None, _T], failed: bool = False) -> _T:
        """Name the missing ranks if it takes long.

        Each waiting rank tries rank 0, 1, ... until one answers, so the lowest of them hears from all.
        """
        present, untried, settled = {self.rank}, iter(range(self.rank)), False

        def call_roll(waited: float) -> bool | None:
            nonlocal settled
            if failed and waited > _STOP_AFTER:
                self.stop_others()
            if (worked := self.on_wait()) or waited < patience():
                return worked
            for sender, _ in self.notes(_WAITING):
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

        return complete(steps, call_roll)

    def _conclude(self, report: _Report, own: BaseException | None) -> None:
        """Raise if the ranks have parted ways, or if one has failed and its error is not `own`."""
        if report.failure:
            rank, error = report.failure
            if own is not None:
                same = repr(portable(own, self.rank, self.call)) == repr(error)
                if same or not isinstance(own, Exception):
                    self._agreed = own
                    return
            elif not isinstance(error, CollectiveError):
                error.add_note(f"(raised by rank {rank} in {self.call})")
            self._agreed = error
            raise error from (own.__cause__ or own if own else None)
        if not report.call:
            calls = _Fold([(self._signature, 1)], _joined_runs)
            (runs,) = self._wait(self._round([calls], call="a mismatch"))[0].values
            self._agreed = CollectiveError(_mismatch([call for call, count in runs for _ in range(count)]))
            raise self._agreed


def complete(
    steps: Generator[None, None, _T], meanwhile: Callable[[float], bool | None] = lambda _: None
) -> _T:
    """`poll` a generator that yields while it waits, and give what it returns."""
    results: list[_T] = []

    def done() -> bool:
        try:
            next(steps)
        except StopIteration as end:
            results.append(end.value)
        return bool(results)

    poll(done, meanwhile)
    return results[0]


def _joined_runs(runs: list[tuple[_T, int]], more: list[tuple[_T, int]]) -> list[tuple[_T, int]]:
    """Each run is a value, and the number of ranks in a row that have it."""
    if runs[-1][0] != more[0][0]:
        return runs + more
    return [*runs[:-1], (more[0][0], runs[-1][1] + more[0][1]), *more[1:]]


def _mismatch(calls: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, call in enumerate(calls):
        ranks.setdefault(call, []).append(rank)
    places = (
        f"{ranks_text(found)} {'exited' if call == EXIT else 'called ' + call[:400]}"
        for call, found in list(ranks.items())[:6]
    )
    return "all ranks must make the same collective calls, in the same order, but " + "; ".join(places)
