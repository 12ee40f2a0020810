"""The CF conventions, which netCDF and xarray's Zarr follow: packed and missing values, and coordinates.

The values and types are those that xarray gives with `decode_times=False`.

These conventions, and those of NeXus and OME-Zarr, are read by our own code, and their libraries are the
tests' oracles. netCDF4 brings a second HDF5, takes locks and serves one thread. SciPy's classic reader maps
the file and lacks 64-bit data, and xarray and ngff-zarr would add pandas and Dask to each rank. Zarr's own
metadata is parsed by `zarr`.
"""

import dataclasses
import itertools
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from dosna_like._graph.chunked import Cached, Prefetching, through
from dosna_like._graph.locating import Located, unchecked_geometry
from dosna_like.base.geometry import Dimension, Geometry, spaced
from dosna_like.base.grid import Array, Region
from dosna_like.storage import Source, altered

Attrs: TypeAlias = Mapping[str, Any]

FILL = "_FillValue"
PACKING = "scale_factor", "add_offset", FILL, "missing_value", "_Unsigned"
LONGEST_AXIS = 1 << 22
"""The most coordinates that are read or written for one axis."""
_LIMITS = "valid_min", "valid_range", "valid_max"
_REFERENCES = "coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "ancillary_variables"


def numbers_in(value: Any) -> list[Any]:
    """Those of an attribute, which may hold one, several, or text."""
    return [each for each in np.ravel(value) if isinstance(each, numbers.Real)]


