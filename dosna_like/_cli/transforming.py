"""`copy`, `filter`, `label` and `cleanup`: the commands that write."""

import contextlib
import functools
import hashlib
import math
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dosna_like import ndimage
from dosna_like._cli import places, report
from dosna_like._comm import group_of
from dosna_like._comm.wire import describe
from dosna_like._dataset import Expression, Pool, arguments
from dosna_like._execute.exporting import check_target
from dosna_like._execute.identity import state_of
from dosna_like._graph.derived import operands, outline
from dosna_like._graph.origins import digest
from dosna_like.base.geometry import dimensions
from dosna_like.base.grid import Array
from dosna_like.formats.export import EXTENSIONS, by_extension
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.source import dataset_names
from dosna_like.formats.zarr.nodes import open_zarr
from dosna_like.formats.zarr.uploading import check_prefix
from dosna_like.io import coherence
from dosna_like.io.blobs import Blobs, check_local, is_s3
from dosna_like.io.files import File
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.io.syncing import make_folders
from dosna_like.io.workspace import Workspace, resume_path

Operation = Callable[..., Expression]
"""Takes the options of a call that stores its result, with `name=`."""

_HDF5 = (".h5", ".hdf5", ".nxs", ".nc")
_INCIDENTAL = "source", "target", "overwrite", "threads", "progress", "traceback", "endpoint_url", "anonymous"
"""The arguments that may be written otherwise for the same job."""


def copy(given: Namespace) -> None:
    source: Expression = places.open_dataset(given.source, given)
    source = source if given.index is None else source.lazy[given.index]
    if (factors := given.bin) is not None:
        if not np.ndim(factors):
            axes = dimensions(source.geometry, source.ndim)
            factors = [given.bin if axis.kind in (None, "space") else 1 for axis in axes]
        source = ndimage.downsample(source, factors=factors)
    if given.clip == () and given.dtype is not None and given.dtype.kind in "iu":
        source = source.map(functools.partial(_within, np.iinfo(given.dtype)), dtype=given.dtype)
    elif given.clip is not None:
        if np.shape(given.clip) != (2,) or not given.clip[0] <= given.clip[1]:
            raise ValueError(
                "--clip takes a low value and a higher one, such as 0,255; or else an integer --dtype"
            )
        whole = source.dtype.kind in "iu" and all(end.is_integer() for end in given.clip)
        source = source.clip(*(map(int, given.clip) if whole else given.clip))
    (_explain if given.explain else _write)(given, source, None)


def _within(limits: Any, block: Array) -> Array:
    """The limits need not have exact values in the block's type."""
    low, high = block <= limits.min, block >= limits.max
    inside = np.where(low | high, 0, block)
    if np.isnan(inside).any():
        raise ValueError(f"NaN has no value in {limits.dtype}")
    ends = np.array([limits.min, limits.max], limits.dtype)
    return np.select([low, high], ends, inside.astype(limits.dtype))


def filtered(given: Namespace) -> None:
    if given.explain and given.kind in ("fill-holes", "distance"):
        raise ValueError(f"filter {given.kind} has no plan before it runs; leave out --explain")
    source = places.open_dataset(given.source, given)
    settings = {name: getattr(given, name) for name in given.settings}
    operation = functools.partial(getattr(ndimage, given.function), source, **settings)
    (_explain if given.explain else _write)(given, source, operation)


def label(given: Namespace) -> None:
    if math.isnan(given.threshold):
        raise ValueError("--threshold must be a number, not nan")
    source = places.open_dataset(given.source, given)
    if source.dtype.kind not in "biuf":
        raise TypeError(f"label needs real numbers, but {given.source} is {report.summary(source)}")

    def operation(**output: Any) -> Expression:
        if given.table:
            group_of().first(lambda: _prepare_table(given))
        labels, count = ndimage.label(source > given.threshold, **output)
        report.say(f"found {report.counted(count, 'object')} above {given.threshold:g}")
        if given.table:
            ndimage.measure(labels, source).export(given.table, overwrite=given.overwrite)
            report.say(f"wrote {given.table}")
        return labels

    _write(given, source, operation, "mode" if _is_pyramid(given.target) else "mean")


