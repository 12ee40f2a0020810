"""One LH5 file from all ranks.

The rank that has the first row of a chunk gets its other rows, encodes it and writes it. Rank 0 has HDF5 make
the metadata, in memory, and find a place for each chunk from its size alone.
"""

import contextlib
import math
import struct
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from dosna_like._comm.routing import all_to_all
from dosna_like._table.contents import Attrs
from dosna_like._table.formats import lh5
from dosna_like._table.formats.scanning import Scan
from dosna_like._table.ragged import innermost
from dosna_like._table.text import encoded, padding_wastes, string_lengths, text_kind
from dosna_like.base.grid import KIB, MIB, Array, Tiling, rounded_up
from dosna_like.base.threads import for_each, in_order
from dosna_like.formats.hdf5 import codecs
from dosna_like.formats.hdf5.create import LIBVER
from dosna_like.formats.hdf5.overlay import Overlay, deferred_interrupt
from dosna_like.formats.hdf5.structure import Superblock
from dosna_like.formats.hdf5.writer import as_chunks
from dosna_like.io.coherence import JointFile
from dosna_like.storage import Layout, writable

_LARGEST_CHUNK, _SMALLEST_CHUNK, _ALL_CHUNKS = 256 * KIB, 16 * KIB, 4 * MIB
"""The last is for one chunk of each array, which a rank may have to hold between rounds."""
_LEAST_ROWS = 1024
_ANY_LENGTH: np.dtype[Any] = h5py.string_dtype("ascii")
_STRING = np.dtype([("length", "<u4"), ("heap", "<u8"), ("index", "<u4")])
"""How HDF5 refers to a string of any length, which lies in a global heap."""
_PAGE = 4 * KIB
_PAGES = Tiling((1 << 62,), (_PAGE,))

_Place: TypeAlias = tuple[str, int]
"""The path of an array, and the number of one of its chunks."""


class _Block(NamedTuple):
    arrays: dict[str, Array]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class _Chunk(NamedTuple):
    data: Any
    heap: bytes = b""


def write(
    scan: Scan, file: JointFile, described: Mapping[str, Attrs], compression: str | None, group: str
) -> None:
    """Collective."""
    lh5.check_names(scan.names)
    for name, values in scan.empty.items():
        lh5.check_values(name, values)
    ranks, blocks = scan.job.group, scan.blocks()
    with contextlib.closing(_Skeleton(group)) if ranks.rank == 0 else contextlib.nullcontext() as skeleton:
        writer = _Writer(scan, blocks, compression, file, skeleton)
        scan.in_rounds(writer.read, len(blocks), writer.write)
        if skeleton:
            for offset, data in skeleton.finished(scan, described):
                file.write(offset, data)


def _text_types(scan: Scan, blocks: Sequence[range]) -> dict[str, np.dtype[Any]]:
    """Collective. Strings have a fixed width, unless a few long ones would make the column far larger."""
    names = [name for name, values in scan.empty.items() if text_kind(innermost(values))]
    found: list[tuple[str, int, int, int, bool]] = []

    def measure(number: int) -> None:
        for name, values in scan.read(blocks[number], names).items():
            lh5.check_values(name, values)
            strings = np.asarray(encoded(innermost(values)))
            lengths, has_zero = string_lengths(strings), b"\0" in b"".join(strings.flat)
            width = max(int(lengths.max(initial=1)), strings.itemsize * (innermost(values).dtype.kind == "S"))
            found.append((name, len(lengths), int(lengths.sum()), width, has_zero))

    def chosen(everyone: list[Any]) -> dict[str, np.dtype[Any]]:
        types = {}
        for name in names:
            counts, totals, widths, zeros = zip(
                *(x[1:] for own in everyone for x in own if x[0] == name), strict=True
            )
            # A string of variable length ends at its first zero byte.
            varies = padding_wastes(sum(counts), sum(totals), max(widths)) and not any(zeros)
            types[lh5.values_key(name, scan.empty[name])] = (
                _ANY_LENGTH if varies else np.dtype(f"S{max(widths)}")
            )
        return types

    if not names:
        return {}
    scan.job.deal(measure, range(len(blocks)), scan.threads)
    return scan.job.group.collect(found, chosen)


