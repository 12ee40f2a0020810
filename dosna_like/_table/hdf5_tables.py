"""Tables in HDF5 files: plain groups, compound datasets, LH5 and larcv3."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from dosna_like._errors import DatasetNotFoundError
from dosna_like._formats.hdf5 import metadata
from dosna_like._formats.hdf5.source import HDF5Source
from dosna_like._grid import Array, Region
from dosna_like._system.files import File
from dosna_like._table.columns import Column, Extents, Field, Nested, Part, Plain, Unreadable
from dosna_like._table.contents import common_length
from dosna_like.storage import Layout, Source

ENDS, VALUES = "cumulative_length", "flattened_data"

_DEEPEST = 32
_Groups = dict[str, frozenset[str]]
"""The members of each nested table, by key."""


class FilePart(Part):
    """The table under one group. Keys count from that group."""

    def __init__(self, file: File, group: str, columns: dict[str, Column], length: int) -> None:
        self.name = file.path if group.strip("/") == "" else f"{file.path}::{group}"
        self.columns, self.length = columns, length
        self.file: File = file
        self._group = group
        self._sources: dict[str, Source] = {}
        self._flags: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return FilePart, (self.file, self._group, self.columns, self.length)

    def source(self, key: str) -> Source:
        if key not in self._sources:
            with metadata.located(self.file, f"{self._group}/{key}") as found:
                source = HDF5Source(*found)
                if source.layout.dtype.kind in "iu" and _is_marked_bool(found[1]):
                    self._flags.add(key)
                self._sources.setdefault(key, source)
        return self._sources[key]

    def held(self) -> dict[str, Source]:
        return {self.name: _Bytes(self.file)}

    def holds_flags(self, key: str) -> bool:
        self.source(key)
        return key in self._flags


class _Bytes(Source):
    """A whole file as it was opened, for comparing the copies that hosts have of it."""

    def __init__(self, file: File) -> None:
        self._file, size = file, file.marks.signature[0]
        self.layout = Layout((size,), np.dtype(np.uint8), (size,), np.uint8(0))

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = np.frombuffer(self._file.open().read(region[0].start, len(out)), np.uint8)

    def origin(self) -> str:
        return self._file.origin

    def stamp(self) -> str:
        return str(self._file.signature())


def _is_marked_bool(node: Any) -> bool:
    """The values of a ragged column may leave that to the group above."""
    if "{bool}" in metadata.text_attr(node, "datatype"):
        return not node.name.endswith(f"/{ENDS}")
    return node.name.endswith(f"/{VALUES}") and _is_marked_bool(node.parent)


class Opener:
    """Looks through a group only if the names in it, or in its nested tables, differ from those before."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[dict[str, Column], str, _Groups]] = {}

    def open(self, file: File, group: str) -> FilePart:
        with metadata.located(file, group) as (holder, node, _):
            members = frozenset(node) if isinstance(node, h5py.Group) else (node.name, node.dtype.names)
            if members in self._known and _has_groups(node, self._known[members][2]):
                columns, key, _ = self._known[members]
                counted = node.get(key) if key else node
                if isinstance(counted, h5py.Dataset) and counted.shape and counted.shape[0]:
                    return FilePart(file, group, columns, counted.shape[0])
            groups: _Groups = {}
            found = list(_columns(_Node(holder, node.name, "", node, groups), "", 0))
        part = FilePart(file, group, {each.name: each.column for each in found}, 0)
        if len(part.columns) < len(found):
            raise ValueError(
                f"in {part.name}, a nested column and one with a dot in its name have the same name"
            )
        counted = {each.name: each.length for each in found if each.length is not None}
        if found and not counted:
            found[0].column.length(part)  # It raises, and says why no column can be read.
        part.length = common_length(counted, part.name)
        if part.length:  # An empty file may have been written with other types.
            self._known[members] = part.columns, part.columns[next(iter(counted))].key, groups
        return part


def _has_groups(node: Any, groups: _Groups) -> bool:
    inner = ((node.get(key), names) for key, names in groups.items() if key)
    return all(isinstance(group, h5py.Group) and frozenset(group) == names for group, names in inner)


class _Node(NamedTuple):
    file: File
    path: str
    """In `file`."""
    key: str
    """From the table's group."""
    node: Any
    groups: _Groups
    """Filled in as they are met."""

    def child_key(self, name: str) -> str:
        return f"{self.key}/{name}".lstrip("/")


