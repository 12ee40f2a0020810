"""A dataset in a user's HDF5 file, and finding the one that is meant."""

from functools import partial
from typing import Any

import h5py

from dosna_like._graph.locating import stored_geometry
from dosna_like.base.errors import DatasetNotFoundError, listing
from dosna_like.base.geometry import (
    GEOMETRY_ATTR,
    Dimension,
    Geometry,
    from_dimensions,
    from_text,
    reconciled,
)
from dosna_like.formats import cf
from dosna_like.formats.hdf5 import dimension_scales, metadata, netcdf, nexus
from dosna_like.formats.hdf5.dimension_scales import is_bare_dimension, is_scale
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
    """Whether NeXus's axes and dimension scales count for its geometry."""
    named: tuple[File, str] | None = None
    """Where it was asked for. That may be a link in the NXdata group that has its axes."""

    def __init__(self, file: File, key: str, first: Source | None = None, depth: int = 0) -> None:
        self.key, self._depth = key, depth
        super().__init__(file, first)

    def __reduce__(self) -> tuple[Any, ...]:
        return HDF5Source, (self.file, self.key), {"named": self.named}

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
        if not self.has_scales:
            return stored_geometry(self)
        shape, axes = self.reader().layout.shape, list[Dimension]()
        with metadata.kept_open(self.file), self._located() as (_, dataset, _):
            ours = from_text(text, shape) if (text := text_attr(dataset, GEOMETRY_ATTR)) else None
            for file, key in dict.fromkeys([self.named or (self.file, self.key), (self.file, self.key)]):
                axes = axes or nexus.read_axes(file, key, shape, open_dataset)
            axes = axes or dimension_scales.read_axes(dataset, shape, partial(open_dataset, self.file))
        return reconciled(from_dimensions([*axes, *[Dimension()] * (len(shape) - len(axes))]), ours, shape)

    def origin(self) -> str:
        return f"{super().origin()}::{self.key}"

    def stamp(self) -> str:
        return f"{super().stamp()}:{self.key}"


class NetCDFSource(HDF5Source):
    """A variable of a netCDF-4 file."""

    def __init__(self, file: File, key: str, decode: bool) -> None:
        self._decode = decode
        super().__init__(file, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return NetCDFSource, (self.file, self.key, self._decode), {"named": self.named}

    def parse(self) -> Source:
        with self._located() as (file, dataset, view):
            attrs = metadata.plain_attrs(dataset)
            stored = netcdf.padded(_reader(file, dataset, view), dataset, attrs)
        return cf.decoded(stored, cf.Packing(stored.layout.dtype, attrs) if self._decode else None)

    def attrs(self, only: str | None = None) -> dict[str, Any]:
        with self._located() as (_, dataset, _):
            attrs = netcdf.without_own(metadata.plain_attrs(dataset))
            return cf.Packing(dataset.dtype, attrs).attrs(attrs) if self._decode else attrs

    def origin(self) -> str:
        return f"{super().origin()} {self._decode}"


class CorrectedSource(HDF5Source):
    """A field to which its NXdata group gives an offset or a scaling factor."""

    named: tuple[File, str]

    def __init__(self, file: File, key: str, named: tuple[File, str]) -> None:
        self.named = named
        super().__init__(file, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return CorrectedSource, (self.file, self.key, self.named)

    def observe(self) -> object:
        return super().observe(), self.named[0].signature()

    def parse(self) -> Source:
        return nexus.corrected(super().parse(), *self.named, open_dataset)

    def origin(self) -> str:
        return f"{super().origin()} as {self.named[0].origin}::{self.named[1]}"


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


def open_hdf5(file: File, key: str | None, decode: bool = False) -> HDF5Source:
    """The dataset at `key`. For a group, or no key, it is the NeXus default or the only dataset there."""
    key = key or "/"
    with metadata.kept_open(file), metadata.located(file, key) as (holder, node, view):
        if not isinstance(node, h5py.Group):
            named = file, "/" + "/".join(metadata.path_parts(key))
            for place in dict.fromkeys([named, (holder, node.name)]) if decode else ():
                if nexus.corrections(*place):
                    return CorrectedSource(holder, node.name, place)
            source = _source(holder, node, view, decode)
            source.named = named
            return source
        choices = dataset_names(node)
        inner = (
            choices[0] if len(choices) == 1 else nexus.default_signal(node) or _only_variable(node, choices)
        )
    prefix = f"{key.strip('/')}/".lstrip("/")
    if inner is None:
        if not choices:
            raise DatasetNotFoundError(f"{file.path} has no dataset under {key!r}")
        raise ValueError(
            f"{file.path} has {len(choices)} datasets under {key!r} and no NeXus default; "
            f"give one as the key: {listing([prefix + choice for choice in choices], 20)}"
        )
    if len(metadata.path_parts(prefix)) > 100:
        raise OSError(f"the links in {file.path} form a loop")
    return open_hdf5(file, prefix + inner, decode)


def _source(file: File, node: Any, view: Overlay, decode: bool) -> HDF5Source:
    if isinstance(node, h5py.Dataset) and is_bare_dimension(node):
        name = node.name.rpartition("/")[2]
        if (node := metadata.local_member(node.parent, netcdf.NOT_A_COORDINATE + name)) is None:
            raise DatasetNotFoundError(f"{name!r} is a dimension of {file.path}, and has no variable")
    if isinstance(node, h5py.Dataset) and netcdf.is_variable(node, file.path):
        return NetCDFSource(file, node.name, decode)
    return HDF5Source(file, node.name, _reader(file, node, view))


def dataset_names(group: Any) -> list[str]:
    """The datasets under a group, largest first, and then its external links. Scales count only if alone."""
    sizes, scales = dict[str, int](), dict[str, int]()

    group.id.links.visit((names := list[bytes]()).append)  # h5py garbles what a callback raises.
    for raw in names:
        if (name := raw.decode(errors="replace")).encode() != raw:
            raise ValueError(
                f"the name {raw!r} is not UTF-8; rename it with h5py, or give another as the key"
            )
        if isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
            sizes[name] = -1
        elif isinstance(link, h5py.HardLink) and isinstance(node := group[name], h5py.Dataset):
            if not is_scale(node) or node.ndim != 1:
                sizes[name.replace(netcdf.NOT_A_COORDINATE, "")] = node.size or 0
            elif not is_bare_dimension(node):
                scales[name] = node.size
    found = sizes or scales
    return sorted(found, key=lambda name: -found[name])


def _only_variable(group: Any, names: list[str]) -> str | None:
    """The one dataset that is not the bounds, the projection or the like of another."""
    members = (metadata.local_member(group, name) for name in group)
    lesser = cf.auxiliaries(metadata.plain_attrs(node) for node in members if node is not None)
    main = [name for name in names if name not in lesser]
    return main[0] if len(main) == 1 else None
