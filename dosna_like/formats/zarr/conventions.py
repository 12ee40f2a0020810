"""What xarray and OME-Zarr mean by the arrays of a group: which is the data, its packing, and its axes."""

import base64
import contextlib
import posixpath
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from dosna_like.base.errors import CorruptDataError, DatasetNotFoundError, listing, suggestion
from dosna_like.base.geometry import Dimension, Geometry, from_dimensions
from dosna_like.base.grid import Shape
from dosna_like.formats import cf
from dosna_like.formats.json_attrs import as_json
from dosna_like.formats.zarr import ome
from dosna_like.formats.zarr.groups import groups_above, is_node, metadata_errors_named, open_node
from dosna_like.io.blobs import Blobs

DIMENSIONS = "_ARRAY_DIMENSIONS"
"""The attribute that has the names of the axes in Zarr 2."""


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape")


def search(root: Blobs, key: str | None) -> Any:
    """The array at a key. For a group, it is the finest level of its only image, or its only variable."""
    path, top = root.url, open_node(root, None)
    if _is_array(top):
        if key is not None:
            raise ValueError(f"{path} holds one array and has no keys; leave out the key {key!r}")
        return top
    with metadata_errors_named(path):
        node = top if key is None else top.get(key)
        if node is not None and _is_array(found := _finest(node)):
            return found
        members = dict(sorted((top if node is None else node).members(max_depth=None)))
        choices = _main_arrays(members)
    if node is None or not choices:
        raise DatasetNotFoundError(f"{path} has no array {key or '/'!r}{suggestion(key, choices)}")
    if len(choices) > 1:
        keys = [posixpath.join(key or "", name) for name in choices]
        raise ValueError(f"{path} has {len(choices)} arrays; give one as the key: {listing(keys, 20)}")
    return next(iter(choices.values()))


def _finest(node: Any) -> Any:
    levels = {} if _is_array(node) else ome.levels_of(node.attrs)
    return node.get(next(iter(levels))) if levels else node


def _main_arrays(members: Mapping[str, Any]) -> dict[str, Any]:
    """An image stands for all in its group. Coordinates and the like count only if there is nothing else."""
    found = {name: array for name, node in members.items() if _is_array(array := _finest(node))}
    images = tuple(f"{name}/" for name in found if not _is_array(members[name]))
    found = {name: array for name, array in found.items() if not name.startswith(images)}
    lesser = cf.auxiliaries(array.attrs for array in found.values())
    own = {name: posixpath.basename(name) for name in found}
    return {x: a for x, a in found.items() if own[x] not in lesser and _names(a) != [own[x]]} or found


def _names(array: Any) -> list[Any]:
    listed = getattr(array.metadata, "dimension_names", None) or array.attrs.get(DIMENSIONS)
    return list(listed) if isinstance(listed, list | tuple) else []


def is_variable(blobs: Blobs, array: Any) -> bool:
    """Whether an array has packing that xarray would apply. That of an image would hide its zeros."""
    names, attrs = _names(array), variable_attrs(array)
    is_named = len(names) == array.ndim and all(names) and (DIMENSIONS in array.attrs or _is_latest(array))
    if not is_named or not any(name in attrs for name in (*cf.PACKING, "dtype")):
        return False
    above = list(groups_above(blobs))
    return bool(above) and not any(ome.levels_of(group.attrs) for _, group in above)


def _is_latest(array: Any) -> bool:
    return bool(array.metadata.zarr_format == 3)


def variable_attrs(array: Any) -> dict[str, Any]:
    """With the fill value as a number. Zarr 2 has it as the array's own, and Zarr 3 a float in base64."""
    attrs = dict(array.attrs)
    if not _is_latest(array) and array.metadata.fill_value is not None:
        attrs[cf.FILL] = array.metadata.fill_value
    elif array.dtype.kind == "f" and isinstance(text := attrs.get(cf.FILL), str):
        with contextlib.suppress(ValueError, struct.error):
            attrs[cf.FILL] = struct.unpack("<d", base64.standard_b64decode(text))[0]
    return attrs


def for_xarray(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """The attributes of a new variable."""
    fixed = cf.for_readers({name: x for name, x in attrs.items() if name != DIMENSIONS}, dtype)
    if cf.FILL in fixed and dtype.kind not in "iu":
        fill = fixed.pop(cf.FILL)
        fixed |= {cf.FILL: base64.standard_b64encode(struct.pack("<d", fill))} if dtype.kind == "f" else {}
    return dict(as_json(fixed))


def geometry(blobs: Blobs, array: Any, shape: Shape) -> Geometry | None:
    """From the nearest group that has the array as a level, or else from its dimensions' names and arrays."""
    above = list(groups_above(blobs))
    for place, group in above:
        path = posixpath.relpath(blobs.url, place.url)
        if path in ome.levels_of(group.attrs) and (found := ome.level_geometry(group.attrs, path, shape)):
            return found
    places = [place for place, _ in above]
    named = enumerate(zip(_names(array), shape, strict=False))
    return from_dimensions([_axis(places, number, name, length) for number, (name, length) in named])


def _axis(groups: list[Blobs], place: int, name: str | None, length: int) -> Dimension:
    """A group has the coordinates of those above it too."""
    axis = cf.named_axis(name, place)
    for group in groups if name and name.strip(".") and not {"/", "\0"} & set(name) else ():
        try:
            array = open_node(blobs, None) if is_node(blobs := group.at(str(name))) else None
        except CorruptDataError as error:  # The data still opens.
            raise ValueError(error) from None
        if array is not None and _is_array(array) and _names(array) == [name] and array.ndim == 1:
            values = array[:length] if length <= min(array.shape[0], cf.LONGEST_AXIS) else None
            return cf.described(axis, values, variable_attrs(array))
    return axis
