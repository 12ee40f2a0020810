"""Tables in HDF5 files: plain groups, compound datasets, LH5 and larcv3."""

import fnmatch
import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np

from dosna_like._base.errors import DatasetNotFoundError
from dosna_like._base.grid import Array
from dosna_like._table.columns import Column, Extents, Field, Grain, Nested, Part, Plain, Reading, Unreadable
from dosna_like._table.contents import FileBytes, common_length
from dosna_like._table.parts import StoredColumns
from dosna_like._table.ragged import Rows
from dosna_like.formats import paths
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.hierarchy import Hierarchy
from dosna_like.io.files import File
from dosna_like.storage import Source

ENDS, VALUES = "cumulative_length", "flattened_data"
GROUP = "group"

_DEEPEST = 32
_Groups = dict[str, frozenset[str]]
"""The members of each nested table, by key."""
_LARCV = (
    ("extents", "voxel_extents", "voxels"),
    ("extents", "projection_extents", "cluster_extents", "voxels"),
    ("extents", "particles"),
)
"""The datasets of sparse tensors, clusters and particles. Each points into the next."""


class _Schema(NamedTuple):
    """What the tables with the same members share."""

    columns: Mapping[str, Column]
    names: list[str]
    counted: str
    """The key of an array with an entry for each row."""
    groups: _Groups


class FilePart(StoredColumns):
    """The table under one group. Keys count from that group."""

    file: File

    def __init__(self, hierarchy: Hierarchy, group: str, schema: _Schema, length: int) -> None:
        self._hierarchy, self.group, self._schema, self._path = hierarchy, group, schema, _path(group)
        self.name = f"{hierarchy.file.path}::{group}" if self._path else hierarchy.file.path
        self.file, self.columns, self.names, self.length = (
            hierarchy.file,
            schema.columns,
            schema.names,
            length,
        )
        self._sources: dict[str, Source] = {}
        self._flags: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FilePart, (self._hierarchy, self.group, self._schema, self.length)

    def source(self, key: str) -> Source:
        if key not in self._sources:
            self._sources.setdefault(key, self._hierarchy.source(_under(self._path, key)))
        return self._sources[key]

    def holds_flags(self, key: str) -> bool:
        if key not in self._flags:
            is_whole = self.source(key).layout.dtype.kind in "iu" and not key.endswith(ENDS)
            self._flags[key] = is_whole and any("{bool}" in text for text in self._attrs(key, "datatype"))
        return self._flags[key]

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        is_constant = isinstance(self.columns.get(name), _GroupName)
        return (np.array([self.group]), np.array([len(rows)])) if is_constant else None

    def units(self, name: str) -> str:
        key = self.columns[name].values_key
        return "" if key is None else next(filter(None, reversed(list(self._attrs(key, "units")))), "")

    def _attrs(self, key: str, name: str) -> Iterator[str]:
        """An attribute of an array, and then of each ragged column of which it holds the values."""
        path = _under(self._path, key)
        yield self._hierarchy.text_attr(path, name)
        while path.endswith(f"/{VALUES}"):
            path = path.removesuffix(f"/{VALUES}")
            yield self._hierarchy.text_attr(path, name)

    def held(self) -> dict[str, Source]:
        return {self.name: FileBytes(self.file)}


@dataclass(frozen=True)
class _GroupName(Column):
    """The path of the group, in every row."""

    def length(self, part: Part) -> int:
        assert isinstance(part, FilePart)
        return part.length

    def grain(self, part: Part) -> Grain:
        return Grain(
            False, self.take(Reading(part, 1), range(0)).itemsize, max(1, min(self.length(part), 1 << 16))
        )

    def take(self, reading: Reading, rows: Rows) -> Array:
        assert isinstance(reading.part, FilePart)
        return np.array([reading.part.group]).repeat(len(rows))


def _path(group: str) -> str:
    return "".join(f"/{name}" for name in metadata.path_parts(group))


def _under(path: str, key: str) -> str:
    return f"{path}/{key}" if key else path


def is_pattern(hierarchy: Hierarchy, group: str) -> bool:
    """A name that exists is never a pattern, whatever brackets it has."""
    if not glob.has_magic(group):
        return False
    try:
        hierarchy.members(_path(group))
    except DatasetNotFoundError:
        return True
    return False


def matching_groups(hierarchy: Hierarchy, pattern: str) -> list[str]:
    """The groups and compound datasets that match, in natural order. A `*` does not match a slash."""
    found = [""]
    for part in metadata.path_parts(pattern):
        found = [
            f"{path}/{name}"
            for path in found
            for name in hierarchy.members(path) or ()
            if name == part or fnmatch.fnmatchcase(name, part)
        ]
    tables = (p for p in found if hierarchy.members(p) is not None or hierarchy.source(p).layout.dtype.names)
    return [path[1:] for path in paths.in_natural_order(tables)]


