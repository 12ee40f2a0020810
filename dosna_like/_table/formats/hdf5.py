"""Tables in HDF5 files: plain groups, compound datasets, LH5 and larcv3."""

import contextlib
import fnmatch
import functools
import glob
from collections.abc import Callable, Iterator, Sequence
from posixpath import join
from typing import Any

import numpy as np

from dosna_like._graph.arrays import ArraySource
from dosna_like._table.contents import Attrs, ReadCost, common_length
from dosna_like._table.formats import lh5, pytables, waveforms
from dosna_like._table.formats.lh5 import ENDS, VALUES
from dosna_like._table.ragged import Ragged, Rows, Values
from dosna_like._table.stored import Column, FileBytes, StoredColumns
from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError
from dosna_like.base.geometry import GEOMETRY_ATTR
from dosna_like.base.grid import Array
from dosna_like.formats import paths
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.hierarchy import Hierarchy
from dosna_like.io.files import File
from dosna_like.storage import Source

_GROUP = Column("/")
"""The path of the group, in every row. No array in a file has this key."""
_Named = tuple[str, Column]
_DEEPEST = 32
_OF_LAYOUT = {"units", "datatype", "codec", "codec_shift", "NAME", "DIMENSION_LABELS", GEOMETRY_ATTR}
"""Attributes that would be wrong for an export, or that it makes anew."""
_BROKEN_LINK = FileNotFoundError, DatasetNotFoundError
_LARCV = (
    ("extents", "voxel_extents", "voxels"),
    ("extents", "projection_extents", "cluster_extents", "voxels"),
    ("extents", "particles"),
)
"""The datasets of sparse tensors, clusters and particles. Each points into the next."""


class FilePart(StoredColumns):
    """The table under one group. Keys count from that group."""

    file: File

    def __init__(self, hierarchy: Hierarchy, group: str, schema: "_Schema", length: int) -> None:
        self._hierarchy, self._group, self._schema, self._path = hierarchy, group, schema, absolute(group)
        self.file, self.name = hierarchy.file, _place(hierarchy, group)
        self.columns, self.names, self.length = schema.columns, schema.names, length
        self._sources: dict[str, Source] = {}
        self._flags: dict[Column, bool] = {}
        self._encodings: dict[str, waveforms.Encoding] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FilePart, (self._hierarchy, self._group, self._schema, self.length)

    def source(self, key: str) -> Source:
        if key not in self._sources:
            if key == _GROUP.key:
                self._sources[key] = ArraySource(np.broadcast_to(self._group, self.length), (1 << 16,))
            else:
                self._sources.setdefault(key, self._hierarchy.source(_under(self._path, key)))
        return self._sources[key]

    def _is_of_pytables(self, path: str) -> bool:
        return self._hierarchy.text_attr(path, "CLASS") in pytables.KINDS

    def holds_flags(self, column: Column) -> bool:
        if column not in self._flags:
            key, path = column.key, _under(self._path, column.key)
            kind = "" if key.endswith(ENDS) else self.source(key).layout.dtype.kind
            in_lh5 = kind in ("i", "u") and any("{bool}" in text for text in self._texts(key, "datatype"))
            in_pytables = kind in ("u", "V") and self._is_of_pytables(path)
            self._flags[column] = in_lh5 or (
                in_pytables and pytables.holds_flags(self.file, path, column.field)
            )
        return self._flags[column]

    def decoded(self, column: Column, encoded: Ragged, read: Callable[[str], Array]) -> Values:
        """The tables of one layout may each have another encoding."""
        key, count = join(column.encoded, waveforms.SIZES), len(encoded)
        if (size := self._common_size(column)) is None:
            return self._encoding(column.encoded).decoded(encoded, read(key).astype(np.int64))
        samples: Array = self._encoding(column.encoded).decoded(encoded, np.full(count, size)).values
        return samples.reshape(count, size)

    def _common_size(self, column: Column) -> int | None:
        """The samples in each row of an encoded column, unless its rows differ."""
        sizes = self.source(join(column.encoded, waveforms.SIZES))
        if sizes.layout.shape not in ((), (self.length,)):
            raise CorruptDataError(f"in {self.name}, {column.encoded} has not one size for each row")
        return None if sizes.layout.shape else int(sizes.peek(()))

    def _encoding(self, key: str) -> waveforms.Encoding:
        if key not in self._encodings:
            text = functools.partial(self._hierarchy.text_attr, _under(self._path, key))
            place, shift = f"{key!r} of {self.name}", int(float(text("codec_shift") or 0))
            self._encodings[key] = waveforms.Encoding(place, text("codec"), shift)
        return self._encodings[key]

    def column_cost(self, column: Column) -> ReadCost:
        cost = super().column_cost(column)
        if not column.encoded:
            return cost
        samples = self._common_size(column) or 2 * cost.row_bytes  # Most take about half a byte, or more.
        return cost._replace(row_bytes=cost.row_bytes + samples * waveforms.SAMPLE.itemsize)

    def runs(self, name: str, rows: Rows) -> tuple[Array, Array] | None:
        return (np.array([self._group]), np.array([len(rows)])) if self.columns.get(name) == _GROUP else None

    def units(self, name: str) -> str:
        key = self.columns[name].values_key
        found = [] if key is None or key == _GROUP.key else list(self._texts(key, "units"))
        return next(filter(None, reversed(found)), "")

    def attrs(self, path: str) -> Attrs:
        column, found = self.columns.get(path), Attrs()
        key = column.values_key if column else path.replace(".", "/")
        with contextlib.suppress(*_BROKEN_LINK):  # A name may have a dot of its own.
            for each in [] if key is None or key == _GROUP.key else self._levels(key):
                with metadata.located(self.file, each) as (_, node, _):
                    found |= metadata.read_attrs(node)
        element = lh5.element_of(found)
        own = (key for key in found if key not in _OF_LAYOUT and not pytables.OWN_ATTRS.fullmatch(key))
        kept = {key: found[key] for key in own}
        return kept | ({"datatype": found["datatype"]} if element and column else {})

    def _texts(self, key: str, name: str) -> Iterator[str]:
        return (self._hierarchy.text_attr(path, name) for path in self._levels(key))

    def _levels(self, key: str) -> Iterator[str]:
        """The path of an array, and then of each ragged or encoded column whose values it holds."""
        yield (path := _under(self._path, key))
        while path.endswith((f"/{VALUES}", f"/{waveforms.DATA}")):
            yield (path := path.rpartition("/")[0])

    def dependencies(self) -> Iterator[tuple[str, object]]:
        yield self.name, FileBytes(self.file)