def _prepare_table(given: Namespace) -> None:
    """Raise now what would otherwise come after the labelling."""
    if not check_local(given.table).lower().endswith((".h5", ".hdf5", ".lh5")):
        raise ValueError(f"a table's name must end in .h5, .hdf5 or .lh5, unlike {given.table}")
    paths = (places.split_key(each)[0] for each in (given.source, given.target, given.table))
    if len(set(map(os.path.realpath, paths))) < 3:
        raise ValueError("the source, the target and --table must be three different files")
    make_folders(os.path.dirname(os.path.abspath(given.table)), sync=True)
    check_target(given.table, given.overwrite)


def _explain(given: Namespace, source: Expression, operation: Operation | None) -> None:
    output = _output_options(given, places.split_key(given.target)[0])
    if operation:
        source = operation(dtype=output.pop("dtype", None), chunks=given.chunks)
    report.say(*str(source.explain(ranks=given.ranks, memory=given.memory, **output)).splitlines())


def _write(given: Namespace, source: Expression, operation: Operation | None, method: str = "mean") -> None:
    """Write the operation's result, or else the source. `method` makes the levels of a pyramid."""
    started = time.perf_counter()
    (path, key), store = places.split_key(given.target), operation or source.copy
    target, output = places.blobs_of(path, given), _output_options(given, path)
    receipt = Receipt(given, source, target) if given.resume else None
    if receipt and group_of().first(receipt.holds):
        report.say(f"{given.target} is done already: this command made it, from the same input")
        return
    group_of().first(lambda: _prepare(target, key, given.overwrite))
    with contextlib.ExitStack() as stack:
        if place := _in_a_pool(stack, target, key, given):
            source = store(name=place[1], pool=place[0], overwrite=given.overwrite, **output)
        else:
            if operation or output:
                scratch = stack.enter_context(_scratch(_anchor(target), given))
                source = store(name="result", pool=scratch, overwrite=True, **output)
            how = {"levels": given.levels, "method": method, **places.server_options(path, given)}
            source.export(path, key or "data", overwrite=given.overwrite, **how)
        made = report.summary(source)
    if receipt:
        group_of().first(receipt.write)
    report.say(f"wrote {given.target}: {made}, in {time.perf_counter() - started:.1f} s")


def _is_pyramid(path: str) -> bool:
    return os.path.normpath(path).lower().endswith(".ome.zarr")


def _anchor(target: Blobs) -> str:
    """The path beside which unfinished work is kept."""
    scratch = os.path.abspath(os.environ.get("DOSNA_LIKE_SCRATCH", "."))
    return os.path.join(scratch, digest(target.origin())) if isinstance(target, S3Blobs) else target.url


def _is_dataset_on_s3(path: str) -> bool:
    return is_s3(path) and not path.rstrip("/").lower().endswith(EXTENSIONS)


def _in_a_pool(
    stack: contextlib.ExitStack, target: Blobs, key: str | None, given: Namespace
) -> tuple[Pool, str] | None:
    """The pool and the name of a target that is written as a dataset, and not exported."""
    folder, name = os.path.split(target.url)
    if _is_dataset_on_s3(target.url):
        if target.url.count("/") < 4 or key:
            raise ValueError(
                f"a target on S3 ends in .zarr, or is s3://bucket/store/pool/name, unlike {target.url}"
            )
        store, pool = os.path.split(folder)
        return stack.enter_context(places.cluster_at(store, given)).create_pool(pool, exist_ok=True), name
    if name.endswith(".h5") and key in (None, "data") and arguments.is_name(name[:-3]):
        return stack.enter_context(places.pools_in(folder, given, "hdf5"))[places.ITSELF], name[:-3]
    return None


