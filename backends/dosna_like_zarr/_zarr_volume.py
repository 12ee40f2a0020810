"""What datasets and drafts do alike in a folder and on S3."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from dosna_like._errors import ReadOnlyError
from dosna_like._formats.zarr.documents import DOCUMENT, as_text
from dosna_like._formats.zarr.encoding import Document
from dosna_like._formats.zarr.filling import ChunkFiller
from dosna_like._formats.zarr.stored import StoredArray, with_attrs
from dosna_like._grid import Array, Overlap, Region, at, extent
from dosna_like._ranks import Group
from dosna_like._system.blobs import Blob, Blobs
from dosna_like._system.threads import overlapped
from dosna_like.storage import Draft, Source, Volume

Edit: TypeAlias = Callable[[Blob | None], bytes]
"""Gives a blob's new content from its present one. It may be called again if another job comes between."""


class ZarrVolume(StoredArray, Volume):
    """Subclasses keep writers from losing each other's changes."""

    def __init__(self, blobs: Blobs, group: Group, eager: bool) -> None:
        super().__init__(blobs)
        self._group, self.eager, self.url = group, eager, blobs.url

    @abstractmethod
    def _changing(self, chunks: range | None, change: Callable[[], None]) -> None:
        """Change these chunks, or else anything. Raises if this version has been replaced or deleted."""

    @abstractmethod
    def _replace(self, key: str, data: bytes) -> None:
        """In one step."""

    @abstractmethod
    def _edit(self, key: str, edit: Edit) -> None:
        """In one step, and with no other write between reading and writing."""

    def write(self, region: Region, data: Array) -> None:
        self._write(region, data, None)

    def write_where(self, region: Region, data: Array, mask: Array) -> None:
        self._write(region, data, mask)

    def _write(self, region: Region, data: Array, mask: Array | None) -> None:
        if pieces := self.tiling.pieces(region):
            self._changing(range(pieces[0][0], pieces[-1][0] + 1), lambda: self._store(pieces, data, mask))

    def _store(self, pieces: list[Overlap], data: Array, mask: Array | None) -> None:
        def store(piece: Overlap) -> None:
            number, inner, outer = piece

            def merged(old: Blob | None) -> bytes:
                tile = np.array(self.decoded(number, old.data if old else None), self.layout.dtype)
                np.copyto(at(tile, inner), at(data, outer), where=True if mask is None else mask)
                return self.encoding.encode(tile)

            if mask is None and extent(inner) == self.tiling.tile:
                self._replace(self.key(number), self.encoding.encode(at(data, outer)))
            elif mask is None and not self.layout.growing and extent(inner) == extent(self.tiling[number]):
                self._replace(self.key(number), merged(None))
            else:
                self._edit(self.key(number), merged)

        overlapped(store, pieces, self.in_flight)

    def _describe(self, edit: Callable[[Document], Document]) -> None:
        self._edit(DOCUMENT, lambda old: as_text(edit(self.document_in(old))))

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        def update() -> None:
            self._describe(lambda document: with_attrs(document, changes))

        self._group.first(lambda: self._changing(None, update))

    def _replaced(self) -> ReadOnlyError:
        return ReadOnlyError(
            f"another job has replaced {self.url}, and this handle shows the old version; "
            "take a new handle from the pool to write"
        )


class ZarrDraft(Draft):
    """The array's description is there from the start, and the chunks that exist are the journal."""

    prefilled = True

    def __init__(self, blobs: Blobs, group: Group) -> None:
        blob = blobs.get(DOCUMENT)
        self._array, self._group = StoredArray(blobs, blob), group
        self.layout = self._array.layout
        self._filler = ChunkFiller(blobs, self.layout, self._array.document_in(blob))

    def write(self, region: Region, data: Array) -> None:
        self._filler.write(region, data)

    def _numbers(self, keys: Iterable[str]) -> list[int]:
        """Of the chunks among these keys."""
        positions = [tuple(map(int, key.split("/")[1:])) for key in keys if key.split("/")[0] == "c"]
        grid = self._array.tiling.grid
        return [int(np.ravel_multi_index(position, grid)) if grid else 0 for position in positions]

    def finish(self) -> Source:
        with self._group.together():
            self._filler.flush()
        return self._array
