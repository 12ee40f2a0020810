"""A new file for libraries that do not recover from a failed write."""

import os
from typing import Any

from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.io.descriptor import Descriptor


class DraftFile(Overlay):
    """A file object whose writes never raise: from the first failure on they stay in memory.

    HDF5 writes chunks in destructors, where errors are lost, and crashes on a file that it could not close.
    So the library always succeeds, and `check` and the end of the `with` block raise in its place.
    """

    def __init__(self, path: str) -> None:
        self._pid, self._failure = os.getpid(), 0
        self._file = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        super().__init__(self._file.read)

    def writable(self) -> bool:
        return True

    def put(self, offset: int, data: bytes) -> None:
        if not self._failure and os.getpid() == self._pid:  # A forked child leaves the file to its parent.
            try:
                self._file.write(offset, data)
            except OSError as error:
                self._failure = error.errno or -1
            else:
                self.size = max(self.size, offset + len(data))
                return
        super().put(offset, data)

    def check(self) -> None:
        if self._failure:
            raise OSError(self._failure, os.strerror(self._failure))

    def __exit__(self, kind: object, *_: Any) -> None:
        with self._file as file:
            if kind is None:
                self.check()
                file.resize(self.size)  # HDF5 may have reserved room that it never wrote to.
