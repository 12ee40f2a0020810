"""The geometry of any source, and the attributes that repeat parts of it.

Each operation has one rule, `located`, that gives its axes from those of its inputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dosna_like._graph.derived import Derived, graph
from dosna_like.base.errors import warn
from dosna_like.base.geometry import (
    GEOMETRY_ATTR,
    Geometry,
    cropped,
    dimensions,
    fitted,
    from_dimensions,
    from_text,
    xyz_axes,
)
from dosna_like.storage import Source

SPACING = frozenset({"voxel_size", "spacing"})
POSITION = frozenset({"origin", "xorigin", "yorigin", "zorigin"})
ORDER = frozenset({"axes", "_ARRAY_DIMENSIONS", "DIMENSION_LABELS"})
COUNTS = frozenset({"images", "channels", "slices", "frames"})
"""Attributes that formats use for parts of a geometry. The counts are ImageJ's."""
EVERY_PART = SPACING | POSITION | ORDER | COUNTS
SHRINKS_ATTR = "dosna_like_shrinks"
"""Like the geometry, it is kept among a dataset's attributes, and users do not see it there."""
HISTORY_ATTR = "dosna_like_history"
"""So is this, which has the records of `history` as JSON."""
_UNREADABLE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, SyntaxError, RuntimeError)


class Located(ABC):
    """A capability of sources that know more of their geometry than our own attribute says."""

    @abstractmethod
    def geometry(self) -> Geometry | None:
        """It may raise anything for metadata that makes no sense."""


def geometry_of(source: Source) -> Geometry | None:
    return geometries(source)[0]


def geometries(source: Source) -> list[Geometry | None]:
    """Of each source of `graph(source)`."""
    found: dict[int, Geometry | None] = {}
    for node in reversed(graph(source)):
        if isinstance(node, Located) or not isinstance(node, Derived):
            found[id(node)] = _own(node)
        elif known := [geometry for each in node.inputs if (geometry := found[id(each)])]:
            axes = [dimensions(found[id(each)], len(each.layout.shape)) for each in node.inputs]
            found[id(node)] = from_dimensions(fitted(node.located(axes), node.layout.shape), known[0]._cell)
        else:
            found[id(node)] = None
    return list(reversed(found.values()))


def _own(source: Source) -> Geometry | None:
    try:
        return cropped(unchecked_geometry(source), source.layout.shape)
    except _UNREADABLE as error:
        shape = source.layout.shape
        warn(f"the axes and spacing of an array of shape {shape} cannot be read: {error!r:.200}")
        return None


def unchecked_geometry(source: Source) -> Geometry | None:
    return source.geometry() if isinstance(source, Located) else stored_geometry(source)


def stored_geometry(source: Source) -> Geometry | None:
    try:
        text = source.attr(GEOMETRY_ATTR)
    except KeyError:
        return None
    return from_text(text, source.layout.shape)


def visible(attrs: Mapping[str, Any]) -> dict[str, Any]:
    hidden = GEOMETRY_ATTR, SHRINKS_ATTR, HISTORY_ATTR
    return {name: value for name, value in attrs.items() if name not in hidden}


def stale_among(attrs: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Those of the names whose attributes do describe a geometry, and not, say, where the data came from."""
    found = (name for name in attrs if name in names and (name not in COUNTS or "ImageJ" in attrs))
    return [name for name in found if name in ORDER or not isinstance(attrs[name], str | bytes)]


def adjusted(attrs: Mapping[str, Any], stale: Collection[str], geometry: Geometry | None) -> dict[str, Any]:
    """The attributes, with the stale ones made anew from the geometry, or else left out."""
    anew: dict[str, Any] = {}
    if geometry and stale:
        _, scale, offset, *_ = zip(*xyz_axes(geometry), strict=True)
        offset = (0.0,) * 3 if geometry._cell and geometry._cell.by_start else offset
        vectors = {"voxel_size": scale, "origin": offset}
        anew = {name: np.array(vector) for name, vector in vectors.items() if None not in vector}
        if all(name and len(name) == 1 for name in geometry.names) and isinstance(attrs.get("axes"), str):
            anew["axes"] = "".join(map(str, geometry.names)).upper()
    kept = {name: value for name, value in attrs.items() if name not in stale}
    return kept | {name: anew[name] for name in stale if name in anew}
