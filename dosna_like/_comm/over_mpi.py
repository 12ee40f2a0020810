"""Messages between MPI's ranks, on a duplicate of their communicator."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias, cast

_LONGEST = 1 << 30  # Bytes in one message, since MPI counts them in 32 bits. A shorter one ends a payload.

Done: TypeAlias = Callable[[], bool]
"""Says at once whether an operation has finished."""


def until(done: Done) -> Iterator[None]:
    while not done():
        yield


class MpiTransport:
    """A channel between ranks that the program's own messages never touch."""

    def __init__(self, mpi: Any, parent: Any) -> None:
        self.rank, self.size, self.mpi, self._parent = parent.rank, parent.size, mpi, parent
        self._requests: list[Any] = []
        """They keep their buffers alive, also after an interruption."""

    def connect(self) -> Done:
        """Collective. Start to open the channel, which all other methods need."""
        self.comm, request = self._parent.Idup()
        return cast(Done, request.Test)

    def meet(self) -> Done:
        """Collective. Once it is done, `send` and `receive` may be used. MPI's own never block."""
        return lambda: True

    def send(self, payload: bytes, rank: int) -> Done:
        pieces = (memoryview(payload)[at : at + _LONGEST] for at in range(0, len(payload) + 1, _LONGEST))
        requests = [self._kept(self.comm.Isend(piece, rank, 0)) for piece in pieces]
        return lambda: all(request.Test() for request in requests)

    def receive(self, rank: int) -> Generator[None, None, bytes]:
        """The next payload from a rank. It yields while it waits."""
        status, pieces = self.mpi.Status(), list[bytearray]()
        while not pieces or len(pieces[-1]) == _LONGEST:
            while not (message := self.comm.Improbe(rank, 0, status)):
                yield
            pieces.append(bytearray(status.Get_count()))
            yield from until(self._kept(message.Irecv(pieces[-1])).Test)
        return cast(bytes, pieces[0]) if len(pieces) == 1 else b"".join(pieces)

    def post(self, rank: int, tag: int, note: object) -> None:
        """Send a small note, without waiting for the rank to take it."""
        self._kept(self.comm.isend(note, rank, tag))

    def _kept(self, request: Any) -> Any:
        self._requests = [*(each for each in self._requests if not each.Test()), request]
        return request

    def notes(self, tag: int) -> Iterator[Any]:
        """Take the notes that have come."""
        while message := self.comm.improbe(tag=tag):
            yield message.recv()
