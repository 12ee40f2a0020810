"""What a group needs from the library that carries its messages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from dosna_like._base.errors import CollectiveError
from dosna_like._base.grid import Array

_T = TypeVar("_T")

Done: TypeAlias = Callable[[], bool]
"""Says at once whether an operation has finished. It is called until it says so."""


class LostRanksError(CollectiveError):
    """Some rank is gone, so the transport is of no more use."""


class Transport(ABC):
    """A channel between ranks that the program's own messages never touch.

    `gather` and `fold` may block, so a group calls them only when it knows that every rank is doing so.
    """

    rank: int
    size: int
    comm: Any = None
    """The channel as an mpi4py communicator, if it is one."""

    @abstractmethod
    def connect(self) -> Done:
        """Collective. Start to open the channel, which all other methods need."""

    @abstractmethod
    def allgather(self, mine: Array, rows: Array) -> Done:
        """Collective. Start to fill each of `rows` with that rank's `mine`."""

    @abstractmethod
    def concatenate(self, mine: Array, joined: Array, lengths: list[int]) -> Done:
        """Collective. Start to fill `joined` with the bytes of all ranks, which have these lengths."""

    @abstractmethod
    def gather(self, payload: bytes) -> list[bytes]:
        """Collective. Every rank's payload on rank 0; nothing on the others."""

    @abstractmethod
    def fold(self, value: _T, combine: Callable[[_T, _T], _T]) -> _T:
        """Collective. Combine the ranks' values in order, and give the result to all."""

    @abstractmethod
    def post(self, rank: int, tag: int, note: object) -> None:
        """Send a small note, without waiting for the rank to take it."""

    @abstractmethod
    def notes(self, tag: int) -> Iterator[Any]:
        """Take the notes that have come."""
