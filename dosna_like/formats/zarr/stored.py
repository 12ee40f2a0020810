"""The arrays of the `zarr` backend: plain Zarr 3, with one attribute for what Zarr has no place for."""

import base64
import dataclasses
import functools
import json
import uuid
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from dosna_like._base.copying import altered
from dosna_like._base.errors import CorruptDataError
from dosna_like._base.geometry import GEOMETRY_ATTR, from_text
from dosna_like._base.grid import Tiling
from dosna_like._graph.layouts import check_chunk_size, found_layout
from dosna_like.formats.json_attrs import as_json
from dosna_like.formats.zarr import documents
from dosna_like.formats.zarr.chunks import ZarrChunks
from dosna_like.formats.zarr.documents import DOCUMENT
from dosna_like.formats.zarr.encoding import Document, encoding_of
from dosna_like.formats.zarr.ranges import Ranges
from dosna_like.formats.zarr.typed_attrs import exact_form, exact_value, type_as_json, type_from_json
from dosna_like.io.blobs import Blob, Blobs
from dosna_like.storage import Layout

FORMAT = 2
"""From version 2 on, an array says which of its chunks have been written."""
NOTE = "dosna_like_store"
"""The name of our attribute."""


def new_document(layout: Layout, attrs: Mapping[str, Any]) -> Document:
    """That of an array with every chunk written."""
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
    return with_attrs(documents.array_document(layout, codecs, {NOTE: note}), attrs)


def with_attrs(document: Document, changes: Mapping[str, Any]) -> Document:
    """None removes an attribute."""
    if NOTE in changes:
        raise ValueError(f"the attribute {NOTE!r} is reserved by the zarr backend; choose another name")
    attrs, document = document["attributes"], dict(document)
    kept, forms = (
        {n: x for n, x in each.items() if n not in changes} for each in (attrs, attrs[NOTE]["forms"])
    )
    kept |= {name: as_json(value) for name, value in changes.items() if value is not None}
    forms |= {name: exact_form(value) for name, value in changes.items() if not isinstance(value, str | None)}
    if GEOMETRY_ATTR in changes:
        document.pop("dimension_names", None)
        text = changes[GEOMETRY_ATTR]
        if (geometry := text and from_text(text, tuple(document["shape"]))) and any(geometry.names):
            document["dimension_names"] = list(geometry.names)
    return document | {"attributes": kept | {NOTE: attrs[NOTE] | {"forms": forms}}}


def with_note(document: Document, **changes: object) -> Document:
    """An array of version 1 has none of these fields, and stays as it is."""
    attrs = document["attributes"]
    kept = {name: value for name, value in changes.items() if name in attrs[NOTE]}
    return document | {"attributes": attrs | {NOTE: attrs[NOTE] | kept}}


def written_in(document: Document) -> Ranges:
    return _parsed(document["attributes"][NOTE].get("written", ""))


_parsed = functools.lru_cache(16)(Ranges.parse)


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
    check_format(url, note["format"])
    dtype, chunks = (
        type_from_json(note["dtype"]),
        tuple(document["chunk_grid"]["configuration"]["chunk_shape"]),
    )
    check_chunk_size(url, chunks, dtype.itemsize)
    if dtype.hasobject or documents.stored_type(dtype) != document["data_type"]:
        raise TypeError(f"its data_type is not the {dtype} that its attribute {NOTE} names")
    if not isinstance(document["data_type"], str):
        fill = np.frombuffer(base64.b64decode(plain).ljust(dtype.itemsize, b"\0"), dtype)[0]
    else:
        fill = (
            complex(*map(float, plain)) if dtype.kind == "c" else float(plain) if dtype.kind == "f" else plain
        )
    layout = found_layout(url, document["shape"], dtype, chunks, fill, *note["compression"])
    return dataclasses.replace(layout, chunks=chunks, growing=bool(note["growing"]))


