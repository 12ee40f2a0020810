"""Writing a file for other programs, from all ranks. It appears whole or not at all."""

import contextlib
import dataclasses
import errno
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dosna_like._base.compression import writable
from dosna_like._base.errors import AlreadyExistsError, warn
from dosna_like._base.geometry import Geometry, dimensions, from_dimensions, is_skewed
from dosna_like._base.grid import KIB, Array, Region, Shape, clip
from dosna_like._comm import Group
from dosna_like._execute.job import Job
from dosna_like._execute.pyramid import write_pyramid
from dosna_like._execute.runner import run_in_multiples
from dosna_like._execute.scratch import Scratch
from dosna_like._execute.sinks import Sink
from dosna_like._execute.target import check_dtype
from dosna_like._graph.blocks import LARGEST
from dosna_like._graph.views import rearranged
from dosna_like.formats import export as formats
from dosna_like.formats.tiff.saving import ome_order
from dosna_like.formats.zarr.documents import (
    DOCUMENT,
    array_document,
    as_text,
    codecs_for,
    group_document,
    portable_type,
)
from dosna_like.formats.zarr.encoding import Document
from dosna_like.formats.zarr.filling import ChunkFiller
from dosna_like.formats.zarr.nodes import is_zarr
from dosna_like.formats.zarr.uploading import Upload, check_not_of_a_store
from dosna_like.io import coherence, workspace
from dosna_like.io.blobs import Blobs, FolderBlobs
from dosna_like.io.publishing import end_killed_swaps, move_into_place, swap_into_place
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.io.syncing import make_folders, sync_path, sync_tree
from dosna_like.io.workspace import Workspace
from dosna_like.storage import Layout, Source

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TIFF, _OME_TIFF = (".tif", ".tiff"), (".ome.tif", ".ome.tiff")
_SHORTEST_RUN = 16 * KIB  # Below this, the cost of a write is mostly overhead.


def export(
    job: Job,
    source: Source,
    target: Blobs,
    key: str,
    attrs: Mapping[str, Any],
    geometry: Geometry | None,
    overwrite: bool,
    *,
    levels: int | None = None,
    method: str = "mean",
    slices: bool = False,
    sync: bool = True,
) -> None:
    """Collective. The ending of the target's name chooses the format."""
    path = target.url
    name, kind = os.path.basename(os.path.normpath(path)), formats.by_extension(path)
    ending, ndim = name.lower(), len(source.layout.shape)
    check_dtype(source.layout.dtype)
    _warn_of_lost_geometry(job.call, ending, geometry)
    if kind and isinstance(target, S3Blobs):
        raise ValueError(f"{path} is a URL, and only .zarr and .ome.zarr are written to S3")
    if slices and (not ending.endswith(_TIFF) or ending.endswith(_OME_TIFF)):
        raise ValueError(f"slices=True writes plain .tif files, unlike {name}")
    if ending.endswith(".ome.zarr"):
        if key != "data":
            raise ValueError(f"OME-Zarr names its arrays itself; leave out the key {key!r}")
        axes = dimensions(geometry, ndim)
        _export_zarr(
            job,
            target,
            overwrite,
            sync,
            lambda job, to: write_pyramid(job, source, axes, to, attrs, levels, method),
        )
        return
    if levels is not None or method != "mean":
        raise ValueError(f"levels= and method= are for a name that ends in .ome.zarr, unlike {name}")
    if ending.endswith(_OME_TIFF):
        order, kind = ome_order(geometry, ndim), formats.ome_tiff
        source = source if order == sorted(order) else rearranged(source, order)
        geometry = from_dimensions([dimensions(geometry, ndim)[axis] for axis in order])
    compression, level = writable(source.layout.compression, source.layout.compression_opts)
    layout = dataclasses.replace(
        source.layout,
        compression=compression,
        compression_opts=level,
        growing=False,
        chunks=clip(source.layout.chunks, source.layout.shape),
    )
    header = formats.Header(layout, key, attrs, geometry, sync)
    if kind is None:
        _export_zarr(job, target, overwrite, sync, lambda job, to: _write_array(job, source, header, to))
        return
    unit, members = _long_runs(layout) if formats.is_contiguous(kind) else layout.chunks, None
    if slices:
        stem, extension = map(re.escape, os.path.splitext(name))
        unit = clip((1, *layout.shape[1:]), layout.shape) if ndim else ()
        path, header, kind, members = (
            os.path.dirname(path),
            header._replace(key=name),
            formats.TiffSlices,
            rf"{stem}_\d+{extension}",
        )
        if os.path.realpath(os.path.expanduser(path)) == os.getcwd():
            raise ValueError(f"slices need a folder of their own, as in 'slices/{name}'")
    with (
        _drafting(job, path, overwrite, sync, members) as (job, draft),
        contextlib.closing(kind(draft, header, job.group)) as writer,
        job.group.together(),
    ):
        run_in_multiples(job, source, unit, _WriterSink(writer.write, layout.dtype.itemsize))
        writer.finish()


