"""The `dosna-like` command, alone or under a launcher."""

import os
import pkgutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence

from dosna_like._cli.parser import parse
from dosna_like._comm import group_of, launch
from dosna_like._comm.guard import abort
from dosna_like.base.errors import Error, escaped

_MISTAKES = (Error, OSError, ValueError, TypeError, IndexError, MemoryError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = parse(argv)
    run: Callable[[Namespace], int | None] = pkgutil.resolve_name(f"{__name__}.{arguments.run}")
    plain = warnings.formatwarning
    warnings.formatwarning = lambda message, *rest: plain(escaped(str(message)), *rest)
    try:
        if arguments.command == "doctor":  # It must still work where MPI does not.
            return run(arguments) or 0
        # A mistake that only one rank meets is then raised on all, and reported once.
        with group_of().collective(f"dosna-like {arguments.command}"):
            status = run(arguments) or 0
            sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _complain("interrupted")
        abort()
        return 130
    except _MISTAKES as error:
        if arguments.traceback:
            raise
        _complain(str(error).replace("overwrite=True", "--overwrite") or type(error).__name__)
        return 1
    finally:
        warnings.formatwarning = plain
    return status


def _complain(text: str) -> None:
    mpi = launch.running_mpi()
    if launch.declared_rank() == 0 and not (mpi and mpi.COMM_WORLD.rank):
        print(f"dosna-like: {escaped(text)}", file=sys.stderr)