class StoredArray(ZarrChunks):
    """One version of a dataset. Once another has replaced it, its chunks are gone, and reads raise."""

    def __init__(self, blobs: Blobs, blob: Blob | None = None, version: str | None = None) -> None:
        """`blob` is its `zarr.json`, if the caller has read that."""
        self.blobs, self.version = blobs, version
        self._latest: tuple[bytes, Document] = b"", {}
        document = self.document_in(blob or blobs.get(DOCUMENT))
        try:
            layout = _layout(blobs.url, document)
            encoding = encoding_of(document, layout.dtype)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise self._unreadable(error) from None
        if encoding is None or not encoding.writable:
            raise self._unreadable("another tool has changed its codecs")
        super().__init__(blobs, layout, encoding)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.blobs, self.version, self.layout.shape)

    def _unreadable(self, reason: object) -> CorruptDataError:
        return CorruptDataError(f"{self.blobs.url} has damaged Zarr metadata: {reason}")

    def document_in(self, blob: Blob | None) -> Document:
        """Raises unless the blob describes this version."""
        text, document = self._latest
        if blob and blob.data == text and document:
            return document
        try:
            document = json.loads(blob.data) if blob else {}
            version = document["attributes"][NOTE]["id"] if is_stored(blob) else None
            if version and document["attributes"][NOTE].get("format") == FORMAT:
                written_in(document)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise self._unreadable(error) from None
        if not blob or version is None or self.version not in (None, version):
            raise FileNotFoundError(
                f"{self.blobs.url} has been replaced or deleted since this handle was made; open it again"
            )
        self.version, self._latest = version, (blob.data, document)
        return document

    def document(self) -> Document:
        return self.document_in(self.blobs.get(DOCUMENT))

    def check(self) -> None:
        shape, own = tuple(self.document()["shape"]), self.layout.shape
        if shape[:1] < own[:1] or shape[1:] != own[1:]:
            raise OSError(
                f"{self.blobs.url} has shrunk or changed from {own} to {shape}; call refresh() on it"
            )

    def _fetch(self, number: int) -> bytes | None:
        """Another job may have written the chunk, and recorded that, since it was found absent."""
        stored = super()._fetch(number)
        if stored is None and self.was_written(number) and (stored := super()._fetch(number)) is None:
            self.check_never_written(number)
        return stored

    def was_written(self, number: int) -> bool:
        """As far as the description that was last read says."""
        return written_in(self._latest[1]).has(number)

    def check_never_written(self, number: int) -> None:
        """For a chunk that is absent. It may have gone with its version, or in a shrink."""
        self.document()
        if self.was_written(number):
            raise self.damaged(number, f"it was written, but {self.key(number)} has since been deleted")

    def attrs(self) -> dict[str, Any]:
        attrs = json.loads(json.dumps(self.document()["attributes"]))  # The caller may change its lists.
        forms = attrs.pop(NOTE)["forms"]
        return {name: exact_value(plain, forms.get(name)) for name, plain in attrs.items()}

    def attr(self, name: str) -> Any:
        attrs = self.document()["attributes"]
        if name == NOTE:
            raise KeyError(name)
        return exact_value(json.loads(json.dumps(attrs[name])), attrs[NOTE]["forms"].get(name))

    def current_length(self) -> int:
        return int(self.document()["shape"][0])

    def at_length(self, length: int) -> Self:
        layout = dataclasses.replace(self.layout, shape=(length, *self.layout.shape[1:]))
        return altered(self, layout=layout, tiling=Tiling(layout.shape, layout.chunks), _fetched={})

    def origin(self) -> str:
        return f"{self.version} {self.blobs.origin()}"

    def stamp(self) -> str:
        try:
            return f"{self.version}:{self.blobs.stamp()}"
        finally:
            self.document()


def _unpickled(blobs: Blobs, version: str, shape: tuple[int, ...]) -> StoredArray:
    array = StoredArray(blobs, version=version)
    return array.at_length(shape[0]) if shape else array
