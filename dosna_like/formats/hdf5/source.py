"""A dataset in a user's HDF5 file, and finding the one that is meant."""

from typing import Any

import h5py

from dosna_like.base.errors import DatasetNotFoundError, listing
from dosna_like.base.geometry import GEOMETRY_ATTR, Geometry, from_text
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.dimension_scales import read_geometry
from dosna_like.formats.hdf5.metadata import text_attr
from dosna_like.formats.hdf5.overlay import Overlay
from dosna_like.formats.hdf5.reader import dataset_reader
from dosna_like.formats.hdf5.virtual import VirtualSource
from dosna_like.formats.watched import FileSource
from dosna_like.io.files import File
from dosna_like.storage import Source

_DEEPEST = 16  # Virtual datasets behind each other.


class HDF5Source(FileSource):
    """The dataset at `key`, which `first` reads until the file changes. `depth` virtual ones led to it."""

    has_scales = True
    """Whether NeXus's axes and dimension scales give it a geometry, if it has none of ours."""

    def __init__(self, file: File, key: str, first: Source | None = None, depth: int = 0) -> None:
        self.key, self._depth = key, depth
        super().__init__(file, first)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_hdf5, (self.file, self.key)

    def _located(self) -> metadata.Located:
        return metadata.located(self.file, self.key)

    def parse(self) -> Source:
        with self._located() as found:
            return _reader(*found, self._depth)

    def attrs(self, only: str | None = None) -> dict[str, Any]:
        with self._located() as (_, dataset, _):
            return metadata.read_attrs(dataset, only)

    def attr(self, name: str) -> Any:
        return self.attrs(name)[name]

    def geometry(self) -> Geometry | None:
        with self._located() as (_, dataset, _):
            if text := text_attr(dataset, GEOMETRY_ATTR):
                return from_text(text, self.layout.shape)
            return read_geometry(dataset, len(self.layout.shape)) if self.has_scales else None

    def origin(self) -> str:
        return f"{super().origin()}::{self.key}"

    def stamp(self) -> str:
        return f"{super().stamp()}:{self.key}"


def _reader(file: File, dataset: Any, view: Overlay, depth: int = 0) -> Source:
    if not isinstance(dataset, h5py.Dataset):
        raise DatasetNotFoundError(f"{dataset.name!r} in {file.path} is not a dataset")
    if dataset.is_virtual:
        if depth >= _DEEPEST:
            raise OSError(f"the virtual dataset {dataset.name!r} in {file.path} is its own source")
        return VirtualSource(file.path, dataset, lambda path, key: open_dataset(File(path), key, depth + 1))
    return dataset_reader(file, dataset, view)


def open_dataset(file: File, key: str, depth: int = 0) -> HDF5Source:
    with metadata.located(file, key) as (holder, dataset, view):
        return HDF5Source(holder, dataset.name, _reader(holder, dataset, view, depth), depth)


def open_hdf5(file: File, key: str | None) -> HDF5Source:
    """The dataset at `key`. For a group, or no key, it is the NeXus default or the only dataset there."""
    key = key or "/"
    with metadata.located(file, key) as (holder, node, view):
        if not isinstance(node, h5py.Group):
            return HDF5Source(holder, node.name, _reader(holder, node, view))
        choices = dataset_names(node)
        inner = choices[0] if len(choices) == 1 else _nexus_signal(node)
    prefix = f"{key.strip('/')}/".lstrip("/")
    if inner is None:
        if not choices:
            raise DatasetNotFoundError(f"{file.path} has no dataset under {key!r}")
        raise ValueError(
            f"{file.path} has {len(choices)} datasets under {key!r} and no NeXus default; "
            f"give one as the key: {listing([prefix + choice for choice in choices], 20)}"
        )
    return open_hdf5(file, prefix + inner)


def dataset_names(group: Any) -> list[str]:
    """The datasets under a group, largest first, and then its external links."""
    sizes: dict[str, int] = {}

    def visit(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            sizes[name] = -1
        elif isinstance(link, h5py.HardLink) and isinstance(node := group[name], h5py.Dataset):
            sizes[name] = node.size or 0

    group.visititems_links(visit)
    return sorted(sizes, key=lambda name: -sizes[name])


def _nexus_signal(group: Any, depth: int = 0) -> str | None:
    """Follow `default` attributes, or else the only entry and its only NXdata, to the signal."""
    if (signal := text_attr(group, "signal")) and group.id.links.exists(signal.encode()):
        return signal
    members = {name: metadata.local_member(group, name) for name in group}
    if text_attr(group, "NX_class") == "NXdata":  # Older files mark the dataset itself.
        fields = (name for name, node in members.items() if isinstance(node, h5py.Dataset))
        return next((name for name in fields if text_attr(members[name], "signal") == "1"), None)
    groups = [name for name, node in members.items() if isinstance(node, h5py.Group)]
    names = [name for name in groups if text_attr(members[name], "NX_class") in ("NXentry", "NXdata")]
    names = [default] if (default := text_attr(group, "default")) in groups else names
    inner = _nexus_signal(members[names[0]], depth + 1) if len(names) == 1 and depth < 8 else None
    return inner and f"{names[0]}/{inner}"