class Opener:
    """Looks through a group only if the names in it, or in its nested tables, differ from those before.

    With `named`, each table gets the column `group`.
    """

    def __init__(self, named: bool = False) -> None:
        self.named = named
        self._known: dict[tuple[str, ...] | None, _Schema] = {}

    def open(self, hierarchy: Hierarchy, group: str) -> FilePart:
        path = _path(group)
        members = hierarchy.members(path)
        schema = self._known.get(members)
        if schema and (length := _length_if_alike(hierarchy, path, schema)):
            return FilePart(hierarchy, group, schema, length)
        part = self._look_through(hierarchy, group)
        if members and part.length:  # An empty file may have been written with other types.
            self._known[members] = part._schema
        return part

    def _look_through(self, hierarchy: Hierarchy, group: str) -> FilePart:
        groups: _Groups = {}
        with metadata.located(hierarchy.file, group) as (holder, node, _):
            found = list(_columns(_Node(_of(holder, hierarchy), node.name, "", node, groups), "", 0))
        if self.named:
            found = [each._replace(name=f"table.{GROUP}") if each.name == GROUP else each for each in found]
        columns = {each.name: each.column for each in found} | ({GROUP: _GroupName("")} if self.named else {})
        lengths = {each.name: each.length for each in found if each.length is not None}
        counted = next((columns[name].key for name in lengths), "")
        part = FilePart(hierarchy, group, _Schema(columns, list(columns), counted, groups), 0)
        if len(columns) < len(found) + self.named:
            raise ValueError(
                f"in {part.name}, a nested column and one with a dot in its name have the same name"
            )
        if found and not lengths:
            found[0].column.length(part)  # It raises, and says why no column can be read.
        part.length = common_length(lengths, part.name)
        return part


def _length_if_alike(hierarchy: Hierarchy, path: str, schema: _Schema) -> int | None:
    try:
        for key, names in schema.groups.items():
            if key and frozenset(hierarchy.members(_under(path, key)) or ()) != names:
                return None
        return hierarchy.length(_under(path, schema.counted))
    except (FileNotFoundError, DatasetNotFoundError):
        return None


def _of(file: File, known: Hierarchy) -> Hierarchy:
    """A link may have led to another file."""
    return known if file is known.file else Hierarchy(file)


class _Node(NamedTuple):
    hierarchy: Hierarchy
    path: str
    """In that hierarchy."""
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
        raise ValueError(
            f"the groups of {at.hierarchy.file.path} nest deeper than {_DEEPEST} levels, or form a loop"
        )
    own = name or at.path.rpartition("/")[2]
    if isinstance(node, h5py.Dataset):
        if node.shape and node.dtype.names:
            yield from (
                _Found(_dotted(name, *path), Field(at.key, path), node.shape[0])
                for path in _fields(node.dtype)
            )
        elif node.shape:
            yield _Found(own, Plain(at.key), node.shape[0])
    elif not isinstance(node, h5py.Group):
        return
    elif "_encoded_" in (datatype := metadata.text_attr(node, "datatype")) or "{encoded_" in datatype:
        yield _Found(
            own, Unreadable(at.key, f"it is encoded ({datatype}); the LEGEND packages can decode it"), None
        )
    elif _has(node, ENDS, VALUES):
        yield _Found(own, _ragged(at.key, node, depth), _length(node[ENDS]))
    elif chain := next((chain for chain in _LARCV if _has(node, *chain)), None):
        yield from _larcv(at, name, chain)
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
    path, key = _path(f"{at.path}/{member}"), at.child_key(member)
    if (length := at.hierarchy.simple_length(path)) is not None:
        yield _Found(name, Plain(key), length)
        return
    if at.node.id.links.get_info(member.encode()).type == h5py.h5l.TYPE_HARD:
        yield from _columns(_Node(at.hierarchy, path, key, at.node[member], at.groups), name, depth)
        return
    try:
        with metadata.located(at.hierarchy.file, path) as (holder, node, _):
            yield from _columns(
                _Node(_of(holder, at.hierarchy), node.name, key, node, at.groups), name, depth
            )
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


def _ragged(key: str, node: Any, depth: int) -> Column:
    if isinstance(node, h5py.Dataset):
        return Plain(key)
    if depth > _DEEPEST or not isinstance(node, h5py.Group) or not _has(node, ENDS, VALUES):
        return Unreadable(key, "it is no LH5 array")
    values = _ragged(f"{key}/{VALUES}".lstrip("/"), node.get(VALUES), depth + 1)
    return Nested(f"{key}/{ENDS}".lstrip("/"), values)


def _larcv(at: _Node, name: str, chain: tuple[str, ...]) -> Iterator[_Found]:
    *levels, records = chain
    fields = [(levels, records, path) for path in _fields(at.node[records].dtype)]
    if _has(at.node, "image_meta"):  # It has a row for each projection.
        fields.append((levels[:1], "image_meta", ("number_of_voxels",)))
    for outer, key, path in fields:
        column: Column = Field(at.child_key(key), path)
        for level in reversed(outer):
            column = Extents(at.child_key(level), column)
        yield _Found(_dotted(name, *path), column, _length(at.node["extents"]))
