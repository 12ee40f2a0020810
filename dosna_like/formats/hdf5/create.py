"""The skeleton of a new file: metadata by h5py, laid out so that ranks can add the data themselves."""

import json
import math
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from dosna_like._graph.locating import HISTORY_ATTR
from dosna_like.base.geometry import GEOMETRY_ATTR
from dosna_like.base.grid import KIB, MIB, grid_shape
from dosna_like.formats.hdf5 import codecs, structure, versions
from dosna_like.formats.hdf5.checksums import HEAD_SIZE, Checksums
from dosna_like.formats.hdf5.fixed_array import FixedArray
from dosna_like.formats.hdf5.metadata import path_parts
from dosna_like.formats.hdf5.overlay import Overlay, deferred_interrupt
from dosna_like.formats.hdf5.reader import header_address
from dosna_like.io import coherence
from dosna_like.io.descriptor import Descriptor
from dosna_like.storage import Layout

LAYOUT_ATTR, CHECKSUMS_ATTR, GROWING_ATTR = "dosna_like_layout", "dosna_like_checksums", "dosna_like_growing"
LIBVER = ("v110", "v110")
_WIDEST_NUMBER = 32  # Bytes. A power cut cannot tear a number that lies within one sector.


def is_indexed(layout: Layout) -> bool:
    """Whether its chunks lie anywhere. HDF5 cannot chunk a fixed dataset that is 0-d or empty."""
    return layout.growing or bool(layout.compression and layout.shape and layout.nbytes)


class Skeleton(NamedTuple):
    address: int
    """Of the chunks, or of their index."""
    checksums: Checksums = Checksums()


def create_skeleton(
    path: str,
    layout: Layout,
    attrs: Mapping[str, Any],
    key: str = "data",
    annotate: Callable[[Any], None] = lambda dataset: None,
    checked: bool = False,
) -> Skeleton:
    """Write a valid file with no chunk written. If `checked`, uncompressed chunks get room for checksums."""
    version, count = uuid.uuid4().hex, math.prod(grid_shape(layout.shape, layout.chunks))
    checked = checked and bool(layout.shape and layout.nbytes) and not layout.compression
    view, checksums = Overlay(), Checksums()
    # The page cache holds a file in larger pieces, and so works faster, when writes are aligned.
    alignment = 2 * MIB if layout.nbytes >= 64 * MIB and not layout.compression else 4 * KIB
    threshold, alignment = (64 * KIB, alignment) if layout.nbytes >= 64 * KIB else (1, _WIDEST_NUMBER)
    options = {"libver": LIBVER, "alignment_threshold": threshold, "alignment_interval": alignment}
    with deferred_interrupt(), h5py.File(view, "w", **options) as root:
        if key.strip("/") == "data":
            _mark_as_ours(root, layout, version, checked)
        if checked:  # They come after the dataset's header, and before the chunks, where a truncation hits.
            gap, room = _reserved(root, KIB, h5py.h5d.COMPACT), _reserved(root, HEAD_SIZE + 4 * count)
            checksums = Checksums(room.get_offset() + HEAD_SIZE, count)
            root.attrs.modify(CHECKSUMS_ATTR, checksums.start)
            spare = _room_for(root, attrs) if layout.nbytes > 4 * KIB and not layout.growing else []
            gap.close()
        dataset = _create_dataset(root, key, layout)
        for each in spare if checked else ():
            each.close()
        set_attrs(dataset, attrs)
        annotate(dataset)
        header, offset = _allocate(dataset, layout)
        if checked:  # HDF5 forgets free space when it closes a file.
            room.close()
    if checked:
        view.put(checksums.start, checksums.head(version))
    if layout.growing:  # It was made with at least one row, for that chunk.
        described = structure.DatasetHeader.read(view.get, header)
        assert described
        for start, data in described.changed_to(described.extent._replace(rows=layout.shape[0]))[1]:
            view.put(start, data)
    return Skeleton(_save(path, view, [(layout, header, offset)])[0], checksums)


def create_skeletons(
    path: str, arrays: Mapping[str, tuple[Layout, Mapping[str, Any]]], annotate: Callable[[Any], None]
) -> list[Skeleton]:
    """The same for a file of several datasets, which netCDF can add to. `annotate` gets its root."""
    view, places = Overlay(), []
    options = {"libver": LIBVER, "alignment_threshold": 64 * KIB, "alignment_interval": 4 * KIB}
    with deferred_interrupt(), h5py.File(view, "w", track_order=True, **options) as root:
        for key, (layout, attrs) in arrays.items():
            group, (*parents, name) = root, path_parts(key)
            for parent in parents:
                group = group.create_group(parent, track_order=True)
            dataset = _create_dataset(group, name, layout)
            set_attrs(dataset, attrs)
            places.append((layout, *_allocate(dataset, layout)))
        annotate(root)
    return list(map(Skeleton, _save(path, view, places)))


