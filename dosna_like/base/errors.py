"""Our exception and warning types, and the wording that several layers share."""

import difflib
import importlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """Base of every exception that this library defines."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class PoolNotFoundError(Error, KeyError):
    """The cluster has no pool of that name."""


class DatasetNotFoundError(Error, KeyError):
    """The pool or file has no dataset of that name."""


class NoColumnError(Error, KeyError, ValueError):
    """It is a missing key to `table[name]`, and a bad value to `where`."""


class AlreadyExistsError(Error, FileExistsError):
    """The name or path is taken."""


class ReadOnlyError(Error, PermissionError):
    """The target cannot be written."""


class CorruptDataError(Error, OSError):
    """Stored bytes are damaged or missing."""


class CollectiveError(Error, RuntimeError):
    """A user's function failed in a collective call, or the ranks disagree about the call."""


class BlockError(Exception):
    """Carries the error of a user's function, as its cause, from a block out to whoever reports it."""

    def original(self) -> BaseException:
        assert self.__cause__
        self.__cause__.add_note(f"(raised in map, on {self})")
        return self.__cause__


class DataWarning(UserWarning):
    """The call went on, but it dropped or wrapped something, or chose between two meanings."""


def warn(text: str) -> None:
    """Give a `DataWarning`, at the line of the user's program that led here."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda name: name.startswith(("dosna_like", "contextlib")), modules)
    warnings.warn(text, DataWarning, stacklevel=1 + sum(1 for _ in ours))


def escaped(text: str) -> str:
    """With escapes for the characters that a terminal would act on."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def listing(names: Iterable[object], limit: int = 12) -> str:
    """The first few names, for a message."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def suggestion(name: object, choices: Iterable[str]) -> str:
    """The end of a "not found" message: the nearest choice, or else what there is."""
    choices = list(choices)
    if close := difflib.get_close_matches(str(name), choices, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; choose from {listing(choices)}" if choices else ""


def require(package: str, purpose: str, extra: str | None = "all") -> Any:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        top = package.partition(".")[0]
        source = f", or install dosna_like[{extra}]" if extra else ""
        raise ImportError(f"{purpose} needs the package {top}: pip install {top}{source}") from error
