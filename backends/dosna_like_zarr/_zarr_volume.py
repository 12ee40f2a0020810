"""What datasets and drafts do alike in a folder and on S3."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dosna_like._base.errors import DatasetNotFoundError, ReadOnlyError
from dosna_like._base.grid import Array, Mask, Overlap, Region, at, copy_masked, extent, stretches
from dosna_like._comm import Group
from dosna_like._system.threads import overlapped
from dosna_like.formats.zarr.documents import DOCUMENT, as_text
from dosna_like.formats.zarr.encoding import Document
from dosna_like.formats.zarr.filling import ChunkFiller
from dosna_like.formats.zarr.ranges import Ranges
from dosna_like.formats.zarr.stored import NOTE, StoredArray, with_attrs, with_note, written_in
from dosna_like.io.blobs import Blob, Blobs
from dosna_like.io.syncing import Unflushed
from dosna_like.storage import Draft, Source, Volume

Edit: TypeAlias = Callable[[Blob | None], bytes]
"""Gives a blob's new content from its present one. It may be called again if another job comes between."""


class ZarrVolume(StoredArray, Volume):
    """Subclasses keep writers from losing each other's changes."""

    def __init__(self, blobs: Blobs, group: Group, eager: bool, unflushed: Unflushed) -> None:
        super().__init__(blobs)
        self._group, self.eager, self.url, self._unflushed = group, eager, blobs.url, unflushed
        self._unrecorded: dict[int, int] = {}
        """The new chunks that the description lacks, each with its count of shrinks at the time."""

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

    def write_fields(self, region: Region, data: Array, names: Sequence[str]) -> None:
        self._write(region, data, list(names))

    def _write(self, region: Region, data: Array, mask: Mask) -> None:
        def write() -> None:
            document = self._latest[1]
            self._store(pieces, data, mask)
            if (shrinks := document["attributes"][NOTE].get("shrinks")) is not None:
                written = written_in(document)
                self._unrecorded.update({n: shrinks for n, _, _ in pieces if not written.has(n)})

        if pieces := self.tiling.pieces(region):
            self._changing(range(pieces[0][0], pieces[-1][0] + 1), write)
            self._flush_later()

    def _flush_later(self) -> None:
        self._unflushed.add(id(self._unrecorded), self.flush)

    def flush(self) -> None:
        """Record the new chunks. Doing that for each write would make all writers take turns."""
        new = dict(self._unrecorded)

        def recorded(document: Document) -> Document:
            shrinks = document["attributes"][NOTE]["shrinks"]
            written = written_in(document).including(n for n, then in new.items() if then == shrinks)
            return with_note(document, written=str(written))

        if new:
            with contextlib.suppress(FileNotFoundError, DatasetNotFoundError, ReadOnlyError):  # It has gone.
                self._changing_description(recorded)
            for number in new:
                self._unrecorded.pop(number, None)

    def was_written(self, number: int) -> bool:
        shrinks = self._latest[1]["attributes"][NOTE].get("shrinks")
        return self._unrecorded.get(number, -1) == shrinks or super().was_written(number)

    def check_stored(self, region: Region) -> int:
        return 0 if self.encoding.checked else len(self.tiling.numbers(region))

    def _store(self, pieces: list[Overlap], data: Array, mask: Mask) -> None:
        def store(piece: Overlap) -> None:
            number, inner, outer = piece

            def merged(old: Blob | None) -> bytes:
                tile = np.array(self.decoded(number, old.data if old else None), self.layout.dtype)
                copy_masked(at(tile, inner), at(data, outer), mask)
                return self.encoding.encode(tile)

            def edited(old: Blob | None) -> bytes:
                if old is None and written:
                    self.check_never_written(number)
                return merged(old)

            written = self.was_written(number)  # Before the chunk is read, as another job may write it next.
            if mask is None and extent(inner) == self.tiling.tile:
                self._replace(self.key(number), self.encoding.encode(at(data, outer)))
            elif mask is None and not self.layout.growing and extent(inner) == extent(self.tiling[number]):
                self._replace(self.key(number), merged(None))
            else:
                self._edit(self.key(number), edited)

        overlapped(store, pieces, self._writes_in_flight)

    @property
    def _writes_in_flight(self) -> int:
        return self.in_flight

    def _describe(self, edit: Callable[[Document], Document]) -> None:
        self._edit(DOCUMENT, lambda old: as_text(edit(self.document_in(old))))

    def _changing_description(self, edit: Callable[[Document], Document]) -> None:
        self._changing(None, lambda: self._describe(edit))

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        self._group.first(lambda: self._changing_description(lambda document: with_attrs(document, changes)))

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
        self._written: list[range] = []

    def write(self, region: Region, data: Array) -> None:
        self._filler.write(region, data)
        self._note(self._array.tiling.numbers(region))

    def _note(self, numbers: Array) -> Array:
        numbers = np.unique(numbers) if len(numbers) > 1 else numbers
        self._written += [range(numbers[a], numbers[b - 1] + 1) for a, b in stretches(numbers)]
        return numbers

    @abstractmethod
    def _describe(self, text: bytes) -> None:
        """Replace the description, in one step."""

    def _numbers(self, keys: Iterable[str]) -> list[int]:
        """Of the chunks among these keys."""
        positions = [tuple(map(int, key.split("/")[1:])) for key in keys if key.split("/")[0] == "c"]
        grid = self._array.tiling.grid
        return [int(np.ravel_multi_index(position, grid)) if grid else 0 for position in positions]

    def finish(self) -> Source:
        with self._group.together():
            self._filler.flush()
        everyone = self._group.gather(Ranges().joined(self._written).runs())

        def record() -> None:
            written = Ranges().joined(itertools.chain.from_iterable(everyone))
            if written != written_in(document := self._array.document()):
                self._describe(as_text(with_note(document, written=str(written))))

        self._group.first(record)
        return self._array
