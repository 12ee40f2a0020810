"""Chunked arrays that index like NumPy, live in plain HDF5 or Zarr, and are computed on by MPI ranks.

A call marked *collective* is made by every rank of the communicator, in the same order; all get the
same result or the same error. Any rank or thread may make any other call at any time.
"""

import importlib
from typing import TYPE_CHECKING

from dosna_like import storage as storage
from dosna_like._comm.guard import guard_job as _guard_job
from dosna_like._comm.helpers import (
    MpiTimer,
    mpi_barrier,
    mpi_comm,
    mpi_is_root,
    mpi_rank,
    mpi_root,
    mpi_size,
    pprint,
)
from dosna_like.base.errors import (
    AlreadyExistsError,
    CollectiveError,
    CorruptDataError,
    DatasetNotFoundError,
    DataWarning,
    Error,
    PoolNotFoundError,
    ReadOnlyError,
)
from dosna_like.base.geometry import Geometry

if TYPE_CHECKING:
    from dosna_like._dataset import Cluster, Dataset, Expression, Pool, asdataset, compute, open
    from dosna_like._loader import Batch, Loader
    from dosna_like._table import Ragged, Table, TableWriter, patches
else:

    def __getattr__(name):
        """The layers are loaded when they are first used, each after those that it needs."""
        for layer in ("_dataset", "_table", "_loader") if name in __all__ else ():
            if found := getattr(importlib.import_module(f"{__name__}.{layer}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "2.0.0"

__all__ = [
    "AlreadyExistsError",
    "Batch",
    "Cluster",
    "CollectiveError",
    "CorruptDataError",
    "DataWarning",
    "Dataset",
    "DatasetNotFoundError",
    "Error",
    "Expression",
    "Geometry",
    "Loader",
    "MpiTimer",
    "Pool",
    "PoolNotFoundError",
    "Ragged",
    "ReadOnlyError",
    "Table",
    "TableWriter",
    "asdataset",
    "compute",
    "mpi_barrier",
    "mpi_comm",
    "mpi_is_root",
    "mpi_rank",
    "mpi_root",
    "mpi_size",
    "open",
    "patches",
    "pprint",
]

_guard_job()
