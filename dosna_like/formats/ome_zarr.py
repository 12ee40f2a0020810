"""OME-Zarr: the metadata of versions 0.4 and 0.5."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like.base.geometry import Dimension, Geometry, from_dimensions
from dosna_like.formats.units import long_name, unit_of

_TYPES = {"t": "time", "time": "time", "c": "channel", "s": "channel", "channel": "channel"}


def pyramid_in(attrs: Mapping[str, Any]) -> Any:
    """The first of a group's multiscale images, or None."""
    listed = (attrs["ome"] if isinstance(attrs.get("ome"), dict) else attrs).get("multiscales")
    first = listed[0] if isinstance(listed, list) and listed else None
    return first if isinstance(first, dict) and first.get("datasets") else None


def read_geometry(pyramid: Any, path: str) -> Geometry | None:
    """Of the level at this path."""
    level = next((each for each in pyramid["datasets"] if each["path"] == path), None)
    if level is None or "axes" not in pyramid:
        return None
    listed = [{"name": axis} if isinstance(axis, str) else axis for axis in pyramid["axes"]]
    scale, offset = np.ones(len(listed)), np.zeros(len(listed))
    for step in (*level.get("coordinateTransformations", ()), *pyramid.get("coordinateTransformations", ())):
        factor = step["scale"] if step["type"] == "scale" else 1
        shift = step["translation"] if step["type"] == "translation" else 0
        scale, offset = scale * factor, offset * factor + shift
    axes = []
    for axis, step, start in zip(listed, scale, offset, strict=True):
        located = Dimension(axis["name"], step, start, long_name(axis.get("unit")))
        axes.append(Dimension(axis["name"]) if axis.get("type") == "channel" else located)
    return from_dimensions(axes)


def axis_types(axes: Sequence[Dimension]) -> list[str | None]:
    """The last three that are neither time nor channel are space."""
    types = [_TYPES.get(axis.name or "") for axis in axes]
    for place in [place for place, kind in enumerate(types) if kind is None][-3:]:
        types[place] = "space"
    if types.count("space") < 2 or types.count("time") > 1 or types.count("channel") + types.count(None) > 1:
        raise ValueError(
            "OME-Zarr holds two or three axes of space, at most one of time and at most one of channels, "
            f"unlike the axes {tuple(axis.name for axis in axes)}; a plain .zarr holds any"
        )
    return types


def group_attrs(levels: Sequence[Sequence[Dimension]], method: str) -> dict[str, Any]:
    """Each level's axes have names, scales and offsets."""
    axes = []
    for axis, kind in zip(levels[0], axis_types(levels[0]), strict=True):
        unit = unit_of(axis.unit)
        fits = unit and kind == ("time" if unit.is_time else "space")
        fields = {"name": axis.name, "type": kind, "unit": unit.name if unit and fits else None}
        axes.append({name: value for name, value in fields.items() if value})
    datasets = []
    for number, level in enumerate(levels):
        scale = {"type": "scale", "scale": [axis.scale for axis in level]}
        translation = {"type": "translation", "translation": [axis.offset for axis in level]}
        datasets.append({"path": str(number), "coordinateTransformations": [scale, translation]})
    return {"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets, "type": method}]}}
