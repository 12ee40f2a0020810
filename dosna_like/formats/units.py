"""The names of units. Readers give the long ones, which are OME-Zarr's."""

from decimal import Decimal
from typing import NamedTuple


class Unit(NamedTuple):
    name: str
    symbol: str
    """As OME-TIFF writes it."""
    size: float
    """In metres or seconds."""
    is_time: bool = False


_LARGE = "yotta Y", "zetta Z", "exa E", "peta P", "tera T", "giga G", "mega M", "kilo k"
_SMALL = "milli m", "micro \N{MICRO SIGN}", "nano n", "pico p", "femto f", "atto a", "zepto z", "yocto y"
_POWERS = dict(zip((*_LARGE, " ", *_SMALL), range(24, -25, -3), strict=True))
_POWERS |= {"hecto h": 2, "deca da": 1, "deci d": -1, "centi c": -2}
_SYNONYMS = {
    "angstrom": "a \N{ANGSTROM SIGN}",
    "micrometer": "um micron microns \N{GREEK SMALL LETTER MU}m \\u00b5m",
    "inch": "inches",
    "foot": "feet",
    "microsecond": "us \N{GREEK SMALL LETTER MU}s",
    "millisecond": "msec",
    "second": "sec",
    "hour": "hr",
}
_UNITS = [
    *(
        Unit(prefix + name, symbol + name[0], float(f"1e{power}"), name == "second")
        for words, power in _POWERS.items()
        for prefix, symbol in [words.split(" ")]
        for name in ("meter", "second")
    ),
    Unit("angstrom", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", 1e-10),
    Unit("inch", "in", 0.0254),
    Unit("foot", "ft", 0.3048),
    Unit("yard", "yd", 0.9144),
    Unit("mile", "mi", 1609.344),
    Unit("parsec", "pc", 3.0856775814913673e16),
    Unit("minute", "min", 60, True),
    Unit("hour", "h", 3600, True),
    Unit("day", "d", 86400, True),
]
_BY_SYMBOL = {unit.symbol: unit for unit in _UNITS}
_BY_WORD = {
    word.lower(): unit
    for unit in _UNITS
    for name in (unit.name, unit.name.replace("meter", "metre"))
    for word in (name, name + "s", *_SYNONYMS.get(unit.name, "").split())
}


def unit_of(text: str | None) -> Unit | None:
    return _BY_SYMBOL.get(text or "") or _BY_WORD.get((text or "").lower())


def long_name(text: str | None) -> str | None:
    """A unit that we do not know keeps its text."""
    unit = unit_of(text)
    return unit.name if unit else None if text in ("", "pixel", "pixels", "reference frame") else text


def factor(old: str | None, new: str | None) -> float | None:
    """What turns numbers in one unit into the other, if that is known."""
    a, b = unit_of(old), unit_of(new)
    if a and b and a.is_time == b.is_time:
        return float(Decimal(repr(a.size)) / Decimal(repr(b.size)))
    return 1.0 if old == new else None
