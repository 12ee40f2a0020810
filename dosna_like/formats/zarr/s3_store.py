"""A bucket or a zip archive as a read-only store of the `zarr` package. Importing this imports that."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import Store

from dosna_like.formats.zarr.documents import DESCRIPTIONS
from dosna_like.formats.zarr.zipped import ZipBlobs
from dosna_like.io.s3.objects import Hidden, S3Blobs

_METADATA = {*DESCRIPTIONS, ".zattrs", ".zmetadata"}
"""`zarr` looks for all of these. A hidden one counts as absent, unlike a chunk, which would be wrong."""


class BucketStore(Store):  # type: ignore[misc]
    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, blobs: S3Blobs | ZipBlobs) -> None:
        super().__init__(read_only=True)
        self._blobs = blobs

    def __eq__(self, other: object) -> bool:
        return other is self

    def __str__(self) -> str:
        return self._blobs.url

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if hasattr(byte_range, "end"):
            span = byte_range.start, byte_range.end - byte_range.start
        else:
            span = getattr(byte_range, "offset", -getattr(byte_range, "suffix", 0)), None
        try:
            blob = await asyncio.to_thread(self._blobs.get, key, *span)
        except Hidden:
            if key.rpartition("/")[2] not in _METADATA:
                raise
            blob = None
        return prototype.buffer.from_bytes(blob.data) if blob else None

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._blobs.get, key, 0, 1) is not None

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await asyncio.to_thread(self._blobs.at(prefix := prefix.strip("/")).keys):
            yield f"{prefix}/{key}".lstrip("/")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self._blobs.at(prefix.strip("/")).entries):
            yield name.rstrip("/")