def _allocate(dataset: Any, layout: Layout) -> tuple[int, int | None]:
    """The address of its header, and that of its values unless they are in chunks."""
    if is_indexed(layout):  # HDF5 allocates the index for the first chunk that is written.
        size = 1 if layout.compression else layout.chunk_nbytes
        dataset.id.write_direct_chunk((0,) * dataset.ndim, bytes(size))
    elif not layout.shape:  # h5py drops the request for early allocation.
        dataset[()] = layout.fillvalue
    return header_address(dataset), dataset.id.get_offset()


def _save(path: str, view: Overlay, places: Sequence[tuple[Layout, int, int | None]]) -> list[int]:
    """Write the file with empty indexes. Returns the address of each dataset's chunks, or of their index."""
    addresses = []
    with Descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
        for start, data in view.changes():
            file.write(start, data)
        for layout, header, offset in places:
            message = structure.index_message(view.get, header)
            addresses.append(address := message.address if message else offset or 0)
            for start, data in FixedArray(view.get, address, 1).emptied() if is_indexed(layout) else ():
                file.write(start, data)
        file.resize(view.size)
    coherence.flush_path(path)
    return addresses


def _reserved(root: Any, size: int, storage: int = h5py.h5d.CONTIGUOUS) -> Any:
    """A dataset with no name, which takes up room until it is closed."""
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_layout(storage)
    plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    return h5py.h5d.create(root.id, None, h5py.h5t.NATIVE_UINT8, h5py.h5s.create_simple((size,)), plist)


def _room_for(root: Any, attrs: Mapping[str, Any]) -> list[Any]:
    """For the index of a few attributes, and for their text. A truncation must not take them either."""
    text = sum(len(value.encode()) + 32 for value in attrs.values() if isinstance(value, str))
    index = _reserved(root, 2 * KIB + 2 * min(text, 4 * KIB), h5py.h5d.COMPACT)
    return [index, _reserved(root, 5 * KIB + text)]


def _mark_as_ours(root: Any, layout: Layout, version: str, checked: bool) -> None:
    """The root's header must not grow once the chunks are allocated: a truncation would take that part."""
    root["data"] = h5py.SoftLink("/keeps room for the link")
    number = versions.CHECKED if checked else versions.GROWING if layout.growing else versions.FIXED
    root.attrs.update({versions.VERSION_ATTR: number, versions.ID_ATTR: np.bytes_(version)})
    if checked:
        root.attrs.update({CHECKSUMS_ATTR: 0, GROWING_ATTR: np.uint8(layout.growing)})
    note = json.dumps([layout.chunks, layout.compression, layout.compression_opts])
    root.attrs[LAYOUT_ATTR] = np.bytes_(note)
    del root["data"]


def _create_dataset(root: Any, key: str, layout: Layout) -> Any:
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    # Attributes stay out of the header. It would grow at the file's end, where a truncation takes it.
    plist.set_attr_phase_change(0, 0)
    options: dict[str, Any] = {} if layout.zero_filled else {"fillvalue": layout.fillvalue}
    shape = layout.shape
    if layout.growing:
        shape, step = (max(1, shape[0]), *shape[1:]), layout.chunks[0]
        options |= {"chunks": layout.chunks, "maxshape": ((2 + shape[0] // step) * step, *shape[1:])}
    elif layout.shape and layout.nbytes:
        options["chunks"] = layout.chunks
        if layout.compression and math.prod(grid_shape(shape, layout.chunks)) == 1:  # It would get no index.
            options["maxshape"] = (2 * shape[0], *shape[1:])
    if is_indexed(layout):
        for each in codecs.written_filters(layout):
            # An optional filter need not be installed here. The checksum must never be skipped.
            flags = h5py.h5z.FLAG_MANDATORY if each.id == codecs.FLETCHER32 else h5py.h5z.FLAG_OPTIONAL
            plist.set_filter(each.id, flags, each.values)
    else:  # This gives a sparse file, with chunks at offsets that can be computed.
        plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        options["fill_time"] = "never"
    dataset = root.create_dataset(key, shape, layout.dtype, dcpl=plist, track_times=False, **options)
    if dataset.dtype != layout.dtype:
        raise TypeError(
            f"HDF5 cannot store the type {layout.dtype}: it would be read back as {dataset.dtype}"
        )
    return dataset


def set_attrs(node: Any, changes: Mapping[str, Any]) -> None:
    """None removes an attribute. A new geometry also replaces the dimension scales that an export gave it."""
    if GEOMETRY_ATTR in changes:
        node.attrs.pop("DIMENSION_LIST", None)
    for name, value in changes.items():
        if value is None:
            node.attrs.pop(name, None)
        elif name == HISTORY_ATTR:  # Text would take a heap of 4 KiB, and push the index off the first page.
            node.attrs[name] = np.bytes_(value)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            node.attrs.create(name, value, dtype=h5py.string_dtype())
        else:
            node.attrs[name] = value