def _export_zarr(
    job: Job, target: Blobs, overwrite: bool, sync: bool, fill: Callable[[Job, Blobs], Document]
) -> None:
    """`fill` writes all but the top `zarr.json`, and returns that. No reader finds the rest without it."""
    if isinstance(target, S3Blobs):
        with (
            job.with_scratch(Scratch()) as job,
            contextlib.closing(Upload(job.group, target, overwrite)) as upload,
        ):
            with job.group.together():
                document = fill(job, upload.begin())
                job.report_losses()
            upload.publish(as_text(document))
        return
    job.group.first(lambda: check_not_of_a_store(target))
    with _drafting(job, target.url, overwrite, sync) as (job, draft):
        job.group.first(lambda: os.mkdir(draft))
        document = fill(job, blobs := FolderBlobs(draft, write_behind=sync))
        job.group.first(lambda: blobs.put(DOCUMENT, as_text(document)))


def _write_array(job: Job, source: Source, header: formats.Header, blobs: Blobs) -> Document:
    """The array is the top of the store, unless a key other than the default puts it in a group."""
    parts = [] if header.key == "data" else str(header.key).strip("/").split("/")
    if not isinstance(header.key, str) or any(not part.strip(".") or part == DOCUMENT for part in parts):
        raise ValueError(f"key={header.key!r} cannot name a Zarr array")
    layout = dataclasses.replace(header.layout, dtype=portable_type(header.layout.dtype))
    names = header.geometry.names if header.geometry else ()
    codecs = codecs_for("zstd", 3, layout.dtype.itemsize)
    documents = [
        *[group_document({})] * len(parts),
        array_document(layout, codecs, header.all_attrs(), names),
    ]

    def describe() -> None:
        for depth in range(1, len(documents)):
            blobs.put("/".join([*parts[:depth], DOCUMENT]), as_text(documents[depth]))

    job.group.first(describe)
    filler = ChunkFiller(blobs.at("/".join(parts)), layout, documents[-1])
    with contextlib.closing(filler), job.group.together():
        run_in_multiples(job, source, layout.chunks, _WriterSink(filler.write, layout.dtype.itemsize))
        filler.flush()
    return documents[0]


@contextlib.contextmanager
def _drafting(
    job: Job, path: str, overwrite: bool, sync: bool, members: str | None = None
) -> Iterator[tuple[Job, str]]:
    """The job, with scratch beside the output, and the output's hidden path."""
    with (
        new_file(job.group, path, overwrite, members, sync) as draft,
        job.with_scratch(Scratch(folder=os.path.dirname(draft))) as job,
    ):
        yield job, draft
        job.report_losses()


def _warn_of_lost_geometry(call: str, name: str, geometry: Geometry | None) -> None:
    if is_skewed(geometry) and name.endswith((*_TIFF, ".ome.zarr")):
        warn(f"{call} cannot tell viewers of the skewed cell, so they will draw right angles; .mrc can")
    if (
        geometry
        and name.endswith((*_TIFF, ".ome.zarr", ".mrc"))
        and any((x or 0) < 0 for x in geometry.scale)
    ):
        warn(f"{call} gives viewers a flipped axis's spacing without its sign, which mirrors positions")


