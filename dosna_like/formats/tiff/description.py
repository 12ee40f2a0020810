"""What a TIFF file says of its axes, read and written: OME's XML, ImageJ's text, or its resolution tags."""

import collections
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dosna_like.base.geometry import (
    GEOMETRY_ATTR,
    Dimension,
    Geometry,
    dimensions,
    fitted,
    from_dimensions,
    spaced,
    to_text,
)
from dosna_like.base.grid import Shape
from dosna_like.formats.units import factor, long_name, unit_of

_OURS = "dosna_like"
"""The key under which ImageJ's and OME's descriptions hold our attributes, as JSON."""
_TAG_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_OME_STEPS = {"x": "PhysicalSizeX", "y": "PhysicalSizeY", "z": "PhysicalSizeZ", "t": "TimeIncrement"}
_OME_PLACES = {"x": "PositionX", "y": "PositionY", "z": "PositionZ", "t": "DeltaT"}
_IMAGEJ_TYPES = ("u1", "u2", "i2", "f4")
_RESERVED = ("shape", "axes", "truncated")  # tifffile gives these names a meaning.
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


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

    def geometry(self, shape: Shape, dtype: Any, ours: Geometry | None) -> Geometry | None:
        """Ours counts for as long as the file's own fields are those that we would write for it."""
        own = self._fields().geometry(shape)
        if ours is None or (self.ome and "Q" in letters_for(dimensions(ours, 0))):
            return own
        written = _Fields.of(write_options(shape, dtype, {}, ours, bool(self.ome)), shape).geometry(shape)
        return (
            ours if all(map(_is_near, dimensions(own, len(shape)), dimensions(written, len(shape)))) else own
        )

    def _image(self) -> ElementTree.Element:
        """The name is the surer guide, since images without data give no series."""
        images = ElementTree.fromstring(self.ome or "").findall("{*}Image")
        named = [image for image in images if image.get("Name") == self.name]
        return named[0] if len(named) == 1 else images[self.number]

    def _fields(self) -> "_Fields":
        if not self.ome:
            return _Fields(self.axes, self.resolution, self.imagej)
        pixels = self._image().findall("{*}Pixels")[0]
        planes, channels = ([each.attrib for each in pixels.findall(x)] for x in ("{*}Plane", "{*}Channel"))
        return _Fields(self.axes, self.resolution, None, pixels.attrib, planes, channels)


def _is_near(first: Dimension, second: Dimension) -> bool:
    """The tags hold fractions, and so not every number."""
    numbers = np.array([[axis.scale, axis.offset] for axis in (first, second)], float)
    texts = [axis._replace(scale=None, offset=None) for axis in (first, second)]
    return texts[0] == texts[1] and bool(
        np.allclose(numbers[0], numbers[1], rtol=1e-6, atol=0, equal_nan=True)
    )


class _Fields(NamedTuple):
    """What the format itself says of a series."""

    axes: str
    resolution: Sequence[Any]
    imagej: Mapping[str, Any] | None
    pixels: Mapping[str, Any] | None = None
    planes: Sequence[Mapping[str, Any]] = ()
    channels: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def of(cls, options: Mapping[str, Any], shape: Shape) -> "_Fields":
        """Those of a file that tifffile writes with these options."""
        keys, code = options["metadata"], 3 if "resolutionunit" in options else 1
        resolution = [*options.get("resolution", [(1, 1)] * 2), code]
        if not options["ome"]:
            return cls(keys["axes"], resolution, keys if options.get("imagej") else None)
        columns = dict(keys.get("Plane", {}))
        for letter, numbers in _plane_numbers(keys["axes"], shape).items():
            columns[f"The{letter}"] = numbers
        planes = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        channels = [{"Name": str(name)} for name in keys.get("Channel", {}).get("Name", ())]
        return cls(keys["axes"], resolution, None, keys, planes, channels)

    def geometry(self, shape: Shape) -> Geometry | None:
        names = [letter.lower() if letter in "TCZYXS" else None for letter in self.axes]
        if self.pixels is not None:
            known = self._from_ome(self.pixels, dict(zip(names, shape, strict=True)))
        else:
            known = self._from_imagej(self.imagej) if self.imagej else self._from_tags()
        if not known and {*names} <= {None, "y", "x"}:
            return None
        return from_dimensions(fitted([known.get(name or "", Dimension(name)) for name in names], shape))

    def _from_tags(self, unit: str | None = None) -> dict[str, Dimension]:
        *steps, code = self.resolution
        unit = unit or _TAG_UNITS.get(code)
        if unit is None or None in steps:
            return {}
        return {name: Dimension(name, b / a, 0.0, unit) for name, (a, b) in zip("xy", steps, strict=True)}

    def _from_imagej(self, keys: Mapping[str, Any]) -> dict[str, Dimension]:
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

    def _from_ome(self, pixels: Mapping[str, Any], lengths: Mapping[str | None, int]) -> dict[str, Dimension]:
        """The planes give the start and the direction of an axis, and all of it if it has no step."""
        labels = tuple(channel.get("Name", "") for channel in self.channels)
        known = {"c": Dimension("c", coordinates=labels)} if any(labels) else {}
        for name, key in _OME_STEPS.items():
            places, own = self._places(name, lengths.get(name, 1))
            is_whole = len(places) == lengths.get(name) and name in "zt"
            if step := float(pixels.get(key, 0)):
                unit = long_name(pixels.get(f"{key}Unit", "s" if name == "t" else "um"))
                start = places[0] * (factor(own, unit) or 0) if places else 0.0
                descends = is_whole and len(places) > 1 and bool((np.diff(places) < 0).all())
                known[name] = Dimension(name, -abs(step) if descends else step, start, unit)
            elif is_whole and len(set(places)) > 1:
                known[name] = spaced(Dimension(name, unit=own), np.array(places))
        return known

    def _places(self, name: str, length: int) -> tuple[list[float], str | None]:
        """Those of the first planes along an axis, and their unit. Along x and y there is one plane."""
        key, others = _OME_PLACES[name], [f"The{letter}" for letter in "ZCT" if letter != name.upper()]
        line = (x for x in self.planes if key in x and not any(int(x.get(other, 0)) for other in others))
        by_number = {int(plane.get(f"The{name.upper()}", 0)): plane for plane in line}
        planes = [by_number[n] for n in itertools.takewhile(by_number.__contains__, range(length))]
        units = [long_name(plane.get(f"{key}Unit", "s" if name == "t" else None)) for plane in planes]
        places = [float(x[key]) * (factor(own, units[0]) or 1) for x, own in zip(planes, units, strict=True)]
        return places, next(iter(units), None)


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
    """TIFF's letter for each axis. Those whose name and type give none get X, Y, Z, C and T from the end."""
    own = [
        axis.name.upper() if axis.name and axis.name in tuple("tczyxs") and not axis.type else ""
        for axis in axes
    ]
    for place, axis in enumerate(axes):
        by_name = axis.name if axis.name in tuple("TCZYX") else ""
        letter = {"time": "T", "channel": "C"}.get(axis.kind or "") or by_name or ""
        own[place] = own[place] or (letter if letter not in own else "")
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
    tags = {"resolution": list(map(_reciprocal, sizes))}
    return tags if own_unit else tags | {"resolutionunit": "CENTIMETER"}


