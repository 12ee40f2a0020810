"""From the paths that users type to datasets and pools."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from dosna_like import _handles
from dosna_like._formats import dosna, zarr
from dosna_like._formats.hdf5.structure import find_superblock
from dosna_like._handles import Cluster, Dataset, Pool, arguments
from dosna_like._handles.session import Context
from dosna_like._system.descriptor import Descriptor

_ARRAYS = (".h5", ".hdf5", ".lh5", ".nxs", ".npy", ".mrc")
ITSELF = "."
"""The name of a folder among its own pools."""


def split_key(text: str) -> tuple[str, str | None]:
    """FILE::KEY as its two parts. A path that exists is never split."""
    if "::" not in text or os.path.lexists(text):
        return text, None
    path, _, key = text.rpartition("::")
    return path, key or None


def open_dataset(text: str, given: Namespace) -> Dataset:
    dataset = _handles.open(*split_key(text))
    threads = None if given.threads is None else arguments.integer(given.threads, "--threads", 1)
    return Dataset(dataset._slot, Context(None, threads, given.progress))


def is_hdf5(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with Descriptor(path) as file:
        return find_superblock(file.read, file.size()) is not None


def holds_pools(path: str) -> bool:
    """Whether a path is a folder of datasets or of pools, and not itself an array."""
    if not os.path.isdir(path) or zarr.is_zarr(path) or dosna.is_dosna(path):
        return False
    extensions = {os.path.splitext(name)[1].lower() for name in os.listdir(path) if name[0] != "."}
    return not extensions & {".tif", ".tiff"} or bool(extensions & {"", ".h5"})


@contextlib.contextmanager
def pools_in(folder: str, given: Namespace, **options: Any) -> Iterator[dict[str, Pool]]:
    """Collective. A folder as a pool, and its subfolders as more, so that a store and a pool both work."""
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"there is no folder {folder}")
    with Cluster(folder, threads=given.threads, progress=given.progress, **options) as cluster:
        readable = (name for name in cluster if os.access(os.path.join(folder, name), os.R_OK | os.X_OK))
        yield {name: Pool(cluster._session, name) for name in (ITSELF, *readable)}


def other_files(folder: str, pool: Pool) -> list[str]:
    """The paths in a pool's folder that look like arrays, but are no datasets of it."""
    inside = os.path.join(folder, pool.name)
    names = {name for name in os.listdir(inside) if name.lower().endswith(_ARRAYS) and name[0] != "."}
    return [
        os.path.normpath(os.path.join(inside, name)) for name in sorted(names - {f"{n}.h5" for n in pool})
    ]


def dataset_path(folder: str, pool: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, pool, f"{name}.h5"))
