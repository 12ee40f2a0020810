"""Writing a file for other programs, from all ranks. It appears whole or not at all."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from dosna_like._execute.job import Job
from dosna_like._execute.runner import Sink, run_in_multiples
from dosna_like._execute.scratch import Scratch
from dosna_like._execute.target import check_dtype
from dosna_like.base.errors import AlreadyExistsError, listing, warn
from dosna_like.base.geometry import Geometry, dimensions, is_skewed
from dosna_like.base.grid import Array, Region, Shape
from dosna_like.formats.export import Export, Write, by_extension, write_slices, write_tiff, write_variables
from dosna_like.formats.units import unit_of
from dosna_like.formats.zarr.documents import Document
from dosna_like.formats.zarr.nodes import is_zarr
from dosna_like.formats.zarr.saving import in_a_folder, write_array, write_group, write_pyramid
from dosna_like.formats.zarr.uploading import Upload, check_not_of_a_store
from dosna_like.io import coherence, workspace
from dosna_like.io.blobs import Blobs
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.io.syncing import make_folders, sync_path, sync_tree
from dosna_like.io.workspace import Workspace, end_killed_swaps, move_into_place, swap_into_place
from dosna_like.storage import Ranks, Source

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TIFF, _OME_TIFF = (".tif", ".tiff"), (".ome.tif", ".ome.tiff")


class Variable(NamedTuple):
    """An array to export."""

    source: Source
    attrs: Mapping[str, Any]
    geometry: Geometry | None


def export(
    job: Job,
    variable: Variable,
    target: Blobs,
    key: str,
    overwrite: bool,
    *,
    levels: int | None = None,
    method: str = "mean",
    slices: bool = False,
    sync: bool = True,
) -> None:
    """Collective. The ending of the target's name chooses the format."""
    source, attrs, geometry = variable
    path, write, members = target.url, by_extension(target.url), None
    name = os.path.basename(os.path.normpath(path))
    is_pyramid, is_ome_tiff = name.lower().endswith(".ome.zarr"), name.lower().endswith(_OME_TIFF)
    check_dtype(source.layout.dtype)
    _warn_of_lost_geometry(job.call, name.lower(), geometry)
    if write:
        _check_is_local(target)
    if slices and (write is not write_tiff or is_ome_tiff):
        raise ValueError(f"slices=True writes plain .tif files, unlike {name}")
    if is_pyramid and key != "data":
        raise ValueError(f"OME-Zarr names its arrays itself; leave out the key {key!r}")
    if not is_pyramid and (levels is not None or method != "mean"):
        raise ValueError(f"levels= and method= are for a name that ends in .ome.zarr, unlike {name}")
    cell_bytes = 16 if is_pyramid else 2 * source.layout.dtype.itemsize

    def given(own: Job) -> Export:
        return Export(source, key, attrs, geometry, sync, job.group, _runner(own, cell_bytes))

    if write is None:
        write_zarr = (
            functools.partial(write_pyramid, count=levels, method=method) if is_pyramid else write_array
        )
        return _as_zarr(job, target, overwrite, sync, lambda own, blobs: write_zarr(given(own), blobs))
    if is_ome_tiff:
        write = functools.partial(write_tiff, ome=True)
    elif slices:
        stem, extension = map(re.escape, os.path.splitext(name))
        path, members = os.path.dirname(path), rf"{stem}_\d+{extension}"
        write = functools.partial(write_slices, name=name)
        if os.path.realpath(path) == os.getcwd():
            raise ValueError(f"slices need a folder of their own, as in 'slices/{name}'")
    with _drafted(job, path, overwrite, sync, members) as (own, draft):
        write(given(own), draft)


def export_group(
    job: Job, variables: Mapping[str, Variable], attrs: Mapping[str, Any], target: Blobs, overwrite: bool
) -> None:
    """Collective. Several arrays in one file, with the dimensions that they share."""

    def given(own: Job) -> list[Export]:
        return [
            Export(
                x.source,
                key,
                x.attrs,
                x.geometry,
                True,
                job.group,
                _runner(own, 2 * x.source.layout.dtype.itemsize),
            )
            for key, x in variables.items()
        ]

    if target.url.lower().endswith(".zarr"):
        return _as_zarr(
            job, target, overwrite, True, lambda own, at: write_group(given(own), attrs, job.group, at)
        )
    _check_is_local(target)
    with _drafted(job, target.url, overwrite, True) as (own, draft):
        write_variables(given(own), attrs, job.group, draft)


def _check_is_local(target: Blobs) -> None:
    if isinstance(target, S3Blobs):
        raise ValueError(f"{target.url} is a URL, and only .zarr and .ome.zarr are written to S3")


