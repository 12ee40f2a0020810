"""Where the cells of an array lie: the names, spacing, offsets and units of its axes."""

import json
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dosna_like.base.grid import Array, Shape

GEOMETRY_ATTR = "dosna_like_geometry"
"""The attribute in which a geometry is stored, as JSON. It is hidden from users."""


class Dimension(NamedTuple):
    """One axis."""

    name: str | None = None
    scale: float | None = None
    offset: float | None = None
    unit: str | None = None

    def resampled(self, start: float, step: float) -> "Dimension":
        """For cells that lie at `start`, `start + step` and so on, counted in these."""
        if self.scale is None:
            return self._replace(offset=None if start else self.offset)
        offset = None if self.offset is None else self.offset + start * self.scale
        return self._replace(scale=self.scale * step, offset=offset)

    def picked(self, cells: range | Array) -> "Dimension":
        if isinstance(cells, range):
            return self.resampled(cells.start, cells.step)
        steps = np.unique(np.diff(cells)) if len(cells) > 1 else [1]
        if len(cells) and len(steps) == 1 and steps[0]:
            return self.resampled(int(cells[0]), int(steps[0]))
        return self._replace(scale=None, offset=None)


class UnitCell(NamedTuple):
    """What only an MRC header says. It holds for as long as the axes are those of `order`, unflipped."""

    order: Sequence[str | None]
    by_start: bool
    """True if the header gave the offset in cells."""
    lengths: Sequence[float]
    angles: Sequence[float]

    @property
    def skewed(self) -> bool:
        return any(angle != 90 for angle in self.angles)


@dataclass(frozen=True, init=False)
class Geometry:
    """The axes of an array. The centre of cell `i` lies at `offset + i * scale`, in `units`.

    Each field is a tuple with an entry for each axis, and an entry that is unknown is None. Formats give a
    meaning to the names "t", "c", "z", "y" and "x", and to "s" for the samples of a colour.

        dn.Geometry("czyx", scale=(None, 2.0, 0.5, 0.5), units=(None, *["micrometer"] * 3))
    """

    names: tuple[str | None, ...]
    scale: tuple[float | None, ...]
    offset: tuple[float | None, ...]
    units: tuple[str | None, ...]
    _cell: ClassVar[UnitCell | None] = None  # No field, so that it does not count in comparisons.

    def __init__(
        self,
        names: Iterable[str | None],
        scale: Iterable[float | None] | None = None,
        offset: Iterable[float | None] | None = None,
        units: Iterable[str | None] | str | None = None,
    ) -> None:
        count = len(listed := tuple(names))
        for field, given in {"names": listed, "scale": scale, "offset": offset, "units": units}.items():
            entries = tuple(given) if np.iterable(given) and not isinstance(given, str) else (given,) * count
            if len(entries) != count:
                raise ValueError(f"{field}={given!r} has {len(entries)} entries, but there are {count} names")
            object.__setattr__(self, field, tuple(_checked(field, entry) for entry in entries))
        known = [name for name in self.names if name is not None]
        if len(set(known)) < len(known):
            raise ValueError(f"the names of the axes must differ, unlike {self.names}")

    def _identity(self) -> str:
        return repr(self)


def _checked(field: str, entry: Any) -> Any:
    if entry is None:
        return None
    if field in ("names", "units"):
        if not isinstance(entry, str):
            raise TypeError(f"each of {field} must be text or None, not {entry!r}")
        return str(entry) or None
    if not isinstance(entry, numbers.Real):
        raise TypeError(f"each entry of {field} must be a number or None, not {entry!r}")
    if not math.isfinite(entry) or (field == "scale" and not entry):
        raise ValueError(f"{entry} cannot be an axis's {field}; pass None for one that is unknown")
    return float(entry)


def dimensions(geometry: Geometry | None, ndim: int) -> list[Dimension]:
    if geometry is None:
        return [Dimension()] * ndim
    return list(map(Dimension, geometry.names, geometry.scale, geometry.offset, geometry.units))


