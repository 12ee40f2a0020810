"""The datasets of a pool as one file."""

import os
from collections.abc import Iterable

from dosna_like._dataset import attributes
from dosna_like._dataset.arguments import check_name
from dosna_like._dataset.session import PoolBase
from dosna_like._execute.exporting import Variable, export_group
from dosna_like._execute.scratch import Scratch
from dosna_like.formats.export import attrs_keeper, netcdf_attrs
from dosna_like.io.blobs import refuse_keys
from dosna_like.io.s3.objects import Server, blobs_at

_ENDINGS = ".nc", ".h5", ".hdf5", ".zarr"


def export_pool(
    pool: PoolBase, path: str | os.PathLike[str], names: Iterable[str] | None, overwrite: bool
) -> None:
    """Collective. The body of `Pool.export`."""
    refuse_keys(path)
    session, listed = pool._session, names if names is None or isinstance(names, str) else list(names)
    with session.collective(f"export({pool._name!r})", path, listed, overwrite, scratch=Scratch()) as job:
        target = blobs_at(os.fspath(path), Server())
        if not target.url.lower().endswith(_ENDINGS) or target.url.lower().endswith(".ome.zarr"):
            raise ValueError(
                f"a pool is exported to a name that ends in .nc, .h5 or .zarr, unlike {target.url}"
            )
        if isinstance(listed, str):
            raise TypeError(f"names must be a list, such as [{listed!r}], not one name")
        if listed is None:
            listed = job.group.first(lambda: sorted(session.store.names(pool._name)))
        keep, variables = attrs_keeper(target.url) or netcdf_attrs, {}
        for name in dict.fromkeys(listed):
            pool._check_dataset(check_name(name, "dataset"))
            source = session.track(pool._name, name).get()
            variables[name] = Variable(
                source, attributes.carried(job, source, keep), attributes.carried_geometry(job, source)
            )
        export_group(job, variables, {}, target, overwrite)
