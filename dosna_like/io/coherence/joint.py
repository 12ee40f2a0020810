"""A new file that all ranks fill at once, with no lock, and yet no page is written by two hosts."""

import os
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from dosna_like.base.grid import portion
from dosna_like.io.coherence.descriptors import open_current
from dosna_like.io.coherence.mounts import PAGE
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Ranks

_Fragments: TypeAlias = dict[int, bytes]
"""Parts of pages, by offset."""
_ENTRY = struct.Struct("<QI")  # An offset and a length, and then the bytes. No bytes: that page is written.


class JointFile:
    """Each byte is written at most once. Whole pages go straight to the file, as does all on one host.

    A rank holds parts of a page until it has the rest. What it still holds at the end, which lies on the
    borders of its share, goes to rank 0. With a `log`, held parts also go to that file, to outlive a kill.
    """

    def __init__(self, path: str, group: Ranks, sync: bool = False, log: str | None = None) -> None:
        """With `sync`, the file will be synced, so the disk starts early."""
        self.file = open_current(path, os.O_RDWR)
        self.file.write_behind = sync
        self._group, self._log_path = group, log
        self._log: Descriptor | None = None
        self._logged = 0
        self._held: dict[int, _Fragments] = defaultdict(dict)
        self._filled: dict[int, int] = defaultdict(int)
        self._lock = threading.Lock()

    def write(self, offset: int, *buffers: Any) -> None:
        """Write bytes, end to end. Independent."""
        if not self.file.remote or self._group.size == 1:
            self.file.write(offset, *buffers)
            return
        data = memoryview(buffers[0] if len(buffers) == 1 else b"".join(buffers))
        head = min(len(data), -offset % PAGE)
        tail = len(data) - (len(data) - head) % PAGE
        self.file.write(offset + head, data[head:tail])
        for start, stop in ((0, head), (tail, len(data))):
            if start < stop:
                self._hold(offset + start, bytes(data[start:stop]))

    def _hold(self, offset: int, fragment: bytes) -> None:
        page = offset // PAGE
        with self._lock:
            self._note(offset, fragment)
            self._held[page][offset] = fragment
            self._filled[page] += len(fragment)
            if self._filled[page] < PAGE:
                return
            fragments, _ = self._held.pop(page), self._filled.pop(page)
        self._write_fragments(fragments)
        with self._lock:
            self._note(offset, b"")

    def _note(self, offset: int, fragment: bytes) -> None:
        if self._log_path:
            self._log = self._log or open_current(self._log_path, os.O_WRONLY | os.O_CREAT)
            self._log.write(self._logged, _ENTRY.pack(offset, len(fragment)), fragment)
            self._logged += _ENTRY.size + len(fragment)

    def _write_fragments(self, fragments: _Fragments) -> None:
        """Each run of neighbours in one call."""
        runs: list[tuple[int, list[bytes]]] = []
        end = None
        for offset, fragment in sorted(fragments.items()):
            if offset != end:
                runs.append((offset, []))
            runs[-1][1].append(fragment)
            end = offset + len(fragment)
        for offset, run in runs:
            self.file.write(offset, *run)

    def settle(self) -> None:
        """Collective. Afterwards every rank reads what all have written."""
        self._settle(self._held.values())
        self._held.clear()
        self._filled.clear()

    def recover(self, logs: Sequence[str]) -> None:
        """Collective. Write what the ranks of an earlier job still held, and remove their logs."""
        mine = [logs[number] for number in portion(len(logs), self._group.rank, self._group.size)]
        self._settle([fragments for path in mine for fragments in _still_held(path)])
        for path in mine:
            os.unlink(path)

    def _settle(self, pages: Iterable[_Fragments]) -> None:
        if not self.file.remote:
            self._group.share(None)
            return
        self.file.flush()
        everyone = self._group.gather({at: data for page in pages for at, data in page.items()})
        if everyone:
            self.file.renew()
            self._write_fragments({at: data for held in everyone for at, data in held.items()})
            self.file.flush()
        self._group.share(None)
        self.file.renew()

    def close(self) -> None:
        """What was written stays on the server, for a job that resumes."""
        for file in filter(None, (self.file, self._log)):
            file.close()


def _still_held(path: str) -> list[_Fragments]:
    held: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
    with open_current(path) as log:
        log.renew()
        position, size = 0, log.size()
        while position + _ENTRY.size <= size:
            offset, length = _ENTRY.unpack(Descriptor.read(log, position, _ENTRY.size))
            position += _ENTRY.size + length
            if length > PAGE or position > size:  # The kill came while it was noted.
                break
            if length:
                held[offset // PAGE][offset] = position - length, length
            else:
                held.pop(offset // PAGE, None)
        return [{offset: log.read(*place) for offset, place in page.items()} for page in held.values()]