def _output_options(given: Namespace, path: str) -> dict[str, Any]:
    extension = ".h5" if _is_dataset_on_s3(path) else os.path.splitext(os.path.normpath(path))[1].lower()
    if not _is_dataset_on_s3(path) and by_extension(path) and is_s3(path):
        raise ValueError(f"{path} is a URL, and only Zarr is written to S3")
    if extension not in _HDF5 and (given.compression or given.level is not None):
        raise ValueError(f"--compression and --level are for HDF5 targets, not {extension}")
    if extension not in (*_HDF5, ".zarr") and given.chunks is not None:
        raise ValueError(f"--chunks is for HDF5 and Zarr targets, not {extension}")
    if given.levels is not None and not _is_pyramid(path):
        raise ValueError("--levels is for a target that ends in .ome.zarr")
    options = {"chunks": given.chunks, "dtype": given.dtype, "compression_opts": given.level}
    options |= {"compression": given.compression, "resume": given.resume or None}
    chosen = {name: value for name, value in options.items() if value is not None}
    return chosen | ({"compression": None} if given.compression == "none" else {})


def _prepare(target: Blobs, key: str | None, overwrite: bool) -> None:
    """A missing folder is made, so that a copy can begin a store or a pool."""
    path = target.url
    if isinstance(target, S3Blobs):
        check_prefix(target, overwrite)
        return
    if key and places.is_hdf5(path):  # FILE::KEY looks as if it would add to the file.
        with metadata.located(File(path), "/") as (_, root, _):
            names = dataset_names(root)
        if len(names) > 1 or not all(f"/{name}".endswith(f"/{key.strip('/')}") for name in names):
            raise ValueError(f"{path} holds other data, and a target is always a whole file; name a new one")
    make_folders(os.path.dirname(os.path.abspath(path)), sync=True)
    check_target(path, overwrite)


@contextlib.contextmanager
def _scratch(target: str, given: Namespace) -> Iterator[Pool]:
    """Collective. A hidden pool beside the target. With --resume, a failure leaves it for the next run."""

    def claim() -> Workspace:
        space = Workspace.resumable(target) if given.resume else Workspace.create(os.path.dirname(target))
        os.makedirs(space.path, exist_ok=True)
        return space

    space, keep = Workspace.shared(group_of(), claim), given.resume
    assert space
    try:
        with places.pools_in(space.path, given, "hdf5", sync=None if given.resume else False) as pools:
            yield pools[places.ITSELF]
        keep = False
    finally:
        (space.release if keep else space.leave)()


def cleanup(given: Namespace) -> None:
    if is_s3(given.path) and not places.holds_pools(given.path, given):
        raise FileNotFoundError(f"there is no store or pool at {given.path}")
    with places.pools_in(given.path, given) as pools:
        removed = [path for pool in pools.values() for path in pool.cleanup()]
    lines = [f"removed {path}" for path in removed] or ["nothing to remove"]
    report.say(*report.as_asked(given, {"removed": removed}, lines))


class Receipt:
    """What a finished `--resume` command leaves behind, so that submitting it again is no error.

    It holds a digest of the job, and the state of the target. `cleanup` removes it as a leftover.
    """

    def __init__(self, given: Namespace, source: Expression, target: Blobs) -> None:
        """Collective."""
        self._target, self._path = target, resume_path(f"{_anchor(target)}.done") + ".lock"
        options = {name: value for name, value in vars(given).items() if name not in _INCIDENTAL}
        with source._context.collective("--resume") as job:
            graph, key = source._slot.get(), places.split_key(given.target)[1]
            inputs = [state_of(job, each) for each in operands(graph)]
            self._job = describe((inputs, outline(graph), options, key))

    def _content(self) -> bytes:
        if isinstance(self._target, S3Blobs):
            state: object = open_zarr(self._target, None).stamp()
        else:
            path = self._target.url
            with coherence.open_current(f"{path}/zarr.json" if os.path.isdir(path) else path) as file:
                state = file.signature()
        return hashlib.sha256(ascii((self._job, state)).encode()).hexdigest().encode()

    def write(self) -> None:
        with coherence.open_current(self._path, os.O_WRONLY | os.O_CREAT, through=True) as file:
            file.write(0, self._content())

    def holds(self) -> bool:
        """Whether this very job made the target, and nothing has changed that since."""
        coherence.renew_names(os.path.dirname(self._path))
        with contextlib.suppress(OSError, KeyError), coherence.open_current(self._path) as file:
            return file.read(0, 64) == self._content()
        return False
