"""The arguments with which tifffile writes an array with its axes: as OME, for ImageJ, or as plain pages."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dosna_like._base.geometry import GEOMETRY_ATTR, Dimension, Geometry, dimensions, to_text
from dosna_like._base.grid import Shape
from dosna_like.formats.tiff.description import OME_STEPS, OURS
from dosna_like.formats.units import factor, unit_of
from dosna_like.storage import Layout

_IMAGEJ_TYPES = ("u1", "u2", "i2", "f4")
_RESERVED = ("shape", "axes", "truncated")  # tifffile gives these names a meaning.


def write_options(
    layout: Layout, attrs: Mapping[str, Any], geometry: Geometry | None, ome: bool
) -> dict[str, Any]:
    """The attributes, and the geometry in full, go into the description as JSON."""
    shape = layout.shape
    big = layout.nbytes + 1024 * math.prod(shape[:-2]) > (1 << 32) - (1 << 25)
    options: dict[str, Any] = {"photometric": "minisblack", "bigtiff": big, "ome": ome}
    if geometry is None and not ome:
        return options | {"metadata": _as_shaped(attrs)}
    axes = dimensions(geometry, len(shape))
    letters = letters_for(axes)
    by_letter = {
        letter: axis._replace(scale=axis.scale and abs(axis.scale))
        for letter, axis in zip(letters, axes, strict=True)
    }
    if letters.endswith(("YXS", "SYX")) and (samples := shape[letters.index("S")]) > 1:
        options["planarconfig"] = "contig" if letters[-1] == "S" else "separate"
        options["photometric"] = "rgb" if samples in (3, 4) else "minisblack"
    attrs = {**attrs, GEOMETRY_ATTR: to_text(geometry, shape)} if geometry else attrs
    if ome:
        return options | {"metadata": {"axes": letters, **_ome_keys(by_letter, shape, attrs)}}
    if not big and _suits_imagej(letters, shape, layout.dtype):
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
    return {"resolution": [1 / size for size in sizes]} | (
        {} if own_unit else {"resolutionunit": "CENTIMETER"}
    )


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
                symbol = (
                    unit.symbol
                    if unit.symbol.isascii()
                    else {"micrometer": "micron"}.get(unit.name, unit.name)
                )
                keys["unit" if letter == "X" else f"{letter.lower()}unit"] = symbol
    return keys | {OURS: _as_line(attrs)}


def _ome_keys(by_letter: Mapping[str, Dimension], shape: Shape, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """OME has no size without a unit, so an axis whose unit it lacks gets none."""
    keys: dict[str, Any] = {"Description": f"{OURS}={_as_line(attrs)}"}
    lengths = {letter: n for letter, n in zip(by_letter, shape, strict=True) if letter not in "YXS"}
    planes = list(itertools.product(*map(range, lengths.values())))
    places: dict[str, list[Any]] = {}
    for letter, (_, scale, offset, text) in by_letter.items():
        unit, key = unit_of(text), OME_STEPS.get(letter.lower())
        if scale and key and unit and unit.is_time == (letter == "T"):
            keys |= {key: scale, f"{key}Unit": unit.symbol}
            if offset:
                steps = [dict(zip(lengths, plane, strict=True)).get(letter, 0) for plane in planes]
                place = "DeltaT" if letter == "T" else f"Position{letter}"
                places |= {
                    place: [offset + scale * n for n in steps],
                    f"{place}Unit": [unit.symbol] * len(steps),
                }
    return keys | ({"Plane": places} if places else {})