def _runner(job: Job, cell_bytes: int) -> Callable[[Source, Shape, Write], None]:
    return lambda source, unit, write: run_in_multiples(job, source, unit, _WriterSink(write, cell_bytes))


def _as_zarr(
    job: Job, target: Blobs, overwrite: bool, sync: bool, write: Callable[[Job, Blobs], Document]
) -> None:
    """Collective. `write` writes all but the top description, and returns that."""
    if not isinstance(target, S3Blobs):
        job.group.first(lambda: check_not_of_a_store(target))
        with _drafted(job, target.url, overwrite, sync) as (own, draft):
            return in_a_folder(functools.partial(write, own), draft, job.group, sync)
    with job.group.together(), contextlib.closing(Upload(target, overwrite)) as upload:
        with job.with_scratch(Scratch()) as own:
            document = write(own, target.at(job.group.first(upload.begin)))
            own.report_losses()
        job.group.first(lambda: upload.publish(document))


@contextlib.contextmanager
def _drafted(
    job: Job, path: str, overwrite: bool, sync: bool, members: str | None = None
) -> Iterator[tuple[Job, str]]:
    """Collective. The job with scratch beside a `new_file`, and the path to write to."""
    with (
        new_file(job.group, path, overwrite, members, sync) as draft,
        job.with_scratch(Scratch(folder=os.path.dirname(draft))) as own,
    ):
        yield own, draft
        own.report_losses()


def _warn_of_lost_geometry(call: str, name: str, geometry: Geometry | None) -> None:
    if is_skewed(geometry) and name.endswith((*_TIFF, ".ome.zarr")):
        warn(f"{call} cannot tell viewers of the skewed cell, so they will draw right angles; .mrc can")
    is_flipped = geometry and any((scale or 0) < 0 for scale in geometry.scale)
    if is_flipped and name.endswith((*_TIFF, ".ome.zarr", ".mrc")):
        warn(f"{call} gives viewers a flipped axis's spacing without its sign, which mirrors positions")
    axes = [axis for axis in dimensions(geometry, 0) if axis.kind != "channel" and name.endswith(".ome.zarr")]
    if lost := [axis.name for axis in axes if axis.coordinates or (axis.unit and not unit_of(axis.unit))]:
        warn(f"{call} has no place in OME-Zarr for the coordinates or units of {listing(lost)}; .zarr has")


class _WriterSink(Sink):
    def __init__(self, write: Write, cell_bytes: int) -> None:
        self._write, self.cell_bytes = write, cell_bytes

    def write(self, region: Region, values: Array) -> None:
        self._write(region, values)


@contextlib.contextmanager
def new_file(
    group: Ranks, path: str, overwrite: bool, members: str | None = None, sync: bool = True
) -> Iterator[str]:
    """Collective. A hidden path to write to, which becomes `path` if all ranks succeed.

    With `members`, it is a folder, which replaces only one whose names all match that pattern.
    """
    path = os.path.abspath(os.path.expanduser(path))
    folder = os.path.dirname(path)

    def begin() -> Workspace:
        make_folders(folder, sync)
        workspace.sweep_drafts(folder)
        end_killed_swaps(path)
        check_target(path, overwrite, members)
        return Workspace.create(folder)

    def publish(space: Workspace) -> None:
        if sync:
            sync_tree(draft)
        space.check_held()
        _move(draft, path, overwrite, members)
        if sync:
            sync_path(folder)

    space = Workspace.shared(group, begin)
    assert space
    try:
        draft = space.file("output" + os.path.splitext(path)[1].lower())
        with group.together():
            try:
                yield draft
            except OSError as error:  # Other libraries do not say which file did not fit.
                if error.errno in _NO_ROOM and folder not in str(error):
                    error.filename = path
                raise
        group.first(lambda: publish(space))
        coherence.renew_names(folder)
    finally:
        space.leave()


def check_target(path: str, overwrite: bool, members: str | None = None) -> None:
    if not coherence.exists(path):
        return
    is_folder = os.path.isdir(path)
    names = [name for name in os.listdir(path) if not coherence.is_unlinked(name)] if is_folder else []
    if members and not (is_folder and all(re.fullmatch(members, name) for name in names)):
        raise IsADirectoryError(f"{path} holds other data than these slices, so it is not replaced")
    if not overwrite and not (members and not names):
        raise AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace all of it")
    if names and not members and not (is_zarr(path) and path.lower().endswith(".zarr")):
        raise IsADirectoryError(f"{path} is a folder that holds other files, so it is not replaced")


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
