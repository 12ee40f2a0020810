"""Collective calls in which each rank gets something else, and none handles the data of all.

The ranks first meet, and then send the same messages whatever happens. After a failure the messages are
empty, and all raise at the end.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

from dosna_like._comm.group import Group, complete, poll
from dosna_like._comm.over_mpi import Done, MpiTransport
from dosna_like._comm.over_torch import TorchTransport

_T = TypeVar("_T")
_R = TypeVar("_R")
_LARGE = 128 << 10

Split: TypeAlias = Callable[[_R], list[_R]]
"""From the answer for a merged value, the answers for its parts."""


class _Messages:
    def __init__(self, link: MpiTransport | TorchTransport) -> None:
        self._link, self._failed = link, False
        self.sending: list[Done] = []
        self.error: BaseException | None = None

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """It gives None once any rank is known to have failed."""
        try:
            return None if self._failed else action(*arguments)
        except BaseException as error:
            self._failed, self.error = True, error
            return None

    def send(self, rank: int, value: object) -> None:
        """Large arrays follow their pickle as they are, which spares a copy on each side."""

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            large.extend([raw] if len(raw := buffer.raw()) >= _LARGE else [])
            return len(raw) < _LARGE

        large: list[Any] = []
        payload = self.attempt(functools.partial(pickle.dumps, protocol=5, buffer_callback=is_small), value)
        for each in [payload + len(large).to_bytes(4), *large] if payload else [b""]:
            self.sending.append(self._link.send(each, rank))

    def receive(self, rank: int) -> Any:
        payload = complete(self._link.receive(rank))
        self._failed |= not payload
        large = [complete(self._link.receive(rank)) for _ in range(int.from_bytes(payload[-4:]))]
        writable = (each if isinstance(each, bytearray) else bytearray(each) for each in large)
        return self.attempt(functools.partial(pickle.loads, buffers=writable), payload)

    def flush(self) -> None:
        while self.sending:
            poll(self.sending.pop(0))


@contextlib.contextmanager
def _messages(group: Group) -> Iterator[_Messages]:
    with group.together():
        with group.direct() as link:
            yield (messages := _Messages(link))
            messages.flush()
        if messages.error is not None:
            raise messages.error


def in_turn(group: Group, value: _T, step: Callable[[_T], _T]) -> _T | None:
    """Collective. The last rank's value passes through `step` on rank 0, 1 and so on. Only it gets that."""
    if group.size == 1:
        return step(value)
    last = group.rank == group.size - 1
    with _messages(group) as messages:
        if last:
            messages.send(0, value)
        value = messages.attempt(step, messages.receive((group.rank - 1) % group.size))
        if not last:
            messages.send(group.rank + 1, value)
    return value if last else None


def all_to_all(group: Group, outgoing: Mapping[int, _T]) -> dict[int, _T]:
    """Collective. `outgoing` has values for some ranks. It gives those for this one, by ascending sender.

    A value travels in strides of 1, 2, 4 and so on, so a rank talks to few others and needs no list of
    those that send to it.
    """
    rank, size = group.rank, group.size
    held = {(rank, target): value for target, value in outgoing.items()}
    if size > 1:
        with _messages(group) as messages:
            for bit in range((size - 1).bit_length()):
                partners = {sign: to for sign in (1, -1) if 0 <= (to := rank + (sign << bit)) < size}
                for sign, partner in partners.items():
                    due = [key for key in held if (left := sign * (key[1] - rank)) > 0 and left >> bit & 1]
                    messages.send(partner, {key: held.pop(key) for key in due})
                for partner in partners.values():
                    held |= messages.receive(partner) or {}
                messages.flush()
    return {key[0]: held[key] for key in sorted(held)}


def up_and_down(
    group: Group, value: _T, merge: Callable[[list[_T]], tuple[_T, Split[_R]]], answer: Callable[[_T], _R]
) -> _R:
    """Collective. Merge the values of neighbouring ranks up a tree, and split an answer on the way down."""
    if group.size == 1:
        return answer(value)
    with _messages(group) as messages:
        values = [value, *map(messages.receive, group.children)]
        merged, split = messages.attempt(merge, values) or (None, lambda _: None)
        if group.parent is None:
            whole = messages.attempt(answer, merged)
        else:
            messages.send(group.parent, merged)
            whole = messages.receive(group.parent)
        answers = messages.attempt(split, whole) or [None] * (1 + len(group.children))
        for child, part in zip(group.children, answers[1:], strict=True):
            messages.send(child, part)
    return cast(_R, answers[0])


def running_total(group: Group, count: int) -> tuple[int, int]:
    """Collective. The sum over the lower ranks, and that over all."""

    def merge(counts: list[int]) -> tuple[int, Split[tuple[int, int]]]:
        starts = list(itertools.accumulate(counts, initial=0))
        return starts.pop(), lambda whole: [(whole[0] + start, whole[1]) for start in starts]

    return up_and_down(group, count, merge, lambda total: (0, total))
