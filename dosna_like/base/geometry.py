"""Where the cells of an array lie: the names, spacing, offsets and units of its axes."""

import json
import math
import numbers
import re
import reprlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from dosna_like.base.grid import Array, Shape

GEOMETRY_ATTR = "dosna_like_geometry"
"""The attribute in which a geometry is stored, as JSON. It is hidden from users."""
MOST_COORDINATES = 1 << 16
"""Of one axis that is not evenly spaced."""
_IMPLIED_TYPES = dict.fromkeys("zyx", "space") | dict.fromkeys(("t", "time"), "time")
_IMPLIED_TYPES |= dict.fromkeys(("c", "s", "channel"), "channel")
_HAS_ORIGIN = re.compile(r" since |^degrees?_?(north|east|N|E)$")
"""CF's dates, latitudes and longitudes, whose scale is of no use without their offset."""

Coordinates: TypeAlias = tuple[float, ...] | tuple[str, ...]


class Dimension(NamedTuple):
    """One axis."""

    name: str | None = None
    scale: float | None = None
    offset: float | None = None
    unit: str | None = None
    type: str | None = None
    coordinates: Coordinates | None = None
    calendar: str | None = None
    exact: tuple[float, ...] | None = None
    """A file's own numbers for even steps, if they are rounded otherwise. xarray aligns by every digit."""
    start: float | None = 0.0
    """Without an offset, where coordinates start. None once a step has left the cells without true places."""

    @property
    def kind(self) -> str | None:
        """Its type, or the one that its name or its unit implies."""
        counts_time = " since " in (self.unit or "")
        return self.type or _IMPLIED_TYPES.get(self.name or "", "time" if counts_time else None)

    def unplaced(self) -> "Dimension":
        """For cells whose places along it are not known."""
        return self._replace(scale=None, offset=None, coordinates=None, exact=None)

    def transformed(self) -> "Dimension":
        """For values that no longer belong to its places, as in a spectrum."""
        return Dimension(self.name, start=None)

    @property
    def first(self) -> float | None:
        """The coordinate of the first cell, if the steps are even."""
        return self.start if self.offset is None else self.offset

    def positions(self, length: int) -> Array | None:
        """The coordinate of each cell, if they are known."""
        if self.coordinates is not None:
            return np.array(self.coordinates)
        if self.first is None or (self.scale is None and (length != 1 or self.offset is None)):
            return None
        even = self.first + (self.scale or 0.0) * np.arange(length)
        exact = np.array(self.exact or ())
        still_hold = exact.shape == even.shape and (abs(exact - even) <= 2e-3 * abs(self.scale or 0)).all()
        return exact if still_hold else even

    def resampled(self, start: float, step: float) -> "Dimension":
        """For cells that lie at `start`, `start + step` and so on, counted in these."""
        if self.scale is None:
            kept = self.coordinates if (start, step) == (0, 1) else None
            return self._replace(offset=None if start else self.offset, coordinates=kept)
        offset, moved = (None if x is None else x + start * self.scale for x in (self.offset, self.start))
        exact = self.exact if (start, step) == (0, 1) else None
        return self._replace(scale=self.scale * step, offset=offset, exact=exact, start=moved)

    def between(self) -> "Dimension":
        """For the cells whose edges these are."""
        if not self.coordinates or isinstance(self.coordinates[0], str):
            return self.resampled(0.5, 1)
        return self._replace(coordinates=tuple(np.convolve(self.coordinates, [0.5, 0.5], "valid").tolist()))

    def picked(self, cells: range | Array) -> "Dimension":
        if (known := self.coordinates) is not None:
            return self._replace(coordinates=tuple(known[cell] for cell in cells) or None)  # type: ignore[arg-type]
        if (exact := self.exact) and len(cells) > 0 and max(cells) < len(exact):
            found, kept = self._replace(exact=None).picked(cells), tuple(exact[cell] for cell in cells)
            return found._replace(exact=kept) if found.scale else found._replace(coordinates=kept)
        if isinstance(cells, range):
            return self.resampled(cells.start, cells.step)
        steps = np.unique(np.diff(cells)) if len(cells) > 1 else [1]
        if len(cells) and len(steps) == 1 and steps[0]:
            return self.resampled(int(cells[0]), int(steps[0]))
        return self.unplaced()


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


