"""The datasets of a pool as one file."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dosna_like._dataset import attributes
from dosna_like._dataset.arguments import check_name
from dosna_like._dataset.array import Dataset
from dosna_like._dataset.session import PoolBase
from dosna_like._dataset.slots import agree_on_lengths
from dosna_like._execute.exporting import export_group
from dosna_like._execute.job import Job
from dosna_like._execute.scratch import Scratch
from dosna_like.formats.export import Kept, attrs_keeper
from dosna_like.io.blobs import Blobs, is_s3, refuse_keys
from dosna_like.io.s3.objects import S3Blobs, Server, blobs_at

_ENDINGS = ".nc", ".h5", ".hdf5", ".zarr"


def export_pool(
    pool: PoolBase, path: str | os.PathLike[str], names: Iterable[str] | None, overwrite: bool
) -> None:
    """Collective. The body of `Pool.export`."""
    refuse_keys(path)
    listed = names if isinstance(names, str | None) else list(names)
    call = f"export({pool._name!r})"
    with pool._session.collective(call, pool, path, listed, overwrite, scratch=Scratch()) as job:
        target = _target(pool, os.fspath(path))
        keep, datasets = attrs_keeper(target.url) or _flat_attrs, _datasets(job, pool, listed)
        variables = {name: each._exported(job, target.url, keep) for name, each in datasets.items()}
        kept = job.group.first(lambda: keep(pool._session.store.attrs(pool._name)))
        export_group(job, variables, attributes.reported(job, kept), target, overwrite)


def _target(pool: PoolBase, path: str) -> Blobs:
    """A pool on S3 exports to its own server."""
    root = getattr(pool._session.store, "_root", None)
    target = blobs_at(path, root._server if isinstance(root, S3Blobs) and is_s3(path) else Server())
    if not (name := target.url.lower()).endswith(_ENDINGS) or name.endswith(".ome.zarr"):
        raise ValueError(f"a pool is exported to a name that ends in .nc, .h5 or .zarr, unlike {path}")
    return target


def _datasets(job: Job, pool: PoolBase, names: list[str] | str | None) -> dict[str, Dataset]:
    """Collective. Those that grow have the same length on all ranks."""
    if isinstance(names, str):
        raise TypeError(f"names must be a list, such as [{names!r}], and not one name")
    session = pool._session
    present = job.group.first(lambda: sorted(session.store.names(pool._name)))
    for name in (name for name in names or () if check_name(name, "dataset") not in present):
        raise pool._missing(name)
    chosen = present if names is None else names
    datasets = {name: Dataset(session.track(pool._name, name), session, pool) for name in chosen}
    agree_on_lengths(job.group, job.call, datasets)
    return datasets


def _flat_attrs(attrs: Mapping[str, Any]) -> Kept:
    """netCDF4, and so xarray, cannot open an HDF5 file whose attribute has several axes."""
    kept = attributes.portable(attrs)
    flat = {name: value.ravel() for name, value in kept.attrs.items() if np.ndim(value) > 1}
    why = "xarray needs arrays with one axis, so they are flattened; .zarr keeps their shape"
    return Kept(kept.attrs | flat, [*kept.lost, *flat], why) if flat else kept
