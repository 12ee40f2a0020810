"""What datasets and drafts do alike in a folder and on S3."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from dosna_like.base.errors import DatasetNotFoundError, ReadOnlyError
from dosna_like.base.grid import Array, Mask, Overlap, Region, at, copy_masked, extent, stretches
from dosna_like.base.threads import overlapped
from dosna_like.formats.shared_store import Access, SharedVolume
from dosna_like.formats.zarr.chunks import ChunkWriter
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.stored import Metadata, Ranges, StoredArray
from dosna_like.io.blobs import Blob, Blobs, FolderBlobs
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.storage import Draft, Revision, Source, altered

Edit: TypeAlias = Callable[[Blob | None], bytes]
"""Gives a blob's new content from its present one. It may be called again if another job comes between."""


class ZarrVolume(StoredArray, SharedVolume):
    """Subclasses keep writers from losing each other's changes."""

    def __init__(self, blobs: Blobs, access: Access, writers: int, staged: Blobs | None = None) -> None:
        """`writers` is how many chunks to store at once."""
        super().__init__(blobs, staged=staged)
        self._access, self._writers, self.eager, self.url = access, writers, not access.readonly, blobs.url
        self._unrecorded: dict[int, int] = {}
        """The new chunks that the description lacks, each with its count of shrinks at the time."""

    @abstractmethod
    def _changing(self, chunks: range | None = None) -> contextlib.AbstractContextManager[None]:
        """Around a change of these chunks, or else of anything. Raises if this version has gone."""

    @abstractmethod
    def _replace(self, key: str, data: bytes) -> None:
        """In one step."""

    @abstractmethod
    def _edit(self, key: str, edit: Edit) -> None:
        """In one step, and with no other write between reading and writing."""

    def write(self, region: Region, data: Array, mask: Mask = None) -> None:
        if not (pieces := self.tiling.pieces(region)):
            return
        with self._changing(range(pieces[0][0], pieces[-1][0] + 1)):
            known = self.metadata(fresh=False)
            self._store(pieces, data, mask)
            if known.shrinks is not None:
                self._unrecorded.update({n: known.shrinks for n, _, _ in pieces if not known.written.has(n)})
        self._flush_later()

    def _flush_later(self) -> None:
        self._access.unflushed.add(id(self._unrecorded), self.flush)

    def flush(self) -> None:
        """Record the new chunks. Doing that for each write would make all writers wait for each other."""

        def recorded(old: Metadata) -> bytes:
            runs = (range(number, number + 1) for number, shrinks in new.items() if shrinks == old.shrinks)
            return old.with_chunks(old.written.joined(runs))

        if new := dict(self._unrecorded):
            with contextlib.suppress(FileNotFoundError, DatasetNotFoundError, ReadOnlyError):  # It has gone.
                self._describe(recorded)
            for number in new:
                self._unrecorded.pop(number, None)

    def was_written(self, number: int) -> bool:
        shrinks = self.metadata(fresh=False).shrinks
        return self._unrecorded.get(number, -1) == shrinks or super().was_written(number)

    def check_stored(self, region: Region) -> int:
        return 0 if self.encoding.checked else len(self.tiling.numbers(region))

    def _store(self, pieces: list[Overlap], data: Array, mask: Mask) -> None:
        def store(piece: Overlap) -> None:
            number, inner, outer = piece

            def merged(old: Blob | None) -> bytes:
                if old is None and must_exist:
                    self.check_never_written(number)
                tile = np.array(self.decoded(number, old.data if old else None), self.layout.dtype)
                copy_masked(at(tile, inner), at(data, outer), mask)
                return self.encoding.encode(tile)

            if mask is None and extent(inner) == self.tiling.tile:
                self._replace(self.key(number), self.encoding.encode(at(data, outer)))
            elif mask is None and not self.layout.growing and extent(inner) == extent(self.tiling[number]):
                must_exist = False
                self._replace(self.key(number), merged(None))
            else:
                must_exist = self.was_written(number)  # Before it is read, as another job may write it next.
                self._edit(self.key(number), merged)

        overlapped(store, pieces, self._writers)

    def _describe(self, edit: Callable[[Metadata], bytes]) -> None:
        with self._changing():
            self._edit(DOCUMENT, lambda old: edit(self.metadata_in(old)))

    def update_attrs(self, changes: Mapping[str, Any]) -> None:
        self._access.ranks.first(lambda: self._describe(lambda old: old.with_attrs(changes)))