@dataclass(frozen=True, init=False, repr=False)
class Geometry:
    """The axes of an array. The centre of cell `i` lies at `offset + i * scale`, in `units`.

    Each field is a tuple with an entry for each axis, and an entry that is unknown is None. Formats give a
    meaning to the names "t", "c", "z", "y" and "x", and to "s" for the samples of a colour.

    Args:
        types: "space", "time", "channel" or any other word, for an axis whose name does not say so.
        coordinates: In place of a scale and an offset, a number or a text for each of up to 65,536 cells,
            such as uneven levels or the names of channels.
        calendars: CF's calendar, for a unit such as "days since 1850-01-01".

    Example:
        dn.Geometry("czyx", scale=(None, 2.0, 0.5, 0.5), units=(None, *["micrometer"] * 3))

    How operations carry it
    -----------------------

    An entry that has no true value after an operation becomes None.

    - Slices, flips, transposes and padding keep each cell's position. An index array keeps a scale only if it
      is evenly spaced. Padding and resampling drop `coordinates`.
    - Filters and `map` keep the geometry of their first input, less the axes that `shape=` changes.
    - Elementwise steps, concatenations and joined files keep the entries on which the operands agree.
    - After a gap or an overlap between joined parts, the cells keep their positions as `coordinates`. Parts
      that start anew, as stacks of images do, keep only their scale.
    - An axis that loses its offset gets no coordinates in xarray, netCDF, NeXus or Zarr. It keeps its scale,
      unless it holds dates, latitudes or longitudes.
    - `reshape` keeps the axes that are neither split nor joined, and a stored reduction those that remain.
    - After resampling, a cell lies where it was sampled. An axis that is turned by other than a right angle
      keeps a spacing, but no offset.

    The geometry does not appear in `attrs`, but the attributes `voxel_size`, `origin` and `axes` repeat parts
    of it. A view that would make them untrue shows them adjusted. If it has no geometry to adjust them by, it
    leaves them out, and a copy of it warns.
    """

    names: tuple[str | None, ...]
    scale: tuple[float | None, ...]
    offset: tuple[float | None, ...]
    units: tuple[str | None, ...]
    types: tuple[str | None, ...]
    coordinates: tuple[Coordinates | None, ...]
    calendars: tuple[str | None, ...]
    _cell: ClassVar[UnitCell | None] = None  # No field, so that it does not count in comparisons.
    _exact: ClassVar[Sequence[tuple[float, ...] | None]] = ()  # Likewise.
    _starts: ClassVar[Sequence[float | None]] = ()

    def __init__(
        self,
        names: Iterable[str | None],
        scale: Iterable[float | None] | None = None,
        offset: Iterable[float | None] | None = None,
        units: Iterable[str | None] | str | None = None,
        types: Iterable[str | None] | str | None = None,
        coordinates: Iterable[Iterable[float] | Iterable[str] | None] | None = None,
        calendars: Iterable[str | None] | str | None = None,
    ) -> None:
        count = len(listed := tuple(names))
        arguments: Iterable[Any] = listed, scale, offset, units, types, coordinates, calendars
        for field, given in zip(_FIELDS, arguments, strict=True):
            entries = tuple(given) if np.iterable(given) and not isinstance(given, str) else (given,) * count
            if len(entries) != count:
                raise ValueError(f"{field}={given!r} has {len(entries)} entries, but there are {count} names")
            object.__setattr__(self, field, tuple(_checked(field, entry) for entry in entries))
        known = [name for name in self.names if name is not None]
        if len(set(known)) < len(known):
            raise ValueError(f"the names of the axes must differ, unlike {self.names}")
        axes = dimensions(self, count)
        if any(axis.coordinates and (axis.scale, axis.offset) != (None, None) for axis in axes):
            raise ValueError(
                "an axis has either coordinates, or a scale and an offset; pass None for the rest"
            )
        unimplied = (None if axis.type == axis._replace(type=None).kind else axis.type for axis in axes)
        object.__setattr__(self, "types", tuple(unimplied))

    def _stated(self) -> dict[str, Any]:
        """The first four fields, and those of the others that say anything."""
        given = ((field, getattr(self, field)) for field in _FIELDS)
        return {field: entries for field, entries in given if field in _FIELDS[:4] or any(entries)}

    def __repr__(self) -> str:
        shown = (
            f"{x}={(reprlib.repr if x == 'coordinates' else repr)(y)}" for x, y in self._stated().items()
        )
        return f"Geometry({', '.join(shown)})"

    def _identity(self) -> str:
        return f"{self!r} {zlib.crc32(ascii(self.coordinates).encode()):08x}"


