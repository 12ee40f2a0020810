"""From the paths that users type to datasets and pools."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import dosna_like as dn
from dosna_like._dataset import Cluster, Dataset, Pool, arguments
from dosna_like._dataset.session import Context
from dosna_like.formats import dosna
from dosna_like.formats.folder_store import backend_at
from dosna_like.formats.hdf5.structure import find_superblock
from dosna_like.formats.zarr.catalog import Catalog
from dosna_like.formats.zarr.groups import is_node
from dosna_like.formats.zarr.nodes import is_zarr
from dosna_like.io.blobs import Blobs, is_s3
from dosna_like.io.descriptor import Descriptor
from dosna_like.io.s3.objects import S3Blobs, Server, blobs_at

_ARRAYS = (".h5", ".hdf5", ".lh5", ".nxs", ".npy", ".mrc")
ITSELF = "."
"""The name of a folder among its own pools."""


def split_key(text: str) -> tuple[str, str | None]:
    """FILE::KEY as its two parts. A path that exists is never split."""
    if "::" not in text or os.path.lexists(text):
        return text, None
    path, _, key = text.rpartition("::")
    return path, key or None


def server_options(path: str, given: Namespace) -> dict[str, Any]:
    """A command may name both a URL and a file, and these are for the URL."""
    return {"endpoint_url": given.endpoint_url, "anonymous": given.anonymous} if is_s3(path) else {}


def blobs_of(path: str, given: Namespace) -> Blobs:
    return blobs_at(path, Server(**server_options(path, given)))


def open_dataset(text: str, given: Namespace) -> Dataset:
    dataset = dn.open(*split_key(text), **server_options(text, given))
    threads = None if given.threads is None else arguments.integer(given.threads, "--threads", 1)
    return Dataset(dataset._slot, Context(None, threads, given.progress))


def is_hdf5(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with Descriptor(path) as file:
        return find_superblock(file.read, file.size()) is not None


def holds_pools(path: str, given: Namespace) -> bool:
    """Whether a path is a folder of datasets or of pools, and not itself an array."""
    if is_s3(path) and isinstance(root := blobs_of(path, given), S3Blobs):
        inner = (root.at(entry[:-1]) for entry in root.entries() if entry[-1] == "/")
        return Catalog(root).exists() or (not is_node(root) and any(Catalog(each).exists() for each in inner))
    if not os.path.isdir(path) or is_zarr(path) or dosna.is_dosna(path):
        return False
    extensions = {os.path.splitext(name)[1].lower() for name in os.listdir(path) if name[0] != "."}
    return not extensions & {".tif", ".tiff"} or bool(extensions & {"", ".h5"})


def cluster_at(place: str, given: Namespace, **options: Any) -> Cluster:
    """Collective."""
    options |= server_options(place, given)
    return Cluster(place, threads=given.threads, progress=given.progress, **options)


@contextlib.contextmanager
def pools_in(folder: str, given: Namespace, backend: str = "", **options: Any) -> Iterator[dict[str, Pool]]:
    """Collective. A folder as a pool, and its subfolders as more, so that a store and a pool both work."""
    if not is_s3(folder) and not os.path.isdir(folder):
        raise FileNotFoundError(f"there is no folder {folder}")
    backend = backend or ("zarr" if is_s3(folder) else backend_at(folder))
    with cluster_at(folder, given, backend=backend, **options) as cluster:
        names = [ITSELF, *cluster]
        if isinstance(root := blobs_of(folder, given), S3Blobs):
            names = names if Catalog(root).exists() else names[1:]
        else:
            names = [name for name in names if os.access(os.path.join(folder, name), os.R_OK | os.X_OK)]
        yield {name: Pool(cluster._session, name) for name in names}


def other_files(folder: str, pool: Pool) -> list[str]:
    """The paths in a pool's folder that look like arrays, but are no datasets of it."""
    inside = os.path.join(folder, pool.name)
    found = () if is_s3(folder) else os.listdir(inside)
    names = {name for name in found if name.lower().endswith(_ARRAYS) and name[0] != "."}
    own = {os.path.basename(dataset_path(folder, pool, name)) for name in pool}
    return [os.path.normpath(os.path.join(inside, name)) for name in sorted(names - own)]


def dataset_path(folder: str, pool: Pool, name: str) -> str:
    inner = os.path.normpath(os.path.join(pool.name, name + getattr(pool._session.store, "suffix", "")))
    return f"{folder.rstrip('/')}/{inner}" if is_s3(folder) else os.path.normpath(os.path.join(folder, inner))
