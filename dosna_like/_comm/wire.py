"""Calls and exceptions as text, so that ranks can compare and pass them."""

import builtins
import os
import traceback
import zlib
from collections.abc import Mapping

import numpy as np

from dosna_like.base import errors as _errors
from dosna_like.base.errors import CollectiveError


def describe(value: object) -> str:
    """Text that is equal on ranks that pass equal arguments. Other objects count by their type alone."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | complex | str | bytes | slice | range | np.dtype | None):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={describe(value[key])}" for key in sorted(value, key=str))
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(describe, value)) + ")"
    if isinstance(value, np.ndarray):
        content = describe(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"array{value.shape}#{zlib.crc32(content):08x}"
    if isinstance(value, type):
        return value.__name__
    identity = getattr(value, "_identity", None)
    return str(identity()) if identity else "function" if callable(value) else type(value).__name__


def portable(error: BaseException, rank: int, call: str) -> Exception:
    """An exception's text, in the nearest of Python's types or ours. Unlike the original, it pickles."""
    if not isinstance(error, Exception):
        return CollectiveError(f"rank {rank} was stopped in {call} by {error!r}")
    known = vars(builtins) | vars(_errors)
    kind: type[Exception] = next(base for base in type(error).__mro__ if known.get(base.__name__) is base)
    if isinstance(error, OSError) and error.errno:
        return kind(error.errno, str(error).removeprefix(f"[Errno {error.errno}] "))
    text = str(error.args[0] if isinstance(error, KeyError) and len(error.args) == 1 else error)
    try:
        return ValueError(text) if isinstance(error, UnicodeError) else kind(text)
    except TypeError:  # Like a UnicodeError, it needs more arguments.
        return CollectiveError(f"{kind.__name__}: {text}")


def user_failure(error: Exception, rank: int, call: str, place: str) -> CollectiveError:
    """The error that every rank raises when a user's function has raised `error`."""
    summary = traceback.format_exception_only(error)[0].strip()
    trace = "".join(traceback.format_exception(error)).rstrip()
    failure = CollectiveError(f"rank {rank} failed in {call} on {place}: {summary}\n\n{trace}")
    failure.__cause__ = error
    return failure


def ranks_text(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + _errors.listing(ranks, 20)
