"""`copy`, `filter` and `cleanup`: the commands that write."""

import contextlib
import functools
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dosna_like import ndimage
from dosna_like._base.errors import escaped
from dosna_like._base.geometry import dimensions
from dosna_like._base.grid import Array
from dosna_like._cli import places, report
from dosna_like._cli.receipts import Receipt
from dosna_like._comm import group_of
from dosna_like._comm.wire import describe
from dosna_like._dataset import Expression, Pool, arguments
from dosna_like._execute.exporting import check_target
from dosna_like._execute.identity import state_of
from dosna_like._graph.derived import operands, outline
from dosna_like._graph.origins import digest
from dosna_like.formats.export import EXTENSIONS, by_extension
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.source import dataset_names
from dosna_like.formats.zarr.catalog import Catalog
from dosna_like.formats.zarr.uploading import check_prefix
from dosna_like.io import coherence
from dosna_like.io.blobs import Blobs
from dosna_like.io.files import File
from dosna_like.io.s3.objects import S3Blobs
from dosna_like.io.syncing import make_folders
from dosna_like.io.urls import is_s3
from dosna_like.io.workspace import Workspace

Operation = Callable[..., Expression]
"""Takes the source, the result's name, and `**output`."""

_SETTINGS = ("sigma", "size", "axis", "rank", "percentile", "iterations", "sampling", "mode", "cval")
"""The options of the kinds of `filter`, which are also the arguments of their functions."""
_HDF5 = (".h5", ".hdf5", ".nxs")


def copy(given: Namespace) -> None:
    transform(given, None, _changed(places.open_dataset(given.source, given), given))


def _changed(source: Expression, given: Namespace) -> Expression:
    source = source if given.index is None else source.lazy[given.index]
    if given.bin is not None:
        names = (axis.name for axis in dimensions(source.geometry, source.ndim))
        factors = (
            given.bin
            if np.ndim(given.bin)
            else [1 if name in ("t", "c", "s") else given.bin for name in names]
        )
        source = ndimage.downsample(source, factors=factors)
    if given.clip == () and given.dtype is not None and given.dtype.kind in "iu":
        within: Expression = source.map(functools.partial(_within, np.iinfo(given.dtype)), dtype=given.dtype)
        return within
    if given.clip is not None:
        if np.shape(given.clip) != (2,) or not given.clip[0] <= given.clip[1]:
            raise ValueError(
                "--clip takes a low value and a higher one, such as 0,255; or else an integer --dtype"
            )
        whole = source.dtype.kind in "iu" and all(end.is_integer() for end in given.clip)
        source = source.clip(*(map(int, given.clip) if whole else given.clip))
    return source


def _within(limits: Any, block: Array) -> Array:
    """The limits need not have exact values in the block's type."""
    low, high = block <= limits.min, block >= limits.max
    inside = np.where(low | high, 0, block)
    if np.isnan(inside).any():
        raise ValueError(f"NaN has no value in {limits.dtype}")
    return np.select(
        [low, high], np.array([limits.min, limits.max], limits.dtype), inside.astype(limits.dtype)
    )


def filtered(given: Namespace) -> None:
    function = getattr(ndimage, given.function)
    settings = {name: getattr(given, name) for name in _SETTINGS if name in given}
    transform(
        given,
        lambda source, name, **output: function(source, name, **settings, **output),
        places.open_dataset(given.source, given),
    )


def transform(
    given: Namespace, operation: Operation | None, source: Expression, method: str = "mean"
) -> None:
    """Write the target. `method` makes the levels of a pyramid."""
    started = time.perf_counter()
    path, key = places.split_key(given.target)
    target, server = places.blobs_of(path, given), places.server_options(path, given)
    output, anchor = _output_options(given, path), _anchor(target)
    receipt = Receipt(target, anchor, _job(given, source, output, key)) if given.resume else None
    if receipt and group_of().first(receipt.holds):
        report.say(f"{escaped(given.target)} is done already: this command made it, from the same input")
        return
    group_of().first(lambda: _prepare(target, key, given.overwrite))
    how = {"overwrite": given.overwrite, "levels": given.levels, "method": method, **server}
    with contextlib.ExitStack() as stack:
        if found := _in_a_pool(stack, target, key, given):
            output |= {"pool": found[0], "overwrite": given.overwrite}
            source = (operation or Expression.copy)(source, found[1], **output)
        else:
            if operation or output:
                scratch = stack.enter_context(_scratch(anchor, given.resume))
                pools = stack.enter_context(
                    places.pools_in(scratch, given, sync=None if given.resume else False)
                )
                output |= {"pool": pools[places.ITSELF], "overwrite": True}
                source = (operation or Expression.copy)(source, "result", **output)
            source.export(path, key or "data", **how)
        made = report.summary(source)
    if receipt:
        group_of().first(receipt.write)
    report.say(f"wrote {escaped(given.target)}: {made}, in {time.perf_counter() - started:.1f} s")


