"""What a TIFF file says of its axes, read and written: OME's XML, ImageJ's text, or its resolution tags."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from dosna_like.base.geometry import GEOMETRY_ATTR, Dimension, Geometry, dimensions, from_dimensions, to_text
from dosna_like.base.grid import Shape
from dosna_like.formats.units import factor, long_name, unit_of

_OURS = "dosna_like"
"""The key under which ImageJ's and OME's descriptions hold our attributes, as JSON."""
_TAG_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_OME_STEPS = {"x": "PhysicalSizeX", "y": "PhysicalSizeY", "z": "PhysicalSizeZ", "t": "TimeIncrement"}
_IMAGEJ_TYPES = ("u1", "u2", "i2", "f4")
_RESERVED = ("shape", "axes", "truncated")  # tifffile gives these names a meaning.


class Description:
    """What is kept of an open file. It is parsed only when asked, since it may be nonsense."""

    def __init__(self, tif: Any, series: Any, stacked: bool) -> None:
        self.axes, self.name, tags = "I" * stacked + series.axes, series.name, series.keyframe.tags
        self.resolution = [tags.valueof(name) for name in ("XResolution", "YResolution", "ResolutionUnit")]
        self.imagej, self.ome = tif.imagej_metadata, tif.ome_metadata if series.kind == "ome" else None
        self.number = next((number for number, each in enumerate(tif.series) if each is series), 0)

    def our_attrs(self) -> dict[str, Any] | None:
        """None unless we wrote the file, and had no other place for them."""
        text = (self.imagej or {}).get(_OURS)
        if self.ome and _OURS in self.ome:
            text = (self._image().findtext("{*}Description") or "").partition(f"{_OURS}=")[2]
        return dict(json.loads(text)) if text else None

    def geometry(self) -> Geometry | None:
        known = self._from_ome() if self.ome else self._from_imagej() if self.imagej else self._from_tags()
        names = [letter.lower() if letter in "TCZYXS" else None for letter in self.axes]
        if not known and {*names} <= {None, "y", "x"}:
            return None
        return from_dimensions([known.get(name or "", Dimension(name)) for name in names])

    def _from_tags(self, unit: str | None = None) -> dict[str, Dimension]:
        *steps, code = self.resolution
        unit = unit or _TAG_UNITS.get(code)
        if unit is None or None in steps:
            return {}
        return {name: Dimension(name, b / a, 0.0, unit) for name, (a, b) in zip("xy", steps, strict=True)}

    def _from_imagej(self) -> dict[str, Dimension]:
        keys = self.imagej or {}
        unit, known = long_name(keys.get("unit")), {}
        if unit or "spacing" in keys:
            known = self._from_tags(unit or "pixel")
            known["z"] = Dimension("z", float(keys.get("spacing", 1)), 0.0)
        for name, axis in known.items():
            moved = axis.resampled(-float(keys.get(f"{name}origin", 0)), 1)
            known[name] = moved._replace(unit=long_name(keys.get(f"{name}unit")) or unit)
        if keys.get("finterval"):
            known["t"] = Dimension("t", float(keys["finterval"]), 0.0, long_name(keys.get("tunit", "s")))
        return known

    def _image(self) -> ElementTree.Element:
        """The name is the surer guide, since images without data give no series."""
        images = ElementTree.fromstring(self.ome or "").findall("{*}Image")
        named = [image for image in images if image.get("Name") == self.name]
        return named[0] if len(named) == 1 else images[self.number]

    def _from_ome(self) -> dict[str, Dimension]:
        pixels, known = self._image().findall("{*}Pixels")[0], {}
        first = (p for p in pixels.findall("{*}Plane") if all(p.get(f"The{a}", "0") == "0" for a in "ZCT"))
        plane: Any = next(first, {})
        for name, key in _OME_STEPS.items():
            if step := float(pixels.get(key, 0)):
                unit = long_name(pixels.get(f"{key}Unit", "s" if name == "t" else "um"))
                place = "DeltaT" if name == "t" else f"Position{name.upper()}"
                own = plane.get(f"{place}Unit", "s" if name == "t" else None)
                offset = float(plane.get(place, 0)) * (factor(own, unit) or 0)
                known[name] = Dimension(name, step, offset, unit)
        return known


def write_options(
    shape: Shape, dtype: Any, attrs: Mapping[str, Any], geometry: Geometry | None, ome: bool
) -> dict[str, Any]:
    """The attributes, and the geometry in full, go into the description as JSON."""
    big = math.prod(shape) * dtype.itemsize + 1024 * math.prod(shape[:-2]) > (1 << 32) - (1 << 25)
    options: dict[str, Any] = {"photometric": "minisblack", "bigtiff": big, "ome": ome}
    if geometry is None and not ome:
        return options | {"metadata": _as_shaped(attrs)}
    axes = dimensions(geometry, len(shape))
    letters = letters_for(axes)
    unsigned = (axis._replace(scale=axis.scale and abs(axis.scale)) for axis in axes)
    by_letter = dict(zip(letters, unsigned, strict=True))
    if letters.endswith(("YXS", "SYX")) and (samples := shape[letters.index("S")]) > 1:
        options["planarconfig"] = "contig" if letters[-1] == "S" else "separate"
        options["photometric"] = "rgb" if samples in (3, 4) else "minisblack"
    attrs = {**attrs, GEOMETRY_ATTR: to_text(geometry, shape)} if geometry else attrs
    if ome:
        return options | {"metadata": {"axes": letters, **_ome_keys(by_letter, shape, attrs)}}
    if not big and _suits_imagej(letters, shape, dtype):
        metadata = {"axes": letters, **_imagej_keys(by_letter, attrs)}
        return options | {"imagej": True, "metadata": metadata, **_resolution_tags(by_letter, own_unit=True)}
    attrs = {name: value for name, value in attrs.items() if (name, value) != ("axes", letters)}
    tags = _resolution_tags(by_letter, own_unit=False) if "YX" in letters[-3:] else {}
    return options | {"metadata": {**_as_shaped(attrs), "axes": letters}, **tags}


def _as_shaped(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name}_" if name in _RESERVED else name: value for name, value in attrs.items()}


def ome_order(geometry: Geometry | None, ndim: int) -> list[int]:
    """OME-TIFF has its axes in any order, so long as they end in Y, X and the samples."""
    letters = letters_for(dimensions(geometry, ndim))
    if "Q" in letters or not {"Y", "X"} <= set(letters):
        raise ValueError(
            f"OME-TIFF holds the axes y and x, and perhaps t, c, z and s, but this array has {letters}; "
            "give it a geometry with those names, or write a plain .tif"
        )
    return sorted(range(ndim), key=lambda axis: "YXS".find(letters[axis]))


def letters_for(axes: Sequence[Dimension]) -> str:
    """TIFF's letter for each axis. Those with other names, or none, take X, Y, Z, C and T from the end."""
    own = [axis.name.upper() if axis.name and axis.name in tuple("tczyxs") else "" for axis in axes]
    free = [letter for letter in "TCZYX" if letter not in own]
    return "".join(reversed([letter or (free.pop() if free else "Q") for letter in reversed(own)]))


