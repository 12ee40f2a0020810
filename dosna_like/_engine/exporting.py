"""Writing a file for other programs, from all ranks. It appears whole or not at all."""

import contextlib
import dataclasses
import errno
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from dosna_like._compression import writable
from dosna_like._engine.job import Job
from dosna_like._engine.runner import Sink, run
from dosna_like._engine.scratch import Scratch
from dosna_like._engine.target import check_dtype
from dosna_like._errors import AlreadyExistsError
from dosna_like._formats import export as formats
from dosna_like._formats.zarr import is_zarr
from dosna_like._grid import KIB, MIB, Array, Region, Shape, divides
from dosna_like._ranks import Group
from dosna_like._sources.blocks import LARGEST, plan_blocks
from dosna_like._sources.derived import computes
from dosna_like._sources.views import blocks_for
from dosna_like._system import coherence, workspace
from dosna_like._system.files import move_into_place, swap_into_place, sync_path
from dosna_like._system.workspace import Workspace
from dosna_like.storage import Layout, Source

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHORTEST_RUN = 16 * KIB  # Below this, the cost of a write is mostly overhead.


def export(job: Job, source: Source, path: str, key: str, attrs: Mapping[str, Any], overwrite: bool) -> None:
    """Collective."""
    compression, level = writable(source.layout.compression, source.layout.compression_opts)
    layout = dataclasses.replace(source.layout, compression=compression, compression_opts=level)
    itemsize, kind = check_dtype(layout.dtype).itemsize, formats.by_extension(path)
    unit = _long_runs(layout) if formats.is_contiguous(kind) else layout.chunks
    if computes(source):
        blocks = blocks_for(source, unit)
        blocks = blocks if divides(unit, blocks, layout.shape) else plan_blocks(layout.shape, unit, itemsize)
    else:
        blocks = plan_blocks(layout.shape, unit, itemsize, smallest=4 * MIB)
    with (
        new_file(job.group, path, overwrite) as draft,
        contextlib.closing(kind(draft, layout, key, attrs, job.group)) as writer,
        job.with_scratch(Scratch(folder=os.path.dirname(draft))) as job,
    ):
        run(job, source, blocks, _WriterSink(writer, itemsize))
        job.report_losses()
        writer.finish()


class _WriterSink(Sink):
    def __init__(self, writer: formats.Writer, itemsize: int) -> None:
        self._writer, self.cell_bytes = writer, 2 * itemsize

    def write(self, region: Region, values: Array) -> None:
        self._writer.write(region, values)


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
def new_file(group: Group, path: str, overwrite: bool) -> Iterator[str]:
    """Collective. A hidden path to write to, which becomes `path` if all ranks succeed."""
    path = os.path.abspath(os.path.expanduser(path))
    space = Workspace.shared(group, lambda: _begin(path, overwrite))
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
        group.first(lambda: _publish(space, draft, path, overwrite))
        coherence.renew_names(os.path.dirname(path))
    finally:
        space.leave()


def _begin(path: str, overwrite: bool) -> Workspace:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder) and not (coherence.exists(folder) and os.path.isdir(folder)):
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    check_target(path, overwrite)
    with contextlib.suppress(OSError):
        workspace.sweep(folder, ".draft-")  # Nothing else tidies up after a killed export.
    return Workspace.create(folder)


def check_target(path: str, overwrite: bool) -> None:
    if not coherence.exists(path):
        return
    if not overwrite:
        raise AlreadyExistsError(f"{path} already exists; pass overwrite=True to replace all of it")
    if os.path.isdir(path) and os.listdir(path) and not (is_zarr(path) and path.lower().endswith(".zarr")):
        raise IsADirectoryError(f"{path} is a folder that holds other files, so it is not replaced")


def _publish(space: Workspace, draft: str, path: str, overwrite: bool) -> None:
    space.check_held()
    check_target(path, overwrite)
    replacing = overwrite and coherence.exists(path)
    if replacing:  # Old data must not give way to new data that a power cut could still lose.
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(draft) for name in names)
        for each in (*inside, draft):
            sync_path(each)
    if not os.path.isdir(draft):
        coherence.flush_path(draft)
        move_into_place(draft, path, overwrite)
        return
    try:
        (swap_into_place if replacing else os.rename)(draft, path)
    except OSError as error:  # Another job has made it since the check.
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY) or replacing:
            raise
        _publish(space, draft, path, overwrite)
