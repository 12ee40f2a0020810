"""The arrays of the `zarr` backend: plain Zarr 3, with one attribute for what Zarr has no place for."""

import base64
import bisect
import dataclasses
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from dosna_like._graph.arrays import check_chunk_size, found_layout
from dosna_like.base.errors import CorruptDataError
from dosna_like.base.geometry import GEOMETRY_ATTR, from_text
from dosna_like.base.grid import Tiling
from dosna_like.formats.json_attrs import changed, exact_value, type_as_json, type_from_json
from dosna_like.formats.zarr import documents
from dosna_like.formats.zarr.chunks import ZarrChunks
from dosna_like.formats.zarr.documents import DOCUMENT, Document, encoding_of
from dosna_like.io import commits
from dosna_like.io.blobs import Blob, Blobs, FolderBlobs
from dosna_like.storage import Layout, altered

FORMAT = 2
"""An array that is made with version 2 says which of its chunks have been written.

One of version 1 gets that number before a commit. Code that reads only 1 would not complete a killed one.
"""
NOTE = "dosna_like_store"
"""The name of our attribute."""


class Ranges(NamedTuple):
    """A set of chunk numbers, as the ascending starts and stops of its runs. As text, "0:100,105:106"."""

    edges: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Ranges":
        edges = tuple(map(int, text.replace(":", ",").split(","))) if text else ()
        if len(edges) % 2 or any(a >= b for a, b in itertools.pairwise(edges)):
            raise ValueError(f"{text[:40]!r} is no list of ranges")
        return cls(edges)

    def __str__(self) -> str:
        return ",".join(f"{run.start}:{run.stop}" for run in self.runs())

    def runs(self) -> list[range]:
        return list(map(range, self.edges[::2], self.edges[1::2]))

    def has(self, number: int) -> bool:
        return bool(bisect.bisect(self.edges, number) % 2)

    def joined(self, runs: Iterable[range]) -> "Ranges":
        edges: list[int] = []
        for run in sorted(filter(None, (*self.runs(), *runs)), key=lambda run: run.start):
            if edges and run.start <= edges[-1]:
                edges[-1] = max(edges[-1], run.stop)
            else:
                edges += run.start, run.stop
        return Ranges(tuple(edges))

    def below(self, stop: int) -> "Ranges":
        return Ranges().joined(range(run.start, min(run.stop, stop)) for run in self.runs())


