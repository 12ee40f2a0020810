"""Messages between MPI's ranks, on a duplicate of their communicator."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

from dosna_like.base.grid import Array

_T = TypeVar("_T")

Done: TypeAlias = Callable[[], bool]
"""Says at once whether an operation has finished."""


class MpiTransport:
    """A channel between ranks that the program's own messages never touch.

    `gather` and `fold` may block, so a group calls them only when it knows that every rank is doing so.
    """

    def __init__(self, mpi: Any, parent: Any) -> None:
        self.rank, self.size, self.mpi, self._parent = parent.rank, parent.size, mpi, parent
        self._sending: list[Any] = []

    def connect(self) -> Done:
        """Collective. Start to open the channel, which all other methods need."""
        self.comm, request = self._parent.Idup()
        return cast(Done, request.Test)

    def allgather(self, mine: Array, joined: Array, lengths: list[int] | None = None) -> Done:
        """Collective. Start to fill `joined` with the arrays of all ranks, of these lengths or of one."""
        if lengths:
            return cast(Done, self.comm.Iallgatherv(mine, (joined, lengths)).Test)
        return cast(Done, self.comm.Iallgather(mine, joined).Test)

    def gather(self, payload: bytes) -> list[bytes]:
        """Collective. Every rank's payload on rank 0; nothing on the others."""
        return self.comm.gather(payload) or []

    def fold(self, value: _T, combine: Callable[[_T, _T], _T]) -> _T:
        """Collective. Combine the ranks' values in order, and give the result to all."""
        return cast(_T, self.comm.allreduce(value, op=combine))

    def post(self, rank: int, tag: int, note: object) -> None:
        """Send a small note, without waiting for the rank to take it."""
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending.append(self.comm.isend(note, rank, tag))

    def notes(self, tag: int) -> Iterator[Any]:
        """Take the notes that have come."""
        while message := self.comm.improbe(tag=tag):
            yield message.recv()
