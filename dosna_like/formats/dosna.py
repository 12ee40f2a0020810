"""DosNa's dataset folders: `dataset.h5` describes the array, and each chunk is a file of its own."""

import os
from typing import Any

import numpy as np

from dosna_like._graph.arrays import check_chunk_size, found_layout
from dosna_like._graph.chunked import ChunkedSource
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.grid import Array, extent, whole
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.source import open_hdf5
from dosna_like.io.files import File, Folder

_DESCRIPTION = "dataset.h5"


def is_dosna(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, _DESCRIPTION))


class DosnaSource(ChunkedSource):
    """A chunk that has no file holds the fill value."""

    def __init__(self, folder: Folder) -> None:
        folder.check()
        self._folder = folder
        path = os.path.join(folder.path, _DESCRIPTION)
        with metadata.located(File(path), "/") as (_, root, _):
            if absent := [name for name in ("shape", "dtype", "chunk_size") if name not in root.attrs]:
                raise CorruptDataError(f"{path} does not describe a DosNa dataset: it lacks {absent[0]!r}")
            shape, chunks = (np.ravel(root.attrs[name]).tolist() for name in ("shape", "chunk_size"))
            dtype, fill = metadata.text_attr(root, "dtype"), root.attrs.get("fillvalue")
        try:
            layout = found_layout(path, shape, dtype, chunks, fill)
        except (TypeError, ValueError, OverflowError) as error:
            raise CorruptDataError(f"{path} does not describe a DosNa dataset: {error}") from None
        check_chunk_size(path, layout.chunks, layout.dtype.itemsize)
        super().__init__(layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return DosnaSource, (self._folder,)

    def origin(self) -> str:
        return self._folder.origin

    def stamp(self) -> str:
        return self._folder.stamp()

    def find(self, number: int) -> tuple[str, int, int] | None:
        self._folder.check()
        name = f"chunk_{'_'.join(map(str, self.tiling.position(number)))}.h5"
        try:
            status = os.stat(path := os.path.join(self._folder.path, name))
        except FileNotFoundError:
            return None
        return path, status.st_size, status.st_mtime_ns

    def decode(self, number: int, place: Any) -> Array:
        source, needed = open_hdf5(File(place[0]), "data"), extent(self.tiling[number])
        found = source.layout.shape
        if len(found) != len(needed) or any(a < b for a, b in zip(found, needed, strict=True)):
            raise CorruptDataError(f"{place[0]} holds shape {found}, but chunks are {self.layout.chunks}")
        return source.peek(whole(needed)).astype(self.layout.dtype)
