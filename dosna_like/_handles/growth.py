"""How handles follow the length of a dataset that grows."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dosna_like._grid import KIB, Shape, default_chunks
from dosna_like._handles.slots import Slot
from dosna_like._ranks import Group
from dosna_like._sources.origins import name_of, register
from dosna_like._system.coherence import new_read
from dosna_like.storage import Volume

_SMALL_CHUNK = 64 * KIB  # An append rewrites the last chunk if that is compressed.
_showing = threading.Lock()


def asks_to_grow(maxshape: Any, shape: Shape) -> bool:
    if maxshape is None or (lengths := tuple(maxshape) if np.iterable(maxshape) else (maxshape,)) == shape:
        return False
    if not shape or lengths != (None, *shape[1:]) or not all(shape[1:]):
        raise ValueError(
            f"maxshape={maxshape!r} does not suit the shape {shape}: only the first axis can grow, and its "
            "rows cannot be empty; pass None for it, and the shape's own lengths for the others"
        )
    return True


def growing_chunks(shape: Shape, itemsize: int) -> Shape:
    """One row deep, unless rows are small."""
    row = default_chunks(shape[1:], itemsize)
    return (max(1, _SMALL_CHUNK // (math.prod(row) * itemsize)), *row)


def show_length(slot: Slot, length: int, only_longer: bool = False) -> None:
    with _showing:
        source = slot.get()
        if length > source.layout.shape[0] or (length < source.layout.shape[0] and not only_longer):
            other = source.at_length(length)
            if isinstance(other, Volume) and (name := name_of(source)):
                register(other, name)
            slot.put(other)


def refresh(slot: Slot) -> None:
    new_read()
    for root in slot.roots():
        if root.get().layout.shape:
            show_length(root, root.get().current_length())


def agree_on_lengths(group: Group, call: str, arguments: object) -> None:
    """Collective if any dataset among a call's arguments grows. All ranks then see its present length."""
    if slots := list({id(slot): slot for slot in _growing_slots(arguments)}.values()):
        with group.collective(call, len(slots)):
            lengths = group.first(lambda: [slot.get().current_length() for slot in slots])
            for slot, length in zip(slots, lengths, strict=True):
                show_length(slot, length)


def _growing_slots(value: object) -> Iterator[Slot]:
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _growing_slots(each)
    elif isinstance(slot := getattr(value, "_slot", None), Slot) and slot.grows:
        yield from (root for root in slot.roots() if root.grows)
