"""The attributes of datasets and pools, limited to the values that every backend gives back alike."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import numpy as np

from dosna_like._execute.job import Job
from dosna_like._execute.target import check_dtype
from dosna_like._graph.locating import HISTORY_ATTR, SHRINKS_ATTR, geometries, visible
from dosna_like._graph.views import attrs_left_out
from dosna_like.base.errors import listing, suggestion, warn
from dosna_like.base.geometry import GEOMETRY_ATTR, Geometry, is_skewed
from dosna_like.formats.export import Kept
from dosna_like.storage import Source

_HIDDEN = GEOMETRY_ATTR, SHRINKS_ATTR, HISTORY_ATTR


class Attributed(Protocol):
    """A source, or what stands in for one."""

    def attrs(self) -> dict[str, Any]: ...

    def attr(self, name: str) -> Any: ...


class Reader:
    """For attributes that are read all at once."""

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read

    def attrs(self) -> dict[str, Any]:
        return self._read()

    def attr(self, name: str) -> Any:
        return self.attrs()[name]


class Attributes(MutableMapping[str, Any]):
    """Reading is independent. Each change is collective, and happens wholly or not at all."""

    def __init__(
        self, source: Callable[[], Attributed], change: Callable[[dict[Any, Any], list[Any]], None]
    ) -> None:
        self._source, self._change = source, change

    def __getitem__(self, name: str) -> Any:
        source = self._source()
        # Only a plain name can be looked up as it is. HDF5 would end it at a NUL, for example.
        if isinstance(name, str) and name.isprintable() and name not in ("", *_HIDDEN):
            with contextlib.suppress(KeyError):
                return source.attr(name)
        attrs = visible(source.attrs())
        if name not in attrs:
            raise missing(name, attrs)
        return attrs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(visible(self._source().attrs())))

    def __len__(self) -> int:
        return len(visible(self._source().attrs()))

    def __setitem__(self, name: str, value: Any) -> None:
        self._change({name: value}, [])

    def __delitem__(self, name: str) -> None:
        self._change({}, [name])

    def update(self, other: Any = (), /, **more: Any) -> None:
        self._change(dict(other) | more, [])

    def clear(self) -> None:
        self._change({}, list(self))

    def __repr__(self) -> str:
        return repr(dict(sorted(visible(self._source().attrs()).items())))


class Changes:
    """Those that wait for a writer's commit. A value of None removes an attribute."""

    def __init__(self, stored: Callable[[], dict[str, Any]], check_open: Callable[[], None]) -> None:
        self._stored, self._check_open = stored, check_open
        self.changes: dict[str, Any] = {}

    def mapping(self) -> Attributes:
        return Attributes(lambda: Reader(self._attrs), self._change)

    def _attrs(self) -> dict[str, Any]:
        merged = self._stored() | copy.deepcopy(self.changes)
        return {name: value for name, value in merged.items() if value is not None}

    def _change(self, changes: dict[Any, Any], removed: list[Any]) -> None:
        self._check_open()
        self.changes |= checked(changes, removed, lambda: set(visible(self._attrs())))


def checked(changes: Mapping[Any, Any], removed: list[Any], names: Callable[[], set[str]]) -> dict[str, Any]:
    """What to pass to a store. `names` gives those that there are, and is called only for a removal."""
    values = {name: storable(name, value) for name, value in changes.items()}
    present = names() if removed else set()
    for name in removed:
        if name not in present:
            raise missing(name, present)
    return values | dict.fromkeys(removed)


def missing(name: str, attrs: Iterable[str]) -> KeyError:
    return KeyError(f"there is no attribute {name!r}{suggestion(name, sorted(attrs))}")


def storable(name: object, value: Any) -> Any:
    """The value as text, a NumPy scalar, or a NumPy array; an array of text has the type object."""
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be text, not {type(name).__name__}")
    if name == GEOMETRY_ATTR:
        raise ValueError(f"the attribute {name!r} is reserved; assign to ds.geometry instead")
    if name in _HIDDEN:
        raise ValueError(f"the attribute {name!r} is reserved; choose another name")
    if not 0 < len(_text(name, name).encode()) < 1 << 15:
        raise ValueError("an attribute's name must have between 1 and 32,767 bytes")
    if isinstance(value, str):
        return _text(name, value)
    try:
        array = np.array(value)
        if array.dtype.kind in "UTO":
            items = np.array(value, object)
            if all(isinstance(item, str) for item in items.flat):
                return np.array([_text(name, item) for item in items.flat], object).reshape(items.shape)[()]
            if all(isinstance(item, bytes) for item in items.flat):
                array = items.astype(bytes)
        check_dtype(array.dtype)
    except TypeError:
        raise TypeError(
            f"attribute {name!r} cannot hold {value!r:.60}: use text, a number, or an array of either "
            "(and json.dumps for anything else)"
        ) from None
    return array[()]


def _text(name: str, text: str) -> str:
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ValueError(f"attribute {name!r} has a NUL or invalid Unicode in its text; store it as bytes")
    return str(text)


def portable(attrs: Mapping[str, Any]) -> Kept:
    """Those of another library's attributes that a dataset can hold."""
    kept = {}
    for name, value in attrs.items():
        if isinstance(value, str) and value.encode(errors="replace").decode() != value:
            value = value.encode(errors="surrogateescape")  # This is how h5py shows text that is not UTF-8.
        with contextlib.suppress(TypeError, ValueError):
            kept[name] = storable(name, value)
    why = "A dataset holds only text, numbers and arrays of either; store anything else with json.dumps"
    return Kept(kept, [name for name in attrs if name not in kept], why)


def carried(job: Job, source: Source, keep: Callable[[Mapping[str, Any]], Kept] = portable) -> dict[str, Any]:
    """Collective. The attributes for a copy or an export. Every rank warns of those that it cannot keep."""
    kept, stale = job.group.first(lambda: (keep(visible(source.attrs())), attrs_left_out(source)))
    if stale:
        warn(f"{job.call} leaves out {listing(stale)} from the attributes, since its geometry has changed")
    return reported(job, kept)


def reported(job: Job, kept: Kept) -> dict[str, Any]:
    """The attributes that are kept, after a warning that names the others."""
    if kept.lost:
        names = f"attribute{'s' * (len(kept.lost) > 1)} {listing(kept.lost, len(kept.lost))}"
        warn(f"{job.call} cannot keep the {names}. {kept.why}.")
    return kept.attrs


def carried_geometry(job: Job, source: Source) -> Geometry | None:
    """Collective. The geometry for a result. Every rank warns if a skew is lost on the way."""

    def found() -> tuple[Geometry | None, bool]:
        own, *others = geometries(source)
        return own, not is_skewed(own) and any(map(is_skewed, others))

    geometry, lost = job.group.first(found)
    if lost:
        warn(
            f"{job.call} cannot keep the skew of its input's cell, so its axes count as being at right angles"
        )
    return geometry
