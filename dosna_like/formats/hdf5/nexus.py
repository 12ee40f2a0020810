"""NeXus: the default signal of a file, and the axes and the scaling that an NXdata group gives a field."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from dosna_like._graph.arrays import ArraySource
from dosna_like._graph.chunked import through
from dosna_like._graph.views import rearranged
from dosna_like.base.geometry import Dimension, Geometry, dimensions
from dosna_like.base.grid import Array, Region, Shape, whole, within_broadcast
from dosna_like.formats import cf
from dosna_like.formats.dimensions import Shared
from dosna_like.formats.hdf5 import metadata
from dosna_like.formats.hdf5.metadata import as_text, local_member, text_attr
from dosna_like.io.files import File
from dosna_like.storage import Source

Opener = Callable[[File, str], Source]
_TERMS: dict[str, np.ufunc] = {"offset": np.add, "scaling_factor": np.multiply}


def default_signal(group: Any, depth: int = 0) -> str | None:
    """Follow `default` attributes, or else the only entry and its only NXdata, to the signal."""
    if (signal := text_attr(group, "signal")) and group.id.links.exists(signal.encode()):
        return signal
    members = {name: local_member(group, name) for name in group}
    if text_attr(group, "NX_class") == "NXdata":  # Older files mark the dataset itself.
        fields = (name for name, node in members.items() if isinstance(node, h5py.Dataset))
        return next((name for name in fields if text_attr(members[name], "signal") == "1"), None)
    groups = [name for name, node in members.items() if isinstance(node, h5py.Group)]
    names = [name for name in groups if text_attr(members[name], "NX_class") in ("NXentry", "NXdata")]
    if (default := text_attr(group, "default")) in members and members[default] is None:
        return default  # The search goes on in the linked file.
    names = [default] if default in groups else names
    inner = default_signal(members[names[0]], depth + 1) if len(names) == 1 and depth < 8 else None
    return inner and f"{names[0]}/{inner}"


def read_axes(file: File, key: str, shape: Shape, open_field: Opener) -> list[Dimension]:
    """Those of the field at `key`, which may be a link. The list is empty unless NXdata names some."""
    *parents, name = metadata.path_parts(key)
    with metadata.located(file, parent := "/".join(parents)) as (_, group, _):
        if text_attr(group, "NX_class") != "NXdata":
            return []
        with metadata.located(file, key) as (_, field, _):
            names = _axis_names(group, name, field)

    def read(name: str, longest: int) -> tuple[Array | None, dict[str, Any]]:
        """A field's values if it has at most one axis, and its attributes. It may lie in a missing file."""
        with contextlib.suppress(OSError, KeyError):
            source = open_field(file, path := f"{parent}/{name}")
            own, attrs = source.layout.shape, metadata.plain(source.attrs())
            fits = own == () or (len(own) == 1 and 0 < own[0] <= longest)
            return corrected(source, file, path, open_field).peek(whole(own)).ravel() if fits else None, attrs
        return None, {}

    def described(place: int, name: str, length: int) -> Dimension:
        values, attrs = read(name, min(length + 1, cf.LONGEST_AXIS))
        if values is None or len(values) < length:
            return cf.described(cf.named_axis(name, place), None, attrs)
        axis = cf.described(cf.named_axis(name, place), values, attrs)
        return axis if len(values) == length else axis.between()

    pairs = enumerate(zip(names, shape, strict=False))
    found = [Dimension() if name == "." else described(n, name, length) for n, (name, length) in pairs]
    return found if set(names) - {"."} else []


def corrections(file: File, key: str) -> dict[str, str]:
    """The keys of the "offset" and the "scaling_factor" that NXdata gives the field at `key`."""
    *parents, name = metadata.path_parts(key)
    with metadata.located(file, parent := "/".join(parents)) as (_, group, _):
        offered = {f"{name}_{term}": term for term in _TERMS} | {term: term for term in _TERMS}
        present = [field for field in offered if group.id.links.exists(field.encode())]
        if not present or text_attr(group, "NX_class") != "NXdata":
            return {}
        plotted = {
            x for attr in ("signal", "auxiliary_signals", "axes") for x in _texts(group.attrs.get(attr))
        }
        is_signal = name == default_signal(group)  # The older names, without a prefix, are for that alone.
    usable = (field for field in present[::-1] if field not in {name, *plotted})
    return {offered[field]: f"{parent}/{field}" for field in usable if is_signal or field not in _TERMS}


