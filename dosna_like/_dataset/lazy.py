"""`x.lazy`: indexing and reductions that give expressions."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from dosna_like._dataset.array import ReadableArray
from dosna_like._graph.reduced import Axis, Reduction
from dosna_like._graph.views import indexed
from dosna_like.storage import Source

if TYPE_CHECKING:
    from dosna_like._dataset.expression import Expression


class Lazy:
    """Each reduction takes the arguments of the array's own, but for those that store the result."""

    def __init__(self, view: Callable[[str, Callable[[Source], Source]], "Expression"]) -> None:
        self._view = view

    def __getitem__(self, index: Any) -> "Expression":
        entries = index if isinstance(index, tuple) else (index,)
        kept = tuple(np.array(x) if isinstance(x, ReadableArray) else copy.deepcopy(x) for x in entries)
        return self._view(f"[{', '.join(map(_entry_text, kept))}]", lambda source: indexed(source, kept))

    def _reduced(self, reduction: Reduction) -> "Expression":
        reduction = copy.deepcopy(reduction)
        return self._view(
            f".{reduction.name}({'' if reduction.axis is None else reduction.axis})", reduction.of
        )

    def sum(self, axis: Axis = None, *, skipna: bool = False, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("sum", axis, skipna, keepdims))

    def mean(self, axis: Axis = None, *, skipna: bool = False, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("mean", axis, skipna, keepdims))

    def var(
        self, axis: Axis = None, *, skipna: bool = False, ddof: float = 0, keepdims: bool = False
    ) -> "Expression":
        return self._reduced(Reduction("var", axis, skipna, keepdims, ddof))

    def std(
        self, axis: Axis = None, *, skipna: bool = False, ddof: float = 0, keepdims: bool = False
    ) -> "Expression":
        return self._reduced(Reduction("std", axis, skipna, keepdims, ddof))

    def min(self, axis: Axis = None, *, skipna: bool = False, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("min", axis, skipna, keepdims))

    def max(self, axis: Axis = None, *, skipna: bool = False, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("max", axis, skipna, keepdims))

    def any(self, axis: Axis = None, *, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("any", axis, False, keepdims))

    def all(self, axis: Axis = None, *, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("all", axis, False, keepdims))

    def argmin(
        self, axis: int | None = None, *, skipna: bool = False, keepdims: bool = False
    ) -> "Expression":
        return self._reduced(Reduction("argmin", axis, skipna, keepdims))

    def argmax(
        self, axis: int | None = None, *, skipna: bool = False, keepdims: bool = False
    ) -> "Expression":
        return self._reduced(Reduction("argmax", axis, skipna, keepdims))

    def median(self, axis: Axis = None, *, skipna: bool = False, keepdims: bool = False) -> "Expression":
        return self._reduced(Reduction("median", axis, skipna, keepdims))

    def percentile(
        self, q: ArrayLike, axis: Axis = None, *, skipna: bool = False, keepdims: bool = False
    ) -> "Expression":
        return self._reduced(Reduction("percentile", axis, skipna, keepdims, q=q))


def _entry_text(entry: Any) -> str:
    if isinstance(entry, slice):
        ends = ("" if end is None else str(end) for end in (entry.start, entry.stop, entry.step))
        return ":".join(ends).removesuffix(":")
    return "..." if entry is ... else "array" if isinstance(entry, np.ndarray | list) else str(entry)
