"""HDF5's filter pipeline, run outside HDF5 so that it can use every core.

Each chunk that we compress carries its own number, which shows when it lies in another chunk's place. This
tag follows the compressed stream, inside the checksum. To zstd it is a skippable frame, and HDF5's filters
for deflate and LZ4 stop before it.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from dosna_like.base.grid import KIB, Array
from dosna_like.formats.hdf5.structure import Read
from dosna_like.storage import Layout

GZIP, SHUFFLE, FLETCHER32, SZIP, NBIT, SCALEOFFSET = range(1, 7)
LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 32000, 32001, 32004, 32008, 32015
_BLOSC_SNAPPY = 3  # The one compressor of Blosc that imagecodecs may be built without.
_BLOSC_SHUFFLED = 2, 1, 0x11  # The versions of format and compressor, and flags: shuffled, and not split.
_LARGEST_BLOCK = 256 * KIB  # Blosc allocates three times a block, and fresh pages are slow.
_CACHED_ITEMS = 128 * KIB  # So many stay in the processor's cache while they are shuffled.
_TAG = struct.Struct("<8sQ")
_TAG_MAGIC = struct.pack("<II", 0x184D2A5D, 8)  # The kind of frame, and its length.

NAMES = {
    GZIP: "gzip",
    SZIP: "szip",
    NBIT: "nbit",
    SCALEOFFSET: "scaleoffset",
    LZF: "lzf",
    BLOSC: "blosc",
    LZ4: "lz4",
    BITSHUFFLE: "bitshuffle",
    ZSTD: "zstd",
}


class Codec(NamedTuple):
    """A compression that we write."""

    filter: int
    encode: Callable[[Array, int, Array], Any]
    """It gives the start of its last argument, which it has filled."""


CODECS = {
    "gzip": Codec(GZIP, lambda data, level, out: imagecodecs.deflate_encode(data, level, out=out)),
    "zstd": Codec(ZSTD, lambda data, level, out: imagecodecs.zstd_encode(data, level, out=out)),
    "lz4": Codec(LZ4, lambda data, level, out: imagecodecs.lz4h5_encode(data, level, out=out)),
}


class Filter(NamedTuple):
    id: int
    values: tuple[int, ...]


def written_filters(layout: Layout) -> list[Filter]:
    """The pipeline of our own files. Without the checksum, damaged LZ4 data decodes silently wrong."""
    if layout.compression not in CODECS or layout.compression_opts is None:
        return []
    codec = CODECS[layout.compression].filter
    compression = Filter(codec, () if codec == LZ4 else (layout.compression_opts,))
    return [Filter(SHUFFLE, (layout.dtype.itemsize,)), compression, Filter(FLETCHER32, ())]


def encode(layout: Layout, numbers: Array, chunks: Array) -> list[Any]:
    """The stored forms, under `written_filters`, of full-size chunks that are given as rows of bytes."""
    if not layout.compression or layout.compression_opts is None:
        return list(chunks)
    compress, stored = CODECS[layout.compression].encode, []
    for number, chunk in zip(numbers.tolist(), chunks, strict=True):
        room = np.empty(len(chunk) + len(chunk) // 64 + 1024, np.uint8)  # No codec needs as much.
        end = len(compress(_shuffle(chunk, layout.dtype.itemsize), layout.compression_opts, room[:-32]))
        _TAG.pack_into(data := room.data, end, _TAG_MAGIC, number)
        end += _TAG.size
        struct.pack_into("<I", data, end, imagecodecs.h5checksum_fletcher32(room[:end]))
        stored.append(data[: end + 4] if 4 * end > len(room) else bytes(data[: end + 4]))
    return stored


def tagged_number(read: Read, address: int, size: int) -> int | None:
    """None for a chunk without a tag, such as one that h5py wrote."""
    found = read(address + size - 4 - _TAG.size, _TAG.size) if size > 4 + _TAG.size else b""
    return int(_TAG.unpack(found)[1]) if len(found) == _TAG.size and found.startswith(_TAG_MAGIC) else None


def compression_name(filters: list[Filter]) -> str | None:
    ids = [each.id for each in filters if each.id not in (SHUFFLE, FLETCHER32)]
    return NAMES.get(ids[-1], f"filter {ids[-1]}") if ids else None


def can_decode(filters: list[Filter]) -> bool:
    """Whether we undo this pipeline: at most one shuffle, checksum and compression, in any order."""
    stages = [each.id if each.id in (SHUFFLE, FLETCHER32) else "compression" for each in filters]
    return len(set(stages)) == len(stages) and all(map(_is_known, filters))


def _is_known(stage: Filter) -> bool:
    if stage.id == SHUFFLE:
        return len(stage.values) == 1
    if stage.id == BITSHUFFLE:
        return len(stage.values) >= 3 and stage.values[4:5] in ((), (0,), (2,), (3,))  # Its compression.
    if stage.id == BLOSC:
        return stage.values[6:7] != (_BLOSC_SNAPPY,)
    return stage.id in (FLETCHER32, GZIP, ZSTD, LZF, LZ4)


def decode(data: Array, filters: list[Filter], skipped: int, out: Array) -> None:
    """Undo the filters not masked by `skipped`, into flat bytes. Damage raises ValueError or RuntimeError."""
    applied = [each for place, each in enumerate(filters) if not skipped >> place & 1] if skipped else filters
    if applied and applied[0] == (SHUFFLE, (1,)):
        applied = applied[1:]
    if applied and applied[0].id == SHUFFLE:
        shuffled = Shuffled(1, len(out), applied[0].values[0])
        decode(data, applied[1:], 0, shuffled.chunks[0])
        shuffled.undo(out)
        return
    room = None
    for place in range(len(applied) - 1, -1, -1):
        kind, values = applied[place]
        if kind == FLETCHER32:
            data = _checked(data)
        elif kind == SHUFFLE:
            shuffled = Shuffled(1, len(data), values[0])
            shuffled.chunks[0] = data
            data = shuffled.undo(np.empty_like(data))
        else:
            checksums = place and sum(each.id == FLETCHER32 for each in applied[:place])
            room = np.empty(len(out) + 4 * checksums, np.uint8) if place else out
            data = room[: len(_decompress(kind, values, data, room))]
    if len(data) != len(out):
        raise ValueError(f"it decodes to {len(data)} bytes instead of {len(out)}")
    if room is not out:
        out[...] = data


def _checked(data: Array) -> Array:
    stored = data[-4:].tobytes()
    computed = struct.pack("<I", imagecodecs.h5checksum_fletcher32(data[:-4])) if len(data) > 4 else b"?"
    # HDF5 before 1.6.3 swapped the bytes of each half, and the library still accepts that.
    if stored not in (computed, computed[1::-1] + computed[:1:-1]):
        raise ValueError("its checksum is wrong")
    return data[:-4]


def _shuffle(data: Array, itemsize: int) -> Array:
    if itemsize == 1:
        return data
    planes = np.empty((itemsize, len(data) // itemsize), np.uint8)
    if itemsize in (2, 4, 8) and len(data) >= 4 * KIB * itemsize:
        # Narrowing casts are vectorised, and strided byte copies are not. So words are read at each byte.
        for start in range(0, last := planes.shape[1] - 1, step := 2 * _CACHED_ITEMS // itemsize):
            stop = min(last, start + step)
            for place, plane in enumerate(planes):
                words = data[itemsize * start + place : itemsize * stop + place]
                plane[start:stop] = words.view(f"<u{itemsize}")
        planes[:, -1] = data[-itemsize:]
    else:
        planes[...] = data.reshape(-1, itemsize).T
    return planes.reshape(-1)


class Shuffled:
    """Room for chunks of one size whose bytes are shuffled: a row of `chunks` for each.

    Blosc has the same shuffle in vector instructions, and undoes it for a whole frame in one call that needs
    no interpreter. So the chunks are the blocks of a frame, which says that they are not compressed.
    """

    def __init__(self, count: int, size: int, itemsize: int) -> None:
        self._itemsize, first, step = itemsize, 16 + 4 * count, 4 + size
        self._frame = np.empty(first + count * step, np.uint8)
        self.chunks = self._frame[first:].reshape(count, step)[:, 4:]
        self._suits_blosc = 1 < itemsize < 256 and 2 * itemsize <= size <= _LARGEST_BLOCK
        if self._suits_blosc:
            starts, memory = range(first, len(self._frame), step), self._frame.data
            sizes = count * size, size, starts.stop
            struct.pack_into(f"<4B3I{count}I", memory, 0, *_BLOSC_SHUFFLED, itemsize, *sizes, *starts)
            for start in starts:
                struct.pack_into("<I", memory, start, size)

    def undo(self, out: Array) -> Array:
        """Fill and return `out`, which is flat bytes."""
        if self._suits_blosc:
            imagecodecs.blosc_decode(self._frame, numthreads=1, out=out)
            return out
        itemsize = max(1, self._itemsize)
        items = self.chunks.shape[1] // itemsize
        end = items * itemsize
        for row, chunk in zip(out.reshape(self.chunks.shape), self.chunks, strict=True):
            _interleave(chunk[:end].reshape(itemsize, items), row[:end])
            row[end:] = chunk[end:]
        return out


def _interleave(planes: Array, out: Array) -> None:
    """Unshuffle a chunk that is no block for Blosc. A large one goes through it in parts."""
    itemsize, items = planes.shape
    if not 1 < itemsize < 256 or items < 2:
        out.reshape(items, itemsize)[...] = planes.T
        return
    for start in range(0, items, step := _LARGEST_BLOCK // itemsize):
        part = planes[:, start : start + step]
        shuffled = Shuffled(1, part.size, itemsize)
        shuffled.chunks.reshape(part.shape)[...] = part
        shuffled.undo(out[start * itemsize :][: part.size])


def _claims(data: Array, start: int, form: str, out: Array) -> None:
    """Check the size in a stream's header before a decoder trusts it."""
    if len(data) < 12 or struct.unpack_from(form, data.data, start)[0] != len(out):
        raise ValueError("its header gives the wrong size")