def corrected(stored: Source, file: File, key: str, open_field: Opener) -> Source:
    """`(stored + offset) * scaling_factor`, for the field at `key`, unless that changes nothing."""
    found, shape, terms = corrections(file, key), stored.layout.shape, []
    for term, operation in ((term, operation) for term, operation in _TERMS.items() if term in found):
        own = (source := open_field(file, found[term])).layout.shape
        if math.prod(own) == 1:
            source = ArraySource(number := source.peek(whole(own)).reshape(()))
            if number == operation.identity:
                continue
        elif own in (shape[:1], (*shape[:1], 1)):  # As in NXmx, a number for each frame.
            source = rearranged(source, [0, *[None] * (len(shape) - 1)])
        sides = zip(source.layout.shape[::-1], shape[::-1], strict=False)
        fits = len(source.layout.shape) <= len(shape) and all(n in (1, length) for n, length in sides)
        if not fits or {stored.layout.dtype.kind, source.layout.dtype.kind} - set("biufc"):
            raise ValueError(
                f"{found[term]!r} in {file.path} holds {own} {source.layout.dtype}, which cannot correct the "
                f"{shape} {stored.layout.dtype} of {key!r}; pass decode=False for the stored values"
            )
        terms.append((operation, source))
    return _Corrected(stored, terms) if terms else stored


class _Corrected(cf.Decoded):
    def __init__(self, stored: Source, terms: Sequence[tuple[np.ufunc, Source]]) -> None:
        self._terms, packing = terms, cf.Packing(stored.layout.dtype, {})
        packing.dtype = np.result_type(np.float32, stored.layout.dtype, *(x.layout.dtype for _, x in terms))
        super().__init__(stored, packing)

    def read_into(self, region: Region, out: Array) -> None:
        super().read_into(region, out)
        for operation, term in self._terms:
            operation(
                out, through(term, self.cache).peek(within_broadcast(region, term.layout.shape)), out=out
            )

    def stamp(self) -> str:
        return ascii(
            [super().stamp(), *(x.stamp() if x.layout.shape else x.peek(()).item() for _, x in self._terms)]
        )


def _axis_names(group: Any, name: str, field: Any) -> list[str]:
    """For each axis of a field, or "." where it has none. Errors have the axes of their signal."""
    signals = [text_attr(group, "signal"), *_texts(group.attrs.get("auxiliary_signals"))]
    is_signal = name.removesuffix("_errors") in signals or name == "errors"
    listed = _texts((group if is_signal and "axes" in group.attrs else field).attrs.get("axes"))
    if len(listed) > field.ndim:
        raise ValueError(f"{group.name} names the axes {listed} for the shape {field.shape}")
    names = ["."] * field.ndim
    for place, axis in enumerate(listed):
        spanned = cf.numbers_in(group.attrs.get(f"{axis}_indices"))
        is_moved = len(listed) < field.ndim and len(spanned) == 1 and 0 <= spanned[0] < field.ndim
        names[int(spanned[0]) if is_moved else place] = axis
    is_old_signal = not listed and (is_signal or "signal" in field.attrs)
    return _numbered_axes(group, field.shape) if is_old_signal else names


def _texts(value: Any) -> list[str]:
    """Older files list them in one string."""
    texts = list(map(as_text, np.ravel([] if value is None else value)))
    return [text.strip() for text in (re.split("[:,]", texts[0].strip("[]")) if len(texts) == 1 else texts)]


def _numbered_axes(group: Any, shape: Shape) -> list[str]:
    """The oldest form, in which each field has its `axis`. Number 1 is the last, but writers differ."""
    fields = {name: x for name in group if isinstance(x := local_member(group, name), h5py.Dataset)}
    ranked = sorted(fields, key=lambda name: text_attr(fields[name], "primary") == "1")
    by_number = {text_attr(fields[name], "axis"): name for name in ranked if fields[name].ndim == 1}
    names = [by_number.get(str(number), ".") for number in range(len(shape), 0, -1)]
    for order in (names, names[::-1]):
        if all(x == "." or len(fields[x]) - n in (0, 1) for x, n in zip(order, shape, strict=True)):
            return order
    return ["."] * len(shape)


def describe(dataset: Any, geometry: Geometry | None) -> None:
    """Make a new dataset the file's default signal, with a field for each axis whose positions are known."""
    group, (*parents, signal) = dataset.file, dataset.name.split("/")[1:]
    for depth, name in enumerate(parents, 1):
        group.attrs["default"], group = name, group[name]
        kind = "NXentry" if depth == 1 else "NXsubentry"
        group.attrs["NX_class"] = "NXdata" if depth == len(parents) else kind
    group.attrs["signal"], names = signal, []
    for place, each in enumerate(map(Shared, dimensions(geometry, 0), dataset.shape)):
        if (values := each.positions()) is None:
            names.append(".")
            continue
        offered = each.axis.name or "", f"dim_{place}", f"dim_{place}_2"
        name = next(x for x in offered if re.fullmatch(r"[A-Za-z_]\w*", x, re.ASCII) and x not in group)
        dtype = h5py.string_dtype() if values.dtype.kind == "U" else values.dtype
        field = group.create_dataset(name, data=values.astype(dtype), dtype=dtype)
        field.attrs.update(cf.coordinate_attrs(each.axis))
        group.attrs[f"{name}_indices"] = place
        names.append(name)
    group.attrs.update({"axes": names} if names else {})
