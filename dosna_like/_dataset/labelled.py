"""From expressions to xarray's labelled arrays, and back."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like._dataset.duck_array import DuckArray, unwrapped
from dosna_like._dataset.readable import ReadableArray
from dosna_like._graph.views import Relocated
from dosna_like.base.geometry import Dimension, Geometry, dimensions, from_dimensions, spaced
from dosna_like.storage import Source


def data_array(array: Any, prefix: str = "") -> Any:
    """An axis that has no name gets one that starts with `prefix`."""
    import xarray

    axes = dimensions(array.geometry, array.ndim)
    names = [axis.name or f"{prefix}dim_{number}" for number, axis in enumerate(axes)]
    coordinates = {
        name: (
            name,
            (axis.offset or 0) + (axis.scale or 0) * np.arange(n),
            {"units": axis.unit} if axis.unit else {},
        )
        for name, axis, n in zip(names, axes, array.shape, strict=True)
        if axis.scale or (n == 1 and axis.offset is not None)
    }
    return xarray.DataArray(DuckArray(array.expr), coordinates, names, array.name, dict(array.attrs))


def dataset_of(arrays: Mapping[str, ReadableArray], attrs: Mapping[str, Any]) -> Any:
    """Axes of one name must agree. An array that is named like its only axis holds the coordinates."""
    import xarray

    labelled = {name: data_array(array, f"{name}_") for name, array in arrays.items()}
    coordinates = {name: labelled.pop(name).variable for name in arrays if labelled[name].dims == (name,)}
    own = [each.drop_vars(coordinates, errors="ignore") for each in labelled.values()]
    try:
        aligned = xarray.align(*own, join="exact", copy=False)
        return xarray.Dataset(dict(zip(labelled, aligned, strict=True)), coordinates, dict(attrs))
    except ValueError as error:
        remedy = "rename one of the axes, or call to_xarray() on each dataset"
        raise ValueError(f"axes of one name differ between the datasets ({error}); {remedy}") from None


def from_xarray(array: Any) -> Any:
    """The expression of a lazy DataArray, with its names, even coordinates and attributes. Else as it is."""
    xarray = sys.modules.get("xarray")
    if not (xarray and isinstance(array, xarray.DataArray)):
        return unwrapped(array) if isinstance(array, DuckArray) else array
    if not array.chunks or not isinstance(array.data, DuckArray | ReadableArray):
        return array
    known = {name: each for name, each in array.coords.items() if each.dims == (name,)}
    axes = [
        spaced(str(name), known[name].values, known[name].attrs.get("units"))
        if name in known
        else Dimension(str(name))
        for name in array.dims
    ]
    geometry, attrs = from_dimensions(axes), dict(array.attrs)
    return unwrapped(array.data)._view("", lambda source: _Labelled(source, geometry, attrs))


class _Labelled(Relocated):
    def __init__(self, source: Source, geometry: Geometry | None, attrs: dict[str, Any]) -> None:
        super().__init__(source, geometry)
        self._attrs = attrs

    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs)

    def attr(self, name: str) -> Any:
        return self._attrs[name]
