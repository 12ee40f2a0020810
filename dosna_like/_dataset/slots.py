"""What a handle shows. A dataset may be replaced, renamed or grow, and its handles and expressions follow."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dosna_like._comm import Group
from dosna_like._graph.locating import SHRINKS_ATTR
from dosna_like._graph.origins import name_of, register
from dosna_like.base.grid import Array
from dosna_like.formats.watched import FileSource
from dosna_like.io import coherence
from dosna_like.io.coherence import new_read
from dosna_like.storage import Source, Volume


class Step(NamedTuple):
    """How an array follows from others, as its history tells it."""

    form: str
    """It has {} for each operand."""
    operands: Sequence["Slot | str"]
    arguments: Mapping[str, Any]
    """Further ones, if the form ends in a bracket."""


class Slot:
    """Holds the source that a dataset's handle shows."""

    _changes: ClassVar = itertools.count(1)
    _showing: ClassVar = threading.Lock()
    latest_change = 0
    """Of any slot. While it stays the same, no derived slot needs a second look."""
    _parents: Sequence["Slot"] = ()
    _base: "Slot | None" = None
    step: Step | None = None

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self._source: Source | None = source
        self._gone: Callable[[], Exception] = ValueError

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.base.name, self.get())

    @property
    def base(self) -> "Slot":
        """The slot whose name it goes by."""
        return self._base or self

    @property
    def grows(self) -> bool:
        """Whether it shows a stored dataset that grows, or something made from one."""
        return isinstance(self._source, Volume) and self._source.layout.growing

    def roots(self) -> list["Slot"]:
        """The slots of the datasets and arrays under it."""
        found, pending = dict.fromkeys([self]), [self]
        for slot in pending:
            pending += [each for each in dict.fromkeys(slot._parents) if each not in found]
            found |= dict.fromkeys(slot._parents)
        return [slot for slot in found if not slot._parents]

    def get(self) -> Source:
        if (source := self._source) is None:
            raise self._gone()
        return source

    def put(self, source: Source) -> None:
        self._source, Slot.latest_change = source, next(self._changes)

    def empty(self, error: Callable[[], Exception]) -> None:
        self._gone, self._source, Slot.latest_change = error, None, next(self._changes)

    def show_length(self, length: int, only_longer: bool = False) -> None:
        with self._showing:
            source = self.get()
            if length > source.layout.shape[0] or (length < source.layout.shape[0] and not only_longer):
                other = source.at_length(length)
                if isinstance(other, Volume) and (name := name_of(source)):
                    register(other, name)
                self.put(other)

    def refresh(self) -> None:
        """Show the present length of each dataset and file under it."""
        new_read()
        for root in self.roots():
            if isinstance(source := root.get(), Volume):
                source.await_commit()
            if source.layout.shape:
                root.show_length(root.get().current_length())


class DerivedSlot(Slot):
    """Holds `derive(*sources)`, and makes it anew when a dataset under it has been replaced."""

    grows = False

    def __init__(
        self, parents: Sequence[Slot], derive: Callable[..., Source], base: Slot | None = None
    ) -> None:
        self._parents, self._derive, self._base = parents, derive, (base or parents[0]).base
        self._seen, sources = Slot.latest_change, [parent.get() for parent in parents]
        self._made, self.grows = (sources, derive(*sources)), any(parent.grows for parent in parents)

    def get(self) -> Source:
        now = Slot.latest_change
        pending = [self] if self._seen != now else []
        while pending:  # A chain may be too long for recursion.
            slot = pending[-1]
            if stale := [x for x in slot._parents if isinstance(x, DerivedSlot) and x._seen < now]:
                pending += stale
                continue
            sources = [parent.get() for parent in slot._parents]
            if any(new is not old for new, old in zip(sources, slot._made[0], strict=True)):
                slot._made = sources, slot._derive(*sources)
            pending.pop()._seen = now
        return self._made[1]


def note_shrink(group: Group, volume: Volume, length: int) -> None:
    """Collective. A follower may not look again before the dataset has grown past its old length."""
    volume.update_attrs({SHRINKS_ATTR: group.first(lambda: next_shrink(volume, length))})


def next_shrink(volume: Volume, length: int) -> Array:
    """The value of the attribute that tells followers of it."""
    return np.array([_shrinks(volume)[0] + 1, length])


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
        slot.refresh()
        for number, root in enumerate(roots):
            source, before = root.get(), counts[number]
            counts[number], kept = _shrinks(source)
            length = next(iter(source.layout.shape), 0)
            unseen = counts[number] - before  # Of several shrinks, only the last has left its length.
            lowest = length if unseen <= 0 else min(length, kept) if unseen == 1 else 0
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
    if not isinstance(source, FileSource):
        return False
    with contextlib.suppress(FileNotFoundError), coherence.open_current(source.file.path) as named:
        return not source.file.is_same(named)
    return True


def agree_on_lengths(group: Group, call: str, arguments: object) -> None:
    """Collective if any dataset among a call's arguments grows. All ranks then see its present length."""
    roots = (root for slot in slots_in(arguments) if slot.grows for root in slot.roots() if root.grows)
    if slots := list(dict.fromkeys(roots)):
        with group.collective(call, len(slots)):
            lengths = group.first(lambda: [slot.get().current_length() for slot in slots])
            for slot, length in zip(slots, lengths, strict=True):
                slot.show_length(length)


def slots_in(value: object) -> Iterator[Slot]:
    """Those of the arrays among a call's arguments."""
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from slots_in(each)
    elif isinstance(slot := getattr(value, "_slot", None), Slot):
        yield slot
