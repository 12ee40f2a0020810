"""What a TIFF file says of its axes: in OME's XML, in ImageJ's text, or in its resolution tags."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dosna_like._base.geometry import Dimension, Geometry, from_dimensions
from dosna_like.formats.units import factor, long_name

OURS = "dosna_like"
"""The key under which ImageJ's and OME's descriptions hold our attributes, as JSON."""
_TAG_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
OME_STEPS = {"x": "PhysicalSizeX", "y": "PhysicalSizeY", "z": "PhysicalSizeZ", "t": "TimeIncrement"}


class Description(NamedTuple):
    """What is kept of an open file. It is parsed only when asked, since it may be nonsense."""

    axes: str
    resolution: Sequence[Any]
    """The tags for x, y and their unit."""
    imagej: Mapping[str, Any] | None
    ome: str | None
    image: tuple[int, str]
    """The place of the series, and its name."""

    @classmethod
    def of(cls, tif: Any, series: Any, stacked: bool) -> "Description":
        tags = series.keyframe.tags
        resolution = [tags.valueof(name) for name in ("XResolution", "YResolution", "ResolutionUnit")]
        ome = tif.ome_metadata if series.kind == "ome" else None
        place = next((number for number, each in enumerate(tif.series) if each is series), 0)
        return cls("I" * stacked + series.axes, resolution, tif.imagej_metadata, ome, (place, series.name))

    def our_attrs(self) -> dict[str, Any] | None:
        """None unless we wrote the file, and had no other place for them."""
        text = (self.imagej or {}).get(OURS)
        if self.ome and OURS in self.ome:
            text = (self._image().findtext("{*}Description") or "").partition(f"{OURS}=")[2]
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
            known = self._from_tags(unit or "pixel") | {
                "z": Dimension("z", float(keys.get("spacing", 1)), 0.0)
            }
        for name, axis in known.items():
            moved = axis.resampled(-float(keys.get(f"{name}origin", 0)), 1)
            known[name] = moved._replace(unit=long_name(keys.get(f"{name}unit")) or unit)
        if keys.get("finterval"):
            known["t"] = Dimension("t", float(keys["finterval"]), 0.0, long_name(keys.get("tunit", "s")))
        return known

    def _image(self) -> ElementTree.Element:
        """The name is the surer guide, since images without data give no series."""
        images = ElementTree.fromstring(self.ome or "").findall("{*}Image")
        named = [image for image in images if image.get("Name") == self.image[1]]
        return named[0] if len(named) == 1 else images[self.image[0]]

    def _from_ome(self) -> dict[str, Dimension]:
        pixels, known = self._image().findall("{*}Pixels")[0], {}
        first = (p for p in pixels.findall("{*}Plane") if all(p.get(f"The{a}", "0") == "0" for a in "ZCT"))
        plane: Any = next(first, {})
        for name, key in OME_STEPS.items():
            if step := float(pixels.get(key, 0)):
                unit = long_name(pixels.get(f"{key}Unit", "s" if name == "t" else "um"))
                place = "DeltaT" if name == "t" else f"Position{name.upper()}"
                own = plane.get(f"{place}Unit", "s" if name == "t" else None)
                known[name] = Dimension(
                    name, step, float(plane.get(place, 0)) * (factor(own, unit) or 0), unit
                )
        return known