class Packing:
    """How the stored values of a variable become those that are meant."""

    def __init__(self, stored: np.dtype[Any], attrs: Attrs) -> None:
        self._applies = stored.kind in "iuf"
        attrs = attrs if self._applies else {}
        scales, offsets, fills, others = (numbers_in(attrs.get(name)) for name in PACKING[:4])
        self._scale, self._offset = next(iter(scales), None), next(iter(offsets), None)
        self._stored = self._integers = stored
        if (stored.kind, str(attrs.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
            self._integers = np.dtype(stored.str.translate(str.maketrans("iu", "ui")))
            fills = [np.asarray(fill).astype(self._integers)[()] for fill in fills]
        self._missing = [value for value in (*fills, *others) if value == value]
        self._is_packed = bool(scales or offsets)
        self._is_mask = stored.kind == "i" and str(attrs.get("dtype")) == "bool"
        self.dtype = self._result_type(only_nan=bool(fills or others) and not self._missing)
        self.changes_values = bool(self._is_packed or self._missing or self.dtype != stored)

    def _result_type(self, only_nan: bool) -> np.dtype[Any]:
        stored = self._integers.newbyteorder("=")
        if self._is_packed and not (only_nan and stored.kind == "f"):
            is_single = isinstance(self._scale, np.float32) and isinstance(self._offset, np.float32 | None)
            loses_digits = self._offset is not None and stored.kind != "f" and stored.itemsize == 4
            return np.dtype("f4" if is_single and not loses_digits else "f8")
        if self._is_packed or self._missing:
            return stored if stored.kind == "f" else np.dtype("f4" if stored.itemsize <= 2 else "f8")
        return (
            np.dtype(bool) if self._is_mask else self._stored if stored.kind == self._stored.kind else stored
        )

    @np.errstate(all="ignore")
    def decode(self, stored: Array, out: Array | None = None, masks: bool = True) -> Array:
        out = np.empty(stored.shape, self.dtype) if out is None else out
        out[...] = stored = stored.view(self._integers)
        for value in self._missing if masks else ():
            np.copyto(out, np.nan, where=stored == value)
        if self._scale is not None:
            out *= self._scale
        if self._offset is not None:
            out += self._offset
        return out

    def attrs(self, attrs: Attrs) -> dict[str, Any]:
        """Those that hold for the decoded values. The limits of what is valid are decoded too."""
        spent = (*PACKING, "dtype") if self._is_mask else PACKING if self._applies else ()
        limits = _LIMITS if self._is_packed or self._integers != self._stored else ()
        kept = {name: value for name, value in attrs.items() if name not in (*spent, *limits)}
        step = -1 if self._scale is not None and self._scale < 0 else 1
        for name, turned in zip(limits, limits[::step], strict=True):
            if name not in attrs:
                continue
            limit = np.asarray(attrs[name])
            if limit.dtype.kind in ("f" if self._stored.kind == "f" else "iu"):
                decoded = self.decode(limit.astype(self._stored), masks=False)
                kept[turned] = decoded[::step] if decoded.ndim else decoded[()]
            else:  # Some writers give it in the unpacked type.
                kept[name] = attrs[name]
        return kept


class Decoded(Source, Cached, Located, Prefetching):
    """A variable's reader, with its packing undone."""

    def __init__(self, stored: Source, packing: Packing) -> None:
        self._stored, self._packing, like = stored, packing, stored.layout
        fill = packing.decode(np.asarray(like.fillvalue, like.dtype))[()]
        self.layout = dataclasses.replace(like, dtype=packing.dtype, fillvalue=fill)
        self.decodes, self.fetches, self.in_flight = stored.decodes, stored.fetches, stored.in_flight

    def read_into(self, region: Region, out: Array) -> None:
        stored = through(self._stored, self.cache)
        values = np.empty(out.shape, stored.layout.dtype)
        stored.read_into(region, values)
        self._packing.decode(values, out)

    def read_ahead(self, region: Region) -> None:
        self._stored.read_ahead(region)

    def prefetch(self, region: Region) -> None:
        if isinstance(stored := through(self._stored, self.cache), Prefetching):
            stored.prefetch(region)

    def attrs(self) -> dict[str, Any]:
        return self._stored.attrs()

    def geometry(self) -> Geometry | None:
        return unchecked_geometry(self._stored)

    def current_length(self) -> int:
        return self._stored.current_length()

    def at_length(self, length: int) -> Self:
        other = self._stored.at_length(length)
        layout = dataclasses.replace(self.layout, shape=other.layout.shape, chunks=other.layout.chunks)
        return altered(self, _stored=other, layout=layout)

    def origin(self) -> str:
        return (origin := self._stored.origin()) and f"decoded {origin}"

    def stamp(self) -> str:
        return f"decoded {self._stored.stamp()}"


def decoded(stored: Source, packing: Packing | None) -> Source:
    return Decoded(stored, packing) if packing and packing.changes_values else stored


def named_axis(name: str | None, place: int) -> Dimension:
    """A name such as `dim_0` only stands in for none, as long as the axis is in that place."""
    return Dimension(None if re.fullmatch(rf"dim_{place}(_\d+)?", name or "") else name or None)


def described(axis: Dimension, values: Array | None, attrs: Attrs) -> Dimension:
    """An axis with what its coordinate variable says. The values are the stored ones."""
    unit, calendar = (x if isinstance(x := attrs.get(name), str) else None for name in ("units", "calendar"))
    axis = axis._replace(unit=unit or None, calendar=calendar or None)
    if values is None:
        return axis
    if values.dtype.kind in "OST":
        texts = [
            each.decode(errors="replace") if isinstance(each, bytes) else each for each in values.tolist()
        ]
        return spaced(axis, np.array(texts)) if all(isinstance(each, str) for each in texts) else axis
    return spaced(axis, Packing(values.dtype, attrs).decode(values))


def coordinate_attrs(axis: Dimension) -> dict[str, str]:
    return {name: text for name, text in {"units": axis.unit, "calendar": axis.calendar}.items() if text}


def auxiliaries(variables: Iterable[Attrs]) -> set[str]:
    """The names of those variables that only describe others."""
    texts = (attrs.get(name) for attrs, name in itertools.product(variables, _REFERENCES))
    return {word.rstrip(":") for text in texts if isinstance(text, str) for word in text.split()}


def for_readers(attrs: Attrs, dtype: np.dtype[Any]) -> dict[str, Any]:
    """With the packing as netCDF4 and xarray need it: single numbers, and a fill value of this type."""
    fixed = dict(attrs)
    for name in PACKING[:4]:
        fixed |= {name: found[0]} if len(found := numbers_in(attrs.get(name))) == 1 else {}
    if FILL in fixed and dtype.kind in "biufc":
        fill = fixed.pop(FILL)
        try:
            with np.errstate(all="raise"):
                cell = np.asarray(fill, object).astype(dtype.newbyteorder("=")).reshape(())[()]
        except (ValueError, TypeError, ArithmeticError):  # No cell can equal it.
            return fixed
        return fixed | ({FILL: cell} if dtype.kind in "fc" or cell == fill else {})
    return fixed
