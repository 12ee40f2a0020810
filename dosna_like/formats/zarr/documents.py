"""Zarr's descriptions: those of the arrays and groups that we write, and the encoding that one names."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like.formats.json_attrs import as_json
from dosna_like.formats.zarr.chunks import DECOMPRESS, Encoding, Sharding
from dosna_like.io.blobs import Blob
from dosna_like.storage import Layout

Document = dict[str, Any]
"""The content of a `zarr.json` or a `.zarray`."""
DOCUMENT = "zarr.json"
DESCRIPTIONS = (DOCUMENT, ".zarray", ".zgroup")
_BLOSC_NAMES = ("blosclz", "lz4", "lz4hc", "zlib", "zstd")
_ZSTD_BLOCK = 1 << 19  # Blosc sets zstd up anew for each block, and its own choice is smaller.
_CHECKSUM = {"name": "crc32c"}


def as_text(document: Document) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode()


def has_attr(blob: Blob | None, name: str) -> bool:
    """Whether a `zarr.json` has an attribute. If it is too damaged to tell, it does if it mentions it."""
    if blob is None or f'"{name}"'.encode() not in blob.data:
        return False
    try:
        return name in json.loads(blob.data)["attributes"]
    except (ValueError, TypeError, KeyError):
        return b'"consolidated_metadata"' not in blob.data


def group_document(attrs: Mapping[str, Any]) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": dict(attrs)}


def array_document(
    layout: Layout, codecs: Sequence[Document], attrs: Mapping[str, Any], names: Sequence[str | None] = ()
) -> Document:
    """`codecs` follow the one that turns cells into bytes."""
    dtype = layout.dtype
    kind = stored_type(dtype)
    endian = {"configuration": {"endian": "big" if dtype.str[0] == ">" else "little"}}
    has_order = dtype.str[0] != "|" or bool(dtype.names and type_name(dtype))
    cell = np.asarray(layout.fillvalue, dtype)
    if not isinstance(kind, str):
        fill: Any = base64.b64encode(cell.tobytes()).decode()
    else:
        fill = as_json([cell.real, cell.imag] if dtype.kind == "c" else cell)
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(layout.shape),
        "data_type": kind,
        "fill_value": fill,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(layout.chunks)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": [{"name": "bytes"} | (endian if has_order else {}), *codecs],
        "attributes": dict(attrs),
    } | ({"dimension_names": list(names)} if any(names) else {})


def stored_type(dtype: np.dtype[Any]) -> str | Document:
    return type_name(dtype) or {"name": "raw_bytes", "configuration": {"length_bytes": dtype.itemsize}}


def type_name(dtype: np.dtype[Any]) -> str | Document | None:
    """Zarr 3's own for numbers, and zarr-python's for bytes and packed, little-endian structures."""
    if dtype.kind in "biufc":
        return None if dtype.char in "gG" else dtype.name
    if dtype.names:
        fields = [[name, type_name(dtype[name])] for name in dtype.names]
        plain = np.dtype([(name, dtype[name].newbyteorder("<")) for name in dtype.names]) == dtype
        known = plain and all(kind for _, kind in fields)
        return {"name": "structured", "configuration": {"fields": fields}} if known else None
    name = "null_terminated_bytes" if dtype.kind == "S" else "raw_bytes"
    return None if dtype.shape else {"name": name, "configuration": {"length_bytes": dtype.itemsize}}


def portable_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The nearest type that other readers know: little-endian, and without padding."""
    fields = [(name, portable_type(dtype[name])) for name in dtype.names or ()]
    portable = np.dtype(fields) if fields else dtype.newbyteorder("<")
    if type_name(portable) is None:
        raise TypeError(f"Zarr cannot hold the type {dtype}; .h5 and .npy can")
    return portable


def blosc(name: str, level: int, itemsize: int, blocksize: int = 0) -> Document:
    typesize = itemsize if itemsize < 256 else 1
    settings = dict(cname=name, clevel=level, shuffle="shuffle", typesize=typesize, blocksize=blocksize)
    return {"name": "blosc", "configuration": settings}


def codecs_for(compression: str | None, level: int | None, itemsize: int) -> list[Document]:
    """Blosc's levels end at 9. Its level n is zstd's level 2n - 1, and LZ4's acceleration 10 - n."""
    if compression is None:
        return [_CHECKSUM]
    assert level is not None
    if compression == "gzip":
        return [{"name": "gzip", "configuration": {"level": level}}, _CHECKSUM]
    if compression == "zstd":
        return [blosc("zstd", min(9, (level + 1) // 2), itemsize, _ZSTD_BLOCK), _CHECKSUM]
    return [blosc("lz4", max(1, 10 - level), itemsize), _CHECKSUM]


def encoding_of(document: Document, dtype: np.dtype[Any]) -> Encoding | None:
    """Of a valid document whose cells are `dtype`. None if we do not run its codecs ourselves."""
    found = _of_version_2(document, dtype) if document["zarr_format"] == 2 else _of_version_3(document, dtype)
    if found is None or found.compressor not in (None, *DECOMPRESS) or 0 in found.tile:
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