class _Writer:
    """One rank's part. All ranks know each array's length so far, and who has its last chunk."""

    def __init__(
        self, scan: Scan, blocks: Sequence[range], compression: str | None, file: JointFile, skeleton: Any
    ) -> None:
        """Collective."""
        self._scan, self._blocks, self._compression = scan, blocks, writable(compression, None)
        self._file, self._skeleton, self._group = file, skeleton, scan.job.group
        self._empty, self._counted = lh5.arrays_of(scan.empty), lh5.counted_by(scan.empty)
        plain = {key: np.dtype("u1") if x.dtype == bool else x.dtype for key, x in self._empty.items()}
        self._types = plain | _text_types(scan, blocks)
        self._lengths, self._owners = dict.fromkeys(self._empty, 0), dict.fromkeys(self._empty, 0)
        self._layouts: dict[str, Layout] = {}
        self._parts: dict[_Place, list[Array]] = defaultdict(list)
        """The rows of this rank's chunks that are not written yet."""

    def read(self, number: int) -> Iterator[_Block]:
        columns = self._scan.read(self._blocks[number])
        for name, values in columns.items():
            lh5.check_values(name, values)
        yield _Block({key: self._stored(key, array) for key, array in lh5.arrays_of(columns).items()})

    def _stored(self, key: str, array: Array) -> Array:
        dtype = self._types[key]
        if dtype.kind in "SO":
            array = np.asarray(encoded(array))
            fits = dtype.hasobject or string_lengths(array).max(initial=0) <= dtype.itemsize
        else:
            fits = np.can_cast(array.dtype, dtype) or not array.size
        if not fits or array.shape[1:] != self._empty[key].shape[1:]:
            raise ValueError(
                f"{key!r} began as {dtype} of shape {self._empty[key].shape[1:]}, but later rows are "
                f"{array.dtype} of shape {array.shape[1:]}; a function must give one type in all blocks"
            )
        return array.astype(dtype, copy=False)

    def write(self, done: list[tuple[int, _Block]]) -> None:
        """Collective, for the blocks of one round."""
        rank, own = self._group.rank, {number: block.arrays for number, block in done}
        mine = {number: (rank, {key: len(x) for key, x in arrays.items()}) for number, arrays in own.items()}
        sizes = dict(sorted(self._group.fold(mine, dict.__or__).items()))
        is_last = len(self._blocks) - 1 in sizes
        self._layouts = self._layouts or {
            key: self._layout(key, sum(x[key] for _, x in sizes.values()) if is_last else None)
            for key in self._empty
        }
        outgoing: dict[int, list[tuple[_Place, int, Array]]] = defaultdict(list)
        for number, (holder, counts) in sizes.items():
            before = dict(self._lengths)
            for key, count in counts.items():
                array = own[number][key] if holder == rank else None
                if array is not None and key in self._counted:
                    array = array + before[self._counted[key]]
                for owner, chunk, start, stop in self._dealt(key, holder, count):
                    if array is not None:
                        outgoing[owner].append(((key, chunk), number, array[start:stop]))
        arrived = [part for parts in all_to_all(self._group, outgoing).values() for part in parts]
        for place, _, rows in sorted(arrived, key=lambda part: part[1]):
            self._parts[place].append(rows)
        self._write_whole_chunks(is_last)

    def _layout(self, key: str, length: int | None) -> Layout:
        """`length` is None if it is not known yet."""
        row, dtype = self._empty[key].shape[1:], self._types[key]
        nbytes = min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, _ALL_CHUNKS // len(self._empty)))
        tile = tuple(max(1, size) for size in row)
        rows = (_LEAST_ROWS if dtype.hasobject else nbytes // dtype.itemsize) // math.prod(tile)
        rows = max(1, rows if length is None else min(rows, max(length, _LEAST_ROWS)))
        compression = (None, None) if dtype.hasobject else self._compression
        return Layout((0, *row), dtype, (rows, *tile), np.zeros((), dtype)[()], *compression)

    def _dealt(self, key: str, holder: int, count: int) -> Iterator[tuple[int, int, int, int]]:
        """For each chunk that the next rows of an array lie in: its owner, its number, and those rows."""
        layout, first = self._layouts[key], self._lengths[key]
        step, self._lengths[key] = layout.chunks[0], first + count
        if not count or not all(layout.shape[1:]):
            return
        for chunk in range(first // step, -(-(first + count) // step)):
            if (start := chunk * step - first) >= 0:
                self._owners[key] = holder
            yield self._owners[key], chunk, max(0, start), start + step

    def _write_whole_chunks(self, is_last: bool) -> None:
        def encode(place: _Place) -> _Chunk:
            layout, parts = self._layouts[place[0]], self._parts.pop(place)
            rows = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=layout.dtype)
            if layout.dtype.hasobject:
                return _with_heap(rows.ravel().tolist(), math.prod(layout.chunks))
            return _Chunk(codecs.encode(layout, np.array([place[1]]), as_chunks(layout, rows))[0])

        def allocate(everyone: list[dict[_Place, tuple[int, int]]]) -> dict[_Place, tuple[int, int]]:
            sizes = {place: size for own in everyone for place, size in own.items()}
            found: dict[_Place, tuple[int, int]] = self._skeleton.allocate(
                self._layouts, self._lengths, sizes
            )
            return found

        def store(place: _Place) -> None:
            (data, heap), (address, heap_address) = chunks[place], addresses[place]
            if heap:
                strings = data.view(_STRING)
                strings["heap"][strings["index"] > 0] = heap_address
                self._file.write(heap_address, heap)
            self._file.write(address, data)

        ends = {key: length // self._layouts[key].chunks[0] for key, length in self._lengths.items()}
        whole = sorted(place for place in self._parts if is_last or place[1] < ends[place[0]])
        chunks = dict(zip(whole, in_order(encode, whole, self._scan.threads), strict=True))
        addresses = self._group.collect(
            {x: (len(own.data), len(own.heap)) for x, own in chunks.items()}, allocate
        )
        for_each(store, whole, self._scan.threads)
        for parts in self._parts.values():  # A view would keep its whole block.
            parts[:] = [np.concatenate(parts, dtype=parts[0].dtype)]


def _with_heap(strings: list[bytes], count: int) -> _Chunk:
    """A chunk of so many strings, which lacks only the address of its heap."""
    entries = np.zeros(count, _STRING)
    entries["length"][: len(strings)] = list(map(len, strings))
    entries["index"][: len(strings)] = np.arange(1, len(strings) + 1)
    objects = b"".join(
        struct.pack(f"<H6xQ{rounded_up(len(text), 8)}s", index, len(text), text)
        for index, text in enumerate(strings, 1)
    )
    free = max(16, _PAGE - 16 - len(objects))  # The rest is an object too, and a heap has a least size.
    head, rest = struct.pack("<5s3xQ", b"GCOL\1", 16 + len(objects) + free), struct.pack("<8xQ", free)
    return _Chunk(entries.view(np.uint8), head + objects + rest.ljust(free, b"\0"))


class _Metadata(Overlay):
    """A file in memory that keeps all but the chunks. Those begin with `mark`, and leave their `address`."""

    def __init__(self) -> None:
        super().__init__()
        self.mark, self.address = uuid.uuid4().bytes, 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))

    def write(self, buffer: Any) -> int:
        if bytes(buffer[: len(self.mark)]) != self.mark:
            return super().write(buffer)
        self.address = self.tell()
        self.truncate(self.seek(self.address + len(buffer)))
        return len(buffer)

    def put(self, offset: int, data: bytes) -> None:
        super().put(offset, data)
        for page, (within,), (own,) in _PAGES.pieces((slice(offset, offset + len(data)),)):
            self._pages[page][within] = data[own]

    def get(self, offset: int, count: int) -> bytes:
        pieces = _PAGES.pieces((slice(offset, offset + count),))
        return b"".join(self._pages[page][within] for page, (within,), _ in pieces)


