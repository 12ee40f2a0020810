"""Sources that select from another, or reorder its axes, as they are read."""

import dataclasses
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dosna_like._compute.identity import origin_of
from dosna_like._grid import Array, Region, clip
from dosna_like._indexing import read_outer, select
from dosna_like.storage import Source


class View(Source):
    """`picks` has an entry per axis of the source; `axes` lists those that remain, in their new order."""

    def __init__(self, source: Source, picks: Sequence[range | Array], axes: Sequence[int]) -> None:
        self.base, self._picks, self._axes = source, picks, axes
        layout = source.layout
        shape = tuple(len(picks[axis]) for axis in axes)
        chunks = clip([_thinned(layout.chunks[axis], picks[axis]) for axis in axes], shape)
        self.layout, self.decodes = dataclasses.replace(layout, shape=shape, chunks=chunks), source.decodes
        self.fetches = source.fetches
        self._dropped = [axis for axis in range(len(picks)) if axis not in axes]
        self._order = np.argsort([*axes, *self._dropped]).tolist()

    def read_into(self, region: Region, out: Array) -> None:
        picks = list(self._picks)
        for axis, part in zip(self._axes, region, strict=True):
            picks[axis] = picks[axis][part]
        read_outer(self.base, picks, out[(..., *[None] * len(self._dropped))].transpose(self._order))

    def attrs(self) -> dict[str, Any]:
        return self.base.attrs()

    def attr(self, name: str) -> Any:
        return self.base.attr(name)

    def signature(self) -> str:
        picks = [pick if isinstance(pick, range) else zlib.crc32(pick.tobytes()) for pick in self._picks]
        return f"{picks}{list(self._axes)}"

    def origin(self) -> str:
        origin = origin_of(self.base)
        return origin and origin + self.signature()

    def stamp(self) -> str | None:
        stamp = self.base.stamp()
        return stamp and stamp + self.signature()


def _thinned(chunk: int, pick: range | Array) -> int:
    """How many of the picked cells an average chunk holds."""
    if len(pick) < 2:
        return 1
    if isinstance(pick, range):
        return -(-chunk // abs(pick.step))
    return min(chunk, -(-len(pick) // len(np.unique(pick // chunk))))


def indexed(source: Source, index: Any) -> View:
    selection = select(index, source.layout.shape)
    entries = list(index) if isinstance(index, tuple) else [index]
    arrays = [entry for entry in entries if np.ndim(entry) or np.asarray(entry).dtype == bool]
    if any(entry is None for entry in entries) or len(arrays) > 1 or any(np.ndim(a) != 1 for a in arrays):
        raise IndexError("a lazy index takes slices, integers, '...', and one 1-D integer array or mask")
    ndim = len(source.layout.shape)
    dots = next((place for place, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries[dots : dots + 1] = [slice(None)] * (ndim - sum(entry is not Ellipsis for entry in entries))
    axes = [axis for axis, entry in enumerate(entries) if isinstance(entry, slice)]
    for axis in selection.points:
        before = list(selection.ranges)[: selection.position]
        axes.insert(sum(other in axes for other in before), axis)
    picks: dict[int, Any] = {
        **selection.ranges,
        **{axis: found.copy() for axis, found in selection.points.items()},
    }
    return View(source, [picks[axis] for axis in range(ndim)], axes)


def transposed(source: Source, axes: Sequence[int] | None) -> View:
    shape = source.layout.shape
    order = list(range(len(shape)))[::-1] if axes is None else [operator.index(axis) for axis in axes]
    wrapped = [axis + len(shape) if axis < 0 else axis for axis in order]
    if sorted(wrapped) != list(range(len(shape))):
        raise ValueError(f"axes {tuple(order)} are not an ordering of the dataset's {len(shape)} axes")
    return View(source, [range(length) for length in shape], wrapped)
