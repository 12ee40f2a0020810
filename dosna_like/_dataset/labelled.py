"""From expressions to xarray's labelled arrays, and back."""

import sys
from collections.abc import Mapping
from typing import Any

from dosna_like._dataset.duck_array import DuckArray, unwrapped
from dosna_like._dataset.readable import ReadableArray
from dosna_like._graph.locating import EVERY_PART, adjusted, stale_among
from dosna_like._graph.views import Relocated
from dosna_like.base.geometry import Geometry, dimensions, from_dimensions
from dosna_like.formats import cf
from dosna_like.formats.dimensions import Dimensions
from dosna_like.storage import Source


def data_array(array: Any) -> Any:
    import xarray

    axes = dimensions(array.geometry, array.ndim)
    names = [axis.name or f"dim_{number}" for number, axis in enumerate(axes)]
    coordinates = {
        name: (name, places, cf.coordinate_attrs(axis))
        for name, axis, length in zip(names, axes, array.shape, strict=True)
        if (places := axis.positions(length)) is not None
    }
    return xarray.DataArray(DuckArray(array.expr), coordinates, names, array.name, dict(array.attrs))


def dataset_of(arrays: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """With the dimensions that an export of the arrays would have."""
    import xarray

    found = Dimensions({name: (array.shape, array.geometry) for name, array in arrays.items()})
    variables = {
        name: xarray.Variable(found.names[name], DuckArray(array.expr), dict(array.attrs))
        for name, array in arrays.items()
    }
    for name, each in found.shared.items():
        own = cf.coordinate_attrs(each.axis)
        if name in arrays:
            variables[name].attrs = own | variables[name].attrs
        elif (places := each.axis.positions(each.length)) is not None:
            variables[name] = xarray.Variable(name, places, own)
    return xarray.Dataset(variables, attrs=dict(attrs))


def from_xarray(array: Any) -> Any:
    """The expression of a lazy DataArray, with its names, coordinates and attributes. Else as it is."""
    xarray = sys.modules.get("xarray")
    if not (xarray and isinstance(array, xarray.DataArray)):
        return unwrapped(array) if isinstance(array, DuckArray) else array
    if not array.chunks or not isinstance(array.data, DuckArray | ReadableArray):
        return array
    encode = xarray.coders.CFDatetimeCoder().encode  # Dates become numbers with a unit.
    known = {name: encode(each.variable) for name, each in array.coords.items() if each.dims == (name,)}
    named = (cf.named_axis(str(name), place) for place, name in enumerate(array.dims))
    axes = [
        cf.described(axis, known[name].values, known[name].attrs) if name in known else axis
        for name, axis in zip(array.dims, named, strict=True)
    ]
    geometry = from_dimensions(axes)
    attrs = adjusted(array.attrs, stale_among(array.attrs, EVERY_PART), geometry)
    return unwrapped(array.data)._view("", lambda source: _Labelled(source, geometry, attrs))


class _Labelled(Relocated):
    def __init__(self, source: Source, geometry: Geometry | None, attrs: dict[str, Any]) -> None:
        super().__init__(source, geometry)
        self._attrs = attrs

    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs)

    def attr(self, name: str) -> Any:
        return self._attrs[name]
