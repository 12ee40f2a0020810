"""Which chunks of an unfinished file are done, so that another job can resume it."""

import os
import threading
from collections.abc import Iterator

import numpy as np

from dosna_like.base.grid import Array, portion
from dosna_like.formats.hdf5.checksums import checksum
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor

RECORD = np.dtype([("number", "<i8"), ("address", "<i8"), ("size", "<i8"), ("checksum", "<u4")])
"""Where a chunk went. The checksum is a CRC-32 of the stored bytes, or zero if nothing needs it."""
JOURNAL = "journal-"


class Journal:
    """Appends the records of finished chunks to a file of this rank's own."""

    def __init__(self, path: str) -> None:
        self.file = Descriptor(path, os.O_WRONLY | os.O_CREAT)
        self._lock, self._end = threading.Lock(), 0

    def add(self, records: Array) -> None:
        with self._lock:
            self.file.write(self._end, records.tobytes())
            self._end += records.nbytes


def dealt_records(paths: list[str], rank: int, size: int) -> Iterator[tuple[str, Array]]:
    """A rank's share of the records in these journals, with the path of each."""
    journals = []
    for path in paths:
        with coherence.open_current(path) as file:
            raw = file.read(0, file.size())
        journals.append(np.frombuffer(raw, RECORD, len(raw) // RECORD.itemsize))
    mine, first = portion(sum(map(len, journals)), rank, size), 0
    for path, records in zip(paths, journals, strict=True):
        if len(own := records[max(0, mine.start - first) : max(0, mine.stop - first)]):
            yield path, own
        first += len(records)


def confirmed(file: Descriptor, records: Array) -> Array:
    """Journals are only hints: a chunk counts if its bytes are really there."""
    size = file.size()
    good = [
        0 < length <= size - address <= size and checksum(file.read(address, length)) == expected
        for _, address, length, expected in records.tolist()
    ]
    return records.compress(good)