_FIELDS = tuple(field.name for field in fields(Geometry))


def _checked(field: str, entry: Any) -> Any:
    if entry is None:
        return None
    if field == "coordinates":
        values = np.asarray(entry)
        if values.ndim != 1 or not (values.dtype.kind == "U" or _are_numbers(values)):
            raise TypeError(f"an axis's coordinates must be finite numbers or texts, not {entry!r:.60}")
        if len(values) > MOST_COORDINATES:
            raise ValueError(f"an axis can have {MOST_COORDINATES:,} coordinates, but not {len(values):,}")
        return tuple(values.tolist()) or None
    if field not in ("scale", "offset"):
        if not isinstance(entry, str):
            raise TypeError(f"each of {field} must be text or None, not {entry!r}")
        return str(entry) or None
    if not isinstance(entry, numbers.Real):
        raise TypeError(f"each entry of {field} must be a number or None, not {entry!r}")
    if not math.isfinite(entry) or (field == "scale" and not entry):
        raise ValueError(f"{entry} cannot be an axis's {field}; pass None for one that is unknown")
    return float(entry)


def _are_numbers(values: Array) -> bool:
    return values.dtype.kind in "iuf" and values.dtype.char != "g" and bool(np.isfinite(values).all())


def dimensions(geometry: Geometry | None, ndim: int) -> list[Dimension]:
    if geometry is None:
        return [Dimension()] * ndim
    count = len(geometry.names)
    hidden = geometry._exact or [None] * count, geometry._starts or [0.0] * count
    return list(map(Dimension, *(getattr(geometry, field) for field in _FIELDS), *hidden))


def fitted(axes: Sequence[Dimension], shape: Shape) -> list[Dimension]:
    """Without the coordinates of an axis that has since got another length."""
    pairs = zip(axes, shape, strict=True)
    return [axis.unplaced() if axis.coordinates and len(axis.coordinates) != n else axis for axis, n in pairs]


def from_dimensions(axes: Sequence[Dimension], cell: UnitCell | None = None) -> Geometry | None:
    """None if nothing is known. A name that several axes have is no name."""
    names = [axis.name for axis in axes]
    axes = [axis._replace(name=axis.name if names.count(axis.name) == 1 else None) for axis in axes]
    axes = [axis if _needs_start(axis) else axis._replace(start=0.0) for axis in axes]
    if all(axis == Dimension() for axis in axes):
        return None
    *stated, exact, starts = zip(*axes, strict=True)
    geometry = Geometry(*stated)
    if any(exact):
        object.__setattr__(geometry, "_exact", exact)
    if set(starts) != {0}:
        object.__setattr__(geometry, "_starts", starts)
    if cell and tuple(cell.order) == geometry.names and not any((axis.scale or 1) < 0 for axis in axes):
        object.__setattr__(geometry, "_cell", cell)
    return geometry


def _needs_start(axis: Dimension) -> bool:
    is_placed = axis.offset is not None or axis.coordinates
    return not is_placed and bool(axis.scale or (axis.name and axis.start is None))


