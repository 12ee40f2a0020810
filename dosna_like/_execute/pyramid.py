"""Exporting OME-Zarr. The input is read once; each further pass reads back the level before its own."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like._base.geometry import Dimension
from dosna_like._base.grid import Array, Region, Shape, clip, grid_shape
from dosna_like._execute.job import Job
from dosna_like._execute.runner import run_in_multiples
from dosna_like._execute.sinks import Sink
from dosna_like._graph.downsampling import Downsampled, downsampled
from dosna_like._graph.views import converted, rearranged
from dosna_like.formats import ome_zarr
from dosna_like.formats.tiff.saving import letters_for
from dosna_like.formats.zarr.documents import DOCUMENT, array_document, as_text, blosc, group_document
from dosna_like.formats.zarr.encoding import Document
from dosna_like.formats.zarr.filling import ChunkFiller
from dosna_like.io.blobs import Blobs
from dosna_like.storage import Layout, Source

_ORDER = {"time": 0, "channel": 1, None: 1, "space": 2}


def write_pyramid(
    job: Job,
    source: Source,
    axes: Sequence[Dimension],
    blobs: Blobs,
    attrs: Mapping[str, Any],
    count: int | None,
    method: str,
) -> Document:
    """Collective. `count` levels, or else as many as it takes until the axes of space fit one chunk.

    Returns the group's description, which is left to the caller to write.
    """
    like = source.layout
    if like.dtype.kind not in "biuf" or like.dtype.char == "g":
        raise TypeError(f"OME-Zarr cannot hold the type {like.dtype}; a plain .zarr can")
    if not like.nbytes:
        raise ValueError(f"OME-Zarr cannot hold an array of shape {like.shape}; a plain .zarr can")
    source = converted(source, np.dtype("u1") if like.dtype.kind == "b" else like.dtype.newbyteorder("<"))
    axes = [
        Dimension(axis.name or letter.lower(), abs(axis.scale or 1.0), axis.offset or 0.0, axis.unit)
        for axis, letter in zip(axes, letters_for(axes), strict=True)
    ]
    types = ome_zarr.axis_types(axes)
    order = sorted(range(len(axes)), key=lambda axis: _ORDER[types[axis]])
    source = source if order == sorted(order) else rearranged(source, order)
    spatial, layout = (
        [types[axis] == "space" for axis in order],
        dataclasses.replace(source.layout, chunks=clip(source.layout.chunks, source.layout.shape)),
    )

    def level(number: int, layout: Layout) -> ChunkFiller:
        layout = Layout(layout.shape, layout.dtype, layout.chunks, layout.dtype.type(0))
        codecs, names = [blosc("zstd", 3, layout.dtype.itemsize)], [axis.name for axis in places[0]]
        document = array_document(layout, codecs, {} if number else attrs, names)
        job.group.first(lambda: blobs.put(f"{number}/{DOCUMENT}", as_text(document)))
        return stack.enter_context(contextlib.closing(ChunkFiller(blobs.at(str(number)), layout, document)))

    with contextlib.ExitStack() as stack:
        places, factors = [[axes[axis] for axis in order]], []
        levels = [level(0, layout)]
        while len(levels) < count if count else _exceeds_a_chunk(levels[-1].chunks.layout, spatial):
            last = levels[-1].chunks
            factors.append(
                tuple(1 + (space and n > 1) for space, n in zip(spatial, last.layout.shape, strict=True))
            )
            step = Downsampled(last, factors[-1], method)
            smaller = dataclasses.replace(step.layout, chunks=clip(last.layout.chunks, step.layout.shape))
            levels.append(level(len(levels), smaller))
            places.append(step.located([places[-1]]))
        for number, factor in enumerate(factors or [None]):
            sink = _LevelSink(
                None if number else levels[0], levels[number + 1] if factor else None, factor, method
            )
            read = levels[number].chunks if number else source
            unit = [
                chunk * n for chunk, n in zip(read.layout.chunks, factor or [1] * len(order), strict=True)
            ]
            with job.group.together():
                run_in_multiples(job, read, clip(unit, read.layout.shape), sink)
                for each in levels:
                    each.flush()
    return group_document(ome_zarr.group_attrs(places, method))


def _exceeds_a_chunk(layout: Layout, spatial: Sequence[bool]) -> bool:
    return any(
        space and n > 1 for space, n in zip(spatial, grid_shape(layout.shape, layout.chunks), strict=True)
    )


class _LevelSink(Sink):
    """Writes a block to its own level, and downsampled to the next."""

    cell_bytes = 16

    def __init__(
        self, own: ChunkFiller | None, smaller: ChunkFiller | None, factors: Shape | None, method: str
    ) -> None:
        self._own, self._smaller, self._factors, self._method = own, smaller, factors, method

    def write(self, region: Region, values: Array) -> None:
        if self._own:
            self._own.write(region, values)
        if self._smaller and self._factors:
            place = tuple(
                slice(r.start // n, -(-r.stop // n)) for r, n in zip(region, self._factors, strict=True)
            )
            self._smaller.write(place, downsampled(values, self._factors, self._method))