class _Skeleton:
    """The file as rank 0 sees it."""

    def __init__(self, group: str) -> None:
        self._view, self._datasets, self._heaps = _Metadata(), dict[str, Any](), list[Any]()
        with deferred_interrupt():
            self._root = h5py.File(self._view, "w", libver=LIBVER)
            self._table = self._root.require_group(group) if group.strip("/") else self._root

    def allocate(
        self,
        layouts: Mapping[str, Layout],
        lengths: Mapping[str, int],
        sizes: Mapping[_Place, tuple[int, int]],
    ) -> dict[_Place, tuple[int, int]]:
        """From the sizes of chunks and their heaps, the addresses of both."""
        found = {}
        filler = memoryview(self._view.mark + bytes(max((size for size, _ in sizes.values()), default=0)))
        with deferred_interrupt():
            for key, layout in layouts.items():
                if key not in self._datasets:
                    self._datasets[key] = self._created(key, layout)
                self._datasets[key].id.set_extent((lengths[key], *layout.shape[1:]))
            for (key, number), (size, heap) in sorted(sizes.items()):
                rows, *others = layouts[key].chunks
                self._datasets[key].id.write_direct_chunk((number * rows, *[0] * len(others)), filler[:size])
                found[key, number] = self._view.address, heap and self._reserved(heap)
        return found

    def _created(self, key: str, layout: Layout) -> Any:
        plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        for each in codecs.written_filters(layout):
            plist.set_filter(each.id, h5py.h5z.FLAG_OPTIONAL * (each.id != codecs.FLETCHER32), each.values)
        largest = (None, *(size or None for size in layout.shape[1:]))
        return self._table.create_dataset(
            key, layout.shape, layout.dtype, chunks=layout.chunks, maxshape=largest, dcpl=plist
        )

    def _reserved(self, size: int) -> int:
        """The room of a dataset without a name, which HDF5 forgets when it closes the file."""
        plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._heaps.append(self._root.create_dataset(None, (size,), "u1", dcpl=plist, fill_time="never"))
        self._view.truncate((address := self._heaps[-1].id.get_offset()) + size)
        return int(address)

    def finished(self, scan: Scan, described: Mapping[str, Attrs]) -> list[tuple[int, bytes]]:
        """All bytes of the file that the ranks have not written, by offset."""
        view = self._view
        with deferred_interrupt():
            lh5.label(self._table, scan.empty, described)
            self._root.flush()  # All metadata gets its place while the room of the heaps is still taken.
        self.close()
        block = Superblock.read(view.get)
        end = max(block.end, view.size)
        view.put(0, block.ending_at(end + 1))
        view.put(end, b"\0")  # HDF5 may have reserved room that it never wrote to.
        return view.changes()

    def close(self) -> None:
        with deferred_interrupt():
            self._root.close()
