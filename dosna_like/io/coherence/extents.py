"""Handing out the room at the end of a remote file, with no lock, and no wait for a busy rank.

Hosts cannot agree on a file's length. So the end is kept as the name of an empty file, and a rank claims
room by renaming that. Of two ranks that try at once, the server lets only one find the old name.
"""

import errno
import itertools
import os
import random
import time
import uuid

from dosna_like.base.grid import rounded_up
from dosna_like.io.coherence.mounts import PAGE
from dosna_like.io.coherence.names import GONE, listdir
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Ranks

_FOLDER = "extents-"
_PATIENCE = 60.0  # Seconds for which a listing may show only a name that has gone.


class Extents:
    """One rank's claims. They are whole pages, so no two hosts write to the same one."""

    def __init__(self, file: Descriptor, group: Ranks) -> None:
        """Collective. The file lies in a folder of its own, which is removed with all in it.

        The claims of a killed job stand, since its hosts may still send what they had cached.
        """

        def begin() -> tuple[str, str]:
            top = os.path.dirname(file.path)
            earlier = (os.path.join(top, name) for name in listdir(top) if name.startswith(_FOLDER))
            name = _name(max([file.size(), *(_end(name) for each in earlier for name in _marks(each))]))
            os.mkdir(folder := os.path.join(top, _FOLDER + uuid.uuid4().hex))
            Descriptor(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT).close()
            return folder, name

        self._group, (self._folder, self._name) = group, group.first(begin)
        self._claims = [(0, _end(self._name))] if group.rank == 0 else []

    def claim(self, size: int) -> tuple[int, int]:
        """The start and the end of new room. Independent, but for one thread at a time."""
        progress = time.monotonic()
        for attempt in itertools.count():
            start = rounded_up(_end(self._name), PAGE)
            name = _name(stop := rounded_up(start + size, PAGE))
            try:
                os.rename(os.path.join(self._folder, self._name), os.path.join(self._folder, name))
                break
            except OSError as error:
                if error.errno not in (*GONE, errno.EBUSY) or time.monotonic() > progress + _PATIENCE:
                    raise
            if attempt:
                time.sleep(random.SystemRandom().uniform(0, min(1, 0.001 * 2 ** min(attempt, 10))))
            if (found := max(_marks(self._folder), key=_end, default=self._name)) != self._name:
                self._name, progress = found, time.monotonic()
        self._name = name
        self._claims.append((start, stop))
        return start, stop

    def claim_last(self, size: int) -> int:
        """Collective. The start of exactly so much room after all other claims, in rank order."""

        def starts(everyone: list[tuple[list[tuple[int, int]], int]]) -> list[int]:
            claims = sorted(claim for claims, _ in everyone for claim in claims)
            if any(before[1] > after[0] for before, after in itertools.pairwise(claims)):
                raise OSError(
                    f"the file system of {self._folder} let two hosts rename one file, so their chunks "
                    "overlap; write from one rank, without compression, or to Zarr"
                )
            return list(itertools.accumulate((size for _, size in everyone), initial=claims[-1][1]))

        return self._group.collect((self._claims, size), starts)[self._group.rank]


def _marks(folder: str) -> list[str]:
    return [name for name in listdir(folder) if name[0].isdecimal()]


def _name(end: int) -> str:
    """No client can remember it as absent."""
    return f"{end}-{uuid.uuid4().hex}"


def _end(name: str) -> int:
    return int(name.partition("-")[0])
