"""The named dimensions that the arrays of one exported group share, as netCDF and xarray have them."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dosna_like.base.errors import warn
from dosna_like.base.geometry import Dimension, Geometry, dimensions, says_the_same
from dosna_like.base.grid import Array, Shape
from dosna_like.formats.cf import LONGEST_AXIS

_USABLE = re.compile(r"(?!_|zarr\.json$)\w[^/\x00-\x1f\x7f]{0,60}(?<!\s)")  # In netCDF, and as a folder.


class Shared(NamedTuple):
    axis: Dimension
    length: int

    def positions(self) -> Array | None:
        return self.axis.positions(self.length) if 0 < self.length <= LONGEST_AXIS else None


class Dimensions:
    """Axes of one name are one dimension, unless their lengths or places differ: then one becomes `x_2`.

    Places that are not known differ from those that are. An array that is named like its only axis is the
    coordinate variable of that dimension, for the axes that have neither gained nor lost places of their own.
    """

    def __init__(self, arrays: Mapping[str, tuple[Shape, Geometry | None]]) -> None:
        own = {key: list(map(Shared, dimensions(x, len(shape)), shape)) for key, (shape, x) in arrays.items()}
        unplaced = {(x.axis.name, x.length) for axes in own.values() for x in axes if not _is_placed(x)}
        self.shared = {
            key: axes[0]
            for key, axes in own.items()
            if len(axes) == 1
            and (axes[0].axis.name == key or (not axes[0].axis.name and (key, axes[0].length) in unplaced))
        }
        self._arrays = set(arrays)
        for each in (x for key in own if key not in self.shared for x in own[key] if _is_placed(x)):
            if _USABLE.fullmatch(name := each.axis.name or ""):  # These get their names first.
                self._takes(name, each)
        self.names = {key: [key] if key in self.shared else self._names_for(own[key]) for key in own}
        """Those of each array's axes."""
        renamed = [
            f"{each.axis.name!r} of {key!r} as {name!r}"
            for key, axes in own.items()
            for each, name in zip(axes, self.names[key], strict=True)
            if each.axis.name != name and _USABLE.fullmatch(each.axis.name or "")
        ]
        if renamed:
            warn(
                "an axis cannot share its name with a dataset, or with an axis of another length or other "
                f"coordinates, so the result has {', '.join(renamed[:5])}{' and so on' * (len(renamed) > 5)}"
            )

    def without_array(self) -> Iterator[tuple[str, Shared]]:
        return ((name, each) for name, each in self.shared.items() if name not in self._arrays)

    def _names_for(self, axes: list[Shared]) -> list[str]:
        names: list[str] = []
        for place, each in enumerate(axes):
            stem = each.axis.name if each.axis.name and _USABLE.fullmatch(each.axis.name) else f"dim_{place}"
            offered = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            names.append(next(name for name in offered if name not in names and self._takes(name, each)))
        return names

    def _takes(self, name: str, new: Shared) -> bool:
        """Whether the dimension of this name can stand for an axis. If so, it gains what that says."""
        if name not in self.shared:
            return name not in self._arrays and bool(self.shared.setdefault(name, new))
        old, length = self.shared[name]
        if length != new.length or not _USABLE.fullmatch(new.axis.name or ""):
            return (old, length) == new
        adds_nothing = says_the_same(new.axis._replace(name=None), old, length)
        lacks_nothing = says_the_same(old._replace(name=None), new.axis, length)
        if name in self._arrays:
            fits = new.axis.first is not None and (adds_nothing or (lacks_nothing and not _is_placed(new)))
        else:
            fits = (adds_nothing or lacks_nothing) and _is_placed(new) == _is_placed(self.shared[name])
        if fits and not adds_nothing:
            self.shared[name] = new
        return fits


def _is_placed(each: Shared) -> bool:
    return each.axis.positions(min(each.length, 2)) is not None