def _anchor(target: Blobs) -> str:
    """The path beside which unfinished work is kept."""
    if isinstance(target, S3Blobs):
        return os.path.join(
            os.path.abspath(os.environ.get("DOSNA_LIKE_SCRATCH", ".")), digest(target.origin())
        )
    return target.url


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
        return stack.enter_context(places.pools_in(folder, given))[places.ITSELF], name[:-3]
    return None


def _job(given: Namespace, source: Expression, output: dict[str, Any], key: str | None) -> str:
    """All that the result depends on. Collective."""
    settings = {
        name: getattr(given, name, None) for name in ("kind", "levels", "threshold", "table", *_SETTINGS)
    }
    with source._context.collective("--resume") as job:
        graph = source._slot.get()
        return describe(
            ([state_of(job, each) for each in operands(graph)], outline(graph), settings, output, key)
        )


def _output_options(given: Namespace, path: str) -> dict[str, Any]:
    extension = ".h5" if _is_dataset_on_s3(path) else os.path.splitext(os.path.normpath(path))[1].lower()
    if not _is_dataset_on_s3(path) and by_extension(path) and is_s3(path):
        raise ValueError(f"{path} is a URL, and only Zarr is written to S3")
    if extension not in _HDF5 and (given.compression or given.level is not None):
        raise ValueError(f"--compression and --level are for HDF5 targets, not {extension}")
    if extension not in (*_HDF5, ".zarr") and given.chunks is not None:
        raise ValueError(f"--chunks is for HDF5 and Zarr targets, not {extension}")
    if given.levels is not None and not os.path.normpath(path).lower().endswith(".ome.zarr"):
        raise ValueError("--levels is for a target that ends in .ome.zarr")
    options = {"chunks": given.chunks, "dtype": given.dtype, "compression_opts": given.level}
    options |= {"compression": given.compression, "resume": given.resume or None}
    chosen = {name: value for name, value in options.items() if value is not None}
    return chosen | ({"compression": None} if given.compression == "none" else {})


def _prepare(target: Blobs, key: str | None, overwrite: bool) -> None:
    """A missing folder is made, so that a copy can begin a store or a pool."""
    path = target.url
    if isinstance(target, S3Blobs):
        places.check_new(
            path, check_prefix(target, True) or (_is_dataset_on_s3(path) and _is_listed(target)), overwrite
        )
        return
    if key and places.is_hdf5(path):  # FILE::KEY looks as if it would add to the file.
        with metadata.located(File(path), "/") as (_, root, _):
            names = dataset_names(root)
        if len(names) > 1 or not all(f"/{name}".endswith(f"/{key.strip('/')}") for name in names):
            raise ValueError(f"{path} holds other data, and a target is always a whole file; name a new one")
    make_folders(os.path.dirname(os.path.abspath(path)), sync=True)
    places.check_new(path, coherence.exists(path), overwrite)
    check_target(path, overwrite)


def _is_listed(dataset: S3Blobs) -> bool:
    pool = dataset.parent()
    return bool(
        pool
        and (catalog := Catalog(pool)).exists()
        and os.path.basename(dataset.url) in catalog.read().datasets
    )


@contextlib.contextmanager
def _scratch(target: str, resume: bool) -> Iterator[str]:
    """Collective. A hidden folder beside the target. With `resume`, a failure leaves it for the next run."""

    def claim() -> Workspace:
        space = Workspace.resumable(target) if resume else Workspace.create(os.path.dirname(target))
        os.makedirs(space.path, exist_ok=True)
        return space

    group, keep = group_of(), resume
    space = Workspace.shared(group, claim)
    assert space
    try:
        yield space.path
        keep = False
    finally:
        (space.release if keep else space.leave)()


def cleanup(given: Namespace) -> None:
    if is_s3(given.path) and not places.holds_pools(given.path, given):
        raise FileNotFoundError(f"there is no store or pool at {given.path}")
    with places.pools_in(given.path, given, places.backend_of(given.path)) as pools:
        removed = [path for pool in pools.values() for path in pool.cleanup()]
    text = "\n".join(f"removed {escaped(path)}" for path in removed) or "nothing to remove"
    report.say(report.json_text({"removed": removed}) if given.json else text)