class ZarrRevision(Revision):
    """The new chunks and the new description are staged under the keys that they will have."""

    def __init__(self, volume: ZarrVolume, staged: Blobs, rows: int | None, attrs: Mapping[str, Any]) -> None:
        self.volume, self.staged, self.rows, self._attrs = volume, staged, rows, attrs
        self._array = altered(volume if rows is None else volume.at_length(rows), blobs=staged)
        self._writer = ChunkWriter(self._array)
        self._numbers: list[int] = []

    def read_into(self, region: Region, out: Array) -> None:
        self.volume.read_into(region, out)

    def write(self, region: Region, data: Array) -> None:
        self._writer.write(region, data)
        self._numbers.append(self._array.tiling.numbers(region).item())

    def keys(self) -> list[str]:
        """Of the chunks that this rank has written."""
        return list(map(self._array.key, self._numbers))

    def finish(self) -> None:
        """Collective."""

        def describe(everyone: list[list[range]]) -> None:
            runs, count = itertools.chain.from_iterable(everyone), len(self._array.tiling)
            self.staged.put(DOCUMENT, self._described.revised(runs, self.rows, count, self._attrs))

        self._writer.finish()
        own = Ranges().joined(range(number, number + 1) for number in self._numbers)
        self.volume._access.ranks.collect(own.runs(), describe)

    def begin(self) -> None:
        """On rank 0, which has read the description since it began to hold the dataset."""
        self._described = self.volume.metadata(fresh=False)

    def close(self) -> None:
        self._writer.close()


class ZarrDraft(Draft):
    """The array's description is there from the start, and the chunks that exist are the journal."""

    prefilled = True

    def __init__(self, blobs: FolderBlobs | S3Blobs, access: Access) -> None:
        self._array, self._blobs, self._access, self._ranks = StoredArray(blobs), blobs, access, access.ranks
        self.layout, self._writer = self._array.layout, ChunkWriter(self._array)
        self._written: list[range] = []

    def _intact(self, numbers: list[int]) -> list[int]:
        """Collective. Those of the chunks of an earlier job that can be kept."""
        return numbers

    def write(self, region: Region, data: Array) -> None:
        self._writer.write(region, data)
        self._note(self._array.tiling.numbers(region))

    def _note(self, numbers: Array) -> None:
        self._written += [range(numbers[a], numbers[b - 1] + 1) for a, b in stretches(numbers)]

    def written(self) -> Array:
        self._note(numbers := np.unique(np.array(self._intact(self._ranks.first(self._present)), np.int64)))
        return numbers

    def _present(self) -> list[int]:
        grid, keys = self._array.tiling.grid, (key.split("/") for key in self._blobs.keys())  # noqa: SIM118
        positions = [tuple(map(int, parts[1:])) for parts in keys if parts[0] == "c"]
        return [int(np.ravel_multi_index(position, grid)) if grid else 0 for position in positions]

    def finish(self) -> Source:
        def record(everyone: list[list[range]]) -> None:
            written = Ranges().joined(itertools.chain.from_iterable(everyone))
            if written != (metadata := self._array.metadata()).written:
                self._blobs.replace(DOCUMENT, metadata.with_chunks(written), self._access.durable)

        self._writer.finish()
        self._ranks.collect(Ranges().joined(self._written).runs(), record)
        return self._array