class _WriterSink(Sink):
    def __init__(self, write: Callable[[Region, Array], None], itemsize: int) -> None:
        self._write, self.cell_bytes = write, 2 * itemsize

    def write(self, region: Region, values: Array) -> None:
        self._write(region, values)


def _long_runs(layout: Layout) -> Shape:
    """Chunks, lengthened along the last axes until they lie in long runs in a C-order file."""
    unit, run = list(layout.chunks), layout.dtype.itemsize
    for axis in reversed(range(len(unit))):
        wanted = -(-_SHORTEST_RUN // (run * unit[axis])) * unit[axis]
        unit[axis] = max(1, min(wanted, layout.shape[axis]))
        run *= unit[axis]
        if run >= _SHORTEST_RUN:
            break
    for axis in range(len(unit)):  # Reading a chunk several times is the lesser evil.
        excess = math.prod(unit) * layout.dtype.itemsize / max(LARGEST, layout.chunk_nbytes)
        unit[axis] = max(1, int(unit[axis] / max(1, excess)))
    return tuple(unit)


@contextlib.contextmanager
def new_file(
    group: Group, path: str, overwrite: bool, members: str | None = None, sync: bool = True
) -> Iterator[str]:
    """Collective. A hidden path to write to, which becomes `path` if all ranks succeed.

    With `members`, it is a folder, which replaces only one whose names all match that pattern.
    """
    path = os.path.abspath(os.path.expanduser(path))
    space = Workspace.shared(group, lambda: _begin(path, overwrite, members, sync))
    assert space
    try:
        draft = space.file("output" + os.path.splitext(path)[1].lower())
        with group.together():
            try:
                yield draft
            except OSError as error:  # Other libraries do not say which file did not fit.
                if error.errno in _NO_ROOM and os.path.dirname(path) not in str(error):
                    error.filename = path
                raise
        group.first(lambda: _publish(space, draft, path, overwrite, members, sync))
        coherence.renew_names(os.path.dirname(path))
    finally:
        space.leave()


def _begin(path: str, overwrite: bool, members: str | None, sync: bool) -> Workspace:
    folder = os.path.dirname(path)
    make_folders(folder, sync)
    workspace.sweep_drafts(folder)
    end_killed_swaps(path)
    check_target(path, overwrite, members)
    return Workspace.create(folder)


def check_target(path: str, overwrite: bool, members: str | None = None) -> None:
    if not coherence.exists(path):
        return
    names = (
        [name for name in os.listdir(path) if not coherence.is_unlinked(name)]
        if os.path.isdir(path)
        else None
    )
    if members and (names is None or not all(re.fullmatch(members, name) for name in names)):
        raise IsADirectoryError(f"{path} holds other data than these slices, so it is not replaced")
    if not overwrite and not (members and not names):
        raise AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace all of it")
    if names and not members and not (is_zarr(path) and path.lower().endswith(".zarr")):
        raise IsADirectoryError(f"{path} is a folder that holds other files, so it is not replaced")


def _publish(
    space: Workspace, draft: str, path: str, overwrite: bool, members: str | None, sync: bool
) -> None:
    if sync:
        sync_tree(draft)
    space.check_held()
    _move(draft, path, overwrite, members)
    if sync:
        sync_path(os.path.dirname(path))


def _move(draft: str, path: str, overwrite: bool, members: str | None) -> None:
    check_target(path, overwrite, members)
    replacing = overwrite and coherence.exists(path)
    if not os.path.isdir(draft):
        coherence.flush_path(draft)
        move_into_place(draft, path, overwrite)
        return
    try:
        (swap_into_place if replacing else os.rename)(draft, path)
    except OSError as error:  # Another job has made it since the check.
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY) or replacing:
            raise
        _move(draft, path, overwrite, members)
