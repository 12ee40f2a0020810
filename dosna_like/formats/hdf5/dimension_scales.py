"""The geometry of an HDF5 dataset, from NeXus's axes or from dimension scales, which netCDF uses."""

import re
from typing import Any

import h5py
import numpy as np

from dosna_like.base.geometry import Dimension, Geometry, dimensions, from_dimensions, spaced
from dosna_like.formats.hdf5.metadata import as_text, local_member, text_attr

_LONGEST = 1 << 22  # Coordinates that are read or written for one axis.
_NETCDF_EMPTY = "This is a netCDF dimension but not a netCDF variable"


def read_geometry(dataset: Any, ndim: int) -> Geometry | None:
    axes = _nexus_axes(dataset) or [_scale_of(dataset, axis) for axis in range(dataset.ndim)]
    return from_dimensions([*axes, *[Dimension()] * (ndim - len(axes))])


def _nexus_axes(dataset: Any) -> list[Dimension]:
    group = dataset.parent
    if text_attr(group, "NX_class") != "NXdata":
        return []
    is_signal = text_attr(group, "signal") == dataset.name.rpartition("/")[2]
    listed = np.ravel((group.attrs if is_signal and "axes" in group.attrs else dataset.attrs).get("axes", []))
    texts = list(map(as_text, listed))
    names = re.split("[:,]", texts[0]) if len(texts) == 1 else texts
    if len(names) > dataset.ndim:
        raise ValueError(f"{group.name} names the axes {names} for the shape {dataset.shape}")
    names += ["."] * (dataset.ndim - len(names)) if names else []
    return [
        Dimension() if name == "." else _described(name.strip(), local_member(group, name.strip()), length)
        for name, length in zip(names, dataset.shape, strict=False)
    ]


def _scale_of(dataset: Any, axis: int) -> Dimension:
    if not {"DIMENSION_LIST", "DIMENSION_LABELS"} & dataset.attrs.keys():
        return Dimension()
    scales = dataset.dims[axis]
    if not len(scales):
        return Dimension(scales.label or None)
    name, scale = scales.label or scales[0].name.rpartition("/")[2], scales[0]
    is_empty = text_attr(scale, "NAME").startswith(_NETCDF_EMPTY)
    return _described(name, None if is_empty else scale, dataset.shape[axis])


def _described(name: str, field: Any, length: int) -> Dimension:
    """The field has the centres of the cells, or their edges."""
    if not isinstance(field, h5py.Dataset):
        return Dimension(name)
    unit = text_attr(field, "units") or None
    packed = "scale_factor" in field.attrs or "add_offset" in field.attrs
    if field.shape not in ((length,), (length + 1,)) or length > _LONGEST or field.is_virtual or packed:
        return Dimension(name, unit=unit)
    axis = spaced(name, field[...], unit)
    return axis if len(field) == length else axis.resampled(0.5, 1)


def write_nexus_axes(dataset: Any, geometry: Geometry) -> None:
    """A field of coordinates beside the signal, for each axis that has a scale."""
    group, names = dataset.parent, []
    for number, (axis, length) in enumerate(zip(dimensions(geometry, 0), dataset.shape, strict=True)):
        usable = axis.name and re.fullmatch(r"[A-Za-z_]\w*", axis.name, re.ASCII) and axis.name not in group
        name = str(axis.name) if usable else f"{dataset.name.rpartition('/')[2]}_axis{number}"
        if axis.scale is None or length > _LONGEST:
            names.append(".")
            continue
        field = group.create_dataset(name, data=(axis.offset or 0) + axis.scale * np.arange(length))
        field.attrs.update({"units": axis.unit} if axis.unit else {})
        group.attrs[f"{name}_indices"] = number
        names.append(name)
    group.attrs["axes"] = names
