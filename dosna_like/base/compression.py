"""The compressions that a dataset can have, whichever backend stores it."""

from typing import NamedTuple


class Levels(NamedTuple):
    default: int
    allowed: range


LEVELS = {"gzip": Levels(4, range(10)), "zstd": Levels(3, range(1, 23)), "lz4": Levels(1, range(1, 13))}


def writable(compression: str | None, level: int | None) -> tuple[str | None, int | None]:
    """The nearest compression and level that we write, to those that a file was found with."""
    if compression is None:
        return None, None
    name = compression if compression in LEVELS else "gzip"
    return name, level if name == compression and level in LEVELS[name].allowed else LEVELS[name].default
