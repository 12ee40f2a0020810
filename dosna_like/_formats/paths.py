"""From a path, a glob or a list to the files that are meant."""

import glob
import os
import re
from collections.abc import Iterable
from typing import TypeAlias

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]


def natural(paths: Iterable[str]) -> list[str]:
    """Sorted with numbers by value, so that img2 comes before img10."""

    def key(path: str) -> tuple[list[str | int], str]:
        return [
            int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", path))
        ], path

    return sorted(paths, key=key)


def is_single(paths: Paths) -> bool:
    """Whether this names one file. A name that exists is never a pattern, whatever brackets it has."""
    if not isinstance(paths, str | os.PathLike):
        return False
    path = os.path.expanduser(paths)
    return os.path.lexists(path) or not re.search(r"[*?[]", path)


def expand(paths: Paths) -> list[str]:
    """A list keeps its order; the matches of each pattern are in natural order."""
    found = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.path.expanduser(entry)
        matches = [path] if is_single(path) else natural(glob.glob(path, recursive=True))
        if not matches:
            raise FileNotFoundError(f"no file matches the pattern {path!r}")
        found += matches
    if not found:
        raise ValueError("the list of files is empty")
    return found