class Metadata:
    """The `zarr.json` of a dataset. Those methods that give bytes give the text of a changed one."""

    def __init__(self, document: Document) -> None:
        self.document, self._attrs = document, dict(document["attributes"])
        self.note = self._attrs.pop(NOTE)
        self.written = Ranges.parse(self.note.get("written", ""))
        self.shrinks: int | None = self.note.get("shrinks")
        """None in version 1, which records neither that nor the chunks that are written."""

    @classmethod
    def new(cls, layout: Layout, attrs: Mapping[str, Any]) -> bytes:
        """For an array with every chunk written."""
        note = {
            "format": FORMAT,
            "id": uuid.uuid4().hex,
            "dtype": type_as_json(layout.dtype),
            "compression": [layout.compression, layout.compression_opts],
            "growing": layout.growing,
            "forms": {},
            "written": str(Ranges().joined([range(len(Tiling(layout.shape, layout.chunks)))])),
            "shrinks": 0,
        }
        codecs = documents.codecs_for(layout.compression, layout.compression_opts, layout.dtype.itemsize)
        return cls(documents.array_document(layout, codecs, {NOTE: note})).with_attrs(attrs)

    def attrs(self) -> dict[str, Any]:
        return {name: self.attr(name) for name in self._attrs}

    def attr(self, name: str) -> Any:
        plain = json.loads(json.dumps(self._attrs[name]))  # The caller may change its lists.
        return exact_value(plain, self.note["forms"].get(name))

    def with_attrs(self, changes: Mapping[str, Any]) -> bytes:
        """None removes an attribute."""
        if NOTE in changes:
            raise ValueError(f"the attribute {NOTE!r} is reserved by the zarr backend; choose another name")
        attrs, forms = changed({"attributes": self._attrs, "forms": self.note["forms"]}, changes).values()
        document: Document = self.document | {"attributes": {NOTE: self.note | {"forms": forms}, **attrs}}
        if GEOMETRY_ATTR in changes:
            document.pop("dimension_names", None)
            text = changes[GEOMETRY_ATTR]
            if (geometry := text and from_text(text, tuple(document["shape"]))) and any(geometry.names):
                document["dimension_names"] = list(geometry.names)
        return documents.as_text(document)

    def with_chunks(self, written: Ranges, length: int | None = None) -> bytes:
        """With these chunks recorded, and perhaps another length."""
        old, note = self.document["shape"], self.note
        shape = old if length is None else [length, *old[1:]]
        if self.shrinks is not None:
            note = note | {"written": str(written), "shrinks": self.shrinks + (shape < old)}
        return documents.as_text(self.document | {"shape": shape, "attributes": {NOTE: note, **self._attrs}})

    def revised(
        self, runs: Iterable[range], length: int | None, count: int, attrs: Mapping[str, Any]
    ) -> bytes:
        """For a commit that writes these chunks, and leaves `count` of them in all."""
        new = Metadata(json.loads(self.with_chunks(self.written.below(count).joined(runs), length)))
        if length is not None:
            rows = self.document["shape"][0]
            new.note |= {"previous_rows": rows, "most_rows": max(rows, self.note.get("most_rows", 0))}
        return new.with_attrs(attrs)

    def follows(self, other: "Metadata") -> bool:
        """Whether the commit that has this description was made for the array that has the other."""
        rows = other.document["shape"][:1]
        is_as_long = not self.note["growing"] or rows in (
            self.document["shape"][:1],
            [self.note["previous_rows"]],
        )
        return is_as_long and self.note["id"] == other.note["id"]


def is_stored(blob: Blob | None) -> bool:
    """Whether a `zarr.json` is that of a dataset of a store, however damaged."""
    return documents.has_attr(blob, NOTE)


def check_format(url: str, number: object, latest: int = FORMAT) -> None:
    if not isinstance(number, int) or number < 1:
        raise CorruptDataError(f"{url} has no valid format version")
    if number > latest:
        raise OSError(
            f"{url} has format version {number}, but this release reads up to version {latest}; "
            "upgrade dosna_like"
        )


def _layout(url: str, document: Document) -> Layout:
    note, plain = document["attributes"][NOTE], document["fill_value"]
    dtype = type_from_json(note["dtype"])
    chunks = tuple(document["chunk_grid"]["configuration"]["chunk_shape"])
    check_chunk_size(url, chunks, dtype.itemsize)
    if dtype.hasobject or documents.stored_type(dtype) != document["data_type"]:
        raise TypeError(f"its data_type is not the {dtype} that its attribute {NOTE} names")
    if not isinstance(document["data_type"], str):
        fill = np.frombuffer(base64.b64decode(plain).ljust(dtype.itemsize, b"\0"), dtype)[0]
    elif dtype.kind == "c":
        fill = complex(*map(float, plain))
    else:
        fill = float(plain) if dtype.kind == "f" else plain
    layout = found_layout(url, document["shape"], dtype, chunks, fill, *note["compression"])
    return dataclasses.replace(layout, chunks=chunks, growing=bool(note["growing"]))


