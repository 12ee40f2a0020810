"""How handles follow the length of a dataset that grows."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from dosna_like._comm import Group
from dosna_like._dataset.slots import Slot
from dosna_like._graph.locating import SHRINKS_ATTR
from dosna_like._graph.origins import name_of, register
from dosna_like.base.grid import KIB, Shape, default_chunks
from dosna_like.formats.watched import FileSource
from dosna_like.io import coherence
from dosna_like.io.coherence import new_read
from dosna_like.io.files import File
from dosna_like.storage import Source, Volume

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


def note_shrink(group: Group, volume: Volume, length: int) -> None:
    """Collective. A follower may not look again before the dataset has grown past its old length."""
    volume.update_attrs({SHRINKS_ATTR: np.array([group.first(lambda: _shrinks(volume)[0]) + 1, length])})


def _shrinks(source: Source) -> list[int]:
    """How often it has shrunk, and to what length the last time."""
    with contextlib.suppress(KeyError):
        if isinstance(source, Volume) and source.layout.growing:
            return list(map(int, source.at_length(0).attr(SHRINKS_ATTR)))
    return [0, 0]


def follow(slot: Slot, start: int, timeout: float | None) -> Iterator[slice]:
    """The runs of new rows. Raises where waiting would be in vain, or rows would be skipped."""
    since, roots = time.monotonic(), slot.roots()
    counts = [_shrinks(root.get())[0] for root in roots]
    seen = [0] * len(roots)
    while True:
        gone = [root for root in roots if _is_replaced(root.get())]  # Its last rows still come first.
        refresh(slot)
        for number, root in enumerate(roots):
            source, before = root.get(), counts[number]
            counts[number], kept = _shrinks(source)
            length = next(iter(source.layout.shape), 0)
            lowest = (
                length if counts[number] <= before else min(length, kept * (counts[number] == before + 1))
            )
            if lowest < seen[number]:
                raise OSError(
                    f"{root.name!r} has shrunk below the {seen[number]} rows that follow() had reached; "
                    "follow it again from the row that you need"
                )
            seen[number] = length
        if (stop := slot.get().layout.shape[0]) > start:
            yield slice(start, stop)
            start, since = stop, time.monotonic()
        elif gone:
            raise FileNotFoundError(
                f"another job has replaced or deleted {gone[0].name!r}, so no rows will follow; "
                f"open it again, and follow it from row {start}"
            )
        elif timeout is not None and time.monotonic() - since >= timeout:
            return
        else:
            time.sleep(min(0.05, 0.001 + (time.monotonic() - since) / 10))


def _is_replaced(source: Source) -> bool:
    """An open file stays readable under no name. Other sources raise by themselves."""
    return isinstance(source, FileSource) and not _has_name(source.file)


def _has_name(file: File) -> bool:
    with contextlib.suppress(FileNotFoundError), coherence.open_current(file.path) as named:
        return file.is_same(named)
    return False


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
