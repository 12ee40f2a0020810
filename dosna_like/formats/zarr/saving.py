"""Exporting Zarr: one array, a group of variables, or the levels of OME-Zarr.

Each writes all but the top `zarr.json`, and returns that. No reader finds the rest without it.
"""

import dataclasses
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from dosna_like._graph.downsampling import Downsampled, downsampled
from dosna_like._graph.views import converted
from dosna_like.base.geometry import Dimension, dimensions
from dosna_like.base.grid import Array, Region, clip, tiles_along, with_axis
from dosna_like.formats import cf
from dosna_like.formats.dimensions import Shared
from dosna_like.formats.export import Attrs, Export, shared_dimensions
from dosna_like.formats.hdf5.netcdf import without_own
from dosna_like.formats.tiff.description import letters_for
from dosna_like.formats.zarr import documents, ome
from dosna_like.formats.zarr.chunks import ChunkWriter, ZarrChunks
from dosna_like.formats.zarr.conventions import for_xarray
from dosna_like.formats.zarr.documents import DOCUMENT, Document, as_text, encoding_of
from dosna_like.io.blobs import Blobs, FolderBlobs
from dosna_like.storage import Layout, Ranks, Source

_ORDER = {"time": 0, "space": 2}  # Any other type comes between.


def in_a_folder(write: Callable[[Blobs], Document], path: str, ranks: Ranks, sync: bool) -> None:
    ranks.first(lambda: os.mkdir(path))
    blobs = FolderBlobs(path, write_behind=sync)
    _describe(ranks, blobs, [], write(blobs))


def write_array(export: Export, blobs: Blobs) -> Document:
    """The array is the top of the store, unless a key other than the default makes it a group's variable."""
    if export.key == "data":
        layout, names = _portable(export), export.geometry.names if export.geometry else ()
        array = documents.array_document(layout, _codecs(layout), export.all_attrs(), names)
        _fill(export, export.source, _chunks(blobs, layout, array))
        return array
    *parents, name = _parts(export.key)
    for depth in range(len(parents)):
        _describe(export.ranks, blobs, parents[: depth + 1], documents.group_document({}))
    _write_variables([export._replace(key=name)], export.ranks, blobs.at("/".join(parents)))
    return documents.group_document({})


def write_group(exports: Sequence[Export], attrs: Attrs, ranks: Ranks, blobs: Blobs) -> Document:
    """Its description repeats those of its arrays, where xarray looks first."""
    copies = {"kind": "inline", "must_understand": False, "metadata": _write_variables(exports, ranks, blobs)}
    return documents.group_document(attrs) | {"consolidated_metadata": copies}


def _parts(key: object) -> list[str]:
    parts = str(key).strip("/").split("/")
    if not isinstance(key, str) or any(not part.strip(".") or part == DOCUMENT for part in parts):
        raise ValueError(f"{key!r} cannot name a Zarr array")
    return parts


def _portable(export: Export) -> Layout:
    return dataclasses.replace(export.layout, dtype=documents.portable_type(export.layout.dtype))


def _codecs(layout: Layout) -> list[Document]:
    return documents.codecs_for("zstd", 3, layout.dtype.itemsize)


def _write_variables(exports: Sequence[Export], ranks: Ranks, blobs: Blobs) -> dict[str, Document]:
    """Collective. The arrays of a group and their coordinates, as xarray writes them."""
    found, layouts, described = shared_dimensions(exports), list(map(_portable, exports)), {}
    for export, layout in zip(exports, layouts, strict=True):
        (key,) = _parts(export.key)
        own = cf.coordinate_attrs(found.shared[key].axis) if key in found.shared else {}
        attrs = for_xarray(own | without_own(export.all_attrs()), layout.dtype)
        described[key] = documents.array_document(layout, _codecs(layout), attrs, found.names[key])

    def begin() -> dict[str, Document]:
        placed = ((name, each) for name, each in found.without_array() if each.positions() is not None)
        every = described | {name: _write_coordinates(blobs, name, each) for name, each in placed}
        for name, document in every.items():
            blobs.put(f"{name}/{DOCUMENT}", as_text(document))
        return every

    every = ranks.first(begin)
    for export, layout in zip(exports, layouts, strict=True):
        _fill(export, export.source, _chunks(blobs.at(export.key), layout, described[export.key]))
    return every


def _write_coordinates(blobs: Blobs, name: str, dimension: Shared) -> Document:
    """As one plain chunk. Texts follow their count, each after its length."""
    values = np.asarray(dimension.positions())
    dtype = np.dtype("u1") if (is_text := values.dtype.kind == "U") else values.dtype.newbyteorder("<")
    layout = Layout(values.shape, dtype, values.shape, dtype.type(0))
    document = documents.array_document(layout, [], cf.coordinate_attrs(dimension.axis), [name])
    if is_text:
        document |= {
            "data_type": "string",
            "fill_value": "",
            "codecs": [{"name": "vlen-utf8", "configuration": {}}],
        }
        texts = (text.encode(errors="replace") for text in values.tolist())
        stored = b"".join([struct.pack("<I", len(values)), *(struct.pack("<I", len(x)) + x for x in texts)])
    else:
        stored = values.astype(dtype).tobytes()
    blobs.put(f"{name}/c/0", stored)
    return document