def absolute(group: str) -> str:
    """The path by which a hierarchy knows a group."""
    return "".join(f"/{name}" for name in metadata.path_parts(group))


def _under(path: str, key: str) -> str:
    return f"{path}/{key.removeprefix('./')}" if key not in ("", ".") else path


def _place(hierarchy: Hierarchy, group: str) -> str:
    return f"{hierarchy.file.path}::{group}" if group.strip("/.") else hierarchy.file.path


def is_pattern(hierarchy: Hierarchy, group: str) -> bool:
    """A name that exists is never a pattern, whatever brackets it has."""
    try:
        if glob.has_magic(group):
            hierarchy.members(absolute(group))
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
    tables = (path for path in found if hierarchy.members(path) is not None or hierarchy.fields(path))
    return [path[1:] for path in paths.in_natural_order(tables)]


class Opener:
    """Looks through a group only if the names in it, or in its nested tables, differ from those before.

    With `named`, each table gets the column `group`.
    """

    def __init__(self, named: bool = False) -> None:
        self.named = named
        self._known: dict[tuple[str, ...] | None, _Schema] = {}

    def open(self, hierarchy: Hierarchy, group: str) -> FilePart:
        members = hierarchy.members(path := absolute(group))
        schema = self._known.get(members)
        if schema and (length := schema.length_if_alike(hierarchy, path)):
            return FilePart(hierarchy, group, schema, length)
        schema = _Schema(hierarchy, group, self.named)
        part = FilePart(hierarchy, group, schema, common_length(schema.lengths, _place(hierarchy, group)))
        if schema.names and not schema.lengths:
            part.length_of(schema.columns[schema.names[0]])  # It raises, and says why no column can be read.
        if members and part.length:  # An empty file may have been written with other types.
            self._known[members] = schema
        return part


