"""Where all chunks of a small dataset lie, read from its index without h5py.

Damage raises ValueError, LookupError, struct.error or IndexDamage. So do the indexes that are not known here.
"""

import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from dosna_like.base.grid import Shape, Tiling
from dosna_like.formats.hdf5 import btrees, structure
from dosna_like.formats.hdf5.codecs import Filter
from dosna_like.formats.hdf5.fixed_array import FixedArray
from dosna_like.formats.hdf5.reader import StoredChunks
from dosna_like.formats.hdf5.structure import UNDEFINED, IndexMessage, Read, read_sound
from dosna_like.io.files import File
from dosna_like.storage import Layout

_Entries: TypeAlias = Mapping[int, tuple[int, int, int]]
"""By a chunk's number: its address, its size, and its mask of skipped filters."""

_MOST_CHUNKS = 4096  # Listing more takes a noticeable time, so it is left to a reader that waits for a need.
_EXTENSIBLE_ARRAY = struct.Struct("<6xB5s48xQ4x")  # Size of an entry, parameters, address of the first block.
_PARAMETERS = bytes([32, 4, 16, 4, 10])  # HDF5 has only ever used these. `_extensible_array` relies on them.


class KnownChunks(StoredChunks):
    """Chunks that are listed at once. `is_fixed` says that no axis but the first can grow."""

    def __init__(
        self,
        file: File,
        layout: Layout,
        filters: list[Filter],
        read: Read,
        index: IndexMessage,
        is_fixed: bool,
    ) -> None:
        super().__init__(file, layout, index.tile, filters)
        if len(self.tiling) > _MOST_CHUNKS:
            raise ValueError("the dataset has many chunks")
        if index.kind == structure.BTREE_1:
            self._entries = _in_btree(read, index.address, self.tiling)
        elif is_fixed:  # Arrays number their chunks over the largest shape.
            self._entries = _in_array(read, index, len(self.tiling))
        else:
            raise ValueError("the dataset can grow along several axes")

    def find(self, number: int) -> tuple[int, int, int] | None:
        return self._entries.get(number)


def _in_btree(read: Read, root: int, tiling: Tiling) -> _Entries:
    ndim = len(tiling.tile)
    found = btrees.leaves(read, root, btrees.OF_CHUNKS, 16 + 8 * ndim)
    corners = itertools.product(*map(range, (0,) * ndim, tiling.shape, tiling.tile))
    numbers: dict[Shape, int] = dict(zip(corners, itertools.count()))
    # Each chunk must lie on the grid, and only once.
    return {numbers.pop(x[2:-1]): (x[-1], x[0], x[1]) for x in struct.iter_unpack(f"<II{ndim}Q8xQ", found)}


def _in_array(read: Read, index: IndexMessage, count: int) -> _Entries:
    if index.kind == structure.SINGLE_CHUNK:
        return {0: (index.address, *index.single)}
    if index.kind == structure.FIXED_ARRAY:
        array = FixedArray(read, index.address, count)
        return {number: entry for number in range(count) if (entry := array.lookup(read, number))}
    if index.kind != structure.EXTENSIBLE_ARRAY:
        raise ValueError("the index is of another kind")
    header = read_sound(read, index.address, _EXTENSIBLE_ARRAY.size, b"EAHD\0")
    width, parameters, first = _EXTENSIBLE_ARRAY.unpack(header)
    if parameters != _PARAMETERS:
        raise ValueError("the index is unusual")
    blocks = _extensible_array(read, first, width)
    entries = (block[at : at + width] for block in blocks for at in range(0, len(block), width))
    return {
        number: (address, int.from_bytes(entry[8:-4], "little"), int.from_bytes(entry[8:][-4:], "little"))
        for number, entry in zip(range(count), entries, strict=False)
        if (address := int.from_bytes(entry[:8], "little")) != UNDEFINED
    }


def _extensible_array(read: Read, address: int, width: int) -> Iterator[bytes]:
    """The entries of each block in turn, as far as blocks have no pages.

    The first block has 4 entries, and the addresses of 6 data blocks and of 25 lists of further ones. The
    number of blocks in a list and the number of entries in a block take turns to double.
    """
    first = read_sound(read, address, 14 + 4 * width + 31 * 8 + 4, b"EAIB\0")
    yield first[14 : 14 + 4 * width]
    addresses = iter(struct.unpack_from("<31Q", first, 14 + 4 * width))
    for level in range(13):
        count, size = 1 << level // 2, width * (16 << (level + 1) // 2)
        if level < 4:
            blocks = tuple(itertools.islice(addresses, count))
        elif (listed := next(addresses)) == UNDEFINED:
            blocks = (UNDEFINED,) * count
        else:
            blocks = struct.unpack_from(f"<{count}Q", read_sound(read, listed, 22 + 8 * count, b"EASB\0"), 18)
        for block in blocks:
            yield (
                b"\xff" * size if block == UNDEFINED else read_sound(read, block, 22 + size, b"EADB\0")[18:-4]
            )