def _suits_imagej(letters: str, shape: Shape, dtype: Any) -> bool:
    """It has few types and one order of axes, and readers drop its axes of length 1."""
    in_order = "".join(letter for letter in "TZCYXS" if letter in letters) == letters
    colour_fits = "S" not in letters or (shape[-1], dtype.str[1:]) == (3, "u1")
    return in_order and "YX" in letters and colour_fits and dtype.str[1:] in _IMAGEJ_TYPES and 1 not in shape


def _resolution_tags(by_letter: Mapping[str, Dimension], own_unit: bool) -> dict[str, Any]:
    """Arguments for tifffile. The tags count per centimetre, unless the description names their unit."""
    axes = [by_letter.get(letter, Dimension()) for letter in "XY"]
    sizes = [(axis.scale or 0) * (1 if own_unit else factor(axis.unit, "cm") or 0) for axis in axes]
    if not all(1e-9 < size < 1e9 for size in sizes):
        return {}
    tags = {"resolution": [1 / size for size in sizes]}
    return tags if own_unit else tags | {"resolutionunit": "CENTIMETER"}


def _as_line(attrs: Mapping[str, Any]) -> str:
    """JSON that cannot be taken for another key, or for markup."""
    return json.dumps(attrs).translate({ord(mark): f"\\u{ord(mark):04x}" for mark in "=<>&"})


def _imagej_keys(by_letter: Mapping[str, Dimension], attrs: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for letter, (_, scale, offset, text) in by_letter.items():
        unit = unit_of(text)
        if scale and letter in "XYZT":
            keys |= {{"Z": "spacing", "T": "finterval"}[letter]: scale} if letter in "ZT" else {}
            keys |= {f"{letter.lower()}origin": -offset / scale} if offset and letter != "T" else {}
            if unit:  # Its description is ASCII.
                word = "micron" if unit.name == "micrometer" else unit.name
                key = "unit" if letter == "X" else f"{letter.lower()}unit"
                keys[key] = unit.symbol if unit.symbol.isascii() else word
    return keys | {_OURS: _as_line(attrs)}


def _ome_keys(by_letter: Mapping[str, Dimension], shape: Shape, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """OME has no size without a unit, so an axis whose unit it lacks gets none."""
    keys: dict[str, Any] = {"Description": f"{_OURS}={_as_line(attrs)}"}
    lengths = {letter: n for letter, n in zip(by_letter, shape, strict=True) if letter not in "YXS"}
    planes = list(itertools.product(*map(range, lengths.values())))
    places: dict[str, list[Any]] = {}
    for letter, (_, scale, offset, text) in by_letter.items():
        unit, key = unit_of(text), _OME_STEPS.get(letter.lower())
        if scale and key and unit and unit.is_time == (letter == "T"):
            keys |= {key: scale, f"{key}Unit": unit.symbol}
            if offset:
                steps = [dict(zip(lengths, plane, strict=True)).get(letter, 0) for plane in planes]
                place = "DeltaT" if letter == "T" else f"Position{letter}"
                places[place] = [offset + scale * n for n in steps]
                places[f"{place}Unit"] = [unit.symbol] * len(steps)
    return keys | ({"Plane": places} if places else {})