class _Schema:
    """The columns under one group, which the tables with the same members share."""

    def __init__(self, hierarchy: Hierarchy, group: str, named: bool) -> None:
        self._hierarchy, self._path = hierarchy, absolute(group)
        self._nested: dict[str, frozenset[str]] = {}
        """The members of each nested table, by key."""
        self.columns: dict[str, Column] = {}
        self.lengths: dict[str, int] = {}
        """Of those columns in this group that can be read."""
        for name, column in self._columns("", "", 0):
            name = name or self._own_name()
            name = "table.group" if named and name == "group" else name
            if name in self.columns:
                raise ValueError(
                    f"in {_place(hierarchy, group)}, a nested column and one with a dot in its name have "
                    "the same name"
                )
            self.columns[name] = column
            with contextlib.suppress(*_BROKEN_LINK):
                if not column.refusal and (length := hierarchy.length(self._at(column.key))) is not None:
                    self.lengths[name] = length
        self.columns |= {"group": _GROUP} if named else {}
        self.names = list(self.columns)

    def length_if_alike(self, hierarchy: Hierarchy, path: str) -> int | None:
        """The rows of another group with the same members, if its nested tables have the same too."""
        with contextlib.suppress(*_BROKEN_LINK):
            if all(set(hierarchy.members(f"{path}/{key}") or ()) == own for key, own in self._nested.items()):
                return hierarchy.length(_under(path, self.columns[next(iter(self.lengths))].key))
        return None

    def _at(self, key: str) -> str:
        return _under(self._path, key)

    def _own_name(self) -> str:
        """For a group that is itself the only column."""
        with metadata.located(self._hierarchy.file, self._path) as (_, node, _):
            return str(node.name).rpartition("/")[2]

    def _columns(self, key: str, name: str, depth: int) -> Iterator[_Named]:
        hierarchy, path = self._hierarchy, self._at(key)
        if depth > _DEEPEST:
            raise ValueError(
                f"the groups of {hierarchy.file.path} nest deeper than {_DEEPEST} levels, or form a loop"
            )
        try:
            members = hierarchy.members(path)
        except _BROKEN_LINK:  # Using the column will name what is missing.
            yield name, Column(key)
            return
        holder = path.rpartition("/")[0] if members is None and not key else path
        if (members is not None or not key) and hierarchy.text_attr(holder, "pandas_type"):
            raise ValueError(
                f"pandas wrote {_place(hierarchy, holder[1:])}, in a layout that needs unpickling; "
                "use dn.Table(pandas.read_hdf(...)) if you trust the file"
            )
        if members is None:
            if hierarchy.length(path) is None:
                return
            if hierarchy.text_attr(path, "PSEUDOATOM"):
                refusal = "PyTables has packed Python's objects into it; read it with that"
                yield name, Column(key, refusal=refusal)
            else:
                for field in hierarchy.fields(path) or [()]:
                    yield _dotted(name, *field), Column(key, field)
        elif (datatype := hierarchy.text_attr(path, "datatype")).startswith("view{"):
            raise ValueError(
                f"{_place(hierarchy, path[1:])} is an LH5 view; open its 'data', and select its 'entries'"
            )
        elif waveforms.DATA in members and waveforms.SIZES in members:
            yield name, self._ragged(join(key, waveforms.DATA), depth)._replace(encoded=key or ".")
        elif ENDS in members and VALUES in members:
            yield name, self._ragged(key, depth)
        elif chain := next((chain for chain in _LARCV if set(chain) <= set(members)), None):
            yield from self._larcv(key, name, chain, "image_meta" in members)
        elif ENDS in members:  # The oldest event maps: flat arrays that share their offsets.
            for member in _in_order(members, datatype):
                if member != ENDS:
                    yield _dotted(name, member), Column(join(key, ENDS), values=Column(join(key, member)))
        else:
            self._nested |= {key: frozenset(members)} if key else {}
            for member in _in_order(
                [x for x in members if not x.startswith("_i_") or x[3:] not in members], datatype
            ):
                yield from self._columns(join(key, member), _dotted(name, member), depth + 1)

    def _ragged(self, key: str, depth: int) -> Column:
        with contextlib.suppress(*_BROKEN_LINK):
            if (members := self._hierarchy.members(self._at(key))) is None:
                return Column(key)
            if depth <= _DEEPEST and ENDS in members and VALUES in members:
                return Column(join(key, ENDS), values=self._ragged(join(key, VALUES), depth + 1))
        return Column(key, refusal="it is no LH5 array")

    def _larcv(self, key: str, name: str, chain: Sequence[str], has_meta: bool) -> Iterator[_Named]:
        *levels, records = (join(key, member) for member in chain)
        fields = self._hierarchy.fields(self._at(records)) or [()]
        found = [(levels, Column(records, field)) for field in fields]
        if has_meta:  # It has a row for each projection.
            found.append((levels[:1], Column(join(key, "image_meta"), ("number_of_voxels",))))
        for outer, column in found:
            field = column.field
            for level in reversed(outer):
                column = Column(level, values=column, extents=True)
            yield _dotted(name, *field), column


def _in_order(members: Sequence[str], datatype: str) -> list[str]:
    """In the order that an LH5 datatype gives, if there is one."""
    listed = datatype.partition("{")[2].rstrip("}").split(",")
    places = {name: place for place, name in enumerate(listed)}
    return sorted(members, key=lambda name: places.get(name, len(places)))


def _dotted(*names: str) -> str:
    return ".".join(filter(None, names))