def _reciprocal(size: float) -> tuple[int, int]:
    """The nearest fraction of 32-bit integers. Older releases of tifffile find a worse one."""
    smaller, larger = Fraction(min(size, 1 / size)).limit_denominator(2**32 - 1).as_integer_ratio()
    return (larger, smaller) if size < 1 else (smaller, larger)


def _as_xml(text: object) -> collections.UserString:
    """Older releases of tifffile escape no quote, and nothing in a `str` that has an entity."""
    return collections.UserString(_NOT_IN_XML.sub(" ", str(text)).replace('"', "'"))


def _as_line(attrs: Mapping[str, Any]) -> str:
    """JSON that cannot be taken for another key, or for markup."""
    return json.dumps(attrs).translate({ord(mark): f"\\u{ord(mark):04x}" for mark in "=<>&"})


def _imagej_keys(by_letter: Mapping[str, Dimension], attrs: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for letter, (_, scale, offset, text, *_) in by_letter.items():
        unit = unit_of(text)
        if scale and letter in "XYZT":
            keys |= {{"Z": "spacing", "T": "finterval"}[letter]: scale} if letter in "ZT" else {}
            keys |= {f"{letter.lower()}origin": -offset / scale} if offset and letter != "T" else {}
            if unit:  # Its description is ASCII.
                word = "micron" if unit.name == "micrometer" else unit.name
                key = "unit" if letter == "X" else f"{letter.lower()}unit"
                keys[key] = unit.symbol if unit.symbol.isascii() else word
    return keys | {_OURS: _as_line(attrs)}


def _plane_numbers(letters: str, shape: Shape) -> dict[str, list[int]]:
    """For each of Z, C and T, the index of each plane along it."""
    lengths = dict.fromkeys(letters.rstrip("YXS") + "ZCT", 1)
    lengths |= {letter: n for letter, n in zip(letters, shape, strict=True) if letter in lengths}
    return dict(
        zip(lengths, np.indices(list(lengths.values())).reshape(len(lengths), -1).tolist(), strict=True)
    )


def _ome_keys(by_letter: Mapping[str, Dimension], shape: Shape, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """OME has no size without a unit, so an axis whose unit it lacks gets none."""
    keys: dict[str, Any] = {"Description": f"{_OURS}={_as_line(attrs)}"}
    numbers, places = _plane_numbers("".join(by_letter), shape), dict[str, list[Any]]()
    for letter, axis in by_letter.items():
        unit, name, listed = unit_of(axis.unit), letter.lower(), axis.coordinates or ()
        if letter == "C" and listed:
            keys["Channel"] = {"Name": list(map(_as_xml, listed))}
        if name not in _OME_STEPS or not unit or unit.is_time != (letter == "T"):
            continue
        steps, place = numbers.get(letter, [0] * len(numbers["Z"])), _OME_PLACES[name]
        if axis.scale:
            keys |= {_OME_STEPS[name]: axis.scale, f"{_OME_STEPS[name]}Unit": unit.symbol}
        if axis.scale and axis.offset:
            places[place] = [axis.offset + axis.scale * n for n in steps]
        elif letter in "ZT" and listed and not isinstance(listed[0], str):
            places[place] = [listed[n] for n in steps]
        places |= {f"{place}Unit": [unit.symbol] * len(steps)} if place in places else {}
    return keys | ({"Plane": places} if places else {})
