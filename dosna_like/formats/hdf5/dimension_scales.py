"""HDF5's dimension scales, which netCDF-4 uses for its dimensions and their coordinates."""

from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from dosna_like.base.geometry import Dimension
from dosna_like.base.grid import Shape, whole
from dosna_like.formats import cf
from dosna_like.formats.dimensions import Dimensions
from dosna_like.formats.hdf5.metadata import local_member, plain_attrs, text_attr
from dosna_like.storage import Source

DIMENSION_ID, DIMENSION_IDS = "_Netcdf4Dimid", "_Netcdf4Coordinates"
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"


def is_scale(node: Any) -> bool:
    return "CLASS" in node.attrs and text_attr(node, "CLASS") == "DIMENSION_SCALE"


def is_bare_dimension(node: Any) -> bool:
    """Whether a dataset only gives a dimension its name and length, and has no values."""
    return is_scale(node) and text_attr(node, "NAME").startswith(_NO_VARIABLE)


def scales_of(dataset: Any) -> list[Any]:
    """One for each axis, or None. A scale cannot have scales, so netCDF gives those of its axes by number."""
    if "DIMENSION_LIST" in dataset.attrs:
        return [axis[0] if len(axis) else None for axis in dataset.dims]
    if not dataset.ndim or not is_scale(dataset):
        return [None] * dataset.ndim
    numbers = np.ravel(dataset.attrs.get(DIMENSION_IDS, ())).tolist()
    numbers = numbers if len(numbers) == dataset.ndim else [None] * dataset.ndim
    return [dataset, *(_numbered(dataset.parent, number) for number in numbers[1:])]


def _numbered(group: Any, number: int | None) -> Any:
    for node in (local_member(group, name) for name in group):
        if isinstance(node, h5py.Dataset) and is_scale(node) and node.attrs.get(DIMENSION_ID, -1) == number:
            return node
    return None if group.name == "/" else _numbered(group.parent, number)


def read_axes(dataset: Any, shape: Shape, open_scale: Callable[[str], Source]) -> list[Dimension]:
    """A scale has the centres of the cells, or their edges."""
    axes, has_labels = [], "DIMENSION_LABELS" in dataset.attrs
    for place, (scale, length) in enumerate(zip(scales_of(dataset), shape, strict=False)):
        label = dataset.dims[place].label if has_labels else ""
        axis = cf.named_axis(label or (None if scale is None else scale.name.rpartition("/")[2]), place)
        if scale is not None and scale.ndim == 1 and not is_bare_dimension(scale):
            fits = len(scale) in (length, length + 1) and 0 < length <= cf.LONGEST_AXIS
            values = open_scale(scale.name).peek(whole(scale.shape)) if fits else None
            axis = cf.described(axis, values, plain_attrs(scale))
            axis = axis.between() if fits and len(scale) > length else axis
        axes.append(axis)
    return axes


def write_scales(group: Any, found: Dimensions, numbered: bool) -> None:
    """For the datasets of a group. If `numbered`, they get netCDF's numbers too."""
    for name, each in found.without_array():
        if (values := each.positions()) is None:
            group.create_dataset(name, (each.length,), ">f4").make_scale(f"{_NO_VARIABLE}.{each.length:10}")
        else:
            dtype = h5py.string_dtype() if values.dtype.kind == "U" else values.dtype
            group.create_dataset(name, data=values.astype(dtype), dtype=dtype)
    numbers = {name: np.int32(number) for number, name in enumerate(found.shared)}
    for name, each in found.shared.items():
        if not is_scale(scale := group[name]):
            scale.make_scale(name)
            for attr, text in cf.coordinate_attrs(each.axis).items():
                scale.attrs.setdefault(attr, np.bytes_(text.encode()) if numbered else text)
        scale.attrs.update({DIMENSION_ID: numbers[name]} if numbered else {})
    for key in (key for key in found.names if key not in found.shared):
        dataset = group[key]
        kind = dataset.attrs.pop("CLASS", None)  # HDF5 attaches no scale to what calls itself an image.
        for axis, name in zip(dataset.dims, found.names[key], strict=True):
            axis.attach_scale(group[name])
        dataset.attrs.update({} if kind is None else {"CLASS": kind})