def cropped(geometry: Geometry | None, shape: Shape) -> Geometry | None:
    """Without the coordinates of rows that a file has gained since it was opened."""
    if not geometry or not any(geometry.coordinates):
        return geometry
    pairs = zip(dimensions(geometry, 0), shape, strict=True)
    return from_dimensions([axis.picked(range(length)) for axis, length in pairs], geometry._cell)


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

    def one(entries: Sequence[Any], step: float | None = None) -> Any:
        """Places may differ by the rounding of a float32, but not by much of a `step`."""
        known = [entry for entry in entries if entry is not None]
        if not known or (strict and len(known) < len(entries)):
            return None
        if isinstance(known[0], str | tuple):
            return known[0] if len(set(known)) == 1 else None
        noise = 1e-6 * abs(known[0])
        noise = noise if step is None else min(max(noise, 1e-6 * step), 1e-2 * step)
        are_close = all(math.isclose(x, known[0], rel_tol=1e-14, abs_tol=noise) for x in known)
        return known[0] if are_close else None

    if not axes:
        return Dimension()
    names, scales, offsets, units, types, listed, calendars, exact, starts = zip(*axes, strict=True)
    if any(len(set(entries) - {None}) > 1 for entries in (units, calendars)):
        return Dimension(one(names), type=one(types))
    scale = one(scales)
    offset = one(offsets, abs(scale or 0))
    if offset is None and set(offsets) != {None} and _HAS_ORIGIN.search(one(units) or ""):
        scale = None
    firsts = [each.first for each in axes if each.scale] if scale else [x and 0.0 for x in starts]
    found = Dimension(one(names), scale, offset, one(units), one(types), one(listed), one(calendars))
    found = found._replace(exact=one(exact) if scale else None)
    found = found._replace(start=None if None in firsts else one(firsts, abs(scale or 0)))
    return found.unplaced() if any(listed) and {*scales, *offsets} != {None} else found


def joined(parts: Sequence[tuple[range, Sequence[Dimension]]], axis: int, length: int) -> list[Dimension]:
    """Of arrays in these spans of the `length` of `axis`. The offset stays only if they follow each other.

    After a gap or an overlap, each cell keeps its position as a coordinate. Parts that start anew, as
    stacks of images do, keep only their scale.
    """
    parts = [part for part in parts if part[0]] or parts
    moved = [[*own[:axis], own[axis].resampled(-span.start, 1), *own[axis + 1 :]] for span, own in parts]
    found = [agreed(axes, strict=True) for axes in zip(*moved, strict=True)]
    along = [own[axis] for _, own in parts]
    if not along or len({(each.unit, each.calendar) for each in along}) > 1:
        return found
    if (scale := found[axis].scale) and found[axis].first is None:
        offsets = np.array([each.offset for each in along], float)
        if len(along) > 1 and (np.diff(offsets) * scale > 0).all():
            found[axis] = found[axis].unplaced()
        elif all(each.offset is None and each.start == 0 for each in along):
            found[axis] = found[axis]._replace(start=-parts[0][0].start * scale)
    if found[axis].scale is None and sum(len(span) for span, _ in parts) == length:
        listed: list[Any] = [each.coordinates for each in along]
        for number, ((span, _), each) in enumerate(zip(parts, along, strict=True)):
            if each.offset is not None and len(span) <= MOST_COORDINATES:
                listed[number] = each.positions(len(span))
        are_known = all(each is not None for each in listed)
        if are_known and len({isinstance(value, str) for each in listed for value in each[:1]}) == 1:
            found[axis] = spaced(found[axis], np.concatenate(listed))
    return found


