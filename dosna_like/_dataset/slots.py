"""What a handle shows. A dataset may be replaced or renamed, and its handles and expressions follow it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from dosna_like.storage import Source, Volume


class Slot:
    """Holds the source that a dataset's handle shows."""

    _changes: ClassVar = itertools.count(1)
    latest_change = 0
    """Of any slot. While it stays the same, no derived slot needs a second look."""

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self._source: Source | None = source
        self._gone: Callable[[], Exception] = ValueError

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.base.name, self.get())

    @property
    def base(self) -> "Slot":
        """The slot whose name it goes by."""
        return self

    @property
    def grows(self) -> bool:
        """Whether it shows a stored dataset that grows, or something made from one."""
        return isinstance(self._source, Volume) and self._source.layout.growing

    def roots(self) -> list["Slot"]:
        """The slots of the datasets and arrays under it."""
        return [self]

    def get(self) -> Source:
        source = self._source
        if source is None:
            raise self._gone()
        return source

    def put(self, source: Source) -> None:
        self._source, Slot.latest_change = source, next(self._changes)

    def empty(self, error: Callable[[], Exception]) -> None:
        self._gone, self._source, Slot.latest_change = error, None, next(self._changes)


class DerivedSlot(Slot):
    """Holds `derive(*sources)`, and makes it anew when a dataset under it has been replaced."""

    def __init__(
        self, parents: Sequence[Slot], derive: Callable[..., Source], base: Slot | None = None
    ) -> None:
        self._parents, self._derive, self._base = parents, derive, (base or parents[0]).base
        self._seen, sources = Slot.latest_change, [parent.get() for parent in parents]
        self._made, self._grows = (sources, derive(*sources)), any(parent.grows for parent in parents)

    @property
    def grows(self) -> bool:
        return self._grows

    def roots(self) -> list[Slot]:
        found: dict[Slot, None] = {self: None}
        pending: list[Slot] = [self]
        for slot in pending:
            new = [each for each in getattr(slot, "_parents", ()) if each not in found]
            found |= dict.fromkeys(new)
            pending += new
        return [slot for slot in found if not isinstance(slot, DerivedSlot)]

    @property
    def base(self) -> Slot:
        return self._base

    def get(self) -> Source:
        now = Slot.latest_change
        pending = [self] if self._seen != now else []
        while pending:  # A chain may be too long for recursion.
            slot = pending[-1]
            if stale := [
                each for each in slot._parents if isinstance(each, DerivedSlot) and each._seen < now
            ]:
                pending += stale
                continue
            sources = [parent.get() for parent in slot._parents]
            if any(new is not old for new, old in zip(sources, slot._made[0], strict=True)):
                slot._made = sources, slot._derive(*sources)
            pending.pop()._seen = now
        return self._made[1]