def write_pyramid(export: Export, blobs: Blobs, count: int | None, method: str) -> Document:
    """`count` levels, or else as many as it takes until the axes of space fit one chunk."""
    like = export.layout
    if like.dtype.kind not in "biuf" or like.dtype.char == "g":
        raise TypeError(f"OME-Zarr cannot hold the type {like.dtype}; a plain .zarr can")
    if not like.nbytes:
        raise ValueError(f"OME-Zarr cannot hold an array of shape {like.shape}; a plain .zarr can")
    given = dimensions(export.geometry, len(like.shape))
    named = [
        x._replace(name=x.name or letter.lower()) for x, letter in zip(given, letters_for(given), strict=True)
    ]
    types = ome.axis_types(named)
    axes = [
        Dimension(axis.name, abs(axis.scale or 1.0), axis.offset or 0.0, axis.unit, kind)
        for axis, kind in zip(named, types, strict=True)
    ]
    order = sorted(range(len(axes)), key=lambda axis: _ORDER.get(types[axis] or "", 1))
    dtype = np.dtype("u1") if like.dtype.kind == "b" else like.dtype.newbyteorder("<")
    export = export.transposed(order)
    source = converted(export.source, dtype)
    places, spatial = [[axes[axis] for axis in order]], types.count("space")  # Those axes come last.

    def level(number: int, like: Layout) -> ZarrChunks:
        layout = Layout(like.shape, like.dtype, clip(like.chunks, like.shape), like.dtype.type(0))
        codecs = _codecs(like)[:1]  # Not all viewers know a checksum.
        names = [axis.name for axis in places[0]]
        document = documents.array_document(layout, codecs, {} if number else export.attrs, names)
        _describe(export.ranks, blobs, [str(number)], document)
        return _chunks(blobs.at(str(number)), layout, document)

    levels, steps = [level(0, source.layout)], []
    while len(levels) < count if count else max(levels[-1].tiling.grid[-spatial:]) > 1:
        factors = clip([1] * (len(axes) - spatial) + [2] * spatial, levels[-1].layout.shape)
        steps.append(step := Downsampled(levels[-1], factors, method))
        levels.append(level(len(levels), step.layout))
        places.append(step.located([places[-1]]))
    if steps:
        _fill_first_two(export, source, steps[0], levels)
    else:
        _fill(export, source, levels[0])
    for step, array in zip(steps[1:], levels[2:], strict=True):
        _fill(export, step, array)
    channels: list[Document] = []
    if "channel" in types and (labels := named[axis := types.index("channel")].coordinates):
        channels = export.ranks.first(lambda: _channels(levels[-1], order.index(axis), labels))
    return ome.pyramid_document(places, method, channels)


def _channels(coarsest: ZarrChunks, axis: int, labels: Sequence[object]) -> list[Document]:
    """The chunk in the middle is the sample of each."""
    middle = coarsest.tiling.middle()
    samples = (coarsest.peek(with_axis(middle, axis, slice(n, n + 1))) for n in range(len(labels)))
    return ome.channel_documents(labels, samples)


def _describe(ranks: Ranks, blobs: Blobs, path: Sequence[str], document: Document) -> None:
    ranks.first(lambda: blobs.put("/".join([*path, DOCUMENT]), as_text(document)))


def _chunks(blobs: Blobs, layout: Layout, document: Document) -> ZarrChunks:
    encoding = encoding_of(document, layout.dtype)
    assert encoding
    return ZarrChunks(blobs, layout, encoding)


def _fill(export: Export, source: Source, array: ZarrChunks) -> None:
    with export.ranks.together(), closing(ChunkWriter(array)) as writer:
        export.run(source, array.layout.chunks, writer.write)
        writer.finish()


def _fill_first_two(export: Export, source: Source, step: Downsampled, levels: list[ZarrChunks]) -> None:
    """In one pass, since reading the finest level back would cost as much as all the others."""

    def write(region: Region, block: Array) -> None:
        fine.write(region, block)
        place = tuple(map(tiles_along, region, step.factors))
        coarse.write(place, downsampled(block, step.factors, step.method))

    unit = [chunk * n for chunk, n in zip(levels[0].layout.chunks, step.factors, strict=True)]
    fine, coarse = map(ChunkWriter, levels[:2])
    with export.ranks.together(), closing(fine), closing(coarse):
        export.run(source, clip(unit, source.layout.shape), write)
        fine.finish()
        coarse.finish()