class StoredArray(ZarrChunks):
    """One version of a dataset. Once another has replaced it, its chunks are gone, and reads raise."""

    def __init__(
        self, blobs: Blobs, blob: Blob | None = None, version: str | None = None, staged: Blobs | None = None
    ) -> None:
        """`blob` is its `zarr.json`, if the caller has read that. `staged` is as in `show_staged`."""
        self.blobs, self.version = blobs, version
        self._latest: tuple[Blob, Metadata] | None = None
        self._staged: Blobs | None = None
        if staged := staged or self._left_in_folder():
            self.show_staged(staged)
        document = (self.metadata_in(blob) if blob and not staged else self.metadata()).document
        try:
            layout = _layout(blobs.url, document)
            encoding = encoding_of(document, layout.dtype)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise self._unreadable(error) from None
        if encoding is None or not encoding.writable:
            raise self._unreadable("another tool has changed its codecs")
        super().__init__(blobs, layout, encoding)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.blobs, self.version, self.layout.shape, self._staged)

    def _left_in_folder(self) -> Blobs | None:
        part = isinstance(self.blobs, FolderBlobs) and commits.left_for(os.path.realpath(self.blobs.url))
        return FolderBlobs(part.path, eager=True) if part and part.kind == commits.CHANGES else None

    def show_staged(self, staged: Blobs | None) -> None:
        """Read the blobs of a commit in place of the array's own, for as long as they are there.

        Their description is the last to be put in place.
        """
        new = staged and staged.get(DOCUMENT)
        old = new and self.metadata_in(self.blobs.get(DOCUMENT))
        self._staged = staged if new and old and Metadata(json.loads(new.data)).follows(old) else None

    def _unreadable(self, reason: object) -> CorruptDataError:
        return CorruptDataError(f"{self.blobs.url} has damaged Zarr metadata: {reason}")

    def metadata_in(self, blob: Blob | None) -> Metadata:
        """Raises unless the blob describes this version."""
        if blob and (latest := self._latest) and blob.data == latest[0].data:
            return latest[1]
        try:
            document = json.loads(blob.data) if blob else {}
            note = document["attributes"][NOTE] if is_stored(blob) else None
            if not blob or note is None or self.version not in (None, note["id"]):
                raise FileNotFoundError(
                    f"{self.blobs.url} has been replaced or deleted since this handle was made; open it again"
                )
            check_format(self.blobs.url, note["format"])
            self.version, self._latest = note["id"], (blob, metadata := Metadata(document))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise self._unreadable(error) from None
        return metadata

    def metadata(self, fresh: bool = True) -> Metadata:
        """Unless `fresh`, that which was last read."""
        if self._latest and not fresh:
            return self._latest[1]
        if not (blob := (staged := self._staged) and staged.get(DOCUMENT)):
            self._staged = None
        return self.metadata_in(blob or self.blobs.get(DOCUMENT))

    def check(self) -> None:
        shape, own = tuple(self.metadata().document["shape"]), self.layout.shape
        if shape[:1] < own[:1] or shape[1:] != own[1:]:
            raise OSError(
                f"{self.blobs.url} has shrunk or changed from {own} to {shape}; call refresh() on it"
            )

    def _fetch(self, number: int) -> bytes | None:
        """Another job may have written the chunk, and recorded that, since it was found absent."""
        if (staged := self._staged) and (blob := staged.get(self.key(number))):
            return blob.data
        stored = super()._fetch(number)
        if stored is None and self.was_written(number) and (stored := super()._fetch(number)) is None:
            self.check_never_written(number)
        return stored

    def was_written(self, number: int) -> bool:
        """As far as the description that was last read says."""
        return self.metadata(fresh=False).written.has(number)

    def check_never_written(self, number: int) -> None:
        """For a chunk that is absent. It may have gone with its version, or in a shrink."""
        self.metadata()
        if self.was_written(number):
            raise self.damaged(number, f"it was written, but {self.key(number)} has since been deleted")

    def attrs(self) -> dict[str, Any]:
        return self.metadata().attrs()

    def attr(self, name: str) -> Any:
        return self.metadata().attr(name)

    def current_length(self) -> int:
        return int(self.metadata().document["shape"][0])

    def at_length(self, length: int) -> Self:
        layout = dataclasses.replace(self.layout, shape=(length, *self.layout.shape[1:]))
        return altered(self, layout=layout, tiling=Tiling(layout.shape, layout.chunks), _fetched={})

    def origin(self) -> str:
        return f"{self.version} {self.blobs.origin()}"

    def stamp(self) -> str:
        try:
            return f"{self.version}:{self.blobs.stamp()}"
        finally:
            self.metadata()


def _unpickled(blobs: Blobs, version: str, shape: tuple[int, ...], staged: Blobs | None) -> StoredArray:
    array = StoredArray(blobs, version=version, staged=staged)
    return array.at_length(shape[0]) if shape else array
