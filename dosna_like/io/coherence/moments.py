"""The moments after which what a process knows of remote files is out of date."""

import itertools
import time
from typing import NamedTuple

from dosna_like.base.threads import in_worker

PATIENCE = 1.0
"""Seconds for which an answer of the server holds, unless one of the moments below comes first."""

call = read = 0
_numbers = itertools.count(1)


def new_call() -> None:
    """A collective call begins or ends. That is a barrier, so every file may have changed."""
    global call, read
    call = read = next(_numbers)


def new_read() -> None:
    """The user reads, perhaps after a barrier of their own. Files that ranks write may have changed."""
    global read
    if not in_worker.get():
        read = next(_numbers)


def new_write() -> None:
    """This process has written to a server, or has taken a lock to do so. Its next read must ask again."""
    global read
    read = next(_numbers)


class Moment(NamedTuple):
    """When a question was put to a server."""

    call: int
    read: int
    due: float

    @classmethod
    def now(cls) -> "Moment":
        return cls(call, read, time.monotonic() + PATIENCE)

    def holds(self, eager: bool) -> bool:
        """Whether the answer is still good. With `eager`, ranks may write between any two reads."""
        return self.call == call and (self.read == read or not eager) and time.monotonic() < self.due
