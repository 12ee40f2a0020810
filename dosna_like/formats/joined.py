"""The arrays of several files as one, along axis 0, with the attributes on which they agree."""

import bisect
import copy
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dosna_like._graph.arrays import found_layout
from dosna_like._graph.chunked import Cached, through
from dosna_like._graph.locating import Located, geometry_of, visible
from dosna_like._graph.shaping import read_converted
from dosna_like.base.errors import listing, warn
from dosna_like.base.geometry import Dimension, Geometry, dimensions, from_dimensions, joined
from dosna_like.base.grid import Array, Region, Shape
from dosna_like.formats.json_attrs import as_json
from dosna_like.storage import Source

Join: TypeAlias = Literal["stack", "rows"] | None
Named: TypeAlias = Sequence[tuple[str, Mapping[str, Any]]]
"""The name of each part, with its attributes."""


class Member(NamedTuple):
    """One file of a join."""

    name: str
    source: Source
    attrs: dict[str, Any]
    is_image: bool
    """True for a 2-D array, and for a single image of several bands."""
    squeezes: bool
    """True if its format stores a stack of one frame as that frame alone."""

    @property
    def shape(self) -> Shape:
        return self.source.layout.shape


class JoinedSource(Source, Cached, Located):
    """A member that has one axis fewer than the result is one row of it."""

    def __init__(self, members: Sequence[Member], join: Join) -> None:
        self._parts = [member.source for member in members]
        filled = [member for member in members if member.source.layout.nbytes] or members[:1]
        stacked = join == "stack" if join else _are_images(members)
        model = max(filled, key=lambda member: len(member.shape))
        if not stacked and not model.shape:
            raise ValueError(f"{model.name} holds a scalar, which has no rows; pass join='stack'")
        first, row = model.source.layout, model.shape[0 if stacked else 1 :]
        counts = [_row_count(member, model, row, stacked) for member in members]
        self._starts = list(itertools.accumulate(counts, initial=0))
        shape, chunks = (self._starts[-1], *row), (1,) * stacked + first.chunks
        self.decodes = any(part.decodes for part in self._parts)
        self.fetches = any(part.fetches for part in self._parts)
        self.layout = found_layout(
            model.name, shape, first.dtype, chunks, first.fillvalue, first.compression, first.compression_opts
        )
        named = [(member.name, visible(member.attrs)) for member in filled]
        _check_units(named)
        self._attrs = shared_attrs(named)

    def _pieces(self, region: Region) -> Iterator[tuple[Source, Region, int | slice]]:
        """Each member that a region touches, the region in it, and the place of that in the result."""
        start, stop, starts = region[0].start, region[0].stop, self._starts
        for number in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            part, first = self._parts[number], starts[number]
            low, high = max(start, first), min(stop, starts[number + 1])
            if len(part.layout.shape) < len(region):
                yield part, region[1:], low - start
            elif low < high:
                yield part, (slice(low - first, high - first), *region[1:]), slice(low - start, high - start)

    def read_into(self, region: Region, out: Array) -> None:
        for part, own, place in self._pieces(region):
            read_converted(through(part, self.cache), own, out[place, ...])

    def read_ahead(self, region: Region) -> None:
        for part, own, _ in self._pieces(region):
            part.read_ahead(own)

    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._attrs)

    def geometry(self) -> Geometry | None:
        ndim, parts = len(self.layout.shape), []
        if geometry_of(self._parts[0]) is None:
            return None
        for (start, stop), part in zip(itertools.pairwise(self._starts), self._parts, strict=True):
            own = dimensions(geometry_of(part), len(part.layout.shape))
            parts.append((range(start, stop), [Dimension()] * (ndim - len(own)) + own))
        return from_dimensions(joined(parts, 0, self._starts[-1]))

    def origin(self) -> str:
        return self._combined([part.origin() for part in self._parts])

    def stamp(self) -> str | None:
        return self._combined([part.stamp() for part in self._parts]) or None

    def _combined(self, texts: Sequence[str | None]) -> str:
        return hashlib.sha256(ascii((texts, self._starts)).encode()).hexdigest() if all(texts) else ""


def _are_images(members: Sequence[Member]) -> bool:
    """The first file decides among files of one shape: tifffile stores three frames as a colour image."""
    if len({member.shape for member in members}) == 1:
        return members[0].is_image or not members[0].shape
    return all(member.is_image for member in members) and len({len(member.shape) for member in members}) == 1


def _row_count(member: Member, model: Member, row: Shape, stacked: bool) -> int:
    dtype, wanted = member.source.layout.dtype, model.source.layout.dtype
    same_type = dtype.newbyteorder("=") == wanted.newbyteorder("=")
    has_such_rows = len(member.shape) == len(model.shape) and member.shape[1:] == model.shape[1:]
    if same_type and member.shape == row and (stacked or member.squeezes):
        return 1
    if same_type and has_such_rows and not stacked:
        return member.shape[0]
    remedy = "; pass join='rows' to join them along their first axis" if same_type and has_such_rows else ""
    raise ValueError(
        f"{member.name} holds {member.shape} {dtype}, which cannot be joined to the "
        f"{model.shape} {wanted} of {model.name}{remedy}"
    )


def shared_attrs(parts: Named) -> dict[str, Any]:
    """The attributes that all parts have, with one value. The others are named in a warning."""
    (first, model), differing = parts[0], {}
    for name, attrs in parts[1:]:
        for key in {**model, **attrs}:
            in_both = key in model and key in attrs
            if key not in differing and not (in_both and _comparable(model[key]) == _comparable(attrs[key])):
                differing[key] = name
    if differing:
        key, name = next(iter(differing.items()))
        warn(
            f"the join leaves out the attributes {listing(differing, len(differing))}, which are not the "
            f"same in all parts: {key!r} differs between {first} and {name}"
        )
    return {key: value for key, value in model.items() if key not in differing}


def _check_units(parts: Named) -> None:
    """Refuse to join numbers that are stated in different units."""
    units_of = ((name, _comparable(attrs.get("units"))) for name, attrs in parts)
    stated = [(name, units) for name, units in units_of if units not in (None, "")]
    for name, units in stated:
        if units != stated[0][1]:
            raise ValueError(
                f"{name} has the units {units!r}, which cannot be joined to the {stated[0][1]!r} of "
                f"{stated[0][0]}; open them apart, and convert one"
            )


def _comparable(value: Any) -> Any:
    """Writers differ in how they store the same text or number. In this form, NaN also equals NaN."""
    return as_json(value.item() if isinstance(value, np.ndarray) and value.size == 1 else value)
