"""Messages between MPI's ranks, on a duplicate of their communicator."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from dosna_like._base.grid import Array
from dosna_like._comm.transport import Done, Transport

_T = TypeVar("_T")


class MpiTransport(Transport):
    def __init__(self, parent: Any) -> None:
        self.rank, self.size, self._parent = parent.rank, parent.size, parent
        self._sending: list[Any] = []

    def connect(self) -> Done:
        self.comm, request = self._parent.Idup()
        return cast(Done, request.Test)

    def allgather(self, mine: Array, rows: Array) -> Done:
        return cast(Done, self.comm.Iallgather(mine, rows).Test)

    def concatenate(self, mine: Array, joined: Array, lengths: list[int]) -> Done:
        return cast(Done, self.comm.Iallgatherv(mine, (joined, lengths)).Test)

    def gather(self, payload: bytes) -> list[bytes]:
        return self.comm.gather(payload) or []

    def fold(self, value: _T, combine: Callable[[_T, _T], _T]) -> _T:
        return cast(_T, self.comm.allreduce(value, op=combine))

    def post(self, rank: int, tag: int, note: object) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending.append(self.comm.isend(note, rank, tag))

    def notes(self, tag: int) -> Iterator[Any]:
        while message := self.comm.improbe(tag=tag):
            yield message.recv()
