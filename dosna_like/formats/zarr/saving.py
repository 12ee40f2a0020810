"""Exporting Zarr: one array, or the levels of OME-Zarr.

Both write all but the top `zarr.json`, and return that. No reader finds the rest without it.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from dosna_like._graph.downsampling import Downsampled, downsampled
from dosna_like._graph.views import converted
from dosna_like.base.geometry import Dimension, dimensions
from dosna_like.base.grid import Array, Region, clip
from dosna_like.formats.export import Export
from dosna_like.formats.tiff.description import letters_for
from dosna_like.formats.units import unit_of
from dosna_like.formats.zarr import documents
from dosna_like.formats.zarr.chunks import ChunkWriter, ZarrChunks
from dosna_like.formats.zarr.documents import DOCUMENT, Document, as_text, encoding_of
from dosna_like.io.blobs import Blobs, FolderBlobs
from dosna_like.storage import Layout, Source

_TYPES = {"t": "time", "time": "time", "c": "channel", "s": "channel", "channel": "channel"}
_ORDER = {"time": 0, "channel": 1, None: 1, "space": 2}


def in_a_folder(write: Callable[[Export, Blobs], Document], export: Export, path: str) -> None:
    export.ranks.first(lambda: os.mkdir(path))
    blobs = FolderBlobs(path, write_behind=export.sync)
    _describe(export, blobs, [], write(export, blobs))


def write_array(export: Export, blobs: Blobs) -> Document:
    """The array is the top of the store, unless a key other than the default puts it in a group."""
    parts = [] if export.key == "data" else str(export.key).strip("/").split("/")
    if not isinstance(export.key, str) or any(not part.strip(".") or part == DOCUMENT for part in parts):
        raise ValueError(f"key={export.key!r} cannot name a Zarr array")
    layout = dataclasses.replace(export.layout, dtype=documents.portable_type(export.layout.dtype))
    names = export.geometry.names if export.geometry else ()
    codecs = documents.codecs_for("zstd", 3, layout.dtype.itemsize)
    array = documents.array_document(layout, codecs, export.all_attrs(), names)
    top, *inner = [documents.group_document({})] * len(parts) + [array]
    for depth, document in enumerate(inner, 1):
        _describe(export, blobs, parts[:depth], document)
    _fill(export, export.source, _chunks(blobs.at("/".join(parts)), layout, array))
    return top


def write_pyramid(export: Export, blobs: Blobs, count: int | None, method: str) -> Document:
    """`count` levels, or else as many as it takes until the axes of space fit one chunk."""
    like = export.layout
    if like.dtype.kind not in "biuf" or like.dtype.char == "g":
        raise TypeError(f"OME-Zarr cannot hold the type {like.dtype}; a plain .zarr can")
    if not like.nbytes:
        raise ValueError(f"OME-Zarr cannot hold an array of shape {like.shape}; a plain .zarr can")
    given = dimensions(export.geometry, len(like.shape))
    axes = [
        Dimension(axis.name or letter.lower(), abs(axis.scale or 1.0), axis.offset or 0.0, axis.unit)
        for axis, letter in zip(given, letters_for(given), strict=True)
    ]
    types = _axis_types(axes)
    order = sorted(range(len(axes)), key=lambda axis: _ORDER[types[axis]])
    dtype = np.dtype("u1") if like.dtype.kind == "b" else like.dtype.newbyteorder("<")
    source = converted(export.transposed(order).source, dtype)
    places, spatial = [[axes[axis] for axis in order]], types.count("space")  # Those axes come last.

    def level(number: int, like: Layout) -> ZarrChunks:
        layout = Layout(like.shape, like.dtype, clip(like.chunks, like.shape), like.dtype.type(0))
        codecs = documents.codecs_for("zstd", 3, like.dtype.itemsize)[:1]  # Not all viewers know a checksum.
        names = [axis.name for axis in places[0]]
        document = documents.array_document(layout, codecs, {} if number else export.attrs, names)
        _describe(export, blobs, [str(number)], document)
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
    return _pyramid_document(places, method)


def _axis_types(axes: Sequence[Dimension]) -> list[str | None]:
    """The last three that are neither time nor channel are space."""
    types = [_TYPES.get(axis.name or "") for axis in axes]
    for place in [place for place, kind in enumerate(types) if kind is None][-3:]:
        types[place] = "space"
    if types.count("space") < 2 or types.count("time") > 1 or types.count("channel") + types.count(None) > 1:
        raise ValueError(
            "OME-Zarr holds two or three axes of space, at most one of time and at most one of channels, "
            f"unlike the axes {tuple(axis.name for axis in axes)}; a plain .zarr holds any"
        )
    return types


def _pyramid_document(levels: Sequence[Sequence[Dimension]], method: str) -> Document:
    """Each level's axes have names, scales and offsets."""
    axes = []
    for axis, kind in zip(levels[0], _axis_types(levels[0]), strict=True):
        unit = unit_of(axis.unit)
        fits = unit and kind == ("time" if unit.is_time else "space")
        fields = {"name": axis.name, "type": kind, "unit": unit.name if unit and fits else None}
        axes.append({name: value for name, value in fields.items() if value})
    datasets = []
    for number, level in enumerate(levels):
        scale = {"type": "scale", "scale": [axis.scale for axis in level]}
        translation = {"type": "translation", "translation": [axis.offset for axis in level]}
        datasets.append({"path": str(number), "coordinateTransformations": [scale, translation]})
    image = {"axes": axes, "datasets": datasets, "type": method}
    return documents.group_document({"ome": {"version": "0.5", "multiscales": [image]}})


def _describe(export: Export, blobs: Blobs, path: Sequence[str], document: Document) -> None:
    export.ranks.first(lambda: blobs.put("/".join([*path, DOCUMENT]), as_text(document)))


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
        sides = zip(region, step.factors, strict=True)
        place = tuple(slice(part.start // n, -(-part.stop // n)) for part, n in sides)
        coarse.write(place, downsampled(block, step.factors, step.method))

    unit = [chunk * n for chunk, n in zip(levels[0].layout.chunks, step.factors, strict=True)]
    fine, coarse = map(ChunkWriter, levels[:2])
    with export.ranks.together(), closing(fine), closing(coarse):
        export.run(source, clip(unit, source.layout.shape), write)
        fine.finish()
        coarse.finish()