def _decompress(kind: int, values: tuple[int, ...], data: Array, out: Array) -> Any:
    if kind == GZIP:
        return imagecodecs.deflate_decode(data, out=out)
    if kind == ZSTD:
        return imagecodecs.zstd_decode(data, out=out)
    if kind == LZF:
        return imagecodecs.lzf_decode(data, out=out)
    if kind == LZ4:
        _claims(data, 0, ">Q", out)
        return imagecodecs.lz4h5_decode(data, out=out)
    if kind == BITSHUFFLE:
        return _bitshuffle(data, out, *values[2:5])
    _claims(data, 4, "<I", out)  # It is Blosc.
    if len(data) < 16 or struct.unpack_from("<I", data.data, 12)[0] > len(data):
        raise ValueError("it is shorter than its header says")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def _bitshuffle(data: Array, out: Array, itemsize: int, block: int = 0, codec: int = 0) -> Any:
    if codec:
        _claims(data, 0, ">Q", out)
        block = struct.unpack_from(">I", data.data, 8)[0] // max(1, itemsize)
        decompress = imagecodecs.lz4_decode if codec == 2 else imagecodecs.zstd_decode
        data = _join_blocks(data[12:], len(out), block * itemsize, 8 * itemsize, decompress)
    # Given an array, imagecodecs would take the item size from its type.
    return imagecodecs.bitshuffle_decode(data.data, itemsize=itemsize, blocksize=block, out=out)


def _join_blocks(data: Array, nbytes: int, block: int, unit: int, decompress: Callable[..., Any]) -> Array:
    """Bitshuffle compresses blocks of whole units, each behind its length, and copies what is left."""
    if not block or block % unit:
        raise ValueError("its block size is impossible")
    joined, end, position = np.empty(nbytes, np.uint8), nbytes - nbytes % unit, 0
    for start in range(0, end, block):
        length = int.from_bytes(data[position : position + 4].tobytes())
        part = joined[start : min(start + block, end)]
        if len(decompress(data[position + 4 : position + 4 + length], out=part)) != len(part):
            raise ValueError("one of its blocks is short")
        position += 4 + length
    joined[end:] = data[position : position + nbytes - end]
    return joined