class _Found(NamedTuple):
    name: str
    column: Column
    length: int | None


def _columns(at: _Node, name: str, depth: int) -> Iterator[_Found]:
    node = at.node
    if depth > _DEEPEST:
        raise ValueError(f"the groups of {at.file.path} nest deeper than {_DEEPEST} levels, or form a loop")
    datatype, own = metadata.text_attr(node, "datatype"), name or at.path.rpartition("/")[2]
    if isinstance(node, h5py.Dataset):
        if node.shape and node.dtype.names:
            yield from (
                _Found(_dotted(name, *path), Field(at.key, path), node.shape[0])
                for path in _fields(node.dtype)
            )
        elif node.shape:
            yield _Found(own, _array(at.key, node), node.shape[0])
    elif not isinstance(node, h5py.Group):
        return
    elif "_encoded_" in datatype or "{encoded_" in datatype:
        yield _Found(
            own, Unreadable(at.key, f"it is encoded ({datatype}); the LEGEND packages can decode it"), None
        )
    elif _has(node, ENDS, VALUES):
        yield _Found(own, _ragged(at.key, node, depth), _length(node[ENDS]))
    elif _has(node, "extents", "voxel_extents", "voxels"):
        yield from _larcv(at, name)
    elif _has(node, ENDS):  # The oldest event maps: flat arrays that share their offsets.
        for member in _members(node, datatype):
            if member != ENDS:
                column = Nested(at.child_key(ENDS), Plain(at.child_key(member)))
                yield _Found(_dotted(name, member), column, _length(node[ENDS]))
    else:
        at.groups[at.key] = frozenset(node)
        for member in _members(node, datatype):
            yield from _member(at, member, _dotted(name, member), depth + 1)


def _member(at: _Node, member: str, name: str, depth: int) -> Iterator[_Found]:
    path, key = f"{at.path}/{member}", at.child_key(member)
    if at.node.id.links.get_info(member.encode()).type == h5py.h5l.TYPE_HARD:
        yield from _columns(_Node(at.file, path, key, at.node[member], at.groups), name, depth)
        return
    try:
        with metadata.located(at.file, path) as (holder, node, _):
            yield from _columns(_Node(holder, node.name, key, node, at.groups), name, depth)
    except (FileNotFoundError, DatasetNotFoundError):  # Using the column will name what is missing.
        yield _Found(name, Plain(key), None)


def _members(group: Any, datatype: str) -> list[str]:
    """In the order that an LH5 datatype gives, if there is one."""
    listed = datatype.partition("{")[2].rstrip("}").split(",")
    places = {name: place for place, name in enumerate(listed)}
    return sorted(group, key=lambda name: places.get(name, len(places)))


def _has(group: Any, *names: str) -> bool:
    return all(group.id.links.exists(name.encode()) for name in names)


def _length(node: Any) -> int | None:
    return node.shape[0] if getattr(node, "shape", None) else None


def _dotted(*names: str) -> str:
    return ".".join(filter(None, names))


def _fields(dtype: np.dtype[Any]) -> list[tuple[str, ...]]:
    return [(name, *rest) for name in dtype.names for rest in _fields(dtype[name])] if dtype.names else [()]


def _array(key: str, dataset: Any) -> Column:
    return Plain(key, units=metadata.text_attr(dataset, "units"))


def _ragged(key: str, node: Any, depth: int) -> Column:
    if isinstance(node, h5py.Dataset):
        return _array(key, node)
    if depth > _DEEPEST or not isinstance(node, h5py.Group) or not _has(node, ENDS, VALUES):
        return Unreadable(key, "it is no LH5 array")
    values = _ragged(f"{key}/{VALUES}".lstrip("/"), node.get(VALUES), depth + 1)
    column = Nested(f"{key}/{ENDS}".lstrip("/"), values)
    return dataclasses.replace(column, units=metadata.text_attr(node, "units") or values.units)


def _larcv(at: _Node, name: str) -> Iterator[_Found]:
    events, length = at.child_key("extents"), _length(at.node["extents"])
    for field in ("id", "value"):
        voxels = Extents(at.child_key("voxel_extents"), Field(at.child_key("voxels"), (field,)))
        yield _Found(_dotted(name, field), Extents(events, voxels), length)
    shapes = Field(at.child_key("image_meta"), ("number_of_voxels",))
    yield _Found(_dotted(name, "number_of_voxels"), Extents(events, shapes), length)
