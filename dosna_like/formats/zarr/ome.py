"""OME-Zarr's metadata: read from the versions 0.1 to 0.6, and written as 0.5."""

import itertools
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dosna_like.base.geometry import Dimension, Geometry, fitted, from_dimensions
from dosna_like.base.grid import Array, Shape
from dosna_like.formats.units import long_name, unit_of
from dosna_like.formats.zarr.documents import Document, group_document

_COLOURS = "00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF"


def _namespace(attrs: Mapping[str, Any]) -> Any:
    return attrs["ome"] if isinstance(attrs.get("ome"), dict) else attrs


def levels_of(attrs: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """For the path of each level in a group: its image and its own entry. The finest comes first."""
    listed, found = _namespace(attrs).get("multiscales"), dict[str, tuple[Any, Any]]()
    for image in listed if isinstance(listed, list) else ():
        for level in image.get("datasets") or () if isinstance(image, dict) else ():
            if isinstance(level, dict) and isinstance(level.get("path"), str):
                found.setdefault(posixpath.normpath(level["path"]), (image, level))
    return found


def level_geometry(attrs: Mapping[str, Any], path: str, shape: Shape) -> Geometry | None:
    """In the image's own coordinates. Before 0.4 there is no spacing, and before 0.3 always five axes."""
    image, level = levels_of(attrs)[path]
    steps = level.get("coordinateTransformations") or []
    if systems := {each["name"]: each["axes"] for each in image.get("coordinateSystems", ())}:
        output = steps[0]["output"]
        listed = systems[output if isinstance(output, str) else output["name"]]
    else:
        listed = image.get("axes") or ("tczyx" if len(shape) == 5 else ())
        steps = [*steps, *(image.get("coordinateTransformations") or ())]
    listed = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    scale, offset = _composed(steps, np.ones(len(listed)), np.zeros(len(listed)))
    channels = (_namespace(attrs).get("omero") or {}).get("channels") or ()
    labels = tuple(str(channel.get("label") or "") for channel in channels)
    axes, untyped = [], "other" if any(each.get("type") for each in listed) else None
    for each, step, start in zip(listed, scale, offset, strict=True):
        axis = Dimension(each["name"], type=each.get("type"))
        if axis.kind == "channel":
            axis = axis._replace(coordinates=labels if any(labels) else None)
        elif steps:
            axis = axis._replace(scale=step, offset=start, unit=long_name(each.get("unit")))
        axes.append(axis if axis.kind else axis._replace(type=untyped))
    return from_dimensions(fitted(axes, shape)) if axes else None


def _composed(steps: Sequence[Any], scale: Array, offset: Array) -> tuple[Array, Array]:
    for step in steps:
        if step["type"] == "sequence":
            scale, offset = _composed(step["transformations"], scale, offset)
        elif step["type"] == "scale":
            scale, offset = scale * step["scale"], offset * step["scale"]
        elif step["type"] == "translation":
            offset = offset + step["translation"]
        elif step["type"] != "identity":
            raise ValueError(f"a level has a transformation of the type {step['type']!r}")
    return scale, offset


def axis_types(axes: Sequence[Dimension]) -> list[str | None]:
    """The last of those that have no type are space, until there are three."""
    types = [axis.kind for axis in axes]
    for place in [place for place, kind in enumerate(types) if kind is None][::-1]:
        types[place] = "space" if types.count("space") < 3 else None
    spatial, timed = types.count("space"), types.count("time")
    if spatial not in (2, 3) or timed > 1 or len(types) - spatial - timed > 1:
        raise ValueError(
            "OME-Zarr holds two or three axes of space, at most one of time and at most one of channels, "
            f"unlike the axes {tuple(axis.name for axis in axes)}; a plain .zarr holds any"
        )
    return types


def unit_name(axis: Dimension) -> str | None:
    """Its unit, if OME-Zarr knows that for an axis of its type."""
    unit = unit_of(axis.unit)
    return unit.name if unit and axis.kind == ("time" if unit.is_time else "space") else None


def pyramid_document(
    levels: Sequence[Sequence[Dimension]], method: str, channels: list[Document]
) -> Document:
    """Each level's axes have names, types, scales and offsets."""
    described = ({"name": axis.name, "type": axis.kind, "unit": unit_name(axis)} for axis in levels[0])
    axes, datasets = [{name: value for name, value in each.items() if value} for each in described], []
    for number, level in enumerate(levels):
        scale = {"type": "scale", "scale": [axis.scale for axis in level]}
        translation = {"type": "translation", "translation": [axis.offset for axis in level]}
        datasets.append({"path": str(number), "coordinateTransformations": [scale, translation]})
    image = {"axes": axes, "datasets": datasets, "type": method}
    display = {"omero": {"channels": channels}} if channels else {}
    return group_document({"ome": {"version": "0.5", "multiscales": [image], **display}})


def channel_documents(labels: Sequence[object], samples: Iterable[Array]) -> list[Document]:
    """A channel that has a name must have a colour and a window too, which spans a sample of its values."""
    found = []
    for label, sample, colour in zip(labels, samples, itertools.cycle(_COLOURS), strict=False):
        finite = sample[np.isfinite(sample)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        high = high if high > low else low + 1
        limits = np.iinfo(sample.dtype) if sample.dtype.kind in "iu" else None
        least, most = (limits.min, max(high, limits.max)) if limits else (low, high)
        window = {"min": least, "max": most, "start": low, "end": high}
        found.append({"label": str(label), "color": colour, "window": window})
    return found
