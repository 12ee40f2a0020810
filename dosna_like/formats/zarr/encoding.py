"""How an array's chunks are named and encoded, for the list of Zarr's codecs that we run ourselves."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import google_crc32c
import imagecodecs
import numpy as np

from dosna_like.base.grid import Array, Shape
from dosna_like.base.spans import as_bytes, copy_rows

Document = dict[str, Any]
"""The content of a `zarr.json` or a `.zarray`."""
_BLOSC_NAMES = ("blosclz", "lz4", "lz4hc", "zlib", "zstd")
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")


class Sharding(NamedTuple):
    grid: Shape
    """The chunks of a shard, along each axis."""
    at_end: bool
    checked: bool

    @property
    def index_size(self) -> int:
        return 16 * math.prod(self.grid) + 4 * self.checked


@dataclass(frozen=True)
class Encoding:
    tile: Shape
    dtype: np.dtype[Any]
    """In the stored byte order."""
    order: Shape | None
    """Of the stored axes, if they are transposed."""
    compressor: str | None
    settings: Mapping[str, Any]
    checked: bool
    """Whether a CRC-32C follows."""
    lead: tuple[str, ...]
    separator: str
    sharding: Sharding | None = None

    @property
    def writable(self) -> bool:
        plain = not self.order and not self.sharding and (self.lead, self.separator) == (("c",), "/")
        return plain and self.compressor in (None, "blosc", "gzip")

    def key(self, position: Shape) -> str:
        return self.separator.join([*self.lead, *map(str, position)]) or "0"

    def encode(self, tile: Array) -> bytes:
        if tile.dtype != self.dtype or not tile.flags.c_contiguous:
            tile, scattered = np.empty(tile.shape, self.dtype), tile.astype(self.dtype, copy=False)
            copy_rows(tile, scattered)
        data: Any = as_bytes(tile)
        settings = self.settings
        if self.compressor == "blosc":
            data = imagecodecs.blosc_encode(  # It shuffles by the size of the array's own items.
                data.view(f"V{self.dtype.itemsize}") if self.dtype.itemsize < 256 else data,
                settings["clevel"],
                compressor=settings["cname"],
                shuffle=_SHUFFLES.index(settings["shuffle"]),
                blocksize=settings.get("blocksize", 0),
                numthreads=1,
            )
        elif self.compressor == "gzip":
            data = imagecodecs.gzip_encode(data, settings["level"])
        return b"".join([data, struct.pack("<I", google_crc32c.value(data)) if self.checked else b""])

    def decode(self, stored: bytes) -> Array:
        """Raises ValueError or RuntimeError on damage."""
        data = without_checksum(stored) if self.checked else np.frombuffer(stored, np.uint8)
        nbytes = math.prod(self.tile) * self.dtype.itemsize
        if self.compressor:
            data = np.frombuffer(_DECOMPRESS[self.compressor](data, np.empty(nbytes, np.uint8)), np.uint8)
        if len(data) != nbytes:
            raise ValueError(f"it decodes to {len(data)} bytes instead of {nbytes}")
        if not self.order:
            return data.view(self.dtype).reshape(self.tile)
        cells = data.view(self.dtype).reshape([self.tile[axis] for axis in self.order])
        return cells.transpose(np.argsort(self.order))


def without_checksum(stored: bytes) -> Array:
    data = np.frombuffer(stored, np.uint8)[:-4]
    if struct.pack("<I", google_crc32c.value(data)) != stored[-4:]:
        raise ValueError("its checksum is wrong")
    return data


def _blosc(data: Array, out: Array) -> Any:
    if len(data) < 16 or struct.unpack_from("<4xI4xI", data.data) != (len(out), len(data)):
        raise ValueError("its header gives the wrong size")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


_DECOMPRESS: dict[str, Callable[[Array, Array], Any]] = {
    "blosc": _blosc,
    "gzip": lambda data, out: imagecodecs.gzip_decode(data, out=out),
    "zlib": lambda data, out: imagecodecs.deflate_decode(data, out=out),
    "zstd": lambda data, out: imagecodecs.zstd_decode(data, out=out),
    "lz4": lambda data, out: imagecodecs.lz4_decode(data[4:], out=out),  # Its length comes first.
}


def encoding_of(document: Document, dtype: np.dtype[Any]) -> Encoding | None:
    """Of a valid document whose cells are `dtype`. None if it is not on the list."""
    found = _of_version_2(document, dtype) if document["zarr_format"] == 2 else _of_version_3(document, dtype)
    if found is None or found.compressor not in (None, *_DECOMPRESS) or 0 in found.tile:
        return None
    return None if found.compressor == "blosc" and found.settings.get("cname") not in _BLOSC_NAMES else found


def _of_version_2(document: Document, dtype: np.dtype[Any]) -> Encoding | None:
    if document.get("filters"):
        return None
    tile, compressor = tuple(document["chunks"]), document.get("compressor") or {}
    order = tuple(range(len(tile)))[::-1] if document.get("order") == "F" else None
    separator = document.get("dimension_separator") or "."
    return Encoding(tile, dtype, order, compressor.get("id"), compressor, False, (), separator)


def _of_version_3(document: Document, dtype: np.dtype[Any]) -> Encoding | None:
    (grid, shape), (naming, keys) = _named(document["chunk_grid"]), _named(document["chunk_key_encoding"])
    if grid != "regular" or naming not in ("default", "v2") or document.get("storage_transformers"):
        return None
    tile, codecs, sharding = tuple(shape["chunk_shape"]), list(map(_named, document["codecs"])), None
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        shards = codecs[0][1]
        index = list(map(_named, shards["index_codecs"]))
        if index[0] != ("bytes", {"endian": "little"}) or index[1:] not in ([], [("crc32c", {})]):
            return None
        outer, tile, codecs = tile, tuple(shards["chunk_shape"]), list(map(_named, shards["codecs"]))
        counts = tuple(a // b for a, b in zip(outer, tile, strict=True))
        sharding = Sharding(counts, shards.get("index_location", "end") == "end", len(index) == 2)
    order = tuple(codecs.pop(0)[1]["order"]) if codecs[0][0] == "transpose" else None
    checked = codecs[-1][0] == "crc32c" and bool(codecs.pop())
    if codecs[0][0] != "bytes" or len(codecs) > 2:
        return None
    if not dtype.names:
        dtype = dtype.newbyteorder(">" if codecs[0][1].get("endian") == "big" else "<")
    compressor, settings = codecs[1] if len(codecs) == 2 else (None, {})
    lead, separator = (("c",), "/") if naming == "default" else ((), ".")
    separator = keys.get("separator", separator)
    return Encoding(tile, dtype, order, compressor, settings, checked, lead, separator, sharding)


def _named(entry: Any) -> tuple[str, Document]:
    return (entry, {}) if isinstance(entry, str) else (entry["name"], entry.get("configuration") or {})
