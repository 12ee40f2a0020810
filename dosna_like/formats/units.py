"""The names of units. Readers give the long ones, which are OME-Zarr's."""

from typing import NamedTuple


class Unit(NamedTuple):
    name: str
    symbol: str
    """As OME-TIFF writes it."""
    size: float
    """In metres or seconds."""
    is_time: bool = False


_UNITS = {
    Unit("picometer", "pm", 1e-12): "",
    Unit("angstrom", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", 1e-10): "a \N{ANGSTROM SIGN}",
    Unit("nanometer", "nm", 1e-9): "",
    Unit("micrometer", "\N{MICRO SIGN}m", 1e-6): "um micron microns \N{GREEK SMALL LETTER MU}m \\u00b5m",
    Unit("millimeter", "mm", 1e-3): "",
    Unit("centimeter", "cm", 1e-2): "",
    Unit("inch", "in", 0.0254): "inches",
    Unit("meter", "m", 1): "",
    Unit("kilometer", "km", 1e3): "",
    Unit("nanosecond", "ns", 1e-9, True): "",
    Unit("microsecond", "\N{MICRO SIGN}s", 1e-6, True): "us",
    Unit("millisecond", "ms", 1e-3, True): "msec",
    Unit("second", "s", 1, True): "sec",
    Unit("minute", "min", 60, True): "",
    Unit("hour", "h", 3600, True): "hr",
    Unit("day", "d", 86400, True): "",
}
_BY_SYMBOL = {unit.symbol: unit for unit in _UNITS}
_BY_WORD = {
    word.lower(): unit
    for unit, others in _UNITS.items()
    for name in (unit.name, unit.name.replace("meter", "metre"))
    for word in (name, name + "s", *others.split())
}


def unit_of(text: str | None) -> Unit | None:
    return _BY_SYMBOL.get(text or "") or _BY_WORD.get((text or "").lower())


def long_name(text: str | None) -> str | None:
    """A unit that we do not know keeps its text."""
    unit = unit_of(text)
    return unit.name if unit else None if text in ("", "pixel", "pixels") else text


def factor(old: str | None, new: str | None) -> float | None:
    """What turns numbers in one unit into the other, if that is known."""
    a, b = unit_of(old), unit_of(new)
    return 1.0 if old == new else a.size / b.size if a and b and a.is_time == b.is_time else None
