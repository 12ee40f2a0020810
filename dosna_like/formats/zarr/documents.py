"""The `zarr.json` of the arrays and groups that we write."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like.formats.json_attrs import as_json
from dosna_like.formats.zarr.encoding import Document
from dosna_like.io.blobs import Blob
from dosna_like.storage import Layout

DOCUMENT = "zarr.json"
DESCRIPTIONS = (DOCUMENT, ".zarray", ".zgroup")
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
        "codecs": [{"name": "bytes"} | (endian if dtype.str[0] != "|" else {}), *codecs],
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
