"""From a path, a glob or a list to the files that are meant."""

import glob
import os
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import TypeAlias

from dosna_like.base.errors import warn
from dosna_like.io.blobs import is_s3, refuse_keys
from dosna_like.io.files import File
from dosna_like.io.workspace import set_aside

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]

_WHOLE = re.compile("([0-9]+)")
_SIGNED_DECIMAL = re.compile(r"((?:(?<![^\W_])-)?[0-9]+(?:\.[0-9]+)?)")


class Candidate:
    """A file or a folder, of which each format says whether it can open it. In a join it is not `alone`."""

    def __init__(self, path: str, key: str | None, decode: bool, alone: bool = True) -> None:
        self.path, self.key, self.decode, self.alone, self.head = path, key, decode, alone, b""
        if os.path.isfile(path):
            self.file = File(path)
            self.head = self.file.open().read(0, 1024)
        elif not os.path.isdir(path):
            hint = "; give the key as a second argument" if "::" in path else ""
            raise FileNotFoundError(f"there is no file {path}{hint}")


def natural(paths: Iterable[str]) -> list[str]:
    """Sorted with whole numbers by value, so that img2 comes before img10.

    Warns if decimal points or minus signs would give another order, since a name can mean either.
    """
    ordered = in_natural_order(paths)
    for found, other in zip(ordered, in_natural_order(ordered, _SIGNED_DECIMAL), strict=True):
        if found != other:
            warn(
                f"{found} comes before {other}, since each run of digits counts as a whole number; read as "
                "decimals or with their signs, the order differs. Pass a list of files to set the order."
            )
            break
    return ordered


def in_natural_order(paths: Iterable[str], number: re.Pattern[str] = _WHOLE) -> list[str]:
    def key(path: str) -> tuple[list[str | Decimal], str]:
        return [Decimal(part) if place % 2 else part for place, part in enumerate(number.split(path))], path

    return sorted(paths, key=key)


def is_single(paths: Paths) -> bool:
    """Whether this names one file. A name that exists is never a pattern, whatever brackets it has."""
    if not isinstance(paths, str | os.PathLike):
        return False
    path = os.path.expanduser(paths)
    return is_s3(path) or os.path.lexists(path) or not re.search(r"[*?[]", path)


def expand(paths: Paths) -> list[str]:
    """A list keeps its order; the matches of each pattern are in natural order."""
    found = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        refuse_keys(path := os.path.expanduser(entry))
        if is_single(path):  # An export's old folder stands in while it is replaced, or after a kill in that.
            found.append(path if is_s3(path) or os.path.lexists(path) else next(iter(set_aside(path)), path))
        elif matches := natural(glob.glob(path, recursive=True)):
            found += matches
        else:
            raise FileNotFoundError(f"no file matches the pattern {path!r}")
    if not found:
        raise ValueError("the list of files is empty")
    return found