def from_dimensions(axes: Sequence[Dimension], cell: UnitCell | None = None) -> Geometry | None:
    """None if nothing is known. A name that several axes have is no name."""
    names = [axis.name for axis in axes]
    axes = [axis._replace(name=axis.name if names.count(axis.name) == 1 else None) for axis in axes]
    if all(axis == Dimension() for axis in axes):
        return None
    geometry = Geometry(*zip(*axes, strict=True))
    if cell and tuple(cell.order) == geometry.names and not any((axis.scale or 1) < 0 for axis in axes):
        object.__setattr__(geometry, "_cell", cell)
    return geometry


def is_skewed(geometry: Geometry | None) -> bool:
    return bool(geometry and geometry._cell and geometry._cell.skewed)


def xyz_axes(geometry: Geometry) -> list[Dimension]:
    """The axes that an MRC header calls x, y and z: the last three, unless they are in a file's own order."""
    axes = dimensions(geometry, 0)[::-1][:3]
    if geometry._cell:
        return [next((axis for axis in axes if axis.name == name), Dimension()) for name in "xyz"]
    return [*axes, *[Dimension()] * 3][:3]


def agreed(axes: Sequence[Dimension], strict: bool = False) -> Dimension:
    """The entries on which those that are known agree. If `strict`, all must be known."""

    def one(entries: Sequence[Any], noise: float = 0) -> Any:
        known = [entry for entry in entries if entry is not None]
        if not known or (strict and len(known) < len(entries)):
            return None
        if isinstance(known[0], str):
            return known[0] if len(set(known)) == 1 else None
        are_close = all(math.isclose(x, known[0], rel_tol=1e-6, abs_tol=noise) for x in known)
        return known[0] if are_close else None

    if not axes:
        return Dimension()
    names, scales, offsets, units = zip(*axes, strict=True)
    if len(set(units) - {None}) > 1:
        return Dimension(one(names))
    scale = one(scales)
    return Dimension(one(names), scale, one(offsets, 1e-6 * abs(scale or 0)), one(units))


def joined(parts: Sequence[tuple[int, Sequence[Dimension]]], axis: int) -> list[Dimension]:
    """Of arrays that start at these places along `axis`. The offset stays only if they follow each other."""
    moved = [[*own[:axis], own[axis].resampled(-start, 1), *own[axis + 1 :]] for start, own in parts]
    return [agreed(axes, strict=True) for axes in zip(*moved, strict=True)]


def spaced(name: str | None, coordinates: Array, unit: str | None) -> Dimension:
    """The axis whose cells have these centres. It has a scale only if they are evenly spaced."""
    if coordinates.dtype.kind not in "iuf" or not len(coordinates) or not np.isfinite(coordinates).all():
        return Dimension(name, unit=unit)
    values = coordinates.astype(float)
    if len(values) == 1:
        return Dimension(name, None, values[0], unit)
    scale = (values[-1] - values[0]) / (len(values) - 1)
    even = scale and abs(values - values[0] - scale * np.arange(len(values))).max() <= 1e-3 * abs(scale)
    return Dimension(name, scale, values[0], unit) if even else Dimension(name, unit=unit)


def check_fits(geometry: Any, shape: Shape) -> Geometry | None:
    if not isinstance(geometry, Geometry | None):
        raise TypeError(f"geometry must be a dn.Geometry or None, not {type(geometry).__name__}")
    if geometry and len(geometry.names) != len(shape):
        raise ValueError(f"the geometry has {len(geometry.names)} axes, but the shape is {shape}")
    return geometry


def to_text(geometry: Geometry, shape: Shape, growing: bool = False) -> str:
    fields = {"shape": (None, *shape[1:]) if growing else shape, **asdict(geometry)}
    return json.dumps(fields | ({"cell": geometry._cell} if geometry._cell else {}))


def from_text(text: str | bytes, shape: Shape) -> Geometry | None:
    """None for the text of another shape: a program that did not know it has copied it to a crop."""
    fields = json.loads(text)
    if tuple(fields["shape"]) not in (shape, (None, *shape[1:])):
        return None
    geometry = check_fits(Geometry(*(fields[name] for name in ("names", "scale", "offset", "units"))), shape)
    cell = UnitCell(*fields["cell"]) if "cell" in fields else None
    return from_dimensions(dimensions(geometry, len(shape)), cell) if cell else geometry
