"""The moments after which what a process knows of remote files is out of date."""

import itertools

from dosna_like._system.threads import in_worker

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