def spaced(axis: Dimension, values: Array) -> Dimension:
    """The axis with cells at these numbers, or with these names. Even steps give a scale and an offset."""
    axis, is_text = axis.unplaced(), values.dtype.kind == "U"
    if not len(values) or not (is_text or _are_numbers(values)):
        return axis
    if not is_text:
        places = values.astype(float)
        if len(places) == 1:
            return axis._replace(offset=places[0])
        scale = (places[-1] - places[0]) / (len(places) - 1)
        error = abs(places - places[0] - scale * np.arange(len(places))).max()
        # Whole numbers, such as the seconds of dates, have not been rounded, so they must be quite even.
        are_exact = len(values) <= MOST_COORDINATES and (places == places.round()).all()
        if scale and error <= 1e-3 * abs(scale) and not (are_exact and np.ptp(np.diff(values))):
            even = axis._replace(scale=scale, offset=places[0])
            is_same = len(values) > MOST_COORDINATES or np.array_equal(
                np.asarray(even.positions(len(values))), places
            )
            return even if is_same else even._replace(exact=tuple(places.tolist()))
    return axis._replace(coordinates=tuple(values.tolist())) if len(values) <= MOST_COORDINATES else axis


def says_the_same(stated: Dimension, other: Dimension, length: int) -> bool:
    """Whether all that is stated of an axis is said by the other too, which may say more."""
    texts = ((getattr(stated, field), getattr(other, field)) for field in ("name", "unit", "calendar"))
    if any(text not in (None, same) for text, same in texts):
        return False
    length = min(length, MOST_COORDINATES)  # A longer one is evenly spaced.
    if (first := stated.positions(length)) is None or not length:
        return True
    if (second := other.positions(length)) is None or "U" in (first.dtype.kind, second.dtype.kind):
        return second is not None and first.tolist() == second.tolist()
    return bool(np.allclose(first, second, 1e-14, 1e-9 * abs(float(first[-1]) - float(first[0]))))


def reconciled(own: Geometry | None, ours: Geometry | None, shape: Shape) -> Geometry | None:
    """Our JSON adds to what a format's own metadata says, for as long as that says nothing else."""
    fits = ours and all(map(says_the_same, dimensions(own, len(shape)), dimensions(ours, 0), shape))
    return ours if fits else own


def check_fits(geometry: Any, shape: Shape) -> Geometry | None:
    if not isinstance(geometry, Geometry | None):
        raise TypeError(f"geometry must be a dn.Geometry or None, not {type(geometry).__name__}")
    if geometry and len(geometry.names) != len(shape):
        raise ValueError(f"the geometry has {len(geometry.names)} axes, but the shape is {shape}")
    for number, axis in enumerate(dimensions(geometry, 0)):
        if axis.coordinates and (count := len(axis.coordinates)) != shape[number]:
            raise ValueError(f"the geometry has {count} coordinates for axis {number} of the shape {shape}")
    return geometry


def to_text(geometry: Geometry, shape: Shape, growing: bool = False) -> str:
    stated = {"shape": (None, *shape[1:]) if growing else shape, **geometry._stated()}
    if growing and geometry.coordinates[0]:  # Other rows may come in place of these.
        stated["coordinates"] = None, *geometry.coordinates[1:]
    more = {"cell": geometry._cell, "exact": geometry._exact, "starts": geometry._starts}
    return json.dumps(stated | {key: value for key, value in more.items() if value})


def from_text(text: str | bytes, shape: Shape) -> Geometry | None:
    """None for the text of another shape: a program that did not know it has copied it to a crop."""
    stated = json.loads(text)
    if tuple(stated["shape"]) not in (shape, (None, *shape[1:])):
        return None
    geometry = check_fits(Geometry(*map(stated.get, _FIELDS)), shape)
    cell = UnitCell(*stated["cell"]) if "cell" in stated else None
    axes = dimensions(geometry, len(shape))
    for number, exact in enumerate(stated.get("exact", ())):
        axes[number] = axes[number]._replace(exact=tuple(map(float, exact)) if exact else None)
    for number, start in enumerate(stated.get("starts", ())):
        axes[number] = axes[number]._replace(start=start and float(start))
    return from_dimensions(axes, cell) if stated.keys() & {"cell", "exact", "starts"} else geometry
